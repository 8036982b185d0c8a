"""Most results here hold exact draws of a straight line's posterior, so no test waits for a sampler."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from tests.analysis.results import result_at, result_of_case
from tests.benchmarks import planted_bias
from tests.problems import CASES, make_case

TIME, SD, N_DRAWS = np.linspace(0, 1, 30), 0.05, 1500
LINE = np.column_stack([np.ones(30), TIME])
BOUNDS = {"level": (0, 2), "slope": (0, 2), "idle": (0, 1)}


@pytest.fixture(scope="module")
def emulator():
    design = pmc.latin_hypercube(BOUNDS, 25, random_seed=0)
    outputs = design[["level", "slope"]].to_numpy() @ LINE.T
    return pmc.Emulator.fit(
        pmc.Ensemble(design, outputs, bounds=BOUNDS, index=TIME), kernel="squared_exponential", n_components=2
    )


def data(seed=0, level=1.0, slope=1.0, sd=SD):
    return np.random.default_rng(seed).normal(level + slope * TIME, sd)


def line_result(emulator, values, *, sd=SD, draws=None, observed=None, **options):
    """Draw as if the bounds were far away, and the multiplier's prior were Gamma(5, 5) or flat."""
    rng = np.random.default_rng(0)
    best, (squares,), *_ = np.linalg.lstsq(LINE, values)
    scale = sd or emulator.ensemble.scale[0]
    multiplier = rng.gamma(14 + 5 * bool(sd), 1 / (5 * bool(sd) + squares / scale**2 / 2), (N_DRAWS, 1))
    spread = rng.multivariate_normal([0, 0], scale**2 * np.linalg.inv(LINE.T @ LINE), N_DRAWS)
    level, slope = (best + spread / np.sqrt(multiplier)).clip(0, 2).T
    exact = {"level": level, "slope": slope, "idle": rng.random(N_DRAWS), "calib_noise_precision": multiplier}
    observations = pmc.Observations(values, index=TIME, sd=sd, **observed or {})
    return result_at(
        pmc.calibration_model(emulator, observations, **{"discrepancy": None} | options),
        **exact | (draws or {}),
    )


def found(idata, **options):
    """Return each kind's subjects. A single chain's R-hat is too rough to be of interest here."""
    findings = pmc.check(idata, **options).findings
    return {own.kind: own.subjects for own in findings if own.kind != "convergence"}


def test_a_healthy_fit_gets_no_warning_and_a_note_on_the_idle_parameter(emulator):
    report = pmc.check(line_result(emulator, data()))
    assert report.ok
    assert [(own.kind, own.subjects) for own in report.findings] == [("uninformed", ("idle",))]
    widths = report.parameters["width"]
    assert float(widths.sel(parameter="idle")) == pytest.approx(1, abs=0.05)
    assert float(widths.sel(parameter="slope")) == pytest.approx(
        report.parameters["sd"][1].item() / (2 / 12**0.5), rel=0.01
    )


def test_scatter_and_its_p_value_are_those_of_least_squares(emulator):
    values = data(sd=1.2 * SD)
    noise = pmc.check(line_result(emulator, values)).noise.isel(noise_group=0)
    squares = np.linalg.lstsq(LINE, values)[1][0] / SD**2
    assert float(noise["freedom"]) == pytest.approx(28, abs=0.4)
    assert float(noise["scatter"]) == pytest.approx((squares / 28) ** 0.5, rel=0.01)
    assert float(noise["p_value"]) == pytest.approx(stats.chi2.sf(squares, 28), abs=0.03)


@pytest.mark.slow
def test_false_alarms_are_rare(emulator):
    alarms = [set(found(line_result(emulator, data(seed)))) - {"uninformed"} for seed in range(40)]
    assert sum(map(bool, alarms)) <= 3


def test_understated_errors_are_a_misfit_although_the_multiplier_absorbs_them(emulator):
    report = pmc.check(line_result(emulator, data(sd=2.5 * SD)))
    assert not report.ok
    assert report.findings[0].kind == "misfit"
    assert "multiplier absorbs" in report.findings[0].message


def test_a_misfit_with_a_stated_covariance_is_not_told_to_state_one(emulator):
    values = data(sd=0.7 * SD) + 0.5 * (TIME - 0.5) ** 2
    draws = line_result(emulator, values)["posterior"].to_dataset().isel(chain=0)
    observations = pmc.Observations(values, index=TIME, cov=SD**2 * np.eye(30))
    model = pmc.calibration_model(emulator, observations, discrepancy=None)
    report = pmc.check(result_at(model, **{name: own.values for name, own in draws.items()}))
    (message,) = [own.message for own in report.findings if own.kind == "misfit"]
    assert "Check the stated correlations" in message and "cov=" not in message


def test_a_misfit_of_labelled_outputs_names_the_worst_label():
    labels, a = ["mass", "speed", "heat", "size"], np.linspace(0, 1, 12)
    runs = pmc.Ensemble({"a": a}, np.outer(a, np.ones(4)), index=labels)
    observations = pmc.Observations([0.5, 0.5, 0.9, 0.5], index=labels, sd=SD)
    model = pmc.calibration_model(runs, observations, discrepancy=None)
    draws = {
        "a": np.random.default_rng(0).normal(0.6, SD / 2, 200),
        "calib_noise_precision": np.ones((200, 1)),
    }
    (message,) = [
        own.message for own in pmc.check(result_at(model, **draws)).findings if own.kind == "misfit"
    ]
    assert "The worst is 'heat'" in message and "kernels" not in message


def test_errors_are_judged_with_a_multiplier_that_the_user_fixed(emulator):
    assert "misfit" not in found(
        line_result(emulator, data(sd=3 * SD), priors=pmc.Priors(noise_precision=1 / 9))
    )


def test_overstated_errors_are_a_note(emulator):
    report = pmc.check(line_result(emulator, data(sd=SD / 4)))
    assert report.ok
    assert report.findings[0].kind == "overstated_errors"


def test_only_the_noise_group_at_fault_is_named(emulator):
    is_odd = np.arange(30) % 2 == 1
    observed = {"noise_group": np.where(is_odd, "rough", "fine")}
    values, multipliers = data(sd=np.where(is_odd, 3 * SD, SD)), np.tile([1, 1 / 9], (N_DRAWS, 1))
    weighted = LINE / np.where(is_odd, 3 * SD, SD)[:, None] ** 2
    covariance = np.linalg.inv(LINE.T @ weighted)
    level, slope = (
        np.random.default_rng(0).multivariate_normal(covariance @ (values @ weighted), covariance, N_DRAWS).T
    )
    draws = {"level": level, "slope": slope, "calib_noise_precision": multipliers}
    assert found(line_result(emulator, values, observed=observed, draws=draws))["misfit"] == ("rough",)


def test_a_smooth_bias_is_found_where_the_scatter_looks_right(emulator):
    report = pmc.check(line_result(emulator, data(sd=0.7 * SD) + 0.5 * (TIME - 0.5) ** 2))
    assert float(report.noise["p_value"][0]) > 0.05
    assert "smooth trends" in report.findings[0].message


def test_without_stated_errors_a_pattern_is_found_but_scatter_is_not_judged(emulator):
    assert set(found(line_result(emulator, data(), sd=None))) == {"uninformed"}
    report = pmc.check(line_result(emulator, data() + 0.3 * np.sin(12 * TIME), sd=None))
    assert report.noise["scatter"].isnull().all()
    assert "Neighbouring residuals" in report.findings[0].message


def test_an_outlier_is_named(emulator):
    assert found(line_result(emulator, data() + 12 * SD * (np.arange(30) == 17)))["outlier"] == (17,)


def test_out_of_reach_are_just_the_observations_beyond_the_best_corner(emulator):
    values = data()
    values[[3, 20, 25]] = 2 + 2 * TIME[3] + 6 * SD, 2 + 2 * TIME[20] + SD, -8 * SD
    report = pmc.check(line_result(emulator, values))
    assert np.flatnonzero(~report.observations["reachable"]).tolist() == [3, 25]
    assert report.findings[0].subjects == (25, 3)


def test_a_fixed_parameter_limits_the_reach_and_has_no_row(emulator):
    report = pmc.check(line_result(emulator, data(level=1.8, slope=0), parameters={"level": 0.1}))
    assert report.parameters["parameter"].to_numpy().tolist() == ["slope", "idle"]
    assert not report.observations["reachable"][0]
    assert report.observations["reachable"][-1]


def test_wrong_units_are_out_of_reach_even_without_stated_errors(emulator):
    assert len(found(line_result(emulator, 1000 * data(), sd=None))["out_of_reach"]) == 30


@pytest.mark.parametrize(
    ("distribution", "prior", "is_piled"),
    [
        (stats.expon(0, 0.03), None, True),
        (stats.truncnorm(-50, 0, 1, 0.02), None, True),
        (stats.norm(0.02, 0.004), None, False),
        (stats.beta(1, 1.5), None, False),
        (stats.halfnorm(0, 0.03), pm.HalfNormal.dist(0.03), False),
    ],
)
def test_a_pile_on_a_bound_is_told_from_a_peak_near_it_and_from_the_prior(
    emulator, distribution, prior, is_piled
):
    draws = {"idle": distribution.rvs(N_DRAWS, random_state=0)}
    idata = line_result(emulator, data(), draws=draws, parameters=None if prior is None else {"idle": prior})
    assert found(idata).get("at_bound") == (("idle",) if is_piled else None)


@pytest.mark.parametrize(("scale", "is_ok"), [(0.01, False), (0.08, True)])
def test_only_a_tight_pile_is_a_warning(emulator, scale, is_ok):
    draws = {"idle": np.random.default_rng(0).exponential(scale, N_DRAWS)}
    report = pmc.check(line_result(emulator, data(), draws=draws))
    assert ([own.kind for own in report.findings], report.ok) == (["at_bound"], is_ok)


def test_width_is_measured_against_the_users_prior(emulator):
    draws = {"idle": np.random.default_rng(0).normal(0.5, 0.05, N_DRAWS)}
    assert "uninformed" not in found(line_result(emulator, data(), draws=draws))
    parameters = {"idle": pm.Normal.dist(0.5, 0.05)}
    assert found(line_result(emulator, data(), draws=draws, parameters=parameters))["uninformed"] == ("idle",)


def test_an_offset_trades_off_against_a_constant_discrepancy_as_theory_says(emulator):
    values, bias_sd, rng = data(), 0.03, np.random.default_rng(0)
    covariance = SD**2 * np.linalg.inv(LINE.T @ LINE)
    level, slope = rng.multivariate_normal(np.linalg.lstsq(LINE, values)[0], covariance, N_DRAWS).T
    draws = {"level": level - rng.normal(0, bias_sd, N_DRAWS), "slope": slope}
    priors = pmc.Priors(
        noise_precision=1.0, discrepancy_precision=(emulator.ensemble.scale[0] / bias_sd) ** 2 / 30
    )
    options = {"discrepancy": pmc.Discrepancy.constant(), "priors": priors}
    report = pmc.check(line_result(emulator, values, draws=draws, **options))
    expected = [bias_sd**2 / (bias_sd**2 + covariance[0, 0]), 0, 0]
    np.testing.assert_allclose(report.parameters["trade_off"], expected, atol=0.08)
    assert [own.subjects for own in report.findings if own.kind == "trade_off"] == [("level",)]
    share = bias_sd**2 / (bias_sd**2 + SD**2)
    np.testing.assert_allclose(report.variance_share, [1 - share, 0, share], atol=0.005)


@pytest.mark.parametrize(
    "name", ["discrepancy", "linked noise groups", "scalar with controls and discrepancy", "one observation"]
)
def test_the_split_of_variance_equals_the_dense_normals(name):
    case = make_case(**CASES[name])
    dense, (idata, ((hyper, theta),)) = case.dense, result_of_case(case, 1)
    cross, own, bias = dense.joint(hyper, dense.points(theta), dense.experiment, dense.at, dense.bias_shapes)
    emulator = own - cross @ np.linalg.solve(dense.runs_covariance(hyper), cross.T)
    expected = [dense.scale**2 * part.diagonal() for part in (dense.noise(hyper), emulator, bias)]
    np.testing.assert_allclose(pmc.check(idata).observations["variance"], expected, rtol=1e-6)


def test_a_poor_emulator_is_noted():
    assert "emulator_variance" in found(
        result_of_case(make_case(n_runs=5, n_components=2, n_parameters=4), 4)[0]
    )


def test_an_uninformed_parameter_is_blamed_on_the_data_only_if_the_emulator_is_good(emulator):
    rough = result_of_case(make_case(n_runs=5, n_components=2, n_parameters=4), 20)[0]
    for result, advice in (rough, "improve the emulator"), (line_result(emulator, data()), "measure outputs"):
        (message,) = [own.message for own in pmc.check(result).findings if own.kind == "uninformed"]
        assert advice in message


def test_a_drifting_chain_is_a_warning(emulator):
    report = pmc.check(line_result(emulator, data(), draws={"idle": np.linspace(0, 1, N_DRAWS)}))
    assert not report.ok
    assert report.findings[0].kind == "convergence"
    assert "idle" in report.findings[0].message


def test_categories_logs_series_and_awkward_names_from_a_saved_result(tmp_path):
    rng, rate = np.random.default_rng(0), "$k_1$/<s>"
    design = pd.DataFrame({"x": rng.random(40), rate: 10 ** rng.uniform(-2, 0, 40), "law": ["a", "b"] * 20})
    index = pd.DataFrame({"source": ["near"] * 3 + ["far"] * 3, "t": [0.0, 1, 2] * 2})
    outputs = np.exp(np.outer(design["x"] + 0.2 * np.log(design[rate]), np.arange(1, 7) / 6))
    ensemble = pmc.Ensemble(
        design,
        outputs,
        index=index,
        categorical=["law"],
        log_inputs=[rate],
        log_outputs=True,
        bounds={rate: (0.01, 1)},
    )
    controls = {"x": np.repeat([0.3, 0.6], 6)}
    values = np.exp(np.outer(np.array([0.3, 0.6]) + 0.2 * np.log(0.1), np.arange(1, 7) / 6)).ravel()
    observations = pmc.Observations(
        values * np.where(np.arange(12) == 4, 30, 1), index=pd.concat([index] * 2), sd=0.05, controls=controls
    )
    with pm.Model() as model, pytest.warns(UserWarning, match="k_1"):
        parameters = {rate: pm.Uniform("rates", 0.01, 1, shape=2)}
        pmc.calibration_model(
            ensemble,
            observations,
            kernel="squared_exponential",
            parameters=parameters,
            discrepancy=None,
            hyperparameters="mode",
            name="lab",
        )
    draws = {"lab::_$k_1$_<s>": rng.normal(0.1, 0.005, (50, 2)), "lab::law": rng.integers(2, size=50)}
    result_at(model, **draws, **{"lab::calib_noise_precision": np.ones((50, 1))}).to_netcdf(
        tmp_path / "fit.nc"
    )
    with xr.open_datatree(tmp_path / "fit.nc") as idata:
        report = pmc.check(idata, name="lab")
    assert report.parameters["parameter"].to_numpy().tolist() == [f"{rate}[0]", f"{rate}[1]", "law"]
    subjects = {own.kind: own.subjects for own in report.findings}
    assert (subjects["uninformed"], subjects["out_of_reach"]) == (("law",), (4,))
    assert report.observations["source_"].to_numpy().tolist() == index["source"].tolist() * 2
    assert f"{rate}[0]" in str(report)
    assert "$k_1$/&lt;s&gt;[0]" in report._repr_html_()


def test_with_every_parameter_fixed_there_is_still_a_report(emulator):
    report = pmc.check(line_result(emulator, data() + 1, parameters={"level": 1, "slope": 1, "idle": 0.5}))
    assert not report.observations["reachable"].any()
    assert "Warning (misfit)" in str(report)


@pytest.mark.slow
def test_a_bias_planted_in_the_ball_drop_is_flagged_and_then_found_by_a_discrepancy():
    bias = planted_bias.planted("wave")
    options = {"hyperparameters": "mode", "draws": 400}
    plain = planted_bias.calibrate(bias, 0, **options)
    flexible = planted_bias.calibrate(bias, 0, discrepancy=pmc.Discrepancy.kernels(4), **options)
    assert "misfit" in found(plain)
    assert "misfit" not in found(flexible)
    drawn = pmc.predict(flexible, random_seed=0)["discrepancy"].to_numpy()[0]
    assert (np.abs(drawn.mean(axis=0) - bias) < 3 * drawn.std(axis=0)).all()
    assert np.corrcoef(drawn.mean(axis=0), bias)[0, 1] > 0.8
    models = {"plain": pmc.log_likelihood(plain), "flexible": pmc.log_likelihood(flexible)}
    assert az.compare(models).index[0] == "flexible"
