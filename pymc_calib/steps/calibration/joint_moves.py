"""Moves of the parameters and all else that touches no block, proposed in batches from a fitted mixture."""

import math
from functools import partial

import numpy as np

from pymc_calib.steps.calibration.adaptation import Phase, recall, remember
from pymc_calib.steps.calibration.density import State
from pymc_calib.steps.calibration.mixture import Mixture, fit_mixture
from pymc_calib.steps.calibration.population import fallback_variances, mutate, search
from pymc_calib.storage.records import Record

_TARGET_LOCAL_ACCEPTANCE = 0.2
_LOCAL_SHARE_WHEN_EASY = 0.25
_REMEMBERED_PER_ITERATION = 4
# Some proposals always come from the whole prior, so that no region is out of reach.
_REFERENCE_SHARE = 0.04
# In estimated seconds: for the scouts; the most for one move of the population, and for one iteration's batch;
# and what a batch may take in any case.
_SCOUT_BUDGET, _POPULATION_BUDGET, _BATCH_BUDGET, _FREE_BUDGET = 0.02, 0.3, 0.04, 4e-4


def start_joint_moves(
    state: State,
    coordinates: np.ndarray,
    reference: Mixture,
    seconds_per_point: float,
    rng: np.random.Generator,
) -> tuple[State, Record]:
    """Temper a population into the posterior, and put the chain on one of its points."""
    size = len(coordinates)
    count = int(np.clip(_POPULATION_BUDGET / seconds_per_point, 20 + 10 * size, min(300 + 60 * size, 1200)))
    n_scouts = 1 + int(_SCOUT_BUDGET / seconds_per_point)
    population, mixture = search(
        partial(state.logp_many, coordinates), reference, state.position[coordinates], count, n_scouts, rng
    )
    fewest = float(np.clip(_FREE_BUDGET / seconds_per_point, 3, 16))
    is_costly = seconds_per_point > 1e-3
    most = float(np.clip(_BATCH_BUDGET / seconds_per_point / (1 + is_costly), 5, 400))
    record = {
        "coordinates": coordinates,
        "population": population,
        "reference": reference.to_record(),
        "mixture": mixture.to_record(),
        "history": np.empty((0, size)),
        "step": 0.5,
        "batch": max(fewest, min(3.0 * size, most)),
        "batch_range": [fewest, most],
        "is_costly": is_costly,
        "stuck": 0.0,
    }
    moved = state.moved(coordinates, population[rng.integers(len(population))])
    return moved if moved.logp > -math.inf else state, record


class JointMoves:
    """Each iteration runs Metropolis-Hastings through a batch of independent proposals, which cost far less
    together than one by one.

    A first batch comes from near the chain, and frees it where the mixture fits badly: given a point drawn near
    the chain, the chain and points drawn near that one are exchangeable. A second comes from the whole mixture,
    and crosses between modes.
    """

    def __init__(self, record: Record) -> None:
        self.record, self._coordinates = record, record["coordinates"]
        self._reference = Mixture(**record["reference"])
        self._mixture = Mixture(**record["mixture"]).joined(self._reference, _REFERENCE_SHARE)

    @property
    def is_struggling(self) -> bool:
        """Whether even the largest batch often leaves the chain where it was, and trajectories are affordable."""
        record = self.record
        is_stuck = record["stuck"] > 0.5 and record["batch"] > 0.8 * record["batch_range"][1]
        return is_stuck and not record["is_costly"]

    def move(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        """Return the next state, and the share of the fresh proposals that were accepted."""
        record, mixture, count = self.record, self._mixture, round(self.record["batch"])
        start = state.position[None, self._coordinates]
        local = self._local_proposals(start, 1 + count // 5, rng)
        points, n_local = np.vstack([start, local, mixture.draw(count, rng)]), len(local)
        logp = np.append(state.logp, state.logp_many(self._coordinates, points[1:]))
        weights, visited = (logp - mixture.log_density(points)).tolist(), [0]
        for proposal, slack in enumerate(rng.exponential(size=len(points) - 1).tolist(), 1):
            visited.append(proposal if weights[proposal] + slack > weights[visited[-1]] else visited[-1])
        accepted = np.diff(visited) > 0
        if visited[-1] and (moved := state.moved(self._coordinates, points[visited[-1]])).logp > -math.inf:
            state = moved
        if phase.rate:
            self._adapt(phase.rate, accepted[:n_local], is_stuck=not accepted[n_local:].any())
            remember(record, points[visited[:: -1 - count // _REMEMBERED_PER_ITERATION][::-1]])
        return state, accepted[n_local:].mean()

    def _local_proposals(self, start: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        record = self.record
        if record["batch"] < 1.5 * record["batch_range"][0] and rng.random() > _LOCAL_SHARE_WHEN_EASY:
            return start[:0]
        step = min(record["step"] * math.exp(rng.uniform(-1, 1)), 1.0)
        return self._mixture.perturb(
            np.repeat(self._mixture.perturb(start, step, rng), count, axis=0), step, rng
        )

    def _adapt(self, rate: float, local_accepted: np.ndarray, *, is_stuck: bool) -> None:
        record = self.record
        if len(local_accepted):
            record["step"] = min(
                record["step"] * math.exp(rate * (local_accepted.mean() - _TARGET_LOCAL_ACCEPTANCE)), 0.7
            )
        # The share of iterations that may fail to reach a fresh point.
        patience = 0.2 if record["is_costly"] else 0.03
        batch = record["batch"] * math.exp(max(rate, 0.3) * (is_stuck - patience))
        record["batch"] = min(max(batch, record["batch_range"][0]), record["batch_range"][1])
        record["stuck"] += 0.05 * (is_stuck - record["stuck"])

    def refit(self, state: State, rng: np.random.Generator) -> None:
        """The population keeps every mode in view, and the history adds how they shift with the hyperparameters."""
        record, log_densities = self.record, partial(state.logp_many, self._coordinates)
        population = record["population"]
        logp = log_densities(population)
        if (alive := logp > -math.inf).any():
            moves = 1 + len(self._coordinates) // 2
            record["population"] = mutate(
                log_densities, self._mixture, population[alive], logp[alive], record["step"], moves, rng
            )[0]
        fitted = fit_mixture(
            np.vstack([record["population"], recall(record)]), fallback_variances(self._reference), rng
        )
        record["mixture"], self._mixture = (
            fitted.to_record(),
            fitted.joined(self._reference, _REFERENCE_SHARE),
        )
