"""Covariances of many entries, for several sets at once, each held as a factor that is cheap to apply."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from pymc_calib.gp.conditioned import LOG_ROOT_TWO_PI
from pymc_calib.gp.observed import factored
from pymc_calib.gp.process_loops import dense_sweep


class Factor(ABC):
    """A covariance L L'. Columns are (sets, entries, any). A set that could not be factored gives NaN.

    The product of ``sds`` (sets, entries) is L's determinant.
    """

    sds: np.ndarray

    @abstractmethod
    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """Multiply by L⁻¹."""

    @abstractmethod
    def back(self, columns: np.ndarray) -> np.ndarray:
        """Multiply by the transpose of L⁻¹."""

    @abstractmethod
    def colour(self, columns: np.ndarray) -> np.ndarray:
        """Multiply by L."""

    @abstractmethod
    def diagonal(self) -> np.ndarray:
        """Return the precision's diagonal (sets, entries)."""

    @property
    def constant(self) -> np.ndarray:
        return -np.log(self.sds).sum(axis=1) - self.sds.shape[1] * LOG_ROOT_TWO_PI

    def log_density(self, residual: np.ndarray) -> np.ndarray:
        """Return the normal log density of each row of ``residual`` (sets, entries)."""
        return self.constant - (self.whiten(as_column(residual)) ** 2).sum(axis=(1, 2)) / 2

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """Multiply by the precision."""
        return self.back(self.whiten(columns))


def as_column(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(*rows.shape, 1)


def by_set(rows: np.ndarray, n_sets: int) -> np.ndarray:
    """Turn ``rows`` (draws, entries) into columns. Adjacent draws share a set if there are fewer of those."""
    return np.ascontiguousarray(rows.reshape(n_sets, len(rows) // n_sets, -1).mT)


def as_rows(columns: np.ndarray) -> np.ndarray:
    """Invert :func:`by_set`."""
    return columns.mT.reshape(len(columns) * columns.shape[2], -1)


class Diagonal(Factor):
    def __init__(self, variances: np.ndarray) -> None:
        self.sds = np.sqrt(variances)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return columns / self.sds[..., None]

    back = whiten

    def colour(self, columns: np.ndarray) -> np.ndarray:
        return columns * self.sds[..., None]

    def diagonal(self) -> np.ndarray:
        return self.sds**-2


class Dense(Factor):
    """Only the lower triangles of ``matrices`` are read, and they are overwritten."""

    def __init__(self, matrices: np.ndarray) -> None:
        self.lower = factored(matrices)
        self.sds = self.lower.diagonal(axis1=1, axis2=2)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return dense_sweep(self.lower, columns, False)

    def back(self, columns: np.ndarray) -> np.ndarray:
        return dense_sweep(self.lower, columns, True)

    def colour(self, columns: np.ndarray) -> np.ndarray:
        return np.tril(self.lower) @ columns

    def inverse(self) -> np.ndarray:
        """Return L⁻¹."""
        return self.whiten(np.tile(np.eye(self.sds.shape[1]), (len(self.sds), 1, 1)))

    def diagonal(self) -> np.ndarray:
        return (self.inverse() ** 2).sum(axis=1)


class LowRank(Factor):
    """A factor's covariance plus U U', by Woodbury's identity. A caller may give U as ``whitened`` by that factor.

    With W the whitened U, and C C' = I + W' W, a root of I + W W' is I + W (I + C)⁻¹ W'.
    """

    def __init__(self, factor: Factor, columns: np.ndarray, whitened: np.ndarray | None = None) -> None:
        self.rest, self.columns = factor, columns
        self.whitened = factor.whiten(columns) if whitened is None else whitened
        self._inner = Dense(self.whitened.mT @ self.whitened + np.eye(columns.shape[2]))

    @cached_property
    def _shifted(self) -> np.ndarray:
        return self._inner.lower + np.eye(self.columns.shape[2])

    @property
    def constant(self) -> np.ndarray:
        return self.rest.constant - np.log(self._inner.sds).sum(axis=1)

    def _fitted(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights on U that explain the columns, and the whitened rest."""
        whitened = self.rest.whiten(columns)
        weights = self._inner.solve(self.whitened.mT @ whitened)
        return weights, whitened - self.whitened @ weights

    def log_density(self, residual: np.ndarray) -> np.ndarray:
        # A sum of squares, where the usual difference of two would lose its digits to small errors.
        return self.constant - sum((own**2).sum(axis=(1, 2)) for own in self._fitted(as_column(residual))) / 2

    def solve(self, columns: np.ndarray) -> np.ndarray:
        return self.rest.back(self._fitted(columns)[1])

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        own = self.rest.whiten(columns)
        return own - self.whitened @ dense_sweep(
            self._shifted, self._inner.whiten(self.whitened.mT @ own), True
        )

    def back(self, columns: np.ndarray) -> np.ndarray:
        weights = self._inner.back(dense_sweep(self._shifted, self.whitened.mT @ columns, False))
        return self.rest.back(columns - self.whitened @ weights)

    def colour(self, columns: np.ndarray) -> np.ndarray:
        weights = dense_sweep(self._shifted, self.whitened.mT @ columns, False)
        return self.rest.colour(columns + self.whitened @ weights)

    def diagonal(self) -> np.ndarray:
        taken, whole = self.rest.back(self.whitened) @ self._inner.inverse().mT, self.rest.diagonal()
        return np.maximum(whole - np.vecdot(taken, taken), 1e-14 * whole)
