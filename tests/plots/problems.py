"""Small ensembles with every kind of index and input that a plot must handle."""

import numpy as np
import pandas as pd

import pymc_calib as pmc

COST, DRAW, SPEED = "cost in $ or A$", "draw", "_speed m/s"
LONG = "thermal_conductivity_of_the_upper_mantle_at_reference_pressure"
N_RUNS = 30


def _design(bounds, **options):
    return pmc.latin_hypercube(bounds, N_RUNS, random_seed=0, **options)


def curves():
    """Two series on a log-spaced, unsorted grid, with awkward names and log, categorical and control inputs."""
    bounds = {COST: (0.01, 10), DRAW: (0, 1), SPEED: (1, 2), LONG: (1e6, 3e6)}
    design = _design(bounds | {COST: (-2, 1)})
    design[COST] = 10 ** design[COST]
    design["alloy"] = np.resize(["$x_1$", "_steel", "tin"], N_RUNS)
    energy = np.random.default_rng(0).permutation(np.geomspace(1, 1000, 8))
    index = pd.DataFrame({"detector": np.repeat(["_near $a^$", "far"], 8), "E/$keV$": np.tile(energy, 2)})

    def simulate(points):
        cost, draw, speed, long = (np.asarray(points[name], float)[:, None] for name in bounds)
        shift = np.log(cost) / 8 + long / 4e6 + 0.3 * (np.asarray(points["alloy"]) == "tin")[:, None]
        return np.hstack(
            [np.exp(shift) * speed * energy ** -(0.3 + draw / 3), 50 * speed + draw * np.log(energy)]
        )

    ensemble = pmc.Ensemble(
        design,
        simulate(design),
        bounds=bounds,
        index=index,
        categorical=["alloy"],
        log_inputs=[COST],
        log_outputs=True,
    )
    truth = {COST: 0.5, DRAW: 0.4, LONG: 2e6, "alloy": "tin"}
    values = simulate(pd.DataFrame(truth | {SPEED: [1.2, 1.8]})).ravel()
    observations = pmc.Observations(
        values,
        index=pd.concat([index, index], ignore_index=True),
        sd=0.03 * values,
        controls={SPEED: np.repeat([1.2, 1.8], 16)},
    )
    return ensemble, observations, truth


def scalar():
    """One output, measured twice at each of four settings of a control."""
    bounds = {"x": (0, 2), "slope": (0, 2)}
    design, x = _design(bounds), np.repeat([0.2, 0.7, 1.3, 1.9], 2)
    ensemble = pmc.Ensemble(design, (design.slope * design.x).rename("yield"), bounds=bounds)
    values = x + 0.2 * np.sin(3 * x) + np.tile([-0.03, 0.03], 4)
    return ensemble, pmc.Observations(values, sd=0.05, controls={"x": x})


def on_index(index, *, sizes=1.0):
    """Two parameters and any index, with every third output measured."""
    bounds, phase = {"a": (0, 1), "b": (0, 1)}, np.linspace(0, 3, len(index))
    design = _design(bounds)
    outputs = sizes * (2 + np.outer(design.a, np.sin(phase)) + np.outer(design.b, np.cos(phase)))
    measured = pd.DataFrame(index)[::3] if isinstance(index, pd.DataFrame) else index[::3]
    observations = pmc.Observations(outputs[0, ::3], index=measured, sd=0.02 * outputs[0, ::3])
    return pmc.Ensemble(design, outputs, bounds=bounds, index=index), observations


def grid(*names):
    points = np.meshgrid(*[np.linspace(0, 1, 5 + count) for count in range(len(names))])
    return pd.DataFrame({name: values.ravel() for name, values in zip(names, points, strict=True)})
