"""The DataTree of a run, built from plain records so that a checkpoint can be opened without its model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import distributions

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations

from pymc_calib.models.direct.fresh import remember_simulators
from pymc_calib.models.notes import with_notes
from pymc_calib.sampling.rows import statistics_in, variables_in
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE, TERMS_ATTRIBUTE, stamp
from pymc_calib.storage.records import Record

_SAMPLE_DIMS = ["chain", "draw"]
_ARVIZ_NAMES = {
    "model_logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "tree_size": "n_steps",
}
# Numbering a longer dimension, such as that of a calibration's metadata, takes more room than its values.
_LONGEST_NUMBERED = 10_000


def describe_model(model: pm.Model) -> Record:
    """Return all that a result holds besides the draws."""
    _check_names(model)
    constant_data = {name: np.asarray(value) for name, value in find_constants(model).items()}
    remember_simulators(model, constant_data)
    ours = next((own.version for own in distributions(name="pymc_calib")), "not installed")
    return {
        "versions": {"inference_library_version": ours, "pymc_version": pm.__version__},
        "terms": [variable.name for variable in model.observed_RVs + model.potentials],
        "free_variables": [variable.name for variable in model.free_RVs],
        "dims": {name: list(dims) for name, dims in model.named_vars_to_dims.items()},
        "coords": {dim: _storable(labels) for dim, labels in model.coords.items() if labels is not None},
        "constant_data": constant_data,
        "observed_data": {name: np.asarray(value) for name, value in find_observations(model).items()},
    }


def common_draws(rows_by_chain: dict[int, np.ndarray], *, keep_chains: bool = False) -> dict[int, np.ndarray]:
    """Cut chains of unequal length to one length, leaving out the shortest if that keeps more draws."""
    lengths = [len(rows) for rows in rows_by_chain.values()]
    choices = sorted(lengths)[: 1 if keep_chains else None]
    length = max(choices, key=lambda n: n * sum(other >= n for other in lengths), default=0)
    return {chain: rows[:length] for chain, rows in rows_by_chain.items() if len(rows) >= length}


def build_result(description: Record, rows_by_chain: dict[int, np.ndarray], attrs: Record) -> xr.DataTree:
    """Return the groups that ``pm.sample`` gives, from chains of one length."""
    rows, samples = list(rows_by_chain.values()), _sample_coords(rows_by_chain)
    made_by = {"inference_library": "pymc_calib", **description.get("versions", {})}
    attrs = {**made_by, **stamp("result"), "sample_dims": _SAMPLE_DIMS, **attrs}
    attrs |= {TERMS_ATTRIBUTE: "; ".join(description["terms"])} if "terms" in description else {}
    groups = {
        "posterior": _dataset(variables_in(rows), description, samples).assign_attrs(attrs),
        "sample_stats": _dataset(_merged_statistics(rows), None, samples).assign_attrs(attrs),
    }
    for name in groups["posterior"].data_vars.keys() & description["free_variables"]:
        groups["posterior"][name].attrs[FREE_VARIABLE_ATTRIBUTE] = 1
    for group in ("constant_data", "observed_data"):
        if description[group]:
            groups[group] = _dataset(description[group], description, {})
    return with_notes(
        xr.DataTree.from_dict(groups | {"/": xr.Dataset(attrs=attrs)}), description["constant_data"]
    )


def run_attributes(seed: int, tune: int, steps: list[str]) -> Record:
    """Return how a run was made. A seed too large for netCDF's integers is kept as text."""
    return {
        "random_seed": seed if seed < 2**63 else str(seed),
        "tuning_steps": tune,
        # Variables go by their own names, without the endings of their transforms.
        "steps": re.sub(r"_[a-z-]+__(?=[,)])", "", "; ".join(steps)),
    }


def statistics_by_step(rows_by_chain: dict[int, np.ndarray]) -> dict[int, xr.Dataset]:
    """Return each step's own statistics, under the step's position."""
    rows, samples = list(rows_by_chain.values()), _sample_coords(rows_by_chain)
    return {position: _dataset(stats, None, samples) for position, stats in statistics_in(rows).items()}


def _sample_coords(rows_by_chain: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
    n_draws = max(map(len, rows_by_chain.values()), default=0)
    return {"chain": np.array(list(rows_by_chain), int), "draw": np.arange(n_draws)}


def _merged_statistics(rows: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Join the values of steps that share a statistic's name along one last dimension."""
    shared = defaultdict(list)
    for stats in statistics_in(rows).values():
        for name, values in stats.items():
            shared[_ARVIZ_NAMES.get(name, name)].append(values)
    return {
        name: parts[0]
        if len(parts) == 1
        else np.dstack([part.reshape(*part.shape[:2], -1) for part in parts])
        for name, parts in shared.items()
    }


def _dataset(
    arrays: dict[str, np.ndarray], description: Record | None, samples: dict[str, np.ndarray]
) -> xr.Dataset:
    named_dims, labels = (description["dims"], description["coords"]) if description else ({}, {})
    variables, coords = {}, dict(samples)
    for name, values in arrays.items():
        shape = values.shape[len(samples) :]
        dims = _dims_of(name, named_dims.get(name, []), len(shape))
        variables[name] = ([*samples, *dims], values)
        for dim, length in zip(dims, shape, strict=True):
            if dim in labels:
                coords[dim] = labels[dim]
            elif length <= _LONGEST_NUMBERED:
                coords[dim] = np.arange(length)
    return xr.Dataset(variables, coords)


def _dims_of(name: str, named: list[str | None], ndim: int) -> list[str]:
    unnamed = (f"{name}_dim_{count}" for count in range(ndim))
    return [dim or next(unnamed) for dim in named + [None] * (ndim - len(named))]


def _storable(labels: Sequence) -> np.ndarray:
    """Return labels as numbers, dates or text, which are what netCDF can hold."""
    array = pd.Index(labels, tupleize_cols=False).to_numpy()
    return np.array([str(label) for label in array]) if array.dtype == object else array


def _check_names(model: pm.Model) -> None:
    recorded = [variable.name for variable in model.free_RVs + model.deterministics]
    if not recorded:
        raise ValueError("The model has no free variables and no Deterministics: there is nothing to sample.")
    for name in [*model.named_vars, *model.coords]:
        if "/" in name or (name in _SAMPLE_DIMS and name in [*recorded, *model.coords]):
            raise ValueError(
                f"A result cannot hold a variable or dimension named {name!r}. Choose a name without '/', "
                "other than 'chain' and 'draw'."
            )
