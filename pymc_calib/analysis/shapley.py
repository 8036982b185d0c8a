"""Shares of a function's variance when its inputs are dependent: Shapley effects (Owen, 2014).

Following Song, Nelson and Staum (2016), a set J of inputs is worth c(J) = E[Var(f | the other inputs)], which is half
the mean square of the change in f when J is drawn afresh, given the others. An input's effect is what it adds to c, on
average over the orders in which the inputs can join. The effects are shares that add up to 1.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_calib.data.input_prior import InputPrior, wander

# Fresh values that are tried for a point before it takes small steps instead; more at once as fewer points are left.
_TRIES = (1, 1, 2, 4, 8, 16, 32)
# The main effects are smoothed over this share of an input's range.
_BANDWIDTH = 0.04
# A joint density is factored anew for each set of held inputs. So, of so many inputs, the points share some orders.
_MANY_INPUTS, _SHARED_ORDERS = 9, 128


class Redraws:
    """Points of the ``prior``, and the same with some inputs drawn afresh, given the others.

    Every redraw uses the same random numbers, so an input that changes nothing adds exactly nothing. Points are held
    as each input's share of its own distribution; but those of a joint density as they are, in the unit cube.
    """

    def __init__(self, prior: InputPrior, count: int, rng: np.random.Generator) -> None:
        self._prior, self._rng, size = prior, rng, len(prior.inputs.names)
        self._root = np.eye(size) if prior.correlation is None else np.linalg.cholesky(prior.correlation)
        self._scores = ndtri((cube := prior.cube(count, rng)).clip(1e-12, 1 - 1e-12)) @ self._root.T
        self._fresh = rng.standard_normal((sum(_TRIES), count, size)) @ self._root.T
        self._shares, self._fresh_shares = ndtr(self._scores), ndtr(self._fresh)
        self.joint = [prior.inputs.names.index(name) for name in (prior.joint.names if prior.joint else ())]
        if self.joint:
            self._shares[:, self.joint] = prior.from_cube(cube)[:, self.joint]
            self._joint_noise = rng.standard_normal((sum(_TRIES), count, len(self.joint) + 1))
        self.unit = self._unit(self._shares, prior.inputs.names)

    def __call__(self, is_free: np.ndarray) -> np.ndarray:
        """Return the points with the inputs that are marked, (points, inputs) or (inputs,), drawn afresh."""
        is_free, shares = np.broadcast_to(is_free, self._shares.shape), self._shares.copy()
        waiting = np.arange(len(shares))
        for tries in np.split(np.arange(sum(_TRIES)), np.cumsum(_TRIES)[:-1]):
            trials = np.where(
                is_free[waiting], self._trials(tries, waiting, is_free[waiting]), shares[waiting]
            )
            if joint := self._prior.joint:
                given, marks = (
                    np.tile(own[waiting][:, self.joint], (len(tries), 1)) for own in (shares, is_free)
                )
                noise = self._joint_noise[tries[:, None], waiting].reshape(len(given), -1)
                fresh = self._prior.rounded(joint.redrawn(given, marks, noise), joint.names)
                trials[..., self.joint] = fresh.reshape(len(tries), len(waiting), -1)
            is_allowed = self._allows(trials.reshape(-1, shares.shape[1])).reshape(len(tries), -1)
            is_done = is_allowed.any(axis=0)
            shares[waiting[is_done]] = trials[is_allowed.argmax(axis=0)[is_done], is_done]
            if not len(waiting := waiting[~is_done]):
                break
        if len(waiting) and self._prior.correlation is None and not self.joint:
            stuck, is_tied = shares[waiting], np.isin(self._prior.inputs.names, self._prior.constraint.names)
            stuck = np.where(is_free[waiting] & ~is_tied, self._fresh_shares[0, waiting], stuck)
            wander(stuck, self._allows, is_free[waiting] & is_tied, self._rng)
            shares[waiting] = stuck
        return self._unit(shares, self._prior.inputs.names)

    def _trials(self, tries: np.ndarray, rows: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        if (correlation := self._prior.correlation) is None:
            return self._fresh_shares[tries[:, None], rows]
        # A draw of the normal scores is conditioned on those that are held by Matheron's rule.
        fresh, is_held = self._fresh[tries[:, None], rows], ~is_free
        among = np.where(is_held[:, None] & is_held[..., None], correlation, np.eye(len(correlation)))
        return ndtr(
            fresh + np.matvec(np.linalg.inv(among), (self._scores[rows] - fresh) * is_held) @ correlation
        )

    def _allows(self, shares: np.ndarray) -> np.ndarray:
        return self._prior.allows(self._unit(shares, self._prior.constraint.names))

    def _unit(self, shares: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """Return the points with the inputs ``names`` in the unit cube."""
        prior, unit = self._prior, shares.copy()
        for at in set(map(prior.inputs.names.index, names)) - set(self.joint):
            unit[:, at] = prior.marginal(shares[:, at], prior.inputs.names[at])
        return unit


def dependent_indices(
    weights_at: Callable[[np.ndarray], np.ndarray],
    redraws: Redraws,
    vectors: np.ndarray,
    members: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the Shapley effects and the Sobol indices of the outputs, which are ``vectors`` @ weights.

    They are those of groups, and ``members`` (groups, inputs) marks each one's inputs.
    """
    count, size, base = len(redraws.unit), len(members), weights_at(redraws.unit)

    def change(is_free: np.ndarray) -> np.ndarray:
        return weights_at(redraws(is_free @ members)) - base

    def worth(changes: np.ndarray) -> np.ndarray:
        known = changes[np.isfinite(changes).all(axis=1)]  # A simulator that is called itself may fail.
        return np.vecdot(vectors @ (known.T @ known), vectors) / (2 * max(len(known), 1))

    # Each point has an order of its own, and its neighbour the reverse.
    places = np.repeat(rng.random((-(-count // 2), size)).argsort(axis=1), 2, axis=0)[:count]
    places[1::2] = size - 1 - places[1::2]
    if redraws.joint and size >= _MANY_INPUTS:
        places = rng.permutation(np.resize(places[:_SHARED_ORDERS], places.shape))
    steps = np.array([0 * base, *(change(places <= step) for step in range(size))])
    variance, rows = worth(steps[-1]), np.arange(count)
    parts = {
        "shapley": np.array([worth(steps[own + 1, rows]) - worth(steps[own, rows]) for own in places.T]),
        "first_order": np.array([variance - worth(change(~own)) for own in np.eye(size, dtype=bool)]),
        "total": np.array([worth(change(own)) for own in np.eye(size, dtype=bool)]),
    }
    varying = np.where(variance > 1e-24 * variance.max(), variance, np.nan)
    return {
        **{key: part.sum(axis=1) / variance.sum() for key, part in parts.items()},
        **{f"{key}_by_output": part / varying for key, part in parts.items()},
        "pairwise": np.full((size, size), np.nan),
    }


def conditional_means(
    unit: np.ndarray, weights: np.ndarray, levels: np.ndarray, is_discrete: np.ndarray
) -> np.ndarray:
    """Return the mean ``weights`` (inputs, levels, components) given each input, by local linear regression."""
    means = np.full((*levels.shape, weights.shape[1]), np.nan)
    for column, own, discrete, out in zip(unit.T, levels, is_discrete, means, strict=True):
        for position in np.flatnonzero(~np.isnan(own)):
            gaps = (column - own[position]) / (_BANDWIDTH * np.ptp(column) + 1e-300)
            root = np.exp(-(gaps**2) / 4) if not discrete else 1.0 * (np.abs(column - own[position]) < 1e-9)
            if root.any():
                plane = root[:, None] * np.column_stack([np.ones(len(gaps)), gaps * (not discrete)])
                out[position] = np.linalg.lstsq(plane, root[:, None] * weights)[0][0]
    return means
