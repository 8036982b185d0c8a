"""The samplers of Meeds, Leenders and Welling (2015), which have no Metropolis test and so are biased."""

import math
from dataclasses import dataclass

import numpy as np
from pymc.exceptions import SamplingError

from pymc_calib.steps.abc.chain import Chain, Transition
from pymc_calib.steps.abc.dynamics.base import Dynamics
from pymc_calib.steps.abc.gradients.base import Gradient
from pymc_calib.steps.abc.seeds import refresh_seeds
from pymc_calib.steps.abc.walk import sweep_integers

_DECAY_ITERATIONS = 100
_DIVERGENCE = 1e4
_MOST_BOUNCES_IN_A_ROW = 100


@dataclass(frozen=True)
class Uncorrected(Transition):
    """A move to where the posterior is zero, or vastly lower, is undone and the momentum reversed."""

    dynamics: Dynamics
    gradient: Gradient
    sticky: bool
    refresh_probability: float | None
    step_size: float
    step_decay: float

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        if not chain.learned:
            motion = self.dynamics.start(int(np.sum(~chain.target.integer)), chain.rng)
            chain.learned.update(motion=motion, n_moves=0, bounces=0, total_bounces=0)

    def advance(self, chain: Chain) -> None:
        learned, before = chain.learned, chain.state
        with np.errstate(all="ignore"):
            position = before.position + chain.frame.stretch(self._displacement(chain))
        moved = chain.target.state_at(position, chain.seeds(self.sticky))
        fall = before.log_posterior - moved.log_posterior if moved else math.inf
        if moved and fall < _DIVERGENCE:
            chain.state, learned["bounces"] = moved, 0
        else:
            self._bounce(chain)
        chain.report.update(accepted=chain.state is not before, diverged=chain.state is before)
        sweep_integers(chain, sticky=self.sticky)
        if self.sticky:
            refresh_seeds(chain, self.refresh_probability)

    def _displacement(self, chain: Chain) -> np.ndarray:
        learned, moving = chain.learned, ~chain.target.integer
        step_size = self.step_size * (1 + learned["n_moves"] / _DECAY_ITERATIONS) ** -self.step_decay
        learned["n_moves"] += 1
        value, force = self.gradient.field(chain, chain.seeds(self.sticky))(chain.state.position)
        if not (math.isfinite(value) and np.isfinite(force).all()):
            force = np.zeros(len(moving))
        displacement = np.zeros(len(moving))
        displacement[moving] = self.dynamics.move(learned["motion"], force[moving], step_size, chain.rng)
        return displacement

    def _bounce(self, chain: Chain) -> None:
        learned = chain.learned
        learned["motion"]["momentum"] = -learned["motion"]["momentum"]
        learned["bounces"] += 1
        learned["total_bounces"] += not chain.is_tuning
        if learned["bounces"] >= _MOST_BOUNCES_IN_A_ROW:
            raise SamplingError(
                f"The dynamics diverged: {_MOST_BOUNCES_IN_A_ROW} moves in a row ended where the posterior is "
                f"zero or vastly lower. Reduce step_size from {self.step_size:g}, raise n_simulations or "
                "n_masks, or use the default, dynamics='hmc', which is exact."
            )
