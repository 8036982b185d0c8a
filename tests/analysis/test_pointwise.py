import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from pymc_calib.analysis import latents
from pymc_calib.models.fit import read_fit
from tests.analysis.results import result_at, result_of_case
from tests.problems import CASES, make_case


def left_out_densities(dense, hyper, theta):
    """Condition the oracle's joint normal on everything but each observation in turn."""
    data, covariance = dense.data(), dense.covariance(hyper, theta)
    densities = []
    for own in range(dense.weights.size, len(data)):
        rest = np.arange(len(data)) != own
        pull = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, own])
        sd = np.sqrt(covariance[own, own] - pull @ covariance[rest, own])
        densities.append(stats.norm.logpdf(data[own], pull @ data[rest], sd) - np.log(dense.scale))
    return densities


def densities(idata, **options):
    return pmc.log_likelihood(idata, **options)["log_likelihood"]["calib_observations"]


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_equals_the_dense_normal_conditioned_on_the_rest(options):
    case = make_case(**options)
    idata, draws = result_of_case(case, 3)
    expected = [left_out_densities(case.dense, hyper, theta) for hyper, theta in draws]
    np.testing.assert_allclose(densities(idata)[0], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["noise groups", "linked noise groups", "ragged experiments"])
def test_residuals_and_degrees_of_freedom_by_group_equal_the_dense_ones(name):
    case = make_case(**CASES[name])
    idata, ((hyper, theta),) = result_of_case(case, 1)
    dense, ((residuals, _),) = case.dense, latents.residuals_by_chunk(read_fit(idata))
    own = slice(dense.weights.size, None)
    precision, noise = np.linalg.inv(dense.covariance(hyper, theta))[own], dense.noise(hyper)
    solved = precision @ dense.data()
    squares = solved * (noise @ solved) / hyper["noise"][dense.group]
    for found, expected in (
        (residuals.noise[0] ** 2, squares),
        (residuals.freedom[0], np.diag(noise @ precision[:, own])),
    ):
        np.testing.assert_allclose(
            np.bincount(dense.group, found), np.bincount(dense.group, expected), rtol=1e-6
        )


def test_stays_accurate_when_the_errors_are_tiny():
    case = make_case(n_runs=6, n_components=2, n_controls=1, sizes=(2, 3))
    dense, given = case.dense, case.observations
    dense.cov = 1e-18 * np.eye(5)
    case.observations = pmc.Observations(given.values, index=dense.at, sd=1e-9, controls=given.controls)
    idata, ((hyper, theta),) = result_of_case(case, 1)
    np.testing.assert_allclose(densities(idata)[0, 0], left_out_densities(dense, hyper, theta), rtol=1e-5)


def test_does_not_depend_on_the_chunks(monkeypatch):
    idata, _ = result_of_case(make_case(**CASES["discrepancy"]), 5)
    whole = densities(idata)
    monkeypatch.setattr(latents, "NUMBERS_PER_CHUNK", 1)
    xr.testing.assert_allclose(densities(idata), whole)


@pytest.mark.parametrize("neighbours", [None, 15])
def test_reads_hyperparameters_that_were_held_at_their_mode(neighbours):
    case = make_case(**CASES["ragged experiments"])
    thetas = np.array([[0.3, 0.5], [0.6, 0.2]])
    model = case.model(hyperparameters="mode", neighbours=neighbours)
    idata = result_at(model, t0=thetas[:, 0], t1=thetas[:, 1], calib_noise_precision=[[0.7], [0.7]])
    rows = read_fit(idata).draws.table[0]
    hyper = {"beta": rows[:, :-3], "weight": 1 / rows[:, -3], "nugget": 1 / rows[:, -2]}
    hyper |= {"residual": 1 / rows[0, -1], "noise": np.array([0.7])}
    expected = [left_out_densities(case.dense, hyper, theta) for theta in thetas]
    np.testing.assert_allclose(densities(idata)[0], expected, rtol=1e-5)


def test_reads_the_draws_of_a_saved_emulator_and_a_thinned_result():
    case = make_case(**CASES["ragged experiments"])
    saved, draws = result_of_case(case, 3)
    model = pmc.calibration_model(
        saved,
        case.observations,
        discrepancy=None,
        priors=pmc.Priors(noise_precision=1.0, smooth_interpolation=False),
    )
    idata = result_at(model, t0=[0.3] * 3, t1=[0.5] * 3, calib_emulator_draw=[2, 1, 0])
    expected = [
        left_out_densities(case.dense, draws[at][0] | {"noise": np.ones(1)}, [0.3, 0.5]) for at in (2, 0)
    ]
    np.testing.assert_allclose(densities(idata.isel(draw=slice(0, None, 2)))[0], expected, rtol=1e-6)


def line(**options):
    design = pd.DataFrame({"slope": np.linspace(0, 2, 12)})
    logs = options.get("log_outputs", False)
    return pmc.Ensemble(design, np.exp(design["slope"]) if logs else 3 * design["slope"], **options)


def at_slopes(ensemble, observations, **options):
    priors = pmc.Priors(noise_precision=1.0)
    return pmc.calibration_model(
        ensemble, observations, kernel="squared_exponential", priors=priors, hyperparameters="mode", **options
    )


def test_log_outputs_give_a_log_normal_density_of_the_values():
    values = np.array([2.5, 2.9, 3.1])
    model = at_slopes(line(log_outputs=True), pmc.Observations(values, sd=0.1 * values))
    expected = stats.lognorm.logpdf(values, 0.1, scale=np.e)
    np.testing.assert_allclose(densities(result_at(model, slope=[1.0]))[0, 0], expected, atol=0.01)


def test_labels_the_kept_observations_and_leaves_its_argument_alone():
    with pytest.warns(UserWarning, match="missing observation"):
        observations = pmc.Observations([3.0, np.nan, 3.2], sd=0.2)
    idata = result_at(at_slopes(line(), observations), slope=[1.0, 1.1])
    result = pmc.log_likelihood(pmc.log_likelihood(idata))
    assert set(idata.children) == {"posterior", "constant_data"}
    assert result["log_likelihood"]["calib_observations"].dims == ("chain", "draw", "output")
    assert result["observed_data"]["calib_observations"].to_series().to_dict() == {0: 3.0, 2: 3.2}


def test_keeps_several_ensembles_and_other_observed_variables_apart(tmp_path):
    with pm.Model() as model:
        at_slopes(line(), pmc.Observations([3.0, 3.1], sd=0.2), name="a")
        at_slopes(line(), pmc.Observations([1.0, 1.1, 1.2], sd=0.2), name="b")
    idata = result_at(model, **{"a::slope": [1.0], "b::slope": [0.4]})
    idata["observed_data"] = xr.Dataset({"other": ("a::output", np.zeros(7))})
    with pytest.raises(ValueError, match="Set name= to one of 'a', 'b'"):
        pmc.log_likelihood(idata)
    pmc.log_likelihood(pmc.log_likelihood(idata, name="a"), name="b").to_netcdf(tmp_path / "both.nc")
    with xr.open_datatree(tmp_path / "both.nc") as result:
        assert set(result["observed_data"].data_vars) == {
            "other",
            "a::calib_observations",
            "b::calib_observations",
        }
        found = result["log_likelihood"]["b::calib_observations"][0, 0]
        np.testing.assert_allclose(found, stats.norm.logpdf([1.0, 1.1, 1.2], 1.2, 0.2), atol=0.01)


def test_arviz_finds_the_exact_leave_one_out_density_of_a_normal_mean():
    rng = np.random.default_rng(0)
    values = rng.normal(3, 0.3, 12)
    slopes = rng.normal(values.mean(), 0.3 / 12**0.5, 4000) / 3
    idata = result_at(at_slopes(line(), pmc.Observations(values, sd=0.3)), slope=slopes)
    exact = stats.norm.logpdf(values, (values.sum() - values) / 11, 0.3 * (12 / 11) ** 0.5)
    np.testing.assert_allclose(az.loo(pmc.log_likelihood(idata), pointwise=True).elpd_i, exact, atol=0.05)


def test_forms_no_square_matrix_in_the_observations():
    idata, _ = result_of_case(make_case(n_controls=1, sizes=(3000, 3000), n_bumps=3), 2)
    densities(idata)
    tracemalloc.start()
    densities(idata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 4


@pytest.mark.parametrize("analysis", [pmc.log_likelihood, pmc.check])
def test_refuses_what_is_not_a_calibration(analysis):
    idata = result_at(at_slopes(line(), pmc.Observations([3.0], sd=0.2)), slope=[1.0])
    for given, error, message in [
        (pmc.Emulator.fit(line()), ValueError, "calibration_model is needed"),
        (pmc.Emulator(idata), TypeError, "Expected the DataTree"),
        (idata["posterior"].to_dataset(), TypeError, "Expected the DataTree"),
        (
            az.from_dict({"posterior": {"calib_noise_precision": np.ones((1, 4))}}),
            ValueError,
            "lost its constant_data",
        ),
    ]:
        with pytest.raises(error, match=message):
            analysis(given)
    with pytest.raises(ValueError, match="Unknown name: 'other'"):
        analysis(idata, name="other")
