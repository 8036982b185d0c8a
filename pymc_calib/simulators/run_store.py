"""A folder with one file for each finished run, and one that tells which simulator made them."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from zipfile import BadZipFile

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import counted
from pymc_calib.data.units import Units
from pymc_calib.simulators.calls import squeezed
from pymc_calib.simulators.identity import Identity, Parts, differences
from pymc_calib.simulators.outputs import Output
from pymc_calib.simulators.program import Program
from pymc_calib.simulators.runs import Run, describe_inputs, digest
from pymc_calib.storage.folders import stamp_folder, write_atomically
from pymc_calib.storage.records import Record, pack, unpack

FORMAT = "ensemble runs"

_SIMULATOR_FILE = "simulator.npz"
_MOST_DIFFERENCES_SHOWN = 8


class SimulatorFolder:
    """A claimed folder of one simulator's ``records``. Nothing is written until :meth:`bind` has accepted it."""

    def __init__(self, folder: Path, kind: str, records: dict[str, Record]) -> None:
        self._folder, self._kind, self._records = folder, kind, records

    def bind(self, simulator: Callable, *, same_simulator: bool) -> None:
        """Refuse another simulator's runs, unless told otherwise. From here on they are this one's."""
        self._identity = Identity(simulator, self._folder)
        path, saved = self._folder / _SIMULATOR_FILE, {}
        if self._records and path.exists():
            saved = read_record(path, "Delete it, and pass same_simulator=True.")["parts"]
            changed = differences(saved, self._identity.parts)
        else:
            recorded = {record.get("simulator") for record in self._records.values()}
            is_changed = recorded and recorded != {_version_1_digest(simulator)}
            changed = (
                ["the function's source, or the command, templates or environment"] if is_changed else []
            )
        if changed and not same_simulator:
            more = len(changed) - _MOST_DIFFERENCES_SHOWN
            raise self._refusal(
                f"by another simulator. What differs: {'; '.join(changed[:_MOST_DIFFERENCES_SHOWN])}"
                f"{f'; and {more} more' * (more > 0)}. They were left as they were. If this one gives the same "
                "outputs, as after mending a crash, pass same_simulator=True"
            )
        self._parts: Parts = self._identity.parts | {label: None for label in saved if saved[label] is None}
        if saved and not changed:
            self._parts = saved
        else:
            stamp_folder(self._folder, self._kind)
            self._save_simulator()

    def disregard_own_state(self) -> None:
        """What changes while the simulator runs is its own doing, and must not count as a change next time."""
        if state := [label for label in self._identity.own_state() if self._parts.get(label)]:
            self._parts = self._parts | dict.fromkeys(state)
            self._save_simulator()

    def _save_simulator(self) -> None:
        self._write(_SIMULATOR_FILE, {"parts": self._parts})

    def _write(self, name: str, record: Record) -> None:
        try:
            write_atomically(self._folder / name, pack(record))
        except OSError as error:
            error.add_note(f"The earlier runs are safe in {self._folder}. The same call goes on from them.")
            raise

    def _refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The runs in {self._folder} were made {difference}. To start afresh, use a new folder."
        )


class RunStore(SimulatorFolder):
    """The runs of a design."""

    def __init__(self, folder: Path) -> None:
        records = {
            path.stem.removeprefix("run_"): read_record(path, "Delete it, and its run will be made again.")
            for path in sorted(folder.glob("run_*.npz"))
        }
        super().__init__(folder, FORMAT, records)
        self._has_saved = False

    def root_seed(self) -> int | None:
        """Return the seed that the stored runs share, if they are stochastic."""
        return next((record["root_seed"] for record in self._records.values()), None)

    def check(
        self, runs: Sequence[Run], names: list[str], root_seed: int | None, shape: tuple[int, ...] | None
    ) -> None:
        """Refuse runs that were made in another way, and a design that lacks the inputs of one."""
        self._origin = {"names": names, "root_seed": root_seed}
        for record in self._records.values():
            if record["names"] != names:
                raise self._refusal(f"with the inputs {record['names']}, not {names}")
            if (record["root_seed"] is None) != (root_seed is None):
                kind = "deterministic" if record["root_seed"] is None else "stochastic"
                raise self._refusal(f"by a {kind} simulator, which this is not")
            if record["root_seed"] != root_seed:
                raise self._refusal(f"with random_seed={record['root_seed']}, not {root_seed}")
        # One stored run may have been cut short.
        shapes = [record["output"].shape for record in self._records.values() if not record.get("labels")]
        if (
            shape is not None
            and len(shapes) > 1
            and {*map(squeezed, shapes)} == {squeezed(shapes[0])} != {squeezed(shape)}
        ):
            raise self._refusal(f"with outputs of shape {shapes[0]}, not {shape}")
        rows = {run.inputs for run in runs}
        if strangers := [record for record in self._records.values() if tuple(record["inputs"]) not in rows]:
            first = min(strangers, key=lambda record: record["row"])
            raise self._refusal(
                f"for another design: this one lacks the inputs of {counted(len(strangers), 'stored run')}, "
                f"such as {describe_inputs(first['names'], first['inputs'])}, which was row {first['row']}. "
                "Rows may be added, but not changed. To get the same design again, give it a random_seed, or "
                "read it with pd.read_csv(..., float_precision='round_trip')"
            )

    def output_of(self, run: Run) -> Output | None:
        if (record := self._records.get(run.key)) is None:
            return None
        units = Units(**record.get("units", {}))
        if labels := record.get("labels"):
            return Output(record["output"], OutputIndex.from_record(labels), record["form"], units)
        return Output(record["output"], units=units)

    def save(self, run: Run, output: Output) -> None:
        record = self._origin | {"row": run.row, "inputs": run.inputs, "replicate": run.replicate}
        record["output"] = output.values
        if output.labels is not None:
            record |= {"labels": output.labels.to_record(), "form": output.form}
        if output.units != Units():
            record["units"] = vars(output.units)
        if not self._has_saved:
            self._has_saved = True
            self.disregard_own_state()
        self._write(f"run_{run.key}.npz", record)


def _version_1_digest(simulator: Callable) -> str:
    """Return all that version 1 of the format recorded of a simulator, with each run."""
    if isinstance(simulator, Program):
        words = [Path(word).name if os.path.isabs(word) else word for word in simulator._command]
        texts = [text.decode(errors="replace") for text in simulator._templates.values()]
        return digest([words, texts, simulator._environment])
    try:
        return digest(inspect.getsource(simulator))
    except (OSError, TypeError):  # Compiled code, or a callable object.
        return digest(getattr(simulator, "__name__", type(simulator).__name__))


def read_record(path: Path, remedy: str) -> Record:
    try:
        return unpack(path.read_bytes())
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged. {remedy}") from error
