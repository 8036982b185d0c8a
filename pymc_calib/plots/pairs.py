"""A triangle of panels: each quantity on the diagonal, and each pair below it."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import FigureBase
from scipy.ndimage import gaussian_filter
from scipy.special import ndtri

from pymc_calib.plots.canvas import grid
from pymc_calib.plots.scales import Scale

MOST_SIDES = 20
_OFFSETS = ndtri((np.arange(31) + 0.5) / 31)
_SHARES = np.linspace(0.1, 0.9, 9)
_FEWEST_BINS = {1: 0.5, 2: 1.4}  # A thinner ridge would ripple as it crosses the grid.


def triangle(figure: FigureBase | None, scales: Sequence[Scale], option: str) -> np.ndarray:
    """Return the labelled axes. ``option`` is how the user asks for fewer."""
    count = len(scales)
    if count > MOST_SIDES:
        raise ValueError(
            f"{count} quantities are too many to draw in pairs. Choose up to {MOST_SIDES} with {option}=."
        )
    side = float(np.clip(7 / count, 1.35, 2.6))
    axes = grid(figure, count, count, (side, side))
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_visible(False)
            continue
        scales[column].apply(ax, "x", compact=count > 1)
        if row == column:
            ax.set_yticks([])
        else:
            scales[row].apply(ax, "y", compact=True)
        ax.label_outer()
    axes[0, 0].figure.align_xlabels(axes[-1])
    axes[0, 0].figure.align_ylabels(axes[:, 0])
    return axes


def below_diagonal(count: int) -> Iterator[tuple[int, int]]:
    return ((row, column) for row in range(count) for column in range(row))


def legend_place(axes: np.ndarray) -> str:
    return "upper right" if len(axes) > 1 else "outside lower center"


def bin_edges(scale: Scale, count: int) -> np.ndarray:
    return np.arange(len(scale.ticks) + 1) - 0.5 if len(scale.ticks) else scale.spaced(count + 1)


def smoothed_density(
    scales: Sequence[Scale], draws: Sequence[np.ndarray], n_bins: int, blur: float = 1.0
) -> np.ndarray:
    """Return a kernel estimate of the density on :func:`bin_edges`, per unit of the straightened axes.

    It is reflected at the limits, so that a posterior piled on a bound is drawn so. The kernels are narrower
    than Scott's rule, which would fatten a thin ridge; ``blur`` widens them.
    """
    edges = [scale.straightened(bin_edges(scale, n_bins)) for scale in scales]
    points = np.column_stack([scale.straightened(own) for scale, own in zip(scales, draws, strict=True)])
    steps = np.array([own[1] - own[0] for own in edges])
    spread = _local_spread(points)
    widths = 0.9 * blur * spread * len(points) ** (-1 / (4 + len(scales))) / steps
    if len(scales) == 2 and spread.all():
        correlation = np.corrcoef(points.T)[0, 1]
        # Separate modes are correlated as a ridge is, but hold little of the whole spread.
        along = widths * [abs(correlation), correlation] * (spread / points.std(axis=0)).min()
        points = _smeared(points, along * steps, edges)
        widths *= np.sqrt(max(1 - correlation**2, 0))
    counts = np.histogramdd(points, edges)[0]
    widths = np.maximum(widths, _FEWEST_BINS[len(scales)])
    return gaussian_filter(counts, widths, mode="reflect") / (len(points) * steps.prod())


def _local_spread(points: np.ndarray) -> np.ndarray:
    """Return the sd of each column, leaving out long tails and the gaps between modes."""
    gaps = np.diff(np.quantile(points, _SHARES, axis=0), axis=0) / np.diff(ndtri(_SHARES))[:, None]
    return np.minimum(np.median(gaps, axis=0), points.std(axis=0))


def _smeared(points: np.ndarray, along: np.ndarray, edges: Sequence[np.ndarray]) -> np.ndarray:
    """Return copies of the points, spread along a ridge, which a round kernel would break into beads."""
    moved = points + _OFFSETS[:, None, None] * along
    lower, upper = np.array([own[[0, -1]] for own in edges]).T
    is_inside = ((lower <= moved) & (moved <= upper)).all(axis=-1, keepdims=True)
    return np.where(is_inside, moved, points).reshape(-1, 2)
