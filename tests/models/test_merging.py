"""Merged experiments against the exact model of them all."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from pymc_calib.models.likelihood import likelihood_terms
from tests.problems import sample_quietly

pytestmark = pytest.mark.slow

BOUNDS, TIMES = {"load": (0, 1), "rate": (0.5, 2.5), "size": (0.5, 1.5)}, np.linspace(0, 2, 5)
RATE, SIZE, SD = 1.3, 0.9, 0.05


def swing(load, rate, size):
    return size * np.sin(rate * TIMES + 2 * load) + load


@cache
def emulator():
    design = pmc.latin_hypercube(BOUNDS, 30, random_seed=0)
    outputs = swing(*design.to_numpy().T[..., None])
    return pmc.Emulator.fit(pmc.Ensemble(design, outputs, bounds=BOUNDS, index=TIMES))


def measured(count, bias=0.0):
    rng = np.random.default_rng(count)
    loads = rng.random((count, 1))
    truth = swing(loads, RATE, SIZE) + bias * np.cos(9 * loads)
    where = {"index": np.tile(TIMES, count), "controls": {"load": loads.repeat(len(TIMES))}}
    return pmc.Observations(rng.normal(truth, SD).ravel(), sd=SD, **where), truth.ravel()


def likelihood_of(observations, **options):
    (node,) = likelihood_terms(pmc.calibration_model(emulator(), observations, **options)).values()
    return node.op.likelihood


def moments_on_a_grid(likelihood):
    """Return the mean and sd of the rate and the size in the unit cube, by quadrature."""
    grid = np.stack(np.meshgrid(*(own + np.linspace(-0.04, 0.04, 25) for own in (0.4, 0.4))), -1).reshape(
        -1, 1, 2
    )
    controls = likelihood.observed.aligned.unit_controls
    points = np.dstack([np.tile(controls, (len(grid), 1, 1)), grid.repeat(len(controls), axis=1)])
    packed = np.column_stack([points.reshape(len(grid), -1), np.zeros((len(grid), 2)), np.ones(len(grid))])
    logp = likelihood.observed_logp(likelihood.forward, packed)
    weights = np.exp(logp - logp.max())
    return np.average(grid[:, 0], 0, weights), np.cov(
        grid[:, 0].T, aweights=weights, ddof=0
    ).diagonal() ** 0.5


def test_the_posterior_is_that_of_all_the_experiments():
    observations, _ = measured(120)
    merged = likelihood_of(observations, discrepancy=None)
    with patch("pymc_calib.models.builders.merging_for", return_value=None):
        exact = likelihood_of(observations, discrepancy=None)
    assert merged.observed.n_experiments <= 48 < exact.observed.n_experiments
    (mean, sd), (exact_mean, exact_sd) = map(moments_on_a_grid, (merged, exact))
    assert (np.abs(mean - exact_mean) < 0.1 * exact_sd).all()
    np.testing.assert_allclose(sd, exact_sd, rtol=0.1)


def test_experiments_that_differ_in_more_than_their_controls_stay_apart():
    observations, _ = measured(90)
    for options in (
        {"parameters": {"size": pm.Uniform.dist(0.5, 1.5, shape=90)}, "discrepancy": None},
        {"parameters": {"size": dict.fromkeys(observations.experiment_labels, SIZE)}, "discrepancy": None},
        {"discrepancy": pmc.Discrepancy.constant()},
        {"discrepancy": pmc.Discrepancy.process()},
    ):
        assert likelihood_of(observations, **options).observed.n_experiments == 90


def test_experiments_stay_apart_if_the_data_ask_for_a_process():
    observed = likelihood_of(measured(90, bias=0.15)[0]).observed
    assert observed.form.process
    assert observed.n_experiments == 90


def test_a_saved_result_predicts_each_experiment_at_its_own_controls(tmp_path):
    observations, truth = measured(100)
    model = pmc.calibration_model(emulator(), observations)
    sample_quietly(model, chains=1, tune=20, draws=40).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    assert read_fit(idata).calibration.merging
    reality = pmc.predict(idata, random_seed=0)["reality"].mean(["chain", "draw"])
    assert np.sqrt(np.mean((reality - truth) ** 2)) < SD / 5
    np.testing.assert_allclose(reality["load"], observations.controls["load"])
    new = pmc.predict(idata, controls={"load": [0.5]}, random_seed=0)["reality"].mean(["chain", "draw"])
    np.testing.assert_allclose(new[0], swing(0.5, RATE, SIZE), atol=SD / 2)
    densities = pmc.log_likelihood(idata)["log_likelihood"]["calib_observations"]
    assert float(densities.mean()) == pytest.approx(-np.log(SD * np.sqrt(2 * np.pi * np.e)), abs=0.15)
    assert not {own.kind for own in pmc.check(idata).findings} & {"out_of_reach", "misfit"}
