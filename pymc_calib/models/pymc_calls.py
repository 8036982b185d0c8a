"""Naming our own function, where one of PyMC's or ArviZ's would return nothing, mislead, or fail with no way out.

A calibration's observations are no random variable. They are correlated, so no pointwise density adds up to their
likelihood, and an observed variable would have ``arviz.loo`` read the wrong one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_calib.data.coordinates import OBSERVATIONS
from pymc_calib.data.inputs import InputSpace
from pymc_calib.models.fit import TERM_RECORD
from pymc_calib.simulators.pymc_private import explain_missing_group

_WHY = "since a calibration's observations are no random variable of the model"
_FIX = "pmc.calibration_model(..., parameters={name: value})"


@dataclass(frozen=True)
class Refusals:
    """Watches one calibration. ``sources`` are its sampled inputs' variables, and ``spread`` some of the inputs."""

    inputs: InputSpace
    sources: Mapping[str, str]
    spread: tuple[str, ...]

    def __call__(self, function: str, arguments: Mapping[str, Any], model: pm.Model) -> None:
        if function in ("do", "observe"):
            held = arguments["vars_to_interventions" if function == "do" else "vars_to_observations"]
            self._refuse_holding(
                function, {getattr(key, "name", key): own for key, own in held.items()}, model
            )
            return
        named = np.ravel(arguments.get("var_names") or arguments.get("sample_vars") or []).tolist()
        if (model.observed_RVs or named) and not any(map(_is_observations, named)):
            return
        if function == "compute_log_likelihood":
            raise ValueError(f"pm.{function} has nothing to compute, {_WHY}. Use pmc.log_likelihood(idata).")
        raise ValueError(
            f"pm.{function} has nothing to draw, {_WHY}. Use pmc.predict(idata), or pmc.posterior_predictive(idata) "
            "for ArviZ's plots. For an emulator_model, use pmc.Emulator(idata)."
        )

    def _refuse_holding(self, function: str, held: Mapping[str, Any], model: pm.Model) -> None:
        for name in (own for own in held if own not in model.named_vars):
            if _is_observations(name):
                raise ValueError(
                    f"pm.{function} cannot replace {name!r}, {_WHY}. Give other data to pmc.calibration_model, with an "
                    "Emulator or a result in place of the runs to save a refit."
                )
            if name in self.sources:
                raise ValueError(
                    f"The variable of {name!r} is named {self.sources[name]!r}. Use that, or {_FIX}."
                )
            if name in self.inputs.names:
                raise ValueError(
                    f"pm.{function} cannot set {name!r}, which is a control or is fixed. Predict at other controls "
                    f"with pmc.predict(idata, controls=), or fix another value with {_FIX}."
                )
        for name, value in ((name, held[own]) for name, own in self.sources.items() if own in held):
            if name in self.spread:
                raise ValueError(
                    f"pm.{function} on {name!r} would not reach the likelihood, since that variable is spread over "
                    f"the region where runs fail. Use {_FIX}."
                )
            ends = self.inputs.lower[self.inputs.find(name)], self.inputs.upper[self.inputs.find(name)]
            if not isinstance(value, Variable) and (np.clip(value, *ends) != value).any():
                raise ValueError(
                    f"pm.{function} sets {name!r} to {value}, outside its bounds ({ends[0]:g}, {ends[1]:g}). Check "
                    "the units, or widen the bounds of pmc.calibration_model. An emulator then needs runs that "
                    "cover them."
                )
        if any(own is not None for own in dict.values(model.rvs_to_initial_values)):
            raise NotImplementedError(
                f"pm.{function} cannot copy a model that has starting values, as this one needs to start within its "
                f"bounds or constraint. Fix a parameter with {_FIX}."
            )


def _is_observations(name: object) -> bool:
    return str(name).endswith(OBSERVATIONS)


def with_advice(result: xr.DataTree) -> xr.DataTree:
    """Have a fresh result say how to make the draws that ArviZ's predictive plots ask it for."""
    observed = result["observed_data"].data_vars if "observed_data" in result.children else ()
    data = result["constant_data"].data_vars if "constant_data" in result.children else ()
    if any(map(_is_observations, observed)):
        advice = "Pass pmc.posterior_predictive(idata) in its place."
    elif any(TERM_RECORD in str(name) for name in data):
        advice = (
            "Use pmc.plots.prediction(idata), or run the simulator for them with "
            "pm.sample_posterior_predictive(idata, model, extend_inferencedata=True)."
        )
    else:
        return result
    explain_missing_group(
        result, "posterior_predictive", f"This result has no predictive draws yet. {advice}"
    )
    return result
