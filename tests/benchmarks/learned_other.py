"""Learnt likelihoods on problems with an exact one: python -m tests.benchmarks.learned_other [PROBLEMS] [--seeds N]

Each seed has its own observation. The reference is sequential Monte Carlo on the exact likelihood.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import signal, stats
from scipy.special import expit, softmax

import pymc_calib as pmc
from tests.benchmarks.measuring import header, row, timed


class Problem(NamedTuple):
    """Both functions take rows of inputs. The prior is uniform between ``low`` and ``high``."""

    simulate: Callable
    log_likelihood: Callable
    low: list
    high: list
    truth: list


def _populations(thetas):
    """Log prey and log predators at ten times, by Heun's method."""
    birth, predation, death, growth = np.exp(thetas.T)

    def slope(logs):
        prey, predators = np.exp(logs.clip(max=12))
        return np.array([birth - predation * predators, growth * prey - death])

    logs, path = np.log([[30.0], [1.0]]) + 0 * birth, []
    for step in range(400):
        if step % 40 == 0:
            path.append(logs)
        first = slope(logs)
        logs = logs + 0.025 * (first + slope(logs + 0.05 * first))
    return np.array(path).T.clip(-20, 10)


def _g_and_k(thetas, z):
    a, b, g, k = thetas.T[..., None]
    return a + b * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z**2) ** k * z


def _g_and_k_likelihood(thetas, observed):
    z = np.linspace(-7, 7, 281)
    curves = _g_and_k(thetas, z)
    logs = stats.norm.logpdf(z) - np.log(np.gradient(curves, z, axis=1))
    return np.array([np.interp(observed, *own, -50, -50).sum() for own in zip(curves, logs, strict=True)])


def _autoregression(thetas, rng):
    noise = rng.normal(size=(len(thetas), 200))
    return np.array([m + signal.lfilter([s], [1, -a], z) for (m, a, s), z in zip(thetas, noise, strict=True)])


def _autoregression_likelihood(thetas, observed):
    mean, memory, sd = thetas.T[..., None]
    before = np.hstack([0 * mean, observed[:-1] - mean])
    return stats.norm.logpdf(observed - mean - memory * before, 0, sd).sum(axis=1)


def _success(thetas):
    return 0.4 * expit(-3 * thetas[:, 0]) * (thetas[:, 1] < 0.7)


def _with_distractors(thetas, rng):
    outputs = rng.standard_t(3, (len(thetas), 60))
    outputs[:, 7::9] = rng.normal(thetas[:, :1], np.exp(thetas[:, 1:]), (len(thetas), 6))
    return outputs


def _epidemic(thetas):
    size, peak, width = thetas.T[..., None]
    return 0.2 + np.exp(size - ((np.arange(40) - peak) / width) ** 2 / 2)


PROBLEMS = {
    "two_scales": Problem(
        lambda t, rng: rng.normal(t, rng.choice([0.1, 1], (len(t), 1))),
        lambda t, y: np.logaddexp(*(stats.norm.logpdf(y, t, sd).sum(axis=1) for sd in (0.1, 1))),
        [-10, -10],
        [10, 10],
        [1, -2],
    ),
    "wide_prior": Problem(
        lambda t, rng: rng.normal(t + t[:, ::-1] ** 3 / 1e6, 0.1),
        lambda t, y: stats.norm.logpdf(y, t + t[:, ::-1] ** 3 / 1e6, 0.1).sum(axis=1),
        [-500] * 3,
        [500] * 3,
        [120, -300, 40],
    ),
    "failures": Problem(
        lambda t, rng: np.where((rng.random(len(t)) < _success(t))[:, None], rng.normal(t, 0.5), np.nan),
        lambda t, y: stats.norm.logpdf(y, t, 0.5).sum(axis=1) + np.log(_success(t) + 1e-300),
        [-3, -3],
        [3, 3],
        [0.3, 0.5],
    ),
    "predators": Problem(
        lambda t, rng: rng.lognormal(_populations(t), 0.1),
        lambda t, y: stats.norm.logpdf(np.log(y), _populations(t), 0.1).sum(axis=(1, 2)),
        [-1, -4, -1, -4],
        [0.7, -2, 0.7, -2],
        [-0.4, -2.3, -0.1, -2.2],
    ),
    "g_and_k": Problem(
        lambda t, rng: _g_and_k(t, rng.normal(size=(len(t), 200))),
        _g_and_k_likelihood,
        [0, 0.1, 0, 0],
        [10, 10, 10, 3],
        [3, 1, 2, 0.5],
    ),
    "autoregression": Problem(
        _autoregression, _autoregression_likelihood, [-5, -0.95, 0.1], [5, 0.95, 5], [1, 0.7, 0.8]
    ),
    "epidemic": Problem(
        lambda t, rng: rng.poisson(_epidemic(t)),
        lambda t, y: stats.poisson.logpmf(y, _epidemic(t)).sum(axis=1),
        [0, 0, 1],
        [7, 40, 12],
        [3.5, 22, 4],
    ),
    "distractors": Problem(
        _with_distractors,
        lambda t, y: stats.norm.logpdf(y[7::9], t[:, :1], np.exp(t[:, 1:])).sum(axis=1),
        [-3, -2],
        [3, 2],
        [1, -0.5],
    ),
}


def observation(problem, seed):
    outputs = problem.simulate(np.tile(np.array(problem.truth, float), (100, 1)), np.random.default_rng(seed))
    return next(own for own in outputs if np.isfinite(own).all())


def reference(problem, observed, count=2000):
    """Tempering, with moves by differential evolution."""
    rng, power = np.random.default_rng(0), 0.0
    thetas = rng.uniform(problem.low, problem.high, (count, len(problem.low)))
    logs = problem.log_likelihood(thetas, observed)
    while power < 1:
        rise = 1 - power
        while np.square(weights := softmax(rise * logs)).sum() > 4 / count:
            rise /= 1.5
        chosen, power = rng.choice(count, count, p=weights), power + rise
        thetas, logs = thetas[chosen], logs[chosen]
        for _ in range(8 if power < 1 else 30):
            steps = (rng.permutation(thetas) - rng.permutation(thetas)) * rng.uniform(0.05, 1, (count, 1))
            is_inside = ((thetas + steps > problem.low) & (thetas + steps < problem.high)).all(axis=1)
            proposed = thetas + steps * is_inside[:, None]
            new = problem.log_likelihood(proposed, observed)
            moved = power * (new - logs) > -rng.exponential(size=count)
            thetas[moved], logs[moved] = proposed[moved], new[moved]
    return thetas


def learnt_model(problem, observed, seed, n_calls=10_000):
    simulator = pmc.Simulator(
        lambda thetas, rngs: problem.simulate(thetas, rngs[0]),
        shape=observed.shape,
        stochastic=True,
        vectorized=True,
    )
    with pm.Model() as model:
        theta = pm.Uniform("theta", np.array(problem.low, float), np.array(problem.high, float))
        pmc.LearnedLikelihood(
            "y", simulator, theta, observed=observed, n_calls=n_calls, random_seed=seed, progressbar=False
        )
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    header("Problem", "Seed", "Worst mean, in true sds", "Sds over the true ones", "Learning, s")
    for name in options.problems:
        for seed in range(options.seeds):
            problem = PROBLEMS[name]
            observed = observation(problem, seed)
            try:
                model, seconds = timed(learnt_model, problem, observed, seed)
            except ValueError as refusal:
                row(name, str(seed), " ".join(str(refusal).splitlines()), "", "")
                continue
            idata = pmc.sample(model, chains=2, cores=1, random_seed=seed, progressbar=False)
            draws, true = np.vstack(idata.posterior["theta"].to_numpy()), reference(problem, observed)
            error, ratios = np.abs(draws.mean(0) - true.mean(0)) / true.std(0), draws.std(0) / true.std(0)
            row(
                name,
                str(seed),
                f"{error.max():.2f}",
                f"{ratios.min():.2f} to {ratios.max():.2f}",
                f"{seconds:.0f}",
            )
