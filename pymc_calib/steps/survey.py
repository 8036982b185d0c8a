"""What each coordinate touches and how far its prior reaches, found by trying."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from pymc_calib.steps.likelihood import Role
from pymc_calib.steps.target import State

# A likelihood's position in the model, and one of its components.
type BlockName = tuple[int, int]

_DROP = 2.0  # A normal's log density has fallen this far at two sds.
_SCAN, _LOWEST_PEAK = logit(np.linspace(0, 1, 502)[1:-1]), 30.0
_MOST_DOUBLINGS = 40  # Covers scales from 1e-12 to 1e12.


class Survey(NamedTuple):
    """For each of the sampler's coordinates: a rough centre and sd of its prior, its blocks, and its role."""

    centres: np.ndarray
    scales: np.ndarray
    blocks: list[tuple[BlockName, ...]]
    roles: np.ndarray
    integer: np.ndarray

    @property
    def is_cheap(self) -> np.ndarray:
        """Whether each coordinate touches no block, and so moves without a factorisation."""
        return np.array([not blocks for blocks in self.blocks])

    @property
    def smooth(self) -> np.ndarray:
        """The cheap coordinates that are continuous."""
        return np.flatnonzero(self.is_cheap & ~self.integer)


def survey(state: State) -> Survey:
    target, count = state.target, state.target.n_own

    def fall(coordinate: int, offset: float) -> float:
        values = state.position[None, [coordinate]] + offset
        return state.values[0] - state.values_many(np.array([coordinate]), values)[0, 0]

    reaches = np.array([[reach(partial(fall, index), side) for index in range(count)] for side in (-1, 1)])
    blocks, roles = [], []
    for coordinate, ends in enumerate(reaches.T):
        values = state.position[coordinate] + ends[:, None] / (1 if target.integer[coordinate] else 4)
        changed = (state.values_many(np.array([coordinate]), values) != state.values).any(axis=0)
        touched = [part.touched_by(changed[at]) for part, at in zip(state.parts, target.slices, strict=True)]
        blocks.append(tuple((part, block) for part, (own, _) in enumerate(touched) for block in own))
        roles.append(max((role for _, role in touched), default=Role.UNSEEN))
    # Trying finds one mode of a prior, and only the width across a ridge. An earlier posterior says how far it extends.
    for variable, span in zip(target.own, target.spans, strict=False):
        if (extent := getattr(variable.tag, "extent", None)) is not None:
            reaches[:, span] = extent[:, None] - state.position[span]
    for coordinate in np.flatnonzero(target.is_bounded[:count]).tolist() if not target.simulators else ():
        if not blocks[coordinate] and len(peaks := _peaks(state, coordinate)) > 1:
            ends = np.append(peaks - state.position[coordinate], reaches[:, coordinate])
            reaches[:, coordinate] = ends.min(), ends.max()
    centres = state.position[:count] + reaches.mean(axis=0)
    return Survey(centres, (reaches[1] - reaches[0]) / 3, blocks, np.array(roles), target.integer[:count])


def _peaks(state: State, coordinate: int) -> np.ndarray:
    """Return the modes of a bounded coordinate's prior. Trying outwards stops at the first valley."""
    logp = np.nan_to_num(state.values_many(np.array([coordinate]), _SCAN[:, None])[:, 0], nan=-math.inf)
    is_peak = (logp[1:-1] > np.maximum(logp[:-2], logp[2:])) & (logp[1:-1] > logp.max() - _LOWEST_PEAK)
    return _SCAN[1:-1][is_peak]


def reach(fall: Callable[[float], float], side: int) -> float:
    """Return about the farthest offset, to one side, at which the ``fall`` of a log density is still small."""
    offset = float(side)
    is_growing = fall(offset) < _DROP
    for _ in range(2 * _MOST_DOUBLINGS):
        trial = offset * math.sqrt(2 if is_growing else 0.5)
        if (fall(trial) < _DROP) != is_growing:
            return offset if is_growing else trial
        offset = trial
    # A flat prior has no scale of its own.
    return 100.0 * side if is_growing else offset
