"""Sticky seeds: replacing a few at a time, and checking that seeds govern the simulator's output."""

import math
from dataclasses import replace

import numpy as np

from pymc_calib.data.messages import warn
from pymc_calib.models.abc.term import draw_seeds
from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.target import ABCTarget, SimulatedState
from pymc_calib.steps.moves.base import chance

_BATCHES_COMPARED = 20  # So many equal batches are no accident, even for a statistic that is a small count.


def refresh_seeds(chain: Chain, probability: float | None) -> None:
    """Propose new seeds for some slots, each with its own test on the likelihood ratio.

    These are the sticky seeds of Meeds, Leenders and Welling (2015). Each slot is chosen with ``probability``,
    their γ; without one, the square root of their number are.
    """
    outcomes = []
    for index, term in enumerate(chain.target.terms):
        n_slots = term.n_simulations
        count = round(math.sqrt(n_slots)) if probability is None else chain.rng.binomial(n_slots, probability)
        if count:
            outcomes += _refresh_slots(chain, index, chain.rng.permutation(n_slots)[:count])
    if outcomes:
        chain.seeds_accepted = sum(outcomes) / len(outcomes)


def _refresh_slots(chain: Chain, index: int, slots: np.ndarray) -> list[bool]:
    state, anchors = chain.state, chain.learned.anchors
    offered = draw_seeds(chain.rng, len(slots))
    # A learned force needs each new seed's run at the anchor point, which goes in the same batch.
    thetas = [state.thetas[index], *([anchors[index].theta] if anchors else [])]
    runs = chain.target.simulate(
        index, np.array(thetas).repeat(len(slots), axis=0), np.concatenate([offered] * len(thetas))
    )
    chain.new_runs[index] = runs[0]
    statistics, current = state.statistics[index], state.log_likelihoods[index]
    seeds, outcomes = state.seeds[index].copy(), []
    for row, slot in enumerate(slots):
        trial = statistics.copy()
        trial[slot] = runs[row]
        proposed = chain.target.terms[index].estimator(trial)
        outcomes.append(chain.rng.random() < chance(proposed - current))
        if outcomes[-1]:
            seeds[slot], statistics, current = offered[row], trial, proposed
            if anchors:
                anchors[index].statistics[slot] = runs[len(slots) + row]
    chain.state = replace(
        state,
        seeds=_with(state.seeds, index, seeds),
        statistics=_with(state.statistics, index, statistics),
        log_likelihoods=_with(state.log_likelihoods, index, current),
    )
    return outcomes


def _with[T](items: list[T], index: int, item: T) -> list[T]:
    return [*items[:index], item, *items[index + 1 :]]


def check_repeatable(chain: Chain) -> None:
    """Run the current seeds again, and raise an error if they give other statistics."""
    state = chain.state
    for index, term in enumerate(chain.target.terms):
        # In reverse, to catch a vectorised simulator that draws a whole batch from one generator.
        again = chain.target.simulate(index, state.thetas[index], state.seeds[index][::-1])[::-1]
        if not agree(state.statistics[index], again, term.estimator.epsilon):
            raise ValueError(
                f"The simulator of {term.name!r} gave two answers for one seed, at theta = "
                f"{state.thetas[index].tolist()}, so sticky seeds would give a wrong posterior. Make it draw "
                "only from the `rng` that it is given (if vectorised, each row from its own), or use "
                "step=pmc.ABCMetropolis(method='pseudo-marginal'), which never repeats a seed."
            )


def check_noise_survives(target: ABCTarget, state: SimulatedState) -> None:
    """Catch a simulator with a generator of its own, which every other process gets in the same state."""
    rng = np.random.default_rng(0)  # Not the chain's, as its draws must not depend on the executor.
    for index, term in enumerate(target.terms):
        batches = (
            target.simulate(index, state.thetas[index], draw_seeds(rng, term.n_simulations))
            for _ in range(_BATCHES_COMPARED)
        )
        is_frozen = all(np.array_equal(each, state.statistics[index], equal_nan=True) for each in batches)
        if is_frozen and (term.simulator._has_timeout or term.simulator.executor):
            warn(
                f"The simulator of {term.name!r} gave the same statistics for all seeds, at theta = "
                f"{state.thetas[index].tolist()}. If it draws from a generator of its own, then `timeout` or "
                "the executor hands each call the same copy, and the posterior is wrong. Draw only from `rng`."
            )


def agree(first: np.ndarray, second: np.ndarray, epsilon: np.ndarray) -> bool:
    """Whether two sets of runs differ by no more than rounding, which is far less than seeds do."""
    valid = np.isfinite(first[:, 0])
    if not np.array_equal(valid, np.isfinite(second[:, 0])):
        return False
    first, second = first[valid], second[valid]
    if not valid.any():
        return True
    spread = np.median(np.abs(first - np.median(first, axis=0)), axis=0)
    return bool(np.all(np.abs(first - second) <= 1e-3 * spread + 1e-6 * epsilon + 1e-12 * np.abs(first)))
