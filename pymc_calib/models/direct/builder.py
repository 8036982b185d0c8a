"""The calibration model of a simulator that is called inside the sampler."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_calib.data.aliases import Bounds, LogOutputs, Names, Table
from pymc_calib.data.alignment import align
from pymc_calib.data.constraints import Constraint, ConstraintFunction
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names, refuse_duplicates, tidy
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.readers.design import input_space
from pymc_calib.data.readers.numbers import parse_number
from pymc_calib.data.units import Units, checked_units
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.models.direct.density import observed_logp
from pymc_calib.models.direct.earlier import outputs_if_same
from pymc_calib.models.direct.pilot import Pilot, coarse
from pymc_calib.models.direct.search import Search
from pymc_calib.models.direct.settings import settings_of
from pymc_calib.models.discrepancy import read_discrepancy
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.earlier import Plan, Simulation, plan_for
from pymc_calib.models.error_choice import choose_errors, tested_terms
from pymc_calib.models.error_form import starting_form
from pymc_calib.models.fit import SMOOTH_FLAG, attach_record
from pymc_calib.models.graphs import at_start, static_shape
from pymc_calib.models.hyperparameters import Hyperparameters
from pymc_calib.models.notes import attach_notes
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors
from pymc_calib.models.region import Region
from pymc_calib.models.sizes import check_apart
from pymc_calib.models.stored_priors import stored_error_priors
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.linked import Unplaced
from pymc_calib.storage.records import Record

_EMULATOR_PRIORS = ("correlation", "weight_precision", "nugget_precision", "residual_precision")
# Errors of this norm, in the observations' sds, shift no estimate by more than so many of its own, most by far less.
_NEGLIGIBLE_SHIFT = 0.2


@dataclass(frozen=True)
class Description:
    """What an ``Ensemble`` would say of the simulator."""

    bounds: Bounds | None
    index: Table | None
    log_inputs: Names
    log_outputs: LogOutputs
    units: Mapping[str, str] | None


def emulator_priors(priors: Priors) -> list[str]:
    """Name the priors of an emulator that the user set. Those of ``Priors.gpmsa()`` come with its error model."""
    usual = Priors.gpmsa() if priors.is_published else Priors()
    own = [(field.name, getattr(priors, field.name), getattr(usual, field.name)) for field in fields(priors)]
    return [
        f"Priors({name}=)"
        for name, given, default in own
        if name in _EMULATOR_PRIORS and not (type(given) is type(default) and given == default)
    ]


def add_simulator(
    model: pm.Model,
    simulator: AnySimulator,
    description: Description,
    observations: Observations,
    discrepancy: object,
    priors: Priors,
    given: Any,
    constraint: ConstraintFunction | None,
) -> Plan:
    """Add the parameters, the simulator's outputs, the error model and the record. The plan's terms are left."""
    inputs, stated_units = (
        _inputs_of(description.bounds, description.log_inputs),
        checked_units(description.units),
    )
    unplaced, stated = Unplaced(simulator, inputs), Constraint.of(constraint, inputs)
    index = None if description.index is None else OutputIndex.as_grid(description.index)
    # The priors come first, since they say where the simulator may be called.
    experiments = _experiments(observations, inputs)
    is_same = partial(outputs_if_same, simulator, inputs, index, observations)
    new = Simulation(inputs, Units(stated_units), is_same, is_emulated=False)
    plan = plan_for(given, observations, discrepancy, priors, new, model.name)
    discrepancy, priors, given = plan.discrepancy, plan.priors, plan.batches.first.given
    if plan.outputs is not None:
        observations, index = plan.observations, plan.outputs.index
        experiments = _experiments(observations, inputs)
    region = Region(stated.including(plan.batches.first.stated))
    _, stored, origins = plan.batches.add(model, experiments, region)
    rows, row_of = _rows(model, experiments, stored["parameters"])
    settings = settings_of(
        model, experiments, stored, region, pt.specify_shape(rows[row_of], (len(row_of), len(inputs.names)))
    )
    pilot = Pilot.run(unplaced, experiments, settings, index, description.log_outputs)
    units = (
        Units.found_in(description.index)
        .joined(pilot.units)
        .within(inputs.names, pilot.space.index, stated_units)
    )

    forward = ExactSimulator(pilot.linked, inputs, pilot.space, pilot.curves)
    forward.interpolates_smoothly = priors.smooth_interpolation and len(pilot.curves) > 0
    aligned = align(observations, inputs, pilot.space)
    bias, has_process = read_discrepancy(discrepancy, aligned, pilot.space, is_published=priors.is_published)
    n_free = len(experiments.parameter_names) - len(given if isinstance(given, Sized) else ())
    form = starting_form(aligned, priors, n_free, has_process=bool(has_process))
    observed = ObservationModel(forward, observations, aligned, bias, priors.discarded_components, form)
    observed.check()
    check_apart(observed)
    with np.errstate(all="ignore"):
        search = Search(observed, forward, settings, pilot.outputs / pilot.space.scale)
        observed = _with_chosen_errors(observed, search, priors, stored, region, has_process is None)
        observed = _without_negligible_interpolation(observed, search)

    hyper = Hyperparameters(model, priors)
    hyper.fix_emulator(forward.hyper)
    start = at_start(model.root, rows)[None, row_of]
    if not settings.allows_start or not np.isfinite(observed.offset(forward.offsets(start))).all():
        settings.start_at(model.root, search.best)
    is_allowed = _is_allowed(model, inputs, rows, stored)
    # A simulator is not called at NaN, whichever sampler asks.
    outputs = _at_entries(observed, *pilot.linked.graph(pt.switch(is_allowed, rows, np.nan)), row_of)
    space, dims = observed.aligned.space, hyper.dimension("observation", observed.aligned.kept.tolist())
    kept = pm.Deterministic("calib_outputs", _where_logged(pt.exp, outputs, space.log), dims=dims)
    logp = observed_logp(observed, hyper, outputs / space.scale)
    pm.Potential("calib_likelihood", pt.switch(is_allowed, logp, -np.inf))
    calling = {
        "outputs": kept.name,
        "reading": pilot.linked.reading.to_record(),
        "reach": coarse(search.reach),
    }
    record = {"emulation": forward.to_record(), "comparison": observed.to_record(), "simulator": calling}
    attach_record(record | {"hyperparameters": hyper.sources, **stored}, version=2, simulator=simulator)
    attach_notes(
        forward, observed, record | stored, units, "fixed", origins | {"errors": stored_error_priors(priors)}
    )
    if forward.interpolates_smoothly:
        pm.Data(SMOOTH_FLAG, np.array([1]))
    return plan


def _inputs_of(bounds: Any, log_inputs: Names) -> InputSpace:
    if not isinstance(bounds, Mapping) or not bounds or any(pair is None for pair in bounds.values()):
        raise ValueError(
            "A simulator needs bounds=, a dict from each input's name to (lower, upper), in the order in which it "
            f"takes them and with the controls included; but bounds is {bounds!r}."
        )
    names = [tidy(name) for name in bounds]
    refuse_duplicates(names, "input in bounds")
    labels = {
        name: list(own)
        for name, own in zip(names, bounds.values(), strict=True)
        if np.ndim(own) == 1 and all(isinstance(end, str) and parse_number(end) is None for end in own)
    }
    # Every bound is stated, so the rows only supply the names and the categories.
    count = max([2, *map(len, labels.values())])
    columns = {
        name: pd.Categorical(np.resize(labels[name], count)) if name in labels else 1.0 + np.arange(count)
        for name in names
    }
    ranges = {name: own for name, own in zip(names, bounds.values(), strict=True) if name not in labels}
    return input_space(pd.DataFrame(columns), ranges, log_inputs)


def _experiments(observations: Observations, inputs: InputSpace) -> ObservationModel:
    """Return a model that has the observations' experiments and controls, while the outputs are not yet known."""
    if not isinstance(observations, Observations):
        raise TypeError(f"Expected Observations, but got {type(observations).__name__}. They come second.")
    controls = observations.controls
    if (unknown := match_names(controls.columns, inputs.names) < 0).any():
        raise ValueError(
            f"The control {listed(controls.columns[unknown])} is not in bounds, which names "
            f"{listed(inputs.names, most=50)}. Add its range there, at the place where the simulator takes it."
        )
    if names := [inputs.names[inputs.find(name)] for name in controls.columns]:
        controls = controls.set_axis(names, axis=1)
        if (beyond := inputs.beyond(inputs.to_unit(controls, names), names)).any():
            raise ValueError(
                f"{inputs.describe_outside(controls, beyond, 'controls')} Check the units, or widen them."
            )
    space = OutputSpace(OutputIndex.as_grid(["value"]))
    aligned = align(Observations._of(**vars(observations) | {"index": None}), inputs, space)
    return ObservationModel(ExactSimulator(None, inputs, space), observations, aligned, None, False)


def _with_chosen_errors(
    observed: ObservationModel, search: Search, priors: Priors, stored: Record, region: Region, may_add: bool
) -> ObservationModel:
    """A poor fit may only be that of the wrong mode, so a term is added only once a wider search has failed."""
    if not tested_terms(observed, priors, may_add_process=may_add):
        return observed
    search.descend()
    chosen = choose_errors(observed, search.tangent(), priors, stored, region, may_add_process=may_add)
    is_asked = chosen.form.growth or (may_add and chosen.form.process)
    if is_asked and search.look_further():
        chosen = choose_errors(observed, search.tangent(), priors, stored, region, may_add_process=may_add)
    if not chosen.is_plain and observed.is_plain:
        check_apart(chosen)
    return chosen


def _without_negligible_interpolation(observed: ObservationModel, search: Search) -> ObservationModel:
    """Leave out an error of interpolation that cannot matter, since it makes the likelihood many times slower."""
    errors = observed.measurements.discarded
    is_noise_known = observed.has_stated_errors or (search.has_descended and not observed.form.growth)
    if (
        errors.size
        and is_noise_known
        and np.linalg.norm(errors / search.noise()[:, None]) < _NEGLIGIBLE_SHIFT
    ):
        return replace(observed, with_discarded=False)
    return observed


def _rows(model: pm.Model, observed: ObservationModel, sources: Record) -> tuple[Tensor, np.ndarray]:
    """Return the inputs of each call (calls, inputs), and each experiment's call. Repeats share one."""
    columns = dict(zip(observed.aligned.control_names, observed.control_values.T, strict=True))
    apart = observed.control_values
    for name, source in sources.items():
        is_sampled = isinstance(source, str)
        own = pt.as_tensor(
            model.root.named_vars[source] if is_sampled else source, allow_xtensor_conversion=True
        )
        columns[name] = own.astype("float64") * np.ones(observed.n_experiments)
        if np.prod(static_shape(own)) > 1:
            apart = np.arange(observed.n_experiments)[:, None]
    _, first, row_of = np.unique(apart, axis=0, return_index=True, return_inverse=True)
    names = observed.forward.inputs.names
    rows = pt.stack([pt.as_tensor(columns[name])[first] for name in names], axis=1)
    return pt.specify_shape(rows, (len(first), len(names))), row_of


def _is_allowed(model: pm.Model, inputs: InputSpace, rows: Tensor, stored: Record) -> Tensor:
    """Whether the constraint holds, and the user's priors are within bounds: forward draws of those may not be."""
    conditions = [pt.constant(np.True_)]
    if (name := model.name_for("calib_bounds")) in model.root.named_vars:
        conditions.append(pt.eq(model.root.named_vars[name], 0))
    for at in map(inputs.find, stored["prior_draws"]):
        conditions.append(((rows[:, at] >= inputs.lower[at]) & (rows[:, at] <= inputs.upper[at])).all())
    return pt.all(pt.stack(conditions))


def _at_entries(
    observed: ObservationModel, outputs: Tensor, places: np.ndarray, row_of: np.ndarray
) -> Tensor:
    """Return the modelled outputs at the observed entries. ``places`` (calls, grid) are positions in ``outputs``."""
    aligned, weights = observed.aligned, observed.readout.weights
    counts = np.diff(weights.indptr)
    # Each entry gets as many terms as the one with most. Its spare ones repeat its first, with no weight.
    is_used = np.arange(counts.max()) < counts[:, None]
    terms = weights.indptr[:-1, None] + is_used * np.arange(counts.max())
    picked = outputs[places[row_of[aligned.experiment, None], weights.indices[terms]].ravel()].reshape(
        terms.shape
    )
    return (_where_logged(pt.log, picked, aligned.space.log[:, None]) * (is_used * weights.data[terms])).sum(
        axis=1
    )


def _where_logged(function: Any, values: Tensor, is_logged: np.ndarray) -> Tensor:
    if not is_logged.any():
        return values
    return pt.switch(is_logged, function(pt.switch(is_logged, values, 1.0)), values)
