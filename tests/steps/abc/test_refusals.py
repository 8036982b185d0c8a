"""A run whose draws are not the posterior is refused, and one that is only a little off is not."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_calib as pmc
from pymc_calib.models.abc.estimators import SyntheticKernelDensity, SyntheticNormal
from pymc_calib.steps.abc.distortion import distortion
from pymc_calib.steps.abc.findings import MOST_DISTORTION, refusals
from pymc_calib.steps.abc.metric import Metric
from pymc_calib.steps.abc.modes import Missed
from tests.steps.abc.problems import posterior_of, two_crescents, vectorized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def signs(rng, size):
    return rng.choice([-1, 1], size) + rng.normal(0, 0.1, size)


def judged(simulate, size, *, kind=SyntheticNormal, epsilon=0.0, n_simulations=15):
    """Judge runs at 400 values of a shift, which is drawn from its normal posterior."""
    rng = np.random.default_rng(0)
    shifts = rng.normal(size=(400, 1))
    runs = simulate(shifts[:, None], rng, (400, n_simulations, size))
    runs[::3, 0] = np.nan
    return distortion(kind(np.zeros(size), np.full(size, epsilon)), shifts, runs, runs[..., 0].size, rng)


@pytest.mark.parametrize("shape", [0.5, 1, 2])
def test_the_distortion_is_near_the_distance_between_the_true_and_the_synthetic_posterior(shape):
    noise, grid = stats.gamma(shape, loc=-(shape**0.5), scale=shape**-0.5), np.linspace(-8, 8, 3201)
    # The test blurs both densities a little, and so must the truth.
    blur = stats.norm.pdf(grid, 0, 0.15)
    true = np.convolve(np.diff(noise.cdf(np.append(grid, np.inf))), blur / blur.sum(), "same")
    expected = np.abs(true - np.diff(stats.norm.cdf(np.append(grid, np.inf)))).sum() / 2
    found = judged(lambda shift, rng, size: shift + noise.rvs(size, rng), 1, n_simulations=40)
    assert found.share == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    ("simulate", "size", "options", "is_refused"),
    [
        (lambda shift, rng, size: shift + signs(rng, size), 1, {}, True),
        (lambda shift, rng, size: shift + signs(rng, size), 1, {"kind": SyntheticKernelDensity}, True),
        (
            lambda shift, rng, size: (
                (shift + signs(rng, size)) * [0, 1] + rng.normal(0, 5, size[:2])[..., None]
            ),
            2,
            {},
            True,
        ),
        (lambda shift, rng, size: shift + signs(rng, size), 1, {"epsilon": 1.5}, False),
        (
            lambda shift, rng, size: np.where([1, 0], shift + rng.normal(size=size), signs(rng, size)),
            2,
            {},
            False,
        ),
        (lambda shift, rng, size: shift + rng.normal(size=size), 1, {"n_simulations": 3}, False),
        (
            lambda shift, rng, size: 1e-9 * (shift + rng.gamma(10, size=size) - 10),
            10,
            {"n_simulations": 30},
            False,
        ),
        (lambda shift, rng, size: rng.poisson(4 + 0.3 * shift, size) - 4.0, 10, {"n_simulations": 30}, False),
    ],
    ids=[
        "two peaks",
        "with a kde",
        "in a difference",
        "under a wide tolerance",
        "idle",
        "few runs",
        "skewed",
        "counts",
    ],
)
def test_only_a_shape_that_matters_is_refused(simulate, size, options, is_refused):
    assert (judged(simulate, size, **options).share > MOST_DISTORTION) == is_refused


def test_chains_that_never_meet_are_refused_unless_they_are_short():
    inputs = np.random.default_rng(0).normal(size=(3, 200, 2))
    assert not refusals({"y_inputs": inputs}, ["y"])
    inputs[2, :, 1] += 8
    assert not refusals({"y_inputs": inputs}, ["y"])  # A slow chain may lie so far off.
    inputs[2, :, 1] += 8
    assert "and 2 never meet: one keeps input 1" in refusals({"y_inputs": inputs}, ["y"])["modes"]
    assert not refusals({"y_inputs": inputs[:, :20]}, ["y"])


@pytest.mark.parametrize(
    ("sides", "mass"),
    [([0, 0, 1, 1] * 50, 0), ([0] * 100 + [1] * 100, 0.5), (([0] * 19 + [1]) * 10, 0.5)],
    ids=["comes and goes", "one hop", "only its tail crosses"],
)
def test_a_region_is_missed_unless_the_draws_weigh_it(sides, mass):
    missed = Missed(Metric(np.zeros(1), np.ones(1), np.ones(1)), np.array([8.0]), 0.5)
    for side in sides:
        missed.follow(np.array([8.0 * side]))
    assert missed.mass == mass


@pytest.fixture(scope="module")
def two_peaks():
    with pm.Model() as model:
        simulator = pmc.Simulator(lambda theta, rng: theta + signs(rng, 1), shape=1, stochastic=True)
        pmc.SyntheticLikelihood("y", simulator, pm.Normal("theta", 0, 3), observed=[0.0])
    return model


@pytest.mark.slow
def test_a_statistic_with_two_peaks_is_refused_and_the_draws_are_kept(two_peaks, tmp_path):
    options = {
        "draws": 30,
        "tune": 150,
        "chains": 1,
        "random_seed": 0,
        "progressbar": False,
        "checkpoint": tmp_path,
    }
    for _ in range(2):  # The second call only reads the checkpoint.
        with pytest.raises(ValueError, match=r"'y' are too far from.*LearnedLikelihood") as refusal:
            pmc.sample(two_peaks, step=pmc.ABCMetropolis(model=two_peaks), **options)
        assert refusal.value.idata.posterior.sizes["draw"] == 30
    assert "distortion" in [own.kind for own in pmc.check(refusal.value.idata).findings if own.is_warning]


@pytest.mark.slow
def test_pm_sample_stops_at_the_end_of_warm_up(two_peaks):
    step = pmc.HamiltonianABC(model=two_peaks)
    with pytest.raises(ValueError, match="too far from"):
        pm.sample(10**5, tune=100, chains=1, step=step, model=two_peaks, random_seed=0, progressbar=False)


@pytest.mark.slow
def test_each_chain_alone_finds_the_crescent_that_it_misses():
    with pytest.raises(ValueError, match=r"separate modes.*LearnedLikelihood") as refusal:
        posterior_of(two_crescents(), draws=1, tune=100, chains=3)
    np.testing.assert_allclose(refusal.value.idata.sample_stats["missed_mass"], 0.5, atol=0.3)


@pytest.mark.slow
def test_a_mode_that_only_the_spread_shows_is_found():
    with pm.Model() as model:
        simulator = vectorized(lambda theta, z: theta[:, :1] + theta[:, 1:] * z, 500)
        data = 1 + 2 * stats.norm.ppf(np.linspace(0.001, 0.999, 500))
        theta = pm.Uniform("theta", -5, 5, shape=2)
        pmc.SyntheticLikelihood("y", simulator, theta, observed=data, summary=lambda x: (x.mean(), x.std()))
    with pytest.raises(ValueError, match="separate modes"):
        posterior_of(model, pmc.ABCMetropolis(model=model), draws=1, tune=200)


@pytest.mark.slow
def test_a_mode_that_the_prior_makes_negligible_is_no_reason_to_refuse():
    with pm.Model() as model:
        square = vectorized(lambda theta, z: theta**2 + 0.1 * z, 1)
        pmc.SyntheticLikelihood("y", square, pm.Normal("mu", 1.2, 1), observed=[4.0])
    idata = posterior_of(model, pmc.ABCMetropolis(model=model), draws=1, tune=100)
    # The other mode has e^-4.8 of the weight.
    assert idata.posterior["mu"].item() > 0
    assert idata.sample_stats["missed_mass"].item() < 0.03
