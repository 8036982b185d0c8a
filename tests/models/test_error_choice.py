"""What the defaults make of biased, correlated, growing, wild and unstated errors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from pymc_calib.gp.evidence import log_evidence
from tests.analysis.results import result_at
from tests.benchmarks.errors import likelihood_of, posterior
from tests.problems import ensemble_of, sample_quietly

TIME, SD = np.linspace(0, 3, 121), 0.01
BOUNDS = {"size": (0.5, 2.0), "rate": (0.5, 2.0)}


def decay(size, rate):
    return np.multiply.outer(size, np.ones(len(TIME))) * np.exp(-np.multiply.outer(rate, TIME))


TRUTH = decay(1.2, 1.3)
BUMP = 8 * SD * np.exp(-0.5 * ((TIME - 1) / 0.25) ** 2)


@pytest.fixture(scope="module")
def emulator():
    return pmc.Emulator.fit(ensemble_of(decay, BOUNDS, 30, index=TIME), kernel="squared_exponential")


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(TIME))


def form_of(model):
    return likelihood_of(model).observed.form


def result_of(model):
    return result_at(model, **posterior(model)[0])


def test_the_evidence_equals_a_closed_form():
    centre, sd = np.array([1.5, -0.5, 0.0]), np.array([0.01, 0.3, 5.0])
    found = log_evidence(lambda scores: stats.norm(centre, sd).logpdf(scores).sum(axis=1), 3)
    assert found == pytest.approx(stats.norm(0, np.hypot(1, sd)).logpdf(centre).sum(), abs=0.15)


@pytest.mark.parametrize(
    ("values", "sd", "expected"),
    [
        (TRUTH + SD * noise(), SD, (False, False)),
        (TRUTH + 4 * SD * noise(), SD, (False, False)),
        (TRUTH + SD * noise() + BUMP, SD, (True, False)),
        (TRUTH + SD * noise(), None, (False, False)),
        (TRUTH + SD * noise() + BUMP, None, (True, False)),
        (TRUTH * (1 + 0.1 * noise()), None, (False, True)),
    ],
)
def test_a_term_is_added_where_the_data_ask_for_it(emulator, values, sd, expected):
    form = form_of(pmc.calibration_model(emulator, pmc.Observations(values, sd=sd)))
    assert (form.process, form.growth) == expected


@pytest.mark.slow
def test_the_choice_is_repeatable_and_keeps_what_the_user_names(emulator):
    biased = pmc.Observations(TRUTH + SD * noise() + BUMP, sd=SD)
    assert form_of(pmc.calibration_model(emulator, biased)) == form_of(
        pmc.calibration_model(emulator, biased)
    )
    for options in (
        {"discrepancy": None},
        {"priors": pmc.Priors.gpmsa()},
        {"discrepancy": pmc.Discrepancy.linear()},
    ):
        assert not form_of(pmc.calibration_model(emulator, biased, **options)).process
    sound = pmc.Observations(TRUTH + SD * noise(), sd=SD)
    assert form_of(pmc.calibration_model(emulator, sound, discrepancy=pmc.Discrepancy.process())).process
    assert not form_of(
        pmc.calibration_model(emulator, sound, parameters={"rate": pm.Normal.dist(1.3, 0.1)})
    ).process
    assert form_of(pmc.calibration_model(emulator, sound, parameters={"rate": 1.0})).process
    assert form_of(
        pmc.calibration_model(emulator, sound, parameters={"rate": pm.Uniform.dist(0.9, 1.0)})
    ).process
    with pytest.raises(TypeError, match='"auto", None or'):
        pmc.calibration_model(emulator, sound, discrepancy="process")


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (lambda p: p["rate"] < p["size"], True),
        (lambda p: (p["rate"] < 1.1) | (p["size"] > 1.5), True),
        (lambda p: p["rate"] < p["size"] + 0.1, False),  # The truth is on the wall.
        (lambda p: p["rate"] > p["size"], False),
    ],
)
def test_the_parameters_cannot_explain_a_misfit_from_beyond_a_constraint(emulator, constraint, expected):
    observations = pmc.Observations(TRUTH + SD * noise(), sd=SD)
    assert form_of(pmc.calibration_model(emulator, observations, constraint=constraint)).process == expected


@pytest.mark.parametrize(("size", "expected"), [(0.0, False), (0.3, True)])
def test_a_bias_far_below_the_noise_is_found_in_a_large_field(size, expected):
    x, y = np.random.default_rng(0).random((2, 4000))
    index, shapes = pd.DataFrame({"x": x, "y": y}), np.array([x, y])
    runs = ensemble_of(lambda *inputs: np.transpose(inputs) @ shapes, BOUNDS, 10, index=index)
    values = np.random.default_rng(1).normal(x + y + size * SD * np.sin(7 * x) * np.cos(5 * y), SD)
    model = pmc.calibration_model(
        runs, pmc.Observations(values, sd=SD), kernel="matern52", hyperparameters="mode"
    )
    assert form_of(model).process == expected


def exact_sds():
    slopes = np.array([TRUTH / 1.2, -TIME * TRUTH]) / SD
    return np.sqrt(np.linalg.inv(slopes @ slopes.T).diagonal())


@pytest.mark.slow
@pytest.mark.parametrize("bias", [0.0, 0.3])
def test_a_scalar_with_controls_gets_the_process_only_if_it_is_biased(bias):
    runs = ensemble_of(lambda rate, load: np.exp(-rate * load), {"rate": (0.5, 2), "load": (0, 2)}, 30)
    load = np.repeat(np.linspace(0.1, 1.9, 12), 10)
    values = np.exp(-1.3 * load) + bias * np.sin(3 * load) + 0.05 * noise()[: len(load)]
    model = pmc.calibration_model(runs, pmc.Observations(values, controls={"load": load}))
    rate = sample_quietly(model, draws=200, tune=100, chains=1)["posterior"]["rate"]
    assert form_of(model).process == bool(bias)
    assert abs(rate.mean() - 1.3) < 3 * rate.std()


def test_stated_errors_are_a_floor(emulator):
    draws = posterior(pmc.calibration_model(emulator, pmc.Observations(TRUTH, sd=SD)))[0]
    np.testing.assert_allclose([draws[name].std() for name in BOUNDS], exact_sds(), rtol=0.15)


@pytest.mark.slow
def test_students_errors_withstand_a_wild_value(emulator):
    values = TRUTH + SD * (noise() + 60 * np.eye(len(TIME))[5])
    model = pmc.calibration_model(emulator, pmc.Observations(values, sd=SD, nu=4))
    result = result_of(model)
    found = result["posterior"].to_dataset()[list(BOUNDS)].to_dataarray().values[:, 0]
    assert (found.std(axis=1) < 1.5 * exact_sds()).all()
    assert (abs(found.mean(axis=1) - [1.2, 1.3]) < 3 * exact_sds()).all()
    (outlier,) = (own for own in pmc.check(result).findings if own.kind in ("outlier", "misfit"))
    assert outlier.subjects == (5,)
    assert not outlier.is_warning


def test_learnt_errors_are_shown_in_the_users_units_and_predicted(emulator):
    result = result_of(pmc.calibration_model(emulator, pmc.Observations(TRUTH * np.exp(0.1 * noise()))))
    report = pmc.check(result)
    assert report.noise["relative_sd"].item() == pytest.approx(0.1, rel=0.25)
    assert report.noise["sd"].item() == pytest.approx(0.1 * np.median(TRUTH), rel=0.25)
    assert report.evidence["is_included"].to_series().to_dict() == {"discrepancy": False, "growth": True}
    drawn = pmc.predict(result, index=TIME[[0, 80]], random_seed=0)["observation"].values[0, :, 0]
    np.testing.assert_allclose(drawn.std(axis=0), 0.1 * TRUTH[[0, 80]], rtol=0.3)


def test_each_series_learns_its_own_noise():
    index = pd.DataFrame({"series": np.repeat(["near", "far"], len(TIME)), "time": np.tile(TIME, 2)})
    runs = ensemble_of(
        lambda *inputs: np.hstack([decay(*inputs), 100 * decay(*inputs)]), BOUNDS, 30, index=index
    )
    values = np.append(TRUTH + 0.05 * noise(), 100 * TRUTH + 0.5 * noise(1))
    model = pmc.calibration_model(
        pmc.Emulator.fit(runs, kernel="squared_exponential"), pmc.Observations(values)
    )
    found = pmc.check(result_of(model)).noise["sd"]
    np.testing.assert_allclose(found.sel(noise_group=["near", "far"]), [0.05, 0.5], rtol=0.2)


def test_held_out_measurements_are_scored(emulator):
    values = TRUTH + SD * noise()
    result = result_of(pmc.calibration_model(emulator, pmc.Observations(values[::2], index=TIME[::2], sd=SD)))
    report = pmc.check(result, observations=pmc.Observations(values[1::2], index=TIME[1::2]))
    assert report.held_out["coverage"] == pytest.approx(0.9, abs=0.1)
    assert report.held_out["rms_error"] == pytest.approx(SD * np.sqrt(np.mean(noise()[1::2] ** 2)), rel=0.1)
    assert report.held_out["log_score"] == pytest.approx(
        stats.norm(TRUTH, SD).logpdf(values)[1::2].mean(), abs=0.1
    )
    assert "60 new observations" in repr(report)
    assert "held_out" not in [own.kind for own in report.findings]
    shifted = pmc.Observations(values[1::2] + 3 * SD, index=TIME[1::2], sd=SD)
    assert "held_out" in [
        own.kind for own in pmc.check(result, observations=shifted).findings if own.is_warning
    ]


def test_bumps_do_not_forecast_through_their_tails(emulator):
    early = pmc.Observations((TRUTH + SD * noise() + BUMP)[:50], index=TIME[:50], sd=SD)
    model = pmc.calibration_model(emulator, early, discrepancy=pmc.Discrepancy.kernels(4))
    draws = {"size": 1.2, "rate": 1.3, "calib_noise_precision": [1.0], "calib_discrepancy_precision": 0.1}
    result = result_at(model, **{name: [own] * 400 for name, own in draws.items()})
    bias = pmc.predict(result, index=TIME[80:], random_seed=0)["discrepancy"].values[0, :, 0]
    assert (abs(bias.mean(axis=0)) < 0.2 * bias.std(axis=0)).all()
    assert (bias.std(axis=0) > BUMP.max()).all()


def test_the_published_model_scales_an_offset_on_the_observations(emulator):
    observations = pmc.Observations(TRUTH[:5], index=TIME[:5], sd=SD)
    options = {"discrepancy": pmc.Discrepancy.constant(), "priors": pmc.Priors.gpmsa()}
    observed = likelihood_of(pmc.calibration_model(emulator, observations, **options)).observed
    np.testing.assert_allclose(observed.measurements.basis[:, -1], 5**-0.5)


def test_errors_that_nothing_can_size_are_refused(emulator):
    with pytest.raises(ValueError, match=r"cannot be learnt from 1 observation.*sd="):
        pmc.calibration_model(emulator, pmc.Observations([0.5], index=[1.0]))
    assert pmc.calibration_model(emulator, pmc.Observations([0.5, 0.52], index=[1.0, 1.0]))
    logged = ensemble_of(decay, BOUNDS, 10, index=TIME, log_outputs=True)
    with pytest.raises(ValueError, match="over half their values"):
        pmc.calibration_model(logged, pmc.Observations(TRUTH, sd=TRUTH[-1]))


@pytest.mark.parametrize("options", [{"nu": 0}, {"nu": "4"}, {"nu": np.nan}, {"nu": 4, "cov": np.eye(2)}])
def test_a_bad_nu_is_refused(options):
    with pytest.raises(ValueError, match="nu "):
        pmc.Observations([1.0, 2.0], **options)


@pytest.mark.slow
def test_a_biased_calibration_covers_and_reopens(emulator, tmp_path):
    values = TRUTH + SD * noise() + BUMP
    model = pmc.calibration_model(emulator, pmc.Observations(values[::4], index=TIME[::4], nu=6))
    sample_quietly(model, draws=200, tune=100, chains=1).to_netcdf(tmp_path / "result.nc")
    result = xr.open_datatree(tmp_path / "result.nc")
    for name, truth in zip(BOUNDS, (1.2, 1.3), strict=True):
        assert abs(result["posterior"][name].mean() - truth) < 3 * result["posterior"][name].std()
    assert result["posterior"]["calib_noise_sd"].median() < 2 * SD
    others = pmc.Observations(values[2::4], index=TIME[2::4])
    report = pmc.check(result, observations=others)
    assert "discrepancy" in [own.kind for own in report.findings]
    assert report.held_out["coverage"] >= 0.7
    assert pmc.plots.prediction(result, observations=others).shape == (1, 3)


@pytest.mark.slow
def test_sequential_monte_carlo_finds_the_exact_posterior():
    """Its particles give a mean to about 0.05 sds, and a width to about 4%."""
    a, b = np.meshgrid(*2 * [np.linspace(0.5, 2, 200)])
    values = (TRUTH + 0.05 * noise())[::12]
    weights = np.exp(-0.5 * (((decay(a, b)[..., ::12] - values) / 0.05) ** 2).sum(axis=-1))
    model = pmc.calibration_model(
        ensemble_of(decay, BOUNDS, 30, index=TIME),
        pmc.Observations(values, index=TIME[::12], sd=0.05),
        priors=pmc.Priors(noise_precision=1.0),
    )
    particles = pm.sample_smc(1000, model=model, chains=1, cores=1, random_seed=0, progressbar=False)
    for name, grid in zip(BOUNDS, (a, b), strict=True):
        mean, own = np.average(grid, weights=weights), particles["posterior"][name]
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
        assert abs(own.mean() - mean) < 0.2 * sd
        assert own.std() == pytest.approx(sd, rel=0.15)


@pytest.mark.slow
def test_sequential_monte_carlo_of_few_particles_does_not_collapse_under_the_defaults():
    """One run of sixty particles gives a mean to about a quarter of an sd, and a width to about 15%."""
    model = pmc.calibration_model(
        ensemble_of(decay, BOUNDS, 30, index=TIME), pmc.Observations(TRUTH + SD * noise(), sd=SD)
    )
    particles = pm.sample_smc(60, model=model, chains=6, cores=1, random_seed=0, progressbar=False)
    draws = sample_quietly(model, draws=300, tune=100)["posterior"]
    for name in BOUNDS:
        own, sd = particles["posterior"][name], draws[name].std()
        assert abs(own.mean() - draws[name].mean()) < 0.5 * sd
        assert 0.65 < own.std() / sd < 1.5
        assert (own.std("draw") > 0.5 * sd).all()
