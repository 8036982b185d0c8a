"""Moves of the parameters and all else that touches no block, proposed in batches from a fitted mixture."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import Mixture, fit_mixture
from pymc_calib.steps.moves.base import Move
from pymc_calib.steps.moves.coordinates import (
    MOST_COORDINATES,
    covers_all,
    joint_coordinates,
    most_influential,
)
from pymc_calib.steps.moves.scale import ends_as_scores, from_scores, to_scores
from pymc_calib.steps.population import fallback_variances, mutate, search
from pymc_calib.steps.sieve import Sieve
from pymc_calib.steps.survey import Survey
from pymc_calib.steps.target import State
from pymc_calib.steps.warm_up import Phase, extended, without_start

_TARGET_LOCAL_ACCEPTANCE = 0.2  # Near a random walk's best.
_SETTLING = 0.985  # The running mean of the batch remembers about the last quarter of a default warm-up.
_LOCAL_SHARE_WHEN_EASY = 0.25  # If the smallest batch is enough, the mixture fits and local moves add little.
_REMEMBERED_PER_ITERATION = 4  # So that a large batch does not crowd earlier iterations out of the history.
_REFERENCE_SHARE = 0.04  # Some proposals always come from the whole prior, so that no region is out of reach.
# In estimated seconds: for the scouts; the most for one move of the population, and for one iteration's batch;
# and what a batch may take in any case.
_SCOUT_BUDGET, _POPULATION_BUDGET, _BATCH_BUDGET, _FREE_BUDGET = 0.02, 0.3, 0.04, 4e-4
_LEADING_BUDGET = 2e-3  # For a batch of only the leading inputs, which serves only to change mode.
# An iteration takes about this long besides its batch. Beyond it, a fresh point costs more than it is worth.
_OVERHEAD = 2e-3
# A move that is alone makes several iterations from one batch: one of about so many seconds, if that spares calls.
_STRETCH_BUDGET, _MOST_IN_A_STRETCH, _MOST_IN_WARM_UP = 0.04, 64, 8
# If a batch takes less, fitting an unchanged posterior again costs more than it could save.
_EASY_SECONDS = 6e-4
# A sketch is tried if a point takes so many seconds, and it takes under this share of them.
_WORTH_SKETCHING, _SKETCH_SHARE, _POINTS_TO_COMPARE = 3e-5, 0.5, 100


@dataclass(eq=False)
class JointMove(Move):
    """Each iteration runs Metropolis-Hastings through a batch of independent proposals, which cost far less
    together than one by one.

    A first batch comes from near the chain, and frees it where the mixture fits badly: given a point drawn near
    the chain, the chain and points drawn near that one are exchangeable. A second comes from the whole mixture,
    and crosses between modes.

    ``reference`` covers the prior, and ``fitted`` the posterior. ``stuck`` is the recent share of iterations that
    reached no fresh point. ``batch`` jumps whenever one does not, so after warm-up its running mean, ``settled``,
    takes its place. The mixtures and all the points that it keeps are on the scale of ``scale.py``, for the coordinates
    at ``bounded``.

    Where nothing else changes the position, the move ``is_alone``, and one batch serves a stretch of iterations.
    ``ahead`` has a row for the last iteration and for each that is to come: its point, log density and acceptance.

    With a ``sieve``, it learns from the target's sketch, and evaluates only the proposals that pass.
    """

    name = "joint"
    coordinates: np.ndarray = stored("coordinates")
    population: np.ndarray = stored("population")
    reference: Mixture = stored("reference")
    fitted: Mixture = stored("mixture")
    history: np.ndarray = stored("history")
    batch: float = stored("batch")
    batch_range: list[float] = stored("batch_range")
    is_costly: bool = stored("is_costly")
    step: float = stored("step", default=0.5)
    stuck: float = stored("stuck", default=0.0)
    bounded: np.ndarray = stored("bounded", default_factory=lambda: np.empty(0, dtype=int))
    is_alone: bool = stored("is_alone", default=False)
    ahead: np.ndarray = stored("ahead", default_factory=lambda: np.empty((0, 0)))
    settled: float | None = stored("settled", default=None)
    sieve: Sieve | None = stored("sieve", default=None)

    @classmethod
    def start(cls, state: State, survey: Survey, rng: np.random.Generator) -> tuple[State, list[Self]]:
        """Temper a population into the posterior, and put the chain on one of its points."""
        own, seconds = joint_coordinates(survey), state.target.seconds_per_point
        if is_partial := len(own) > MOST_COORDINATES:
            own = most_influential(state, survey, own, rng)
        # What the search leaves out starts apart in each chain, so that R-hat can tell if it lands apart.
        if len(others := np.setdiff1d(survey.smooth, own)):
            moved = state.moved(others, rng.normal(survey.centres[others], survey.scales[others] / 2))
            state = moved if moved.logp > -math.inf else state
        if not len(own):
            return state, []
        move = None
        if seconds > _WORTH_SKETCHING:
            sketch = _sketched(state)
            if sketch.target.seconds_per_point < _SKETCH_SHARE * seconds and sketch.logp > -math.inf:
                move, peaks = cls._searched(sketch, survey, own, rng)
                move.sieve = move._sieve_for(state, peaks, rng)
        if not (move and move.sieve):
            move, _ = cls._searched(state, survey, own, rng)
        if is_partial:
            seconds = move._guide(state).target.seconds_per_point
            move.batch = move.batch_range[1] = max(_LEADING_BUDGET / seconds, move.batch_range[0])
        point = move.population[rng.integers(len(move.population))]
        moved = state.moved(own, from_scores(point, move.bounded)[0])
        return moved if moved.logp > -math.inf else state, [move]

    @classmethod
    def _searched(
        cls, state: State, survey: Survey, own: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Also return the peaks that the search climbed."""
        size, seconds = len(own), state.target.seconds_per_point
        bounded = np.flatnonzero(state.target.is_bounded[own])
        centres, scales = ends_as_scores(survey.centres[own], survey.scales[own], bounded)
        reference = Mixture.single(centres, np.diag(scales**2))
        count = int(np.clip(_POPULATION_BUDGET / seconds, 20 + 10 * size, min(300 + 60 * size, 1200)))
        n_scouts, log_densities = (
            1 + int(_SCOUT_BUDGET / seconds),
            partial(_log_densities, state, own, bounded),
        )
        start = to_scores(state.position[own], bounded)
        population, fitted, peaks = search(log_densities, reference, start, count, n_scouts, rng)
        is_alone, is_costly = covers_all(state, own), seconds > 1e-3
        fewest = 3.0 if is_alone else float(np.clip(_FREE_BUDGET / seconds, 3, 16))
        most = float(np.clip(_BATCH_BUDGET / seconds / (1 + is_costly), 5, 400))
        batch, history = max(fewest, min((1.0 if is_alone else 3.0) * size, most)), np.empty((0, size))
        move = cls(own, population, reference, fitted, history, batch, [fewest, most], is_costly)
        move.bounded, move.is_alone = bounded, is_alone
        return move, peaks

    def _sieve_for(self, state: State, peaks: np.ndarray, rng: np.random.Generator) -> Sieve | None:
        """Return none if the sketch, which this move searched, is too far from the target of ``state``."""

        def log_weights(points: np.ndarray) -> np.ndarray:
            logp = [
                _log_densities(own, self.coordinates, self.bounded, points)
                for own in (_sketched(state), state)
            ]
            return logp - self._mixture.log_density(points)

        return Sieve.of(log_weights(rng.choice(self.population, _POINTS_TO_COMPARE)), log_weights(peaks))

    def __post_init__(self) -> None:
        self._mixture = self.fitted.joined(self.reference, _REFERENCE_SHARE)

    @property
    def is_struggling(self) -> bool:
        """Whether even the largest batch often leaves the chain where it was, and trajectories are affordable."""
        return self.stuck > 0.5 and self.batch > 0.8 * self.batch_range[1] and not self.is_costly

    def advance(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        """Return the next state, and the share of the fresh proposals that were accepted."""
        here = state.position[self.coordinates]
        if self.is_alone and len(self.ahead) and self.ahead[0, :-2].tobytes() != here.tobytes():
            self.is_alone = False
        is_left = self.is_alone and len(self.ahead) > 1
        self.ahead = self.ahead[1:] if is_left else self._stretch(state, phase, rng)
        point, (logp, acceptance) = self.ahead[0, :-2], self.ahead[0, -2:].tolist()
        if self.is_alone:
            return state.moved(self.coordinates, point, logp), acceptance
        # Other moves need the density as one point gives it, to the bit.
        if (point != here).any() and (moved := state.moved(self.coordinates, point)).logp > -math.inf:
            state = moved
        return state, acceptance

    def _count(self, phase: Phase) -> int:
        return round(self.batch if phase.rate or self.settled is None else self.settled)

    def _guide(self, state: State) -> State:
        return _sketched(state) if self.sieve else state

    def _stretch(self, state: State, phase: Phase, rng: np.random.Generator) -> np.ndarray:
        """Run through one batch, and return a row for each of its iterations."""
        mixture, count, guide = self._mixture, self._count(phase), self._guide(state)
        seconds = count * guide.target.seconds_per_point
        most = _MOST_IN_WARM_UP if phase.rate else _MOST_IN_A_STRETCH
        length = max(1, min(int(_STRETCH_BUDGET / seconds), most)) if self.is_alone else 1
        start = to_scores(here := state.position[None, self.coordinates], self.bounded)
        local = self._local_proposals(start, 1 + count // 5, rng)
        points, n_local = np.vstack([start, local, mixture.draw(length * count, rng)]), len(local)
        rows, log_jacobians = from_scores(points, self.bounded)
        rows[:1] = here
        if self.is_alone or self.sieve:
            logp = guide.logp_many(self.coordinates, rows)
        else:
            logp = np.append(state.logp, state.logp_many(self.coordinates, rows[1:]))
        to_weights = log_jacobians - mixture.log_density(points)
        visited = _visited(logp + to_weights, rng)
        accepted = np.diff(visited) > 0
        acceptances = accepted[n_local:].reshape(length, count).mean(axis=1)
        if phase.rate:
            self._adapt(phase.rate, accepted[:n_local], seconds, acceptances == 0)
            stride = 1 + count // _REMEMBERED_PER_ITERATION
            self.history = extended(self.history, points[visited[(len(visited) - 1) % stride :: stride]])
        if self.sieve:
            passes, log_chances = self.sieve.sift(logp + to_weights, length, phase.rate, rng)
            logp[passes] = state.logp_many(self.coordinates, rows[passes])
            visited = _visited(np.where(passes, logp + to_weights - log_chances, -math.inf), rng)
        stops = visited[n_local + count :: count]
        return np.column_stack([rows[stops], logp[stops], acceptances])

    def _local_proposals(self, start: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.batch < 1.5 * self.batch_range[0] and rng.random() > _LOCAL_SHARE_WHEN_EASY:
            return start[:0]
        step = min(self.step * math.exp(rng.uniform(-1, 1)), 1.0)
        return self._mixture.perturb(
            np.repeat(self._mixture.perturb(start, step, rng), count, axis=0), step, rng
        )

    def _adapt(self, rate: float, local_accepted: np.ndarray, seconds: float, is_stuck: np.ndarray) -> None:
        if len(local_accepted):
            self.step = min(
                self.step * math.exp(rate * (local_accepted.mean() - _TARGET_LOCAL_ACCEPTANCE)), 0.7
            )
        # The share of iterations that may fail to reach a fresh point.
        patience = 0.2 if self.is_costly else min(0.03 * max(seconds / _OVERHEAD, 1.0), 0.2)
        batch = self.batch * math.exp(min(max(rate, 0.3) * (is_stuck - patience).sum(), 1.0))
        self.batch = min(max(batch, self.batch_range[0]), self.batch_range[1])
        settled = self.settled or self.batch
        self.settled = settled + (1 - _SETTLING ** len(is_stuck)) * (self.batch - settled)
        self.stuck += 0.05 * float((is_stuck - self.stuck).sum())

    def refit(self, state: State, rng: np.random.Generator) -> None:
        """The population keeps every mode in view, and the history adds how they shift with the hyperparameters."""
        state = self._guide(state)
        if self.is_alone and self.batch * state.target.seconds_per_point <= _EASY_SECONDS:
            return
        log_densities = partial(_log_densities, state, self.coordinates, self.bounded)
        logp = log_densities(self.population)
        if (alive := logp > -math.inf).any():
            points, moves = (
                self.population[alive],
                1 + len(self.coordinates) // (3 if self.is_alone or self.sieve else 2),
            )
            self.population = mutate(
                log_densities, self._mixture, points, logp[alive], self.step, moves, rng
            )[0]
        self.history = without_start(self.history)
        points = np.vstack([self.population, self.history])
        self.fitted = fit_mixture(points, fallback_variances(self.reference), rng)
        self.__post_init__()


def _sketched(state: State) -> State:
    return State(state.target.sketch, state.position)


def _log_densities(
    state: State, coordinates: np.ndarray, bounded: np.ndarray, points: np.ndarray
) -> np.ndarray:
    rows, log_jacobians = from_scores(points, bounded)
    return state.logp_many(coordinates, rows) + log_jacobians


def _visited(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return where an independence sampler stands, from the first point on, after each of the others is proposed."""
    weights, visited = log_weights.tolist(), [0]
    for proposal, slack in enumerate(rng.exponential(size=len(weights) - 1).tolist(), 1):
        visited.append(proposal if weights[proposal] + slack > weights[visited[-1]] else visited[-1])
    return np.array(visited)
