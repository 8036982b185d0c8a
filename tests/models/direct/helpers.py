"""Results of a simulator's calibration that are made with no sampling, and a function that notes its calls."""

import numpy as np
import pymc as pm

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from tests.analysis.results import result_at

X = np.linspace(0.1, 2, 12)
BOUNDS = {"a": (0, 2), "b": (0, 3)}


def decay(theta, x=X):
    return theta[0] * np.exp(-theta[1] * x)


def measured(x=X, sd=0.02, **options):
    return pmc.Observations(
        np.random.default_rng(0).normal(decay([1.2, 0.8], x), sd), index=x, sd=sd, **options
    )


class Noted:
    def __init__(self, function):
        self.function, self.thetas = function, []

    def __call__(self, theta):
        self.thetas.append(theta)
        return self.function(theta)


def evaluate(model, name, **values):
    """Return a variable of the model, with the free variables that are not given at 1."""
    function = pm.compile(model.free_RVs, model[name], mode="FAST_COMPILE", on_unused_input="ignore")
    shapes = model.eval_rv_shapes()
    return function(*(np.full(shapes[rv.name], values.get(rv.name, 1), rv.dtype) for rv in model.free_RVs))


def stored_at(model, **draws):
    """Return a result as it is when reopened. The free variables that are not given are 1."""
    count, shapes = len(next(iter(draws.values()))), model.eval_rv_shapes()
    ones = {rv.name: np.ones((count, *shapes[rv.name]), rv.dtype) for rv in model.free_RVs}
    draws = ones | {name: np.asarray(own) for name, own in draws.items()}
    function = pm.compile(
        model.free_RVs, model["calib_outputs"], mode="FAST_COMPILE", on_unused_input="ignore"
    )
    outputs = [function(*(draws[name][at] for name in ones)) for at in range(count)]
    return result_at(model, **draws, calib_outputs=outputs)


def fit_of(model):
    return read_fit(result_at(model, **{rv.name: np.ones(1) for rv in model.free_RVs}))
