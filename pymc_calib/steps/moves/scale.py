"""The scale on which a mixture is fitted and proposes.

PyMC samples a bounded variable as its log odds x. A uniform prior then has long tails, and a straight ridge bends
sharply near the bounds, where a chain sticks. So the mixture sees z, with x = z √(a + b z²), which is within 1% of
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
