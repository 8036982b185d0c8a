"""Smooth(D) with no hand tuning: python -m tests.benchmarks.abc_efficiency [samplers] [overhead] [smc] [surrogate]

The part `sparse` tries a surrogate on designs of few points.
"""

import sys
import time
import warnings

import numpy as np
import pymc as pm

import pymc_calib as pmc
from tests.analysis import sparse_designs
from tests.benchmarks.abc_runs import errors, header, measure, row
from tests.benchmarks.measuring import in_new_process
from tests.steps.abc.problems import Smooth

TARGETS = {2: 1500, 10: 1000, 50: 150}


def samplers():
    print("Targets at D = 2 and 10: means within 0.15 sd, and sds within 0.12.")
    header(
        "D", "Sampler", "Effective draws per 1e5 calls", "Target", "Warm-up calls", "Mean error", "Sd error"
    )
    for size, target in TARGETS.items():
        problem = Smooth(size)
        model, truth = problem.model(), problem.moments()
        for label, step, draws in [
            ("HamiltonianABC", pmc.HamiltonianABC(model=model), 2500),
            ("ABCMetropolis", pmc.ABCMetropolis(model=model), 5000),
            ("ABCMetropolis, sticky", pmc.ABCMetropolis(method="sticky", model=model), 5000),
        ]:
            run = measure(model, step, draws=draws, chains=2, random_seed=1)
            aim = target if label == "HamiltonianABC" else ""
            row(size, label, run.efficiency, aim, run.warm_up_calls, *run.errors(*truth))
    peak = in_new_process(one_large_chain)[1]
    print(f"\nPeak memory of a default chain at D = 50: {peak:.2f} GB (target: under 1).")


def one_large_chain():
    measure(Smooth(50).model(), None, draws=1000)


def overhead():
    """Everything but the time inside the user's function counts, the making of each generator too."""
    problem, inside = Smooth(10), [0.0]

    def timed(theta, rng):
        started = time.process_time()
        output = problem.simulate(theta, rng)
        inside[0] += time.process_time() - started
        return output

    header("Simulator at D = 10", "Our µs a call, warm-up included", "Target")
    for is_vectorized in (True, False):
        function = timed if is_vectorized else lambda theta, rng: timed(theta[None], [rng])[0]
        problem.simulator = pmc.Simulator(function, shape=10, stochastic=True, vectorized=is_vectorized)
        model = problem.model()
        step = pmc.HamiltonianABC(model=model)
        measure(model, step, draws=10, tune=0)  # Compiles.
        inside[0] = 0.0
        run = measure(model, step, draws=1500)
        ours = 1e6 * (run.seconds - inside[0]) / int(run.stats["total_calls"].max())
        row("vectorised" if is_vectorized else "one call at a time", ours, "under 100")


def smc():
    """Particles have no autocorrelation to measure, so their distinct number bounds the effective draws."""
    header(
        "D",
        "pm.Simulator with pm.sample_smc: calls",
        "Distinct of 500",
        "Per 1e5 calls, at most",
        "Mean error",
        "Sd error",
    )
    for size in TARGETS:
        problem = Smooth(size)

        def simulate(rng, theta, size=None, problem=problem):
            return problem.simulator.run(theta.reshape(1, -1), [rng.integers(2**63)])[0]

        with pm.Model(), warnings.catch_warnings(action="ignore"):
            theta = pm.Normal("theta", shape=size)
            pm.Simulator("y", simulate, theta, epsilon=0.1, signature="(d)->(d)", observed=problem.observed)
            options = {"chains": 1, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
            draws = pm.sample_smc(500, random_seed=1, **options).posterior["theta"].to_numpy()
        calls, distinct = problem.simulator.calls, len(np.unique(draws[0], axis=0))
        row(size, calls, distinct, 1e5 * distinct / calls, *errors(draws, *problem.moments()))


def surrogate():
    problem, bounds = Smooth(2), {"a": (-3, 3), "b": (-3, 3)}
    header("Surrogate from 5,000 calls: seed", "Mean error (target 0.25)", "Sd error (target 0.2)", "Seconds")
    for seed in range(2):
        design = pmc.latin_hypercube(bounds, 200, random_seed=seed)
        fitted = pmc.Surrogate.from_simulator(
            problem.simulator, design, replicates=25, bounds=bounds, random_seed=seed, progressbar=False
        )
        with pm.Model() as model:
            fitted.likelihood("y", pm.Normal("theta", shape=2), observed=problem.observed, epsilon=0.1)
        run = measure(model, None, draws=1000, tune=200, random_seed=seed)
        row(seed, *run.errors(*problem.moments()), run.seconds)


def sparse():
    header(
        "Surrogate of", "Points", "Runs at each", "Mean error: median", "Largest", "Least sd ratio", "Largest"
    )
    for name, problem in sparse_designs.PROBLEMS.items():
        off, ratios = np.hstack([sparse_designs.errors(problem, seed) for seed in range(4)])
        row(name, *problem[1:3], np.median(off.max(axis=1)), off.max(), ratios.min(), ratios.max())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (samplers, overhead, smc, surrogate, sparse)}
    for name in sys.argv[1:] or parts:
        parts[name]()
