"""Designs of few points, whose likelihoods are known, and a surrogate's errors on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import pymc_calib as pmc


class Sparse(NamedTuple):
    bounds: dict
    n_points: int
    replicates: int
    simulate: Callable
    log_likelihood: Callable


def _sample_statistics(thetas, rng):
    values = rng.normal(thetas[:, :1], thetas[:, 1:], (len(thetas), 40))
    return np.column_stack([values.mean(axis=1), np.log(values.std(axis=1))])


def _sample_log_likelihood(thetas, y):
    location, spread = thetas.T
    return -40 * np.log(spread) - 20 * (np.exp(2 * y[1]) + (y[0] - location) ** 2) / spread**2


def curves(thetas):
    rates, a, b = np.array([0.3, 1, 2]), thetas[:, :1], thetas[:, 1:]
    return b * np.exp(-a * rates) + rates * np.sin(2 * a)


def noisy_curves(noise, n_points=40, replicates=20):
    return Sparse(
        {"a": (0, 2), "b": (1, 3)},
        n_points,
        replicates,
        lambda thetas, rng: rng.normal(curves(thetas), noise),
        lambda thetas, y: stats.norm.logpdf(y, curves(thetas), noise).sum(axis=1),
    )


PROBLEMS = {
    "a sample's mean and log sd": Sparse(
        {"location": (2, 4), "spread": (0.2, 1)}, 20, 5, _sample_statistics, _sample_log_likelihood
    ),
    "three curves, noise 0.05": noisy_curves(0.05),
    "three curves, noise 0.02": noisy_curves(0.02),
    "ten log-normal values": Sparse(
        {"m": (-2, 2)},
        40,
        20,
        lambda thetas, rng: rng.lognormal(thetas, 1, (len(thetas), 10)),
        lambda thetas, y: stats.norm.logpdf(np.log(y), thetas).sum(axis=1),
    ),
    "exponential noise": Sparse(
        {"m": (-2, 2)},
        30,
        20,
        lambda thetas, rng: np.sinh(thetas) + rng.exponential(0.3, (len(thetas), 2)),
        lambda thetas, y: stats.expon.logpdf(y, np.sinh(thetas), 0.3).sum(axis=1),
    ),
}


def fitted(problem, rng):
    design = pmc.latin_hypercube(problem.bounds, problem.n_points, random_seed=rng).to_numpy()
    thetas = design.repeat(problem.replicates, axis=0)
    named = dict(zip(problem.bounds, thetas.T, strict=True))
    return pmc.Surrogate(named, problem.simulate(thetas, rng), bounds=problem.bounds)


def _grid(axes):
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


def _moments(log_density, grid):
    weights = special.softmax(log_density)
    return (mean := weights @ grid), np.sqrt(weights @ (grid - mean) ** 2)


def errors(problem, seed, n_observations=3):
    """Return the posterior means' errors in true sds, and the sds' ratios, by (observation, input)."""
    rng, (lower, upper) = np.random.default_rng(seed), np.transpose(list(problem.bounds.values()))
    surrogate, axes = fitted(problem, rng), np.linspace(lower, upper, {1: 1000, 2: 200}[len(lower)]).T
    grid, found = _grid(axes), []
    truths = lower + (upper - lower) * rng.uniform(0.2, 0.8, (n_observations, len(lower)))
    for y in problem.simulate(truths, rng):
        true_mean, true_sd = _moments(problem.log_likelihood(grid, y), grid)
        # A coarser grid where the posterior is wide, and none beyond 20 of its sds.
        steps = np.maximum(true_sd / (4 if len(lower) == 2 else 50), (upper - lower) / len(axes[0]))
        ends = np.maximum(lower, true_mean - 20 * true_sd), np.minimum(upper, true_mean + 20 * true_sd)
        near = _grid(
            [np.arange(low + step / 2, high, step) for low, high, step in zip(*ends, steps, strict=True)]
        )
        mean, sd = _moments(surrogate._trusted(y, 0 * y).log_density(near, y), near)
        found.append([np.abs(mean - true_mean) / true_sd, sd / true_sd])
    return np.swapaxes(found, 0, 1)
