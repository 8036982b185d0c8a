"""The covariance of a Gaussian process over inputs in the unit cube.

    Cov(w(x), w(x')) = variance * f(d),    d = Σ_k β_k (x_k - x'_k)²

With f(d) = exp(-d) and β = -4 log ρ, this is the Π_k ρ_k^(4 (x_k - x'_k)²) / λ_w of Higdon, Gattiker, Williams and
Rightley (2008).
"""

from collections.abc import Sequence
from pkgutil import resolve_name

import numpy as np

from pymc_calib.gp import loops

# Each is a code of the compiled loops, or "module:function", where the function returns f(d) and f'(d) for an array.
FAMILIES: dict[str, int | str] = {
    "squared_exponential": loops.SQUARED_EXPONENTIAL,
    "matern32": loops.MATERN_32,
    "matern52": loops.MATERN_52,
}
# The prior variance of a linear mean's coefficients. A slope of √12 explains all of a weight's variance.
MEANS = {"constant": 0.0, "linear": 12.0}
# Two different categories are then as far apart as the ends of a numeric input's range.
CATEGORY_HEIGHT = 0.5**0.5


class Features:
    """The coordinates of a *point*: one for a numeric input, and one for each category of a categorical input.

    ``n_categories`` is 0 for a numeric input. ``category`` is the code that each feature stands for, or -1.
    """

    def __init__(self, n_categories: Sequence[int] | np.ndarray) -> None:
        self.n_categories = np.array(n_categories, dtype=int)
        self.input = np.repeat(np.arange(len(n_categories)), np.maximum(self.n_categories, 1))
        self.category = np.array([code for count in n_categories for code in range(count) or [-1]], dtype=int)

    def __call__(self, unit: np.ndarray) -> np.ndarray:
        """Expand the last axis from inputs in the unit cube, with codes for the categories, to features."""
        values, codes = unit[..., self.input], self.category
        return np.ascontiguousarray(np.where(codes < 0, values, CATEGORY_HEIGHT * (values == codes)))

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        """Invert a call."""
        parts = np.where(self.category < 0, points, (points > 0) * self.category)
        return parts @ np.eye(len(self.n_categories))[self.input]


def make_kernel(features: Features, family: str = "squared_exponential", mean: str = "constant") -> "Kernel":
    """Return the kernel of a name in ``FAMILIES`` and one in ``MEANS``."""
    form = FAMILIES[family]
    return (
        Kernel(features, form, MEANS[mean])
        if isinstance(form, int)
        else _Profiled(features, form, MEANS[mean])
    )


class Kernel:
    """A compiled family, plus a linear mean of prior variance ``linear``. ``beta`` has an entry for each input."""

    def __init__(self, features: Features, family: int, linear: float) -> None:
        self.n_inputs, self.input_of_feature = len(features.n_categories), features.input
        self._form = family, linear

    def warp(self, points: np.ndarray) -> np.ndarray:
        """Return the points between which distances are measured."""
        return points

    def with_slopes(self, points: np.ndarray) -> np.ndarray:
        """Return :meth:`warp`, and then its slope in each feature."""
        return np.array([points, np.ones(points.shape)])

    @property
    def plain_family(self) -> int | None:
        """The code of the compiled loops, if they give the whole kernel and it has no linear mean."""
        family, linear = self._form
        return None if linear or family == loops.SQUARED_DISTANCE else family

    @property
    def unwarped(self) -> "Kernel":
        """The kernel of the points that :meth:`warp` returns."""
        return self

    def between(
        self, beta: np.ndarray, variance: float, points: np.ndarray, columns: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        """Return the covariance of ``points`` (n, features) with ``columns`` (features, m)."""
        out = (np.zeros if upper else np.empty)((len(points), columns.shape[1]))
        loops.fill_covariance(
            self._form[0], beta[self.input_of_feature], variance, points, columns, upper, out
        )
        return self._with_linear_mean(out, points, columns)

    def within(self, beta: np.ndarray, variance: float, nugget: float, points: np.ndarray) -> np.ndarray:
        """Return the covariance among each set of ``points`` (sets, n, features)."""
        out = loops.covariances_within(self._form[0], beta[self.input_of_feature], variance, nugget, points)
        return self._with_linear_mean(out, points, points.mT)

    def _with_linear_mean(
        self, covariance: np.ndarray, points: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        if linear := self._form[1]:
            covariance += linear * (1 + (points - 0.5) @ (columns - 0.5))
        return covariance

    def diagonal(self, variance: float, points: np.ndarray) -> np.ndarray | float:
        """Return the variance at each of ``points`` (n, features)."""
        linear = self._form[1]
        return variance + (linear and linear * (1 + ((points - 0.5) ** 2).sum(axis=1)))

    def pull_back_between(
        self,
        beta: np.ndarray,
        variance: float,
        points: np.ndarray,
        columns: np.ndarray,
        weights: np.ndarray,
        upper: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of a weighted sum of :meth:`between`: in (beta, variance), and in the points."""
        grad_beta, grad_points = np.zeros(points.shape[-1]), np.zeros(points.shape)
        arguments = beta[self.input_of_feature], variance, points, columns, upper, weights
        grad_variance = loops.pull_back_covariance(*self._form, *arguments, grad_beta, grad_points)
        return self._by_input(grad_beta, grad_variance), grad_points

    def pull_back_within(
        self, beta: np.ndarray, variance: float, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`pull_back_between`, for :meth:`within` and symmetric weights."""
        grad_beta, grad_points = np.zeros(points.shape[-1]), np.zeros(points.shape)
        arguments = beta[self.input_of_feature], variance, points, weights
        grad_variance = loops.pull_back_within(*self._form, *arguments, grad_beta, grad_points)
        return self._by_input(grad_beta, grad_variance), 2 * grad_points

    def _by_input(self, grad_beta: np.ndarray, grad_variance: float) -> np.ndarray:
        gradient = np.empty(self.n_inputs + 1)
        gradient[:-1] = np.bincount(self.input_of_feature, grad_beta, self.n_inputs)
        gradient[-1] = grad_variance
        return gradient


class _Profiled(Kernel):
    """A family that is written in NumPy. The loops give it the distances and, at a variance of 0, the linear mean."""

    def __init__(self, features: Features, profile: str, linear: float) -> None:
        super().__init__(features, loops.SQUARED_DISTANCE, linear)
        self._profile, self._distance = resolve_name(profile), Kernel(features, loops.SQUARED_DISTANCE, 0.0)

    def between(
        self, beta: np.ndarray, variance: float, points: np.ndarray, columns: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        correlation, _ = self._profile(self._distance.between(beta, 1.0, points, columns))
        return variance * correlation + super().between(beta, 0.0, points, columns)

    def within(self, beta: np.ndarray, variance: float, nugget: float, points: np.ndarray) -> np.ndarray:
        correlation, _ = self._profile(self._distance.within(beta, 1.0, 0.0, points))
        return variance * correlation + super().within(beta, 0.0, nugget, points)

    def pull_back_between(
        self,
        beta: np.ndarray,
        variance: float,
        points: np.ndarray,
        columns: np.ndarray,
        weights: np.ndarray,
        upper: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        weights = np.triu(weights) if upper else weights
        value, grad_distance = self._profile(self._distance.between(beta, 1.0, points, columns))
        gradient, grad_points = self._distance.pull_back_between(
            beta, variance, points, columns, weights * grad_distance
        )
        gradient[-1] = np.vdot(weights, value)
        return gradient, grad_points + super().pull_back_between(beta, 0.0, points, columns, weights)[1]

    def pull_back_within(
        self, beta: np.ndarray, variance: float, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        value, grad_distance = self._profile(self._distance.within(beta, 1.0, 0.0, points))
        gradient, grad_points = self._distance.pull_back_within(
            beta, variance, points, weights * grad_distance
        )
        gradient[-1] = np.vdot(weights, value)
        return gradient, grad_points + super().pull_back_within(beta, 0.0, points, weights)[1]
