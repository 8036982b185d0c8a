"""A process seen through its values at some of the runs, the *centres*, which all the runs inform.

With L L' the centres' covariance and v(x) = L⁻¹ k(centres, x), the process is v(x)'b + r(x), where b ~ N(0, I). The
runs give b by linear regression, in time that grows only as their number, and the rest r counts as noise in them
(Snelson and Ghahramani, 2006).
"""

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.linalg.blas import dsyrk, dtrsm
from scipy.linalg.lapack import dpstrf

from pymc_calib.gp.conditioned import JITTER, VARIANCE, Component

_CENTRES_PER_DRAW, _RUNS_PER_CHUNK = 100, 2000
# More centres gain nothing once they leave under this share of a run's own variance unexplained.
_ENOUGH = 0.02


def choose_centres(
    component: Component, hyper: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw some of the runs' points, each by the variance that the earlier ones leave unexplained there.

    This is the randomly pivoted Cholesky factorisation of Chen, Epperly, Tropp and Webber (2025), in blocks.
    """
    kernel, points, shape = component.kernel, component.points, (hyper[:VARIANCE], hyper[VARIANCE])
    rest = np.zeros(len(points)) + kernel.diagonal(hyper[VARIANCE], points)
    rounding = JITTER * rest.max()
    enough = max(_ENOUGH * float(np.median(component.diagonal(hyper))), rounding / 10)
    factor, chosen = np.empty((min(most, len(points)), len(points))), np.empty(0, dtype=int)
    while (count := len(chosen)) < len(factor) and (not count or rest.mean() > enough):
        drawn = np.unique(
            rng.choice(len(rest), min(_CENTRES_PER_DRAW, len(factor) - count), p=rest / rest.sum())
        )
        rows = (
            kernel.between(*shape, points[drawn], component.columns)
            - factor[:count, drawn].T @ factor[:count]
        )
        if rows[:, drawn].diagonal().max() <= rounding:
            break
        corner, pivots, rank, _ = dpstrf(rows[:, drawn], tol=rounding, lower=1)
        kept = pivots[:rank] - 1
        new = factor[count : count + rank] = solve_triangular(corner[:rank, :rank], rows[kept], lower=True)
        rest, chosen = (rest - (new**2).sum(axis=0)).clip(min=0), np.append(chosen, drawn[kept])
        rest[chosen] = 0.0
    return points[chosen]


class InducedGP:
    """Its mean at a point is the covariance with the ``centres`` times the ``coefficients``. It adds no nugget.

    Raises ``LinAlgError`` if the centres cannot be factored.
    """

    def __init__(self, component: Component, hyper: np.ndarray, centres: np.ndarray) -> None:
        self.centres, self._component, self._columns = centres, component, np.ascontiguousarray(centres.T)
        self._kernel, self._shape = component.kernel, (hyper[:VARIANCE], hyper[VARIANCE])
        among, size = self._kernel.between(*self._shape, centres, self._columns), len(component.weights)
        among.reshape(-1)[:: len(among) + 1] *= 1 + JITTER
        self._root = cholesky(among, lower=True)
        # The rest is smooth, so the runs where it vanishes say little more than others, unless those are few.
        sample = component.points[:: 1 + size // _RUNS_PER_CHUNK]
        self._noise = (
            component.diagonal(hyper) + self._split(sample)[1].mean() * (1 - len(centres) / size) ** 2
        )
        precision, pull = np.eye(len(centres), order="F"), np.zeros(len(centres))
        for start in range(0, size, _RUNS_PER_CHUNK):
            rows = slice(start, start + _RUNS_PER_CHUNK)
            features, rest = self._split(component.points[rows])
            self._noise[rows] += rest
            pull += features @ (component.weights[rows] / self._noise[rows])
            features /= np.sqrt(self._noise[rows])
            precision = dsyrk(1.0, features, 1.0, precision, lower=1, overwrite_c=1)
        self._inner = cholesky(precision, lower=True)
        self._weights = cho_solve((self._inner, True), pull)
        self.coefficients = solve_triangular(self._root, self._weights, lower=True, trans=1)

    def _split(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return v (centres, points), and the variance of the rest."""
        cross = self._kernel.between(*self._shape, points, self._columns)
        features = dtrsm(1.0, self._root, cross.T, lower=1, overwrite_b=1)
        rest = self._kernel.diagonal(self._shape[1], points) - np.vecdot(features.T, features.T)
        return features, rest.clip(min=0)

    def _unsure(self, features: np.ndarray) -> np.ndarray:
        """Return rows (points, centres) whose products are the covariance of v'b, given the runs."""
        return dtrsm(1.0, self._inner, features, lower=1).T

    def variance(self, points: np.ndarray) -> np.ndarray:
        features, rest = self._split(points)
        return rest + (self._unsure(features) ** 2).sum(axis=1)

    def covariance(self, sets: np.ndarray) -> np.ndarray:
        """Return the covariance among each of the ``sets`` (sets, n, features) of points."""
        features = self._split(sets.reshape(-1, sets.shape[-1]))[0]
        known, unsure = (own.reshape(*sets.shape[:2], -1) for own in (features.T, self._unsure(features)))
        return self._kernel.within(*self._shape, 0.0, sets) - known @ known.mT + unsure @ unsure.mT

    def left_out_errors(self, rows: np.ndarray) -> np.ndarray:
        """Return the error at each chosen run, which must be no centre, of the regression on all the others."""
        features = self._split(self._component.points[rows])[0]
        leverage = (self._unsure(features) ** 2).sum(axis=1) / self._noise[rows]
        return (self._component.weights[rows] - self._weights @ features) / (1 - leverage)
