"""The default step for a black box, against exact posteriors."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_calib as pmc
from pymc_calib.steps.black_box import learning
from tests.sampling.runs import run
from tests.steps.harness import TARGETS, GridDistribution, assert_expectation, assert_marginal

pytestmark = pytest.mark.slow

TIMES = np.linspace(0, 4, 12)


def draws_of(model, **options):
    return run(model, **{"draws": 1500, "tune": None} | options).posterior


def on_grid(function, observed, sd, first, second):
    """Return a model with flat priors over two grids, and both exact marginals. ``function`` broadcasts."""
    with pm.Model() as model:
        a, b = pm.Uniform("a", first[0], first[-1]), pm.Uniform("b", second[0], second[-1])
        simulator = pmc.Simulator(lambda theta: function(*theta), shape=len(observed))
        pm.Normal("y", simulator([a, b]), sd, observed=observed)
    joint = stats.norm.logpdf(observed, function(first[:, None, None], second[:, None]), sd).sum(axis=-1)
    return model, {
        "a": GridDistribution(first, logsumexp(joint, axis=1)),
        "b": GridDistribution(second, logsumexp(joint, axis=0)),
    }


def decay(a, b):
    return a * np.exp(-b * TIMES)


AWKWARD = {
    "curved ridge": (lambda a, b: np.atleast_1d(b - a**2), [0.0], 0.05, (-1.5, 2), (-1, 5)),
    "against a bound": (lambda a, b: a + b * TIMES, 1 - 0.03 * TIMES, 0.1, (0, 2), (0, 0.5)),
    "rounded": (lambda a, b: decay(a, b).round(1), decay(1.5, 0.7), 0.15, (0.5, 2.5), (0, 2)),
    "with a jump": (lambda a, b: decay(a, b) + 0.1 * (b > 0.7), decay(1.5, 0.7), 0.1, (0.5, 2.5), (0, 2)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_known_targets(name):
    model = TARGETS[name].model()
    TARGETS[name].check(draws_of(model, step=pmc.BlackBoxStep(model=model)))


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_posteriors(name):
    function, observed, sd, *bounds = AWKWARD[name]
    model, marginals = on_grid(function, observed, sd, *(np.linspace(*ends, 801) for ends in bounds))
    posterior = draws_of(model)
    for variable, truth in marginals.items():
        assert_marginal(posterior[variable], truth, variable)


def test_each_chain_weighs_four_narrow_modes():
    simulator = pmc.Simulator(np.square, shape=2)
    with pm.Model() as model:
        pm.Normal("y", simulator(pm.Normal("theta", [0.4, -0.2], 1)), 0.01, observed=[1.0, 1.0])
    positive = 1 / (1 + np.exp(-2 * np.array([0.4, -0.2])))
    for signs in draws_of(model, chains=3, draws=1000)["theta"].to_numpy() > 0:
        for corner in np.ndindex(2, 2):
            assert_expectation((signs == corner).all(axis=1), np.where(corner, positive, 1 - positive).prod())
    assert simulator.calls < 3 * 3000


def test_each_chain_weighs_the_two_orders_of_a_drugs_rates():
    hours = np.geomspace(0.25, 16, 10)

    def log_level(uptake, loss):
        return np.log(uptake * (np.exp(-loss * hours) - np.exp(-uptake * hours)) / (uptake - loss))

    observed = log_level(1.2, 0.2) - 0.6
    with pm.Model() as model:
        simulator = pmc.Simulator(lambda theta: log_level(*theta[:2]) - np.log(theta[2]), shape=10)
        pm.Normal("y", simulator(pm.LogNormal("theta", [-0.5, -0.8, 0])), 0.05, observed=observed)
    # The volume only shifts the curve, so it is integrated out in closed form.
    first, second = np.ix_(np.arange(-2, 0.8, 0.004), np.arange(-2.002, 0.8, 0.004))
    gaps = log_level(np.exp(first)[..., None], np.exp(second)[..., None]) - observed
    joint = stats.multivariate_normal(cov=1 + 0.05**2 * np.eye(10)).pdf(gaps)
    joint *= stats.norm.pdf(first, -0.5) * stats.norm.pdf(second, -0.8)
    for draws in draws_of(model, chains=4, draws=600)["theta"].to_numpy():
        assert_expectation(draws[:, 0] > draws[:, 1], joint[first > second].sum() / joint.sum())


def test_each_chain_finds_narrow_modes_beside_a_broad_one():
    centres = np.array([[-3, 1, 2], [1, 0, -1], [2, -3.5, 3]])
    weights, sds = np.array([0.5, 0.35, 0.15]), np.array([0.08, 0.2, 0.1])

    def mixture(theta):
        return np.logaddexp.reduce(
            np.log(weights / sds**3) - ((theta - centres) ** 2).sum(axis=1) / sds**2 / 2
        )

    with pm.Model() as model:
        pm.Potential("y", pmc.Simulator(mixture, shape=())(pm.Uniform("theta", -5, 5, shape=3)))
    for draws in draws_of(model, chains=3, draws=600)["theta"].to_numpy():
        for centre, weight in zip(centres, weights, strict=True):
            assert_expectation(np.linalg.norm(draws - centre, axis=1) < 1.5, weight)


def test_a_thin_ridge_that_ends_at_bounds_is_crossed_in_few_draws():
    simulator = pmc.Simulator(lambda theta: theta[0] - 2 * theta[1], shape=())
    with pm.Model() as model:
        pm.Normal("y", simulator(pm.Uniform("theta", 0, 1, shape=3)), 1e-3, observed=0.0)
    draws = draws_of(model, draws=800)["theta"]
    for column, width in enumerate([1, 0.5, 1]):
        assert_marginal(draws[..., column], stats.uniform(0, width))


def test_a_surrogate_that_is_wrong_biases_nothing(monkeypatch):
    conclude = learning.Learning.conclude

    def spoiled(*arguments):
        guide = conclude(*arguments)
        guide.polynomials[0].coefficients[0] += 0.04
        return guide

    monkeypatch.setattr(learning.Learning, "conclude", spoiled)
    model, marginals = on_grid(
        decay, decay(1.5, 0.7), 0.1, np.linspace(0.5, 2.5, 401), np.linspace(0, 2, 401)
    )
    posterior = draws_of(model, draws=3000)
    for variable, truth in marginals.items():
        assert_marginal(posterior[variable], truth, variable)


def test_whole_numbers_and_categories():
    def function(count, kind, rate):
        return count * rate * TIMES + np.array([0, 0.3, -0.2])[np.asarray(kind, int)] * np.sin(TIMES)

    observed = 1.2 * TIMES + 0.1 * np.sin(TIMES)
    with pm.Model() as model:
        theta = [
            pm.DiscreteUniform("count", 1, 4),
            pm.Categorical("kind", [0.2, 0.3, 0.5]),
            pm.Uniform("rate", 0, 2),
        ]
        pm.Normal("y", pmc.Simulator(lambda t: function(*t), shape=12)(theta), 0.3, observed=observed)
    grids = [own[..., None] for own in np.ix_(np.arange(1, 5), np.arange(3), np.linspace(0, 2, 2001))]
    joint = stats.norm.pdf(observed, function(*grids), 0.3).prod(axis=-1).sum(axis=-1) * [0.2, 0.3, 0.5]
    posterior = draws_of(model, draws=2500)
    for count, chance in enumerate(joint.sum(axis=1) / joint.sum(), 1):
        assert_expectation(posterior["count"] == count, chance, f"count {count}")
    assert_expectation(posterior["kind"] == 1, joint[:, 1].sum() / joint.sum(), "kind")


def test_a_hierarchical_priors_funnel():
    observed = np.array([0.3, -1.5, 1.0, 2.2])
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.LogNormal("spread", 0, 0.7), shape=4)
        pm.Normal("y", pmc.Simulator(lambda theta: theta, shape=4)(theta), 0.7, observed=observed)
    logs = np.linspace(-5, 4, 2001)
    evidence = stats.norm.logpdf(observed[:, None], 0, np.hypot(np.exp(logs), 0.7)).sum(axis=0)
    truth = GridDistribution(logs, evidence + stats.norm.logpdf(logs, 0, 0.7))
    assert_marginal(np.log(draws_of(model)["spread"]), truth)


def log_likelihood(theta):
    pm.Potential("y", pmc.Simulator(lambda t: -((2 * t[0] - 1) ** 2) / 0.02, shape=())(theta))


def two_simulators(theta):
    halves = [pmc.Simulator(lambda t: t, shape=1)(theta) for _ in range(2)]
    pm.Normal("y", halves[0] + halves[1], 0.1, observed=[1.0])


def one_feeds_another(theta):
    inner = pmc.Simulator(lambda t: 4 * t, shape=1)(theta)
    pm.Normal("y", pmc.Simulator(lambda t: t / 2, shape=1)(inner), 0.1, observed=[1.0])


def in_a_scan(theta):
    half = pmc.Simulator(lambda t: np.sqrt(2) * t[0], shape=())
    path = pytensor.scan(half, outputs_info=theta, n_steps=2, return_updates=False)
    pm.Normal("y", path[-1], 0.1, observed=1.0)


def in_a_batch(theta):
    outputs = pmc.Simulator(lambda t: t[0] * t[1], shape=())(pt.stack([[theta, 0.5], [theta, 1.5]]))
    pm.Normal("y", outputs.sum(), 0.1, observed=1.0)


@pytest.mark.parametrize("use", [log_likelihood, two_simulators, one_feeds_another, in_a_scan, in_a_batch])
def test_every_way_to_use_a_simulator(use):
    with pm.Model() as model:
        use(pm.Normal("theta"))
    assert_marginal(draws_of(model, draws=600)["theta"], stats.norm(200 / 401, 401**-0.5))


def test_beside_another_step():
    with pm.Model() as model:
        theta, offset = pm.Normal("theta"), pm.Normal("offset")
        pm.Normal("y", pmc.Simulator(lambda t: t[0] + t[1], shape=())([theta, offset]), observed=3.0)
    posterior = draws_of(model, step=pmc.OneAtATimeSlice([offset], model=model), tune=300)
    for name in ("theta", "offset"):
        assert_marginal(posterior[name], stats.norm(1, (2 / 3) ** 0.5), name)
