"""Moves of coordinates that cost a factorisation: Student proposals, at first from the block's Laplace fit."""

import math
from collections.abc import Sequence

import numpy as np
from numba import njit

from pymc_calib.gp.block import RESIDUAL, Block
from pymc_calib.gp.mode import maximise
from pymc_calib.steps.calibration.adaptation import Phase, accepts, chance, recall, remember
from pymc_calib.steps.calibration.density import State
from pymc_calib.steps.calibration.survey import BlockName
from pymc_calib.storage.records import Record

_DEGREES = 5.0
_SHRINKAGE = 0.88
_TARGET_ACCEPTANCE = 0.33
_LOG_LEAP_RANGE = (-1.5, 2.0)
_DIFFERENCE = 0.02
# How many draws of the chain the earlier fit counts for.
_PRIOR_DRAWS = 25


def new_record(
    coordinates: np.ndarray, centre: np.ndarray, covariance: np.ndarray, n_moves: float, n_leaps: float = 0.0
) -> Record:
    """``n_moves`` below 1 is the chance of a move in each iteration. ``n_leaps`` is a mean."""
    return {
        "coordinates": coordinates,
        "centre": centre,
        "covariance": covariance,
        "n_moves": n_moves,
        "n_leaps": n_leaps,
        "step": 0.7,
        "history": np.empty((0, len(coordinates))),
    }


@njit(cache=True)
def _propose(whitened: np.ndarray, step: float, noise: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a step's end, and the log ratio of the Student density at its start to that at its end."""
    proposed, log_ratio = np.empty(len(whitened)), 0.0
    for axis, start in enumerate(whitened):
        spread = math.sqrt((_DEGREES + start**2) / (_DEGREES + 1))
        end = proposed[axis] = math.sqrt(1 - step**2) * start + step * spread * noise[axis]
        log_ratio += (_DEGREES + 1) / 2 * math.log((_DEGREES + end**2) / (_DEGREES + start**2))
    return proposed, log_ratio


class BlockMoves:
    """Crank-Nicolson steps that leave the Student distribution invariant; with a step of 1, fresh draws from it.

    Several are made on the density without the observations, and their result is then put to the observations'
    term. That is exact, since the inner steps are reversible, and evaluates that term once at most.
    """

    def __init__(self, record: Record) -> None:
        self.record, self._coordinates = record, record["coordinates"]
        self._factor()

    def _factor(self) -> None:
        # The symmetric root keeps each axis close to one coordinate, whose long tail is then its own affair.
        scales = np.sqrt(self.record["covariance"].diagonal())
        levels, axes = np.linalg.eigh(self.record["covariance"] / np.outer(scales, scales))
        self._root = _SHRINKAGE * scales[:, None] * (axes * np.sqrt(levels.clip(min=1e-14)) @ axes.T)
        self._inverse = np.linalg.inv(self._root)

    def move(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        """Return the next state, and the chance that a step was accepted; NaN if there was none."""
        record = self.record
        if record["n_moves"] < 1 and rng.random() > record["n_moves"]:
            return state, math.nan
        state, acceptance = self._steps(state, math.ceil(record["n_moves"]), rng)
        for _ in range(rng.poisson(record["n_leaps"])):
            state = self._leap(state, rng)
        if phase.rate:
            record["step"] = min(
                record["step"] * math.exp(phase.rate * (acceptance - _TARGET_ACCEPTANCE)), 1.7
            )
            remember(record, state.position[self._coordinates])
        return state, acceptance

    def _steps(self, state: State, count: int, rng: np.random.Generator) -> tuple[State, float]:
        centre = self.record["centre"]
        steps = np.minimum(self.record["step"] * rng.uniform(0.6, 1.6, count), 1.0).tolist()
        noises = rng.standard_t(_DEGREES + 1, (count, len(centre)))
        end, whitened = state, self._inverse @ (state.position[self._coordinates] - centre)
        acceptance = 0.0
        for step, noise in zip(steps, noises, strict=True):
            proposed, log_correction = _propose(whitened, step, noise)
            new = end.moved(self._coordinates, centre + self._root @ proposed)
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
        chosen = self._coordinates[sorted({*rng.integers(len(self._coordinates), size=1 + rng.integers(2))})]
        scale = math.exp(rng.uniform(*_LOG_LEAP_RANGE))
        new = state.moved(chosen, rng.normal(state.position[chosen], scale))
        return new if accepts(new.logp - state.logp, rng) else state

    def refit(self, state: State, rng: np.random.Generator) -> None:
        record, history = self.record, recall(self.record)
        if len(history) < 2:
            return
        gaps = history - history.mean(axis=0)
        covariance = gaps.T @ gaps / len(history)
        jumps = (np.diff(history, axis=0) ** 2).mean(axis=0) / (
            4 * np.maximum(covariance.diagonal(), record["covariance"].diagonal())
        )
        n_effective = len(history) * min(2 * jumps.mean(), 1.0)
        trust = n_effective / (n_effective + _PRIOR_DRAWS * math.sqrt(history.shape[1] / 7))
        shift = history.mean(axis=0) - record["centre"]
        record["centre"] = record["centre"] + trust * shift
        record["covariance"] = trust * covariance + (1 - trust) * (
            record["covariance"] + trust * np.outer(shift, shift)
        )
        self._factor()


def laplace_fit(
    state: State, coordinates: np.ndarray, blocks: Sequence[BlockName], scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode and a covariance of some continuous coordinates, given the runs alone."""

    def log_density(values: np.ndarray) -> tuple[float, np.ndarray]:
        moved = state.moved(coordinates, values)
        if moved.partial_logp == -math.inf:
            return moved.partial_logp, np.zeros(len(values))
        by_terms = np.zeros(len(moved.values))
        by_terms[0] = 1.0
        for position, component in blocks:
            part = moved.parts[position]
            by_hyper, block = (
                part.likelihood.unpack(by_terms[state.terms.slices[position]]).hyper,
                part.blocks[component],
            )
            assert isinstance(block, Block)
            by_hyper[component] = block.gradient()
            if component == 0:
                by_hyper[0, RESIDUAL] += part.likelihood.runs.residual_term(block.hyper[RESIDUAL])[1]
        steps = 1e-5 * np.diag(scales)
        differences = (
            state.terms_at(coordinates, values + steps) - state.terms_at(coordinates, values - steps)
        ) @ by_terms
        return moved.partial_logp, np.nan_to_num(
            differences / (2e-5 * scales), nan=0.0, posinf=0.0, neginf=0.0
        )

    start = state.position[coordinates]
    reach = np.maximum(10 * scales, 30.0)
    mode = maximise(
        log_density, start, np.array([start - reach, start + reach]), tolerance=1e-3, scale=100.0
    )[1]
    slope = log_density(mode)[1]
    # In units of at most 1, since a prior's reach says little of a logarithm that the runs pin down.
    units = np.minimum(scales, 1.0)
    curvature = (
        np.array([slope - log_density(mode + step)[1] for step in _DIFFERENCE * np.diag(units)])
        * units
        / _DIFFERENCE
    )
    levels, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    axes = units[:, None] * axes
    return mode, axes / np.maximum(np.abs(levels), 0.25) @ axes.T
