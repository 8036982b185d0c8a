"""Drawing one predicted quantity in one panel, with the data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize

from pymc_calib.plots.canvas import LITERAL, MAIN, colours, title, wrapped
from pymc_calib.plots.measurements import HOLLOW, UNNAMED, Measured, control_labels, dodges
from pymc_calib.plots.panels import Panel
from pymc_calib.plots.scales import Scale


@dataclass(frozen=True, eq=False)
class Quantity:
    """``band`` is (lower, median, upper) by experiment and output. ``less`` is subtracted from the data."""

    name: str
    band: np.ndarray
    less: np.ndarray
    is_difference: bool = False
    is_log: bool = False

    @property
    def label(self) -> str:
        return "difference" if self.is_difference else "output"

    def prepare(self, ax: Axes) -> None:
        Scale("", is_log=self.is_log).apply(ax, "y")
        if self.is_difference:
            ax.axhline(0, color="black", lw=0.6)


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
        return cls(measured, values, control_labels(space, aligned.control_names, values), position, False)

    def along_outputs(self, ax: Axes, panel: Panel, quantity: Quantity, shown: np.ndarray) -> None:
        """Draw the ``shown`` experiments, each in its own colour."""
        quantity.prepare(ax)
        entries, (x,) = panel.place(self.measured.aligned.index)
        offsets = dodges(len(shown)) * (not panel.is_curve)
        n_bars = 0 if panel.is_curve else len(panel.rows) * len(shown)
        for experiment, colour, offset in zip(shown, colours(len(shown)), offsets, strict=True):
            _band(ax, panel.positions[0] + offset, quantity.band[:, experiment], colour, n_bars)
            own = self.of_entry[entries] == experiment
            self.measured.draw(ax, entries[own], x[own] + offset, colour, quantity.less[entries[own]])
        panel.label(ax, quantity.label, quantity.name)

    def along_controls(self, ax: Axes, panel: Panel, quantity: Quantity) -> None:
        """Draw one output against the one control that varies, or else against the experiments."""
        quantity.prepare(ax)
        measured, values = self.measured, self.controls
        aligned, space = measured.aligned, measured.inputs
        entries, _ = panel.place(aligned.index)
        varying = np.flatnonzero(np.ptp(values, axis=0)) if values.shape[1] > 1 else range(values.shape[1])
        if len(varying) == 1 and len(np.unique(values, axis=0)) == len(values):
            at, rows = varying[0], aligned.experiment[entries]
            same = _same(space.values_to_unit(values[:1], aligned.control_names), aligned.unit_controls[rows])
            is_here = np.delete(same, at, axis=1).all(axis=1)
            x, observed_x = values[:, at], measured.controls[rows, at]
            scale = Scale.of_input(space, aligned.control_names[at]).covering([*x, *observed_x]).padded()
        else:
            x, observed_x = np.arange(len(values)), self.of_entry[entries]
            scale, is_here = Scale("experiment", ticks=self.labels), observed_x >= 0
        is_joined, order = not self.are_observed and not len(scale.ticks) and len(x) > 1, np.argsort(x)
        _band(ax, x[order], quantity.band[:, order, 0], MAIN, 0 if is_joined else len(x))
        measured.draw(ax, entries[is_here], observed_x[is_here], MAIN, quantity.less[entries[is_here]])
        scale.apply(ax)
        ax.set_ylabel(wrapped(panel.title or quantity.label, 32), **LITERAL)
        title(ax, quantity.name)

    def as_maps(self, axes: np.ndarray, panel: Panel, quantity: Quantity, experiment: int) -> None:
        """Draw the median with the data on the first of two axes, and the band's width on the second."""
        aligned, label = self.measured.aligned, self.labels[experiment]
        lower, median, upper = quantity.band[:, experiment]
        entries, positions = panel.place(aligned.index)
        own = self.of_entry[entries] == experiment
        observed = (aligned.values - quantity.less)[entries[own]]
        norm = CenteredNorm() if quantity.is_difference else LogNorm() if quantity.is_log else Normalize()
        norm.autoscale_None(np.append(median[~np.isnan(median)], observed))
        style = {"norm": norm, "cmap": "RdBu_r" if quantity.is_difference else "viridis"}
        panel.shade(axes[0], median, "median; circles: observed", **style)
        is_new = self.measured.is_held_out(entries[own])
        for chosen, marker in ((~is_new, "o"), (is_new, HOLLOW["marker"]))[: 1 + is_new.any()]:
            axes[0].scatter(
                *positions[:, own][:, chosen], c=observed[chosen], marker=marker, edgecolors="black", **style
            )
        panel.shade(axes[1], upper - lower, "width of the band", cmap="Purples", vmin=0)
        for ax in axes:
            panel.label(ax, heading=quantity.name if label == UNNAMED else f"{quantity.name}\n{label}")


def _same(unit: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.abs(unit - other) <= 1e-9


def _band(ax: Axes, x: np.ndarray, band: np.ndarray, colour: Any, n_bars: int) -> None:
    """Draw a ribbon, or separate bars if the axis holds ``n_bars`` of them."""
    is_known = ~np.isnan(band).any(axis=0)
    x, (lower, median, upper) = x[is_known], band[:, is_known]
    if n_bars:
        width = np.clip(120 / n_bars, 1.5, 12)
        ax.vlines(x, lower, upper, color=colour, alpha=0.35, lw=width)
        ax.plot(x, median, "_", color=colour, markersize=width)
    else:
        ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0)
        ax.plot(x, median, color=colour, lw=1.2)
