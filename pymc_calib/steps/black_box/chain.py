"""The chain itself. Whatever the guide gets wrong, each move leaves the exact posterior invariant.

The guide defines a density g = mixture times weight, which costs no call. A move is first judged on g, and only then
is the simulator called, and the move judged on posterior / g: delayed acceptance (Christen and Fox, 2005).
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_calib.steps.black_box.block import Block, Runs
from pymc_calib.steps.black_box.guide import Guide
from pymc_calib.steps.black_box.target import BlackBoxTarget, Site
from pymc_calib.steps.memory import stored
from pymc_calib.steps.moves.base import accepts
from pymc_calib.steps.moves.scalar import integer_walk, metropolis_move, two_humped_walk
from pymc_calib.steps.one_at_a_time import TWO_HUMPED_ACCEPTANCE, Widths

_JUMPS_PER_CHUNK = 96  # Shares NumPy's cost among many jumps.
# Jumps are run in batches, ahead of their first test, if the simulator gains from that, or if nearly all pass it.
# A chain's last batch is partly wasted, and a checkpoint holds a batch's outputs.
_JUMPS_PER_BATCH, _NEARLY_ALL = 32, 0.85
_PATIENCE = 0.17  # The share of iterations that may reach no fresh point.
_NUDGE_SHARE = 0.05  # Even where jumps do well, nudges free a chain from a tail that the guide underrates.
_NUDGE_ACCEPTANCE = 0.35
# With fewer jumps accepted than these shares, nudges make up for it; and then moves of single inputs too.
_POOR, _VERY_POOR = 0.3, 0.08
_FREE_MOVES = 2  # In each iteration, of the variables that jumps move too.


class _Jump(NamedTuple):
    """One of several draws, chosen by weight, with the ``others``' total weight and the slack of each test."""

    row: np.ndarray
    log_density: float
    weight: float
    others: float
    first_slack: float
    second_slack: float


@dataclass(eq=False)
class Chain:
    """A chain's tuning, and its place among the jumps that ``seed`` makes.

    ``score`` is the mixture's log density and the surrogate's weight at the current site, if they are known.
    ``acceptance`` is that of jumps in warm-up, as a mean over ``n_jumps``. ``failures`` counts failed proposals.
    ``batch`` has the current batch of jumps, if it was run ahead.
    """

    guide: Guide = stored("guide")
    tries: int = stored("tries")
    widths: Widths = stored("widths")
    step: float = stored("step")
    acceptance: float = stored("acceptance")
    n_jumps: int = stored("n_jumps", default=10)
    score: list[float] | None = stored("score", default=None)
    seed: int = stored("seed", default=0)
    used: int = stored("used", default=_JUMPS_PER_CHUNK)
    failures: int = stored("failures", default=0)
    batch: Runs | None = stored("batch", default=None)

    def __post_init__(self) -> None:
        self._jumps: list[_Jump] = []

    def follow(self, guide: Guide) -> None:
        """Change to another guide."""
        self.guide, self.score, self.used, self.n_jumps = guide, None, _JUMPS_PER_CHUNK, 10

    def advance(
        self, target: BlackBoxTarget, block: Block, site: Site, rate: float, rng: np.random.Generator
    ) -> tuple[Site, float]:
        """Make one iteration, adapting at ``rate``. Return the site, and the share of jumps that were accepted."""
        acceptance = min(max(self.acceptance, 0.01), 0.99)
        n_jumps, n_accepted = math.ceil(math.log(_PATIENCE) / math.log1p(-acceptance)), 0
        n_jumps = min(n_jumps, 2 if acceptance < _VERY_POOR / 4 else 4 + block.size)
        for _ in range(n_jumps):
            before, site = site, self._jump(target, block, site, rng)
            n_accepted += site is not before
        n_nudges = _NUDGE_SHARE * n_jumps + (1 + block.size) * max(1 - acceptance / _POOR, 0)
        for _ in range(int(n_nudges + rng.random())):
            site = self._nudge(target, block, site, rate, rng)
        if indices := self._single_moves(target, block, rng):
            site = self._move_singly(target, site, indices, rate, rng)
        if rate:
            self.n_jumps += n_jumps
            self.acceptance += (n_accepted - n_jumps * self.acceptance) / self.n_jumps
        return site, n_accepted / n_jumps

    def _jump(self, target: BlackBoxTarget, block: Block, site: Site, rng: np.random.Generator) -> Site:
        """Offer a fresh point. The first test is that of multiple-try Metropolis (Liu, Liang and Wong, 2000)."""
        if self.used == _JUMPS_PER_CHUNK:
            self.seed, self.used, self._jumps = int(rng.integers(2**63)), 0, []
        if not self._jumps:
            self._jumps = self._chunk(target, block)
        if not (place := self.used % _JUMPS_PER_BATCH):
            self.batch = self._run_ahead(target, block, site)
        jump, (_, weight) = self._jumps[self.used], self._score(target, block, site)
        self.used += 1
        if math.log((jump.others + jump.weight) / (jump.others + weight)) < -jump.first_slack:
            return site
        ahead, runs = None, self.batch
        # What was ruled out has no outputs, and may be allowed now that other variables have moved.
        if runs is not None and (block.is_whole or runs.logp[place] != -math.inf):
            ahead = Site(jump.row, runs.inputs[place], runs.outputs[place], float(runs.logp[place]))
        offered = (
            ahead if ahead and block.is_whole else target.site_at(block.placed(jump.row, site), ahead or site)
        )
        return self._decide(target, block, site, offered, [jump.log_density, jump.weight], jump.second_slack)

    def _chunk(self, target: BlackBoxTarget, block: Block) -> list[_Jump]:
        rng, count = np.random.default_rng(self.seed), _JUMPS_PER_CHUNK
        rows = self.guide.mixture.draw(count * self.tries, rng)
        log_density, weights = self.guide.score(target, block, rows)
        groups = weights.reshape(count, self.tries)
        chosen = (groups / rng.exponential(size=groups.shape)).argmax(axis=1) + self.tries * np.arange(count)
        numbers = [log_density[chosen], weights[chosen], groups.sum(axis=1) - weights[chosen]]
        return [*map(_Jump, rows[chosen], *np.vstack([*numbers, rng.exponential(size=(2, count))]).tolist())]

    def _run_ahead(self, target: BlackBoxTarget, block: Block, site: Site) -> Runs | None:
        """Run the next batch of jumps, if that pays. It changes no draw."""
        is_cheaper = self.acceptance > _NEARLY_ALL and bool(self.guide.polynomials)
        if target.n_own < target.size or not (is_cheaper or target.gains_from_batches):
            return None
        rows = np.array([jump.row for jump in self._jumps[self.used : self.used + _JUMPS_PER_BATCH]])
        return replace(block, anchor=site.position).run(target, rows)

    def _nudge(
        self, target: BlackBoxTarget, block: Block, site: Site, rate: float, rng: np.random.Generator
    ) -> Site:
        """Offer a nearby point, on a scale that varies widely, since a posterior's own may."""
        step = min(self.step * math.exp(1 - rng.exponential()), 1.0)
        rows, moved = self.guide.mixture.perturb(site.position[None, block.coordinates], step, rng), site
        if math.isfinite(rows.sum()):
            score = np.concatenate(self.guide.score(target, block, rows)).tolist()
            if accepts(math.log(score[1] / self._score(target, block, site)[1]), rng):
                offered = target.site_at(block.placed(rows[0], site), site)
                moved = self._decide(target, block, site, offered, score, rng.exponential())
        self.step = min(self.step * math.exp(rate * ((moved is not site) - _NUDGE_ACCEPTANCE) / 2), 0.6)
        return moved

    def _decide(
        self,
        target: BlackBoxTarget,
        block: Block,
        site: Site,
        offered: Site,
        score: list[float],
        slack: float,
    ) -> Site:
        """Make the second test."""
        log_density, weight = self._score(target, block, site)
        self.failures += math.isnan(offered.logp)
        if offered.logp - site.logp - score[0] + log_density - math.log(score[1] / weight) > -slack:
            self.score = score
            return offered
        return site

    def _score(self, target: BlackBoxTarget, block: Block, site: Site) -> list[float]:
        if self.score is None:
            self.score = np.concatenate(
                self.guide.score(target, block, site.position[None, block.coordinates])
            ).tolist()
        return self.score

    def _single_moves(self, target: BlackBoxTarget, block: Block, rng: np.random.Generator) -> list[int]:
        """Choose the coordinates that are moved one at a time in this iteration."""
        if self.acceptance < _VERY_POOR:
            return [*range(target.n_own)]
        free = block.free
        if self.acceptance > _POOR and block.size == target.n_own and len(free) > _FREE_MOVES:
            return rng.permutation(free)[:_FREE_MOVES].tolist()
        return free

    def _move_singly(
        self, target: BlackBoxTarget, site: Site, indices: list[int], rate: float, rng: np.random.Generator
    ) -> Site:
        offered, widen = site, np.zeros(target.n_own)

        def logp_at(index: int, value: float) -> float:
            nonlocal offered
            position = site.position.copy()
            position[index] = value
            offered = target.site_at(position, site)
            self.failures += math.isnan(offered.logp)
            return offered.logp if offered.logp > -math.inf else -math.inf

        for index in indices:
            _, has_moved, widen[index] = metropolis_move(
                partial(logp_at, index),
                float(site.position[index]),
                site.logp,
                float(self.widths.widths[index]),
                rng,
                proposal=integer_walk if target.integer[index] else two_humped_walk,
                target_acceptance=TWO_HUMPED_ACCEPTANCE,
            )
            if has_moved:
                site, self.score = offered, None
        if rate:
            self.widths.tune(widen)
        return site
