"""Learnt likelihoods on the sbibm tasks: python -m tests.benchmarks.learned FOLDER [TASKS] [--calls N] [--seeds N]

FOLDER holds `stochastic.py`, with the tasks' simulators, priors, reference draws and `c2st`, which needs scikit-learn.
"""

import argparse
import importlib
import resource
import sys

import numpy as np
import pymc as pm

import pymc_calib as pmc
from tests.benchmarks.measuring import header, row, smallest_ess, timed

TASKS = ["two_moons", "gaussian_linear", "bernoulli_glm", "sir", "slcp"]


def learnt_model(problems, task, n_calls, seed):
    function, observed = getattr(problems, task), problems.load(task, "observation")
    simulator = pmc.Simulator(
        lambda thetas, rngs: function(thetas, rngs[0]), shape=len(observed), stochastic=True, vectorized=True
    )
    with pm.Model() as model:
        theta = problems.prior(task)
        pmc.LearnedLikelihood(
            "y", simulator, theta, observed=observed, n_calls=n_calls, random_seed=seed, progressbar=False
        )
    return model


def measure(problems, task, n_calls, seed):
    """Return the score, the CPU seconds of learning and of sampling, and the least effective size."""
    model, learning = timed(learnt_model, problems, task, n_calls, seed)
    idata, sampling = timed(pmc.sample, model, chains=2, cores=1, random_seed=seed, progressbar=False)
    draws = idata.posterior["theta"].to_numpy()
    score = problems.c2st(problems.load(task, "reference"), draws.reshape(-1, draws.shape[-1]))
    return score, learning, sampling, smallest_ess([draws])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    sys.path.insert(0, options.folder)
    problems = importlib.import_module("stochastic")
    header(
        "Task",
        "Mean c2st",
        "By seed",
        "Learning, s",
        "Sampling, s",
        "Least effective size",
        "Peak so far, GB",
    )
    for task in options.tasks:
        figures = np.array([measure(problems, task, options.calls, seed) for seed in range(options.seeds)])
        (score, learning, sampling, _), by_seed = (
            figures.mean(axis=0),
            " ".join(f"{own:.3f}" for own in figures[:, 0]),
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        row(
            task,
            f"{score:.3f}",
            by_seed,
            f"{learning:.0f}",
            f"{sampling:.0f}",
            f"{figures[:, 3].min():.0f}",
            f"{peak:.2f}",
        )
