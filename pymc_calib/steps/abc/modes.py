"""Looking for a mode that a chain has missed, and weighing it against the chain's own.

The leads come from the searches, and from flipping a parameter's sign, the commonest symmetry. None of this touches
the chain's generator or its state.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from pymc_calib.models.abc.estimators import log_mean_exp
from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.metric import Metric
from pymc_calib.steps.abc.search import Leads, search_nearby
from pymc_calib.steps.memory import stored

MOST_MISSED = 0.05  # A lighter mode would not move the end of a 90% interval into it.
_N_WEIGHTS = 30  # Estimates that weigh a mode, to within a factor of about 2.
_N_OUTPOSTS = 8  # The furthest of the first cloud's best points. Another mode holds about half of those.
_MOST_MIRRORS = 2  # One that fits is enough to refuse.
_NEGLIGIBLE = 5.0  # A point this far below another, in log density, is seldom visited from it.
_VISITS_PER_COORDINATE = 5  # With fewer, their covariance is worse than the chain's metric.
_SDS_BEYOND_BULK = 1.5  # Beyond the square root of the dimension, which 98% of a normal's draws keep within.
# A chain that crosses so often, and spends this part of a region's weight there, weighs the region itself.
_FREE_CROSSINGS, _FAIR_STAY = 10, 1 / 3
ESTIMATES_TO_LOOK = 2 * _N_OUTPOSTS


def _on_side_of(position: np.ndarray, others: np.ndarray, own: Metric) -> np.ndarray:
    """Return whether each of the others is as near to a position as to the ``own`` centre, or nearer."""
    towards = own.whiten(position)
    return own.whiten(others) @ towards >= towards @ towards / 2


@dataclass(eq=False)
class Missed:
    """A region that warm-up did not reach from its ``own``, with its share of the ``weight`` of both.

    A slow chain can leave part of a single mode unvisited, so its later draws have the last word.
    """

    own: Metric = stored("own")
    centre: np.ndarray = stored("centre")
    weight: float = stored("weight")
    n_draws: int = stored("draws", default=0)
    n_inside: int = stored("inside", default=0)
    n_crossings: int = stored("crossings", default=0)

    def follow(self, position: np.ndarray) -> None:
        is_inside = bool(_on_side_of(self.centre, position, self.own))
        self.n_draws += 1
        self.n_inside += is_inside
        self.n_crossings += is_inside != self.n_crossings % 2

    @property
    def mass(self) -> float:
        """The weight, or 0 if the chain has come and gone freely."""
        has_stayed = self.n_inside >= _FAIR_STAY * self.weight * self.n_draws
        return 0.0 if has_stayed and self.n_crossings >= _FREE_CROSSINGS else self.weight


def _described(visited: np.ndarray, chain: Chain) -> Metric:
    """Return a normal approximation of the chain's mode. Its metric learns slowly, and may be far wider."""
    metric = chain.metric.recentred(visited)
    if len(visited) < _VISITS_PER_COORDINATE * chain.target.size:
        return metric
    # The metric counts as one more visit, for a direction in which none has moved.
    root = np.hstack([(visited - metric.centre).T, metric.scale]) / math.sqrt(len(visited))
    return Metric.from_root(metric.centre, root, chain.target.integer)


class Lookout:
    """Looks around from a chain that has ``visited`` some positions, and ends at its state."""

    def __init__(self, chain: Chain, visited: np.ndarray, rng: np.random.Generator) -> None:
        self._target, self._state, self._rng = chain.target, chain.state, rng
        self._visited = np.vstack([visited, chain.state.position])
        self._metric, self._own = chain.metric, _described(self._visited, chain)
        self._seeds = chain.target.fresh_seeds(rng)

    def missed(self, leads: Leads, most_rounds: int) -> Missed:
        """Return a mode beyond the chain's reach. Its weight is 0 if none is found."""
        heaviest = Missed(self._own, self._own.centre, 0.0)
        for mode in filter(self._is_apart, self._candidates(leads, most_rounds)):
            if (weight := float(expit(self._log_mass(mode) - self._own_mass))) > heaviest.weight:
                heaviest = Missed(self._own, mode.centre, weight)
            if heaviest.weight > MOST_MISSED:
                break
        return heaviest

    def _candidates(self, leads: Leads, most_rounds: int) -> Iterator[Metric]:
        """Yield normal approximations of what may be other modes, the cheapest first."""
        yield from leads.modes
        yield from self._mirrors()
        outpost = self._outpost(leads.promising)
        if outpost is not None and (found := search_nearby(self._target, outpost, most_rounds, self._rng)):
            yield found.metric

    def _mirrors(self) -> list[Metric]:
        """Flip each coordinate, and then all, and keep the images that fit about as well as the chain."""
        target, own, images = self._target, self._own, []
        flips = np.unique(np.vstack([np.eye(target.size), np.ones(target.size)]) * ~target.integer, axis=0)
        for signs in 1 - 2 * flips:
            image = signs * self._state.position
            evaluation = target.evaluate(image) if self._is_unvisited(signs * own.centre) else None
            # The simulator is not called where the prior has no weight.
            if evaluation and evaluation.log_density > self._state.log_density - _NEGLIGIBLE:
                images.append((self._height(image), signs))
        return [
            Metric(signs * own.centre, signs[:, None] * own.scale, own.inverse * signs)
            for height, signs in sorted(images, key=lambda image: -image[0])[:_MOST_MIRRORS]
            if height >= self._own_height - _NEGLIGIBLE
        ]

    def _outpost(self, promising: np.ndarray) -> np.ndarray | None:
        """Return the highest of the distant promising points that a valley parts from the chain."""
        distant = sorted(
            filter(self._is_unvisited, promising), key=lambda each: -np.sum(self._own.whiten(each) ** 2)
        )
        best, highest = None, -math.inf
        for position in distant[:_N_OUTPOSTS]:
            if (height := self._height(position)) > highest and self._has_valley_to(position, height):
                best, highest = position, height
        return best

    def _is_apart(self, mode: Metric) -> bool:
        """The chain's metric may still be as wide as a cloud that straddled two modes, so a valley counts too."""
        if not self._is_unvisited(mode.centre):
            return False
        # A chain that has seen only a corner of its mode lies within a search's view of the whole.
        if np.linalg.norm(mode.whiten(self._own.centre)) < math.sqrt(self._target.size) + _SDS_BEYOND_BULK:
            return False
        twin = mode.centre + mode.stretch(self._own.whiten(self._state.position))
        return self._metric.excludes(mode.centre) or self._has_valley_to(twin, self._height(twin))

    def _is_unvisited(self, position: np.ndarray) -> bool:
        return not _on_side_of(position, self._visited, self._own).any()

    def _has_valley_to(self, position: np.ndarray, height: float) -> bool:
        halfway = (position + self._state.position) / 2
        return self._height(halfway) < min(height, self._own_height) - _NEGLIGIBLE

    def _height(self, position: np.ndarray, seeds: list[np.ndarray] | None = None) -> float:
        state = self._target.state_at(self._target.rounded(position), seeds or self._seeds)
        return state.log_posterior if state else -math.inf

    @cached_property
    def _own_height(self) -> float:
        return self._height(self._state.position)

    @cached_property
    def _draws(self) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        """Standard points and their seeds, which all modes share so that their errors cancel.

        With the chain's own state among them, bad luck cannot make its mode look light.
        """
        points = self._rng.standard_normal((_N_WEIGHTS - 1, self._target.size))
        own = self._own.whiten(self._state.position), self._state.seeds
        return [own, *((u, self._target.fresh_seeds(self._rng)) for u in points)]

    @cached_property
    def _own_mass(self) -> float:
        return self._log_mass(self._own)

    def _log_mass(self, mode: Metric) -> float:
        """Return the log of the mass on a mode's side, up to a constant, by importance sampling."""
        weights = np.full(_N_WEIGHTS, -math.inf)
        for row, (u, seeds) in enumerate(self._draws):
            position = mode.centre + mode.stretch(u)
            if _on_side_of(mode.centre, position, self._own):
                weights[row] = self._height(position, seeds) + u @ u / 2
        return log_mean_exp(weights) + np.linalg.slogdet(mode.scale)[1]
