"""Where the chains start."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.blocking import PointType
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.step_methods.compound import BlockedStep
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pytensor.graph.basic import Variable

from pymc_calib.data.names import safe_names
from pymc_calib.data.pairing import along_dims
from pymc_calib.steps.base import ChainStep
from pymc_calib.steps.target import StartError

# Keys are variables or their names. A value may also be "prior" or "support_point", as in PyMC.
type StartValues = Mapping[str, ArrayLike | Variable] | Mapping[Variable, ArrayLike | Variable]


def initvals_by_chain(
    model: pm.Model, initvals: StartValues | Sequence[StartValues | None] | None, chains: int
) -> list[dict[str, Any]]:
    """Return each chain's starting values, checked, under the variables' names."""
    given = [initvals] * chains if initvals is None or isinstance(initvals, Mapping) else list(initvals)
    if len(given) != chains:
        raise ValueError(f"`initvals` has {len(given)} entries for {chains} chains. Give one, or one each.")
    if not all(each is None or isinstance(each, Mapping) for each in given):
        raise TypeError("`initvals` must map variables' names to values, or be a list of such mappings.")
    known = {variable.name for variable in model.free_RVs + model.value_vars}
    named = [
        {_in_model(_name_of(key), known): value for key, value in (each or {}).items()} for each in given
    ]
    if unknown := {name for each in named for name in each} - known:
        raise ValueError(
            f"`initvals` names {sorted(unknown)}, but the model's free variables are "
            f"{[variable.name for variable in model.free_RVs]}."
        )
    dims = model.named_vars_to_dims
    named = [
        {
            name: along_dims(value, dims.get(name), model.coords, f"initvals[{name!r}]")
            for name, value in each.items()
        }
        for each in named
    ]
    shapes = model.eval_rv_shapes() if any(named) else {}
    for name, value in (item for each in named for item in each.items()):
        if not isinstance(value, str | Variable) and np.shape(value) != (
            shape := tuple(map(int, shapes[name]))
        ):
            raise ValueError(f"`initvals` gives {name!r} the shape {np.shape(value)}, but it needs {shape}.")
    return named


def _in_model(name: str, known: set[str]) -> str:
    """Return the variable of an input whose name had to be repaired; otherwise the name itself."""
    return name if name in known or (safe := safe_names([str(name)], ())[str(name)]) not in known else safe


def _name_of(key: str | Variable) -> str:
    return key if isinstance(key, str) else key.name


def starting_points(
    model: pm.Model,
    steps: list[BlockedStep],
    initvals: list[dict[str, Any]],
    rngs: list[np.random.Generator],
) -> list[PointType]:
    """Return a point for each chain, or raise an error that names the variable that has no density there."""
    if not steps:
        return [{} for _ in rngs]
    overrides = initvals if any(initvals) else None
    makers = make_initial_point_fns_per_chain(model=model, overrides=overrides, chains=len(rngs))
    with np.errstate(all="ignore"):  # A start outside a transform's range is refused just below.
        points = [
            {name: np.array(value) for name, value in make(int(rng.integers(2**30))).items()}
            for make, rng in zip(makers, rngs, strict=True)
        ]
    for chain, point in enumerate(points):
        outside = [rv.name for rv in model.free_RVs if not np.isfinite(point[_value_name(model, rv)]).all()]
        _refuse_start(chain, outside)
    if all(isinstance(step, ChainStep) for step in steps):  # Ours check their own start.
        return points
    find_faults = _fault_finder(model)
    for chain, point in enumerate(points):
        moved = _jittered(point, _to_jitter(model, steps, initvals[chain]), rngs[chain])
        if moved and not find_faults(point | moved):
            point.update(moved)
        else:
            _refuse_start(chain, find_faults(point))
    return points


def _value_name(model: pm.Model, variable: Variable) -> str:
    return model.rvs_to_values[variable].name


def _fault_finder(model: pm.Model) -> Callable[[PointType], list[str]]:
    """Return a function that names the terms of the log density that are not finite at a point."""
    terms = model.basic_RVs + model.potentials
    evaluate = model.compile_fn(
        model.logp(terms, sum=False), inputs=model.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )

    def find_faults(point: PointType) -> list[str]:
        with np.errstate(all="ignore"):
            densities = evaluate(point)
        return [term.name for term, logp in zip(terms, densities, strict=True) if not np.isfinite(logp).all()]

    return find_faults


def _to_jitter(model: pm.Model, steps: list[BlockedStep], initvals: dict[str, Any]) -> list[str]:
    """Name the variables of PyMC's gradient steps, which stick at a start where the gradient is zero."""
    return [
        value.name
        for step in steps
        if isinstance(step, BaseHMC)
        for value in step.vars
        if initvals.keys().isdisjoint({value.name, model.values_to_rvs[value].name})
    ]


def _jittered(point: PointType, names: list[str], rng: np.random.Generator) -> PointType:
    return {
        name: np.asarray(point[name] + rng.uniform(-1, 1, point[name].shape), point[name].dtype)
        for name in names
    }


def _refuse_start(chain: int, names: list[str]) -> None:
    if names:
        raise StartError(
            f"Chain {chain} starts where {', '.join(map(repr, names))} has no finite density. Give "
            "`initvals` strictly inside the priors' bounds, and check that the model can produce the data."
        )
