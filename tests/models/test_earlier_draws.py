"""A prior that is fitted to an earlier result's draws.

Densities are held to closed forms, and posteriors to importance sampling.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from tests.analysis.results import result_at
from tests.models.direct.helpers import stored_at

BOUNDS = {"a": (0.1, 10), "b": (0, 2), "c": (-1, 1)}
PLAIN = {"discrepancy": None, "priors": pmc.Priors(noise_precision=1.0)}
NORMAL = stats.multivariate_normal([0.3, 1.0], 0.1**2 * np.array([[1, -0.9], [-0.9, 1]]))


def total(theta):
    return np.array([sum(own for own in theta if not isinstance(own, str))])


def model_of(parameters, bounds=BOUNDS, value=2.5, **options):
    observations = pmc.Observations([value], sd=0.1)
    return pmc.calibration_model(total, observations, bounds=bounds, parameters=parameters, **PLAIN | options)


def posterior(**draws):
    return az.from_dict({"posterior": {name: np.array([own]) for name, own in draws.items()}})


def forward_draws(model, names, count=600):
    return np.array(pm.draw([model[name] for name in names], count, random_seed=0, mode="FAST_COMPILE"))


@pytest.fixture(scope="module")
def earlier():
    log_a, b = NORMAL.rvs(4000, random_state=0).T
    return posterior(a=np.exp(log_a), B=b, other=b)


@pytest.fixture(scope="module")
def model(earlier):
    return model_of(earlier, log_inputs=["a"])


@pytest.mark.slow
def test_the_density_and_the_forward_draws_are_the_earlier_posteriors(model):
    assert [own.name for own in model.free_RVs] == ["a", "b", "c"]
    density = model.compile_fn(model.logp(model.free_RVs, jacobian=False), mode="FAST_COMPILE")
    for log_a, b in NORMAL.rvs(5, random_state=1):
        shares = (np.exp(log_a) - 0.1) / 9.9, b / 2, 0.5
        point = {
            f"{name}_interval__": stats.logistic.ppf(own) for name, own in zip("abc", shares, strict=True)
        }
        assert density(point) == pytest.approx(NORMAL.logpdf([log_a, b]) - log_a - np.log(2), abs=0.15)
    a, b = forward_draws(model, "ab")
    np.testing.assert_allclose(np.cov(np.log(a), b), NORMAL.cov, rtol=0.2)


@pytest.mark.slow
def test_analyses_follow_the_joint_prior_and_check_sees_a_conflict(model):
    log_a, b = NORMAL.rvs(40, random_state=2).T
    agreeing, across = (stored_at(model, a=np.exp(log_a), b=b + shift, c=0 * b) for shift in (0, 0.25))
    prior = read_fit(agreeing).input_prior
    a, b, _ = prior.values(prior.draw(4096, np.random.default_rng(0))).T
    np.testing.assert_allclose(np.cov(np.log(a), b), NORMAL.cov, rtol=0.1)
    kinds = [[own.kind for own in pmc.check(result).findings] for result in (agreeing, across)]
    assert ["earlier_result" in own for own in kinds] == [False, True]


@pytest.mark.slow
def test_check_sees_a_posterior_that_the_earlier_draws_hardly_reach():
    """Of 1,000 draws on two ridges, about a hundred lie in a tenth of the range of b, and one in a thousandth."""
    rng = np.random.default_rng(0)
    ridges = rng.normal(rng.choice([-0.5, 0.5], 1000), 0.1)
    model = model_of(posterior(b=rng.uniform(0, 2, 1000), c=ridges), {"b": (0, 2), "c": (-1, 1)}, 1.5)
    for width, is_doubted in ((0.1, False), (0.001, True)):
        report = pmc.check(stored_at(model, b=rng.uniform(1, 1 + 2 * width, 60), c=ridges[:60]))
        assert any(own.kind == "earlier_result" for own in report.findings) == is_doubted


@pytest.mark.slow
def test_fixed_values_and_the_constraint_carry_over_and_other_priors_can_be_set():
    rng = np.random.default_rng(0)
    a, b = np.sort(rng.uniform(0.1, 2, (2, 300)), axis=0)
    first = result_at(model_of({"c": 0.25}, constraint=lambda p: p["a"] < p["b"]), a=a, b=b)
    fit = read_fit(result_at(model_of(first, value=2.4), a=a, b=b))
    assert fit.parameter_sources["c"] == 0.25
    assert str(fit.input_prior.constraint) == "a < b"
    mixed = model_of({"b": first, "c": pm.Normal.dist(0, 0.1)}, value=2.4)
    drawn = forward_draws(mixed, "abc")
    np.testing.assert_allclose(drawn.mean(axis=1), [5.05, b.mean(), 0], rtol=0.08, atol=0.02)


@pytest.mark.slow
def test_categories_are_matched_by_label_and_whole_numbers_stay_whole():
    rng = np.random.default_rng(0)
    metal, count = 1 * (rng.random(1000) < 0.2), rng.choice([3, 5], 1000)
    bounds = {"b": (0, 2), "metal": ["lead", "tin"], "n": (1, 9)}
    first = model_of({"n": pm.DiscreteUniform.dist(1, 9)}, bounds)
    first = result_at(first, b=rng.normal(0.2 * count + 0.5 * metal, 0.02), metal=metal, n=count)
    b, code, n = forward_draws(model_of(first, bounds | {"metal": ["iron", "lead", "tin"]}, 5.0), bounds)
    assert set(code) == {1, 2}
    assert set(n) == {3, 5}
    assert (code == 2).mean() == pytest.approx(0.2, abs=0.06)
    assert (b - 0.2 * n - 0.5 * (code == 2)).std() == pytest.approx(0.02, rel=0.25)


def test_observations_that_a_plain_model_has_seen_are_refused():
    values = np.random.default_rng(0).normal(1, 0.1, 8).round(4)
    first = posterior(b=np.random.default_rng(0).normal(1, 0.05, 100))
    first["observed_data"] = xr.Dataset({"y": ("day", values[:5])})
    with pytest.raises(ValueError, match="already seen 2 of these observations, at position 0, 1"):
        pmc.calibration_model(total, pmc.Observations(values[3:], sd=0.1), bounds=BOUNDS, parameters=first)


@pytest.mark.slow
def test_a_posterior_in_the_tail_of_the_draws_is_refused_and_kept(earlier):
    model = model_of(earlier, {"b": (0, 2)}, value=1.9)
    with pytest.raises(ValueError, match="far into their tail") as caught:
        pmc.sample(model, draws=600, chains=2, cores=1, random_seed=0, progressbar=False)
    assert float(caught.value.idata["posterior"]["b"].mean()) == pytest.approx(1.45, abs=0.05)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (lambda own: posterior(d=np.ones(100)), "no single value of 'a', 'b', 'c'. It has 'd'"),
        (lambda own: {"a": own, "c": own}, "no single value of 'c'"),
        (lambda own: {"a": own, "b": own.copy()}, "several results"),
        (lambda own: own["posterior"], "whole DataTree"),
        (lambda own: posterior(b=np.ones(100), calib_noise_precision=np.ones(100)), "lost its constant_data"),
        (lambda own: own.isel(draw=slice(20)), "only 20 draws"),
        (lambda own: posterior(b=np.linspace(100, 200, 100)), "'b' lies almost wholly outside"),
        (lambda own: posterior(b=np.full(100, 0.3)), "never moved"),
    ],
)
def test_what_cannot_be_a_prior_is_refused(earlier, parameters, message):
    with pytest.raises(ValueError, match=message):
        model_of(parameters(earlier))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["simulator", "ensemble"])
def test_two_calibrations_in_turn_are_the_joint_one(route, tmp_path):
    """The first leaves two curved ridges, a² b = 0.3. The second weighs them, and cuts across them."""
    bounds, values, sd = {"a": (-1, 1), "b": (0.2, 1)}, [0.3, 0.65], [0.02, 0.08]

    def simulate(theta):
        return np.array([theta[0] ** 2 * theta[1], theta[1] + 0.1 * theta[0]])

    source, options = simulate, {"bounds": bounds, "index": ["first", "second"]}
    if route == "ensemble":
        runs = pmc.run_ensemble(
            simulate, pmc.latin_hypercube(bounds, 40, random_seed=0), **options, progressbar=False
        )
        source, options = pmc.Emulator.fit(runs, kernel="squared_exponential", n_components=2), {}
    first, second = (
        pmc.Observations([value], index=[label], sd=own)
        for value, label, own in zip(values, ["first", "second"], sd, strict=True)
    )
    rng = np.random.default_rng(0)
    a, b = rng.uniform([-1, 0.2], 1, (400_000, 2)).T
    likelihoods = stats.norm.pdf(simulate([a, b]).T, values, sd)
    exact = np.flatnonzero(rng.random(len(a)) * likelihoods[:, 0].max() < likelihoods[:, 0])[:4000]
    earlier = result_at(pmc.calibration_model(source, first, **options, **PLAIN), a=a[exact], b=b[exact])
    model = pmc.calibration_model(source, second, parameters=earlier, **options, **PLAIN)
    pmc.sample(model, draws=700, chains=2, cores=1, random_seed=0, progressbar=False).to_netcdf(
        tmp_path / "both.nc"
    )
    drawn, weights = xr.load_datatree(tmp_path / "both.nc")["posterior"], likelihoods.prod(axis=1)
    for quantity in (lambda a, b: a, lambda a, b: abs(a), lambda a, b: b, lambda a, b: a**2 * b):
        mean = np.average(quantity(a, b), weights=weights)
        spread = np.sqrt(np.average((quantity(a, b) - mean) ** 2, weights=weights))
        own = quantity(drawn["a"], drawn["b"]).to_numpy()
        assert abs(own.mean() - mean) < 0.15 * spread
        assert own.std() == pytest.approx(spread, rel=0.15)
