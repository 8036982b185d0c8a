"""An earlier result as the prior of the parameters that it shares with a new calibration."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import find_distinct_names, match_names, safe_names
from pymc_calib.data.observations import Observations
from pymc_calib.models.fit import Fit, read_fit, stored_names

_FEWEST_DRAWS = 50
_LEAST_INSIDE = 0.05  # As for any other prior.


class _Found(NamedTuple):
    """A parameter's draws (draws, 1 or experiments), and the calibration that it is an input of, if any."""

    draws: np.ndarray
    fit: Fit | None = None
    name: str = ""


def with_earlier(
    parameters: Any, inputs: InputSpace, controls: Sequence[str], observations: Observations, name: str | None
) -> Any:
    """Return ``parameters`` as a dict, in which an earlier result is a joint ``InputPrior`` or a fixed value."""
    if isinstance(result := parameters, xr.DataTree):
        wanted, given = [own for own in inputs.names if own not in controls], {}
    elif isinstance(parameters, Mapping) and any(isinstance(own, xr.DataTree) for own in parameters.values()):
        at = find_distinct_names(parameters, inputs.names, "input in parameters")
        given = {inputs.names[own]: value for own, value in zip(at, parameters.values(), strict=True)}
        wanted = [key for key, value in given.items() if isinstance(value, xr.DataTree)]
        result = given[wanted[0]]
        if any(given[key] is not result for key in wanted):
            raise ValueError(
                "parameters holds several results. Calibrate in turn, each with the one before as its prior."
            )
    else:
        return parameters
    fits = _calibrations(result, name)
    found = {key: own for key in wanted if (own := _find(key, result, fits))}
    varying = [key for key, own in found.items() if own.draws.shape[1] > 1]
    found = {key: own for key, own in found.items() if key not in varying}
    if not found or (given and len(found) < len(wanted)):
        held = [key for fit in fits for key in fit.parameter_sources] or list(result["posterior"].data_vars)
        raise ValueError(
            f"The earlier result has no single value of {listed(key for key in wanted if key not in found)}. It has "
            f"{listed(held, most=20)}. Parameters are shared by name, unless they differ by experiment."
        )
    if varying:
        warn(f"{listed(varying)} differs by experiment in the earlier result, so it keeps its default prior.")
    if any(_is_repeated(fit, observations) for fit in fits):
        warn(
            "The earlier result has already seen some of these observations, so they count twice and the posterior is "
            "too narrow. Give only the new ones."
        )
    fixed = {
        key: _value(own) for key, own in found.items() if own.fit and own.name not in own.fit.sampled_names
    }
    sampled = {key: own for key, own in found.items() if key not in fixed}
    return given | fixed | (dict.fromkeys(sampled, _prior(sampled, inputs)) if sampled else {})


def _calibrations(result: xr.DataTree, name: str | None) -> list[Fit]:
    """Return the result's calibrations; only the one that is named as the new one is, if there is such."""
    if "posterior" not in result.children:
        raise ValueError(
            "The result in parameters has no group posterior. Pass the whole DataTree that sampling returned."
        )
    names = list(stored_names(result))
    fits = [read_fit(result, own or None) for own in ([name or ""] if (name or "") in names else names)]
    return [fit for fit in fits if fit.observed]


def _find(name: str, result: xr.DataTree, fits: list[Fit]) -> _Found | None:
    by_source = {}
    for fit in fits:
        if (at := match_names([name], known := list(fit.parameter_sources))[0]) >= 0:
            draws = fit.parameters[known[at]].reshape(np.prod(fit.shape), -1)
            by_source[str(fit.parameter_sources[known[at]])] = _Found(draws, fit, known[at])
    if len(by_source) > 1:
        raise ValueError(
            f"The earlier result has several parameters {name!r}: {listed(by_source)}. Give this calibration the name= "
            "of the one to follow."
        )
    if by_source:
        return next(iter(by_source.values()))
    posterior = result["posterior"].to_dataset()
    at = match_names([name, safe_names([name], ())[name]], variables := list(posterior.data_vars)).max()
    if at < 0:
        return None
    values = posterior[variables[at]].transpose("chain", "draw", ..., missing_dims="ignore").to_numpy()
    return _Found(values.reshape(posterior.sizes.get("chain", 1) * posterior.sizes["draw"], -1).astype(float))


def _value(fixed: _Found) -> Any:
    assert fixed.fit
    return fixed.fit.forward.inputs.from_values(fixed.draws[:1], [fixed.name]).iloc[0, 0]


def _prior(found: dict[str, _Found], inputs: InputSpace) -> InputPrior:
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
        worst = list(bounds)[is_inside.sum(axis=1).argmin()]
        raise ValueError(
            f"The earlier posterior of {worst!r} lies almost wholly outside its bounds here. Check the units, or widen "
            "the bounds. An emulator then needs runs that cover them."
        )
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
    return prior.following({name: own[is_kept] for name, own in draws.items()}, bounds)


def _recoded(name: str, found: _Found, inputs: InputSpace) -> np.ndarray:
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


def _is_repeated(fit: Fit, observations: Observations) -> bool:
    """Whether most of the earlier values come again. Counts may do so by chance, but not in order."""
    old, new = (own.values for own in (fit.calibration.observations, observations))
    before, now = (Counter(zip(own, own[1:], own[2:], strict=False)) for own in (old, new))
    return len(np.unique(old)) > 2 and 2 * (before & now).total() > before.total()
