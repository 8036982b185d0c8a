"""Warps of a curve's index that line up the runs' features. Each is a known function of the inputs.

A run with the terms f of its inputs reaches from ``start`` = f·a to ``end`` = f·b. In between, the template's position
s in [0, 1] lies at start + (end - start) w(s). The slope of w is 1 + Σ_k hat_k(s) f·c_k, kept positive and normalised.
The c minimise what a regression of the warped curves on f leaves unexplained, from blurred curves to sharp ones.

Where a feature leaves the grid, the template instead *slides* with it, and is longer than the grid.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.interpolate import CubicHermiteSpline, CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

from pymc_calib.gp.landmarks import follow_feature
from pymc_calib.gp.regression import leading_scores, left_out_residuals, monomials, polynomial

# The slope has so many knots, and is integrated in so many pieces that their corners do not show.
_KNOTS, _PIECES = 13, 192
_MIDDLES, _EDGES = (np.arange(_PIECES) + 0.5) / _PIECES, np.linspace(0, 1, _PIECES + 1)
_HATS = (1 - np.abs(_MIDDLES * (_KNOTS - 1) - np.arange(_KNOTS)[:, None])).clip(min=0)
# A slope z becomes (z + √(z² + this)) / 2, which is positive, and all but z above a third.
_SOFTNESS = 0.02
# The sds of the blurs, as shares of a curve. Terms of a higher degree join only from the third on.
_BLURS, _FIRST_FINE_BLUR = (0.1, 0.05, 0.025, 0.012, 0.005, 0.0), 2
_ITERATIONS, _ROUGHNESS = 40, 1e-4
_MOST_SAMPLES, _RUNS_PER_TERM, _MOST_DEGREE = 512, 4, 3
# A warp is dropped unless it leaves this share of the squared error, or less: at first, and in the end.
_FIRST_GAIN, _FINAL_GAIN = 0.4, 0.15
# Features that move need many components. If a few leave under 2% of the runs' spread, a plain emulator will do.
_FEW_COMPONENTS, _SMALL_REST = 6, 0.02**2
# An end depends on the inputs if they explain this share of its variance. No curve spans under 1% of the grid.
_EXPLAINED, _SHORTEST = 0.8, 0.01
# A template follows a feature this far beyond the grid, as its flank may still show.
_MOST_BEYOND = 0.3


def read_curve(at: np.ndarray, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Interpolate by a cubic spline whose slopes are limited, so that it follows a peak but does not ring at a jump.

    The limit is Hyman's (1983), relaxed where the curvature keeps its sign.
    """
    steps, slopes = np.diff(at), CubicSpline(at, values)(at, 1)
    secants = np.pad(np.diff(values) / steps, 2, mode="edge")
    bends = np.lib.stride_tricks.sliding_window_view(np.diff(secants), 3)
    is_curved = (bends >= 0).all(axis=1) | (bends <= 0).all(axis=1)
    limit = 3 * np.minimum(np.abs(secants[1:-2]), np.abs(secants[2:-1])) + 1.5 * is_curved * np.abs(
        bends
    ).min(axis=1)
    return CubicHermiteSpline(at, values, slopes.clip(-limit, limit))(targets)


@dataclass(frozen=True, eq=False)
class Warp:
    """``ends`` (1 + terms, 2) hold a and b, and ``bends`` (1 + terms, knots) the c. Places run from 0 to 1.

    One that ``slides`` is longer than the grid, and stops before it would leave part of the grid uncovered.
    """

    powers: np.ndarray
    ends: np.ndarray
    bends: np.ndarray
    slides: bool = False

    @classmethod
    def none(cls, powers: np.ndarray) -> Self:
        return cls(powers, np.eye(1 + len(powers), 2, 1), np.zeros((1 + len(powers), _KNOTS)))

    @property
    def is_stretched(self) -> bool:
        return bool(self.ends[1:].any()) and not self.slides

    @property
    def extent(self) -> float:
        """The most of the grid's lengths that the template spans."""
        return float(np.ptp(self.ends[0])) if self.slides else 1.0

    def _edges(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        terms = polynomial(points, self.powers)
        start, end = (terms @ self.ends).T[..., None]
        length, edges = np.maximum(end - start, _SHORTEST), _integrated(terms @ self.bends @ _HATS)[0]
        return start.clip(1 - length, 0) if self.slides else start, length, edges

    def places(self, points: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return where some ``positions`` of the template lie, for each of the ``points``."""
        start, length, edges = self._edges(points)
        return start + length * np.array([np.interp(positions, _EDGES, own) for own in edges])

    def positions(self, points: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Invert :meth:`places`. Beyond a curve's ends, the positions are beyond 0 and 1."""
        start, length, edges = self._edges(points)
        shares = (places - start) / length
        within, apart = shares.clip(0, 1), 2.0 * np.arange(len(points))[:, None]
        inverse = np.interp(within + apart, (edges + apart).ravel(), np.tile(_EDGES, len(points)))
        return inverse + (shares - within)

    def to_record(self) -> dict[str, np.ndarray | bool]:
        return {"powers": self.powers, "ends": self.ends, "bends": self.bends, "slides": self.slides}


def _integrated(bends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return w at the pieces' edges (runs, pieces + 1), and the derivative of each normalised piece in its bend."""
    root = np.sqrt((1 + bends) ** 2 + _SOFTNESS)
    slopes, edges = (1 + bends + root) / 2, np.zeros((len(bends), _PIECES + 1))
    np.cumsum(slopes, axis=1, out=edges[:, 1:])
    return edges / edges[:, -1:], slopes / (root * edges[:, -1:])


def fit_warp(points: np.ndarray, places: np.ndarray, curves: np.ndarray) -> Warp | None:
    """Return the warp of ``curves`` (runs, places), which may have gaps; or None if there is nothing to gain."""
    is_used = np.isfinite(curves).sum(axis=1) >= 4
    points, curves = points[is_used], curves[is_used]
    most = len(points) // _RUNS_PER_TERM
    if most < 2:
        return None
    warp = Warp.none(monomials(points.shape[1], _MOST_DEGREE, most))
    warp = replace(
        warp, ends=_ends(polynomial(points, warp.powers), warp.powers, places, np.isfinite(curves))
    )
    stretched = warp if warp.is_stretched else None
    count = int(np.clip(2 / np.quantile(np.diff(places), 0.25), 128, _MOST_SAMPLES))
    samples = _resampled(warp.places(points, np.linspace(0, 1, count)), places, curves)
    variances = (leading_scores(samples, len(samples)) ** 2).sum(axis=0)
    if variances[min(_FEW_COMPONENTS, len(points) // 5) :].sum() <= _SMALL_REST * variances.sum():
        return stretched
    if not stretched and (sliding := _sliding(points, warp, samples)):
        return sliding
    error = (left_out_residuals(points, samples) ** 2).mean()

    terms, bends, degrees = (
        polynomial(points, warp.powers)[:, 1:],
        np.zeros((0, _KNOTS)),
        warp.powers.sum(axis=1),
    )
    centre, best, least = terms.mean(axis=0), stretched, _FINAL_GAIN * error
    for degree in np.unique(degrees):
        own = (terms - centre)[:, degrees <= degree]
        bends = np.vstack([bends, np.zeros((own.shape[1] - len(bends), _KNOTS))])
        for blur in _BLURS[0 if degree == 1 else _FIRST_FINE_BLUR :]:
            bends, warped = _Misfit(own, samples, blur).minimised(bends)
        residuals = left_out_residuals(points, warped)
        if (left := (residuals**2).mean()) > _FIRST_GAIN * error:
            break
        # The gain must hold back on the grid, as a warp could hide a feature between two points of the template.
        predicted = _unwarped(warped - residuals, _integrated(own @ bends @ _HATS)[0])
        if left < least and ((predicted - samples) ** 2).mean() < _FINAL_GAIN * error:
            padded = np.vstack([bends, np.zeros((len(centre) - len(bends), _KNOTS))])
            best, least = replace(warp, bends=np.vstack([-centre @ padded, padded])), left
        if left < _SMALL_REST * error / 10:
            break
    return best


def _sliding(points: np.ndarray, still: Warp, samples: np.ndarray) -> Warp | None:
    """Return the warp that slides with a feature, if one leaves the grid."""
    terms = polynomial(points, still.powers)
    if (place := follow_feature(terms, np.append(0, still.powers.sum(axis=1)), samples)) is None:
        return None
    first, last = np.quantile(terms @ place, [0, 1]).clip(-_MOST_BEYOND, 1 + _MOST_BEYOND)
    ends = np.column_stack([place, place])
    ends[0] -= last, first - 1
    return replace(still, ends=ends, slides=True)


def _unwarped(warped: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Read each of the ``warped`` curves at as many even places."""
    even = np.linspace(0, 1, warped.shape[1])
    return np.array(
        [
            np.interp(even, np.interp(even, _EDGES, own), curve)
            for curve, own in zip(warped, edges, strict=True)
        ]
    )


def _resampled(targets: np.ndarray, places: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Read each curve at its own row of ``targets``, holding its first and last values beyond its ends."""
    if (targets == targets[0]).all() and np.isfinite(curves).all():
        return CubicSpline(places, curves, axis=1)(targets[0])
    rows = (
        (places[own], curve[own], at)
        for curve, own, at in zip(curves, np.isfinite(curves), targets, strict=True)
    )
    return np.array([read_curve(known, values, at.clip(known[0], known[-1])) for known, values, at in rows])


def _ends(terms: np.ndarray, powers: np.ndarray, places: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Regress where the runs start and end on their inputs. An end that they do not explain stays the grid's."""
    ends, middles = Warp.none(powers).ends, np.concatenate([[0.0], (places[1:] + places[:-1]) / 2, [1.0]])
    first, last = is_known.argmax(axis=1), len(places) - is_known[:, ::-1].argmax(axis=1)
    degrees = np.append(0, powers.sum(axis=1))
    for side, values in enumerate((-middles[first], middles[last])):
        is_cut = values < side
        if is_cut.sum() < 2 * _RUNS_PER_TERM:
            continue
        counts = [(degrees <= own).sum() for own in np.unique(degrees)[1:]]
        counts = [own for own in counts if 2 * own <= is_cut.sum()] or counts[:1]
        fits = [_censored_fit(terms[:, :count], values, is_cut) for count in counts]
        coefficients, error = min(fits, key=lambda fit: fit[1])
        if error < (1 - _EXPLAINED) * values[is_cut].var():
            ends[: len(coefficients), side] = coefficients * (2 * side - 1)
    return ends


def _censored_fit(terms: np.ndarray, values: np.ndarray, is_exact: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coefficients and the mean squared left-out error, where values that are not exact are lower bounds."""
    is_used = is_exact
    for _ in range(10):
        inverse = np.linalg.pinv(terms[is_used])
        coefficients, leverages = inverse @ values[is_used], np.vecdot(terms[is_used], inverse.T)
        errors = (terms @ coefficients - values)[is_used] / np.maximum(1 - leverages, 1e-3)
        is_used = is_used | (terms @ coefficients < values)
    return coefficients, float(np.mean(errors**2))


class _Misfit:
    """What a regression on the centred ``terms`` leaves of the blurred and warped ``samples``, with its gradient."""

    def __init__(self, terms: np.ndarray, samples: np.ndarray, blur: float) -> None:
        size = samples.shape[1]
        self._terms, self._axes = terms, np.linalg.qr(np.column_stack([np.ones(len(terms)), terms]))[0]
        self._curves = gaussian_filter1d(samples, blur * size, mode="nearest") if blur else samples
        self._total = self._curves.var(axis=0).mean() + np.finfo(float).tiny
        positions = np.linspace(0, 1, min(size, int(2 / blur)) if blur else size)
        # How much of each piece lies before each position.
        self._before = (positions * _PIECES - np.arange(_PIECES)[:, None]).clip(0, 1)
        self._starts = size * np.arange(len(samples))[:, None]

    def _warped(self, bends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        edges, rates = _integrated(self._terms @ bends @ _HATS)
        places, last = np.diff(edges) @ self._before, self._curves.shape[1] - 1
        cells = np.minimum((places * last).astype(int), last - 1)
        left = self._curves.take(cells + self._starts)
        rise = self._curves.take(cells + self._starts + 1) - left
        return left + (places * last - cells) * rise, rise * last, places, rates

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        bends = flat.reshape(-1, _KNOTS)
        warped, slopes, places, rates = self._warped(bends)
        residuals, steps = warped - self._axes @ (self._axes.T @ warped), np.diff(bends)
        scale = self._total * residuals.size
        value = np.vdot(residuals, residuals) / scale + _ROUGHNESS * np.vdot(steps, steps) + 1e-12
        pull = residuals * slopes
        grad_bends = rates * (pull @ self._before.T - np.vecdot(pull, places)[:, None])
        gradient = self._terms.T @ grad_bends @ _HATS.T / scale - _ROUGHNESS * np.diff(
            steps, prepend=0, append=0
        )
        return float(np.log(value)), 2 * gradient.ravel() / value

    def minimised(self, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best bends near ``start``, and the curves that they warp."""
        options = {"maxiter": _ITERATIONS, "ftol": 1e-4}
        bends = minimize(self, start.ravel(), jac=True, method="L-BFGS-B", options=options).x.reshape(
            start.shape
        )
        return bends, self._warped(bends)[0]
