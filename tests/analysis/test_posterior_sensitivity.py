"""Sensitivity under a posterior, and of groups. The simulators are called directly, so closed forms hold."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import pymc_calib as pmc
from tests.analysis.results import result_at

BOUNDS = {"a": (-1, 1), "b": (-1, 1), "c": (-1, 1), "x": (0, 2)}


def simulate(theta):
    a, b, c, x = theta
    return np.array([a + 2 * b + x * c, a * b + c, np.hypot(a, b) + c])


@pytest.fixture(scope="module")
def model():
    observations = pmc.Observations([0.1, 0.2, 0.3], sd=0.1, controls={"x": 1.0})
    return pmc.calibration_model(simulate, observations, bounds=BOUNDS, discrepancy=None)


def indices(model, points, **options):
    result = result_at(model, **dict(zip("abc", np.transpose(points), strict=True)))
    found = pmc.sensitivity(result, simulator=simulate, random_seed=0, **{"n_points": 1024} | options)
    return found.mean("draw", skipna=False)


@pytest.fixture(scope="module")
def normal():
    return 0.1 * np.random.default_rng(0).multivariate_normal(
        np.zeros(3), [[1, -0.6, 0], [-0.6, 1, 0], [0, 0, 1]], 8000
    )


@pytest.mark.slow
def test_a_correlated_normal_posterior_has_its_closed_form(model, normal):
    """a + 2b has the variance 2.6. Given a, its mean is -0.2 a; given b, it is 1.4 b."""
    found = indices(model, normal, over="posterior", controls={"x": 2}).isel(output=0)
    alone, total = np.array([0.04, 1.96, 4, 0]) / 6.6, np.array([0.64, 2.56, 4, 0]) / 6.6
    np.testing.assert_allclose(found.first_order_by_output, alone, atol=0.04)
    np.testing.assert_allclose(found.total_by_output, total, atol=0.04)
    np.testing.assert_allclose(found.shapley_by_output, (alone + total) / 2, atol=0.04)
    assert found.shapley.sel(input="x") == 0
    effect = found.sel(input="b")
    np.testing.assert_allclose(effect.main_effect, 1.4 * effect.value, atol=0.04)


@pytest.mark.slow
def test_on_a_ring_the_radius_causes_nothing(model):
    """Independent draws, or correlated normal ones, would give a and b most of the variance."""
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 2000), rng.normal(0.6, 0.01, 2000)
    draws = np.c_[radius * np.cos(angle), radius * np.sin(angle), rng.normal(0, 0.1, 2000)]
    found = indices(model, draws, over="posterior", groups={"ring": ["a", "b"]}, draws=2)
    np.testing.assert_allclose(found.shapley_by_output.isel(output=2), [0.01, 0.99, 0], atol=0.04)


def test_groups_split_the_variance_and_hold_their_interactions(model, normal):
    """Var(ab) is 1/9 and Var c is 1/3. Of the first output, a + 2b has 5/3, c alone 1/3, and with x 1/9."""
    found = indices(model, normal[:2], groups={"pair": ["B", "a"]}, draws=2)
    assert list(found.input) == ["pair", "c", "x"]
    assert "shapley" not in found
    np.testing.assert_allclose(found.first_order_by_output.isel(output=1), [0.25, 0.75, 0], atol=0.02)
    np.testing.assert_allclose(found.total_by_output.isel(output=0), np.array([15, 4, 1]) / 19, atol=0.02)
    assert found.main_effect.sel(input="pair").isnull().all()
    np.testing.assert_allclose(found.main_effect.sel(input="c", drop=True)[:, 1], found.value[1], atol=0.03)


def test_a_group_that_holds_all_the_dependence_gets_sobol_indices(model, normal):
    result = result_at(model, **dict(zip("abc", normal[:400].T, strict=True)))
    options = {"groups": {"fitted": list("abc")}, "draws": 2, "n_points": 256, "random_seed": 0}
    found = pmc.sensitivity(result, over="posterior", simulator=simulate, **options)
    assert "shapley" not in found
    np.testing.assert_allclose(found.total_by_output.mean("draw").isel(output=1), [1, 0], atol=0.1)
    assert pmc.plots.main_effects(found).shape[1] == 1
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": "draws"}, "'prior' or 'posterior'"),
        ({"groups": [["a", "b"]]}, "must be a dict"),
        ({"groups": {"one": ["a", "d"]}}, "Unknown input in groups: 'd'"),
        ({"groups": {"one": ["a", "b"], "two": "b"}}, "Duplicate input in groups: 'b'"),
        ({"groups": {"c": ["a", "b"]}}, "Duplicate name"),
        ({"groups": {"one": []}}, "empty"),
        ({"controls": {"a": 0}}, "Hold only controls"),
        ({"controls": {"x": [0, 1]}}, "2 rows"),
    ],
)
def test_bad_options(model, normal, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        indices(model, normal[:2], **options)
