"""Whether a posterior lies where its likelihoods were learnt. Other terms or other data may have moved it."""

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_calib.learning.trust import self_test
from pymc_calib.models.abc.learned import learned_terms
from pymc_calib.models.abc.term import summarise
from pymc_calib.models.graphs import INTERPRETED

_DRAWS = 200  # They tell a share of the posterior to 3%.


def strayed_from_learning(model: pm.Model, idata: xr.DataTree) -> str:
    """Return why the draws are not where a ``LearnedLikelihood`` is accurate, or nothing."""
    reasons = []
    for variable in learned_terms(model):
        term = variable.owner.op.term
        # A surrogate's runs were not placed for any posterior.
        if not term.population or not idata["posterior"].sizes.get("draw"):
            continue
        statistics = summarise(model.rvs_to_values[variable].eval(mode=INTERPRETED), term.summary)
        thetas = _inputs(model, variable.owner.inputs[-1], idata["posterior"].to_dataset())
        tested = self_test(term.density, statistics, thetas, np.random.default_rng(0))
        # The other two tests were passed in learning, and chance alone must not undo that.
        if tested._replace(rank_error=0.0, disagreement=0.0).faults():
            reasons.append(
                f"The posterior is not where {variable.name!r} was learnt: {tested.uncovered:.0%} of it lies beyond "
                f"the calls, and the chance there of such an observation is {tested.typicality:.1g}. If the data or "
                "the prior were replaced, build the likelihood again; its checkpoint keeps the calls. Otherwise "
                "another term of the model contradicts it: sample each alone, and compare."
            )
    return "\n".join(reasons)


def _inputs(model: pm.Model, theta: pytensor.graph.Variable, posterior: xr.Dataset) -> np.ndarray:
    found = set(ancestors([theta], blockers=model.free_RVs))
    parents = [rv for rv in model.free_RVs if rv in found]
    function = pytensor.function(parents, theta, mode=INTERPRETED, allow_input_downcast=True)
    draws = [np.concatenate(posterior[rv.name].to_numpy()) for rv in parents]
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    return np.array(
        [function(*(own[at] for own in draws)) for at in range(0, count, 1 + count // _DRAWS)], float
    )
