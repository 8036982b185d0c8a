"""What checkpoints cost, what a second core gains, and how soon a new process makes its first draw."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import pymc_calib as pmc
from pymc_calib.sampling.checkpoint import Checkpoint
from pymc_calib.steps.selection import default_steps
from tests.sampling.runs import abc_model, line_model

SECONDS_PER_RUN = 12


def cosmology_model():
    problem = pmc.datasets.cosmology()
    return pmc.calibration_model(
        problem.ensemble, problem.observations, n_components=5, priors=pmc.Priors.gpmsa()
    )


MODELS = {"calibration": cosmology_model, "black box": line_model, "Hamiltonian ABC": abc_model}


def seconds_to_sample(model, **options):
    started = time.perf_counter()
    pmc.sample(model, chains=2, tune=100, random_seed=1, progressbar=False, **options)
    return time.perf_counter() - started


def seconds_of_saves(model, **options):
    """Return the time of a run, and of each of its saves. Two runs differ by more noise than saves cost."""
    saves, save = [], Checkpoint.save

    def timed(*arguments):
        started = time.perf_counter()
        save(*arguments)
        saves.append(time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Checkpoint, "save", timed):
        return seconds_to_sample(model, checkpoint=folder, cores=1, **options), saves


def seconds_to_first_draw(name):
    """Return the seconds from a new process to its first draw: with empty caches, and the least of five after."""
    script = (
        "import sys, time, pymc_calib as pmc; from tests.benchmarks.checkpoint_cost import MODELS;"
        "pmc.sample(MODELS[sys.argv[1]](), tune=0, draws=1, chains=1, progressbar=False); print(time.time())"
    )
    command = [sys.executable, "-W", "ignore", "-c", script, name]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        seconds = []
        for _ in range(6):
            started = time.time()
            drawn = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
            seconds.append(float(drawn) - started)
    return seconds[0], min(seconds[1:])


def measure(name):
    model = MODELS[name]()
    step = default_steps(model)
    seconds_to_sample(model, step=step, draws=1, cores=1)
    draws = 100
    while (seconds := seconds_to_sample(model, step=step, draws=draws, cores=1)) < SECONDS_PER_RUN / 8:
        draws *= 2
    draws = int(draws * SECONDS_PER_RUN / seconds)
    one, two = (seconds_to_sample(model, step=step, draws=draws, cores=cores) for cores in (1, 2))
    total, saves = seconds_of_saves(model, step=step, draws=draws)
    early, late = (1000 * np.median(half) for half in np.array_split(saves, 2))
    cold, warm = seconds_to_first_draw(name)
    return f"{sum(saves) / total:.2%} | {early:.1f}, {late:.1f} | {one / two:.2f} | {warm:.1f}, {cold:.1f}"


def main():
    warnings.simplefilter("ignore", UserWarning)
    print(
        "| Model | Time in saves | ms a save: early, late | Two cores against one | First draw, s: warm, cold |"
    )
    print("|---|---|---|---|---|")
    print("| Target | under 3% | no growth | 1.7 | 5, 45 |")
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} | {measure(name)} |", flush=True)


if __name__ == "__main__":
    main()
