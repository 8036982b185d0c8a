"""Whether a learnt density can be trusted for one observation, judged on runs that it has not learnt from."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from pymc_calib.learning.density import LearnedDensity, log_mean

# A normal with half the true sd, or a mean that is off by 0.4 sd, is this far from the true distribution function.
_LARGEST_RANK_ERROR = 0.15
_CHANCE_RANK_ERROR = 2.0  # Over √n: chance exceeds it once in 1,500 times.
_LEAST_TYPICALITY = 1e-5  # So that a thousand honest problems see no refusal.
_DOUBTFUL_TYPICALITY = 0.01  # Where another test fails too, a misfit is then the likely cause.
_MOST_REMOTE = 1.5  # Times the farthest run in focus. Summaries alone would hide most kinds of misfit.
# Members whose posterior means scatter by one sd of the posterior differ by about this much.
_LARGEST_DISAGREEMENT = 0.4
_MOST_UNCOVERED = 0.25
_MARGIN = 0.25  # In sds of the runs: a network is trusted this far beyond them.
_MOST_DRAWS = 2000
# For each kind of score, how far a normal's tail runs as it falls by a factor of e. None is taken to fall faster.
_SHORTEST_TAILS = 1.0, 0.3


class SelfTest(NamedTuple):
    """The figures of a learnt likelihood's test of itself.

    ``rank_error`` is how far the held-out runs' ranks are from uniform, beyond chance, for the worst statistic.
    ``typicality`` is the chance of a run less probable than the observation. ``disagreement`` is the mean
    Kullback-Leibler divergence of the members' posteriors from their pool. ``uncovered`` is the share of the posterior
    that lies beyond the runs.
    """

    rank_error: float
    typicality: float
    disagreement: float
    uncovered: float

    def faults(self) -> list[str]:
        """Return the reasons not to trust the likelihood, each with what to try."""
        misfit = (
            f"(p = {self.typicality:.1g}). Check its units and order, widen the prior, add the measurement's noise "
            "to the simulator, or give a summary that leaves out what the simulator cannot reproduce."
        )
        if not self.typicality >= _LEAST_TYPICALITY:  # The other figures then rest on extrapolation.
            return [
                f"The observation is unlike anything simulated: no inputs that were tried give such statistics {misfit}"
            ]
        found = {
            f"Held-out runs do not follow the learnt density: a statistic's ranks are off by {self.rank_error:.0%}. "
            "Make more calls, or give a summary whose statistics are fewer, and each have noise of their own.": (
                self.rank_error <= _LARGEST_RANK_ERROR
            ),
            f"Independent fits give different posteriors (by {self.disagreement:.2f} nats). Make more calls, narrow "
            "the prior, or give a summary whose statistics are fewer, and each have noise of their own.": (
                self.disagreement <= _LARGEST_DISAGREEMENT
            ),
            f"{self.uncovered:.0%} of the posterior lies beyond the inputs that were simulated. Make more calls there, "
            "or check that the prior is in the right place.": self.uncovered <= _MOST_UNCOVERED,
        }
        faults = [fault for fault, is_sound in found.items() if not is_sound]
        if faults and self.typicality < _DOUBTFUL_TYPICALITY:
            faults.append(f"The cause may be the observation, which the simulator seldom comes near {misfit}")
        return faults


def self_test(
    density: LearnedDensity, statistics: np.ndarray, posterior_thetas: np.ndarray, rng: np.random.Generator
) -> SelfTest:
    """Test a density at the observed ``statistics``, given draws of the inputs from its posterior."""
    thetas, curve = (
        posterior_thetas[rng.permutation(len(posterior_thetas))[:_MOST_DRAWS]],
        density.given(statistics),
    )
    inputs, (least, most) = density.input_scale(thetas), density.ranges
    is_outside = inputs != inputs.clip(density.reach[0] - _MARGIN, density.reach[1] + _MARGIN).clip(
        *density.fence
    )
    # This also covers the statistics that are not modelled, and those beyond a last cell.
    room = 2 * (most - least) + 1e-9 * np.abs(most)
    is_far = ((statistics < least - room) | (statistics > most + room)).any()
    if density.summaries is not None:
        is_far |= density.summaries.remoteness(statistics[None])[0] > _MOST_REMOTE
    return SelfTest(
        _rank_error(density.ranks),
        0.0 if is_far else min(map(_chance_of_less, curve.scores(thetas), density.scores, _SHORTEST_TAILS)),
        _disagreement(density.by_member(thetas, curve.observed)),
        float(is_outside.any(axis=1).mean()),
    )


def _rank_error(ranks: np.ndarray) -> float:
    count = len(ranks)
    distance = np.abs(np.sort(ranks, axis=0) - (np.arange(count)[:, None] + 0.5) / count).max()
    return max(float(distance) - _CHANCE_RANK_ERROR / math.sqrt(count), 0.0)


def _chance_of_less(observed: np.ndarray, held_out: np.ndarray, shortest: float) -> float:
    """Return the share of held-out scores below the observed ones, with an exponential tail below the last few."""
    held_out, count = np.sort(held_out), max(10, len(held_out) // 50)
    edge = held_out[count]
    # Few runs show the tail's length only roughly.
    length = max(float(np.median(edge - held_out[:count])) / math.log(2), shortest) * (
        1 + 2 / math.sqrt(count)
    )
    tail = count * np.exp(np.minimum(observed - edge, 0) / length)
    return float(np.maximum(tail, np.searchsorted(held_out, observed)).mean() / len(held_out))


def _disagreement(by_member: np.ndarray) -> float:
    log_weights = log_softmax(by_member - log_mean(by_member), axis=1)
    return float((np.exp(log_weights) * (log_weights - log_mean(log_weights))).sum(axis=1).mean())
