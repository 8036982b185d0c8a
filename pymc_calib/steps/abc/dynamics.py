"""The samplers of Meeds, Leenders and Welling (2015), which have no Metropolis test and so are biased."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pymc.exceptions import SamplingError

from pymc_calib.steps.abc.chain import Chain, Motion, Transition
from pymc_calib.steps.abc.gradients import Gradient
from pymc_calib.steps.abc.target import ABCTarget
from pymc_calib.steps.abc.walk import calls_to_move, sweep_integers
from pymc_calib.steps.base import Costs

# Given the log posterior's gradient f, the step size η and the friction C, dynamics update the motion and return
# the displacement, in the continuous coordinates of the metric, where the mass is one.
type Dynamics = Callable[[Motion, np.ndarray, float, float, np.random.Generator], np.ndarray]

_FORGETTING = 0.01  # The gradient's variance is a mean over about 100 steps.
_DECAY_ITERATIONS = 100  # A decaying step stays near its first size while the chain settles.
_DIVERGENCE = 1e4  # A fall in the log posterior that the estimate's noise does not explain.
_MOST_BOUNCES_IN_A_ROW = 100  # A chain at a boundary gets away within a few.


def sgld(
    motion: Motion, force: np.ndarray, step: float, friction: float, rng: np.random.Generator
) -> np.ndarray:
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011): θ += η N(0, I) + η² f / 2."""
    return step * rng.standard_normal(len(force)) + step**2 * force / 2


def sghmc(
    motion: Motion, force: np.ndarray, step: float, friction: float, rng: np.random.Generator
) -> np.ndarray:
    """Stochastic gradient HMC (Chen, Fox and Guestrin, 2014): p += -η C p + η f + N(0, 2η (C - B)); θ += η p.

    B = η V / 2 is the heat of the gradient's own noise, whose variance V is estimated as the chain runs.
    """
    # Successive differences leave out the slow change in the true gradient.
    if motion.last_force is not None:
        latest = (force - motion.last_force) ** 2 / 2
        motion.force_variance = (1 - _FORGETTING) * motion.force_variance + _FORGETTING * latest
    motion.last_force = force
    heating = np.minimum(step * motion.force_variance / 2, max(friction, 1 / step))
    damping = np.maximum(friction, heating)
    noise = np.sqrt(2 * step * (damping - heating)) * rng.standard_normal(len(force))
    motion.momentum = (1 - step * damping) * motion.momentum + step * force + noise
    return step * motion.momentum


def sgnht(
    motion: Motion, force: np.ndarray, step: float, friction: float, rng: np.random.Generator
) -> np.ndarray:
    """The Nosé-Hoover thermostat (Ding et al., 2014): p += -η ξ p + η f + N(0, 2ηC); θ += η p; ξ += η (p'p/D - 1).

    The thermostat ξ is a friction that adjusts itself until the momentum has unit variance.
    """
    noise = math.sqrt(2 * step * friction) * rng.standard_normal(len(force))
    momentum = motion.momentum = (1 - step * motion.thermostat) * motion.momentum + step * force + noise
    motion.thermostat += step * (float(momentum @ momentum) / len(force) - 1)
    return step * momentum


# Each with its default step size. Without a momentum a chain only diffuses, and so needs a longer step.
DYNAMICS: dict[str, tuple[Dynamics, float]] = {
    "sgld": (sgld, 0.3),
    "sghmc": (sghmc, 0.1),
    "sgnht": (sgnht, 0.1),
}


@dataclass(frozen=True)
class Uncorrected(Transition):
    """A move to where the posterior is zero, or vastly lower, is undone and the momentum reversed."""

    dynamics: Dynamics
    gradient: Gradient
    step_size: float
    step_decay: float
    friction: float

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        if chain.learned.motion is None:
            chain.learned.motion = Motion(chain.rng.standard_normal(np.count_nonzero(~chain.target.integer)))

    def advance(self, chain: Chain) -> None:
        learned, before = chain.learned, chain.state
        assert learned.motion
        with np.errstate(all="ignore"):
            position = before.position + chain.metric.stretch(self._displacement(chain, learned.motion))
        moved = chain.target.state_at(position, chain.seeds())
        fall = before.log_posterior - moved.log_posterior if moved else math.inf
        if moved and fall < _DIVERGENCE:
            chain.state, learned.bounces = moved, 0
        else:
            learned.motion.momentum = -learned.motion.momentum
            self._count_bounce(chain)
        chain.accepted, chain.diverged = chain.state is not before, chain.state is before
        sweep_integers(chain)

    def costs(self, target: ABCTarget) -> Costs:
        return Costs(0, self.gradient.costs(target).iteration + calls_to_move(target))

    def _displacement(self, chain: Chain, motion: Motion) -> np.ndarray:
        learned, moving = chain.learned, ~chain.target.integer
        step_size = self.step_size * (1 + learned.n_moves / _DECAY_ITERATIONS) ** -self.step_decay
        learned.n_moves += 1
        value, force = self.gradient.field(chain, chain.seeds())(chain.state.position)
        if not (math.isfinite(value) and np.isfinite(force).all()):
            force = np.zeros(len(moving))
        displacement = np.zeros(len(moving))
        displacement[moving] = self.dynamics(motion, force[moving], step_size, self.friction, chain.rng)
        return displacement

    def _count_bounce(self, chain: Chain) -> None:
        learned = chain.learned
        learned.bounces += 1
        learned.total_bounces += not chain.phase.is_tuning
        if learned.bounces >= _MOST_BOUNCES_IN_A_ROW:
            raise SamplingError(
                f"The dynamics diverged: {_MOST_BOUNCES_IN_A_ROW} moves in a row ended where the posterior is "
                f"zero or vastly lower. Reduce step_size from {self.step_size:g}, raise n_simulations or "
                "n_masks, or use the default, dynamics='hmc', which is exact."
            )
