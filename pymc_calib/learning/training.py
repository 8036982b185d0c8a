"""Fitting the networks by stochastic gradients, each member until its own held-out runs stop improving."""

import math

import numpy as np

from pymc_calib.learning.layers import Weights
from pymc_calib.learning.network import Network, Pass, Rows

_FOLDS = 10  # A member holds out one run in so many.
_MOST_HELD_OUT = 2000  # Enough to compare two stages of one member, and cheap beside the steps between them.
_RATE = 0.006
_MOMENTUM, _MEMORY = 0.9, 0.99
_DAMPING = 0.05  # Directions in which a layer's inputs hardly vary move slowly, or they would fit only noise.
# The weights' decay starts low, which suits a sharp density. It grows whenever a member's held-out runs get worse.
_LEAST_DECAY, _DECAY_GROWTH, _MOST_DECAY = 0.02, 3.0, 1.5
# The second network sees the other outputs' noise, and would learn that by heart. Beyond so many outputs for each
# 10,000 runs, it is slowed.
_FULL_PACE_OUTPUTS = 3
_STEPS_BETWEEN_TESTS, _PATIENCE = 50, 200
_LEAST_GAIN = 0.003  # In log density. Less would not show in a posterior.


def held_out(
    groups: np.ndarray, can_test: np.ndarray, n_members: int, rng: np.random.Generator
) -> np.ndarray:
    """Return, by (member, run), whether the member never learns from the run.

    Runs of one group stay together, unless the groups that ``can_test`` a member are too few to spare some.
    """
    if len(np.unique(groups[can_test])) < 2 * _FOLDS:
        groups = np.arange(len(groups))
    order = rng.permutation(groups.max() + 1)
    # They are dealt in turn, so this gives each member its share of the tests.
    order = order[np.argsort(np.isin(order, groups[can_test]), kind="stable")]
    return np.argsort(order)[groups] % _FOLDS == np.arange(n_members)[:, None]


def rows_at(rows: Rows, runs: np.ndarray) -> Rows:
    """From fields shaped (feature, run), return those of ``runs``, which is (member, run)."""
    return Rows(*(field.take(runs, axis=1).swapaxes(0, 1) for field in rows))


def tests_of(is_held: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
    """Return equally many held-out runs for each member, by (member, run), from those that are flagged."""
    own = [np.flatnonzero(flags & is_tested) for flags in is_held]
    return np.array(
        [runs[np.linspace(0, len(runs) - 1, min(_MOST_HELD_OUT, *map(len, own)), dtype=int)] for runs in own]
    )


class _Optimiser:
    """Adam for one layer, in the principal axes of that layer's inputs: a one-sided SOAP (Vyas et al., 2024)."""

    def __init__(self, layer: np.ndarray, mask: np.ndarray) -> None:
        self.layer, self.mask, self.count = layer, mask, 0
        self.momentum, self.square = np.zeros((2, *layer.shape), layer.dtype)
        self.axes = np.tile(np.eye(layer.shape[2], dtype=layer.dtype), (len(layer), 1, 1))
        self.scatter, self.gain = np.zeros_like(self.axes), self.square

    def step(self, grad_sums: np.ndarray, given: np.ndarray, rate: float, decay: np.ndarray) -> None:
        self._follow(given)
        self.count += 1
        grad = grad_sums @ given.mT
        grad *= self.mask
        grad = grad @ self.axes
        self.momentum *= _MOMENTUM
        self.momentum += grad
        self.square *= _MEMORY
        self.square += np.square(grad, out=grad)
        if self.count < 20 or self.count % 5 == 1:  # It changes slowly.
            root = np.sqrt(self.square)
            self.gain = math.sqrt(1 - _MEMORY**self.count) / (
                root + _DAMPING * root.max(axis=2, keepdims=True) + 1e-6
            )
            self.layer[..., :-1] *= 1 - (1 if self.count < 20 else 5) * rate * decay[:, None, None]
        change = np.multiply(self.momentum, self.gain, out=grad) @ self.axes.mT
        change *= self.mask * rate
        self.layer += change

    def _follow(self, given: np.ndarray) -> None:
        if self.count % 10 == 0:
            self.scatter += given @ given.mT - 0.1 * self.scatter
        if self.count in (0, 20, 50) or self.count % 150 == 0:
            axes = np.linalg.eigh(self.scatter)[1]
            turn, self.axes = self.axes.mT @ axes, axes
            self.momentum, self.square = self.momentum @ turn, self.square @ np.square(turn)


def train(
    network: Network,
    rows: Rows,
    focus: np.ndarray,
    is_held: np.ndarray,
    effort: float,
    rng: np.random.Generator,
) -> Weights:
    """Return each member's weights, averaged over recent steps, from when they best predicted the focus.

    Fields of ``rows`` are (feature, run). Time is in proportion to ``effort``, at most.
    """
    n_members = len(is_held)
    growth = max(len(focus) / 10_000, 1.0)
    n_steps, batch = round(effort * growth**0.6), min(round(128 * growth**0.3), len(focus) // 2)
    weights, masks = network.initial_weights(n_members, rng), network.masks()
    decay = np.full(n_members, _LEAST_DECAY / growth, np.float32)
    optimisers = [_Optimiser(layer, mask) for layer, mask in zip(weights, masks, strict=True)]
    paces = [
        min(1.0, _FULL_PACE_OUTPUTS * growth / network.n_outputs) if mask.ndim else 1.0 for mask in masks
    ]
    learnt = [np.flatnonzero(~flags) for flags in is_held]
    tests, queue = rows_at(rows, tests_of(is_held, focus)), np.empty((n_members, 0), int)
    averaged, best = ([layer.copy() for layer in weights] for _ in range(2))
    # A run below this log density is an outlier so far, and must not swamp the others.
    outlying = -10.0 - 2 * network.n_outputs

    def scores() -> np.ndarray:
        logs = Pass(network, averaged, tests).log_density
        return np.where(logs < outlying, outlying * (1 + np.log(np.abs(logs / outlying) + 1e-30)), logs).mean(
            axis=1
        )

    best_scores = mark = last = scores()
    last_gain = 0
    for step in range(1, n_steps + 1):
        if queue.shape[1] < batch:
            queue = np.hstack([queue, [rng.permutation(runs)[: min(map(len, learnt))] for runs in learnt]])
        done, queue = Pass(network, weights, rows_at(rows, queue[:, :batch])), queue[:, batch:]
        grad_sums = done.gradients(1 / (batch * np.maximum(1, done.log_density / outlying)))
        rate = _RATE * min(step / 30, 1, 2 * (1.02 - step / n_steps))
        for optimiser, grad, given, pace in zip(optimisers, grad_sums, done.given, paces, strict=True):
            optimiser.step(grad, given, pace * rate, decay)
        if step % 5 == 0:
            for mean, layer in zip(averaged, weights, strict=True):
                mean += min(1, 30 / step) * (layer - mean)
        if step % (_STEPS_BETWEEN_TESTS * round(growth**0.6)) == 0 or step == n_steps:
            is_better = (new := scores()) > best_scores
            decay, last = (
                np.where(new < last, decay * _DECAY_GROWTH, decay).clip(max=_MOST_DECAY / growth),
                new,
            )
            best_scores = np.where(is_better, new, best_scores)
            for kept, mean in zip(best, averaged, strict=True):
                kept[is_better] = mean[is_better]
            if best_scores.mean() > mark.mean() + _LEAST_GAIN / growth:
                mark, last_gain = best_scores, step
            if step >= 1.3 * last_gain + _PATIENCE * growth**0.6:
                break
    return best
