"""Hamiltonian moves of what touches no block, for when it has too many dimensions for a fitted mixture."""

import math

import numpy as np

from pymc_calib.steps.calibration.adaptation import Phase, accepts, chance, remember
from pymc_calib.steps.calibration.density import State
from pymc_calib.storage.records import Record

_TARGET_ACCEPTANCE = 0.8
_MOST_LEAPS = 48
_DIVERGENCE = 1000.0
_FIRST_STEP_HALVINGS = 40
_EARLY_REFITS = (6, 12, 20)


def new_record(coordinates: np.ndarray, scales: np.ndarray) -> Record:
    """Each row of the history is a position, and then the gradient there."""
    history = np.empty((0, 2 * len(scales)))
    return {"coordinates": coordinates, "root": np.diag(scales), "step": None, "history": history}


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
        n_leaps = min(math.ceil(rng.uniform(1.0, 2.6) / step), _MOST_LEAPS)
        end, log_ratio = self._trajectory(state, step, n_leaps, rng)
        if accepts(log_ratio, rng):
            state = end
        if phase.rate:
            change = 1.5 * phase.rate * (chance(log_ratio) - _TARGET_ACCEPTANCE)
            record["step"] = min(record["step"] * math.exp(change), 1.5)
            values = state.position[self._coordinates]
            remember(record, np.append(values, self._slope(state, values, step)[1]))
            if len(record["history"]) in _EARLY_REFITS:
                self.refit(state, rng)
        return state, chance(log_ratio)

    def _first_step(self, state: State, rng: np.random.Generator) -> float:
        steps = 0.5 ** np.arange(_FIRST_STEP_HALVINGS)
        return float(
            next((step for step in steps if self._trajectory(state, step, 3, rng)[1] > -0.5), steps[-1])
        )

    def _slope(self, state: State, values: np.ndarray, step: float) -> tuple[float, np.ndarray]:
        root = self.record["root"]
        return state.slope(self._coordinates, values, 1e-4 * step * np.sqrt(np.vecdot(root, root)))

    def _trajectory(
        self, state: State, step: float, n_leaps: int, rng: np.random.Generator
    ) -> tuple[State, float]:
        root, values = self.record["root"], state.position[self._coordinates]
        momentum = rng.standard_normal(len(values))
        energy = momentum @ momentum / 2 - state.logp
        force = self._slope(state, values, step)[1] @ root
        for _ in range(n_leaps):
            momentum += step / 2 * force
            values = values + step * (root @ momentum)
            logp, slope = self._slope(state, values, step)
            force = slope @ root
            momentum += step / 2 * force
            if not momentum @ momentum / 2 - logp - energy < _DIVERGENCE:
                return state, -math.inf
        end = state.moved(self._coordinates, values)
        return end, float(energy + end.logp - momentum @ momentum / 2)

    def refit(self, state: State, rng: np.random.Generator) -> None:
        """Whiten so that positions and gradients vary alike, which is exact for a normal however little it moved."""
        history = self.record["history"]
        values, slopes = np.hsplit(history[len(history) // 3 :], 2)
        if len(values) < 3 or not np.ptp(values, axis=0).all():
            return
        spread, steepness = values.std(axis=0), slopes.std(axis=0)
        scales = np.where(steepness > 0, np.sqrt(spread / steepness), 2 * spread)
        # Directions that the few draws have not seen are left to the scales.
        ridge = min(1.0, (len(scales) / len(values)) ** 3) * np.eye(len(scales))
        of_values, of_slopes = (
            np.cov(own, rowvar=False) + ridge for own in (values / scales, slopes * scales)
        )
        middle = _power(_power(of_slopes, 0.5) @ of_values @ _power(of_slopes, 0.5), 0.25)
        self.record["root"] = np.ascontiguousarray(scales[:, None] * _power(of_slopes, -0.5) @ middle)
        self.record["step"] = None


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    levels, axes = np.linalg.eigh(matrix)
    return axes * levels.clip(min=1e-14 * levels[-1]) ** exponent @ axes.T
