"""The scale on which the joint and the gradient moves work.

PyMC samples a bounded variable as its log odds x. A uniform prior then has long tails, and a straight ridge bends
sharply near the bounds, where a chain sticks. So the moves see z, with x = z √(a + b z²), which is within 1% of
the normal score.
"""

import numpy as np

_A, _B = 8 / np.pi, 0.25


def to_scores(rows: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """Map the columns at ``bounded`` from x to z."""
    scores, own = rows.copy(), rows[..., bounded]
    scores[..., bounded] = own * np.sqrt(2 / (_A + np.sqrt(_A**2 + 4 * _B * own**2)))
    return scores


def from_scores(scores: np.ndarray, bounded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert :func:`to_scores`, and give the logarithm of each row's Jacobian."""
    rows, own = scores.copy(), scores[..., bounded]
    ratios = np.sqrt(_A + _B * own**2)
    rows[..., bounded] = own * ratios
    return rows, np.log(2 * ratios - _A / ratios).sum(axis=-1)


def pulled_back(scores: np.ndarray, bounded: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Turn a log density's ``gradient`` in x into that in z, with the Jacobian's term."""
    gradient, own = gradient.copy(), scores[bounded]
    inner, outer = _A + _B * own**2, _A + 2 * _B * own**2
    gradient[bounded] = gradient[bounded] * outer / np.sqrt(inner) + _B * own * (4 / outer - 1 / inner)
    return gradient


def ends_as_scores(
    centres: np.ndarray, scales: np.ndarray, bounded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and scales of the same stretches in z."""
    ends = to_scores(centres + np.outer([-1.5, 1.5], scales), bounded)
    return ends.mean(axis=0), np.ptp(ends, axis=0) / 3
