"""A mixture of Student distributions, from which proposals come."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_calib.steps.memory import stored

DEGREES = 8.0  # Tails heavier than a normal's, so that a chain does not stick where the fit is too thin.
_EM_ROUNDS = 12  # A proposal needs only a rough fit.
_MOST_COMPONENTS = 16  # Each one adds to the cost of every proposal.
_EVEN_SHARE = 0.2  # No mode that was found is starved of proposals.


@dataclass(eq=False)
class Mixture:
    """Each component has a weight, a centre, and the lower Cholesky factor of its scale matrix."""

    weights: np.ndarray = stored("weights")
    centres: np.ndarray = stored("centres")
    factors: np.ndarray = stored("factors")

    def __post_init__(self) -> None:
        # One layout, so that a mixture restored from a checkpoint rounds as the original did.
        self.centres, self.factors = map(np.ascontiguousarray, (self.centres, self.factors))
        self.size, self._inverses = self.centres.shape[1], np.linalg.inv(self.factors)
        self._log_heights = np.log(self.weights) - np.log(self.factors.diagonal(axis1=1, axis2=2)).sum(axis=1)

    @classmethod
    def single(cls, centre: np.ndarray, covariance: np.ndarray) -> Self:
        return cls(np.ones(1), centre[None], np.linalg.cholesky(covariance)[None])

    def joined(self, other: "Mixture", share: float) -> "Mixture":
        """Return the mixture in which ``other`` has this share of the weight."""
        weights = np.append((1 - share) * self.weights, share * other.weights)
        return Mixture(
            weights, np.vstack([self.centres, other.centres]), np.vstack([self.factors, other.factors])
        )

    def _whitened(self, points: np.ndarray) -> np.ndarray:
        """Return (components, coordinates, points): NumPy is quickest along a long last axis."""
        return self._inverses @ (points.T.copy() - self.centres[..., None])

    def _log_parts(self, whitened: np.ndarray) -> np.ndarray:
        return self._log_heights[:, None] - (DEGREES + self.size) / 2 * np.log1p(
            np.einsum("kdn,kdn->kn", whitened, whitened) / DEGREES
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return it for each row, up to a constant that depends only on the dimension."""
        parts = self._log_parts(self._whitened(points))
        if len(parts) == 1:
            return parts[0]
        highest = parts.max(axis=0)
        return highest + np.log(np.exp(parts - highest).sum(axis=0))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = _choose(np.broadcast_to(self.weights[:, None], (len(self.weights), count)), rng)
        spread = np.sqrt(DEGREES / rng.chisquare(DEGREES, (count, 1)))
        return self.centres[chosen] + np.matvec(
            self.factors[chosen], spread * rng.standard_normal((count, self.size))
        )

    def perturb(self, points: np.ndarray, steps: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
        """Move each row in a way that is reversible for the mixture, so it is accepted as a fresh draw would be.

        This draws a component and a variance given the point, then takes a Crank-Nicolson step in that
        component's whitened coordinates, u' = √(1 - step²) u + step √variance z. A step near 0 is a small random
        walk, and a step of 1 forgets the point.
        """
        whitened, chosen = self._whitened(points), np.zeros(len(points), dtype=int)
        if len(whitened) > 1:
            parts = self._log_parts(whitened)
            chosen = _choose(np.exp(parts - parts.max(axis=0)), rng)
        own = whitened[chosen, :, np.arange(len(points))]
        spread = np.sqrt((DEGREES + np.vecdot(own, own)) / rng.chisquare(DEGREES + self.size, len(points)))
        moved = np.sqrt(1 - steps**2) * own.T + steps * spread * rng.standard_normal(own.T.shape)
        return self.centres[chosen] + np.matvec(self.factors[chosen], moved.T)

    def local_covariance(self) -> np.ndarray:
        """The components' average scale matrix, which ignores the distance between them."""
        return np.tensordot(self.weights, self.factors @ self.factors.transpose(0, 2, 1), axes=1)

    def merged(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre and the lower Cholesky factor of one component that spans them all."""
        centre = self.weights @ self.centres
        gaps = self.centres - centre
        return centre, np.linalg.cholesky(self.local_covariance() + self.weights * gaps.T @ gaps)


def _choose(odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a row for each column."""
    cumulative = odds.cumsum(axis=0)
    return (cumulative[:-1] < rng.random(odds.shape[1]) * cumulative[-1]).sum(axis=0)


def fit_mixture(
    points: np.ndarray,
    fallback: np.ndarray,
    rng: np.random.Generator,
    most_components: int = _MOST_COMPONENTS,
) -> Mixture:
    """Fit by EM, doubling the components while that helps on held-out points.

    ``points`` are in an order in which like ones are adjacent, as in a chain. ``fallback`` is a variance for each
    coordinate, which counts only where the points have none.
    """
    floor = np.where(np.ptp(points, axis=0) > 0, 1e-12 * points.var(axis=0), fallback)
    held_out = np.arange(len(points)) * 12 // len(points) % 3 == 1
    best = mixture = _refined(points[~held_out], np.ones((1, (~held_out).sum())), floor, rounds=1)
    best_score = best.log_density(points[held_out]).mean()
    for _ in range(int(math.log2(most_components))):
        if len(points) < 6 * len(mixture.weights) * (points.shape[1] + 3):
            break
        mixture = _refined(points[~held_out], _split(mixture, points[~held_out], rng), floor)
        if (score := mixture.log_density(points[held_out]).mean()) > best_score + 0.03:
            best, best_score = mixture, score
        elif len(mixture.weights) > 2 * len(best.weights):
            break
    final = _refined(points, _responsibilities(best, points), floor, rounds=2)
    return Mixture(
        (1 - _EVEN_SHARE) * final.weights + _EVEN_SHARE / len(final.weights), final.centres, final.factors
    )


def _responsibilities(mixture: Mixture, points: np.ndarray) -> np.ndarray:
    parts = mixture._log_parts(mixture._whitened(points))
    odds = np.exp(parts - parts.max(axis=0))
    return odds / odds.sum(axis=0)


def _split(mixture: Mixture, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Share each component's points between two, along the direction in which they look most like two heaps."""
    halves = []
    for share, whitened, centre in zip(
        _responsibilities(mixture, points), mixture._whitened(points).mT, mixture.centres, strict=True
    ):
        axes = np.linalg.eigh((share * np.vecdot(whitened, whitened) * whitened.T) @ whitened)[1]
        along = np.hstack([whitened @ axes, points - centre])
        along -= share @ along / share.sum()
        along /= np.sqrt(share @ along**2 / share.sum()) + 1e-300
        squared = along * along
        # Kurtosis less squared skewness is least for two separate heaps, whatever their weights.
        blur = share @ (squared * squared) / share.sum() - (share @ (squared * along) / share.sum()) ** 2
        side = along[:, np.where(blur > 0.5, blur, np.inf).argmin()] > 0
        halves += [share * side, share * ~side]
    return np.array(halves)


def _refined(points: np.ndarray, shares: np.ndarray, floor: np.ndarray, rounds: int = _EM_ROUNDS) -> Mixture:
    size, columns = points.shape[1], points.T.copy()
    for done in range(1, rounds + 1):
        counts = shares.sum(axis=1)
        shares, counts = (own[counts >= min(2.0, counts.max())] for own in (shares, counts))
        centres = shares @ points / counts[:, None]
        gaps = columns - centres[..., None]
        scatters = (shares[:, None] * gaps) @ gaps.mT
        # Few points make a covariance too thin: pull each towards the pooled one, and that towards its diagonal.
        pooled = scatters.sum(axis=0) / len(points)
        doubt = min(1.0, (2 * size / len(points)) ** 4)
        pooled = (1 - doubt) * pooled + np.diag(doubt * pooled.diagonal() + floor)
        pull = size + 2 if len(points) > 10 * size else len(points)
        covariances = (scatters + pull * pooled) / (counts + pull)[:, None, None]
        mixture = Mixture(counts / counts.sum(), centres, np.linalg.cholesky(covariances))
        if done < rounds:
            shares = _responsibilities(mixture, points)
    return mixture
