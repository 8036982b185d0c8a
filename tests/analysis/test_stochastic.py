"""`check`, `predict` and the plots, for the likelihoods of a stochastic simulator."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_calib as pmc
from tests.steps.abc.problems import posterior_of, vectorized

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

LABELS, DATA = ["near $a$", "far"], np.array([1.4, 0.6])
TWICE = vectorized(lambda theta, z: theta + z, 2)
KINDS = {
    "synthetic": (pmc.SyntheticLikelihood, {"n_simulations": 20}, pmc.HamiltonianABC),
    "kernel": (pmc.KernelLikelihood, {"epsilon": 1.0, "n_simulations": 2}, pmc.ABCMetropolis),
    "learned": (pmc.LearnedLikelihood, {"n_calls": 2000, "random_seed": 0, "progressbar": False}, None),
}


def warnings_of(report):
    return {finding.kind for finding in report.findings if finding.is_warning} - {"convergence"}


@pytest.fixture(scope="module", params=KINDS)
def result(request, tmp_path_factory):
    likelihood, options, step = KINDS[request.param]
    with pm.Model(coords={"place": LABELS}) as model:
        likelihood("y", TWICE, 2 * pm.Normal("half", 0, 0.5), observed=DATA, dims="place", **options)
        draws = 4000 if request.param == "kernel" else 600
        fresh = posterior_of(model, step and step(), draws=draws, tune=150)
    fresh.to_netcdf(path := tmp_path_factory.mktemp("result") / "result.nc")
    with xr.open_datatree(path) as reopened:
        return fresh, reopened.load(), options.get("epsilon", 0.0)


def test_predictions_follow_the_closed_form_and_make_no_call(result):
    fresh, reopened, epsilon = result
    before = TWICE.calls
    predicted = pmc.predict(fresh, random_seed=0)
    xr.testing.assert_identical(predicted, pmc.predict(reopened, random_seed=0))
    assert TWICE.calls == before
    variance = 1 / (1 + 2 / (1 + epsilon**2))
    mean = variance * DATA.sum() / (1 + epsilon**2)
    assert predicted["output"].values.tolist() == LABELS
    np.testing.assert_array_equal(predicted["observed"], DATA)
    np.testing.assert_allclose(predicted["simulator"].mean(("chain", "draw")), mean, atol=0.2)
    # The runs that a chain keeps are nearer to the data than this.
    noise = predicted["simulator"] - 2 * fresh.posterior["half"]
    assert noise.std() == pytest.approx(1, abs=0.08)
    assert predicted["observation"].std() == pytest.approx(np.sqrt(1 + variance + epsilon**2), rel=0.1)


def test_the_simulator_gives_raw_runs_at_the_draws(result):
    few = result[1].isel(draw=slice(5))
    raw = pmc.predict(few, simulator=vectorized(lambda theta, z: theta + 0 * z, 2))["raw"]
    np.testing.assert_allclose(raw[..., 0], 2 * few.posterior["half"])
    with pytest.raises(ValueError, match="has shape"):
        pmc.predict(few, simulator=vectorized(lambda theta, z: z, 3))
    with pytest.raises(TypeError, match="stochastic=True"):
        pmc.predict(few, simulator=np.sin)
    with pytest.raises(ValueError, match="index= applies to a calibration_model"):
        pmc.predict(few, index=[0])


def test_a_sound_fit_passes_its_check(result):
    fresh, reopened, epsilon = result
    report = pmc.check(reopened)
    assert repr(report) == repr(pmc.check(fresh))
    assert "near $a$" in report._repr_html_()
    assert not warnings_of(report)
    assert report.likelihood["reach"] > 0.3
    table = report.observations
    assert ((table["lower"] < DATA) & (table["upper"] > DATA)).all()
    assert ("tolerance" in [finding.kind for finding in report.findings]) == bool(epsilon)
    assert pmc.check(reopened.isel(chain=0)).likelihood["reach"] > 0.3


def test_the_plots_show_the_data(result):
    reopened, before = result[1], plt.get_fignums()
    axes = pmc.plots.prediction(reopened, figure=Figure())
    assert [ax.get_title() for ax in axes.flat[:2]] == LABELS
    assert [ax.lines[0].get_xdata()[0] for ax in axes.flat[:2]] == DATA.tolist()
    assert axes.flat[2].has_data()
    assert pmc.plots.prediction(reopened, series="far", figure=Figure()).shape == (1, 2)
    assert pmc.plots.corner(reopened, figure=Figure()).shape == (1, 1)
    assert pmc.plots.variance_split(pmc.check(reopened), figure=Figure()).shape == (1, 2)
    assert plt.get_fignums() == before


def test_a_misfit_is_named_among_several_likelihoods_from_pm_sample(tmp_path):
    many, data = vectorized(lambda theta, z: theta + z, 20), np.where(np.arange(20) == 7, 9.0, 0.0)
    with pm.Model():
        theta = pm.Normal("theta")
        pmc.SyntheticLikelihood("many", many, theta, observed=data, covariance="diagonal", epsilon=0.5)
        summary = lambda run: pd.Series({"sum": run.sum()})  # noqa: E731
        pmc.KernelLikelihood("few", TWICE, theta, observed=DATA, epsilon=1, summary=summary, n_simulations=2)
        options = {"chains": 1, "random_seed": 0, "progressbar": False, "compute_convergence_checks": False}
        idata = pm.sample(200, tune=0, step=pmc.HamiltonianABC(), **options)
    idata.to_netcdf(tmp_path / "result.nc")
    with pytest.raises(ValueError, match=r"several likelihoods.*'many'"):
        pmc.check(idata)
    (misfit,) = [own for own in pmc.check(idata, name="many").findings if own.kind == "out_of_reach"]
    assert misfit.subjects == (7,)
    assert pmc.predict(idata, name="few")["observed"].to_series().to_dict() == {"sum": 2.0}
    assert pmc.plots.prediction(idata, name="many", figure=Figure()).shape == (1, 3)


def test_data_that_were_replaced_are_the_ones_checked():
    with pm.Model() as model:
        pmc.KernelLikelihood("y", TWICE, pm.Normal("theta"), observed=DATA, epsilon=1)
    idata = posterior_of(pm.observe(model, {"y": -DATA}), draws=5, tune=0)
    np.testing.assert_array_equal(pmc.predict(idata)["observed"], -DATA)
