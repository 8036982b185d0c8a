"""The variables and distributions that users hand to the builders: what they are, and keeping them within bounds."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.pytensorf import constant_fold, rvs_in_graph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_calib.models.distributions import Tensor
from pymc_calib.simulators.simulator import simulators_behind

# Enough for a graph that is evaluated a few times, and needs no compiler.
INTERPRETED = "FAST_COMPILE"
DRAWS_KEPT = 2000
_DRAWS_AT_ONCE = 200
_DRAWS_FOR_A_START = 20_000
# A prior misses the bounds if under this share is inside, and its median is so many interquartile ranges away. That is
# 1.7 sds of a normal; a uniform prior that starts at the bounds is one range away.
_LEAST_INSIDE, _FAR = 0.05, 1.25
# Over three standard errors, with the draws that are kept.
_CHANCE_CORRELATION = 0.08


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
    start = at_start(model, variable)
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
    if (is_met := at_start(model, stacked)).all():
        return
    sources = set(ancestors([stacked]))
    parents = [rv for rv in model.free_RVs if rv in sources]
    supports = [support(rv, model.rvs_to_transforms[rv]) or (-np.inf, np.inf) for rv in parents]
    for met, *values in joint_draws([stacked, *parents], _DRAWS_FOR_A_START):
        if met.all() and all(
            np.all((low < own) & (own < high)) for own, (low, high) in zip(values, supports, strict=True)
        ):
            for parent, value in zip(parents, values, strict=True):
                model.set_initval(parent, value)
            return
    raise ValueError(
        f"The prior of {list(conditions)[is_met.argmin()]} starts outside, and no draw of it fell inside. "
        "Check the units, or give its variables an initval= that lies inside."
    )


def prior_draws_within(value: Tensor, name: str, lower: float, upper: float) -> np.ndarray:
    """Return draws of a prior that fall within bounds, all entries pooled. There may be few, or none.

    A prior that points away from the bounds is refused.
    """
    count = DRAWS_KEPT
    if is_random(value) and not rvs_in_graph(value.owner.inputs):
        value, count = change_dist_size(value, (DRAWS_KEPT,), expand=True), _DRAWS_AT_ONCE
    kept: list[float] = []
    seen: list[np.ndarray] = []
    for (draw,) in joint_draws([value], count):
        kept += draw[(draw >= lower) & (draw <= upper)].tolist()
        seen.append(draw.ravel()[:DRAWS_KEPT])
        if len(kept) >= DRAWS_KEPT:
            break
    if seen:
        _refuse_outlying(np.concatenate(seen), name, lower, upper)
    return np.array(kept[:DRAWS_KEPT], dtype=float)


def misses_bounds(draws: np.ndarray, lower: float, upper: float) -> bool:
    """A vague prior also has little mass within the bounds, but is no farther from them than it is wide."""
    first, median, third = np.nanquantile(draws.clip(-1e300, 1e300), [0.25, 0.5, 0.75])
    inside = draws[(draws >= lower) & (draws <= upper)]
    is_far = max(lower - median, median - upper) > _FAR * (third - first)
    is_grazing = len(inside) > _DRAWS_AT_ONCE and 0 < np.ptp(inside) < _LEAST_INSIDE * (upper - lower)
    return len(inside) < _LEAST_INSIDE * len(draws) and (is_far or is_grazing)


def _refuse_outlying(draws: np.ndarray, name: str, lower: float, upper: float) -> None:
    if misses_bounds(draws, lower, upper):
        first, third = np.nanquantile(draws.clip(-1e300, 1e300), [0.25, 0.75])
        raise ValueError(
            f"The prior of {name!r}, whose middle half is from {first:.4g} to {third:.4g}, lies almost wholly outside "
            f"its bounds ({lower:g}, {upper:g}). Check the units, or widen the bounds. An emulator then needs runs "
            "that cover them."
        )


def score_correlation(values: list[Tensor]) -> np.ndarray | None:
    """Return the correlation of the normal scores of some priors' first entries, or None if they are independent."""
    from scipy.stats import norm, rankdata

    sources = [{own for own in ancestors([value]) if is_random(own)} for value in values]
    if sum(map(len, sources)) == len(set().union(*sources)):
        return None
    draws = np.array(
        [own for (own,) in joint_draws([pt.stack([value.ravel()[0] for value in values])], DRAWS_KEPT)]
    )
    if not len(draws):
        return None
    with np.errstate(invalid="ignore"):
        correlation = np.corrcoef(norm.ppf(rankdata(draws, axis=0) / (len(draws) + 1)).T)
    # One input may be a function of another, and the matrix must still have a factor.
    correlation = np.where(np.abs(correlation) > _CHANCE_CORRELATION, correlation, 0.0)
    np.fill_diagonal(correlation, 1.0)
    ridge = max(1e-6 - np.linalg.eigvalsh(correlation)[0], 0.0)
    is_independent = np.count_nonzero(correlation) == len(values)
    return None if is_independent else (correlation + ridge * np.eye(len(values))) / (1 + ridge)


def at_start(model: pm.Model, graph: Tensor) -> np.ndarray:
    (graph,) = model.replace_rvs_by_values([graph])
    function = model.compile_fn(graph, inputs=model.value_vars, mode=INTERPRETED, on_unused_input="ignore")
    return function(model.initial_point(random_seed=0))


def joint_draws(variables: list[Tensor], count: int) -> Iterator[list[np.ndarray]]:
    """Yield joint draws; none of an improper prior, or of one that would call a simulator."""
    if simulators_behind(variables):
        return
    draw = pm.compile([], variables, random_seed=0, mode=INTERPRETED)
    try:
        for _ in range(count):
            yield [np.array(value) for value in draw()]
    except NotImplementedError:
        return
