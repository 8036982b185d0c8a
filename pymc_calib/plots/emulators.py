"""The emulator's basis, and how strongly each input acts on each component."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.forward.model import ForwardModel
from pymc_calib.plots.canvas import MAIN, colours, flowing_grid, legend, title
from pymc_calib.plots.panels import Series, panels_of
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import fit_of

_MOST_VECTORS = 5
_MOST_MAPS = 3
_ROUNDING = 1e-12
_RHO_TICKS = (0, 0.5, 0.9, 0.99, 1)
# The axis of ρ is logarithmic in its distance from this, so that 0.9 and 0.99 are told apart.
_POLE = 1.003


def basis(
    idata: xr.DataTree | Emulator,
    *,
    series: Series = None,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw the shapes of the leading basis vectors, and the share of the runs' variance that the basis leaves out.

    Each vector is standardised and scaled to a largest entry of 1. Up to five are drawn, or three as maps.

    Parameters
    ----------
    idata : DataTree or Emulator
        Of an emulator or calibration model.
    series, name, figure
        As in :func:`runs`.

    Returns
    -------
    ndarray of Axes, two-dimensional

    Raises
    ------
    TypeError
        If the first argument is neither a result nor an :class:`~pymc_calib.Emulator`.
    ValueError
        If the name or a series is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> axes = pmc.plots.basis(emulator)
    """
    forward = (fit := fit_of(idata, name, "basis")).forward
    vectors = forward.basis[:, : min(forward.n_components, _MOST_VECTORS)]
    shapes = (vectors / np.abs(vectors).max(axis=0)).T
    labels, panels = _component_labels(forward), panels_of(forward.outputs.index, fit.units, series)
    axes = flowing_grid(figure, 1 + sum(len(shapes[:_MOST_MAPS]) if panel.is_map else 1 for panel in panels))
    free, entries = iter(axes.flat), {}
    for panel in panels:
        if panel.is_map:
            for shape, label, ax in zip(shapes[:_MOST_MAPS], labels, free, strict=False):
                panel.shade(ax, shape[panel.rows], cmap="RdBu_r", vmin=-1, vmax=1)
                panel.label(ax, heading=label)
            continue
        ax = next(free)
        ax.axhline(0, color="black", lw=0.5)
        for rank, (shape, colour) in enumerate(zip(shapes, colours(len(shapes)), strict=True)):
            entries[labels[rank]] = panel.line(ax, shape[panel.rows], color=colour, zorder=3 - rank / 10)
        panel.label(ax, "basis vector")
    _left_out(next(free), 1 - np.cumsum([0, *forward.variance_shares()]))
    if entries:
        legend(axes, entries)
    return axes


def _left_out(ax: Axes, shares: np.ndarray) -> None:
    # A complete basis leaves out only rounding error, which has no place on a log axis.
    ax.plot(np.where(shares > _ROUNDING, shares, np.nan), "o-", color="black")
    Scale("share of variance left out", is_log=True).apply(ax, "y")
    ax.set(xlabel="components kept", xlim=(-0.5, len(shares) - 0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if shares[-1] <= _ROUNDING:
        title(ax, f"nothing is left out with {len(shares) - 1}")


def rho(
    idata: xr.DataTree | Emulator, *, name: str | None = None, figure: FigureBase | None = None
) -> np.ndarray:
    """Draw each input's ρ in each component: the median, with 50% and 90% intervals.

    ρ = exp(-β / 4) is, for the squared exponential kernel, the correlation between runs half the input's range apart.
    Near 1 the component is flat or nearly linear in that input; near 0 it varies quickly. The axis is stretched
    near 1. Where several processes are averaged, this shows the one with most weight, in its warped inputs. Fixed
    hyperparameters have no intervals.

    Parameters
    ----------
    idata : DataTree or Emulator
        Of an emulator or calibration model.
    name, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, two-dimensional
        A panel for each component.

    Raises
    ------
    TypeError
        If the first argument is neither a result nor an :class:`~pymc_calib.Emulator`.
    ValueError
        If the name is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> axes = pmc.plots.rho(emulator)
    """
    fit = fit_of(idata, name, "rho")
    names, labels = fit.forward.inputs.names, _component_labels(fit.forward)
    draws = [forward.correlations() for forward in fit.draws.thinned(2000)]
    quantiles = np.quantile(draws, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    row_height = 0.24 if max(map(len, names)) <= 28 else 0.5
    axes, y = flowing_grid(figure, len(labels), (2.6, 0.9 + row_height * len(names))), np.arange(len(names))
    for component, (ax, label) in enumerate(zip(axes.flat, labels, strict=False)):
        lowest, low, median, high, highest = quantiles[:, component]
        ax.hlines(y, lowest, highest, MAIN, lw=1)
        ax.hlines(y, low, high, MAIN, lw=3.5)
        ax.plot(median, y, "o", color=MAIN, markeredgecolor="black", markersize=5)
        Scale("", ticks=names).apply(ax, "y")
        ax.set(xlim=(-0.3, 1.0007), xlabel="ρ")
        ax.set_xscale("function", functions=(lambda x: -np.log(_POLE - x), lambda x: _POLE - np.exp(-x)))
        ax.set_xticks(_RHO_TICKS, map(str, _RHO_TICKS), fontsize="small")
        ax.invert_yaxis()
        ax.grid(axis="y", alpha=0.3)
        ax.tick_params(labelleft=component % axes.shape[1] == 0)
        title(ax, label)
    return axes


def _component_labels(forward: ForwardModel) -> list[str]:
    return [
        f"component {number} ({100 * share:.3g}%)" for number, share in enumerate(forward.variance_shares())
    ]
