"""Rounds that fit the guide to the posterior, from the modes that the search found.

A population of walkers spreads over the posterior, and each mode's mixture is fitted to where they go. They move
on the surrogate, at no call, if new runs bear it out; and otherwise on the true density.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_calib.steps.black_box.block import Block, Runs
from pymc_calib.steps.black_box.guide import Guide
from pymc_calib.steps.black_box.surrogate import GOOD_ERROR, WORST_ERROR, Fit, fit_polynomial, typical_error
from pymc_calib.steps.black_box.target import BlackBoxTarget
from pymc_calib.steps.black_box.warps import WarpedMixture, best_warps
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import fit_mixture
from pymc_calib.steps.population import resampled
from pymc_calib.steps.warm_up import extended

type LogDensities = Callable[[np.ndarray], np.ndarray]

_MOST_OUTPUTS = 2000  # With more, a surrogate would cost more than most such simulators' calls are worth.
_MOST_RUNS = 1500  # Three for each term of the largest polynomial.
_USEFUL_ERROR = 0.8  # In log density. A worse surrogate loses more proposals than it saves.
_MOST_FAILED_SHARE = 0.2  # A surrogate knows nothing of failures, and is dropped if it leads to more.
_GOOD_ACCEPTANCE = 0.55  # Of fresh draws from the mixture. A few tries for each call then reach nearly 1.
_EVEN_SHARE = 0.1  # Of the proposals, spread evenly over the modes that walkers visit.
_FIRST_SHARE = (
    0.08  # Spread as the search first had them, so that a mode which walkers have left is still offered.
)
_MOST_UNSEEN_SHARE = 0.02
_KEPT_SHARE, _FITS_KEPT = 0.45, 3
_MOST_GUIDED_ROUNDS = 8
_SHUFFLES = (
    32  # In a round on the surrogate, divided by the dimension: long ridges are a trouble of few dimensions.
)
_POOL = 32  # Draws for each walker, divided by the dimension. In few dimensions they reach beyond a ridge's bends.
# The walkers still spread if their sd grows by this factor in a round, or if this share stands where the mixture
# is many times too thin.
_GROWTH, _STRAYS, _TOO_THIN = 1.1, 0.01, 8.0
_COMPONENTS = (
    48  # The most for all modes, divided by the dimension. More would take longer to fit than they save.
)


def runs_per_round(size: int) -> int:
    """Return about enough runs for a quadratic, or for a good part of one in many dimensions."""
    return min(25 + (size + 1) * (size + 2) * 3 // 4, 300)


@dataclass(eq=False)
class Learning:
    """``walkers`` have the true log densities ``heights``, and ``visited`` is where they have been.

    ``acceptances`` holds each round's share of fresh proposals that were accepted. ``n_doubts`` counts the rounds
    that must still pass with no spreading: a curved ridge's end can hide from one.
    """

    guide: Guide = stored("guide")
    walkers: np.ndarray = stored("walkers")
    heights: np.ndarray = stored("heights")
    visited: np.ndarray = stored("visited")
    runs: Runs | None = stored("runs")
    step: float = stored("step", default=0.5)
    acceptances: list[float] = stored("acceptances", default_factory=list)
    n_doubts: int = stored("n_doubts", default=0)
    n_guided: int = stored("n_guided", default=0)

    @classmethod
    def start(
        cls, target: BlackBoxTarget, block: Block, guide: Guide, known: np.ndarray, rng: np.random.Generator
    ) -> "Learning":
        """Run draws from the first guide, with some ``known`` rows that have a density, and make walkers of them."""
        count = _count(block, guide)
        known = known[:: 1 + len(known) // count]
        runs = block.run(target, np.vstack([known, guide.mixture.draw(count, rng)]))
        chosen = _promising(runs.heights - guide.mixture.log_density(runs.rows), 30 + 10 * block.size, rng)
        uses_surrogate = block.is_whole and target.n_outputs <= _MOST_OUTPUTS
        return cls(
            guide, runs.rows[chosen], runs.logp[chosen], runs.rows[:0], runs if uses_surrogate else None
        )

    def advance(self, target: BlackBoxTarget, block: Block, rng: np.random.Generator) -> bool:
        """Make one round, and return whether the guide is as good as it will get."""
        guide, error = self._with_surrogate(target, block)
        if (
            guide.polynomials
            and (checked := self._follow_surrogate(target, block, guide, rng)) < _USEFUL_ERROR
        ):
            self.n_guided += 1
            has_settled = self.acceptances[-1] > _GOOD_ACCEPTANCE or self._has_stalled(2)
            return (
                has_settled and not self.n_doubts and max(error, checked) < 3 * GOOD_ERROR
            ) or self.n_guided >= _MOST_GUIDED_ROUNDS
        self._follow_truth(target, block, rng)
        n_rounds = len(self.acceptances)
        is_good = n_rounds >= 3 and min(self.acceptances[-2:]) > _GOOD_ACCEPTANCE
        return (
            is_good
            or (n_rounds >= 6 + block.size // 2 and self._has_stalled(4))
            or n_rounds >= 15 + block.size
        )

    def _has_stalled(self, n_rounds: int) -> bool:
        earlier, recent = self.acceptances[:-n_rounds], self.acceptances[-n_rounds:]
        return bool(earlier) and max(recent) < 1.15 * max(earlier)

    def conclude(self, target: BlackBoxTarget, block: Block) -> Guide:
        """Return the guide, with a surrogate of all the runs if the last round bore one out."""
        if not self.guide.polynomials:
            return self.guide
        return replace(
            self.guide,
            polynomials=self._with_surrogate(target, block)[0].polynomials or self.guide.polynomials,
        )

    def _run(self, target: BlackBoxTarget, block: Block, rows: np.ndarray) -> Runs:
        runs = block.run(target, rows)
        self.runs = None if self.runs is None else (self.runs + runs)[-_MOST_RUNS:]
        return runs

    def _with_surrogate(self, target: BlackBoxTarget, block: Block) -> tuple[Guide, float]:
        """Return the guide with a polynomial for each mode, if they are of use, and their error."""
        if self.runs is None:
            return replace(self.guide, polynomials=[]), WORST_ERROR
        runs = self.runs[np.isfinite(self.runs.logp) & np.isfinite(self.runs.inputs).all(axis=1)]
        modes, fits = self.guide.modes_of(runs.rows), []
        for mode in range(len(self.guide.parts)):
            own = runs[modes == mode]
            fits.append(
                fit_polynomial(own, partial(_logp_given, target, block, own)) if len(own) > 3 else Fit()
            )
        error = float(self.guide.shares @ [fit.error for fit in fits])
        polynomials = [fit.polynomial if fit.error < 2 * _USEFUL_ERROR else None for fit in fits]
        # Walkers on the surrogate would leave a mode that has none, and it would lose its proposals.
        is_of_use = self.guide.shares @ [each is None for each in polynomials] < _MOST_UNSEEN_SHARE
        return replace(self.guide, polynomials=polynomials if is_of_use else []), error

    def _follow_surrogate(
        self, target: BlackBoxTarget, block: Block, guide: Guide, rng: np.random.Generator
    ) -> float:
        """Fit the mixtures to the surrogate, and return its error in new runs. Keep nothing else if that is large."""

        def heights(rows: np.ndarray) -> np.ndarray:
            return np.fmax(guide.guessed(target, block, rows), -math.inf)

        n_walkers, pool = 200 + 30 * block.size, guide.widened
        rows = pool.draw(n_walkers * max(_POOL // block.size, 2), rng)
        guessed = heights(rows)
        if not np.isfinite(guessed).any():
            return WORST_ERROR
        chosen = _promising(guessed - pool.log_density(rows), n_walkers, rng)
        walk = _Walk(guide.mixture, rows[chosen], guessed[chosen], self.step)
        acceptance, visited = walk.leap(heights, rng), [walk.rows.copy()]
        # A guide that had to be mended may also stop short of a ridge's ends, which only many small moves reach.
        is_good = acceptance > _GOOD_ACCEPTANCE and not self.acceptances and walk.strays() <= _STRAYS
        for _ in range(0 if is_good else max(_SHUFFLES // block.size, 2 if acceptance > 0.1 else 6)):
            walk.shuffle(heights, rng)
            visited.append(walk.rows.copy())
        fitted = refitted(
            guide,
            np.stack(visited[:: -1 - len(visited) // 4], axis=1).reshape(-1, block.size),
            block,
            rng,
            is_good=is_good,
        )
        half = _count(block, guide) // 2
        tested = rng.choice(n_walkers, min(half, n_walkers), replace=False)
        runs = self._run(target, block, np.vstack([walk.rows[tested], fitted.mixture.draw(half, rng)]))[
            : len(tested)
        ]
        has_worked = ~np.isnan(runs.logp)
        if has_worked.mean() < 1 - _MOST_FAILED_SHARE:
            self.runs = None
            return WORST_ERROR
        if (error := typical_error((runs.logp - walk.heights[tested])[has_worked])) < _USEFUL_ERROR:
            level = float(np.median(walk.heights - fitted.mixture.log_density(walk.rows)))
            self.guide, self.step = replace(fitted, level=level), walk.step
            chosen = rng.choice(np.isfinite(runs.logp).nonzero()[0], len(self.walkers))
            self.walkers, self.heights, self.visited = runs.rows[chosen], runs.logp[chosen], walk.rows
            self.acceptances.append(acceptance)
            has_grown = (walk.rows.std(axis=0) > _GROWTH * rows[chosen].std(axis=0)).any()
            is_curved = sum(len(part.weights) for part in fitted.parts) > 1
            is_spreading = not is_good and (has_grown or (is_curved and walk.strays() > _STRAYS))
            self.n_doubts = 1 + is_curved if is_spreading else max(self.n_doubts - 1, 0)
        return error

    def _follow_truth(self, target: BlackBoxTarget, block: Block, rng: np.random.Generator) -> None:
        def heights(rows: np.ndarray) -> np.ndarray:
            return self._run(target, block, rows).heights

        walk = _Walk(self.guide.mixture, self.walkers.copy(), self.heights.copy(), self.step)
        self.acceptances.append(walk.leap(heights, rng))
        visited = self.visited[len(self.visited) // 4 :]  # The earliest remember where the walkers began.
        for _ in range(1 if self.acceptances[-1] > 0.3 else 3):
            walk.shuffle(heights, rng)
            visited = extended(visited, walk.rows)
        self.walkers, self.heights, self.step, self.visited = walk.rows, walk.heights, walk.step, visited
        # Each walker's visits are put side by side, so that a fit is judged on other walkers.
        order = np.argsort(np.arange(-len(visited), 0) % len(walk.rows), kind="stable")
        self.guide = refitted(replace(self.guide, polynomials=[]), visited[order], block, rng)


def refitted(
    guide: Guide, rows: np.ndarray, block: Block, rng: np.random.Generator, *, is_good: bool = False
) -> Guide:
    """Fit each mode's share to draws of the posterior, and its mixture: with one component if the guide ``is_good``."""
    modes, parts, spans = guide.modes_of(rows), [*guide.parts], [*guide.spans]
    counts = np.bincount(modes, minlength=len(parts))
    for mode in counts.nonzero()[0]:
        own = rows[modes == mode]
        # A few distinct points would make a mode too thin to leave or enter.
        if len(np.unique(own[:, 0])) >= 10 + block.size * (block.size if is_good else 3):
            most = 1 if is_good else int(np.clip(_COMPONENTS / block.size * len(own) / len(rows), 1, 16))
            variances = spans[mode].local_covariance().diagonal()
            warps, warped = best_warps(own, parts[mode].log_parts(own).argmax(axis=0), block.is_smooth)
            part = WarpedMixture.of(fit_mixture(warped, variances, rng, most), warps)
            if (
                len(part.weights) > 1
            ):  # Such a fit leaves thin spots by chance, and seldom where the last ones did.
                both = WarpedMixture.union(
                    [part.scaled_to_one(rng), parts[mode]], [1 - _KEPT_SHARE, _KEPT_SHARE]
                )
                part = both.first(_FITS_KEPT * max(len(part.weights), most // 2))
            parts[mode] = part.scaled_to_one(rng)
            spans[mode] = WarpedMixture.of(fit_mixture(own, variances, rng, 1))
    is_visited = counts > 0
    shares = (1 - _EVEN_SHARE) * counts / len(rows) + _EVEN_SHARE * is_visited / is_visited.sum()
    shares += _FIRST_SHARE * guide.cells.weights
    return replace(guide, parts=parts, spans=spans, shares=shares / shares.sum())


@dataclass
class _Walk:
    """Walkers that make Metropolis-Hastings moves in step, with proposals that are reversible for the mixture."""

    mixture: WarpedMixture
    rows: np.ndarray
    heights: np.ndarray
    step: float

    def leap(self, log_densities: LogDensities, rng: np.random.Generator) -> float:
        return self._offer(self.mixture.draw(len(self.rows), rng), log_densities, rng)

    def shuffle(self, log_densities: LogDensities, rng: np.random.Generator) -> None:
        steps = np.minimum(self.step * np.exp(rng.uniform(-1, 1, len(self.rows))), 1.0)
        acceptance = self._offer(self.mixture.perturb(self.rows, steps, rng), log_densities, rng)
        self.step = min(self.step * math.exp(3 * (acceptance - 0.35)), 0.6)

    def strays(self) -> float:
        """Return the share of walkers at which the mixture is far thinner than it is at most of the others."""
        weights = self.heights - self.mixture.log_density(self.rows)
        return float(np.mean(weights > np.quantile(weights, 0.75) + math.log(_TOO_THIN)))

    def _offer(self, rows: np.ndarray, log_densities: LogDensities, rng: np.random.Generator) -> float:
        heights, is_inside = np.full(len(rows), -math.inf), np.isfinite(rows.sum(axis=1))
        if is_inside.any():
            heights[is_inside] = log_densities(rows[is_inside])
        gain = heights - self.mixture.log_density(rows) - self.heights + self.mixture.log_density(self.rows)
        moved = gain > -rng.exponential(size=len(rows))
        self.rows[moved], self.heights[moved] = rows[moved], heights[moved]
        return float(moved.mean())


def _count(block: Block, guide: Guide) -> int:
    """Return the runs of a round, which grow with the number of modes that have a fair share."""
    return round(runs_per_round(block.size) * min(1 / (guide.shares @ guide.shares), 8))


def _promising(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Resample, with the largest weights cut down so that a few points do not become all the walkers."""
    ranked = np.sort(log_weights[np.isfinite(log_weights)])
    return resampled(np.minimum(log_weights, ranked[-math.isqrt(len(ranked))]), count, rng)


def _logp_given(target: BlackBoxTarget, block: Block, runs: Runs, outputs: np.ndarray) -> np.ndarray:
    return block.guessed(target, runs.rows, lambda at, _: outputs[at])
