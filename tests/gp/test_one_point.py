"""The compiled moments at one point, against the batched ones and their differences."""

import numpy as np
import pytest

from pymc_calib.gp.conditioned import Component, ConditionedGP
from pymc_calib.gp.forms import kernel_of
from pymc_calib.gp.kernel import Features


@pytest.mark.parametrize("family", ["squared_exponential", "matern32", "matern52"])
@pytest.mark.parametrize(("n_runs", "rate"), [(13, 0.0), (40, 2.0), (330, -1.0)])
def test_the_moments_and_their_slopes(family, n_runs, rate):
    rng = np.random.default_rng(0)
    points, point = rng.random((n_runs, 3)), rng.random(3)
    kernel = kernel_of(Features([0] * 3), family, "constant", np.array([rate, 0.0, rate]))
    component = Component(kernel, points, np.sin(3 * points).sum(axis=1), np.zeros(n_runs), 1.0)
    process = ConditionedGP(component, np.array([2.0, 0.5, 4.0, 1.3, 1e-3, 1e-4]))
    found = process.at_point(point, variance=True, gradients=True)
    np.testing.assert_allclose(found[:, 0], np.ravel(process.marginal(point[None])), rtol=1e-8)
    ahead, back = (np.array(process.marginal(point + own * np.eye(3))) for own in (1e-5, -1e-5))
    np.testing.assert_allclose(found[:, 1:], (ahead - back) / 2e-5, rtol=1e-4, atol=1e-8)
