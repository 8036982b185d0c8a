"""How an input or a coordinate is laid along an axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.units import Units, with_unit
from pymc_calib.plots.canvas import LITERAL, wrapped

_MOST_LINES_OF_LABELS = 36


@dataclass(frozen=True)
class Scale:
    """An axis with a label. With ``ticks`` it is categorical, and they lie at 0, 1, 2 and so on."""

    label: str
    is_log: bool = False
    is_date: bool = False
    ticks: Sequence[Any] = ()
    limits: tuple[float, float] | None = None
    unit: str = ""

    @classmethod
    def of_input(cls, space: InputSpace, name: str, units: Units) -> Self:
        if name in space.categories:
            return cls(name, ticks=space.categories[name])
        return cls(
            name, is_log=bool(space.log[space.find(name)]), limits=space.bounds[name], unit=units.of(name)
        )

    @classmethod
    def of_column(cls, name: str, column: np.ndarray, units: Units) -> Self:
        if column.dtype.kind in "mM":
            return cls(name, is_date=True) if column.dtype.kind == "M" else cls(f"{name} (days)")
        return cls(name, is_log=_is_log_spaced(np.unique(column)), unit=units.of(name))

    def straightened(self, values: Any) -> np.ndarray:
        """Return values in units in which the axis is linear."""
        return np.log(values) if self.is_log else np.asarray(values, dtype=float)

    def unstraightened(self, values: Any) -> np.ndarray:
        return np.exp(values) if self.is_log else np.asarray(values)

    def spaced(self, count: int) -> np.ndarray:
        """Return values spread evenly along the axis, from one limit to the other."""
        lower, upper = self.straightened(self.limits)
        return self.unstraightened(np.linspace(lower, upper, count))

    def covering(self, values: Any) -> Self:
        """Return the scale with limits that reach to ``values`` too."""
        if self.limits is None:
            return self
        both = np.append(self.limits, values)
        return replace(self, limits=(both.min(), both.max()))

    def padded(self, share: float = 0.04) -> Self:
        if self.limits is None:
            return self
        lower, upper = self.straightened(self.limits)
        margin = share * (upper - lower)
        return replace(self, limits=tuple(self.unstraightened([lower - margin, upper + margin])))

    def jittered(self, values: np.ndarray, seed: int) -> np.ndarray:
        """Spread the points of each category, which would otherwise hide each other."""
        return (
            values + np.random.default_rng(seed).uniform(-0.2, 0.2, len(values))
            if len(self.ticks)
            else values
        )

    def apply(self, ax: Axes, side: str = "x", *, compact: bool = False) -> None:
        """Set up the "x" or "y" side of ``ax``. ``compact`` suits the small panels of a grid of pairs."""
        axis = ax.xaxis if side == "x" else ax.yaxis
        size: dict[str, Any] = {"fontsize": "small"} if compact else {}
        axis.set_label_text(
            wrapped(with_unit(self.label, self.unit), 20 if compact else 36), **LITERAL, **size
        )
        if compact:
            axis.set_tick_params(labelsize="small")
        if len(self.ticks):
            self._label_ticks(ax, side, compact)
            return
        if self.is_log:
            ax.set(**{f"{side}scale": "log"})
            axis.set(major_formatter=_PlainLog(), minor_formatter=_PlainLog(labelOnlyBase=False))
        if self.limits is not None:
            ax.set(**{f"{side}lim": self.limits})
        if self.is_date:
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        elif self.limits is not None:
            self._number_ticks(ax, side, compact, self.limits)

    def _label_ticks(self, ax: Axes, side: str, compact: bool) -> None:
        labels = [wrapped(tick, 28) for tick in self.ticks]
        n_lines = sum(label.count("\n") + 1 for label in labels)
        step = math.ceil(n_lines / _MOST_LINES_OF_LABELS) if side == "x" else 1
        positions, labels = range(0, len(labels), step), labels[::step]
        style = dict(LITERAL)
        if side == "x" and len(labels) * max(map(len, labels)) > (10 if compact else 32):
            style |= {"rotation": 45 if len(labels) <= 12 else 90, "ha": "right", "rotation_mode": "anchor"}
            style |= {"fontsize": "small", "va": "center" if len(labels) > 12 else "top"}
        (ax.xaxis if side == "x" else ax.yaxis).set_ticks(positions, labels, **style)
        ax.set(**{f"{side}lim": (-0.5, len(self.ticks) - 0.5)})

    def _number_ticks(self, ax: Axes, side: str, compact: bool, limits: tuple[float, float]) -> None:
        """Write each tick in full: a shared offset or exponent is lost or overprinted in a grid."""
        axis = ax.xaxis if side == "x" else ax.yaxis
        axis.set_minor_formatter(ticker.NullFormatter())
        if self.is_log and limits[1] / limits[0] > 100:
            axis.set_major_locator(ticker.LogLocator(numticks=5))
        elif self.is_log and limits[1] / limits[0] > 10:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 3), numticks=10))
        else:
            axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=3))
        rounding = 0 if self.is_log else 1e-9 * (limits[1] - limits[0])
        axis.set_major_formatter(lambda value, _: _number(value if abs(value) > rounding else 0.0))
        if compact and side == "x":
            axis.set_tick_params(labelrotation=45)


class _PlainLog(ticker.LogFormatter):
    """Labels the ticks that Matplotlib would, but as 60 and not as 6 × 10¹."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and _number(x)


def as_positions(column: np.ndarray) -> np.ndarray:
    """Return numbers, dates or durations as Matplotlib's numbers."""
    if column.dtype.kind == "M":
        return dates.date2num(column)
    return column / np.timedelta64(1, "D") if column.dtype.kind == "m" else column.astype(float)


def _number(value: float) -> str:
    if value == 0 or 1e-4 <= abs(value) < 1e5:
        return f"{value:.10g}"
    return np.format_float_scientific(float(f"{value:.10g}"), trim="-", exp_digits=1).replace("+", "")


def _is_log_spaced(values: np.ndarray) -> bool:
    """Whether sorted values span a decade, and are more evenly spaced in their logarithms."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 10 * values[0]:
        return False
    linear, log = np.diff(values), np.diff(np.log(values))
    return bool(log.std() / log.mean() < 0.7 * linear.std() / linear.mean())
