"""Running the rows of a table, so that no finished run is lost, and reducing their replicates."""

import os
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, suppress
from numbers import Integral

import numpy as np
import pandas as pd

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.names import match_names
from pymc_calib.data.options import checked_count, checked_flag
from pymc_calib.data.units import Units
from pymc_calib.simulators.calls import Caller, MismatchError, SimulatorError
from pymc_calib.simulators.dispatch import Dispatcher, Task
from pymc_calib.simulators.outputs import Layout, Output
from pymc_calib.simulators.program import Program
from pymc_calib.simulators.run_store import FORMAT, RunStore
from pymc_calib.simulators.runs import (
    N_TRIAL_RUNS,
    Failure,
    Outcome,
    Run,
    attempt,
    describe_inputs,
    outcome_of,
    plan_runs,
    trial_runs,
)
from pymc_calib.simulators.simulator import Simulator, make_caller
from pymc_calib.simulators.templates import as_written
from pymc_calib.storage.folders import claim_folder
from pymc_calib.storage.progress import ProgressDisplay

type AnySimulator = Simulator | Program | Callable[[np.ndarray], object]

_HOW_IT_IS_CALLED = "A function gets all its inputs in one array, in the order of the design's columns. "


class Batch:
    """The runs of one design, and what has come of them. The options are those of ``run_ensemble``.

    ``design`` holds the inputs as the simulator sees them, after any rounding by a program's templates.
    ``check_layout`` is told where the outputs lie once the first few runs show that, and may raise.
    """

    def __init__(
        self,
        simulator: AnySimulator,
        design: pd.DataFrame,
        *,
        index: OutputIndex | None = None,
        partly: bool = False,
        replicates: int = 1,
        timeout: float | None = None,
        check_layout: Callable[[Layout], object] = lambda layout: None,
    ) -> None:
        self._simulator = simulator if isinstance(simulator, Simulator) else None
        self._function = simulator.fn if isinstance(simulator, Simulator) else simulator
        self._caller = _caller_of(simulator, timeout)
        self.replicates = checked_count("replicates", replicates)
        if replicates > 1 and not self._caller.stochastic:
            raise ValueError(
                "Replicates need a simulator that takes a seed: Simulator(fn, shape=..., stochastic=True) for "
                "fn(theta, rng), or a Program with {seed} in its command or a template."
            )
        ordered, self.design = _as_called(design, self._function)
        self._names, self._runs = list(ordered.columns), plan_runs(ordered, replicates)
        self.layout = Layout(index, self._simulator.shape if self._simulator else None, partly)
        self._check_layout = check_layout
        self._outputs: dict[Run, Output] = {}
        self._unplaced: dict[Run, Output] = {}
        self._failures: dict[Run, Failure] = {}
        self._store: RunStore | None = None
        self.interrupted = False

    @property
    def units(self) -> Units:
        """Those that the simulator gave its outputs."""
        return next((own.units for own in self._outputs.values()), Units())

    def run(
        self,
        *,
        checkpoint: str | os.PathLike[str] | None,
        same_simulator: bool,
        executor: Executor | None,
        random_seed: int | np.random.Generator | None,
        progressbar: bool,
    ) -> None:
        """Make the runs that are not stored. Ctrl-C ends this quietly, and sets ``interrupted``."""
        checked_flag("same_simulator", same_simulator)
        checked_flag("progressbar", progressbar)
        with ExitStack() as stack:
            store = (
                None
                if checkpoint is None
                else RunStore(stack.enter_context(claim_folder(checkpoint, FORMAT)))
            )
            self._root_seed = _root_seed(random_seed, store) if self._caller.stochastic else None
            if store is not None:
                self._resume(store, same_simulator)
                stack.callback(self._close_store, store)
            try:
                self._make_missing(executor or getattr(self._simulator, "executor", None), progressbar)
            except KeyboardInterrupt:
                self.interrupted = True

    def _resume(self, store: RunStore, same_simulator: bool) -> None:
        store.check(self._runs, self._names, self._root_seed, self.layout.shape)
        store.bind(self._function, same_simulator=same_simulator)
        for run in self._runs:
            if (output := store.output_of(run)) is not None:
                self._add(run, output)
        if len(self._outputs) >= N_TRIAL_RUNS:  # Enough to tell which were cut short, and must be made again.
            self._check_layout(self._settle())
        self._failures.clear()
        self._store = store

    @staticmethod
    def _close_store(store: RunStore) -> None:
        with suppress(OSError):  # The disk may be full, and that error is on its way.
            store.disregard_own_state()

    def _make_missing(self, executor: Executor | None, progressbar: bool) -> None:
        missing = [run for run in self._runs if run not in self._outputs]
        trial = [] if self._outputs else trial_runs(missing)
        bar = ProgressDisplay(["Runs"], len(self._runs), completed=[len(self._outputs)], enabled=progressbar)
        with bar, ExitStack() as stack:
            if executor is None:
                outcomes = self._one_by_one(missing, trial)
            else:
                dispatcher = stack.enter_context(closing(Dispatcher[Run](executor)))
                stack.callback(self._keep_uncollected, dispatcher)
                for run in dict.fromkeys(trial + missing):
                    dispatcher.add(run, self._task(run))
                outcomes = (news and (news[0], outcome_of(news[1])) for news in dispatcher)
            for news in outcomes:
                if news is not None:
                    n_before = len(self._outputs)
                    self._keep(*news)
                    self._stop_if_hopeless(trial)
                    if n_before < len(self._outputs) == N_TRIAL_RUNS:
                        self._check_layout(self.layout.settled(self._outputs.values()))
                n_failed = len(self._failures)
                bar.update(0, len(self._outputs) + n_failed, f"{n_failed} failed" * bool(n_failed))

    def _one_by_one(self, missing: list[Run], trial: list[Run]) -> Iterator[tuple[Run, Outcome] | None]:
        in_order, untried = deque(missing), deque(trial)
        while in_order:
            run = (untried if untried and not self._outputs else in_order).popleft()
            if run not in self._outputs and run not in self._failures:
                yield run, self._task(run)()

    def _task(self, run: Run) -> Task:
        return Task(
            attempt, self._caller, run.theta(), None if self._root_seed is None else run.seed(self._root_seed)
        )

    def _keep_uncollected(self, dispatcher: Dispatcher[Run]) -> None:
        for run, outcome in dispatcher.uncollected():
            self._keep(run, outcome)

    def _keep(self, run: Run, outcome: Outcome) -> None:
        self._add(run, outcome)
        if self._simulator is not None:
            self._simulator._tally.add(1, run in self._failures)
        # Even an output that does not fit is stored, since the index may be what is wrong.
        if self._store is not None and isinstance(outcome, Output):
            self._store.save(run, outcome)

    def _add(self, run: Run, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self._failures[run] = outcome
            return
        try:
            output = self.layout.read(outcome)
            self.layout.place(output)
        except ValueError as error:
            self._failures[run], self._unplaced[run] = Failure(str(error), is_mismatch=True), outcome
            self._outputs.pop(run, None)
        else:
            self._outputs[run] = output
            self._unplaced.pop(run, None)

    def _stop_if_hopeless(self, trial: list[Run]) -> None:
        if not trial or self._outputs or any(run not in self._failures for run in trial):
            return
        if len(kinds := {self._failures[run].kind for run in trial}) == 1:
            hint = _HOW_IT_IS_CALLED if kinds.pop().startswith(("TypeError", "IndexError")) else ""
            raise self.error(
                f"The first {len(trial)} runs, from all over the design, failed in the same way, so no more were "
                f"begun. {hint}If the simulator does work at other inputs, put such a row first."
            )

    def _settle(self) -> Layout:
        """Decide where the outputs lie, and fail the runs that then do not fit."""
        if (layout := self.layout.settled(self._outputs.values())) is not self.layout:
            self.layout = layout
            for run, output in list(self._outputs.items()):
                self._add(run, output)
        return layout

    def reduced(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the outputs (row, output), NaN for a row with no result; and a mean's standard error."""
        layout = self._settle()
        rows: list[list[np.ndarray]] = [[] for _ in range(len(self.design))]
        # In the plan's order, so that the sums do not depend on which run finished first.
        for run in filter(self._outputs.__contains__, self._runs):
            rows[run.row].append(layout.place(self._outputs[run]))
        mean, sd = np.full((2, len(rows), next((own[0].size for own in rows if own), 0)), np.nan)
        for row, outputs in enumerate(rows):
            if self.replicates == 1 and outputs:
                mean[row] = outputs[0]
            elif len(outputs) > 1:
                mean[row] = np.mean(outputs, axis=0)
                sd[row] = np.std(outputs - outputs[0], axis=0, ddof=1) / np.sqrt(len(outputs))
        return mean, sd if self.replicates > 1 else None

    @property
    def failures(self) -> pd.DataFrame:
        """The inputs, ``replicate`` and ``error`` of each failed run, under the design's row labels."""
        return self._table("error", {run: failure.reason for run, failure in self._failures.items()})

    def _table(self, name: str, entries: dict[Run, object]) -> pd.DataFrame:
        runs = sorted(entries, key=lambda run: (run.row, run.replicate))
        inputs = self.design.iloc[[run.row for run in runs]]
        notes = {"replicate": [run.replicate for run in runs], name: [entries[run] for run in runs]}
        return pd.concat([inputs, pd.DataFrame(notes, index=inputs.index)], axis=1)

    def report(self, summary: str, *, most: int = 10) -> str:
        """Return ``summary``, and then the first failures with their inputs."""
        lines = [
            f"Row {label}{f', replicate {replicate}' * (self.replicates > 1)} "
            f"({describe_inputs(list(self.design.columns), inputs)}):\n    " + error.replace("\n", "\n    ")
            for label, *inputs, replicate, error in self.failures[:most].itertuples(name=None)
        ]
        return "\n".join([summary, *lines])

    def error(self, summary: str) -> SimulatorError:
        are_misfits = self._failures and all(failure.is_mismatch for failure in self._failures.values())
        return (MismatchError if are_misfits else SimulatorError)(self.report(summary))

    @contextmanager
    def carried_by_errors(self, salvage: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Give any error the finished ``runs``, the ``failures``, and the ``ensemble`` that can be salvaged."""
        try:
            yield
        except BaseException as error:
            ensemble = salvage()
            finished = {run: _as_returned(output) for run, output in (self._unplaced | self._outputs).items()}
            vars(error).update(
                runs=self._table("output", finished), failures=self.failures, ensemble=ensemble
            )
            if finished:
                error.add_note(
                    f"This exception's attribute `runs` holds the {counted(len(finished), 'finished run')}"
                    f"{'.' if ensemble is None else ', and `ensemble` holds an Ensemble of them.'}"
                )
            raise


def _as_returned(output: Output) -> np.ndarray | pd.Series:
    if output.labels is None:
        return output.values
    table = pd.DataFrame(output.labels.coords())
    return pd.Series(output.values, table.set_index(list(table.columns)).index)


def _caller_of(simulator: AnySimulator, timeout: float | None) -> Caller:
    if isinstance(simulator, Simulator):
        options = {"stochastic": simulator.stochastic, "vectorized": simulator._caller.vectorized}
        return make_caller(simulator.fn, simulator._timeout if timeout is None else timeout, **options)
    if not callable(simulator):
        raise TypeError(f"The simulator must be a function, a Program or a Simulator, not {simulator!r:.80}.")
    return make_caller(simulator, timeout, stochastic=isinstance(simulator, Program) and simulator.stochastic)


def _as_called(design: pd.DataFrame, function: object) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the design in calling order, since a program names its inputs; and as that program reads it."""
    if not isinstance(function, Program):
        return design, design
    columns = match_names(function.inputs, list(design.columns))
    if sorted(columns) != list(range(design.shape[1])):
        raise ValueError(
            f"The design's columns are {listed(design.columns, most=50)}, but the program's inputs are "
            f"{listed(function.inputs, most=50)}. Give the design one column of that name for each."
        )
    seen = design.copy()
    for name, column in zip(function.inputs, design.columns[columns], strict=True):
        if design[column].dtype.kind == "f":
            seen[column] = as_written(name, design[column].tolist(), function._formats[name])
    return design.iloc[:, columns].set_axis(list(function.inputs), axis=1), seen


def _root_seed(random_seed: int | np.random.Generator | None, store: RunStore | None) -> int:
    if isinstance(random_seed, Integral):
        return int(random_seed)
    if random_seed is not None:
        return int(np.random.default_rng(random_seed).integers(2**63))
    stored = None if store is None else store.root_seed()
    return secrets.randbits(63) if stored is None else stored
