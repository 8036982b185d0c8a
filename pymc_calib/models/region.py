"""Keeping the parameters to the user's constraint and the runs' region, and spreading them where runs fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_calib.data.alignment import EXTRAPOLATION, AlignedObservations
from pymc_calib.data.constraints import Constraint, ConstraintFunction
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.failures import FailureZone
from pymc_calib.data.input_prior import InputPrior, Violation, points_within
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import warn
from pymc_calib.data.regions import runs_region
from pymc_calib.models.distributions import Tensor
from pymc_calib.storage.records import Record

_POINTS = 2048
# A prior that has less of its mass in the runs' region, against a uniform one, contradicts them.
_LEAST_MASS = 0.05


@dataclass(frozen=True)
class Region:
    """What the user ``stated``, what was ``found`` of the runs, and the ``zone`` in which they fail."""

    stated: Constraint = field(default_factory=Constraint)
    found: Constraint = field(default_factory=Constraint)
    zone: FailureZone | None = None

    @classmethod
    def of(
        cls,
        runs: Ensemble,
        function: ConstraintFunction | None,
        carried: Constraint | None = None,
        *,
        is_published: bool,
    ) -> "Region":
        """A constraint that is always true asks for the whole box, and so does the published model.

        Any conditions that are ``carried`` over from an earlier result count as stated.
        """
        stated = Constraint.of(function, runs.inputs)
        is_whole_box = is_published or (function is not None and not stated)
        stated = stated.including(carried or Constraint())
        found = (
            Constraint() if is_whole_box else announced(runs_region(runs._tried_values, runs.inputs, stated))
        )
        return cls(stated, found, None if is_published else open_zone(runs, stated))

    def to_record(self) -> Record:
        own = {"stated": self.stated.conditions, "found": self.found.conditions}
        return {key: conditions for key, conditions in own.items() if conditions}


def open_zone(runs: Ensemble, stated: Constraint) -> FailureZone | None:
    """Return the cluster of those failed runs that the user has not ruled out."""
    failed = runs.inputs.values_to_unit(runs._failed_values)
    is_open = stated.allows(failed, runs.inputs)
    return runs._failure_zone if is_open.all() else FailureZone.find(failed[is_open], runs.unit_design)


def announced(found: Constraint) -> Constraint:
    """Tell the user of the part of the box that the runs were ``found`` to fill, unless it is all of it."""
    if found:
        warn(
            f"The runs fill only part of their bounds: every one has {found}. The emulator knows nothing elsewhere, "
            "so the prior keeps to that part. To state the rule exactly, pass it to calibration_model as constraint=; "
            "constraint=lambda p: True allows the whole box."
        )
    return found


def at_controls(unit: np.ndarray, prior: InputPrior, aligned: AlignedObservations) -> np.ndarray:
    """Return each point (n, inputs) with each distinct setting of the controls, (n, settings, inputs)."""
    settings = (
        np.unique(aligned.unit_controls, axis=0) if aligned.control_names else aligned.unit_controls[:1]
    )
    points = np.repeat(unit[:, None], len(settings), axis=1)
    points[..., [prior.inputs.names.index(name) for name in aligned.control_names]] = settings
    return points


def _violation(prior: InputPrior, aligned: AlignedObservations) -> Violation:
    def violation(cube: np.ndarray) -> np.ndarray:
        points = at_controls(prior.from_cube(cube), prior, aligned)
        return prior.constraint.violation(points, prior.inputs).sum(axis=1)

    return violation


def parameter_draws(prior: InputPrior, aligned: AlignedObservations, count: int = _POINTS) -> np.ndarray:
    """Return points (count, inputs) of the prior that meet its constraint at all the observed controls."""
    free = set(prior.varying) - set(aligned.control_names)
    prior = replace(prior, constraint=prior.constraint.on(free))
    cube = points_within(_violation(prior, aligned), count, len(prior.inputs.names), np.random.default_rng(0))
    return prior.from_cube(cube)


def condition(
    region: Region,
    prior: InputPrior,
    aligned: AlignedObservations,
    values: Mapping[str, Tensor],
    free: list[str],
) -> Tensor | None:
    """Return whether the parameters' ``values`` meet the region in every experiment; None if they always do."""
    inputs, controls = prior.inputs, list(aligned.control_names)
    settings = inputs.unit_to_values(aligned.unit_controls, controls).T if controls else ()
    known = dict(zip(controls, settings, strict=True))
    known |= {name: values[name].data for name in values if name not in free}
    _refuse_far_from_runs(region, inputs, known)
    for own in region.stated & region.found:
        if not set(own.names) & set(free) and not np.all(own.holds(known)):
            if own.conditions[0] in region.stated.conditions:
                raise ValueError(
                    f"The controls or the fixed parameters break the constraint {own}. Correct either."
                )
            warn(
                f"The controls or the fixed parameters don't have {own}, as every run does. The emulator extrapolates."
            )
    if found := region.found.on(free):
        cube = np.random.default_rng(0).random((_POINTS, len(inputs.names)))
        own_mass, flat_mass = (
            (_violation(replace(each, constraint=found), aligned)(cube) == 0).sum()
            for each in (prior, InputPrior(inputs))
        )
        if own_mass + 1 < _LEAST_MASS * flat_mass:
            raise ValueError(
                f"The priors in parameters= lie almost wholly outside the runs, which all have {found}. Add runs where "
                "the priors lie, or correct those."
            )
    constraint = (region.stated & region.found).on(free)
    tensors = {name: pt.as_tensor(value) for name, value in (known | dict(values)).items()}
    return pt.all(constraint.holds(tensors, pt)) if constraint else None


def _refuse_far_from_runs(region: Region, inputs: InputSpace, known: Mapping[str, np.ndarray]) -> None:
    """Refuse controls and fixed parameters that lie within the bounds, but too far from the good runs."""
    if not (names := list(known)) or not (region.zone or region.found):
        return
    values = np.column_stack(np.broadcast_arrays(*known.values()))
    unit, columns = np.zeros((len(values), len(inputs.names))), [inputs.find(name) for name in names]
    unit[:, columns] = inputs.values_to_unit(values, names)
    unit, remedy = np.unique(unit, axis=0), "Add runs that cover them, or leave those experiments out."
    zone = region.zone
    if zone and set(zone.columns) <= set(columns) and (np.subtract(*zone.gaps(unit)) < -EXTRAPOLATION).any():
        raise ValueError(
            f"Runs fail where {zone.describe(inputs)}, and the controls or the fixed parameters lie deep among them, "
            f"where no run shows what the simulator does. {remedy}"
        )
    steps = np.random.default_rng(0).uniform(-1, 1, (_POINTS // 4, len(inputs.names)))
    steps *= EXTRAPOLATION * np.isin(inputs.names, list(inputs.bounds))
    for own in region.found:
        outside = unit[~own.allows(unit, inputs)] if set(own.names) <= set(names) else ()
        if not all(own.allows(point + steps, inputs).any() for point in outside):
            raise ValueError(
                f"Every run has {own}, but the controls or the fixed parameters are far from that, where the emulator "
                f"knows nothing. {remedy} To extrapolate all the same, pass constraint=lambda p: True."
            )


def central_values(prior: InputPrior, aligned: AlignedObservations) -> dict[str, float]:
    """Return a point well inside the constraint: the mean of the prior's draws, or else the draw nearest to that."""
    draws = parameter_draws(prior, aligned)
    candidates = np.vstack(
        [draws.mean(axis=0), draws[((draws - draws.mean(axis=0)) ** 2).sum(axis=1).argmin()]]
    )
    is_whole = any(name in prior.whole or name in prior.inputs.categories for name in prior.constraint.names)
    is_inside = not is_whole and prior.allows(at_controls(candidates[:1], prior, aligned)).all()
    return dict(
        zip(prior.inputs.names, prior.values(candidates[0 if is_inside else 1])[0].tolist(), strict=True)
    )


def spread_over_zone(
    zone: FailureZone, prior: InputPrior, aligned: AlignedObservations, units: list[Tensor]
) -> tuple[Tensor, dict[str, Tensor]] | None:
    """Return whether a draw is replaced by one from where the runs fail, and each input's value if it is.

    No run shows the simulator there, and what makes it fail may also make it behave as the emulator does at other
    inputs nearby. So the inputs that fit the observations, ``units``, say only that the truth is there or thereabouts.
    Replacing them after the likelihood keeps the weight that the data gave that part, which a wider error would take
    away. Returns None if the prior doesn't reach it.
    """
    draws = parameter_draws(prior, aligned, 8 * _POINTS)
    table = prior.values(draws[zone.holds(at_controls(draws, prior, aligned)).any(axis=1)][:_POINTS])
    if not len(table):
        return None
    points = pt.stack([units[column] for column in zone.columns], axis=-1)[:, None]
    to_failed, to_good = (
        pt.sqrt(((points - runs) ** 2).sum(axis=-1).min(axis=1)) for runs in (zone.failed, zone.good)
    )
    # One number serves as the row of the table, and by its further digits as the coin.
    position = pm.Uniform("calib_failure_draw", 0, 1) * len(table)
    row = pt.clip(pt.floor(position), 0, len(table) - 1).astype("int64")
    is_replaced = position - row < zone.chance(to_failed, to_good, pt).max()
    return is_replaced, {
        name: pt.constant(own)[row] for name, own in zip(prior.inputs.names, table.T, strict=True)
    }
