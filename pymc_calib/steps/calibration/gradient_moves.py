"""Hamiltonian moves of what touches no block, for when it has too many dimensions for a fitted mixture."""

import math

import numpy as np

from pymc_calib.steps.calibration.adaptation import Phase, accepts, chance, recall, remember
from pymc_calib.steps.calibration.density import State
from pymc_calib.storage.records import Record

_TARGET_ACCEPTANCE = 0.8
_MOST_LEAPS = 48
_DIVERGENCE = 1000.0
_FIRST_STEP_HALVINGS = 40


def new_record(coordinates: np.ndarray, scales: np.ndarray) -> Record:
    return {
        "coordinates": coordinates,
        "root": np.diag(scales),
        "step": None,
        "history": np.empty((0, len(scales))),
    }


class GradientMoves:
    """Trajectories of a random length, in coordinates whitened by ``root``."""

    def __init__(self, record: Record) -> None:
        self.record, self._coordinates = record, record["coordinates"]

    def move(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        """Return the next state, and its chance of acceptance."""
        record = self.record
        if record["step"] is None:
            record["step"] = self._first_step(state, rng)
        step = record["step"] * rng.uniform(0.5, 1.2)
        end, log_ratio = self._trajectory(
            state, step, min(math.ceil(rng.uniform(1.0, 3.0) / step), _MOST_LEAPS), rng
        )
        if accepts(log_ratio, rng):
            state = end
        if phase.rate:
            record["step"] = min(
                record["step"] * math.exp(1.5 * phase.rate * (chance(log_ratio) - _TARGET_ACCEPTANCE)), 1.5
            )
            remember(record, state.position[self._coordinates])
        return state, chance(log_ratio)

    def _first_step(self, state: State, rng: np.random.Generator) -> float:
        steps = 0.5 ** np.arange(_FIRST_STEP_HALVINGS)
        return float(
            next((step for step in steps if self._trajectory(state, step, 3, rng)[1] > -0.5), steps[-1])
        )

    def _trajectory(
        self, state: State, step: float, n_leaps: int, rng: np.random.Generator
    ) -> tuple[State, float]:
        root, values = self.record["root"], state.position[self._coordinates]
        differences = 1e-4 * step * np.sqrt(np.vecdot(root, root))
        momentum = rng.standard_normal(len(values))
        energy = momentum @ momentum / 2 - state.logp
        force = state.slope(self._coordinates, values, differences)[1] @ root
        for _ in range(n_leaps):
            momentum += step / 2 * force
            values = values + step * root @ momentum
            logp, slope = state.slope(self._coordinates, values, differences)
            force = slope @ root
            momentum += step / 2 * force
            if not momentum @ momentum / 2 - logp - energy < _DIVERGENCE:
                return state, -math.inf
        end = state.moved(self._coordinates, values)
        return end, energy + end.logp - momentum @ momentum / 2

    def refit(self, state: State, rng: np.random.Generator) -> None:
        history = recall(self.record)
        history = history[len(history) // 3 :]
        if len(history) < 5 or not np.ptp(history, axis=0).all():
            return
        scales = history.std(axis=0)
        levels, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(history, rowvar=False)))
        # Correlations within the spread that chance gives (Marchenko and Pastur's) are ignored.
        noise = math.sqrt(2 * len(scales) / len(history))
        is_real = (levels > (1 + noise) ** 2) | (levels < max(1 - noise, 0) ** 2)
        if not is_real.all():
            levels[~is_real] = levels[~is_real].mean()
        self.record["root"] = np.ascontiguousarray(scales[:, None] * axes * np.sqrt(levels.clip(min=1e-8)))
        self.record["step"] = None
