"""Factors of the covariance of a stationary process plus independent noise, for several sets at once.

Along one coordinate a Kalman filter gives the exact factor in linear time (Hartikainen and Särkkä, 2010). Elsewhere a
few entries get a dense factor, and many the approximate one of ``blocks.py``.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pymc_calib.gp import process_loops as loops
from pymc_calib.gp.blocks import Layout, Pieces, block_members, inducing_entries, seconds_per_entry
from pymc_calib.gp.factors import Dense, Factor, LowRank, as_rows, by_set
from pymc_calib.gp.observed import factored

# A dense factor of so many entries costs as much as one in blocks.
MOST_DENSE = 250
RANK = 128
# A share of the process's variance, well above the rounding error of its factors.
_JITTER = 1e-10
# So many lengths apart, or with so many times the noise, one entry says nothing of another.
_FAR, _VAGUE = 1e3, 1e12


class Process(NamedTuple):
    """The two variances (sets,), and β (sets, axes)."""

    rough: np.ndarray
    smooth: np.ndarray
    beta: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return (self.rough + self.smooth)[:, None]

    def of_set(self, item: int) -> "Process":
        return Process(*(own[item, None] for own in self))


class _Filtered(Factor):
    def __init__(self, steps: np.ndarray, order: np.ndarray) -> None:
        self._parts, self.sds = (steps, order), steps[..., loops.SD]

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return loops.line_sweep(*self._parts, columns, False)

    def back(self, columns: np.ndarray) -> np.ndarray:
        return loops.line_return_sweep(*self._parts, columns)

    def colour(self, columns: np.ndarray) -> np.ndarray:
        return loops.line_sweep(*self._parts, columns, True)

    def diagonal(self) -> np.ndarray:
        return loops.line_diagonal(*self._parts)


class Places:
    """Where some entries lie: each row of ``locations`` is a series, and then coordinates on scales of about 1.

    A factor that is not a filter's takes the first ``n_first`` entries before the others. One in blocks has up to
    ``rank`` inducing entries, and is laid out for the one set of a ``typical`` process.
    """

    def __init__(
        self, locations: np.ndarray, n_first: int = 0, typical: Process | None = None, rank: int = RANK
    ) -> None:
        self._rank = rank
        self._typical = typical or Process(np.full(1, 0.01), np.ones(1), np.ones((1, locations.shape[1] - 1)))
        self.locations, self._n_first = np.ascontiguousarray(locations, dtype=float), n_first
        self._order = np.lexsort(self.locations.T[::-1])
        steps = np.diff(self.locations[self._order], axis=0, prepend=np.full((1, locations.shape[1]), -1))
        self._starts, self._steps = steps[:, 0] != 0, steps[:, 1:] * (steps[:, :1] == 0)
        n_axes = (np.add.reduceat(np.abs(self._steps), np.flatnonzero(self._starts)) > 0).sum(axis=1)
        self.is_line = bool((n_axes <= 1).all())
        self.is_dense = not self.is_line and len(locations) <= MOST_DENSE
        self.numbers_per_set = len(locations) * (
            len(locations) if self.is_dense else 10 if self.is_line else 3 * rank + 160
        )
        self.seconds_per_entry = 4e-7 if self.is_line else seconds_per_entry(rank)

    @cached_property
    def _sites(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.locations, axis=0, return_inverse=True)

    def matrices(self, process: Process) -> np.ndarray:
        """Return the lower triangle of the process's covariance, for each set."""
        matrices = loops.dense_covariance(*self._sites, *process)
        np.einsum("sii->si", matrices)[:] *= 1 + _JITTER
        return matrices

    @property
    def n_sites(self) -> int:
        """The number of distinct places."""
        return int((self._starts | self._steps.any(axis=1)).sum())

    def columns(self, process: Process) -> np.ndarray:
        """Return U (sets, entries, sites), with U U' the process's covariance."""
        sites, site_of = self._sites
        matrices = loops.dense_covariance(sites, np.arange(len(sites)), *process)
        np.einsum("sii->si", matrices)[:] *= 1 + _JITTER
        return np.tril(factored(matrices))[:, site_of]

    def factor(self, process: Process, noise: np.ndarray) -> Factor:
        """Return the factor of the process plus noise with the variances ``noise`` (sets, entries)."""
        if self.is_dense:
            matrices = self.matrices(process)
            np.einsum("sii->si", matrices)[:] += noise
            return Dense(matrices)
        noise = noise + _JITTER * process.variance
        if not self.is_line:
            return self._layout.factor(self.pieces(process, self._layout), noise)
        gaps = np.minimum(np.sqrt(2 * process.beta) @ self._steps.T + _FAR * self._starts, _FAR)
        return _Filtered(
            loops.line_steps(gaps, process.rough, process.smooth, noise, self._order), self._order
        )

    def scaled(self, process: Process) -> np.ndarray:
        """Return points whose distances are the first set's r."""
        return self.locations * np.append(_FAR, np.sqrt(2 * process.beta[0]))

    def between(
        self, process: Process, rows: np.ndarray, columns: np.ndarray, *, is_lower: bool = False
    ) -> np.ndarray:
        """Return the first set's covariances (n, a, b) of the entries ``rows`` (n, a) with ``columns`` (n, b)."""
        rows, columns = np.ascontiguousarray(rows), np.ascontiguousarray(columns)
        return loops.covariance_between(
            self.scaled(process), rows, columns, process.rough[0], process.smooth[0], is_lower
        )

    def pieces(self, process: Process, layout: Layout) -> Pieces:
        inducing, blocks = layout.pairs(len(self.locations))
        sets = [
            (self.between(own, *inducing), self.between(own, *blocks, is_lower=True)[None])
            for own in map(process.of_set, range(len(process.beta)))
        ]
        return Pieces(*(sets[0] if len(sets) == 1 else map(np.concatenate, zip(*sets, strict=True))))

    @cached_property
    def _layout(self) -> Layout:
        between, ones = partial(self.between, self._typical), np.ones(len(self.locations))
        members = block_members(self.scaled(self._typical), self._n_first)
        return Layout(inducing_entries(between, ones, self._rank), members)

    def conditional(self, process: Process, noise: np.ndarray) -> "Conditional":
        """Return what draws the process at the later entries, given it plus ``noise`` (sets, n_first) at the first."""
        widths = ((0, 0), (0, len(self.locations) - self._n_first))
        if not self.is_line:
            return partial(_in_order, self.factor(process, np.pad(noise, widths)))
        # The smoother sees the later entries as measured with a vast noise.
        padded, vague = np.pad(noise, widths), _VAGUE * process.variance
        prior = self.factor(process, np.zeros(padded.shape))
        padded[:, self._n_first :] = vague
        return partial(_by_smoothing, prior, self.factor(process, padded), noise, vague)


# Takes what is given (draws, n_first), and returns draws at the later entries. Draws of one set are adjacent.
type Conditional = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _in_order(factor: Factor, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A triangular factor continues from the first entries. Any inducing entries are drawn before that."""
    rest, count, smooth = factor.rest if isinstance(factor, LowRank) else factor, given.shape[1], 0.0
    columns = by_set(np.pad(given, ((0, 0), (0, rest.sds.shape[1] - count))), len(rest.sds))
    if isinstance(factor, LowRank):
        seen = factor.whitened[:, :count]
        precision = Dense(seen.mT @ seen + np.eye(seen.shape[2]))
        weights = precision.back(rng.normal(precision.whiten(seen.mT @ rest.whiten(columns)[:, :count])))
        smooth = factor.columns @ weights
    normal = rng.standard_normal(columns.shape)
    normal[:, :count] = rest.whiten(columns - smooth)[:, :count]
    return as_rows((smooth + rest.colour(normal))[:, count:])


def _by_smoothing(
    prior: Factor,
    whole: Factor,
    noise: np.ndarray,
    vague: np.ndarray,
    given: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Matheron's rule."""
    columns, count = by_set(given, len(noise)), given.shape[1]
    drawn = prior.colour(rng.standard_normal((*prior.sds.shape, columns.shape[2])))
    gap = np.zeros(drawn.shape)
    gap[:, :count] = columns - rng.normal(drawn[:, :count], np.sqrt(noise)[..., None])
    return as_rows((drawn - vague[..., None] * whole.solve(gap))[:, count:])
