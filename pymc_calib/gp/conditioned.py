"""One component's Gaussian process, factored at one setting of its hyperparameters.

The runs' weights on a basis vector φ are independent of the other components' (Higdon et al. 2008):

    ŵ ~ N(0, C),    C = R / λ_w + (1 / λ_s + 1 / (λ_η φ'φ)) I + the runs' own noise

At new points, whose covariance is K among themselves and k with the runs, w ~ N(k' C⁻¹ ŵ, K - k' C⁻¹ k).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg.blas import dsyr, dtrmm, dtrsm, dtrsv
from scipy.linalg.lapack import dpotrf, dpotri, dpstrf, dtrtri

from pymc_calib.gp.cholesky import LARGEST_BLOCK, factor_and_whiten, padded, whiten_columns, whitened_products
from pymc_calib.gp.kernel import Kernel
from pymc_calib.gp.loops import moments_at
from pymc_calib.gp.small_matrices import condition_each

# A row of hyperparameters is beta for each input, then 1/λ_w, 1/λ_s and 1/λ_η.
VARIANCE, NUGGET, RESIDUAL = -3, -2, -1
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# This share of the variance is added to the nugget. Without it, a polynomial simulator drives the variance up and
# β down until rounding error rules the density, and a chain sticks there.
JITTER = 1e-12

# These decide only speed. A chunk of 384 KiB stays in a core's cache. Small sets are conditioned in compiled loops,
# where NumPy's cost for a call exceeds the arithmetic; and a few points would leave a tile's lanes idle.
_NUMBERS_PER_CHUNK = 49_152
_FEWEST_POINTS_PER_CHUNK = 128
_MOST_POINTS_IN_A_SMALL_SET = 8
_FEWEST_POINTS_TO_VECTORISE = 12


def nugget_of(hyper: np.ndarray) -> float:
    return hyper[NUGGET] + JITTER * hyper[VARIANCE]


@dataclass(frozen=True, eq=False)
class Component:
    """The runs' weights on one basis vector φ, with their own noise variance and 1/φ'φ."""

    kernel: Kernel
    points: np.ndarray
    weights: np.ndarray
    noise: np.ndarray
    residual_share: float

    @cached_property
    def columns(self) -> np.ndarray:
        return np.ascontiguousarray(self.points.T)

    @cached_property
    def warped(self) -> np.ndarray:
        return self.kernel.warp(self.points)

    @cached_property
    def warped_columns(self) -> np.ndarray:
        return np.ascontiguousarray(self.warped.T)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, points=self.points[rows], weights=self.weights[rows], noise=self.noise[rows])

    def with_runs(self, points: np.ndarray, weights: np.ndarray, noise: float) -> Self:
        points, noises = np.vstack([self.points, points]), np.append(self.noise, np.full(len(points), noise))
        return replace(self, points=points, weights=np.append(self.weights, weights), noise=noises)

    def diagonal(self, hyper: np.ndarray) -> np.ndarray:
        """Return the variance that each run has on its own."""
        return self.noise + (nugget_of(hyper) + hyper[RESIDUAL] * self.residual_share)

    def hyper_gradient(self, grad_kernel: np.ndarray, grad_diagonal: float) -> np.ndarray:
        """Extend a gradient in (beta, variance) to a whole row of hyperparameters."""
        gradient = np.append(grad_kernel, [grad_diagonal, grad_diagonal * self.residual_share])
        gradient[VARIANCE] += JITTER * grad_diagonal
        return gradient


class ConditionedGP:
    """The exact Gaussian process. If its covariance cannot be factored, ``logp`` is -inf and the rest is void.

    Points are in the kernel's features. Predictions carry the nugget, independently for each point.
    """

    def __init__(self, component: Component, hyper: np.ndarray) -> None:
        self.component, self.hyper = component, hyper
        self._kernel, self._shape = component.kernel, (hyper[:VARIANCE], hyper[VARIANCE])
        matrix = self._kernel.between(*self._shape, component.points, component.columns, upper=True)
        factor = factor_and_whiten if len(matrix) <= LARGEST_BLOCK else _factor_and_whiten_by_lapack
        self._whitened: np.ndarray
        self._whitened, logp = factor(matrix, component.diagonal(hyper), component.weights)
        self._factor = matrix.T
        self.logp = logp - len(matrix) * LOG_ROOT_TWO_PI if math.isfinite(logp) else -math.inf

    @cached_property
    def coefficients(self) -> np.ndarray:
        """C⁻¹w: the mean at a point is its covariance with the runs times these."""
        return dtrsv(self._factor, self._whitened, lower=1, trans=1)

    def around(self, points: np.ndarray) -> "ConditionedGP":
        """Return the exact process that predicts at ``points``."""
        return self

    def conditional(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean (sets, n) and covariance (sets, n, n) at each set of ``points`` (sets, n, features)."""
        cross = self._whitened_cross(points.reshape(-1, points.shape[-1])).reshape(*points.shape[:2], -1)
        covariance = self._kernel.within(*self._shape, nugget_of(self.hyper), points)
        if points.shape[1] <= _MOST_POINTS_IN_A_SMALL_SET:
            return condition_each(cross, self._whitened, covariance), covariance
        covariance -= cross @ cross.transpose(0, 2, 1)
        return cross @ self._whitened, covariance

    def marginal(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance at each of ``points`` (n, features)."""
        warped = self._kernel.warp(points)
        if self._suits_tiles(points):
            mean, explained = self._moments_by_tiles(warped)
        # Multiplying by the inverse is faster than solving, once there are enough points to pay for it.
        elif len(points) > 2 * len(self._whitened):
            mean, explained = self._moments_by_inverse(warped)
        else:
            cross = self._whitened_cross(points)
            mean, explained = cross @ self._whitened, np.vecdot(cross, cross)
        variance = self._kernel.unwarped.diagonal(self.hyper[VARIANCE], warped) - explained
        return mean, np.maximum(variance, 0.0) + nugget_of(self.hyper)

    def _suits_tiles(self, points: np.ndarray) -> bool:
        return len(self._whitened) <= LARGEST_BLOCK and len(points) >= _FEWEST_POINTS_TO_VECTORISE

    @cached_property
    def _padded(self) -> np.ndarray:
        return padded(self._factor.T)

    def _moments_by_tiles(self, points: np.ndarray) -> np.ndarray:
        """Return the mean at each of the warped ``points``, and the variance that the runs explain."""
        if len(points) <= _FEWEST_POINTS_PER_CHUNK:
            return whitened_products(self._padded, self._cross_by_run(points), self._whitened)
        crosses = (self._cross_by_run(points[chunk]) for chunk in _chunks(len(points), len(self._whitened)))
        return np.hstack([whitened_products(self._padded, cross, self._whitened) for cross in crosses])

    def _moments_by_inverse(self, points: np.ndarray) -> np.ndarray:
        inverse, out = np.asfortranarray(dtrtri(self._factor, lower=1)[0].T), np.empty((2, len(points)))
        for chunk in _chunks(len(points), len(inverse)):
            cross = self._cross_by_run(points[chunk])
            out[0, chunk] = self.coefficients @ cross
            whitened = dtrmm(1.0, inverse, cross.T, side=1, overwrite_b=1).T
            out[1, chunk] = np.einsum("rp,rp->p", whitened, whitened)
        return out

    def mean(self, points: np.ndarray) -> np.ndarray:
        """Return the mean alone, which is far cheaper than :meth:`marginal` for many runs."""
        chunks = _chunks(len(points), len(self._whitened))
        return np.concatenate([self._cross(points[chunk]) @ self.coefficients for chunk in chunks])

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray:
        """Return a row for the mean and one for the variance: the value, then its gradient; 0 if not asked for."""
        if gradients and (fixed := self._for_one_point):
            warped = self._kernel.with_slopes(point[None])
            out = moments_at(*fixed[:3], warped[0, 0], warped[1, 0], *fixed[3:], variance)
            if variance:
                out[1, 0] += nugget_of(self.hyper)
            else:
                out[1] = 0.0
            return out
        points, out = point[None], np.zeros((2, len(point) + 1))
        if variance:
            out[:, 0] = np.ravel(self.marginal(points))
        else:
            out[0, 0] = self._cross(points)[0] @ self.coefficients
        if gradients:
            columns, weights = self.component.columns, self.coefficients[None]
            out[0, 1:] = self._kernel.pull_back_between(*self._shape, points, columns, weights)[1][0]
        if gradients and variance:
            out[1, 1:] = self.pull_back(points, np.zeros(1), np.ones((1, 1)))[0][0]
        return out

    @cached_property
    def _for_one_point(self) -> tuple | None:
        """The arguments of :func:`moments_at` that never change, if it serves this kernel."""
        if (family := self._kernel.unwarped.plain_family) is None:
            return None
        beta, columns = self._shape[0][self._kernel.input_of_feature], self.component.warped_columns
        return family, beta, self._shape[1], columns, self._factor.T, self.coefficients

    def leave_one_out(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of each chosen run's weight, noise included, given the other runs.

        With P = C⁻¹, these are ŵ_i - (P ŵ)_i / P_ii and 1 / P_ii.
        """
        precision = dpotri(self._factor, lower=1)[0].diagonal()[rows]
        return self.component.weights[rows] - self.coefficients[rows] / precision, 1 / precision

    def gradient(self) -> np.ndarray:
        """Return the gradient of ``logp`` in the hyperparameters: tr((αα' - C⁻¹) ∂C) / 2, with α = C⁻¹ŵ."""
        return self._pull_back_runs(self._twice_own_adjoint())

    def gradient_with_points(self) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`gradient`, and also the gradient in the runs' own points."""
        own, upper = self.component, np.triu(self._twice_own_adjoint())
        adjoint = (upper + upper.T) / 2
        adjoint.reshape(-1)[:: len(adjoint) + 1] /= 2
        grad_kernel, grad_points = self._kernel.pull_back_between(
            *self._shape, own.points, own.columns, adjoint
        )
        return own.hyper_gradient(grad_kernel, adjoint.trace()), 2 * grad_points

    def pull_back(
        self, points: np.ndarray, grad_mean: np.ndarray, grad_covariance: np.ndarray, *, hyper: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Carry gradients in one set's :meth:`conditional` back to its ``points`` (n, features).

        With ``hyper``, the second result is the gradient in the hyperparameters, that of ``logp`` included.
        """
        solved = _solve(self._factor, self._whitened_cross(points), transposed=True)
        spread = grad_covariance @ solved
        weights = grad_mean[:, None] * self.coefficients - 2 * spread
        columns = self.component.columns
        grad_cross, grad_points = self._kernel.pull_back_between(*self._shape, points, columns, weights)
        grad_within, grad_own = self._kernel.pull_back_within(
            *self._shape, points[None], grad_covariance[None]
        )
        gradient = np.zeros(len(self.hyper))
        if hyper:
            half = solved.T @ (spread - grad_mean[:, None] * self.coefficients)
            gradient = self._pull_back_runs(self._twice_own_adjoint() + half + half.T)
            gradient[:NUGGET] += grad_cross + grad_within
            gradient[VARIANCE:RESIDUAL] += np.array([JITTER, 1.0]) * grad_covariance.trace()
        return grad_points + grad_own[0], gradient

    def _cross(self, points: np.ndarray) -> np.ndarray:
        return self._kernel.between(*self._shape, points, self.component.columns)

    def _cross_by_run(self, warped: np.ndarray) -> np.ndarray:
        return self._kernel.unwarped.between(*self._shape, self.component.warped, warped.T.copy())

    def _whitened_cross(self, points: np.ndarray) -> np.ndarray:
        if self._suits_tiles(points):
            return whiten_columns(self._factor.T, self._cross_by_run(self._kernel.warp(points)))
        return _solve(self._factor, self._cross(points))

    def _twice_own_adjoint(self) -> np.ndarray:
        """Return αα' - C⁻¹, in the upper triangle."""
        adjoint = dsyr(-1.0, self.coefficients, a=dpotri(self._factor, lower=1)[0], lower=1, overwrite_a=1)
        return np.negative(adjoint, out=adjoint).T

    def _pull_back_runs(self, twice_adjoint: np.ndarray) -> np.ndarray:
        # The upper triangle stands for both, so only the diagonal is halved.
        component = self.component
        twice_adjoint.reshape(-1)[:: len(twice_adjoint) + 1] /= 2
        grad_kernel, _ = self._kernel.pull_back_between(
            *self._shape, component.points, component.columns, twice_adjoint, upper=True
        )
        return component.hyper_gradient(grad_kernel, twice_adjoint.trace())


def _factor_and_whiten_by_lapack(
    matrix: np.ndarray, diagonal: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, float]:
    matrix.reshape(-1)[:: len(matrix) + 1] += diagonal
    if dpotrf(matrix.T, lower=1, clean=0, overwrite_a=1)[1]:
        return values, math.nan
    whitened = dtrsv(matrix.T, values, lower=1)
    return whitened, float(-0.5 * (whitened @ whitened) - np.log(matrix.diagonal()).sum())


def _solve(factor: np.ndarray, rows: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    """Solve a triangular system for each of ``rows``, which are overwritten."""
    if len(rows) == 1:
        return dtrsv(factor, rows[0], lower=1, trans=transposed, overwrite_x=1)[None]
    return dtrsm(1.0, factor, rows.T, lower=1, trans_a=transposed, overwrite_b=1).T


def _chunks(n_points: int, n_runs: int) -> list[slice]:
    """Split points so that their covariance with the runs stays in the processor's cache."""
    step = max(_NUMBERS_PER_CHUNK // n_runs, _FEWEST_POINTS_PER_CHUNK)
    return [slice(start, start + step) for start in range(0, n_points, step)]


def covariance_root(covariance: np.ndarray) -> np.ndarray:
    """Return A with A A' equal to each covariance in a stack, even if rounding has made it singular."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        roots = np.zeros(covariance.shape)
    for item in np.ndindex(covariance.shape[:-2]):
        factor, pivots, rank, _ = dpstrf(covariance[item], lower=1)
        roots[item][pivots - 1, :rank] = np.tril(factor[:, :rank])
    return roots
