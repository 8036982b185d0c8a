"""Cholesky factors of a few hundred rows, where LAPACK spends most of its time on packing and narrow panels."""

import math

import numpy as np
from numba import njit

from pymc_calib.gp.lanes import LANES, load, store

# Above this, LAPACK is as fast.
LARGEST_BLOCK = 320

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


@_compiled
def _take_earlier_rows(rows: np.ndarray, upper: np.ndarray, pivot: int, start: int) -> None:
    """From the four rows at ``pivot``, take the multiples of all the rows above that ``upper`` gives."""
    multiples = upper[:, pivot:]
    for column in range(start, rows.shape[1], LANES):
        a, b = load(rows, pivot, column), load(rows, pivot + 1, column)
        c, d = load(rows, pivot + 2, column), load(rows, pivot + 3, column)
        for earlier in range(pivot):
            other = load(rows, earlier, column)
            a, b = a - other * multiples[earlier, 0], b - other * multiples[earlier, 1]
            c, d = c - other * multiples[earlier, 2], d - other * multiples[earlier, 3]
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


@_compiled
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
            _take_earlier_rows(matrix, matrix, row, start)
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


@_compiled
def whiten_columns(upper: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Solve with the transpose of a factor from :func:`factor_and_whiten`. Return a row for each of ``columns``."""
    size, count = columns.shape
    out, strip, n_odd = np.empty((count, size)), np.zeros((size, LANES)), size % 4
    for start in range(0, count, LANES):
        width = min(LANES, count - start)
        for row in range(size):
            for lane in range(LANES):
                strip[row, lane] = columns[row, start + lane] if lane < width else 0.0
        for row in range(size):
            first = max(row - (row - n_odd) % 4, 0)
            if row == first and row >= n_odd:
                _take_earlier_rows(strip, upper, row, 0)
            _finish_row(strip, upper, first, row, 0, 1 / upper[row, row])
        for lane in range(width):
            for row in range(size):
                out[start + lane, row] = strip[row, lane]
    return out
