"""A chain: its state, its history, and the segments in which its draws are made, sent and saved."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

import cloudpickle
import numpy as np
from pymc.blocking import PointType, StatsType
from pymc.step_methods.compound import BlockedStep, CompoundStep

from pymc_calib.sampling.ceiling import MOST_SHARE_FOR_WARM_UP, Spending, no_draws_error
from pymc_calib.sampling.probes import Prober
from pymc_calib.sampling.recording import Recorder
from pymc_calib.sampling.rows import Layout, layout_of, make_rows
from pymc_calib.sampling.step_state import capture_state, restore_state
from pymc_calib.simulators.meter import Meter, OutOfCallsError
from pymc_calib.simulators.processes import sendable
from pymc_calib.storage.records import Record

SECONDS_PER_SEGMENT = 0.25  # Often enough for a progress bar to move smoothly.
# Segments lengthen for a step with a large state, so that copying it out takes at most this share of time.
_SHARE_FOR_CAPTURE = 0.01
# A chain's start, often all zeros, can hide a change in a simulator. So probes are renewed each time that the
# chain has grown this many times longer, which is a handful of times in a run.
PROBE_SPACING = 8
_DRAWS_PER_BATCH = 64  # Shares the interpreter's cost among draws, while few wait in memory.
# An iteration that `max_calls` cuts off leaves no state. So each ends a segment once the calls that are left
# would pay for fewer than so many of the dearest so far, or are fewer than this.
_LAST_ITERATIONS, _LAST_CALLS = 3, 40


@dataclass(frozen=True)
class ChainState:
    """All that decides a chain's future, after ``iteration`` iterations, warm-up included."""

    chain: int
    iteration: int
    point: PointType
    steps: list[Record]
    layout: Layout | None = None
    calls: Spending = field(default_factory=Spending)
    next_probe: int = 0  # Not stored: it changes no draw.


@dataclass(frozen=True)
class Segment:
    """Some consecutive draws of a chain, if it is past warm-up, and then its state or what ended it."""

    chain: int
    rows: np.ndarray | None = None
    state: ChainState | None = None
    error: BaseException | None = None
    probes: list[Record] | None = None

    def to_bytes(self) -> bytes:
        """Serialise for another process, with an error's traceback kept as a note."""
        return cloudpickle.dumps(self if self.error is None else replace(self, error=sendable(self.error)))


class ChainHistory:
    """A chain's last state, all its draws up to that state, and any that a failure left after it."""

    def __init__(self, state: ChainState, rows: np.ndarray | None = None) -> None:
        self.state = state
        self.probes: list[Record] | None = None
        self._pieces: list[tuple[int, np.ndarray]] = [] if rows is None else [(0, rows)]

    def add(self, segment: Segment) -> None:
        # The draws come first, so that Ctrl-C cannot leave a state that is ahead of them.
        if segment.rows is not None:
            offset = self._pieces[-1][0] + len(self._pieces[-1][1]) if self._pieces else 0
            self._pieces.append((offset, segment.rows))
        if segment.probes is not None:
            self.probes = segment.probes
        if segment.state is not None:
            self.state = segment.state

    def rows(self, start: int, stop: int) -> np.ndarray | None:
        """Return the draws from ``start`` up to ``stop``, or None if there are none."""
        recent = takewhile(lambda piece: piece[0] + len(piece[1]) > start, reversed(self._pieces))
        pieces = [rows[max(0, start - offset) : stop - offset] for offset, rows in recent if offset < stop]
        return np.concatenate(pieces[::-1]) if pieces else None

    def all_rows(self) -> np.ndarray | None:
        """Return every draw, and from now on hold no second copy."""
        if len(self._pieces) > 1:
            self._pieces = [(0, np.concatenate([rows for _, rows in self._pieces]))]
        return self._pieces[0][1] if self._pieces else None


def rows_by_chain(histories: list[ChainHistory], draws: int | None = None) -> dict[int, np.ndarray]:
    """Return up to ``draws`` draws of each chain that has any."""
    return {each.state.chain: rows[:draws] for each in histories if (rows := each.all_rows()) is not None}


class ChainRunner:
    """Advances any chain of one run from any state. Its steps hold one chain at a time.

    ``share`` is the most simulator calls that a chain may make.
    """

    def __init__(
        self,
        steps: list[BlockedStep],
        recorder: Recorder,
        prober: Prober | None,
        *,
        tune: int,
        draws: int,
        seed: int,
        share: float,
    ) -> None:
        self.steps, self.prober = steps, prober
        self.tune, self.draws, self.share = tune, draws, share
        self._recorder, self._seed = recorder, seed
        self._compound = CompoundStep(steps)
        self._held: tuple[int, int] | None = None
        self._shortest_segment, self._last_calls = 0.0, _LAST_CALLS

    def first_state(self, chain: int, point: PointType, rng: np.random.Generator) -> ChainState:
        """Return the state in which a chain starts."""
        self._held = None
        self._compound.reset_tuning()
        self._compound.setup_chain(rng, self.tune, self.draws)
        return ChainState(chain, 0, point, [capture_state(step) for step in self.steps])

    def is_finished(self, state: ChainState) -> bool:
        return state.iteration >= self.tune + self.draws or state.calls.exhausted >= self.share

    def holds(self, state: ChainState) -> bool:
        """Whether the steps, and so their caches, are already at ``state``."""
        return self._held == (state.chain, state.iteration)

    def run(self, state: ChainState) -> Iterator[Segment]:
        """Yield segments until the chain is finished or has failed."""
        while not self.is_finished(state):
            segment = self.advance(state, SECONDS_PER_SEGMENT)
            yield segment
            if segment.state is None:
                return
            state = segment.state

    def advance(self, state: ChainState, seconds: float) -> Segment:
        """Iterate for about ``seconds``. An error is returned, so that the draws before it are not lost."""
        draws, probes = _Draws(self._recorder, self.steps, state.layout), None
        try:
            with Meter(state.calls.left_for_iterations(self.share)) as meter:
                reached = self._iterate(state, max(seconds, self._shortest_segment), draws, meter)
            if meter.has_refused:
                return self._cut_off(state, draws, meter)
            if self.prober is not None and reached.iteration >= state.next_probe:
                with Meter(self.share - reached.calls.total) as meter:
                    probes = self.prober.probe(reached.point)
                calls = replace(reached.calls, others=reached.calls.others + meter.calls)
                reached = replace(reached, calls=calls, next_probe=PROBE_SPACING * reached.iteration)
        except (Exception, KeyboardInterrupt) as error:
            self._held = None
            return Segment(state.chain, draws.rows(), error=error)
        return Segment(state.chain, draws.rows(), replace(reached, layout=draws.layout), probes=probes)

    def _cut_off(self, state: ChainState, draws: "_Draws", meter: Meter) -> Segment:
        """End a chain that has no calls left. It keeps its last whole state, from which more calls would go on."""
        if (rows := draws.rows()) is None and state.iteration <= self.tune:
            raise no_draws_error(self.share)
        calls = replace(state.calls, others=state.calls.others + meter.calls, exhausted=self.share)
        return Segment(state.chain, rows, replace(state, calls=calls))

    def _iterate(self, state: ChainState, seconds: float, draws: "_Draws", meter: Meter) -> ChainState:
        deadline = time.monotonic() + seconds
        self._take_up(state)
        point, iteration = _as_arrays(state.point), state.iteration
        while iteration < self.tune + self.draws:
            before = meter.calls
            if state.calls.iterations + before > MOST_SHARE_FOR_WARM_UP * self.share:
                iteration = max(iteration, self.tune)
            if iteration == self.tune:
                self._compound.stop_tuning()
            point, stats = self._step(point)
            if meter.has_refused:
                raise OutOfCallsError
            if iteration >= self.tune:
                draws.add(point, stats, seed=[self._seed, state.chain, iteration])
            iteration += 1
            if iteration > self.tune + 1:  # The first may hold a search.
                self._last_calls = max(self._last_calls, _LAST_ITERATIONS * (meter.calls - before))
            if time.monotonic() >= deadline or meter.limit - meter.calls < self._last_calls:
                break
        calls = replace(state.calls, iterations=state.calls.iterations + meter.calls)
        state = replace(
            state, iteration=iteration, point=_as_arrays(point), steps=self._capture(), calls=calls
        )
        self._held = (state.chain, iteration)
        return state

    def _step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Do as CompoundStep does, but with one entry for each step: some report no statistics."""
        stats = []
        for step in self.steps:
            point, reported = step.step(point)
            stats.append(reported[0] if reported else {})
        for earlier in stats[:-1]:
            earlier.pop("model_logp", None)
        return point, stats

    def _capture(self) -> list[Record]:
        started = time.thread_time()
        states = [capture_state(step) for step in self.steps]
        self._shortest_segment = (time.thread_time() - started) / _SHARE_FOR_CAPTURE
        return states

    def _take_up(self, state: ChainState) -> None:
        is_held, self._held = self.holds(state), None
        if not is_held:
            for step, step_state in zip(self.steps, state.steps, strict=True):
                restore_state(step, step_state, tune=self.tune, draws=self.draws)


class _Draws:
    """A segment's draws, which are turned into rows a batch at a time."""

    def __init__(self, recorder: Recorder, steps: list[BlockedStep], layout: Layout | None) -> None:
        self.layout = layout
        self._recorder, self._steps = recorder, steps
        self._waiting: list[tuple[list[np.ndarray], StatsType]] = []
        self._batches: list[np.ndarray] = []

    def add(self, point: PointType, stats: StatsType, *, seed: list[int]) -> None:
        self._waiting.append((self._recorder.observe(point, seed), [_copied(each) for each in stats]))
        if len(self._waiting) == _DRAWS_PER_BATCH:
            self._convert()

    def rows(self) -> np.ndarray | None:
        if self._waiting:
            self._convert()
        return np.concatenate(self._batches) if self._batches else None

    def _convert(self) -> None:
        waiting, self._waiting = self._waiting, []
        values = self._recorder.complete([observed for observed, _ in waiting])
        self._batches.append(make_rows(values, [stats for _, stats in waiting], self._steps, self.layout))
        self.layout = self.layout or layout_of(self._batches[0])


def _as_arrays(point: PointType) -> PointType:
    return {name: np.array(value) for name, value in point.items()}


def _copied(stats: Record) -> Record:
    """Detach statistics from arrays that their step goes on changing."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in stats.items()}
