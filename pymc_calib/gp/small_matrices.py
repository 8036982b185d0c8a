"""Compiled linear algebra for many small matrices, where NumPy's cost for each call exceeds the arithmetic."""

import math

import numpy as np
from numba import njit

from pymc_calib.gp.compiling import compiled_sums

# Above these sizes, LAPACK is faster.
LARGEST_CHOLESKY, LARGEST_QR = 40, 24


@compiled_sums
def bordered_covariance(
    matrix: np.ndarray, data: np.ndarray, first: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return I + R C R', bordered by the residual: its Cholesky factor then ends in the whitened residual.

    Row i of ``matrix`` (items, rows, experiments, latents) acts on the experiments from ``first[i]`` on.
    ``mean`` is (latents, items, experiments), and ``covariance`` has one more axis of experiments. A
    ``matrix`` and ``data`` of one item serve for all. Only the lower triangle is filled.
    """
    n_latents, n_items, n_experiments = mean.shape
    _, size, width, _ = matrix.shape
    out, product = np.zeros((n_items, size + 1, size + 1)), np.empty(n_experiments * n_latents)
    rows = matrix.reshape((len(matrix), size, width * n_latents))
    for item in range(n_items):
        own = item if len(matrix) > 1 else 0
        corner = 1.0
        for row in range(size):
            residual = data[own, row]
            for entry in range(len(product)):
                product[entry] = 0.0
            for offset in range(width):
                experiment = first[row] + offset
                for latent in range(n_latents):
                    loading = matrix[own, row, offset, latent]
                    residual -= loading * mean[latent, item, experiment]
                    for other in range(first[row] + width):
                        product[other * n_latents + latent] += (
                            loading * covariance[latent, item, experiment, other]
                        )
            for column in range(row + 1):
                total, start = 0.0, first[column] * n_latents
                for entry in range(width * n_latents):
                    total += product[np.uint64(start + entry)] * rows[own, column, entry]
                out[item, row, column] = total
            out[item, row, row] += 1.0
            out[item, size, row] = residual
            corner += 2 * residual * residual
        out[item, size, size] = corner
    return out


@compiled_sums
def factor_each(matrices: np.ndarray) -> None:
    """Replace each lower triangle by its Cholesky factor, which holds NaN if there is none."""
    size = matrices.shape[1]
    for matrix in matrices:
        for column in range(size):
            scale = 0.0
            for row in range(column, size):
                rest = matrix[row, column]
                for earlier in range(column):
                    rest -= matrix[row, earlier] * matrix[column, earlier]
                if row == column:
                    scale = 1 / math.sqrt(rest) if rest > 0 else math.nan
                matrix[row, column] = rest * scale


@compiled_sums
def bordered_logp(factors: np.ndarray, constant: np.ndarray) -> np.ndarray:
    """Return the normal log density from each factor of a :func:`bordered_covariance`, or -inf for NaN."""
    out, size = np.empty(len(factors)), factors.shape[1] - 1
    for item in range(len(factors)):
        logp = constant[item if len(constant) > 1 else 0]
        for row in range(size):
            logp -= math.log(factors[item, row, row]) + factors[item, size, row] ** 2 / 2
        out[item] = logp if logp > -math.inf else -math.inf
    return out


@compiled_sums
def weighted_triangles(tables: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """Return R of the QR factorisation of ``tables`` (units, rows, columns, 1 or sets), by Householder's reflections.

    The rows are first weighted by the roots of each set of ``precisions`` (sets, units, rows).
    """
    (n_units, n_rows, n_columns, n_tables), n_sets = tables.shape, len(precisions)
    size = min(n_rows, n_columns)
    out = np.zeros((n_sets, n_units, size, n_columns))
    # The sets come last, so that the innermost loops vectorise.
    work, scale, overlap = np.empty((n_columns, n_rows, n_sets)), np.empty(n_sets), np.empty(n_sets)
    for unit in range(n_units):
        for row in range(n_rows):
            for item in range(n_sets):
                scale[item] = math.sqrt(precisions[item, unit, row])
            for column in range(n_columns):
                for item in range(n_sets):
                    work[column, row, item] = (
                        scale[item] * tables[unit, row, column, item if n_tables > 1 else 0]
                    )
        for pivot in range(size):
            mirror = work[pivot]
            _overlaps(mirror, mirror, pivot, overlap)
            for item in range(n_sets):
                length = -math.copysign(math.sqrt(overlap[item]), mirror[pivot, item])
                out[item, unit, pivot, pivot] = length
                mirror[pivot, item] -= length
                scale[item] = 1 / (length * mirror[pivot, item]) if overlap[item] > 1e-300 else 0.0
            for column in range(pivot + 1, n_columns):
                own = work[column]
                _overlaps(mirror, own, pivot, overlap)
                for row in range(pivot, n_rows):
                    for item in range(n_sets):
                        own[row, item] += scale[item] * overlap[item] * mirror[row, item]
                for item in range(n_sets):
                    out[item, unit, pivot, column] = own[pivot, item]
    return out


@njit(inline="always")
def _overlaps(first: np.ndarray, second: np.ndarray, start: int, out: np.ndarray) -> None:
    for item in range(len(out)):
        out[item] = 0.0
    for row in range(start, len(first)):
        for item in range(len(out)):
            out[item] += first[row, item] * second[row, item]


@compiled_sums
def read_each(
    starts: np.ndarray, nodes: np.ndarray, weights: np.ndarray, experiment: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Apply each row of a sparse matrix to its own experiment's ``values`` (sets, experiments, outputs, columns)."""
    out = np.zeros((len(values), len(experiment), values.shape[-1]))
    for item in range(len(values)):
        for row in range(len(experiment)):
            own, total = values[item, experiment[row]], out[item, row]
            for entry in range(starts[row], starts[row + 1]):
                weight, node = weights[entry], own[nodes[entry]]
                for column in range(len(total)):
                    total[column] += weight * node[column]
    return out


@compiled_sums
def condition_each(cross: np.ndarray, whitened: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Take from ``covariance`` (sets, n, n) what the whitened ``cross`` (sets, n, runs) explains; return the mean."""
    n_sets, size, n_runs = cross.shape
    mean = np.empty((n_sets, size))
    for item in range(n_sets):
        for row in range(size):
            total = 0.0
            for run in range(n_runs):
                total += cross[item, row, run] * whitened[run]
            mean[item, row] = total
            for column in range(row + 1):
                total = 0.0
                for run in range(n_runs):
                    total += cross[item, row, run] * cross[item, column, run]
                covariance[item, row, column] -= total
                covariance[item, column, row] = covariance[item, row, column]
    return mean
