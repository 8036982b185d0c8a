"""A stochastic simulator's predicted statistics with the observed ones, and its likelihood's own diagnostic."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pymc_calib.analysis.stochastic import needed, predict_statistics, successful
from pymc_calib.models.abc.record import StoredTerm
from pymc_calib.plots.canvas import ACCENT, MAIN, MUTED, flowing_grid, grid, legend, title
from pymc_calib.plots.panels import MOST_PANELS
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, chosen

_BINS = 30
_TAILS = (0.005, 0.995)  # Beyond these, a few wild runs would flatten the histogram.
_KOLMOGOROV_99 = (
    1.63  # Over √n: the band that holds a uniform sample's distribution function 99 times in 100.
)


def statistics(
    term: StoredTerm,
    simulator: object,
    series: Names,
    probability: float,
    rng: np.random.Generator,
    figure: FigureBase | None,
) -> np.ndarray:
    """Give each of a few statistics a histogram, or many a band and residuals. The last panel is the likelihood's."""
    predicted = predict_statistics(term, needed(term, simulator), rng)
    labels = [str(label) for label in predicted["output"].to_numpy()]
    if series is not None:
        wanted = chosen([str(own) for own in np.atleast_1d(series)], labels, "statistic")
        predicted = predicted.isel(output=[labels.index(label) for label in wanted])
    if not len(runs := successful(predicted["observation"])):
        raise ValueError(
            f"Every run of {term.name!r} from the posterior failed, so there is nothing to draw."
        )
    bands = np.quantile(runs, [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=0)
    count = runs.shape[1]
    if count <= MOST_PANELS:
        axes = flowing_grid(figure, count + 1)
        for at, ax in enumerate(axes.flat[:count]):
            _histogram(ax, runs[:, at], bands[:, at], predicted.isel(output=at))
    else:
        axes, count = grid(figure, 1, 3), 2
        _side_by_side(axes[0, 0], axes[0, 1], bands, predicted)
    (_ranks if term.kind == "learned" else _estimates)(axes.flat[count], term)
    entries = {
        f"predicted, and its {100 * probability:g}% interval": Patch(color=MAIN, alpha=0.6),
        "observed": Line2D([], [], color=ACCENT),
    }
    legend(axes, entries)
    return axes


def _histogram(ax: Axes, runs: np.ndarray, band: np.ndarray, statistic: xr.Dataset) -> None:
    low, high = np.quantile(runs, _TAILS)
    edges = np.histogram_bin_edges([low, high], _BINS)
    if np.array_equal(runs, runs.round()):  # Each bar then holds as many counts as the next.
        width = max(1, np.ceil((high - low) / _BINS))
        edges = np.arange(np.floor(low) - 0.5, high + 0.5 + width, width)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(4))
    shares = np.histogram(runs, edges)[0] / len(runs)
    is_inside = (edges[1:] > band[0]) & (edges[:-1] <= band[-1])
    ax.stairs(shares, edges, fill=True, color=MAIN, alpha=0.25)
    ax.stairs(shares * is_inside, edges, fill=True, color=MAIN, alpha=0.45)
    ax.axvline(float(statistic["observed"]), color=ACCENT)
    ax.set_yticks([])
    label = statistic["output"].item()
    title(ax, label if isinstance(label, str) else f"statistic {label}")


def _side_by_side(values: Axes, residuals: Axes, bands: np.ndarray, predicted: xr.Dataset) -> None:
    observed, labels = predicted["observed"].to_numpy(), predicted["output"].to_numpy()
    edges, widths = np.arange(len(labels) + 1) - 0.5, (bands[2] - bands[0]) / 2
    values.stairs(bands[2], edges, baseline=bands[0], fill=True, color=MAIN, alpha=0.6)
    values.use_sticky_edges = False
    values.plot(observed, ".", color=ACCENT)
    residuals.axhspan(-1, 1, color=MAIN, alpha=0.6, linewidth=0)
    # Each side has its own half of the interval as its unit, so a point is in the band here just where it is there.
    units = np.where(observed > bands[1], bands[2] - bands[1], bands[1] - bands[0])
    units = np.where(units > 0, units, np.where(widths > 0, widths, 1.0))
    residuals.plot((observed - bands[1]) / units, ".", color=ACCENT)
    for ax, text in ((values, "value"), (residuals, "residual, in half intervals")):
        Scale("statistic", ticks=labels.tolist()).apply(ax)
        ax.set_ylabel(text)


def _ranks(ax: Axes, term: StoredTerm) -> None:
    ranks = np.sort(term.density.ranks, axis=0)
    uniform, reach = (np.arange(len(ranks)) + 0.5) / len(ranks), _KOLMOGOROV_99 / np.sqrt(len(ranks))
    ax.axhspan(-reach, reach, color=MUTED, alpha=0.3, linewidth=0)
    ax.plot(ranks, uniform[:, None] - ranks, color="0.2", linewidth=0.7)
    ax.set(xlabel="rank of a held-out run", ylabel="excess share below it", xlim=(0, 1))
    title(ax, "The learnt density's test\n(grey: what chance explains)")


def _estimates(ax: Axes, term: StoredTerm) -> None:
    estimates = term.sample_stats["log_likelihood_estimate"]
    ax.plot(estimates["draw"], estimates.T, linewidth=0.7)
    ax.set(xlabel="draw", ylabel="log likelihood")
    title(ax, "Each chain's estimate\n(flat where it sticks)")
