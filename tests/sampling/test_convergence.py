import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

import pymc_calib as pmc
from pymc_calib.sampling.convergence import convergence_findings, diagnose
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE


def autoregression(correlation, shape=(4, 1000)):
    return lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=shape))


def findings(*, diverging=None, **variables):
    posterior = xr.Dataset(
        {name: (("chain", "draw"), draws, {FREE_VARIABLE_ATTRIBUTE: 1}) for name, draws in variables.items()}
    )
    stats = xr.Dataset({} if diverging is None else {"diverging": (("chain", "draw"), diverging)})
    return " ".join(
        convergence_findings(xr.DataTree.from_dict({"posterior": posterior, "sample_stats": stats}))
    )


@pytest.mark.parametrize(
    "draws",
    [
        autoregression(0),
        autoregression(0.9, (2, 777)),
        autoregression(0.5) + np.arange(4)[:, None] / 5,
        autoregression(0.5) * np.arange(1, 5)[:, None],
        np.round(autoregression(0.7)),
    ],
)
def test_diagnostics_are_those_of_arviz(draws):
    r_hat, size = diagnose(draws[None])[:, 0]
    assert r_hat == pytest.approx(float(az.rhat(draws)), abs=1e-6)
    assert size == pytest.approx(float(az.ess(draws)), rel=0.02)


def test_well_mixed_chains_pass():
    assert findings(x=autoregression(0.3), diverging=np.zeros((4, 1000), bool)) == ""


def test_chains_that_disagree_are_named_with_a_remedy():
    message = findings(good=autoregression(0), apart=autoregression(0) + np.arange(4)[:, None])
    assert "R-hat is high for apart" in message
    assert "Raise `tune`" in message
    assert "good" not in message


def test_hyperparameters_have_looser_limits():
    slow = autoregression(0.9)
    assert 100 < az.ess(slow) < 400
    assert 1.01 < az.rhat(slow) < 1.05
    message = findings(**{"theta": slow, "calib_rho": slow, "second::calib_rho": slow})
    assert "high for theta" in message
    assert "low for theta" in message
    assert "calib_rho" not in message
    assert "low for calib_rho" in findings(calib_rho=autoregression(0.995))


def test_a_variable_that_never_moves_is_reported_though_the_chains_agree():
    assert "x never moved" in findings(x=np.ones((4, 100)))


def test_few_draws_and_divergences_are_reported():
    assert "too few" in findings(x=autoregression(0, (4, 3)))
    assert "4 divergences" in findings(x=autoregression(0), diverging=np.eye(4, 1000, dtype=bool))


def test_sample_warns_of_convergence_and_of_what_its_steps_report(line):
    line.fn.hook = lambda theta: theta[0] > 1.5 and theta.fill(np.nan)
    with pytest.warns(UserWarning) as caught:
        pmc.sample(line.model, step=line.step, draws=50, tune=20, cores=1, random_seed=0, progressbar=False)
    messages = " ".join(str(each.message) for each in caught)
    assert "effective sample size is low" in messages
    assert "NaN" in messages
    assert {each.filename for each in caught} == {__file__}
