"""The stochastic gradient Nosé-Hoover thermostat (Ding et al., 2014)."""

import math

import numpy as np

from pymc_calib.steps.abc.dynamics.base import Dynamics
from pymc_calib.storage.records import Record


class SGNHT(Dynamics):
    """The thermostat is a friction that adjusts itself until the momentum has unit variance."""

    def start(self, size: int, rng: np.random.Generator) -> Record:
        return super().start(size, rng) | {"thermostat": 1.0}

    def move(
        self, memory: Record, force: np.ndarray, step_size: float, rng: np.random.Generator
    ) -> np.ndarray:
        noise = math.sqrt(2 * step_size * self.friction) * rng.standard_normal(len(force))
        momentum = (1 - step_size * memory["thermostat"]) * memory["momentum"] + step_size * force + noise
        memory["momentum"] = momentum
        memory["thermostat"] += step_size * (float(momentum @ momentum) / len(force) - 1)
        return step_size * momentum
