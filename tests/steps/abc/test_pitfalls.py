"""Models and simulators that could give a wrong posterior without a word."""

from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_calib as pmc
from tests.steps.abc.problems import posterior_of, vectorized

SQUARE = vectorized(lambda theta, z: theta**2 + 0.1 * z, 1)


def model_of(simulator, observed, prior_mean=0.0, **options):
    with pm.Model() as model:
        pmc.SyntheticLikelihood("y", simulator, pm.Normal("mu", prior_mean, 3), observed=observed, **options)
    return model


def test_theta_from_outside_the_model_is_refused():
    with pm.Model():
        stale = pm.Normal("mu")
    with pm.Model():
        pm.Normal("mu")
        for theta in (stale, [2 * stale], pm.Normal.dist()):
            with pytest.raises(ValueError, match="not a variable of this model"):
                pmc.SyntheticLikelihood("y", SQUARE, theta, observed=[4.0])


@pytest.mark.slow
@pytest.mark.parametrize("prior_mean", [0.0, 1.0])
def test_a_second_mode_is_refused_with_its_weight(prior_mean):
    with (
        pytest.warns(UserWarning, match="a second region"),
        pytest.raises(ValueError, match="separate modes") as refusal,
    ):
        posterior_of(model_of(SQUARE, [4.0], prior_mean), draws=20, tune=100, chains=2)
    last = refusal.value.idata.isel(draw=-1)
    assert last.sample_stats["other_mode"].all()
    weights = special.expit(-np.sign(last.posterior["mu"]) * 4 * prior_mean / 9)
    np.testing.assert_allclose(last.sample_stats["missed_mass"], weights, atol=0.08)


@pytest.mark.slow
def test_one_mode_is_not_reported_as_two():
    model = model_of(vectorized(lambda theta, z: theta**3 + theta + 0.1 * z, 1), [4.0])
    assert not posterior_of(model, draws=5, tune=100, chains=4).sample_stats["other_mode"].any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_chain_keeps_to_the_mode_nearest_its_initvals():
    starts = np.array([-1.2, 1.5, -3.0, 2.5])
    options = {"draws": 50, "tune": 100, "cores": 1, "random_seed": 0, "progressbar": False}
    with pytest.raises(ValueError, match="separate modes") as refusal:
        pmc.sample(model_of(SQUARE, [4.0], 1.0), initvals=[{"mu": mu} for mu in starts], **options)
    np.testing.assert_allclose(
        refusal.value.idata.posterior["mu"].mean("draw"), 2 * np.sign(starts), atol=0.1
    )


@pytest.mark.parametrize("epsilon", [0.0, 0.5])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_singular_estimates_are_refused(epsilon):
    counts = pmc.Simulator(lambda theta, rng: rng.poisson(np.exp(min(theta[0], 9))), shape=1, stochastic=True)
    model = model_of(counts, [0], epsilon=epsilon)
    with nullcontext() if epsilon else pytest.raises(ValueError, match="singular covariance"):
        posterior_of(model, pmc.ABCMetropolis(model=model), draws=200, tune=100)


@pytest.mark.slow
def test_noise_that_a_time_limit_freezes_is_reported():
    own = np.random.default_rng(0)
    frozen = pmc.Simulator(lambda theta, rng: theta + own.normal(), shape=1, stochastic=True, timeout=60)
    model = model_of(frozen, [0.0], epsilon=0.1, n_simulations=2)
    with pytest.warns(UserWarning, match="same statistics for all seeds"):
        posterior_of(model, pmc.ABCMetropolis(proposal_covariance=1, model=model), draws=1, tune=0)


def test_a_time_limit_leaves_the_global_generator_random():
    normal = np.random.normal
    legacy = pmc.Simulator(lambda theta, rng: normal(theta), shape=1, stochastic=True, timeout=60)
    assert len(np.unique(legacy.run(np.zeros((3, 1)), [0, 1, 2]))) == 3


@pytest.mark.slow
def test_a_prior_whose_parent_can_make_it_invalid_is_sampled():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, pm.Normal("scale", 2, 1))
        pmc.SyntheticLikelihood("y", vectorized(lambda theta, z: theta + 0.1 * z, 1), mu, observed=[1.0])
    assert posterior_of(model, draws=300, tune=200).posterior["mu"].mean() == pytest.approx(1, abs=0.05)


def test_an_error_in_the_summary_shows_the_run():
    model = model_of(SQUARE, [4.0], summary=lambda output: [1 / int(output[0] < 10)])
    with pytest.raises(ZeroDivisionError, match=r"a run at theta = .*return NaN"):
        posterior_of(model, draws=1, tune=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_checkpoint_of_an_unseeded_simulator_resumes(tmp_path):
    own = np.random.default_rng(0)
    model = model_of(pmc.Simulator(lambda theta, rng: own.normal(theta), shape=1, stochastic=True), [0.0])
    options = {
        "tune": 10,
        "chains": 1,
        "random_seed": 0,
        "progressbar": False,
        "checkpoint": tmp_path / "run",
    }
    short, long = (pmc.sample(model, step=pmc.ABCMetropolis(model=model), draws=n, **options) for n in (5, 9))
    np.testing.assert_array_equal(long.posterior["mu"][:, :5], short.posterior["mu"])
    assert long.posterior.sizes["draw"] == 9
