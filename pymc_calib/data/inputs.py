"""The simulator's inputs, and their map to the unit cube."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.frozen import Frozen
from pymc_calib.data.messages import listed
from pymc_calib.data.names import find_distinct_names, find_names, match_names
from pymc_calib.data.readers.labels import sorted_labels
from pymc_calib.data.readers.numbers import describe_cell, refuse_cells, rounding_allowance, to_floats
from pymc_calib.data.readers.tables import as_table, is_unlabelled
from pymc_calib.storage.records import Record


class InputSpace(Frozen):
    """The names, bounds and kinds of a simulator's inputs.

    Attributes
    ----------
    names : tuple of str
        In the design's order.
    lower, upper : ndarray, shape (p,)
        The bounds in the user's units; for a categorical input, its first and last code.
    log : ndarray of bool, shape (p,)
        Which inputs are mapped to the unit cube on a log scale.
    """

    names: tuple[str, ...]
    lower: np.ndarray
    upper: np.ndarray
    log: np.ndarray
    _categories: dict[str, tuple[Any, ...]]

    def __init__(
        self, names: Sequence[str], lower: Any, upper: Any, log: Any, categories: Mapping[str, Sequence[Any]]
    ) -> None:
        self._set(
            names=tuple(names),
            lower=np.array(lower, dtype=float),
            upper=np.array(upper, dtype=float),
            log=np.array(log, dtype=bool),
            _categories={name: tuple(labels) for name, labels in categories.items()},
        )

    @property
    def categories(self) -> dict[str, tuple[Any, ...]]:
        """The labels of each categorical input, in the order of their codes."""
        return dict(self._categories)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The lower and upper bound of each input that is not categorical."""
        return {
            name: (float(lower), float(upper))
            for name, lower, upper in zip(self.names, self.lower, self.upper, strict=True)
            if name not in self._categories
        }

    def find(self, name: str) -> int:
        """Return an input's position, forgiving spaces and letter case where that is unambiguous."""
        if name in self.names:
            return self.names.index(name)
        return int(find_names([name], self.names, "input")[0])

    def to_unit(self, table: Any, names: Sequence[str] | None = None) -> np.ndarray:
        """Map points to the unit cube, without checking that they fall inside it.

        Parameters
        ----------
        table
            Points, one a row, or a single point. Labelled columns are matched by name, others by position.
        names
            The inputs that ``table`` holds; all of them by default.

        Returns
        -------
        ndarray, shape (n, len(names))
            A categorical input holds its code.
        """
        return self.values_to_unit(self.to_values(table, names), names)

    def from_unit(self, array: Any, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Invert :meth:`to_unit`."""
        return self.from_values(self.unit_to_values(array, names), names)

    def unit_to_values(self, array: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
        """Invert :meth:`values_to_unit`."""
        columns = self._columns(names)
        unit = np.asarray(array, dtype=float).reshape(-1, len(columns))
        origin, width = self._affine_map(columns)
        values = origin + unit * width
        values[:, self.log[columns]] = np.exp(values[:, self.log[columns]])
        # Rounding must not carry a point of the cube past a bound.
        inside = (unit >= 0) & (unit <= 1)
        return np.where(inside, values.clip(self.lower[columns], self.upper[columns]), values)

    def outside(self, unit: Any, names: Sequence[str] | None = None) -> list[str]:
        """Return the inputs in which some point lies beyond the bounds by more than rounding."""
        beyond = self.beyond(unit, names).any(axis=0)
        return [self.names[column] for column in self._columns(names)[beyond]]

    def beyond(self, unit: Any, names: Sequence[str] | None = None) -> np.ndarray:
        """As :meth:`outside`, but return a mask of the cells."""
        columns = self._columns(names)
        unit = np.atleast_2d(unit)
        origin, width = self._affine_map(columns)
        size = np.where(self.log[columns], 1.0, np.maximum(np.abs(origin), np.abs(origin + width)))
        allowance = rounding_allowance(size, width) / width
        top = np.where(self._is_categorical(columns), self.upper[columns], 1.0)
        return (unit < -allowance) | (unit > top + allowance)

    def describe_outside(self, table: pd.DataFrame, beyond: np.ndarray, what: str) -> str:
        """Return a sentence on the first cell marked as beyond its bounds. The columns are inputs' names."""
        bounds = self.bounds[table.columns[np.argwhere(beyond)[0, 1]]]
        others = f", as are {beyond.sum() - 1} more" if beyond.sum() > 1 else ""
        return f"{describe_cell(table, beyond, what)}, which is outside its bounds {bounds}{others}."

    def to_values(self, table: Any, names: Sequence[str] | None = None) -> np.ndarray:
        """As :meth:`to_unit`, but keep the user's units."""
        columns = self._columns(names)
        points = self._points(table, [self.names[column] for column in columns])
        for name in self._categories.keys() & set(points.columns):
            points[name] = find_names(points[name], self._categories[name], f"category of {name!r}")
        values = to_floats(points, "the inputs")
        refuse_cells(points, np.isnan(values), "the inputs", "is missing. Give every input a value.")
        refuse_cells(
            points, self.log[columns] & (values <= 0), "the inputs", "must be positive on a log scale."
        )
        return values

    def values_to_unit(self, values: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
        """Map the result of :meth:`to_values` to the unit cube."""
        columns = self._columns(names)
        origin, width = self._affine_map(columns)
        return (_log_where(values, self.log[columns]) - origin) / width

    def from_values(self, values: np.ndarray, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Invert :meth:`to_values`."""
        table = pd.DataFrame(
            values, columns=[self.names[column] for column in self._columns(names)], copy=True
        )
        for name in self._categories.keys() & set(table.columns):
            table[name] = pd.Categorical.from_codes(table[name].round().astype(int), self._categories[name])
        return table

    def union(self, other: "InputSpace") -> "InputSpace":
        """Return the space that covers this one and another with the same inputs."""
        theirs = match_names(self.names, other.names)
        if sorted(theirs) != list(range(len(other.names))) or any(
            self._is_categorical(np.arange(len(self.names))) != other._is_categorical(theirs)
        ):
            raise ValueError(f"The inputs differ: {self} and {other}. Give both the same names and kinds.")
        lower = np.minimum(self.lower, other.lower[theirs])
        upper = np.maximum(self.upper, other.upper[theirs])
        if (negative := self.log & (lower <= 0)).any():
            raise ValueError(f"{listed(np.array(self.names)[negative])} is logged: give positive bounds.")
        categories = {}
        for name, labels in self._categories.items():
            column = self.names.index(name)
            added = np.array(other._categories[other.names[theirs[column]]], dtype=object)
            categories[name] = sorted_labels([*labels, *added[match_names(added, labels) < 0]])
            upper[column] = len(categories[name]) - 1
        return InputSpace(self.names, lower, upper, self.log, categories)

    def _columns(self, names: Sequence[str] | None) -> np.ndarray:
        if names is None:
            return np.arange(len(self.names))
        if len(set(names) & set(self.names)) == len(names):  # Searches call this in their inner loops.
            return np.array([*map(self.names.index, names)], dtype=int)
        return find_distinct_names(names, self.names, "input")

    def _is_categorical(self, columns: np.ndarray) -> np.ndarray:
        return np.array([self.names[column] in self._categories for column in columns], dtype=bool)

    def _affine_map(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        origin, end = _log_where(np.stack([self.lower, self.upper]), self.log)[:, columns]
        return origin, np.where(self._is_categorical(columns), 1.0, end - origin)

    def _points(self, data: Any, names: list[str]) -> pd.DataFrame:
        """Return a table whose columns are ``names``."""
        table = as_table(data, "the inputs")
        if not isinstance(data, Mapping | xr.Dataset) and np.ndim(data) == 1 and table.shape[1] == 1:
            # With a single input this is a column of points, unless its one entry is labelled by name.
            labelled_by_name = len(table) == 1 and isinstance(table.index[0], str)
            if labelled_by_name or (len(names) > 1 and table.columns[0] not in self.names):
                table = table.T
        if is_unlabelled(table.columns):
            if table.shape[1] != len(names):
                raise ValueError(
                    f"Each point has {table.shape[1]} values, but needs one for each of "
                    f"{listed(names, most=50)}. Give one row for each point."
                )
            return table.set_axis(names, axis=1)
        given = [self.names[at] for at in find_distinct_names(table.columns, self.names, "input")]
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"Values are missing for {listed(missing)}. Give {listed(names, most=50)}.")
        if extra := [name for name in given if name not in names]:
            raise ValueError(f"{listed(extra)} cannot be set here. Give only {listed(names, most=50)}.")
        return table.set_axis(given, axis=1)[names]

    def to_record(self) -> Record:
        """Return the content as plain values and arrays."""
        categories = {name: list(labels) for name, labels in self._categories.items()}
        arrays = {"lower": self.lower, "upper": self.upper, "log": self.log}
        return {"names": list(self.names), "categories": categories, **arrays}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert :meth:`to_record`."""
        return cls(**record)

    def __repr__(self) -> str:
        described = [
            f"{name} in {{{listed(self._categories[name])}}}"
            if name in self._categories
            else f"{name} in [{lower:.6g}, {upper:.6g}]{' (log)' if log else ''}"
            for name, lower, upper, log in zip(self.names, self.lower, self.upper, self.log, strict=True)
        ]
        return f"InputSpace({', '.join(described)})"


def _log_where(values: np.ndarray, log: np.ndarray) -> np.ndarray:
    return np.log(values, where=log, out=np.array(values, dtype=float))
