"""What all of our step methods share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_value_vars_from_user_vars
from pytensor.graph.basic import Variable

from pymc_calib.simulators.pymc_private import with_sampling_state
from pymc_calib.simulators.simulator import calls_per_point
from pymc_calib.steps.memory import from_record, to_record
from pymc_calib.steps.target import Point, State, Target, start_error
from pymc_calib.storage.records import Record

type Variables = Variable | Sequence[Variable] | None


class Costs(NamedTuple):
    """About how many simulator calls a chain makes: at the least to ``start``, and in each ``iteration`` of warm-up."""

    start: float
    iteration: float


@dataclass_state
class ChainStepState(StepMethodState):
    tune: bool
    n_tune: int
    memory: Record


@with_sampling_state(ChainStepState)
class ChainStep[Memory](BlockedStep):
    """A step whose whole state, besides its generator and the point, is ``_memory``: a ``_memory_class``.

    Keeping it in one storable place lets a checkpoint resume any of our steps exactly, and stops one
    chain's tuning from leaking into the next. Any other attribute is a constant, or a cache that is
    rebuilt to the same bits from the memory and the point. A chain starts with None.

    Under ``max_calls``, ``sample`` plans warm-up from the step's :meth:`costs`. It sets ``warm_up_calls`` to what
    a chain's warm-up should keep within, by which a step may scale its search. It also sets ``is_reviewed``, a
    promise to ask for the step's :meth:`refusal` of the finished run. ``pm.sample`` does neither.
    """

    _memory_class: type[Memory]
    warm_up_calls, is_reviewed = math.inf, False

    def __init__(self, value_vars: list[Variable]) -> None:
        self.vars = value_vars
        self.setup_chain(np.random.default_rng(), 0, 0)

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Forget the last chain, and get ready for one with this generator and these lengths."""
        super().setup_chain(rng, tune, draws)
        self.tune, self.n_tune = tune > 0, tune
        # Only to time the closing warnings: no draw may depend on it, so that a longer run extends a shorter one.
        self._n_iterations = tune + draws
        self._memory: Memory | None = None

    def costs(self) -> Costs:
        """Return what a chain is expected to cost, without making a call."""
        return Costs(0, 1)

    def refusal(self, sample_stats: Mapping[Any, ArrayLike]) -> str | None:
        """Return why a finished run's draws are not the posterior, with the way out, if they are not."""
        return None

    @property
    def memory(self) -> Record:
        """The memory as a checkpoint stores it."""
        return to_record(self._memory) or {}

    @memory.setter
    def memory(self, record: Record) -> None:
        self._memory = self._recall(record) if record else None

    def _recall(self, record: Record) -> Memory:
        return from_record(self._memory_class, record)


class TargetStep[Memory](ChainStep[Memory]):
    """A step on a :class:`Target`. It keeps its last state, and so never evaluates the current point twice."""

    def __init__(self, model: pm.Model, value_vars: list[Variable]) -> None:
        self._model, self._target = model, Target(model, value_vars)
        super().__init__(value_vars)

    def __getstate__(self) -> dict:
        return vars(self) | {"_state": None}

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Forget the last chain, and all that was computed: the model's data may have changed since."""
        super().setup_chain(rng, tune, draws)
        self._state: State | None = None
        for simulator in self._target.simulators:
            simulator._recent.clear()

    def costs(self) -> Costs:
        """Return what a chain is expected to cost, without making a call."""
        return Costs(self._calls_per_point, self._calls_per_point * self._target.n_own)

    @property
    def _calls_per_point(self) -> int:
        return calls_per_point(self._model.basic_RVs + self._model.potentials)

    def _state_at(self, position: np.ndarray, point: Point) -> State:
        state = self._state
        if state is None or state.position.tobytes() != position.tobytes():
            state = State(self._target, position, state)
        if not math.isfinite(state.logp):
            raise start_error(self._model, point)
        return state


def chosen_variables(variables: Variables, model: pm.Model) -> list[Variable]:
    """Return the value variables behind a user's ``vars``; by default all."""
    chosen = model.value_vars if variables is None else get_value_vars_from_user_vars(variables, model)
    return list(dict.fromkeys(chosen))
