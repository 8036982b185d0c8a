"""The covariance of a Gaussian process over inputs in the unit cube."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_calib.gp import loops

FAMILIES = {
    "squared_exponential": loops.SQUARED_EXPONENTIAL,
    "matern32": loops.MATERN_32,
    "matern52": loops.MATERN_52,
}
# The prior variance of a linear mean's coefficients. A slope of √12 explains all of a weight's variance.
MEANS = {"constant": 0.0, "linear": 12.0}
# Two different categories are then as far apart as the ends of a numeric input's range.
CATEGORY_HEIGHT = 0.5**0.5


class Kernel:
    """A family of covariances, as a function of the squared distance Σ β (x - x')².

    It acts on *features*: a numeric input is one, and a categorical input has one for each category.
    ``n_categories`` is 0 for a numeric input. ``beta`` has an entry for each input.
    """

    def __init__(
        self, n_categories: Sequence[int], family: str = "squared_exponential", mean: str = "constant"
    ) -> None:
        self.n_categories = np.array(n_categories, dtype=int)
        self.n_inputs = len(self.n_categories)
        self.input_of_feature = np.repeat(np.arange(self.n_inputs), np.maximum(self.n_categories, 1))
        self._form = FAMILIES[family], MEANS[mean]

    @cached_property
    def category_of_feature(self) -> np.ndarray:
        """The code that each feature stands for, or -1 for a numeric input."""
        return np.array([code for count in self.n_categories for code in range(count) or [-1]], dtype=int)

    def features(self, unit: np.ndarray) -> np.ndarray:
        """Expand the last axis from inputs, with codes for the categories, to features."""
        values, codes = unit[..., self.input_of_feature], self.category_of_feature
        return np.ascontiguousarray(np.where(codes < 0, values, CATEGORY_HEIGHT * (values == codes)))

    def between(
        self,
        beta: np.ndarray,
        variance: float,
        points: np.ndarray,
        columns: np.ndarray,
        *,
        upper: bool = False,
    ) -> np.ndarray:
        """Return the covariance of ``points`` (n, features) with ``columns`` (features, m)."""
        out = (np.zeros if upper else np.empty)((len(points), columns.shape[1]))
        loops.fill_covariance(*self._form, beta[self.input_of_feature], variance, points, columns, upper, out)
        return out

    def within(self, beta: np.ndarray, variance: float, nugget: float, points: np.ndarray) -> np.ndarray:
        """Return the covariance among each set of ``points`` (sets, n, features)."""
        return loops.covariances_within(*self._form, beta[self.input_of_feature], variance, nugget, points)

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
        *,
        upper: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of a weighted sum of :meth:`between`: in (beta, variance), and in the points."""
        by_beta, by_points = np.zeros(points.shape[-1]), np.zeros(points.shape)
        arguments = beta[self.input_of_feature], variance, points, columns, upper, weights
        by_variance = loops.pull_back_covariance(*self._form, *arguments, by_beta, by_points)
        return self._by_input(by_beta, by_variance), by_points

    def pull_back_within(
        self, beta: np.ndarray, variance: float, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`pull_back_between`, for :meth:`within` and symmetric weights."""
        by_beta, by_points = np.zeros(points.shape[-1]), np.zeros(points.shape)
        arguments = beta[self.input_of_feature], variance, points, weights
        by_variance = loops.pull_back_within(*self._form, *arguments, by_beta, by_points)
        return self._by_input(by_beta, by_variance), 2 * by_points

    def _by_input(self, by_beta: np.ndarray, by_variance: float) -> np.ndarray:
        gradient = np.empty(self.n_inputs + 1)
        gradient[:-1] = np.bincount(self.input_of_feature, by_beta, self.n_inputs)
        gradient[-1] = by_variance
        return gradient
