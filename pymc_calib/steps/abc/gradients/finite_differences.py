"""One central difference for each coordinate: 2 S D simulations."""

import numpy as np

from pymc_calib.steps.abc.gradients.differences import Differences


class FiniteDifferences(Differences):
    def directions(self, continuous: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        return np.eye(len(continuous))[continuous], 1.0
