"""Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014)."""

import numpy as np

from pymc_calib.steps.abc.dynamics.base import Dynamics
from pymc_calib.storage.records import Record

_FORGETTING = 0.01


class SGHMC(Dynamics):
    """The injected noise is reduced by the gradient's own, whose variance is estimated as the chain runs."""

    def start(self, size: int, rng: np.random.Generator) -> Record:
        return super().start(size, rng) | {"last_force": None, "force_variance": np.zeros(size)}

    def move(
        self, memory: Record, force: np.ndarray, step_size: float, rng: np.random.Generator
    ) -> np.ndarray:
        # Successive differences leave out the slow change in the true gradient.
        if memory["last_force"] is not None:
            latest = (force - memory["last_force"]) ** 2 / 2
            memory["force_variance"] = (1 - _FORGETTING) * memory["force_variance"] + _FORGETTING * latest
        memory["last_force"] = force
        heating = np.minimum(step_size * memory["force_variance"] / 2, max(self.friction, 1 / step_size))
        friction = np.maximum(self.friction, heating)
        noise = np.sqrt(2 * step_size * (friction - heating)) * rng.standard_normal(len(force))
        memory["momentum"] = (1 - step_size * friction) * memory["momentum"] + step_size * force + noise
        return step_size * memory["momentum"]
