"""Small models, and ways to run and compare them, that the tests of the chain loop share."""

import multiprocessing
import os
import time
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pymc as pm
import xarray as xr

import pymc_calib as pmc
from pymc_calib.storage.folders import read_whole
from pymc_calib.storage.records import unpack

CLOCKS = ["perf_counter_diff", "perf_counter_start", "process_time_diff"]


def line(theta):
    return theta[0] + theta[1] * np.arange(3)


def line_model(fn=line, *, y=(0.9, 2.1, 2.9), prior_sd=2.0, **options):
    with pm.Model(coords={"time": ["early", "middle", "late"]}) as model:
        theta = pm.Normal("theta", 0, prior_sd, shape=2)
        noise = pm.LogNormal("noise", -1, 0.3)
        output = pm.Deterministic("output", pmc.Simulator(fn, shape=3, **options)(theta), dims="time")
        pm.Normal("y", output, noise, observed=np.array(y), dims="time")
    return model


def noisy_line(theta, rng):
    return line(theta) + 0.3 * rng.normal(size=3)


def abc_model(fn=noisy_line, *, epsilon=0.1):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        simulator = pmc.Simulator(fn, shape=3, stochastic=True)
        pmc.SyntheticLikelihood(
            "y", simulator, theta, observed=[0.9, 2.1, 2.9], epsilon=epsilon, n_simulations=6
        )
    return model


def ball_drop_model(kernel="squared_exponential"):
    problem = pmc.datasets.ball_drop()
    return pmc.calibration_model(
        problem.ensemble,
        problem.observations,
        n_components=2,
        discrepancy=pmc.Discrepancy.linear(),
        kernel=kernel,
    )


class Hooked:
    """The line, after a function that a test can swap without compiling anything again."""

    def __init__(self):
        self.hook = None

    def __call__(self, theta):
        if self.hook is not None:
            self.hook(theta)
        return line(theta)


def run(model, **options):
    """Sample briefly. Such a run has not converged, so its warnings about that are dropped."""
    defaults = {"draws": 40, "tune": 30, "chains": 2, "cores": 1, "random_seed": 7, "progressbar": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(Raise `|Raise the step)")
        return pmc.sample(model, **defaults | options)


def run_singly(model, **options):
    """The same with the one-at-a-time step, which makes no search: its calls are few, and its state is small."""
    return run(model, step=pmc.OneAtATimeMetropolis(model=model), **options)


def assert_same_draws(first, second):
    for group in ("posterior", "sample_stats"):
        one, other = (each[group].to_dataset().drop_vars(CLOCKS, errors="ignore") for each in (first, second))
        xr.testing.assert_equal(one, other)


def assert_first_draws_of(partial, whole):
    posterior = partial["posterior"].to_dataset()
    assert posterior.sizes["draw"] > 0
    xr.testing.assert_equal(
        posterior, whole["posterior"].to_dataset().sel(chain=posterior.chain, draw=posterior.draw)
    )


def saved_iterations(folder):
    """Return the iterations that a checkpoint holds of each chain that it has."""
    return [unpack(read_whole(file))["iteration"] for file in sorted(folder.glob("chain_*.npz"))]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.003)


def has_no_children():
    """Whether every worker has gone. Python's own resource tracker stays."""
    children = [child for child in psutil.Process().children() if not has_ended(child)]
    return all("resource_tracker" in " ".join(child.cmdline()) for child in children)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def job(function):
    """Run a function as a job would: in a process and group of its own. Forking spares it the compiling."""

    def in_own_group():
        os.setpgid(0, 0)
        function()

    process = multiprocessing.get_context("fork").Process(target=in_own_group)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
