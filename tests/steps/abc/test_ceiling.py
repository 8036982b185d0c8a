"""Under `max_calls`, an ABC chain's searches and warm-up leave calls for its draws."""

import pytest

import pymc_calib as pmc
from tests.sampling.stored_runs import noisy_line, rough_line, stochastic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "max_calls"),
    [
        (rough_line, {}, 16_000),
        (noisy_line, {"gradient": "finite_differences"}, 20_000),
        (noisy_line, {"dynamics": "sgld"}, 8000),
    ],
    ids=["fallback", "differences", "sgld"],
)
def test_warm_up_takes_about_half_of_the_calls_and_is_still_judged(function, options, max_calls):
    model = stochastic(function)
    simulator, step = model["y"].owner.op.simulator, pmc.HamiltonianABC(model=model, **options)
    before = simulator.calls
    idata = pmc.sample(
        model, step=step, draws=10**6, chains=1, max_calls=max_calls, random_seed=0, progressbar=False
    )
    assert 0.95 * max_calls < simulator.calls - before <= max_calls
    assert 0.3 < idata.sample_stats["calls"].sum() / max_calls < 0.7
    assert (idata.sample_stats["missed_mass"] == 0).all()


def test_too_few_calls_for_the_search_are_refused_before_it_starts():
    model = stochastic()
    simulator = model["y"].owner.op.simulator
    before = simulator.calls
    with pytest.raises(ValueError, match="Raise `max_calls` to"):
        pmc.sample(model, max_calls=10_000)
    assert simulator.calls == before
