"""Central differences of the log likelihood, with the same seeds on both sides."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.gradients.base import Field, Gradient
from pymc_calib.steps.abc.target import Target


@dataclass(frozen=True)
class Differences(Gradient):
    """Sums the slopes along some directions. Priors and ordinary likelihoods use their exact gradient."""

    step: float

    @abstractmethod
    def directions(self, continuous: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return the directions as rows, zero where not ``continuous``, and the weight of each."""

    def field(self, chain: Chain, seeds: list[np.ndarray]) -> Field:
        return partial(self._estimate, chain, seeds)

    def _estimate(
        self, chain: Chain, seeds: list[np.ndarray], position: np.ndarray
    ) -> tuple[float, np.ndarray]:
        value, gradient = chain.target.gradient(position)
        if not math.isfinite(value):
            return value, gradient
        directions, weight = self.directions(~chain.target.integer, chain.rng)
        offsets = self.step * chain.frame.stretch(directions)
        sides = _log_likelihoods(chain.target, position + np.vstack([offsets, -offsets]), seeds).reshape(
            2, -1
        )
        usable = np.isfinite(sides).all(axis=0)
        if not usable.any():
            return -math.inf, gradient
        slopes = (sides[0, usable] - sides[1, usable]) / (2 * self.step)
        estimate = chain.frame.pull_back(gradient) + weight * slopes @ directions[usable]
        return value + float(sides[:, usable].mean()), estimate


def _log_likelihoods(target: Target, positions: np.ndarray, seeds: list[np.ndarray]) -> np.ndarray:
    values = np.full(len(positions), -np.inf)
    rows, evaluations = target.evaluate_rows(positions)
    if evaluations:
        values[rows] = [evaluation.opaque for evaluation in evaluations]
        for index, term in enumerate(target.terms):
            values[rows] += list(map(term.estimator, target.simulate_grid(index, evaluations, seeds[index])))
    return values
