"""Priors as plain records, so that a later calibration can rebuild an earlier one from its result."""

from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold, rvs_in_graph
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_calib.data.pairing import labels_of
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.graphs import is_distribution, is_random, static_shape, support
from pymc_calib.models.priors import CorrelationPrior, GammaPrior, Priors
from pymc_calib.storage.records import Record

_OF_ERRORS = ("noise_precision", "discrepancy_precision", "discrepancy_correlation")
_FLAGS = ("discarded_components", "smooth_interpolation", "is_published")
_OURS: Record = {"GammaPrior": GammaPrior, "CorrelationPrior": CorrelationPrior}


@cache
def _families() -> dict[str, Any]:
    """PyMC's distributions that numbers alone define. A record can name no other."""
    classes = {name: getattr(pm.distributions, name) for name in pm.distributions.__all__}
    return {
        name: own
        for name, own in classes.items()
        if getattr(own, "rv_type", None) and issubclass(own, pm.Continuous | pm.Discrete)
    }


def stored_distribution(variable: Tensor) -> Record | None:
    """Return a random variable's family and numbers; None if it has parents, or is of no such family."""
    if not isinstance(variable, pt.TensorVariable) or not is_random(variable):
        return None
    op, node = variable.owner.op, variable.owner
    is_truncated = isinstance(op, pm.Truncated.rv_type)
    base = op.base_rv_op if is_truncated else op
    family = next((name for name, own in _families().items() if own.rv_type is type(base)), None)
    if family is None or op.ndim_supp:
        return None
    # A truncated variable's inputs are those of its base, and then its ends.
    graphs = [*base.dist_params(node)[: len(base.ndims_params)], *(node.inputs[-2:] if is_truncated else ())]
    if rvs_in_graph(graphs) or any(isinstance(own, SharedVariable) for own in ancestors(graphs)):
        return None
    numbers = [np.asarray(own).tolist() for own in constant_fold(graphs)]
    ends = {"ends": numbers[-2:], "parameters": numbers[:-2]} if is_truncated else {"parameters": numbers}
    return {"family": family, "shape": list(static_shape(variable)), **ends}


def restored_distribution(record: Record) -> Tensor:
    """Invert :func:`stored_distribution`, as ``.dist()`` would."""
    parameters = [pt.as_tensor(np.array(own)) for own in record["parameters"]]
    # A family's own method takes the user's parametrisation, and its base's takes the Op's.
    family = _families()[record["family"]]
    variable = pm.Distribution.dist.__func__(family, parameters, size=record["shape"] or None)
    return pm.Truncated.dist(variable, *map(np.array, record["ends"])) if "ends" in record else variable


def stored_variable(model: pm.Model, variable: Tensor, lower: float, upper: float) -> Record | None:
    """As :func:`stored_distribution`, for a free variable, unless its transform changes its prior within the bounds."""
    if (record := stored_distribution(variable)) is None or np.dtype(variable.dtype).kind != "f":
        return record
    with pm.Model(model=None) as fresh:
        plain = fresh.register_rv(restored_distribution(record), "prior")
    own, usual = (support(rv, of.rvs_to_transforms[rv]) for rv, of in ((variable, model), (plain, fresh)))
    if own is None or usual is None:
        return None
    are_equal = (
        np.clip(a, lower, upper) == np.clip(b, lower, upper) for a, b in zip(own, usual, strict=True)
    )
    return record if all(map(np.all, are_equal)) else None


def stored_error_priors(priors: Priors) -> Record | None:
    """Return the priors of the noise and the discrepancy that are not the defaults; None if one cannot be stored."""
    record: Record = {name: getattr(priors, name) for name in _FLAGS}
    for name in _OF_ERRORS:
        if (prior := getattr(priors, name)) is getattr(Priors, name):
            continue
        if isinstance(prior, Variable):
            record[name] = stored_distribution(prior) if is_distribution(prior) else None
        elif isinstance(prior, GammaPrior | CorrelationPrior):
            record[name] = {"ours": type(prior).__name__, "fields": asdict(prior)}
        else:
            # Labelled values are put in order by the model, whose record then has them.
            record[name] = {"fixed": np.asarray(prior).tolist() if labels_of(prior) is None else None}
    return None if None in record.values() else record


def restored_error_priors(record: Record, hyper_sources: Record) -> Priors:
    """Invert :func:`stored_error_priors`. Fixed precisions are those that the model used."""
    priors = dict(record)
    for name in record.keys() & _OF_ERRORS:
        own = record[name]
        if "ours" in own:
            priors[name] = _OURS[own["ours"]](**own["fields"])
        else:
            priors[name] = own["fixed"] if "fixed" in own else restored_distribution(own)
    held = {name: own for name in _OF_ERRORS if not isinstance(own := hyper_sources.get(name, ""), str)}
    return Priors(**priors | held)
