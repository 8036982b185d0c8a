"""Condensed experiments against the exact model of them all."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_calib as pmc
from pymc_calib.analysis.latents import residuals_by_chunk
from pymc_calib.analysis.outcomes import Targets, draw_outcomes
from pymc_calib.forward.readout import Readout
from pymc_calib.models.fit import read_fit
from pymc_calib.models.likelihood import likelihood_terms
from tests.benchmarks.experiments import SD, Shape, against_dense, emulator, measured
from tests.problems import sample_quietly

pytestmark = pytest.mark.slow

COUNT, LENGTH = 70, 6
SHAPES = {
    "process": Shape(kind="rough", own_index=True, runs=20),
    "growth": Shape(bias=0.0, growth=True, runs=20, discrepancy=None),
    "shapes": Shape(runs=20, discrepancy=pmc.Discrepancy.kernels(3)),
}


@cache
def calibrated(name):
    shape = SHAPES[name]
    model = pmc.calibration_model(
        emulator(1, shape.runs), measured(shape, COUNT, LENGTH)[0], discrepancy=shape.discrepancy
    )
    return model, sample_quietly(model, chains=1, tune=50, draws=200)


def likelihood_of(observations, **options):
    (node,) = likelihood_terms(pmc.calibration_model(emulator(1, 20), observations, **options)).values()
    return node.op.likelihood


@pytest.mark.parametrize("name", SHAPES)
def test_the_posterior_is_that_of_a_dense_normal(name):
    model, idata = calibrated(name)
    observed = read_fit(idata).calibration
    assert observed.condensed_rank
    assert (observed.form.process, observed.form.growth) == (name == "process", name == "growth")
    shift, ratios, _ = against_dense(model, idata)
    assert shift < 0.1
    assert_allclose(ratios, 1, atol=0.1)


@pytest.mark.parametrize("name", SHAPES)
def test_residuals_and_predictions_are_those_of_the_experiments_apart(name):
    fit, n_draws = read_fit(calibrated(name)[1]), 300
    fit = replace(fit, posterior=fit.posterior.isel(draw=[0] * n_draws))
    apart = replace(fit, observed=replace(fit.calibration, condensed_rank=0))
    (found, sources), (exact, exact_sources) = (next(residuals_by_chunk(own)) for own in (fit, apart))
    assert np.std(found.log_density[0] - exact.log_density[0]) < 0.05
    assert np.std(found.noise[0] - exact.noise[0]) < 0.05 * exact.noise[0].std()
    assert_allclose(sources[:, 0], exact_sources[:, 0], rtol=0.01)
    # One observed experiment, and a new one.
    targets = Targets(Readout(fit.forward), np.array([3, COUNT]), np.array([[0.5]]), is_paired=False)
    draws = [draw_outcomes(own, targets, np.random.default_rng(0)) for own in (fit, apart)]
    for found, exact in zip(
        *((simulator[0], (simulator + bias)[0]) for simulator, bias in draws), strict=True
    ):
        assert (
            np.abs(found.mean(axis=0) - exact.mean(axis=0)) < 5 * exact.std(axis=0) / np.sqrt(n_draws / 2)
        ).all()
        assert np.median(found.std(axis=0) / exact.std(axis=0)) == pytest.approx(1, abs=0.15)


def test_a_bias_of_each_experiments_own_is_found():
    assert likelihood_of(measured(Shape(kind="offsets", bias=1.0), COUNT, LENGTH)[0]).observed.form.process


def test_a_basis_that_moves_and_a_second_calibration():
    bounds, times = {"load": (0, 1), "rate": (0.5, 3.0)}, np.linspace(0.2, 2, LENGTH)
    design, rng = pmc.latin_hypercube(bounds, 20, random_seed=0), np.random.default_rng(0)

    def grown(load, rate):
        return np.exp(rate * times + load)

    runs = pmc.Ensemble(design, grown(*design.to_numpy().T[..., None]), bounds=bounds, index=times)
    fitted, loads = pmc.Emulator.fit(runs), rng.random((2, 150, 1))
    first, second = (
        pmc.Observations(
            rng.normal(grown(own, 1.2), 0.3).ravel(),
            sd=sd,
            index=np.tile(times, 150),
            controls={"load": own.repeat(LENGTH)},
        )
        for own, sd in zip(loads, (0.3, None), strict=True)
    )
    idata = sample_quietly(
        pmc.calibration_model(fitted, first, discrepancy=None), chains=1, tune=20, draws=50
    )
    fit, rate = read_fit(idata), idata.posterior["rate"]
    assert fit.calibration.condensed_rank
    assert not fit.forward.has_fixed_basis
    assert abs(rate.mean() - 1.2) < 4 * rate.std() < 0.01
    reality = pmc.predict(idata, controls={"load": [0.5]}, random_seed=0)["reality"]
    assert_allclose(reality.mean(["chain", "draw"])[0], grown(0.5, 1.2), rtol=0.01)
    model = pmc.calibration_model(fitted, second, discrepancy=None, parameters=idata)
    assert all(node.op.likelihood.observed.condensed_rank for node in likelihood_terms(model).values())
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))


def test_a_saved_result_predicts_and_is_checked(tmp_path):
    calibrated("process")[1].to_netcdf(tmp_path / "fit.nc")
    idata, truth = xr.load_datatree(tmp_path / "fit.nc"), measured(SHAPES["process"], COUNT, LENGTH)[1]
    reality = pmc.predict(idata, random_seed=0)["reality"][0]
    assert np.mean(np.abs(reality.mean("draw") - truth) < 2 * reality.std("draw")) > 0.85
    assert np.std(reality.mean("draw") - truth) < SD
    kinds = {own.kind for own in pmc.check(idata).findings}
    assert "discrepancy" in kinds
    assert not kinds & {"out_of_reach", "misfit"}


@pytest.mark.parametrize("errors", ["student", "cov"])
def test_other_errors_give_the_posterior_of_the_experiments_apart(errors):
    observations = measured(Shape(bias=0.0, nu=4.0 if errors == "student" else None), COUNT, LENGTH)[0]
    if errors == "cov":
        shared = np.eye(COUNT * LENGTH) + 0.3 * np.kron(np.eye(COUNT), np.ones((LENGTH, LENGTH))) + 0.1
        where = {"index": observations.index, "controls": observations.controls}
        observations = pmc.Observations(observations.values, cov=SD**2 * shared, **where)
    condensed = likelihood_of(observations, discrepancy=None)
    with patch("pymc_calib.models.assembly.suits_condensing", return_value=False):
        apart = likelihood_of(observations, discrepancy=None)
    assert condensed.observed.condensed_rank > apart.observed.condensed_rank == 0
    grid = np.stack(np.meshgrid(*[0.4 + np.linspace(-0.04, 0.04, 17)] * 2), -1).reshape(-1, 1, 2)
    moments = []
    for likelihood, count in ((condensed, 1), (apart, COUNT)):
        controls = np.tile(apart.observed.aligned.unit_controls[:count], (len(grid), 1, 1))
        points = np.dstack([controls, grid.repeat(count, axis=1)]).reshape(len(grid), -1)
        logp = likelihood.observed_logp(
            likelihood.forward, np.hstack([points, np.tile([0, 0, 1], (len(grid), 1))])
        )
        weights = np.exp(logp - logp.max())
        moments += [
            np.average(grid[:, 0], 0, weights),
            np.cov(grid[:, 0].T, aweights=weights, ddof=0).diagonal() ** 0.5,
        ]
    mean, sd, exact_mean, exact_sd = moments
    assert (np.abs(mean - exact_mean) < 0.1 * exact_sd).all()
    assert_allclose(sd, exact_sd, rtol=0.1)


def test_experiments_with_parameters_of_their_own_stay_apart_and_have_a_gradient():
    observations, own = measured(Shape(), COUNT, LENGTH)[0], pm.Uniform.dist(0.5, 1.5, shape=COUNT)
    likelihood = likelihood_of(observations, parameters={"size": own}, discrepancy=pmc.Discrepancy.process())
    assert not likelihood.observed.condensed_rank
    rng, packed = np.random.default_rng(0), np.ones(likelihood.size)
    likelihood.unpack(packed).points[:] = rng.random((COUNT, 3))
    step = 1e-6 * rng.normal(size=len(packed))
    ahead, back = likelihood.observed_logp(likelihood.forward, np.array([packed + step, packed - step]))
    assert likelihood.value_and_gradient(packed)[1] @ step == pytest.approx((ahead - back) / 2, rel=1e-4)
