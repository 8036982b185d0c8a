"""Sobol indices and main effects."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import FigureBase

from pymc_calib.data.units import Units, with_unit
from pymc_calib.plots.canvas import (
    LITERAL,
    MAIN,
    colour_bar,
    distinct_styles,
    flowing_grid,
    grid,
    legend,
    title,
    wrapped,
)
from pymc_calib.plots.panels import MOST_PANELS, Panel, Series
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, checked_analysis, chosen, panels_in

_MOST_MAPS = 4
_LONG_NAME = 28


def sensitivity(result: xr.Dataset, *, series: Series = None, figure: FigureBase | None = None) -> np.ndarray:
    """Draw the Sobol indices with 90% intervals, the pairs' interactions, and the total indices along the outputs.

    For two coordinates, there is a map for each of the four inputs that matter most. Where the inputs are dependent,
    Shapley effects are drawn in place of all these.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.sensitivity`.
    series, figure
        As in :func:`runs`.

    Returns
    -------
    ndarray of Axes, two-dimensional

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.sensitivity` returns.
    ValueError
        If it lacks a variable or a dimension, or a series is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> axes = pmc.plots.sensitivity(pmc.sensitivity(emulator, draws=2, n_points=256, random_seed=0))
    """
    needed = ["first_order", "total", "pairwise", "total_by_output"]
    result = checked_analysis(result, "sensitivity", "sensitivity", needed)
    names = result["input"].values.tolist()
    panels = panels_in(result, series) if result.sizes["output"] > 1 else []
    key, label, n_pooled = (
        ("shapley", "Shapley effect", 1) if "shapley" in result else ("total", "total index", 2)
    )
    leading = np.argsort(-result[key].mean("draw").to_numpy())[:_MOST_MAPS]
    count = n_pooled + sum(len(leading) if panel.is_map else 1 for panel in panels)
    is_long = max(map(len, names)) > _LONG_NAME
    size = 5.6 if is_long else 4.2, max(3.2, (0.7 if is_long else 0.3) * len(names))
    axes = grid(figure, 1, count, size) if count <= 3 else grid(figure, -(-count // 2), 2, size)
    _bars(axes[0, 0], result, names)
    if n_pooled == 2:
        _interactions(axes[0, 1], result, names)
    free, by_output, entries = (
        iter(axes.flat[n_pooled:]),
        result[f"{key}_by_output"].to_numpy().mean(axis=0),
        {},
    )
    for panel in panels:
        if panel.is_map:
            for at, ax in zip(leading, free, strict=False):
                panel.shade(ax, by_output[at, panel.rows], label, vmin=0, vmax=1)
                panel.label(ax, heading=names[at])
            continue
        ax = next(free)
        for name, values, style in zip(names, by_output, distinct_styles(len(names)), strict=True):
            entries[name] = panel.line(ax, values[panel.rows], **style)
        panel.label(ax, label)
    for ax in free:
        ax.set_visible(False)
    if entries:
        legend(axes, entries)
    return axes


def _bars(ax: Axes, result: xr.Dataset, names: list[str]) -> None:
    bars = [("first_order", "first order", -0.2, 0.9), ("total", "total", 0.2, 0.4)]
    for key, label, offset, alpha in (
        [("shapley", "Shapley effect", 0.0, 0.9)] if "shapley" in result else bars
    ):
        draws, y = result[key].to_numpy(), np.arange(len(names)) + offset
        ax.barh(y, draws.mean(axis=0), 0.4, color=MAIN, alpha=alpha, label=label)
        ax.hlines(y, *np.quantile(draws, [0.05, 0.95], axis=0), color="black", lw=1)
    Scale("", ticks=names).apply(ax, "y")
    ax.invert_yaxis()
    ax.set_xlabel("share of the variance")
    ax.legend(fontsize="small", frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def _interactions(ax: Axes, result: xr.Dataset, names: list[str]) -> None:
    if len(names) == 1:
        ax.set_visible(False)
        return
    shares = result["pairwise"].sel(other_input=names).to_numpy().mean(axis=0)
    # The floor keeps the error of integration from looking like an interaction.
    colour_bar(
        ax,
        ax.pcolormesh(
            *[np.arange(len(names))] * 2, shares, cmap="Blues", vmin=0, vmax=max(np.nanmax(shares), 0.01)
        ),
        "share of the variance",
    )
    if max(map(len, names)) > _LONG_NAME:
        # Slanted labels of several lines would overprint each other.
        Scale("", ticks=range(1, len(names) + 1)).apply(ax, "x")
        Scale("", ticks=[f"{name} ({number})" for number, name in enumerate(names, 1)]).apply(ax, "y")
    else:
        for side in ("x", "y"):
            Scale("", ticks=names).apply(ax, side)
    ax.invert_yaxis()
    title(ax, "interactions of pairs")


def main_effects(
    result: xr.Dataset, *, inputs: Names = None, series: Series = None, figure: FigureBase | None = None
) -> np.ndarray:
    """Draw how the mean output changes as each input crosses its range, averaged over the other inputs.

    A single output is drawn against the input, with bands of two sd. Several are drawn less their mean: a curve
    for each value of the input, or on a map the range that the input spans.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.sensitivity`.
    inputs
        Which inputs to draw; by default all but groups and fixed ones.
    series, figure
        As in :func:`runs`.

    Returns
    -------
    ndarray of Axes, two-dimensional
        A panel for each series and input. Those of one series have one scale.

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.sensitivity` returns.
    ValueError
        If it lacks a variable or a dimension, or an input or series is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> axes = pmc.plots.main_effects(pmc.sensitivity(emulator, draws=2, n_points=256, random_seed=0))
    """
    needed = ["main_effect", "main_effect_sd", "value", "category", "log"]
    result = checked_analysis(result, "main_effects", "sensitivity", needed)
    varies = result["value"].max("level") > result["value"].min("level")
    if not varies.any():
        raise ValueError("Groups and fixed inputs have no main effect. Call sensitivity without groups=.")
    names = chosen(inputs, result["input"].values[varies].tolist(), "input")
    sizes = np.nanmax(np.abs(result["main_effect"].to_numpy()), axis=(0, 1))
    panels = [panel.thinned() for panel in panels_in(result, series, sizes)]
    axes = (
        flowing_grid(figure, len(names))
        if len(panels) == 1
        else grid(figure, len(panels), len(names), (3.3, 2.7))
    )
    entries: dict[str, Any] = {}
    for panel, own_axes in zip(panels, axes.reshape(len(panels), -1), strict=True):
        effects = result[["main_effect", "main_effect_sd"]].isel(output=panel.rows)
        widest = float((effects["main_effect"].max("level") - effects["main_effect"].min("level")).max())
        for name, ax in zip(names, own_axes, strict=False):
            effect = effects.sel(input=name)
            effect = effect.isel(level=np.isfinite(effect["value"].to_numpy()))
            if panel.is_map:
                panel.shade(
                    ax,
                    np.ptp(effect["main_effect"].to_numpy(), axis=0),
                    with_unit("range", panel.unit),
                    vmin=0,
                    vmax=widest,
                )
                panel.label(ax, heading=name)
                continue
            if ax is not own_axes[0]:
                ax.sharey(own_axes[0])
            if panel.is_curve or len(panel.rows) > MOST_PANELS:
                _by_level(ax, panel, effect, _scale(name, effect, panel.units))
            else:
                entries |= _by_output(ax, panel, effect, _scale(name, effect, panel.units))
    if entries:
        legend(axes, entries)
    return axes


def _scale(name: str, effect: xr.Dataset, units: Units) -> Scale:
    labels, values = effect["category"].values.tolist(), effect["value"].to_numpy()
    if any(labels):
        return Scale(name, ticks=labels)
    return Scale(name, is_log=bool(effect["log"]), limits=(values[0], values[-1]), unit=units.of(name))


def _by_level(ax: Axes, panel: Panel, effect: xr.Dataset, scale: Scale) -> None:
    curves = effect["main_effect"].to_numpy()
    curves = curves - curves.mean(axis=0)
    if scale.limits is None:
        styles = distinct_styles(len(curves))
        lines = [panel.line(ax, curve, **style) for curve, style in zip(curves, styles, strict=True)]
        for text in ax.legend(lines, scale.ticks, fontsize="small").get_texts():
            text.set(**LITERAL)
    else:
        shades = ScalarMappable((LogNorm if scale.is_log else Normalize)(*scale.limits), "coolwarm")
        for curve, value in zip(curves, effect["value"].to_numpy(), strict=True):
            panel.line(ax, curve, color=shades.to_rgba(value), linewidth=1)
        colour_bar(ax, shades)
    panel.label(ax, panel.measure("change in {}"), with_unit(scale.label, scale.unit))


def _by_output(ax: Axes, panel: Panel, effect: xr.Dataset, scale: Scale) -> dict[str, Any]:
    x, curves, sd = (effect[name].to_numpy().T for name in ("value", "main_effect", "main_effect_sd"))
    is_alone = len(curves) == 1
    lines: list[Any] = []
    for curve, width, style in zip(curves, 2 * sd, distinct_styles(len(curves)), strict=True):
        y = curve if is_alone else curve - curve.mean()
        if len(scale.ticks):
            lines.append(ax.errorbar(x, y, width, marker="o", markersize=4, **style))
        else:
            lines += ax.plot(x, y, **style)
            ax.fill_between(x, y - width, y + width, color=style["color"], alpha=0.2, linewidth=0)
    scale.apply(ax)
    ax.set_ylabel(wrapped(panel.measure("{}" if is_alone else "change in {}"), 32), **LITERAL)
    return {} if is_alone else dict(zip(panel.scales[0].ticks, lines, strict=True))
