"""Hamiltonian moves with a Metropolis test on the true posterior, which makes any force exact."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_calib.steps.abc.chain import Chain, Transition
from pymc_calib.steps.abc.dynamics.leapfrog import leapfrog
from pymc_calib.steps.abc.gradients.base import Gradient
from pymc_calib.steps.abc.mixture import make_either, reset_mixture
from pymc_calib.steps.abc.seeds import refresh_seeds
from pymc_calib.steps.abc.walk import reset_walk, sweep_integers, walk

_FIRST_STEP_SIZE = 0.3
_STEP_SIZE_LIMITS = (0.02, 0.5)
# Shorter trajectories would only hide rejections that come from noise.
_DURATION_LIMITS = (1.0, 2.5)
_TARGET_ACCEPTANCE = 0.4
_LEAST_WALK_SHARE = 0.1
_DIVERGENCE = 1000.0


@dataclass(frozen=True)
class CorrectedHMC(Transition):
    """Mixes trajectories with a few random-walk steps, and with more of them if they prove the better."""

    gradient: Gradient
    sticky: bool
    refresh_probability: float | None
    step_size: float | None
    n_steps: int | None

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        reset_walk(chain)
        reset_mixture(chain)
        chain.learned.setdefault("duration", 1.5)
        chain.learned["step_size"] = self.step_size or _FIRST_STEP_SIZE
        self.gradient.learn(chain, draws, sticky=self.sticky)

    def advance(self, chain: Chain) -> None:
        before = chain.state
        make_either(
            chain,
            lambda: walk(chain, sticky=self.sticky),
            lambda: self._follow_trajectory(chain),
            least_walk_share=_LEAST_WALK_SHARE,
        )
        chain.report["accepted"] = chain.state is not before
        sweep_integers(chain, sticky=self.sticky)
        if self.sticky:
            refresh_seeds(chain, self.refresh_probability)

    def _follow_trajectory(self, chain: Chain) -> float:
        """Return the expected squared length of the move."""
        start, moving = chain.state.position, ~chain.target.integer
        step_size, n_steps = self._schedule(chain)
        field = self.gradient.field(chain, chain.seeds(self.sticky))
        momentum = moving * chain.rng.standard_normal(len(moving))
        end, gain, error = leapfrog(
            field, chain.frame, start, momentum, moving=moving, step_size=step_size, n_steps=n_steps
        )
        chance = jump = 0.0
        # The error is the same in both directions, so refusing on it keeps detailed balance.
        chain.report["diverged"] = error > _DIVERGENCE
        if end is not None and error <= _DIVERGENCE:
            chance = chain.consider(end, sticky=self.sticky, log_correction=-gain)
            jump = chance and chance * chain.frame.squared_distance(start, end)
        if chain.is_tuning:
            self._adapt(chain, chance, error)
        return jump

    def _schedule(self, chain: Chain) -> tuple[float, int]:
        step_size = chain.learned["step_size"]
        if self.n_steps:
            return step_size, self.n_steps
        duration = chain.learned["duration"] * chain.rng.uniform(0.5, 1)
        n_steps = math.ceil(duration / step_size)
        return self.step_size or duration / n_steps, n_steps

    def _adapt(self, chain: Chain, chance: float, energy_error: float) -> None:
        learned = chain.learned
        duration = learned["duration"] * math.exp(0.05 * (chance - _TARGET_ACCEPTANCE))
        learned["duration"] = float(np.clip(duration, *_DURATION_LIMITS))
        # The force's own energy error holds no simulation noise, so it can safely set the step.
        if self.gradient.is_free and self.step_size is None:
            step_size = learned["step_size"] * math.exp(0.2 * (math.exp(-energy_error) - 0.9))
            learned["step_size"] = float(np.clip(step_size, *_STEP_SIZE_LIMITS))
