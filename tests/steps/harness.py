"""Targets with known answers, and the comparison that every sampler of ours must pass.

Tolerances are a fixed number of Monte Carlo standard errors, each from its own effective sample size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

# One comparison in 150,000 fails by chance.
STANDARD_ERRORS = 4.5
# With fewer, the tolerances would let nearly anything through.
FEWEST_EFFECTIVE_DRAWS = 200


class GridDistribution:
    """A distribution by quadrature, from its log density (up to a constant) on a fine, even grid."""

    def __init__(self, grid, log_density):
        self.grid = np.asarray(grid)
        self.weights = np.exp(log_density - np.max(log_density))
        self.weights /= self.weights.sum()

    def mean(self):
        return self.weights @ self.grid

    def var(self):
        return self.weights @ (self.grid - self.mean()) ** 2

    def cdf(self, x):
        return np.interp(x, self.grid, np.cumsum(self.weights) - self.weights / 2)

    def ppf(self, probability):
        return np.interp(probability, np.cumsum(self.weights) - self.weights / 2, self.grid)


def assert_expectation(values, expected, label="", *, bias=0.0, fewest=FEWEST_EFFECTIVE_DRAWS):
    """Check the mean of ``values``, shaped (chain, draw). ``bias`` is a method's own known error."""
    values = np.atleast_2d(np.asarray(values, dtype=float))
    assert np.ptp(values) > 0, f"{label}: never varies"
    effective = float(az.ess(values, method="mean"))
    assert effective >= fewest, f"{label}: only {effective:.0f} effective draws"
    tolerance = STANDARD_ERRORS * values.std() / np.sqrt(effective) + bias
    assert abs(values.mean() - expected) <= tolerance, (
        f"{label}: {values.mean():.5g}, not {expected:.5g} ± {tolerance:.2g}"
    )


def assert_marginal(draws, truth, label="", *, fewest=FEWEST_EFFECTIVE_DRAWS):
    """Check the mean, variance and three quantiles against a frozen SciPy or a grid distribution."""
    draws = np.asarray(draws, dtype=float)
    assert_expectation(draws, truth.mean(), f"mean of {label}", fewest=fewest)
    assert_expectation((draws - truth.mean()) ** 2, truth.var(), f"variance of {label}", fewest=fewest)
    for quantile in truth.ppf(np.array([0.1, 0.5, 0.9])):
        below = f"P({label} <= {quantile:.3g})"
        assert_expectation(draws <= quantile, truth.cdf(quantile), below, fewest=fewest)


@dataclass(frozen=True)
class Target:
    """A model's builder, the exact marginals of its scalar variables, and correlations between them."""

    model: Callable[[], pm.Model]
    marginals: dict
    correlations: dict = field(default_factory=dict)

    def check(self, posterior):
        """Check draws: a mapping from names to arrays shaped (chain, draw), such as ``idata.posterior``."""
        standard = {}
        for name, truth in self.marginals.items():
            assert_marginal(posterior[name], truth, name)
            standard[name] = (np.asarray(posterior[name]) - truth.mean()) / np.sqrt(truth.var())
        for (first, second), correlation in self.correlations.items():
            # The variance of a difference is far more sensitive to a strong correlation than a product is.
            gap = standard[first] - np.sign(correlation) * standard[second]
            assert_expectation(gap**2, 2 - 2 * abs(correlation), f"correlation of {first} and {second}")


MEASUREMENTS = np.array([2.9, 1.1, 3.4, 2.2, 0.7, 2.6, 1.8, 3.9])


def _known_variance():
    def model():
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("theta", 1.0, 2.0), 1.5, observed=MEASUREMENTS)
        return model

    precision = len(MEASUREMENTS) / 1.5**2 + 1 / 2.0**2
    mean = (MEASUREMENTS.sum() / 1.5**2 + 1.0 / 2.0**2) / precision
    return Target(model, {"theta": stats.norm(mean, precision**-0.5)})


def _unknown_variance():
    def model():
        with pm.Model() as model:
            theta, variance = pm.Normal("theta", 1.0, 2.0), pm.Uniform("variance", 0, 6.0)
            pm.Normal("y", theta, pt.sqrt(variance), observed=MEASUREMENTS)
        return model

    thetas, variances = np.linspace(-3, 7, 501), (np.arange(600) + 0.5) / 100
    each = stats.norm.logpdf(MEASUREMENTS[:, None, None], thetas[:, None], np.sqrt(variances))
    joint = np.exp(each.sum(axis=0)) * stats.norm.pdf(thetas[:, None], 1.0, 2.0) + np.finfo(float).tiny
    return Target(
        model,
        {
            "theta": GridDistribution(thetas, np.log(joint.sum(axis=1))),
            "variance": GridDistribution(variances, np.log(joint.sum(axis=0))),
        },
    )


def _bounded():
    def model():
        with pm.Model() as model:
            pm.Uniform("flat", 0, 1)
            pm.Beta("untransformed", 1, 3, default_transform=None)
        return model

    return Target(model, {"flat": stats.uniform(), "untransformed": stats.beta(1, 3)})


def _skewed():
    def model():
        with pm.Model() as model:
            pm.Gamma("x", 1.5, 40.0)
        return model

    return Target(model, {"x": stats.gamma(1.5, scale=1 / 40)})


def _correlated():
    def model():
        with pm.Model() as model:
            a = pm.Normal("a", 0, 1)
            pm.Normal("b", 30 * 0.9 * a, 30 * np.sqrt(1 - 0.9**2))
        return model

    return Target(model, {"a": stats.norm(), "b": stats.norm(0, 30)}, {("a", "b"): 0.9})


TARGETS = {
    "known variance": _known_variance(),
    "unknown variance": _unknown_variance(),
    "bounded": _bounded(),
    "skewed": _skewed(),
    "correlated": _correlated(),
}
