"""What each coordinate touches and how far its prior reaches, found by trying. Only speed depends on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.likelihood import Likelihood
from pymc_calib.steps.calibration.density import State

# A likelihood's position in the model, and one of its components.
type BlockName = tuple[int, int]

_DROP = 2.0
_MOST_DOUBLINGS = 40


class Survey(NamedTuple):
    """For each coordinate: a rough centre and sd of its prior, its blocks, and whether any likelihood sees it."""

    centres: np.ndarray
    scales: np.ndarray
    blocks: list[tuple[BlockName, ...]]
    is_linked: np.ndarray


def survey(state: State) -> Survey:
    terms, count = state.terms, state.terms.n_own
    reach = np.array([[_reach(state, coordinate, side) for coordinate in range(count)] for side in (-1, 1)])
    blocks, is_linked = [], np.zeros(count, dtype=bool)
    for coordinate, (down, up) in enumerate(reach.T):
        offsets = np.array([[down], [up]]) if terms.is_integer[coordinate] else np.array([[down], [up]]) / 4
        changed = (
            state.terms_at(np.array([coordinate]), state.position[coordinate] + offsets) != state.values
        ).any(axis=0)
        is_linked[coordinate] = changed[1:].any()
        touched = [
            own.unpack(changed[at]).hyper.any(axis=1)
            for own, at in zip(terms.likelihoods, terms.slices, strict=True)
        ]
        blocks.append(
            tuple(
                (part, int(component))
                for part, own in enumerate(touched)
                for component in np.flatnonzero(own)
            )
        )
    return Survey(state.position[:count] + reach.mean(axis=0), (reach[1] - reach[0]) / 3, blocks, is_linked)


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
            size = min(size, n * runs.n_neighbours, max(1500, runs.n_neighbours))
            searching = 3e-4 * n + 4e-9 * size**2 + 1e-11 * size**3
        seconds += len(runs.components) * (searching + n * (size + n) * (5e-9 + 3e-11 * size))
        seconds += (
            1e-11 * rows**3 + 1e-9 * rows**2 * (5 + projection.n_latents) + 1e-8 * projection.table_size
        )
    return seconds
