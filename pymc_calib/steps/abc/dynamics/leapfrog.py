"""The leapfrog integrator, which is reversible and keeps volume whatever the force."""

import math
from typing import NamedTuple

import numpy as np

from pymc_calib.steps.abc.frame import Frame
from pymc_calib.steps.abc.gradients.base import Field


class Trajectory(NamedTuple):
    """``energy_error`` is in the field's own Hamiltonian. ``position`` is None if the field ran out."""

    position: np.ndarray | None
    kinetic_gain: float
    energy_error: float


def leapfrog(
    field: Field,
    frame: Frame,
    position: np.ndarray,
    momentum: np.ndarray,
    *,
    moving: np.ndarray,
    step_size: float,
    n_steps: int,
) -> Trajectory:
    """Integrate the coordinates marked as ``moving``. ``momentum`` must be zero for the others."""
    half_kick = step_size / 2 * moving
    first_kinetic = momentum @ momentum / 2
    gain = error = 0.0
    with np.errstate(all="ignore"):
        first_value, force = field(position)
        if not math.isfinite(first_value):
            return Trajectory(None, gain, error)
        for _ in range(n_steps):
            momentum = momentum + half_kick * force
            position = position + frame.stretch(step_size * momentum)
            value, force = field(position)
            if not math.isfinite(value):
                return Trajectory(None, gain, error)
            momentum = momentum + half_kick * force
            gain = float(momentum @ momentum / 2 - first_kinetic)
            error = abs(gain - value + first_value) if math.isfinite(gain) else math.inf
    return Trajectory(position, gain, error)
