"""A simulator's Jacobian by finite differences."""

from collections.abc import Callable

import numpy as np

_RELATIVE_STEP = np.finfo(float).eps ** (1 / 3)  # Balances rounding against curvature.


def finite_differences(
    run: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, output: np.ndarray, step: np.ndarray | None
) -> np.ndarray:
    """Return central differences, shaped (*output.shape, input), or one-sided ones beside a failure."""
    if step is None:
        step = _RELATIVE_STEP * np.where(theta == 0, 1.0, np.abs(theta))
    elif step.size not in (1, theta.size):
        raise ValueError(f"difference_step has {step.size} entries, but theta has {theta.size}.")
    shifts = np.eye(theta.size) * step
    outputs = np.moveaxis(run(np.concatenate([theta + shifts, theta - shifts])), 0, -1)
    with np.errstate(all="ignore"):
        forward = (outputs[..., : theta.size] - output[..., np.newaxis]) / step
        backward = (output[..., np.newaxis] - outputs[..., theta.size :]) / step
        forward = np.where(np.isfinite(forward), forward, backward)
        backward = np.where(np.isfinite(backward), backward, forward)
        return (forward + backward) / 2
