"""A population that is tempered into the posterior, to find its modes and ridges."""

from collections.abc import Callable

import numpy as np

from pymc_calib.steps.calibration.mixture import Mixture, fit_mixture

type LogDensities = Callable[[np.ndarray], np.ndarray]

_KEPT_SHARE = 0.4
_MOST_STAGES = 100


def temper(
    log_densities: LogDensities,
    reference: Mixture,
    start: np.ndarray,
    count: int,
    most_moves: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return ``count`` points by sequential Monte Carlo from ``reference``. The density is finite at ``start``."""
    points = reference.draw(count, rng)
    points[0] = start
    logp, power, step = log_densities(points), 0.0, 1.0
    fallback = reference.local_covariance().diagonal()
    for _ in range(_MOST_STAGES):
        gain = logp - reference.log_density(points)
        rise = _largest_rise(gain, 1 - power)
        power = min(power + rise, 1.0)
        chosen = _resampled(rise * gain, rng)
        points, logp = points[chosen], logp[chosen]
        mixture = fit_mixture(points, 0.01 * fallback, rng)

        def tempered(at: np.ndarray, values: np.ndarray, power: float = power) -> np.ndarray:
            return power * values + (1 - power) * reference.log_density(at)

        points, logp, step = mutate(log_densities, mixture, points, logp, step, most_moves, rng, tempered)
        if power == 1:
            break
    return points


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


def _resampled(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resample systematically, which keeps the copies of a point together."""
    cumulative = np.exp(log_weights - log_weights.max()).cumsum()
    marks = (np.arange(len(cumulative)) + rng.random()) / len(cumulative)
    return np.searchsorted(cumulative / cumulative[-1], marks, side="right").clip(max=len(cumulative) - 1)
