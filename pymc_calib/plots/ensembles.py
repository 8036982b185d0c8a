"""The design, and the runs against the data."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.data.aliases import Table
from pymc_calib.data.alignment import align
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.observations import Observations
from pymc_calib.data.units import with_unit
from pymc_calib.plots.canvas import (
    ACCENT,
    LITERAL,
    MAIN,
    MUTED,
    circles_on_map,
    colours,
    evenly,
    flowing_grid,
    legend,
    wrapped,
)
from pymc_calib.plots.measurements import UNNAMED, Measured, dodges, dot, legend_sample
from pymc_calib.plots.pairs import below_diagonal, bin_edges, legend_place, triangle
from pymc_calib.plots.panels import Panel, Series, panels_of
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, chosen, ensemble_of, output_sizes

_MOST_CURVES = 1000


def design(
    ensemble: Ensemble | xr.DataTree | Emulator,
    *,
    proposed: Table | None = None,
    inputs: Names = None,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw the runs' inputs in pairs, with a histogram of each, to show gaps and clumps.

    Parameters
    ----------
    ensemble : Ensemble, DataTree or Emulator
        The runs, or a result that holds them.
    proposed : DataFrame, optional
        Further points to mark, such as those from :func:`~pymc_calib.next_runs`.
    inputs
        Which inputs to draw; by default all.
    name
        Which ensemble, if the model had several.
    figure
        Where to draw; by default a new figure.

    Returns
    -------
    ndarray of Axes, shape (inputs, inputs)

    Raises
    ------
    TypeError
        If the first argument holds no runs.
    ValueError
        If an input is unknown, or there are over 20 to draw.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> pmc.plots.design(runs).shape
    (2, 2)
    """
    ensemble, _ = ensemble_of(ensemble, name, "design")
    space = ensemble.inputs
    names = chosen(inputs, space.names, "input")
    columns, scales = (
        [space.find(own) for own in names],
        [Scale.of_input(space, own, ensemble._units) for own in names],
    )
    old = space.to_values(ensemble.design)[:, columns].T
    new = old[:, :0] if proposed is None else space.to_values(proposed)[:, columns].T
    failed = ensemble._failed_values[:, columns].T
    axes = triangle(figure, [scale.padded() for scale in scales], "inputs")
    for at, scale in enumerate(scales):
        bins = bin_edges(scale, 10)
        # Rounding must not drop a run that lies on a bound.
        inside = [own[at].clip(bins[0], bins[-1]) for own in (old, new)]
        axes[at, at].hist(inside, bins, stacked=True, color=[MAIN, ACCENT], alpha=0.6, edgecolor="white")
        axes[at, at].margins(y=0.4)  # An even design would otherwise fill the panel.
    entries, size = {}, np.clip(1200 / ensemble.n_runs, 1, 14)
    for row, column in below_diagonal(len(names)):
        for label, points, style in (
            ("runs", old, {"color": MAIN, "s": size, "linewidths": 0}),
            *[("proposed", new, {"color": ACCENT, "s": 30, "marker": "x"})] * (proposed is not None),
            *[("failed", failed, {"edgecolors": "black", "facecolors": "none", "s": 2 * size})]
            * bool(failed.size),
        ):
            x, y = (scales[at].jittered(points[at], at) for at in (column, row))
            entries[label] = axes[row, column].scatter(x, y, **style)
    if proposed is not None or len(entries) > 1:
        entries = entries or {"runs": axes[0, 0].patches[0], "proposed": axes[0, 0].patches[-1]}
        legend(axes, entries, loc=legend_place(axes))
    return axes


def runs(
    ensemble: Ensemble | xr.DataTree | Emulator,
    observations: Observations | None = None,
    *,
    series: Series = None,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw the runs' outputs under the observations, to show whether the runs reach the data.

    A scalar output is drawn against each input. A map shows the runs' mean, with the data on the same colours.

    Parameters
    ----------
    ensemble : Ensemble, DataTree or Emulator
        The runs, or a result that holds them.
    observations
        By default those of the result, if it has any. Bars are one stated sd.
    series
        Which series or labelled outputs to draw; by default all.
    name, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, two-dimensional

    Raises
    ------
    TypeError
        If the first argument holds no runs.
    ValueError
        If a series is unknown, or the observations lie off the grid.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> axes = pmc.plots.runs(runs, observations)
    """
    ensemble, fit = ensemble_of(ensemble, name, "runs")
    aligned = fit.observed.aligned if fit and fit.observed else None
    aligned = aligned if observations is None else align(observations, ensemble.inputs, ensemble.output_space)
    units = ensemble._units if observations is None else ensemble._units.joined(observations._units)
    measured = None if aligned is None else Measured(ensemble.inputs, aligned, units)
    panels = panels_of(ensemble.index, units, series, output_sizes(ensemble))
    mark: dict[str, Any] = {} if any(panel.is_curve for panel in panels) else {"marker": ".", "linestyle": ""}
    entries = {"runs": Line2D([], [], color=MUTED, **mark)}
    if len(panels) == 1 and len(panels[0].rows) == 1:
        axes = _against_inputs(ensemble, panels[0], measured, figure)
        legend(axes, entries | ({UNNAMED: dot(MAIN)} if measured else {}))
        return axes
    axes = flowing_grid(figure, len(panels))
    for ax, panel in zip(axes.flat, panels, strict=False):
        (_mean_map if panel.is_map else _spaghetti)(ax, ensemble, panel, measured)
        panel.label(ax, panel.measure())
    if measured:
        palette = colours(len(measured.labels))
        entries |= {measured.labels[at]: dot(palette[at]) for at in legend_sample(measured.labels)}
    if not all(panel.is_map for panel in panels):
        legend(axes, entries)
    return axes


def _spaghetti(ax: Axes, ensemble: Ensemble, panel: Panel, measured: Measured | None) -> None:
    Scale("", is_log=ensemble.output_space.log[panel.rows].all()).apply(ax, "y")
    values = ensemble.outputs[np.ix_(evenly(ensemble.n_runs, _MOST_CURVES), panel.rows)]
    x, alpha = np.broadcast_to(panel.positions[0], values.shape), np.clip(40 / len(values), 0.08, 0.7)
    if panel.is_curve:
        ax.add_collection(
            LineCollection(list(np.stack([x, values], axis=-1)), colors=MUTED, lw=0.7, alpha=alpha)
        )
    else:
        ax.plot(panel.scales[0].jittered(x.ravel(), 0), values.ravel(), ".", color=MUTED, ms=3, alpha=alpha)
    if measured:
        entries, (x,) = panel.place(measured.aligned.index)
        count = len(measured.labels)
        for experiment, (colour, dodge) in enumerate(zip(colours(count), dodges(count), strict=True)):
            own = measured.aligned.experiment[entries] == experiment
            measured.draw(ax, entries[own], x[own] + (0 if panel.is_curve else dodge), colour)
    ax.autoscale_view()


def _mean_map(ax: Axes, ensemble: Ensemble, panel: Panel, measured: Measured | None) -> None:
    mean, observed, positions = (
        np.nanmean(ensemble.outputs[:, panel.rows], axis=0),
        np.empty(0),
        np.empty((2, 0)),
    )
    if measured:
        entries, positions = panel.place(measured.aligned.index)
        observed = measured.aligned.values[entries]
    both = np.append(mean, observed)
    norm = (LogNorm if ensemble.output_space.log[panel.rows].all() else Normalize)(both.min(), both.max())
    panel.shade(
        ax,
        mean,
        with_unit("mean of the runs", panel.unit) + ("; circles: observed" if len(observed) else ""),
        norm=norm,
    )
    ax.scatter(positions[0], positions[1], c=observed, norm=norm, **circles_on_map(len(observed)))


def _against_inputs(
    ensemble: Ensemble, panel: Panel, measured: Measured | None, figure: FigureBase | None
) -> np.ndarray:
    space = ensemble.inputs
    axes, design_values = flowing_grid(figure, len(space.names)), space.to_values(ensemble.design)
    for ax, name, x in zip(axes.flat, space.names, design_values.T, strict=False):
        scale = Scale.of_input(space, name, panel.units)
        Scale("", is_log=ensemble.output_space.log[panel.rows].all()).apply(ax, "y")
        ax.plot(scale.jittered(x, 0), ensemble.outputs[:, panel.rows[0]], ".", color=MUTED)
        scale.padded().apply(ax)
        if not measured:
            continue
        aligned = measured.aligned
        entries, _ = panel.place(aligned.index)
        if name in aligned.control_names:
            settings = measured.controls[aligned.experiment[entries], aligned.control_names.index(name)]
            measured.draw(ax, entries, settings, MAIN)
        else:
            ax.hlines(
                aligned.values[entries], 0, 1, MAIN, lw=0.8, alpha=0.6, transform=ax.get_yaxis_transform()
            )
    for ax in axes[:, 0]:
        ax.set_ylabel(wrapped(panel.measure(), 32), **LITERAL)
    return axes
