import numpy as np
import pandas as pd
import pytest
from matplotlib import dates

import pymc_calib as pmc
from tests.plots import problems
from tests.plots.problems import COST, LONG
from tests.plots.reading import observed, texts, visible


def test_the_design_and_proposed_runs_are_drawn_in_the_users_units():
    ensemble = problems.curves()[0]
    proposed = ensemble.design[:3].iloc[:, ::-1]
    axes = pmc.plots.design(ensemble, proposed=proposed, inputs=[COST, LONG])
    old, new = axes[1, 0].collections
    np.testing.assert_allclose(old.get_offsets(), ensemble.design[[COST, LONG]])
    np.testing.assert_allclose(new.get_offsets(), proposed[[COST, LONG]])
    assert (axes[1, 0].get_xscale(), axes[1, 0].get_yscale()) == ("log", "linear")
    assert sum(bar.get_height() for bar in axes[0, 0].patches) == ensemble.n_runs + 3


def test_too_many_inputs_for_pairs_are_refused():
    ensemble = pmc.Ensemble(np.random.default_rng(0).random((30, 21)), np.arange(30.0))
    with pytest.raises(ValueError, match="inputs="):
        pmc.plots.design(ensemble)


def test_runs_are_sorted_along_each_series_under_their_own_data():
    ensemble, observations, _ = problems.curves()
    near, far = pmc.plots.runs(ensemble, observations)[0]
    energy = ensemble.index.coordinates[:8, 0]
    for ax, columns in ((near, np.arange(8)), (far, np.arange(8, 16))):
        curves = np.array(ax.collections[0].get_segments())
        np.testing.assert_allclose(curves[0, :, 0], np.sort(energy))
        np.testing.assert_allclose(curves[..., 1], ensemble.outputs[:, columns[energy.argsort()]])
        entries = np.append(columns, columns + 16)
        expected = np.tile(energy, 2), observations.values[entries], observations.sd[entries]
        np.testing.assert_allclose(observed(ax), expected)
        assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")


def test_bars_come_from_a_covariance_too():
    ensemble, _ = problems.on_index([1.0, 2.0, 3.0])
    observations = pmc.Observations([2.0, 2.5], index=[1.5, 3], cov=[[0.04, 0.01], [0.01, 0.09]])
    np.testing.assert_allclose(observed(pmc.plots.runs(ensemble, observations)[0, 0])[2], [0.2, 0.3])


@pytest.mark.parametrize(
    ("index", "scale"),
    [
        (np.geomspace(0.01, 1, 20), "log"),
        ([1, 2, 5, 10, 20, 50, 100], "log"),
        (np.linspace(0.01, 100, 20), "linear"),
        (np.geomspace(1, 3, 20), "linear"),
        ([0, 1, 10, 100], "linear"),
    ],
)
def test_an_axis_is_logarithmic_if_the_index_is(index, scale):
    assert pmc.plots.runs(problems.on_index(index)[0])[0, 0].get_xscale() == scale


def test_dates_and_durations_are_placed_and_labelled():
    months = pd.date_range("2020-01-01", periods=12, freq="MS", name="month")
    axes = pmc.plots.runs(*problems.on_index(months))
    np.testing.assert_allclose(observed(axes[0, 0])[0], dates.date2num(months[::3]))
    assert {"month", "Jul"} <= texts(axes).keys()
    axes = pmc.plots.runs(*problems.on_index(pd.to_timedelta([12, 24, 36, 48], "h").rename("age")))
    np.testing.assert_allclose(observed(axes[0, 0])[0], [0.5, 2])
    assert axes[0, 0].get_xlabel() == "age (days)"


def test_labelled_outputs_share_a_panel_only_if_their_sizes_are_alike():
    labels = ["a", "b", "c", "d"]
    (ax,) = visible(pmc.plots.runs(*problems.on_index(labels)))
    assert [label.get_text() for label in ax.get_xticklabels()] == labels
    np.testing.assert_allclose(observed(ax)[0], [0, 3])
    axes = pmc.plots.runs(*problems.on_index(labels, sizes=np.array([1, 1, 1e3, 1])))
    assert [ax.get_title() for ax in visible(axes)] == labels


def test_a_scalar_output_is_drawn_against_each_input():
    ensemble, observations = problems.scalar()
    control, parameter = pmc.plots.runs(ensemble, observations)[0]
    np.testing.assert_allclose(parameter.lines[0].get_data(), [ensemble.design.slope, ensemble.outputs[:, 0]])
    np.testing.assert_allclose(observed(control)[:2], [observations.controls.x, observations.values])


def test_a_map_has_each_value_at_its_coordinates():
    index = problems.grid("lon", "lat").sample(frac=1, random_state=0, ignore_index=True)
    ensemble, _ = problems.on_index(index)
    expected = index.assign(mean=ensemble.outputs.mean(axis=0)).pivot(index="lat", columns="lon")
    ax = pmc.plots.runs(ensemble)[0, 0]
    np.testing.assert_allclose(ax.collections[0].get_array(), expected)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("lon", "lat")


def test_many_series_are_cut_short_with_a_warning():
    index = pd.DataFrame({"well": np.repeat([f"w{count}" for count in range(14)], 2), "day": [0, 1] * 14})
    ensemble, _ = problems.on_index(index)
    with pytest.warns(UserWarning, match="first 12 of 14 series"):
        assert len(visible(pmc.plots.runs(ensemble))) == 12
    assert pmc.plots.runs(ensemble, series="w13")[0, 0].get_title() == "w13"
