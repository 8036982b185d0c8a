"""The noise's band, crowded predictions and overlaid posteriors, from results whose draws are chosen."""

from itertools import pairwise

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_calib as pmc
from tests.analysis.results import result_at
from tests.models.direct.helpers import stored_at
from tests.plots.reading import ribbon, ribbons, texts

pytestmark = pytest.mark.filterwarnings("error")

X = np.linspace(1, 2, 4)
DRAWS = np.random.default_rng(0).permutation(stats.norm(1, 0.03).ppf((np.arange(400) + 0.5) / 400))
CONTROLS = {"load": (0, 10), "current": (0, 30), "$t$": (0, 3)}
SETTINGS = pd.MultiIndex.from_product([[5.3, 4], [21, 23.5, 26], [1, 2]], names=list(CONTROLS)).to_frame(
    index=False
)


def model_of(simulator, observations, bounds=None, **options):
    fixed = {"discrepancy": None, "priors": pmc.Priors(noise_precision=1.0)}
    return pmc.calibration_model(
        simulator, observations, bounds={"a": (0, 2)} | (bounds or {}), **fixed, **options
    )


def drawn(simulator, *arguments, count=400, **options):
    result = stored_at(model_of(simulator, *arguments, **options), a=DRAWS[:count])
    return pmc.plots.prediction(result, simulator=simulator)


@pytest.mark.parametrize(
    ("sd", "at"), [(0.05, X), (np.array([0.02, 0.1]), X[1:3])], ids=["one sd", "each its own"]
)
def test_the_pale_band_is_that_of_a_measurement(sd, at):
    axes = drawn(lambda theta: theta[0] * X, pmc.Observations(X[1:3], index=X[1:3], sd=sd), index=X)
    for ax, centre in zip(axes[0], (at, 0), strict=True):
        x, lower, upper = ribbon(ribbons(ax)[1])
        np.testing.assert_allclose(x, at)
        half = stats.norm.ppf(0.95) * np.hypot(0.03 * at, sd)
        np.testing.assert_allclose([centre - lower, upper - centre], [half, half], rtol=0.15)


def test_three_controls_are_a_table_and_replicates_stand_side_by_side():
    settings = SETTINGS.loc[SETTINGS.index.repeat(10)].reset_index(drop=True)
    values = settings.sum(axis=1) + np.random.default_rng(0).normal(0, 0.5, 120)
    observations = pmc.Observations(values, sd=0.5, controls=settings, experiment=range(120))
    axes = drawn(lambda theta: theta[0] * sum(theta[1:]), observations, CONTROLS, count=20)
    assert texts(axes)["load current $t$"] is False
    labels = axes[0, 0].get_xticklabels()
    totals = [sum(map(float, own.get_text().split())) for own in labels]
    boxes = [own.get_window_extent() for own in labels]
    assert len(labels) == 12
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))
    x, y = axes[0, 0].lines[-1].get_data()
    assert len(set(x)) == 120
    np.testing.assert_allclose(pd.Series(y).groupby(x.round()).mean(), totals, atol=0.6)


@pytest.mark.parametrize("count", [6, 10, 13])
def test_long_settings_are_rounded_and_stay_apart(count):
    bounds = {"temperature of the wall": (300, 400), "pressure": (1, 5), "feed": (0.5, 2)}
    settings = pmc.latin_hypercube(bounds, count, random_seed=0)
    observations = pmc.Observations(settings["feed"], sd=0.1, controls=settings)
    axes = drawn(lambda theta: theta[0] * theta[3], observations, bounds, count=20)
    texts(axes)
    labels = axes[0, 0].get_xticklabels()
    shown = [[float(cell) for cell in own.get_text().replace(",", "").split()] for own in labels]
    np.testing.assert_allclose(np.sort(shown, axis=0), np.sort(settings, axis=0), rtol=5e-3)
    assert all(len(set(column)) == count for column in np.transpose(shown))
    boxes = [own.get_window_extent() for own in labels]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_curves_at_three_controls_take_rows_of_four():
    settings = SETTINGS.loc[SETTINGS.index.repeat(4)].reset_index(drop=True)
    observations = pmc.Observations(settings["load"] * np.tile(X, 12), sd=0.1, controls=settings)
    axes = drawn(lambda theta: theta[0] * theta[1] * X, observations, CONTROLS, index=X, count=20)
    assert axes.shape == (3, 2)
    assert axes[2, 1].get_legend().get_texts()[3].get_text() == "load = 5.3, current = 26, $t$ = 2"
    np.testing.assert_allclose(axes[2, 0].containers[3].lines[0].get_ydata(), 5.3 * X)


def test_repeated_curves_share_one_band_and_none_is_left_out():
    observations = pmc.Observations(np.tile(X, 120), sd=0.1, experiment=np.repeat(range(120), 4))
    ax = drawn(lambda theta: theta[0] * X, observations, index=X, count=20)[0, 0]
    assert len(ribbons(ax)) == 2
    assert len(ax.lines[-1].get_xdata()) == 480


def test_a_large_map_has_no_holes_and_its_replicates_are_averaged():
    grid = pd.MultiIndex.from_product([np.arange(70.0), np.arange(45.0)], names=["x", "y"]).to_frame(
        index=False
    )
    observations = pmc.Observations([3.0, 5.0], index=grid.iloc[[4, 4]].reset_index(drop=True), sd=1.0)
    axes = drawn(lambda theta: theta[0] * grid["y"].to_numpy(), observations, index=grid, count=20)
    mesh, circles = axes[0, 0].collections
    assert not np.ma.is_masked(mesh.get_array())
    assert circles.get_array().tolist() == [4]


def test_overlaid_posteriors_are_each_their_own():
    rng, bounds = np.random.default_rng(0), {"b": (0, 3)}
    model = model_of(lambda theta: theta[0] * X + theta[1], pmc.Observations(X, sd=0.1), bounds)
    wide = result_at(model, a=rng.normal(1, 0.2, 20_000), b=rng.normal(1, 0.2, 20_000))
    own = az.from_dict({"posterior": {"a": rng.normal(1.5, 0.01, (1, 20_000)), "c": rng.random((1, 20_000))}})
    axes = pmc.plots.corner({"$ wide $": wide, "_narrow": own}, truth={"b": 1, "c": 0.5})
    assert [ax.get_xlabel() for ax in axes[-1]] == ["a", "b", "c"]
    for band, expected in zip(ribbons(axes[0, 0]), [stats.norm(1, 0.2), stats.norm(1.5, 0.01)], strict=True):
        x, _, density = ribbon(band)
        np.testing.assert_allclose(density, expected.pdf(x), atol=0.06 * density.max())
    assert [len(ribbons(axes[at, at])) for at in (1, 2)] == [1, 1]
    assert not axes[2, 1].collections
    assert texts(axes).items() >= {"$ wide $": False, "_narrow": False}.items()
    assert pmc.plots.corner([wide, own], parameters="c").shape == (1, 1)
    with pytest.raises(ValueError, match="Unknown parameter: 'd'"):
        pmc.plots.corner([wide, own], parameters=["a", "d"])


def test_the_prior_is_drawn_as_a_constraint_leaves_it():
    observations, draws = pmc.Observations(X, sd=0.1), np.linspace(0.01, 1.99, 400)
    model = model_of(
        lambda theta: theta[0] * X + theta[1],
        observations,
        {"b": (0, 2)},
        constraint=lambda p: p["b"] < p["a"],
    )
    axes = pmc.plots.corner(result_at(model, a=draws, b=draws - 0.005))
    for ax, expected in zip(axes.diagonal(), [stats.triang(1, 0, 2), stats.triang(0, 0, 2)], strict=True):
        x, density = ax.lines[0].get_data()
        np.testing.assert_allclose(density, expected.pdf(x), atol=0.08)


def test_overlaid_whole_numbers_share_their_ticks():
    first, second = (
        az.from_dict({"posterior": {"n": np.array([own])}}) for own in ([3, 3, 4, 4], [6, 6, 6, 4])
    )
    ax = pmc.plots.corner([first, second])[0, 0]
    assert [own.get_text() for own in ax.get_xticklabels()] == list("3456")
    assert [own.get_height() for own in ax.patches] == [0.5, 0.5, 0, 0, 0, 0.25, 0, 0.75]
