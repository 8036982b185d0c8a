"""Cholesky factors of a few hundred rows, where LAPACK spends most of its time on packing and narrow panels."""

import math
from typing import Any

import numpy as np
from numba import njit

from pymc_calib.gp.compiling import compiled, compiled_part
from pymc_calib.gp.lanes import LANES, NUMBERS_PER_CACHE_LINE, empty_strip, load, store

# Above this, LAPACK is as fast.
LARGEST_BLOCK = 320


@njit(inline="always")
def _reduced_tile(rows: np.ndarray, upper: np.ndarray, pivot: int, column: int) -> tuple[Any, ...]:
    """Return lanes of the four rows at ``pivot``, less the multiples of all the rows above that ``upper`` gives."""
    multiples = upper[:, pivot:]
    a, b = load(rows, pivot, column), load(rows, pivot + 1, column)
    c, d = load(rows, pivot + 2, column), load(rows, pivot + 3, column)
    for earlier in range(pivot):
        other = load(rows, earlier, column)
        a, b = a - other * multiples[earlier, 0], b - other * multiples[earlier, 1]
        c, d = c - other * multiples[earlier, 2], d - other * multiples[earlier, 3]
    return a, b, c, d


@compiled_part
def _take_earlier_rows(rows: np.ndarray, pivot: int, start: int) -> None:
    for column in range(start, rows.shape[1], LANES):
        a, b, c, d = _reduced_tile(rows, rows, pivot, column)
        store(rows, pivot, column, a)
        store(rows, pivot + 1, column, b)
        store(rows, pivot + 2, column, c)
        store(rows, pivot + 3, column, d)


@njit(inline="always")
def _finish_row(rows: np.ndarray, upper: np.ndarray, first: int, row: int, start: int, scale: float) -> None:
    """Take from one row the multiples of those from ``first`` on, and scale it."""
    for column in range(start, rows.shape[1], LANES):
        own = load(rows, row, column)
        for earlier in range(first, row):
            own = own - load(rows, earlier, column) * upper[earlier, row]
        store(rows, row, column, own * scale)


@compiled
def factor_and_whiten(
    matrix: np.ndarray, diagonal: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, float]:
    """Add ``diagonal`` to the upper triangle and replace it by its Cholesky factor. The rest is spoilt.

    Return the whitened ``values`` and their log density without its constant, which is NaN if there is no factor.
    """
    size, whitened, logp = len(matrix), values.copy(), 0.0
    # The first rows go without tiles, so that the others end with the matrix.
    n_odd = size % LANES
    for row in range(size):
        matrix[row, row] += diagonal[row]
    for row in range(size):
        first, start = row - (row - n_odd) % 4, row - (row - n_odd) % LANES
        if row < n_odd:
            first, start = 0, n_odd
        elif row == first:
            _take_earlier_rows(matrix, row, start)
        square = matrix[row, row]
        for earlier in range(first, row):
            square -= matrix[earlier, row] * matrix[earlier, row]
        scale = 1 / math.sqrt(square) if square > 0 else math.nan
        for column in range(row, start):
            for earlier in range(row):
                matrix[row, column] -= matrix[earlier, row] * matrix[earlier, column]
            matrix[row, column] *= scale
        _finish_row(matrix, matrix, first, row, start, scale)
        matrix[row, row] = square * scale
        own = whitened[row] = whitened[row] * scale
        rest, entries = whitened[row + 1 :], matrix[row][row + 1 :]
        for at in range(len(rest)):
            rest[at] -= own * entries[at]
        logp += math.log(scale) - own * own / 2
    return whitened, logp


@compiled_part
def _whiten_strip(upper: np.ndarray, columns: np.ndarray, start: int, strip: np.ndarray) -> int:
    """Solve for as many columns from ``start`` as there are lanes, into ``strip``. Return how many there were."""
    size, width = len(upper), min(LANES, columns.shape[1] - start)
    for row in range(size):
        if width == LANES:
            store(strip, row, 0, load(columns, row, start))
        else:
            for lane in range(LANES):
                strip[row, lane] = columns[row, start + lane] if lane < width else 0.0
    for row in range(size % 4):
        _finish_row(strip, upper, 0, row, 0, 1 / upper[row, row])
    for row in range(size % 4, size, 4):
        a, b, c, d = _reduced_tile(strip, upper, row, 0)
        corner = upper[row:, row:]
        a = a * (1 / corner[0, 0])
        b = (b - a * corner[0, 1]) * (1 / corner[1, 1])
        c = (c - a * corner[0, 2] - b * corner[1, 2]) * (1 / corner[2, 2])
        d = (d - a * corner[0, 3] - b * corner[1, 3] - c * corner[2, 3]) * (1 / corner[3, 3])
        store(strip, row, 0, a)
        store(strip, row + 1, 0, b)
        store(strip, row + 2, 0, c)
        store(strip, row + 3, 0, d)
    return width


@compiled
def whiten_columns(upper: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Solve with the transpose of a factor from :func:`factor_and_whiten`. Return a row for each of ``columns``."""
    size, count = columns.shape
    out, strip = np.empty((count, size)), empty_strip(size)
    for start in range(0, count, LANES):
        for lane in range(_whiten_strip(upper, columns, start, strip)):
            for row in range(size):
                out[start + lane, row] = strip[row, lane]
    return out


def padded(upper: np.ndarray) -> np.ndarray:
    """Return a factor with an odd number of cache lines in a row, or a column's entries would evict each other."""
    size = len(upper)
    wide = np.empty((size, (-(-size // NUMBERS_PER_CACHE_LINE) | 1) * NUMBERS_PER_CACHE_LINE))
    wide[:, :size] = upper
    return wide


@compiled
def whitened_products(upper: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the products of each of :func:`whiten_columns`' rows with ``values``, and with itself."""
    size, count = columns.shape
    out, strip = np.empty((2, count + LANES)), empty_strip(size)
    for start in range(0, count, LANES):
        _whiten_strip(upper, columns, start, strip)
        first = load(strip, 0, 0)
        product, square = first * values[0], first * first
        for row in range(1, size):
            own = load(strip, row, 0)
            product, square = product + own * values[row], square + own * own
        store(out, 0, start, product)
        store(out, 1, start, square)
    return out[:, :count]
