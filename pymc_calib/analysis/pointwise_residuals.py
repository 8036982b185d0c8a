"""What each observation adds to the others, with the latents integrated out.

Given a draw, the observations are one normal vector with residual r and precision P. Leaving out observation i
gives a normal with variance 1 / P_ii, from whose mean it lies (P r)_i / P_ii away. P itself is never formed:
each unit of experiments (see gp/projection.py) is rotated until only a few rows depend on its latents. The
diagonal is then a sum of squares, and so stays accurate however small the errors are.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from pymc_calib.analysis.latents import blocks_by_draw
from pymc_calib.gp.loops import bordered_covariance
from pymc_calib.gp.projection import Measurements
from pymc_calib.models.fit import Fit

_NUMBERS_PER_CHUNK = 2_000_000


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
    size = projection.numbers_per_set + sum(unit.axes.size for unit in units)
    for mean, covariance, multipliers in _moments(fit, max(1, _NUMBERS_PER_CHUNK // size)):
        parts = [unit.reduce(multipliers) for unit in units]
        first = np.repeat(np.arange(len(units)) * projection.width, [unit.n_kept for unit in units])
        matrix = np.concatenate([part.matrix for part in parts], axis=1)
        values = np.concatenate([part.values[:, : part.matrix.shape[1]] for part in parts], axis=1)
        bordered = bordered_covariance(matrix, values, first, mean, covariance)
        root = np.linalg.inv(np.linalg.cholesky(bordered[:, :-1, :-1]))
        solved = np.vecmat(np.matvec(root, bordered[:, -1, :-1]), root)
        out, start = np.empty((4, len(multipliers), len(data.values))), 0
        for unit, part in zip(units, parts, strict=True):
            own = slice(start, start := start + unit.n_kept)
            out[..., unit.entries] = unit.spread(part, solved[:, own], root[:, :, own], multipliers)
        yield Residuals._make([*out, covariance.diagonal(axis1=2, axis2=3).transpose(1, 2, 0)])


def _moments(fit: Fit, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the latents' mean and covariance given the runs, and the multipliers, ``count`` draws at a time."""
    total, likelihood, by_draw = fit.shape[0] * fit.shape[1], fit.likelihood, blocks_by_draw(fit)
    for start in range(0, total, count):
        draws = np.unravel_index(np.arange(start, min(start + count, total)), fit.shape)
        points, bias = fit.emulation.kernel.features(fit.unit_points[draws]), fit.discrepancy[draws]
        if fit.has_one_hyper:
            mean, covariance = likelihood.latent_moments(likelihood.fixed_blocks, points, bias)
        else:
            each = [
                likelihood.latent_moments(blocks, points[at : at + 1], bias[at : at + 1])
                for at, (_, blocks) in enumerate(islice(by_draw, count))
            ]
            mean, covariance = (np.concatenate(part, axis=1) for part in zip(*each, strict=True))
        yield mean, covariance, fit.multipliers[draws]


class _Reduced(NamedTuple):
    """``transform`` takes a unit's rows to ``values``: ``matrix`` times the latents, then zeros, plus N(0, I)."""

    transform: np.ndarray
    matrix: np.ndarray
    values: np.ndarray


class _Unit:
    """Entries whose errors are independent of all others, whitened and rotated onto ``axes`` (entries, rows)."""

    def __init__(self, data: Measurements, entries: np.ndarray, width: int) -> None:
        self.entries = entries = entries[np.argsort(data.group[entries], kind="stable")]
        self._group, self._width = data.group[entries], width
        is_own = data.experiment[entries, None, None] % width == np.arange(width)[:, None]
        parts = [
            (is_own * part[entries, None]).reshape(len(entries), -1) for part in (data.discarded, data.basis)
        ]
        if data.errors.ndim == 1:
            self._whitener = 1 / data.errors[entries]
        else:
            factor = np.linalg.cholesky(data.errors[np.ix_(entries, entries)])
            self._whitener = solve_triangular(factor, np.eye(len(entries)), lower=True)
        table = _times(self._whitener, np.column_stack([*parts, data.values[entries]]))
        groups = np.unique(self._group)
        axes, triangles = zip(*(np.linalg.qr(table[self._group == group]) for group in groups), strict=True)
        self.axes = block_diag(*axes)
        self._row_group = np.repeat(groups, [len(triangle) for triangle in triangles])
        discarded, self._rows = np.hsplit(np.vstack(triangles), [parts[0].shape[1]])
        self._discarded_covariance = discarded @ discarded.T
        self.n_kept = min(len(self._rows), parts[1].shape[1])
        # Off the axes there is noise alone, and no residual.
        has_rest = np.bincount(self._group)[self._group] > table.shape[1]
        self._rest = has_rest * (1 - np.vecdot(self.axes, self.axes)).clip(min=0)
        self._stated_axes = _times(self._whitener.T, self.axes)
        if data.errors.ndim == 1:
            self._stated_rest = self._rest * self._whitener**2
        else:
            rest = self._whitener - self.axes @ self._stated_axes.T
            self._stated_rest = has_rest * np.vecdot(rest.T, rest.T)

    def reduce(self, multipliers: np.ndarray) -> _Reduced:
        noise = np.eye(len(self._rows)) / multipliers[:, self._row_group, None]
        whitener = np.linalg.inv(np.linalg.cholesky(noise + self._discarded_covariance))
        rows = whitener @ self._rows
        rotation, triangle = np.linalg.qr(rows[..., :-1], mode="complete")
        matrix = triangle[:, : self.n_kept].reshape(len(rows), self.n_kept, self._width, -1)
        return _Reduced(rotation.mT @ whitener, matrix, np.vecmat(rows[..., -1], rotation))

    def spread(
        self, reduced: _Reduced, solved: np.ndarray, root: np.ndarray, multipliers: np.ndarray
    ) -> list[np.ndarray]:
        """Return the first four of :class:`Residuals`, given the kept rows' P r and columns of a root of P."""
        kept, others = np.split(reduced.transform, [self.n_kept], axis=1)
        on_rows = np.vecmat(solved, kept) + np.vecmat(reduced.values[:, self.n_kept :], others)
        root = np.concatenate([np.linalg.qr(root, mode="r") @ kept, others], axis=1)
        own = multipliers[:, self._group]
        stated = root @ self._stated_axes.T
        precision = np.einsum("dri,dri->di", stated, stated) + own * self._stated_rest
        if self._whitener.ndim == 1:
            freedom = precision / self._whitener**2 / own
        else:
            freedom = ((root @ self.axes.T) ** 2).sum(axis=1) / own + self._rest
        return [on_rows @ self._stated_axes.T, precision, on_rows @ self.axes.T / own, freedom]


def _times(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Multiply by a matrix, which may be given as its diagonal."""
    return matrix[:, None] * columns if matrix.ndim == 1 else matrix @ columns
