"""The coordinates that move together, and the density as a function of them alone."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import pymc as pm

from pymc_calib.steps.black_box.target import BlackBoxTarget, Guess, Site
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import Mixture
from pymc_calib.steps.prior_draws import prior_draws
from pymc_calib.steps.survey import reach

# Beyond these, joint proposals are seldom accepted, so the variables that need no call are left out of them.
MOST_COORDINATES, MOST_INTEGERS = 40, 4
_CANDIDATES_PER_SCOUT = 4
# A normal's quantiles are this many sds apart. So few draws place them to within a tenth of an sd.
_QUANTILES, _SDS_BETWEEN, _N_PRIOR_DRAWS = (0.1, 0.9), 2.56, 250


@dataclass(eq=False)
class Runs:
    """Rows of a block's coordinates, with the simulators' inputs and outputs and the log density at each."""

    rows: np.ndarray = stored("rows")
    inputs: np.ndarray = stored("inputs")
    outputs: np.ndarray = stored("outputs")
    logp: np.ndarray = stored("logp")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice | list[int]) -> "Runs":
        return Runs(self.rows[which], self.inputs[which], self.outputs[which], self.logp[which])

    def __add__(self, other: "Runs") -> "Runs":
        return Runs(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    @property
    def heights(self) -> np.ndarray:
        """The log densities, with minus infinity for a failure."""
        return np.fmax(self.logp, -math.inf)


@dataclass(eq=False)
class Block:
    """Some ``coordinates`` of a position, whose others are those of ``anchor``.

    ``centres`` and ``scales`` roughly describe their priors, and ``is_smooth`` says which are not integers.
    ``is_costly`` says which of all the step's coordinates reach a simulator. ``n_points`` counts the points for
    which simulators were called.
    """

    coordinates: np.ndarray = stored("coordinates")
    anchor: np.ndarray = stored("anchor")
    centres: np.ndarray = stored("centres")
    scales: np.ndarray = stored("scales")
    is_costly: np.ndarray = stored("is_costly")
    is_smooth: np.ndarray = stored("is_smooth")
    n_points: int = stored("n_points", default=0)

    @classmethod
    def survey(cls, target: BlackBoxTarget, position: np.ndarray, quantiles: np.ndarray) -> Self:
        """Choose the block by trying each coordinate on the priors, which costs no call.

        That sees a hierarchical prior only given the other values, so the ``quantiles`` serve where there are some.
        """
        centres, scales, is_costly = _survey(target, position)
        low, high = quantiles
        is_drawn = high > low
        centres[is_drawn], scales[is_drawn] = (
            (low + high)[is_drawn] / 2,
            (high - low)[is_drawn] / _SDS_BETWEEN,
        )
        integer = target.integer[: target.n_own]
        chosen = is_costly | ~integer if integer.sum() > MOST_INTEGERS else np.ones_like(integer)
        if (chosen.sum() > MOST_COORDINATES and is_costly.any()) or not chosen.any():
            chosen = is_costly if is_costly.any() else np.arange(target.n_own) == 0
        own = np.flatnonzero(chosen)[: None if is_costly.any() else MOST_COORDINATES]
        return cls(own, position, centres[own], scales[own], is_costly, ~integer[own])

    @property
    def size(self) -> int:
        return len(self.coordinates)

    @cached_property
    def free(self) -> list[int]:
        """The step's coordinates that reach no simulator."""
        return np.flatnonzero(~self.is_costly).tolist()

    @cached_property
    def is_whole(self) -> bool:
        """Whether no other variable changes the density."""
        return self.size == len(self.anchor)

    @property
    def reference(self) -> Mixture:
        return Mixture.single(self.centres, np.diag(self.scales**2))

    def positions(self, rows: np.ndarray) -> np.ndarray:
        if self.is_whole:
            return np.ascontiguousarray(rows)
        positions = np.tile(self.anchor, (len(rows), 1))
        positions[:, self.coordinates] = rows
        return positions

    def placed(self, row: np.ndarray, site: Site) -> np.ndarray:
        """Return the site's position, with this row for the block."""
        return _moved(site.position, self.coordinates, row)

    def run(self, target: BlackBoxTarget, rows: np.ndarray) -> Runs:
        self.n_points += len(rows)
        return Runs(rows, *target.evaluate(self.positions(rows)))

    def guessed(self, target: BlackBoxTarget, rows: np.ndarray, guess: Guess) -> np.ndarray:
        """Return the log densities if the outputs were those of ``guess``, as for ``target.evaluate``."""
        return target.evaluate(self.positions(rows), guess)[2]

    def scouts(self, target: BlackBoxTarget, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return different rows, in no order, that are spread about as the priors are."""
        reference = self.reference
        rows = reference.draw(_CANDIDATES_PER_SCOUT * count, rng)
        priors = target.priors_of(self.positions(rows))[:, 0]
        keys = np.fmax(priors, -math.inf) - reference.log_density(rows) + rng.gumbel(size=len(rows))
        return rows[np.sort(np.argsort(-keys)[:count])]


def prior_quantiles(target: BlackBoxTarget, model: pm.Model) -> np.ndarray:
    """Return a low and a high quantile of each coordinate's prior, in two rows; NaN if it gives no draws."""
    draws, quantiles = prior_draws(model, _N_PRIOR_DRAWS), np.full((2, target.n_own), np.nan)
    for var, span in zip(target.own, target.spans, strict=False):
        if (own := draws.get(model.values_to_rvs[var])) is not None:
            quantiles[:, span] = np.quantile(own[np.isfinite(own).all(axis=1)], _QUANTILES, axis=0)
    return quantiles


def _moved(position: np.ndarray, where: np.ndarray | int, values: np.ndarray | float) -> np.ndarray:
    moved = position.copy()
    moved[where] = values
    return moved


def _survey(target: BlackBoxTarget, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    here, ends = target.priors_at(position), np.zeros((2, target.n_own))
    is_costly = np.zeros(target.n_own, dtype=bool)
    for index in range(target.n_own):

        def fall(offset: float, index: int = index) -> float:
            there = target.priors_at(_moved(position, index, position[index] + offset))
            is_costly[index] |= math.isfinite(there[0]) and there[1:].tobytes() != here[1:].tobytes()
            return here[0] - there[0]

        ends[:, index] = reach(fall, -1), reach(fall, 1)
    return position[: target.n_own] + ends.mean(axis=0), (ends[1] - ends[0]) / 3, is_costly
