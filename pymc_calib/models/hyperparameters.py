"""Adding the hyperparameters to a model: ρ, λ_w, λ_s, λ_η, ρ_v, λ_v and λ_y of Higdon et al. (2008)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pymc_calib.data.pairing import in_order
from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.conditioned import NUGGET, RESIDUAL, VARIANCE
from pymc_calib.models.distributions import LogitNormal, LogNormal, Tensor
from pymc_calib.models.error_form import NormalPrior
from pymc_calib.models.graphs import check_fits, is_distribution, refuse_foreign, resized, static_shape
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import CorrelationPrior, GammaPrior, Priors
from pymc_calib.storage.records import Record

# A priori the bias is 10% of the runs' spread, and from 0.5% to 190% with probability 0.95.
_TYPICAL_BIAS, _LOG_SD_OF_BIAS = 0.1, 1.5
_SMALLEST_BETA = 1e-300  # Keeps the logarithm of a β of 0 finite.


class Hyperparameters:
    """Adds variables to ``model``. ``sources`` gives each one's name in the posterior, or its fixed values."""

    def __init__(self, model: pm.Model, priors: Priors) -> None:
        self._model, self._priors = model, priors
        self.sources: Record = {}

    def dimension(self, name: str, labels: Sequence[Any]) -> str:
        name = self._model.name_for(f"calib_{name}")
        self._model.add_coord(name, labels)
        return name

    def emulator(self, start: np.ndarray, input_names: Sequence[str]) -> Tensor:
        """Return the rows of hyperparameters, as variables whose support point is ``start``."""
        priors, dims = self._priors, self._emulator_dims(start, input_names)
        beta = self._beta("", priors.correlation, np.log(start[:, :VARIANCE].clip(min=_SMALLEST_BETA)), dims)
        weight = self._precision(
            "weight_precision", priors.weight_precision, 1 / start[:, VARIANCE], dims[:1]
        )
        nugget = self._precision("nugget_precision", priors.nugget_precision, 1 / start[:, NUGGET], dims[:1])
        residual = self._precision(
            "residual_precision", priors.residual_precision, 1 / start[0, RESIDUAL], ()
        )
        variances = [1 / weight[:, None], 1 / nugget[:, None], pt.full((len(start), 1), 1 / residual)]
        return pt.concatenate([beta, *variances], axis=1)

    def emulator_draws(self, table: np.ndarray) -> Tensor:
        """Return one of the draws in ``table`` (draws, components, inputs + 3), chosen by a new variable."""
        choice = pm.DiscreteUniform("calib_emulator_draw", 0, len(table) - 1)
        self.sources |= {"table": table, "emulator_draw": choice.name}
        return pt.constant(table)[pt.clip(choice, 0, len(table) - 1)]

    def fix_emulator(self, hyper: np.ndarray) -> None:
        self.sources |= {"table": hyper[None], "emulator_draw": np.array(0)}

    def report_fixed(self, forward: ForwardModel) -> None:
        """Put fixed hyperparameters in the posterior, for a model that has nothing else to show."""
        hyper, correlations = forward.hyper, forward.correlations()
        dims = self._emulator_dims(correlations, forward.inputs.names)
        pm.Deterministic("calib_rho", pt.constant(correlations), dims=dims)
        for name, column in (("weight", VARIANCE), ("nugget", NUGGET)) if hyper.size else ():
            pm.Deterministic(f"calib_{name}_precision", pt.constant(1 / hyper[:, column]), dims=dims[:1])

    def _emulator_dims(self, hyper: np.ndarray, input_names: Sequence[str]) -> tuple[str, str]:
        return self.dimension("component", range(len(hyper))), self.dimension("input", input_names)

    def discrepancy(self, observed: ObservationModel) -> Tensor:
        """Return β for each control, then the variance."""
        controls, prior = observed.aligned.control_names, self._priors.discrepancy_precision
        if observed.discrepancy is None:
            return pt.zeros(len(controls) + 1)
        typical = observed.discrepancy.mean_square / _TYPICAL_BIAS**2
        if prior is None:
            prior = pm.LogNormal.dist(math.log(typical), 2 * _LOG_SD_OF_BIAS)
        variance = 1 / self._precision("discrepancy_precision", prior, np.array(typical), ())[None]
        if not controls:
            return variance
        dims = (self.dimension("control", controls),)
        beta = self._beta("discrepancy_", self._priors.discrepancy_correlation, np.zeros(len(controls)), dims)
        return pt.concatenate([beta, variance])

    def noise(self, observed: ObservationModel) -> Tensor:
        """Return each noise group's λ_y."""
        labels = observed.aligned.noise_group_labels
        prior = in_order(self._priors.noise_precision, labels, "Priors(noise_precision=...)")
        start = np.full(len(labels), 1.0 if observed.has_stated_errors else 100.0)
        dims = (self.dimension("noise_group", labels),)
        if prior is None and self._priors.is_published:
            prior = GammaPrior(5, 5) if observed.has_stated_errors else GammaPrior(1, 0.001)
        if prior is not None:
            return self._precision("noise_precision", prior, start, dims)
        precision = self._normal("noise_precision", observed.terms.priors["noise_precision"], dims)
        if not observed.has_stated_errors:
            pm.Deterministic("calib_noise_sd", observed.noise_units / pt.sqrt(precision), dims=dims)
        return precision

    def error_shape(self, observed: ObservationModel) -> Tensor:
        """Return the hyperparameters of the growth and the process, as the likelihood takes them."""
        defaults, priors = observed.terms.priors, self._priors
        values: dict[str, Tensor] = {}
        for name in ("noise_growth", "discrepancy_roughness"):
            if name in defaults:
                values[name] = self._normal(name, defaults[name], ())
        if not observed.form.process:
            return observed.terms.shape(values, pt)
        name, controls = "discrepancy_precision", observed.aligned.control_names
        if priors.discrepancy_precision is None:
            values[name] = self._normal(name, defaults[name], ())
        else:
            values[name] = self._precision(
                name, priors.discrepancy_precision, np.array(_TYPICAL_BIAS**-2), ()
            )[None]
        if controls:
            name, dims = "discrepancy_beta", (self.dimension("control", controls),)
            if priors.discrepancy_correlation is Priors.discrepancy_correlation:
                log_beta = pm.Normal("calib_discrepancy_log_beta", *defaults[name][:2], dims=dims)
                pm.Deterministic("calib_discrepancy_rho", pt.exp(-pt.exp(log_beta) / 4), dims=dims)
                values[name], self.sources["discrepancy_log_beta"] = pt.exp(log_beta), log_beta.name
            else:
                values[name] = self._beta(
                    "discrepancy_", priors.discrepancy_correlation, np.zeros(len(controls)), dims
                )
        if coordinates := observed.terms.coordinate_names:
            name = "discrepancy_length"
            values[name] = self._normal(name, defaults[name], (self.dimension("coordinate", coordinates),))
        return observed.terms.shape(values, pt)

    def _normal(self, name: str, prior: NormalPrior, dims: tuple[str, ...]) -> Tensor:
        """Return a new variable as a vector. With no ``dims``, the variable itself is one number."""
        centre, spread = (np.broadcast_to(own, prior.centre.shape)[... if dims else 0] for own in prior[:2])
        kind = LogitNormal if prior.is_share else LogNormal
        variable = kind(f"calib_{name}", centre, spread, dims=dims or None)
        self.sources[name] = variable.name
        return pt.atleast_1d(variable)

    def _beta(self, owner: str, prior: Any, start: np.ndarray, dims: tuple[str, ...]) -> Tensor:
        name = f"{owner}log_beta"
        prior = _as_correlation_prior(prior)
        if isinstance(prior, CorrelationPrior):
            log_beta = prior._variable(f"calib_{name}", start, dims)
            pm.Deterministic(f"calib_{owner}rho", pt.exp(-pt.exp(log_beta) / 4), dims=dims)
            self.sources[name] = log_beta.name
            return pt.exp(log_beta)
        rho = self._given(f"{owner}rho", f"{owner}correlation", prior, start.shape, dims)
        return -4 * pt.log(rho)

    def _precision(self, name: str, prior: Any, start: np.ndarray, dims: tuple[str, ...]) -> Tensor:
        if not isinstance(prior, GammaPrior):
            return self._given(name, name, prior, np.shape(start), dims)
        variable = prior._variable(f"calib_{name}", np.asarray(start), dims)
        self.sources[name] = variable.name
        return variable

    def _given(
        self, name: str, field: str, prior: Any, shape: tuple[int, ...], dims: tuple[str, ...]
    ) -> Tensor:
        what = f"Priors({field}=...)"
        if not isinstance(prior, Variable):
            check_fits(prior.shape, shape, what)
            self.sources[name] = np.broadcast_to(prior, shape).copy()
            return pt.constant(self.sources[name])
        refuse_foreign(self._model, prior, what)
        if is_distribution(prior):
            variable = self._model.register_rv(resized(prior, shape, what), f"calib_{name}", dims=dims)
        else:
            check_fits(static_shape(prior), shape, what)
            variable = pm.Deterministic(f"calib_{name}", prior * np.ones(shape), dims=dims)
        self.sources[name] = variable.name
        return variable


def _as_correlation_prior(prior: Any) -> Any:
    """Sample a plain Beta through log β too, since much of its mass can lie where ρ rounds to 1."""
    if is_distribution(prior) and isinstance(prior.owner.op, pm.Beta):
        parameters = prior.owner.op.dist_params(prior.owner)
        if all(isinstance(each, Constant) and each.data.size == 1 for each in parameters):
            alpha, beta = (each.data.item() for each in parameters)
            return CorrelationPrior(alpha, beta, flat_above=None)
    return prior
