import numpy as np
import pymc as pm
import pytest

import pymc_calib as pmc
from tests.sampling.runs import run


def test_each_chain_starts_at_its_initvals(line):
    calls = []
    line.fn.hook = calls.append
    line.sample(tune=0, draws=1, initvals=[{"theta": [1, 2]}, {line.model["theta"]: [3.0, 4.0]}])
    np.testing.assert_array_equal([calls[0], calls[3]], [[1, 2], [3, 4]])


def test_a_start_outside_a_prior_names_the_variable(line):
    with pytest.raises(ValueError, match="Chain 1 starts where 'noise' has no finite density"):
        line.sample(initvals=[None, {"noise": -1.0}])


@pytest.mark.parametrize("cores", [1, 2])
def test_a_start_where_the_simulator_fails_names_the_likelihood(line, cores):
    line.fn.hook = lambda theta: theta.fill(np.nan)
    with pytest.raises(ValueError, match="'y'"):
        line.sample(cores=cores)


@pytest.mark.parametrize("step", [pm.NUTS, pm.Metropolis, pmc.OneAtATimeSlice])
def test_impossible_data_is_named_whatever_the_step(step):
    with pm.Model() as model:
        pm.Exponential("waits", pm.HalfNormal("rate"), observed=[1.0, -2.0])
    with pytest.raises(ValueError, match="'waits'"):
        run(model, step=step(model=model))
