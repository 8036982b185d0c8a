"""`max_calls` is a true ceiling for every step, and ends a run without changing a draw."""

from concurrent.futures import ThreadPoolExecutor

import pymc as pm
import pytest

import pymc_calib as pmc
from pymc_calib.simulators.simulator import simulators_behind
from tests.sampling.runs import abc_model, assert_first_draws_of, assert_same_draws, line_model, run
from tests.sampling.stored_runs import line_jacobian

ENDLESS = 10**6


def counted(model, sample):
    (simulator,) = simulators_behind(model.basic_RVs)
    before = simulator.calls
    return sample(), simulator.calls - before


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_ceiling_is_nearly_reached_and_changes_no_draw(line, cores):
    idata, calls = counted(line.model, lambda: line.sample(draws=ENDLESS, max_calls=1000, cores=cores))
    assert 980 <= calls <= 1000
    assert idata.posterior.sizes["chain"] == 2
    assert_first_draws_of(idata, line.sample(draws=300))


def test_a_ceiling_that_is_not_reached_changes_nothing(line):
    assert_same_draws(line.sample(max_calls=10_000), line.unbroken)


def test_the_default_warm_up_is_shortened_and_a_higher_ceiling_extends_the_run(line, tmp_path):
    def sample(max_calls):
        return line.sample(tune=None, draws=ENDLESS, max_calls=max_calls, checkpoint=tmp_path)

    first, first_calls = counted(line.model, lambda: sample(1000))
    assert 20 < first.posterior.attrs["tuning_steps"] < 125
    again, checks = counted(line.model, lambda: sample(1000))
    assert_same_draws(again, first)
    assert checks <= 1
    longer, further_calls = counted(line.model, lambda: sample(2000))
    assert 1960 <= first_calls + further_calls <= 2000
    assert_first_draws_of(first, longer)
    assert_same_draws(pmc.open_checkpoint(tmp_path), longer)


@pytest.mark.parametrize("options", [{"max_calls": 50, "tune": None}, {"max_calls": 1000, "tune": 500}])
def test_too_few_calls_are_refused_before_any_is_made(line, options):
    line.fn.hook = lambda theta: pytest.fail("A call was wasted.")
    with pytest.raises(ValueError, match="Raise `max_calls` to"):
        line.sample(**options)


@pytest.mark.parametrize("value", [0, -5, 1e5, "many"])
def test_the_ceiling_must_be_a_count(line, value):
    with pytest.raises((TypeError, ValueError), match="max_calls"):
        line.sample(max_calls=value)


def test_progress_shows_the_calls(line, capsys):
    _, calls = counted(line.model, lambda: line.sample(chains=1, progressbar=True))
    assert f"{calls} calls" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ceiling_holds_on_an_executor(line, every_iteration):
    with ThreadPoolExecutor(2) as pool:
        _, calls = counted(line.model, lambda: line.sample(draws=ENDLESS, max_calls=600, executor=pool))
    assert 580 <= calls <= 600


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make_model", "make_step", "max_calls"),
    [
        (line_model, pmc.OneAtATimeSlice, 1500),
        (lambda: line_model(jacobian=line_jacobian), pm.NUTS, 3000),
        (abc_model, pmc.HamiltonianABC, 40_000),
        (abc_model, pmc.ABCMetropolis, 30_000),
    ],
)
def test_every_step_keeps_to_the_ceiling_and_has_calls_left_to_draw(make_model, make_step, max_calls):
    model = make_model()
    step = make_step(model=model)
    idata, calls = counted(
        model, lambda: run(model, step=step, tune=None, draws=ENDLESS, max_calls=max_calls)
    )
    assert 0.95 * max_calls <= calls <= max_calls
    assert idata.posterior.sizes["draw"] >= 15
