import numpy as np
import pytest
from scipy import stats

from pymc_calib.gp.basis import Basis, FilledOutputs, orthogonalised, principal_components


def test_the_residual_is_the_discarded_singular_value():
    left, right = (stats.ortho_group.rvs(size, random_state=0)[:, :3] for size in (8, 5))
    outputs = left * [10, 3, 0.1] @ right.T
    basis = Basis(FilledOutputs(outputs, None), principal_components(outputs)[:, :2])
    assert np.sqrt(basis.residual_sum_of_squares) == pytest.approx(0.1)
    assert basis.residual_count == 8 * 3
    np.testing.assert_allclose((basis.weights**2).mean(axis=0), 1)


def test_an_own_basis_keeps_its_span():
    rng = np.random.default_rng(0)
    given, outputs = rng.normal(size=(7, 3)), rng.normal(size=(20, 7))
    vectors = orthogonalised(given, outputs)
    basis = Basis(FilledOutputs(outputs, None), vectors)
    np.testing.assert_allclose(basis.weights @ vectors.T, outputs @ given @ np.linalg.pinv(given), atol=1e-12)
    np.testing.assert_allclose((basis.weights**2).mean(axis=0), 1)


def test_the_runs_noise_is_not_counted_as_discarded_signal():
    rng = np.random.default_rng(0)
    shapes = stats.ortho_group.rvs(30, random_state=0)[:2]
    outputs = rng.normal(size=(400, 2)) * [5, 0.6] @ shapes + 0.2 * rng.normal(size=(400, 30))
    basis = Basis(FilledOutputs(outputs, np.full(outputs.shape, 0.2)), principal_components(outputs)[:, :1])
    # The noise alone would add 29 × 0.04 = 1.16.
    assert (basis.discarded**2).sum() == pytest.approx(0.36, abs=0.1)
    np.testing.assert_allclose(basis.weight_noise, 0.04 / basis.squared_norms[0])


def test_gaps_are_filled_with_honest_errors():
    rng = np.random.default_rng(0)
    full = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 40)) + 0.05 * rng.normal(size=(60, 40))
    filled = FilledOutputs(np.where(rng.random(full.shape) < 0.2, np.nan, full), None)
    basis = Basis(filled, principal_components(filled.values)[:, :3])
    errors = (filled.values - full) @ (basis.vectors / basis.squared_norms)
    assert np.abs(filled.values - full).max() < 0.4
    assert 0.6 < np.std(errors / np.sqrt(basis.weight_noise)) < 1.6
