"""A smooth density of several inputs together, which stands in for the draws of a posterior."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_calib.data.normal_mixture import NormalMixture, fit_by_folds
from pymc_calib.storage.records import Record

EDGE = 1e-12  # A point on a bound is moved so far inside, where its normal score is finite.
_MOST_DRAWS = 8000
# An input comes near a bound if the gap to its outermost draw is under this share of the draws' range.
_NEAR = 0.02
_LABEL_SD = 1e-7  # Far below the step between two labels, and far above their rounding.
_DRAWS_PER_INPUT = 10  # A combination of labels with fewer borrows the spread of all the draws.


@dataclass(frozen=True, eq=False)
class JointDensity:
    """A normal ``mixture`` over *scores* of the inputs ``names``, whose points lie in the unit cube, or are codes.

    An input lies between its ``ends`` (2, inputs). If it ``is_warped``, its score is the normal quantile of its place
    there, so that a uniform input is exactly normal and no mass leaks past a bound. Otherwise it is its own score. One
    that ``is_label`` takes a few values only, and each component has one of them. ``halves`` may be the same fit
    to the first and to the last half of the draws, which show how well those define it.
    """

    names: Sequence[str]
    ends: np.ndarray
    is_warped: np.ndarray
    is_label: np.ndarray
    mixture: NormalMixture
    n_draws: int
    halves: Sequence["JointDensity"] = ()

    @classmethod
    def fit(
        cls, names: Sequence[str], points: np.ndarray, ends: np.ndarray, is_label: np.ndarray
    ) -> "JointDensity":
        """Fit to draws (n, inputs) in the order of their chains, with the warps that predict held-out ones best."""
        points = points[:: -(-len(points) // _MOST_DRAWS)]
        gaps = np.minimum(points.min(axis=0) - ends[0], ends[1] - points.max(axis=0))
        choices = np.unique([~is_label & (gaps < _NEAR * np.ptp(points, axis=0)), ~is_label], axis=0)
        fits = []
        for is_warped in choices:
            scores = _scores(points, ends, is_warped)
            mixture, held_out = _fit_by_label(scores, is_label)
            own = cls(list(names), ends, is_warped, is_label, mixture, len(points))
            fits.append((held_out + own._log_slopes(scores).sum(), own))
        return max(fits, key=lambda own: own[0])[1]

    def of(self, names: Sequence[str]) -> "JointDensity":
        """Return the marginal density of some of the inputs."""
        at = [self.names.index(name) for name in names]
        own = self.ends[:, at], self.is_warped[at], self.is_label[at], self.mixture.marginal(at)
        return JointDensity(list(names), *own, self.n_draws, [half.of(names) for half in self.halves])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        scores = _scores(points, self.ends, self.is_warped)
        return self.mixture.log_density(scores) + self._log_slopes(scores)

    def draws_among(self, points: np.ndarray) -> float:
        """Estimate how many of the draws that it was fitted to lie among some other points: n exp(-divergence)."""
        smooth = np.flatnonzero(~self.is_label)
        scores = _scores(points, self.ends, self.is_warped)[:, smooth]
        gains = NormalMixture.single(scores).log_density(scores) - self.mixture.marginal(smooth).log_density(
            scores
        )
        return self.n_draws * np.exp(-max(gains.mean(), 0.0))

    def _log_slopes(self, scores: np.ndarray) -> np.ndarray:
        widths = np.ptp(self.ends[:, self.is_warped], axis=0)
        return (scores[:, self.is_warped] ** 2 / 2 + np.log(np.sqrt(2 * np.pi) / widths)).sum(axis=1)

    def from_cube(self, cube: np.ndarray) -> np.ndarray:
        """Map points (n, inputs) that are uniform and independent to this density's."""
        weights, means, roots = self.mixture.weights, self.mixture.means, self.mixture.roots
        # The first coordinate picks the component, and what is left of it is uniform again.
        picks = np.searchsorted(edges := np.cumsum(weights)[:-1], cube[:, 0], side="right")
        shares = np.column_stack([(cube[:, 0] - np.append(0, edges)[picks]) / weights[picks], cube[:, 1:]])
        return self._points(means[picks] + np.matvec(roots[picks], ndtri(shares.clip(EDGE, 1 - EDGE))), picks)

    def redrawn(self, points: np.ndarray, is_free: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the points with the inputs that are marked (n, inputs) drawn afresh, given the others.

        ``noise`` (n, inputs + 1) is standard normal.
        """
        scores, new = _scores(points, self.ends, self.is_warped), points.copy()
        masks, mask_of = np.unique(is_free, axis=0, return_inverse=True)
        for at in np.flatnonzero(masks.any(axis=1)):
            rows = mask_of == at
            fresh = self._points(*self.mixture.draw_given(scores[rows], masks[at], noise[rows]))
            new[rows] = np.where(masks[at], fresh, points[rows])
        return new

    def _points(self, scores: np.ndarray, picks: np.ndarray) -> np.ndarray:
        lower, upper = self.ends
        points = np.where(self.is_warped, lower + (upper - lower) * ndtr(scores), scores.clip(lower, upper))
        return np.where(self.is_label, self.mixture.means[picks], points)

    def to_record(self) -> Record:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Record) -> "JointDensity":
        own: Record = record | {"mixture": NormalMixture(**record["mixture"])}
        own["halves"] = [cls.from_record(half) for half in record.get("halves", ())]
        return cls(**own)


def _scores(points: np.ndarray, ends: np.ndarray, is_warped: np.ndarray) -> np.ndarray:
    scores, (lower, upper) = points.copy(), ends[:, is_warped]
    scores[:, is_warped] = ndtri(((points[:, is_warped] - lower) / (upper - lower)).clip(EDGE, 1 - EDGE))
    return scores


def _fit_by_label(scores: np.ndarray, is_label: np.ndarray) -> tuple[NormalMixture, float]:
    """Fit the other inputs for each combination of labels. Return the whole, and the held-out log density."""
    smooth, parts, total = np.flatnonzero(~is_label), [], 0.0
    cells, cell_of = np.unique(scores[:, is_label], axis=0, return_inverse=True)
    pooled = NormalMixture.single(scores[:, smooth])
    for at, cell in enumerate(cells):
        own = scores[cell_of == at][:, smooth]
        if len(smooth) and len(np.unique(own, axis=0)) >= _DRAWS_PER_INPUT * len(smooth):
            part, held_out = fit_by_folds(own)
        else:
            part = replace(pooled, means=own.mean(axis=0, keepdims=True))
            held_out = part.log_density(own).sum()
        means = np.empty((len(part.weights), len(is_label)))
        means[:, is_label], means[:, smooth] = cell, part.means
        roots = np.tile(_LABEL_SD * np.eye(len(is_label)), (len(means), 1, 1))
        roots[:, smooth[:, None], smooth] = part.roots
        parts.append(NormalMixture(part.weights * len(own), means, roots))
        total += held_out
    return NormalMixture.joined(parts), total
