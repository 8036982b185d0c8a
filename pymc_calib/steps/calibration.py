"""The PyMC step that makes a cycle of moves, and the cycle for emulator and calibration models."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pymc as pm
from pymc.blocking import PointType, StatsType

from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.steps.base import TargetStep, Variables, chosen_variables
from pymc_calib.steps.memory import from_record, stored
from pymc_calib.steps.moves.base import Move
from pymc_calib.steps.moves.block import BlockMove
from pymc_calib.steps.moves.gradient import GradientMove
from pymc_calib.steps.moves.joint import JointMove
from pymc_calib.steps.moves.learned import LearnedJointMove
from pymc_calib.steps.survey import survey
from pymc_calib.steps.target import State
from pymc_calib.steps.warm_up import Phase, WarmUp
from pymc_calib.storage.records import Record

# Each window is about twice the last, and the end of warm-up is left for the step sizes to settle.
_WARM_UP = WarmUp((0.12, 0.25, 0.5, 0.85), math.floor)


@dataclass
class Cycle:
    """One chain's moves, under the names of their kinds."""

    moves: dict[str, list[Move]] = stored("moves")
    iteration: int = stored("iteration", default=0)


class MoveStep(TargetStep[Cycle]):
    """Starts each of a subclass's ``_kinds`` of move in their order, and makes them in it in every iteration."""

    _kinds: ClassVar[tuple[type[Move], ...]]
    stats_dtypes_shapes: ClassVar[dict]
    default_blocked = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        names = ["lp", *(f"{kind.name}_acceptance" for kind in cls._kinds)]
        cls.stats_dtypes_shapes = {name: (float, []) for name in names}

    def __init__(self, vars: Variables = None, *, model: pm.Model | None = None) -> None:
        model = pm.modelcontext(model)
        super().__init__(model, chosen_variables(vars, model))
        target = self._target
        self._integers = np.flatnonzero(target.integer[: target.n_own])
        # Compile, and factor fixed blocks, once and before any worker is forked.
        with one_blas_thread(), np.errstate(all="ignore"):
            _ = State(target, target.position_of(target.initial_point)).logp

    def step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Make one iteration. A chain's first also finds the posterior, so even one with no warm-up starts in it.

        Raises
        ------
        ValueError
            If the model has no finite density at ``point``.
        """
        position = self._target.position_of(point)
        if len(self._integers):  # An integer stands for the unit interval around it.
            position[self._integers] += self.rng.uniform(-0.499999, 0.499999, len(self._integers))
        with one_blas_thread(), np.errstate(all="ignore"):
            state = self._state_at(position, point)
            if self._memory is None:
                state, self._memory = self._start(state)
            self._state, statistics = self._advance(state, self._memory)
        return point | self._target.point_at(self._state.position), [statistics]

    def _start(self, state: State) -> tuple[State, Cycle]:
        found, cycle = survey(state), Cycle({})
        for kind in self._kinds:
            state, moves = kind.start(state, found, self.rng)
            cycle.moves[kind.name] = [*moves]
        return state, cycle

    def _advance(self, state: State, cycle: Cycle) -> tuple[State, dict[str, float]]:
        phase, statistics = _WARM_UP.phase(cycle.iteration, self.n_tune) if self.tune else Phase(), {}
        cycle.iteration += 1
        for name, moves in cycle.moves.items():
            rates = []
            for move in moves:
                state, rate = move.advance(state, phase, self.rng)
                rates += [] if math.isnan(rate) else [rate]
                if phase.refits:
                    move.refit(state, self.rng)
            statistics[f"{name}_acceptance"] = sum(rates) / len(rates) if rates else math.nan
        for kind in self._kinds if phase.refits else ():
            others = [move for moves in cycle.moves.values() for move in moves]
            cycle.moves[kind.name] = cycle.moves[kind.name] or [*kind.recruit(state, others)]
        return state, {"lp": state.logp, **statistics}

    def _recall(self, record: Record) -> Cycle:
        saved = record["moves"]
        if "blocks" in saved:  # Version 1 of the format held one record or None for each of the other kinds.
            saved = {"block": saved["blocks"]} | {
                name: [saved[name]] for name in ("joint", "gradient") if saved[name]
            }
        moves = {
            kind.name: [from_record(kind, own) for own in saved.get(kind.name, [])] for kind in self._kinds
        }
        return Cycle(moves, record["iteration"])


class CalibrationStep(MoveStep):
    """The fast sampler for models that hold an emulator or a calibration. :func:`sample` picks it by itself.

    Each iteration moves each component's hyperparameters, which refactors only that component's block, and then
    makes many joint moves of the parameters, which refactor none. The first iteration searches the whole prior
    with a tempered population, so the chain does not stay near its ``initvals``.

    Parameters
    ----------
    vars
        The variables to update, continuous or integer. The default is all of them, yours too.
    model
        The default is the enclosing model.

    Raises
    ------
    ValueError
        If the model holds no :func:`calibration_model` or :func:`emulator_model`, or if ``vars`` are not its
        free variables.

    References
    ----------
    Higdon, Gattiker, Williams and Rightley (2008). Computer model calibration using high-dimensional output.
    *Journal of the American Statistical Association* 103, 570-583. The model, whose blocks the moves exploit.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> problem = pmc.datasets.ball_drop()
    >>> model = pmc.calibration_model(problem.ensemble, problem.observations, n_components=2)
    >>> step = pmc.CalibrationStep(model=model)
    >>> idata = pmc.sample(model, step=step, draws=50, tune=50, chains=1, random_seed=1, progressbar=False)
    >>> idata.sample_stats["joint_acceptance"].shape
    (1, 50)
    """

    stored_name = "CalibrationStep"
    name = "calibration"
    default_tune_steps = 300  # The first iteration finds the posterior, so warm-up has only proposals to fit.
    _kinds = (BlockMove, JointMove, GradientMove)

    def __init__(self, vars: Variables = None, *, model: pm.Model | None = None) -> None:
        if not likelihood_terms(pm.modelcontext(model)):
            raise ValueError(
                "CalibrationStep needs a model that holds a calibration_model or an emulator_model."
            )
        super().__init__(vars, model=model)


class LearnedStep(MoveStep):
    """What :func:`sample` picks for a learnt likelihood, since NUTS would keep each chain to one of its modes."""

    stored_name = "LearnedStep"
    name = "learned"
    default_tune_steps = 300
    _kinds = (LearnedJointMove, GradientMove)
