"""What a black-box simulator costs: effective draws for each call, time added to a call, and memory."""

import logging
import time
import tracemalloc
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py

import pymc_calib as pmc

TIMES = np.linspace(0, 4, 12)
PROBLEMS = {
    "1 input": (lambda theta: np.exp(-theta[0] * TIMES), [0.7]),
    "3 independent inputs": (lambda theta: theta + 0.1 * theta**3, [0.3, -0.5, 1.0]),
    "3 correlated inputs": (
        lambda theta: theta[0] * np.exp(-theta[1] * TIMES) + theta[2] * np.sin(2 * TIMES),
        [1.5, 0.7, 0.4],
    ),
}


def draws_per_call(function, truth, step, *, plain_op=False):
    """Return the slowest input's effective draws for each call, warm-up included."""
    calls = 0

    def counted(theta):
        nonlocal calls
        calls += 1
        return function(theta)

    observed = function(np.array(truth))
    wrapped = (
        wrap_py([pt.dvector], [pt.dvector])(counted)
        if plain_op
        else pmc.Simulator(counted, shape=observed.size)
    )
    with pm.Model():
        theta = pm.Normal("theta", 0.5, 1.0, shape=len(truth))
        pm.Normal("y", wrapped(pt.specify_shape(theta, len(truth))), 0.1, observed=observed)
        options = {
            "progressbar": False,
            "compute_convergence_checks": False,
            "backend": "c" if plain_op else None,
        }
        idata = pm.sample(10_000, tune=1000, chains=2, cores=1, step=step(), random_seed=1, **options)
    return float(az.ess(idata.posterior["theta"].to_dataset())["theta"].min()) / calls


def compare_steps():
    print(
        "| Problem | Step | Effective draws a call | Times PyMC's on a plain Op | on a `Simulator` | Target |"
    )
    print("|---|---|---|---|---|---|")
    pairs = [(pmc.OneAtATimeMetropolis, pm.Metropolis, "≥ 1.8"), (pmc.OneAtATimeSlice, pm.Slice, "> 1")]
    for name, problem in PROBLEMS.items():
        for step, rival, target in pairs:
            ours = draws_per_call(*problem, step)
            ratios = [ours / draws_per_call(*problem, rival, plain_op=plain) for plain in (True, False)]
            print(f"| {name} | {step.__name__} | {ours:.4f} | {ratios[0]:.2f} | {ratios[1]:.2f} | {target} |")


def microseconds_per_call(function, points):
    start = time.process_time()
    for point in points:
        function(point)
    return 1e6 * (time.process_time() - start) / len(points)


def measure_op():
    print("| Backend | µs added to a call (target < 20) | Bytes kept for each further call (target 0) |")
    print("|---|---|---|")
    theta, rng = pt.dvector(), np.random.default_rng(0)
    for mode in ("NUMBA", "CVM"):
        compiled = pytensor.function(
            [theta], pmc.Simulator(np.sin, shape=3)(theta), mode=mode, trust_input=True
        )
        compiled(np.zeros(3))
        added = np.median(
            [
                microseconds_per_call(compiled, points) - microseconds_per_call(np.sin, points)
                for points in rng.random((7, 20_000, 3))
            ]
        )
        sizes, batches = [], rng.random((2, 50_000, 3))
        tracemalloc.start()
        for points in batches:
            microseconds_per_call(compiled, points)
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        print(f"| {mode} | {added:.1f} | {(sizes[1] - sizes[0]) / 50_000:.2f} |")


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Numba will use object mode")  # The plain Op does.
    measure_op()
    print()
    compare_steps()
