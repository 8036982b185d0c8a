"""Stochastic gradient Langevin dynamics (Welling and Teh, 2011)."""

import numpy as np

from pymc_calib.steps.abc.dynamics.base import Dynamics
from pymc_calib.storage.records import Record


class SGLD(Dynamics):
    default_step_size = 0.3

    def move(
        self, memory: Record, force: np.ndarray, step_size: float, rng: np.random.Generator
    ) -> np.ndarray:
        return step_size * rng.standard_normal(len(force)) + step_size**2 * force / 2
