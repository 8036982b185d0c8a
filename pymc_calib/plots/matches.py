"""What history matching rules out."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from pymc_calib.data.units import Units
from pymc_calib.plots.canvas import ACCENT, MAIN, evenly, legend
from pymc_calib.plots.pairs import below_diagonal, bin_edges, triangle
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, checked_analysis, chosen

_MOST_DOTS = 500
_POINTS_PER_CELL = 12


def implausibility(
    result: xr.Dataset, *, inputs: Names = None, figure: FigureBase | None = None
) -> np.ndarray:
    """Draw the lowest implausibility found behind each pair of inputs, and draws from what is not ruled out.

    Blue cells hold points under the cutoff. With many inputs the search is sparse, so a red cell may hide some too.
    The diagonal has histograms of the draws; a lone input has its points' implausibility.

    Parameters
    ----------
    result
        From :func:`~pymc_calib.history_match`.
    inputs, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, shape (inputs, inputs)

    Raises
    ------
    TypeError
        If ``result`` is not what :func:`~pymc_calib.history_match` returns.
    ValueError
        If it lacks a variable or a dimension, or an input is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> pmc.plots.implausibility(pmc.history_match(emulator, observations, random_seed=0)).shape
    (2, 2)
    """
    needed = ["points", "implausibility", "not_ruled_out", "share", "cutoff", "category"]
    result = checked_analysis(result, "implausibility", "history_match", needed)
    names = chosen(inputs, result["input"].values.tolist(), "input")
    scales, cutoff = [_scale(result, name) for name in names], float(result["cutoff"])
    points, left = (result[key].sel(input=names).to_numpy().T for key in ("points", "not_ruled_out"))
    scores, axes = result["implausibility"].to_numpy(), triangle(figure, scales, "inputs")
    share = f"not ruled out: {100 * float(result['share']):.3g}% of the space"
    if len(names) == 1:
        _lone_input(axes[0, 0], scales[0].jittered(points[0], 0), scores, cutoff, share)
        return axes
    for at, scale in enumerate(scales):
        axes[at, at].hist(left[at], bin_edges(scale, 24), color=MAIN, alpha=0.6)
    # A draw's implausibility is not kept, but is under the cutoff, so its cell is at least pale blue.
    known, bounds = np.hstack([points, left]), np.append(scores, np.full(left.shape[1], 0.8 * cutoff))
    n_bins = int(np.clip(np.sqrt(len(scores) / _POINTS_PER_CELL), 4, 30))
    edges, dots = [bin_edges(scale, n_bins) for scale in scales], left[:, evenly(left.shape[1], _MOST_DOTS)]
    cells = [np.digitize(values, own[1:-1]) for values, own in zip(known, edges, strict=True)]
    for row, column in below_diagonal(len(names)):
        ax, lowest = axes[row, column], np.full((len(edges[row]) - 1, len(edges[column]) - 1), np.nan)
        np.fmin.at(lowest, (cells[row], cells[column]), bounds)
        mesh = ax.pcolormesh(
            edges[column], edges[row], lowest, cmap="RdBu_r", norm=TwoSlopeNorm(cutoff, 0, 4 * cutoff)
        )
        ax.plot(
            *(scales[at].jittered(dots[at], at) for at in (column, row)),
            ".",
            color="black",
            ms=1.2,
            alpha=0.6,
        )
    spare = axes[0, 1]
    spare.set_visible(True)
    spare.set_axis_off()
    bar = spare.figure.colorbar(mesh, cax=spare.inset_axes((0.05, 0, 0.07, 0.85)), extend="max")
    bar.set_ticks(
        [0, cutoff, 4 * cutoff], labels=["0", f"cutoff {cutoff:.2g}", f"{4 * cutoff:.2g}"], size="small"
    )
    bar.ax.set_title("lowest implausibility", loc="left", fontsize="small")
    legend(axes, {share: Line2D([], [], color="black", marker=".", linestyle="")})
    return axes


def _lone_input(ax: Axes, x: np.ndarray, scores: np.ndarray, cutoff: float, share: str) -> None:
    ax.plot(x, scores, ".", color=MAIN, markersize=2)
    ax.axhline(cutoff, color=ACCENT, linestyle="--")
    Scale("implausibility", is_log=True).apply(ax, "y")
    ax.set_title(share, fontsize="medium")


def _scale(result: xr.Dataset, name: str) -> Scale:
    own = result.sel(input=name)
    if labels := [label for label in own["category"].values.tolist() if label]:
        return Scale(name, ticks=labels)
    return Scale(
        name,
        is_log=bool(own["log"]),
        limits=(float(own["lower"]), float(own["upper"])),
        unit=Units.read_from(result).of(name),
    )
