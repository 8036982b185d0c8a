"""Bands of the calibrated simulator, the discrepancy and reality, with the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pymc_calib.analysis.prediction import predict
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import warn
from pymc_calib.models.fit import Fit
from pymc_calib.plots.canvas import LITERAL, MAIN, colours, evenly, grid, legend, title, wrapped
from pymc_calib.plots.measurements import Measured, control_labels, dodges, dot, legend_sample
from pymc_calib.plots.panels import MOST_PANELS, Panel, Series, one_each, panels_of
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import calibration_of, output_sizes

_MOST_DRAWS = 500
_MOST_EXPERIMENTS = 24
_MOST_MAPPED_EXPERIMENTS = 4
_SWEEP_POINTS = 40
_RESIDUAL = "data less simulator"


class _Experiments(NamedTuple):
    """What to predict. ``controls`` is None for all the observed experiments."""

    controls: Any
    values: np.ndarray
    labels: list[str]
    # For each observed entry, the position of its experiment among these, or -1.
    of_entry: np.ndarray


@dataclass(frozen=True, eq=False)
class _Column:
    """One quantity's (lower, median, upper) by experiment and output, and what to subtract from the data."""

    name: str
    band: np.ndarray
    less: np.ndarray
    is_difference: bool
    is_log: bool

    @property
    def quantity(self) -> str:
        return "difference" if self.is_difference else "output"


def prediction(
    idata: xr.DataTree,
    *,
    controls: Any = None,
    series: Series = None,
    probability: float = 0.9,
    random_seed: Any = 0,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw the posterior bands of the simulator, the discrepancy and reality, with the data.

    The discrepancy is drawn with the data less the simulator's median. A model without one gets two columns: the
    simulator, and those residuals. Bands leave out the noise of measurement, and bars are one stated sd. Scalar
    outputs are drawn against their control. For two coordinates, maps show the median.

    Parameters
    ----------
    idata
        The result of a calibration model. About 500 of its draws are used.
    controls : dict or DataFrame, optional
        A row for each experiment to draw, with any data taken there; by default the observed experiments.
    series
        Which series or labelled outputs to draw; by default all.
    probability
        The mass of each equal-tailed band.
    random_seed
        Fixes the predictive draws.
    name, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, shape (series, 3 or 2)
    """
    fit = calibration_of(idata, name, "prediction")
    if not isinstance(probability, float | np.floating) or not 0 < probability < 1:
        raise ValueError(f"probability is {probability!r}, but must lie between 0 and 1, such as 0.9.")
    ensemble, measured = fit.ensemble, Measured(fit.ensemble, fit.calibration.aligned)
    panels = [panel.thinned() for panel in panels_of(ensemble.index, series, output_sizes(ensemble))]
    rows = np.concatenate([panel.rows for panel in panels])
    are_single = len(rows) == len(set(ensemble.index.series[rows])) <= MOST_PANELS
    against_controls = are_single and (len(measured.labels) > 1 or bool(measured.aligned.control_names))
    if against_controls:
        panels = [single for panel in panels for single in one_each(panel)]
        experiments = _experiments(measured, _sweep(fit) if controls is None else controls)
    else:
        most = _MOST_MAPPED_EXPERIMENTS if any(panel.is_map for panel in panels) else _MOST_EXPERIMENTS
        experiments = _experiments(measured, controls)
    shown = np.arange(len(experiments.labels))
    if not against_controls and controls is None and len(shown) > most:
        warn(f"Only {most} of {len(shown)} experiments are drawn. Choose others with controls=.")
        shown = evenly(len(shown), most)

    thinned = idata.isel(draw=slice(None, None, -(-np.prod(fit.shape) // _MOST_DRAWS)))
    options = {"name": name, "random_seed": np.random.default_rng(random_seed)}
    columns = _columns(fit, thinned, experiments, ensemble.index.take(rows), probability, options)
    layout = [(panel, at) for panel in panels for at in (shown if panel.is_map else [None])]
    axes, places = grid(figure, len(layout), len(columns)), {row: at for at, row in enumerate(rows)}
    for row_of_axes, (panel, experiment) in zip(axes, layout, strict=True):
        outputs = [places[row] for row in panel.rows]
        for ax, column in zip(row_of_axes, columns, strict=True):
            if experiment is not None:
                _map(
                    ax, panel, column, column.band[1, experiment, outputs], measured, experiments, experiment
                )
                continue
            ax.set_yscale("log" if column.is_log else "linear")
            if column.is_difference:
                ax.axhline(0, color="black", lw=0.6)
            if against_controls:
                _along_controls(ax, panel, column, column.band[..., outputs[0]], measured, experiments)
            else:
                _along_outputs(ax, panel, column, column.band[..., outputs], measured, experiments, shown)
    if not all(panel.is_map for panel in panels):
        legend(
            axes, _legend([] if against_controls else [experiments.labels[at] for at in shown], probability)
        )
    return axes


def _sweep(fit: Fit) -> dict[str, np.ndarray] | None:
    """Return settings across the range of a lone numeric control, if new experiments can be predicted."""
    names, space = fit.calibration.aligned.control_names, fit.ensemble.inputs
    if (
        len(names) != 1
        or names[0] in space.categories
        or any(own.shape[-1] > 1 for own in fit.parameters.values())
    ):
        return None
    return {names[0]: Scale.of_input(space, names[0]).spaced(_SWEEP_POINTS)}


def _experiments(measured: Measured, controls: Any) -> _Experiments:
    aligned, space = measured.aligned, measured.ensemble.inputs
    if controls is None:
        return _Experiments(None, measured.controls, measured.labels, aligned.experiment)
    if not aligned.control_names:
        raise ValueError("These observations have no controls, so leave controls out.")
    values = space.to_values(controls, aligned.control_names)
    same = np.isclose(measured.controls[:, None], values, rtol=1e-9, atol=0).all(axis=-1)
    position = np.where(same.any(axis=1), same.argmax(axis=1), -1)
    return _Experiments(
        controls, values, control_labels(space, aligned.control_names, values), position[aligned.experiment]
    )


def _columns(
    fit: Fit,
    idata: xr.DataTree,
    experiments: _Experiments,
    index: OutputIndex,
    probability: float,
    options: dict,
) -> list[_Column]:
    draws = predict(idata, controls=experiments.controls, index=index, **options)
    fitted = np.median(predict(idata, **options)["simulator"], axis=(0, 1))

    def band(name: str) -> np.ndarray:
        return np.quantile(draws[name], [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=(0, 1))

    simulator = _Column("simulator", band("simulator"), 0 * fitted, False, fit.ensemble.log_outputs)
    if fit.calibration.discrepancy is None:
        return [simulator, _Column(_RESIDUAL, simulator.band - simulator.band[1], fitted, True, False)]
    return [
        simulator,
        _Column("discrepancy", band("discrepancy"), fitted, True, False),
        _Column("reality", band("reality"), simulator.less, False, simulator.is_log),
    ]


def _draw_band(
    ax: Axes, x: np.ndarray, band: np.ndarray, colour: Any, *, is_joined: bool, count: int
) -> None:
    """``count`` is how many bars share the axis, if they are not joined."""
    lower, median, upper = band
    if is_joined:
        ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0)
        ax.plot(x, median, color=colour, lw=1.2)
    else:
        width = np.clip(120 / count, 1.5, 12)
        ax.vlines(x, lower, upper, color=colour, alpha=0.35, lw=width)
        ax.plot(x, median, "_", color=colour, markersize=width)


def _along_outputs(
    ax: Axes,
    panel: Panel,
    column: _Column,
    band: np.ndarray,
    measured: Measured,
    experiments: _Experiments,
    shown: np.ndarray,
) -> None:
    entries, (x,) = panel.place(measured.aligned.index)
    offsets = dodges(len(shown)) * (not panel.is_curve)
    for experiment, colour, offset in zip(shown, colours(len(shown)), offsets, strict=True):
        positions, count = panel.positions[0] + offset, len(panel.rows) * len(shown)
        _draw_band(ax, positions, band[:, experiment], colour, is_joined=panel.is_curve, count=count)
        own = experiments.of_entry[entries] == experiment
        measured.draw(ax, entries[own], x[own] + offset, colour, column.less[entries[own]])
    panel.label(ax, column.quantity, column.name)


def _along_controls(
    ax: Axes, panel: Panel, column: _Column, band: np.ndarray, measured: Measured, experiments: _Experiments
) -> None:
    """Draw one output against the one control that varies, or else against the experiments."""
    aligned, values = measured.aligned, experiments.values
    entries, _ = panel.place(aligned.index)
    varying = np.flatnonzero(np.ptp(values, axis=0)) if values.shape[1] > 1 else range(values.shape[1])
    if len(varying) == 1 and len(np.unique(values, axis=0)) == len(values):
        at = varying[0]
        scale = Scale.of_input(measured.ensemble.inputs, aligned.control_names[at])
        settings = measured.controls[aligned.experiment[entries]]
        is_here = np.delete(np.isclose(settings, values[0], rtol=1e-9, atol=0), at, axis=1).all(axis=1)
        x, observed_x = values[:, at], settings[:, at]
        scale = scale.covering(np.append(x, observed_x)).padded()
    else:
        scale = Scale("experiment", ticks=experiments.labels)
        x, observed_x = np.arange(len(values)), experiments.of_entry[entries]
        is_here = observed_x >= 0
    is_joined = experiments.controls is not None and not len(scale.ticks) and len(x) > 1
    order = np.argsort(x)
    _draw_band(ax, x[order], band[:, order], MAIN, is_joined=is_joined, count=len(x))
    measured.draw(ax, entries[is_here], observed_x[is_here], MAIN, column.less[entries[is_here]])
    scale.apply(ax)
    ax.set_ylabel(wrapped(panel.title or column.quantity, 32), **LITERAL)
    title(ax, column.name)


def _map(
    ax: Axes,
    panel: Panel,
    column: _Column,
    median: np.ndarray,
    measured: Measured,
    experiments: _Experiments,
    experiment: int,
) -> None:
    entries, positions = panel.place(measured.aligned.index)
    own = experiments.of_entry[entries] == experiment
    observed = (measured.aligned.values - column.less)[entries[own]]
    norm = CenteredNorm() if column.is_difference else LogNorm() if column.is_log else Normalize()
    norm.autoscale_None(np.append(median, observed))
    style = {"norm": norm, "cmap": "RdBu_r" if column.is_difference else "viridis"}
    panel.shade(ax, median, "median; circles: observed", **style)
    ax.scatter(*positions[:, own], c=observed, edgecolors="black", **style)
    label = experiments.labels[experiment]
    panel.label(ax, heading=column.name if label == "observed" else f"{column.name}\n{label}")


def _legend(labels: list[str], probability: float) -> dict[str, Any]:
    labels = labels if len(labels) > 1 or labels not in ([], ["observed"]) else []
    key, palette = "0.4" if len(labels) > 1 else MAIN, colours(len(labels))
    entries = {labels[at]: Line2D([], [], color=palette[at]) for at in legend_sample(labels)}
    return entries | {
        f"{100 * probability:g}% band": Patch(color=key, alpha=0.25, lw=0),
        "observed": dot(key),
    }
