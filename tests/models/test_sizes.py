"""Problems past the limits on size are refused with the way out."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytest

import pymc_calib as pmc
from tests.benchmarks.experiments import Shape, emulator, measured
from tests.problems import sample_quietly

pytestmark = pytest.mark.slow


def with_free(gigabytes):
    return patch("pymc_calib.storage.limits._free_bytes", return_value=[(gigabytes * 1e9, "")])


@cache
def many():
    return measured(Shape(), 4000, 4)[0]


def test_many_experiments_with_parameters_of_their_own():
    own = {"size": pm.Uniform.dist(0.5, 1.5, shape=4000)}
    with with_free(1000), pytest.raises(ValueError, match=r"4,000 experiments.*days in all.*share all their"):
        pmc.calibration_model(emulator(1, 20), many(), parameters=own)


def test_many_experiments_under_a_named_kernel():
    with with_free(1000), pytest.raises(ValueError, match=r"days in all.*leave out kernel"):
        pmc.calibration_model(emulator(1, 20).ensemble, many(), kernel="matern52", n_components=4)


def test_too_many_experiments_even_to_condense():
    with with_free(0.2), pytest.raises(MemoryError, match=r"16,000 observations.*0\.4 GB.*Average"):
        pmc.calibration_model(emulator(1, 20), many())


def test_too_many_observations_are_refused_before_a_simulator_is_called():
    with with_free(1), pytest.raises(MemoryError, match=r"4,000 experiments.*1\.3 GB.*Average"):
        pmc.calibration_model(lambda theta: pytest.fail("It was called."), many(), bounds={"load0": (0, 1)})


def test_a_covariance_is_refused_before_it_is_copied():
    with with_free(10), pytest.raises(MemoryError, match=r"cov of 50,000 observations.*Give sd"):
        pmc.Observations(np.zeros(50_000), cov=np.broadcast_to(1.0, (50_000, 50_000)))


def test_too_many_inputs_are_refused_before_a_fit():
    design = np.random.default_rng(0).random((30, 501))
    with pytest.raises(ValueError, match="501 inputs, and an emulator takes up to 500"):
        pmc.Emulator.fit(pmc.Ensemble(design, design[:, :3]))


def test_draws_that_could_not_be_kept():
    with pm.Model() as model:
        pm.Deterministic("field", pm.Normal("level") * np.ones(1_000_000))
    with with_free(10), pytest.raises(MemoryError, match=r"4,000 draws of 1,000,001 numbers.*fewer draws"):
        pmc.sample(model)


def test_too_many_new_controls_to_draw_jointly():
    model = pmc.calibration_model(emulator(1, 20), measured(Shape(), 2, 4)[0], discrepancy=None)
    idata = sample_quietly(model, chains=1, tune=10, draws=100)
    with with_free(1000), pytest.raises(ValueError, match=r"20,000 new experiments.*hundred controls"):
        pmc.predict(idata, controls={"load0": np.linspace(0, 1, 20_000)}, index=[1.0])
