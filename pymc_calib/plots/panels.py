"""Dividing the outputs among panels, and drawing along them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import find_distinct_names
from pymc_calib.data.units import Units, with_unit
from pymc_calib.plots.canvas import DASHES, LITERAL, colour_bar, evenly, title, wrapped
from pymc_calib.plots.scales import Scale, as_positions

MOST_PANELS = 12
_MOST_POINTS = {1: 400, 2: 2500}
# Labelled outputs share a panel if their sizes are within this factor.
_ALIKE = 20

type Series = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Panel:
    """Some ``rows`` of an index: a curve, a map of two coordinates, or single outputs side by side."""

    index: OutputIndex
    rows: np.ndarray
    title: str
    columns: tuple[str, ...]
    scales: tuple[Scale, ...]
    units: Units

    @property
    def is_map(self) -> bool:
        return len(self.columns) == 2

    @property
    def is_curve(self) -> bool:
        return len(self.columns) == 1

    @property
    def positions(self) -> np.ndarray:
        """Where the rows lie, shaped (axes, rows)."""
        if not self.columns:
            return np.arange(len(self.rows), dtype=float)[None]
        return self._coordinates(self.index.take(self.rows))

    @property
    def unit(self) -> str:
        """That of its outputs, if they have one and the same."""
        distinct = np.unique(self.units.of_outputs(self.index.take(self.rows)))
        return str(distinct[0]) if len(distinct) == 1 else ""

    def measure(self, pattern: str = "{}") -> str:
        """Return what its outputs are, with their unit, set in a ``pattern``."""
        is_named = len(self.rows) == 1 and self.title not in ("", "value")
        name = self.title if is_named else self.units.output_name or "output"
        return with_unit(pattern.format(name), self.unit)

    def place(self, located: OutputIndex) -> tuple[np.ndarray, np.ndarray]:
        """Return which entries of another index belong here, and their positions."""
        if self.columns:
            entries = np.flatnonzero(located.series == self.index.series[self.rows[0]])
            return entries, self._coordinates(located.take(entries))
        found = self.index.take(self.rows).rows_of(located)
        return np.flatnonzero(found >= 0), found[None, found >= 0].astype(float)

    def thinned(self) -> Self:
        """Return the panel with no more points than can be told apart."""
        if not self.columns:
            return self
        most = _MOST_POINTS[len(self.columns)]
        levels = [np.unique(own, return_inverse=True) for own in self.positions]
        sizes = [len(own) for own, _ in levels]
        if not self.is_map or len(self.rows) <= most or math.prod(sizes) > 2 * len(self.rows):
            return replace(self, rows=self.rows[evenly(len(self.rows), most)])
        # A grid must stay one, or its picture would have holes.
        side = max(math.isqrt(most), most // min(sizes))
        is_kept = np.all([np.isin(at, evenly(len(own), side)) for own, at in levels], axis=0)
        return replace(self, rows=self.rows[is_kept])

    def _coordinates(self, index: OutputIndex) -> np.ndarray:
        columns = _columns(index)
        return np.array([as_positions(columns[name]) for name in self.columns])

    def label(self, ax: Axes, quantity: str = "", heading: str = "") -> None:
        """Name the panel and its axes. ``quantity`` is what is drawn upwards."""
        for side, scale in zip(("x", "y"), self.scales, strict=False):
            scale.apply(ax, side)
        if not self.is_map:
            ax.set_ylabel(wrapped(quantity, 32), **LITERAL)
        title(ax, "\n".join(filter(None, [heading, self.title])))

    def line(self, ax: Axes, values: np.ndarray, **style: Any) -> Any:
        """Draw a value for each row: joined along a curve, and otherwise as dots."""
        if not self.is_curve:
            marker = "osd^"[DASHES.index(style.get("linestyle", "-"))]
            style |= {"linestyle": "", "marker": marker, "markersize": 4}
        return ax.plot(self.positions[0], values, **style)[0]

    def shade(self, ax: Axes, values: np.ndarray, label: str = "", **style: Any) -> Any:
        """Draw a value for each row of a map as a colour."""
        x, y = self.positions
        (xs, columns), (ys, rows) = (np.unique(own, return_inverse=True) for own in (x, y))
        if len(xs) * len(ys) <= 2 * len(x):
            image = np.full((len(ys), len(xs)), np.nan)
            image[rows, columns] = values
            artist: Any = ax.pcolormesh(xs, ys, image, shading="nearest", rasterized=True, **style)
        else:
            artist = ax.scatter(x, y, c=values, s=np.clip(12000 / len(x), 4, 80), linewidths=0, **style)
        colour_bar(ax, artist, label)
        return artist


def panels_of(
    index: OutputIndex, units: Units, series: Series = None, sizes: np.ndarray | None = None
) -> list[Panel]:
    """Return a panel for each series, and one for all the single outputs unless their ``sizes`` or units differ."""
    codes, first_rows, counts = np.unique(index.series, return_index=True, return_counts=True)
    names = index.take(first_rows).series_labels()
    chosen = np.arange(len(codes))
    if series is not None:
        if not any(names):
            raise ValueError("These outputs are one series with no name, so leave series out.")
        chosen = find_distinct_names([series] if isinstance(series, str) else series, names, "series")
        if not len(chosen):
            raise ValueError(f"series is empty. Use some of {listed(names, most=50)}.")
    panels = [
        _series(index, np.flatnonzero(index.series == codes[at]), names[at], units)
        for at in chosen
        if counts[at] > 1
    ]
    if series is None and len(panels) > MOST_PANELS:
        warn(f"Only the first {MOST_PANELS} of {len(panels)} series are drawn. Choose others with series=.")
        panels = panels[:MOST_PANELS]
    singles = first_rows[chosen[counts[chosen] == 1]]
    if not len(singles):
        return panels
    together = _side_by_side(index, singles, units)
    is_unlike = sizes is not None and sizes[singles].max() > _ALIKE * sizes[singles].min()
    is_unlike |= len(set(units.of_outputs(index.take(singles)))) > 1
    return panels + (one_each(together) if is_unlike and len(singles) <= MOST_PANELS else [together])


def one_each(panel: Panel) -> list[Panel]:
    """Split single outputs into a panel each."""
    return [_side_by_side(panel.index, row, panel.units) for row in panel.rows[:, None]]


def _side_by_side(index: OutputIndex, rows: np.ndarray, units: Units, name: str = "") -> Panel:
    labels = index.take(rows).labels()
    if len(rows) == 1:
        return Panel(index, rows, "" if labels == ["0"] else labels[0], (), (Scale("", ticks=[""]),), units)
    return Panel(index, rows, name, (), (Scale("", ticks=labels),), units)


def _series(index: OutputIndex, rows: np.ndarray, name: str, units: Units) -> Panel:
    columns = {key: column[rows] for key, column in _columns(index).items() if column.dtype.kind != "U"}
    varying = {key: column for key, column in columns.items() if len(np.unique(column)) > 1}
    if len(varying) > 2:
        return _side_by_side(index, rows, units, name)
    scales = tuple(Scale.of_column(key, column, units) for key, column in varying.items())
    return Panel(index, rows[np.lexsort(list(varying.values()))], name, tuple(varying), scales, units)


def _columns(index: OutputIndex) -> dict[str, np.ndarray]:
    """Return the columns under their original names, which ``coords`` may have repaired."""
    record = index.to_record()
    return dict(zip(record["names"], record["columns"], strict=True))
