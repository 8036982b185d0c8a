"""Estimates of the likelihood of observed statistics from simulated ones. Arrays in, numbers out."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numba import njit
from scipy.linalg.lapack import dtrtrs

LOG_TWO_PI = math.log(2 * math.pi)
# Rounding can leave this share of its variance to a statistic that the others determine.
_SINGULAR = 1e-13


def diagonal_covariance(deviations: np.ndarray) -> np.ndarray:
    """Return the variances of centred rows, as a vector."""
    return np.einsum("sj,sj->j", deviations, deviations) / len(deviations)


def full_covariance(deviations: np.ndarray) -> np.ndarray:
    return deviations.T @ deviations / len(deviations)


def shrunk_covariance(deviations: np.ndarray) -> np.ndarray:
    """Shrink the correlations towards zero, by the share of them that sampling noise would explain.

    That share is the sum of their estimated variances over the sum of their squares (Schäfer and Strimmer, 2005).
    """
    n_rows = len(deviations)
    sd = np.sqrt(diagonal_covariance(deviations))
    standardised = deviations / np.where(sd > 0, sd, 1.0)
    correlation = full_covariance(standardised)
    noise = (full_covariance(standardised**2) - correlation**2) / max(n_rows - 1, 1)
    np.fill_diagonal(correlation, 0.0)
    np.fill_diagonal(noise, 0.0)
    signal = np.sum(correlation**2)
    # Some shrinkage always, so that the result is invertible however few the rows.
    shrinkage = np.clip(noise.sum() / signal, 1 / n_rows, 1.0) if signal > 0 else 1.0
    return (1 - shrinkage) * correlation * np.outer(sd, sd) + np.diag(sd**2)


COVARIANCES = {"diagonal": diagonal_covariance, "full": full_covariance, "shrunk": shrunk_covariance}


def add_variances(covariance: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Add to the diagonal of a covariance, which is a vector if it is diagonal."""
    return covariance + (variances if covariance.ndim == 1 else np.diag(variances))


def normal_log_density(residuals: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the log density of each row, or minus infinity if the covariance is singular."""
    if covariance.ndim == 1:
        if not covariance.min() > 0:
            return np.full(len(residuals), -np.inf)
        sd = np.sqrt(covariance)
        whitened = residuals / sd
    else:
        try:
            factor = np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:
            return np.full(len(residuals), -np.inf)
        sd = factor.diagonal()
        if (sd**2 < _SINGULAR * covariance.diagonal()).any():
            return np.full(len(residuals), -np.inf)
        whitened = dtrtrs(factor, residuals.T, lower=True)[0].T
    return -0.5 * (np.einsum("sj,sj->s", whitened, whitened) + len(sd) * LOG_TWO_PI) - np.log(sd).sum()


# On a few short rows, NumPy's cost for each operation would exceed that of many simulators.
@njit(cache=True)
def _valid_rows(statistics: np.ndarray) -> np.ndarray:
    valid, count = np.empty(statistics.shape), 0
    for row in range(len(statistics)):
        is_finite = True
        for column in range(statistics.shape[1]):
            valid[count, column] = statistics[row, column]
            is_finite &= math.isfinite(statistics[row, column])
        count += is_finite
    return valid[:count]


@njit(cache=True)
def _diagonal_synthetic(statistics: np.ndarray, observed: np.ndarray, tolerance: np.ndarray) -> float:
    total = 0.0
    for column in range(len(observed)):
        first, mean, square = statistics[0, column], 0.0, 0.0
        for value in statistics[:, column]:
            mean += (value - first) / len(statistics)
            square += (value - first) ** 2 / len(statistics)
        variance = square - mean**2 + tolerance[column]
        if not variance > 0:
            return -math.inf
        total -= ((observed[column] - first - mean) ** 2 / variance + math.log(variance) + LOG_TWO_PI) / 2
    return total


def log_mean_exp(values: np.ndarray) -> float:
    return float(np.logaddexp.reduce(values)) - math.log(len(values))


@dataclass(frozen=True, eq=False)
class Estimator(ABC):
    """Turns the statistics of a few simulations, one row each, into a log likelihood.

    ``covariance`` names the structure of the normal that this estimate is, or is closest to.
    """

    observed: np.ndarray
    epsilon: np.ndarray
    covariance: str = "full"

    stored_name: ClassVar[str]
    fewest_valid = 1

    def __call__(self, statistics: np.ndarray) -> float:
        """Drop failed rows, and weight the estimate by the share of simulations that succeed.

        The data came from a run that did not fail, so that share is a factor of their likelihood.
        """
        valid = _valid_rows(statistics)
        if len(valid) < self.fewest_valid:
            return -math.inf
        with np.errstate(over="ignore", invalid="ignore"):
            estimate = self.log_density(valid) + math.log(len(valid) / len(statistics))
        return estimate if math.isfinite(estimate) else -math.inf

    def is_singular(self, statistics: np.ndarray) -> bool:
        """Whether a zero estimate is due to a singular covariance, and not to runs that miss the data."""
        valid = _valid_rows(statistics)
        if len(valid) < 2 or self.epsilon.all():
            return False
        is_fixed = (np.ptp(valid, axis=0) == 0) & (self.epsilon == 0)
        return bool(np.all(valid[0] == self.observed, where=is_fixed))

    @abstractmethod
    def log_density(self, statistics: np.ndarray) -> float:
        """Return the estimate from rows that are all valid."""

    @cached_property
    def tolerance_variance(self) -> np.ndarray:
        """The variance that the tolerance adds to each statistic."""
        return self.epsilon**2

    def spread(self, statistics: np.ndarray) -> np.ndarray:
        """Return the covariance of the rows in this estimator's structure, with their number as divisor."""
        shifted = statistics - statistics[0]  # So that a constant has a variance of exactly zero.
        return COVARIANCES[self.covariance](shifted - shifted.sum(axis=0) / len(shifted))


class GaussianKernel(Estimator):
    """The mean of N(y | x, ε²) over the runs x, which is unbiased for any number of them."""

    stored_name = "GaussianKernel"

    def log_density(self, statistics: np.ndarray) -> float:
        return log_mean_exp(normal_log_density(self.observed - statistics, self.tolerance_variance))


class BallKernel(Estimator):
    """Uniform on the ellipsoid whose semi-axes are ``epsilon``."""

    stored_name = "BallKernel"

    def log_density(self, statistics: np.ndarray) -> float:
        share = np.mean(np.sum(((statistics - self.observed) / self.epsilon) ** 2, axis=1) <= 1)
        half = len(self.observed) / 2
        log_volume = half * math.log(math.pi) - math.lgamma(half + 1) + np.log(self.epsilon).sum()
        return math.log(share) - log_volume if share else -math.inf

    @cached_property
    def tolerance_variance(self) -> np.ndarray:
        return self.epsilon**2 / (len(self.observed) + 2)


class Synthetic(Estimator):
    """A density that is fitted to the runs, and so assumes a shape for them."""

    fewest_valid = 2

    def blur(self, n_rows: int) -> float:
        """Return the share of each run's deviation, in sd, that the density replaces by a normal one."""
        return 1.0


class SyntheticNormal(Synthetic):
    """N(y | mean, covariance + ε²), with the moments of the runs: the synthetic likelihood of Wood (2010)."""

    stored_name = "SyntheticNormal"

    def log_density(self, statistics: np.ndarray) -> float:
        if self.covariance == "diagonal":
            return _diagonal_synthetic(statistics, self.observed, self.tolerance_variance)
        covariance = add_variances(self.spread(statistics), self.tolerance_variance)
        residual = self.observed - statistics.sum(axis=0, keepdims=True) / len(statistics)
        return float(normal_log_density(residual, covariance)[0])


class SyntheticKernelDensity(Synthetic):
    """A normal around each row, with Silverman's (1986) bandwidth for S rows of J: (4 / ((J + 2) S))^(1 / (J + 4)).

    The rows are drawn towards their mean, so that the mixture keeps their covariance, not a wider one.
    """

    stored_name = "SyntheticKernelDensity"

    def blur(self, n_rows: int) -> float:
        return math.sqrt(self._squared_bandwidth(n_rows))

    def _squared_bandwidth(self, n_rows: int) -> float:
        n_statistics = len(self.observed)
        return (4 / ((n_statistics + 2) * n_rows)) ** (2 / (n_statistics + 4))

    def log_density(self, statistics: np.ndarray) -> float:
        squared_bandwidth = self._squared_bandwidth(len(statistics))
        mean = statistics.mean(axis=0)
        centres = mean + math.sqrt(1 - squared_bandwidth) * (statistics - mean)
        covariance = add_variances(squared_bandwidth * self.spread(statistics), self.tolerance_variance)
        return log_mean_exp(normal_log_density(self.observed - centres, covariance))


KERNELS: dict[str, type[Estimator]] = {"gaussian": GaussianKernel, "ball": BallKernel}
DENSITIES: dict[str, type[Estimator]] = {"normal": SyntheticNormal, "kde": SyntheticKernelDensity}
