"""The runs that the first release left in ``checkpoints_version_1.zip``, one for each step method.

For each there is a checkpoint ``warm_up``, which Ctrl-C stopped at iteration ``STOPPED_AT``; a checkpoint
``sampling``, with ``SAVED_DRAWS`` draws; and ``unbroken.npz``, with the ``posterior`` of an unbroken run and the
model's ``initial_point``. Change nothing here: a checkpoint of another model is refused.

All data are binary fractions and the basis lies along the axes, so that every processor builds the same records.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
import pymc as pm

import pymc_calib as pmc
from pymc_calib.models.priors import GammaPrior

OPTIONS = {"tune": 40, "draws": 8, "chains": 1, "cores": 1, "random_seed": 3, "progressbar": False}
STOPPED_AT = 18
SAVED_DRAWS = 3


def curve(a, b, x):
    return np.stack([4 * a + x * b, 2 * b * b - a * x, a * b / 4, x * a / 8], axis=-1)


def runs_and_observations():
    a, b, x = (np.arange(16) * stride % 16 / 16 for stride in (1, 5, 7))
    design = pd.DataFrame({"x": x, "a": a, "b": b})
    ensemble = pmc.Ensemble(
        design, curve(a, b, x), bounds=dict.fromkeys(design, (0, 1)), index=np.arange(4.0), scale=1.0
    )
    observations = pmc.Observations(
        [2.25, 0.375, 0.125, 2.375, 0.125, 0.0],
        index=[0.0, 1.0, 2.0, 0.0, 1.0, 3.0],
        controls={"x": np.repeat([0.25, 0.75], 3)},
        sd=0.125,
    )
    return ensemble, observations


def calibration(**options):
    return pmc.calibration_model(
        *runs_and_observations(),
        basis=np.eye(4, 2),
        kernel="squared_exponential",
        hyperparameters="sampled",
        priors=pmc.Priors(noise_precision=GammaPrior(5, 5)),
        **options,
    )


@cache
def plain_calibration():
    return calibration(discrepancy=None)


@cache
def crowded_calibration():
    """With more variables than joint moves take on, so that there are gradient moves; and with an integer."""
    with pm.Model() as model:
        calibration(discrepancy=pmc.Discrepancy.constant())
        pm.Normal("effects", model["a"], 1, shape=20)
        pm.Poisson("count", 3)
    return model


def line(theta):
    return theta[0] + theta[1] * np.arange(3)


def noisy_line(theta, rng):
    return line(theta) + 0.25 * rng.normal(size=3)


def rough_line(theta, rng):
    return noisy_line(theta, np.random.default_rng([rng.integers(2**30), int(abs(theta[0]) * 1e6)]))


@cache
def black_box(jacobian=None):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        output = pmc.Simulator(line, shape=3, jacobian=jacobian)(theta)
        pm.Normal("y", output, pm.LogNormal("noise", -1, 0.25), observed=[1.0, 2.125, 2.875])
    return model


def line_jacobian(theta):
    return np.column_stack([np.ones(3), np.arange(3)])


@cache
def stochastic(fn=noisy_line, likelihood=pmc.SyntheticLikelihood, epsilon=0.125):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        simulator = pmc.Simulator(fn, shape=3, stochastic=True)
        likelihood("y", simulator, theta, observed=[1.0, 2.125, 2.875], epsilon=epsilon, n_simulations=12)
    return model


def hamiltonian(**options):
    return stochastic, partial(pmc.HamiltonianABC, **options)


# A function that builds the model, and one that builds the step.
RUNS = {
    "calibration": (plain_calibration, pmc.CalibrationStep),
    "calibration_with_discrepancy": (crowded_calibration, pmc.CalibrationStep),
    "metropolis_on_a_calibration": (plain_calibration, pmc.OneAtATimeMetropolis),
    "slice_on_a_calibration": (plain_calibration, pmc.OneAtATimeSlice),
    "metropolis_on_a_black_box": (black_box, pmc.OneAtATimeMetropolis),
    "slice_on_a_black_box": (black_box, pmc.OneAtATimeSlice),
    "nuts": (partial(black_box, line_jacobian), partial(pm.NUTS, max_treedepth=3, early_max_treedepth=3)),
    "abc_learned": hamiltonian(),
    "abc_fallback": (partial(stochastic, rough_line), pmc.HamiltonianABC),
    "abc_jacobian": hamiltonian(gradient="jacobian"),
    "abc_finite_differences": hamiltonian(gradient="finite_differences", seeds="fresh", n_steps=2),
    "abc_sgld": hamiltonian(dynamics="sgld", step_decay=0.25),
    "abc_sghmc": hamiltonian(dynamics="sghmc", gradient="finite_differences"),
    "abc_sgnht": hamiltonian(dynamics="sgnht", mass_matrix=16.0),
    "abc_metropolis": (partial(stochastic, noisy_line, pmc.KernelLikelihood, 0.5), pmc.ABCMetropolis),
    "abc_metropolis_sticky": (stochastic, partial(pmc.ABCMetropolis, method="sticky")),
}
