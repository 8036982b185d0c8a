"""A mixture whose components each see the coordinates on scales of their own.

PyMC samples a bounded variable's logit, and a positive one's logarithm. A ridge that is straight in the variables
themselves is then bent, most of all where it meets a bound. A warp undoes that, at the price of draws that fall
outside its range, which cost no call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import DEGREES, Mixture

# For a logit, the second is the variable and the third its logarithm. For a logarithm, the last is the variable.
_PLAIN, _SIGMOID, _LOG_SIGMOID, _EXP = range(_N_WARPS := 4)
_FARTHEST = 18.0  # Beyond this, a sigmoid keeps under half of a coordinate's digits.
_TRIALS = 200
_MIDDLE = 5.0
_LEAST_GAIN = 0.02  # In mean log density, for each coordinate that is warped.


@dataclass(eq=False)
class WarpedMixture(Mixture):
    """``warps`` (component, coordinate) name the scales. Points are always given and returned unwarped.

    It is cut to the warps' ranges, which only changes its density by a constant.
    """

    warps: np.ndarray = stored("warps")

    @classmethod
    def of(cls, mixture: Mixture, warps: np.ndarray | int = _PLAIN) -> Self:
        """Take a mixture that was fitted on these scales."""
        own = np.full(mixture.centres.shape, warps, dtype=np.int64)
        return cls(mixture.weights, mixture.centres, mixture.factors, own)

    @classmethod
    def union(cls, parts: Sequence["WarpedMixture"], shares: Sequence[float] | np.ndarray) -> Self:
        pieces = [
            (share * part.weights, part.centres, part.factors, part.warps)
            for share, part in zip(shares, parts, strict=True)
        ]
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def widened(self, factor: float) -> "WarpedMixture":
        return WarpedMixture(self.weights, self.centres, factor * self.factors, self.warps)

    def straightened(self) -> "WarpedMixture":
        """Return it with each unwarped coordinate near a logit's middle carried on in a straight line to the bounds."""
        is_moved = (self.warps == _PLAIN) & (np.abs(self.centres) < _MIDDLE)
        values, log_slopes = _every_warp(self.centres)[:, :, _SIGMOID]
        return WarpedMixture(
            self.weights,
            np.where(is_moved, values, self.centres),
            np.exp(is_moved * log_slopes)[..., None] * self.factors,
            np.where(is_moved, _SIGMOID, self.warps),
        )

    def log_parts(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each point under each weighted component, shaped (component, point)."""
        points = np.ascontiguousarray(points)
        return _log_parts(points, self.warps, self.centres, self._inverses, self._log_heights)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _log_sums(self.log_parts(points))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        rows = self._inside(count, rng)
        while len(rows) < count:
            rows = np.vstack([rows, self._inside(count, rng)])
        return rows[:count]

    def scaled_to_one(self, rng: np.random.Generator) -> "WarpedMixture":
        """Return it with weights under which the part within the ranges weighs about 1."""
        inside = (1 + len(self._inside(_TRIALS, rng))) / (1 + _TRIALS) if self.warps.any() else 1.0
        return self.union([self], [1 / (inside * self.weights.sum())])

    def first(self, count: int) -> "WarpedMixture":
        return WarpedMixture(*(own[:count] for own in (self.weights, self.centres, self.factors, self.warps)))

    def _inside(self, count: int, rng: np.random.Generator) -> np.ndarray:
        totals = self.weights.cumsum()
        chosen = totals[:-1].searchsorted(rng.random(count) * totals[-1])
        spread = np.sqrt(DEGREES / rng.chisquare(DEGREES, (count, 1)))
        scores = spread * rng.standard_normal((count, self.size))
        rows = _unwhitened(scores, chosen, self.warps, self.centres, self.factors)
        return rows[np.isfinite(rows.sum(axis=1))]

    def perturb(self, points: np.ndarray, steps: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
        """As for any mixture, but a row that leaves the ranges is not finite."""
        parts, count = self.log_parts(points), len(points)
        chosen = (parts + rng.gumbel(size=parts.shape)).argmax(axis=0)
        own = _whitened(np.ascontiguousarray(points), chosen, self.warps, self.centres, self._inverses)
        spread = np.sqrt((DEGREES + np.vecdot(own, own)) / rng.chisquare(DEGREES + self.size, count))
        moved = np.sqrt(1 - steps**2) * own.T + steps * spread * rng.standard_normal(own.T.shape)
        return _unwhitened(np.ascontiguousarray(moved.T), chosen, self.warps, self.centres, self.factors)


def best_warps(rows: np.ndarray, groups: np.ndarray, is_smooth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the warps under which each of the ``groups`` of rows is most like a normal, and the rows on them.

    A ridge straightens only when all its coordinates are warped, so a descent starts from each warp for all.
    """
    size, kinds = rows.shape[1], np.arange(_N_WARPS)
    may_warp = is_smooth & (np.abs(rows).max(axis=0) < _FARTHEST) & (np.ptp(rows, axis=0) > 0)
    values, log_slopes = _every_warp(np.where(may_warp, rows, 0.0))
    values[:, :, ~may_warp], log_slopes[:, :, ~may_warp] = rows[:, None, ~may_warp], 0.0
    counts = np.bincount(groups)
    masks = [groups == own for own in np.flatnonzero(counts > 5 + 4 * size)] or [groups >= 0]
    shares = np.array([mask.sum() for mask in masks]) / sum(mask.sum() for mask in masks)
    covariances = np.array([np.cov(values[mask].reshape(-1, _N_WARPS * size).T) for mask in masks])
    covariances += 1e-12 * covariances * np.eye(_N_WARPS * size) + 1e-300 * np.eye(_N_WARPS * size)
    gains = log_slopes[np.any(masks, axis=0)].mean(axis=0) - _LEAST_GAIN * (kinds[:, None] != _PLAIN)

    def scores(warps: np.ndarray) -> np.ndarray:
        at = warps * size + np.arange(size)
        volumes = np.linalg.slogdet(covariances[:, at[..., None], at[..., None, :]])[1]
        return gains.ravel()[at].sum(axis=-1) - np.tensordot(shares, volumes, axes=1) / 2

    tried = kinds[:, None] * may_warp
    for column in np.flatnonzero(may_warp):
        options = np.where(np.arange(size) == column, kinds[:, None], tried[:, None])
        tried[:, column] = scores(options).argmax(axis=1)
    best = tried[scores(tried).argmax()]
    return best, values[:, best, np.arange(size)]


@njit(cache=True, nogil=True, error_model="numpy")
def _warp(value: float, warp: int) -> tuple[float, float]:
    """Return the warped value, and the logarithm of its slope."""
    if warp == _PLAIN:
        return value, 0.0
    if warp == _EXP:
        return math.exp(min(value, 300.0)), min(value, 300.0)
    log_sigmoid = min(value, 0.0) - math.log1p(math.exp(-abs(value)))
    if warp == _SIGMOID:
        return math.exp(log_sigmoid), 2 * log_sigmoid - value
    return log_sigmoid, log_sigmoid - value


@njit(cache=True, nogil=True, error_model="numpy")
def _unwarp(value: float, warp: int) -> float:
    if warp == _PLAIN:
        return value
    if warp == _EXP:
        return np.log(value)
    return np.log(value / (1 - value)) if warp == _SIGMOID else -np.log(np.expm1(-value))


@njit(cache=True, nogil=True, error_model="numpy")
def _every_warp(points: np.ndarray) -> np.ndarray:
    found = np.empty((2, len(points), _N_WARPS, points.shape[1]))
    for point in range(len(points)):
        for warp in range(_N_WARPS):
            for at in range(points.shape[1]):
                found[0, point, warp, at], found[1, point, warp, at] = _warp(points[point, at], warp)
    return found


@njit(cache=True, nogil=True, error_model="numpy")
def _whitened(
    points: np.ndarray, chosen: np.ndarray, warps: np.ndarray, centres: np.ndarray, inverses: np.ndarray
) -> np.ndarray:
    scores = np.zeros(points.shape)
    for point, part in enumerate(chosen):
        for column in range(points.shape[1]):
            gap = _warp(points[point, column], warps[part, column])[0] - centres[part, column]
            for row in range(column, points.shape[1]):
                scores[point, row] += inverses[part, row, column] * gap
    return scores


@njit(cache=True, nogil=True, error_model="numpy")
def _unwhitened(
    scores: np.ndarray, chosen: np.ndarray, warps: np.ndarray, centres: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    points = np.empty(scores.shape)
    for point, part in enumerate(chosen):
        for row in range(scores.shape[1]):
            value = centres[part, row]
            for column in range(row + 1):
                value += factors[part, row, column] * scores[point, column]
            points[point, row] = _unwarp(value, warps[part, row])
    return points


@njit(cache=True, nogil=True, error_model="numpy")
def _log_parts(
    points: np.ndarray, warps: np.ndarray, centres: np.ndarray, inverses: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    size, parts = points.shape[1], np.empty((len(centres), len(points)))
    values, log_slopes = np.empty(size), np.empty(size)
    for point in range(len(points)):
        for part in range(len(centres)):
            squared, height = 0.0, heights[part]
            for row in range(size):
                if part == 0 or warps[part, row] != warps[part - 1, row]:
                    values[row], log_slopes[row] = _warp(points[point, row], warps[part, row])
                whitened = 0.0
                for column in range(row + 1):
                    whitened += inverses[part, row, column] * (values[column] - centres[part, column])
                squared += whitened * whitened
                height += log_slopes[row]
            parts[part, point] = height - (DEGREES + size) / 2 * math.log1p(squared / DEGREES)
    return parts


@njit(cache=True, nogil=True, error_model="numpy")
def _log_sums(parts: np.ndarray) -> np.ndarray:
    sums = np.empty(parts.shape[1])
    for point in range(len(sums)):
        top, total = -math.inf, 0.0
        for part in range(len(parts)):
            top = max(top, parts[part, point])
        for part in range(len(parts)):
            total += math.exp(parts[part, point] - top)
        sums[point] = top + math.log(total)
    return sums
