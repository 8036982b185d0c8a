"""Folders that hold one of our formats, and that one run at a time may write to."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pymc_calib.storage.files import PARTIAL_SUFFIX, write_atomically
from pymc_calib.storage.formats import check_stamp, stamp

_STAMP_FILE = "pymc_calib.json"
_LOCK_FILE = "pymc_calib.lock"

# A POSIX lock keeps other processes out, but not other threads. Entries are (process id, folder).
_claims: dict[tuple[int, Path], object] = {}


@contextmanager
def claim_folder(path: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """Create or recognise a folder of the format ``kind``, and keep other runs out while the block lasts.

    A folder that is refused is left as it was.
    """
    folder = Path(path).expanduser().resolve()
    if folder.is_file():
        raise ValueError(f"{folder} is a file, but the {kind} needs a folder. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    if not _is_unused(folder):
        if not (folder / _STAMP_FILE).exists():
            raise ValueError(
                f"{folder} holds other files, and is not a {kind} folder. Choose a new or empty folder."
            )
        check_folder(folder, kind)
    with _exclude_threads(folder), _exclude_processes(folder):
        if _is_unused(folder):
            write_atomically(folder / _STAMP_FILE, json.dumps(stamp(kind)).encode())
        yield folder


def check_folder(folder: Path, kind: str) -> None:
    """Refuse a folder that this release cannot read as the format ``kind``. Reading needs no claim."""
    if not (folder / _STAMP_FILE).is_file():
        raise ValueError(f"{folder} is not a {kind} folder: it has no {_STAMP_FILE}. Check the path.")
    try:
        record = json.loads((folder / _STAMP_FILE).read_bytes())
    except ValueError:
        raise ValueError(
            f"{folder / _STAMP_FILE} is damaged. Copy the folder again, or use another."
        ) from None
    check_stamp(record, kind, folder)


def _is_unused(folder: Path) -> bool:
    left_by_a_killed_claim = {_LOCK_FILE, _STAMP_FILE + PARTIAL_SUFFIX}
    return all(entry.name in left_by_a_killed_claim for entry in folder.iterdir())


@contextmanager
def _exclude_threads(folder: Path) -> Iterator[None]:
    key, claim = (os.getpid(), folder), object()
    if _claims.setdefault(key, claim) is not claim:
        raise _in_use(folder, "another run in this process")
    try:
        yield
    finally:
        del _claims[key]


@contextmanager
def _exclude_processes(folder: Path) -> Iterator[None]:
    # Unlike flock, lockf is not inherited by forked workers, so it ends with this process, however that dies.
    with (folder / _LOCK_FILE).open("ab") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _in_use(folder, "another process") from None
        yield


def _in_use(folder: Path, user: str) -> ValueError:
    return ValueError(f"{folder} is in use by {user}. Wait for it to end, or choose another folder.")
