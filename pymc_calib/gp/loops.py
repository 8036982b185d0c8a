"""The compiled inner loops of the kernels.

They share one file because Numba's disk cache does not notice a change to a function in another.
Points are rows of ``points``; the runs come transposed, as ``columns``, so that loops over them vectorise.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from pymc_calib.gp.compiling import compiled, compiled_part, compiled_sums, inlined
from pymc_calib.gp.lanes import LANES, empty_strip, load, store

# The last leaves the distances as they are, for a family that is applied outside these loops.
SQUARED_EXPONENTIAL, MATERN_32, MATERN_52, SQUARED_DISTANCE = range(4)

_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_TAYLOR = tuple(1 / math.factorial(power) for power in range(13))
# Adding this rounds to a whole number, and leaves a float's biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**52 + 1023
# Far below rounding, yet large enough that a factorisation meets no slow subnormal numbers.
_LARGEST_DECAY = 60.0


@intrinsic
def _float_from_bits(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float64))

    return types.float64(types.int64), generate


@intrinsic
def _bits_of(context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int64))

    return types.int64(types.float64), generate


@intrinsic
def _use_widest_vectors(context: Any) -> Any:
    """LLVM leaves half of an AVX-512 register idle unless asked. Other processors ignore the request."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


@njit(inline="always")
def _cubic(first: int, value: float) -> float:
    low, high = _TAYLOR[first] + _TAYLOR[first + 1] * value, _TAYLOR[first + 2] + _TAYLOR[first + 3] * value
    return low + value * value * high


@inlined
def _decay(rate: float) -> float:
    """Return exp(-rate) to rounding. Unlike the C library's exponential, this vectorises."""
    exponent = -min(rate, _LARGEST_DECAY)
    rounded = exponent * (1 / _LOG_2_HIGH) + _ROUNDER
    power = rounded - _ROUNDER
    rest = exponent - power * _LOG_2_HIGH - power * _LOG_2_LOW
    # In three parts, which the processor works on at once.
    fourth = (rest * rest) * (rest * rest)
    series = 1 + rest * (_cubic(1, rest) + fourth * (_cubic(5, rest) + fourth * _cubic(9, rest)))
    return series * _float_from_bits(_bits_of(rounded) << 52)


@compiled_part
def _distances(point: np.ndarray, columns: np.ndarray, start: int, beta: np.ndarray, out: np.ndarray) -> None:
    n_odd = len(point) % 2
    if n_odd:
        column, here, weight = columns[0][start:], point[0], beta[0]
        for run in range(len(out)):
            out[run] = weight * (column[run] - here) * (column[run] - here)
    else:
        for run in range(len(out)):
            out[run] = 0.0
    # Two features a pass halve the loads and stores.
    for feature in range(n_odd, len(point), 2):
        column, here, weight = columns[feature][start:], point[feature], beta[feature]
        second, there, other = columns[feature + 1][start:], point[feature + 1], beta[feature + 1]
        for run in range(len(out)):
            gap, next_gap = column[run] - here, second[run] - there
            out[run] = out[run] + weight * gap * gap + other * next_gap * next_gap


@compiled_part
def _correlate(family: int, values: np.ndarray, variance: float) -> None:
    """Turn weighted squared distances into covariances."""
    _use_widest_vectors()
    if family == SQUARED_DISTANCE:
        for run in range(len(values)):
            values[run] *= variance
        return
    if family == SQUARED_EXPONENTIAL:
        for run in range(len(values)):
            values[run] = variance * _decay(values[run])
        return
    stretch, curvature = (6.0, 0.0) if family == MATERN_32 else (10.0, 1 / 3)
    for run in range(len(values)):
        distance = min(math.sqrt(stretch * values[run]), _LARGEST_DECAY)
        values[run] = variance * (1 + distance + curvature * distance * distance) * _decay(distance)


@compiled_part
def _differentiate(family: int, values: np.ndarray, slopes: np.ndarray) -> None:
    """Turn weighted squared distances into correlations, and give their slopes."""
    if family == SQUARED_DISTANCE:
        for run in range(len(values)):
            slopes[run] = 1.0
        return
    if family == SQUARED_EXPONENTIAL:
        for run in range(len(values)):
            values[run] = _decay(values[run])
            slopes[run] = -values[run]
        return
    stretch, curvature, flat = (6.0, 0.0, 3.0) if family == MATERN_32 else (10.0, 1 / 3, 5 / 3)
    for run in range(len(values)):
        distance = min(math.sqrt(stretch * values[run]), _LARGEST_DECAY)
        decay = _decay(distance)
        values[run] = (1 + distance + curvature * distance * distance) * decay
        slopes[run] = -(flat + 5 * curvature * distance) * decay


@compiled_part
def _fill_strips(
    family: int,
    beta: np.ndarray,
    variance: float,
    points: np.ndarray,
    columns: np.ndarray,
    upper: bool,
    out: np.ndarray,
) -> None:
    """Fill a few columns at a time. Going by rows would leave many entries to the scalar ends of short loops."""
    n_runs = out.shape[1]
    strip = empty_strip(len(points))
    for wanted in range(0, n_runs, LANES):
        start = min(wanted, n_runs - LANES)
        n_rows = start + LANES if upper else len(points)
        for row in range(n_rows):
            gap = load(columns, 0, start) - points[row, 0]
            distance = gap * beta[0] * gap
            for feature in range(1, len(beta)):
                gap = load(columns, feature, start) - points[row, feature]
                distance = distance + gap * beta[feature] * gap
            store(strip, row, 0, distance)
        _correlate(family, strip[:n_rows].reshape(-1), variance)
        for row in range(n_rows):
            store(out, row, start, load(strip, row, 0))


@compiled
def fill_covariance(
    family: int,
    beta: np.ndarray,
    variance: float,
    points: np.ndarray,
    columns: np.ndarray,
    upper: bool,
    out: np.ndarray,
) -> None:
    """Fill ``out`` (points, runs). With ``upper``, entries below the diagonal may be left out."""
    if min(out.shape) >= LANES:
        _fill_strips(family, beta, variance, points, columns, upper, out)
    else:
        for row in range(len(points)):
            _distances(points[row], columns, np.intp(0), beta, out[row])
        _correlate(family, out.reshape(-1), variance)


@compiled_sums
def pull_back_covariance(
    family: int,
    linear: float,
    beta: np.ndarray,
    variance: float,
    points: np.ndarray,
    columns: np.ndarray,
    upper: bool,
    weights: np.ndarray,
    grad_beta: np.ndarray,
    grad_points: np.ndarray,
) -> float:
    """Differentiate the weighted sum of a covariance's entries; return the part in the variance."""
    value_space, slope_space = np.empty(columns.shape[1]), np.empty(columns.shape[1])
    grad_variance = 0.0
    for row in range(len(points)):
        start = row if upper else 0
        values, slopes, weight = value_space[start:], slope_space[start:], weights[row][start:]
        _distances(points[row], columns, start, beta, values)
        _differentiate(family, values, slopes)
        for run in range(len(values)):
            grad_variance += weight[run] * values[run]
            slopes[run] *= weight[run]
        for feature in range(len(beta)):
            column, here = columns[feature][start:], points[row, feature]
            first, second, lever = 0.0, 0.0, 0.0
            for run in range(len(values)):
                gap = here - column[run]
                first += slopes[run] * gap
                second += slopes[run] * gap * gap
            if linear > 0:
                for run in range(len(values)):
                    lever += weight[run] * (column[run] - 0.5)
            grad_beta[feature] += variance * second
            grad_points[row, feature] += 2 * variance * beta[feature] * first + linear * lever
    return grad_variance


@compiled_sums
def moments_at(
    family: int,
    beta: np.ndarray,
    variance: float,
    point: np.ndarray,
    stretches: np.ndarray,
    columns: np.ndarray,
    upper: np.ndarray,
    coefficients: np.ndarray,
    with_variance: bool,
) -> np.ndarray:
    """Return a row for a process's mean at a point, and one for its variance: the value, then its gradient.

    ``upper`` is the runs' Cholesky factor, and ``stretches`` multiply the gradients. Unless ``with_variance``, the
    second row is void.
    """
    size, out = len(coefficients), np.zeros((2, 1 + len(point)))
    solved, slopes, mean, explained = np.empty(size), np.empty(size), 0.0, 0.0
    _distances(point, columns, np.intp(0), beta, solved)
    _differentiate(family, solved, slopes)
    for run in range(size):
        solved[run] *= variance
        mean += solved[run] * coefficients[run]
    for run in range(size * with_variance):
        own = solved[run] = solved[run] / upper[run, run]
        rest, entries, explained = solved[run + 1 :], upper[run][run + 1 :], explained + own * own
        for at in range(len(rest)):
            rest[at] -= own * entries[at]
    for run in range(size * with_variance - 1, -1, -1):
        rest, entries, own = solved[run + 1 :], upper[run][run + 1 :], solved[run]
        for at in range(len(rest)):
            own -= rest[at] * entries[at]
        solved[run] = own / upper[run, run]
    out[0, 0], out[1, 0] = mean, max(variance - explained, 0.0)
    for feature in range(len(point)):
        column, first, second = columns[feature], 0.0, 0.0
        for run in range(size):
            lever = slopes[run] * (point[feature] - column[run])
            first, second = first + lever * coefficients[run], second + lever * solved[run]
        scale = 2 * variance * beta[feature] * stretches[feature]
        out[0, 1 + feature], out[1, 1 + feature] = scale * first, -2 * scale * second
    return out


@compiled
def covariances_within(
    family: int, beta: np.ndarray, variance: float, nugget: float, points: np.ndarray
) -> np.ndarray:
    """Return the covariance among each set of ``points`` (sets, points, features)."""
    n_sets, size, n_features = points.shape
    out, columns = np.empty((n_sets, size, size)), np.empty((n_features, size))
    for item in range(n_sets):
        for row in range(size):
            for feature in range(n_features):
                columns[feature, row] = points[item, row, feature]
        fill_covariance(family, beta, variance, points[item], columns, len(points) < 0, out[item])
        for row in range(size):
            out[item, row, row] += nugget
    return out


@compiled
def pull_back_within(
    family: int,
    linear: float,
    beta: np.ndarray,
    variance: float,
    points: np.ndarray,
    weights: np.ndarray,
    grad_beta: np.ndarray,
    grad_points: np.ndarray,
) -> float:
    """As :func:`pull_back_covariance`, for :func:`covariances_within` and symmetric weights."""
    n_sets, size, n_features = points.shape
    columns, grad_variance = np.empty((n_features, size)), 0.0
    for item in range(n_sets):
        for row in range(size):
            for feature in range(n_features):
                columns[feature, row] = points[item, row, feature]
        grad_variance += pull_back_covariance(
            family, linear, beta, variance, points[item], columns, len(points) < 0, weights[item], grad_beta,
            grad_points[item],
        )  # fmt: skip
    return grad_variance
