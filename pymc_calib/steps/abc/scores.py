"""Normal scores: a monotone change of scale that makes fits indifferent to units and to heavy tails."""

import numpy as np
from scipy.special import ndtri


def normal_scores(rows: np.ndarray) -> np.ndarray:
    """Replace each entry by the normal quantile of its rank in its column. Ties share a score."""
    return np.column_stack([scores[places] for _, places, scores in map(_levels, rows.T)])


def score_among(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each value's score among a column of ``rows``, extended linearly beyond their range."""
    return np.array([_score(value, column) for value, column in zip(values, rows.T, strict=True)])


def _levels(column: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    levels, places, counts = np.unique(column, return_inverse=True, return_counts=True)
    return levels, places, ndtri((np.cumsum(counts) - counts / 2) / len(column))


def _score(value: float, column: np.ndarray) -> float:
    levels, _, scores = _levels(column)
    if len(levels) == 1 or levels[0] <= value <= levels[-1]:
        return float(np.interp(value, levels, scores))
    inward = max(1, len(levels) // 6)
    end, inner = (0, inward) if value < levels[0] else (-1, -1 - inward)
    with np.errstate(over="ignore"):
        beyond = (value - levels[end]) / (levels[end] - levels[inner]) * (scores[end] - scores[inner])
    return float(scores[end] + np.clip(beyond, -1e3, 1e3))
