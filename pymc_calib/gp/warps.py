"""Warps of an input's unit interval onto itself, which let a process vary faster at one end than at the other.

    w(u) = log(1 + (exp(a) - 1) u) / a

The rate a = 0 changes nothing, and a = log(upper / lower) gives the logarithm of the input. Beyond the interval a
warp goes on as a straight line.
"""

import math

import numpy as np
from numba import njit

from pymc_calib.gp.kernel import Kernel

# Below this rate the formula loses its digits, and its series is used.
_SMALL_RATE = 1e-5


@njit(cache=True, nogil=True, error_model="numpy")
def warped(points: np.ndarray, rates: np.ndarray, n_derivatives: int) -> np.ndarray:
    """Return w for ``points`` (n, features) and then, as far as asked, ∂w/∂u and ∂w/∂a within the interval."""
    out = np.empty((1 + n_derivatives, *points.shape))
    for feature, rate in enumerate(rates):
        growth = math.expm1(rate)
        for row in range(len(points)):
            given = points[row, feature]
            inside = min(max(given, 0.0), 1.0)
            if abs(rate) < _SMALL_RATE:
                grad_rate = inside * (1 - inside) / 2
                value, slope = inside + rate * grad_rate, 1 + rate * (0.5 - inside)
            else:
                value, share = math.log1p(growth * inside) / rate, 1 / (rate * (1 + growth * inside))
                slope, grad_rate = growth * share, (1 + growth) * inside * share - value / rate
            out[0, row, feature] = value + slope * (given - inside)
            if n_derivatives > 0:
                out[1, row, feature] = slope
            if n_derivatives > 1:
                out[2, row, feature] = grad_rate
    return out


class WarpedKernel(Kernel):
    """A ``kernel`` of warped points. ``rates`` has an entry for each input, which is 0 for a categorical one."""

    def __init__(self, kernel: Kernel, rates: np.ndarray) -> None:
        self.n_inputs, self.input_of_feature = kernel.n_inputs, kernel.input_of_feature
        self._kernel, self._rates = kernel, rates[kernel.input_of_feature]
        self._latest = np.empty(0), np.empty(0)

    def warp(self, points: np.ndarray) -> np.ndarray:
        return warped(points.reshape(-1, points.shape[-1]), self._rates, 0).reshape(points.shape)

    @property
    def unwarped(self) -> Kernel:
        return self._kernel

    def with_slopes(self, points: np.ndarray) -> np.ndarray:
        return warped(points.reshape(-1, points.shape[-1]), self._rates, 1).reshape(2, *points.shape)

    def _columns(self, columns: np.ndarray) -> np.ndarray:
        # A sampler passes the runs' own columns time after time.
        latest = self._latest
        if latest[0] is not columns:
            latest = self._latest = columns, self.warp(columns.T.copy()).T.copy()
        return latest[1]

    def between(
        self, beta: np.ndarray, variance: float, points: np.ndarray, columns: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        return self._kernel.between(beta, variance, self.warp(points), self._columns(columns), upper)

    def within(self, beta: np.ndarray, variance: float, nugget: float, points: np.ndarray) -> np.ndarray:
        return self._kernel.within(beta, variance, nugget, self.warp(points))

    def pull_back_between(
        self,
        beta: np.ndarray,
        variance: float,
        points: np.ndarray,
        columns: np.ndarray,
        weights: np.ndarray,
        upper: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        (moved, slopes), runs = self.with_slopes(points), self._columns(columns)
        gradient, grad_points = self._kernel.pull_back_between(beta, variance, moved, runs, weights, upper)
        return gradient, grad_points * slopes

    def pull_back_within(
        self, beta: np.ndarray, variance: float, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        moved, slopes = self.with_slopes(points)
        gradient, grad_points = self._kernel.pull_back_within(beta, variance, moved, weights)
        return gradient, grad_points * slopes
