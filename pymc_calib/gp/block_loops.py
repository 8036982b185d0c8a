"""Compiled loops for ``blocks.py``. Sweeps are as in ``process_loops.py``."""

import math

import numpy as np

from pymc_calib.gp.compiling import compiled_part, compiled_sums
from pymc_calib.gp.lanes import LANES, empty_strip, load, store


@compiled_part
def _factor_strip(lower: np.ndarray, rows: np.ndarray, size: int) -> None:
    """Factor a matrix in each lane, with reciprocals on the diagonal. Put the last rows of L⁻¹ in ``rows``."""
    for row in range(size):
        for column in range(row + 1):
            rest = load(lower, row * size + column, 0)
            for earlier in range(column):
                rest = rest - load(lower, row * size + earlier, 0) * load(lower, column * size + earlier, 0)
            if column < row:
                rest = rest * load(lower, column * size + column, 0)
            store(lower, row * size + column, 0, rest)
        for lane in range(LANES):
            value = lower[row * size + row, lane]
            lower[row * size + row, lane] = 1 / math.sqrt(value) if value > 0 else math.nan
    count = len(rows) // size
    rows[:] = 0.0
    for own in range(count):
        first, last = own * size, size - count + own
        rows[first + last] = 1.0
        for row in range(last, -1, -1):
            weight = load(rows, first + row, 0) * load(lower, row * size + row, 0)
            store(rows, first + row, 0, weight)
            for column in range(row):
                rest = load(rows, first + column, 0) - load(lower, row * size + column, 0) * weight
                store(rows, first + column, 0, rest)


@compiled_sums
def conditioned_blocks(
    within: np.ndarray, columns: np.ndarray, noise: np.ndarray, members: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the last ``count`` rows of L⁻¹ for each block's ``within`` - U U' + ``noise``; and U, whitened by them."""
    n_blocks, size = members.shape
    weights, whitened = np.empty((len(noise), n_blocks, count, size)), np.empty(columns.shape)
    gathered = np.empty((LANES, size, columns.shape[2]))
    lower, rows = empty_strip(size * size), empty_strip(count * size)
    lower[:] = 0.0
    for item in range(len(noise)):
        for start in range(0, n_blocks, LANES):
            n_lanes = min(LANES, n_blocks - start)
            for lane in range(n_lanes):
                own, given = members[start + lane], within[item, start + lane]
                for row in range(size):
                    source, target, weight = (
                        columns[item, own[row]],
                        gathered[lane, row],
                        1.0 * (own[row] >= 0),
                    )
                    for column in range(len(source)):
                        target[column] = weight * source[column]
                explained = np.dot(gathered[lane], gathered[lane].T)
                for row in range(size):
                    for column in range(row + 1):
                        rest = given[row, column] - explained[row, column]
                        lower[row * size + column, lane] = rest if own[row] >= 0 and own[column] >= 0 else 0.0
                    lower[row * size + row, lane] += noise[item, own[row]] if own[row] >= 0 else 1.0
            _factor_strip(lower, rows, size)
            for lane in range(n_lanes):
                own, found = members[start + lane, size - count :], weights[item, start + lane]
                for row in range(count):
                    for column in range(size):
                        found[row, column] = rows[row * size + column, lane]
                product = np.dot(found, gathered[lane])
                for row in range(count):
                    source, target = product[row], whitened[item, own[row]]
                    for column in range(len(source) if own[row] >= 0 else 0):
                        target[column] = source[column]
    return weights, whitened


@compiled_sums
def sweep(weights: np.ndarray, members: np.ndarray, columns: np.ndarray, colour: bool) -> np.ndarray:
    out, total, (count, size) = np.zeros(columns.shape), np.empty(columns.shape[2]), weights.shape[2:]
    source = out if colour else columns
    for item in range(len(out)):
        for block in range(len(members)):
            for last in range(size - count, size):
                row, own = members[block, last], weights[item, block, last - size + count]
                if row < 0:
                    continue
                total[:] = 0.0
                for member in range(last):  # A member that is none has no weight.
                    other, weight = source[item, members[block, member]], own[member]
                    for column in range(len(total)):
                        total[column] += weight * other[column]
                for column in range(len(total)):
                    given = columns[item, row, column]
                    out[item, row, column] = (
                        (given - total[column]) / own[last] if colour else total[column] + own[last] * given
                    )
    return out


@compiled_sums
def return_sweep(weights: np.ndarray, members: np.ndarray, columns: np.ndarray) -> np.ndarray:
    out, (count, size) = np.zeros(columns.shape), weights.shape[2:]
    for item in range(len(out)):
        for block in range(len(members)):
            for last in range(size - count, size):
                row, own = members[block, last], weights[item, block, last - size + count]
                for member in range(last + 1 if row >= 0 else 0):
                    source, target = columns[item, row], out[item, members[block, member]]
                    for column in range(len(source)):
                        target[column] += own[member] * source[column]
    return out
