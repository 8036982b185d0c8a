"""Gaussian processes for each statistic's mean and noise, which few points pin down better than they do a network."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import digamma, polygamma

from pymc_calib.gp.conditioned import NUGGET, RESIDUAL, Component, ConditionedGP
from pymc_calib.gp.kernel import Features, make_kernel
from pymc_calib.gp.mode import maximise
from pymc_calib.storage.records import Record

MOST_POINTS = 500  # The processes' cost grows as its cube, and with more the networks need no help.
_POINTS_IN_FIRST_FIT = 150
# (family, beta summed over the inputs, nugget): a smooth, a wavy, and a rough or noisy simulator.
_STARTS = ("squared_exponential", 1.0, 1e-4), ("squared_exponential", 20.0, 1e-4), ("matern52", 3.0, 0.1)
# The normal priors of the logarithms of beta summed over the inputs, the variance and the nugget: centres, then sds.
# A log variance, whose mean is constant, is held smoother: a few replicates give it dips that are only chance.
_PRIORS = {
    "linear": np.array([[0.0, 0.0, -14.0], [1.5, 2.0, 5.0]]),
    "constant": np.array([[0.0, 0.0, -14.0], [0.75, 2.0, 5.0]]),
}
_LEAST_VARIANCE = 1e-8  # Statistics are scaled to an sd of about 1, and one may have no noise.
_LARGEST_RATIO = 12.0  # Of a point's variance to the fitted one, so that one outlier makes no peak.
_FEWEST_REPLICATES = 5  # Beyond each point's first run. With fewer, a nugget tells the noise better.


@dataclass(frozen=True, eq=False)
class _Process:
    """A process through ``values``, less their ``centre``, that have the variances ``noise``."""

    family: str
    mean: str
    points: np.ndarray
    values: np.ndarray
    noise: np.ndarray
    centre: float
    hyper: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, values: np.ndarray, noise: np.ndarray, mean: str) -> Self:
        """Try each start on some of the points, and refine the best on all."""
        few, size = np.random.default_rng(0).permutation(len(points))[:_POINTS_IN_FIRST_FIT], points.shape[1]
        tried = []
        for family, total, nugget in _STARTS:
            hyper = np.array([*[total / size] * size, 1.0, nugget, 0.0])
            tried.append(
                cls(family, mean, points[few], values[few], noise[few], values.mean(), hyper)._climb()
            )
        return replace(max(tried, key=itemgetter(0))[1], points=points).refitted(values, noise)

    def refitted(self, values: np.ndarray, noise: np.ndarray) -> Self:
        return replace(self, values=values, noise=noise, centre=float(values.mean()))._climb()[1]

    def _climb(self) -> tuple[float, Self]:
        count, size = self.points.shape
        centres, sds = _PRIORS[self.mean].repeat([size, 1, 1], axis=1)
        centres[:size] -= np.log(size)

        def log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
            gp, scores = ConditionedGP(self._component, np.append(np.exp(logs), 0)), (logs - centres) / sds
            grad = (gp.gradient() * gp.hyper)[:RESIDUAL] if np.isfinite(gp.logp) else 0
            return gp.logp - scores @ scores / 2, grad - scores / sds

        bounds = centres + np.outer([-5, 5], sds)
        start = np.log(self.hyper[:RESIDUAL]).clip(*bounds)
        value, logs = maximise(log_posterior, start, bounds, tolerance=0.02 / count, scale=count)
        return value, replace(self, hyper=np.append(np.exp(logs), 0))

    @cached_property
    def _component(self) -> Component:
        kernel = make_kernel(Features([0] * self.points.shape[1]), self.family, self.mean)
        return Component(kernel, self.points, self.values - self.centre, self.noise, 0.0)

    @cached_property
    def gp(self) -> ConditionedGP:
        return ConditionedGP(self._component, self.hyper)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.centre + self.gp.mean(points)

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's mean and variance, given the others."""
        mean, variance = self.gp.leave_one_out(np.arange(len(self.points)))
        return self.centre + mean, variance

    def to_record(self) -> Record:
        return {key: getattr(self, key) for key in self.__dataclass_fields__}


class Moments(NamedTuple):
    """By (statistic, row): the mean, its own variance, and the noise's."""

    mean: np.ndarray
    uncertainty: np.ndarray
    noise: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.uncertainty + self.noise)


@dataclass(frozen=True, eq=False)
class ProcessTrend:
    """The scaled statistics' means and log variances, and the triangular ``whitener`` of their standard scores.

    A score's unit counts the mean's uncertainty. ``axes`` and ``corner`` take scaled inputs to the unit cube.
    """

    axes: np.ndarray
    corner: np.ndarray
    means: list[_Process]
    log_variances: list[_Process]
    whitener: np.ndarray

    @classmethod
    def fit(
        cls, inputs: np.ndarray, unmixer: np.ndarray, scaled: np.ndarray, rounding: np.ndarray
    ) -> tuple[Self, Moments]:
        """Also return the moments at each run as if it had been left out, since the observation was.

        ``scaled`` is (statistic, run), and so is the variance of its ``rounding``. ``unmixer`` undoes the inputs'
        whitening, so that a statistic can ignore one of them.
        """
        points, point_of_run = np.unique(inputs, axis=0, return_inverse=True)
        spans = np.ptp(points @ unmixer, axis=0)
        axes = unmixer / np.where(spans > 0, spans, 1.0)
        corner = (points @ axes).min(axis=0)
        means, log_variances, left_out = zip(
            *(
                _fit_one(points @ axes - corner, point_of_run, *own)
                for own in zip(scaled, rounding, strict=True)
            ),
            strict=True,
        )
        moments = Moments(*np.stack(left_out, axis=1))
        whitener = _whitener((scaled - moments.mean) / moments.sd)
        return cls(axes, corner, list(means), list(log_variances), whitener), moments

    def __call__(self, inputs: np.ndarray) -> Moments:
        distinct, rows = np.unique(inputs, axis=0, return_inverse=True)
        points = distinct @ self.axes - self.corner
        mean, uncertainty = np.stack([own.gp.marginal(points) for own in self.means], axis=1)
        mean += [[own.centre] for own in self.means]
        noise = np.exp([own(points) for own in self.log_variances])
        return Moments(mean[:, rows], uncertainty[:, rows], noise[:, rows])

    def at(
        self, inputs: np.ndarray, *, with_grad: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the means and sds at one point, and the gradients (statistic, input) of the means and log sds."""
        point = inputs @ self.axes - self.corner
        mean, variance = np.stack(
            [own.gp.at_point(point, variance=True, gradients=with_grad) for own in self.means], axis=1
        )
        logs = np.array(
            [own.gp.at_point(point, variance=False, gradients=with_grad)[0] for own in self.log_variances]
        )
        noise = np.exp(logs[:, 0] + [own.centre for own in self.log_variances])
        total = variance[:, 0] + noise
        by_log_sd = (variance[:, 1:] + noise[:, None] * logs[:, 1:]) / (2 * total[:, None])
        centres = [own.centre for own in self.means]
        return mean[:, 0] + centres, np.sqrt(total), mean[:, 1:] @ self.axes.T, by_log_sd @ self.axes.T

    def to_record(self) -> Record:
        return vars(self) | {
            key: [own.to_record() for own in getattr(self, key)] for key in ("means", "log_variances")
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parts: Record = {key: [_Process(**own) for own in record[key]] for key in ("means", "log_variances")}
        return cls(**record | parts)


def _fit_one(
    points: np.ndarray, point_of_run: np.ndarray, values: np.ndarray, rounding: np.ndarray
) -> tuple[_Process, _Process, np.ndarray]:
    counts = np.bincount(point_of_run)
    means, freedom = np.bincount(point_of_run, values) / counts, np.maximum(counts - 1, 1)
    variances = np.bincount(point_of_run, (values - means[point_of_run]) ** 2) / freedom
    if (is_single := counts == 1).any():
        # A single run shows its noise by how far it lies from its neighbours' prediction.
        is_pooled = (counts - 1).sum() >= _FEWEST_REPLICATES
        pooled = np.average(variances, weights=counts - 1) if is_pooled else 0.0
        first = _Process.fit(points, means, pooled / counts + _LEAST_VARIANCE, "linear")
        expected, spread = first.left_out()
        level = pooled if is_pooled else first.hyper[NUGGET]
        variances = np.where(is_single, level * (means - expected) ** 2 / spread, variances)
    least = np.bincount(point_of_run, rounding) / counts + _LEAST_VARIANCE
    log_variance = _log_variance(points, np.maximum(variances, least), freedom)
    noise = np.exp(log_variance(points))
    mean = _Process.fit(points, means, noise / counts, "linear")
    # The other points' prediction, updated by the point's other runs.
    expected, spread = mean.left_out()
    doubt = np.maximum(spread - noise / counts, 0)
    gain = (doubt / (doubt * (counts - 1) + noise))[point_of_run]
    surplus = (counts * means - (counts - 1) * expected)[point_of_run] - values
    noise = noise[point_of_run]
    return mean, log_variance, np.array([expected[point_of_run] + gain * surplus, gain * noise, noise])


def _log_variance(points: np.ndarray, variances: np.ndarray, freedom: np.ndarray) -> _Process:
    """Fit the logarithms, less a chi-square's known bias. A step of Fisher scoring then makes better use of them."""
    half = freedom / 2
    first = _Process.fit(points, np.log(variances * half) - digamma(half), polygamma(1, half), "constant")
    logs = first(points)
    return first.refitted(logs + np.minimum(variances / np.exp(logs), _LARGEST_RATIO) - 1, 1 / half)


def _whitener(scores: np.ndarray) -> np.ndarray:
    """Correlations are shrunk by the share of their squares that chance would give."""
    (size, count), eye = scores.shape, np.eye(len(scores))
    covariance = scores @ scores.T / count
    # A statistic with no noise of its own has scores near 0, which say nothing of the mean's errors.
    sds = np.sqrt(np.maximum(covariance.diagonal(), 0.5))
    correlation = covariance / np.outer(sds, sds) * (1 - eye)
    pairs = correlation[np.triu_indices(size, 1)]
    share = np.clip(np.square(1 - pairs**2).sum() / count / (pairs @ pairs + 1e-12), 1e-6, 1)
    return solve_triangular(
        sds[:, None] * np.linalg.cholesky((1 - share) * correlation + eye), eye, lower=True
    )
