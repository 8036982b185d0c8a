"""A process on thousands of runs, reduced to two smooth surfaces that cost microseconds a point.

The mean is that of the process in ``inducing.py``. That one's variance costs the square of its centres at each point,
so its logarithm is fitted by a second surface, and its correlation by a stationary one:

    Cov(w(x), w(x')) = sd(x) sd(x') ρ(x - x')

Beyond the unit cube, the log variance goes from its value at the nearest face to the prior's.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from pymc_calib.gp.conditioned import VARIANCE, nugget_of
from pymc_calib.gp.kernel import Features, Kernel, make_kernel
from pymc_calib.gp.surface_loops import kernel_sums

# The kernel of the log variance, and of ρ.
FAMILY = "matern52"
_POINTS_PER_CHUNK = 32


@dataclass(frozen=True, eq=False)
class Surfaces:
    """What is stored. Centres are warped points, one in each column.

    The log variance is ``level`` plus its own sum of kernels. ρ has the process's β times ``stretch``, and ``growth``
    has each feature's rate at which the runs are forgotten beyond the cube.
    """

    centres: np.ndarray
    coefficients: np.ndarray
    variance_centres: np.ndarray
    variance_coefficients: np.ndarray
    variance_beta: np.ndarray
    level: float
    stretch: float
    growth: np.ndarray

    def to_record(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def seconds(self, n_points: int) -> float:
        """Estimate the time of one set's moments, in a batch."""
        return 3e-9 * n_points * (len(self.coefficients) + len(self.variance_coefficients) + n_points)


class KernelSum:
    """The covariance with the ``centres`` (features, n), times the ``coefficients``."""

    def __init__(
        self, kernel: Kernel, beta: np.ndarray, variance: float, centres: np.ndarray, coefficients: np.ndarray
    ) -> None:
        self.beta, self.centres, self.coefficients = beta, centres, coefficients
        self._kernel, self._variance, self._family = kernel, variance, kernel.plain_family
        self._arrays = beta[kernel.input_of_feature], centres, variance * coefficients

    def __call__(self, points: np.ndarray, *, gradients: bool = False) -> np.ndarray:
        """Return a row for each point: the value and then, if asked, its gradient."""
        if self._family is not None:
            return kernel_sums(self._family, *self._arrays, points, gradients)
        out = np.empty((len(points), 1 + points.shape[1] * gradients))
        for start in range(0, len(points), _POINTS_PER_CHUNK):
            rows = slice(start, start + _POINTS_PER_CHUNK)
            arguments = self.beta, self._variance, points[rows], self.centres
            out[rows, 0] = self._kernel.between(*arguments) @ self.coefficients
            if gradients:
                weights = np.tile(self.coefficients, (len(out[rows]), 1))
                out[rows, 1:] = self._kernel.pull_back_between(*arguments, weights)[1]
        return out


class SurfaceGP:
    """Predicts as a :class:`ConditionedGP` does, at the hyperparameters that the ``surfaces`` were fitted with."""

    logp = 0.0  # At fixed hyperparameters the runs' density is a constant.

    def __init__(self, kernel: Kernel, hyper: np.ndarray, features: Features, surfaces: Surfaces) -> None:
        self.hyper, self._level = hyper, surfaces.level
        self._kernel, self._plain = kernel, make_kernel(features, FAMILY)
        beta, own = hyper[:VARIANCE], surfaces
        self._mean = KernelSum(self._kernel.unwarped, beta, hyper[VARIANCE], own.centres, own.coefficients)
        self._log = KernelSum(
            self._plain, own.variance_beta, 1.0, own.variance_centres, own.variance_coefficients
        )
        self._nugget, self._log_prior = nugget_of(hyper), math.log(hyper[VARIANCE])
        self._short, self._forgetting = own.stretch * beta, own.growth**2

    def around(self, points: np.ndarray) -> Self:
        return self

    def _log_variance(self, warped: np.ndarray, *, gradients: bool = False) -> np.ndarray:
        """Return it as a :class:`KernelSum` would. It has no nugget."""
        inside = np.minimum(np.maximum(warped, 0.0), 1.0)
        out = self._log(inside, gradients=gradients)
        out[:, 0] += self._level
        if np.count_nonzero(beyond := warped - inside):
            distance, room = np.sqrt(beyond**2 @ self._forgetting), (self._log_prior - out[:, 0]).clip(min=0)
            kept = np.where(room > 0, np.exp(-distance), 1.0)
            out[:, 0] += room * (1 - kept)
            if gradients:
                outward = room[:, None] * (beyond * self._forgetting / distance.clip(min=1e-300)[:, None])
                out[:, 1:] = kept[:, None] * np.where(beyond == 0, out[:, 1:], outward)
        return out

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._mean(self._kernel.warp(points))[:, 0]

    def marginal(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        warped = self._kernel.warp(points)
        return self._mean(warped)[:, 0], np.exp(self._log_variance(warped)[:, 0]) + self._nugget

    def conditional(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sets = self._kernel.warp(points)
        warped, covariance = sets.reshape(-1, sets.shape[-1]), self._plain.within(self._short, 1.0, 0.0, sets)
        sds = np.exp(self._log_variance(warped) / 2).reshape(*sets.shape[:2], 1)
        covariance *= sds
        covariance *= sds.mT
        np.einsum("sii->si", covariance)[:] += self._nugget
        return self._mean(warped).reshape(sets.shape[:2]), covariance

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray:
        (warped, stretches), out = self._kernel.with_slopes(point[None]), np.zeros((2, len(point) + 1))
        width = 1 + len(point) * gradients
        out[0, :width] = self._mean(warped, gradients=gradients)
        if variance:
            (logs,) = self._log_variance(warped, gradients=gradients)
            own = math.exp(logs[0])
            out[1, 0], out[1, 1:width] = own + self._nugget, own * logs[1:]
        out[:, 1:] *= stretches
        return out

    def pull_back(
        self, points: np.ndarray, grad_mean: np.ndarray, grad_covariance: np.ndarray, *, hyper: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """As that of a :class:`ConditionedGP`. The hyperparameters are fixed, so their gradient is 0."""
        warped, stretches = self._kernel.with_slopes(points)
        means, logs = self._mean(warped, gradients=True), self._log_variance(warped, gradients=True)
        sds = np.exp(logs[:, 0] / 2)
        weights = (grad_covariance * np.outer(sds, sds))[None]
        grad_logs = (weights * self._plain.within(self._short, 1.0, 0.0, warped[None]))[0].sum(axis=1)
        gradient = self._plain.pull_back_within(self._short, 1.0, warped[None], weights)[1][0]
        gradient += grad_mean[:, None] * means[:, 1:] + grad_logs[:, None] * logs[:, 1:]
        return gradient * stretches, np.zeros(len(self.hyper))
