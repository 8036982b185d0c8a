"""A model's log density in some of its variables, never evaluated twice at the current point."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.exceptions import SamplingError
from pymc.pytensorf import join_nonshared_inputs

from pymc_calib.simulators.simulator import simulators_behind

type Point = Mapping[str, np.ndarray]


class Density(Protocol):
    """What a one-at-a-time step needs of a model. ``position`` holds the step's variables, raveled."""

    position: np.ndarray

    def forget(self) -> None:
        """Drop all that was computed."""

    def move_to(self, point: Any) -> float:
        """Make a PyMC point the current one, and return its log density. This is free if it already is."""

    def propose(self, position: np.ndarray) -> float:
        """Return the log density at another position, with every other variable held; NaN for a failure."""

    def accept(self) -> None:
        """Make the latest proposal the current point."""


class GraphDensity:
    """The density of any model, compiled in stages so that a point outside the prior costs no simulation."""

    def __init__(self, model: pm.Model, value_vars: Sequence[Any]) -> None:
        inputs = [*value_vars, *(var for var in model.value_vars if var not in value_vars)]
        point = model.initial_point(random_seed=0)
        stages = _terms_in_stages(model)
        totals, joined = join_nonshared_inputs(
            point, [pt.add(0.0, *stage.values()) for stage in stages], inputs
        )
        self._stages: list[Callable] = [
            pm.compile([joined], total, on_unused_input="ignore", trust_input=True) for total in totals
        ]
        self._dtype = joined.dtype
        self._simulators = simulators_behind(totals)
        self._names = [var.name for var in inputs]
        self._size = sum(point[var.name].size for var in value_vars)
        self.forget()

    def forget(self) -> None:
        """Drop all that was computed: the model's data may have changed since."""
        self._current = self._proposed = (np.empty(0), math.nan)
        self.position = np.empty(0)
        for simulator in self._simulators:
            simulator._recent.clear()

    def move_to(self, point: Point) -> float:
        values = np.concatenate([point[name] for name in self._names], axis=None, dtype=float)
        if values.tobytes() != self._current[0].tobytes():
            self._proposed = values, self._evaluate(values)
            self.accept()
        return self._current[1]

    def propose(self, position: np.ndarray) -> float:
        values = self._current[0].copy()
        values[: self._size] = position
        self._proposed = values, self._evaluate(values)
        return self._proposed[1]

    def accept(self) -> None:
        self._current = self._proposed
        self.position = self._current[0][: self._size]

    def _evaluate(self, values: np.ndarray) -> float:
        values = values.astype(self._dtype, copy=False)
        total = 0.0
        for stage in self._stages:
            total += float(stage(values))
            if not math.isfinite(total):
                return math.nan if stage is self._stages[-1] and self._simulation_failed() else total
        return total

    def _simulation_failed(self) -> bool:
        # Many distributions turn a NaN parameter into a density of zero, which would go uncounted.
        return any(simulator._recent.latest_has_nan() for simulator in self._simulators)


def _terms_in_stages(model: pm.Model) -> list[dict[str, Any]]:
    """Return the terms of the log density by name: priors of integers, cheap terms, then simulated ones.

    Integers come first because another term may use one as an index.
    """
    integers: dict[str, Any] = {}
    cheap: dict[str, Any] = {}
    simulated: dict[str, Any] = {}
    owners = [*model.basic_RVs, *model.potentials]
    for owner, term in zip(owners, model.logp(vars=owners, sum=False), strict=True):
        if simulators_behind([term]):
            stage = simulated
        else:
            stage = integers if owner in model.free_RVs and is_integer(owner) else cheap
        stage[owner.name] = pt.as_tensor(term, allow_xtensor_conversion=True).sum()
    return [stage for stage in (integers, cheap, simulated) if stage]


def is_integer(variable: Any) -> bool:
    return np.dtype(variable.dtype).kind != "f"


class StartError(SamplingError, ValueError):
    """A chain stands where the model has no finite density."""


def start_error(model: pm.Model, point: Point) -> StartError:
    """Return the error that names the variables whose density is not finite at the point."""
    values = {var.name: point[var.name] for var in model.value_vars}
    culprits = []
    for stage in _terms_in_stages(model):
        terms = model.compile_fn(
            list(stage.values()), inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
        )
        with np.errstate(all="ignore"):
            named = zip(stage, terms(values), strict=True)
        if culprits := [f"{name!r} is {term}" for name, term in named if not np.isfinite(term)]:
            break
    where = ", ".join(
        f"{name} = {np.array2string(np.asarray(value), threshold=20)}" for name, value in values.items()
    )
    return StartError(
        f"The chain cannot start at {where}: the log density of {', '.join(culprits)}. "
        "Give `initvals` at which the prior, the simulator and the likelihood are all finite."
    )
