"""One chain during one iteration, and the interface of the transitions that advance it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from pymc_calib.steps.abc.frame import Frame
from pymc_calib.steps.abc.target import State, Target
from pymc_calib.storage.records import Record

# The shares of warm-up after which the frame, and all that depends on it, is fitted again.
WINDOW_ENDS = (0.15, 0.4, 0.8)


@dataclass
class Chain:
    """``progress`` is the share of warm-up that is done. ``learned`` is the transition's own lasting state,
    and ``report`` takes this iteration's sampler statistics."""

    target: Target
    rng: np.random.Generator
    progress: float
    state: State
    frame: Frame
    learned: Record
    report: Record = field(default_factory=dict)

    @property
    def is_tuning(self) -> bool:
        return self.progress < 1

    def seeds(self, sticky: bool) -> list[np.ndarray]:
        """Return the seeds for simulating a proposal."""
        return self.state.seeds if sticky else self.target.fresh_seeds(self.rng)

    def consider(self, position: np.ndarray, *, sticky: bool, log_correction: float = 0.0) -> float:
        """Simulate at a proposal, move there if it passes the Metropolis test, and return its chance to."""
        proposal = self.target.state_at(position, self.seeds(sticky), origin=self.state)
        if proposal is None:
            return 0.0
        chance = acceptance(proposal.log_posterior - self.state.log_posterior + log_correction)
        if self.rng.random() < chance:
            self.state = proposal
        return chance


def acceptance(log_ratio: float) -> float:
    return 0.0 if math.isnan(log_ratio) else math.exp(min(log_ratio, 0.0))


class Transition(ABC):
    """A way to advance a chain. It holds options only: all that changes is in the :class:`Chain`."""

    sticky: bool

    @abstractmethod
    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        """Fit ``chain.learned`` to a new frame, given the last window's draws; at the start there are none."""

    @abstractmethod
    def advance(self, chain: Chain) -> None:
        """Make one iteration."""
