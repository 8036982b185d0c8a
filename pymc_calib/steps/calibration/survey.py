"""What each coordinate touches and how far its prior reaches, found by trying. Only speed depends on it."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.likelihood import Inputs, Likelihood
from pymc_calib.gp.neighbours import MOST_RUNS_IN_A_PREDICTION
from pymc_calib.steps.calibration.density import State

# A likelihood's position in the model, and one of its components.
type BlockName = tuple[int, int]

_DROP = 2.0
_MOST_DOUBLINGS = 40


class Survey(NamedTuple):
    """For each coordinate: a rough centre and sd of its prior, its blocks, and how far it reaches into a likelihood."""

    centres: np.ndarray
    scales: np.ndarray
    blocks: list[tuple[BlockName, ...]]
    roles: np.ndarray


class Role(IntEnum):
    UNSEEN = 0
    SEEN = 1
    INPUT_OF_SOME = 2
    INPUT_OF_ALL = 3


def survey(state: State) -> Survey:
    terms, count = state.terms, state.terms.n_own
    reach = np.array([[_reach(state, coordinate, side) for coordinate in range(count)] for side in (-1, 1)])
    blocks, roles = [], []
    for coordinate, ends in enumerate(reach.T):
        values = state.position[coordinate] + ends[:, None] / (1 if terms.is_integer[coordinate] else 4)
        changed = (state.terms_at(np.array([coordinate]), values) != state.values).any(axis=0)
        parts = [own.unpack(changed[at]) for own, at in zip(terms.likelihoods, terms.slices, strict=True)]
        touched = [np.flatnonzero(part.hyper.any(axis=1)).tolist() for part in parts]
        blocks.append(tuple((part, component) for part, own in enumerate(touched) for component in own))
        roles.append(max(map(_role, parts)))
    centres = state.position[:count] + reach.mean(axis=0)
    return Survey(centres, (reach[1] - reach[0]) / 3, blocks, np.array(roles))


def _role(changed: Inputs) -> Role:
    if (experiments := changed.points.any(axis=1)).any():
        return Role.INPUT_OF_ALL if experiments.all() else Role.INPUT_OF_SOME
    return Role.SEEN if any(map(np.any, changed)) else Role.UNSEEN


def _reach(state: State, coordinate: int, side: int) -> float:
    """Return about the farthest offset, to one side, at which the cheap terms have not yet fallen away."""

    def is_near(offset: float) -> bool:
        values = state.position[None, [coordinate]] + offset
        return state.terms_at(np.array([coordinate]), values)[0, 0] > state.values[0] - _DROP

    offset = float(side)
    is_growing = is_near(offset)
    for _ in range(2 * _MOST_DOUBLINGS):
        trial = offset * math.sqrt(2 if is_growing else 0.5)
        if is_near(trial) != is_growing:
            return offset if is_growing else trial
        offset = trial
    # A flat prior has no scale of its own.
    return 100.0 * side if is_growing else offset


def seconds_per_point(likelihoods: Sequence[Likelihood]) -> float:
    """Estimate the cost of one point in a batch from the sizes alone: a clock would make the draws unrepeatable."""
    seconds = 1e-5
    for likelihood in likelihoods:
        if likelihood.field is None:
            continue
        runs, projection = likelihood.runs, likelihood.field.projection
        n, rows, size = (
            projection.n_experiments,
            len(projection.first_experiment),
            len(runs.components[0].weights),
        )
        searching = 0.0
        if runs.n_neighbours is not None:
            size = min(size, n * runs.n_neighbours, max(MOST_RUNS_IN_A_PREDICTION, runs.n_neighbours))
            searching = 3e-4 * n + 4e-9 * size**2 + 1e-11 * size**3
        seconds += len(runs.components) * (searching + n * (size + n) * (5e-9 + 3e-11 * size))
        seconds += (
            1e-11 * rows**3 + 1e-9 * rows**2 * (5 + projection.n_latents) + 1e-8 * projection.table_size
        )
    return seconds
