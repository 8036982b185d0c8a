"""Which kind of model a result came from, and the parameters of one that was written by hand."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xarray as xr

from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names
from pymc_calib.models.abc.record import term_records
from pymc_calib.models.fit import stored_names
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE

# For each kind that leaves a record in its result, a function that finds the names of those records. An earlier kind
# wins. A result with no record is of the kind "model".
KINDS: dict[str, Callable[[xr.DataTree], Iterable[str]]] = {
    "calibration": stored_names,
    "stochastic": term_records,
}


def kind_of(result: object, name: str | None = None) -> str:
    """Return a key of ``KINDS``, or "model". An unsound result counts as a "calibration", whose reader says why."""
    if not isinstance(result, xr.DataTree) or "posterior" not in result.children:
        return "calibration"
    found = [(kind, own) for kind, names_in in KINDS.items() for own in names_in(result)]
    named = [kind for kind, own in found if name is None or f"::{own}".endswith(f"::{name}")]
    if found:
        return named[0] if named else found[0][0]
    has_lost_record = any(str(own).rpartition("::")[2].startswith("calib_") for own in result["posterior"])
    return "calibration" if has_lost_record or name is not None else "model"


def posterior_of(result: xr.DataTree) -> xr.Dataset:
    """Return the posterior, with the dimensions chain and draw first."""
    posterior = result["posterior"].to_dataset()
    if not posterior.sizes.get("draw"):
        raise ValueError("This result has no posterior draws. Sample the model first.")
    posterior = posterior.expand_dims("chain") if "chain" not in posterior.dims else posterior
    return posterior.transpose("chain", "draw", ...)


def parameter_names(posterior: xr.Dataset, most_entries: int) -> list[str]:
    """Name the free variables. ``pm.sample`` marks none, so then the smallest that vary, up to so many entries."""
    if free := [str(name) for name, own in posterior.items() if FREE_VARIABLE_ATTRIBUTE in own.attrs]:
        return free
    sizes = {str(name): own[0, 0].size for name, own in posterior.items() if (own != own[0, 0]).any()}
    by_size = sorted(sizes, key=sizes.__getitem__)
    count = max(1, int((np.cumsum([sizes[name] for name in by_size]) <= most_entries).sum()))
    return [name for name in sizes if name in by_size[:count]]


def entries_of(posterior: xr.Dataset, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the draws (chain, draw) of each scalar, labelled as by ArviZ. A name is a variable's, or such a label."""
    variables, entries = [str(name) for name in posterior.data_vars], dict[str, np.ndarray]()
    for name in names:
        whole, stem = match_names([name, str(name).partition("[")[0]], variables)
        own = _entries(posterior[variables[max(whole, stem)]]) if max(whole, stem) >= 0 else {}
        if whole < 0 and name not in own:
            raise ValueError(f"Unknown parameter: {name!r}. Use one of {listed(own or variables, most=50)}.")
        entries |= own if whole >= 0 else {name: own[name]}
    return entries


def _entries(values: xr.DataArray) -> dict[str, np.ndarray]:
    labels, draws = [values[dim].to_numpy() for dim in values.dims[2:]], values.to_numpy()
    if not labels:
        return {str(values.name): draws}
    return {
        f"{values.name}[{', '.join(str(own[at]) for own, at in zip(labels, entry, strict=True))}]": draws[
            ..., *entry
        ]
        for entry in np.ndindex(draws.shape[2:])
    }
