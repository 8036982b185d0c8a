"""Small experiments on a simulator, shared by warm-up and the pilot check."""

import math

import numpy as np
from scipy.special import ndtri

from pymc_calib.models.abc.estimators import Estimator, shrunk_covariance
from pymc_calib.models.abc.term import ABCTerm, draw_seeds
from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.target import ABCTarget

LEAST_SMOOTHNESS = 0.3  # Smooth simulators give nearly 1, and the chaotic blowfly nearly 0.
MOST_NOISE = 2.0  # With a larger sd of the log likelihood, one lucky estimate holds a chain for long.
SIGNIFICANCE = 0.001  # Strict, since every statistic is tested.
N_SEEDS = 30  # Over a few positions, these tell a correlation of 0 from one of 0.3.
_N_SUBSETS = 100  # Enough for an sd that only decides on a warning.


def smoothness(target: ABCTarget, index: int, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each statistic, how much of a seed's noise at the first position persists at the others.

    This is a correlation across seeds: 1 if the simulator is smooth for a fixed seed, and 0 if a move is as
    good as a new seed. It is NaN for a statistic that shows no noise.
    """
    _, evaluations = target.evaluate_rows(positions)
    first, *others = target.simulate_grid(index, evaluations, draw_seeds(rng, N_SEEDS))
    products = np.zeros((3, first.shape[1]))
    for other in others:
        valid = np.isfinite(first[:, 0] + other[:, 0])
        if valid.sum() > 2:
            here, there = (
                scores - scores.mean(axis=0) for scores in map(normal_scores, (first[valid], other[valid]))
            )
            products += np.sum([here * there, here**2, there**2], axis=1)
    with np.errstate(invalid="ignore"):
        return products[0] / np.sqrt(products[1] * products[2])


def mean_smoothness(correlations: np.ndarray) -> float:
    """Average over the statistics that have noise. Without any, nothing can be rough."""
    noisy = correlations[np.isfinite(correlations)]
    return float(noisy.mean()) if noisy.size else 1.0


def noise_pool(term: ABCTerm) -> int:
    return max(100, 5 * term.n_simulations)


def typical_noise(chain: Chain) -> float:
    """Return the sd of the whole log likelihood at the metric's centre or, if that is high, at the chain.

    The centre of a curved posterior lies outside it, and the chain may be in a tail.
    """
    target, lowest = chain.target, math.inf
    for position in (target.rounded(chain.metric.centre), chain.state.position):
        if lowest > MOST_NOISE and (evaluation := target.evaluate(position)):
            noises = []
            for index, (term, theta) in enumerate(zip(target.terms, evaluation.thetas, strict=True)):
                pool = target.simulate(index, theta, draw_seeds(chain.rng, noise_pool(term)))
                noises.append(likelihood_noise(term.estimator, pool, term.n_simulations, chain.rng))
            lowest = min(lowest, math.hypot(*noises))
    return lowest


def likelihood_noise(
    estimator: Estimator, pool: np.ndarray, n_simulations: int, rng: np.random.Generator
) -> float:
    """Return the sd of the log likelihood from ``n_simulations`` runs, over subsets of a larger pool.

    Estimates of zero are left out, and add the noise that their share would cause by itself.
    """
    subsets = (rng.choice(len(pool), n_simulations, replace=False) for _ in range(_N_SUBSETS))
    estimates = np.array([estimator(pool[rows]) for rows in subsets])
    finite = estimates[np.isfinite(estimates)]
    if len(finite) < 2:
        return math.inf
    with np.errstate(over="ignore"):
        variance = finite.var(ddof=1) / (1 - n_simulations / len(pool))
    return math.sqrt(variance + 2 * math.log(len(estimates) / len(finite)))


def reach_among(observed: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the observed normal scores, and the p-value of Hotelling's test that they are one more run's."""
    from scipy import stats

    own, varies = score_among(observed, runs), np.ptp(runs, axis=0) > 0
    own[~varies & (observed != runs[0])] = np.inf
    if np.isinf(own).any() or not varies.any():
        return own, float(np.isfinite(own).all())
    scores = normal_scores(runs[:, varies])
    (n_runs, size), gap = scores.shape, own[varies] - scores.mean(axis=0)
    distance = gap @ np.linalg.solve(shrunk_covariance(scores - scores.mean(axis=0)), gap)
    freedom = max(n_runs - size, size)
    return own, float(stats.f.sf(distance * freedom / (size * (freedom + size + 1)), size, freedom))


def normal_scores(rows: np.ndarray) -> np.ndarray:
    """Replace each entry by the normal quantile of its rank in its column. Ties share a score.

    This makes a fit indifferent to units and to heavy tails.
    """
    return np.column_stack([scores[places] for _, places, scores in map(_levels, rows.T)])


def score_among(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each value's score among a column of ``rows``, extended linearly beyond their range."""
    return np.array([_score(value, column) for value, column in zip(values, rows.T, strict=True)])


def _levels(column: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    levels, places, counts = np.unique(column, return_inverse=True, return_counts=True)
    return levels, places, ndtri((np.cumsum(counts) - counts / 2) / len(column))


def _score(value: float, column: np.ndarray) -> float:
    levels, _, scores = _levels(column)
    if len(levels) == 1 or levels[0] <= value <= levels[-1]:
        return float(np.interp(value, levels, scores))
    inward = max(1, len(levels) // 6)
    end, inner = (0, inward) if value < levels[0] else (-1, -1 - inward)
    with np.errstate(over="ignore"):
        beyond = (value - levels[end]) / (levels[end] - levels[inner]) * (scores[end] - scores[inner])
    return float(scores[end] + np.clip(beyond, -1e3, 1e3))
