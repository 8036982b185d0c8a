"""Draws of a model's priors, on the sampler's scale, from which a search sets out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_calib.simulators.simulator import simulators_behind

_LEAST_FINITE_SHARE = 0.9  # With fewer, the finite draws would misplace the quantiles.


def prior_draws(model: pm.Model, count: int) -> dict[Variable, np.ndarray]:
    """Return draws on the sampler's scale, shaped (draw, scalar), for each free variable that has usable ones.

    An improper prior has none. Nor has a prior whose draws underflow, or fall outside its transform's range,
    or one whose parents sometimes give it invalid parameters, or come from a simulator.
    """
    variables = [
        rv
        for rv in map(model.values_to_rvs.get, model.value_vars)
        if not simulators_behind([rv]) and _draw([rv], 1)
    ]
    columns = _draw([_unconstrained(rv, model) for rv in variables], count)
    if not columns:
        variables = [rv for rv in variables if _draw([rv], 3 * count)]
        columns = _draw([_unconstrained(rv, model) for rv in variables], count)
    return {
        rv: draws.astype(float)
        for rv, draws in zip(variables, columns, strict=False)
        if np.isfinite(draws).all(axis=1).mean() >= _LEAST_FINITE_SHARE
    }


def _draw(graphs: list, n_draws: int) -> list[np.ndarray]:
    """Return the draws of each graph, or nothing if any cannot be drawn."""
    try:
        with np.errstate(all="ignore"):
            # Compiling would take longer than these few draws.
            return pm.draw(graphs, n_draws, random_seed=0, mode="FAST_COMPILE")
    except (NotImplementedError, ValueError):
        return []


def _unconstrained(rv: Variable, model: pm.Model) -> Variable:
    transform = model.rvs_to_transforms[rv]
    value = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
    return pt.as_tensor(value, allow_xtensor_conversion=True).ravel()
