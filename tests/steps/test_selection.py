import numpy as np
import pymc as pm
import pytest

import pymc_calib as pmc
from pymc_calib.steps.selection import default_steps
from tests.sampling.runs import abc_model, ball_drop_model


def chosen(model, **options):
    return {type(step): {value.name for value in step.vars} for step in default_steps(model, **options)}


def simulator_model(fn=np.sin, **options):
    with pm.Model() as model:
        output = pmc.Simulator(fn, shape=1, **options)(pm.Normal("theta"))
        pm.Normal("y", output + pm.Normal("offset"), observed=[0.3])
    return model


def test_a_black_box_gets_steps_that_need_no_gradient():
    assert chosen(simulator_model()) == {pmc.BlackBoxStep: {"theta", "offset"}}


@pytest.mark.slow
def test_a_black_box_of_very_many_inputs_gets_no_search():
    with pm.Model() as model:
        pm.Normal("y", pmc.Simulator(np.sum, shape=())(pm.Normal("theta", shape=200)), observed=0.3)
    assert chosen(model) == {pmc.OneAtATimeMetropolis: {"theta"}}


def test_a_likelihood_free_model_gets_one_step_for_everything():
    assert chosen(abc_model()) == {pmc.HamiltonianABC: {"theta"}}


@pytest.mark.slow
def test_a_calibration_gets_one_step_for_the_users_variables_too():
    with pm.Model() as model:
        pm.Poisson("count", 2)
        ball_drop_model()
    assert chosen(model) == {pmc.CalibrationStep: {value.name for value in model.value_vars}}


def test_given_steps_are_kept_and_the_other_variables_are_covered():
    model = simulator_model()
    given = pmc.OneAtATimeSlice([model["offset"]], model=model)
    assert chosen(model, given=given) == {
        pmc.OneAtATimeSlice: {"offset"},
        pmc.BlackBoxStep: {"theta"},
    }


@pytest.mark.slow
def test_a_jacobian_gets_the_nuts_that_does_not_hide_exceptions_in_a_large_model():
    def fragile(theta):
        if theta[0] > 1.2:
            raise OverflowError("too steep")
        return theta

    model = simulator_model(fragile, jacobian=lambda theta: np.eye(1))
    assert chosen(model) == {pmc.BlackBoxStep: {"theta", "offset"}}
    assert [type(own) for own in default_steps(model, saved=["NUTS(theta, offset)"])] == [pm.NUTS]
    with model:
        pm.Normal("others", shape=20)
    assert chosen(model) == {pm.NUTS: {"theta", "offset", "others"}}
    with pytest.raises(pmc.SimulatorError, match="too steep"):
        pmc.sample(model, chains=1, random_seed=0, progressbar=False)
