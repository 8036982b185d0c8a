"""The warm-up's schedule, and what the moves remember of it."""

import math
from typing import NamedTuple

import numpy as np

from pymc_calib.storage.records import Record

_REFITS = (0.12, 0.25, 0.5, 0.85)
_FEWEST_ITERATIONS_FOR_A_REFIT = 10
_MOST_REMEMBERED = 2400


class Phase(NamedTuple):
    """One iteration's part in warm-up. Step sizes change at ``rate``, which is 0 after warm-up."""

    rate: float = 0.0
    refits: bool = False


def phase_at(iteration: int, n_tune: int) -> Phase:
    refits = iteration >= _FEWEST_ITERATIONS_FOR_A_REFIT and any(
        iteration == int(share * n_tune) for share in _REFITS
    )
    return Phase(1 / math.sqrt(1 + iteration / 8), refits)


def remember(record: Record, points: np.ndarray | list[np.ndarray]) -> None:
    record["history"] = np.vstack([record["history"], points])[-_MOST_REMEMBERED:]


def recall(record: Record) -> np.ndarray:
    """Return the points so far, and forget the earliest, which remember the start."""
    history = record["history"] = record["history"][len(record["history"]) // 8 :]
    return history


def accepts(log_ratio: float, rng: np.random.Generator) -> bool:
    return log_ratio > -rng.exponential()


def chance(log_ratio: float) -> float:
    return math.exp(min(log_ratio, 0.0)) if log_ratio > -math.inf else 0.0
