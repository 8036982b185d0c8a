"""A forward model's outputs at chosen entries, interpolated from its grid."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.smooth_interpolation import smooth_interpolant
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel, Marginal
from pymc_calib.gp.small_matrices import read_each

# So many runs show how smooth the curves are. Given observations, it is the quarter most like them, within these.
_FEWEST_CURVES, _MOST_CURVES = 8, 32


class Readout:
    """``index`` is located on the grid, and by default is the grid. ``space`` is that of its entries.

    ``basis`` and ``discarded`` give *deviations*: the outputs, or their logarithms, less their centre and not scaled.
    Between grid points, smooth interpolation adds the columns of its own error to ``discarded``, after the forward
    model's. That error is sized for curves that are ``near`` some values at the entries, if those are given.
    """

    def __init__(
        self, forward: ForwardModel, index: OutputIndex | None = None, near: np.ndarray | None = None
    ) -> None:
        self._grid = grid = forward.outputs
        self.space = grid if index is None else grid.at(index)
        self._interpolation: Any = None if index is None else grid.index.interpolation(index).tocsr()
        self._limits = forward.limits
        self._errors = np.empty((len(self.space), 0))
        if index is not None:
            linear: Any = self._interpolation
            self._scale = linear.multiply(grid.scale).tocsr().sum(axis=1)[:, None]
            if forward.interpolates_smoothly and linear.nnz > len(index):
                weights, self._errors = smooth_interpolant(
                    grid.index, index, linear, self._curves(forward, near)
                )
                self._interpolation = weights
                self.space = self.space.rescaled(weights @ grid.center, self.space.scale)
        self.basis = self.read(forward.basis)
        self.discarded = np.hstack([self.read(forward.discarded), self._errors])
        self.discarded_variance = np.vecdot(self.discarded, self.discarded)

    def _curves(self, forward: ForwardModel, near: np.ndarray | None) -> np.ndarray:
        """Return some runs (outputs, runs)."""
        curves = forward.example_curves()
        if near is None:
            return curves[spaced(len(curves), _MOST_CURVES)].T
        rows = spaced(len(near), 1000)  # Enough to rank the runs by.
        gaps = (self._interpolation[rows] @ curves.T).T - self.space.modelled(near)[rows]
        gaps = np.abs(gaps) / self.space.scale[rows]
        known = np.isfinite(gaps).sum(axis=1)
        distances = np.where(known, np.nansum(gaps, axis=1), np.inf) / np.maximum(known, 1)
        count = np.clip(len(curves) // 4, _FEWEST_CURVES, _MOST_CURVES)
        return curves[np.argsort(distances, kind="stable")[:count]].T

    @property
    def weights(self) -> Any:
        """The sparse matrix from the grid to the entries, for an ``index`` that was given."""
        return self._interpolation

    @property
    def standardised_errors(self) -> np.ndarray:
        """The columns of the interpolation's error, as :meth:`standardised` would give them."""
        return self._errors / self._scale

    def read(self, columns: np.ndarray, rows: np.ndarray | slice | None = None) -> np.ndarray:
        """Return standardised columns on the grid as deviations at the entries, or at some ``rows`` of them."""
        columns = self._grid.scale[:, None] * columns
        if self._interpolation is None:
            return columns if rows is None else columns[rows]
        return (self._interpolation if rows is None else self._interpolation[rows]) @ columns

    def standardised(self, columns: np.ndarray) -> np.ndarray:
        """As :meth:`read`, over the entries' scale, for an ``index`` that was given."""
        return self._interpolation.multiply(self._grid.scale).tocsr() @ columns / self._scale

    def paired(self, offset: np.ndarray, experiment: np.ndarray) -> np.ndarray:
        """Return an ``offset`` (..., experiments, outputs) as deviations, each entry's from its own ``experiment``."""
        read = self.paired_columns(offset.reshape(-1, *offset.shape[-2:], 1), experiment)
        return read.reshape(*offset.shape[:-2], -1)

    def paired_columns(self, columns: np.ndarray, experiment: np.ndarray) -> np.ndarray:
        """As :meth:`paired`, from (sets, experiments, outputs, columns) to (sets, entries, columns)."""
        matrix = self._interpolation
        starts, nodes, experiment = (
            np.array(own, np.intp) for own in (matrix.indptr, matrix.indices, experiment)
        )
        weights = matrix.data * self._grid.scale[nodes]
        return read_each(starts, nodes, weights, experiment, np.require(columns, float, ["C", "W"]))

    def deviations(
        self, marginals: Sequence[Marginal], rows: np.ndarray | slice = slice(None)
    ) -> tuple[Any, Any]:
        """Return the mean and variance (points, entries) of some entries' deviations, without the discarded part."""
        parts = [(own.weight, *self._deviations(own, rows)) for own in marginals]
        if len(parts) == 1:
            return parts[0][1:]
        mean = sum(weight * own for weight, own, _ in parts)
        return mean, sum(weight * (variance + (own - mean) ** 2) for weight, own, variance in parts)

    def _deviations(self, own: Marginal, rows: np.ndarray | slice) -> tuple[Any, Any]:
        if own.basis is None:
            mean, variance = own.mean @ self.basis[rows].T, own.variance @ (self.basis[rows] ** 2).T
        else:
            mean = variance = 0.0
            for latent, vectors in enumerate(own.basis.T):
                read = self.read(vectors, rows).T
                mean, variance = (
                    mean + own.mean[:, [latent]] * read,
                    variance + own.variance[:, [latent]] * read**2,
                )
        return mean if own.offset is None else mean + self.read(own.offset.T, rows).T, variance

    def moments(self, mean: Any, variance: Any, library: ModuleType = np) -> tuple[Any, Any]:
        """Turn :meth:`deviations`, which are overwritten, into the user's units. ``library`` may be PyTensor's."""
        mean += self.space.center
        variance += self.discarded_variance
        mean, variance = self.space.moments_in_units(mean, variance, library)
        return self.limited(mean, library), variance

    def limited(self, values: Any, library: ModuleType = np) -> Any:
        """Cut the simulator's values, in the user's units, at the limits that its runs keep to."""
        return (
            values
            if self._limits is None
            else library.clip(values, *self._limits[:, self.space.index.series])
        )

    def in_units(self, deviations: np.ndarray) -> np.ndarray:
        return self.space.in_units(self.space.center + deviations)
