"""Moves that need no gradient: a random walk, an independent leap, and jumps of one integer at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_calib.steps.abc.chain import WARM_UP, Chain, Transition
from pymc_calib.steps.abc.target import ABCTarget, SimulatedState
from pymc_calib.steps.base import Costs
from pymc_calib.steps.moves.base import chance

_INTEGER_SWEEP_SHARE = 0.2  # The walk moves integers too, but seldom one whose sd is below 1.
_LEAST_FINAL_WIDTH = 0.25  # With the final metric, a smaller one would mean that noise causes the rejections.
_LEAST_SHARE_BESIDE_LEAPS = 0.3  # Leaps do not get out of a tail that the metric misses.
_MOST_WALK_SHARE = 0.9  # The bolder move is never given up, as warm-up judges it on few tries.
_TRIALS = 5  # Before these, one lucky jump would decide the odds.
_LEAP_DEGREES_OF_FREEDOM = 5  # An independent proposal needs heavier tails than its target's.


@dataclass(frozen=True)
class RandomWalk(Transition):
    """ABC-MCMC. Without sticky seeds it is pseudo-marginal, unless ``marginal``."""

    marginal: bool = False
    with_leaps: bool = False

    def prepare(self, chain: Chain, draws: np.ndarray) -> None:
        reset_walk(chain)

    def advance(self, chain: Chain) -> None:
        if self.marginal:
            chain.state = _simulated_again(chain) or chain.state
        before = chain.state
        if chain.target.integer.any() and chain.rng.random() < _INTEGER_SWEEP_SHARE:
            sweep_integers(chain)
        elif self.with_leaps:
            walk_or(leap, chain, least_walk_share=_LEAST_SHARE_BESIDE_LEAPS)
        else:
            walk(chain)
        chain.accepted = chain.state is not before

    def costs(self, target: ABCTarget) -> Costs:
        # In warm-up, a walk simulates the current point again to see what acceptance it can hope for.
        return Costs(0, (2 + self.marginal) * target.calls_per_estimate)


def reset_walk(chain: Chain) -> None:
    learned = chain.learned
    learned.walk_width, learned.n_walks, learned.tries, learned.mean_jumps = 1.0, 0, [0, 0], [0.0, 0.0]


def walk_or(bolder: Callable[[Chain], float], chain: Chain, *, least_walk_share: float) -> None:
    """Walk or make a bolder move. Each returns its expected squared jump, which their odds follow in warm-up."""
    tries, jumps = chain.learned.tries, chain.learned.mean_jumps
    if sum(jumps) > 1e-100 and min(tries) >= _TRIALS:
        merit = jumps[0] ** 2 / (jumps[0] ** 2 + jumps[1] ** 2)
        walk_share = min(max(merit, least_walk_share), _MOST_WALK_SHARE)
    else:
        walk_share = 0.5 if chain.phase.is_tuning else least_walk_share
    choice = int(chain.rng.random() >= walk_share)
    jump = (walk, bolder)[choice](chain)
    if chain.phase.is_tuning:
        tries[choice] += 1
        jumps[choice] += (jump - jumps[choice]) / tries[choice]


def walk(chain: Chain) -> float:
    """Try one step in every coordinate, and return its expected squared length in the metric.

    On a normal the best width is 2.4 / √D, with an acceptance from 0.44 in one dimension to about a quarter in
    many (Gelman, Roberts and Gilks, 1996).
    """
    learned, size = chain.learned, chain.target.size
    width = learned.walk_width * 2.4 / math.sqrt(size) * chain.rng.uniform(0.5, 1.5)
    step = width * chain.rng.standard_normal(size)
    position = chain.state.position + chain.target.rounded(chain.metric.stretch(step))
    # With new seeds even a step of zero is often refused, and no smaller width would cure that.
    again = _simulated_again(chain) if chain.phase.is_tuning and not chain.sticky else chain.state
    attainable = chance(again.log_posterior - chain.state.log_posterior) if again else 0.0
    accepted = chain.consider(position)
    if chain.phase.is_tuning:
        learned.n_walks += 1
        change = 2 * (accepted - (0.28 + 0.15 / size) * attainable) / (learned.n_walks + 1) ** 0.5
        least = _LEAST_FINAL_WIDTH if chain.phase.progress >= WARM_UP.refit_shares[-1] else 1e-8
        learned.walk_width = max(learned.walk_width * math.exp(change), least)
    return accepted * float(step @ step)


def leap(chain: Chain) -> float:
    """Try an independent draw from a Student t around the metric, and return the expected squared length."""
    metric, rng, start = chain.metric, chain.rng, chain.state.position
    # An integer stands for the unit interval around it, on which the proposal has a density.
    here = metric.whiten(start + chain.target.integer * rng.uniform(-0.5, 0.5, len(start)))
    degrees = _LEAP_DEGREES_OF_FREEDOM
    there = rng.standard_normal(len(start)) * math.sqrt(degrees / rng.chisquare(degrees))
    correction = (degrees + len(start)) / 2 * math.log((degrees + there @ there) / (degrees + here @ here))
    end = chain.target.rounded(metric.centre + metric.stretch(there))
    return chain.consider(end, log_correction=correction) * metric.squared_distance(start, end)


def sweep_integers(chain: Chain) -> None:
    """Try a jump of at least one in each integer. Half of the jumps take the correlated variables along."""
    integer = chain.target.integer
    for index in integer.nonzero()[0]:
        direction = chain.metric.companions(index, integer) * (chain.rng.random() < 0.5)
        direction[index] = 1
        jump = chain.rng.normal(0, max(1.5 * chain.metric.sd[index], 0.5))
        whole_jump = math.copysign(math.ceil(abs(jump)), jump)
        chain.consider(chain.state.position + whole_jump * direction)


def calls_to_move(target: ABCTarget) -> int:
    """Return the calls that test a move of the continuous coordinates, and then a jump in each integer."""
    return target.calls_per_estimate * (1 + int(target.integer.sum()))


def _simulated_again(chain: Chain) -> SimulatedState | None:
    """Return the current position with new seeds, unless they give it no density."""
    again = chain.target.state_at(chain.state.position, chain.target.fresh_seeds(chain.rng))
    return again if again and math.isfinite(again.log_posterior) else None
