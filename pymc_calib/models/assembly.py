"""Adding a fitted emulator and its observations to a PyMC model: the variables, the record and the likelihood."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.units import Units
from pymc_calib.forward.draws import Draws
from pymc_calib.forward.model import ForwardModel
from pymc_calib.models.batches import Batch, Batches, inner_model
from pymc_calib.models.best_fit import BestFit, Unknowns
from pymc_calib.models.condensed.likelihood import CondensedLikelihood
from pymc_calib.models.condensed.reference import (
    SharedFit,
    find_reference,
    is_quicker_apart,
    suits_condensing,
)
from pymc_calib.models.earlier import Plan
from pymc_calib.models.error_choice import choose_errors, refuse_unspread, tested_terms
from pymc_calib.models.fit import SMOOTH_FLAG, attach_record
from pymc_calib.models.graphs import start_where
from pymc_calib.models.hyperparameters import Hyperparameters
from pymc_calib.models.likelihood import Likelihood, LikelihoodOp, digest
from pymc_calib.models.negligible import has_negligible_variance
from pymc_calib.models.notes import attach_notes
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors
from pymc_calib.models.region import Region
from pymc_calib.models.sizes import check_apart, check_condensed
from pymc_calib.models.stored_priors import stored_error_priors
from pymc_calib.storage.records import Record

# The record holds each of them, and a move to another refactors every component.
MOST_SAVED_DRAWS = 200


def add_variables(
    model: pm.Model,
    draws: Draws,
    priors: Priors,
    observed: ObservationModel | None = None,
    given: Batches | None = None,
    region: Region | None = None,
    *,
    is_sampled: bool,
    may_add_process: bool = False,
    is_settled: bool = False,
    units: Units | None = None,
) -> None:
    """Add the variables, the record and the likelihood. Sampled hyperparameters start at the one of the ``draws``.

    If ``observed`` ``is_settled``, as an earlier result's is, the data are not asked about its errors again.
    """
    forward, hyper = draws.forward.at(draws.table[0]), Hyperparameters(model, priors)
    points, stored, origins = (
        (given or Batches(Batch(None))).add(model, observed, region or Region())
        if observed
        else (None, {"parameters": {}, "prior_draws": {}}, {})
    )
    condensed = None
    if observed and points is not None:
        if is_settled:
            observed, condensed = _as_before(observed, priors, stored, region or Region())
        else:
            observed, condensed = _with_errors(
                observed, forward, priors, stored, region or Region(), may_add_process=may_add_process
            )
        origins["errors"] = stored_error_priors(priors)
        points = points[: len(forward.features.input)] if condensed else points
    pieces, treatment = [], "sampled" if is_sampled else "modular" if len(draws) > 1 else "fixed"
    if treatment == "sampled":
        pieces.append(hyper.emulator(forward.hyper, forward.inputs.names).ravel())
    elif treatment == "modular":
        pieces.append(hyper.emulator_draws(draws.table).ravel())
    else:
        hyper.fix_emulator(forward.hyper)
    if observed:
        pieces += [points, hyper.discrepancy(observed), hyper.noise(observed)]
        pieces += [hyper.error_shape(observed)] if observed.terms.size else []
    if treatment == "fixed" and "kernel" in forward.options and (observed is None or not model.root.free_RVs):
        hyper.report_fixed(forward)
    emulation = {key: value for key, value in forward.to_record().items() if key != "hyper"}
    comparison = observed.to_record() if observed else None
    record = {"emulation": emulation, "comparison": comparison, "hyperparameters": hyper.sources, **stored}
    version = max(forward.format_version, observed.format_version if observed else 1)
    attach_record(record, version=2 if record.keys() & {"region", "batches"} else version)
    attach_notes(forward, observed, record, units or Units(), treatment, origins)
    if not is_sampled:
        pm.Data("calib_modular", np.array(1))
    if forward.interpolates_smoothly:
        pm.Data(SMOOTH_FLAG, np.array([1]))
    if pieces:
        parts = {
            "ensemble": emulation.pop("ensemble", {}),
            "emulator (n_components, basis, kernel, mean or neighbours)": emulation,
        }
        if comparison:
            parts |= {"observations": comparison.pop("observations"), "discrepancy or priors": comparison}
        if observed and observed.readout.standardised_errors.size:
            parts["smooth_interpolation"] = {}
        likelihood = condensed or Likelihood(forward, observed, treatment)
        if (
            observed
            and not condensed
            and forward.is_chosen
            and priors.noise_precision is None
            and not priors.is_published
        ):
            likelihood.is_all_but_exact = has_negligible_variance(forward, observed)
        operation = LikelihoodOp(likelihood, {key: digest(own) for key, own in parts.items()})
        pm.Potential("calib_likelihood", operation(pt.concatenate(pieces))[0][0])


def add_earlier_terms(model: pm.Model, plan: Plan) -> None:
    """Add the likelihood of each earlier calibration that was not pooled, in a model of its own."""
    for fit, batches, priors in plan.terms:
        region = Region(batches.first.stated, Constraint(fit.region.get("found", ())))
        with inner_model(model) as inner:
            add_variables(
                inner,
                fit.draws.thinned(MOST_SAVED_DRAWS),
                priors,
                fit.calibration,
                batches,
                region,
                is_sampled=False,
                is_settled=True,
                units=fit.units,
            )
    walls = [pt.eq(own, 0) for own in model.root.potentials if own.name.endswith("calib_bounds")]
    if walls and (plan.terms or plan.batches.later):
        start_where(
            model.root,
            {"the parameters, under the bounds and constraints of both calibrations,": pt.all(walls)},
        )


def _with_errors(
    observed: ObservationModel,
    forward: ForwardModel,
    priors: Priors,
    stored: Record,
    region: Region,
    *,
    may_add_process: bool,
) -> tuple[ObservationModel, CondensedLikelihood | None]:
    """Return the model with the errors that the data ask for, and the likelihood if its experiments are condensed."""
    unknowns = Unknowns(observed, stored, region)
    may_condense = suits_condensing(observed, unknowns)
    if not may_condense or is_quicker_apart(observed):
        check_apart(observed, are_shared=unknowns.are_shared)
        refuse_unspread(observed, BestFit(observed, forward, unknowns), stored, region)
        chosen = choose_errors(observed, forward, priors, stored, region, may_add_process=may_add_process)
        if chosen.is_plain or not may_condense:
            if observed.is_plain and not chosen.is_plain:
                check_apart(chosen, are_shared=unknowns.are_shared)
            return chosen, None
    check_condensed(observed)
    terms = tested_terms(observed, priors, may_add_process=may_add_process)
    with np.errstate(all="ignore"):
        refuse_unspread(observed, fit := SharedFit(observed, unknowns), stored, region)
        condensed = CondensedLikelihood(find_reference(observed, fit, priors, terms))
    return condensed.observed, condensed


def _as_before(
    observed: ObservationModel, priors: Priors, stored: Record, region: Region
) -> tuple[ObservationModel, CondensedLikelihood | None]:
    """As :func:`_with_errors`, for a model whose errors are settled."""
    if not observed.condensed_rank:
        return observed, None
    with np.errstate(all="ignore"):
        fit = SharedFit(observed, Unknowns(observed, stored, region))
        condensed = CondensedLikelihood(find_reference(observed, fit, priors, terms=[]))
    return condensed.observed, condensed
