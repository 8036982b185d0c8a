"""Where a curve's main feature lies, as a polynomial in the inputs, if it leaves the grid in some of the runs.

A warp that keeps the grid's ends cannot follow such a feature: a pulse that arrives too late, or an ignition that
does not come.
"""

import numpy as np

# A feature is on the grid if it is at least this share of a strong one's size, and is not at an end.
_VISIBLE, _STRONG = 0.3, 0.9
# It must be off the grid in so many runs, and on it in so many for each term of the polynomial.
_FEWEST_LOST, _RUNS_PER_TERM = 3, 3
# The inputs must explain all but this share of its place's variance. The emulator learns the rest.
_UNEXPLAINED = 0.005
# One that should lie this far within the grid's ends must show, however faintly, this near its place.
_CLEARANCE = 0.1


def follow_feature(terms: np.ndarray, degrees: np.ndarray, samples: np.ndarray) -> np.ndarray | None:
    """Return the coefficients of the ``terms`` for the place of a peak, a dip, a rise or a fall, from 0 to 1.

    ``samples`` (runs, places) are evenly spaced. None if no such feature both leaves the grid and follows the inputs.
    """
    heights, slopes = samples - np.median(samples, axis=1, keepdims=True), np.gradient(samples, axis=1)
    best, least = None, _UNEXPLAINED
    for signal in (heights, -heights, slopes, -slopes):
        places, is_seen = _summits(signal)
        for count in np.unique(np.searchsorted(degrees, degrees[1:], side="right")):
            if is_seen.sum() < _RUNS_PER_TERM * count:
                break
            coefficients, missed = _regression(terms[:, :count], places, is_seen)
            if missed < least:
                best, least = np.pad(coefficients, (0, len(degrees) - count)), missed
    return best


def _summits(signal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run's signal is highest, between samples by a parabola, and whether that is a feature."""
    top, last = signal.argmax(axis=1), signal.shape[1] - 1
    before, at, after = np.take_along_axis(signal, top.clip(1, last - 1)[:, None] + np.arange(-1, 2), 1).T
    bend = np.minimum(before - 2 * at + after, -np.finfo(float).tiny)
    is_seen = (top > 0) & (top < last) & (at > _VISIBLE * np.quantile(signal.max(axis=1), _STRONG))
    return (top + np.where(is_seen, before - after, 0.0) / (2 * bend)) / last, is_seen


def _regression(terms: np.ndarray, places: np.ndarray, is_seen: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coefficients, and the share of the places' variance that they miss in runs left out."""
    inverse = np.linalg.pinv(terms[is_seen])
    predicted = terms @ (coefficients := inverse @ places[is_seen])
    errors = (predicted - places)[is_seen] / np.maximum(1 - np.vecdot(terms[is_seen], inverse.T), 1e-3)
    outside = np.abs(predicted - 0.5) - 0.5
    is_astray = (outside < -_CLEARANCE) & (np.abs(predicted - places) > _CLEARANCE)
    if is_astray.any() or (outside > 0).sum() < _FEWEST_LOST or not places[is_seen].var():
        return coefficients, np.inf
    return coefficients, float(np.mean(errors**2) / places[is_seen].var())
