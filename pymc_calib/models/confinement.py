"""Keeping the user's variables within the runs' bounds, with a start inside them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.traversal import ancestors

from pymc_calib.models.distributions import Tensor
from pymc_calib.models.graphs import INTERPRETED, is_random, support
from pymc_calib.simulators.simulator import simulators_behind

_DRAWS_KEPT = 2000
_DRAWS_AT_ONCE = 200
_DRAWS_FOR_A_START = 20_000


def cut(model: pm.Model, variable: Tensor, name: str, lower: Any, upper: Any) -> bool:
    """Keep a free variable within bounds through its transform, and return whether that could be done."""
    is_free = isinstance(variable, pt.TensorVariable) and variable in model.free_RVs
    ends = support(variable, model.rvs_to_transforms[variable]) if is_free else None
    if ends is None:
        return False
    if np.all((ends[0] >= lower) & (ends[1] <= upper)):
        return True
    new_lower, new_upper = np.maximum(ends[0], lower, dtype=float), np.minimum(ends[1], upper, dtype=float)
    if np.any(new_lower >= new_upper):
        raise ValueError(
            f"The prior of {name!r} lies wholly outside its bounds ({lower}, {upper}). Check the units."
        )
    start = _at_start(model, variable)
    del model.values_to_rvs[model.rvs_to_values[variable]]
    transform = Interval(bounds_fn=lambda *_: (pt.constant(new_lower), pt.constant(new_upper)))
    model.create_value_var(variable, default_transform=None, transform=transform)
    margin = (new_upper - new_lower) / 20
    if not np.all((start > new_lower + margin / 100) & (start < new_upper - margin / 100)):
        model.set_initval(variable, np.clip(start, new_lower + margin, new_upper - margin))
    return True


def start_where(model: pm.Model, conditions: dict[str, Tensor]) -> None:
    """Unless the start meets every condition, move it to a draw of the prior that does. Keys describe them."""
    stacked = pt.stack(list(conditions.values()))
    if (is_met := _at_start(model, stacked)).all():
        return
    sources = set(ancestors([stacked]))
    parents = [rv for rv in model.free_RVs if rv in sources]
    supports = [support(rv, model.rvs_to_transforms[rv]) or (-np.inf, np.inf) for rv in parents]
    for met, *values in _draws([stacked, *parents], _DRAWS_FOR_A_START):
        if met.all() and all(
            np.all((low < own) & (own < high)) for own, (low, high) in zip(values, supports, strict=True)
        ):
            for parent, value in zip(parents, values, strict=True):
                model.set_initval(parent, value)
            return
    raise ValueError(
        f"The prior of {list(conditions)[is_met.argmin()]} starts outside them, and no draw of it fell inside. "
        "Check the units, or give its variables an initval= that lies inside."
    )


def prior_draws_within(value: Tensor, lower: float, upper: float) -> np.ndarray:
    """Return draws of a prior that fall within bounds, all entries pooled. There may be few, or none."""
    count = _DRAWS_KEPT
    if is_random(value) and not rvs_in_graph(value.owner.inputs):
        value, count = change_dist_size(value, (_DRAWS_KEPT,), expand=True), _DRAWS_AT_ONCE
    kept: list[float] = []
    for (draw,) in _draws([value], count):
        kept += draw[(draw >= lower) & (draw <= upper)].tolist()
        if len(kept) >= _DRAWS_KEPT:
            break
    return np.array(kept[:_DRAWS_KEPT], dtype=float)


def _at_start(model: pm.Model, graph: Tensor) -> np.ndarray:
    (graph,) = model.replace_rvs_by_values([graph])
    function = model.compile_fn(graph, inputs=model.value_vars, mode=INTERPRETED, on_unused_input="ignore")
    return function(model.initial_point(random_seed=0))


def _draws(variables: list[Tensor], count: int) -> Iterator[list[np.ndarray]]:
    """Yield joint draws; none of an improper prior, or of one that would call a simulator."""
    if simulators_behind(variables):
        return
    draw = pm.compile([], variables, random_seed=0, mode=INTERPRETED)
    try:
        for _ in range(count):
            yield [np.array(value) for value in draw()]
    except NotImplementedError:
        return
