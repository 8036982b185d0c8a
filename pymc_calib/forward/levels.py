"""Several fidelities: each level is a multiple of the one below it, plus an emulated difference.

    η_l(θ) = ρ η_(l-1)(θ) + δ_l(θ)

The model is Kennedy and O'Hagan's (2000). It is fitted level by level, after Le Gratiet and Garnier (2014), with the
lower emulator's mean in place of its runs, so that the designs need not be nested.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import counted
from pymc_calib.forward.cross_validation import predicted
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel, Gaussian, Reducible
from pymc_calib.forward.recipes import Recipe, restore
from pymc_calib.forward.wrapper import Wrapper
from pymc_calib.gp.regression import left_out_residuals
from pymc_calib.storage.records import Record

# A level needs so many runs to show how it varies at all; so many settle its slope.
_FEWEST_RUNS, _MOST_RUNS = 3, 200
# The lower level is used only if it leaves this share of the squared error, or less. Chance seldom gains as much.
_MOST_LEFT = 0.5
_SAME_INPUTS = 1e-4  # In the unit cube. Tables are often saved with few digits.
_ROUNDS = 4  # The slope and the regression that judges it have then settled.


@dataclass(frozen=True, eq=False)
class LevelsRecipe:
    """Fits ``inner`` to the lowest level, and to each further one's difference.

    A refit takes some of the highest level's runs, and has the lower levels from the ``whole`` model.
    """

    inner: Recipe
    whole: "Levels | None" = None

    def fit(self, runs: Ensemble) -> ForwardModel:
        if self.whole is not None:
            return self._above(self._unaware(self.whole, runs), runs)
        levels = runs._levels()
        for own in levels:
            if own.n_runs < _FEWEST_RUNS:
                raise ValueError(
                    f"Fidelity {own._level:g} has only {counted(own.n_runs, 'run')}, and a level needs "
                    f"{_FEWEST_RUNS}. Add runs, or leave these out. The fidelity numbers levels, not runs."
                )
        forward = self.inner.fit(levels[0])
        for own in levels[1:]:
            forward = self._above(forward, own)
        return forward

    def _unaware(self, whole: "Levels", kept: Ensemble) -> ForwardModel:
        """Return the lower model, without its runs at the inputs that were left out: new inputs would have none."""
        runs = whole.lower.all_runs
        is_twin = _are_among(runs, whole.ensemble) & ~_are_among(runs, kept)
        return LevelsRecipe(self.inner).fit(runs.take(~is_twin)) if is_twin.any() else whole.lower

    def _above(self, lower: ForwardModel, runs: Ensemble) -> "Levels":
        below = predicted(lower, runs.unit_design)[0]
        slope = _slope(lower.features(runs.unit_design), runs.standardised, below / runs.scale)
        return Levels(runs, self.inner.fit(_less(runs, slope * below) if slope else runs), lower, slope)

    @staticmethod
    def restore(record: Record) -> "Levels":
        parts = restore(record["difference"]), restore(record["lower"]), record["slope"]
        return Levels(Ensemble.from_record(record["ensemble"]), *parts)


def _are_among(runs: Ensemble, others: Ensemble) -> np.ndarray:
    return KDTree(others.unit_design).query(runs.unit_design)[0] < _SAME_INPUTS


def _slope(points: np.ndarray, own: np.ndarray, below: np.ndarray) -> float:
    """Return the ρ that leaves the difference which is easiest to predict, or 0 if that gains little."""
    rows = np.lexsort(points.T)[spaced(len(points), _MOST_RUNS)]
    points, own, below = points[rows], own[rows], (below - below.mean(axis=0))[rows]
    own, below = np.nan_to_num(own), np.where(np.isnan(own), 0.0, below)
    alone = (left_out_residuals(points, own) ** 2).sum()
    left, slope = (own, below), 0.0
    for _ in range(_ROUNDS):
        slope += np.vdot(*left) / (np.vdot(left[1], left[1]) + np.finfo(float).tiny)
        # Scaled down, the lower level passes through the regression that the difference chooses.
        both = left_out_residuals(points, np.hstack([own - slope * below, 1e-8 * below]))
        left = both[:, : own.shape[1]], 1e8 * both[:, own.shape[1] :]
    return float(slope) if (left[0] ** 2).sum() < _MOST_LEFT * alone else 0.0


def _less(runs: Ensemble, values: np.ndarray) -> Ensemble:
    """Return the runs, or their logarithms, less some ``values``."""
    changes = {
        "outputs": runs.output_space.modelled(runs.outputs) - values,
        "sd": None if runs.standardised_sd is None else runs.standardised_sd * runs.scale,
        "log_outputs": False,
    }
    return Ensemble.from_record(runs.to_record() | changes).take(slice(None))


class Levels(Wrapper):
    """``runs`` are those of one level. The members are the ``lower`` model, unless the slope is 0, and the difference.

    Their latents follow each other. A last one is always 1, and carries the gap between their centres and this one's.
    """

    def __init__(self, runs: Ensemble, difference: ForwardModel, lower: ForwardModel, slope: float) -> None:
        members = [lower, difference] if slope else [difference]
        self.lower, self._slope = lower, slope
        self.has_fixed_basis = all(own.has_fixed_basis for own in members)
        self.has_adjoint = all(own.has_adjoint for own in members)
        super().__init__(runs, members)
        pairs = list(zip([slope, 1.0][-len(members) :], members, strict=True))
        self._factors = [(weight * own.outputs.scale / runs.scale)[:, None] for weight, own in pairs]
        centre = sum(weight * own.outputs.center for weight, own in pairs)
        self._gap = ((centre - runs.center) / runs.scale)[:, None]
        self.basis = np.hstack([*self._scaled(own.basis for own in members), self._gap])
        self.discarded = np.hstack(self._scaled(own.discarded for own in members))

    def _scaled(self, columns: Iterable[np.ndarray]) -> list[np.ndarray]:
        return [factor * own for factor, own in zip(self._factors, columns, strict=True)]

    @property
    def _lead(self) -> ForwardModel:
        return self.members[0]

    @property
    def options(self) -> Record:
        return self.members[-1].options

    @property
    def levels(self) -> list[float]:
        return [*self.lower.levels, self.ensemble._level]

    @cached_property
    def all_runs(self) -> Ensemble:
        return self.lower.all_runs.join(self.ensemble)

    def describe(self) -> list[str]:
        level, below = self.levels[-1], self.levels[-2]
        if not self._slope:
            return [
                *self._lead.describe(),
                f"fidelity {below:g} is left out, as it does not help with {level:g}",
            ]
        return [
            *self._lead.describe(),
            f"fidelity {level:g} is {self._slope:.3g} times fidelity {below:g}, plus an emulated difference",
        ]

    def to_record(self) -> Record:
        parts = {"difference": self.members[-1].to_record(), "lower": self.lower.to_record()}
        return {"kind": "levels", "ensemble": self.ensemble.to_record(), "slope": self._slope, **parts}

    def combine(self, points: np.ndarray, gaussians: Sequence[Gaussian]) -> Sequence[Gaussian]:
        """Return the sum of one Gaussian of each member."""
        shape = points.shape[:2]
        mean = np.concatenate([*(own.mean for own in gaussians), np.ones((1, *shape))])
        covariance = np.concatenate([*(own.covariance for own in gaussians), np.zeros((1, *shape, shape[1]))])
        if self.has_fixed_basis:
            return [Gaussian(mean, covariance)]
        offset, basis = np.zeros((*shape, len(self.outputs))), np.tile(self.basis, (*shape, 1, 1))
        for own, factor, latents in zip(gaussians, self._factors, self._latents, strict=True):
            if own.offset is not None:
                offset += factor[:, 0] * own.offset
            if own.basis is not None:
                basis[..., latents] = factor * own.basis
        return [Gaussian(mean, covariance, sum(own.log_weight for own in gaussians), offset, basis)]

    @cached_property
    def _latents(self) -> list[slice]:
        return [
            slice(*ends) for ends in pairwise(accumulate((own.n_latents for own in self.members), initial=0))
        ]

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        choices = product(*(own.moments(points) for own in self.members))
        return [summed for own in choices for summed in self.combine(points, own)]

    def adjoint(
        self, points: np.ndarray, gradients: Sequence[Gaussian], *, hyper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        (grad,) = gradients
        parts = [
            own.adjoint(points, [Gaussian(grad.mean[at], grad.covariance[at])], hyper=False)[0]
            for own, at in zip(self.members, self._latents, strict=True)
        ]
        return np.sum(parts, axis=0), self.hyper

    @cached_property
    def span(self) -> np.ndarray:
        return np.linalg.qr(np.hstack([*self._scaled(own.span for own in self.members), self._gap]))[0]

    def _summed(self, weights: Iterable[np.ndarray]) -> np.ndarray:
        """Turn weights on each member's span into those of their sum on this one's."""
        spans = self._scaled(own.span for own in self.members)
        return sum(
            (own @ (span.T @ self.span) for own, span in zip(weights, spans, strict=True)),
            self._gap[:, 0] @ self.span,
        )

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._summed(own.mean(points) for own in self.members)

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._summed(own.sample(points, count, rng) for own in self.members)

    def with_runs(self, points: np.ndarray) -> Self:
        return self.with_runs_at(points, self.levels[-1])

    def with_runs_at(self, points: np.ndarray, level: float) -> Self:
        *lower, difference = self.members
        if level == self.levels[-1]:
            return self._of([*lower, difference.with_runs(points)])
        return self._of([*(own.with_runs_at(points, level) for own in lower), difference])

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        for member, factor in zip(self.members, self._factors, strict=True):
            for own in member.covariances(points):
                level = member.levels[-1] if own.level is None else own.level
                yield own._replace(vector=factor * own.vector, level=level)
