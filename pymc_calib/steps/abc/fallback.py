"""Choosing between a learned force and a random walk, by whether the simulator is smooth."""

from dataclasses import dataclass

import numpy as np

from pymc_calib.steps.abc.chain import Chain, Transition
from pymc_calib.steps.abc.probes import LEAST_SMOOTHNESS, mean_smoothness, smoothness
from pymc_calib.steps.abc.walk import RandomWalk

_FALLBACK = RandomWalk(with_leaps=True)
_N_PROBES = 5
# A walk learns far less from a move than a trajectory does, and warm-up has no more iterations for it.
_WALKS_PER_TUNING_ITERATION = 4


@dataclass(frozen=True)
class WithFallback(Transition):
    """The choice is made again in each window, since it depends on the posterior's scale."""

    preferred: Transition
    sticky = True

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        target = chain.target
        positions = np.vstack([chain.state.position, target.rounded(chain.frame.draw(_N_PROBES, chain.rng))])
        correlations = [smoothness(target, index, positions, chain.rng) for index in range(len(target.terms))]
        measured = mean_smoothness(np.concatenate(correlations))
        chain.learned.update(smoothness=measured, fallback=measured < LEAST_SMOOTHNESS)
        (_FALLBACK if chain.learned["fallback"] else self.preferred).prepare(chain, draws)

    def advance(self, chain: Chain) -> None:
        if not chain.learned["fallback"]:
            self.preferred.advance(chain)
            return
        for _ in range(_WALKS_PER_TUNING_ITERATION if chain.is_tuning else 1):
            _FALLBACK.advance(chain)
