"""Calibrations in turn, against one of all the observations: ``python -m tests.benchmarks.in_turn PROBLEM [SEEDS]``.

PROBLEM is cosmology, two_modes, or the folder of JETSCAPE's example. The earlier result is used whole, and as its bare
draws, which is all that a plain PyMC model leaves. Those cannot show that both parts share one emulator's error.
"""

import sys
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

import pymc_calib as pmc
from tests.benchmarks.bad_runs import real_runs


def cosmology():
    problem = pmc.datasets.cosmology()
    data = problem.observations
    is_first = np.arange(len(data)) < len(data) // 2
    return (
        problem.ensemble,
        is_first,
        lambda own: pmc.Observations(data.values[own], index=data.index.take(own), sd=data.sd[own]),
    )


def jetscape(folder):
    """RHIC's measurements come first, and then the LHC's."""
    table, cov = (
        pd.read_csv(folder / "observations.csv"),
        np.loadtxt(folder / "covariance.csv", delimiter=","),
    )
    is_first = (table["system"] == "AuAu200").to_numpy()
    return (
        real_runs(folder),
        is_first,
        lambda own: pmc.Observations(table["RAA"][own], index=table.iloc[own, :3], cov=cov[np.ix_(own, own)]),
    )


def two_modes():
    """The first output leaves two curved ridges. The second weighs them, and cuts across them."""
    bounds, labels = {"a": (-1, 1), "b": (0.2, 1)}, np.array(["first", "second"])
    runs = pmc.run_ensemble(
        lambda theta: np.array([theta[0] ** 2 * theta[1], theta[1] + 0.1 * theta[0]]),
        pmc.latin_hypercube(bounds, 40, random_seed=0),
        bounds=bounds,
        index=labels,
        progressbar=False,
    )
    values, sd = np.array([0.3, 0.65]), np.array([0.02, 0.08])
    return runs, labels == "first", lambda own: pmc.Observations(values[own], index=labels[own], sd=sd[own])


def calibrated(emulator, observations, seed, earlier=None):
    started, verdict = time.process_time(), ""
    model = pmc.calibration_model(emulator, observations, parameters=earlier)
    try:
        result = pmc.sample(model, cores=1, random_seed=seed, progressbar=False)
    except ValueError as error:
        result, verdict = error.idata, "; refused"
    return result, f"{time.process_time() - started:.1f} s{verdict}"


def main(problem, seeds=3):
    runs, is_first, measured = {"cosmology": cosmology, "two_modes": two_modes}.get(
        problem, lambda: jetscape(Path(problem))
    )()
    emulator = pmc.Emulator.fit(runs)
    for seed in range(int(seeds)):
        joint, seconds = calibrated(emulator, measured(is_first | ~is_first), 3 * seed)
        first, names = (
            calibrated(emulator, measured(is_first), 3 * seed + 1)[0],
            list(joint["posterior"].data_vars),
        )
        names = [name for name in names if not name.startswith("calib_")]
        exact = az.summary(joint, names, kind="stats", round_to="none")
        print(f"seed {seed}: all at once, {seconds}")
        bare = xr.DataTree.from_dict({"posterior": first["posterior"].to_dataset()[names].drop_attrs()})
        for label, earlier in (("whole", first), ("bare draws", bare)):
            result, seconds = calibrated(emulator, measured(~is_first), 3 * seed + 2, earlier)
            own = az.summary(result, names, kind="stats", round_to="none")
            shift, ratio = abs(own["mean"] - exact["mean"]) / exact["sd"], own["sd"] / exact["sd"]
            print(
                f"  {label}: shift {shift.max():.3f} sd; sds {ratio.min():.2f} to {ratio.max():.2f}; {seconds}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
