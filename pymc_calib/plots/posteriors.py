"""The corner plot of a model's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.interpolate import interpn

from pymc_calib.data.aliases import Values
from pymc_calib.plots.canvas import ACCENT, MAIN, evenly, legend
from pymc_calib.plots.marginals import Marginal, marginals_of, zoomed
from pymc_calib.plots.measurements import dodges
from pymc_calib.plots.pairs import (
    below_diagonal,
    bin_edges,
    legend_place,
    smoothed_density,
    triangle,
)
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names

_MASSES = (0.9, 0.5)
_BLURS = (1.7, 1.2)  # Draws are sparse at the outer region's edge, which would otherwise be ragged.
_BINS = {1: 120, 2: 140}
_FEWEST_PRIOR_DRAWS = 20
_MOST_DOTS = 1500
_COLOURS = (MAIN, "C1", "C2", "C3", "C4", "C5", "C6", "C9")
_PRIOR: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 1}
_TRUTH: dict[str, Any] = {"color": ACCENT, "linewidth": 1.2}


def corner(
    idata: xr.DataTree | Sequence[xr.DataTree] | Mapping[str, xr.DataTree],
    *,
    truth: Mapping[str, float | str | Values] | None = None,
    parameters: Names = None,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw each parameter's posterior over its prior, and each pair's 50% and 90% regions.

    An axis covers the parameter's bounds, or less if the posterior is far narrower. A parameter that differs by
    experiment has a row for each, and fixed ones are left out.

    Parameters
    ----------
    idata
        The result of a calibration model, or of any PyMC model. A result of the latter holds no priors, so none is
        drawn, and each axis covers the draws. A list of up to eight results, or a dict of them by their labels, is
        overlaid. Each is drawn for the parameters that it has, and a prior only if they all share it.
    truth
        Values to mark, by name, for any of the parameters.
    parameters
        Which to draw; by default all. For a model of your own, any variables, or entries such as "theta[0]".
    name, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, shape (parameters, parameters)

    Raises
    ------
    TypeError
        If ``idata`` is not the DataTree that sampling returns.
    ValueError
        If it is that of an emulator, or a parameter is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> model = pmc.calibration_model(runs, observations, hyperparameters="mode")
    >>> idata = pmc.sample(model, draws=100, tune=100, chains=2, cores=1, random_seed=0, progressbar=False)
    >>> pmc.plots.corner(idata, truth={"a": 0.4, "b": 0.5}).shape
    (2, 2)
    >>> axes = pmc.plots.corner({"first chain": idata.sel(chain=[0]), "second": idata.sel(chain=[1])})
    """
    if truth is not None and not hasattr(truth, "items"):
        raise TypeError(f"truth must be a dict from input names to values, not {type(truth).__name__}.")
    results = _labelled(idata)
    rows = marginals_of(list(results.values()), parameters, truth, name)
    scales, is_overlay = [_axis([own for own in row if own]) for row in rows], len(results) > 1
    axes, palette = triangle(figure, scales, "parameters"), _COLOURS[: len(results)]
    truths = [next((own.truth for own in row if own and own.truth is not None), None) for row in rows]
    true_style: dict[str, Any] = _TRUTH | ({"color": "black"} if is_overlay else {})
    has_prior = False
    for ax, row, true in zip(axes.diagonal(), rows, truths, strict=True):
        for own, colour, offset in zip(row, palette, dodges(len(row)), strict=True):
            if own and len(own.shown.ticks):
                _bars(ax, own, colour, offset, len(row))
            elif own:
                _density(ax, own, colour, is_overlay)
        has_prior |= _prior(ax, [own for own in row if own])
        ax.set_ylim(bottom=0)
        if true is not None:
            ax.axvline(true, **true_style)
    for up, across in below_diagonal(len(rows)):
        for x, y, colour in zip(rows[across], rows[up], palette, strict=True):
            if x and y:
                _joint(axes[up, across], x, y, colour, is_overlay)
        if truths[across] is not None and truths[up] is not None:
            axes[up, across].plot(
                truths[across], truths[up], "+", markersize=9, mew=1.8, color=true_style["color"]
            )
    entries = [
        (label, Patch(color=colour, alpha=0.5)) for label, colour in zip(results, palette, strict=True)
    ]
    marks = [("prior", Line2D([], [], **_PRIOR))] * has_prior
    marks += [("true value", Line2D([], [], **true_style))] * any(own is not None for own in truths)
    # A result may itself be called "prior".
    legend(
        axes,
        dict(entries) | {f"{key} " if key in results else key: own for key, own in marks},
        loc=legend_place(axes),
    )
    return axes


def _labelled(idata: Any) -> dict[str, Any]:
    if isinstance(idata, list | tuple) and all(isinstance(own, xr.DataTree) for own in idata):
        idata = {f"result {number}": own for number, own in enumerate(idata, 1)}
    if not isinstance(idata, Mapping) or isinstance(idata, xr.DataTree | xr.Dataset):
        return {"posterior": idata}
    if not 0 < len(idata) <= len(_COLOURS):
        raise ValueError(f"plots.corner takes from 1 to {len(_COLOURS)} results, but got {len(idata)}.")
    return {str(label): own for label, own in idata.items()}


def _axis(marginals: list[Marginal]) -> Scale:
    """Return an axis that covers them all, and a true value that they have missed."""
    scale = marginals[0].shown
    for own in marginals:
        scale = replace(scale.covering(own.shown.limits), unit=scale.unit or own.shown.unit)
    for truth in (own.truth for own in marginals if own.truth is not None):
        if scale.limits is not None and not scale.limits[0] < truth < scale.limits[1]:
            return scale.covering(truth).padded()
    return scale


def _centres(scale: Scale, n_bins: int) -> np.ndarray:
    """Return the bins' centres, with the outer two moved to the limits so that no strip stays blank."""
    points = scale.spaced(2 * n_bins + 1)
    return np.concatenate([points[:1], points[3:-3:2], points[-1:]])


def _density(ax: Axes, marginal: Marginal, colour: str, is_overlay: bool) -> None:
    x, density = (
        _centres(marginal.shown, _BINS[1]),
        smoothed_density([marginal.shown], [marginal.draws], _BINS[1]),
    )
    ax.fill_between(x, density, color=colour, alpha=0.25 if is_overlay else 0.5, linewidth=0)
    if is_overlay:
        ax.plot(x, density, color=colour, linewidth=1.2)


def _bars(ax: Axes, marginal: Marginal, colour: str, offset: float, count: int) -> None:
    shares = np.histogram(marginal.draws, bin_edges(marginal.shown, 0), density=True)[0]
    ax.bar(np.arange(len(shares)) + offset, shares, 0.7 / count, color=colour, alpha=0.5)


def _prior(ax: Axes, marginals: list[Marginal]) -> bool:
    """Draw the prior if all the results have the same one, and return whether they do."""
    whole, prior = marginals[0].whole, marginals[0].prior
    if not all(own.whole == whole and np.array_equal(own.prior, prior) for own in marginals):  # type: ignore[arg-type]
        return False
    if prior is None:
        ax.plot(whole.spaced(2), np.full(2, 1 / np.ptp(whole.straightened(whole.limits))), **_PRIOR)
    elif len(whole.ticks) and len(prior):
        edges = bin_edges(whole, 0)
        ax.hlines(np.histogram(prior, edges, density=True)[0], edges[:-1], edges[1:], **_PRIOR)
    elif len(prior) >= _FEWEST_PRIOR_DRAWS:
        own = zoomed(whole, prior)
        ax.plot(_centres(own, _BINS[1]), smoothed_density([own], [prior], _BINS[1]), **_PRIOR)
    else:
        return False
    return True


def _joint(ax: Axes, across: Marginal, up: Marginal, colour: str, is_overlay: bool) -> None:
    scales, draws = [across.shown, up.shown], [across.draws, up.draws]
    if any(len(scale.ticks) for scale in scales):
        kept = evenly(len(across.draws), _MOST_DOTS)
        x, y = (scales[at].jittered(draws[at][kept], at) for at in (0, 1))
        ax.scatter(x, y, s=3, color=colour, alpha=0.3, linewidths=0)
        return
    x, y = (_centres(scale, _BINS[2]) for scale in scales)
    for mass, blur, alpha in zip(_MASSES, _BLURS, (0.12, 0.3) if is_overlay else (0.3, 0.6), strict=True):
        density = smoothed_density(scales, draws, _BINS[2], blur)
        # The level comes from the draws, since smoothing spreads the mass beyond them.
        at_draws = interpn((x, y), density, np.column_stack(draws), bounds_error=False, fill_value=None)
        level = np.quantile(at_draws, 1 - mass) * (1 - 1e-9)
        ax.contourf(x, y, density.T, [level, np.inf], colors=[to_rgba(colour, alpha)])
        if is_overlay:
            ax.contour(x, y, density.T, [level], colors=colour, linewidths=0.9)
