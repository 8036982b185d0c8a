"""What warm-up learns of the posterior: a mixture to draw from, and a surrogate to choose among the draws."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit

from pymc_calib.steps.black_box.block import Block
from pymc_calib.steps.black_box.surrogate import Polynomial
from pymc_calib.steps.black_box.target import BlackBoxTarget, Which
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import DEGREES, Mixture

# This share of the proposals is so many times wider than its mode, for tails that the fit has not seen.
_WIDE_SHARE, _WIDENING = 0.06, 2.5
# The surrogate may make a draw no less likely than this, and no more. Where it is wrong, the chain then still
# comes and goes.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.02, 100.0


class QuickMixture(Mixture):
    """The same mixture, compiled where a chain asks about one point at a time."""

    def log_parts(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each point under each weighted component, shaped (component, point)."""
        return _log_parts(np.ascontiguousarray(points), self.centres, self._inverses, self._log_heights)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _log_sums(self.log_parts(points))

    def nudge(self, point: np.ndarray, step: float, rng: np.random.Generator) -> np.ndarray:
        """Do as ``perturb`` does, for one point."""
        chosen = (self.log_parts(point[None])[:, 0] + rng.gumbel(size=len(self.weights))).argmax()
        own = self._inverses[chosen] @ (point - self.centres[chosen])
        spread = step * math.sqrt((DEGREES + own @ own) / rng.chisquare(DEGREES + self.size))
        moved = rng.normal(0, spread, self.size) + math.sqrt(1 - step * step) * own
        return self.centres[chosen] + self.factors[chosen] @ moved


@dataclass(eq=False)
class Guide:
    """A point belongs to the mode whose component of ``cells`` is densest there.

    Each mode has its ``share`` of the proposals, a mixture among ``parts``, and, if the surrogate is in use, one of
    the ``polynomials`` or None. ``level`` is the typical log ratio of the posterior to the proposals' density.
    """

    cells: QuickMixture = stored("cells")
    parts: list[Mixture] = stored("parts")
    shares: np.ndarray = stored("shares")
    polynomials: list[Polynomial | None] = stored("polynomials", default_factory=list)
    level: float = stored("level", default=0.0)

    @cached_property
    def mixture(self) -> QuickMixture:
        weights, centres, factors = [], [], []
        for share, part in zip(self.shares, self.parts, strict=True):
            centre, root = part.merged()
            weights += [*((1 - _WIDE_SHARE) * share * part.weights), _WIDE_SHARE * share]
            centres += [*part.centres, centre]
            factors += [*part.factors, _widening(part.size) * root]
        return QuickMixture(np.array(weights), np.array(centres), np.array(factors))

    @property
    def widened(self) -> QuickMixture:
        """The mixture with a wider copy of each component, whose draws show what it misses."""
        own = self.mixture
        both = own.joined(Mixture(own.weights, own.centres, _widening(own.size) * own.factors), 0.5)
        return QuickMixture(both.weights, both.centres, both.factors)

    def modes_of(self, rows: np.ndarray) -> np.ndarray:
        return self.cells.log_parts(rows).argmax(axis=0)

    def guessed(self, target: BlackBoxTarget, block: Block, rows: np.ndarray) -> np.ndarray:
        """Return the surrogate's log densities: NaN where it has no answer."""

        def outputs(at: Which, inputs: np.ndarray) -> np.ndarray:
            if len(self.polynomials) == 1 and self.polynomials[0]:
                return self.polynomials[0](inputs)
            found, modes = np.full((len(inputs), target.n_outputs), np.nan), self.modes_of(rows[at])
            for mode in set(modes.tolist()):
                if polynomial := self.polynomials[mode]:
                    found[modes == mode] = polynomial(inputs[modes == mode])
            return found

        return block.guessed(target, rows, outputs)

    def score(self, target: BlackBoxTarget, block: Block, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's log density under the mixture, and the weight by which the surrogate corrects that."""
        log_density = self.mixture.log_density(rows)
        if not self.polynomials:
            return log_density, np.ones(len(rows))
        return log_density, _weights(self.guessed(target, block, rows), log_density, self.level)


def _widening(size: int) -> float:
    """In many dimensions, a little wider is already far out."""
    return _WIDENING ** min(1.0, 2 / math.sqrt(size))


@njit(cache=True, nogil=True, error_model="numpy")
def _weights(guessed: np.ndarray, log_density: np.ndarray, level: float) -> np.ndarray:
    weights = np.ones(len(guessed))
    for row in range(len(weights)):
        if not math.isnan(guessed[row]):
            weights[row] = min(
                math.exp(guessed[row] - log_density[row] - level) + _LEAST_WEIGHT, _MOST_WEIGHT
            )
    return weights


@njit(cache=True, nogil=True, error_model="numpy")
def _log_parts(
    points: np.ndarray, centres: np.ndarray, inverses: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    size, parts = points.shape[1], np.empty((len(centres), len(points)))
    for part in range(len(centres)):
        for point in range(len(points)):
            squared = 0.0
            for row in range(size):
                whitened = 0.0
                for column in range(row + 1):
                    whitened += inverses[part, row, column] * (points[point, column] - centres[part, column])
                squared += whitened * whitened
            parts[part, point] = heights[part] - (DEGREES + size) / 2 * math.log1p(squared / DEGREES)
    return parts


@njit(cache=True, nogil=True, error_model="numpy")
def _log_sums(parts: np.ndarray) -> np.ndarray:
    sums = np.empty(parts.shape[1])
    for point in range(len(sums)):
        top, total = -math.inf, 0.0
        for part in range(len(parts)):
            top = max(top, parts[part, point])
        for part in range(len(parts)):
            total += math.exp(parts[part, point] - top)
        sums[point] = top + math.log(total)
    return sums
