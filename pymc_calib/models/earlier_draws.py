"""A density that stands in for an earlier result whose model cannot be rebuilt, and whether it can be trusted."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy.special import softmax

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.joint_density import JointDensity
from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names
from pymc_calib.forward.draws import spaced
from pymc_calib.models.earlier_result import Found
from pymc_calib.models.fit import Fit, detach_record, read_fit, stored_names
from pymc_calib.models.graphs import misses_bounds

_FEWEST_DRAWS = 50
_LEAST_INSIDE = 0.05  # As for any other prior.
_POINTS = 4000
# The earlier posterior's tail: the share of its draws there, and the least fall of its log density, which may be flat.
_TAIL, _TAIL_FALL = 0.002, 3.0
# Fewer draws cannot show the density's shape. That matters unless the posterior is far narrower in every input.
_FEWEST_AMONG, _NARROW = 30, 0.3
_LARGEST_ERROR = (
    0.12  # In sds of the posterior. It is itself a rough estimate, of an error that should be under 0.15.
)


def refuse_outlying_draws(found: Mapping[str, Found], inputs: InputSpace) -> None:
    for name, own in found.items():
        if name in inputs.bounds and misses_bounds(own.draws[:, 0], *inputs.bounds[name]):
            raise _outside_error(name)


def _outside_error(name: str) -> ValueError:
    return ValueError(
        f"The earlier posterior of {name!r} lies almost wholly outside its bounds here. Check the units, or widen "
        "the bounds. An emulator then needs runs that cover them."
    )


def fitted_prior(found: dict[str, Found], inputs: InputSpace) -> InputPrior:
    """Return the density of the draws that lie within the new bounds, under the earlier constraint."""
    draws, bounds = {name: _recoded(name, own, inputs) for name, own in found.items()}, {}
    for name, own in found.items():
        lower, upper = inputs.lower[inputs.find(name)], inputs.upper[inputs.find(name)]
        before = own.fit.forward.inputs.bounds.get(own.name, (lower, upper)) if own.fit else (lower, upper)
        bounds[name] = max(lower, before[0]), min(upper, before[1])
    is_inside = np.array(
        [(draws[name] >= ends[0]) & (draws[name] <= ends[1]) for name, ends in bounds.items()]
    )
    is_kept = is_inside.all(axis=0)
    if len(is_kept) < _FEWEST_DRAWS:
        raise ValueError(
            f"The earlier result has only {len(is_kept)} draws, too few to serve as a prior. Sample more."
        )
    if is_kept.sum() < max(_FEWEST_DRAWS, _LEAST_INSIDE * len(is_kept)):
        raise _outside_error(list(bounds)[is_inside.sum(axis=1).argmin()])
    if stuck := [
        name for name, own in draws.items() if not np.ptp(own[is_kept]) and own[0] != own[0].round()
    ]:
        raise ValueError(
            f"The earlier draws of {listed(stuck)} never moved. Sample that model again, or fix the value."
        )
    numeric = {name for name, own in found.items() if own.name == name and name in inputs.bounds}
    stated = [own.fit.region.get("stated", ()) for own in found.values() if own.fit]
    conditions = {str(own): own for each in stated for own in each if set(Constraint([own]).names) <= numeric}
    prior = InputPrior(inputs, Constraint(list(conditions.values())))
    return prior.following({name: own[is_kept] for name, own in draws.items()}, bounds, with_halves=True)


def _recoded(name: str, found: Found, inputs: InputSpace) -> np.ndarray:
    """Return the draws, with a category as its code among the new inputs', or -1."""
    draws = found.draws[:, 0]
    before = found.fit.forward.inputs.categories.get(found.name) if found.fit else inputs.categories.get(name)
    if (before is None) != (name not in inputs.categories):
        raise ValueError(
            f"{name!r} is a category in one calibration and a number in the other. Give it a prior of its own."
        )
    return (
        draws
        if before is None or not found.fit
        else 1.0 * match_names(before, inputs.categories[name])[draws.astype(int)]
    )


def doubt_of_prior(fit: Fit) -> str:
    """Say why the fitted prior of a calibration is a guess where its posterior lies; or nothing."""
    if (joint := fit.input_prior.joint) is None:
        return ""
    inputs, names = fit.forward.inputs, joint.names
    values = np.column_stack([fit.values(fit.emulated_sources[name]).ravel() for name in names])
    if not (doubt := _doubt(joint, inputs.values_to_unit(values[spaced(len(values), _POINTS)], names))):
        return ""
    return (
        f"The earlier result enters only through its draws of {listed(names)}, and {doubt}. Put both sets of "
        "observations in one model, or calibrate on the new ones first. Sampling the earlier model for longer may "
        "also do."
    )


def _doubt(joint: JointDensity, points: np.ndarray) -> str:
    earlier, here = (
        joint.from_cube(np.random.default_rng(0).random((_POINTS, len(joint.names)))),
        joint.log_density(points),
    )
    tail, typical = np.quantile(joint.log_density(earlier), [_TAIL, 0.5])
    if np.median(here) < min(tail, typical - _TAIL_FALL):
        return "the new observations pull the posterior far into their tail, of which they say nothing"
    is_wide = (points.std(axis=0) > _NARROW * earlier.std(axis=0)).any()
    if is_wide and joint.draws_among(points) < _FEWEST_AMONG:
        return "hardly any of those lies where the posterior does"
    means = [softmax(own.log_density(points) - here) @ points for own in joint.halves]
    # Half the difference between two halves is the error of the whole.
    if means and (error := (np.ptp(means, axis=0) / 2 / (points.std(axis=0) + 1e-12)).max()) > _LARGEST_ERROR:
        return f"so few of those lie where the posterior does that its means are uncertain by {error:.2g} sd"
    return ""


def doubted_priors(result: xr.DataTree) -> str:
    """As :func:`doubt_of_prior`, for each calibration of a result that has such a prior."""
    if not result["posterior"].sizes.get("draw") or not any(
        "earlier_result" in str(key) for key in result.attrs
    ):
        return ""
    records = {
        name: detach_record(result["constant_data"][key].to_numpy())
        for name, key in stored_names(result).items()
    }
    fits = (
        read_fit(result, name or None) for name, own in records.items() if "joint" in own.get("region", ())
    )
    return "\n".join(filter(None, map(doubt_of_prior, fits)))
