"""Refusing, before it is allocated, what would not fit in memory; and what would take days."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# By the controller that /proc/self/cgroup names, which is none in version 2: the files that hold a group's
# cap and its use, and the prefix of the statistics that include its subgroups.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class MemoryLimitError(MemoryError, ValueError):
    """A problem is too large for the memory that this process may use."""


class TimeLimitError(ValueError):
    """A problem is so large that, by an estimate from its sizes, nobody would wait for it."""


def check_fits_in_memory(n_numbers: float, what: str, remedy: str) -> None:
    """Raise MemoryLimitError, which names ``what`` and the ``remedy``, unless so many doubles fit."""
    free, cap = min(_free_bytes())
    if 8 * n_numbers > free:
        raise MemoryLimitError(
            f"{what} needs about {8 * n_numbers / 1e9:,.1f} GB, but {max(free, 0) / 1e9:,.1f} GB of memory is "
            f"free{cap}. {remedy}"
        )


def _free_bytes() -> Iterator[tuple[int, str]]:
    """Yield the room on the machine and under each cap, with words that name the cap."""
    yield psutil.virtual_memory().available, ""
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for limit, taken, option in [(psutil.RLIMIT_AS, used.vms, "-v"), (psutil.RLIMIT_DATA, used.data, "-d")]:
        if (cap := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
            yield cap - taken, f" under `ulimit {option}`"
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _CGROUP_FILES:
                yield from _free_in_cgroups(controller, Path(group.lstrip("/")))


def _free_in_cgroups(controller: str, group: Path) -> Iterator[tuple[int, str]]:
    """A scheduler caps a job, and runs its steps in groups below that one. A container sees only the top."""
    cap_file, use_file, prefix = _CGROUP_FILES[controller]
    for level in [group, *group.parents]:
        folder = _ROOT / "sys/fs/cgroup" / controller / level
        with suppress(OSError, ValueError):  # The level is hidden, or its cap is "max".
            room = int((folder / cap_file).read_text()) - int((folder / use_file).read_text())
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            # Cached files count as used, but the kernel drops them to make room.
            cache = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield room + cache, " under this job's or container's cap (a cgroup)"
