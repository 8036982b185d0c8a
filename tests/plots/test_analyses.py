"""The emulator's and the analyses' plots, against what is known of a linear simulator."""

import numpy as np
import pytest
import xarray as xr

import pymc_calib as pmc
from tests.plots import problems

PHASE = np.linspace(0, 3, 10)


@pytest.fixture(scope="module")
def emulator():
    """Of 2 + a sin(phase) + b cos(phase)."""
    return pmc.Emulator.fit(problems.on_index(PHASE)[0], n_components=2)


@pytest.fixture(scope="module")
def indices(emulator):
    return pmc.sensitivity(emulator, draws=4, n_points=1024, random_seed=0)


def test_the_basis_is_the_principal_components(emulator):
    outputs = emulator.ensemble.outputs
    _, singular, directions = np.linalg.svd(outputs - outputs.mean(axis=0))
    shapes, left_out = pmc.plots.basis(emulator)[0]
    first = directions[0] / directions[0, np.abs(directions[0]).argmax()]
    np.testing.assert_allclose(shapes.lines[1].get_data(), [PHASE, first], atol=1e-9)
    np.testing.assert_allclose(
        left_out.lines[0].get_ydata(), [1, singular[1] ** 2 / (singular**2).sum(), np.nan]
    )


def test_rho_is_the_posteriors(several):
    ax = pmc.plots.rho(several, name="scalar")[0, 0]
    draws = several.posterior["scalar::calib_rho"].values.reshape(-1, 2)
    np.testing.assert_allclose(ax.lines[0].get_xdata(), np.median(draws, axis=0))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x", "slope"]


def test_sobol_indices_are_drawn_by_input_and_by_output(indices):
    bars, _, by_output = pmc.plots.sensitivity(indices)[0]
    shares = [np.mean(np.sin(PHASE) ** 2), np.mean(np.cos(PHASE) ** 2)]
    np.testing.assert_allclose([bar.get_width() for bar in bars.patches], 2 * shares, atol=0.02)
    np.testing.assert_allclose(by_output.lines[0].get_ydata(), np.sin(PHASE) ** 2, atol=0.02)


def test_main_effects_are_drawn_by_level_or_against_the_input(indices):
    ax = pmc.plots.main_effects(indices, inputs="b")[0, 0]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), np.cos(PHASE) / 2, atol=0.01)
    a, curve = pmc.plots.main_effects(indices.isel(output=[3]))[0, 0].lines[0].get_data()
    np.testing.assert_allclose(curve, 2 + a * np.sin(1) + np.cos(1) / 2, atol=0.01)
    with pytest.raises(ValueError, match="Select with a list"):
        pmc.plots.main_effects(indices.isel(output=3))


@pytest.mark.filterwarnings("ignore:coordinate .* has a space")
def test_validation_is_drawn_from_a_saved_result(curves, tmp_path):
    pmc.validate(curves).to_netcdf(tmp_path / "validation.nc")
    result = xr.load_dataset(tmp_path / "validation.nc")
    axes = pmc.plots.validation(result, series="far")
    far = result.isel(output=result.detector == "far").sortby("E_$keV$")
    np.testing.assert_allclose(axes[0, 1].lines[0].get_ydata(), np.sort(far.standardised, axis=None))
    np.testing.assert_allclose(axes[1, 0].lines[1].get_ydata(), far.rmse)
    np.testing.assert_allclose(axes[1, 1].lines[0].get_ydata(), far.coverage)
    assert axes[1, 0].get_xlabel() == "E/$keV$"


def test_implausibility_is_low_only_where_the_data_allow(emulator):
    # At phase 0 the output is 2 + b, so only b from 0.14 to 0.26 is left.
    match = pmc.history_match(emulator, pmc.Observations([2.2], index=[0], sd=0.02), random_seed=0)
    mesh = pmc.plots.implausibility(match)[1, 0].collections[0]
    edges = mesh.get_coordinates()[:, 0, 1]
    is_left, inside = mesh.get_array() < 3, (edges[:-1] >= 0.14) & (edges[1:] <= 0.26)
    assert inside.any()
    assert is_left[inside].all()
    assert not is_left[(edges[1:] < 0.135) | (edges[:-1] > 0.265)].any()


def test_implausibility_is_drawn_when_nothing_is_left(emulator):
    with pytest.warns(UserWarning, match="ruled out"):
        match = pmc.history_match(emulator, pmc.Observations([9], index=[0], sd=0.02), n_points=256)
    assert pmc.plots.implausibility(match)[1, 0].collections[0].get_array().min() > 3


def test_a_category_that_is_ruled_out_keeps_its_label():
    design = {"x": np.linspace(0, 1, 30), "metal": ["iron", "lead", "tin"] * 10}
    ensemble = pmc.Ensemble(design, design["x"] + np.tile([0, 3, 6], 10), categorical=["metal"])
    match = pmc.history_match(pmc.Emulator.fit(ensemble), pmc.Observations([3.5], sd=0.05), n_points=256)
    ticks = pmc.plots.implausibility(match)[1, 0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["iron", "lead", "tin"]


def test_the_variance_split_is_the_reports(several):
    report = pmc.check(several, name="scalar")
    overall, each = pmc.plots.variance_split(report)[0]
    variance = report.observations.variance
    np.testing.assert_allclose(report.variance_share, (variance / variance.sum("source")).mean("output"))
    for ax, shares in ((overall, report.variance_share), (each, variance / variance.sum("source"))):
        heights = [band.get_data().values - band.get_data().baseline for band in ax.patches]
        np.testing.assert_allclose(np.squeeze(heights), shares, atol=1e-12)


def test_the_far_tails_of_a_peak_do_not_rule_its_validation():
    x, design = np.linspace(0, 1, 41), pmc.latin_hypercube({"shift": (0.48, 0.52)}, 15, random_seed=0)
    peaks = np.exp(-(((x - design.to_numpy()) / 0.05) ** 2))
    emulator = pmc.Emulator.fit(pmc.Ensemble(design, peaks, index=x), kernel="squared_exponential")
    axes = pmc.plots.validation(pmc.validate(emulator))
    simulated, emulated = axes[0, 0].lines[0].get_data()
    assert np.abs(simulated - emulated).max() < 0.5
    assert axes[1, 0].get_ylim()[0] > 1e-20
