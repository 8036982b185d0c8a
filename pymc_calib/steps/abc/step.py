"""The PyMC step around an ABC transition: starting, warm-up windows, memory and statistics."""

import math
import multiprocessing
import warnings
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.blocking import PointType, StatsType

from pymc_calib.models.abc.term import draw_seeds
from pymc_calib.simulators.pymc_private import ShowsCount
from pymc_calib.steps.abc.chain import WARM_UP, Chain, Learned, Transition
from pymc_calib.steps.abc.distortion import Distortion
from pymc_calib.steps.abc.findings import Statistics, closing_findings, refusals, tuning_findings
from pymc_calib.steps.abc.metric import Metric
from pymc_calib.steps.abc.modes import ESTIMATES_TO_LOOK, MOST_MISSED, Lookout, Missed
from pymc_calib.steps.abc.probes import noise_pool, typical_noise
from pymc_calib.steps.abc.search import Leads, affordable_rounds, find_start, least_search_calls
from pymc_calib.steps.abc.seeds import check_noise_survives, check_repeatable, refresh_seeds
from pymc_calib.steps.abc.target import ABCTarget, SimulatedState
from pymc_calib.steps.abc.visits import distortions, keep_visit
from pymc_calib.steps.base import ChainStep, Costs, Variables, chosen_variables
from pymc_calib.steps.memory import stored
from pymc_calib.steps.warm_up import Phase
from pymc_calib.storage.records import Record

_MOST_DRAWS_KEPT = 2000  # A longer warm-up is thinned, which bounds a checkpoint's size.
_ITERATIONS_PER_SEED_CHECK = 200  # A check costs one estimate, so this adds at most 0.5% to the simulations.
_NO_SIBLINGS = (
    "{} must own every free variable, because the simulations that it keeps belong to one point. Leave out "
    "`vars`, and pass it as the only step, with no sibling: it moves discrete variables too."
)


@dataclass(eq=False)
class ABCMemory:
    """``returned`` is the position as PyMC holds it, ``rival`` one in another mode, and ``window`` the draws since
    the last fit. ``noise`` is the sd of the log likelihood. At warm-up's end, the ``leads`` and ``visits`` give way
    to the verdicts ``missed`` and ``distortions``. ``predicted`` has a run of each term at the state."""

    state: SimulatedState = stored("state")
    metric: Metric = stored("frame")
    returned: np.ndarray = stored("returned")
    rival: np.ndarray | None = stored("rival")
    learned: Learned = stored("learned", default_factory=Learned)
    window: list[np.ndarray] = stored("window", default_factory=list)
    noise: float = stored("noise", default=math.nan)
    iteration: int = stored("iteration", default=0)
    calls: int = stored("calls", default=0)
    failures: int = stored("failures", default=0)
    singular: int = stored("singular", default=0)
    leads: Leads | None = stored("leads", default=None)
    visits: list[np.ndarray] = stored("visits", default_factory=list)
    missed: Missed | None = stored("missed", default=None)
    distortions: list[Distortion] = stored("distortions", default_factory=list)
    predicted: list[np.ndarray] = stored("predicted", default_factory=list)


class ABCStep(ShowsCount, ChainStep[ABCMemory]):
    """A subclass sets ``_transition``, ``_settings``, and ``_root`` if the user fixed the metric's shape.

    With ``sticky`` seeds, every transition is followed by the offer of some new ones.
    """

    stats_dtypes_shapes: Record = {  # noqa: RUF012
        "accepted": (np.float64, []),
        "seeds_accepted": (np.float64, []),
        "diverged": (bool, []),
        "calls": (np.int64, []),
        "failures": (np.int64, []),
        "total_calls": (np.int64, []),
        "total_failures": (np.int64, []),
        "total_bounces": (np.int64, []),
        "total_singular": (np.int64, []),
        "other_mode": (bool, []),
        "missed_mass": (np.float64, []),
        "log_likelihood_estimate": (np.float64, []),
        "log_likelihood_sd": (np.float64, []),
        "smoothness": (np.float64, []),
        "fallback": (bool, []),
        "warning": (object, None),
    }

    _shown_statistic, _shown_heading = "total_calls", "Simulations"
    _memory_class = ABCMemory
    _transition: Transition
    _settings: Record
    _root: np.ndarray | None = None

    def __init__(
        self, variables: Variables, model: pm.Model | None, sticky: bool, refresh: float | None
    ) -> None:
        _check_refresh_probability(refresh, sticky=sticky)
        self._sticky, self._refresh_probability = sticky, refresh
        model = pm.modelcontext(model)
        if set(chosen_variables(variables, model)) != set(model.value_vars):
            raise ValueError(_NO_SIBLINGS.format(type(self).__name__))
        self._target = ABCTarget(model)
        super().__init__(model.value_vars)
        self.stats_dtypes_shapes = self.stats_dtypes_shapes | _declared_by_term(self._target)
        self.stats_dtypes = [{name: dtype for name, (dtype, _) in self.stats_dtypes_shapes.items()}]

    def settings(self) -> Record:
        """Return the options that a checkpoint must share with this step."""
        return self._settings

    def costs(self) -> Costs:
        """Return what a chain is expected to cost, without making a call."""
        target = self._target
        fit, move = self._transition.costs(target)
        start = (1 + len(WARM_UP.refit_shares)) * fit + sum(map(noise_pool, target.terms))
        if self._root is None:
            start += least_search_calls(target) + ESTIMATES_TO_LOOK * target.calls_per_estimate
        share = self._refresh_probability
        offers = sum(
            share * term.n_simulations if share else term.n_simulations**0.5 for term in target.terms
        )
        # A learned force also runs each offered seed at its anchor.
        return Costs(start, move + self._sticky * offers * (2 if fit else 1))

    def review(self, sample_stats: Statistics) -> list[str]:
        """Return the warnings that a finished run deserves."""
        return [*tuning_findings(sample_stats).values(), *closing_findings(sample_stats)]

    def refusal(self, sample_stats: Statistics) -> str | None:
        """Return why a finished run's draws are not the posterior, if they are not."""
        return "\n".join(refusals(sample_stats, self._target.term_names).values()) or None

    def step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Make one iteration. A chain's first also searches for the posterior.

        Raises
        ------
        ValueError
            If another step has moved the point, or if sticky seeds do not repeat the simulator's output. Under
            ``pm.sample``, also at the end of a warm-up that shows a missed mode, or statistics far from normal.
        pymc.exceptions.SamplingError
            If no start has a positive estimate of the posterior, or if dynamics without a test diverge.
        """
        target = self._target
        target.calls = target.failures = target.singular = 0
        position = target.position_of(point)
        memory = self._memory = self._memory or self._begin(position)
        if position.tobytes() != memory.returned.tobytes():
            raise ValueError("Another step moved the point. " + _NO_SIBLINGS.format(type(self).__name__))
        phase = WARM_UP.phase(memory.iteration, self.n_tune if self.tune else 0)
        allowance = max(self.warm_up_calls - memory.calls, 0) / max(self.n_tune - phase.iteration, 1)
        chain = Chain(
            target, self.rng, phase, memory.state, memory.metric, memory.learned, self._sticky, allowance
        )
        if self._sticky and phase.iteration % _ITERATIONS_PER_SEED_CHECK == 0:
            check_repeatable(chain)
        self._warm_up(chain, memory)
        self._transition.advance(chain)
        if chain.sticky:
            refresh_seeds(chain, self._refresh_probability)
        memory.singular += 0 if phase.is_tuning else target.singular
        keep_visit(chain, memory.visits, self.n_tune)
        # `max_calls` may end warm-up early.
        if not memory.distortions and (phase.iteration + 1 >= self.n_tune or not self.tune):
            self._judge(chain, memory)
        if not phase.is_tuning:
            memory.predicted = _predicted(chain, memory)
            if memory.missed:
                memory.missed.follow(chain.state.position)
        moved = target.point_at(chain.state.position)
        memory.state, memory.metric, memory.returned = chain.state, chain.metric, target.position_of(moved)
        memory.iteration += 1
        memory.calls += target.calls
        memory.failures += target.failures
        statistics = _statistics(chain, memory)
        return point | moved, [statistics | {"warning": self._tell(statistics, phase)}]

    def _begin(self, position: np.ndarray) -> ABCMemory:
        rounds = affordable_rounds(self._target, self.warm_up_calls)
        start = find_start(self._target, position, self._root, rounds, self.rng, tune=self.tune)
        check_noise_survives(self._target, start.state)
        return ABCMemory(start.state, start.metric, position, start.rival, leads=start.leads)

    def _warm_up(self, chain: Chain, memory: ABCMemory) -> None:
        """Fit at the start and after each window. With the last fit, look at the noise and the rival mode."""
        phase = chain.phase
        if phase.refits or not phase.iteration:
            draws, memory.window = np.reshape(memory.window, (-1, chain.target.size)), []
            if phase.refits and self._root is None:
                chain.metric = chain.metric.refitted(draws, chain.target.integer)
            elif phase.refits:
                chain.metric = chain.metric.recentred(draws)
            self._transition.prepare(chain, draws)
        if (
            phase.iteration < phase.last_refit
            and phase.iteration % math.ceil(self.n_tune / _MOST_DRAWS_KEPT) == 0
        ):
            memory.window.append(chain.state.position)
        if phase.iteration == phase.last_refit:
            memory.noise = typical_noise(chain)
            if memory.rival is not None and not chain.metric.excludes(memory.rival):
                memory.rival = None

    def _judge(self, chain: Chain, memory: ABCMemory) -> None:
        rng = _side_generator(chain)
        memory.distortions = distortions(chain.target, memory.visits, rng)
        if memory.leads is not None:
            rounds = affordable_rounds(chain.target, self.warm_up_calls)
            visited = np.reshape(
                [visit[: chain.target.size] for visit in memory.visits], (-1, chain.target.size)
            )
            memory.missed = Lookout(chain, visited, rng).missed(memory.leads, rounds)
        memory.leads, memory.visits = None, []
        # pm.sample cannot refuse a finished run without losing it, so it is stopped before the first draw.
        if not self.is_reviewed and (reason := self.refusal(_statistics(chain, memory))):
            raise ValueError(
                f"{reason}\npmc.sample would finish the run, and hand you its draws with this error."
            )

    def _tell(self, statistics: Record, phase: Phase) -> str | None:
        """pm.sample never calls `review`, but it logs a statistic called "warning", even from a worker."""
        messages = [*tuning_findings(statistics).values()] if phase.iteration == phase.last_refit else []
        if phase.iteration + 1 == self.n_tune and (reason := self.refusal(statistics)):
            messages.append(
                f"This run will be refused, unless its draws or its other chains show otherwise. {reason}"
            )
        while messages and multiprocessing.parent_process() is None:
            warnings.warn(messages.pop(0), stacklevel=1)
        if phase.iteration + 1 == self._n_iterations:
            messages += closing_findings(statistics)
        return "\n".join(messages) or None


def _side_generator(chain: Chain) -> np.random.Generator:
    """Return random numbers that follow from the chain's state, and leave its own generator alone."""
    return np.random.default_rng([chain.phase.iteration, int(chain.state.seeds[0][0])])


def _predicted(chain: Chain, memory: ABCMemory) -> list[np.ndarray]:
    """Return a posterior predictive run of each term. The state's own runs won't do: they were chosen for their fit.

    A seed that was just offered serves at no cost. Without one, the last run stands until the inputs move.
    """
    runs = []
    for index, theta in enumerate(chain.state.thetas):
        if index in chain.new_runs:
            runs.append(chain.new_runs[index])
        elif memory.predicted and np.array_equal(theta, memory.state.thetas[index]):
            runs.append(memory.predicted[index])
        else:
            seed = draw_seeds(_side_generator(chain), index + 1)[index:]
            runs.append(chain.target.simulate(index, theta, seed)[0])
    return runs


def _declared_by_term(target: ABCTarget) -> Record:
    """A vector is declared by a dtype that has its shape: as objects, pm.sample's result could not be saved."""
    declared: Record = {}
    for name, term, size in zip(target.term_names, target.terms, target.input_sizes, strict=True):
        declared[f"{name}_inputs"] = (np.dtype((float, (size,))), [size])
        declared[f"{name}_statistics"] = (np.dtype((float, (term.n_statistics,))), [term.n_statistics])
        declared |= {f"{name}_distortion": (np.float64, []), f"{name}_least_normal": (np.int64, [])}
    return declared


def _statistics(chain: Chain, memory: ABCMemory) -> Record:
    by_term: Record = {}
    for index, (name, term) in enumerate(zip(chain.target.term_names, chain.target.terms, strict=True)):
        judged = memory.distortions[index] if memory.distortions else Distortion()
        by_term |= {
            f"{name}_inputs": chain.state.thetas[index],
            f"{name}_statistics": memory.predicted[index]
            if memory.predicted
            else np.full(term.n_statistics, np.nan),
            f"{name}_distortion": judged.share,
            f"{name}_least_normal": judged.statistic,
        }
    missed_mass = memory.missed.mass if memory.missed else math.nan
    return by_term | {
        "accepted": chain.accepted,
        "seeds_accepted": chain.seeds_accepted,
        "diverged": chain.diverged,
        "calls": chain.target.calls,
        "failures": chain.target.failures,
        "total_calls": memory.calls,
        "total_failures": memory.failures,
        "total_bounces": chain.learned.total_bounces,
        "total_singular": memory.singular,
        "other_mode": memory.rival is not None or missed_mass > MOST_MISSED,
        "missed_mass": missed_mass,
        "log_likelihood_estimate": sum(chain.state.log_likelihoods),
        "log_likelihood_sd": memory.noise,
        "smoothness": chain.learned.smoothness,
        "fallback": chain.learned.fallback,
    }


def _check_refresh_probability(probability: float | None, *, sticky: bool) -> None:
    if probability is not None and not sticky:
        raise ValueError("refresh_probability applies to sticky seeds only. Leave it out, or use them.")
    if probability is not None and not 0 < probability <= 1:
        raise ValueError(
            f"refresh_probability must be above 0 and at most 1, not {probability!r}: seeds that are never "
            "replaced give a wrong posterior."
        )
