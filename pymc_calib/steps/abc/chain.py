"""One chain during one iteration, what it has learned, and the interface of the transitions that advance it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from pymc_calib.steps.abc.metric import Metric
from pymc_calib.steps.abc.regression import Moments, Polynomial
from pymc_calib.steps.abc.target import ABCTarget, SimulatedState
from pymc_calib.steps.base import Costs
from pymc_calib.steps.memory import stored
from pymc_calib.steps.moves.base import chance
from pymc_calib.steps.warm_up import Phase, WarmUp

# The metric, and all that depends on it, is fitted again after windows that grow, as the chain mixes better.
WARM_UP = WarmUp((0.15, 0.4, 0.8), math.ceil)


@dataclass(eq=False)
class Anchor:
    """The run of each of a term's current seeds at one fixed ``theta``."""

    theta: np.ndarray = stored("theta")
    statistics: np.ndarray = stored("statistics")


@dataclass(eq=False)
class Motion:
    """What the dynamics without a Metropolis test carry from step to step, for the continuous coordinates."""

    momentum: np.ndarray = stored("momentum")
    last_force: np.ndarray | None = stored("last_force", default=None)
    force_variance: np.ndarray | float = stored("force_variance", default=0.0)
    thermostat: float = stored("thermostat", default=1.0)


@dataclass(eq=False)
class Learned:
    """The transitions' lasting state. Each uses its own part."""

    # The random walk; and for it and then a bolder move, the tries in this window and their mean squared jump.
    walk_width: float = stored("walk_width", default=1.0)
    n_walks: int = stored("n_walks", default=0)
    tries: list[int] = stored("tries", default_factory=list)
    mean_jumps: list[float] = stored("mean_jumps", default_factory=list)
    # Trajectories, and whether the simulator is too rough for them.
    duration: float = stored("duration", default=1.5)
    step_size: float = stored("step_size", default=math.nan)
    smoothness: float = stored("smoothness", default=math.nan)
    fallback: bool = stored("fallback", default=False)
    # The learned force: a fit and an anchor for each ABC term, and a fit of the terms that have no gradient.
    forces: list[Moments | None] = stored("forces", default_factory=list)
    anchors: list[Anchor] = stored("anchors", default_factory=list)
    opaque: Polynomial | None = stored("opaque", default=None)
    # The dynamics without a test, with their bounces in a row and those after warm-up.
    motion: Motion | None = stored("motion", default=None)
    n_moves: int = stored("n_moves", default=0)
    bounces: int = stored("bounces", default=0)
    total_bounces: int = stored("total_bounces", default=0)


@dataclass
class Chain:
    """``keeps_seeds`` is the user's choice. ``allowance`` is the calls that an iteration of warm-up can afford.

    The later fields are this iteration's sampler statistics. ``new_runs`` has, by term, a run at the state's inputs
    that no test has selected.
    """

    target: ABCTarget
    rng: np.random.Generator
    phase: Phase
    state: SimulatedState
    metric: Metric
    learned: Learned
    keeps_seeds: bool
    allowance: float = math.inf
    accepted: bool = False
    diverged: bool = False
    seeds_accepted: float = math.nan
    new_runs: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def sticky(self) -> bool:
        """Whether moves keep the current seeds, which gains nothing if the simulator is not smooth."""
        return self.keeps_seeds and not self.learned.fallback

    def seeds(self) -> list[np.ndarray]:
        """Return the seeds for simulating a proposal."""
        return self.state.seeds if self.sticky else self.target.fresh_seeds(self.rng)

    def consider(self, position: np.ndarray, *, log_correction: float = 0.0) -> float:
        """Simulate at a proposal, move there if it passes the Metropolis test, and return its chance to."""
        proposal = self.target.state_at(position, self.seeds(), origin=self.state)
        if proposal is None:
            return 0.0
        probability = chance(proposal.log_posterior - self.state.log_posterior + log_correction)
        if self.rng.random() < probability:
            self.state = proposal
        return probability


class Transition(ABC):
    """A way to advance a chain. It holds options only: all that changes is in the :class:`Chain`."""

    @abstractmethod
    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        """Fit ``chain.learned`` to a new metric, given the last window's draws; at the start there are none."""

    @abstractmethod
    def advance(self, chain: Chain) -> None:
        """Make one iteration."""

    @abstractmethod
    def costs(self, target: ABCTarget) -> Costs:
        """Return about how many calls each :meth:`prepare` makes, and each :meth:`advance` in warm-up."""
