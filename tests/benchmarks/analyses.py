"""The time and peak memory of each analysis on cosmology, each in a new process that opens the saved result.

Give the path of a saved result to use it in place of a new one with the default settings.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import xarray as xr

import pymc_calib as pmc

ANALYSES = {
    "validate": lambda idata: pmc.validate(idata),
    "validate, 10 folds": lambda idata: pmc.validate(idata, folds=10, random_seed=0),
    "validate, held out": lambda idata: pmc.validate(idata, holdout=pmc.datasets.cosmology().holdout),
    "sensitivity": lambda idata: pmc.sensitivity(idata, random_seed=0),
    "history_match": lambda idata: pmc.history_match(idata, random_seed=0),
    "next_runs, 32 in the posterior": lambda idata: pmc.next_runs(idata, 32, random_seed=0),
    "next_runs, 32 everywhere": lambda idata: pmc.next_runs(idata, 32, where="everywhere", random_seed=0),
    "predict": lambda idata: pmc.predict(idata, random_seed=0),
    "check": lambda idata: pmc.check(idata),
    "log_likelihood": lambda idata: pmc.log_likelihood(idata),
}


def save_result(path):
    problem = pmc.datasets.cosmology()
    model = pmc.calibration_model(problem.ensemble, problem.observations)
    pmc.sample(model, random_seed=1, progressbar=False).to_netcdf(path)


def measure(label, path):
    """Return CPU seconds, with the analysis's own imports, and the whole process's peak memory in GB."""
    idata = xr.load_datatree(path)
    started = time.process_time()
    ANALYSES[label](idata)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(sys.argv[1]) if sys.argv[1:] else Path(folder) / "cosmology.nc"
        if not sys.argv[1:]:
            in_new_process(save_result, path)
        print("| Analysis | CPU seconds (target: under 10) | Peak GB (target: under 1) |\n|---|---|---|")
        for label in ANALYSES:
            seconds, memory = in_new_process(measure, label, path)
            print(f"| `{label}` | {seconds:.1f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
