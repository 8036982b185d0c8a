"""Calls of a stochastic simulator in rounds, each kept as it finishes. They may be too many for a file each."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from pymc_calib.data.messages import counted
from pymc_calib.simulators.dispatch import Dispatcher, Task
from pymc_calib.simulators.run_store import SimulatorFolder, read_record
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.folders import claim_folder
from pymc_calib.storage.progress import ProgressDisplay
from pymc_calib.storage.records import Record

FORMAT = "learning calls"

_CALLS_FILE = "calls.rows"
_MOST_VECTORIZED = 1000  # Points in one call: enough to spread its overhead, and little to lose.
_TASKS_PER_ROUND = 128  # More than a node has cores, and few enough that sending them costs little.


class _Store(SimulatorFolder):
    """A record for each round's plan, and one file to which every finished call is appended."""

    def __init__(self, folder: Path) -> None:
        paths = sorted(folder.glob("round_*.npz"))
        super().__init__(
            folder, FORMAT, {path.stem: read_record(path, "Use a new folder.") for path in paths}
        )
        self.plans, self.calls_path = list(self._records.values()), folder / _CALLS_FILE

    def add(self, number: int, plan: Record) -> None:
        self._write(f"round_{number:04}.npz", plan)


class Rounds:
    """The ``plans`` of the rounds so far, and all their ``thetas`` and ``outputs``, which are NaN for a failure."""

    def __init__(self, simulator: Simulator, n_inputs: int, bar: ProgressDisplay) -> None:
        self._simulator, self._bar = simulator, bar
        self.plans: list[Record] = []
        self.thetas, self.outputs = np.empty((0, n_inputs)), np.empty((0, *simulator.shape))
        self._seeds, self._is_done = np.empty(0, np.int64), np.empty(0, bool)
        self._layout = np.dtype([("number", "<i8"), ("output", "<f8", simulator.shape)])
        self._store: _Store | None = None

    @contextmanager
    def kept(self, checkpoint: str | os.PathLike[str] | None, *, same_simulator: bool) -> Iterator[None]:
        """Go on from a checkpoint, if there is one, and give any error the finished calls as its ``runs``."""
        with ExitStack() as stack:
            if checkpoint is not None:
                self._resume(
                    _Store(stack.enter_context(claim_folder(checkpoint, FORMAT))), same_simulator, stack
                )
            try:
                yield
            except BaseException as error:
                runs = (
                    pd.DataFrame(self.thetas)
                    .add_prefix("theta_")
                    .assign(output=list(self.outputs))[self._is_done]
                )
                vars(error)["runs"] = runs
                stored = (
                    "." if checkpoint is None else f", which are also kept in {checkpoint} for the next try."
                )
                error.add_note(
                    f"This exception's attribute `runs` holds the {counted(len(runs), 'call')} made{stored}"
                )
                raise

    def _resume(self, store: _Store, same_simulator: bool, stack: ExitStack) -> None:
        for plan in store.plans:
            saved, now = (
                (plan["thetas"].shape[1], tuple(plan["shape"])),
                (self.thetas.shape[1], self._simulator.shape),
            )
            if saved != now:
                raise store._refusal(
                    "with {} inputs and outputs of shape {}, not {} and {}".format(*saved, *now)
                )
            self._extend(plan)
        store.bind(self._simulator.fn, same_simulator=same_simulator)
        self._file = stack.enter_context(store.calls_path.open("a+b"))
        count = store.calls_path.stat().st_size // self._layout.itemsize
        rows = np.fromfile(store.calls_path, self._layout, count)
        # Numbers start at 1, so that the zeros which a power cut may leave are no call.
        rows = rows[(rows["number"] > 0) & (rows["number"] <= len(self.thetas))]
        self.outputs[rows["number"] - 1], self._is_done[rows["number"] - 1] = rows["output"], True
        self._file.truncate(count * self._layout.itemsize)  # A kill may have cut the last row short.
        self._store = store
        stack.callback(self._settle)

    def _settle(self) -> None:
        if self._store is not None:
            with suppress(OSError):  # The disk may be full, and that error is on its way.
                os.fsync(self._file.fileno())
                self._store.disregard_own_state()

    def add(self, thetas: np.ndarray, seeds: np.ndarray, **notes: object) -> None:
        """Plan a round. The ``notes`` are kept in its plan."""
        plan = {"thetas": thetas, "seeds": seeds, "shape": self._simulator.shape, **notes}
        if self._store is not None:
            self._store.add(len(self.plans), plan)
        self._extend(plan)

    def _extend(self, plan: Record) -> None:
        count = len(plan["thetas"])
        self.plans.append(plan)
        self.thetas, self._seeds = (
            np.vstack([self.thetas, plan["thetas"]]),
            np.append(self._seeds, plan["seeds"]),
        )
        self.outputs = np.concatenate([self.outputs, np.full((count, *self._simulator.shape), np.nan)])
        self._is_done = np.append(self._is_done, np.zeros(count, bool))

    def finish(self) -> None:
        """Make the planned calls that are missing."""
        simulator, missing = self._simulator, np.flatnonzero(~self._is_done)
        self._n_before = self._n_done = len(self.thetas) - len(missing)
        size = _MOST_VECTORIZED if simulator._caller.vectorized else 1
        if simulator.executor is not None and (size > 1 or self._store is None):
            size = 1 + len(missing) // _TASKS_PER_ROUND
        parts = [missing[start : start + size] for start in range(0, len(missing), size)]
        if simulator.executor is None:
            for rows in parts:
                self._keep(rows, simulator.run(self.thetas[rows], self._seeds[rows]))
        else:
            self._finish_on_executor(parts)
        self._settle()
        self._bar.update(0, self._n_done, "learning")

    def _finish_on_executor(self, parts: list[np.ndarray]) -> None:
        simulator, misfits = self._simulator, []
        assert simulator.executor is not None

        def collect(part: int, result: tuple) -> None:
            outputs, misfit = result
            misfits.extend([misfit] if misfit else [])
            # Until some output has had the right shape, a wrong one may be the user's mistake, and is not kept.
            simulator._has_answered |= not np.isnan(outputs).all()
            simulator._tally.add(
                len(outputs), int(np.isnan(outputs).reshape(len(outputs), -1).any(axis=1).sum())
            )
            if simulator._has_answered or not misfit:
                self._keep(parts[part], outputs)

        with closing(Dispatcher[int](simulator.executor)) as dispatcher:
            for part, rows in enumerate(parts):
                if simulator._rounding is not None:
                    simulator._rounding.note(self.thetas[rows])
                dispatcher.add(part, Task(simulator._caller.run, self.thetas[rows], self._seeds[rows]))
            try:
                for news in dispatcher:
                    if news is None:
                        self._bar.tick()
                    else:
                        collect(news[0], news[1].result())
                    if len(misfits) > _TASKS_PER_ROUND and not simulator._has_answered:
                        break
            finally:
                for part, result in dispatcher.uncollected():
                    collect(part, result)
        if misfits and not simulator._has_answered:
            raise misfits[0]

    def _keep(self, rows: np.ndarray, outputs: np.ndarray) -> None:
        self.outputs[rows], self._is_done[rows] = outputs, True
        if self._store is not None:
            stored = np.empty(len(rows), self._layout)
            stored["number"], stored["output"] = rows + 1, outputs
            self._file.write(stored.tobytes())
            self._file.flush()
            if self._n_done == self._n_before:
                self._settle()
        self._n_done += len(rows)
        self._bar.update(0, self._n_done)
