"""Questions about the variables and distributions that users hand to the builders."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.pytensorf import constant_fold, rvs_in_graph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_calib.models.distributions import Tensor

# Enough for a graph that is evaluated a few times, and needs no compiler.
INTERPRETED = "FAST_COMPILE"


def is_random(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(
        variable.owner.op, RandomVariable | SymbolicRandomVariable
    )


def is_distribution(value: Any) -> bool:
    """Whether this came from ``.dist()``, and so belongs to no model yet."""
    return isinstance(value, Variable) and value.name is None and is_random(value)


def refuse_foreign(model: pm.Model, variable: Variable, what: str) -> None:
    """Refuse an expression of random variables that are not this model's: they would never be sampled."""
    own = model.root.basic_RVs
    for found in ancestors([variable], blockers=own):
        if is_random(found) and found not in own and isinstance(found, pt.TensorVariable):
            if found is variable and found.name is None:
                own = [*own, found]
            elif found.name or not is_distribution(variable):
                raise ValueError(
                    f"{what} depends on {found.name or 'a .dist()'!r}, which is not a variable of this model. Create "
                    "it by name inside `with pm.Model():`, and use it in the same block."
                )


def resized(distribution: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    """Return a copy of a distribution with independent entries that fill ``shape``."""
    own = static_shape(distribution)
    check_fits(own, shape, what)
    return change_dist_size(distribution, shape)


def check_fits(own: tuple[int, ...], shape: tuple[int, ...], what: str) -> None:
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{what} has shape {own}, but must be a single value or have shape {shape}.")


def static_shape(variable: Tensor) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return variable.type.shape
    return tuple(pm.draw(variable.shape, mode=INTERPRETED).tolist())


def support(variable: Tensor, transform: Any) -> tuple[Any, Any] | None:
    """Return the fixed bounds that a continuous variable's transform keeps it in; None if it does more."""
    if variable.dtype not in ("float32", "float64") or variable.owner.op.ndim_supp:
        return None
    if transform is None:
        return -math.inf, math.inf
    if isinstance(transform, LogTransform | LogOddsTransform):
        return 0.0, math.inf if isinstance(transform, LogTransform) else 1.0
    if not isinstance(transform, IntervalTransform):
        return None
    ends = [pt.as_tensor(end) for end in transform.get_a_and_b(variable.owner.inputs)[:2]]
    if rvs_in_graph(ends):
        return None
    lower, upper = constant_fold(ends, raise_not_constant=False)
    return (
        None
        if isinstance(lower, Variable) or isinstance(upper, Variable)
        else (np.asarray(lower), np.asarray(upper))
    )
