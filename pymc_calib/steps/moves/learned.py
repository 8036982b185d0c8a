"""Joint moves that start from the posterior draws with which a learnt likelihood ended."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_calib.steps.mixture import Mixture, fit_mixture
from pymc_calib.steps.moves.coordinates import MOST_COORDINATES, covers_all, joint_coordinates
from pymc_calib.steps.moves.joint import JointMove
from pymc_calib.steps.population import fallback_variances
from pymc_calib.steps.survey import Survey
from pymc_calib.steps.target import State

_SAME_POSTERIOR = 0.1  # The sd of a difference in log density below which draws of one serve the other.
_BATCH_RANGE = [8.0, 32.0]  # Fewer points cost no less, and more would take longer than another iteration.


@dataclass(eq=False)
class LearnedJointMove(JointMove):
    """It searches for the modes only if other terms or variables have changed the posterior since learning."""

    @property
    def is_struggling(self) -> bool:
        """A trajectory costs as much as several batches."""
        return self.stuck > 0.8

    @classmethod
    def start(cls, state: State, survey: Survey, rng: np.random.Generator) -> tuple[State, list[Self]]:
        own = joint_coordinates(survey)
        if (
            not len(own) == state.target.n_own <= MOST_COORDINATES
            or (population := _known_draws(state, own)) is None
        ):
            return super().start(state, survey, rng)
        reference = Mixture.single(survey.centres, np.diag(survey.scales**2))
        fitted = fit_mixture(population, fallback_variances(reference), rng)
        history, batch = np.empty((0, len(own))), _BATCH_RANGE[0]
        move = cls(own, population, reference, fitted, history, batch, _BATCH_RANGE, False)
        move.is_alone = covers_all(state, own)
        return state.moved(own, population[rng.integers(len(population))]), [move]


def _known_draws(state: State, coordinates: np.ndarray) -> np.ndarray | None:
    names = [value.name for value in state.target.own]
    for term in (learned.term for learned in state.target.learned):
        if set(term.population) == set(names):
            population = np.hstack([term.population[name] for name in names])
            if np.std(state.logp_many(coordinates, population) - term.log_posterior) < _SAME_POSTERIOR:
                return population
    return None
