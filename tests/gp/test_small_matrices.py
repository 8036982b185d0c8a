"""The compiled loops for small matrices, against LAPACK."""

import numpy as np
import pytest

from pymc_calib.gp.small_matrices import factor_each, weighted_triangles


@pytest.mark.parametrize("size", [1, 3, 4, 9, 38])
def test_factors_each_matrix_that_has_a_factor(size):
    root = np.random.default_rng(size).normal(size=(size, size))
    covariance = root @ root.T + np.eye(size)
    batch = np.array([covariance, -covariance])
    factor_each(batch)
    np.testing.assert_allclose(np.tril(batch[0]), np.linalg.cholesky(covariance), atol=1e-11)
    assert np.isnan(batch[1, -1, -1])


@pytest.mark.parametrize("shape", [(8, 8), (3, 7), (9, 4)])
def test_triangles_keep_the_weighted_products_even_without_full_rank(shape):
    rng = np.random.default_rng(0)
    tables, precisions = rng.normal(size=(2, *shape)), rng.random((5, 2, shape[0]))
    tables[1, :, 0], tables[1, :, 2] = 0.0, tables[1, :, 1]
    triangles = weighted_triangles(tables[..., None], precisions)
    assert not np.tril(triangles, -1).any()
    np.testing.assert_allclose(
        triangles.mT @ triangles, tables.mT @ (precisions[..., None] * tables), atol=1e-12
    )
