"""Real processes, killed by SIGKILL at random moments, must end with the draws of an unbroken run."""

import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest

import pymc_calib as pmc
from pymc_calib.steps.selection import default_steps
from tests.platforms import needs_fork
from tests.sampling.runs import (
    abc_model,
    assert_same_draws,
    ball_drop_model,
    has_ended,
    job,
    line_model,
    run,
    saved_iterations,
    wait_until,
)

KILLS = 20
TUNE = 60
MODELS = {
    "one at a time": line_model,
    "black box": line_model,
    "Hamiltonian ABC": abc_model,
    "calibration": ball_drop_model,
}


def kill_at_a_random_moment(sample, folder, rng, *, while_starting):
    goal = sum(saved_iterations(folder)) + rng.integers(1, 30)
    # With no end to the draws, the kill cannot come too late.
    with job(partial(sample, draws=10**9, cores=2, checkpoint=folder)) as process:
        if while_starting:
            time.sleep(rng.uniform(0, 0.1))
        else:
            wait_until(lambda: sum(saved_iterations(folder)) >= goal or not process.is_alive())
            time.sleep(rng.uniform(0, 0.01))
        assert process.is_alive()
        workers = psutil.Process(process.pid).children(recursive=True)
    assert process.exitcode == -signal.SIGKILL
    wait_until(lambda: all(map(has_ended, workers)))


@pytest.mark.slow
@needs_fork
@pytest.mark.parametrize("name", MODELS)
def test_twenty_kills_change_no_draw(name, tmp_path, every_iteration):
    model, rng = MODELS[name](), np.random.default_rng(0)
    step = pmc.OneAtATimeMetropolis(model=model) if name == "one at a time" else default_steps(model)
    sample = partial(run, model, step=step, tune=TUNE)
    sample(draws=1, chains=1)  # Compiles once, for all the jobs that are forked from here.
    progress = []
    for kill in range(KILLS):
        kill_at_a_random_moment(sample, tmp_path, rng, while_starting=kill % 5 == 0)
        progress.append(saved_iterations(tmp_path))
    totals = list(map(sum, progress))
    assert totals == sorted(totals)
    assert max(progress[-1]) > TUNE
    draws = max(progress[-1]) - TUNE + 10
    unbroken = sample(draws=draws)
    assert_same_draws(sample(draws=draws, checkpoint=tmp_path), unbroken)
    assert_same_draws(pmc.open_checkpoint(tmp_path), unbroken)
