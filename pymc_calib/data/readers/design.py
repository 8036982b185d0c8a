"""Reading a design, with its bounds, into an input space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.aliases import Bounds, Names, Table
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed, shown, warn
from pymc_calib.data.names import find_distinct_names, find_names, match_names, refuse_duplicates, tidy
from pymc_calib.data.options import chosen_names
from pymc_calib.data.readers import misreads
from pymc_calib.data.readers.labels import group_labels, sorted_labels
from pymc_calib.data.readers.numbers import number_in_label, parse_number, to_floats
from pymc_calib.data.readers.tables import as_table, is_unlabelled


def read_design(design: Table, bounds: Bounds | None, categorical: Names) -> pd.DataFrame:
    """Return the design with tidy names, and columns that are either floats or pandas categories."""
    table = misreads.checked_layout(as_table(design, "the design"), "the design")
    names = _input_names(table.columns, bounds)
    table = table.set_axis(names, axis=1)
    labelled = _named(categorical, names, "categorical")
    labelled |= [isinstance(dtype, pd.CategoricalDtype) for dtype in table.dtypes]
    numeric = table.loc[:, ~labelled]
    for name, column in numeric.items():
        cells = column.dropna().unique() if column.dtype.kind == "O" else []
        if len(cells) and all(tidy(cell)[:1].isalpha() and parse_number(cell) is None for cell in cells):
            raise ValueError(
                f"The design's column {name!r} holds text ({listed(cells, most=3)}). If it is an input, pass "
                f"categorical=[{name!r}]. Otherwise drop it, or use pd.read_csv(..., index_col={name!r})."
            )
    read = pd.DataFrame(to_floats(numeric, "the design"), index=table.index, columns=numeric.columns)
    for name in table.columns[labelled]:
        read[name] = pd.Categorical(group_labels(table[name], f"the design's column {name!r}"))
    confirmed = [*_stated_bounds(bounds, names), *table.columns[labelled]]
    misreads.refuse_renamed_duplicates(names, confirmed, "the design", "give its bounds")
    return read[names]


def _input_names(header: pd.Index, bounds: Bounds | None) -> list[str]:
    is_numbered = is_unlabelled(header)
    names = [f"input_{name}" if is_numbered else tidy(name) for name in header]
    unknown = isinstance(bounds, Mapping) and (match_names(bounds, names) < 0).any()
    if isinstance(bounds, Mapping) and unknown and is_numbered:
        if len(bounds) != len(names):
            raise ValueError(
                f"The design has {len(names)} unnamed columns, but bounds names {listed(bounds)}. Name "
                "every column in bounds, in order, or give the design as a DataFrame."
            )
        names = [tidy(name) for name in bounds]
    elif None not in map(number_in_label, names) and not all(map(str.isdigit, names)):
        raise ValueError(
            f"The design's columns are named {listed(header, most=3)}, which looks like a run. If the file "
            "has no header, use pd.read_csv(..., header=None, names=[...])."
        )
    refuse_duplicates(names, "name in the design")
    return names


def unstated(inputs: InputSpace, bounds: Bounds | None) -> list[str]:
    """Name the numeric inputs that ``bounds`` leaves out."""
    stated = _stated_bounds(bounds, list(inputs.names))
    return [name for name in inputs.bounds if name not in stated]


def with_gaps(inputs: InputSpace, design: pd.DataFrame, names: list[str]) -> InputSpace:
    """Widen the bounds of some inputs to cover the ``design``, and then by the mean gap between its values.

    That is how far, on average, the outermost run of a scattered design falls short of its end. An end that was
    plainly chosen stays: one that is repeated, or round where other values are not. No bound passes 0, or 1 if the
    values are fractions.
    """
    lower, upper = inputs.lower.copy(), inputs.upper.copy()
    for at, name in zip(map(inputs.names.index, names), names, strict=True):
        values = design[name].to_numpy()
        values = values[values > 0] if inputs.log[at] else values
        ends, count = np.array([values.min(), values.max()]), len(np.unique(values))
        modelled = np.log(ends) if inputs.log[at] else ends
        wider = modelled + np.array([-1, 1]) * np.ptp(modelled) / (count - 1)
        wider = np.exp(wider) if inputs.log[at] else wider
        # Strictly short of 0, so that a logarithm can still be taken.
        lowest = ends[0] / 100 if ends[0] >= 0 else -np.inf
        highest = ends[1] / 100 if ends[1] <= 0 else 1.0 if ends[0] >= 0 and ends[1] <= 1 else np.inf
        is_chosen = (values == ends[:, None]).sum(axis=1) > 1
        is_chosen |= _is_round(ends) & (_is_round(values).mean() < 0.5)
        wider = wider.clip(lowest, highest)
        if (values == values.round()).all():
            wider = np.array([np.ceil(wider[0]), np.floor(wider[1])])
        lower[at], upper[at] = np.where(is_chosen, ends, wider)
    return InputSpace(inputs.names, lower, upper, inputs.log, inputs.categories)


def _is_round(values: np.ndarray) -> np.ndarray:
    return np.array([float(f"{value:.2g}") == value for value in values])


def _named(choice: Names, names: list[str], option: str) -> np.ndarray:
    flags = chosen_names(option, choice)
    positions = find_names(flags, names, f"input in {option}")
    return np.isin(np.arange(len(names)), positions[list(flags.values())])


def input_space(design: pd.DataFrame, bounds: Bounds | None, log_inputs: Names) -> InputSpace:
    """Return the space of a design from :func:`read_design` that has no missing values."""
    names = list(design.columns)
    stated, log = _stated_bounds(bounds, names), _named(log_inputs, names, "log_inputs")
    limits, categories = [], {}
    for (name, column), on_log_scale in zip(design.items(), log, strict=True):
        if isinstance(column.dtype, pd.CategoricalDtype):
            if name in stated or on_log_scale:
                raise ValueError(f"{name!r} is categorical, so leave it out of bounds and log_inputs.")
            categories[name] = sorted_labels(column)
            values = np.arange(len(categories[name]), dtype=float)
        else:
            values = column.to_numpy()
        if np.ptp(values) <= 4 * np.spacing(np.abs(values).max()):
            raise ValueError(
                f"The design's column {name!r} is constant: it is {shown(column.iloc[0])} in every run, so "
                "its effect cannot be learned. Drop the column."
            )
        if name not in stated | categories and len(names) > 1:
            misreads.refuse_run_number(name, values, "If it is an input, give its bounds.")
            # A whole-number input by which the design is sorted counts the rows too, and so may a few by chance.
            if len(values) > 4 and values[0] in (0, 1) and (np.diff(values) == 1).all():
                warn(f"The design's column {name!r} looks like a run number. Drop it, or give its bounds.")
        limits.append(stated.get(name, (values.min(), values.max())))
        if on_log_scale and (lowest := min(limits[-1][0], values.min())) <= 0:
            raise ValueError(
                f"{name!r} is in log_inputs, so its values and bounds must be positive, but they reach "
                f"{lowest:g}. Correct that, or take it out of log_inputs."
            )
    lower, upper = np.transpose(limits)
    return InputSpace(names, lower, upper, log, categories)


def _stated_bounds(bounds: Any, names: list[str]) -> dict[str, tuple[float, float]]:
    bounds = {} if bounds is None else bounds.to_pandas() if isinstance(bounds, xr.DataArray) else bounds
    if isinstance(bounds, pd.DataFrame):
        table = bounds.T if (match_names(bounds.columns, names) >= 0).any() else bounds
        bounds = pd.Series(table.to_numpy().tolist(), table.index)
    if isinstance(bounds, pd.Series) and is_unlabelled(bounds.index):
        bounds = bounds.tolist()
    if not isinstance(bounds, Mapping | pd.Series):
        pairs = np.atleast_2d(np.array(bounds, dtype=object))
        if len(pairs) != len(names):
            raise ValueError(f"bounds must be a dict, or a (lower, upper) pair for each of {listed(names)}.")
        bounds = dict(zip(names, pairs.tolist(), strict=True))
    stated = {}
    positions = find_distinct_names(bounds.keys(), names, "input in bounds")
    for at, (name, pair) in zip(positions, bounds.items(), strict=True):
        if pair is not None:
            ends = np.array([parse_number(end) for end in np.ravel(pair)], dtype=float)
            if len(ends) != 2 or not np.isfinite(ends).all() or ends[0] >= ends[1]:
                raise ValueError(
                    f"{name!r} has the bounds {pair!r}. Give two finite numbers, the lower one first."
                )
            stated[names[at]] = ends[0], ends[1]
    return stated
