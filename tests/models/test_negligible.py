"""The sampler leaves out an emulator's variance only where the observations cannot see it."""

import numpy as np
import pymc as pm
import pytest

import pymc_calib as pmc
from pymc_calib.models.likelihood import likelihood_terms

BOUNDS, TIMES = {"load": (0, 1), "rate": (0.5, 1.5)}, np.linspace(0, 2, 6)


@pytest.fixture(scope="module")
def emulator():
    design = pmc.latin_hypercube(BOUNDS, 30, random_seed=0)
    load, rate = design.to_numpy().T[..., None]
    return pmc.Emulator.fit(pmc.Ensemble(design, np.sin(rate * TIMES + load), bounds=BOUNDS, index=TIMES))


def likelihood_of(emulator, sd, **options):
    loads = np.repeat([0.2, 0.7], len(TIMES))
    values = np.sin(np.tile(TIMES, 2) + loads)
    observations = pmc.Observations(values, index=np.tile(TIMES, 2), sd=sd, controls={"load": loads})
    model = pmc.calibration_model(emulator, observations, discrepancy=None, **options)
    (node,) = likelihood_terms(model).values()
    return node.op.likelihood


def test_the_quick_density_is_the_exact_one(emulator):
    likelihood = likelihood_of(emulator, 0.1)
    assert likelihood.is_all_but_exact
    packed = np.array([[0.2, own, 0.7, own, 0, 0, 1] for own in np.linspace(0.4, 0.6, 9)])
    quick, exact = (likelihood.observed_logp(likelihood.forward, packed, quick=own) for own in (True, False))
    assert np.ptp(exact) > 1
    np.testing.assert_allclose(quick, exact, atol=0.01)


def test_errors_that_are_or_may_be_small_keep_the_variance(emulator):
    shrinking = pmc.Priors(noise_precision=pm.Gamma.dist(1, 1e-9))
    for sd, options in ((1e-5, {}), (None, {}), (0.1, {"priors": shrinking})):
        assert not likelihood_of(emulator, sd, **options).is_all_but_exact
