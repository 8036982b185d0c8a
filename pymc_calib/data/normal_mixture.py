"""A mixture of normal distributions, and its fit to a chain's draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

_FOLDS, _STRETCHES = 4, 16  # Draws are held out in stretches, since a chain's neighbours are alike.
_ROUNDS, _SETTLED = 60, 2e-4
_MOST_DOUBLINGS = 5
_GAIN = 0.005  # In log density for each held-out draw. Less would move no estimate by a tenth of an sd.
_DRAWS_PER_COORDINATE = 5  # For each component.


@dataclass(frozen=True, eq=False)
class NormalMixture:
    """Each component has a weight, a mean, and the lower Cholesky factor of its covariance."""

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray

    @classmethod
    def single(cls, points: np.ndarray) -> "NormalMixture":
        gaps = points - points.mean(axis=0)
        # One coordinate may be a function of the others, and there must still be a factor.
        covariance = gaps.T @ gaps / len(gaps) + np.diag(1e-10 * gaps.var(axis=0) + 1e-30)
        return cls(np.ones(1), points.mean(axis=0, keepdims=True), np.linalg.cholesky(covariance)[None])

    @classmethod
    def joined(cls, parts: Sequence["NormalMixture"]) -> "NormalMixture":
        weights, means, roots = map(np.concatenate, zip(*(vars(own).values() for own in parts), strict=True))
        return cls(weights / weights.sum(), means, roots)

    def marginal(self, at: Sequence[int] | np.ndarray) -> "NormalMixture":
        """Return the mixture of some coordinates, in that order."""
        rows = self.roots[:, at]
        return NormalMixture(self.weights, self.means[:, at], np.linalg.cholesky(rows @ rows.mT))

    def whitened(self, points: np.ndarray) -> np.ndarray:
        """Return the points in each component's own units, (components, points, coordinates)."""
        return (points - self.means[:, None]) @ np.linalg.inv(self.roots).mT

    def log_parts(self, points: np.ndarray) -> np.ndarray:
        """Return the log of each component's weight times its density, (components, points)."""
        sizes, whitened = np.sqrt(2 * np.pi) * self.roots.diagonal(axis1=1, axis2=2), self.whitened(points)
        heights = np.log(self.weights) - np.log(sizes).sum(axis=1)
        return heights[:, None] - np.einsum("kni,kni->kn", whitened, whitened) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _shares(self.log_parts(points))[1]

    def draw_given(
        self, points: np.ndarray, is_free: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the points with the coordinates that are marked drawn given the others, and the components used.

        ``noise`` is standard normal, with a column for each coordinate and a last one that picks the component.
        """
        order, count = np.argsort(is_free, kind="stable"), int((~is_free).sum())
        whole = self.marginal(order)
        held = NormalMixture(whole.weights, whole.means[:, :count], whole.roots[:, :count, :count])
        edges = _shares(held.log_parts(given := points[:, order[:count]]))[0].cumsum(axis=0)
        picks = (edges[:-1] < ndtr(noise[:, -1])).sum(axis=0)
        steps = noise[:, order]
        steps[:, :count] = np.matvec(np.linalg.inv(held.roots)[picks], given - held.means[picks])
        return (whole.means[picks] + np.matvec(whole.roots[picks], steps))[:, np.argsort(order)], picks


def fit_by_folds(points: np.ndarray) -> tuple[NormalMixture, float]:
    """Return a mixture with as many components as help on held-out draws, and the log density of those.

    It is the average of the folds' own mixtures, which is smoother than any one of them.
    """
    fold_of = np.arange(len(points)) * _STRETCHES // len(points) % _FOLDS
    pairs = [(points[fold_of != fold], points[fold_of == fold]) for fold in range(_FOLDS)]
    mixtures = [NormalMixture.single(kept) for kept, _ in pairs]

    def held_out() -> float:
        return sum(own.log_density(left).sum() for own, (_, left) in zip(mixtures, pairs, strict=True))

    best, best_score, misses = NormalMixture.single(points), held_out(), 0
    for _ in range(_MOST_DOUBLINGS):
        mixtures = [_doubled(own, kept) for own, (kept, _) in zip(mixtures, pairs, strict=True)]
        if (score := held_out()) > best_score + _GAIN * len(points):
            best, best_score, misses = NormalMixture.joined(mixtures), score, 0
        elif (misses := misses + 1) == 2:  # A ring, or a square of modes, gains little from its first cut.
            break
    return best, best_score


def _shares(log_parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's share of each point, and the points' log density."""
    top = log_parts.max(axis=0)
    odds = np.exp((log_parts - top).clip(min=-100))  # Denormal numbers are slow.
    return odds / (total := odds.sum(axis=0)), top + np.log(total)


def _doubled(mixture: NormalMixture, points: np.ndarray) -> NormalMixture:
    """Cut in two each component that has enough points, and refine them all by EM."""
    fewest, halves, parents = _DRAWS_PER_COORDINATE * (points.shape[1] + 1), [], []
    for share, whitened, root in zip(
        _shares(mixture.log_parts(points))[0], mixture.whitened(points), mixture.roots, strict=True
    ):
        side = _two_heaps(share, whitened, points)
        own = [share * side, share * ~side] if min(share @ side, share @ ~side) >= fewest else [share]
        halves += own
        parents += [root @ root.T] * len(own)
    # One made-up point, of half the parent's spread, keeps a component from closing on a draw that is repeated.
    shares, floors, last = np.array(halves), np.array(parents) / 4, -np.inf
    for _ in range(_ROUNDS):
        is_kept = shares.sum(axis=1) >= 1
        shares, floors = shares[is_kept], floors[is_kept]
        counts = shares.sum(axis=1)
        means = shares @ points / counts[:, None]
        gaps = points - means[:, None]
        covariances = ((shares[..., None] * gaps).mT @ gaps + floors) / (counts + 1)[:, None, None]
        mixture = NormalMixture(counts / counts.sum(), means, np.linalg.cholesky(covariances))
        shares, log_density = _shares(mixture.log_parts(points))
        if log_density.mean() - last < _SETTLED:
            break
        last = log_density.mean()
    return mixture


def _two_heaps(share: np.ndarray, whitened: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the side of each point, along the direction in which a component is least like one heap."""
    share = share / share.sum()
    axes = np.linalg.eigh((share * np.vecdot(whitened, whitened) * whitened.T) @ whitened)[1]
    along = np.hstack([whitened @ axes, points])
    along -= share @ along
    along /= np.sqrt(share @ along**2) + 1e-300
    # By Pearson's inequality this is at least 1, with equality only for two points.
    squares = along * along
    return along[:, (share @ squares**2 - (share @ (squares * along)) ** 2).argmin()] > 0
