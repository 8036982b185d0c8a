"""The sampler against reference posteriors, NUTS, quadrature and closed forms."""

from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_calib as pmc
from tests.problems import ensemble_of, make_case, sample_quietly
from tests.steps.harness import STANDARD_ERRORS, GridDistribution, assert_expectation, assert_marginal

pytestmark = pytest.mark.slow

# The sampler is tested on one plain process for each component, whose hyperparameters it moves too.
KERNEL = "squared_exponential"
calibration_model = partial(pmc.calibration_model, kernel=KERNEL, discrepancy=None)
EXACT_ERRORS = pmc.Priors(noise_precision=1.0)
LINE = ensemble_of(lambda x, theta: theta * x, {"x": (0, 3), "theta": (-2, 4)}, 30)
ON_THE_LINE = pmc.Observations([1.1, 1.9], sd=0.1, controls={"x": [1, 2]})
SLOPE = stats.norm(0.98, 0.1 / np.sqrt(5))

# The mean and sd from long runs of other programs: a prototype checked against SEPIA, and SEPIA.
COSMOLOGY = {
    "omega_m": (0.13742, 0.00358),
    "omega_b": (0.02261, 0.000564),
    "n_s": (0.96462, 0.01944),
    "w": (-1.00995, 0.1673),
    "sigma_8": (0.80062, 0.00533),
}
BALL_DROP = {"drag": (0.49521, 0.01294), "gravity": (9.9062, 0.1688)}


@pytest.mark.parametrize(
    ("problem", "options", "reference"),
    [
        (pmc.datasets.cosmology, {"n_components": 5}, COSMOLOGY),
        (pmc.datasets.ball_drop, {"n_components": 3, "discrepancy": pmc.Discrepancy.kernels(4)}, BALL_DROP),
    ],
)
def test_parity_with_the_reference_posteriors(problem, options, reference):
    model = calibration_model(
        problem().ensemble, problem().observations, priors=pmc.Priors.gpmsa(), **options
    )
    posterior = sample_quietly(model, draws=1500).posterior
    for name, (mean, sd) in reference.items():
        assert float(posterior[name].mean()) == pytest.approx(mean, abs=0.2 * sd)
        assert float(posterior[name].std()) == pytest.approx(sd, rel=0.15)


@pytest.fixture(scope="module")
def small_model():
    case = make_case(n_runs=20, n_components=2, n_controls=1, n_parameters=1, sizes=(5, 6), n_bumps=2)
    return case.model(priors=pmc.Priors.gpmsa())


@pytest.fixture(scope="module")
def own_draws(small_model):
    return sample_quietly(small_model, draws=1500).posterior


def assert_agree(first, second, names):
    """Compare the mean and the mean deviation of every entry, within their Monte Carlo errors."""
    for name in names:
        center = first[name].median(("chain", "draw"))
        for feature in (lambda draws: draws, lambda draws, center=center: abs(draws - center)):
            pair = [feature(each[name]) for each in (first, second)]
            error = np.hypot(*(az.mcse(each).to_numpy() for each in pair))
            gap = pair[0].mean(("chain", "draw")) - pair[1].mean(("chain", "draw"))
            assert (abs(gap) < STANDARD_ERRORS * error).all(), name
            assert (error < 0.2 * pair[0].std(("chain", "draw"))).all(), name


def test_nuts_agrees_on_every_variable(small_model, own_draws):
    idata = pm.sample(
        600,
        tune=400,
        chains=2,
        cores=1,
        model=small_model,
        nuts_sampler="pymc",
        random_seed=1,
        progressbar=False,
    )
    assert_agree(own_draws, idata.posterior, [rv.name for rv in small_model.free_RVs])
    assert pmc.predict(idata.isel(draw=slice(5)))["reality"].shape == (2, 5, 11)


def test_the_classic_sampler_agrees_on_every_variable(small_model, own_draws):
    idata = sample_quietly(
        small_model, draws=2000, tune=300, step=pmc.OneAtATimeMetropolis(model=small_model)
    )
    assert_agree(own_draws, idata.posterior, [rv.name for rv in small_model.free_RVs])


def test_a_line_through_two_points_and_the_users_own_variables():
    with pm.Model() as model:
        calibration_model(LINE, ON_THE_LINE, priors=EXACT_ERRORS)
        pm.Normal("far_data", pm.Normal("far", 0, 1e4), 0.01, observed=500.0)
        pm.Poisson("count", 3.0)
        pm.Normal(
            "pick_data",
            pm.math.constant([0.0, 1.0, 5.0])[pm.Categorical("pick", [0.2, 0.3, 0.5])],
            1.0,
            observed=0.5,
        )
    posterior = sample_quietly(model).posterior
    assert_marginal(posterior["theta"], SLOPE)
    assert_marginal(posterior["far"], stats.norm(500, 0.01))
    assert_marginal(posterior["count"], stats.poisson(3))
    assert_expectation(posterior["pick"] == 1, 0.6, bias=1e-4)


def test_many_variables_of_the_users_are_moved_by_gradients():
    scales = np.logspace(-2, 2, 25)
    with pm.Model() as model:
        calibration_model(LINE, ON_THE_LINE, priors=EXACT_ERRORS, hyperparameters="mode")
        pm.Normal("others", model["theta"] * scales, scales, shape=25)
    posterior = sample_quietly(model, draws=600, tune=150).posterior
    assert_marginal(posterior["theta"], SLOPE)
    for position in (0, 12, 24):
        assert_marginal(
            posterior["others"][..., position] / scales[position], stats.norm(0.98, np.hypot(1, SLOPE.std()))
        )


def test_uninformative_data_return_the_priors():
    ensemble = ensemble_of(lambda a, b, c, d: a + b * c + d, dict.fromkeys("abcd", (0, 1)), 20)
    with pm.Model() as model:
        chosen = {
            "b": pm.Beta("b", 2, 5),
            "c": pm.Normal.dist(1.2, 0.5),
            "d": pm.math.exp(pm.Normal("log_d", 0.3, 1)),
        }
        calibration_model(ensemble, pmc.Observations([1.0], sd=1e6), parameters=chosen)
    posterior = sample_quietly(model).posterior
    assert_expectation(abs(posterior["a"] - 0.5) > 0.45, 0.1)
    assert_marginal(posterior["b"], stats.beta(2, 5))
    assert_marginal(posterior["c"], stats.truncnorm(-2.4, -0.4, 1.2, 0.5))
    assert_marginal(posterior["log_d"], stats.truncnorm(-np.inf, -0.3, 0.3, 1))


def test_the_emulators_variance_keeps_theta_from_collapsing():
    ensemble = ensemble_of(lambda t: np.sin(4 * t) + 3 * t, {"t": (0, 1)}, 5)
    emulator = pmc.Emulator.fit(ensemble, kernel=KERNEL)
    grid = np.linspace(0, 1, 20_001)
    predicted = emulator.predict(grid)
    truth = GridDistribution(
        grid, stats.norm.logpdf(2.1, predicted["mean"], np.hypot(predicted["sd"], 1e-6))[:, 0]
    )
    model = pmc.calibration_model(emulator, pmc.Observations([2.1], sd=1e-6), priors=EXACT_ERRORS)
    assert truth.var() > 1e-3**2
    assert_marginal(sample_quietly(model).posterior["t"], truth)


@pytest.mark.parametrize("tune", [0, 300])
def test_every_chain_finds_both_modes_in_proportion(tune):
    ensemble, prior = ensemble_of(lambda t: t**2, {"t": (-1, 1)}, 20), stats.norm(0.5, 0.7)
    observations = pmc.Observations([0.49], sd=0.003)
    model = calibration_model(ensemble, observations, parameters={"t": pm.Normal.dist(0.5, 0.7)})
    shares = (sample_quietly(model, chains=3, tune=tune).posterior["t"] > 0).mean("draw")
    np.testing.assert_allclose(shares, prior.pdf(0.7) / prior.pdf([0.7, -0.7]).sum(), atol=0.05)


def test_every_chain_finds_both_modes_of_a_prior():
    modes = pm.Normal.dist([-1.0, 3.0], 0.01)
    chosen = {"theta": pm.Mixture.dist([0.3, 0.7], modes)}
    vague = pmc.Observations([1.0], sd=1e4, controls={"x": [1]})
    model = pmc.calibration_model(LINE, vague, parameters=chosen, discrepancy=None)
    shares = (sample_quietly(model, chains=3).posterior["theta"] > 1).mean("draw")
    np.testing.assert_allclose(shares, 0.7, atol=0.07)


def test_a_thin_ring_is_covered_evenly():
    ensemble = ensemble_of(lambda a, b: a**2 + b**2, {"a": (-1, 1), "b": (-1, 1)}, 40)
    model = calibration_model(ensemble, pmc.Observations([0.5], sd=0.005), priors=EXACT_ERRORS)
    posterior = sample_quietly(model, draws=500).posterior
    assert_marginal(np.arctan2(posterior["a"], posterior["b"]), stats.uniform(-np.pi, 2 * np.pi))
    assert_marginal(posterior["a"] ** 2 + posterior["b"] ** 2, stats.norm(0.5, 0.005))


@pytest.mark.parametrize("n_experiments", [4, 24])
def test_a_hierarchy_over_experiments_meets_its_closed_form(n_experiments):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, n_experiments)
    y = rng.normal(rng.normal(1, 0.3, n_experiments) * x, 0.2)
    with pm.Model() as model:
        slopes = pm.Normal("theta", pm.Normal("mu", 1, 0.5), 0.3, shape=n_experiments)
        observations = pmc.Observations(y, sd=0.2, controls={"x": x})
        calibration_model(
            LINE, observations, parameters={"theta": slopes}, priors=EXACT_ERRORS, hyperparameters="mode"
        )
    precisions = np.append(1 / (0.3**2 + (0.2 / x) ** 2), 1 / 0.5**2)
    truth = stats.norm(precisions @ np.append(y / x, 1) / precisions.sum(), precisions.sum() ** -0.5)
    assert_marginal(sample_quietly(model, draws=600, tune=150).posterior["mu"], truth)


def test_a_category_is_calibrated():
    rng, offsets = np.random.default_rng(0), {"low": 0.0, "middle": 0.1, "high": 1.0}
    design = {"kind": list(offsets) * 10, "t": rng.random(30)}
    outputs = np.column_stack([[offsets[kind] for kind in design["kind"]], design["t"]])
    ensemble = pmc.Ensemble(design, outputs, categorical=["kind"], bounds={"t": (0, 1)})
    model = calibration_model(ensemble, pmc.Observations([0.1, 0.5], sd=0.1), priors=EXACT_ERRORS)
    codes = sample_quietly(model).posterior["kind"]
    assert_expectation(codes == ensemble.inputs.categories["kind"].index("middle"), 1 / (1 + np.exp(-0.5)))


def test_a_saved_emulator_and_the_approximations_give_the_same_slope():
    saved = sample_quietly(pmc.emulator_model(LINE, kernel=KERNEL), draws=100, tune=50)
    for source, options in ((saved, {}), (LINE, {"neighbours": 20, "kernel": KERNEL})):
        model = pmc.calibration_model(source, ON_THE_LINE, priors=EXACT_ERRORS, **options)
        idata = sample_quietly(model, draws=400, tune=50)
        assert "calib_modular" in idata.constant_data
        assert_marginal(idata.posterior["theta"], SLOPE)
        assert_expectation(
            pmc.predict(idata, controls={"x": [3]}, random_seed=0)["reality"][..., 0, 0], 3 * 0.98
        )
    with pytest.raises(ValueError, match="'kernel' cannot be changed"):
        pmc.calibration_model(saved, ON_THE_LINE, kernel="matern32")


def test_modes_are_found_among_many_noise_groups():
    ensemble = ensemble_of(lambda t: t**2, {"t": (-1, 2)}, 20)
    observations = pmc.Observations(np.full(24, 0.49), sd=0.05, noise_group=np.arange(24))
    model = calibration_model(ensemble, observations, hyperparameters="mode")
    assert_expectation(sample_quietly(model, draws=400, tune=100).posterior["t"] < 0, 0.5)


def test_modes_are_found_among_many_inputs():
    bounds = {f"t{k}": (-1, 1) for k in range(24)}
    ensemble = ensemble_of(lambda *inputs: inputs[17] ** 2 + 0.001 * sum(inputs), bounds, 80)
    model = pmc.calibration_model(ensemble, pmc.Observations([0.49], sd=0.02), priors=EXACT_ERRORS)
    posterior = sample_quietly(model, chains=1, draws=600, tune=100).posterior
    assert_expectation(posterior["t17"] < 0, 0.5)
    assert_marginal(posterior["t3"], stats.uniform(-1, 2), fewest=100)
