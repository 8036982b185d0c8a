"""Every component's process: exact, or from the nearest runs, for ensembles too large to factor.

The approximation is Vecchia's (1988): p(ŵ) ≈ Π_i p(ŵ_i | the nearest runs among those before i).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from pymc_calib.gp.conditioned import LOG_ROOT_TWO_PI, VARIANCE, Component, ConditionedGP, nugget_of

# The likelihood pools a term for every run, so each needs far fewer neighbours than a prediction does.
_MOST_NEIGHBOURS_IN_LIKELIHOOD = 30
_FEWEST_NEIGHBOURS = 10
MOST_RUNS_IN_A_PREDICTION = 1500  # Each move factors a matrix of them, in some tens of ms.
_SETS_PER_CHUNK = 256
# The search tree is rebuilt whenever the runs have grown by this factor, so it lacks under a tenth of the earlier ones.
_GROWTH = 1.1


def _scaled(component: Component, hyper: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points * np.sqrt(hyper[component.kernel.input_of_feature])


def _least(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the least values. A sample sets a limit, so that few others need ranking."""
    stride = max(count // 8, 1)
    sample = values[::stride]
    rank = min(2 * count // stride, len(sample) - 1)
    kept = (values <= np.partition(sample, rank)[rank]).nonzero()[0]
    if len(kept) < count:
        kept = np.arange(len(values))
    return kept[values[kept].argpartition(count - 1)[:count]]


class Conditioning:
    """Which runs each run is conditioned on: its nearest among those before it, in a shuffled order.

    Distances use the length scales in ``hyper``. The first runs, which have too few before them, are exact. Of more
    terms than ``most_terms``, an even sample stands for all.
    """

    def __init__(
        self, component: Component, hyper: np.ndarray, n_neighbours: int, most_terms: float = math.inf
    ) -> None:
        size = len(component.weights)
        count = (
            n_neighbours if n_neighbours >= size - 1 else min(n_neighbours, _MOST_NEIGHBOURS_IN_LIKELIHOOD)
        )
        order = shuffled_runs(component)
        scaled = _scaled(component, hyper, component.points[order])
        sets, start = [np.empty((0, count + 1), dtype=int)], count + 1
        while start < size:
            stop = min(math.ceil(start * _GROWTH), size)
            nearest = KDTree(scaled[:start]).query(scaled[start:stop], range(1, count + 1))[1]
            sets.append(order[np.column_stack([nearest, np.arange(start, stop)])])
            start = stop
        self._component = component
        self._stride = max(math.ceil(size / most_terms), 1)
        self.first_runs, self.sets = order[: count + 1], np.concatenate(sets)[:: self._stride]

    def value_and_gradient(self, hyper: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the approximate log density of the weights, and its gradient in the hyperparameters."""
        first = ConditionedGP(self._component.take(self.first_runs), hyper)
        if first.logp == -math.inf:
            return first.logp, np.zeros(len(hyper))
        value, gradient = first.logp, first.gradient()
        for start in range(0, len(self.sets), _SETS_PER_CHUNK):
            try:
                term, grad_term = self._terms(hyper, self.sets[start : start + _SETS_PER_CHUNK])
            except np.linalg.LinAlgError:
                return -math.inf, np.zeros(len(hyper))
            value, gradient = value + self._stride * term, gradient + self._stride * grad_term
        return value, gradient

    def _terms(self, hyper: np.ndarray, sets: np.ndarray) -> tuple[float, np.ndarray]:
        """Sum the log density of the last run of each set, given the others."""
        component, shape = self._component, (hyper[:VARIANCE], hyper[VARIANCE])
        points, weights = component.points[sets], component.weights[sets]
        covariance = component.kernel.within(*shape, 0.0, points)
        np.einsum("sii->si", covariance)[:] += component.diagonal(hyper)[sets]
        sides = np.stack([covariance[:, :-1, -1], weights[:, :-1]], axis=-1)
        solved = np.linalg.solve(covariance[:, :-1, :-1], sides)
        variance = covariance[:, -1, -1] - np.vecdot(sides[..., 0], solved[..., 0])
        if not (variance > 0).all():
            raise np.linalg.LinAlgError
        contrast = np.column_stack([-solved[..., 0], np.ones(len(sets))]) / np.sqrt(variance)[:, None]
        residual = np.vecdot(contrast, weights)[:, None]
        partner = (residual**2 - 1) / 4 * contrast
        partner[:, :-1] += residual / 2 * solved[..., 1]
        adjoint = np.stack([contrast, partner], axis=2) @ np.stack([partner, contrast], axis=1)
        grad_kernel, _ = component.kernel.pull_back_within(*shape, points, adjoint)
        value = -0.5 * (np.log(variance).sum() + (residual**2).sum()) - len(sets) * LOG_ROOT_TWO_PI
        return value, component.hyper_gradient(grad_kernel, np.einsum("sii->", adjoint))


def shuffled_runs(component: Component) -> np.ndarray:
    """Return a random order of the runs that does not depend on the order in which they were given."""
    return np.random.default_rng(0).permutation(np.lexsort([*component.columns, component.weights]))


class NeighbourGP:
    """Predicts as a :class:`ConditionedGP` does, from the runs nearest to the points, at fixed hyperparameters."""

    logp = 0.0  # At fixed hyperparameters the runs' density is a constant.

    def __init__(self, component: Component, hyper: np.ndarray, n_neighbours: int) -> None:
        self.component, self.hyper = component, hyper
        self._count = min(n_neighbours, len(component.weights))
        self._latest: tuple[bytes, ConditionedGP] | None = None

    @cached_property
    def _scaled_runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Single precision is enough to rank the runs, and halves the memory that each search reads."""
        columns = _scaled(
            self.component, self.hyper, self.component.kernel.warp(self.component.points) - 0.5
        ).T
        return columns.astype(np.float32, order="C"), ((columns**2).sum(axis=0) / 2).astype(np.float32)

    def _nearest(self, points: np.ndarray, count: int) -> np.ndarray:
        # For this many neighbours in several dimensions, a pass over all the runs beats a k-d tree.
        columns, half_norms = self._scaled_runs
        scaled = _scaled(self.component, self.hyper, self.component.kernel.warp(points) - 0.5).astype(
            np.float32
        )
        return np.array([_least(half_norms - point @ columns, count) for point in scaled])

    def around(self, points: np.ndarray) -> ConditionedGP:
        """Return the exact process on the union of each point's nearest runs."""
        count = min(self._count, max(MOST_RUNS_IN_A_PREDICTION // len(points), _FEWEST_NEIGHBOURS))
        everything = self._count == len(self.component.weights)
        rows = np.arange(self._count) if everything else np.unique(self._nearest(points, count))
        latest = self._latest
        if latest is None or latest[0] != rows.tobytes():
            latest = self._latest = rows.tobytes(), ConditionedGP(self.component.take(rows), self.hyper)
        return latest[1]

    def conditional(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance = (
            np.full(points.shape[:2], np.nan),
            np.full((*points.shape[:2], points.shape[1]), np.nan),
        )
        for item, own in enumerate(points):
            if (process := self.around(own)).logp > -math.inf:
                (mean[item],), (covariance[item],) = process.conditional(own[None])
        return mean, covariance

    def marginal(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance = self.conditional(points[:, None])
        return mean[:, 0], np.maximum(covariance[:, 0, 0], nugget_of(self.hyper))

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self.marginal(points)[0]

    def leave_one_out(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nearest = self._nearest(
            self.component.points[rows], min(self._count + 1, len(self.component.weights))
        )
        moments = np.empty((2, len(rows)))
        for position, (row, others) in enumerate(zip(rows, nearest, strict=True)):
            process = ConditionedGP(self.component.take(others[others != row]), self.hyper)
            moments[:, position] = np.ravel(process.marginal(self.component.points[[row]]))
        own = self.component.diagonal(self.hyper)[rows] - nugget_of(self.hyper)
        return moments[0], moments[1] + own


type AnyGP = ConditionedGP | NeighbourGP


@dataclass(frozen=True, eq=False)
class ComponentGPs:
    """The runs on a basis, and what it leaves out of them. Without ``n_neighbours`` the processes are exact."""

    components: Sequence[Component]
    residual_count: int
    residual_sum_of_squares: float
    n_neighbours: int | None = None

    def conditioned(self, component: Component, hyper: np.ndarray) -> AnyGP:
        count = self.n_neighbours
        return ConditionedGP(component, hyper) if count is None else NeighbourGP(component, hyper, count)

    def residual_term(self, variance: float) -> tuple[float, float]:
        """Return the log density of what the basis leaves out, and its gradient in ``variance``, which is 1/λ_η.

        The density is λ_η^(m (n_η - q) / 2) exp(-λ_η RSS / 2), for m runs, n_η outputs and q components (Higdon et
        al. 2008).
        """
        if not self.residual_count:
            return 0.0, 0.0
        misfit = self.residual_sum_of_squares / variance
        value = -(self.residual_count * math.log(2 * math.pi * variance) + misfit) / 2
        return value, (misfit - self.residual_count) / (2 * variance)
