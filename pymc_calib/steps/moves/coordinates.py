"""Which coordinates a joint move searches and changes."""

import numpy as np

from pymc_calib.steps.likelihood import Role
from pymc_calib.steps.survey import Survey
from pymc_calib.steps.target import State

MOST_COORDINATES = 20  # Independent proposals fail in many dimensions, where trajectories take over.
_LEADING_INPUTS, _POINTS_TO_RANK = 12, 8  # Of more inputs than that, so many are searched.


def joint_coordinates(survey: Survey) -> np.ndarray:
    """Return all that touch no block or, if they are too many, those among them most likely to have modes."""
    choices = [np.flatnonzero(survey.is_cheap & (survey.roles >= role)) for role in Role]
    return next((own for own in choices if len(own) <= MOST_COORDINATES), choices[-1])


def most_influential(
    state: State, survey: Survey, coordinates: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the few of many inputs that most change the density, about several points of the prior."""
    centres, scales, influence = survey.centres[coordinates], survey.scales[coordinates], 0.0
    for base in rng.normal(centres, scales / 2, (_POINTS_TO_RANK, len(centres))):
        logp = state.logp_many(coordinates, np.vstack([base + np.diag(scales / 2), base]))
        changes = np.nan_to_num(np.abs(logp[:-1] - logp[-1]), posinf=0.0)
        influence += changes / max(changes.sum(), 1e-300)
    return np.sort(coordinates[np.argsort(influence)[-_LEADING_INPUTS:]])


def covers_all(state: State, coordinates: np.ndarray) -> bool:
    """Whether a joint move of these leaves nothing for another move, or another step."""
    return len(coordinates) == state.target.size and not state.target.integer.any()
