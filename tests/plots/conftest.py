import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_calib as pmc
from tests.plots import problems


@pytest.fixture(autouse=True)
def _without_a_screen():
    plt.switch_backend("agg")
    plt.close("all")
    yield
    plt.close("all")


def _sampled_and_reopened(model, folder):
    idata = pmc.sample(model, draws=60, tune=60, chains=2, cores=1, random_seed=0, progressbar=False)
    idata.to_netcdf(folder / "result.nc")
    return xr.load_datatree(folder / "result.nc")


@pytest.fixture(scope="package")
def curves(tmp_path_factory):
    """The calibration of ``problems.curves``, with one parameter that differs by experiment."""
    ensemble, observations, _ = problems.curves()
    with warnings.catch_warnings(action="ignore"):
        model = pmc.calibration_model(
            ensemble,
            observations,
            kernel="squared_exponential",
            n_components=3,
            discrepancy=pmc.Discrepancy.linear(),
            parameters={problems.DRAW: pm.Normal.dist(0.5, 0.1, shape=2)},
            hyperparameters="mode",
        )
        return _sampled_and_reopened(model, tmp_path_factory.mktemp("curves"))


@pytest.fixture(scope="package")
def several(tmp_path_factory):
    """One result that holds the calibrations "scalar", "map", "dates" and "labels"."""
    dates = pd.date_range("2020-01-01", periods=12, freq="MS", name="month")
    labels = problems.on_index(["mass in $", "_share", "$ per $", "count"], sizes=np.array([1e6, 0.01, 1, 1]))
    options = {"hyperparameters": "mode"}
    with warnings.catch_warnings(action="ignore"), pm.Model() as model:
        pmc.calibration_model(
            *problems.scalar(),
            discrepancy=pmc.Discrepancy.constant(),
            kernel="squared_exponential",
            name="scalar",
        )
        pmc.calibration_model(*problems.on_index(problems.grid("lon", "lat")), name="map", **options)
        pmc.calibration_model(*problems.on_index(dates), parameters={"b": 0.5}, name="dates", **options)
        pmc.calibration_model(*labels, name="labels", **options)
        return _sampled_and_reopened(model, tmp_path_factory.mktemp("several"))


def pytest_collection_modifyitems(items):
    """Sampling these two results takes far longer than drawing them."""
    for item in items:
        if item.path.parent.name == "plots" and {"curves", "several"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
