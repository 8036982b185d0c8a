"""How well a calibration recovers the inputs of runs that it has not seen."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from pymc_calib.data.units import Units, with_unit
from pymc_calib.plots.canvas import ACCENT, MAIN, MUTED, flowing_grid, title
from pymc_calib.plots.sources import Names, checked_analysis, chosen

# If the largest true value is this many times their median, a linear axis heaps most of them at its end.
_CROWDED = 20


def closure(result: xr.Dataset, *, inputs: Names = None, figure: FigureBase | None = None) -> np.ndarray:
    """Draw the coverage of intervals of every probability, and each input's intervals against its true values.

    An honest calibration keeps the first curve in its grey band, where chance would leave it nine times in ten. In the
    other panels, an interval that misses the diagonal is red. One as tall as its panel says nothing of the input.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.closure_test`.
    inputs
        The inputs to draw; by default all.
    figure
        As in :func:`runs`.

    Returns
    -------
    ndarray of Axes, two-dimensional

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.closure_test` returns.
    ValueError
        If it lacks a variable or a dimension, or an input is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design, x = pmc.latin_hypercube({"a": (0, 1)}, 12, random_seed=0), np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], x), index=x)
    >>> model = pmc.calibration_model(runs, pmc.Observations(0.4 * x, index=x, sd=0.05))
    >>> idata = pmc.sample(model, draws=200, tune=50, chains=1, random_seed=0, progressbar=False)
    >>> pmc.plots.closure(pmc.closure_test(idata, 4, random_seed=0, progressbar=False)).shape
    (1, 2)
    """
    needed = ["truth", "mean", "lower", "upper", "rank", "covered", "log"]
    result = checked_analysis(result, "closure", "closure_test", needed)
    result = result.sel(input=chosen(inputs, result["input"].values.tolist(), "input"))
    axes = flowing_grid(figure, 1 + result.sizes["input"])
    _coverage(axes.flat[0], result)
    units = Units.read_from(result)
    for ax, name in zip(axes.flat[1:], result["input"].values.tolist(), strict=False):
        _intervals(ax, result.sel(input=name))
        count = int(result["covered"].sel(input=name).sum())
        title(ax, f"{with_unit(name, units.of(name))}\ncovered in {count} of {result.sizes['run']}")
    return axes


def _coverage(ax: Axes, result: xr.Dataset) -> None:
    from scipy.stats import binom

    levels, needed = np.linspace(0, 1, 101), np.abs(2 * result["rank"].to_numpy().ravel() - 1)
    low, high = binom.interval(0.9, len(needed), levels)
    ax.fill_between(levels, low / len(needed), high / len(needed), color=MUTED, alpha=0.35, lw=0)
    ax.plot([0, 1], [0, 1], color="black", lw=0.8)
    ax.plot(levels[:-1], (needed <= levels[:-1, None]).mean(axis=1), color=MAIN)
    ax.set(xlabel="probability of the interval", ylabel="share covered", xlim=(0, 1), ylim=(0, 1.02))
    title(ax, f"{100 * result.attrs['probability']:g}% intervals cover {float(result['covered'].mean()):.0%}")


def _intervals(ax: Axes, own: xr.Dataset) -> None:
    colours = np.where(own["covered"], MAIN, ACCENT).tolist()
    ax.vlines(own["truth"], own["lower"], own["upper"], colors=colours, lw=1, alpha=0.7)
    ax.scatter(own["truth"], own["mean"], s=9, c=colours, zorder=3)
    ends = [float(own["truth"].min()), float(own["truth"].max())]
    ax.plot(ends, ends, color="black", lw=0.8)
    is_crowded = min(ends[0], float(own["lower"].min())) > 0 and _CROWDED * own["truth"].median() < ends[1]
    scale = "log" if own["log"] or is_crowded else "linear"
    ax.set(xlabel="true", ylabel="inferred", xscale=scale, yscale=scale)
    if scale == "linear":
        ax.locator_params(nbins=4)
