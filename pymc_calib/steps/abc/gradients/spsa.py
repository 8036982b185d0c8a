"""Simultaneous perturbation: one central difference for each of R masks of signs, so 2 S R simulations."""

from dataclasses import dataclass

import numpy as np

from pymc_calib.steps.abc.gradients.differences import Differences


@dataclass(frozen=True)
class SPSA(Differences):
    n_masks: int

    def directions(self, continuous: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        signs = 2.0 * rng.integers(2, size=(self.n_masks, len(continuous))) - 1
        return signs * continuous, 1 / self.n_masks
