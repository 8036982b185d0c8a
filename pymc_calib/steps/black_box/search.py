"""The search for the posterior's modes: rounds of climbs and, where those do not agree, a tempered population."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pymc_calib.steps import population
from pymc_calib.steps.black_box.block import Block, Runs
from pymc_calib.steps.black_box.climbs import NEGLIGIBLE, Peak, climb_from, measured
from pymc_calib.steps.black_box.guide import Guide
from pymc_calib.steps.black_box.surprise import most_surprising
from pymc_calib.steps.black_box.target import BlackBoxTarget
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import Mixture

# Each climb of a round starts at the best of so many scouts. A lone scout is instead the one, of several, that is
# farthest from all earlier starts and modes: it reaches basins that begin low.
_GROUPS, _CHOICES = (8, 1, 16, 1, 4, 1, 8, 1), 6
# A sweep puts, in place of the groups, the most surprising of so many scouts for each input. A basin that holds a
# hundredth of the prior then seldom goes without one.
_SWEPT_PER_INPUT, _MOST_SWEPT = 70, 600
_FEWEST_CLIMBS, _MOST_CLIMBS = 16, 96
_FEWEST_POINTS = 500  # In few dimensions climbs are cheap, so more are made, up to twice the fewest.
# A further mode with as wide a basin as those that were found is then missed about once in a hundred searches.
_HITS_PER_MODE = 7
_AGREEING = 3  # With fewer climbs at the best peak, the surface is too rough or rugged for them.
_PATIENCE = 40  # Climbs without that agreement, after which no more are tried.
_COARSE = 64.0  # How much wider the differences are on a rough surface.
_FLAT, _CLIFF = (
    0.4,
    8.0,
)  # An sd in the prior's; and a fall in log density over it, where a normal's is a half.
_MOST_MODES = 32
_MOST_TEMPERED_POINTS = 40_000
SEARCH_CUT_SHORT = (
    "`max_calls` cut the search for modes short, so the posterior may have others, whatever R-hat says. "
    "Raise `max_calls` to complete it."
)
ITERATIONS_PER_CLIMB = 12  # Typical.


@dataclass(eq=False)
class Search:
    """``best`` is the best scout. ``was_cut`` says that the search would have gone on, given more calls.

    ``n_swept`` is the number of modes that were known before the last sweep. Another follows if there are more.
    """

    starts: np.ndarray = stored("starts")
    peaks: list[Peak] = stored("peaks", default_factory=list)
    best: Runs | None = stored("best", default=None)
    n_climbs: int = stored("n_climbs", default=0)
    n_swept: int = stored("n_swept", default=0)
    was_cut: bool = stored("was_cut", default=False)

    @property
    def modes(self) -> list[Peak]:
        return [peak for peak in self.peaks if peak.log_mass > self.peaks[0].log_mass - NEGLIGIBLE][
            :_MOST_MODES
        ]

    @property
    def agrees(self) -> bool:
        return any(
            peak.hits >= _AGREEING and peak.log_mass > self.peaks[0].log_mass - 3 for peak in self.peaks
        )

    def advance(
        self, target: BlackBoxTarget, block: Block, most_points: float, rng: np.random.Generator
    ) -> bool:
        """Make one round of climbs, and return whether that was the last."""
        affordable = (most_points - block.n_points) / (ITERATIONS_PER_CLIMB * (1 + block.size))
        groups = _GROUPS[: int(np.clip(affordable, 2, len(_GROUPS)))]
        n_climbs, n_swept = len(groups), self._sweep_size(block, most_points)
        if n_swept:
            groups, self.n_swept = (1,) * (n_climbs // 2), len(self.modes)
        scouts = block.run(target, self._scouts(target, block, groups, rng))
        heights, firsts = scouts.heights, np.cumsum([0, *groups])
        starts = scouts[[first + heights[first:last].argmax() for first, last in pairwise(firsts)]]
        if n_swept:
            starts += self._sweep(target, block, n_swept, n_climbs - len(groups), rng)
        self.starts = np.vstack([self.starts, starts.rows])
        if heights.max() > (-math.inf if self.best is None else self.best.logp[0]):
            self.best = scouts[[int(heights.argmax())]]
        is_rough = self.n_climbs % (2 * len(_GROUPS)) >= len(_GROUPS) and all(
            peak.hits == 1 for peak in self.peaks
        )
        coarseness = _COARSE if is_rough else 1.0
        climb_from(
            starts[starts.heights > -math.inf],
            target,
            block,
            self.peaks,
            coarseness=coarseness,
            most_points=most_points,
        )
        self.n_climbs += n_climbs
        if self._is_complete(block) and not self._sweep_size(block, most_points):
            return True
        self.was_cut = block.n_points >= most_points
        return self.was_cut

    def _sweep_size(self, block: Block, most_points: float) -> int:
        """Return how many scouts a sweep would send now: none if it is not due, or cannot be afforded."""
        size = int(block.is_costly[block.coordinates].sum())
        count = int(min(_SWEPT_PER_INPUT * size, _MOST_SWEPT, (most_points - block.n_points) / 2))
        is_due = self.agrees and self.n_swept < len(self.modes) <= len(_GROUPS) and block.is_smooth.all()
        return count if is_due and count >= 10 * size else 0

    def _sweep(
        self, target: BlackBoxTarget, block: Block, count: int, n_chosen: int, rng: np.random.Generator
    ) -> Runs:
        """The noise and the like are held, so that only the simulator's inputs change a scout's height."""
        is_costly = block.is_costly[block.coordinates]
        rows = np.where(is_costly, block.scouts(target, count, rng), self.peaks[0].centre)
        return most_surprising(block.run(target, rows), int(is_costly.sum()), n_chosen)

    def _scouts(
        self, target: BlackBoxTarget, block: Block, groups: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        sizes = [_CHOICES if size == 1 else size for size in groups]
        chosen = np.split(block.scouts(target, sum(sizes), rng), np.cumsum(sizes)[:-1])
        seen = np.vstack(
            [self.starts, block.anchor[block.coordinates], *(peak.centre for peak in self.modes)]
        )
        for at in np.flatnonzero(np.equal(groups, 1)):
            gaps = (chosen[at][:, None] - seen) / block.scales
            chosen[at] = chosen[at][[np.vecdot(gaps, gaps).min(axis=1).argmax()]]
            seen = np.vstack([seen, chosen[at]])
        if not self.n_climbs:  # The chain's own start, which may be the user's.
            chosen[1] = block.anchor[None, block.coordinates]
        return np.vstack(chosen)

    def _is_complete(self, block: Block) -> bool:
        has_integers = not block.is_smooth.all()
        if self.n_climbs >= _MOST_CLIMBS or self.best is None:
            return self.n_climbs >= _MOST_CLIMBS
        if self.n_climbs < _FEWEST_CLIMBS * (1 + (block.n_points < _FEWEST_POINTS)):
            return False
        if has_integers or not self.agrees:
            return has_integers or self.n_climbs >= _PATIENCE
        return sum(peak.hits for peak in self.modes) >= _HITS_PER_MODE * len(self.modes) * min(
            len(self.modes), 2
        )

    def conclude(
        self, target: BlackBoxTarget, block: Block, most_points: float, rng: np.random.Generator
    ) -> tuple[Guide, np.ndarray]:
        """Return the first guide, and some rows that have a density. There must be a ``best``."""
        assert self.best is not None
        if self.agrees and len(self.modes) * block.size**2 < 2 * (most_points - block.n_points):
            self.peaks = sorted(
                (measured(peak, target, block) for peak in self.modes), key=lambda peak: -peak.log_mass
            )
        parts = [_part(peak) for peak in self.modes] or [
            Mixture.single(self.best.rows[0], np.diag(block.scales**2))
        ]
        masses = np.exp([peak.log_mass - self.peaks[0].log_mass for peak in self.modes] or [0.0])
        rows = np.vstack([self.best.rows, *(peak.centre for peak in self.modes)])
        is_rough = not self.agrees or not block.is_smooth.all() or _has_cliffs(self.peaks[0], target, block)
        if is_rough and (
            tempered := self._temper(target, block, rows[min(1, len(rows) - 1)], most_points, rng)
        ):
            rows, mixture, level = tempered
            missed = [
                part
                for peak, part in zip(self.modes, parts, strict=False)
                if peak.logp - mixture.log_density(peak.centre[None])[0] > level + 3
            ][: len(_GROUPS)]
            pieces = zip(mixture.centres, mixture.factors, strict=True)
            parts = [Mixture(np.ones(1), centre[None], factor[None]) for centre, factor in pieces] + missed
            masses = np.append(mixture.weights, [0.1] * len(missed))
        shares = np.sqrt(masses) / np.sqrt(masses).sum()  # Flattened, since the masses are rough.
        return Guide.of(parts, shares), rows

    def _temper(
        self,
        target: BlackBoxTarget,
        block: Block,
        start: np.ndarray,
        most_points: float,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Mixture, float] | None:
        """Return the population, its mixture, and their typical log ratio; None if it is too dear."""
        left = min(most_points - block.n_points, _MOST_TEMPERED_POINTS)
        each = (
            10 * math.sqrt(block.size) * (2 + block.size / 3)
        )  # Stages times moves, with the climbers' part.
        if (count := int(min(60 + 20 * block.size, left / each))) < 20 + 5 * block.size:
            self.was_cut |= left < _MOST_TEMPERED_POINTS
            return None
        last = min(most_points, block.n_points + 2 * left)

        def heights(rows: np.ndarray) -> np.ndarray:
            if block.n_points + len(rows) > last:
                raise _TooDearError
            return block.run(target, rows).heights

        try:
            rows, mixture, _ = population.search(heights, block.reference, start, count, 1, rng)
            some = rows[:: len(rows) // 20]
            return rows, mixture, float(np.median(heights(some) - mixture.log_density(some)))
        except _TooDearError:
            self.was_cut |= last == most_points
            return None


class _TooDearError(Exception):
    pass


def _has_cliffs(peak: Peak, target: BlackBoxTarget, block: Block) -> bool:
    """Whether an input that looked flat from the top is not, as when it moves the outputs only in jumps."""
    sds = peak.precision.diagonal() ** -0.5
    steps = np.diag(sds)[(sds > _FLAT * block.scales) & block.is_costly[block.coordinates]]
    if not len(steps):
        return False
    heights = block.run(target, peak.centre + np.vstack([steps, -steps])).heights
    return bool((heights[heights > -math.inf] < peak.logp - _CLIFF).any())


def _part(peak: Peak) -> Mixture:
    sds = peak.precision.diagonal() ** -0.5
    correlation = np.linalg.inv(sds[:, None] * peak.precision * sds + 1e-12 * np.eye(len(sds)))
    return Mixture.single(peak.centre, sds[:, None] * (correlation + correlation.T) / 2 * sds)
