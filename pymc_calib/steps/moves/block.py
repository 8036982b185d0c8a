"""Moves of coordinates that cost a factorisation: Student proposals, at first from the block's Laplace fit."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from pymc_calib.gp.mode import maximise
from pymc_calib.steps.memory import stored
from pymc_calib.steps.moves.base import Move, accepts, chance
from pymc_calib.steps.survey import BlockName, Survey
from pymc_calib.steps.target import State
from pymc_calib.steps.warm_up import Phase, extended, without_start

_DEGREES = 5.0  # A hyperparameter's posterior has a long tail, where a normal proposal leaves a chain stuck.
_SHRINKAGE = 0.88  # About √(4/5): the Student proposal's variance is then 1.3 times the fit's, not 1.7.
_TARGET_ACCEPTANCE = 0.33  # Between a random walk's best in one dimension, 0.44, and in many, 0.23.
_LOG_LEAP_RANGE = (-1.5, 2.0)  # Leaps of 0.2 to 7 in a logarithm: from within a mode to across the prior.
_LEAPING_RUNS_PER_COORDINATE = 5  # With fewer, the hyperparameters' posterior often has several modes.
_DIFFERENCE = 0.02  # For the curvature: far above the gradient's rounding error, and within a mode.
# How many draws of the chain the earlier fit of seven coordinates counts for. A larger covariance is harder
# to learn, so the count grows as the square root of their number.
_PRIOR_DRAWS, _OF_COORDINATES = 25, 7


@njit(cache=True)
def _propose(whitened: np.ndarray, step: float, noise: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a step's end, and the log ratio of the Student density at its start to that at its end."""
    proposed, log_ratio = np.empty(len(whitened)), 0.0
    for axis, start in enumerate(whitened):
        spread = math.sqrt((_DEGREES + start**2) / (_DEGREES + 1))
        end = proposed[axis] = math.sqrt(1 - step**2) * start + step * spread * noise[axis]
        log_ratio += (_DEGREES + 1) / 2 * math.log((_DEGREES + end**2) / (_DEGREES + start**2))
    return proposed, log_ratio


@dataclass(eq=False)
class BlockMove(Move):
    """Crank-Nicolson steps that leave the Student distribution invariant; with a step of 1, fresh draws from it.

    Several are made on the density without the observations, and their result is then put to the observations'
    term. That is exact, since the inner steps are reversible, and evaluates that term once at most: the surrogate
    transitions of Liu (2001), Monte Carlo Strategies in Scientific Computing.

    ``n_steps`` below 1 is the chance of a step in each iteration. ``n_leaps`` is a mean.
    """

    name = "block"
    coordinates: np.ndarray = stored("coordinates")
    centre: np.ndarray = stored("centre")
    covariance: np.ndarray = stored("covariance")
    history: np.ndarray = stored("history")
    n_steps: float = stored("n_moves", default=1)
    n_leaps: float = stored("n_leaps", default=0.0)
    step: float = stored("step", default=0.7)

    @classmethod
    def start(cls, state: State, survey: Survey, rng: np.random.Generator) -> tuple[State, list[Self]]:
        """Move the coordinates that touch the same blocks together, from their mode, and each integer alone."""
        groups, moves = defaultdict(list), []
        for coordinate in np.flatnonzero(~survey.integer & ~survey.is_cheap).tolist():
            groups[survey.blocks[coordinate]].append(coordinate)
        for blocks, members in sorted(groups.items(), key=lambda group: -len(group[0])):
            own = np.array(members)
            mode, covariance = _laplace_fit(state, own, blocks, survey.scales[own])
            if (moved := state.moved(own, mode)).logp > -math.inf:
                state = moved
            moves.append(
                cls(own, mode, covariance, np.empty((0, len(own))), *_counts(state, blocks, len(own)))
            )
        for own in np.flatnonzero(survey.integer)[:, None]:
            moves.append(cls(own, survey.centres[own], np.diag(survey.scales[own] ** 2), np.empty((0, 1))))
        return state, moves

    def __post_init__(self) -> None:
        # The symmetric root keeps each axis close to one coordinate, whose long tail is then its own affair.
        scales = np.sqrt(self.covariance.diagonal())
        levels, axes = np.linalg.eigh(self.covariance / np.outer(scales, scales))
        self._root = _SHRINKAGE * scales[:, None] * (axes * np.sqrt(levels.clip(min=1e-14)) @ axes.T)
        self._inverse = np.linalg.inv(self._root)

    def advance(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        if self.n_steps < 1 and rng.random() > self.n_steps:
            return state, math.nan
        state, acceptance = self._steps(state, math.ceil(self.n_steps), rng)
        for _ in range(rng.poisson(self.n_leaps)):
            state = self._leap(state, rng)
        if rate := phase.rate:
            self.step = min(self.step * math.exp(rate * (acceptance - _TARGET_ACCEPTANCE)), 1.7)
            self.history = extended(self.history, state.position[self.coordinates])
        return state, acceptance

    def _steps(self, state: State, count: int, rng: np.random.Generator) -> tuple[State, float]:
        steps = np.minimum(self.step * rng.uniform(0.6, 1.6, count), 1.0).tolist()
        noises = rng.standard_t(_DEGREES + 1, (count, len(self.centre)))
        end, whitened = state, self._inverse @ (state.position[self.coordinates] - self.centre)
        acceptance = 0.0
        for step, noise in zip(steps, noises, strict=True):
            proposed, log_correction = _propose(whitened, step, noise)
            new = end.moved(self.coordinates, self.centre + self._root @ proposed)
            log_ratio = new.partial_logp - end.partial_logp + log_correction
            acceptance += chance(log_ratio) / count
            if accepts(log_ratio, rng):
                end, whitened = new, proposed
        log_ratio = end.logp - end.partial_logp - state.logp + state.partial_logp
        return end if accepts(log_ratio, rng) else state, acceptance * chance(log_ratio)

    def _leap(self, state: State, rng: np.random.Generator) -> State:
        """Walk one or two coordinates, on any scale and against the whole density.

        This reaches other modes, and frees a chain that the observations hold far from the runs' own posterior.
        """
        chosen = self.coordinates[sorted({*rng.integers(len(self.coordinates), size=1 + rng.integers(2))})]
        scale = math.exp(rng.uniform(*_LOG_LEAP_RANGE))
        new = state.moved(chosen, rng.normal(state.position[chosen], scale))
        return new if accepts(new.logp - state.logp, rng) else state

    def refit(self, state: State, rng: np.random.Generator) -> None:
        """Move the fit towards the chain's moments, as far as their effective number of draws justifies."""
        history = self.history = without_start(self.history)
        if len(history) < 2:
            return
        gaps = history - history.mean(axis=0)
        covariance = gaps.T @ gaps / len(history)
        variances = np.maximum(covariance.diagonal(), self.covariance.diagonal())
        jumps = (np.diff(history, axis=0) ** 2).mean(axis=0) / (4 * variances)
        n_effective = len(history) * min(2 * jumps.mean(), 1.0)
        trust = n_effective / (n_effective + _PRIOR_DRAWS * math.sqrt(history.shape[1] / _OF_COORDINATES))
        shift = history.mean(axis=0) - self.centre
        self.centre = self.centre + trust * shift
        self.covariance = trust * covariance + (1 - trust) * (
            self.covariance + trust * np.outer(shift, shift)
        )
        self.__post_init__()


def _counts(state: State, blocks: Sequence[BlockName], size: int) -> tuple[float, float]:
    """Return an iteration's steps and leaps for ``size`` coordinates."""
    if len(blocks) > 1:
        return size * (1 if len(blocks) <= 3 else 0.75), 0.0
    # The fewer runs there are for each hyperparameter, the less normal its posterior, and the cheaper a move.
    n_runs = state.parts[blocks[0][0]].n_runs
    return max(2, size // 2), min(_LEAPING_RUNS_PER_COORDINATE * size / n_runs, 1.3) ** 3


def _laplace_fit(
    state: State, coordinates: np.ndarray, blocks: Sequence[BlockName], scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode and a covariance of some continuous coordinates, given the runs alone."""

    def logp_and_grad(row: np.ndarray) -> tuple[float, np.ndarray]:
        moved = state.moved(coordinates, row)
        if moved.partial_logp == -math.inf:
            return moved.partial_logp, np.zeros(len(row))
        grad_values = np.zeros(len(moved.values))
        grad_values[0] = 1.0
        for part, component in blocks:
            moved.parts[part].put_runs_grad(component, grad_values[state.target.slices[part]])
        steps = 1e-5 * np.diag(scales)
        differences = state.values_many(coordinates, row + steps) - state.values_many(
            coordinates, row - steps
        )
        grad = differences @ grad_values / (2e-5 * scales)
        return moved.partial_logp, np.nan_to_num(grad, nan=0.0, posinf=0.0, neginf=0.0)

    start, reach = state.position[coordinates], np.maximum(10 * scales, 30.0)
    bounds = np.array([start - reach, start + reach])
    mode = maximise(logp_and_grad, start, bounds, tolerance=1e-3, scale=100.0)[1]
    grad = logp_and_grad(mode)[1]
    # In units of at most 1, since a prior's reach says little of a logarithm that the runs pin down.
    units = np.minimum(scales, 1.0)
    falls = np.array([grad - logp_and_grad(mode + step)[1] for step in _DIFFERENCE * np.diag(units)])
    curvature = falls * units / _DIFFERENCE
    levels, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    axes = units[:, None] * axes
    return mode, axes / np.maximum(np.abs(levels), 0.25) @ axes.T
