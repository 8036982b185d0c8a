"""``max_calls``: each chain's share of it, and a warm-up that fits within that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pymc as pm
from pymc.sampling.mcmc import get_default_tune_steps
from pymc.step_methods.compound import BlockedStep, CompoundStep
from pymc.step_methods.hmc.base_hmc import BaseHMC

from pymc_calib.simulators.simulator import calls_per_point, simulators_behind
from pymc_calib.steps.base import ChainStep, Costs
from pymc_calib.steps.memory import stored
from pymc_calib.storage.records import Record

# Of a chain's calls: what warm-up is planned to take, and where it is ended if it proves dearer.
_PLANNED_SHARE, MOST_SHARE_FOR_WARM_UP = 0.5, 0.75
_FEWEST_ITERATIONS = 20  # A shorter warm-up tunes nothing.
# Checks fall at moments that depend on the clock. Within this share, they leave the number of draws alone.
_SHARE_FOR_CHECKS = 0.01
_POINTS_PER_TRAJECTORY = 15  # Typical of NUTS on a small model.


@dataclass(frozen=True)
class Spending:
    """A chain's calls: those of its iterations, and ``others``, for checks and for iterations that were cut off.

    ``exhausted`` is the share of ``max_calls`` that the chain has used up, if any.
    """

    iterations: int = stored("iterations", default=0)
    others: int = stored("others", default=0)
    exhausted: float = stored("exhausted", default=0)

    @property
    def total(self) -> int:
        return self.iterations + self.others

    def left_for_iterations(self, share: float) -> float:
        kept_back = 0 if math.isinf(share) else max(self.others, int(_SHARE_FOR_CHECKS * share))
        return share - kept_back - self.iterations


class WarmUpPlan(NamedTuple):
    """The iterations of each chain's warm-up, and the calls that it should keep within."""

    tune: int
    calls: float = math.inf


def share_of(model: pm.Model, max_calls: int | None, chains: int) -> float:
    """Return the calls that each chain may make."""
    has_simulator = simulators_behind(model.basic_RVs + model.potentials + model.deterministics)
    return math.inf if max_calls is None or not has_simulator else max_calls // chains


def plan_warm_up(
    model: pm.Model,
    steps: list[BlockedStep],
    *,
    tune: int | None,
    share: float,
    chains: int,
    saved: Record | None,
) -> WarmUpPlan:
    """Shorten the default warm-up to fit, or refuse. A ``saved`` run keeps its plan, so that it can be extended."""
    wanted = int(get_default_tune_steps(CompoundStep(steps), tune)) if steps else 0
    if saved is not None:
        calls = saved.get("warm_up_calls") or math.inf
        return WarmUpPlan(saved["tune"] if tune is None and min(calls, share) < math.inf else wanted, calls)
    if math.isinf(share):
        return WarmUpPlan(wanted)
    costs = [_costs_of(step, model) for step in steps]
    start, iteration = sum(own.start for own in costs), sum(own.iteration for own in costs)
    fewest = min(wanted, _FEWEST_ITERATIONS) if tune is None else tune
    if (needed := (start + (fewest + 1) * iteration) / MOST_SHARE_FOR_WARM_UP) > share:
        raise ValueError(
            f"`max_calls` leaves each of the {chains} chains {share} calls, too few to warm up and draw: a chain "
            f"needs about {math.ceil(needed)}. Raise `max_calls` to {chains * math.ceil(needed)} or more, or "
            f"use fewer `chains`{' or a lower `tune`' * bool(tune)}. For a slow simulator, calibrate an ensemble "
            "from run_ensemble."
        )
    affordable = int((_PLANNED_SHARE * share - start) / iteration) if iteration else wanted
    return WarmUpPlan(max(fewest, min(wanted, affordable)), _PLANNED_SHARE * share)


def _costs_of(step: BlockedStep, model: pm.Model) -> Costs:
    if isinstance(step, ChainStep):
        return step.costs()
    points = _POINTS_PER_TRAJECTORY if isinstance(step, BaseHMC) else 2 * len(step.vars)
    return Costs(0, points * calls_per_point(model.basic_RVs + model.potentials))


def no_draws_error(share: float) -> ValueError:
    return ValueError(
        f"A chain used up its {share} calls of `max_calls` before its first draw. Raise `max_calls`, or use "
        "fewer `chains`."
    )
