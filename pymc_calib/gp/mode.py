"""The posterior mode of one block's hyperparameters, given the runs alone."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from pymc_calib.gp.block import RESIDUAL, Block, Component
from pymc_calib.gp.neighbours import Conditioning, shuffled_runs

# The value and gradient of a log density, in the logarithms of its arguments.
type LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]

# (beta summed over the inputs, nugget): a smooth, a rough and a noisy simulator.
_STARTS = ((1.0, 1e-4), (20.0, 1e-4), (3.0, 0.2))
_RUNS_IN_FIRST_FIT = 300


def block_mode(
    component: Component,
    log_prior: LogDensity,
    bounds: np.ndarray,
    residual_variance: float,
    n_neighbours: int | None = None,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Return a row of hyperparameters. ``bounds`` (2, inputs + 2) and the prior are in their logarithms.

    Without a row to ``start`` from, several are tried on a few of the runs, and the best is refined on all.
    """
    few = component.take(shuffled_runs(component)[:_RUNS_IN_FIRST_FIT])
    n_inputs = component.kernel.n_inputs

    def climb(likelihood: LogDensity, start: np.ndarray, size: int) -> tuple[float, np.ndarray]:
        def log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
            hyper = np.append(np.exp(logs), residual_variance)
            (value, gradient), (prior, slope) = likelihood(hyper), log_prior(logs)
            return value + prior, (gradient * hyper)[:RESIDUAL] + slope

        return maximise(log_posterior, start.clip(*bounds), bounds, tolerance=0.02 / size, scale=size)

    if start is None:
        starts = [np.log([*[total / n_inputs] * n_inputs, 1.0, nugget]) for total, nugget in _STARTS]
        value, logs = max(
            (climb(_exact(few), own, len(few.weights)) for own in starts), key=lambda pair: pair[0]
        )
    else:
        logs = np.log(start[:RESIDUAL])
    if start is not None or len(few.weights) < len(component.weights):
        hyper = np.append(np.exp(logs), residual_variance)
        approximate = n_neighbours and Conditioning(component, hyper, n_neighbours).value_and_gradient
        value, logs = climb(approximate or _exact(component), logs, len(component.weights))
    if value == -math.inf:
        raise ValueError(
            "The runs' covariance cannot be factored at any hyperparameters that the priors allow. Allow a "
            "nugget, or a larger one, through Priors(nugget_precision=...)."
        )
    return np.append(np.exp(logs), residual_variance)


def _exact(component: Component) -> LogDensity:
    def value_and_gradient(hyper: np.ndarray) -> tuple[float, np.ndarray]:
        block = Block(component, hyper)
        return block.logp, block.gradient() if block.logp > -math.inf else np.zeros(len(hyper))

    return value_and_gradient


def maximise(
    log_density: LogDensity, start: np.ndarray, bounds: np.ndarray, *, tolerance: float, scale: float = 1.0
) -> tuple[float, np.ndarray]:
    """Return the highest value found, and where. Dividing by ``scale`` should make the gradient about 1."""
    first, slope = log_density(start)
    highest, best = first, start
    if first == -math.inf:
        return highest, best

    def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal highest, best
        value, gradient = (first, slope) if np.array_equal(position, start) else log_density(position)
        if value > highest:
            highest, best = value, position.copy()
        # L-BFGS-B stops at an infinite cost, but backs away from a high one. Its tolerance is relative, so the
        # cost must not carry a large constant.
        return ((first - value) / scale, -gradient / scale) if value > -math.inf else (1.0, 0 * position)

    options = {"gtol": tolerance, "ftol": tolerance / 20, "maxfun": 200, "maxcor": 20}
    minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds.T, options=options)
    return highest, best
