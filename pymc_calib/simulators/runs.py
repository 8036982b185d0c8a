"""The single runs of a design: what tells them apart, their seeds, and making them anywhere."""

import hashlib
import json
import queue
import traceback
from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from pymc_calib.simulators.calls import (
    Caller,
    MismatchError,
    SetupError,
    SimulatorError,
    Task,
    may_be_garbled,
)

_SECONDS_TO_WAIT = 0.5


@dataclass(frozen=True)
class Run:
    """One call. ``twin`` counts the earlier rows of the design that have the same inputs."""

    row: int
    inputs: tuple[float | str, ...]
    twin: int
    replicate: int

    @cached_property
    def key(self) -> str:
        """A name that depends on neither the row's position nor the worker."""
        return digest([self.inputs, self.twin, self.replicate])

    def seed(self, root_seed: int) -> int:
        return int(digest([root_seed, self.key])[:15], 16)

    def theta(self) -> np.ndarray:
        has_labels = any(isinstance(value, str) for value in self.inputs)
        return np.array(self.inputs, dtype=object if has_labels else float)


@dataclass(frozen=True)
class Failure:
    """Why a run gave no output. It is text, since not every exception can cross between processes."""

    reason: str
    is_mismatch: bool = False


type Outcome = np.ndarray | Failure
# None marks a wait without news, so that the consumer can keep its own time.
type Outcomes = Generator[tuple[Run, Outcome] | None]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def plan_runs(design: pd.DataFrame, replicates: int) -> list[Run]:
    """Return every run: all first replicates before any second, so that a stopped job covers the design."""
    seen: Counter[tuple] = Counter()
    rows = []
    for values in design.itertuples(index=False, name=None):
        inputs = tuple(value if isinstance(value, str) else float(value) for value in values)
        rows.append((inputs, seen[inputs]))
        seen[inputs] += 1
    return [
        Run(row, inputs, twin, replicate)
        for replicate in range(replicates)
        for row, (inputs, twin) in enumerate(rows)
    ]


def make_runs(caller: Caller, runs: Sequence[Run], root_seed: int, executor: Executor | None) -> Outcomes:
    """Yield each run's outcome as soon as it is known. Closing the stream cancels the runs not yet begun."""
    tasks = (
        (run, Task(attempt, caller, run.theta(), run.seed(root_seed) if caller.stochastic else None))
        for run in runs
    )
    if executor is None:
        yield from ((run, task()) for run, task in tasks)
        return
    finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
    pending: dict[Future, tuple[Run, Task | None]] = {}

    def submit(run: Run, task: Task, *, is_last_try: bool) -> None:
        future = executor.submit(task)
        pending[future] = run, None if is_last_try else task
        future.add_done_callback(finished.put)

    try:
        for run, task in tasks:
            submit(run, task, is_last_try=False)
        while pending:
            try:
                future = finished.get(timeout=_SECONDS_TO_WAIT)
            except queue.Empty:
                yield None
                continue
            run, second_try = pending.pop(future)
            if second_try is not None and may_be_garbled(future):
                submit(run, second_try, is_last_try=True)
            else:
                yield run, _outcome_of(future)
    finally:
        for future in pending:
            future.cancel()


def attempt(caller: Caller, theta: np.ndarray, seed: int | None) -> Outcome:
    """Make one call. Only a mistake that would spoil every run is raised."""
    try:
        output = caller.call(theta, seed)
    except MismatchError as error:
        return Failure(str(error), is_mismatch=True)
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        return Failure(_described(error))
    if np.isnan(output).all():
        return Failure("It returned NaN.")
    return Failure("It returned an infinity.") if np.isinf(output).any() else output


def _outcome_of(future: Future) -> Outcome:
    try:
        return future.result()
    except SetupError:
        raise
    except (BrokenExecutor, CancelledError) as error:
        raise SimulatorError(
            f"The executor stopped before the runs were done ({type(error).__name__}: {error}). If the "
            "simulator crashed a worker, give a `timeout`, which puts each call in a process of its own."
        ) from error
    except Exception as error:  # Dask gives up on a task that has killed several workers.
        return Failure(f"{type(error).__name__}: {error}")


def _described(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(frame.filename).parent == Path(__file__).parent
    return text if is_ours else f'{text}\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
