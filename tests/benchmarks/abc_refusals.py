"""Which ABC runs are refused: python -m tests.benchmarks.abc_refusals

Each chain is judged alone, from a short warm-up. That is the least sure case, as a run pools its chains.
"""

import numpy as np
import pymc as pm

import pymc_calib as pmc
from pymc_calib.steps.abc.findings import MOST_DISTORTION
from pymc_calib.steps.abc.modes import MOST_MISSED
from tests.benchmarks.abc_runs import header, measure, row
from tests.steps.abc.problems import Smooth, blowfly, exponential_demo, two_crescents


def model_of(simulate, size=1, **options):
    data = np.atleast_1d(simulate(np.full(size, 0.3), np.random.default_rng(0)))
    with pm.Model() as model:
        simulator = pmc.Simulator(simulate, shape=data.shape, stochastic=True)
        pmc.SyntheticLikelihood(
            "y", simulator, pm.Normal("theta", 0, 2, shape=size), observed=data, **options
        )
    return model


def cases():
    yield "θ ± 1", model_of(lambda theta, rng: theta + rng.choice([-1, 1]) + rng.normal(0, 0.1)), 200
    yield "Exponential noise", model_of(lambda theta, rng: theta + rng.exponential()), 200
    yield "Ten log-normal values", model_of(lambda theta, rng: rng.lognormal(theta[0], 1, 10)), 200
    yield "Two crescents, with a kernel", two_crescents(), 200
    yield "The paper's demo: skewness 0.45", exponential_demo(), 200
    yield "Skewness 0.9", model_of(lambda theta, rng: theta + rng.gamma(5, 0.4)), 200
    yield (
        "Ten values of skewness 0.6",
        model_of(lambda theta, rng: np.exp(theta) * rng.gamma(10, 0.1, 10)),
        200,
    )
    yield (
        "Small counts",
        model_of(lambda theta, rng: rng.poisson(2 * np.exp(min(theta[0], 9)), 3), epsilon=0.5),
        200,
    )
    yield "A curved ridge", model_of(lambda theta, rng: rng.normal(theta[1] - theta[0] ** 2 / 2, 0.1), 2), 200
    yield "Smooth, D = 10", Smooth(10).model(), 200
    yield "Blowfly", blowfly(), 100
    yield "Blowfly", blowfly(), 600


if __name__ == "__main__":
    header("Problem", "tune", "Distortion", "Missed mass", "Chains refused, of 4")
    for label, model, tune in cases():
        last = measure(model, None, draws=1, tune=tune, chains=4, random_seed=2).stats.isel(draw=-1)
        distortion, missed = last["y_distortion"].to_numpy(), last["missed_mass"].to_numpy()
        refused = (distortion > MOST_DISTORTION) | (missed > MOST_MISSED)
        row(label, tune, distortion.round(2), missed.round(2), refused.sum())
