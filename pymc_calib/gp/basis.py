"""The basis on which standardised outputs are emulated, and what it leaves out."""

from functools import cached_property

import numpy as np

from pymc_calib.gp.imputation import impute

# Singular values below this share of the largest are rounding error.
_RANK_TOLERANCE = 1e-10


def principal_components(outputs: np.ndarray, *, largest: float | None = None) -> np.ndarray:
    """Return U S / √m, shape (outputs, rank), with each vector's largest entry positive."""
    _, singular, directions = np.linalg.svd(outputs, full_matrices=False)
    kept = singular > _RANK_TOLERANCE * (singular[0] if largest is None else largest)
    vectors = directions[kept].T * (singular[kept] / np.sqrt(len(outputs)))
    return vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(kept.sum())])


def orthogonalised(vectors: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Make each vector orthogonal to those before it, with weights of unit mean square."""
    directions, triangle = np.linalg.qr(vectors / np.linalg.norm(vectors, axis=0))
    directions = directions * np.sign(triangle.diagonal())
    return directions * np.sqrt(np.mean((outputs @ directions) ** 2, axis=0))


class FilledOutputs:
    """Standardised outputs (runs, outputs), their gaps imputed, and the uncertainty of each entry."""

    def __init__(self, outputs: np.ndarray, sd: np.ndarray | None) -> None:
        self.n_missing = int(np.isnan(outputs).sum())
        self._imputation = impute(outputs) if self.n_missing else None
        self.values = outputs if self._imputation is None else self._imputation.values
        self.noise = None if sd is None else sd**2

    def variance_along(self, duals: np.ndarray) -> np.ndarray:
        """Return the variance of ``values @ duals`` that is due to noise and imputation."""
        shape = (len(self.values), duals.shape[1])
        variance = np.zeros(shape) if self.noise is None else self.noise @ duals**2
        return variance if self._imputation is None else variance + self._imputation.variance_along(duals)


class Basis:
    """Outputs projected on orthogonal ``vectors`` (outputs, components)."""

    def __init__(self, outputs: FilledOutputs, vectors: np.ndarray) -> None:
        self._outputs, self.vectors = outputs, vectors
        self.squared_norms = (vectors**2).sum(axis=0)
        duals = vectors / self.squared_norms
        self.weights = outputs.values @ duals
        self.weight_noise = outputs.variance_along(duals)

    @cached_property
    def discarded(self) -> np.ndarray:
        """The principal components of what the basis misses, less the runs' own noise: (outputs, any)."""
        values = self._outputs.values
        residual = values - self.weights @ self.vectors.T
        vectors = principal_components(residual, largest=float(np.linalg.norm(values)))
        if self._outputs.noise is None or not vectors.size:
            return vectors
        leverage = (self.vectors**2 / self.squared_norms).sum(axis=1)
        variances = (vectors**2).sum(axis=0)
        signal = variances - _water_level(variances, self._outputs.noise.mean(axis=0) @ (1 - leverage))
        return vectors[:, signal > 0] * np.sqrt(signal / variances, where=signal > 0, out=None)[signal > 0]

    @property
    def residual_count(self) -> int:
        """The number of independent values that the basis leaves out."""
        n_outputs, n_components = self.vectors.shape
        return max(len(self.weights) * (n_outputs - n_components) - self._outputs.n_missing, 0)

    @property
    def residual_sum_of_squares(self) -> float:
        return len(self.weights) * float((self.discarded**2).sum())


def _water_level(variances: np.ndarray, total: float) -> float:
    """Return the level such that cutting every one of the descending ``variances`` to it leaves ``total``."""
    levels = np.append(0.0, variances[::-1])
    volumes = np.cumsum(levels) + levels * np.arange(len(variances), -1, -1)
    return float(np.interp(total, volumes, levels))
