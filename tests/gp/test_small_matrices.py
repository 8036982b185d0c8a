"""The compiled loops for small matrices, against LAPACK."""

import numpy as np
import pytest
from scipy import linalg, stats

from pymc_calib.gp.block import LOG_ROOT_TWO_PI, Block, Component
from pymc_calib.gp.kernel import Kernel
from pymc_calib.gp.small_matrices import (
    LARGEST_BLOCK,
    factor_and_whiten,
    factor_each,
    weighted_triangles,
    whiten_columns,
)


@pytest.mark.parametrize("size", [1, 3, 4, 9, 38])
def test_factors_and_solves(size):
    rng = np.random.default_rng(size)
    root, diagonal, columns = rng.normal(size=(size, size)), rng.random(size), rng.normal(size=(size, 19))
    covariance = root @ root.T + np.diag(diagonal)
    lower = np.linalg.cholesky(covariance)
    upper, batch = np.triu(root @ root.T), np.array([covariance, -covariance])
    whitened, logp = factor_and_whiten(upper, diagonal, columns[:, 0].copy())
    factor_each(batch)
    np.testing.assert_allclose([upper.T, np.tril(batch[0])], [lower, lower], atol=1e-11)
    assert np.isnan(batch[1, -1, -1])
    assert logp - size * LOG_ROOT_TWO_PI == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(columns[:, 0])
    )
    solved = linalg.solve_triangular(lower, columns, lower=True)
    np.testing.assert_allclose(whitened, solved[:, 0], atol=1e-10)
    np.testing.assert_allclose(whiten_columns(upper, columns), solved.T, atol=1e-10)


@pytest.mark.parametrize("shape", [(8, 8), (3, 7), (9, 4)])
def test_triangles_keep_the_weighted_products_even_without_full_rank(shape):
    rng = np.random.default_rng(0)
    tables, precisions = rng.normal(size=(2, *shape)), rng.random((5, 2, shape[0]))
    tables[1, :, 0], tables[1, :, 2] = 0.0, tables[1, :, 1]
    triangles = weighted_triangles(tables, precisions)
    assert not np.tril(triangles, -1).any()
    np.testing.assert_allclose(
        triangles.mT @ triangles, tables.mT @ (precisions[..., None] * tables), atol=1e-12
    )


@pytest.mark.parametrize("n_runs", [21, LARGEST_BLOCK + 1])
@pytest.mark.parametrize("n_points", [2, 20, 2500])
def test_every_route_to_a_prediction_gives_the_dense_formula(n_runs, n_points):
    rng, hyper = np.random.default_rng(0), np.array([2.0, 0.5, 3.0, 1.5, 1e-3, 0.0])
    runs, points, weights = rng.random((n_runs, 3)), rng.random((n_points, 3)), rng.normal(size=n_runs)
    own, cross = (1.5 * np.exp(-((each[:, None] - runs) ** 2) @ hyper[:3]) for each in (runs, points))
    solved = np.linalg.solve(own + 1e-3 * np.eye(n_runs), cross.T).T
    expected = solved @ weights, 1.5 + 1e-3 - np.vecdot(solved, cross)
    block = Block(Component(Kernel([0] * 3), runs, weights, np.zeros(n_runs), 0.0), hyper)
    mean, covariance = block.conditional(points.reshape(-1, 2, 3))
    np.testing.assert_allclose(block.marginal(points), expected, atol=1e-7)
    np.testing.assert_allclose([mean.ravel(), covariance.diagonal(0, 1, 2).ravel()], expected, atol=1e-7)
