"""Grids of axes, and text that is drawn as typed."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patheffects import withStroke

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
MAIN, ACCENT, MUTED = "C0", "C3", "0.6"
DASHES = ("-", "--", ":", "-.")
_PANELS_ACROSS = 4
_MOST_DISTINCT_COLOURS = 8


def wrapped(text: object, width: int) -> str:
    """Break a long label into lines, after a comma if that is enough, or else after a space or an underscore."""
    first, *others = str(text).split(", ")
    if others and max(map(len, [first, *others])) < width:
        packed = [first]
        for part in others:
            both = f"{packed[-1]}, {part}"
            packed[-1:] = [both] if len(both) <= width else [f"{packed[-1]},", part]
        return "\n".join(packed)
    wrapper = textwrap.TextWrapper(width)
    # textwrap breaks only at spaces, so each underscore lends it one.
    lines = wrapper.wrap(str(text).replace("_", "_ ")) if len(str(text)) > width else None
    return str(text) if lines is None else "\n".join(line.replace("_ ", "_") for line in lines)


def grid(
    figure: FigureBase | None, n_rows: int, n_columns: int, size: tuple[float, float] = (3.8, 2.9)
) -> np.ndarray:
    """Return (rows, columns) of axes, in a new figure with panels of ``size`` inches unless one is given."""
    if figure is None:
        inches = max(size[0] * n_columns + 0.8, 5.0), size[1] * n_rows + 0.8
        figure = plt.figure(figsize=inches, layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06))
    elif not isinstance(figure, FigureBase):
        raise TypeError(
            f"figure must be a Matplotlib Figure or SubFigure, not {type(figure).__name__}. A plot makes its "
            "own axes there; Figure.subfigures divides a figure among several plots."
        )
    return figure.subplots(n_rows, n_columns, squeeze=False)


def flowing_grid(figure: FigureBase | None, count: int, size: tuple[float, float] = (3.4, 2.8)) -> np.ndarray:
    """Return a grid whose first ``count`` axes are visible."""
    n_rows = -(-count // _PANELS_ACROSS)
    axes = grid(figure, n_rows, -(-count // n_rows), size if count > 1 else (5.6, 3.6))
    for ax in axes.flat[count:]:
        ax.set_visible(False)
    return axes


def title(ax: Axes, text: str, width: int = 38) -> None:
    ax.set_title("\n".join(wrapped(line, width) for line in text.splitlines()), fontsize="medium", **LITERAL)


def legend(axes: np.ndarray, entries: dict[str, Any], *, loc: str = "outside lower center") -> None:
    """Add one legend for all the axes. ``entries`` maps each label to its artist."""
    figure = axes.flat[0].figure
    labels = [wrapped(label, 40) for label in entries]
    longest = max(len(line) for label in labels for line in label.splitlines())
    n_columns = max(1, int(figure.bbox.width / figure.dpi / (0.075 * longest + 0.6)))
    # Only the constrained layout makes room outside the axes.
    place = loc if figure.get_constrained_layout() else loc.removeprefix("outside ")
    box = figure.legend(
        entries.values(),
        labels,
        loc=place,
        ncols=n_columns if "lower" in loc else 1,
        fontsize="small",
        frameon=False,
    )
    for text in box.get_texts():
        text.set(**LITERAL)


def colour_bar(ax: Axes, mappable: Any, label: str = "") -> None:
    ax.figure.colorbar(mappable, ax=ax).set_label(wrapped(label, 36), **LITERAL)


def circles_on_map(count: int) -> dict[str, Any]:
    """Return a style for so many marks. They have the map's own colours, so their edge must show on dark and light."""
    size = np.clip(5000 / max(count, 1), 2, 36)
    ring = withStroke(linewidth=size / 18, foreground="white")
    return {"s": size, "linewidths": size / 50, "edgecolors": "black", "path_effects": [ring]}


def colours(count: int) -> Sequence[Any]:
    """Return distinct colours for a few things, or a gradient for many."""
    if count <= _MOST_DISTINCT_COLOURS:
        return [f"C{number}" for number in range(count)]
    return [tuple(colour) for colour in plt.colormaps["viridis"](np.linspace(0, 0.9, count))]


def distinct_styles(count: int) -> list[dict[str, Any]]:
    """Return a style for each of some things that have no order."""
    return [{"color": f"C{at % 10}", "linestyle": DASHES[at // 10 % 4]} for at in range(count)]


def evenly(count: int, most: int) -> np.ndarray:
    """Return up to ``most`` evenly spaced positions among ``count``, with both ends."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
