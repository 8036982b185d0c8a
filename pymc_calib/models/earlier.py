"""An earlier result as the prior: the plan of one model that holds what both calibrations know.

Each earlier calibration goes the first of three ways that is open to it.

1. On the same simulator, its observations are *pooled* with the new ones, and so share the emulator and the errors.
2. With an emulator of its own, its likelihood is a further *term*.
3. If its model cannot be rebuilt, a density that is fitted to its draws is the prior (``earlier_draws.py``).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.data.constraints import Constraint
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import counted, listed, warn
from pymc_calib.data.names import find_distinct_names, match_names
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.pooling import are_told_apart, places_of, pooled, repeats
from pymc_calib.data.units import Units
from pymc_calib.models.batches import Batch, Batches
from pymc_calib.models.earlier_draws import fitted_prior, refuse_outlying_draws
from pymc_calib.models.earlier_overlap import (
    MEASURED_AGAIN,
    aligned_on,
    already_seen,
    common_errors,
    noise_of,
    refuse_repeats,
    refuse_shared_errors,
    repeated_error,
)
from pymc_calib.models.earlier_result import EarlierResult, Found, as_typed, error_priors, tied_inputs
from pymc_calib.models.fit import Fit
from pymc_calib.models.priors import Priors


class Term(NamedTuple):
    """An earlier calibration whose likelihood is added as it was."""

    fit: Fit
    batches: Batches
    priors: Priors


@dataclass(frozen=True)
class Plan:
    """What a calibration is built from. ``outputs`` are those that any pooled observations were placed on."""

    observations: Observations
    discrepancy: Any
    priors: Priors
    batches: Batches
    terms: Sequence[Term] = ()
    outputs: OutputSpace | None = None


class Simulation(NamedTuple):
    """The new calibration's simulator. ``outputs_for`` gives its outputs if an earlier fit is of the same one."""

    inputs: InputSpace
    units: Units
    outputs_for: Callable[[Fit], OutputSpace | None]
    is_emulated: bool


def plan_for(
    parameters: Any,
    observations: Observations,
    discrepancy: Any,
    priors: Priors,
    new: Simulation,
    name: str | None,
) -> Plan:
    """Return the arguments as they are, unless ``parameters`` has an earlier result."""
    plan = Plan(observations, discrepancy, priors, Batches(Batch(parameters)))
    result, wanted, given = _asked(parameters, new.inputs, observations)
    if result is None:
        return plan
    earlier = EarlierResult(result, name or "")
    found = _shared(earlier, wanted, new, are_all_needed=bool(given))
    given |= {
        key: as_typed(own.fit.forward.inputs, own.name, own.draws[0])
        for key, own in found.items()
        if own.fit and own.is_fixed
    }
    sampled = {key: own for key, own in found.items() if not own.is_fixed}
    if tied := tied_inputs({key: own.key for key, own in sampled.items() if own.fit and own.fit.origins}):
        raise ValueError(
            f"{listed(tied)} were one variable in the earlier model, which a prior cannot pass on. Tie them "
            "again, and calibrate on all the observations in one Observations, with no earlier result."
        )
    refuse_outlying_draws(sampled, new.inputs)
    alike = {fit: outputs for fit in earlier.fits if (outputs := new.outputs_for(fit)) is not None}
    rebuilt = earlier.obstacle or _rebuilt(earlier, sampled, given, plan, new, alike)
    if isinstance(rebuilt, Plan):
        return rebuilt
    refuse_repeats(result, earlier.fits, observations)
    for fit in alike:
        refuse_shared_errors(fit, observations, discrepancy, f"the earlier one cannot be rebuilt: {rebuilt}")
    if not sampled:
        return replace(plan, batches=Batches(Batch(given)))
    prior, note = (
        fitted_prior(sampled, new.inputs),
        f"a density fitted to its draws of {listed(sampled, most=50)}",
    )
    return replace(plan, batches=Batches(Batch(given | dict.fromkeys(sampled, prior)), note=note))


def _asked(
    parameters: Any, inputs: InputSpace, observations: Observations
) -> tuple[xr.DataTree | None, list[str], dict[str, Any]]:
    """Return any earlier result, the inputs that are to follow it, and the dict by the inputs' own names."""
    if isinstance(parameters, xr.DataTree):
        controls = match_names(observations.controls.columns, inputs.names)
        return parameters, [own for at, own in enumerate(inputs.names) if at not in controls], {}
    if not isinstance(parameters, Mapping) or not any(
        isinstance(own, xr.DataTree) for own in parameters.values()
    ):
        return None, [], {}
    at = find_distinct_names(parameters, inputs.names, "input in parameters")
    given = {inputs.names[own]: value for own, value in zip(at, parameters.values(), strict=True)}
    wanted = [key for key, value in given.items() if isinstance(value, xr.DataTree)]
    if any(given[key] is not given[wanted[0]] for key in wanted):
        raise ValueError(
            "parameters holds several results. Calibrate in turn, each with the one before as its prior."
        )
    return given[wanted[0]], wanted, given


def _shared(
    earlier: EarlierResult, wanted: list[str], new: Simulation, *, are_all_needed: bool
) -> dict[str, Found]:
    found = {key: own for key in wanted if (own := earlier.find(key))}
    varying = [key for key, own in found.items() if own.draws.shape[1] > 1]
    found = {key: own for key, own in found.items() if key not in varying}
    if not found or (are_all_needed and len(found) < len(wanted)):
        raise ValueError(
            f"The earlier result has no single value of {listed(key for key in wanted if key not in found)}. It has "
            f"{listed(earlier.parameter_names, most=20)}. Parameters are shared by name, unless they differ by "
            "experiment."
        )
    if varying:
        warn(f"{listed(varying)} differs by experiment in the earlier result, so it keeps its default prior.")
    units = {key: text for key, own in found.items() if own.fit and (text := own.fit.units.of(own.name))}
    new.units.joined(Units(units), "the earlier result")
    return found


def _rebuilt(
    earlier: EarlierResult,
    sampled: dict[str, Found],
    given: dict[str, Any],
    plan: Plan,
    new: Simulation,
    alike: dict[Fit, OutputSpace],
) -> Plan | str:
    """Return the plan that holds the earlier likelihoods themselves, or say why there is none."""
    if foreign := [name for name, own in sampled.items() if own.fit is None]:
        return f"{listed(foreign)} was no input of its calibration"
    batches = {fit: earlier.batches(fit) for fit in earlier.fits}
    if isinstance(first := _first_batch(earlier, sampled, given, new.inputs, batches), str):
        return first
    plan, causes, apart = replace(plan, batches=Batches(first)), {}, list(batches)
    observations, discrepancy = plan.observations, plan.discrepancy
    for fit, outputs in alike.items():
        own = (
            _pooled(fit, batches[fit], plan, new, outputs)
            if plan.outputs is None
            else "it has several error models"
        )
        if isinstance(own, str):
            causes[fit] = own
        else:
            plan = own
            apart.remove(fit)
    for fit in apart:
        if fit.simulated or "emulated" in fit.region:
            cause = "it called another simulator" if fit.simulated else "some of its runs failed"
            return causes.get(fit, cause)
    refuse_repeats(earlier.result, apart, observations)
    for fit, cause in causes.items():
        refuse_shared_errors(fit, observations, discrepancy, cause)
    known = plan.batches.known
    terms = [Term(fit, Batches(batches[fit][0], batches[fit][1:], known), error_priors(fit)) for fit in apart]
    notes = [
        plan.batches.note,
        *(f"its likelihood of {counted(len(own.calibration.observations), 'observation')}" for own in apart),
    ]
    return replace(plan, batches=replace(plan.batches, note="; ".join(filter(None, notes))), terms=terms)


def _first_batch(
    earlier: EarlierResult,
    sampled: dict[str, Found],
    given: dict[str, Any],
    inputs: InputSpace,
    batches: dict[Fit, list[Batch]],
) -> Batch | str:
    """Return the new experiments' batch, in which the shared parameters have the priors that they began with."""
    keys = {name: own.key for name, own in sampled.items()}
    given = given | {name: earlier.prior(own, inputs, name) for name, own in sampled.items()}
    stated = Constraint()
    for fit, batch in ((fit, batch) for fit, own in batches.items() for batch in own):
        for name, key in batch.keys.items():
            before = fit.forward.inputs.categories.get(name)
            if any(inputs.categories.get(own) != before for own in keys if keys[own] == key):
                return f"{name!r} had other categories"
        shared = {name for name, key in batch.keys.items() if keys.get(name) == key}
        stated = stated.including(
            Constraint([own.conditions[0] for own in batch.stated if set(own.names) <= shared])
        )
        if tied := [
            name for name, key in batch.keys.items() if earlier.is_joint(key) and "joint" in fit.region
        ]:
            prior = fit.input_prior
            if not set(tied) <= shared or not all(
                _is_scaled_alike(own, inputs, prior.inputs) for own in tied
            ):
                return "its own prior was fitted to the draws of other parameters, or in other bounds"
            draws, whole = (
                {own: prior.draws[own] for own in tied},
                [own for own in prior.whole if own in tied],
            )
            given |= dict.fromkeys(tied, InputPrior(inputs, draws=draws, whole=whole, joint=prior.joint))
    return Batch(given, keys, stated=stated)


def _is_scaled_alike(name: str, *spaces: InputSpace) -> bool:
    return len({(own.bounds.get(name), own.log[own.find(name)]) for own in spaces}) == 1


def _pooled(fit: Fit, batches: list[Batch], plan: Plan, new: Simulation, outputs: OutputSpace) -> Plan | str:
    """Return the plan with an earlier calibration's observations among the new ones, or say why they cannot be."""
    old, first = fit.calibration.observations, plan.batches.first
    placed, before = (aligned_on(own, new.inputs, outputs) for own in (plan.observations, old))
    if placed is None or before is None or len(before.values) < len(fit.calibration.aligned.values):
        return "the outputs or the bounds do not cover both sets"
    if placed.control_names != before.control_names:
        return "they differ in their controls"
    if isinstance(
        errors := common_errors(
            fit, error_priors(fit), plan.observations, outputs, plan.discrepancy, plan.priors
        ),
        str,
    ):
        return errors
    is_alike = first.keys == batches[0].keys and all(
        np.isscalar(own) and np.isscalar(first.given.get(name)) and own == first.given[name]
        for name, own in batches[0].given.items()
        if name not in first.keys
    )
    later = batches[1:] if is_alike else batches
    if later and not new.is_emulated:
        return "they do not share all their parameters"
    is_kept = ~_are_repeated(fit, plan.observations, placed, before, may_drop=not later)
    observations = pooled((plan.observations, placed), (old, before), is_kept, batches[0].count * is_alike)
    if is_alike:
        first = replace(first, stated=first.stated.including(batches[0].stated))
    note = f"its {counted(is_kept.sum(), 'observation')}, after the {len(placed.values)} new"
    return Plan(observations, *errors, Batches(first, later, note=note), outputs=outputs)


def _are_repeated(
    fit: Fit,
    observations: Observations,
    placed: AlignedObservations,
    before: AlignedObservations,
    *,
    may_drop: bool,
) -> np.ndarray:
    """Mark the earlier entries that come again."""
    is_repeated = np.zeros(len(before.values), dtype=bool)
    if are_told_apart(observations, fit.calibration.observations):
        return is_repeated
    again, rows = repeats(placed.values, before.values, noise_of(fit), places_of(placed, before))
    if len(rows) and not may_drop:
        raise repeated_error(placed.kept[again])
    if len(rows):
        warn(f"{already_seen(placed.kept[again])} Each counts once. {MEASURED_AGAIN}")
    is_repeated[rows] = True
    return is_repeated
