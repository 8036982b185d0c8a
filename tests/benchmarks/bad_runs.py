"""Bad runs, the runs' region and closure tests: ``python -m tests.benchmarks.bad_runs FOLDER PART [COUNT]``.

FOLDER holds ``problems`` and ``data``. PART is crash, corrupt_far, corrupt_near or corrupt_edge, with COUNT seeds;
sound, which screens every other problem and data set; designs, for false edges; spot_welds; or jetscape or
copper, with COUNT closures.
"""

import importlib
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import qmc

import pymc_calib as pmc
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.regions import runs_region
from pymc_calib.models.fit import read_fit
from pymc_calib.models.screens import screened
from tests.benchmarks.measuring import calibrate, timed

SHORT = {"draws": 300, "tune": 100, "chains": 1}
BAD = ("crash", "corrupt_far", "corrupt_near")


def ensemble_of(case):
    return pmc.Ensemble(case.design, case.outputs, bounds=case.bounds, index=case.index, keep_incomplete=True)


def observations_of(case):
    return pmc.Observations(case.observations, index=case.observed_index, sd=case.sd)


def corrupt_edge(hard, seed):
    """The run farthest from the truth is ten times too large."""
    case = hard.smooth(seed)
    case.outputs[hard.by_distance(case)[-1]] *= 10
    return case


def posteriors(make, seeds):
    for seed in range(seeds):
        case = make(seed)
        idata, _ = calibrate(ensemble_of(case), observations_of(case), sampling=SHORT, kernel="auto")
        terms = [term for term in ("process", "growth") if getattr(read_fit(idata).calibration.form, term)]
        draws = np.array([idata.posterior[name].values.ravel() for name in case.bounds])
        off, width = np.abs(draws.mean(axis=1) - case.truth) / draws.std(axis=1), draws.std(axis=1) / case.std
        print(
            f"{seed}: the truth is {off.max():.1f} sds off; {width.max():.2f} times the exact width",
            *terms,
            f"with {read_fit(idata).runs.n_runs} runs",
            flush=True,
        )


def real_runs(folder):
    if folder.name == "flyer_plate":
        design = pd.read_csv(folder / "Al.trial5.design.txt", sep=r"\s+")
        shots = [pd.read_csv(folder / f"features_cdf{shot}S.csv").iloc[:, 3:10:2] for shot in (104, 105, 106)]
        return pmc.Ensemble(design, np.hstack(shots))
    design, outputs = (pd.read_csv(folder / f"{name}.csv") for name in ("design", "outputs"))
    index = pd.read_csv(folder / "index.csv") if (folder / "index.csv").exists() else None
    bounds = pd.read_csv(folder / "bounds.csv", index_col=0) if (folder / "bounds.csv").exists() else None
    return pmc.Ensemble(design, outputs, bounds=bounds, index=index)


def findings(runs, observations=None):
    kept, seconds = timed(screened, runs, observations, is_published=False)
    region, more = timed(runs_region, runs._tried_values, runs.inputs)
    return runs.n_runs - kept.n_runs, runs._failure_zone is not None, str(region), round(seconds + more, 2)


def sound(hard, data, seeds):
    print("runs set aside, a cluster of failures, the region, and seconds")
    for name in (name for name in hard.CASES if name not in BAD):
        aside, clustered, regions, seconds = zip(
            *(
                findings(ensemble_of(own), observations_of(own))
                for own in map(hard.CASES[name], range(seeds))
            ),
            strict=True,
        )
        print(name, sum(aside), any(clustered), repr("".join(regions)), max(seconds), flush=True)
    for name in ("ball_drop", "cosmology", "flyer_plate", "jetscape", "spot_welds", "copper"):
        print(name, *findings(real_runs(data / name)), flush=True)


def designs(count):
    rng, false = np.random.default_rng(0), dict.fromkeys(("even", "logarithmic", "normal", "sequential"), 0)
    for _ in range(count):
        size, n_runs = rng.choice([1, 2, 2, 3, 5]), rng.choice([15, 30, 60, 150, 400])
        even, first = qmc.LatinHypercube(size, rng=rng).random(n_runs), max(4, n_runs // rng.choice([3, 10]))
        shape = (
            rng.normal(0, 0.02, (size, size))
            * np.where(np.arange(size) == 0, rng.choice([1, 15]), 1)[:, None]
        )
        later = rng.random(size) + rng.normal(size=(n_runs - first, size)) @ shape
        sequential = np.vstack([qmc.LatinHypercube(size, rng=rng).random(first), later])
        space = InputSpace("abcde"[:size], np.zeros(size), np.ones(size), np.zeros(size), {})
        for kind, design in zip(
            false, (even, 10 ** (-4 * even), rng.normal(0.5, 0.15, even.shape), sequential), strict=True
        ):
            false[kind] += bool(runs_region(design.clip(0, 1), space))
    print(f"Designs with an edge, of {count} each: {false}")


def closure(folder, count):
    runs, table = real_runs(folder), pd.read_csv(folder / "observations.csv")
    if folder.name == "jetscape":
        cov = np.loadtxt(folder / "covariance.csv", delimiter=",")
        observations = pmc.Observations(table["RAA"], index=table.iloc[:, :3], cov=cov)
    else:
        runs = runs.take(np.random.default_rng(0).permutation(runs.n_runs)[:300])
        table = table[table["time"].between(*np.quantile(runs.index.coordinates, [0, 1]))]
        observations = pmc.Observations(table["velocity"].to_numpy(), index=table["time"].to_numpy(), sd=3.0)
    idata, fitting = calibrate(
        runs, observations, sampling={"draws": 100, "tune": 20, "chains": 1}, kernel="auto"
    )
    print(read_fit(idata).calibration.form)
    if folder.name == "copper":
        draws = idata.posterior
        pairs = ("yinf", "y0"), ("y0", "s0"), ("s0", "y1"), ("yinf", "sinf"), ("sinf", "s0")
        print(
            f"{np.all([draws[low] < draws[high] for low, high in pairs], axis=0).mean():.0%} of the draws are ordered"
        )
    result, seconds = timed(pmc.closure_test, idata, count, random_seed=0, progressbar=False)
    print(result[["coverage", "width"]].to_dataframe().round(2))
    print(
        f"90% intervals cover {float(result['overall_coverage']):.1%}, in {seconds:.0f} s after {fitting:.0f} s"
    )
    return result


def spot_welds(folder):
    table = pd.read_csv(folder / "observations.csv")
    observations = pmc.Observations(table.pop("diameter"), controls=table)
    idata, _ = calibrate(real_runs(folder), observations, sampling=SHORT, kernel="auto")
    print(read_fit(idata).calibration.form, np.quantile(idata.posterior["tuning"], [0.05, 0.95]).round(1))


def main(folder, part, count="8"):
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(Path(folder) / "problems"))
    hard, data = importlib.import_module("hard"), Path(folder) / "data"
    if part in BAD:
        return posteriors(hard.CASES[part], int(count))
    if part == "corrupt_edge":
        return posteriors(partial(corrupt_edge, hard), int(count))
    if part == "spot_welds":
        return spot_welds(data / part)
    if part == "sound":
        return sound(hard, data, int(count))
    return designs(int(count)) if part == "designs" else closure(data / part, int(count))


if __name__ == "__main__":
    main(*sys.argv[1:])
