"""How well the emulator predicts runs that it has not seen."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from scipy.special import ndtri

from pymc_calib.data.units import with_unit
from pymc_calib.plots.canvas import MAIN, MUTED, evenly, grid, legend, title
from pymc_calib.plots.panels import Panel, Series
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import checked_analysis, panels_in

_MOST_DOTS = 5000
_ERRORS: dict[str, tuple[str, dict[str, Any]]] = {
    "rmse": ("error", {"color": "black", "zorder": 3, "linewidth": 1}),
    "gp_rmse": ("from too few runs", {"color": "C0", "linestyle": "--"}),
    "basis_rmse": ("from too few components", {"color": "C1", "linestyle": ":"}),
}


def validation(result: xr.Dataset, *, series: Series = None, figure: FigureBase | None = None) -> np.ndarray:
    """Draw emulated against simulated outputs, the standardised errors, and each output's error and coverage.

    Honest uncertainty puts the standardised errors on the diagonal, and the coverage on the dashed line.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.validate`.
    series, figure
        As in :func:`runs`.

    Returns
    -------
    ndarray of Axes, shape (1 + series, 2)
        The first row pools the outputs. A scalar output has no other.

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.validate` returns.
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
    >>> pmc.plots.validation(pmc.validate(emulator)).shape
    (2, 2)
    """
    result = checked_analysis(
        result, "validation", "validate", ["simulator", "standardised", "coverage", *_ERRORS]
    )
    runs = result["simulator"].to_pandas()
    spread = np.array(runs.std(ddof=0))
    unit = spread.copy()
    panels = panels_in(result, series, runs.abs().max().to_numpy())
    rows = np.concatenate([panel.rows for panel in panels])
    axes = grid(figure, 1 + len(panels) * (len(rows) > 1), 2)
    # Over its own spread, the rounding error of a nearly constant output would dwarf all the rest.
    if "varies" in result and result["varies"][rows].any():
        rows = rows[result["varies"].to_numpy()[rows]]
        # So would an error that no one could see, where a curve dies away.
        for panel in panels:
            if not result["varies"][panel.rows].all():
                own = spread[panel.rows]
                unit[panel.rows] = np.maximum(own, 1e-2 * own.max())
                spread[panel.rows] = np.where(own > 1e-6 * own.max(), own, 0)
    _parity(axes[0, 0], result.isel(output=rows), runs.mean().to_numpy()[rows], unit[rows])
    _quantiles(axes[0, 1], result.isel(output=rows))
    entries: dict[str, Any] = {}
    for (left, right), panel in zip(axes[1:], panels, strict=False):
        entries |= _errors(left, panel, result, spread)
        _coverage(right, panel, result)
    if entries:
        legend(axes, entries)
    return axes


def _parity(ax: Axes, result: xr.Dataset, centre: np.ndarray, spread: np.ndarray) -> None:
    simulated, emulated, sd = (result[name].to_numpy() for name in ("simulator", "mean", "sd"))
    if len(centre) == 1:
        ax.errorbar(simulated[:, 0], emulated[:, 0], sd[:, 0], fmt=".", color=MAIN, elinewidth=0.7)
        text = str(result["output_units"].item()) if "output_units" in result else ""
        Scale("simulated", unit=text).apply(ax, "x")
        Scale("emulated, ± 1 sd", unit=text).apply(ax, "y")
    else:
        # In their own units, the differences between outputs would make any emulator look good.
        unit, kept = np.where(spread > 0, spread, 1), evenly(simulated.size, _MOST_DOTS)
        x, y = (((values - centre) / unit).ravel()[kept] for values in (simulated, emulated))
        ax.plot(x, y, ".", color=MAIN, markersize=3, alpha=0.5)
        ax.set(xlabel="simulated, standardised", ylabel="emulated, standardised")
    _diagonal(ax)
    title(ax, f"{result.attrs['method']} predictions")


def _quantiles(ax: Axes, result: xr.Dataset) -> None:
    errors = result["standardised"].to_numpy()
    errors = np.sort(errors[np.isfinite(errors)])
    kept = evenly(len(errors), _MOST_DOTS)
    ax.plot(ndtri((kept + 0.5) / len(errors)), errors[kept], ".", color=MAIN, markersize=3)
    _diagonal(ax)
    ax.set(xlabel="normal quantile", ylabel="standardised error")
    probability = result.attrs["probability"]
    title(
        ax,
        f"{100 * probability:g}% intervals cover {np.mean(np.abs(errors) <= ndtri(0.5 + probability / 2)):.0%}",
    )


def _diagonal(ax: Axes) -> None:
    ax.plot(ax.dataLim.intervalx.copy(), ax.dataLim.intervalx.copy(), color="black", lw=0.8)


def _errors(ax: Axes, panel: Panel, result: xr.Dataset, spread: np.ndarray) -> dict[str, Any]:
    if panel.is_map:
        panel.shade(ax, result["rmse"].to_numpy()[panel.rows], with_unit("RMS error", panel.unit))
        panel.label(ax)
        return {}
    # Errors of rounding would stretch the log axis by ten decades.
    floor = 1e-9 * spread[panel.rows]
    lines = {"spread of the runs": (spread, {"color": MUTED})}
    lines |= {label: (result[name].to_numpy(), style) for name, (label, style) in _ERRORS.items()}
    entries = {}
    for label, (values, style) in lines.items():
        is_real = (values[panel.rows] > floor) & (floor > 0)
        entries[label] = panel.line(ax, np.where(is_real, values[panel.rows], np.nan), **style)
    Scale("", is_log=bool((floor > 0).any())).apply(ax, "y")
    panel.label(ax, with_unit("RMS", panel.unit))
    return entries


def _coverage(ax: Axes, panel: Panel, result: xr.Dataset) -> None:
    coverage = result["coverage"].to_numpy()[panel.rows]
    lowest = np.nanmin([*coverage, result.attrs["probability"] / 2])
    if panel.is_map:
        panel.shade(ax, coverage, "coverage", vmin=lowest, vmax=1)
    else:
        panel.line(ax, coverage, color="black")
        ax.axhline(result.attrs["probability"], color=MUTED, linestyle="--")
        ax.set_ylim(lowest - 0.03, 1.03)
    panel.label(ax, "coverage")
