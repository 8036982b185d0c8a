"""What two calibrations in turn have in common, and must not count twice: the runs, the errors, the observations."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from pymc_calib.data.alignment import AlignedObservations, align
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.pairing import in_order
from pymc_calib.data.pooling import are_told_apart, repeats
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel
from pymc_calib.models.discrepancy import Discrepancy, DiscrepancyBasis
from pymc_calib.models.fit import Fit
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors
from pymc_calib.models.stored_priors import stored_error_priors

MEASURED_AGAIN = "If they were really measured again, give them a new name with experiment=."
_SAME = 1e-6  # Runs may have been saved in single precision.
_DRAWS = 64
_ALIKE = 0.2  # Of the runs' typical distance from their centre.
# Errors of two sets that are so correlated, and count as independent, narrow the posterior by about a tenth.
_CORRELATION_THAT_MATTERS = 0.25


def aligned_on(
    observations: Observations, inputs: InputSpace, outputs: OutputSpace
) -> AlignedObservations | None:
    """As ``align``, in silence; None unless every observation has a place."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return align(Observations._of(**vars(observations) | {"is_stored": False}), inputs, outputs)
    except ValueError:
        return None


def outputs_if_same(runs: Ensemble, earlier: Fit) -> OutputSpace | None:
    """Return the outputs of some new runs, if an ``earlier`` calibration is best taken onto their emulator.

    Separate runs err independently, and each set is worth keeping. But a bias is the simulator's, whatever the runs.
    """
    if earlier.runs is None:
        return None
    old, observed = earlier.runs._levels()[-1], earlier.calibration
    new_names, old_names = (
        (set(own.inputs.names), own.inputs.categories, own.index.coords().keys()) for own in (runs, old)
    )
    if new_names != old_names:
        return None
    has_bias = observed.discrepancy is not None or observed.form.process
    return (
        runs.output_space
        if _share_runs(runs, old) or (has_bias and _predicts(earlier.draws.median(), runs))
        else None
    )


def _predicts(forward: ForwardModel, runs: Ensemble) -> bool:
    """Whether an emulator gives about the outputs of those other runs that lie within its bounds."""
    unit = forward.inputs.values_to_unit(
        runs._values[:, [runs.inputs.names.index(own) for own in forward.inputs.names]]
    )
    rows = np.flatnonzero(~forward.inputs.beyond(unit).any(axis=1))[:_DRAWS]
    columns = pd.Index(runs.index.labels()).get_indexer(pd.Index(forward.outputs.index.labels()))
    if len(rows) < 2 or (columns < 0).all():
        return False
    with np.errstate(all="ignore"):
        found = forward.outputs.standardise(runs.outputs[rows][:, columns])[:, columns >= 0]
    expected = (forward.mean(forward.features(unit[rows])) @ forward.span.T)[:, columns >= 0]
    return bool(np.nanmedian(np.abs(found - expected)) < _ALIKE * np.nanmedian(np.abs(found)))


def _share_runs(new: Ensemble, old: Ensemble) -> bool:
    """Whether some runs are in both, and those agree in the outputs that both have."""
    order = [old.inputs.names.index(name) for name in new.inputs.names]
    tables = [new.unit_design, new.inputs.values_to_unit(old._values[:, order])]
    distances, nearest = KDTree(tables[0]).query(np.nan_to_num(tables[1], nan=-1.0, neginf=-1.0))
    rows = np.flatnonzero(distances < _SAME)
    columns = pd.Index(new.index.labels()).get_indexer(pd.Index(old.index.labels()))
    if len(rows) < 2 or (columns < 0).all():
        return False
    is_in_both = columns >= 0
    before, now = old.outputs[rows][:, is_in_both], new.outputs[nearest[rows]][:, columns[is_in_both]]
    agrees = np.isclose(before, now, _SAME, _SAME * np.nanmax(np.abs(now)), equal_nan=True).all(axis=1)
    # Replicates of a noisy simulator share their inputs, and only one of them is found.
    return len(np.unique(nearest[rows][agrees])) > len(np.unique(nearest[rows])) / 2


def common_errors(
    fit: Fit,
    before: Priors,
    observations: Observations,
    outputs: OutputSpace,
    discrepancy: Any,
    priors: Priors,
) -> tuple[Any, Priors] | str:
    """Return one discrepancy and one set of priors for both sets of observations, or else say how they differ."""
    observed, old = fit.calibration, fit.calibration.observations
    if observed.has_stated_errors != (observations.sd is not None or observations.cov is not None):
        return "one set states its errors and the other does not"
    if old.nu != observations.nu:
        return "their Observations differ in nu"
    records = [stored_error_priors(own) or {} for own in (before, priors)]
    are_fixed = all("fixed" in own.get("noise_precision", ()) for own in records)
    first, second = (own | {"noise_precision": None} if are_fixed else own for own in records)
    if first != second:
        return "they differ in priors="
    if are_fixed:
        labels = observations.noise_group_labels
        given = np.broadcast_to(
            in_order(priors.noise_precision, labels, "Priors(noise_precision=...)"), len(labels)
        )
        by_group = dict(zip(labels, given.tolist(), strict=True))
        for label, own in zip(observed.aligned.noise_group_labels, fit.noise_precision[0, 0], strict=True):
            if by_group.setdefault(label, own) != own:
                return "they differ in priors="
        priors = replace(priors, noise_precision=by_group if len({*by_group.values()}) > 1 else given[0])
    return _with_common_discrepancy(observed, outputs, discrepancy, priors)


def _with_common_discrepancy(
    observed: ObservationModel, outputs: OutputSpace, new: Any, priors: Priors
) -> tuple[Any, Priors] | str:
    """A bias belongs to the simulator, so one that was named carries over."""
    shapes, form = observed.discrepancy, observed.form
    is_auto, was_auto = isinstance(new, str), "process" in form.evidence
    if shapes is None:
        old = Discrepancy.process() if form.process else None
    elif shapes.kind == "from_basis":
        space = observed.forward.outputs
        if list(space.index.labels()) != list(outputs.index.labels()):
            return "the earlier discrepancy's shapes are on other outputs"
        old = Discrepancy.from_basis(shapes.argument * space.scale[:, None])
    else:
        old = Discrepancy._of(shapes.kind, shapes.argument)
    if is_auto:
        return new if was_auto or old is None else old, priors
    is_same = repr(old) == repr(new)
    if is_same and old and shapes and shapes.kind == "from_basis":
        matrices = (DiscrepancyBasis.of(own, outputs).argument for own in (old, new))
        first, second = (own / np.linalg.norm(own) for own in matrices)
        is_same = np.allclose(first, second)
    return (new, priors) if is_same or (was_auto and old is None) else "they differ in discrepancy="


def refuse_shared_errors(fit: Fit, observations: Observations, discrepancy: Any, cause: str) -> None:
    """Refuse to keep apart two sets on one simulator, where the emulator's error or a bias is common to both."""
    observed, forward = fit.calibration, fit.forward
    if (aligned := aligned_on(observations, forward.inputs, forward.outputs)) is None:
        return
    has_bias = (observed.discrepancy or observed.form.process) and discrepancy is not None
    if has_bias and np.isin(aligned.index.series, observed.aligned.index.series).any():
        shared = "the simulator's bias"
    else:
        new = ObservationModel(forward, observations, aligned, None, observed.with_discarded)
        if not forward.n_latents or _emulator_correlation(fit, new) < _CORRELATION_THAT_MATTERS:
            return
        shared = "the emulator's error"
    raise ValueError(
        f"The earlier and the new observations share {shared}, which would count as two independent ones and make the "
        f"posterior too narrow. They cannot go into one model, since {cause}. Remove that difference, or put all the "
        "observations in one Observations and calibrate on that, with no earlier result."
    )


def _emulator_correlation(fit: Fit, new: ObservationModel) -> float:
    """Return the largest correlation that the emulator gives a sum of old errors with a sum of new ones."""
    forward, unit = fit.forward, fit.unit_points.reshape(-1, len(fit.forward.inputs.names))
    marginals = fit.draws.thinned(1).marginals(forward.features(unit[spaced(len(unit), _DRAWS)]))
    sd = np.sqrt(sum(own.weight * own.variance for own in marginals).mean(axis=0))  # type: ignore[union-attr]
    old_noise = sum(fit.error_variances())
    new_noise = new.measurements.variances if new.has_stated_errors else np.median(old_noise, keepdims=True)
    shares = []
    for data, noise in ((fit.calibration.measurements, old_noise), (new.measurements, new_noise)):
        left_out = data.discarded[:, : forward.discarded.shape[1]]
        columns = np.hstack([data.basis[:, : forward.n_latents] * sd, left_out]) / np.sqrt(noise)[:, None]
        gram = columns.T @ columns
        shares.append(np.linalg.solve(np.eye(len(gram)) + gram, gram))
    return float(np.sqrt(np.abs(np.linalg.eigvals(shares[0] @ shares[1])).max()))


def noise_of(fit: Fit) -> float:
    """Return the sd of a typical observation's noise, in the user's units."""
    observed, precision = fit.calibration, fit.hyper_sources["noise_precision"]
    if observed.has_stated_errors or (isinstance(precision, str) and precision not in fit.posterior):
        return float(np.median(observed.noise_units))
    return float(np.median(observed.noise_units / np.sqrt(fit.noise_precision)))


def refuse_repeats(result: xr.DataTree, fits: list[Fit], observations: Observations) -> None:
    """Refuse observations that some of a result's ``fits`` have seen, or any of its observed variables."""
    seen: list[tuple[np.ndarray, float | None]] = [
        (fit.calibration.observations.values, noise_of(fit))
        for fit in fits
        if not are_told_apart(observations, fit.calibration.observations)
    ]
    tables = result["observed_data"].data_vars if "observed_data" in result.children else {}
    sd = None if observations.sd is None else float(np.median(observations.sd))
    is_named = all(isinstance(own, str) for own in observations.experiment_labels)
    seen += [
        (own.to_numpy()[np.isfinite(own.to_numpy())].astype(float), sd)
        for name, own in tables.items()
        if not is_named and "calib_observations" not in str(name) and own.dtype.kind in "iuf"
    ]
    for values, noise in seen:
        if len(values) and len(again := repeats(observations.values, values, noise)[0]):
            raise repeated_error(observations.kept[again])


def already_seen(positions: np.ndarray) -> str:
    return (
        f"The earlier result has already seen {len(positions)} of these observations, at position "
        f"{listed(np.sort(positions))}."
    )


def repeated_error(positions: np.ndarray) -> ValueError:
    return ValueError(
        f"{already_seen(positions)} Counted twice, they would make the posterior too narrow, so give only the new "
        f"ones. {MEASURED_AGAIN}"
    )
