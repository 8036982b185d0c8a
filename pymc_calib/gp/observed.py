"""The density of the observations, given the mean and covariance of their experiments' latents.

A mean is shaped (latents, sets, experiments), and a covariance has one more axis of experiments.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf, dpotri

from pymc_calib.gp.projection import Projection
from pymc_calib.gp.small_matrices import LARGEST_CHOLESKY, bordered_covariance, bordered_logp, factor_each


def observed_logp(
    projection: Projection, mean: np.ndarray, covariance: np.ndarray, multipliers: np.ndarray
) -> np.ndarray:
    """Return the log density for each set, or -inf where rounding has spoilt the covariance."""
    matrix, data, constant = projection.reduce(multipliers)
    factors = _cholesky(bordered_covariance(matrix, data, projection.first_experiment, mean, covariance))
    return bordered_logp(factors, constant)


def _cholesky(matrices: np.ndarray) -> np.ndarray:
    """Factor the lower triangles in place. A factor holds NaN if there is none."""
    if matrices.shape[1] <= LARGEST_CHOLESKY:
        factor_each(matrices)
        return matrices
    for matrix in matrices:
        if dpotrf(matrix.T, clean=0, overwrite_a=1)[1]:
            matrix[:] = np.nan
    return matrices


class Adjoints(NamedTuple):
    by_mean: np.ndarray
    by_covariance: np.ndarray
    by_multipliers: np.ndarray


class Conditioned:
    """One set, factored. If ``logp`` is -inf, the methods are void."""

    def __init__(
        self, projection: Projection, mean: np.ndarray, covariance: np.ndarray, multipliers: np.ndarray
    ) -> None:
        self._projection, self._multipliers = projection, multipliers
        matrix, data, constant = projection.reduce(multipliers[None])
        factors = _cholesky(bordered_covariance(matrix, data, projection.first_experiment, mean, covariance))
        self.logp = float(bordered_logp(factors, constant)[0])
        self._matrix, self._upper = matrix[0], np.asfortranarray(factors[0, :-1, :-1].T)
        self._solved = dtrsv(self._upper, factors[0, -1, :-1])
        first = projection.first_experiment
        self._unit_starts = np.flatnonzero(np.append(True, first[1:] != first[:-1]))

    def _transposed_times(self, values: np.ndarray) -> np.ndarray:
        """Return R' values, shaped (latents, experiments)."""
        sums = np.add.reduceat(self._matrix * values[:, None, None], self._unit_starts)
        return sums.reshape(-1, sums.shape[-1]).T

    def adjoints(self) -> Adjoints:
        """Return the gradients of ``logp``: (latents, experiments), (latents, experiments, experiments), groups."""
        inverse = dpotri(self._upper)[0]
        inverse += np.triu(inverse, 1).T
        weights = (np.outer(self._solved, self._solved) - inverse) / 2
        if len(self._unit_starts) == 1:
            loadings = self._matrix.transpose(2, 0, 1)
            by_covariance = loadings.transpose(0, 2, 1) @ weights @ loadings
        else:
            starts = self._unit_starts
            by_covariance = np.array(
                [
                    np.add.reduceat(
                        np.add.reduceat(weights * loading, starts, axis=1) * loading[:, None], starts
                    )
                    for loading in self._matrix[:, 0].T
                ]
            )
        by_multipliers = self._projection.multiplier_gradient(self._multipliers, self._solved, inverse)
        return Adjoints(self._transposed_times(self._solved), by_covariance, by_multipliers)

    def correction(self, deviation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return what turns a draw of the latents' prior into one of their posterior (Matheron's rule).

        ``deviation`` (latents, experiments) is the draw less its mean. Multiply the result, of the same shape,
        by each latent's covariance with the observed experiments, and add it to the draw.
        """
        experiments = self._projection.first_experiment[:, None] + np.arange(self._projection.width)
        simulated = rng.normal((self._matrix * deviation.T[experiments]).sum(axis=(1, 2)))
        solved = dtrsv(self._upper, dtrsv(self._upper, simulated, trans=1))
        return self._transposed_times(self._solved - solved)
