"""Bands of the calibrated simulator, the discrepancy and reality, with the data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pymc_calib.analysis.check.held_out import HeldOut, aligned_with
from pymc_calib.analysis.kinds import kind_of
from pymc_calib.analysis.prediction import predict
from pymc_calib.analysis.stochastic import term_of
from pymc_calib.data.aliases import Table
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import warn
from pymc_calib.data.observations import Observations
from pymc_calib.models.fit import Fit
from pymc_calib.plots.bands import BAND_ALPHA, MOST_TICKS, NOISE_ALPHA, SHARED, WIDEST_PANEL, Experiments
from pymc_calib.plots.canvas import LITERAL, MAIN, colours, evenly, grid, legend, wrapped
from pymc_calib.plots.measurements import HOLLOW, UNNAMED, Measured, dot, legend_sample
from pymc_calib.plots.panels import MOST_PANELS, Panel, Series, one_each, panels_of
from pymc_calib.plots.quantities import quantities_of
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import calibration_of, output_sizes
from pymc_calib.plots.stochastic import statistics
from pymc_calib.simulators.batches import AnySimulator

_DRAWS = (100, 500)
_MOST_NUMBERS = 10_000_000
_MOST_CALLS = 4000  # Of a simulator with no emulator: as many as `predict` makes for one experiment.
_MOST_EXPERIMENTS = 24
_MOST_MAPPED_EXPERIMENTS = 3
_SWEEP_POINTS = 40
# Up to so many experiments are told apart by colour. Of more, repeats are merged, and several controls get more rows.
_MOST_COLOURS, _CURVES_PER_ROW = 6, 4


def prediction(
    idata: xr.DataTree,
    *,
    observations: Observations | None = None,
    controls: Table | None = None,
    series: Series = None,
    probability: float = 0.9,
    simulator: AnySimulator | None = None,
    random_seed: int | np.random.Generator | None = 0,
    name: str | None = None,
    figure: FigureBase | None = None,
) -> np.ndarray:
    """Draw the posterior bands of the simulator, the discrepancy and reality, with the data.

    The discrepancy is drawn with the data less the simulator's median. A model without one gets two columns: the
    simulator, and those residuals. A paler band adds the noise, so it should hold the data; bars are one stated sd.
    Scalar outputs are drawn against their controls. For two coordinates, maps show the median and the band's width.

    Parameters
    ----------
    idata
        The result of a calibration model. Up to 500 of its draws are used. For a stochastic simulator's likelihood,
        the observed statistics are drawn among the predicted, and a last panel shows its own diagnostic.
    observations
        Measurements that the fit has not seen. They are drawn hollow, with bars of the error that the fit expects,
        and the legend gives the share that its intervals for a measurement cover.
    controls : dict or DataFrame, optional
        A row for each experiment to draw, with any data taken there; by default the observed experiments.
    series
        Which series or labelled outputs to draw; by default all.
    probability
        The mass of each equal-tailed band.
    simulator
        As in :func:`~pymc_calib.predict`. Without it, a reopened result is drawn at the observed entries alone.
    random_seed
        Fixes the predictive draws.
    name, figure
        As in :func:`design`.

    Returns
    -------
    ndarray of Axes, shape (rows, 3 or 2)
        A row for each series, or two for each map and experiment. Many curves at several controls take further rows.

    Raises
    ------
    TypeError
        If ``idata`` is not the DataTree that sampling returns.
    ValueError
        If it is not that of a calibration, a control or series is unknown, or ``probability`` is not in (0, 1).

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
    >>> pmc.plots.prediction(idata).shape
    (1, 2)
    """
    if not isinstance(probability, float | np.floating) or not 0 < probability < 1:
        raise ValueError(f"probability is {probability!r}, but must lie between 0 and 1, such as 0.9.")
    if kind_of(idata, name) == "stochastic":
        term = term_of(idata, name, thin=True, observations=observations, controls=controls)
        return statistics(term, simulator, series, probability, np.random.default_rng(random_seed), figure)
    fit = calibration_of(idata, name, "prediction", simulator)
    inputs, space, measured = (
        fit.forward.inputs,
        fit.forward.outputs,
        Measured(fit.forward.inputs, fit.calibration.aligned, fit.units),
    )
    is_stored_only = bool(fit.simulated and fit.simulated.forward.function is None and controls is None)
    rng, held_out = np.random.default_rng(random_seed), None
    if observations is not None:
        count = len(aligned_with(fit, observations).values)
        held_out = HeldOut(_thinned(fit, count, len(observations.experiment_labels)), observations, rng)
        measured = Measured(inputs, held_out.joined(), fit.units, count)
    index = _observed_points(fit) if is_stored_only else space.index
    panels = [panel.thinned() for panel in panels_of(index, fit.units, series, _sizes(fit, index))]
    rows = np.concatenate([panel.rows for panel in panels])
    are_single = len(rows) == len(set(index.series[rows])) <= MOST_PANELS
    against_controls = are_single and (len(measured.labels) > 1 or bool(measured.aligned.control_names))
    if against_controls:
        panels = [single for panel in panels for single in one_each(panel)]
        controls = _sweep(fit) if controls is None and not is_stored_only else controls
    experiments, aligned = Experiments.at(measured, controls), measured.aligned
    if controls is None and len(aligned.unit_controls) > fit.calibration.n_experiments:
        controls = inputs.from_unit(aligned.unit_controls, aligned.control_names)

    size = max(len(experiments.labels) * len(rows), len(measured.aligned.values))
    thinned: Any = _thinned(fit, size, 0 if is_stored_only else len(experiments.labels))
    if is_stored_only:
        seen = predict(thinned, random_seed=rng)
        draws = _by_experiment(fit, seen, index.take(rows))
    else:
        draws = predict(thinned, controls=controls, index=index.take(rows), random_seed=rng)
        seen = predict(thinned, random_seed=rng)
    is_many = len(experiments.labels) > _MOST_COLOURS or (against_controls and aligned.control_names)
    if is_many and experiments.are_observed and not _differs_by_experiment(fit):
        experiments, first = experiments.merged()
        draws = draws.isel(experiment=first)
    fitted = np.median(seen["simulator"], axis=(0, 1))
    marks = {}
    if held_out:
        fitted = np.append(
            fitted, np.median(held_out.targets.outputs.in_units(held_out.outcomes[0]), axis=(0, 1))
        )
        ends = np.quantile(held_out.measured(), [(1 - probability) / 2, (1 + probability) / 2], axis=(0, 1))
        share = np.mean((ends[0] <= held_out.aligned.values) & (held_out.aligned.values <= ends[1]))
        marks[f"held out: {share:.0%} covered"] = Line2D([], [], markersize=4, linestyle="", **HOLLOW)
    quantities = quantities_of(thinned, draws, seen, index.take(rows), fitted, probability, rng)

    shown = np.arange(0) if against_controls else _shown(experiments, panels)
    is_split = len(shown) > _MOST_COLOURS and len(experiments.varying) > 1
    sets = np.array_split(shown, math.ceil(len(shown) / _CURVES_PER_ROW) if is_split else 1)
    heights = [2 * len(shown) if panel.is_map else len(sets) for panel in panels]
    n_ticks = len(experiments.labels) if against_controls and len(experiments.varying) > 1 else 0
    width = np.clip(experiments.table_width if 0 < n_ticks <= MOST_TICKS else 0, 3.8, WIDEST_PANEL) + is_split
    axes = grid(figure, sum(heights), len(quantities), (width, 2.9 + 0.3 * (n_ticks > 0)))
    for panel, block in zip(panels, np.split(axes, np.cumsum(heights)[:-1]), strict=True):
        is_here = np.isin(rows, panel.rows)
        is_log = bool(space.log[np.isin(space.index.series, index.series[panel.rows])].all())
        for column, whole in zip(block.T, quantities, strict=True):
            quantity = replace(whole.of_outputs(is_here), is_log=is_log and not whole.is_difference)
            if against_controls:
                experiments.along_controls(
                    column[0], panel, quantity, quantities[0].band[1][:, is_here][:, 0]
                )
            elif panel.is_map:
                for pair, experiment in zip(column.reshape(-1, 2), shown.tolist(), strict=True):
                    experiments.as_maps(pair, panel, quantity, experiment, whole is quantities[-1])
            else:
                for ax, own in zip(column, sets, strict=True):
                    experiments.along_outputs(ax, panel, quantity, own)
        if is_split and not panel.is_map:
            for ax, own in zip(block[:, -1], sets, strict=True):
                _name_beside(ax, [experiments.labels[at] for at in own])
    if not all(panel.is_map for panel in panels):
        legend(axes, _legend([experiments.labels[at] for at in shown], probability, is_split) | marks)
    return axes


def _thinned(fit: Fit, numbers_per_draw: int, calls_per_draw: int) -> Fit:
    count = _MOST_NUMBERS // numbers_per_draw
    if fit.simulated and calls_per_draw:
        count = min(count, _MOST_CALLS // calls_per_draw)
    step = math.ceil(math.prod(fit.shape) / np.clip(count, *_DRAWS))
    return replace(fit, posterior=fit.posterior.isel(draw=slice(None, None, step)))


def _observed_points(fit: Fit) -> OutputIndex:
    index = fit.calibration.aligned.index
    return index.take(np.unique(index.rows_of(index)))


def _sizes(fit: Fit, index: OutputIndex) -> np.ndarray:
    """Return how large each output is: in the runs, or else where its series was observed."""
    if (runs := fit.runs) is not None:
        return output_sizes(runs)
    aligned, sizes = fit.calibration.aligned, np.zeros(fit.forward.outputs.index.series.max() + 1)
    np.maximum.at(sizes, aligned.index.series, np.abs(aligned.values))
    return sizes[index.series]


def _by_experiment(fit: Fit, seen: xr.Dataset, points: OutputIndex) -> xr.Dataset:
    """Spread draws at the observed entries over the experiments and some of those ``points``, with NaN elsewhere."""
    assert fit.simulated
    positions = fit.simulated.positions(points, np.arange(fit.calibration.n_experiments)[:, None])
    dims = ("chain", "draw", "experiment", "output")
    return xr.Dataset(
        {
            name: (dims, np.where(positions >= 0, own.to_numpy()[..., positions], np.nan))
            for name, own in seen.items()
        }
    )


def _differs_by_experiment(fit: Fit) -> bool:
    return any(own.shape[-1] > 1 for own in fit.parameters.values())


def _sweep(fit: Fit) -> dict[str, np.ndarray] | None:
    """Return settings across the range of a lone numeric control, if new experiments can be predicted."""
    names, space = fit.calibration.aligned.control_names, fit.forward.inputs
    if len(names) != 1 or names[0] in space.categories or _differs_by_experiment(fit):
        return None
    return {names[0]: Scale.of_input(space, names[0], fit.units).spaced(_SWEEP_POINTS)}


def _shown(experiments: Experiments, panels: list[Panel]) -> np.ndarray:
    count = len(experiments.labels)
    most = _MOST_MAPPED_EXPERIMENTS if any(panel.is_map for panel in panels) else _MOST_EXPERIMENTS
    if not experiments.are_observed or count <= most:
        return np.arange(count)
    warn(f"Only {most} of {count} experiments are drawn. Choose others with controls=.")
    return evenly(count, most)


def _name_beside(ax: Axes, labels: list[str]) -> None:
    lines = [Line2D([], [], color=colour) for colour in colours(len(labels))]
    style: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "fontsize": "small",
        "frameon": False,
    }
    for text in ax.legend(lines, [wrapped(label, 48) for label in labels], **style).get_texts():
        text.set(**LITERAL)


def _legend(labels: list[str], probability: float, are_named_beside: bool) -> dict[str, Any]:
    key, palette = SHARED if len(labels) > 1 else MAIN, colours(len(labels))
    named = legend_sample([] if are_named_beside else labels)
    return {labels[at]: Line2D([], [], color=palette[at]) for at in named} | {
        UNNAMED: dot(key),
        f"{100 * probability:g}% band": Patch(color=key, alpha=BAND_ALPHA + NOISE_ALPHA, lw=0),
        "with noise": Patch(color=key, alpha=NOISE_ALPHA, lw=0),
    }
