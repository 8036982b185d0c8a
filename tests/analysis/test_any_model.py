"""``check`` and ``plots.corner`` on the results of models that were written by hand."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pymc_calib as pmc
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE


@pytest.fixture
def idata():
    plt.switch_backend("agg")
    rng = np.random.default_rng(0)
    posterior = {
        "level": rng.normal(3, 0.5, (4, 500)),
        "rate": rng.lognormal(0, [0.1, 2], (4, 500, 2)),
        "count": rng.binomial(3, 0.5, (4, 500)) + 5,
        "curve": rng.normal(size=(4, 500, 200)),
    }
    yield az.from_dict({"posterior": posterior}, coords={"site": ["north", "south"]}, dims={"rate": ["site"]})
    plt.close("all")


def test_check_gives_the_diagnostics_that_arviz_does(idata):
    report = pmc.check(idata)
    table = report.parameters.to_dataframe()
    assert list(table.index) == ["level", "rate[north]", "rate[south]", "count"]
    assert table.loc["level", "r_hat"] == pytest.approx(float(az.rhat(idata, var_names="level")["level"]))
    assert table.loc["level", "ess"] == pytest.approx(
        float(az.ess(idata, var_names="level")["level"]), rel=0.02
    )
    assert report.ok
    assert "convergence: no warnings" in repr(report)
    assert "rate[north]" in report._repr_html_()


def test_check_warns_of_chains_that_disagree(idata):
    idata["posterior"]["level"][0] += 1
    assert {finding.kind for finding in pmc.check(idata).findings} == {"convergence"}
    assert not pmc.check(idata.isel(chain=0, draw=slice(3))).ok


def test_free_variables_are_the_parameters_where_they_are_marked(idata):
    idata["posterior"]["rate"].attrs[FREE_VARIABLE_ATTRIBUTE] = 1
    assert list(pmc.check(idata).parameters["parameter"]) == ["rate[north]", "rate[south]"]


def test_corner_draws_each_entry_on_an_axis_that_suits_it(idata):
    axes = pmc.plots.corner(idata, truth={"rate": pd.Series({"south": 2.0, "north": 1.1}), "count": 6})
    assert [ax.get_xlabel() for ax in axes[-1]] == ["level", "rate[north]", "rate[south]", "count"]
    assert [ax.get_xscale() for ax in axes[-1]] == ["linear", "linear", "log", "linear"]
    assert [axes[at, at].lines[-1].get_xdata()[0] for at in (1, 2, 3)] == [1.1, 2.0, 1]
    assert [own.get_text() for own in axes[-1, -1].get_xticklabels()] == list("5678")
    assert pmc.plots.corner(idata, parameters=["curve[3]", "level"])[1, 0].get_xlabel() == "curve[3]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda idata: pmc.plots.corner(idata, parameters="curve"), "too many"),
        (lambda idata: pmc.plots.corner(idata, parameters="rate[west]"), r"rate\[north\]"),
        (lambda idata: pmc.plots.corner(idata, truth={"rate": [1, 2, 3]}), "3 values"),
        (lambda idata: pmc.check(idata, observations=pmc.Observations([1.0])), "Only a calibration_model"),
        (lambda idata: pmc.plots.variance_split(pmc.check(idata)), "another model's"),
        (pmc.predict, "sample_posterior_predictive"),
    ],
)
def test_what_needs_a_calibration_is_refused(idata, call, message):
    with pytest.raises(ValueError, match=message):
        call(idata)
