import numpy as np
import pymc as pm
import pytest
from pymc.distributions.transforms import Interval

from pymc_calib.sampling.identity import differences_between, run_identity


def identity(*, x=(1.0, 2.0), prior=pm.Normal, upper=5.0, pull=1.0, scale=1.0, labels="ab", power=2):
    with pm.Model(coords={"case": list(labels)}) as model:
        slope = prior("slope", 0, 1)
        cut = pm.Normal("cut", default_transform=Interval(-1, upper))
        mean = pm.Deterministic("mean", slope**power * pm.Data("x", np.array(x)))
        pm.Potential("pull", -pull * cut**2)
        pm.CustomDist("y", mean, logp=lambda value, mean: -scale * (value - mean) ** 2, observed=[0.0, 1.0])
    return run_identity(model, [], [{}], seed=0, tune=0)


def test_a_model_built_again_is_the_same():
    assert differences_between(identity(), identity()) == []


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"x": (2.0, 1.0)}, "the data 'x'"),
        ({"prior": pm.Laplace}, "the prior of 'slope'"),
        ({"upper": 6.0}, "the prior of 'cut'"),
        ({"pull": 2.0}, "the Potential 'pull'"),
        ({"scale": 2.0}, "the likelihood of 'y'"),
        ({"labels": "ba"}, "the coordinates of 'case'"),
        ({"power": 3}, "the Deterministic 'mean'"),
    ],
)
def test_a_change_is_named(change, difference):
    assert difference in differences_between(identity(), identity(**change))
