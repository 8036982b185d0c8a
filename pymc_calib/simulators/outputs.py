"""What the runs of a design return, and placing it all on one set of outputs."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import listed
from pymc_calib.data.readers.own_grids import places_and_values, weights_to_grid
from pymc_calib.data.units import Units
from pymc_calib.simulators.calls import MismatchError, as_floats, squeezed

_BY_POSITION = "To pair the values by position, return them as one NumPy array."


@dataclass(frozen=True, eq=False)
class Output:
    """What one run returned. ``form`` marks labels that may be none: a second series, or numbers of rows."""

    values: np.ndarray
    labels: OutputIndex | None = None
    form: Literal["labels", "pair", "range", "integers"] = "labels"
    units: Units = field(default_factory=Units)

    @classmethod
    def read(cls, returned: Any) -> Self:
        """Take labels as :class:`Ensemble` does from a run on a grid of its own."""
        output, has_name = cls._numbers(returned), isinstance(returned, xr.DataArray | xr.Dataset | pd.Series)
        return replace(output, units=Units.of_values(returned)) if has_name else output

    @classmethod
    def _numbers(cls, returned: Any) -> Self:
        rows = returned.index if isinstance(returned, pd.Series | pd.DataFrame) else None
        is_numbered = rows is not None and rows.name is None and rows.dtype.kind in "iu"
        if isinstance(returned, pd.DataFrame) and not is_numbered:
            returned = returned.iloc[:, 0] if returned.shape[1] == 1 else returned.stack(future_stack=True)
        if (curve := places_and_values(returned)) is None:
            return cls(as_floats(returned))
        try:
            labels = OutputIndex.read(curve[0]).renumbered()
        except ValueError as error:
            raise MismatchError(f"Its labels cannot be read. {error} {_BY_POSITION}") from None
        values = as_floats(curve[1]).ravel()
        if len(values) != len(labels):
            raise MismatchError(f"It returned {len(values)} values for {len(labels)} points.")
        if is_numbered:
            return cls(values, labels, "range" if isinstance(rows, pd.RangeIndex) else "integers")
        return cls(values, labels, "pair" if isinstance(returned, list | tuple) else "labels")

    @cached_property
    def hashed_labels(self) -> np.ndarray:
        table = pd.DataFrame({} if self.labels is None else self.labels.coords())
        return (
            pd.util.hash_pandas_object(table, index=False).to_numpy()
            if table.size
            else np.empty(0, np.uint64)
        )

    @property
    def outline(self) -> tuple[tuple[int, ...], int]:
        """The same for runs of the same outputs, in whatever order their labels come."""
        return squeezed(self.values.shape), 0 if self.labels is None else int(self.hashed_labels.sum())


@dataclass(frozen=True)
class Layout:
    """Where an ensemble's outputs lie, and one run's shape. Each is None until the user or the runs say.

    With ``partly``, a run on a grid of its own need not reach every point.
    """

    grid: OutputIndex | None
    shape: tuple[int, ...] | None
    partly: bool = False
    # For the latest labels, their hashes and the way from them to the grid: most runs share theirs.
    _ways: dict[bytes, Any] = field(default_factory=dict, init=False)

    def read(self, output: Output) -> Output:
        """Drop the labels that this layout shows to be none, or raise a ValueError if it cannot tell."""
        labels, size = output.labels, output.values.size
        if labels is None or output.form == "labels":
            return output
        if output.form == "pair":
            has_series = self.grid is not None and self.grid.series.any() and len(self.grid) == 2 * size
            is_declared = self.shape is not None and squeezed(self.shape) == squeezed((2, size))
            if (has_series or is_declared) and labels.coordinates.shape[1] == 1:
                return Output(np.stack([labels.coordinates[:, 0], output.values]))
        elif self.grid is not None and len(self.grid) == size:
            if np.array_equal(np.sort(labels.coordinates, axis=0), np.sort(self.grid.coordinates, axis=0)):
                return output
            if output.form == "range" or not self.grid.coordinates.size:
                return Output(output.values)
            raise ValueError(
                f"Its labels, {listed(labels.labels(), most=3)}, could be coordinates or the numbers of rows. If "
                f"they are coordinates, name them with Series.rename_axis. {_BY_POSITION}"
            )
        return output

    def place(self, output: Output) -> np.ndarray:
        """Return a run's values in the order of the outputs, or raise a ValueError that says why not."""
        values = output.values
        if output.labels is not None and self.grid is not None:
            if (way := self._way_from(output, self.grid)) is not None:
                return np.where(way[1], way[0] @ values, np.nan)
        elif self.shape is not None and squeezed(values.shape) != squeezed(self.shape):
            is_flattened = output.labels is not None and values.size == np.prod(self.shape)
            if not is_flattened:
                raise ValueError(f"Its output has shape {values.shape}, but shape {self.shape} was expected.")
        if self.grid is not None and values.size != len(self.grid):
            raise ValueError(f"The index has {len(self.grid)} entries, but it returned {values.size} values.")
        return values.ravel()

    def _way_from(self, output: Output, grid: OutputIndex) -> tuple[Any, np.ndarray] | None:
        """Return the matrix to the grid and the points that it reaches; None if the grid renames the labels."""
        assert output.labels is not None
        if (key := output.hashed_labels.tobytes()) in self._ways:
            return self._ways[key]
        try:
            way = weights_to_grid(output.labels, grid, exactly=False, partly=self.partly)
            if not way[
                1
            ].any():  # A run may end early, but one that reaches no point has failed. This says why.
                weights_to_grid(output.labels, grid, exactly=False, partly=False)
        except ValueError as error:
            is_text = not output.labels.coordinates.size
            is_renamed = is_text and set(output.labels.labels()).isdisjoint(grid.labels())
            if not is_renamed or None in self._ways.values():
                raise ValueError(f"It cannot be placed on the index. {error} {_BY_POSITION}") from None
            way = None
        if None not in self._ways.values():
            self._ways.clear()
        self._ways[key] = way
        return way

    def settled(self, outputs: Collection[Output]) -> Self:
        """Fill in what the user left open from the commonest outputs; of two as common, from the longer."""
        if self.grid is not None:
            outputs = [output for output in outputs if output.labels is None]
        if not outputs:
            return self
        counts = Counter(output.outline for output in outputs)
        usual = max(outputs, key=lambda output: (counts[output.outline], output.values.size))
        count, sizes = counts[usual.outline], sorted({output.values.size for output in outputs})
        # A run that is cut short is ordinary. Other differences leave no reason to trust a minority.
        others = [output.values.size for output in outputs if output.outline != usual.outline]
        if 2 * count <= len(outputs) and (count == 1 < len(others) or max(others) >= usual.values.size):
            if usual.labels is not None:
                raise MismatchError(
                    "The runs' grids differ, so pass index= with the points to interpolate to. "
                    f"{_BY_POSITION}"
                )
            raise MismatchError(
                f"The runs return outputs of different shapes, with {listed(sizes)} values. If some were cut "
                "short, say which is right with index=. If each has points of its own, return (points, values) "
                "and give the index= to interpolate to."
            )
        if usual.labels is None:
            return replace(self, shape=self.shape or usual.values.shape)
        return replace(self, grid=usual.labels)
