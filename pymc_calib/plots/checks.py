"""Where the variance of the observations comes from."""

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import PercentFormatter

from pymc_calib.analysis.check.report import CalibrationCheck
from pymc_calib.plots.canvas import grid, legend
from pymc_calib.plots.scales import Scale

_MOST_DIVIDERS = 30


def variance_split(result: CalibrationCheck, *, figure: FigureBase | None = None) -> np.ndarray:
    """Draw the share of each observation's variance that is noise, emulator and discrepancy.

    Each bar splits an observation's variance, averaged over the draws. The first bar and the legend are their mean.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.check`.
    figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, shape (1, 2)

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.check` returns.
    ValueError
        If it is not the check of a calibration.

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
    >>> pmc.plots.variance_split(pmc.check(idata)).shape
    (1, 2)
    """
    if not isinstance(result, CalibrationCheck):
        raise TypeError(
            "plots.variance_split takes the report that check returns, as in plots.variance_split(pmc.check(idata)), "
            f"not {type(result).__name__}."
        )
    if not result.variance_share.size:
        raise ValueError(
            "plots.variance_split needs the check of a calibration_model, and this is another model's."
        )
    axes = grid(figure, 1, 2, (3.8, 3.6))
    (overall, ax), variance = axes[0], result.observations["variance"].to_numpy()
    ax.get_gridspec().set_width_ratios([1, 9])
    bands = _stack(overall, result.variance_share.to_numpy()[:, None])
    _stack(ax, variance / variance.sum(axis=0))
    overall.set(xticks=[], xlabel="all", ylabel="mean share of the variance")
    experiment = np.asarray(result.observations.get("experiment", []))
    if len(ends := np.flatnonzero(experiment[1:] != experiment[:-1])) < _MOST_DIVIDERS:
        ax.vlines(ends + 0.5, 0, 1, color="white")
    _observations(result.observations).apply(ax)
    ax.set_ylabel("share of its variance")
    labels = [f"{source}: {share:.0%}" for source, share in result.variance_share.to_series().items()]
    legend(axes, dict(zip(labels, bands, strict=True)))
    return axes


def _stack(ax: Axes, shares: np.ndarray) -> list[Artist]:
    edges = np.arange(shares.shape[1] + 1) - 0.5
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return [
        ax.stairs(top, edges, baseline=top - share, fill=True, alpha=0.7)
        for share, top in zip(shares, shares.cumsum(axis=0), strict=True)
    ]


def _observations(table: xr.Dataset) -> Scale:
    """Name the observations by their labels if those tell them apart, and otherwise by their positions."""
    for coord in table["observed"].coords.values():
        if coord.dtype.kind in "OU" and len(set(coord.values)) == len(coord):
            return Scale("", ticks=coord.values.tolist())
    return Scale("observation", ticks=table["output"].values.tolist())
