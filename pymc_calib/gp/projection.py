"""Observations, reduced exactly to a few rows for each experiment.

The model is y = B u + E ξ + e. The latents u are an experiment's weights on the emulator's and the
discrepancy's basis; ξ are its standard normal weights on the discarded components; and e has the stated
covariance, divided by its group's precision multiplier.

A *unit* is a set of experiments whose errors are independent of all others: normally one, but all of them if
the stated covariance links any two. Each unit is whitened and rotated once. For given multipliers, a small QR
factorisation then leaves c = R u + N(0, I). Nothing is inverted, so the rank of R doesn't matter.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from pymc_calib.gp.block import LOG_ROOT_TWO_PI
from pymc_calib.gp.small_matrices import LARGEST_QR, weighted_triangles


@dataclass(frozen=True, eq=False)
class Measurements:
    """N standardised observations: ``basis`` is B, ``discarded`` is E, and ``errors`` an sd or a covariance."""

    values: np.ndarray
    basis: np.ndarray
    discarded: np.ndarray
    errors: np.ndarray
    experiment: np.ndarray
    group: np.ndarray


class Reduced(NamedTuple):
    """For each set of multipliers: R (sets, rows, width, latents), c, and the log density of the rest."""

    matrix: np.ndarray
    data: np.ndarray
    constant: np.ndarray


class _Unit(NamedTuple):
    discarded: np.ndarray
    rows: np.ndarray  # [B y]
    group: np.ndarray
    # With one group, the rows are rotated so that E E' is this diagonal. Otherwise E stays, as nuisance columns.
    extra_variance: np.ndarray
    nuisance: np.ndarray


class Projection:
    """The fixed part of the reduction. Units are padded to one shape, so that they are factored together."""

    def __init__(self, data: Measurements) -> None:
        self.n_experiments, self.n_groups = int(data.experiment.max()) + 1, int(data.group.max()) + 1
        self.n_latents, self.n_discarded = data.basis.shape[1], data.discarded.shape[1]
        linked = data.errors.ndim == 2 and data.errors[data.experiment[:, None] != data.experiment].any()
        self.width = self.n_experiments if linked else 1
        self._constant = -len(data.values) * LOG_ROOT_TWO_PI
        unit_of = data.experiment // self.width
        self._units = [self._unit(data, np.flatnonzero(unit_of == unit)) for unit in range(unit_of.max() + 1)]
        self._pad()
        kept = np.concatenate([unit.group for unit in self._units])
        self._n_empty_rows = np.bincount(data.group) - np.bincount(kept)
        self._latest: tuple[bytes, Reduced] | None = None

    def _unit(self, data: Measurements, entries: np.ndarray) -> _Unit:
        groups = np.unique(data.group[entries])
        parts = [self._triangle(data, entries[data.group[entries] == group]) for group in groups]
        group = np.repeat(groups, [len(part) for part in parts])
        discarded, rows = np.hsplit(np.vstack(parts), [self.width * self.n_discarded])
        rotation, singular, _ = np.linalg.svd(discarded, full_matrices=len(discarded) > discarded.shape[1])
        if len(groups) > 1:
            return _Unit(discarded, rows, group, np.zeros(len(rows)), rotation[:, : len(singular)] * singular)
        extra = np.pad(singular**2, (0, len(rows) - len(singular)))
        return _Unit(rotation.T @ discarded, rotation.T @ rows, group, extra, np.empty((len(rows), 0)))

    def _triangle(self, data: Measurements, entries: np.ndarray) -> np.ndarray:
        """Whiten some entries' [E B y], and rotate them so that all but the first rows vanish."""
        is_own = data.experiment[entries, None, None] % self.width == np.arange(self.width)[:, None]
        spread = [
            (is_own * part[entries, None]).reshape(len(entries), -1) for part in (data.discarded, data.basis)
        ]
        table = np.column_stack([*spread, data.values[entries]])
        if data.errors.ndim == 1:
            scales = data.errors[entries]
            table /= scales[:, None]
        else:
            factor = np.linalg.cholesky(data.errors[np.ix_(entries, entries)])
            table, scales = solve_triangular(factor, table, lower=True), factor.diagonal()
        self._constant -= np.log(scales).sum()
        return np.linalg.qr(table, mode="r")

    def _pad(self) -> None:
        """Stack the units, each under the nuisance columns' prior. Rows of the last group have unit variance."""
        units, n_columns = self._units, self.width * self.n_latents
        top = self._n_nuisance = max(unit.nuisance.shape[1] for unit in units)
        shape = (len(units), top + max(len(unit.rows) for unit in units))
        self._table = np.zeros((*shape, top + n_columns + 1))
        self._table[:, :top, :top] = np.eye(top)
        self._group, self._extra = np.full(shape, self.n_groups), np.ones(shape)
        for position, unit in enumerate(units):
            rows = position, slice(top, top + len(unit.rows))
            self._table[*rows, : unit.nuisance.shape[1]], self._table[*rows, top:] = unit.nuisance, unit.rows
            self._group[rows], self._extra[rows] = unit.group, unit.extra_variance
        sizes = [min(len(unit.rows), n_columns) for unit in units]
        self._unit_of_row = np.repeat(np.arange(len(units)), sizes)
        self._row = top + np.concatenate([np.arange(size) for size in sizes])
        self.first_experiment = self._unit_of_row * self.width

    @property
    def table_size(self) -> int:
        return self._table.size

    @property
    def numbers_per_set(self) -> int:
        """About how many numbers are held at once for one set of multipliers."""
        return self._table.size + len(self._row) ** 2 + self.n_latents * self.n_experiments**2

    def _row_precisions(self, multipliers: np.ndarray) -> np.ndarray:
        variances = np.zeros((len(multipliers), self.n_groups + 1))
        variances[:, :-1] = 1 / multipliers
        return 1 / (variances[:, self._group] + self._extra)

    def reduce(self, multipliers: np.ndarray) -> Reduced:
        """Reduce for each row of ``multipliers`` (sets, groups); only once if they are all the same."""
        if len(multipliers) > 1 and (multipliers == multipliers[0]).all():
            multipliers = multipliers[:1]
        latest = self._latest
        if latest is None or latest[0] != multipliers.tobytes():
            latest = self._latest = multipliers.tobytes(), self._reduce(multipliers)
        return latest[1]

    def _reduce(self, multipliers: np.ndarray) -> Reduced:
        precisions, top = self._row_precisions(multipliers), self._n_nuisance
        # One set must get LAPACK's own rotation, which multiplier_gradient repeats.
        if len(multipliers) > 1 and min(self._table.shape[1:]) <= LARGEST_QR:
            triangle = weighted_triangles(self._table, np.ascontiguousarray(precisions))
        else:
            triangle = np.linalg.qr(np.sqrt(precisions)[..., None] * self._table, mode="r")
        unexplained = triangle[:, :, top + self.width * self.n_latents :, -1]
        twice = np.log(precisions).sum(axis=(1, 2)) + np.log(multipliers) @ self._n_empty_rows
        twice -= (unexplained**2).sum(axis=(1, 2))
        if top:
            twice -= np.log(triangle.diagonal(axis1=2, axis2=3)[..., :top] ** 2).sum(axis=(1, 2))
        rows = triangle[:, self._unit_of_row, self._row, top:]
        matrix = np.ascontiguousarray(rows[..., :-1]).reshape(len(rows), -1, self.width, self.n_latents)
        return Reduced(matrix, np.ascontiguousarray(rows[..., -1]), self._constant + twice / 2)

    def multiplier_gradient(
        self, multipliers: np.ndarray, solved: np.ndarray, inverse: np.ndarray
    ) -> np.ndarray:
        """Return the log density's gradient, given M⁻¹(c - R mean) and M⁻¹, where M = I + R C R'."""
        precisions, top = self._row_precisions(multipliers[None])[0], self._n_nuisance
        axes, triangle = np.linalg.qr(np.sqrt(precisions)[..., None] * self._table)
        end = top + self.width * self.n_latents
        n_units, size = len(axes), min(end, axes.shape[2]) - top
        place = np.full((n_units, size), -1)
        place[self._unit_of_row, self._row - top] = np.arange(len(self._row))
        own_solved = np.where(place < 0, 0.0, solved[place])
        own_inverse = (
            inverse[place[:, :, None], place[:, None]] * (place[:, :, None] >= 0) * (place[:, None] >= 0)
        )
        kept = axes[..., top:end]
        residual = np.matvec(kept, own_solved) + np.matvec(axes[..., end:], triangle[:, end:, -1])
        diagonal = 1 - (axes[..., :end] ** 2).sum(axis=-1) + np.vecdot(kept @ own_inverse, kept)
        by_variance = np.bincount(self._group.ravel(), (precisions * (residual**2 - diagonal) / 2).ravel())
        return self._n_empty_rows / (2 * multipliers) - by_variance[: self.n_groups] / multipliers**2

    def draw_discarded(
        self, latents: np.ndarray, multipliers: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw ξ (experiments, discarded) given the observations and u (experiments, latents)."""
        draws = rng.standard_normal((len(self._units), self.width * self.n_discarded))
        for unit, own, draw in zip(self._units, latents.reshape(len(draws), -1), draws, strict=True):
            variance = 1 / multipliers[unit.group]
            gap = rng.normal(
                unit.rows[:, -1] - unit.rows[:, :-1] @ own - unit.discarded @ draw, np.sqrt(variance)
            )
            if unit.nuisance.size:
                draw += (
                    np.linalg.solve(unit.nuisance @ unit.nuisance.T + np.diag(variance), gap) @ unit.discarded
                )
            else:
                draw += gap / (variance + unit.extra_variance) @ unit.discarded
        return draws.reshape(self.n_experiments, self.n_discarded)
