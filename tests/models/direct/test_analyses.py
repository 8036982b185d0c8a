"""The analyses and plots of a calibration that called its simulator, fresh or reopened."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import pymc_calib as pmc
from tests.models.direct.helpers import BOUNDS, Noted, X, decay, measured, stored_at
from tests.problems import sample_quietly

GRID = np.append(X, [2.5, 3.0])


def dosed(theta):
    return theta[2] * decay(theta, GRID)


@pytest.fixture(scope="module")
def reopened():
    """Two doses, each seen at times of its own."""
    rng, dose = np.random.default_rng(0), np.repeat([1.0, 2.0], 6)
    observations = pmc.Observations(
        rng.normal(dose * decay([1.2, 0.8]), 0.02), index=X, sd=0.02, controls={"dose": dose}
    )
    model = pmc.calibration_model(dosed, observations, bounds=BOUNDS | {"dose": (0.5, 3)}, index=GRID)
    return stored_at(model, a=rng.normal(1.2, 0.01, 20), b=rng.normal(0.8, 0.01, 20))


@pytest.fixture(autouse=True)
def _without_a_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_the_stored_outputs_serve_at_the_observed_entries(reopened):
    report = pmc.check(reopened)
    assert {finding.kind for finding in report.findings} == {"convergence"}
    assert report.variance_share.sel(source="noise") == 1
    stored = reopened["posterior"]["calib_outputs"].values
    np.testing.assert_allclose(pmc.predict(reopened)["simulator"], stored)
    some = pmc.predict(reopened, controls={"dose": [2.0]}, index=X[[9, 7]])["simulator"]
    np.testing.assert_allclose(some[:, :, 0], stored[..., [9, 7]])
    lines = [
        own.get_xdata() for own in pmc.plots.prediction(reopened)[0, 0].lines if own.get_linestyle() == "-"
    ]
    np.testing.assert_array_equal(lines, X.reshape(2, 6))


@pytest.mark.slow
def test_elsewhere_it_takes_the_simulator_once_for_each_draw(reopened):
    for needs_it in (lambda: pmc.predict(reopened, index=[3.0]), lambda: pmc.sensitivity(reopened)):
        with pytest.raises(ValueError, match="as simulator="):
            needs_it()
    function, posterior = Noted(dosed), reopened["posterior"]
    draws = pmc.predict(reopened, controls={"dose": [3.5]}, index=[3.0], simulator=function)
    np.testing.assert_allclose(
        draws["reality"][:, :, 0, 0], 3.5 * posterior["a"] * np.exp(-3 * posterior["b"])
    )
    assert len(function.thetas) == 20 + 3 * 2
    later = pmc.Observations(1.5 * decay([1.2, 0.8], GRID[-2:]), index=GRID[-2:], controls={"dose": 1.5})
    assert pmc.check(reopened, observations=later, simulator=dosed).held_out["coverage"] == 1
    axes = pmc.plots.prediction(reopened, observations=later, simulator=dosed)
    assert max(max(own.get_xdata()) for own in axes[0, 0].lines) == 3


def test_another_simulator_is_refused(reopened):
    for analysis in (pmc.predict, pmc.check, pmc.log_likelihood, pmc.sensitivity, pmc.plots.prediction):
        with pytest.raises(ValueError, match="not the simulator that was calibrated"):
            analysis(reopened, simulator=lambda theta: 1.0001 * dosed(theta))


def test_outputs_that_were_left_out_of_the_result_are_made_again(reopened):
    lacking = reopened.copy()
    lacking["posterior"] = xr.DataTree(reopened["posterior"].to_dataset().drop_vars("calib_outputs"))
    again = pmc.log_likelihood(lacking, simulator=dosed)["log_likelihood"]
    xr.testing.assert_allclose(
        again.to_dataset(), pmc.log_likelihood(reopened)["log_likelihood"].to_dataset()
    )


@pytest.mark.parametrize(
    "analysis", [pmc.validate, pmc.Emulator, pmc.plots.design, pmc.plots.rho, pmc.plots.basis]
)
def test_what_needs_an_emulator_says_so(reopened, analysis):
    with pytest.raises((ValueError, NotImplementedError), match="calls the simulator itself"):
        analysis(reopened)


def test_its_result_cannot_stand_in_for_the_simulator(reopened):
    with pytest.raises(ValueError, match="Pass the simulator in its place"):
        pmc.calibration_model(reopened, measured())


def test_observations_in_other_units_are_out_of_reach():
    observations = pmc.Observations(1000 * measured().values, index=X, sd=0.02)
    model = pmc.calibration_model(decay, observations, bounds=BOUNDS, discrepancy=None)
    assert not pmc.check(stored_at(model, a=[1.99] * 4, b=[0.01] * 4)).observations["reachable"].any()


@pytest.mark.parametrize("n_outputs", [1, 400])
def test_sensitivity_has_the_closed_form(n_outputs):
    def additive(theta):
        return np.full(n_outputs, theta[0] + 2 * theta[1])

    observations = pmc.Observations(np.full(n_outputs, 3.0), sd=0.1)
    model = pmc.calibration_model(additive, observations, bounds=BOUNDS, discrepancy=None)
    indices = pmc.sensitivity(stored_at(model, a=[1.0]), simulator=additive, draws=2, random_seed=0)
    np.testing.assert_allclose(indices["first_order"].mean("draw"), [0.1, 0.9], atol=0.01)
    np.testing.assert_allclose(indices["main_effect"][0, [0, -1], 0], [3, 5], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [None, lambda p: p["a"] + p["b"] < 4.5])
def test_sensitivity_leaves_out_failed_calls(constraint):
    def fails(theta):
        return np.nan if theta[0] > 1.8 else theta[1]

    model = pmc.calibration_model(
        fails, pmc.Observations([1.0], sd=0.1), bounds=BOUNDS, constraint=constraint
    )
    with pytest.warns(UserWarning, match="The simulator failed at"):
        indices = pmc.sensitivity(stored_at(model, a=[1.0]), simulator=fails, draws=2, random_seed=0)
    np.testing.assert_allclose(indices["total"].mean("draw"), [0, 1], atol=0.06)


@pytest.mark.slow
def test_the_posterior_is_that_of_quadrature_and_only_a_fresh_result_finds_its_simulator(tmp_path):
    observations, options = (
        measured(),
        {"bounds": BOUNDS, "index": GRID, "priors": pmc.Priors(noise_precision=1.0)},
    )
    model = pmc.calibration_model(lambda theta: decay(theta, GRID), observations, **options)
    idata = sample_quietly(model, draws=2000, checkpoint=tmp_path / "run")
    grid = np.stack(np.meshgrid(np.linspace(1.1, 1.3, 101), np.linspace(0.7, 0.9, 101))).reshape(2, -1)
    weights = np.exp(-0.5 * ((decay(grid[..., None]) - observations.values) ** 2).sum(axis=1) / 0.02**2)
    mean, sd = np.average(grid, 1, weights), np.sqrt(np.cov(grid, aweights=weights, ddof=0).diagonal())
    table = pmc.check(idata).parameters
    # Four standard errors of 400 effective draws.
    assert (np.abs(table["mean"] - mean) < 0.2 * sd).all()
    np.testing.assert_allclose(table["sd"], sd, rtol=0.15)

    few = idata.isel(draw=slice(5))
    expected = few["posterior"]["a"] * np.exp(-3 * few["posterior"]["b"])
    np.testing.assert_allclose(pmc.predict(few, index=[3.0])["simulator"][:, :, 0, 0], expected)
    left = pmc.history_match(idata, n_points=256, draws=50, random_seed=0)["not_ruled_out"]
    assert ((left.min("draw") < mean) & (mean < left.max("draw"))).all()
    few.to_netcdf(tmp_path / "result.nc")
    with pytest.raises(ValueError, match="as simulator="):
        pmc.predict(xr.load_datatree(tmp_path / "result.nc"), index=[3.0])

    again = pmc.calibration_model(lambda theta: decay(theta, GRID), observations, **options)
    longer = sample_quietly(again, draws=2005, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(longer["posterior"]["a"][:, :2000], idata["posterior"]["a"])
