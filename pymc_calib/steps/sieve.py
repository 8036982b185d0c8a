"""Sparing the exact density of proposals that the target's sketch says would be rejected.

A proposal x passes with a chance a(x) that the sketch sets, and is otherwise rejected. An independence sampler that
divides its weights by a(x) is exact, however wrong the sketch (Tierney, 1994).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_calib.steps.memory import stored

_FEWEST_PASSING = 4.5  # In an iteration. Hardly any then goes without a proposal.
# The sd of a sketch's error in the log density, beyond which too many would have to pass.
_LARGEST_ERROR = 1.3
_HIDDEN = 5.0  # In log weight: how far such a peak outweighs both the posterior's points and its own sketch.
_LOG_LEAST_CHANCE = math.log(0.01)  # Where the sketch is far too low, a chain still gets in.


@dataclass(eq=False)
class Sieve:
    """A proposal whose sketched log weight reaches ``level`` always passes. About ``passing`` do in an iteration."""

    level: float = stored("level")
    passing: float = stored("passing")

    @classmethod
    def of(cls, in_posterior: np.ndarray, at_peaks: np.ndarray) -> Self | None:
        """Return one, unless the sketch is too far off in its own posterior, or hides a mode at one of its peaks.

        Each argument has a row of sketched log weights, and one of exact ones.
        """
        (sketched, exact), gaps = in_posterior, at_peaks[1] - at_peaks[0]
        is_hidden = (at_peaks[1] > np.median(exact) + _HIDDEN) & (gaps > np.mean(exact - sketched) + _HIDDEN)
        if is_hidden.any() or not (error := float(np.std(exact - sketched))) < _LARGEST_ERROR:
            return None
        return cls(float(np.median(sketched)), _FEWEST_PASSING * math.exp(error**2))

    def sift(
        self, sketched: np.ndarray, n_iterations: int, rate: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which points pass, and the log of each one's chance. The first is the chain's own, and passes.

        Then the level adapts, at the ``rate``.
        """
        excess = np.minimum(sketched - self.level, 0.0)
        log_chances = np.maximum(excess, _LOG_LEAST_CHANCE)
        passes = log_chances + rng.exponential(size=len(sketched)) > 0
        passes[0] = True
        self.level += 2 * rate * min(float(np.exp(excess[1:]).sum()) / n_iterations / self.passing - 1, 1.0)
        return passes, log_chances
