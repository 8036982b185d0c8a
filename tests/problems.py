"""Small random calibration problems, each given both to the package and to the dense oracle."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import qmc

import pymc_calib as pmc
from pymc_calib.data.alignment import align
from pymc_calib.forward.draws import Draws
from pymc_calib.models.assembly import add_variables
from pymc_calib.models.discrepancy import DiscrepancyBasis
from pymc_calib.models.error_form import ErrorForm
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.models.observation_model import ObservationModel
from tests.oracle import Dense, bumps


@dataclass
class Case:
    ensemble: pmc.Ensemble
    observations: pmc.Observations
    options: dict
    dense: Dense
    n_parameters: int
    simulate: Callable

    def model(self, **options):
        return pmc.calibration_model(self.ensemble, self.observations, **self.options | options)

    def likelihood(self, **options):
        (node,) = likelihood_terms(self.model(**options)).values()
        return node.op.likelihood

    def random_hyper(self, rng):
        q, p = self.dense.n_components, self.dense.design.shape[1]
        return {
            "beta": rng.uniform(0.3, 4, (q, p)),
            "weight": rng.uniform(0.5, 2, q),
            "nugget": rng.uniform(100, 2000, q),
            "residual": rng.uniform(100, 2000),
            "bias_beta": rng.uniform(0.3, 4, self.dense.controls.shape[1]),
            "bias": rng.uniform(1, 30),
            "noise": rng.uniform(0.3, 3, self.dense.group.max() + 1),
        }

    def packed(self, hyper, theta, *, fixed=False):
        """Return the likelihood's inputs; if the emulator's hyperparameters are ``fixed``, without them."""
        residual = np.full(self.dense.n_components, hyper["residual"])
        rows = np.column_stack([hyper["beta"], 1 / hyper["weight"], 1 / hyper["nugget"], 1 / residual])
        parts = rows, self.dense.points(theta), hyper["bias_beta"], 1 / hyper["bias"], hyper["noise"]
        return np.concatenate(parts[fixed:], axis=None)


def make_case(
    seed=0,
    *,
    n_runs=15,
    n_outputs=9,
    n_components=3,
    n_controls=0,
    n_parameters=2,
    sizes=(6,),
    errors="sd",
    n_groups=1,
    n_bumps=0,
    discarded=True,
    kernel="squared_exponential",
    mean="constant",
):
    """``sizes`` counts each experiment's observations. ``errors`` is "sd", "cov", "linked" or None."""
    rng = np.random.default_rng(seed)
    names = [f"x{k}" for k in range(n_controls)] + [f"t{k}" for k in range(n_parameters)]
    design, grid = rng.random((n_runs, len(names))), np.linspace(0, 2, n_outputs)
    frequencies = rng.normal(size=(len(names), n_outputs))

    def simulate(points):
        return 3 + np.sin(2 * points @ frequencies + grid) + points[:, -1:] * grid

    experiment = np.repeat(np.arange(len(sizes)), sizes)
    controls, count = rng.random((len(sizes), n_controls)), len(experiment)
    at = rng.uniform(0, grid[-1], count)
    truth = simulate(np.column_stack([controls, np.full((len(sizes), n_parameters), 0.4)]))
    values = np.array([np.interp(x, grid, truth[e]) for x, e in zip(at, experiment, strict=True)])
    values += 0.1 * rng.normal(size=count)
    group = np.arange(count) % n_groups
    cov = np.diag(rng.uniform(0.05, 0.2, count) ** 2)
    if errors in ("cov", "linked"):
        shared = 0.05 * rng.normal(size=(count, 2))
        together = (group[:, None] == group) & ((experiment[:, None] == experiment) | (errors == "linked"))
        cov += together * (shared @ shared.T)
    stated = {"sd": np.sqrt(cov.diagonal())} if errors == "sd" else {"cov": cov} if errors else {}
    is_scalar, outputs = n_outputs == 1, simulate(design)
    ensemble = pmc.Ensemble(
        pd.DataFrame(design, columns=names),
        outputs[:, 0] if is_scalar else outputs,
        bounds=dict.fromkeys(names, (0, 1)),
        index=None if is_scalar else grid,
    )
    observations = pmc.Observations(
        values,
        index=None if is_scalar else at,
        controls=pd.DataFrame(controls[experiment], columns=names[:n_controls]) if n_controls else None,
        experiment=experiment,
        noise_group=group,
        **stated,
    )
    discrepancy, shapes = None, None
    if n_bumps == 1:
        discrepancy, shapes = (
            pmc.Discrepancy.constant(),
            np.full((count, 1), (1 if is_scalar else sizes[0]) ** -0.5),
        )
    elif n_bumps:
        discrepancy, shapes = pmc.Discrepancy.kernels(n_bumps), bumps(grid, at, n_bumps)
    options = {"n_components": n_components, "discrepancy": discrepancy, "kernel": kernel, "mean": mean}
    dense = Dense(
        *(design, outputs, grid, n_components, values, at, cov if errors else None),
        *(experiment, controls, group, shapes, discarded),
        kernel={"family": kernel},
        linear_variance=12.0 * (mean == "linear"),
    )
    options["priors"] = pmc.Priors(
        discarded_components=discarded, smooth_interpolation=False, is_published=True
    )
    return Case(ensemble, observations, options, dense, n_parameters, simulate)


CASES = {
    "functional": {},
    "five runs, three outputs": {"n_runs": 5, "n_outputs": 3, "n_components": 2},
    "scalar": {"n_outputs": 1, "n_components": 1, "sizes": (4,)},
    "scalar with controls and discrepancy": {
        "n_outputs": 1, "n_components": 1, "n_controls": 2, "sizes": (1, 2, 1, 3, 1), "n_bumps": 1,
    },
    "ragged experiments": {"n_controls": 1, "sizes": (1, 14, 5)},
    "discrepancy": {"n_controls": 1, "sizes": (3, 20, 8), "n_bumps": 4},
    "discrepancy without controls": {"sizes": (7, 3), "n_bumps": 3},
    "no discarded components": {"n_controls": 1, "sizes": (2, 12), "n_bumps": 2, "discarded": False},
    "fewer observations than components": {"n_components": 5, "sizes": (2,)},
    "one observation": {"sizes": (1,)},
    "covariance within experiments": {"n_controls": 1, "sizes": (4, 12), "errors": "cov"},
    "covariance across experiments": {"n_controls": 1, "sizes": (4, 30, 2), "errors": "linked", "n_bumps": 2},
    "no stated errors": {"errors": None},
    "noise groups": {"n_controls": 1, "sizes": (1, 25, 5), "n_groups": 3, "n_bumps": 2},
    "linked noise groups": {"n_controls": 1, "sizes": (3, 9), "n_groups": 2, "errors": "linked"},
    "many experiments": {"n_controls": 2, "sizes": (3,) * 25, "n_bumps": 2},
    "matern32": {"kernel": "matern32", "n_controls": 1, "sizes": (4, 4)},
    "matern52": {"kernel": "matern52", "n_controls": 1, "sizes": (4, 4)},
    "linear mean": {"mean": "linear", "n_controls": 1, "sizes": (4, 4)},
}  # fmt: skip


def model_of(forward, observations, discrepancy=None, priors=None, *, is_sampled=False, form=None):
    """Return the calibration model of any forward model."""
    aligned = align(observations, forward.inputs, forward.outputs)
    bias = discrepancy and DiscrepancyBasis.of(discrepancy, forward.outputs)
    observed = ObservationModel(forward, observations, aligned, bias, True, form or ErrorForm())
    with pm.Model() as model:
        add_variables(
            model,
            Draws(forward, forward.hyper[None]),
            priors or pmc.Priors(),
            observed,
            is_sampled=is_sampled,
        )
    return model


def assert_gradient_matches(likelihood, packed, tolerance=1e-5):
    """Compare the likelihood's gradient with central differences, both in the logarithms of its inputs."""
    values = [
        [likelihood.value_and_gradient(packed + step)[0] for step in steps]
        for steps in np.multiply.outer([1e-5, -1e-5], np.diag(packed))
    ]
    numeric = np.subtract(*values) / 2e-5
    np.testing.assert_allclose(
        likelihood.value_and_gradient(packed)[1] * packed, numeric, rtol=tolerance, atol=tolerance / 5
    )


def ensemble_of(function, bounds, n_runs, **options):
    """Run a vectorised function of the inputs on a Latin hypercube."""
    lower, upper = np.transpose(list(bounds.values()))
    design = qmc.scale(qmc.LatinHypercube(len(bounds), rng=0).random(n_runs), lower, upper)
    return pmc.Ensemble(
        pd.DataFrame(design, columns=list(bounds)), function(*design.T), bounds=bounds, **options
    )


def result_at(model, values, draws=1):
    """Return a result in which every draw has the given values, without sampling."""
    posterior = {name: np.broadcast_to(value, (1, draws, *np.shape(value))) for name, value in values.items()}
    data = {variable.name: variable.get_value() for variable in model.data_vars}
    return az.from_dict({"posterior": posterior, "constant_data": data})


def as_variables(hyper, theta=()):
    """Name the oracle's hyperparameters as the model does."""
    names = {
        "weight": "weight_precision",
        "nugget": "nugget_precision",
        "residual": "residual_precision",
        "bias": "discrepancy_precision",
        "noise": "noise_precision",
    }
    values = {f"calib_{name}": hyper[key] for key, name in names.items()}
    values |= {
        "calib_log_beta": np.log(hyper["beta"]),
        "calib_discrepancy_log_beta": np.log(hyper["bias_beta"]),
    }
    return values | {f"t{k}": value for k, value in enumerate(theta)}


def sample_quietly(model, **options):
    """Sample in this process. Tests judge convergence by their own tolerances."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The effective sample size|The chains disagree|.*too few to judge")
        return pmc.sample(
            model, **{"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False} | options
        )
