"""A population that is tempered into the posterior, to find its modes and ridges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_calib.steps.mixture import Mixture, fit_mixture

type LogDensities = Callable[[np.ndarray], np.ndarray]

_KEPT_SHARE = 0.4  # Of the effective size, at each rise in the power: enough points to fit a mixture to.
_MOST_STAGES = 100  # A bound on the time, should the power never reach 1.
_FEWEST_CLIMBERS = 4  # However few evaluations the tempering took.
# Colonies and their moves are few, as each costs a quarter of a population. A new one gets this much weight.
_MOST_COLONIES, _COLONY_MOVES, _COLONY_SHARE = 4, 12, 0.2
# In log density: how far a point must outweigh the population, and how far below it such a point may lie.
_MISSED_BY, _SHOULDER = 4.0, 15.0


class Found(NamedTuple):
    """Points of the posterior, a mixture that covers every mode that was seen, and where the climbers ended."""

    points: np.ndarray
    mixture: Mixture
    peaks: np.ndarray


def search(
    log_densities: LogDensities,
    reference: Mixture,
    start: np.ndarray,
    count: int,
    n_scouts: int,
    rng: np.random.Generator,
) -> Found:
    """Find the posterior.

    Tempering can lose a narrow mode beside a broad one, as it has little mass until the end. So every point that
    was ever tried is checked against the result, as are scouts from the prior and the peaks that independent
    climbers reach. A point that the result misses starts a colony.
    """
    tried: list[tuple[np.ndarray, np.ndarray]] = []

    def recorded(points: np.ndarray) -> np.ndarray:
        tried.append((points.copy(), log_densities(points)))
        return tried[-1][1]

    recorded(reference.draw(n_scouts, rng))
    points, logp = _temper(recorded, reference, start, count, rng)
    n_tried = sum(len(values) for _, values in tried)
    tried.append(_climb(log_densities, reference, start, n_tried // 2, rng))
    seen, seen_logp = map(np.concatenate, zip(*tried, strict=True))
    fallback = fallback_variances(reference)
    mixture = fit_mixture(points, fallback, rng)
    for _ in range(_MOST_COLONIES):
        weights = seen_logp - mixture.log_density(seen)
        is_missed = (weights > np.quantile(logp - mixture.log_density(points), 0.9) + _MISSED_BY) & (
            seen_logp > logp.min() - _SHOULDER
        )
        if not is_missed.any():
            break
        best = np.where(is_missed, weights, -np.inf).argmax()
        colony, colony_logp = _colony(
            log_densities, seen[best], seen_logp[best], mixture, count // 4, fallback, rng
        )
        is_left = weights < weights[best]
        seen, seen_logp = seen[is_left], seen_logp[is_left]
        points, logp = np.vstack([points, colony]), np.append(logp, colony_logp)
        mixture = mixture.joined(fit_mixture(colony, fallback, rng), _COLONY_SHARE)
    if len(points) > count:
        points = mutate(log_densities, mixture, points, logp, 1.0, 2 + len(start), rng)[0]
    return Found(points, mixture, tried[-1][0])


def fallback_variances(reference: Mixture) -> np.ndarray:
    return 0.01 * reference.local_covariance().diagonal()


def _climb(
    log_densities: LogDensities, reference: Mixture, start: np.ndarray, budget: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Spend about ``budget`` evaluations on random walks that each adapt a step of their own. Return their ends."""
    n_moves, root = 30 + 10 * len(start), np.linalg.cholesky(reference.local_covariance())
    points = np.vstack([start, reference.draw(max(budget // n_moves, _FEWEST_CLIMBERS), rng)])
    logp, steps = log_densities(points), np.full((len(points), 1), 0.1)
    for _ in range(n_moves):
        proposed = points + steps * rng.standard_normal(points.shape) @ root.T
        new_logp = log_densities(proposed)
        moved = new_logp + rng.exponential(size=len(points)) > logp
        points[moved], logp[moved] = proposed[moved], new_logp[moved]
        steps = np.minimum(steps * np.exp(0.4 * (moved[:, None] - 0.25)), 0.3)
    return points, logp


def _colony(
    log_densities: LogDensities,
    point: np.ndarray,
    logp: float,
    mixture: Mixture,
    count: int,
    fallback: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Let copies of a point spread over its mode, whose width is unknown."""
    points, values = np.tile(point, (count, 1)), np.full(count, logp)
    nearby = Mixture.single(point, mixture.local_covariance())
    points, values, _ = mutate(log_densities, nearby, points, values, 0.3, _COLONY_MOVES, rng)
    fitted = fit_mixture(points, fallback, rng)
    return mutate(log_densities, fitted, points, values, 0.7, _COLONY_MOVES, rng)[:2]


def _temper(
    log_densities: LogDensities, reference: Mixture, start: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return points and their densities by sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

    The stages are density^power reference^(1 - power), for a power that rises from 0 to 1. The density is finite
    at ``start``.
    """
    points = reference.draw(count, rng)
    points[0] = start
    logp, power, step = log_densities(points), 0.0, 1.0
    for _ in range(_MOST_STAGES):
        gain = logp - reference.log_density(points)
        rise = _largest_rise(gain, 1 - power)
        power = min(power + rise, 1.0)
        chosen = resampled(rise * gain, count, rng)
        points, logp = points[chosen], logp[chosen]
        mixture = fit_mixture(points, fallback_variances(reference), rng)

        def tempered(at: np.ndarray, values: np.ndarray, power: float = power) -> np.ndarray:
            return power * values + (1 - power) * reference.log_density(at)

        points, logp, step = mutate(log_densities, mixture, points, logp, step, 2 + len(start), rng, tempered)
        if power == 1:
            break
    return points, logp


def mutate(
    log_densities: LogDensities,
    mixture: Mixture,
    points: np.ndarray,
    logp: np.ndarray,
    step: float,
    most_moves: int,
    rng: np.random.Generator,
    tempered: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda at, values: values,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Move the points until they have mostly forgotten where they were. Also return the adapted step."""
    points, logp = points.copy(), logp.copy()
    weight, memory = tempered(points, logp) - mixture.log_density(points), np.ones(len(points))
    for _ in range(most_moves):
        proposed = mixture.perturb(points, step, rng)
        is_fresh = rng.random(len(points)) < (0.5 if step == 1 else 0.1)
        proposed[is_fresh] = mixture.draw(int(is_fresh.sum()), rng)
        new_logp = log_densities(proposed)
        new_weight = tempered(proposed, new_logp) - mixture.log_density(proposed)
        moved = new_weight - weight > -rng.exponential(size=len(points))
        points[moved], logp[moved], weight[moved] = proposed[moved], new_logp[moved], new_weight[moved]
        memory[moved] *= np.where(is_fresh[moved], 0.0, np.sqrt(1 - step**2))
        step = min(1.0, step * np.exp(2 * (moved[~is_fresh].sum() / max((~is_fresh).sum(), 1) - 0.3)))
        if memory.mean() < 0.3:
            break
    return points, logp, step


def _largest_rise(gain: np.ndarray, most: float) -> float:
    """Return the largest rise in the power, up to ``most``, that keeps enough of the population."""
    finite = gain[np.isfinite(gain)]
    rises = most * 0.8 ** np.arange(200)
    weights = np.exp(rises[:, None] * (finite - finite.max()))
    is_enough = weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1) >= _KEPT_SHARE * len(finite)
    return float(rises[is_enough.argmax() if is_enough.any() else -1])


def resampled(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Resample systematically, which keeps the copies of a point together."""
    cumulative = np.exp(log_weights - log_weights.max()).cumsum()
    marks = (np.arange(count) + rng.random()) / count
    return np.searchsorted(cumulative / cumulative[-1], marks, side="right").clip(max=len(cumulative) - 1)
