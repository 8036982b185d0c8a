"""Estimates of the log posterior's gradient, and the central differences of Meeds, Leenders and Welling (2015)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.target import ABCTarget
from pymc_calib.steps.base import Costs
from pymc_calib.steps.leapfrog import Field


class Gradient(ABC):
    """``is_free`` says that evaluating the field needs no simulation."""

    is_free = False

    def learn(self, chain: Chain, draws: np.ndarray) -> None:  # noqa: B027
        """Fit whatever the field needs, in warm-up, and keep it in ``chain.learned``."""

    @abstractmethod
    def costs(self, target: ABCTarget) -> Costs:
        """Return the calls of each :meth:`learn`, and of each evaluation of the field."""

    @abstractmethod
    def field(self, chain: Chain, seeds: list[np.ndarray]) -> Field:
        """Return the field for these seeds. If it depended on the chain's position, HMC would be biased."""


@dataclass(frozen=True)
class Differences(Gradient):
    """Sums [L(u + d Δ) - L(u - d Δ)] Δ / 2d over some directions Δ, where d is ``step``.

    The log likelihood L has the same seeds on both sides. Priors and ordinary likelihoods use their exact gradient.
    Finite differences take each of the D coordinates in turn, for 2 S D simulations. Simultaneous perturbation
    (SPSA; Spall, 1992) takes the mean over R = ``n_masks`` random vectors of signs, for 2 S R.
    """

    step: float
    n_masks: int | None = None

    def costs(self, target: ABCTarget) -> Costs:
        return Costs(0, 2 * target.calls_per_estimate * (self.n_masks or int(np.sum(~target.integer))))

    def directions(self, continuous: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return the directions as rows, zero where not ``continuous``, and the weight of each."""
        if self.n_masks is None:
            return np.eye(len(continuous))[continuous], 1.0
        signs = 2.0 * rng.integers(2, size=(self.n_masks, len(continuous))) - 1
        return signs * continuous, 1 / self.n_masks

    def field(self, chain: Chain, seeds: list[np.ndarray]) -> Field:
        return partial(self._estimate, chain, seeds)

    def _estimate(
        self, chain: Chain, seeds: list[np.ndarray], position: np.ndarray
    ) -> tuple[float, np.ndarray]:
        value, gradient = chain.target.gradient(position)
        if not math.isfinite(value):
            return value, gradient
        directions, weight = self.directions(~chain.target.integer, chain.rng)
        offsets = self.step * chain.metric.stretch(directions)
        positions = position + np.vstack([offsets, -offsets])
        sides = _log_likelihoods(chain.target, positions, seeds).reshape(2, -1)
        usable = np.isfinite(sides).all(axis=0)
        if not usable.any():
            return -math.inf, gradient
        grads = (sides[0, usable] - sides[1, usable]) / (2 * self.step)
        estimate = chain.metric.pull_back(gradient) + weight * grads @ directions[usable]
        return value + float(sides[:, usable].mean()), estimate


def _log_likelihoods(target: ABCTarget, positions: np.ndarray, seeds: list[np.ndarray]) -> np.ndarray:
    values = np.full(len(positions), -np.inf)
    rows, evaluations = target.evaluate_rows(positions)
    if evaluations:
        values[rows] = [evaluation.opaque for evaluation in evaluations]
        for index, term in enumerate(target.terms):
            values[rows] += list(map(term.estimator, target.simulate_grid(index, evaluations, seeds[index])))
    return values
