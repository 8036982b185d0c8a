from unittest.mock import patch

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_calib as pmc
from pymc_calib.gp.components import ComponentGPs
from pymc_calib.steps.mixture import Mixture, fit_mixture
from pymc_calib.steps.moves.scale import from_scores, pulled_back, to_scores
from pymc_calib.steps.population import search
from pymc_calib.steps.survey import survey
from pymc_calib.steps.target import State, Target
from tests.problems import CASES, make_case, sample_quietly


@pytest.fixture(scope="module")
def model():
    return make_case(**CASES["discrepancy"]).model()


@pytest.fixture(scope="module")
def step(model):
    return pmc.CalibrationStep(model=model)


@pytest.mark.slow
def test_after_a_long_run_the_cached_state_equals_a_fresh_one(model, step):
    step.setup_chain(np.random.default_rng(0), 0, 0)
    point = model.initial_point()
    for _ in range(400):
        point, (statistics,) = step.step(point)
    target = Target(model)
    assert statistics["lp"] == State(target, target.position_of(point)).logp
    assert statistics["lp"] == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(point), rel=1e-9)


@pytest.fixture(scope="module")
def state(model):
    target = Target(model)
    return State(target, target.position_of(model.initial_point()))


@pytest.mark.parametrize(
    ("name", "n_blocks"), [("t0", 0), ("calib_log_beta", 1), ("calib_residual_precision", 3)]
)
def test_a_move_refactors_only_the_blocks_that_it_touches(model, state, name, n_blocks):
    target, point, value = state.target, model.initial_point(), model.rvs_to_values[model[name]].name
    position = target.position_of(point | {value: point[value] + 0.1})
    coordinates, found = np.flatnonzero(position != state.position), survey(state)
    assert {len(found.blocks[coordinate]) for coordinate in coordinates} == {n_blocks}
    conditioned = ComponentGPs.conditioned
    with patch.object(ComponentGPs, "conditioned", autospec=True, side_effect=conditioned) as factor:
        moved = state.moved(coordinates[0], position[coordinates[0]])
    assert factor.call_count == n_blocks
    assert moved.logp == State(target, moved.position).logp != state.logp


@pytest.mark.slow
def test_draws_depend_on_the_seed_and_not_on_the_cores(model, step):
    one, two = (
        sample_quietly(model, step=step, tune=30, draws=20, cores=cores).posterior for cores in (1, 2)
    )
    assert one.to_dataset().equals(two.to_dataset())
    assert (one["t0"][0] != one["t0"][1]).any()
    np.testing.assert_allclose(one["calib_rho"], np.exp(-np.exp(one["calib_log_beta"]) / 4))
    assert {rv.name for rv in model.free_RVs} <= set(one.data_vars)


@pytest.mark.parametrize("tune", [0, 1, 2, 13])
@pytest.mark.slow
def test_any_tune_works(model, step, tune):
    assert np.isfinite(
        sample_quietly(model, step=step, tune=tune, draws=5, chains=1).sample_stats["lp"]
    ).all()


@pytest.mark.slow
def test_the_step_works_in_pymcs_own_loop(model, step):
    options = {
        "model": model,
        "step": step,
        "tune": 20,
        "chains": 2,
        "random_seed": 1,
        "compute_convergence_checks": False,
    }
    one, two = (pm.sample(10, cores=cores, **options) for cores in (1, 2))
    xr.testing.assert_equal(one.posterior["t0"], two.posterior["t0"])
    assert pmc.Emulator(one).predict([[0.5] * 3])["mean"].shape == (1, 9)


def fixed_model():
    return make_case(n_components=2).model(hyperparameters="mode", discrepancy=None)


@pytest.mark.slow
def test_iterations_that_are_made_ahead_resume_and_have_their_own_density(tmp_path):
    model, options = fixed_model(), {"tune": 30, "chains": 1}
    sample_quietly(model, draws=11, checkpoint=tmp_path, **options)
    resumed, whole = (sample_quietly(model, draws=90, checkpoint=own, **options) for own in (tmp_path, None))
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(resumed[group].to_dataset(), whole[group].to_dataset())
    step, logp = pmc.CalibrationStep(model=model), model.compile_logp(mode="FAST_COMPILE")
    point = model.initial_point()
    for _ in range(5):
        point, (statistics,) = step.step(point)
        assert statistics["lp"] == pytest.approx(logp(point), rel=1e-8)
    (move,) = step._memory.moves["joint"]
    assert len(move.ahead) > 1
    step.step(model.initial_point())
    assert not move.is_alone


def test_scores_invert_and_have_their_jacobian():
    rows, bounded = np.random.default_rng(0).normal(0, 5, (50, 3)), np.array([0, 2])
    scores = to_scores(rows, bounded)
    back, log_jacobians = from_scores(scores, bounded)
    np.testing.assert_allclose(back, rows)
    slopes = (from_scores(scores + 1e-6, bounded)[0] - from_scores(scores - 1e-6, bounded)[0]) / 2e-6
    np.testing.assert_allclose(log_jacobians, np.log(slopes).sum(axis=1), atol=1e-7)
    ahead, back = (from_scores(scores[0] + own * np.eye(3), bounded) for own in (1e-6, -1e-6))
    change = (ahead[0] - back[0]) @ rows[1] + ahead[1] - back[1]
    np.testing.assert_allclose(pulled_back(scores[0], bounded, rows[1]), change / 2e-6, rtol=1e-6)
    np.testing.assert_allclose(scores[:, 0], stats.norm.ppf(special.expit(rows[:, 0])), rtol=0.01)


@pytest.mark.parametrize("name", ["functional", "scalar", "discrepancy"])
@pytest.mark.parametrize("options", [{}, {"discrepancy": pmc.Discrepancy.process()}])
def test_the_gradient_that_steers_is_that_of_the_density(name, options):
    target = Target(make_case(**CASES[name]).model(hyperparameters="mode", **options))
    every, state = np.arange(target.size), State(target, target.position_of(target.initial_point))
    row, steps = (
        state.position + np.random.default_rng(0).normal(0, 0.3, target.size),
        np.full(target.size, 1e-5),
    )
    logp, gradient = state.logp_and_grad(every, row, steps)
    ahead, back = (state.logp_many(every, row + sign * np.diag(steps)) for sign in (1, -1))
    assert logp == pytest.approx(state.moved(every, row).logp)
    np.testing.assert_allclose(gradient, (ahead - back) / (2 * steps), rtol=1e-3, atol=1e-3)


def test_a_start_with_no_density_is_named():
    with pm.Model() as model:
        make_case().model(hyperparameters="mode")
        pm.Potential("wall", pm.math.switch(model["t0"] > 0.9, 0.0, -np.inf))
    with pytest.raises(ValueError, match="'wall' is -inf"):
        sample_quietly(model)


@pytest.mark.parametrize("seed", range(3))
def test_the_density_ignores_order_units_and_offsets(seed):
    case, rng = make_case(seed, n_controls=1, sizes=(4, 5), n_bumps=2), np.random.default_rng(seed)
    dense, hyper = case.dense, case.random_hyper(rng)
    runs, outputs, entries = rng.permutation(15), rng.permutation(9), np.append(0, 1 + rng.permutation(8))
    design = pd.DataFrame(1e6 + 1e3 * dense.design[runs], columns=["x0", "t0", "t1"])
    bounds = dict.fromkeys(design, (1e6, 1e6 + 1e3))
    ensemble = pmc.Ensemble(
        design,
        1e-9 * (dense.outputs[runs][:, outputs] + 1e4),
        bounds=bounds,
        index=1e-6 * dense.grid[outputs],
    )
    observations = pmc.Observations(
        1e-9 * (dense.values[entries] + 1e4),
        index=1e-6 * dense.at[entries],
        sd=1e-9 * np.sqrt(dense.cov.diagonal()[entries]),
        controls={"x0": 1e6 + 1e3 * dense.controls[dense.experiment[entries], 0]},
    )
    plain = case.likelihood()
    case.ensemble, case.observations = ensemble, observations
    packed = case.packed(hyper, rng.random(2))
    assert case.likelihood().value_and_gradient(packed)[0] == pytest.approx(
        plain.value_and_gradient(packed)[0], abs=1e-6
    )


def test_the_mixtures_draws_density_and_perturbation_agree():
    rng = np.random.default_rng(0)
    mixture = Mixture(np.array([0.3, 0.7]), np.array([[-1.0], [2.0]]), np.array([[[0.5]], [[2.0]]]))
    parts, grid = [stats.t(8, -1, 0.5), stats.t(8, 2, 2)], np.linspace(-5, 5, 9)
    assert (
        np.ptp(
            mixture.log_density(grid[:, None]) - np.log(0.3 * parts[0].pdf(grid) + 0.7 * parts[1].pdf(grid))
        )
        < 1e-12
    )
    points = mixture.draw(20_000, rng)
    for _ in range(2):
        assert (
            stats.kstest(points[:, 0], lambda x: 0.3 * parts[0].cdf(x) + 0.7 * parts[1].cdf(x)).pvalue > 1e-3
        )
        for _ in range(5):
            points = mixture.perturb(points, 0.6, rng)


def test_a_fitted_mixture_separates_narrow_modes():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(600, 4)) * [0.01, 1, 1, 1]
    points[:, 0] += 5 * (rng.random(600) < 0.1)
    draws = fit_mixture(points, np.ones(4), rng).draw(5000, rng)[:, 0]
    assert np.mean(abs(draws) < 0.1) > 0.6
    assert np.mean(abs(draws - 5) < 0.1) > 0.05


@pytest.mark.parametrize("seed", range(5))
def test_the_search_keeps_a_narrow_mode_beside_a_broad_one(seed):
    rng, peak = np.random.default_rng(seed), np.array([1.0, -0.5, 0.5])
    narrow, broad = (
        stats.multivariate_t(peak, 0.003**2, df=3),
        stats.multivariate_normal([-2, 1, -1], 0.3**2),
    )

    def log_densities(points):
        return np.logaddexp(narrow.logpdf(points), broad.logpdf(points))

    points, mixture, _ = search(
        log_densities, Mixture.single(np.zeros(3), 4 * np.eye(3)), np.zeros(3), 400, 500, rng
    )
    draws = mixture.draw(20_000, rng)
    weights = np.exp(log_densities(draws) - mixture.log_density(draws))
    assert np.average(abs(draws - peak).max(axis=1) < 0.1, weights=weights) == pytest.approx(0.5, abs=0.05)
    assert (abs(points - peak).max(axis=1) < 0.1).mean() > 0.1
