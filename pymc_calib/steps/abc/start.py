"""Where a chain starts. One search finds one mode, so a second sets out from elsewhere."""

import math
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from pymc.exceptions import SamplingError
from scipy.special import expit

from pymc_calib.steps.abc.frame import Frame
from pymc_calib.steps.abc.search import search
from pymc_calib.steps.abc.target import State, Target

_STARTS_COMPARED = 10
_MOST_STARTS_TRIED = 200
# A mode this far below another, in both log height and log mass, does not matter.
_NEGLIGIBLE = 5.0


class Start(NamedTuple):
    """``rival`` is another position that fits about as well, if one was found."""

    frame: Frame
    state: State
    rival: np.ndarray | None = None

    @property
    def log_mass(self) -> float:
        return self.state.log_posterior + np.linalg.slogdet(self.frame.scale)[1]

    def dwarfs(self, other: "Start") -> bool:
        lead = min(self.state.log_posterior - other.state.log_posterior, self.log_mass - other.log_mass)
        return lead > _NEGLIGIBLE


def find_start(
    target: Target, position: np.ndarray, root: np.ndarray | None, rng: np.random.Generator, *, tune: bool
) -> Start:
    """Search for the posterior, unless the user gave the ``root`` of its covariance."""
    if root is not None:
        frame = Frame.from_root(position, root, target.integer)
        return Start(frame, _required(target, _best_state(target, [position], 1, rng)))
    found = search(target, position, rng)
    state = _best_state(target, [position, *found.candidates], _STARTS_COMPARED if tune else 1, rng)
    first = Start(found.frame, _required(target, state))
    if not tune:
        return first
    is_chosen = target.is_chosen_start(position)
    if not is_chosen:
        position = max(
            found.promising,
            key=lambda each: first.frame.squared_distance(each, first.state.position),
            default=position,
        )
    second = _search_nearby(target, position, rng)
    if second is None:
        return first
    if second.frame.excludes(first.state.position) and not first.frame.excludes(second.state.position):
        # The first cloud straddles two modes, and fits neither.
        first = _search_nearby(target, first.state.position, rng) or first
    return _choose(first, second, is_chosen, rng)


def _search_nearby(target: Target, position: np.ndarray, rng: np.random.Generator) -> Start | None:
    found = search(target, position, rng, nearby=True)
    state = _best_state(target, [position, *found.candidates], _STARTS_COMPARED, rng)
    return Start(found.frame, state) if state else None


def _choose(first: Start, second: Start, prefer_second: bool, rng: np.random.Generator) -> Start:
    if first.dwarfs(second):
        return first
    if second.dwarfs(first):
        return second
    if not prefer_second and first.frame.excludes(second.state.position):
        prefer_second = rng.random() < expit(second.log_mass - first.log_mass)
    chosen, other = (second, first) if prefer_second else (first, second)
    return chosen._replace(rival=other.state.position)


def _best_state(
    target: Target, positions: list[np.ndarray], n_compared: int, rng: np.random.Generator
) -> State | None:
    """Return the best of the first few positions, going on until one has a density."""
    found = []
    for count, position in enumerate(islice(cycle(positions), _MOST_STARTS_TRIED), start=1):
        state = target.state_at(position, target.fresh_seeds(rng))
        if state and math.isfinite(state.log_posterior):
            found.append(state)
        if found and count >= min(n_compared, len(positions)):
            return max(found, key=lambda state: state.log_posterior)
    return None


def _required(target: Target, state: State | None) -> State:
    if state is None:
        raise SamplingError(
            f"No starting point with a positive estimate of the posterior was found, in {target.calls} "
            f"simulations, of which {target.failures} failed. Give `initvals` at which the prior is "
            "finite and the simulator succeeds. If it does, raise epsilon or n_simulations: a ball must catch "
            "some runs, and a statistic that is constant, or that others determine, needs a positive epsilon."
        )
    return state
