"""The PyMC step for a model with a black box: its stages, its memory and its statistics."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.blocking import PointType, StatsType
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.simulators.simulator import calls_per_point, simulators_behind
from pymc_calib.steps.base import ChainStep, Costs, Variables, chosen_variables
from pymc_calib.steps.black_box.block import MOST_COORDINATES, MOST_INTEGERS, Block, prior_quantiles
from pymc_calib.steps.black_box.chain import Chain
from pymc_calib.steps.black_box.edges import Edge, objection, worst_edge
from pymc_calib.steps.black_box.learning import Learning, refitted, runs_per_round
from pymc_calib.steps.black_box.search import ITERATIONS_PER_CLIMB, SEARCH_CUT_SHORT, Search
from pymc_calib.steps.black_box.target import BlackBoxTarget, Site
from pymc_calib.steps.memory import stored
from pymc_calib.steps.one_at_a_time import Widths, failure_report
from pymc_calib.steps.target import start_error
from pymc_calib.steps.warm_up import Phase, WarmUp, extended, without_start
from pymc_calib.storage.records import Record

if TYPE_CHECKING:
    import xarray as xr

# The search and the guide's fit take a round in each iteration, so that a checkpoint and the progress bar follow
# them. Whatever is left of them at this share of warm-up is done at once.
_LATEST_START = 0.5
# If variables outside the block move too, the guide is fitted again to the chain, which takes longer.
_TUNE, _TUNE_WITH_REFITS = 60, 1000
_REFITS = WarmUp((0.2, 0.4, 0.8), math.floor)
_SEARCH_SHARE, _LEARNING_SHARE = 0.65, 0.9  # Of a limited warm-up's calls, by which each must end.
_TRIES = (3, 8)  # For each jump. The most keep our own time for a call near 100 µs.
_MOST_INPUTS = 60
_FROZEN = Phase()


@dataclass(eq=False)
class Memory:
    """A chain goes through ``search``, ``learning`` and ``chain``, and drops each of the first two when it is over.

    ``returned`` is the position as PyMC holds it. ``history`` serves refits. ``edge`` is sought once proposals fail.
    """

    block: Block = stored("block")
    site: Site = stored("site")
    returned: np.ndarray = stored("returned")
    history: np.ndarray = stored("history")
    search: Search | None = stored("search")
    learning: Learning | None = stored("learning", default=None)
    chain: Chain | None = stored("chain", default=None)
    edge: Edge | None = stored("edge", default=None)
    was_cut: bool = stored("was_cut", default=False)
    iteration: int = stored("iteration", default=0)


class BlackBoxStep(ChainStep[Memory]):
    """The sampler for models that call a deterministic :class:`Simulator`. :func:`sample` picks it by itself.

    In warm-up each chain searches the whole prior for modes, so it does not stay near its ``initvals``. It fits a
    mixture to the posterior, and a polynomial to the outputs near each mode. These choose the points at which the
    simulator is called, and the true density decides whether the chain moves there, so the draws are exact.
    Variables that reach no simulator also move on their own, with no call.

    Parameters
    ----------
    vars
        The variables to update, continuous or integer. The default is all of them.
    model
        The default is the enclosing model.

    Raises
    ------
    ValueError
        If ``vars`` are not the model's free variables.

    References
    ----------
    Christen and Fox (2005). Markov chain Monte Carlo using an approximation. *Journal of Computational and
    Graphical Statistics* 14, 795-810.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta: theta[0] ** 2, shape=1)
    >>> with pm.Model():
    ...     y = pm.Normal("y", simulator(pm.Normal("root", 0, 3)), 0.1, observed=[4.0])
    ...     idata = pmc.sample(step=pmc.BlackBoxStep(), cores=1, random_seed=1, progressbar=False)
    >>> round((idata.posterior["root"] > 0).mean().item(), 1)
    0.5
    """

    stored_name = "BlackBoxStep"
    name = "black_box"
    _memory_class = Memory

    def __init__(self, vars: Variables = None, *, model: pm.Model | None = None) -> None:
        self._model = model = pm.modelcontext(model)
        self._target = target = BlackBoxTarget(model, chosen_variables(vars, model))
        self._quantiles = prior_quantiles(target, model)
        self._calls_per_point = max(calls_per_point(model.basic_RVs + model.potentials), 1)
        self._shares_outputs = target.n_own < target.size or bool(simulators_behind(model.deterministics))
        self._is_all_double = all(var.dtype == "float64" for var in target.variables)
        is_whole = target.n_own == target.size <= MOST_COORDINATES and target.integer.sum() <= MOST_INTEGERS
        self.default_tune_steps = _TUNE if is_whole else _TUNE_WITH_REFITS
        self._no_edge = np.full(max(target.first_inputs, 1), np.nan)
        self.stats_dtypes_shapes: dict[str, tuple] = {
            "lp": (np.float64, []),
            "jump_acceptance": (np.float64, []),
            "search_cut_short": (bool, []),
            "total_failures": (np.int64, []),
            "cut_off": (np.float64, []),
            "failed_at": (np.dtype((float, self._no_edge.shape)), []),
            "warning": (SamplerWarning, None),
        }
        self.stats_dtypes = [{name: dtype for name, (dtype, _) in self.stats_dtypes_shapes.items()}]
        super().__init__(target.own)
        # Compile once, before any worker is forked. No simulator is called.
        with np.errstate(all="ignore"):
            start = target.position_of(target.initial_point)[None]
            target.evaluate(start, lambda at, _: np.ones((1, target.n_outputs)))

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Forget the last chain, and all that was computed: the model's data may have changed since."""
        super().setup_chain(rng, tune, draws)
        for simulator in self._target.simulators:
            simulator._recent.clear()

    def _has_few_inputs(self) -> bool:
        """Whether few enough variables reach the simulators for the search, whose own work grows as their cube."""
        target, start = self._target, self._target.position_of(self._target.initial_point)
        with np.errstate(all="ignore"):
            return (
                target.n_own <= _MOST_INPUTS
                or Block.survey(target, start, self._quantiles).size <= _MOST_INPUTS
            )

    def costs(self) -> Costs:
        """Return what a chain is expected to cost, without making a call."""
        size = min(self._target.n_own, MOST_COORDINATES)
        start = 2 * ITERATIONS_PER_CLIMB * (1 + size) + 3 * runs_per_round(size)
        return Costs(start * self._calls_per_point, 2 * self._calls_per_point)

    def settings(self) -> Record:
        """Return the options that a checkpoint must share with this step."""
        return {}

    def review(self, sample_stats: "xr.Dataset") -> list[str]:
        """Return the warnings that a finished run deserves."""
        failures = int(sample_stats["total_failures"].max("draw").sum())
        return [failure_report(failures, "the run")] * bool(failures) + [SEARCH_CUT_SHORT] * bool(
            sample_stats["search_cut_short"].any()
        )

    def refusal(self, sample_stats: Mapping[Any, ArrayLike]) -> str | None:
        """Return why a finished run's draws are not the posterior, with the way out, if they are not."""
        return objection(sample_stats)

    def step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Make one iteration. The first ones of warm-up are rounds of the search, and may take many calls.

        Raises
        ------
        ValueError
            If the priors rule out ``point``, or the search finds no point with a finite density.
        """
        target, position = self._target, self._target.position_of(point)
        # Under `sample`, BLAS is limited already, and asking again would add a tenth to an iteration.
        with nullcontext() if self.is_reviewed else one_blas_thread(), np.errstate(all="ignore"):
            memory = self._memory = self._memory or self._begin(position, point)
            if position.tobytes() != memory.returned.tobytes():
                self._follow_siblings(memory, position, point)
            is_late = not self.tune or memory.iteration >= _LATEST_START * self.n_tune - 1
            while memory.chain is None:
                self._prepare(memory, point)
                if not is_late:
                    break
            acceptance = math.nan if memory.chain is None else self._advance(memory, memory.chain)
        memory.iteration += 1
        if self._shares_outputs:
            target.remind(memory.site)
        point = point | target.point_at(memory.site.position)
        memory.returned = memory.site.position if self._is_all_double else target.position_of(point)
        return point, [self._statistics(memory, acceptance)]

    def _begin(self, position: np.ndarray, point: PointType) -> Memory:
        if not math.isfinite(self._target.priors_at(position)[0]):
            raise start_error(self._model, point)
        block = Block.survey(self._target, position, self._quantiles)
        no_rows = np.empty((0, block.size))
        memory = Memory(block, self._target.site_at(position), position, no_rows, Search(no_rows))
        # Other steps, and a checkpoint's probes, need a point at which the simulators work.
        while not memory.site.logp > -math.inf and memory.search:
            self._prepare(memory, point)
            if memory.search and memory.search.best:
                self._move_to(memory, memory.search.best.rows)
        if not memory.site.logp > -math.inf and memory.learning:
            self._move_to(memory, memory.learning.walkers)
        return memory

    def _follow_siblings(self, memory: Memory, position: np.ndarray, point: PointType) -> None:
        """Take up the values that other steps have changed. An integer keeps its place in its unit interval."""
        position = np.where(position == memory.returned, memory.site.position, position)
        memory.site = self._target.site_at(position, memory.site)
        if not memory.site.logp > -math.inf:
            raise start_error(self._model, point)
        if memory.chain:
            memory.chain.score = None

    def _prepare(self, memory: Memory, point: PointType) -> None:
        """Make one round of the search, or of the guide's fit."""
        target, block, rng = self._target, memory.block, self.rng
        points = self.warm_up_calls / self._calls_per_point
        if search := memory.search:
            if search.advance(target, block, _SEARCH_SHARE * points, rng):
                if search.best is None:
                    raise start_error(self._model, point)
                guide, rows = search.conclude(target, block, _SEARCH_SHARE * points, rng)
                memory.learning = Learning.start(target, block, guide, rows, rng)
                memory.search, memory.was_cut = None, search.was_cut
        elif learning := memory.learning:
            is_done = learning.advance(target, block, rng)
            if is_done or block.n_points >= _LEARNING_SHARE * points:
                self._start_chain(memory, learning)

    def _start_chain(self, memory: Memory, learning: Learning) -> None:
        guide, block = learning.conclude(self._target, memory.block), memory.block
        acceptance = max(learning.acceptances[-1], 0.01)
        tries = int(np.clip(round(2.5 / acceptance), *_TRIES)) if guide.polynomials else 1
        widths = Widths(np.ones(self._target.n_own), *np.zeros((2, self._target.n_own)))
        widths.widths[block.coordinates] = 2 * np.sqrt(
            guide.shares @ [span.local_covariance().diagonal() for span in guide.spans]
        )
        memory.chain = Chain(guide, tries, widths, learning.step, tries / (tries - 1 + 1 / acceptance))
        memory.learning = None
        self._move_to(memory, self.rng.permutation(learning.walkers))

    def _move_to(self, memory: Memory, rows: np.ndarray) -> None:
        """Go to the first of the rows that has a density, now that other variables may have moved."""
        for row in rows:
            if (site := self._target.site_at(memory.block.placed(row, memory.site))).logp > -math.inf:
                memory.site = site
                return

    def _advance(self, memory: Memory, chain: Chain) -> float:
        target, block = self._target, memory.block
        phase = _REFITS.phase(memory.iteration, self.n_tune) if self.tune else _FROZEN
        memory.site, acceptance = chain.advance(target, block, memory.site, phase.rate, self.rng)
        if phase.iteration <= phase.last_refit > 0 and not block.is_whole:
            memory.history = extended(memory.history, memory.site.position[None, block.coordinates])
            if phase.refits:
                memory.history = without_start(memory.history)
                chain.follow(refitted(chain.guide, memory.history, block, self.rng))
                memory.edge = None
        if memory.edge is None and chain.failures > 1 + memory.iteration / 200:  # Rarer failures are no edge.
            memory.edge = worst_edge(target, block, chain.guide, memory.site, self.rng)
        return acceptance

    def _statistics(self, memory: Memory, acceptance: float) -> Record:
        failures = memory.chain.failures if memory.chain else 0
        edge, shown = memory.edge, self._target.first_inputs
        statistics: Record = {
            "cut_off": edge.share if edge else math.nan,
            "failed_at": edge.inputs[:shown] if edge and edge.inputs is not None and shown else self._no_edge,
            "lp": memory.site.logp,
            "jump_acceptance": acceptance,
            "search_cut_short": memory.was_cut,
            "total_failures": failures,
            "warning": None,
        }
        # pm.sample never asks for a review or a refusal, but it logs a statistic called "warning".
        if failures and memory.iteration == self._n_iterations:
            message = objection(statistics) or failure_report(failures, "one chain")
            statistics["warning"] = SamplerWarning(WarningType.BAD_PARAMS, message, "warn")
        return statistics
