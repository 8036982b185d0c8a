"""Reading a figure back."""

import numpy as np
from matplotlib.text import Text


def texts(axes):
    """Draw the figure, and return each visible text, unwrapped, with whether it could be read as mathematics."""
    figure = axes.flat[0].figure
    figure.draw_without_rendering()
    found = {}
    for text in figure.findobj(Text):
        if text.get_visible():
            whole = text.get_text().replace("_\n", "_")
            for line in {whole.replace("\n", " "), *whole.splitlines()}:
                found[line] = found.get(line, False) or text.get_parse_math()
    return found


def visible(axes):
    return [ax for ax in axes.flat if ax.get_visible()]


def observed(ax):
    """Return the x, y and half-length of every point with an error bar."""
    segments = np.concatenate([bars.lines[2][0].get_segments() for bars in ax.containers])
    return segments[:, 0, 0], segments[:, :, 1].mean(axis=1), np.ptp(segments[:, :, 1], axis=1) / 2


def ribbons(ax):
    """Return the bands. One with the noise follows the one without."""
    return [own for own in ax.collections if hasattr(own, "set_data")]


def ribbon(collection):
    """Return the x, lower and upper edge of a band."""
    x, y = collection.get_paths()[0].vertices.T
    return np.array([(own, y[x == own].min(), y[x == own].max()) for own in np.unique(x)]).T
