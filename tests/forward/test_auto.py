"""The emulator that chooses its own form: what it chooses, and that each form serves everything."""

import pickle

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import optimize

import pymc_calib as pmc
from pymc_calib.forward.cross_validation import folds_of, predicted
from pymc_calib.forward.recipes import restore
from pymc_calib.gp.conditioned import Component
from pymc_calib.gp.forms import Form, Search
from pymc_calib.gp.kernel import Features
from pymc_calib.gp.warps import warped
from pymc_calib.models.fit import read_fit
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.storage.records import pack, unpack
from tests.problems import sample_quietly

TIMES = np.linspace(0.1, 3, 10)
BOUNDS = {"a": (0, 1), "b": (0, 1)}


def kinked(a, b):
    return np.abs(a - 0.3) * np.cos(TIMES) + np.sqrt(b + 0.01) * TIMES - 1


def growing(a, b):
    return (1 + a) * np.exp(4 * b * TIMES + np.abs(a - 0.3) * np.sin(TIMES + b))


def uneven(a, b):
    """The small outputs follow b smoothly, and the large ones a roughly."""
    return np.where(TIMES < 1, np.sin(40 * a * TIMES) + TIMES * b, 1e-2 * np.sin(2 * b * TIMES + a))


SIMULATORS = {kinked: "average", growing: "logarithm", uneven: "scale of its own"}


def runs_of(simulator, n_runs=30, seed=0, bounds=BOUNDS, **options):
    design = pmc.latin_hypercube(bounds, n_runs, random_seed=seed)
    return pmc.Ensemble(
        design, simulator(*design.to_numpy().T[..., None]), bounds=bounds, index=TIMES, **options
    )


def observations_of(simulator):
    values = simulator(0.8, 0.4)
    return pmc.Observations(
        values, index=TIMES, sd=0.03 * (np.abs(values) if simulator is growing else values.std())
    )


@pytest.fixture(scope="module", params=SIMULATORS)
def fitted(request):
    return request.param, pmc.Emulator.fit(runs_of(request.param))


def test_a_warp_is_the_logarithm_at_its_rate_and_has_its_derivatives():
    unit, rates = np.tile(np.linspace(0.01, 0.99, 7)[:, None], 3), np.array([np.log(1e4), 0.0, -3.0])
    value, slope, grad_rate = warped(unit, rates, 2)
    np.testing.assert_allclose(value[:, 0], np.log(0.01 + 99.99 * unit[:, 0]) / np.log(1e4) + 0.5)
    for found, (step, shift) in ((slope, (1e-6, 0)), (grad_rate, (0, 1e-4))):
        ahead, back = (warped(unit + sign * step, rates + sign * shift, 0)[0] for sign in (1, -1))
        np.testing.assert_allclose(found, (ahead - back) / (2 * (step + shift)), rtol=1e-5)
    assert np.isfinite(warped(unit * 3 - 1, rates, 2)).all()


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_the_search_has_the_gradient_of_its_warps(mean):
    rng, features = np.random.default_rng(0), Features([0, 0])
    search = Search(
        Component(None, rng.random((12, 2)), rng.normal(size=12), np.zeros(12), 0.0),
        features,
        mean,
        np.zeros(2),
    )
    rates, hyper = np.array([2.0, -1.0]), np.array([2.0, 1.0, 1.5, 0.1, 0.0])
    plain = search._plain(Form("matern52"), rates)
    numeric = optimize.approx_fprime(rates, lambda own: search._with_warps(plain, own, hyper)[0], 1e-7)
    np.testing.assert_allclose(search._with_warps(plain, rates, hyper)[2], numeric, rtol=1e-4)


@pytest.mark.slow
def test_it_says_what_it_chose_and_beats_the_plain_form(fitted):
    (simulator, emulator), new = fitted, runs_of(fitted[0], 100, seed=1)
    plain = pmc.Emulator.fit(emulator.ensemble, kernel="squared_exponential")
    found, before = (pmc.validate(own, holdout=new) for own in (emulator, plain))
    assert SIMULATORS[simulator] in repr(emulator)
    assert SIMULATORS[simulator] in found.summary
    assert np.median(found["rmse"] / before["rmse"]) < 1
    assert found["overall_coverage"] > 0.8
    assert not emulator.ensemble.log_outputs


def test_each_form_is_restored_and_agrees_with_itself(fitted):
    emulator, points = fitted[1], np.array([[0.2, 0.7], [0.9, 0.1]])
    forward, found = read_fit(emulator).forward, emulator.predict(points)
    for again in (restore(unpack(pack(forward.to_record()))), pickle.loads(pickle.dumps(forward))):
        np.testing.assert_allclose(predicted(again, points), [found["mean"], found["sd"] ** 2], rtol=1e-7)
    np.testing.assert_allclose(
        emulator.moments(points[0]), [found["mean"][0], found["sd"][0] ** 2], rtol=1e-5
    )
    draws = emulator.sample(points, draws=4000, random_seed=0)
    assert (abs(draws.mean("draw") - found["mean"]) < 0.15 * found["sd"]).all()
    np.testing.assert_allclose(draws.std("draw"), found["sd"], rtol=0.06)


@pytest.mark.parametrize("hyperparameters", ["auto", "sampled"])
@pytest.mark.parametrize("simulator", SIMULATORS)
def test_each_form_has_its_gradient(simulator, hyperparameters):
    runs, observations = runs_of(simulator, 20), observations_of(simulator)
    model = pmc.calibration_model(
        runs, observations, hyperparameters=hyperparameters, discrepancy=None, n_components=2
    )
    (node,) = likelihood_terms(model).values()
    likelihood = node.op.likelihood
    packed = np.ones(likelihood.size)
    inputs = likelihood.unpack(packed)
    inputs.points[:], inputs.hyper[..., -2:] = [0.75, 0.45], 0.01
    steps = 1e-4 * np.diag(packed)
    ahead, back = (
        np.array([likelihood.value_and_gradient(packed + own)[0] for own in side]) for side in (steps, -steps)
    )
    np.testing.assert_allclose(
        likelihood.value_and_gradient(packed)[1], (ahead - back) / (2e-4 * packed), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "is_sampled", "is_chosen"),
    [
        ({}, False, True),
        ({"hyperparameters": "mode"}, False, True),
        ({"priors": pickle.loads(pickle.dumps(pmc.Priors(noise_precision=1.0)))}, False, True),
        ({"hyperparameters": "sampled"}, True, True),
        ({"kernel": "matern32"}, True, False),
        ({"kernel": "matern32", "hyperparameters": "mode"}, False, False),
        ({"priors": pmc.Priors(nugget_precision=1e4)}, True, False),
        ({"priors": pmc.Priors.gpmsa()}, True, False),
    ],
)
def test_what_the_user_names_is_kept(options, is_sampled, is_chosen):
    model = pmc.calibration_model(runs_of(kinked, 12), observations_of(kinked), discrepancy=None, **options)
    (node,) = likelihood_terms(model).values()
    assert ("calib_log_beta" in model.named_vars) == is_sampled
    assert (node.op.likelihood.forward.options["kernel"] == "auto") == is_chosen


def test_a_well_sampled_sine_is_not_taken_for_noise():
    x, new = np.linspace(0, 1, 100), np.linspace(0.003, 0.997, 300)
    found = pmc.Emulator.fit(pmc.Ensemble({"x": x}, np.sin(14 * np.pi * x))).predict({"x": new})
    assert np.abs(found["mean"].values.ravel() - np.sin(14 * np.pi * new)).max() < 0.02


def test_an_input_that_spans_decades_is_as_good_as_logged_or_all_but_exact():
    bounds = {"a": (0, 1), "k": (0.01, 100)}
    design, new = (pmc.latin_hypercube(bounds, 40, log_inputs=["k"], random_seed=seed) for seed in (0, 1))

    def uptake(table):
        a, k = table.to_numpy().T[..., None]
        return (1 + a) * k * TIMES / (1 + k * TIMES)

    errors = [
        np.std(
            pmc.Emulator.fit(
                pmc.Ensemble(design, uptake(design), bounds=bounds, log_inputs=log), kernel=kernel
            ).predict(new)["mean"]
            - uptake(new)
        )
        for kernel, log in (("auto", []), ("squared_exponential", ["k"]))
    ]
    assert errors[0] < max(1.5 * errors[1], 1e-3 * uptake(new).std())


def test_fractions_stay_fractions_and_constant_cells_do_not_count():
    cells = np.linspace(0, 3, 40)

    def burnt(table):
        a, b = table.to_numpy().T[..., None]
        return np.maximum(np.exp(-((cells / (0.3 + a)) ** 4)) * (0.2 + 0.8 * b) - 1e-30, 0)

    design, new = (pmc.latin_hypercube(BOUNDS, 25, random_seed=seed) for seed in (0, 1))
    emulator = pmc.Emulator.fit(pmc.Ensemble(design, burnt(design), bounds=BOUNDS, index=cells))
    assert emulator.predict(new)["mean"].min() >= 0
    assert emulator.sample(new, random_seed=0).min() >= 0
    found = pmc.validate(emulator, holdout=pmc.Ensemble(new, burnt(new), index=cells))
    assert found["overall_coverage"] == pytest.approx(found["coverage"][found["varies"]].mean().item())
    assert 15 < found["varies"].sum() < 30
    assert np.abs(pmc.plots.validation(found, figure=matplotlib.figure.Figure())[0, 0].axis()).max() < 100


def test_outputs_that_may_cross_zero_are_not_cut():
    x = np.linspace(0.02, 1, 30)
    assert pmc.Emulator.fit(pmc.Ensemble({"x": x}, x - 0.01, bounds={"x": (0, 1)}))([0.0]) < 0


@pytest.mark.parametrize("n_runs", [2, 3, 4, 7])
@pytest.mark.slow
def test_very_few_runs_give_wide_intervals(n_runs):
    found = pmc.validate(pmc.Emulator.fit(runs_of(kinked, n_runs)), holdout=runs_of(kinked, 50, seed=1))
    assert found["overall_coverage"] > 0.6


def test_categories_and_noisy_runs():
    rng = np.random.default_rng(0)
    design = pd.DataFrame(
        {"x": rng.random(160), "metal": pd.Categorical(rng.choice(["tin", "zinc", "iron"], 160))}
    )
    truth = (np.sin(4 * design["x"]) + (design["metal"] == "zinc") * design["x"]).to_numpy()
    runs = pmc.Ensemble(design[:60], rng.normal(truth[:60], 0.1), sd=0.1, bounds={"x": (0, 1)})
    found = pmc.Emulator.fit(runs).predict(design[60:]).squeeze()
    assert np.std(found["mean"] - truth[60:]) < 0.07
    assert 0.3 < np.std((found["mean"] - truth[60:]) / found["sd"]) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("neighbours", [None, 40])
def test_many_runs_have_earned_their_variance(neighbours):
    emulator = pmc.Emulator.fit(runs_of(kinked, 400), neighbours=neighbours)
    found = pmc.validate(emulator, holdout=runs_of(kinked, 300, seed=1))
    assert found["relative_error"] < 0.01
    assert found["overall_coverage"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulator", "hyperparameters"),
    [(uneven, "auto"), (growing, "auto"), (growing, "sampled")],
)
def test_each_form_serves_every_analysis_from_a_saved_result(simulator, hyperparameters, tmp_path):
    model = pmc.calibration_model(
        runs_of(simulator), observations_of(simulator), hyperparameters=hyperparameters
    )
    sample_quietly(model, draws=100, tune=100).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    for name, truth in (("a", 0.8), ("b", 0.4)):
        assert abs(idata["posterior"][name].mean() - truth) < 2 * idata["posterior"][name].std()
    truth = simulator(0.8, 0.4)
    assert (
        abs(pmc.predict(idata)["simulator"].mean(["chain", "draw"]) - truth) < observations_of(simulator).sd
    ).all()
    indices = pmc.sensitivity(idata, draws=2, n_points=512, random_seed=0)
    assert indices["total"].sum("input").min() > 0.8
    assert len(pmc.next_runs(idata, 2, random_seed=0)) == 2
    shown = dict.fromkeys(["basis", "rho", "prediction"], idata) | {
        "variance_split": pmc.check(idata),
        "validation": pmc.validate(idata, folds=3),
        "implausibility": pmc.history_match(idata, n_points=256, draws=20, random_seed=0),
        "main_effects": indices,
    }
    for plot, result in shown.items():
        assert any(
            ax.has_data() for ax in getattr(pmc.plots, plot)(result, figure=matplotlib.figure.Figure()).flat
        )


@pytest.mark.slow
def test_a_warp_does_not_fling_away_the_gap_beside_a_bound():
    ensemble = pmc.datasets.ball_drop().ensemble
    folds, edge = folds_of(ensemble), ensemble.unit_design[:, 0].argmin()
    emulator = pmc.Emulator.fit(ensemble.take(folds != folds[edge]))
    mean = emulator.predict(ensemble.take([edge]).design)["mean"]
    np.testing.assert_allclose(mean[0], ensemble.outputs[edge], rtol=0.03)
