"""Speed, scale and accuracy of the emulator and the calibration, beside SEPIA where it can be imported.

python -m tests.benchmarks.speed [SECTION ...] [--flyer-plate FOLDER]
"""

import argparse
import json
import os
import platform
import warnings
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import psutil
import pymc as pm
import threadpoolctl
from scipy.linalg.lapack import dpotrf, dpotri

import pymc_calib as pmc
from examples.flyer_plate import load as load_flyer_plate
from pymc_calib.gp.conditioned import Component, ConditionedGP
from pymc_calib.gp.kernel import Features, make_kernel
from tests.benchmarks import checkpoint_cost, peer, scale
from tests.benchmarks.measuring import calibrate, header, in_new_process, row, smallest_ess, timed
from tests.benchmarks.plain_pymc import plain_model

ROUNDS = 3
SWEEPS_PER_ROUND = {"Cosmology": 100, "Ball drop": 4000}
# Effective draws a sweep of the slowest parameter and hyperparameter, in a long, tuned run. A short one cannot tell.
TUNED = {"Cosmology": (0.0122, 0.0070)}
ONE_DRAW = {"chains": 1, "tune": 0, "draws": 1}
SHIPPED = {
    "Cosmology": (pmc.datasets.cosmology, {"n_components": 5}),
    "Ball drop": (pmc.datasets.ball_drop, {"n_components": 3, "discrepancy": pmc.Discrepancy.kernels(4)}),
}


def against_sepia(label, targets):
    load, options = SHIPPED[label]
    problem, missing = load(), peer.why_missing()
    run = partial(calibrate, problem.ensemble, problem.observations, priors=pmc.Priors.gpmsa(), **options)
    run(sampling=ONE_DRAW)
    model = None if missing else peer.start(peer.build(problem.ensemble, problem.observations, **options))
    results, seconds, their_seconds, sweeps = [], 0.0, 0.0, ROUNDS * SWEEPS_PER_ROUND[label]
    # In turns, so that a drift in the machine's speed cancels.
    for seed in range(ROUNDS):
        idata, own_seconds = run(sampling={"random_seed": seed})
        results.append(idata.posterior)
        seconds += own_seconds
        their_seconds += 0 if missing else peer.sweep(model, SWEEPS_PER_ROUND[label])
    if not missing:
        draws = peer.last_draws(model, sweeps)
        theta = draws.pop("theta")
        groups = [[theta[None]], [own[None] for own in draws.values()]]
        theirs = [sweeps * own for own in TUNED[label]] if label in TUNED else [*map(smallest_ess, groups)]
    header(f"{label}: effective draws a CPU second", "Ours", "SEPIA", "Ratio", "Target")
    for position, (kind, target) in enumerate(zip(("parameter", "hyperparameter"), targets, strict=True)):
        names = [name for name in idata.posterior if "calib_" in name] if position else problem.truth
        rate = sum(smallest_ess(own[name] for name in names) for own in results) / seconds
        their_rate = None if missing else theirs[position] / their_seconds
        compared = (missing, "") if missing else (f"{their_rate:.2f}", f"{rate / their_rate:.0f}")
        row(f"Slowest {kind}", f"{rate:.0f}", *compared, target)
    their_time = "" if missing else f"{1000 * their_seconds / sweeps:.0f} ms a sweep"
    row("CPU time", f"{seconds / ROUNDS:.1f} s a calibration", their_time, "", "")
    if label == "Cosmology":
        prediction(pmc.Emulator(idata), model, missing)


def prediction(emulator, model, missing):
    points = emulator.ensemble.inputs.from_unit(np.random.default_rng(0).random((10_000, 5)))
    each = their_each = np.inf
    for _ in range(2 * ROUNDS):
        each = min(each, timed(emulator.predict, points)[1] / len(points) / len(emulator._draws))
        their_each = np.inf if missing else min(their_each, peer.seconds_per_prediction(model))
    compared = (missing, "") if missing else (f"{1e6 * their_each:.0f}", f"{their_each / each:.0f}")
    row("Prediction, µs a point and draw", f"{1e6 * each:.1f}", *compared, "25")


def nuts():
    problem = pmc.datasets.cosmology()
    ours = pmc.calibration_model(
        problem.ensemble, problem.observations, n_components=5, priors=pmc.Priors.gpmsa()
    )
    header("Cosmology under PyMC's NUTS", "Slowest parameter, effective draws a CPU second")
    for label, model, names in (
        ("Our model", ours, problem.truth),
        ("A plain PyMC graph", plain_model(problem), ["theta"]),
    ):
        options = {
            "model": model,
            "chains": 1,
            "random_seed": 1,
            "progressbar": False,
            "quiet": True,
            "nuts_sampler": "pymc",
        }
        idata, _ = timed(pm.sample, 500, tune=400, compute_convergence_checks=False, **options)
        # This leaves out the compilation, and is by the clock of one busy core.
        row(
            label,
            f"{smallest_ess(idata.posterior[name] for name in names) / idata.posterior.attrs['sampling_time']:.1f}",
        )


def block():
    points = np.random.default_rng(0).random((1000, 11))
    component = Component(
        make_kernel(Features([0] * 11)), points, np.sin(points.sum(axis=1)), np.zeros(1000), 1.0
    )
    hyper = np.array([0.5] * 11 + [1, 1e-4, 1e-5])
    matrix = np.asfortranarray(component.kernel.within(hyper[:11], 1.0, 1e-4, points[None])[0])
    ours, lapack = np.inf, np.inf
    for _ in range(15):
        ours = min(ours, timed(lambda: ConditionedGP(component, hyper).gradient())[1])
        copy = matrix.copy(order="F")
        factor, seconds = timed(dpotrf, copy, lower=1, clean=0, overwrite_a=1)
        lapack = min(lapack, seconds + timed(dpotri, factor[0], lower=1, overwrite_c=1)[1])
    header("A block of 1,000 runs and 11 inputs", "Ours", "potrf + potri", "Ratio", "Target")
    row(
        "Value and gradient",
        f"{1000 * ours:.0f} ms",
        f"{1000 * lapack:.0f} ms",
        f"{ours / lapack:.2f}",
        "1.5",
    )


def start_and_cores():
    model = checkpoint_cost.cosmology_model()
    one, two = (checkpoint_cost.seconds_to_sample(model, draws=4000, cores=cores) for cores in (1, 2))
    cold, warm = checkpoint_cost.seconds_to_first_draw("calibration")
    header("Cosmology, by the clock", "Measured", "Target")
    row("Two chains on two cores, against one core", f"{one / two:.2f}", "1.7")
    row("From a new process to the first draw", f"{warm:.1f} s", "5 s")
    row("The same with empty caches", f"{cold:.0f} s", "45 s")


def accuracy():
    problem = pmc.datasets.cosmology()
    header("Cosmology's 32 held-out runs", "Components", "Error in P(k)", "Coverage of 95% intervals")
    for n_runs in (128, 37):
        ensemble = problem.ensemble.take(slice(n_runs))
        sampled = pmc.Emulator(
            pmc.sample(
                pmc.emulator_model(ensemble, kernel="squared_exponential"), random_seed=1, progressbar=False
            )
        )
        emulators = {
            "sampled": sampled,
            "at the mode": pmc.Emulator.fit(ensemble, kernel="squared_exponential"),
            "with as few components as SEPIA's default": pmc.Emulator.fit(ensemble, n_components=2),
        }
        for label, emulator in emulators.items():
            predicted = emulator.predict(problem.holdout.design)
            errors = predicted["mean"].values - problem.holdout.outputs
            error, coverage = (
                np.sqrt(np.mean((10**errors - 1) ** 2)),
                np.mean(abs(errors) < 1.96 * predicted["sd"].values),
            )
            row(f"{n_runs} runs, {label}", str(emulator.n_components), f"{error:.4%}", f"{coverage:.1%}")


def _flyer_plate(folder):
    ensemble, observations = load_flyer_plate(folder, 1000)
    idata, seconds = calibrate(ensemble, observations, n_components=11)
    return az.summary(idata, var_names=list(ensemble.bounds), round_to="none"), seconds


def flyer_plate(folder):
    (summary, seconds), peak = in_new_process(_flyer_plate, folder)
    header("Flyer plate: 1,000 runs, 11 components, four chains", "Measured", "Target")
    if missing := peer.why_missing():
        row("CPU time", f"{seconds:.0f} s", missing)
    else:
        sweep = peer.sweep(peer.start(peer.build(*load_flyer_plate(folder, 1000), 11), tuned=False), 2) / 2
        row("CPU time", f"{seconds:.0f} s: {seconds / sweep:.0f} SEPIA sweeps of {sweep:.1f} s", "60 sweeps")
    row("Highest R-hat", f"{summary['r_hat'].max():.4f}", "1.01")
    row("Least effective size", f"{summary['ess_bulk'].min():.0f}", "400")
    if (folder / "reference.json").exists():
        reference = json.loads((folder / "reference.json").read_text())
        gap = max(abs(summary["mean"][name] - mean) / sd for name, (mean, sd) in reference.items())
        row("Farthest mean from the reference", f"{gap:.2f} sd", "0.5 sd")
    row("Peak memory", f"{peak:.2f} GB", "2 GB")


def modular(folder):
    """How far holding the hyperparameters at their mode moves the parameters, with the default priors."""
    problems = {
        label: (load().ensemble, load().observations, {"discrepancy": own.get("discrepancy")})
        for label, (load, own) in SHIPPED.items()
    }
    if folder:
        problems["Flyer plate, first 200 runs"] = (*load_flyer_plate(folder, 200), {"n_components": 11})
    header("Modular against full", "Largest shift of a mean", "Ratio of sds", "Least effective size")
    for label, (ensemble, observations, options) in problems.items():
        names = [name for name in ensemble.bounds if name not in observations.controls]
        sampling = {"chains": 2, "cores": 2}
        results = [
            calibrate(ensemble, observations, hyperparameters=own, sampling=sampling, **options)[0]
            for own in ("sampled", "mode")
        ]
        full, held = (az.summary(each, var_names=names, round_to="none") for each in results)
        shift, ratios = (abs(held["mean"] - full["mean"]) / full["sd"]).max(), held["sd"] / full["sd"]
        size = min(full["ess_bulk"].min(), held["ess_bulk"].min())
        row(label, f"{shift:.2f} sd", f"{ratios.min():.2f} to {ratios.max():.2f}", f"{size:.0f}")


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next(
        (line.partition(": ")[2] for line in lines if "model name" in line), platform.processor()
    )
    blas = threadpoolctl.threadpool_info()[0]
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')}), one thread; "
        f"Python {platform.python_version()}, PyMC {pm.__version__}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="all by default")
    parser.add_argument("--flyer-plate", type=Path, help="the folder of the flyer plate's files")
    arguments = parser.parse_args()
    folder = arguments.flyer_plate
    sections = {
        "cosmology": partial(against_sepia, "Cosmology", ("1,000", "300")),
        "ball_drop": partial(against_sepia, "Ball drop", ("100", "")),
        "nuts": nuts,
        "block": block,
        "start": start_and_cores,
        "accuracy": accuracy,
        "flyer_plate": lambda: (
            flyer_plate(folder) if folder else print("\nFlyer plate skipped: give --flyer-plate.")
        ),
        "modular": partial(modular, folder),
        "growth": scale.growth,
        "experiments": scale.many_experiments,
        "inputs": scale.many_inputs,
        "large_ensemble": scale.large_ensemble,
    }
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {list(sections)}")
    warnings.simplefilter("ignore")
    with threadpoolctl.threadpool_limits(1):
        print(hardware())
        for name in arguments.sections or sections:
            sections[name]()


if __name__ == "__main__":
    main()
