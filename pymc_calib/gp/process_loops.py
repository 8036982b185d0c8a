"""Compiled loops for a stationary process: the sum of a Matérn 1/2 and a Matérn 5/2 process of the same lengths.

    k(r) = rough exp(-r) + smooth (1 + √5 r + 5 r² / 3) exp(-√5 r),    r² = 2 Σ_k β_k Δ_k²

A *sweep* multiplies columns (sets, entries, any) by L⁻¹ or, with ``colour``, by L, where L L' is the covariance. A
*return sweep* multiplies by the transpose of L⁻¹.
"""

import math

import numpy as np
from numba import njit

from pymc_calib.gp.compiling import compiled_part, compiled_sums
from pymc_calib.gp.loops import _decay

_ROOT_FIVE = math.sqrt(5)
_FARTHEST = 60.0  # Its exponential is far below rounding.
# What a step of the filter holds: the two decays, √5 r, the innovation's sd, and then the four gains.
_SMOOTH, _ROUGH, _GAP, SD, _GAIN = range(5)


@njit(inline="always")
def _kernel(first: np.ndarray, second: np.ndarray, beta: np.ndarray, rough: float, smooth: float) -> float:
    """The first entry of a place is its series, and series are independent."""
    if first[0] != second[0]:
        return 0.0
    squared = 0.0
    for axis in range(len(beta)):
        squared += beta[axis] * (first[axis + 1] - second[axis + 1]) ** 2
    distance = math.sqrt(2 * squared)
    gap = _ROOT_FIVE * distance
    return rough * math.exp(-distance) + smooth * (1 + gap + gap * gap / 3) * math.exp(-gap)


@compiled_sums
def dense_covariance(
    sites: np.ndarray, site_of: np.ndarray, rough: np.ndarray, smooth: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Return the lower triangles (sets, entries, entries), where each entry lies at one of the distinct ``sites``."""
    out, among = np.zeros((len(beta), len(site_of), len(site_of))), np.empty((len(sites), len(sites)))
    for item in range(len(beta)):
        for row in range(len(sites)):
            for column in range(row + 1):
                value = _kernel(sites[row], sites[column], beta[item], rough[item], smooth[item])
                among[row, column] = among[column, row] = value
        for row in range(len(site_of)):
            for column in range(row + 1):
                out[item, row, column] = among[site_of[row], site_of[column]]
    return out


@compiled_sums
def add_latents(out: np.ndarray, basis: np.ndarray, covariance: np.ndarray, experiment: np.ndarray) -> None:
    """Add B C B' to the lower triangles. ``covariance`` is (sets, experiments, experiments, latents)."""
    for item in range(len(out)):
        for row in range(len(experiment)):
            for column in range(row + 1):
                own, total = covariance[item, experiment[row], experiment[column]], 0.0
                for latent in range(len(own)):
                    total += basis[item, row, latent] * own[latent] * basis[item, column, latent]
                out[item, row, column] += total


@compiled_sums
def latent_columns(
    basis: np.ndarray, roots: np.ndarray, discarded: np.ndarray, slope: np.ndarray, experiment: np.ndarray
) -> np.ndarray:
    """Return U, with U U' the covariance of ``slope`` (B u + E ξ). ``roots`` are shaped as in :func:`add_latents`."""
    n_sets, count, _, n_latents = roots.shape
    out = np.zeros((n_sets, len(experiment), count, n_latents + discarded.shape[1]))
    for item in range(n_sets):
        own = basis[item if len(basis) > 1 else 0]
        for row, at in enumerate(experiment):
            for other in range(count):
                for latent in range(n_latents):
                    out[item, row, other, latent] = (
                        slope[item, row] * own[row, latent] * roots[item, at, other, latent]
                    )
            for column in range(discarded.shape[1]):
                out[item, row, at, n_latents + column] = slope[item, row] * discarded[row, column]
    return out.reshape((n_sets, len(experiment), count * out.shape[3]))


@compiled_sums
def dense_sweep(lower: np.ndarray, columns: np.ndarray, transposed: bool) -> np.ndarray:
    out, size = columns.copy(), lower.shape[1]
    for item in range(len(out)):
        own = out[item]
        for count in range(size):
            row = size - 1 - count if transposed else count
            for other in range(row + 1 if transposed else 0, size if transposed else row):
                weight = lower[item, other, row] if transposed else lower[item, row, other]
                for column in range(own.shape[1]):
                    own[row, column] -= weight * own[other, column]
            for column in range(own.shape[1]):
                own[row, column] /= lower[item, row, row]
    return out


@njit(inline="always")
def _carry(state: np.ndarray, step: np.ndarray) -> None:
    """Multiply ``state`` (4, any) by a step's transition."""
    smooth, rough, gap = step[_SMOOTH], step[_ROUGH], step[_GAP]
    for column in range(state.shape[1]):
        slope, bend = state[1, column], state[2, column]
        state[0, column] = smooth * (state[0, column] + gap * (slope + 0.5 * gap * bend))
        state[1, column] = smooth * (slope + gap * bend)
        state[2, column] = smooth * bend
        state[3, column] *= rough


@njit(inline="always")
def _carry_back(state: np.ndarray, step: np.ndarray) -> None:
    """Multiply ``state`` (4, any) by the transpose of a step's transition."""
    smooth, rough, gap = step[_SMOOTH], step[_ROUGH], step[_GAP]
    for column in range(state.shape[1]):
        value, slope = state[0, column], state[1, column]
        state[0, column] = smooth * value
        state[1, column] = smooth * (slope + gap * value)
        state[2, column] = smooth * (state[2, column] + gap * (slope + 0.5 * gap * value))
        state[3, column] *= rough


@compiled_sums
def line_steps(
    gaps: np.ndarray, rough: np.ndarray, smooth: np.ndarray, noise: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Run the Kalman filter's covariances along entries that lie ``gaps`` (sets, entries) in r beyond the last.

    The state is f, (1 + d/dx) f and (1 + d/dx)² f of the smooth part, with x = √5 r, and then the rough part. That
    makes the transition triangular. As in celerite (Foreman-Mackey et al., 2017), what is carried is the covariance
    that the earlier entries explain, so the process's own noise is never formed.
    """
    steps, explained, cross = np.empty((*noise.shape, 8)), np.empty((4, 4)), np.empty(4)
    for item in range(len(noise)):
        explained[:] = 0.0
        prior = (smooth[item], smooth[item], 2 * smooth[item] / 3, rough[item])
        last, decay, fade = -1.0, 0.0, 0.0
        for at in range(len(order)):
            if gaps[item, at] != last:
                last = gaps[item, at]
                decay, fade = math.exp(-_ROOT_FIVE * last), math.exp(-last)
            step = steps[item, at]
            step[_SMOOTH], step[_ROUGH], step[_GAP] = decay, fade, _ROOT_FIVE * last
            _carry(explained, step)
            _carry(explained.T, step)
            for row in range(4):
                cross[row] = prior[row] - explained[row, 0] - explained[row, 3]
            variance = cross[0] + cross[3] + noise[item, order[at]]
            step[SD] = math.sqrt(variance) if variance > 0 else math.nan
            for row in range(4):
                step[_GAIN + row] = cross[row] / variance
                for column in range(4):
                    explained[row, column] += step[_GAIN + row] * cross[column]
    return steps


@compiled_sums
def line_sweep(steps: np.ndarray, order: np.ndarray, columns: np.ndarray, colour: bool) -> np.ndarray:
    out, state = np.empty(columns.shape), np.empty((4, columns.shape[2]))
    first, second, third, fourth = state[0], state[1], state[2], state[3]
    for item in range(len(out)):
        state[:] = 0.0
        for at in range(len(order)):
            smooth, rough, gap, sd, to_first, to_second, to_third, to_fourth = steps[item, at]
            given, result, inverse = columns[item, order[at]], out[item, order[at]], 1 / sd
            for column in range(len(given)):
                value = smooth * (first[column] + gap * (second[column] + 0.5 * gap * third[column]))
                expected = value + rough * fourth[column]
                surprise = sd * given[column] if colour else given[column] - expected
                result[column] = expected + surprise if colour else surprise * inverse
                first[column] = value + to_first * surprise
                second[column] = smooth * (second[column] + gap * third[column]) + to_second * surprise
                third[column] = smooth * third[column] + to_third * surprise
                fourth[column] = rough * fourth[column] + to_fourth * surprise
    return out


@njit(inline="always")
def _update_back(state: np.ndarray, step: np.ndarray, column: int, source: float) -> float:
    total = source
    for row in range(4):
        total += step[_GAIN + row] * state[row, column]
    state[0, column] -= total
    state[3, column] -= total
    return total


@compiled_sums
def line_return_sweep(steps: np.ndarray, order: np.ndarray, columns: np.ndarray) -> np.ndarray:
    out, state = np.empty(columns.shape), np.empty((4, columns.shape[2]))
    for item in range(len(out)):
        state[:] = 0.0
        for at in range(len(order) - 1, -1, -1):
            step, row = steps[item, at], order[at]
            for column in range(columns.shape[2]):
                out[item, row, column] = _update_back(
                    state, step, column, columns[item, row, column] / step[SD]
                )
            _carry_back(state, step)
    return out


@compiled_sums
def line_diagonal(steps: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the precision's diagonal, as the variance of a return sweep of white noise."""
    out, spread = np.empty(steps.shape[:2]), np.empty((4, 4))
    for item in range(len(out)):
        spread[:] = 0.0
        for at in range(len(order) - 1, -1, -1):
            step, total = steps[item, at], 0.0
            own = 1 / step[SD] ** 2
            for column in range(4):
                total += step[_GAIN + column] * _update_back(spread, step, column, 0.0)
            out[item, order[at]] = own + total
            for column in range(4):
                _update_back(spread.T, step, column, 0.0)
            for row in (0, 3):
                for column in (0, 3):
                    spread[row, column] += own
            _carry_back(spread, step)
            _carry_back(spread.T, step)
    return out


@compiled_part
def _correlate(values: np.ndarray, rough: float, smooth: float) -> None:
    """Turn values of r² into covariances."""
    for at in range(len(values)):
        distance = min(math.sqrt(values[at]), _FARTHEST)
        gap = _ROOT_FIVE * distance
        values[at] = rough * _decay(distance) + smooth * (1 + gap + gap * gap * (1 / 3)) * _decay(gap)


@compiled_sums
def covariance_between(
    points: np.ndarray, rows: np.ndarray, columns: np.ndarray, rough: float, smooth: float, is_lower: bool
) -> np.ndarray:
    """Return the covariances (n, a, b) of the entries ``rows`` (n, a) with ``columns`` (n, b).

    r is the distance between ``points``. With ``is_lower``, only about the lower triangles are filled.
    """
    out = np.zeros((*rows.shape, columns.shape[1]))
    others = np.empty((points.shape[1], columns.shape[1]))
    for item in range(len(rows)):
        for column in range(columns.shape[1]):
            for axis in range(len(others)):
                others[axis, column] = points[columns[item, column], axis]
        for row in range(rows.shape[1]):
            # Whole registers cost no more than parts of them.
            own = out[item, row, : row // 8 * 8 + 8] if is_lower else out[item, row, :]
            for axis in range(len(others)):
                here, there = points[rows[item, row], axis], others[axis]
                for column in range(len(own)):
                    own[column] += (there[column] - here) * (there[column] - here)
            _correlate(own, rough, smooth)
    return out
