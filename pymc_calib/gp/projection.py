"""Observations, reduced exactly to a few rows for each experiment.

The model is y = offset + B u + E ξ + e. The latents u are an experiment's weights on the emulator's and the
discrepancy's basis; ξ are its standard normal weights on the discarded components; and e has the stated
covariance, divided by its group's precision multiplier.

A *unit* is a set of experiments whose errors are independent of all others: normally one, but all of them if
the stated covariance links any two. Each unit is whitened and rotated once. For given precisions, a small QR
factorisation then leaves c = R u + N(0, I). Nothing is inverted, so the rank of R doesn't matter. This is
the projection of Higdon et al. (2008), without their ridge.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from pymc_calib.gp.conditioned import LOG_ROOT_TWO_PI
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

    @property
    def variances(self) -> np.ndarray:
        """The stated variance of each error."""
        return self.errors**2 if self.errors.ndim == 1 else self.errors.diagonal()


class Reduced(NamedTuple):
    """For each set: R (sets, rows, width, latents), c, and the log density of the rest."""

    matrix: np.ndarray
    data: np.ndarray
    constant: np.ndarray


class Unit:
    """Entries whose errors are independent of all others, whitened and rotated so that all but a few rows vanish.

    ``rows`` are what is left of [B y], and ``discarded`` of E. With one noise group, they are rotated so that E E' is
    the diagonal ``extra_variance``. Otherwise E stays, as the columns ``nuisance``.
    """

    def __init__(self, data: Measurements, entries: np.ndarray, width: int) -> None:
        self._data, self.width = data, width
        self.entries = entries[np.argsort(data.group[entries], kind="stable")]
        self.entry_group = data.group[self.entries]
        groups, starts = np.unique(self.entry_group, return_index=True)
        self._splits = starts[1:]
        # For each group, the errors' sd or Cholesky factor.
        self.roots = [
            data.errors[own] if data.errors.ndim == 1 else np.linalg.cholesky(data.errors[np.ix_(own, own)])
            for own in np.split(self.entries, self._splits)
        ]
        self._sd = data.errors[self.entries, None] if data.errors.ndim == 1 else None
        triangles = [np.linalg.qr(table, mode="r") for table in self._tables()]
        self.group = np.repeat(groups, [len(own) for own in triangles])
        discarded, rows = np.hsplit(np.vstack(triangles), [width * data.discarded.shape[1]])
        rotation, singular, _ = np.linalg.svd(discarded, full_matrices=len(discarded) > discarded.shape[1])
        if len(groups) > 1:
            self._rotation, self.discarded, self.rows = np.eye(len(rows)), discarded, rows
            self.extra_variance, self.nuisance = np.zeros(len(rows)), rotation[:, : len(singular)] * singular
        else:
            self._rotation, self.discarded, self.rows = rotation, rotation.T @ discarded, rotation.T @ rows
            self.extra_variance = np.pad(singular**2, (0, len(rows) - len(singular)))
            self.nuisance = np.empty((len(rows), 0))

    def _tables(self) -> list[np.ndarray]:
        """Return each group's whitened [E B y]."""
        data, entries = self._data, self.entries
        is_own = data.experiment[entries, None, None] % self.width == np.arange(self.width)[:, None]
        spread = [
            (is_own * own[entries, None]).reshape(len(entries), -1) for own in (data.discarded, data.basis)
        ]
        return np.split(self.whiten(np.column_stack([*spread, data.values[entries]])), self._splits)

    def whiten(self, columns: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Divide ``columns`` (entries, any) by the root of the stated covariance, or by its transpose."""
        if self._sd is not None:
            return columns / self._sd
        solve = partial(solve_triangular, lower=True, trans=int(transposed), check_finite=False)
        parts = zip(self.roots, np.split(columns, self._splits), strict=True)
        return np.vstack([solve(root, own) for root, own in parts])

    @cached_property
    def axes(self) -> np.ndarray:
        """The orthonormal columns (entries, rows) that take whitened entries to the rows."""
        return block_diag(*(np.linalg.qr(table)[0] for table in self._tables())) @ self._rotation

    def replaced(self, offset: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`less`, for all of [B y], with another ``basis`` (N, latents, sets) for each set.

        The ``offset`` is (N, sets), and the results are (rows or entries, columns, sets).
        """
        entries, (_, n_latents, n_sets) = self.entries, basis.shape
        columns = np.zeros((len(entries), self.width * n_latents + 1, n_sets))
        first = self._data.experiment[entries, None] % self.width * n_latents
        columns[np.arange(len(entries))[:, None], first + np.arange(n_latents)] = basis[entries]
        columns[:, -1] = self._data.values[entries, None] - offset[entries]
        whitened, shape = self.whiten(columns.reshape(len(columns), -1)), columns.shape[1:]
        on_rows = self.axes.T @ whitened
        rest = whitened - self.axes @ on_rows if self.n_spare else whitened[:0]
        return on_rows.reshape(-1, *shape), rest.reshape(-1, *shape)

    @property
    def n_spare(self) -> int:
        """How many rows hold what lies off the axes. If those span everything, rounding must not pass for any."""
        return len(self.entries) * (len(self.entries) > len(self.rows))

    def less(self, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return y - ``offset`` (sets, N), whitened: on the rows, and what lies off the axes (sets, entries)."""
        whitened = self.whiten((self._data.values - offset)[:, self.entries].T).T
        on_rows = whitened @ self.axes
        return on_rows, whitened - on_rows @ self.axes.T


class Projection:
    """The fixed part of the reduction. Units are padded to one shape, so that they are factored together."""

    def __init__(self, data: Measurements) -> None:
        self.n_experiments, self.n_groups = int(data.experiment.max()) + 1, int(data.group.max()) + 1
        self.n_latents, self.n_discarded = data.basis.shape[1], data.discarded.shape[1]
        linked = data.errors.ndim == 2 and data.errors[data.experiment[:, None] != data.experiment].any()
        self.width = self.n_experiments if linked else 1
        unit_of = data.experiment // self.width
        self.units = [
            Unit(data, np.flatnonzero(unit_of == own), self.width) for own in range(unit_of.max() + 1)
        ]
        self._constant = -len(data.values) * LOG_ROOT_TWO_PI
        for root in (root for unit in self.units for root in unit.roots):
            self._constant -= np.log(root if root.ndim == 1 else root.diagonal()).sum()
        self._pad()
        kept = np.concatenate([unit.group for unit in self.units])
        self._n_empty_rows = np.bincount(data.group) - np.bincount(kept)
        self._latest: tuple[bytes, Reduced] | None = None

    def _pad(self) -> None:
        """Stack the units, each under the nuisance columns' prior. Rows of the last group have unit variance."""
        units, n_columns = self.units, self.width * self.n_latents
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
        """About how many numbers are held at once for one set."""
        return self._table.size + len(self._row) ** 2 + self.n_latents * self.n_experiments**2

    def _row_precisions(self, noise_precision: np.ndarray) -> np.ndarray:
        variances = np.zeros((len(noise_precision), self.n_groups + 1))
        variances[:, :-1] = 1 / noise_precision
        return 1 / (variances[:, self._group] + self._extra)

    def reduce(self, noise_precision: np.ndarray, offset: np.ndarray | None = None) -> Reduced:
        """Reduce for each row of ``noise_precision`` (sets, groups), and of the ``offset`` (sets, N) if there is one.

        Without an offset, equal rows are reduced only once.
        """
        if offset is not None:
            tables, misfit = np.repeat(self._table[None], len(offset), axis=0), np.zeros(len(offset))
            for position, unit in enumerate(self.units):
                rows = slice(self._n_nuisance, self._n_nuisance + len(unit.rows))
                tables[:, position, rows, -1], rest = unit.less(offset)
                misfit += np.vecdot(rest**2, noise_precision[:, unit.entry_group])
            matrix, data, constant = self._reduce(noise_precision, np.moveaxis(tables, 0, -1))
            return Reduced(matrix, data, constant - misfit / 2)
        if len(noise_precision) > 1 and (noise_precision == noise_precision[0]).all():
            noise_precision = noise_precision[:1]
        latest = self._latest
        if latest is None or latest[0] != noise_precision.tobytes():
            latest = self._latest = (
                noise_precision.tobytes(),
                self._reduce(noise_precision, self._table[..., None]),
            )
        return latest[1]

    def reduce_on(self, noise_precision: np.ndarray, offset: np.ndarray, basis: np.ndarray) -> Reduced:
        """As :meth:`reduce`, with another ``basis`` (sets, N, latents) for each set."""
        (n_units, end, n_columns), top = self._table.shape, self._n_nuisance
        n_spare, by_set = max(unit.n_spare for unit in self.units), np.moveaxis(basis, 0, -1)
        tables = np.zeros((n_units, end + n_spare, n_columns, len(basis)))
        tables[:, :end, :top] = self._table[..., :top, None]
        spare = np.zeros((len(noise_precision), n_units, n_spare))
        for at, unit in enumerate(self.units):
            tables[at, top : top + len(unit.rows), top:], rest = unit.replaced(offset.T, by_set)
            tables[at, end : end + len(rest), top:] = rest
            spare[:, at, : len(rest)] = noise_precision[:, unit.entry_group[: len(rest)]]
        return self._reduce(noise_precision, tables, spare)

    def _reduce(
        self, noise_precision: np.ndarray, tables: np.ndarray, spare: np.ndarray | None = None
    ) -> Reduced:
        """``tables`` are (units, rows, columns, 1 or sets). ``spare`` has the precisions of any further rows."""
        precisions, top = self._row_precisions(noise_precision), self._n_nuisance
        weights = precisions if spare is None else np.concatenate([precisions, spare], axis=-1)
        # One set must get LAPACK's own rotation, which noise_gradient repeats.
        if len(weights) > 1 and min(tables.shape[1:3]) <= LARGEST_QR:
            triangle = weighted_triangles(np.ascontiguousarray(tables), np.ascontiguousarray(weights))
        else:
            triangle = np.linalg.qr(np.sqrt(weights)[..., None] * np.moveaxis(tables, -1, 0), mode="r")
        unexplained = triangle[:, :, top + self.width * self.n_latents :, -1]
        twice = np.log(precisions).sum(axis=(1, 2)) + np.log(noise_precision) @ self._n_empty_rows
        twice -= (unexplained**2).sum(axis=(1, 2))
        if top:
            twice -= np.log(triangle.diagonal(axis1=2, axis2=3)[..., :top] ** 2).sum(axis=(1, 2))
        rows = triangle[:, self._unit_of_row, self._row, top:]
        matrix = np.ascontiguousarray(rows[..., :-1]).reshape(*rows.shape[:2], self.width, self.n_latents)
        return Reduced(matrix, np.ascontiguousarray(rows[..., -1]), self._constant + twice / 2)

    def noise_gradient(
        self, noise_precision: np.ndarray, solved: np.ndarray, inverse: np.ndarray
    ) -> np.ndarray:
        """Return the log density's gradient, given M⁻¹(c - R mean) and M⁻¹, where M = I + R C R'."""
        precisions, top = self._row_precisions(noise_precision[None])[0], self._n_nuisance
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
        grad_variance = np.bincount(self._group.ravel(), (precisions * (residual**2 - diagonal) / 2).ravel())
        return (
            self._n_empty_rows / (2 * noise_precision) - grad_variance[: self.n_groups] / noise_precision**2
        )

    def draw_discarded(
        self,
        latents: np.ndarray,
        noise_precision: np.ndarray,
        offset: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw ξ (experiments, discarded) given the observations and u (experiments, latents)."""
        draws = rng.standard_normal((len(self.units), self.width * self.n_discarded))
        for unit, own, draw in zip(self.units, latents.reshape(len(draws), -1), draws, strict=True):
            variance = 1 / noise_precision[unit.group]
            values = unit.rows[:, -1] if offset is None else unit.less(offset)[0][0]
            gap = rng.normal(values - unit.rows[:, :-1] @ own - unit.discarded @ draw, np.sqrt(variance))
            if unit.nuisance.size:
                gap = np.linalg.solve(unit.nuisance @ unit.nuisance.T + np.diag(variance), gap)
            else:
                gap /= variance + unit.extra_variance
            draw += gap @ unit.discarded
        return draws.reshape(self.n_experiments, self.n_discarded)
