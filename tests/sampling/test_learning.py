"""LearnedLikelihood from end to end, against quadrature and closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_calib as pmc
from pymc_calib.simulators.rounds import Rounds
from pymc_calib.storage.progress import ProgressDisplay

QUIET = {"random_seed": 1, "progressbar": False}


def noisy(theta, rng):
    return rng.normal(theta, 0.5)


class Fragile:
    """Raises at one call, as a crash would."""

    def __init__(self, fails_at):
        self.left = fails_at

    def __call__(self, theta, rng):
        self.left -= 1
        if self.left == -1:
            raise OSError("The node went down.")
        return noisy(theta, rng)


def simulator_of(function=noisy, shape=1, **options):
    return pmc.Simulator(function, shape=shape, stochastic=True, **options)


def learn(simulator, observed=(1.0,), **options):
    with pm.Model():
        return pmc.LearnedLikelihood(
            "y", simulator, pm.Normal("a"), observed=observed, **{"n_calls": 300} | QUIET | options
        )


def draws_of(idata, name):
    return idata.posterior[name].to_numpy().ravel()


@pytest.mark.slow
def test_every_chain_gives_two_modes_their_weights():
    with pm.Model() as model:
        a = pm.Normal("a", 0.3, 1)
        squared = simulator_of(lambda theta, rng: rng.normal(theta**2, 0.2))
        pmc.LearnedLikelihood("y", squared, a, observed=[2.0], n_calls=3000, **QUIET)
    assert squared.calls == 3000
    idata = pmc.sample(model, chains=2, cores=1, **QUIET)
    grid = np.linspace(-3, 3, 2001)
    true = stats.norm(0.3).pdf(grid) * stats.norm(grid**2, 0.2).pdf(2)
    assert (idata.posterior["a"] > 0).mean("draw").values == pytest.approx(
        true[grid > 0].sum() / true.sum(), abs=0.06
    )
    assert np.abs(draws_of(idata, "a")).std() == pytest.approx(0.2 / (2 * np.sqrt(2)), rel=0.15)
    assert squared.calls == 3000


@pytest.mark.slow
def test_it_samples_beside_other_terms_under_a_hierarchical_prior():
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("centre"), 1)
        pmc.LearnedLikelihood("y", simulator_of(), 2 * a, observed=[2.0], n_calls=2000, **QUIET)
        pm.Normal("z", a + pm.Normal("offset", 0, 0.3), 0.4, observed=0.5)
    precision = 1 / 2 + 16 + 4
    ours = pmc.sample(model, chains=2, cores=1, **QUIET)
    nuts = pm.sample(1000, tune=300, chains=1, model=model, nuts_sampler="pymc", **QUIET)
    for idata in (ours, nuts):
        assert draws_of(idata, "a").mean() == pytest.approx((16 + 2) / precision, abs=0.05)
        assert draws_of(idata, "a").std() == pytest.approx(precision**-0.5, rel=0.15)
    predicted = pm.sample_posterior_predictive(ours, model=model, var_names=["y"], **QUIET)
    assert predicted.posterior_predictive["y"].std() == pytest.approx(np.sqrt(4 / precision + 0.25), rel=0.15)


@pytest.mark.slow
def test_a_posterior_that_has_left_the_calls_is_refused_with_its_draws():
    with pm.Model() as model:
        a = pm.Normal("a", 0, 10)
        pmc.LearnedLikelihood("y", simulator_of(), a, observed=[1.0], n_calls=600, **QUIET)
    options = {"chains": 2, "cores": 1, **QUIET}
    nearby = pmc.sample(pm.observe(model, {"y": np.array([1.3])}), **options)
    assert draws_of(nearby, "a").mean() == pytest.approx(1.3, abs=0.1)
    with model:
        pm.Normal("z", a, 0.1, observed=8.0)
    with pytest.raises(ValueError, match="not where 'y' was learnt") as caught:
        pmc.sample(model, **options)
    assert len(draws_of(caught.value.idata, "a")) == 2000


@pytest.mark.slow
def test_an_integer_a_constraint_and_failures_all_count():
    seen = []

    def flaky(theta, rng):
        seen.append(theta[0])
        return rng.normal(theta, 2) if rng.random() < 1 / (1 + theta[0]) else np.nan

    with pm.Model() as model:
        n = pm.Poisson("n", 4)
        pm.Potential("few", pm.math.switch(n <= 6, 0, -np.inf))
        pmc.LearnedLikelihood("y", simulator_of(flaky), n, observed=[4.0], n_calls=4000, **QUIET)
    assert set(seen) == set(range(7))
    draws, values = draws_of(pmc.sample(model, chains=2, cores=1, **QUIET), "n"), np.arange(7)
    true = stats.poisson(4).pmf(values) * stats.norm(values, 2).pdf(4) / (1 + values)
    assert np.bincount(draws, minlength=7) / len(draws) == pytest.approx(true / true.sum(), abs=0.04)


@pytest.mark.slow
def test_a_crash_loses_no_call_and_the_run_ends_as_an_unbroken_one(tmp_path):
    with pytest.raises(pmc.SimulatorError) as caught:
        learn(simulator_of(Fragile(130)), checkpoint=tmp_path)
    assert len(caught.value.runs) == 130
    with (tmp_path / "calls.rows").open("ab") as file:
        file.write(b"torn")
    mended = simulator_of(lambda theta, rng: noisy(theta, rng))
    with pytest.raises(ValueError, match="another simulator"):
        learn(mended, checkpoint=tmp_path)
    resumed = learn(mended, checkpoint=tmp_path, same_simulator=True, random_seed=None)
    assert mended.calls == 170
    with ThreadPoolExecutor(2) as pool:
        unbroken = learn(simulator_of(executor=pool))
    assert resumed.owner.op.fingerprint() == unbroken.owner.op.fingerprint()
    learn(mended, checkpoint=tmp_path, summary=np.exp)
    assert mended.calls == 170
    learn(mended, checkpoint=tmp_path, n_calls=400)
    assert mended.calls == 270


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "observed", "message", "n_made"),
    [
        (lambda theta, rng: noisy(theta[[0, 0]], rng), [3, -3], "unlike anything simulated", 1000),
        (lambda theta, rng: np.nan, [1, 1], "Only 0 of 150 calls", 150),
    ],
)
def test_a_refusal_carries_the_calls(function, observed, message, n_made):
    with pytest.raises(ValueError, match=message) as caught:
        learn(simulator_of(function, 2), observed, n_calls=1000)
    assert caught.value.runs.columns.tolist() == ["theta_0", "output"]
    assert len(caught.value.runs) == n_made


def test_mistakes_are_refused_before_any_call():
    simulator = simulator_of()
    for options, message in [
        ({"n_calls": 20}, "n_calls"),
        ({"observed": [1, 2]}, "shape"),
        ({"dims": ["i", "j"]}, "dims"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn(simulator, **options)
    with pm.Model():
        flat = pm.Flat("flat")
        for name, theta, message in [
            ("flat", flat, "already has"),
            ("y", 1.0, "no free variable"),
            ("y", flat, "proper prior"),
        ]:
            with pytest.raises(ValueError, match=message):
                pmc.LearnedLikelihood(name, simulator, theta, observed=[1.0], **QUIET)
    assert simulator.calls == 0


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("in_parallel", [False, True])
def test_calls_are_the_same_however_they_run_and_are_made_once(vectorized, in_parallel, tmp_path):
    thetas, seeds = np.arange(300.0)[:, None], np.arange(300)
    function = (lambda rows, rngs: [*map(noisy, rows, rngs)]) if vectorized else noisy
    with ThreadPoolExecutor(2) as pool:
        simulator = simulator_of(function, vectorized=vectorized, executor=pool if in_parallel else None)
        for _ in range(2):
            rounds = Rounds(simulator, 1, ProgressDisplay(["Calls"], 300, enabled=False))
            with rounds.kept(tmp_path, same_simulator=False):
                if not rounds.plans:
                    rounds.add(thetas, seeds)
                rounds.finish()
            assert np.array_equal(rounds.outputs, simulator_of().run(thetas, seeds))
    assert simulator.calls == 300
