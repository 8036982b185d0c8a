"""The default step for a black box: effective draws a call, the modes' weights, and our own time for a call.

It needs fast.py in ../shared/problems. Name sections to run only those. Every call counts, over four chains.
"""

import logging
import sys
import warnings
from importlib import import_module

import numpy as np
import pymc as pm

import pymc_calib as pmc
from tests.benchmarks.black_box import PROBLEMS as SMALL_PROBLEMS
from tests.benchmarks.emulator import PROBLEMS
from tests.benchmarks.measuring import header, row, smallest_ess, timed


def measured(model, simulator, step, seed=1, **options):
    """Return the draws, the slowest parameter's effective draws a call, and the CPU seconds a call."""
    before = simulator.calls
    idata, seconds = timed(
        pmc.sample, model, step=step, cores=1, random_seed=seed, progressbar=False, **options
    )
    calls, theta = simulator.calls - before, idata.posterior["theta"].to_numpy()
    return theta, smallest_ess([theta]) / calls, seconds / calls


def efficiency(fast):
    header("Problem", "Step", "Effective draws a call, for each seed")
    for problem in (fast.predator_prey, fast.curved_ridge):
        model, simulator = problem()
        step = pmc.BlackBoxStep(model=model)
        rates = (measured(model, simulator, step, seed)[1] for seed in (1, 2, 3))
        row(problem.__name__, "BlackBoxStep", ", ".join(f"{rate:.3f}" for rate in rates))
        rate = measured(model, simulator, step, draws=3500)[1]
        row(problem.__name__, "BlackBoxStep, 3,500 draws", f"{rate:.3f}")
        if problem is fast.predator_prey:
            # It needs long chains, and a start near the mode: from the prior's middle a chain may never get there.
            start = {"theta": measured(model, simulator, step, draws=20, chains=1)[0][0, 0]}
            peer = pm.DEMetropolisZ(model=model)
            rate = measured(model, simulator, peer, draws=8000, tune=2000, initvals=start)[1]
            row(problem.__name__, "DEMetropolisZ", f"{rate:.4f}")


def modes(fast):
    model, simulator = fast.oral_dose()
    step = pmc.BlackBoxStep(model=model)
    draws = np.array([measured(model, simulator, step, seed)[0] for seed in range(10)])
    weights = np.mean(draws[..., 0] > draws[..., 1], axis=-1)
    header("The 0.70 mode's weight", "Least", "Most")
    for name, own in (("In ten runs", weights.mean(axis=1)), ("In their 40 chains", weights)):
        row(name, f"{own.min():.3f}", f"{own.max():.3f}")


def small_model(function, truth):
    observed = function(np.array(truth))
    simulator = pmc.Simulator(function, shape=observed.size)
    with pm.Model() as model:
        pm.Normal("y", simulator(pm.Normal("theta", 0.5, 1.0, shape=len(truth))), 0.1, observed=observed)
    return model, simulator


def small(_):
    header("Problem", "Effective draws a call, BlackBoxStep", "OneAtATimeMetropolis")
    for name, problem in SMALL_PROBLEMS.items():
        model, simulator = small_model(*problem)
        steps = (pmc.BlackBoxStep(model=model), pmc.OneAtATimeMetropolis(model=model))
        row(name, *(f"{measured(model, simulator, step)[1]:.3f}" for step in steps))


def own_time(fast):
    header("Problem", "Step", "Draws", "Our µs a call, warm-up included")
    for problem in (fast.predator_prey, fast.oral_dose):
        model, simulator = problem()
        ours, old = pmc.BlackBoxStep(model=model), pmc.OneAtATimeMetropolis(model=model)
        for step, draws in ((ours, 1000), (ours, 5000), (old, 300)):
            thetas = measured(model, simulator, step, draws=100, tune=50, chains=1)[0][0]  # This compiles.
            simulators_own = timed(list, map(simulator.fn, np.tile(thetas, (10, 1))))[1] / 1000
            seconds = measured(model, simulator, step, draws=draws, tune=None if step is ours else 300)[2]
            row(problem.__name__, type(step).__name__, str(draws), f"{1e6 * (seconds - simulators_own):.0f}")


SECTIONS = {section.__name__: section for section in (efficiency, modes, small, own_time)}

if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sys.path.append(str(PROBLEMS))
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name](import_module("fast"))
