"""Inputs and observations as the coordinates of a result."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.data.index import RESULT_NAMES, OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.names import safe_names
from pymc_calib.data.units import Units

OBSERVATIONS = "calib_observations"


def input_coords(
    space: InputSpace,
    unit: np.ndarray,
    dim: str,
    names: Sequence[str] | None = None,
    *,
    taken: Iterable[str] = (),
) -> dict[str, tuple]:
    """Return the points' inputs as coordinates along ``dim``. One that is renamed has its own as ``long_name``."""
    table = space.from_unit(unit, names)
    safe = safe_names(table.columns, [*RESULT_NAMES, *taken])
    return {
        safe[name]: (dim, np.array(table[name].tolist()), {} if safe[name] == name else {"long_name": name})
        for name in table.columns
    }


def output_coords(index: OutputIndex) -> dict[str, tuple]:
    """Return the index as coordinates, each with its original name as ``long_name``."""
    columns = zip(index.coords().items(), index.to_record()["names"], strict=True)
    return {name: ("output", values, {"long_name": original}) for (name, values), original in columns}


def entry_coords(inputs: InputSpace, aligned: AlignedObservations) -> dict[str, Any]:
    """Return the observations' positions, index, controls and experiments, as coordinates along ``output``."""
    coords: dict[str, Any] = output_coords(aligned.index)
    if aligned.control_names:
        unit = aligned.unit_controls[aligned.experiment]
        coords |= input_coords(inputs, unit, "output", aligned.control_names, taken=coords)
    experiment = np.array(aligned.experiment_labels)[aligned.experiment]
    return coords | {"experiment": ("output", experiment), "output": aligned.kept.copy()}


def observed_table(inputs: InputSpace, aligned: AlignedObservations, units: Units) -> xr.Dataset:
    """Return the observations as ArviZ's group ``observed_data`` holds them, with any stated ``sd``."""
    coords, sd = (
        entry_coords(inputs, aligned),
        aligned.sd if aligned.cov is None else np.sqrt(aligned.cov.diagonal()),
    )
    coords |= {} if sd is None else {"sd": ("output", sd * aligned.error_scale)}
    attributes = {"long_name": units.output_name} if units.output_name else {}
    table = xr.Dataset({OBSERVATIONS: ("output", aligned.values.copy(), attributes)}, coords)
    return units.on(table, aligned.index, [OBSERVATIONS])


def _without_spaces(table: xr.Dataset) -> xr.Dataset:
    """Rename the coordinates that have spaces, which netCDF would warn of and turn into variables."""
    spaced = [str(name) for name in table.coords if len(str(name).split()) > 1]
    table = table.copy()
    for name in spaced:
        table[name].attrs.setdefault("long_name", name)
        joined = "_".join(name.split())
        table = table.rename({name: safe_names([joined], map(str, table.variables))[joined]})
    return table


def prefixed(table: xr.Dataset, name: str | None) -> xr.Dataset:
    """Put a model's ``name`` before every name but those of the draws."""
    names = table.variables.keys() - {"chain", "draw"} if name else ()
    return table.rename({own: f"{name}::{own}" for own in names})


def added_to_group(tree: xr.DataTree, group: str, new: xr.Dataset) -> xr.Dataset:
    """Return a group of a result with some variables added or replaced."""
    new = _without_spaces(new) if group == "observed_data" else new
    if group not in tree.children:
        return new
    old = tree[group].to_dataset().drop_vars(list(new.data_vars), errors="ignore")
    used = {dim for values in old.data_vars.values() for dim in values.dims} - {"chain", "draw"}
    # The model's other observed variables may have a dimension of the same name.
    clashes = (set(new.coords) - {"chain", "draw"}) & (used | set(old.data_vars))
    return old.merge(new.rename({own: f"calib_{own}" for own in clashes}), join="exact", compat="override")
