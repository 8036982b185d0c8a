"""What the default step for a black box spends, keeps and refuses."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_calib as pmc
from pymc_calib.sampling.chain import ChainRunner
from pymc_calib.sampling.step_state import capture_state
from pymc_calib.storage.records import pack, unpack
from tests.sampling.runs import Hooked, assert_first_draws_of, assert_same_draws, line, line_model, run

TIMES = np.linspace(0, 4, 12)


@pytest.fixture(scope="module")
def compiled():
    function = Hooked()
    model = line_model(function)
    step = pmc.BlackBoxStep(model=model)
    return SimpleNamespace(function=function, model=model, step=step, sample=partial(run, model, step=step))


@pytest.fixture
def box(compiled):
    compiled.seen = []
    compiled.function.hook = lambda theta: compiled.seen.append(theta.tobytes())
    return compiled


def test_the_noise_and_the_recorded_output_cost_no_call(box):
    posterior = box.sample(draws=300, chains=1).posterior
    assert len(set(box.seen)) == len(box.seen)
    theta, noise = posterior["theta"][0].to_numpy(), posterior["noise"][0].to_numpy()
    np.testing.assert_array_equal(posterior["output"][0], [line(own) for own in theta])
    assert np.diff(noise)[np.diff(theta[:, 0]) == 0].any()


def test_a_chain_that_is_stored_and_restored_at_every_iteration_is_the_same(box, monkeypatch, request):
    unbroken, n_calls = box.sample(chains=1), len(box.seen)
    request.getfixturevalue("every_iteration")
    monkeypatch.setattr(ChainRunner, "holds", lambda *_: False)
    monkeypatch.setattr(ChainRunner, "_capture", lambda self: [unpack(pack(capture_state(box.step)))])
    assert_same_draws(box.sample(chains=1), unbroken)
    assert len(box.seen) - 2 * n_calls < 5  # The search may come back to a point that was remembered.


@pytest.mark.parametrize("tune", [0, 1])
def test_the_search_is_finished_before_the_first_draw(box, tune):
    assert box.sample(tune=tune, chains=1).sample_stats["jump_acceptance"].notnull().all()


@pytest.mark.filterwarnings("ignore:.*Raise `(draws|tune)")
def test_a_small_ceiling_shortens_the_search_and_says_so(box):
    with pytest.warns(UserWarning, match="cut the search for modes short"):
        idata = pmc.sample(
            box.model, step=box.step, chains=1, max_calls=500, random_seed=1, progressbar=False
        )
    assert 400 < len(box.seen) <= 500
    assert idata.posterior.sizes["draw"] > 60


@pytest.mark.slow
def test_a_higher_ceiling_extends_a_run(box, tmp_path):
    sample = partial(box.sample, tune=None, draws=10**6, chains=1)
    first, longer = (sample(max_calls=calls, checkpoint=tmp_path) for calls in (1400, 1600))
    assert len(box.seen) <= 1600
    assert_first_draws_of(first, longer)
    assert_same_draws(longer, pmc.open_checkpoint(tmp_path))


@pytest.mark.slow
def test_batches_reach_a_vectorized_function_and_an_executor_and_change_no_draw(box):
    sizes = []

    def of_many(thetas):
        sizes.append(len(thetas))
        return np.array([line(theta) for theta in thetas])

    expected = box.sample(draws=200, chains=1)
    assert_same_draws(run(line_model(of_many, vectorized=True), draws=200, chains=1), expected)
    assert np.mean(sizes) > 8
    with ThreadPoolExecutor(2) as pool:
        assert_same_draws(run(line_model(executor=pool), draws=200, chains=1), expected)


@pytest.mark.slow
def test_a_checkpoint_of_the_one_at_a_time_default_is_finished_by_it(box, tmp_path):
    singly = partial(run, box.model, step=pmc.OneAtATimeMetropolis(model=box.model), tune=None)
    singly(draws=5, checkpoint=tmp_path)
    assert_same_draws(run(box.model, tune=None, checkpoint=tmp_path), singly())


@pytest.mark.slow
def test_it_works_in_pm_sample_and_its_result_can_be_saved(box, tmp_path):
    options = {"chains": 2, "random_seed": 1, "progressbar": False, "compute_convergence_checks": False}
    first, second = (pm.sample(50, step=box.step, model=box.model, cores=n, **options) for n in (1, 2))
    xr.testing.assert_equal(first.posterior["theta"], second.posterior["theta"])
    first.to_netcdf(tmp_path / "result.nc")


class Failing:
    """A line that fails where a test says."""

    def __call__(self, theta):
        return np.nan if self.fails(theta) else theta[0] * TIMES + theta[1]


def failing_model(fails, rule=lambda theta, outputs: None):
    function = Failing()
    function.fails = fails
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        outputs = pmc.Simulator(function, shape=len(TIMES))(theta)
        pm.Normal("y", outputs, 0.1, observed=1.5 * TIMES)
        rule(theta, outputs)
    return model, function


@pytest.fixture(scope="module")
def fragile():
    model, function = failing_model(None)
    step = pmc.BlackBoxStep(model=model)

    def sample(fails):
        function.fails = fails
        return run(model, step=step, tune=None, draws=300)

    return SimpleNamespace(model=model, step=step, function=function, sample=sample)


@pytest.mark.slow
def test_a_posterior_that_presses_against_failures_is_refused_with_its_draws(fragile, caplog):
    with pytest.raises(ValueError, match=r"presses against.*theta = \[1\.3") as caught:
        fragile.sample(lambda theta: theta[0] > 1.3)
    slopes = caught.value.idata.posterior["theta"][..., 0]
    assert slopes.shape == (2, 300)
    assert 1.29 < slopes.mean() < slopes.max() <= 1.3
    with caplog.at_level(logging.WARNING, "pymc"):
        pm.sample(300, chains=1, step=fragile.step, model=fragile.model, random_seed=1, progressbar=False)
    assert "presses against" in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*proposals in the run failed")
@pytest.mark.parametrize(
    "fails",
    [
        lambda theta: theta[0] < 0.5,
        lambda theta: theta[0] > 1.53,
        lambda theta: theta[1] > 0.0,
        lambda theta: int(1e9 * theta[0]) % 4 == 1,
    ],
    ids=["far away, and at the start", "in a tail", "through the top", "scattered"],
)
def test_other_failures_are_only_rejections(fragile, fails):
    assert abs(fragile.sample(fails).posterior["theta"][..., 0].mean() - 1.5) < 0.023  # One sd.


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_allowed", [lambda theta, outputs: theta[0] <= 1.3, lambda theta, outputs: ~pt.isnan(outputs).any()]
)
def test_failures_that_a_potential_rules_out_are_not_even_reported(is_allowed, recwarn):
    model, _ = failing_model(
        lambda theta: theta[0] > 1.3,
        lambda *given: pm.Potential("rule", pt.switch(is_allowed(*given), 0, -np.inf)),
    )
    assert 1.29 < run(model, tune=None, draws=300).posterior["theta"][..., 0].mean() < 1.3
    assert not [each for each in recwarn if "failed" in str(each.message)]


@pytest.mark.slow
def test_a_likelihood_in_a_potential_does_not_hide_failures_from_sample_or_check():
    simulator = pmc.Simulator(lambda theta: np.where(theta > 1.3, np.nan, 500 * theta), shape=1)
    with pm.Model() as model:
        pm.Potential("y", pm.logp(pm.Poisson.dist(simulator(pm.Uniform("a", 0, 2))), 750).sum())
    with pytest.raises(ValueError, match="presses against") as caught:
        run(model, tune=None, draws=100)
    assert "cut_off" in {own.kind for own in pmc.check(caught.value.idata).findings}


@pytest.mark.slow
def test_a_simulator_that_never_works_is_named(fragile):
    with pytest.raises(ValueError, match=r"cannot start.*'y' is nan"):
        fragile.sample(lambda theta: True)


@pytest.mark.slow
def test_a_calibration_is_refused_at_failures_unless_its_constraint_rules_them_out():
    function, observations = Failing(), pmc.Observations(1.5 * TIMES, sd=0.1)
    function.fails = lambda theta: theta[0] > 1.45
    build = partial(
        pmc.calibration_model, function, observations, bounds={"a": (0, 2), "b": (-1, 1)}, discrepancy=None
    )
    with pytest.raises(ValueError, match="presses against"):
        run(build(), tune=None, draws=300)
    posterior = run(build(constraint=lambda given: given["a"] <= 1.45), tune=None, draws=300).posterior
    assert 1.42 < posterior["a"].mean() < posterior["a"].max() <= 1.45
    lines = posterior["a"].to_numpy()[..., None] * TIMES + posterior["b"].to_numpy()[..., None]
    np.testing.assert_allclose(posterior["calib_outputs"], lines, atol=1e-12)
