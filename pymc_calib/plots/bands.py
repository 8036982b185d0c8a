"""Drawing one predicted quantity in one panel, with the data."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize

from pymc_calib.data.units import with_unit
from pymc_calib.plots.canvas import LITERAL, MAIN, circles_on_map, colours, title, wrapped
from pymc_calib.plots.measurements import HOLLOW, UNNAMED, Measured, control_labels, control_texts, dodges
from pymc_calib.plots.panels import Panel
from pymc_calib.plots.quantities import Quantity
from pymc_calib.plots.scales import Scale

BAND_ALPHA, NOISE_ALPHA = 0.3, 0.13
SHARED = "0.4"  # The colour of what stands for several experiments.
MOST_TICKS = 20  # Experiments that can be named along an axis.
WIDEST_PANEL, _INCHES_PER_LETTER = 6.5, 0.075
_ROOM = 0.6  # The share of a category's width over which its replicates spread.


@dataclass(frozen=True, eq=False)
class Experiments:
    """Those that are predicted. ``of_entry`` is each observation's position among them, or -1."""

    measured: Measured
    controls: np.ndarray
    labels: list[str]
    of_entry: np.ndarray
    are_observed: bool

    @classmethod
    def at(cls, measured: Measured, controls: Any) -> Self:
        """Return an experiment for each row of ``controls``, or with None the observed ones."""
        aligned, space = measured.aligned, measured.inputs
        if controls is None:
            return cls(measured, measured.controls, measured.labels, aligned.experiment, are_observed=True)
        if not aligned.control_names:
            raise ValueError("These observations have no controls, so leave controls out.")
        values = space.to_values(controls, aligned.control_names)
        same = _same(space.values_to_unit(values, aligned.control_names), aligned.unit_controls[:, None]).all(
            -1
        )
        position = np.where(same.any(axis=1), same.argmax(axis=1), -1)[aligned.experiment]
        return cls(
            measured,
            values,
            control_labels(space, aligned.control_names, values, measured.units),
            position,
            False,
        )

    def merged(self) -> tuple[Self, np.ndarray]:
        """Return one experiment for each setting of the controls, in their order; and one that stands for each."""
        settings, first, setting_of = np.unique(self.controls, axis=0, return_index=True, return_inverse=True)
        names = self.measured.aligned.control_names
        labels = (
            control_labels(self.measured.inputs, names, settings, self.measured.units) if names else [UNNAMED]
        )
        labels = [self.labels[at] for at in first] if len(first) == len(self.labels) else labels
        return replace(self, controls=settings, labels=labels, of_entry=setting_of[self.of_entry]), first

    def along_outputs(self, ax: Axes, panel: Panel, quantity: Quantity, shown: np.ndarray) -> None:
        """Draw the ``shown`` experiments, each in its own colour."""
        quantity.prepare(ax)
        entries, (x,) = panel.place(self.measured.aligned.index)
        offsets, room = dodges(len(shown)) * (not panel.is_curve), _ROOM / len(shown) * (not panel.is_curve)
        n_bars = 0 if panel.is_curve else len(panel.rows) * len(shown)
        for experiment, colour, offset in zip(shown, colours(len(shown)), offsets, strict=True):
            own = self.of_entry[entries] == experiment
            # Bands that all lie about zero would mix their colours to brown.
            is_shared = len(shown) > 1 and panel.is_curve and quantity.is_difference
            bands = _Bands(ax, colour, n_bars, len(shown), SHARED if is_shared else None)
            bands.draw(
                panel.positions[0] + offset, quantity, np.s_[:, experiment], entries[own], x[own] + offset
            )
            self.measured.draw(ax, entries[own], x[own] + offset, colour, quantity.less[entries[own]], room)
        panel.label(ax, quantity.label(panel), quantity.name)

    @property
    def varying(self) -> np.ndarray:
        """The controls that differ among the experiments. A lone control always counts."""
        count = self.controls.shape[1]
        return np.flatnonzero(np.ptp(self.controls, axis=0)) if count > 1 else np.arange(count)

    @property
    def are_distinct(self) -> bool:
        return len(np.unique(self.controls, axis=0)) == len(self.controls)

    def along_controls(self, ax: Axes, panel: Panel, quantity: Quantity, simulated: np.ndarray) -> None:
        """Draw one output against the one control that varies, or else against the experiments.

        If those are too many to name, each is placed at the simulator's median, ``simulated``.
        """
        quantity.prepare(ax)
        measured, values = self.measured, self.controls
        aligned, space = measured.aligned, measured.inputs
        entries, _ = panel.place(aligned.index)
        is_here, is_joined = self.of_entry[entries] >= 0, False
        if len(self.varying) == 1 and self.are_distinct:
            at, rows = self.varying[0], aligned.experiment[entries]
            same = _same(space.values_to_unit(values[:1], aligned.control_names), aligned.unit_controls[rows])
            is_here = np.delete(same, at, axis=1).all(axis=1)
            x, observed_x = values[:, at], measured.controls[rows, at]
            scale = (
                Scale.of_input(space, aligned.control_names[at], measured.units)
                .covering([*x, *observed_x])
                .padded()
            )
            is_joined = not self.are_observed and not len(scale.ticks) and len(x) > 1
        elif len(values) > MOST_TICKS and len(self.varying):
            x, observed_x = simulated, simulated[self.of_entry[entries]]
            scale = Scale("the simulator's median", is_log=quantity.is_log, unit=panel.unit)
        else:
            x, observed_x = np.arange(len(values)), self.of_entry[entries]
            scale = Scale("experiment", ticks=[label.removeprefix("experiment ") for label in self.labels])
        order, entries, observed_x = np.argsort(x), entries[is_here], observed_x[is_here]
        bands = _Bands(ax, MAIN, 0 if is_joined else len(x))
        bands.draw(x[order], quantity, np.s_[:, order, 0], entries, observed_x)
        measured.draw(ax, entries, observed_x, MAIN, quantity.less[entries], _ROOM * bool(len(scale.ticks)))
        if len(scale.ticks) and len(self.varying) > 1 and self.are_distinct:
            self._tabulate(ax)
        else:
            scale.apply(ax)
        ax.set_ylabel(wrapped(quantity.label(panel), 32), **LITERAL)
        title(ax, quantity.name)

    def _table(self) -> tuple[list[str], list[tuple[str, ...]]]:
        """Return the names of the controls that vary, and each experiment's settings of them."""
        measured = self.measured
        names = [measured.aligned.control_names[at] for at in self.varying]
        columns = [
            control_texts(measured.inputs, name, self.controls[:, at])
            for name, at in zip(names, self.varying, strict=True)
        ]
        return [with_unit(name, measured.units.of(name)) for name in names], list(zip(*columns, strict=True))

    @property
    def table_width(self) -> float:
        """The inches that a panel needs for a table of the controls under it."""
        names, cells = self._table()
        longest = max(len(cell) for row in cells for cell in row)
        return _INCHES_PER_LETTER * (max(8, *map(len, names)) + len(cells) * (longest + 1.5))

    def _tabulate(self, ax: Axes) -> None:
        """Write the controls that vary under the axis, as a table with a row for each."""
        names, cells = self._table()
        style: dict[str, Any] = LITERAL | {"fontsize": "small"}
        if self.table_width > WIDEST_PANEL:
            ax.set_xticks(range(len(cells)), map(", ".join, cells), rotation=90, **style)
            ax.set_xlabel(wrapped(", ".join(names), 60), **LITERAL)
        else:
            ax.set_xticks(range(len(cells)), map("\n".join, cells), **style)
            corner: dict[str, Any] = {
                "xycoords": "axes fraction",
                "textcoords": "offset points",
                "ha": "right",
                "va": "top",
            }
            ax.annotate("\n".join(names), (0, 0), (-4, -7), **corner, **style)
        ax.set_xlim(-0.5, len(cells) - 0.5)

    def as_maps(
        self, axes: np.ndarray, panel: Panel, quantity: Quantity, experiment: int, is_last: bool
    ) -> None:
        """Draw the median with the data on the first of two axes, and the band's width on the second.

        Only the last quantity's width has the noise, which would hide the others' patterns.
        """
        aligned, label = self.measured.aligned, self.labels[experiment]
        lower, median, upper = quantity.band[:, experiment]
        entries, positions = panel.place(aligned.index)
        own = self.of_entry[entries] == experiment
        marks = np.column_stack([*positions[:, own], self.measured.is_held_out(entries[own])])
        marks, mark_of, counts = np.unique(marks, axis=0, return_inverse=True, return_counts=True)
        observed = np.bincount(mark_of, (aligned.values - quantity.less)[entries[own]]) / counts
        norm = CenteredNorm() if quantity.is_difference else LogNorm() if quantity.is_log else Normalize()
        norm.autoscale_None(np.append(median[~np.isnan(median)], observed))
        style = {"norm": norm, "cmap": "RdBu_r" if quantity.is_difference else "viridis"}
        circles = "mean observed" if counts.max(initial=0) > 1 else "observed"
        panel.shade(axes[0], median, f"{with_unit('median', panel.unit)}; circles: {circles}", **style)
        style |= circles_on_map(len(marks))
        for is_new in np.unique(marks[:, 2]):
            chosen = marks[:, 2] == is_new
            marker = HOLLOW["marker"] if is_new else "o"
            axes[0].scatter(*marks[chosen, :2].T, c=observed[chosen], marker=marker, **style)
        if is_last and quantity.noisy is not None:
            widths = np.ptp(quantity.noisy[:, experiment], axis=0)
            panel.shade(
                axes[1], widths, with_unit("width of the band, with noise", panel.unit), cmap="Purples"
            )
        else:
            panel.shade(
                axes[1], upper - lower, with_unit("width of the band", panel.unit), cmap="Purples", vmin=0
            )
        for ax in axes:
            panel.label(ax, heading=quantity.name if label == UNNAMED else f"{quantity.name}\n{label}")


def _same(unit: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.abs(unit - other) <= 1e-9


@dataclass(frozen=True)
class _Bands:
    """Ribbons, or separate bars if the axis holds ``n_bars`` of them. Several experiments' may overlap."""

    ax: Axes
    colour: Any
    n_bars: int
    n_overlapping: int = 1
    noise_colour: Any = None

    def draw(
        self, x: np.ndarray, quantity: Quantity, at: Any, entries: np.ndarray, observed_x: np.ndarray
    ) -> None:
        """Draw the part ``at`` of a quantity. The ``entries`` that go with it lie at ``observed_x``."""
        is_known = ~np.isnan(band := quantity.band[at]).any(axis=0)
        self._fill(x, band[::2], self.colour, BAND_ALPHA, self.n_bars)
        style = (
            {"marker": "_", "markersize": self._width(self.n_bars), "ls": ""} if self.n_bars else {"lw": 1.2}
        )
        self.ax.plot(x[is_known], band[1, is_known], color=self.colour, **style)
        pale = self.noise_colour or self.colour
        if quantity.noisy is not None:
            self._fill(x, quantity.noisy[at], pale, NOISE_ALPHA, self.n_bars)
        elif quantity.noisy_at_data is not None:
            is_fitted = entries < quantity.noisy_at_data.shape[1]  # Any that were held out come last.
            places, first = np.unique(observed_x[is_fitted], return_index=True)
            ends = quantity.noisy_at_data[:, entries[is_fitted][first]]
            self._fill(places, ends, pale, NOISE_ALPHA, self.n_bars or int(len(places) == 1))

    def _fill(self, x: np.ndarray, ends: np.ndarray, colour: Any, alpha: float, n_bars: int) -> None:
        is_known = ~np.isnan(ends).any(axis=0)
        if n_bars:
            style: dict[str, Any] = {"alpha": 1.3 * alpha, "lw": self._width(n_bars), "zorder": 1}
            self.ax.vlines(x[is_known], *ends[:, is_known], color=colour, **style)
        else:
            alpha /= self.n_overlapping**0.4
            self.ax.fill_between(x[is_known], *ends[:, is_known], color=colour, alpha=alpha, linewidth=0)

    @staticmethod
    def _width(n_bars: int) -> float:
        return float(np.clip(160 / n_bars, 1.5, 16))
