"""Condensed experiments against a dense normal of all the observations, on several shapes of problem.

python -m tests.benchmarks.experiments [COUNT] [SHAPE ...]
"""

import sys
import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from pymc_calib.models.likelihood import Likelihood, likelihood_terms
from tests.benchmarks.measuring import header, row, timed

DRAWS = 600
RATE, SIZE, SD, GRID = 1.3, 0.9, 0.05, np.linspace(0, 2, 21)


class Shape(NamedTuple):
    """``bias`` is in sds of the noise."""

    controls: int = 1
    bias: float = 3.0
    kind: str = "smooth"
    replicates: int = 1
    own_index: bool = False
    growth: bool = False
    nu: float | None = None
    runs: int = 60
    discrepancy: object = "auto"


SHAPES = {
    "1 control, smooth bias": Shape(),
    "1 control, rough bias, own indices": Shape(kind="rough", own_index=True),
    "1 control, an offset for each experiment": Shape(kind="offsets", bias=1.5),
    "2 controls, 5 replicates, errors that grow": Shape(2, replicates=5, growth=True),
    "4 controls, smooth bias": Shape(4, runs=120),
    "4 controls, rough bias": Shape(4, kind="rough", runs=120),
    "2 controls, Discrepancy.kernels(4)": Shape(2, discrepancy=pmc.Discrepancy.kernels(4)),
    "3 controls, no bias, a poor emulator": Shape(3, bias=0.0, runs=40, discrepancy=None),
}


def swing(loads, rate, size, times):
    load = loads @ np.linspace(1, 0.5, loads.shape[-1]) / np.sqrt(loads.shape[-1])
    return 2 + size * np.sin(rate * times + 2 * load) + load


@cache
def emulator(controls, runs):
    bounds = {f"load{at}": (0, 1) for at in range(controls)} | {"rate": (0.5, 2.5), "size": (0.5, 1.5)}
    design = pmc.latin_hypercube(bounds, runs, random_seed=0).to_numpy()[:, None]
    outputs = swing(design[..., :-2], design[..., -2], design[..., -1], GRID)
    return pmc.Emulator.fit(pmc.Ensemble(design[:, 0], outputs, bounds=bounds, index=GRID))


def measured(shape, count, length=10, seed=0):
    """Return the observations, and reality there."""
    rng, experiment = np.random.default_rng(seed), np.arange(count).repeat(length)
    loads = rng.random((count, shape.controls))[experiment // shape.replicates]
    times = rng.uniform(0, 2, len(loads)) if shape.own_index else np.tile(np.linspace(0, 2, length), count)
    # Random waves with heavy tails make a Matérn 1/2 process, and with light ones a smooth process.
    waves = stats.multivariate_t(np.zeros(shape.controls + 1), df=1 if shape.kind == "rough" else 30).rvs(
        300, rng
    )
    bias = (
        np.cos(2 * np.column_stack([loads, times / 2]) @ waves.T + rng.uniform(0, 7, 300)).sum(axis=1)
        / 150**0.5
    )
    bias = rng.normal(size=count)[experiment] if shape.kind == "offsets" else bias
    truth = swing(loads, RATE, SIZE, times) + shape.bias * SD * bias
    noise = rng.standard_t(shape.nu, len(truth)) if shape.nu else rng.normal(size=len(truth))
    return pmc.Observations(
        truth + SD * noise * (truth / 2.5 if shape.growth else 1),
        sd=None if shape.growth else SD,
        nu=shape.nu,
        index=times,
        experiment=experiment,
        controls={f"load{at}": own for at, own in enumerate(loads.T)},
    ), truth


def against_dense(model, idata):
    """Return the largest shift of a mean in sds, the sds over the exact ones, and the draws' effective number.

    The exact posterior is had by weighting the draws with the ratio of the two densities.
    """
    (node,), fit = likelihood_terms(model).values(), read_fit(idata)
    exact = Likelihood(fit.forward, replace(fit.calibration, condensed_rank=0), "fixed")
    vars(exact.observed.errors).update(is_dense=True, is_repeated=False)
    points, hyper = (
        fit.forward.features(fit.unit_points[0]),
        (fit.discrepancy, fit.noise_precision, fit.error_shape),
    )
    condensed_logp, exact_logp = (
        own.observed_logp(fit.forward, np.hstack([at.reshape(len(at), -1), *(each[0] for each in hyper)]))
        for own, at in ((node.op.likelihood, points[:, :1]), (exact, points))
    )
    weights, draws = special.softmax(exact_logp - condensed_logp), points[:, 0, -2:]
    sd = np.sqrt(weights @ (draws - weights @ draws) ** 2)
    return (
        np.abs((draws.mean(axis=0) - weights @ draws) / sd).max(),
        draws.std(axis=0) / sd,
        1 / (weights @ weights),
    )


def main(count, chosen):
    header(
        "Problem",
        "Inducing entries",
        "Seconds to build",
        "Shift of a mean",
        "Ratio of sds",
        "Effective draws",
    )
    for label, shape in (own for at, own in enumerate(SHAPES.items()) if at in chosen or not chosen):
        runs, observations = emulator(shape.controls, shape.runs), measured(shape, count)[0]
        model, seconds = timed(pmc.calibration_model, runs, observations, discrepancy=shape.discrepancy)
        idata = pmc.sample(model, chains=1, tune=100, draws=DRAWS, random_seed=0, progressbar=False)
        shift, ratios, size = against_dense(model, idata)
        rank, ends = read_fit(idata).calibration.condensed_rank, f"{ratios.min():.2f} to {ratios.max():.2f}"
        row(label, str(rank), f"{seconds:.0f}", f"{shift:.2f} sd", ends, f"{size:.0f} of {DRAWS}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, *chosen = map(int, sys.argv[1:] or [150])
    main(count, chosen)
