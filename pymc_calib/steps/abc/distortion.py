"""How far the shape that a synthetic likelihood assumes moves the posterior, judged from the runs of visited states.

The true posterior is the sampled one times f(z) / g(z). Here z is the observed statistics' standardised residual, f
the density of the runs' residuals, and g the mean of the densities that the estimator fits to them. Taking both to be
the same at every state, and products over the statistics, gives each state a weight. The distortion is the total
variation distance between the weighted states and the unweighted ones.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pymc_calib.models.abc.estimators import Synthetic
from pymc_calib.steps.abc.regression import n_monomials, regress
from pymc_calib.steps.memory import stored

_FEWEST_STATES = 20  # With fewer, a few runs' accidents would pass for a shape.
_STATES_PER_COEFFICIENT = 10  # With fewer, a quadratic follows the noise, and a line is fitted.
_GRID, _SPACING = np.linspace(-6, 6, 241, retstep=True)  # In sds.
_BANDWIDTH = 0.15  # In sds. It resolves a gap or an edge, and a few hundred runs fill it.
_RARE = 3  # Where a bandwidth holds fewer runs, the ratio of the densities is drawn towards 1.
_DRAWS_PER_RUN = 5  # From the fitted densities, so that g is smoother than f.
# A statistic this close to its assumed shape is left alone, as one with a skewness of 0.8 is. Chance adds up to
# this multiple of one over the root of the number of seeds.
_MILD, _CHANCE = 0.1, 1.5


@dataclass(frozen=True, order=True)
class Distortion:
    """This ``share`` of the posterior's mass is misplaced. ``statistic`` is the furthest from its assumed shape."""

    share: float = stored("share", default=math.nan)
    statistic: int = stored("statistic", default=-1)


def distortion(
    estimator: Synthetic, positions: np.ndarray, runs: np.ndarray, n_seeds: int, rng: np.random.Generator
) -> Distortion:
    """Judge runs shaped (state, run, statistic), which took ``n_seeds`` distinct seeds. Too few give NaN."""
    if len(runs) < _FEWEST_STATES:
        return Distortion()
    # The gaps between a count's values do not move with the parameters, so they are no part of its shape.
    runs = runs + _lattice_spacing(runs) * rng.uniform(-0.5, 0.5, runs.shape)
    runs += estimator.epsilon * rng.standard_normal(runs.shape)
    mean = _trend(positions, np.nanmean(runs, axis=1))[:, None]
    # The observed statistics go along as one more run.
    residuals = np.concatenate([runs - mean, estimator.observed - mean], axis=1)
    views = [_standardised(positions, residuals)]
    if estimator.covariance != "diagonal" and runs.shape[2] > 1:
        views.append(_standardised(positions, _innovations(views[0])))
    blur = estimator.blur(runs.shape[1])
    return max(_reweighted(view[:, :-1], view[:, -1], n_seeds, blur, rng) for view in views)


def _lattice_spacing(runs: np.ndarray) -> np.ndarray:
    """Return the least gap between each statistic's values, which is next to nothing unless it is a count."""
    rows = runs[np.isfinite(runs[:, :, 0])]
    gaps = (np.diff(np.unique(column)) for column in rows.T)
    return np.array([gap.min() if len(gap) else 0.0 for gap in gaps])


def _trend(positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    sd = positions.std(axis=0)
    u = (positions - positions.mean(axis=0)) / np.where(sd > 0, sd, 1)
    degree = 2 if len(u) >= _STATES_PER_COEFFICIENT * n_monomials(u.shape[1]) else 1
    return values - regress(u, values, degree=degree)[1]


def _standardised(positions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    variances = np.nanmean(residuals[:, :-1] ** 2, axis=1)
    return residuals * np.exp(-_trend(positions, np.log(variances + np.finfo(float).tiny)) / 2)[:, None]


def _innovations(residuals: np.ndarray) -> np.ndarray:
    """Leave of each statistic what the earlier ones do not predict. A shape can hide in their differences."""
    rows = residuals[:, :-1][np.isfinite(residuals[:, :-1, 0])]
    covariance = rows.T @ rows / len(rows)
    factor = np.linalg.cholesky(covariance + 1e-10 * np.diag(1 + covariance.diagonal()))
    return residuals @ np.linalg.inv(factor).T


def _reweighted(
    runs: np.ndarray, observed: np.ndarray, n_seeds: int, blur: float, rng: np.random.Generator
) -> Distortion:
    mean, sd = np.nanmean(runs, axis=1, keepdims=True), np.nanstd(runs, axis=1, keepdims=True)
    noise = rng.standard_normal((_DRAWS_PER_RUN, *runs.shape))
    fitted = mean + math.sqrt(1 - blur**2) * (runs - mean) + blur * sd * noise
    rare = _RARE / n_seeds * _SPACING / (math.sqrt(math.tau) * _BANDWIDTH)
    log_weights, distances = np.zeros(len(observed)), np.zeros(runs.shape[2])
    for column, at in enumerate(observed.T):
        actual, assumed = _shares(runs[..., column]), _shares(fitted[..., column])
        distances[column] = np.abs(actual - assumed).sum() / 2
        if distances[column] > _MILD + _CHANCE / math.sqrt(n_seeds):
            log_weights += np.interp(at, _GRID, np.log((actual + rare) / (assumed + rare)))
    weights = np.exp(log_weights - log_weights.max())
    return Distortion(float(np.abs(weights / weights.mean() - 1).mean() / 2), int(distances.argmax()))


def _shares(values: np.ndarray) -> np.ndarray:
    """Return the smoothed share of the values at each point of the grid."""
    values = np.clip(values[np.isfinite(values)], _GRID[0], _GRID[-1])
    counts = np.bincount(np.rint((values - _GRID[0]) / _SPACING).astype(int), minlength=len(_GRID))
    return gaussian_filter1d(counts / len(values), _BANDWIDTH / _SPACING)
