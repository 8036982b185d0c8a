"""Checkpoints: a folder from which a run goes on exactly, and whose draws can be read at any time.

Each chain has a file of rows that only grows, and a state that is replaced atomically after the rows are on
disk. The state says how many rows count, so a kill at any moment leaves the last save whole.
"""

import os
import time
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import xarray as xr

from pymc_calib.sampling.ceiling import Spending
from pymc_calib.sampling.chain import ChainHistory, ChainState, rows_by_chain
from pymc_calib.sampling.identity import differences_between, refuse_another_run
from pymc_calib.sampling.probes import probe_from_version_1
from pymc_calib.sampling.result import build_result, common_draws, run_attributes
from pymc_calib.sampling.rows import row_dtype
from pymc_calib.steps.memory import from_record, to_record
from pymc_calib.storage.folders import check_folder, read_whole, stamp_folder, write_atomically
from pymc_calib.storage.records import Record, pack, unpack

FORMAT = "checkpoint"
SECONDS_BETWEEN_SAVES = 2.0  # A kill then costs less work than starting again does.

_NEW_DEFAULTS = (
    " It was written by pymc_calib 0.1.0, whose defaults made another model. CHANGELOG.md says how to finish such a "
    "run, and open_checkpoint reads its draws."
)

# On a slow disk, saves are spaced out to take this share of the time, up to the longest pause.
_SHARE_OF_TIME = 0.02
_LONGEST_PAUSE = 60.0
_RUN_FILE = "run.npz"
_MODEL_FILE = "model.npz"
_PROBES_FILE = "probes.npz"


def open_checkpoint(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read the draws that a running, killed or finished job has saved.

    Parameters
    ----------
    path
        The folder that was given to :func:`sample` as ``checkpoint``. It is not changed.

    Returns
    -------
    xarray.DataTree
        The groups that :func:`sample` returns. Chains of unequal length are cut to one length, and the
        shortest are left out if that keeps more draws. While all are in warm-up, ``posterior`` is empty.

    Raises
    ------
    ValueError
        If the folder is no checkpoint, holds no save yet, is damaged, or was written by a newer release.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_calib as pmc
    >>> with pm.Model() as model:
    ...     slope = pm.Normal("slope")
    ...     step = pmc.OneAtATimeSlice()
    >>> idata = pmc.sample(model, step=step, cores=1, random_seed=1, checkpoint="run", progressbar=False)
    >>> pmc.open_checkpoint("run").posterior["slope"].shape
    (4, 1000)
    """
    folder = Path(path).expanduser()
    check_folder(folder, FORMAT)
    run = saved_run(folder)
    if run is None:
        raise ValueError(f"Nothing has been saved in {folder} yet. A run first saves after a few seconds.")
    histories = [
        saved for chain in range(run["chains"]) if (saved := _read_chain(folder, chain, run["tune"])[0])
    ]
    rows = rows_by_chain(histories)
    description = _read_record(folder / _MODEL_FILE)
    has_ended = all(history.state.calls.exhausted for history in histories)
    return build_result(
        description,
        common_draws(rows, keep_chains=has_ended),
        run_attributes(run["random_seed"], run["tune"], run["steps"]),
    )


def saved_run(folder: Path) -> Record | None:
    """Return the identity of the run whose work a checkpoint holds, or None if it holds no work."""
    if not any(folder.glob("chain_*.npz")):
        return None
    return _read_record(folder / _RUN_FILE)


class Checkpoint:
    """Loads and saves one run's chains, in a folder that the caller has claimed."""

    def __init__(self, folder: Path, identity: Record, description: Record) -> None:
        self.folder, self._tune = folder, identity["tune"]
        if (saved := saved_run(folder)) is None:
            stamp_folder(folder, FORMAT)
            (folder / _PROBES_FILE).unlink(missing_ok=True)
            write_atomically(folder / _MODEL_FILE, pack(description))
            write_atomically(folder / _RUN_FILE, pack(identity))
        else:
            is_of_other_defaults = check_folder(folder, FORMAT) == 1 and any(
                "calib_record" in label for label in saved["parts"]
            )
            refuse_another_run(
                differences_between(saved, identity), folder, _NEW_DEFAULTS * is_of_other_defaults
            )
        # For each chain, the iterations that are on disk and the checksum of their rows.
        self._saved = [(0, 0)] * identity["chains"]
        self._exhausted = [0.0] * identity["chains"]
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    def load(self, chain: int) -> ChainHistory | None:
        """Return what was saved of a chain, if anything."""
        history, checksum = _read_chain(self.folder, chain, self._tune)
        if history is not None:
            self._saved[chain] = history.state.iteration, checksum
            self._exhausted[chain] = history.state.calls.exhausted
        return history

    def load_probes(self) -> list[Record]:
        """Return what was noted of the simulators. Version 1 kept that in the first chain's state."""
        if (self.folder / _PROBES_FILE).exists():
            return _read_record(self.folder / _PROBES_FILE)["probes"]
        states = [_read_record(file) for file in self.folder.glob("chain_*.npz")]
        if not all("probes" in state for state in states):
            raise _damaged(self.folder / _PROBES_FILE)
        return [probe_from_version_1(probe) for state in states for probe in state["probes"] or []]

    def save_if_due(self, histories: list[ChainHistory]) -> None:
        if time.monotonic() >= self._next_save:
            self.save(histories)

    def save(self, histories: list[ChainHistory]) -> None:
        started = time.monotonic()
        try:
            for history in histories:
                self._save_chain(history)
        except OSError as error:
            error.add_note(f"The checkpoint could not be saved in {self.folder}. Its last save is intact.")
            raise
        pause = min((time.monotonic() - started) / _SHARE_OF_TIME, _LONGEST_PAUSE)
        self._next_save = time.monotonic() + max(pause, SECONDS_BETWEEN_SAVES)

    def _save_chain(self, history: ChainHistory) -> None:
        state = history.state
        iteration, checksum = self._saved[state.chain]
        has_run_out = state.calls.exhausted > self._exhausted[state.chain]
        if state.iteration == iteration and not (has_run_out and (self.folder / _PROBES_FILE).exists()):
            return
        if history.probes is not None:  # They come with a chain's first segment, so precede any new state.
            stamp_folder(self.folder, FORMAT)
            write_atomically(self.folder / _PROBES_FILE, pack({"probes": history.probes}))
            history.probes = None
        state_file, rows_file = _chain_files(self.folder, state.chain)
        n_saved = max(0, iteration - self._tune)
        if (rows := history.rows(n_saved, state.iteration - self._tune)) is not None:
            content = rows.tobytes()
            _write_at(rows_file, n_saved * rows.itemsize, content)
            checksum = zlib.crc32(content, checksum)
        record = {
            "chain": state.chain,
            "iteration": state.iteration,
            "point": state.point,
            "steps": state.steps,
            "layout": state.layout,
            "calls": to_record(state.calls),
            "checksum": checksum,
        }
        write_atomically(state_file, pack(record))
        self._saved[state.chain] = state.iteration, checksum
        self._exhausted[state.chain] = state.calls.exhausted


def _write_at(path: Path, offset: int, content: bytes) -> None:
    """Write over whatever an unfinished save left at ``offset``."""
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _chain_files(folder: Path, chain: int) -> tuple[Path, Path]:
    return folder / f"chain_{chain}.npz", folder / f"chain_{chain}.rows"


def _read_chain(folder: Path, chain: int, tune: int) -> tuple[ChainHistory | None, int]:
    """Return what was saved of a chain, if anything, and the checksum of its rows."""
    state_file, rows_file = _chain_files(folder, chain)
    if not state_file.exists():
        return None, 0
    record = _read_record(state_file)
    calls = from_record(Spending, record.get("calls", {}))
    state = ChainState(
        record["chain"], record["iteration"], record["point"], record["steps"], record["layout"], calls
    )
    checksum = record["checksum"]
    if state.layout is None:
        return ChainHistory(state), checksum
    if not rows_file.exists():
        raise _damaged(rows_file)
    rows = np.fromfile(rows_file, row_dtype(state.layout), state.iteration - tune)
    if len(rows) < state.iteration - tune or zlib.crc32(rows.view(np.uint8).data) != checksum:
        raise _damaged(rows_file)
    return ChainHistory(state, rows), checksum


def _read_record(file: Path) -> Record:
    try:
        return unpack(read_whole(file))
    except (FileNotFoundError, EOFError, ValueError, BadZipFile) as error:
        raise _damaged(file) from error


def _damaged(file: Path) -> ValueError:
    return ValueError(
        f"{file} is missing or damaged. Copy the whole checkpoint folder again, or start in a new folder."
    )
