import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from tests.plots import problems
from tests.plots.problems import COST, DRAW
from tests.plots.reading import ribbon


def with_draws(result, **draws):
    """Return the result with known draws in place of the posterior of its calibration "map"."""
    result = result.copy()
    variables = {f"map::{name}": (("chain", "draw"), own[None]) for name, own in draws.items()}
    result["posterior"] = xr.DataTree(xr.Dataset(variables))
    return result


@pytest.mark.parametrize("correlation", [0.0, 0.98])
def test_regions_hold_their_mass_of_a_known_normal(several, correlation):
    normal = stats.multivariate_normal([0.3, 0.6], 0.02**2 * np.array([[1, correlation], [correlation, 1]]))
    a, b = normal.rvs(20_000, random_state=0).T
    axes = pmc.plots.corner(with_draws(several, a=a, b=b), truth={"a": 0.3, "b": 0.6}, name="map")
    fresh = normal.rvs(5000, random_state=1)
    masses = [region.get_paths()[0].contains_points(fresh).mean() for region in axes[1, 0].collections]
    np.testing.assert_allclose(masses, [0.9, 0.5], atol=0.04)
    x, _, density = ribbon(axes[1, 1].collections[0])
    np.testing.assert_allclose(density, stats.norm.pdf(x, 0.6, 0.02), atol=1)
    np.testing.assert_allclose(axes[1, 0].lines[0].get_xydata(), [[0.3, 0.6]])


def test_a_thin_ridge_is_not_broken_into_beads(several):
    pieces = []
    for seed in range(5):
        along, across = np.random.default_rng(seed).normal(size=(2, 2000))
        a, b = (0.5 + 0.12 * along).clip(0, 1), (0.5 - 0.1 * along + 0.008 * across).clip(0, 1)
        ax = pmc.plots.corner(with_draws(several, a=a, b=b), name="map")[1, 0]
        pieces += [len(region.get_paths()[0].to_polygons()) for region in ax.collections]
    assert np.mean(pieces) < 1.5


def test_separate_modes_keep_their_own_width(several):
    rng = np.random.default_rng(0)
    a, b = rng.normal(rng.choice([0.2, 0.8], 4000), 0.03), rng.random(4000)
    axes = pmc.plots.corner(with_draws(several, a=a, b=b), name="map")
    x, _, density = ribbon(axes[0, 0].collections[0])
    exact = stats.norm.pdf(x[:, None], [0.2, 0.8], 0.03).mean(axis=1)
    np.testing.assert_allclose(density, exact, atol=0.15 * exact.max())


def test_a_posterior_piled_on_a_bound_peaks_there_and_a_missed_truth_stays_in_view(several):
    a, b = np.abs(np.random.default_rng(0).normal(0, 0.05, (2, 20_000)))
    ax = pmc.plots.corner(with_draws(several, a=a, b=b), truth={"a": 0.9}, parameters="a", name="map")[0, 0]
    x, _, density = ribbon(ax.collections[0])
    assert x[0] == 0
    assert density[0] == pytest.approx(stats.halfnorm.pdf(0, scale=0.05), rel=0.05)
    assert ax.get_xlim()[1] > 0.9


def test_priors_are_the_models_own(curves):
    axes = pmc.plots.corner(curves, parameters=[COST, DRAW], truth={DRAW: [0.39, 0.41]})
    assert axes.shape == (3, 3)
    np.testing.assert_allclose(axes[0, 0].lines[0].get_ydata(), 1 / np.log(1000))
    x, density = axes[1, 1].lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm.pdf(x, 0.5, 0.1), atol=0.5)
    assert [axes[at, at].lines[1].get_xdata()[0] for at in (1, 2)] == [0.39, 0.41]


def test_categories_are_bars_and_fixed_parameters_are_left_out(curves, several):
    ax = pmc.plots.corner(curves, parameters="alloy", truth=problems.curves()[2])[0, 0]
    shares = [(curves.posterior["alloy"] == code).mean() for code in range(3)]
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares)
    assert ax.get_xticklabels()[int(ax.lines[0].get_xdata()[0])].get_text() == "tin"
    assert pmc.plots.corner(several, name="dates").shape == (1, 1)
