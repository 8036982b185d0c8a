"""Nicholson's blowflies, a simulator that is not smooth: python -m tests.benchmarks.abc_blowfly"""

import pymc_calib as pmc
from tests.benchmarks.abc_runs import header, measure, row
from tests.steps.abc.problems import BLOWFLY_MEANS, BLOWFLY_SDS, blowfly

if __name__ == "__main__":
    model = blowfly()
    steps = [pmc.HamiltonianABC(model=model), pmc.ABCMetropolis(model=model)]
    header(
        "Seed",
        "Sampler, four chains of 5,000",
        "Fallback",
        "Smoothness",
        "Effective draws per 1e5 calls",
        "Warm-up calls",
        "Mean error (target 0.25)",
        "Sd error",
    )
    for seed in range(5):
        for step in steps:
            run = measure(model, step, draws=5000, chains=4, random_seed=seed)
            choice = bool(run.stats["fallback"].all()), float(run.stats["smoothness"].max())
            errors = run.errors(BLOWFLY_MEANS, BLOWFLY_SDS)
            row(seed, type(step).__name__, *choice, run.efficiency, run.warm_up_calls, *errors)
