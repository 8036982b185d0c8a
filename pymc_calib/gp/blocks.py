"""The factor of a kernel plus noise among many entries, at a cost that is linear in their number.

A few *inducing* entries carry what is smooth. What they leave is conditioned on its neighbours (Vecchia, 1988), a
block of entries at a time. Neither would do alone: a few noisy neighbours say little of a long wave, and a few inducing
entries nothing of a short one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpstrf
from scipy.spatial import KDTree

from pymc_calib.gp import block_loops as loops
from pymc_calib.gp.factors import Dense, Factor, LowRank

# Takes entries (n, a) and (n, b), and returns their covariances (n, a, b).
type Between = Callable[[np.ndarray, np.ndarray], np.ndarray]

BLOCK, NEIGHBOURS = 20, 20
# A share of the kernel's variance, which lets inducing entries that all but determine each other be factored.
_JITTER = 1e-9


class Pieces(NamedTuple):
    """What a :class:`Layout` needs of a kernel: with the inducing entries, and each block's lower triangle."""

    cross: np.ndarray  # (sets, entries, inducing)
    within: np.ndarray  # (sets, blocks, members, members)


class Layout(NamedTuple):
    """Each row of ``members`` has a block's neighbours in earlier blocks, and then its own entries; -1 is none."""

    inducing: np.ndarray
    members: np.ndarray

    def pairs(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the rows and columns of each of the :class:`Pieces`, among ``count`` entries."""
        return [(np.arange(count)[None], self.inducing[None]), (self.members, self.members)]

    def factor(self, pieces: Pieces, noise: np.ndarray) -> LowRank:
        """Return the factor of a kernel plus noise with the variances ``noise`` (sets, entries)."""
        among = np.ascontiguousarray(pieces.cross[:, self.inducing])
        diagonal = np.einsum("sii->si", among)
        diagonal += _JITTER * diagonal + np.finfo(float).tiny ** 0.5
        columns = pieces.cross @ Dense(among).inverse().mT
        weights, whitened = loops.conditioned_blocks(pieces.within, columns, noise, self.members, BLOCK)
        return LowRank(_Blocks(weights, self.members, noise.shape[1]), columns, whitened)


def seconds_per_entry(rank: int) -> float:
    return 4e-7 + rank * (1e-8 + 1e-10 * rank)


class _Blocks(Factor):
    """``weights`` (sets, blocks, own entries, members) are the rows of L⁻¹."""

    def __init__(self, weights: np.ndarray, members: np.ndarray, count: int) -> None:
        self._weights, self._members, own = weights, members, members[:, -BLOCK:]
        self.sds = np.empty((len(weights), count))
        self.sds[:, own[own >= 0]] = 1 / weights[..., -BLOCK:].diagonal(axis1=2, axis2=3)[:, own >= 0]

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return loops.sweep(self._weights, self._members, columns, False)

    def back(self, columns: np.ndarray) -> np.ndarray:
        return loops.return_sweep(self._weights, self._members, columns)

    def colour(self, columns: np.ndarray) -> np.ndarray:
        return loops.sweep(self._weights, self._members, columns, True)

    def diagonal(self) -> np.ndarray:
        return loops.return_sweep(self._weights**2, self._members, np.ones((*self.sds.shape, 1)))[..., 0]


def inducing_entries(between: Between, noise: np.ndarray, most: int) -> np.ndarray:
    """Pick entries a few at a time, mostly where the earlier ones leave most of the kernel, beside the ``noise``.

    The picks are random, since the very worst places all lie on the edges. Any first few of them are a good choice too.
    """
    entries, rng, picks = np.arange(len(noise)), np.random.default_rng(0), np.empty(0, dtype=int)
    left, rows = between(entries[:, None], entries[:, None]).ravel(), np.empty((most, len(noise)))
    least = 100 * _JITTER * left
    while len(picks) < most and (chances := np.where(left > least, left / noise, 0.0) ** 2).any():
        count, known = min(1 + len(picks) // 6, most - len(picks)), rows[: len(picks)]
        tried = np.unique(rng.choice(entries, count, p=chances / chances.sum()))
        cross = between(entries[None], tried[None])[0].T - known[:, tried].T @ known
        # One that the others all but determine is left out.
        root, order, rank, _ = dpstrf(cross[:, tried], lower=1, tol=0.1 * left[tried].min())
        kept, left[tried] = order[:rank] - 1, np.minimum(left[tried], cross[np.arange(len(tried)), tried])
        new = solve_triangular(root[:rank, :rank], cross[kept], lower=True, check_finite=False)
        rows[len(picks) : len(picks) + rank], left = new, left - np.einsum("kn,kn->n", new, new)
        picks = np.append(picks, tried[kept])
    return picks if len(picks) else entries[:1]


def block_members(points: np.ndarray, n_first: int = 0) -> np.ndarray:
    """Return the ``members`` of a :class:`Layout` for some ``points``. The first ``n_first`` come before the others."""
    rng, blocks = np.random.default_rng(0), []
    for part in np.split(np.arange(len(points)), [n_first]):
        # A shuffled order gives most blocks neighbours on all sides.
        blocks += list(rng.permutation(list(_compact(points, part)))) if len(part) else []
    own, start = np.array(blocks), 1
    near = np.full((len(own), NEIGHBOURS), -1)
    while start < len(own):
        end = min(2 * start, len(own))
        entries, block = own[:end][own[:end] >= 0], np.nonzero(own[:end] >= 0)[0]
        tree = KDTree(points[entries])
        for at in range(start, end):
            asking = points[own[at][own[at] >= 0]]
            # At least half of the tree's points come earlier. Its own block takes up the nearest places.
            distances, found = tree.query(asking, min(2 * (BLOCK + NEIGHBOURS), len(entries)))
            found = found.ravel()[np.argsort(distances, axis=None, kind="stable")]
            nearest = list(dict.fromkeys(found[block[found] < at].tolist()))[:NEIGHBOURS]
            near[at, : len(nearest)] = entries[nearest]
        start = end
    return np.hstack([near, own])


def _compact(points: np.ndarray, entries: np.ndarray) -> Iterator[np.ndarray]:
    """Halve some entries along their widest axis, until they are blocks."""
    if len(entries) <= BLOCK:
        yield np.pad(entries, (0, BLOCK - len(entries)), constant_values=-1)
        return
    own = points[entries]
    order = np.lexsort(own.T[np.argsort(own.var(axis=0), kind="stable")])
    for half in np.split(entries[order], [BLOCK * max(1, round(len(entries) / BLOCK / 2))]):
        yield from _compact(points, half)
