"""What each observation adds to the others, with the latents integrated out.

Given a draw, the observations are one normal vector with residual r and precision P. Leaving out observation i
gives a normal with variance 1 / P_ii, from whose mean it lies (P r)_i / P_ii away. P itself is never formed:
each unit of experiments (see gp/projection.py) is rotated until only a few rows depend on its latents. Nothing
is then subtracted from those rows' precision, so it stays accurate however small the errors are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from pymc_calib.analysis.latents import moments_by_chunk
from pymc_calib.gp.projection import Measurements
from pymc_calib.gp.small_matrices import bordered_covariance
from pymc_calib.models.fit import Fit


class Residuals(NamedTuple):
    """For some draws, in the ensemble's standardised units. All but the last are (draws, observations)."""

    solved: np.ndarray  # P r
    precision: np.ndarray  # P's diagonal
    noise: np.ndarray  # the expected errors, whitened with the stated ones
    freedom: np.ndarray  # each one's share of a degree of freedom that the latents leave
    latent_variance: np.ndarray  # (draws, experiments, latents), given the runs alone


def stated_variances(fit: Fit) -> np.ndarray:
    """Return the variance of each observation's error before the multiplier, standardised."""
    errors = fit.calibration.measurements.errors
    return errors**2 if errors.ndim == 1 else errors.diagonal()


def residuals_by_chunk(fit: Fit) -> Iterator[Residuals]:
    """Yield the residuals of all the draws, in their order."""
    data, projection = fit.calibration.measurements, fit.calibration.field.projection
    unit_of = data.experiment // projection.width
    units = [_Unit(data, np.flatnonzero(unit_of == unit), projection.width) for unit in np.unique(unit_of)]
    size = projection.numbers_per_set + sum(unit.numbers_per_draw for unit in units)
    for mean, covariance, multipliers in moments_by_chunk(
        fit, fit.calibration.aligned.unit_controls[:0], size
    ):
        parts = [unit.reduce(multipliers) for unit in units]
        first = np.repeat(np.arange(len(units)) * projection.width, [unit.n_kept for unit in units])
        matrix = np.concatenate([part.matrix for part in parts], axis=1)
        values = np.concatenate([part.values for part in parts], axis=1)
        bordered = bordered_covariance(np.ascontiguousarray(matrix), values, first, mean, covariance)
        root = np.linalg.inv(np.linalg.cholesky(bordered[:, :-1, :-1]))
        solved = np.vecmat(np.matvec(root, bordered[:, -1, :-1]), root)
        out, start = np.empty((4, len(multipliers), len(data.values))), 0
        for unit, part in zip(units, parts, strict=True):
            own = slice(start, start := start + unit.n_kept)
            out[..., unit.entries] = unit.spread(part, solved[:, own], root[:, :, own], multipliers)
        yield Residuals._make([*out, covariance.diagonal(axis1=2, axis2=3).transpose(1, 2, 0)])


class _Reduced(NamedTuple):
    """For some draws: ``transform`` takes a unit's rows to ``values``, ``matrix`` times the latents plus N(0, I)."""

    transform: np.ndarray
    matrix: np.ndarray
    values: np.ndarray
    # What whitens the rows, given the latents, and the part of P r that no latents could change.
    whitener: np.ndarray
    unexplained: np.ndarray


class _Unit:
    """Entries whose errors are independent of all others, whitened and rotated onto axes (entries, rows)."""

    def __init__(self, data: Measurements, entries: np.ndarray, width: int) -> None:
        self.entries = entries = entries[np.argsort(data.group[entries], kind="stable")]
        self._group, self._width = data.group[entries], width
        is_own = data.experiment[entries, None, None] % width == np.arange(width)[:, None]
        parts = [
            (is_own * part[entries, None]).reshape(len(entries), -1) for part in (data.discarded, data.basis)
        ]
        table = np.column_stack([*parts, data.values[entries]])
        self._sd = data.errors[entries] if data.errors.ndim == 1 else None
        if self._sd is not None:
            self._rotate(table / self._sd[:, None], parts[0].shape[1])
            self._stated_axes, self._stated_rest = self._axes / self._sd[:, None], self._rest / self._sd**2
        else:
            factor = np.linalg.cholesky(data.errors[np.ix_(entries, entries)])
            whitener = solve_triangular(factor, np.eye(len(entries)), lower=True)
            self._rotate(whitener @ table, parts[0].shape[1])
            self._stated_axes = whitener.T @ self._axes
            rest = whitener - self._axes @ self._stated_axes.T
            self._stated_rest = self._has_rest * np.vecdot(rest.T, rest.T)
        self.n_kept = min(len(self._rows), parts[1].shape[1])
        self.numbers_per_draw = len(entries) * (self.n_kept if self._extra.ndim == 1 else len(self._rows))

    def _rotate(self, table: np.ndarray, n_discarded: int) -> None:
        """Find the axes of the whitened [E B y], and on them the rows [B y] and the covariance E E'."""
        groups = np.unique(self._group)
        axes, triangles = zip(*(np.linalg.qr(table[self._group == group]) for group in groups), strict=True)
        self._axes = block_diag(*axes)
        self._row_group = np.repeat(groups, [len(triangle) for triangle in triangles])
        discarded, self._rows = np.hsplit(np.vstack(triangles), [n_discarded])
        if len(groups) > 1:
            self._extra = discarded @ discarded.T
        else:
            # With one multiplier, one more rotation makes that covariance diagonal for every draw.
            rotation, singular, _ = np.linalg.svd(discarded, full_matrices=len(discarded) > n_discarded)
            self._axes, self._rows = self._axes @ rotation, rotation.T @ self._rows
            self._extra = np.pad(singular**2, (0, len(discarded) - len(singular)))
        # Off the axes there is noise alone, and no residual.
        self._has_rest = np.bincount(self._group)[self._group] > table.shape[1]
        self._rest = self._has_rest * (1 - np.vecdot(self._axes, self._axes)).clip(min=0)

    def reduce(self, multipliers: np.ndarray) -> _Reduced:
        noise = 1 / multipliers[:, self._row_group, None]
        if self._extra.ndim == 1:
            whitener = 1 / np.sqrt(noise + self._extra[:, None])
        else:
            whitener = np.linalg.inv(np.linalg.cholesky(noise * np.eye(len(self._rows)) + self._extra))
        rows = _times(whitener, self._rows)
        axes, triangle = np.linalg.qr(rows[..., :-1])
        values = np.vecmat(rows[..., -1], axes)
        left = (self.n_kept < len(self._rows)) * (rows[..., -1] - np.matvec(axes, values))
        back = _times(whitener if self._extra.ndim == 1 else whitener.mT, np.dstack([axes, left]))
        matrix = triangle.reshape(len(rows), self.n_kept, self._width, -1)
        return _Reduced(back[..., :-1].mT, matrix, values, whitener, back[..., -1])

    def spread(
        self, reduced: _Reduced, solved: np.ndarray, root: np.ndarray, multipliers: np.ndarray
    ) -> list[np.ndarray]:
        """Return the first four of :class:`Residuals`, given the kept rows' P r and columns of a root of P."""
        on_rows = np.vecmat(solved, reduced.transform) + reduced.unexplained
        root, own = np.linalg.qr(root, mode="r"), multipliers[:, self._group]
        precision = self._diagonal(reduced, root, self._stated_axes) + own * self._stated_rest
        if self._sd is None:
            freedom = self._diagonal(reduced, root, self._axes) / own + self._rest
        else:
            freedom = precision * self._sd**2 / own
        return [on_rows @ self._stated_axes.T, precision, on_rows @ self._axes.T / own, freedom]

    def _diagonal(self, reduced: _Reduced, root: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return the diagonal of the rows' precision, carried to the entries by ``axes``."""
        kept = reduced.transform @ axes.T
        diagonal = ((root @ kept) ** 2).sum(axis=1)
        if self.n_kept == len(self._rows):
            return diagonal
        if self._extra.ndim == 1:
            whole = reduced.whitener[..., 0] ** 2 @ axes.T**2
        else:
            whole = ((reduced.whitener @ axes.T) ** 2).sum(axis=1)
        return diagonal + (whole - (kept**2).sum(axis=1)).clip(min=0)


def _times(matrices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Multiply by square matrices, which may be given as columns that hold their diagonals."""
    return matrices * columns if matrices.shape[-1] == 1 else matrices @ columns
