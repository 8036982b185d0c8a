"""Calibration with no emulator: ``python -m tests.benchmarks.direct PART [FOLDER] [SEEDS]``.

PART is routes, building, biased or runoff. The last two read the problems' generators, ``errors.py`` and ``hard.py``,
from FOLDER.
"""

import importlib
import sys
from functools import partial

import numpy as np
from scipy.integrate import odeint

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from tests.analysis.results import result_at
from tests.benchmarks.errors import covered, posterior
from tests.problems import model_of, sample_quietly

TIME = np.linspace(0.1, 4, 40)


def oscillator(theta):
    return theta[0] * np.exp(-theta[1] * TIME) * np.cos(theta[2] * TIME)


def predator_prey(theta):
    def growth(logs, _):
        prey, predators = np.exp(logs.clip(max=20))
        return theta[0] - theta[1] * predators, theta[3] * prey - theta[2]

    return odeint(growth, np.log(theta[4:]), 5 * TIME[::4], rtol=1e-4, atol=1e-4).ravel()


OSCILLATOR = {"amplitude": (0.5, 1.5), "damping": (0.1, 1.0), "frequency": (1.0, 4.0)}
RATES = {"birth": (0.3, 2), "eaten": (0.02, 0.2), "death": (0.3, 2), "fed": (0.02, 0.2)}
SOUND = {
    "oscillator": (oscillator, OSCILLATOR, 0.02),
    "the same, rounded to 3 decimals": (lambda theta: oscillator(theta).round(3), OSCILLATOR, 0.02),
    "the same, up to 20 periods": (oscillator, OSCILLATOR | {"frequency": (1.0, 30.0)}, 0.02),
    "predator and prey": (predator_prey, RATES | {"prey": (10, 50), "predators": (0.5, 3)}, 0.1),
}


def fit_of(model, simulator=None):
    return read_fit(result_at(model, **{own.name: np.ones(1) for own in model.free_RVs}), simulator=simulator)


def routes():
    """Compare the defaults of both routes, with no bias and with one."""
    design = pmc.latin_hypercube(OSCILLATOR, 150, random_seed=0)
    emulator = pmc.Emulator.fit(
        pmc.run_ensemble(oscillator, design, bounds=OSCILLATOR, index=TIME, progressbar=False)
    )
    sound = np.random.default_rng(0).normal(oscillator([1.1, 0.4, 2.6]), 0.02)
    for label, bias in (("no bias", 0.0), ("a bump of 5 errors", 0.1 * np.exp(-8 * (TIME - 2) ** 2))):
        observations, tables = pmc.Observations(sound + bias, index=TIME, sd=0.02), []
        for source, options in ((oscillator, {"bounds": OSCILLATOR}), (emulator, {})):
            idata = sample_quietly(pmc.calibration_model(source, observations, **options), chains=4)
            tables.append(pmc.check(idata).parameters)
        called, emulated = tables
        gap, ratio = abs(emulated["mean"] - called["mean"]) / called["sd"], emulated["sd"] / called["sd"]
        print(
            f"{label}: means {gap.values.round(3)} sd apart, sds in the ratio {ratio.values.round(3)}",
            flush=True,
        )


def building(seeds):
    """Count the calls of building, and how often a simulator that is right is taken to be biased."""
    for label, (function, bounds, sd) in SOUND.items():
        calls, added = [], 0
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            clean = function(rng.uniform(*np.transpose(list(bounds.values()))))
            simulator = pmc.Simulator(function, shape=len(clean))
            observations = pmc.Observations(rng.normal(clean, sd), sd=sd)
            added += fit_of(
                pmc.calibration_model(simulator, observations, bounds=bounds)
            ).calibration.form.process
            calls.append(simulator.calls)
        print(f"{label}: {min(calls)} to {max(calls)} calls, a discrepancy in {added} of {seeds}", flush=True)


def built(case, index):
    simulator = pmc.Simulator(lambda rows: case.simulator(rows, index), shape=len(index), vectorized=True)
    observations = pmc.Observations(case.observations, index=case.observed_index, sd=case.sd)
    return pmc.calibration_model(simulator, observations, bounds=case.bounds, index=index), simulator


def biased(problems, seeds):
    """The posterior of each model comes from importance sampling, as in the benchmark of the emulator's route."""
    for shape, size in [
        ("bump", 0),
        *((shape, size) for shape in ("wave", "bump", "walk") for size in (2, 6)),
    ]:
        rows = []
        for case in map(partial(problems.biased, shape=shape, size=size), range(seeds)):
            model, simulator = built(case, case.observed_index)
            calls, observed = simulator.calls, fit_of(model, simulator).calibration
            draws = posterior(model_of(observed.forward, observed.observations, form=observed.form))[0]
            theta = np.column_stack([draws[name] for name in case.bounds])
            width = (theta.std(axis=0) / case.std).mean()
            rows.append([covered(theta, case.truth).mean(), observed.form.process, width, calls])
        (coverage, added), (width, calls) = np.mean(rows, axis=0)[:2], np.median(rows, axis=0)[2:]
        print(
            f"{shape if size else 'none'} {size}: {coverage:.0%} covered, added in {added:.0%}, "
            f"{width:.2f} times the width without a bias, {calls:.0f} calls to build",
            flush=True,
        )


def runoff(problems, seeds):
    for case in map(problems.runoff, range(seeds)):
        model, simulator = built(case, case.index)
        idata = sample_quietly(model, draws=300)
        days, flows = case.extra["later"]
        report = pmc.check(idata, observations=pmc.Observations(flows, index=days))
        scores = (report.parameters["mean"] - case.truth) / report.parameters["sd"]
        print(
            f"the truth is {scores.values.round(1)} sds off; 90% intervals cover "
            f"{float(report.held_out['coverage']):.0%} of the later days; {simulator.calls:,} calls",
            flush=True,
        )


if __name__ == "__main__":
    part, *others = sys.argv[1:]
    if part in ("biased", "runoff"):
        sys.path.insert(0, others[0])
        globals()[part](importlib.import_module("errors"), int(others[1]) if others[1:] else 20)
    else:
        routes() if part == "routes" else building(int(others[0]) if others else 10)
