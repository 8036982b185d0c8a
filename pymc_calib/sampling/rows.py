"""Draws as the rows of a structured array, with one field for each variable and each sampler statistic."""

from typing import Any

import numpy as np
from pymc.blocking import StatsType
from pymc.step_methods.compound import BlockedStep

# Each field's name, dtype and shape, in a form that a record can hold.
type Layout = list[list[Any]]

_SEPARATOR = "/"  # PyMC allows none in a variable's name.


def make_rows(
    values: dict[str, np.ndarray], stats: list[StatsType], steps: list[BlockedStep], layout: Layout | None
) -> np.ndarray:
    """Return one row for each draw. A chain's first draw sets the ``layout`` of all its later ones."""
    rows = np.zeros(len(stats), row_dtype(layout or _first_layout(values, stats[0], steps)))
    for field in rows.dtype.names or ():
        if field in values:
            rows[field] = values[field]
            continue
        position, name = field.split(_SEPARATOR, 1)
        absent = np.full_like(rows[field][0], np.nan if rows[field].dtype.kind == "f" else 0)
        rows[field] = [draw[int(position)].get(name, absent) for draw in stats]
    return rows


def row_dtype(layout: Layout) -> np.dtype:
    return np.dtype([(name, dtype, tuple(shape)) for name, dtype, shape in layout])


def layout_of(rows: np.ndarray) -> Layout:
    return [[name, rows[name].dtype.str, list(rows[name].shape[1:])] for name in rows.dtype.names or ()]


def variables_in(chains: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return each variable's values, shaped (chain, draw, ...)."""
    return {field: _stacked(chains, field) for field in _fields(chains) if _SEPARATOR not in field}


def statistics_in(chains: list[np.ndarray]) -> dict[int, dict[str, np.ndarray]]:
    """Return each step's statistics, under the step's position."""
    statistics: dict[int, dict[str, np.ndarray]] = {}
    for field in _fields(chains):
        if _SEPARATOR in field:
            position, name = field.split(_SEPARATOR, 1)
            statistics.setdefault(int(position), {})[name] = _stacked(chains, field)
    return statistics


def _fields(chains: list[np.ndarray]) -> list[str]:
    """Name the fields that all chains have: a step may report some statistics only now and then."""
    names = [rows.dtype.names or () for rows in chains]
    return [field for field in names[0] if all(field in each for each in names)] if names else []


def _stacked(chains: list[np.ndarray], field: str) -> np.ndarray:
    return np.stack([rows[field] for rows in chains])


def _first_layout(values: dict[str, np.ndarray], stats: StatsType, steps: list[BlockedStep]) -> Layout:
    layout = [[name, column.dtype, column.shape[1:]] for name, column in values.items()]
    for position, (step, reported) in enumerate(zip(steps, stats, strict=True)):
        for name, (declared, _) in step.stats_dtypes_shapes.items():
            dtype = _stored_dtype(declared, reported.get(name))
            if name != "tune" and dtype.kind in "biuf":
                layout.append([f"{position}{_SEPARATOR}{name}", dtype, np.shape(reported[name])])
    return layout


def _stored_dtype(declared: Any, value: object) -> np.dtype:
    """Return the dtype of a statistic: ``object`` for one that is absent or not a number."""
    if value is None:
        return np.dtype(object)
    if np.dtype(declared).kind != "O":
        return np.dtype(declared).base
    # PyMC has vectors declared as objects. A plain number may be whole now, and not in a later draw.
    return np.dtype(float) if isinstance(value, int) else np.asarray(value).dtype
