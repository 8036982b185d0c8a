import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_calib as pmc
from tests.analysis import sparse_designs
from tests.steps.abc.problems import Smooth

BOUNDS = {"a": (-3, 3), "b": (-3, 3)}


def density_of(model):
    """The log density of the likelihood terms, with `theta` in its own units."""
    model = pm.model.transform.remove_value_transforms(model)
    return model.compile_fn(model.datalogp, inputs=model.value_vars, mode="FAST_COMPILE")


@pytest.mark.slow
def test_five_thousand_calls_give_the_posterior_of_smooth():
    problem = Smooth(2)
    design = pmc.latin_hypercube(BOUNDS, 200, random_seed=0)
    surrogate = pmc.Surrogate.from_simulator(
        problem.simulator, design, replicates=25, bounds=BOUNDS, random_seed=0, progressbar=False
    )
    with pm.Model() as model:
        surrogate.likelihood("y", pm.Normal("theta", shape=2), observed=problem.observed, epsilon=0.1)
    idata = pmc.sample(model, draws=600, tune=200, chains=1, random_seed=0, progressbar=False)
    theta, (mean, sd) = idata.posterior["theta"], problem.moments()
    assert problem.simulator.calls == 5000
    assert pmc.check(idata).likelihood["reach"] > 0.1
    np.testing.assert_allclose((theta.mean(("chain", "draw")) - mean) / sd, 0, atol=0.25)
    np.testing.assert_allclose(theta.std(("chain", "draw")), sd, rtol=0.2)


@pytest.fixture(scope="module")
def runs():
    rng, theta = np.random.default_rng(0), np.repeat(np.linspace(-1, 1, 40), 50)[:, None]
    noise = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], len(theta))
    return theta, (np.hstack([theta, theta**2]) + 0.2 * np.exp(theta) * noise) * [1e-5, 1e5]


@pytest.fixture(scope="module")
def surrogate(runs):
    return pmc.Surrogate(*runs)


def test_it_learns_means_noise_and_correlation_in_any_units(surrogate):
    at = np.array([[-0.5], [0.5]])
    predicted = surrogate.predict(at) / np.array([1e-5, 1e5])
    assert np.all(np.abs(predicted["mean"] - np.hstack([at, at**2])) < 4.5 * predicted["sd"])
    assert predicted["sd"].max() < 0.05
    assert repr(surrogate).startswith("Surrogate of 2 statistics from 40 points")
    np.testing.assert_allclose(predicted["noise_sd"], 0.2 * np.exp(at) * [1, 1], rtol=0.12)
    assert surrogate.correlation[0, 1] == pytest.approx(0.8, abs=0.04)


@pytest.mark.slow
def test_its_moments_are_offered_as_emulators(surrogate):
    at = np.array([[0.5]])
    np.testing.assert_allclose(surrogate.mean.predict(at)["mean"] / [1e-5, 1e5], [[0.5, 0.25]], atol=0.05)
    np.testing.assert_allclose(
        np.exp(surrogate.log_variance.predict(at)["mean"] / 2) / [1e-5, 1e5], 0.33, rtol=0.12
    )


@pytest.mark.slow
def test_every_statistic_of_a_long_output_is_predicted():
    rng, theta, shape = np.random.default_rng(0), np.linspace(0, 1, 600)[:, None], np.linspace(1, 2, 30)
    predicted = pmc.Surrogate(theta, rng.normal(theta * shape, 0.1)).predict([[0.5]])
    np.testing.assert_allclose(predicted["mean"][0], 0.5 * shape, atol=0.04)


def curve_of(model, grid):
    density = density_of(model)
    return np.array([density({"theta": value}) for value in grid])


def moments_of(log_density, grid):
    weights = special.softmax(log_density)
    return (mean := weights @ grid), np.sqrt(weights @ (grid - mean) ** 2)


@pytest.mark.slow
def test_the_likelihood_adds_the_tolerance_and_stops_at_the_bounds(surrogate):
    with pm.Model() as model:
        surrogate.likelihood("y", 2 * pm.Normal("theta"), observed=[3e-6, 2e4], epsilon=[2e-6, 0])
    grid = np.linspace(-0.49, 0.49, 99)
    true = [
        stats.multivariate_normal.logpdf(
            [0.3, 0.2], [x, x**2], 0.04 * np.exp(2 * x) * np.array([[1, 0.8], [0.8, 1]]) + np.diag([0.04, 0])
        )
        for x in 2 * grid
    ]
    (mean, sd), (true_mean, true_sd) = moments_of(curve_of(model, grid), grid), moments_of(true, grid)
    assert mean == pytest.approx(true_mean, abs=0.25 * true_sd)
    assert sd == pytest.approx(true_sd, rel=0.15)
    assert curve_of(model, [0.55]) == -np.inf


@pytest.mark.slow
def test_ten_log_normal_values_give_their_posterior():
    rng, theta = np.random.default_rng(0), np.repeat(np.linspace(-2, 2, 100), 20)[:, None]
    surrogate, grid = pmc.Surrogate(theta, rng.lognormal(theta, 1, (2000, 10))), np.linspace(-1.9, 1.9, 77)
    for data in rng.lognormal(0, 1, (3, 10)):
        with pm.Model() as model:
            surrogate.likelihood("y", pm.Uniform("theta", -2, 2), observed=data)
        mean, sd = moments_of(curve_of(model, grid), grid)
        assert mean == pytest.approx(np.log(data).mean(), abs=0.5 * 0.1**0.5)
        assert sd == pytest.approx(0.1**0.5, rel=0.2)


@pytest.mark.slow
def test_runs_that_fail_when_they_are_large_do_not_bias_the_posterior():
    rng, theta = np.random.default_rng(0), np.repeat(np.linspace(-2, 2, 100), 30)[:, None]
    outputs = rng.normal(theta, 0.5)
    with pytest.warns(UserWarning, match=f"{(outputs > 0.8).sum()} of 3000 runs failed"):
        surrogate = pmc.Surrogate(theta, np.where(outputs > 0.8, np.nan, outputs))
    with pm.Model() as model:
        surrogate.likelihood("y", pm.Uniform("theta", -2, 2), observed=[0.4])
    grid = np.linspace(-1.9, 1.9, 77)
    np.testing.assert_allclose(moments_of(curve_of(model, grid), grid), [0.4, 0.5], atol=0.1)


def test_data_or_a_prior_beyond_the_runs_are_refused_and_leave_the_model_as_it_was(surrogate):
    with pm.Model() as model:
        with pytest.raises(ValueError, match="unlike anything simulated"):
            surrogate.likelihood("y", pm.Normal("theta"), observed=[1, 1])
        with pytest.raises(ValueError, match="almost wholly outside"):
            surrogate.likelihood("y", pm.Normal("far", 1.3, 0.05), observed=[0, 0])
    assert list(model.named_vars) == ["theta", "far"]


@pytest.mark.slow
def test_a_design_that_is_too_coarse_for_the_simulator_is_refused_or_right():
    rng, theta = np.random.default_rng(0), np.repeat(np.linspace(0, 1, 25), 40)[:, None]
    surrogate, grid = (
        pmc.Surrogate(theta, np.sin(90 * theta**2) + rng.normal(0, 0.05, theta.shape)),
        np.linspace(0, 1, 401),
    )
    with pm.Model() as model:
        try:
            surrogate.likelihood("y", pm.Uniform("theta"), observed=[0.5])
        except ValueError as refusal:
            assert "More points" in str(refusal)
            return
    learnt = special.softmax(curve_of(model, grid))
    true = special.softmax(-(((np.sin(90 * grid**2) - 0.5) / 0.05) ** 2) / 2)
    assert true[learnt < np.quantile(learnt, 0.5) / 10].sum() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["three curves, noise 0.02", "exponential noise"])
def test_a_sparse_design_gives_the_posterior(name):
    errors, ratios = sparse_designs.errors(sparse_designs.PROBLEMS[name], seed=0)
    assert errors.max() < 0.35
    np.testing.assert_allclose(ratios, 1, atol=0.2)


def test_between_few_points_the_uncertainty_covers_the_truth_and_widens_the_likelihood():
    rng = np.random.default_rng(0)
    surrogate = sparse_designs.fitted(sparse_designs.noisy_curves(0.002, 12, 10), rng)
    at = rng.uniform([0, 1], [2, 3], (50, 2))
    predicted, true = surrogate.predict(at), sparse_designs.curves(at)
    assert (np.abs(predicted["mean"] - true) < 3 * predicted["sd"]).mean() > 0.9
    np.testing.assert_allclose(np.median(predicted["noise_sd"]), 0.002, rtol=0.25)
    assert predicted["sd"].median() > 0.002
    at_truth = [surrogate._density.log_density(theta[None], y)[0] for theta, y in zip(at, true, strict=True)]
    assert np.median(at_truth) > 0  # With the noise alone, errors of this size would give far less.


def test_bad_input(runs, surrogate):
    theta, outputs = runs
    with pytest.raises(ValueError, match="at least 50"):
        pmc.Surrogate(theta[::50], outputs[::50])
    with pytest.raises(ValueError, match="2000 rows"):
        pmc.Surrogate(theta, outputs[1:])
    with pytest.raises(ValueError, match=r"\[1\] never vary"):
        pmc.Surrogate(theta, outputs * [1, 0])
    with pytest.raises(TypeError, match="stochastic=True"):
        pmc.Surrogate.from_simulator(pmc.Simulator(np.sin, shape=1), theta)
    with pm.Model(), pytest.raises(ValueError, match="one value for each"):
        surrogate.likelihood("y", pm.Normal("theta", shape=2), observed=[0, 0])


def test_a_statistic_without_noise_is_emulated_too(runs):
    theta, outputs = runs
    surrogate = pmc.Surrogate(theta, np.column_stack([outputs[:, 0], np.sin(theta)]))
    predicted = surrogate.predict([[0.3]])
    assert predicted["mean"][0, 1] == pytest.approx(np.sin(0.3), abs=1e-3)
    assert predicted["noise_sd"][0, 1] < 1e-3


def test_few_replicates_do_not_weaken_the_correlation():
    rng, theta = np.random.default_rng(0), np.repeat(np.linspace(-1, 1, 300), 2)[:, None]
    noise = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], len(theta))
    assert pmc.Surrogate(theta, theta + 0.1 * noise).correlation[0, 1] == pytest.approx(0.9, abs=0.04)


def test_an_error_carries_the_runs_and_another_simulator_is_refused(tmp_path):
    def fit(factor, **options):
        simulator = pmc.Simulator(lambda theta, rng: factor * rng.normal(theta), shape=1, stochastic=True)
        options |= {"replicates": 2, "checkpoint": tmp_path, "progressbar": False}
        return pmc.Surrogate.from_simulator(simulator, {"a": [0.0, 1.0, 2.0]}, **options)

    with pytest.raises(ValueError, match="takes at least 5") as first:
        fit(1)
    assert len(first.value.runs) == 6
    with pytest.raises(ValueError, match="What differs: simulator > factor"):
        fit(2)
    with pytest.raises(ValueError, match="takes at least 5") as second:
        fit(2, same_simulator=True)
    np.testing.assert_array_equal(list(second.value.runs["output"]), list(first.value.runs["output"]))
