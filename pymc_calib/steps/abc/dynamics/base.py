"""What the transition without a Metropolis test asks of its dynamics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pymc_calib.storage.records import Record


@dataclass(frozen=True)
class Dynamics(ABC):
    """Acts on the continuous coordinates of the frame, in which the mass is one."""

    friction: float
    default_step_size: ClassVar[float] = 0.1

    def start(self, size: int, rng: np.random.Generator) -> Record:
        """Return the variables that last from step to step. A bounce reverses the one named ``momentum``."""
        return {"momentum": rng.standard_normal(size)}

    @abstractmethod
    def move(
        self, memory: Record, force: np.ndarray, step_size: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Update ``memory`` and return the displacement. ``force`` is the log posterior's gradient."""
