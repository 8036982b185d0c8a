"""The basis on which standardised outputs are emulated, and what it leaves out."""

from functools import cached_property

import numpy as np

# Singular values below this share of the largest are rounding error.
_RANK_TOLERANCE = 1e-10
_MOST_FACTORS_TO_IMPUTE = 20
_IMPUTATION_ROUNDS = 60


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
        self.values, self.noise = outputs, None if sd is None else sd**2
        self.n_missing = int(np.isnan(outputs).sum())
        self._gaps: dict[int, tuple[np.ndarray, np.ndarray, float]] = {}
        if self.n_missing:
            self._impute(np.isnan(outputs))

    def _impute(self, missing: np.ndarray) -> None:
        """Fit probabilistic principal components by stochastic EM, and fill each gap with its mean."""
        n_runs, n_outputs = missing.shape
        rank = max(1, min(_MOST_FACTORS_TO_IMPUTE, (n_runs - 1) // 2, n_outputs - 1))
        self.values = np.where(missing, 0.0, self.values)
        drawn, rng = self.values.copy(), np.random.default_rng(0)
        for _ in range(_IMPUTATION_ROUNDS):
            vectors = principal_components(drawn)
            factors = vectors[:, :rank]
            floor = max((vectors[:, rank:] ** 2).sum() / max(n_outputs - rank, 1), _RANK_TOLERANCE)
            for run in np.flatnonzero(missing.any(axis=1)):
                gaps = missing[run]
                known = factors[~gaps]
                levels, axes = np.linalg.eigh(known.T @ known)
                root = axes / np.sqrt(levels.clip(min=0) + floor)
                self.values[run, gaps] = factors[gaps] @ (root @ (root.T @ (self.values[run, ~gaps] @ known)))
                spread = np.sqrt(floor) * factors[gaps] @ root
                self._gaps[int(run)] = gaps, spread, floor
                drawn[run, gaps] = rng.normal(self.values[run, gaps], np.sqrt(floor))
                drawn[run, gaps] += spread @ rng.standard_normal(spread.shape[1])

    def variance_along(self, duals: np.ndarray) -> np.ndarray:
        """Return the variance of ``values @ duals`` that is due to noise and imputation."""
        shape = (len(self.values), duals.shape[1])
        variance = np.zeros(shape) if self.noise is None else self.noise @ duals**2
        for run, (gaps, spread, floor) in self._gaps.items():
            variance[run] += ((spread.T @ duals[gaps]) ** 2).sum(axis=0) + floor * (duals[gaps] ** 2).sum(
                axis=0
            )
        return variance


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
