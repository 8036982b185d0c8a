"""What warm-up learns of the posterior: a mixture to draw from, and a surrogate to choose among the draws."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numba import njit

from pymc_calib.steps.black_box.block import Block
from pymc_calib.steps.black_box.surrogate import Polynomial
from pymc_calib.steps.black_box.target import BlackBoxTarget, Which
from pymc_calib.steps.black_box.warps import WarpedMixture
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import Mixture

# This share of the proposals is so many times wider than its mode, for tails that the fit has not seen.
_WIDE_SHARE, _WIDENING = 0.06, 2.5
# The surrogate may make a draw no less likely than this, and no more. Where it is wrong, the chain then still
# comes and goes.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.02, 100.0


@dataclass(eq=False)
class Guide:
    """A point belongs to the mode whose component of ``cells`` is densest there.

    Each mode has its ``share`` of the proposals, a mixture among ``parts``, one unwarped component among ``spans``
    that covers it, and, if the surrogate is in use, one of the ``polynomials`` or None. ``level`` is the typical log
    ratio of the posterior to the proposals' density.
    """

    cells: WarpedMixture = stored("cells")
    parts: list[WarpedMixture] = stored("parts")
    spans: list[WarpedMixture] = stored("spans")
    shares: np.ndarray = stored("shares")
    polynomials: list[Polynomial | None] = stored("polynomials", default_factory=list)
    level: float = stored("level", default=0.0)

    @classmethod
    def of(cls, modes: list[Mixture], shares: np.ndarray) -> Self:
        """Start from one component for each mode."""
        parts = [*map(WarpedMixture.of, modes)]
        return cls(WarpedMixture.union(parts, shares), parts, parts, shares)

    @cached_property
    def mixture(self) -> WarpedMixture:
        wide = [span.widened(self._widening) for span in self.spans]
        shares = np.outer([1 - _WIDE_SHARE, _WIDE_SHARE], self.shares).ravel()
        return WarpedMixture.union([*self.parts, *wide], shares)

    @property
    def widened(self) -> WarpedMixture:
        """The mixture with wider copies of each component, whose draws show what it misses."""
        wider = self.mixture.widened(self._widening)
        return WarpedMixture.union([self.mixture, wider, wider.straightened()], [0.4, 0.2, 0.4])

    @property
    def _widening(self) -> float:
        """In many dimensions, a little wider is already far out."""
        return _WIDENING ** min(1.0, 2 / math.sqrt(self.cells.size))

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


@njit(cache=True, nogil=True, error_model="numpy")
def _weights(guessed: np.ndarray, log_density: np.ndarray, level: float) -> np.ndarray:
    weights = np.ones(len(guessed))
    for row in range(len(weights)):
        if not math.isnan(guessed[row]):
            weights[row] = min(
                math.exp(guessed[row] - log_density[row] - level) + _LEAST_WEIGHT, _MOST_WEIGHT
            )
    return weights
