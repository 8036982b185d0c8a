"""A sketch of the emulator guides the joint move, and never changes its posterior."""

import numpy as np
import pytest

import pymc_calib as pmc
from pymc_calib.forward.sketch import Sketch
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.steps.moves import joint
from pymc_calib.steps.sieve import Sieve
from tests.problems import ensemble_of, sample_quietly
from tests.steps.harness import GridDistribution, assert_expectation, assert_marginal

BOUNDS, TIMES = {"load": (0, 1), "rate": (0, 1)}, np.linspace(0, 3, 8)


def simulate(load, rate):
    return np.sin(3 * rate * TIMES + 2 * load)


@pytest.fixture(scope="module")
def model():
    design = pmc.latin_hypercube(BOUNDS, 20, random_seed=0)
    ensemble = pmc.Ensemble(design, simulate(*design.to_numpy().T[..., None]), bounds=BOUNDS, index=TIMES)
    loads, times = np.repeat([0.2, 0.7], len(TIMES)), np.tile(TIMES, 2)
    values = np.concatenate([simulate(0.2, 0.4), simulate(0.7, 0.4)])
    observations = pmc.Observations(values, index=times, sd=0.2, controls={"load": loads})
    return pmc.calibration_model(
        ensemble, observations, discrepancy=None, priors=pmc.Priors(noise_precision=1.0)
    )


@pytest.fixture(scope="module")
def exact(model):
    (node,), rates = likelihood_terms(model).values(), np.linspace(0.2, 0.6, 2001)
    packed, likelihood = np.array([[0.2, own, 0.7, own, 0, 0, 1] for own in rates]), node.op.likelihood
    return GridDistribution(rates, likelihood.observed_logp(likelihood.forward, packed))


@pytest.fixture
def sieves(monkeypatch):
    """Sketch however cheap the emulator is, and list what comes of it."""
    made, make = [], Sieve.of
    monkeypatch.setattr(joint, "_WORTH_SKETCHING", 0.0)
    monkeypatch.setattr(joint, "_SKETCH_SHARE", 2.0)
    monkeypatch.setattr(Sieve, "of", lambda *weights: made.append(make(*weights)) or made[-1])
    return made


@pytest.mark.parametrize(("shift", "is_used"), [(0.0, True), (0.7, True), (6.0, False)])
def test_the_posterior_is_exact_however_wrong_the_sketch(model, exact, sieves, monkeypatch, shift, is_used):
    moments, offset = Sketch.moments, [0.0, shift * np.sqrt(exact.var())]
    monkeypatch.setattr(Sketch, "moments", lambda self, points: moments(self, points + offset))
    idata = sample_quietly(model, chains=1, draws=3000)
    assert [own is not None for own in sieves] == [is_used]
    assert_marginal(idata.posterior["rate"], exact)


def test_a_sifted_chain_resumes_to_the_bit(model, sieves, tmp_path):
    whole = sample_quietly(model, chains=1, draws=150, tune=40)
    sample_quietly(model, chains=1, draws=30, tune=40, checkpoint=tmp_path / "run")
    resumed = sample_quietly(model, chains=1, draws=150, tune=40, checkpoint=tmp_path / "run")
    assert len(sieves) == 2
    assert all(sieves)
    np.testing.assert_array_equal(resumed.posterior["rate"], whole.posterior["rate"])


def test_a_mode_that_the_sketch_hides_is_still_found(sieves, monkeypatch):
    ensemble, moments = ensemble_of(lambda t: t**2, {"t": (-1, 1)}, 20), Sketch.moments

    def never_low_enough(self, points):
        """Below 0, the sketch gets no nearer to the observation than at -0.8."""
        return moments(self, np.where(points < 0.5, 0.1 - np.abs(points - 0.15), points))

    monkeypatch.setattr(Sketch, "moments", never_low_enough)
    observations, priors = pmc.Observations([0.49], sd=0.02), pmc.Priors(noise_precision=1.0)
    model = pmc.calibration_model(ensemble, observations, discrepancy=None, priors=priors)
    assert_expectation(sample_quietly(model, chains=1).posterior["t"] < 0, 0.5)
    assert sieves == [None]
