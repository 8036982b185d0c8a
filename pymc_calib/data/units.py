"""Units, as text that labels results and axes. Nothing is converted, and no model depends on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import warn
from pymc_calib.data.names import find_distinct_names, match_names, tidy

OUTPUT = "output"


@dataclass(frozen=True)
class Units:
    """``by_name`` has those of inputs, coordinates and series. Under "output" are those of any other series.

    ``output_name`` is what the outputs are a measure of, if the user's data say.
    """

    by_name: Mapping[str, str] = field(default_factory=dict)
    output_name: str = ""

    @classmethod
    def found_in(cls, *tables: Any) -> Self:
        """Return the ``units`` attributes of named arrays, and of their coordinates."""
        found = dict[str, str]()
        for table in tables:
            arrays = dict(table) if isinstance(table, Mapping) else {}
            arrays |= {table.name: table} if isinstance(table, xr.DataArray | pd.Series) else {}
            for array in [table, *arrays.values()]:
                arrays |= dict(array.coords) if isinstance(array, xr.DataArray | xr.Dataset) else {}
            found |= {
                tidy(name): text
                for name, own in arrays.items()
                if name is not None and (text := _attribute(own))
            }
        return cls(found)

    @classmethod
    def of_values(cls, values: Any) -> Self:
        """As :meth:`found_in`, for outputs or measurements. Of a list of runs, the first speaks for all."""
        if isinstance(values, list | tuple):
            values = next((own for own in values if own is not None), None)
        found = dict(cls.found_in(values).by_name)
        if not isinstance(values, xr.DataArray | pd.Series):
            return cls(found)
        name = values.attrs.get("long_name", values.name)
        return cls(
            found | ({OUTPUT: text} if (text := _attribute(values)) else {}),
            name if isinstance(name, str) else "",
        )

    def within(
        self, inputs: Sequence[str], index: OutputIndex, given: Mapping[Any, str] | None = None
    ) -> Self:
        """Keep those that belong to these inputs and outputs, and put the ones that were ``given`` over them."""
        texts = [*index.series_labels(), *(label for column in _texts(index) for label in column)]
        valid = [own for own in dict.fromkeys([*inputs, *index.to_record()["names"], *texts, OUTPUT]) if own]
        places = match_names(self.by_name, valid)
        kept = {valid[at]: text for at, text in zip(places, self.by_name.values(), strict=True) if at >= 0}
        given = checked_units(given)
        places = find_distinct_names(given, valid, "name in units")
        kept |= {valid[at]: text for at, text in zip(places, given.values(), strict=True)}
        return replace(self, by_name={name: text for name, text in kept.items() if text})

    def joined(self, other: "Units", whose: str = "") -> Self:
        """Add the ``other`` ones where there are none. If it is said ``whose`` they are, warn where they differ."""
        for name, text in other.by_name.items():
            if whose and self.by_name.get(name, text).replace(" ", "") != text.replace(" ", ""):
                warn(
                    f"{name!r} has the units {self.by_name[name]!r}, but {text!r} in {whose}. Nothing is converted, so "
                    "make sure that they are the same."
                )
        return replace(
            self, by_name={**other.by_name, **self.by_name}, output_name=self.output_name or other.output_name
        )

    def of(self, name: str) -> str:
        """Return those of an input or a coordinate, or empty text. An entry such as "rate[north]" has its whole's."""
        return self.by_name.get(name, self.by_name.get(name.rpartition("[")[0], ""))

    def of_outputs(self, index: OutputIndex) -> np.ndarray:
        """Return those of each entry: its series', or those of any part of that one's name."""
        units = pd.Series(index.series_labels()).map(self.by_name).astype(object)
        for column in _texts(index):
            units = units.where(units.notna(), pd.Series(column).map(self.by_name))
        return units.where(units.notna(), self.by_name.get(OUTPUT, "")).to_numpy(str)

    def on(
        self, result: xr.Dataset, index: OutputIndex | None = None, outputs: Iterable[str] = ()
    ) -> xr.Dataset:
        """Return a result with the ``units`` of its coordinates, and of the variables that hold ``outputs``.

        Where one variable holds several quantities, the coordinates ``output_units`` and ``input_units`` list them.
        """
        if not self.by_name:
            return result
        result = result.copy()
        for name, own in result.coords.items():
            if name != OUTPUT and (text := self.of(own.attrs.get("long_name", name))):
                result[name].attrs["units"] = text
        if "input" in result.dims and any(
            texts := [self.of(name) for name in result["input"].values.tolist()]
        ):
            result.coords["input_units"] = "input", texts
        if index is not None and any(distinct := set((each := self.of_outputs(index)).tolist())):
            result.coords["output_units"] = OUTPUT, each
            for name in result.data_vars.keys() & set(outputs) if len(distinct) == 1 else ():
                result[name].attrs["units"] = str(each[0])
        return result

    @classmethod
    def read_from(cls, result: xr.Dataset, index: OutputIndex | None = None) -> Self:
        """Invert :meth:`on`."""
        found = {
            own.attrs["long_name"]: _attribute(own)
            for own in result.variables.values()
            if "long_name" in own.attrs
        }
        if "input_units" in result:
            found |= zip(result["input"].values.tolist(), result["input_units"].values.tolist(), strict=True)
        if "output_units" in result and index is not None:
            series = [own or OUTPUT for own in index.series_labels()]
            found |= zip(series, result["output_units"].values.tolist(), strict=True)
        return cls({name: text for name, text in found.items() if text})


def checked_units(units: Any) -> dict[str, str]:
    """Return the user's units by name. A tuple names a series by several text columns."""
    if units is not None and not hasattr(units, "items"):
        raise TypeError(
            f"units must be a dict from names to text, such as {{'time': 's', 'output': 'K'}}, not {units!r}."
        )
    checked = {}
    for name, text in () if units is None else units.items():
        if not isinstance(text, str):
            raise TypeError(f"units[{name!r}] is {text!r}, but must be text, such as 'm/s'.")
        checked[", ".join(map(str, name)) if isinstance(name, tuple) else tidy(name)] = text.strip()
    return checked


def with_unit(label: str, unit: str) -> str:
    """Return a label with its unit in brackets, unless it was typed with that."""
    return label if not unit or label.endswith((f"[{unit}]", f"({unit})")) else f"{label} [{unit}]".strip()


def _attribute(array: Any) -> str:
    is_labelled = isinstance(array, xr.DataArray | xr.Variable | pd.Series)
    return str(array.attrs.get("units") or "").strip() if is_labelled else ""


def _texts(index: OutputIndex) -> list[list[str]]:
    return [own.tolist() for own in index.to_record()["columns"] if own.dtype.kind == "U"]
