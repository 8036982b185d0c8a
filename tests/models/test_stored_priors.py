"""A prior that is stored and restored has the density that it had."""

import numpy as np
import pymc as pm
import pytest

import pymc_calib as pmc
from pymc_calib.models.stored_priors import (
    restored_distribution,
    restored_error_priors,
    stored_distribution,
    stored_error_priors,
)
from pymc_calib.storage.records import pack, unpack

DISTRIBUTIONS = {
    "normal": lambda: pm.Normal.dist([0.1, 0.4], tau=3),
    "gamma": lambda: pm.Gamma.dist(mu=1, sigma=0.5),
    "exponential": lambda: pm.Exponential.dist(3.0),
    "log-normal": lambda: pm.LogNormal.dist(-0.7, 0.5, shape=2),
    "half Student": lambda: pm.HalfStudentT.dist(4, 0.3),
    "Weibull": lambda: pm.Weibull.dist(2, 0.7),
    "triangular": lambda: pm.Triangular.dist(0, 3, 0.4),
    "cut normal": lambda: pm.TruncatedNormal.dist(0, 2, lower=0.5),
    "cut Cauchy": lambda: pm.Truncated.dist(pm.Cauchy.dist(0, 2), upper=1.5),
    "cut Weibull": lambda: pm.Truncated.dist(pm.Weibull.dist(2, 0.7), 0.2, 1.5),
    "whole": lambda: pm.DiscreteUniform.dist(1, 9),
    "category": lambda: pm.Categorical.dist([0.2, 0.5, 0.3]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_keeps_its_density(name):
    given = DISTRIBUTIONS[name]()
    restored = restored_distribution(unpack(pack(stored_distribution(given))))
    for value in (1, 2):
        first, second = (pm.logp(own, value).eval(mode="FAST_COMPILE") for own in (given, restored))
        np.testing.assert_allclose(first, second, rtol=1e-6, strict=False)


def test_what_numbers_do_not_define_is_not_stored():
    with pm.Model():
        parts = [pm.Normal.dist(), pm.Normal.dist(3)]
        others = [
            pm.Normal("a", pm.Data("centre", 1.0)),
            pm.Normal("b", pm.Normal("c")),
            pm.Mixture("d", [0.5] * 2, parts),
        ]
        assert [stored_distribution(own) for own in others] == [None] * 3
        assert stored_error_priors(pmc.Priors(noise_precision=pm.Gamma("e", 2, 2))) is None


def test_the_published_priors_of_the_errors_come_back():
    record = unpack(pack(stored_error_priors(pmc.Priors.gpmsa())))
    restored = restored_error_priors(record, {})
    assert restored.discrepancy_precision == pmc.Priors.gpmsa().discrepancy_precision
    assert restored.is_published
    assert restored.discrepancy_correlation is pmc.Priors.discrepancy_correlation
