"""The marginal likelihood of a model with a few hyperparameters, from a fixed seed."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from pymc_calib.gp.mode import maximise

type LogDensities = Callable[[np.ndarray], np.ndarray]

# With the three first rounds, this gives the logarithm to about 0.1 in a few dimensions.
_DRAWS_PER_ROUND, _ROUNDS = 96, 2


def log_evidence(log_likelihoods: LogDensities, size: int) -> float:
    """Return the log of the likelihood's mean over standard normal scores, by adaptive importance sampling.

    Every draw is weighted against the mixture of all the proposals (Cornuet, Marin, Mira and Robert, 2012).
    """
    if not size:
        return float(log_likelihoods(np.empty((1, 0)))[0])
    rng, eye = np.random.default_rng(0), np.eye(size)

    def log_posteriors(scores: np.ndarray) -> np.ndarray:
        return log_likelihoods(scores) - np.vecdot(scores, scores) / 2

    proposals, points, values = [], np.empty((0, size)), np.empty(0)

    def log_weights(centre: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        nonlocal points, values
        proposals.append((centre, np.linalg.cholesky(covariance)))
        half = rng.standard_normal((_DRAWS_PER_ROUND // 2, size))
        new = centre + np.vstack([half, -half]) @ proposals[-1][1].T
        points, values = np.vstack([points, new]), np.append(values, log_posteriors(new))
        densities = [
            -(solve_triangular(root, (points - own).T, lower=True) ** 2).sum(axis=0) / 2
            - np.log(root.diagonal()).sum()
            for own, root in proposals
        ]
        return values - special.logsumexp(densities, axis=0) - math.log(_DRAWS_PER_ROUND)

    if log_weights(np.zeros(size), eye).max() == -math.inf:
        return -math.inf
    mode, covariance = _laplace_fit(log_posteriors, points[values.argmax()])
    # Many observations pin down the noise, while a term that they do not need keeps its prior.
    is_pinned = covariance.diagonal() < 0.1
    log_weights(mode * is_pinned, np.diag(np.where(is_pinned, 2 * covariance.diagonal(), 1.0)))
    weights = log_weights(mode, 1.5 * covariance)
    for _ in range(_ROUNDS):
        shares = special.softmax(weights)
        spread = np.cov(points.T, aweights=shares, ddof=0).reshape(size, size)
        weights = log_weights(shares @ points, spread + covariance / 4)
    return float(special.logsumexp(weights))


def _laplace_fit(log_densities: LogDensities, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode, and a covariance there that is nowhere wider than the prior's."""
    eye = np.eye(len(start))

    def logp_and_grad(at: np.ndarray) -> tuple[float, np.ndarray]:
        values = log_densities(np.vstack([at, at + 1e-4 * eye]))
        return values[0], np.nan_to_num((values[1:] - values[0]) / 1e-4, posinf=0.0, neginf=0.0)

    scale = max(1.0, np.abs(logp_and_grad(start)[1]).max())
    bounds = np.outer([-6.0, 6.0], np.ones(len(start)))
    mode = maximise(logp_and_grad, start, bounds, tolerance=0.05 / scale, scale=scale)[1]
    grad = logp_and_grad(mode)[1]
    curvature = np.array([grad - logp_and_grad(mode + step)[1] for step in 0.02 * eye]) / 0.02
    levels, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    return mode, axes / np.maximum(levels, 1.0) @ axes.T


def curvature(log_density: Callable[[np.ndarray], float], at: np.ndarray, step: float) -> np.ndarray:
    """Return minus the second derivatives of a costly density, by the fewest differences that are symmetric."""
    steps, here = step * np.eye(len(at)), log_density(at)

    def along(shift: np.ndarray) -> float:
        return (2 * here - log_density(at + shift) - log_density(at - shift)) / step**2

    matrix = np.diag([along(own) for own in steps])
    for row, column in zip(*np.tril_indices(len(at), -1), strict=True):
        both = along(steps[row] + steps[column])
        matrix[row, column] = matrix[column, row] = (both - matrix[row, row] - matrix[column, column]) / 2
    return matrix
