import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_calib as pmc


def check(function, observed, *, likelihood=pmc.SyntheticLikelihood, at=2.0, **options):
    with pm.Model():
        simulator = pmc.Simulator(function, shape=np.shape(observed), stochastic=True)
        likelihood("y", simulator, pm.LogNormal("theta", 0, 3), observed=observed, **options)
        result = pmc.pilot_check(point={"theta": at}, random_seed=0)
    assert result.calls == simulator.calls
    return result


def test_a_well_behaved_simulator_has_no_findings():
    result = check(lambda theta, rng: theta + rng.normal(size=2), [2.5, 1.5])
    assert (result.findings, result.repeatable, result.recommended_simulations) == ([], True, 10)
    assert result.smoothness == pytest.approx(1)
    assert result.reach == pytest.approx(stats.chi2.sf(0.5, 2), abs=0.1)
    np.testing.assert_allclose(result.statistics[["mean", "sd"]], [[2, 1]] * 2, atol=0.2)
    assert "No problem" in repr(result)


def test_the_noise_and_the_recommendation_match_direct_replicates():
    observed, rng = 2 + np.resize([1.0, -1.0], 10), np.random.default_rng(0)

    def noise(count):
        batches = rng.normal(2, 1, (400, count, 10))
        return np.std(
            [stats.multivariate_normal.logpdf(observed, x.mean(0), np.cov(x.T, ddof=0)) for x in batches]
        )

    result = check(lambda theta, rng: theta + rng.normal(size=10), observed, n_simulations=20)
    assert result.log_likelihood_sd == pytest.approx(noise(20), rel=0.4)
    assert 0.8 < noise(result.recommended_simulations) < 1.7
    assert "too noisy" in repr(result)


@pytest.mark.parametrize(
    ("function", "observed", "options", "finding"),
    [
        (
            lambda theta, rng: rng.gamma(theta[0], size=3000)[-1],
            2.0,
            {},
            "not smooth",
        ),
        (lambda theta, rng: theta + np.random.default_rng().normal(), 2.0, {}, "two answers"),
        (lambda theta, rng: theta * rng.lognormal(), 2.0, {}, "far from normal"),
        (lambda theta, rng: theta + rng.normal() + rng.normal(0, 0.1, 2), [1.5, 2.5], {}, "does not reach"),
        (
            lambda theta, rng: theta + rng.normal() * np.ones(2),
            [2, 2],
            {"covariance": "diagonal"},
            "correlation",
        ),
        (lambda theta, rng: theta, 2.0, {"epsilon": 0.1}, "same statistics"),
    ],
)
def test_each_problem_is_named(function, observed, options, finding):
    assert any(finding in text for text in check(function, observed, **options).findings)


def test_failures_and_an_empty_ball():
    result = check(
        lambda theta, rng: theta[0] + rng.normal() if rng.random() < 0.7 else np.nan,
        50.0,
        likelihood=pmc.KernelLikelihood,
        epsilon=0.1,
        kernel="ball",
    )
    assert result.failure_share == pytest.approx(0.3, abs=0.09)
    assert (result.log_likelihood_sd, result.recommended_simulations) == (np.inf, None)


def test_bad_input():
    simulator = pmc.Simulator(lambda theta, rng: theta + rng.normal(), shape=1, stochastic=True)
    with pm.Model():
        theta = pm.LogNormal("theta", 0, 3)
        for name in ("first", "second"):
            pmc.SyntheticLikelihood(name, simulator, theta, observed=[1.0])
        with pytest.raises(ValueError, match="'first', 'second'"):
            pmc.pilot_check()
        with pytest.raises(ValueError, match=r"free variables \['theta'\]"):
            pmc.pilot_check(name="first", point={"thata": 1})
        with pytest.raises(ValueError, match="inside the priors"):
            pmc.pilot_check(name="first", point={"theta": -1.0})
