"""Spawned workers, as on Windows and macOS, give the draws that forked ones and a single process do."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray as xr

import pymc_calib as pmc
from tests.sampling.runs import (
    abc_model,
    assert_same_draws,
    ball_drop_model,
    has_ended,
    line_model,
    run,
    run_singly,
    saved_iterations,
    wait_until,
)

# A user's script: its functions belong to __main__, and it has no guard.
SCRIPT = """
import multiprocessing, sys
import numpy as np
import pymc_calib as pmc
from tests.sampling.runs import abc_model, ball_drop_model, line_model, run, run_singly

multiprocessing.set_start_method("spawn")
print("The script starts.", flush=True)
X = np.arange(3)

def straight(theta):
    return theta[0] + theta[1] * X

def noisy(theta, rng):
    return straight(theta) + 0.3 * rng.normal(size=3)

{run}({model}, cores=2, draws={draws}, checkpoint="run").to_netcdf("result.nc")
"""


def start(folder, sample, model, draws):
    (folder / "script.py").write_text(SCRIPT.format(run=sample.__name__, model=model, draws=draws))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen(
        [sys.executable, "script.py"], cwd=folder, env=environment, stdout=subprocess.PIPE
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "model", "build"),
    [
        (run, "ball_drop_model()", ball_drop_model),
        (run_singly, "line_model(straight, timeout=60)", line_model),
        (run, "line_model(straight)", line_model),
        (run, "abc_model(noisy)", abc_model),
    ],
)
def test_each_route_runs_from_a_script_without_a_guard(tmp_path, sample, model, build):
    with start(tmp_path, sample, model, 40) as process:
        assert process.communicate()[0].count(b"The script starts.") == 1
    assert process.returncode == 0
    with xr.open_datatree(tmp_path / "result.nc") as idata:
        assert_same_draws(idata, sample(build()))


@pytest.mark.slow
def test_a_killed_job_takes_its_workers_along_and_goes_on(tmp_path):
    folder = tmp_path / "run"
    # The time limit slows the chains, and gives each worker a child of its own.
    with start(tmp_path, run_singly, "line_model(straight, timeout=60)", 10**9) as process:
        try:
            wait_until(lambda: min(saved_iterations(folder), default=0) > 30, seconds=600)
            seen = pmc.open_checkpoint(folder).posterior.sizes["draw"]
            wait_until(lambda: pmc.open_checkpoint(folder).posterior.sizes["draw"] > seen)
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(descendants) >= 4
    wait_until(lambda: all(map(has_ended, descendants)))
    sample = partial(run_singly, line_model(), draws=max(saved_iterations(folder)))
    assert_same_draws(sample(checkpoint=folder), sample())


def test_a_model_that_cannot_be_copied_runs_in_the_calling_process(line, start_method):
    start_method("spawn")
    lock = threading.Lock()
    line.fn.hook = lambda _: lock.locked()
    with pytest.warns(UserWarning, match="one after another.*lock"):
        assert_same_draws(line.sample(cores=2), line.unbroken)


@pytest.mark.slow
def test_a_simulator_that_answers_otherwise_in_a_worker_runs_in_the_calling_process(line, start_method):
    start_method("spawn")
    home = os.getpid()
    line.fn.hook = lambda theta: os.getpid() == home or np.multiply(theta, 1.01, out=theta)
    with pytest.warns(UserWarning, match="one after another.*is not the same"):
        assert_same_draws(line.sample(cores=2), line.unbroken)


# Functions and an exception of a notebook's own, in each kind of process that can be asked to call them.
CELLS = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import numpy as np, pymc as pm, pymc_calib as pmc, pytest
from tests.sampling.runs import assert_same_draws, line_model, run, run_singly

multiprocessing.set_start_method("spawn", force=True)
X = np.arange(3)

class Diverged(Exception):
    pass

def straight(theta):
    if theta[1] > 100:
        raise Diverged
    return theta[0] + theta[1] * X

def noisy(theta, rng):
    return straight(theta) + rng.normal(size=3)

timed = pmc.Simulator(straight, shape=3, timeout=60, failures=Diverged)
np.testing.assert_array_equal(timed.run([[1, 2], [1, 200]]), [[1, 3, 5], [np.nan] * 3])

design = pmc.sobol_design({"a": (0, 1), "b": (2, 3)}, 4, random_seed=1)
simulator = pmc.Simulator(noisy, shape=3, stochastic=True)
options = {"random_seed": 1, "progressbar": False}
with ProcessPoolExecutor(1) as pool:
    pooled = pmc.run_ensemble(simulator, design, executor=pool, timeout=60, checkpoint="runs", **options)
    assert_same_draws(run(line_model(straight), executor=pool), run(line_model(straight)))
np.testing.assert_array_equal(pooled.outputs, pmc.run_ensemble(simulator, design, **options).outputs)

code = "import sys; a, b = map(float, sys.argv[1:]); print(a, a + b, a + 2 * b)"
command = [sys.executable, "-S", "-c", code, "{a}", "{b}"]
program = pmc.Program(command, inputs=["a", "b"], read=lambda path: np.loadtxt(path) + 0 * X)
short = {"tune": 2, "draws": 3}
assert_same_draws(run_singly(line_model(program), cores=2, **short), run_singly(line_model(straight), **short))
"""


@pytest.mark.slow
def test_a_notebooks_functions_run_in_pools_under_time_limits_and_in_programs(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PYTHONWARNINGS", "error:The chains run one after another")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.split("\n\n"))))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
