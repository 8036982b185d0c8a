"""Hamiltonian moves of what touches no block, for when it has too many dimensions for a fitted mixture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_calib.steps.leapfrog import DIVERGENCE, kinetic_energy, leapfrog
from pymc_calib.steps.memory import stored
from pymc_calib.steps.moves.base import Move, accepts, chance
from pymc_calib.steps.moves.coordinates import MOST_COORDINATES, joint_coordinates
from pymc_calib.steps.moves.joint import JointMove
from pymc_calib.steps.moves.scale import ends_as_scores, from_scores, pulled_back, to_scores
from pymc_calib.steps.survey import Survey
from pymc_calib.steps.target import State
from pymc_calib.steps.warm_up import Phase, extended

_TARGET_ACCEPTANCE = 0.8  # As in PyMC's NUTS.
_MOST_LEAPS = 48  # Bounds an iteration's cost while the whitening is still poor.
_MOST_REACH = 4.0
_FIRST_STEP_HALVINGS = 40  # For a posterior up to 1e12 times narrower than its prior.
_EARLY_REFITS = (6, 12, 20)  # Gradients show the scales long before the first window ends.


@dataclass(eq=False)
class GradientMove(Move):
    """Trajectories of a random length, in coordinates whitened by ``root``.

    Each row of ``history`` is a position, and then the gradient there. ``step`` is None until it is found. The
    coordinates at ``bounded`` are on the scale of ``scale.py``. ``reach`` lengthens the trajectories: it is the
    largest whitened variance, which exceeds 1 along a curved ridge.
    """

    name = "gradient"
    coordinates: np.ndarray = stored("coordinates")
    root: np.ndarray = stored("root")
    history: np.ndarray = stored("history")
    step: float | None = stored("step", default=None)
    bounded: np.ndarray = stored("bounded", default_factory=lambda: np.empty(0, dtype=int))
    reach: float = stored("reach", default=1.0)
    # A checkpoint of version 1 differenced the graph, and must go on as its unbroken run would.
    by_tape: bool = stored("by_tape", default=False)

    @classmethod
    def start(cls, state: State, survey: Survey, rng: np.random.Generator) -> tuple[State, list[Self]]:
        own, joint = survey.smooth, joint_coordinates(survey)
        if len(joint) <= MOST_COORDINATES and not len(np.setdiff1d(own, joint)):
            return state, []
        is_bounded = state.target.is_bounded[own]
        scales = ends_as_scores(survey.centres[own], survey.scales[own], np.flatnonzero(is_bounded))[1]
        return state, cls._of(own, scales, is_bounded)

    @classmethod
    def recruit(cls, state: State, others: Sequence[Move]) -> list[Self]:
        for joint in others:
            if isinstance(joint, JointMove) and joint.is_struggling:
                smooth = ~state.target.integer[joint.coordinates]
                scales = np.sqrt(joint.fitted.local_covariance().diagonal())
                is_bounded = np.isin(range(len(scales)), joint.bounded)
                return cls._of(joint.coordinates[smooth], scales[smooth], is_bounded[smooth])
        return []

    @classmethod
    def _of(cls, coordinates: np.ndarray, scales: np.ndarray, is_bounded: np.ndarray) -> list[Self]:
        history, bounded = np.empty((0, 2 * len(scales))), np.flatnonzero(is_bounded)
        return (
            [cls(coordinates, np.diag(scales), history, bounded=bounded, by_tape=True)] if len(scales) else []
        )

    def advance(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, float]:
        if self.step is None:
            self.step = self._first_step(state, rng)
        step = self.step * rng.uniform(0.5, 1.2)
        # On a standard normal, a time near π/2 gives an independent draw.
        n_leaps = min(math.ceil(rng.uniform(1.0, 2.6) * self.reach / step), _MOST_LEAPS)
        end, log_ratio, error = self._trajectory(state, step, n_leaps, rng)
        if accepts(log_ratio, rng):
            state = end
        if phase.rate:
            self.step = min(
                self.step * math.exp(1.5 * phase.rate * (chance(-error) - _TARGET_ACCEPTANCE)), 1.5
            )
            row = to_scores(state.position[self.coordinates], self.bounded)
            self.history = extended(self.history, np.append(row, self._logp_and_grad(state, row, step)[1]))
            if len(self.history) in _EARLY_REFITS:
                self.refit(state, rng)
        return state, chance(log_ratio)

    def _first_step(self, state: State, rng: np.random.Generator) -> float:
        steps = 0.5 ** np.arange(_FIRST_STEP_HALVINGS)
        return float(
            next((step for step in steps if self._trajectory(state, step, 3, rng)[2] < 0.5), steps[-1])
        )

    def _logp_and_grad(self, state: State, row: np.ndarray, step: float) -> tuple[float, np.ndarray]:
        values, log_jacobian = from_scores(row, self.bounded)
        steps = 1e-4 * step * np.sqrt(np.vecdot(self.root, self.root))
        logp, grad = state.logp_and_grad(self.coordinates, values, steps, by_tape=self.by_tape)
        return logp + float(log_jacobian), pulled_back(row, self.bounded, grad)

    def _trajectory(
        self, state: State, step: float, n_leaps: int, rng: np.random.Generator
    ) -> tuple[State, float, float]:
        """Return its end, the exact log ratio, and the integrator's share of that, which alone a step can lessen."""

        def field(row: np.ndarray) -> tuple[float, np.ndarray]:
            logp, grad = self._logp_and_grad(state, row, step)
            return logp, grad @ self.root

        start = to_scores(state.position[self.coordinates], self.bounded)
        momentum, before = rng.standard_normal(len(start)), state.logp + from_scores(start, self.bounded)[1]
        path = leapfrog(
            field,
            start,
            momentum,
            field(start),
            kick=step,
            drift=lambda momentum: step * (self.root @ momentum),
            n_steps=n_leaps,
            most_error=DIVERGENCE,
        )
        if path.position is None:
            return state, -math.inf, math.inf
        values, log_jacobian = from_scores(path.position, self.bounded)
        end = state.moved(self.coordinates, values)
        gain = end.logp + log_jacobian - before + kinetic_energy(momentum) - kinetic_energy(path.momentum)
        return end, float(gain), path.energy_error

    def refit(self, state: State, rng: np.random.Generator) -> None:
        """Whiten so that positions and gradients vary alike, which is exact for a normal however little it moved.

        S = root root' solves S Cov(gradient) S = Cov(position) (Seyboldt, Carlson and Carpenter, 2026).
        """
        values, grads = np.hsplit(self.history[len(self.history) // 3 :], 2)
        if len(values) < 3 or not np.ptp(values, axis=0).all():
            return
        spread, steepness = values.std(axis=0), grads.std(axis=0)
        scales = np.where(steepness > 0, np.sqrt(spread / steepness), 2 * spread)
        # Directions that the few draws have not seen are left to the scales.
        ridge = min(1.0, (len(scales) / len(values)) ** 3) * np.eye(len(scales))
        of_values, of_grads = (np.cov(own, rowvar=False) + ridge for own in (values / scales, grads * scales))
        middle = _power(_power(of_grads, 0.5) @ of_values @ _power(of_grads, 0.5), 0.25)
        self.root = np.ascontiguousarray(scales[:, None] * _power(of_grads, -0.5) @ middle)
        # So few draws of a standard normal would also seem this much wider in some direction.
        by_chance = 1 + math.sqrt(len(scales) / len(values))
        self.reach = float(np.clip((np.linalg.norm(middle, 2) / by_chance) ** 2, 1.0, _MOST_REACH))
        self.step = None


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    levels, axes = np.linalg.eigh(matrix)
    return axes * levels.clip(min=1e-14 * levels[-1]) ** exponent @ axes.T
