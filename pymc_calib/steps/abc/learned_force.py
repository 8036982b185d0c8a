"""The learned force: the gradient of a normal likelihood whose moments were regressed in warm-up."""

from collections.abc import Callable

import numpy as np

from pymc_calib.models.abc.term import draw_seeds
from pymc_calib.steps.abc.chain import Anchor, Chain
from pymc_calib.steps.abc.gradients import Gradient
from pymc_calib.steps.abc.regression import Moments, fit_log_density, fit_moments, n_monomials, normal_force
from pymc_calib.steps.abc.target import ABCTarget, thetas_of
from pymc_calib.steps.base import Costs
from pymc_calib.steps.leapfrog import Field

# Maps a position, and the same in the metric, to the statistics' mean and its Jacobian in the metric.
type Mean = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_JITTER = 0.3  # In sds: spreads repeated draws apart, and keeps to a curved posterior.
_FEWEST_VALID_RUNS = 20  # With fewer, no force is better than a fitted one.


class LearnedForce(Gradient):
    """It is frozen after warm-up and depends only on the position and the seeds, so it affects speed alone."""

    is_free = True
    degree = 2

    def n_points(self, size: int) -> int:
        return max(1000, 8 * n_monomials(size))

    def costs(self, target: ABCTarget) -> Costs:
        fit = self.n_points(target.size) * len(target.terms) + target.calls_per_estimate
        return Costs(fit, 0 if self.is_free else (target.size + 1) * len(target.terms))

    def learn(self, chain: Chain, draws: np.ndarray) -> None:
        target, learned = chain.target, chain.learned
        positions = target.rounded(_design(chain, draws, self.n_points(target.size)))
        rows, evaluations = target.evaluate_rows(positions)
        learned.forces, learned.anchors, learned.opaque = [], [], None
        if len(rows) < _FEWEST_VALID_RUNS:
            return
        u = chain.metric.whiten(positions[rows])
        opaque = np.array([evaluation.opaque for evaluation in evaluations])
        if np.ptp(opaque):
            learned.opaque = fit_log_density(u, opaque)
        centre = target.evaluate(target.rounded(chain.metric.centre)) or chain.state
        for index, theta in enumerate(centre.thetas):
            learned.forces.append(self.fit_term(chain, index, u, thetas_of(evaluations, index), theta))
            if chain.sticky:
                statistics = target.simulate(index, theta, chain.state.seeds[index])
                learned.anchors.append(Anchor(theta, statistics))

    def fit_term(
        self, chain: Chain, index: int, u: np.ndarray, thetas: np.ndarray, anchor_theta: np.ndarray
    ) -> Moments | None:
        """Return one term's fit, or None if too few of its runs succeed."""
        seeds = draw_seeds(chain.rng, max(50, len(u) // 20))
        slots = np.arange(len(u)) % len(seeds)
        statistics = chain.target.simulate(index, thetas, seeds[slots])
        anchors = chain.target.simulate(index, anchor_theta, seeds)[slots]
        valid = np.isfinite(statistics[:, 0] + anchors[:, 0])
        if valid.sum() < _FEWEST_VALID_RUNS:
            return None
        estimator = chain.target.terms[index].estimator
        return fit_moments(estimator, u[valid], statistics[valid], anchors[valid], degree=self.degree)

    def mean(self, chain: Chain, index: int, moments: Moments) -> Mean:
        return lambda _, u: moments.mean(u)

    def field(self, chain: Chain, seeds: list[np.ndarray]) -> Field:
        metric, opaque = chain.metric, chain.learned.opaque
        fields = [
            self._term_field(chain, index, fit) for index, fit in enumerate(chain.learned.forces) if fit
        ]

        def field(position: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = chain.target.gradient(position)
            u, force = metric.whiten(position), metric.pull_back(gradient)
            for term_field in fields:
                term_value, term_force = term_field(position, u)
                value, force = value + term_value, force + term_force
            if opaque:
                values, jacobian = opaque(u)
                value, force = value + values[0], force + jacobian[0]
            return value, force

        return field

    def _term_field(
        self, chain: Chain, index: int, moments: Moments
    ) -> Callable[..., tuple[float, np.ndarray]]:
        estimator, anchors = chain.target.terms[index].estimator, chain.learned.anchors
        offset, spread = moments.given(anchors[index].statistics if anchors else np.empty((0, 1)), estimator)
        mean_at, slopes = self.mean(chain, index, moments), moments.log_sd_slopes

        def term_field(position: np.ndarray, u: np.ndarray) -> tuple[float, np.ndarray]:
            mean, jacobian = mean_at(position, u)
            value, grad_mean, grad_log_sd = normal_force(estimator, mean, offset, spread, slopes @ u)
            return value, grad_mean @ jacobian + grad_log_sd @ slopes

        return term_field


class OneSeedJacobian(LearnedForce):
    """The mean comes from the first seed's runs, for more inputs than a quadratic can fit.

    Their forward differences take D + 1 simulations for each gradient.
    """

    is_free = False
    degree = 1

    def __init__(self, step: float) -> None:
        self.step = step

    def n_points(self, size: int) -> int:
        return max(1000, 20 * size)

    def mean(self, chain: Chain, index: int, moments: Moments) -> Mean:
        target = chain.target
        offsets = self.step * chain.metric.stretch(np.eye(target.size) * ~target.integer)
        offsets = np.vstack([np.zeros(target.size), offsets])
        seed = chain.state.seeds[index][:1]
        own_noise = chain.learned.anchors[index].statistics[0] - moments.anchor_mean

        def mean_at(position: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _, evaluations = target.evaluate_rows(position + offsets)
            if len(evaluations) < len(offsets):
                return np.full(len(own_noise), np.nan), moments.log_sd_slopes
            runs = target.simulate_grid(index, evaluations, seed)[:, 0]
            noise = moments.persistence * own_noise * np.exp(moments.log_sd_slopes @ u)
            jacobian = (runs[1:] - runs[0]).T / self.step
            return runs[0] - noise, jacobian - noise[:, None] * moments.log_sd_slopes

        return mean_at


def _design(chain: Chain, draws: np.ndarray, n_points: int) -> np.ndarray:
    """Jitter the chain's draws, which follow a curved posterior; use the metric where they are too few."""
    points = chain.metric.draw(n_points, chain.rng)
    distinct = len(np.unique(draws, axis=0))
    n_near = round(n_points * distinct / (distinct + 2 * chain.target.size))
    near = draws[chain.rng.integers(max(len(draws), 1), size=n_near)]
    points[:n_near] = near + _JITTER * (points[:n_near] - chain.metric.centre)
    return points
