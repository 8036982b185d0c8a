"""Metropolis and slice steps that update one scalar at a time, and need no gradient."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from pymc.blocking import PointType, StatsType
from pymc.stats.convergence import SamplerWarning, WarningType
from pytensor.graph.basic import Variable

from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import along_dims
from pymc_calib.simulators.pymc_private import ShowsCount
from pymc_calib.steps.base import TargetStep, Variables, chosen_variables
from pymc_calib.steps.memory import stored
from pymc_calib.steps.moves.scalar import (
    Outcome,
    Proposal,
    integer_walk,
    metropolis_move,
    slice_move,
    two_humped_walk,
)
from pymc_calib.steps.target import State, is_integer
from pymc_calib.storage.records import Record

if TYPE_CHECKING:
    import xarray as xr

type Width = float | Mapping[str, ArrayLike]

# The best acceptance in one dimension, for the two-humped walk and for a normal one.
TWO_HUMPED_ACCEPTANCE, _USUAL_ACCEPTANCE = 0.3, 0.44
# A width can at first change by a power of ten in a sweep. A decay between 1/2 and 1 lets it settle.
_FIRST_GAIN, _GAIN_DECAY = 3.0, 0.7
_NARROWEST, _WIDEST = 1e-100, 1e100  # On an improper target a width grows without end.


@dataclass(eq=False)
class Widths:
    """Each scalar's width, its latest signal, and how often that has changed sign; and the failed proposals."""

    widths: np.ndarray = stored("widths")
    widen: np.ndarray = stored("widen")
    reversals: np.ndarray = stored("reversals")
    failures: int = stored("failures", default=0)

    def tune(self, widen: np.ndarray) -> None:
        """Move each log width along its signal.

        The gain falls only when the signal changes sign (Kesten's rule), so a width that starts many powers of
        ten out gets there in a few dozen sweeps, and then settles.
        """
        self.reversals = self.reversals + (widen * self.widen < 0)
        self.widen = np.where(widen == 0, self.widen, widen)  # Zero is a move with nothing to say.
        gain = _FIRST_GAIN / (1 + self.reversals) ** _GAIN_DECAY
        self.widths = np.clip(self.widths * np.exp(gain * widen), _NARROWEST, _WIDEST)


class SweepStep(ShowsCount, TargetStep[Widths]):
    """Updates each scalar of its variables in turn. A subclass sets ``_moves``, one for each variable."""

    _shown_statistic, _shown_heading = "evaluations", "Evaluations"
    _memory_class = Widths
    _moves: list[Callable[..., Outcome]]

    def __init__(self, model: pm.Model, value_vars: list[Variable], width: Width) -> None:
        super().__init__(model, value_vars)
        self._labels = [model.values_to_rvs[var].name for var in value_vars]
        self._shapes = self._target.shapes[: len(value_vars)]
        self._spans = self._target.spans[: len(value_vars)]
        self._first_widths = self._spread_widths(width)
        self._declare_statistics()

    def step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Update every scalar once.

        Raises
        ------
        ValueError
            If the model has no finite density at ``point``.
        """
        state = self._state_at(self._target.position_of(point), point)
        memory = self._memory = self._memory or Widths(
            self._first_widths.copy(), *np.zeros((2, self._target.n_own))
        )
        self._evaluations = 0
        self._state, outcomes = self._sweep(state, memory)
        statistics = self._statistics(np.array([each.moved for each in outcomes], dtype=float), memory)
        if self.tune:
            memory.tune(np.array([each.widen for each in outcomes]))
        return point | self._target.point_at(self._state.position), [statistics]

    def settings(self) -> Record:
        """Return the options that a checkpoint must share with this step."""
        return {"width": self._first_widths.tolist()}

    def review(self, sample_stats: "xr.Dataset") -> list[str]:
        """Return the warnings that a finished run deserves."""
        failures = int(sample_stats["total_failures"].max("draw").sum())
        return [failure_report(failures, "the run")] if failures else []

    def _sweep(self, state: State, memory: Widths) -> tuple[State, list[Outcome]]:
        widths, outcomes, proposed = memory.widths.tolist(), [], state

        def logp_at(index: int, value: float) -> float:
            nonlocal proposed
            proposed = state.moved(index, value)
            self._evaluations += 1
            # Beside an emulator, a NaN is an overflow far out in a hyperparameter's prior.
            memory.failures += not (state.parts or proposed.values[0] < math.inf)
            return proposed.logp if math.isfinite(proposed.logp) else -math.inf

        for move, span in zip(self._moves, self._spans, strict=True):
            for index in range(span.start, span.stop):
                value = float(state.position[index])
                outcomes.append(move(partial(logp_at, index), value, state.logp, widths[index], self.rng))
                state = proposed if outcomes[-1].moved else state
        return state, outcomes

    def _declare_statistics(self) -> None:
        # PyMC stacks the statistics that two steps share, which fails for arrays of unlike length.
        self.stats_dtypes_shapes: dict[str, tuple] = {
            "accepted": (np.float64, []),
            "evaluations": (np.int64, []),
            "total_failures": (np.int64, []),
            "warning": (SamplerWarning, None),
        } | {
            f"{kind}_{label}": (object, [math.prod(shape)]) if shape else (np.float64, [])
            for label, shape in zip(self._labels, self._shapes, strict=True)
            for kind in ("accepted", "width")
        }
        self.stats_dtypes = [{name: dtype for name, (dtype, _) in self.stats_dtypes_shapes.items()}]

    def _statistics(self, accepted: np.ndarray, memory: Widths) -> Record:
        failures = memory.failures
        # pm.sample never calls `review`, but it logs a statistic called "warning".
        self._n_iterations -= 1  # Those that are left.
        warning = None
        if failures and self._n_iterations == 0:
            warning = SamplerWarning(WarningType.BAD_PARAMS, failure_report(failures, "one chain"), "warn")
        statistics = {
            "accepted": accepted.sum() / accepted.size,
            "evaluations": self._evaluations,
            "total_failures": failures,
            "warning": warning,
        }
        for label, span, shape in zip(self._labels, self._spans, self._shapes, strict=True):
            entries = span if shape else span.start
            statistics[f"accepted_{label}"] = accepted[entries]
            statistics[f"width_{label}"] = memory.widths[entries]
        return statistics

    def _spread_widths(self, width: Width) -> np.ndarray:
        widths = []
        each = _for_each_variable(width, self._model, self.vars, "width", default=1.0)
        for label, shape, given in zip(self._labels, self._shapes, each, strict=True):
            dims = self._model.named_vars_to_dims.get(label)
            given = np.asarray(along_dims(given, dims, self._model.coords, "width"), dtype=float)
            if given.shape not in ((), shape) or not np.all(np.isfinite(given) & (given > 0)):
                raise ValueError(
                    f"The width of {label!r} must be a positive number, or positive numbers of shape "
                    f"{shape}; got {given}."
                )
            widths.append(np.broadcast_to(given, shape))
        return np.concatenate(widths, axis=None)


class OneAtATimeMetropolis(SweepStep):
    """Metropolis-Hastings on each scalar in turn, at one evaluation of the density for each.

    Every scalar has its own width, which is tuned in warm-up and then frozen.

    Parameters
    ----------
    vars
        The variables to update, continuous or integer. The default is all of them.
    width
        The starting width on the sampler's (transformed) scale: a number, or a mapping from variables' names
        to numbers or arrays.
    proposal
        ``proposal(value, width, rng)``, which returns the proposed scalar and the Hastings correction
        ``log q(value | proposed) - log q(proposed | value)``; or a mapping from variables' names to such
        functions. The default is a symmetric walk. A variable that PyMC transforms must be named as the
        sampler sees it, such as ``"sigma_log__"``, and its proposal acts on that scale.
    model
        The default is the enclosing model.

    Raises
    ------
    ValueError
        If a width is not positive or has the wrong shape, if a mapping names another step's variable, or if a
        ``proposal`` for a transformed variable is not given under the transformed name.
    TypeError
        If a ``proposal`` is not a function.

    References
    ----------
    Yang and Rodríguez (2013). Searching for efficient Markov chain Monte Carlo proposal kernels. *Proceedings of
    the National Academy of Sciences* 110. The default walk.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta: theta[0] ** 3, shape=1)
    >>> with pm.Model():
    ...     y = pm.Normal("y", simulator(pm.Uniform("side", 0, 5)), 0.3, observed=[8.0])
    ...     idata = pmc.sample(step=pmc.OneAtATimeMetropolis(), cores=1, random_seed=1, progressbar=False)
    >>> round(idata.posterior["side"].mean().item(), 1)
    2.0
    """

    stored_name = "OneAtATimeMetropolis"
    name = "one_at_a_time_metropolis"

    def __init__(
        self,
        vars: Variables = None,
        *,
        width: Width = 1.0,
        proposal: Proposal | Mapping[str, Proposal] | None = None,
        model: pm.Model | None = None,
    ) -> None:
        model = pm.modelcontext(model)
        value_vars = chosen_variables(vars, model)
        self._proposals = _for_each_variable(proposal, model, value_vars, "proposal", default=None)
        for var, own in zip(value_vars, self._proposals, strict=True):
            if own is not None:
                _check_proposal(own, var, model, named=isinstance(proposal, Mapping) and var.name in proposal)
        self._moves = list(map(_metropolis_for, value_vars, self._proposals))
        super().__init__(model, value_vars, width)

    def settings(self) -> Record:
        """Return the options that a checkpoint must share with this step."""
        names = [own and getattr(own, "__name__", type(own).__name__) for own in self._proposals]
        return super().settings() | {"proposal": names}


class OneAtATimeSlice(SweepStep):
    """Slice sampling of each scalar in turn, by stepping out and shrinking.

    It costs three or four evaluations for each scalar, but needs no good width, and so suits a target whose
    scale changes from place to place. Widths are tuned in warm-up and then frozen.

    Parameters
    ----------
    vars
        The variables to update. The default is all the continuous ones.
    width
        The starting width on the sampler's (transformed) scale: a number, or a mapping from variables' names
        to numbers or arrays.
    max_steps
        The most steps out in one update. Shrinking is capped at 100 evaluations.
    model
        The default is the enclosing model.

    Raises
    ------
    ValueError
        If a variable is an integer, if a width is not positive or has the wrong shape, or if ``max_steps`` is
        not a count.

    References
    ----------
    Neal (2003). Slice sampling. *The Annals of Statistics* 31, 705-767, section 4.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta: theta[0] ** 3, shape=1)
    >>> with pm.Model():
    ...     y = pm.Normal("y", simulator(pm.Uniform("side", 0, 5)), 0.3, observed=[8.0])
    ...     idata = pmc.sample(step=pmc.OneAtATimeSlice(), cores=1, random_seed=1, progressbar=False)
    >>> round(idata.posterior["side"].mean().item(), 1)
    2.0
    """

    stored_name = "OneAtATimeSlice"
    name = "one_at_a_time_slice"

    def __init__(
        self,
        vars: Variables = None,
        *,
        width: Width = 1.0,
        max_steps: int = 50,
        model: pm.Model | None = None,
    ) -> None:
        model = pm.modelcontext(model)
        value_vars = chosen_variables((model.continuous_value_vars or None) if vars is None else vars, model)
        if integers := [var.name for var in value_vars if is_integer(var)]:
            raise ValueError(f"A slice step cannot move the integers {integers}. Use OneAtATimeMetropolis.")
        self._max_steps: int = checked_count("max_steps", max_steps)
        self._moves = [partial(slice_move, max_steps=self._max_steps)] * len(value_vars)
        super().__init__(model, value_vars, width)

    def settings(self) -> Record:
        """Return the options that a checkpoint must share with this step."""
        return super().settings() | {"max_steps": self._max_steps}


def _for_each_variable(
    option: Any, model: pm.Model, value_vars: Sequence[Variable], label: str, *, default: Any
) -> list:
    """Spread an option over variables. A mapping may use their own names or their transformed ones."""
    names = [model.values_to_rvs[var].name for var in value_vars]
    if isinstance(option, pd.Series) and option.index.isin([*names, *(var.name for var in value_vars)]).any():
        option = option.to_dict()
    if not isinstance(option, Mapping):
        return [option] * len(value_vars)
    if unknown := set(option) - set(names) - {var.name for var in value_vars}:
        raise ValueError(f"{label} names {sorted(map(str, unknown))}, but this step's variables are {names}.")
    return [
        option.get(var.name, option.get(name, default)) for var, name in zip(value_vars, names, strict=True)
    ]


def failure_report(failures: int, scope: str) -> str:
    return (
        f"{failures} proposals in {scope} failed (the simulator or the density gave NaN) and were rejected. "
        "The posterior leaves out the inputs where that happens."
    )


def _check_proposal(proposal: object, var: Variable, model: pm.Model, *, named: bool) -> None:
    rv = model.values_to_rvs[var]
    if not callable(proposal):
        raise TypeError(
            f"The proposal for {rv.name!r} must be a function (value, width, rng), not {proposal!r}."
        )
    if model.rvs_to_transforms[rv] is not None and not named:
        raise ValueError(
            f"PyMC samples {rv.name!r} on a transformed scale, where a proposal written for its own units "
            "would give a wrong posterior. Either create it with default_transform=None, or write the "
            f"proposal for that scale and pass proposal={{{var.name!r}: ...}}."
        )


def _metropolis_for(var: Variable, own: Proposal | None) -> Callable[..., Outcome]:
    if own is not None:
        checked = partial(_call_proposal, own, var.name, is_integer(var))
        return partial(metropolis_move, proposal=checked, target_acceptance=_USUAL_ACCEPTANCE)
    walk = integer_walk if is_integer(var) else two_humped_walk
    return partial(metropolis_move, proposal=walk, target_acceptance=TWO_HUMPED_ACCEPTANCE)


def _call_proposal(
    proposal: Proposal, name: str, integer: bool, value: float, width: float, rng: np.random.Generator
) -> tuple[float, float]:
    returned = proposal(int(value) if integer else value, width, rng)
    try:
        proposed, log_correction = map(float, returned)
    except (TypeError, ValueError):
        raise TypeError(
            f"The proposal for {name!r} must return two numbers, the value and its log Hastings correction "
            f"(0 if symmetric), but it returned {returned!r}."
        ) from None
    if math.isnan(proposed) or math.isnan(log_correction) or (integer and not proposed.is_integer()):
        kind = "an integer" if integer else "a number"
        raise ValueError(
            f"From {name} = {value}, the proposal returned {returned!r}. It must give {kind} and no NaN."
        )
    return proposed, log_correction
