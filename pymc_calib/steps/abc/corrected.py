"""Hamiltonian moves with a Metropolis test on the true posterior, which makes any force exact."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_calib.steps.abc.chain import Chain, Transition
from pymc_calib.steps.abc.gradients import Gradient
from pymc_calib.steps.abc.probes import LEAST_SMOOTHNESS, N_SEEDS, mean_smoothness, smoothness
from pymc_calib.steps.abc.target import ABCTarget
from pymc_calib.steps.abc.walk import RandomWalk, calls_to_move, reset_walk, sweep_integers, walk_or
from pymc_calib.steps.base import Costs
from pymc_calib.steps.leapfrog import DIVERGENCE, Trajectory, kinetic_energy, leapfrog

# The metric makes the posterior's sds about 1, and the leapfrog's error is small well below that.
_FIRST_STEP_SIZE, _STEP_SIZE_LIMITS = 0.3, (0.02, 0.5)
_DURATION_LIMITS = (1.0, 2.5)  # Shorter trajectories would only hide rejections that come from noise.
_TARGET_ACCEPTANCE = 0.4  # Low for HMC, as the estimate's noise rejects some moves of any length.
_LEAST_WALK_SHARE = 0.1  # A walk frees the chain where the force is wrong.
_FALLBACK = RandomWalk(with_leaps=True)  # A walk alone lingers in a narrow tail.
_N_PROBES = 5  # Positions at which the smoothness is measured, each for 30 simulations.
# A walk learns far less from a move than a trajectory does, and warm-up has no more iterations for it.
_WALKS_PER_TUNING_ITERATION = 4


@dataclass(frozen=True)
class CorrectedHMC(Transition):
    """Mixes trajectories with a few random-walk steps, and with more of them if they prove the better."""

    gradient: Gradient
    step_size: float | None
    n_steps: int | None

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        reset_walk(chain)
        chain.learned.step_size = self.step_size or _FIRST_STEP_SIZE
        self.gradient.learn(chain, draws)

    def advance(self, chain: Chain) -> None:
        before = chain.state
        walk_or(self._follow_trajectory, chain, least_walk_share=_LEAST_WALK_SHARE)
        chain.accepted = chain.state is not before
        sweep_integers(chain)

    def costs(self, target: ABCTarget) -> Costs:
        fit, per_gradient = self.gradient.costs(target)
        n_steps = self.n_steps or _DURATION_LIMITS[0] / (self.step_size or _FIRST_STEP_SIZE)
        return Costs(fit, (n_steps + 1) * per_gradient + calls_to_move(target))

    def _follow_trajectory(self, chain: Chain) -> float:
        """Return the expected squared length of the move."""
        start, moving = chain.state.position, ~chain.target.integer
        step_size, n_steps = self._schedule(chain)
        field = self.gradient.field(chain, chain.seeds())
        momentum = moving * chain.rng.standard_normal(len(moving))
        path = Trajectory(None, momentum, 0.0)
        with np.errstate(all="ignore"):
            if math.isfinite((first := field(start))[0]):
                kick, drift = step_size * moving, lambda momentum: chain.metric.stretch(step_size * momentum)
                path = leapfrog(field, start, momentum, first, kick=kick, drift=drift, n_steps=n_steps)
        end, error = path.position, abs(path.energy_error)
        chance = jump = 0.0
        # The error is the same in both directions, so refusing on it keeps detailed balance.
        chain.diverged = error > DIVERGENCE
        if end is not None and error <= DIVERGENCE:
            gain = kinetic_energy(path.momentum) - kinetic_energy(momentum)
            chance = chain.consider(end, log_correction=-gain)
            jump = chance and chance * chain.metric.squared_distance(start, end)
        if chain.phase.is_tuning:
            self._adapt(chain, chance, error)
        return jump

    def _schedule(self, chain: Chain) -> tuple[float, int]:
        step_size = chain.learned.step_size
        if self.n_steps:
            return step_size, self.n_steps
        duration = chain.learned.duration * chain.rng.uniform(0.5, 1)
        n_steps = math.ceil(duration / step_size)
        return self.step_size or duration / n_steps, n_steps

    def _adapt(self, chain: Chain, chance: float, energy_error: float) -> None:
        learned = chain.learned
        duration = learned.duration * math.exp(0.05 * (chance - _TARGET_ACCEPTANCE))
        learned.duration = float(np.clip(duration, *_DURATION_LIMITS))
        # The force's own energy error holds no simulation noise, so it can safely set the step.
        if self.gradient.is_free and self.step_size is None:
            step_size = learned.step_size * math.exp(0.2 * (math.exp(-energy_error) - 0.9))
            learned.step_size = float(np.clip(step_size, *_STEP_SIZE_LIMITS))


@dataclass(frozen=True)
class WithFallback(Transition):
    """Walks instead if the simulator is not smooth. Each window decides, as that depends on the posterior's scale."""

    preferred: Transition

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        target = chain.target
        positions = np.vstack([chain.state.position, target.rounded(chain.metric.draw(_N_PROBES, chain.rng))])
        correlations = [smoothness(target, index, positions, chain.rng) for index in range(len(target.terms))]
        chain.learned.smoothness = mean_smoothness(np.concatenate(correlations))
        chain.learned.fallback = chain.learned.smoothness < LEAST_SMOOTHNESS
        (_FALLBACK if chain.learned.fallback else self.preferred).prepare(chain, draws)

    def advance(self, chain: Chain) -> None:
        if not chain.learned.fallback:
            self.preferred.advance(chain)
            return
        affordable = chain.allowance / _FALLBACK.costs(chain.target).iteration if chain.phase.is_tuning else 1
        for _ in range(int(min(max(affordable, 1), _WALKS_PER_TUNING_ITERATION))):
            _FALLBACK.advance(chain)

    def costs(self, target: ABCTarget) -> Costs:
        fit, move = self.preferred.costs(target)
        return Costs(fit + (_N_PROBES + 1) * N_SEEDS * len(target.terms), move)
