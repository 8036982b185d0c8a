"""A calibration and its analyses keep to the prior, the constraint, the runs' region and whole numbers."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from pymc_calib.analysis.closure import _design_prior, _posterior
from pymc_calib.analysis.shapley import Redraws, dependent_indices
from pymc_calib.data.constraints import Constraint
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace

pytestmark = pytest.mark.filterwarnings("ignore:.*(R-hat|effective sample)")

T = np.linspace(0, 1, 6)
BOX = {"a": (0, 1), "b": (0, 1)}
QUICK = {"draws": 600, "tune": 100, "chains": 1, "random_seed": 0, "progressbar": False}
PLAIN = {"hyperparameters": "mode", "discrepancy": None}


def line(theta):
    return theta[0] + 2 * theta[1] * T + 0.1 * sum(theta[2:]) * T**2


def runs_of(bounds=BOX, count=40, **options):
    design = pmc.latin_hypercube(bounds, count, random_seed=0, **options)
    return pmc.run_ensemble(line, design, bounds=bounds, index=T, progressbar=False)


def effects(prior, slopes):
    rng = np.random.default_rng(0)
    redraws, alone = Redraws(prior, 2**15, rng), np.eye(len(slopes), dtype=bool)
    found = dependent_indices(lambda unit: unit @ np.c_[slopes], redraws, np.eye(1), alone, rng)
    return found["shapley"], found["first_order"], found["total"]


def test_shapley_effects_on_a_triangle_match_their_closed_form():
    """With a + b < 1, E[b | a] = (1 - a) / 2, Var a = 1/18 and Cov(a, b) = -1/36. c is independent."""
    space = InputSpace("abc", np.zeros(3), np.ones(3), np.zeros(3), {})
    prior = InputPrior(space, Constraint.of(lambda p: p["a"] + p["b"] < 1, space))
    of_pair, of_c = (1 + 9) / 18 - 2 * 3 / 36, 1 / 12
    alone = np.array([1 - 3 / 2, 3 - 1 / 2]) ** 2 / 18
    shapley, first_order, total = effects(prior, [1, 3, 1])
    for found, pair in (
        (shapley, (alone + of_pair - alone[::-1]) / 2),
        (first_order, alone),
        (total, of_pair - alone[::-1]),
    ):
        np.testing.assert_allclose(found, np.append(pair, of_c) / (of_pair + of_c), atol=0.02)
    assert shapley.sum() == pytest.approx(1)


def test_shapley_effects_of_correlated_normals_match_their_closed_form():
    """For f = a, with a correlation ρ, the effects are 1 - ρ²/2 and ρ²/2."""
    draws = stats.norm(0.5, 0.1).ppf(np.linspace(0, 1, 2002)[1:-1])
    space = InputSpace("ab", np.zeros(2), np.ones(2), np.zeros(2), {})
    prior = InputPrior(space, draws={"a": draws, "b": draws}, correlation=np.array([[1, 0.8], [0.8, 1]]))
    shapley, _, total = effects(prior, [1, 0])
    np.testing.assert_allclose(shapley, [0.68, 0.32], atol=0.02)
    assert total[1] == 0


@pytest.fixture(scope="module")
def reopened(tmp_path_factory):
    def in_disc(p):
        return np.hypot(p["a"], p["b"]) < 0.8

    observations = pmc.Observations(line([0.6, 0.5, 3]), index=T, sd=0.1)
    model = pmc.calibration_model(
        runs_of(BOX | {"n": (1, 6)}, integers=["n"]),
        observations,
        constraint=in_disc,
        priors=pmc.Priors(noise_precision=1.0),
        **PLAIN,
    )
    pmc.sample(model, **QUICK).to_netcdf(path := tmp_path_factory.mktemp("result") / "result.nc")
    return xr.load_datatree(path)


@pytest.mark.slow
def test_the_posterior_under_a_constraint_matches_rejection_sampling(reopened):
    points = np.random.default_rng(0).uniform([0, 0, 1], [1, 1, 6], (200_000, 3))
    points = points[np.hypot(*points.T[:2]) < 0.8]
    misfits = ((line(points.T[..., None]) - line([0.6, 0.5, 3])) ** 2).sum(axis=1) / 0.1**2
    draws = np.array([reopened.posterior[name].values.ravel() for name in "abn"])
    assert np.hypot(*draws[:2]).max() < 0.8
    exact = np.average(points, axis=0, weights=np.exp(-misfits / 2))
    assert (np.abs(draws.mean(axis=1) - exact) < 0.25 * draws.std(axis=1)).all()


@pytest.mark.slow
def test_a_reopened_result_keeps_to_its_constraint_and_to_whole_numbers(reopened):
    match = pmc.history_match(reopened, random_seed=0)
    batches = [
        pmc.next_runs(reopened, 6, where=where, random_seed=0) for where in ("posterior", "everywhere")
    ]
    for points in (match, *batches):
        assert np.hypot(points["a"], points["b"]).max() < 0.8 and set(points["n"].values) <= set(range(1, 7))
    indices = pmc.sensitivity(reopened, draws=2, n_points=512, random_seed=0)
    np.testing.assert_allclose(indices["shapley"].sum("input"), 1)
    assert indices["value"].sel(input="a").max() < 0.8
    assert pmc.plots.sensitivity(indices).shape == (1, 2)


@pytest.mark.slow
def test_analyses_follow_a_prior_that_is_narrower_than_the_runs():
    observations = pmc.Observations(line([0.5, 0.25]), index=T, sd=1.0)
    model = pmc.calibration_model(
        runs_of(), observations, parameters={"b": pm.Uniform.dist(0.2, 0.3)}, **PLAIN
    )
    idata = pmc.sample(model, **QUICK)
    shares = np.array([len(T), (0.2**2 * T**2).sum()])
    indices = pmc.sensitivity(idata, draws=2, random_seed=0)
    np.testing.assert_allclose(indices["total"].mean("draw"), shares / shares.sum(), rtol=0.1)
    assert "shapley" not in indices
    for points in (
        pmc.history_match(idata, random_seed=0),
        pmc.next_runs(idata, 4, where="everywhere", random_seed=0),
    ):
        assert points["b"].min() >= 0.2 and points["b"].max() <= 0.3


@pytest.mark.slow
def test_the_prior_keeps_to_the_runs_region_and_says_so():
    ensemble = runs_of(constraint=lambda p: p["a"] < p["b"])
    observations = pmc.Observations(line([0.5, 0.5]), index=T, sd=0.3)
    with pytest.warns(UserWarning, match="every one has a <= b"):
        idata = pmc.sample(pmc.calibration_model(ensemble, observations, **PLAIN), **QUICK)
    assert (idata.posterior["a"] <= idata.posterior["b"]).all()
    assert "runs_region" in [finding.kind for finding in pmc.check(idata).findings]
    for options in ({"constraint": lambda p: True}, {"priors": pmc.Priors.gpmsa()}):
        assert "calib_bounds" not in pmc.calibration_model(ensemble, observations, **PLAIN, **options)


@pytest.fixture(scope="module")
def emulator():
    return pmc.Emulator.fit(runs_of(count=15))


@pytest.mark.parametrize(
    "prior", [pm.Normal.dist(1.2, 0.05), pm.Normal.dist(-4, 1), pm.Uniform.dist(0.99, 2)]
)
def test_a_prior_outside_the_runs_is_refused(emulator, prior):
    with pytest.raises(ValueError, match="almost wholly outside"):
        pmc.calibration_model(emulator, pmc.Observations(T, index=T, sd=0.1), parameters={"a": prior})


@pytest.mark.parametrize("prior", [pm.Normal.dist(0, 1000), pm.HalfNormal.dist(100), pm.Uniform.dist(0, 500)])
def test_a_vague_prior_is_only_cut(emulator, prior):
    observations = pmc.Observations(T, index=T, sd=0.1)
    assert "a" in pmc.calibration_model(emulator, observations, parameters={"a": prior}, discrepancy=None)


def test_a_constraint_holds_at_every_control(emulator):
    observations = pmc.Observations([0.7, 0.8], index=[1.0, 1.0], sd=0.1, controls={"b": [0.2, 0.4]})
    model = pmc.calibration_model(
        emulator, observations, constraint=lambda p: p["a"] < p["b"], discrepancy=None
    )
    walls = [model["calib_bounds"].eval({model["a"]: value}, mode="FAST_COMPILE") for value in (0.19, 0.21)]
    assert walls == [0, -np.inf]
    with pytest.raises(ValueError, match="controls or the fixed parameters break the constraint b < 0"):
        pmc.calibration_model(emulator, observations, constraint=lambda p: p["b"] < 0.3)


def test_a_control_far_outside_its_bounds_is_refused(emulator):
    with pytest.raises(ValueError, match="outside its bounds"):
        pmc.calibration_model(emulator, pmc.Observations(T, index=T, sd=0.1, controls={"b": 1.15}))


@pytest.mark.filterwarnings("ignore:The runs fill only part")
def test_controls_far_from_the_runs_region_are_refused():
    runs = runs_of(BOX | {"c": (0, 1)}, constraint=lambda p: p["b"] < p["c"])
    fitted = pmc.Emulator.fit(runs, kernel="squared_exponential")

    def build(b, **options):
        observations = pmc.Observations(line([0.5, b, 0.4]), index=T, sd=0.1, controls={"b": b, "c": 0.4})
        return pmc.calibration_model(fitted, observations, discrepancy=None, **options)

    with pytest.warns(UserWarning, match="The emulator extrapolates"):
        build(0.5)
    with pytest.raises(ValueError, match="Every run has b <= c, but the controls"):
        build(0.8)
    assert "a" in build(0.8, constraint=lambda p: True)


@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_control_deep_among_failed_runs_is_refused():
    design = pmc.latin_hypercube(BOX, 40, random_seed=0)
    outputs = np.where(design[["b"]] > 0.6, np.nan, [line(row) for row in design.to_numpy()])
    fitted = pmc.Emulator.fit(
        pmc.Ensemble(design, outputs, bounds=BOX, index=T), kernel="squared_exponential"
    )
    near, deep = (pmc.Observations(line([0.5, b]), index=T, sd=0.1, controls={"b": b}) for b in (0.65, 0.9))
    assert "a" in pmc.calibration_model(fitted, near, discrepancy=None)
    with pytest.raises(ValueError, match=r"Runs fail where b is from.*deep among them"):
        pmc.calibration_model(fitted, deep, discrepancy=None)


def test_closure_takes_an_even_input_as_even_although_a_constraint_would_bend_it():
    rng = np.random.default_rng(0)
    a, share = stats.qmc.LatinHypercube(2, rng=rng).random(200).T
    runs = pmc.Ensemble({"a": a, "b": a * share}, a + share, bounds=BOX)
    given = InputPrior(runs.inputs, Constraint.of(lambda p: p["b"] < p["a"], runs.inputs))
    draws = np.vstack([_posterior(None, *_design_prior(runs, given), rng) for _ in range(8)])
    np.testing.assert_allclose(np.quantile(draws[:, 0], [0.1, 0.5]), [0.1, 0.5], atol=0.04)


@pytest.mark.slow
def test_closure_matches_the_exact_posterior_of_a_line():
    observations = pmc.Observations(line([0.5, 0.5]), index=T, sd=0.02)
    idata = pmc.sample(pmc.calibration_model(runs_of(), observations, **PLAIN), **QUICK)
    result = pmc.closure_test(idata, 40, random_seed=0, progressbar=False)
    basis = np.column_stack([np.ones(len(T)), 2 * T])
    np.testing.assert_allclose(
        result["sd"].median("run"), 0.02 * np.diag(np.linalg.inv(basis.T @ basis)) ** 0.5, rtol=0.1
    )
    assert stats.kstest(result["rank"].sel(input="a"), "uniform").pvalue > 0.01
    assert 0.78 < result["overall_coverage"] <= 1
    assert pmc.plots.closure(result, inputs="b").shape == (1, 2)
    with pytest.raises(ValueError, match="only 40 runs"):
        pmc.closure_test(idata, 41)
