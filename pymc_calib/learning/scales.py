"""The scale on which each input and output is learnt. It suits the runs in focus, and pulls in those far outside."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_LINEAR_UP_TO = 4.0  # In sds. A normal is left as it is, while a run a million sds away is still of use.
_POWERS = (1.0, 0.5, 0.0)
_LEAST_GAIN = 0.01  # In log density for each run: a power must earn the curvature that it brings.
_TIED_SHARE = 0.02  # A count whose commonest value is rarer has an sd above 20, and is as good as continuous.
_MOST_CELLS = 2000  # Finer than any noise that these many runs can resolve.
_NARROWEST_CELL, _ENDLESS = 1e-6, 1e6


def squashed(values: np.ndarray) -> np.ndarray:
    """Leave small values alone, and let large ones grow as a logarithm."""
    inside = values.clip(-_LINEAR_UP_TO, _LINEAR_UP_TO)
    return inside + np.arcsinh(values - inside)


def squashed_slope(values: np.ndarray) -> np.ndarray:
    return 1 / np.hypot(1, values - values.clip(-_LINEAR_UP_TO, _LINEAR_UP_TO))


def centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and an sd that outliers do not inflate. It is 0 only for a constant."""
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
    return centre, np.where(high > low, (high - low) / 3.29, np.abs(values - centre).max(axis=0))


@dataclass(frozen=True, eq=False)
class InputScale:
    """Inputs are whitened, after a logarithm for the positive ones that it makes less skewed."""

    floors: np.ndarray
    centre: np.ndarray
    whitener: np.ndarray

    @classmethod
    def fit(cls, thetas: np.ndarray, focus: np.ndarray) -> Self:
        least = thetas.min(axis=0)
        logged = np.log(np.where(least > 0, thetas[focus], 1.0))
        floors = np.where((least > 0) & (_skew(logged) + 0.1 < _skew(thetas[focus])), least / 2, 0.0)
        warped = _logged(thetas, floors)[0]
        centre, spread = centre_and_spread(warped[focus])
        spread = np.where(spread > 0, spread, centre_and_spread(warped)[1])
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        standard = squashed((warped[focus] - centre) * gain)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(standard.T)))
        # The symmetric root keeps each feature near its own input. Inputs may be constant or determine each other.
        roots = np.where(variances > 1e-12, np.maximum(variances, 1e-12) ** -0.5, 1.0)
        return cls(floors, centre, gain[:, None] * (axes * roots) @ axes.T)

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        return squashed((_logged(thetas, self.floors)[0] - self.centre) @ self.whitener)

    @property
    def unmixer(self) -> np.ndarray:
        """The matrix that takes scaled inputs back to one column for each input, each in its own unit."""
        sizes = np.linalg.norm(self.whitener, axis=1, keepdims=True)
        return np.linalg.pinv(self.whitener / np.where(sizes > 0, sizes, 1.0))

    def pull_back(self, thetas: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """Turn a gradient by the scaled inputs into one by ``thetas``."""
        warped, slopes = _logged(thetas, self.floors)
        return (grad * squashed_slope((warped - self.centre) @ self.whitener)) @ self.whitener.T * slopes


def _logged(values: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """Return logarithms, continued by their tangents below the positive ``floors``, and their slopes."""
    if not floors.any():
        return values, 1.0
    base = np.where(floors > 0, np.maximum(values, floors), 1.0)
    return np.log(base) + (values - base) / base, 1 / base


def _skew(values: np.ndarray) -> np.ndarray:
    low, middle, high = np.quantile(values, [0.02, 0.5, 0.98], axis=0)
    return np.abs(high + low - 2 * middle) / np.maximum(high - low, 1e-300)


@dataclass(frozen=True, eq=False)
class OutputScale:
    """One output's increasing map: a power of ``sign * output + shift``, standardised and squashed.

    If the output has ties, each of its ``levels`` owns the cell between two ``edges``, and the outer cells have no end.
    """

    sign: float
    shift: float
    floor: float
    power: float
    centre: float
    spread: float
    levels: np.ndarray
    edges: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, focus: np.ndarray, predictors: np.ndarray) -> Self:
        """Choose the power as Box and Cox (1964) do. ``predictors`` has orthonormal columns over the focus."""
        levels, counts = np.unique(values, return_counts=True)
        near = np.bincount(np.searchsorted(levels, values[focus]), minlength=len(levels))
        shares = np.maximum(counts / len(values), near / focus.sum()) * (counts > 2)
        is_tied = shares.max() > _TIED_SHARE
        sign = -1.0 if levels[-1] <= 0 else 1.0
        sizes = np.sort(sign * levels)
        shift = sizes[1] if sizes[0] == 0 else 0.0
        floor, empty = (sizes[0] + shift) / 2, np.empty(0)
        best, best_score = None, -np.inf
        # Ties at zero beside values of any size have no unit that could be added before a logarithm.
        for power in _POWERS if sizes[0] >= 0 else _POWERS[:1]:
            powered = cls(sign, shift, floor, power, 0.0, 1.0, empty, empty)._powered(values)[0]
            centre, spread = centre_and_spread(powered[focus if np.ptp(values[focus]) else slice(None)])
            scale = cls(sign, shift, floor, power, float(centre), float(spread), empty, empty)
            scaled, log_slopes = scale.smooth(values[focus])
            residuals = scaled - predictors @ (predictors.T @ scaled)
            score = log_slopes.mean() - np.log(residuals.std() + 1e-12)
            if best is None or score > best_score + _LEAST_GAIN:
                best, best_score = scale, score
        assert best is not None
        return best._with_cells(levels, shares) if is_tied else best

    def _with_cells(self, levels: np.ndarray, shares: np.ndarray) -> Self:
        is_kept = (shares > _TIED_SHARE) | (np.arange(len(levels)) % (1 + len(levels) // _MOST_CELLS) == 0)
        levels, shares = levels[is_kept], shares[is_kept]
        places = self.smooth(levels)[0]
        # A tie among continuous values is given room, as no smooth density could put so much on a point.
        widths = np.maximum(np.gradient(places), np.where(shares > _TIED_SHARE, shares, _NARROWEST_CELL))
        edges = np.append(0, widths.cumsum())
        middle = np.abs(places).argmin()
        edges += places[middle] - edges[middle : middle + 2].mean()
        return replace(self, levels=levels, edges=edges)

    @property
    def is_tied(self) -> bool:
        return bool(len(self.levels))

    def _powered(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the power, continued by its tangent where no run was, and the logarithm of its slope."""
        if self.power == 1:
            return values, np.zeros(len(values))
        sizes = self.sign * values + self.shift
        base = np.maximum(sizes, self.floor)
        powered, slopes = (
            base**self.power / self.power if self.power else np.log(base),
            base ** (self.power - 1),
        )
        return self.sign * (powered + slopes * (sizes - base)), np.log(slopes)

    def smooth(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the map without cells, and the logarithm of its slope."""
        powered, log_slopes = self._powered(values)
        standard = np.clip((powered - self.centre) / self.spread, -1e150, 1e150)
        return squashed(standard), log_slopes + np.log(squashed_slope(standard) / self.spread)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return four rows: the scaled values, their cells' reach below and above, and the log Jacobian."""
        nothing = np.zeros(len(values))
        if not self.is_tied:
            scaled, log_slopes = self.smooth(values)
            return np.array([scaled, nothing, nothing, log_slopes])
        cell = np.searchsorted(self.levels[:-1] / 2 + self.levels[1:] / 2, values)
        half = (self.edges[cell + 1] - self.edges[cell]) / 2
        below, above = (np.where(cell == end, _ENDLESS, half) for end in (0, len(self.levels) - 1))
        return np.array([self.edges[cell] + half, below, above, nothing])

    def inverse(self, scaled: np.ndarray) -> np.ndarray:
        if self.is_tied:
            return self.levels[np.searchsorted(self.edges[1:-1], scaled)]
        inside = np.clip(scaled, -_LINEAR_UP_TO, _LINEAR_UP_TO)
        powered = self.centre + self.spread * (inside + np.sinh(np.clip(scaled - inside, -300, 300)))
        if self.power == 1:
            return powered
        powered, lowest = (
            self.sign * powered,
            self.floor**self.power / self.power if self.power else np.log(self.floor),
        )
        above = np.maximum(powered, lowest)
        sizes = (self.power * above) ** (1 / self.power) if self.power else np.exp(np.minimum(above, 700))
        return self.sign * (sizes + (powered - above) * self.floor ** (1 - self.power) - self.shift)
