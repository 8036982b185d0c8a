"""The corner plot of a model's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.interpolate import interpn

from pymc_calib.analysis.kinds import entries_of, kind_of, parameter_names, posterior_of
from pymc_calib.data.aliases import Values
from pymc_calib.data.pairing import in_order
from pymc_calib.models.fit import Fit
from pymc_calib.plots.canvas import ACCENT, MAIN, evenly, legend
from pymc_calib.plots.pairs import (
    MOST_SIDES,
    below_diagonal,
    bin_edges,
    legend_place,
    smoothed_density,
    triangle,
)
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, calibration_of, chosen

_MASSES = (0.9, 0.5)
_BINS = {1: 120, 2: 70}
_FEWEST_PRIOR_DRAWS = 20
_MOST_DOTS = 1500
_MOST_BARS = 12  # Whole numbers over a wider range are drawn as a density.
_LONG_TAIL = 20  # Positive draws that reach so many times their median get a logarithmic axis.
_PRIOR: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 1}
_TRUTH: dict[str, Any] = {"color": ACCENT, "linewidth": 1.2}


@dataclass(frozen=True, eq=False)
class _Marginal:
    """``prior`` is None for the default, which is uniform along ``whole``. ``shown`` is zoomed in."""

    draws: np.ndarray
    prior: np.ndarray | None
    truth: float | None
    whole: Scale
    shown: Scale


def corner(
    idata: xr.DataTree,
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
        drawn, and each axis covers the draws.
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
    """
    if truth is not None and not hasattr(truth, "items"):
        raise TypeError(f"truth must be a dict from input names to values, not {type(truth).__name__}.")
    if kind_of(idata, name) == "calibration":
        marginals = _marginals(calibration_of(idata, name, "corner"), parameters, truth)
    else:
        marginals = _marginals_of_any(posterior_of(idata), parameters, truth)
    axes = triangle(figure, [_with_truth(own) for own in marginals], "parameters")
    for at, marginal in enumerate(marginals):
        (_bars if len(marginal.shown.ticks) else _density)(axes[at, at], marginal)
        axes[at, at].set_ylim(bottom=0)
        if marginal.truth is not None:
            axes[at, at].axvline(marginal.truth, **_TRUTH)
    for row, column in below_diagonal(len(marginals)):
        _joint(axes[row, column], marginals[column], marginals[row])
    entries: dict[str, Any] = {"posterior": Patch(color=MAIN, alpha=0.5)}
    if any(own.prior is None or len(own.prior) for own in marginals):
        entries["prior"] = Line2D([], [], **_PRIOR)
    if any(own.truth is not None for own in marginals):
        entries["true value"] = Line2D([], [], **_TRUTH)
    legend(axes, entries, loc=legend_place(axes))
    return axes


def _marginals(fit: Fit, names: Names, truth: Mapping[str, Any] | None) -> list[_Marginal]:
    space, marginals = fit.forward.inputs, []
    if not fit.sampled_names:
        raise ValueError(
            "Every input is a control or is fixed, so there is no posterior of parameters to draw."
        )
    true_values = _true_values(fit, truth)
    for name in chosen(names, fit.sampled_names, "parameter"):
        draws = fit.parameters[name].reshape(np.prod(fit.shape), -1).T
        labels = [f"{name} [{label}]" for label in fit.calibration.aligned.experiment_labels]
        for at, own in enumerate(draws):
            whole = replace(Scale.of_input(space, name), label=labels[at] if len(draws) > 1 else name)
            true = true_values[name][at] if name in true_values else None
            marginals.append(_Marginal(own, fit.prior_draws.get(name), true, whole, _zoomed(whole, own)))
    return marginals


def _marginals_of_any(
    posterior: xr.Dataset, names: Names, truth: Mapping[str, Any] | None
) -> list[_Marginal]:
    names = (
        parameter_names(posterior, MOST_SIDES)
        if names is None
        else [names]
        if isinstance(names, str)
        else names
    )
    if not (entries := entries_of(posterior, names)):
        raise ValueError("No parameter is chosen, or none varies, so there is nothing to draw.")
    true_values: dict[str, float] = {}
    for name, value in () if truth is None else truth.items():
        labels = list(entries_of(posterior, [name]))
        if name in posterior and posterior[name].ndim == 3:
            value = in_order(value, posterior[posterior[name].dims[2]].values.tolist(), f"truth[{name!r}]")
        if np.size(value) not in (1, len(labels)):
            raise ValueError(
                f"truth has {np.size(value)} values for {name!r}, but the posterior has {len(labels)}."
            )
        true_values |= zip(labels, np.broadcast_to(np.ravel(value).astype(float), len(labels)), strict=True)
    return [_covering(label, own.ravel(), true_values.get(label)) for label, own in entries.items()]


def _covering(label: str, draws: np.ndarray, truth: float | None) -> _Marginal:
    """Return a marginal with no prior, on an axis that suits its draws."""
    if not np.isfinite(draws).all():
        raise ValueError(f"Some draws of {label!r} are not finite. Choose others with parameters=.")
    is_whole, draws = draws.dtype.kind in "biu", draws.astype(float)
    first, last = (int(end(draws if truth is None else np.append(draws, truth))) for end in (np.min, np.max))
    if is_whole and last - first < _MOST_BARS:
        scale = Scale(label, ticks=range(first, last + 1))
        return _Marginal(draws - first, np.empty(0), None if truth is None else truth - first, scale, scale)
    least, most = np.quantile(draws, [0.001, 0.999])
    is_log = least > 0 and most > _LONG_TAIL * np.median(draws) and (truth is None or truth > 0)
    margin = 0.0 if most > least else abs(least) / 10 or 1.0
    scale = Scale(label, is_log=bool(is_log), limits=(least - margin, most + margin))
    return _Marginal(draws, np.empty(0), truth, scale, scale)


def _true_values(fit: Fit, truth: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    values = {}
    for given, value in () if truth is None else truth.items():
        (name,) = chosen([given], list(fit.parameters), "parameter in truth")
        count = fit.parameters[name].shape[-1]
        if count > 1:
            value = in_order(value, fit.calibration.aligned.experiment_labels, f"truth[{name!r}]")
        own = fit.forward.inputs.to_values({name: np.ravel(value)}, [name]).ravel()
        if len(own) not in (1, count):
            raise ValueError(f"truth has {len(own)} values for {name!r}, but the posterior has {count}.")
        values[name] = np.broadcast_to(own, count)
    return values


def _zoomed(whole: Scale, draws: np.ndarray, margin: float = 0.25) -> Scale:
    if whole.limits is None:
        return whole
    lower, upper = whole.straightened(whole.limits)
    least, most = whole.straightened(np.quantile(draws, [0.001, 0.999]))
    if not 0 < most - least < (upper - lower) / 2:
        return whole
    ends = whole.unstraightened([least - margin * (most - least), most + margin * (most - least)])
    return replace(whole, limits=tuple(ends.clip(*whole.limits)))


def _with_truth(marginal: _Marginal) -> Scale:
    """Widen the axis to a true value that the posterior has missed."""
    scale, truth = marginal.shown, marginal.truth
    if scale.limits is None or truth is None or scale.limits[0] < truth < scale.limits[1]:
        return scale
    return scale.covering(truth).padded()


def _centres(scale: Scale, n_bins: int) -> np.ndarray:
    """Return the bins' centres, with the outer two moved to the limits so that no strip stays blank."""
    points = scale.spaced(2 * n_bins + 1)
    return np.concatenate([points[:1], points[3:-3:2], points[-1:]])


def _density(ax: Axes, marginal: _Marginal) -> None:
    x, density = (
        _centres(marginal.shown, _BINS[1]),
        smoothed_density([marginal.shown], [marginal.draws], _BINS[1]),
    )
    ax.fill_between(x, density, color=MAIN, alpha=0.5, linewidth=0)
    whole, prior = marginal.whole, marginal.prior
    if prior is None:
        ax.plot(whole.spaced(2), np.full(2, 1 / np.ptp(whole.straightened(whole.limits))), **_PRIOR)
    elif len(prior) >= _FEWEST_PRIOR_DRAWS:
        own = _zoomed(whole, prior)
        ax.plot(_centres(own, _BINS[1]), smoothed_density([own], [prior], _BINS[1]), **_PRIOR)


def _bars(ax: Axes, marginal: _Marginal) -> None:
    edges = bin_edges(marginal.shown, 0)
    codes = np.arange(len(edges) - 1)
    ax.bar(codes, np.histogram(marginal.draws, edges, density=True)[0], color=MAIN, alpha=0.5)
    prior = codes if marginal.prior is None else marginal.prior
    if len(prior):
        ax.hlines(np.histogram(prior, edges, density=True)[0], edges[:-1], edges[1:], **_PRIOR)


def _joint(ax: Axes, across: _Marginal, up: _Marginal) -> None:
    scales, draws = [across.shown, up.shown], [across.draws, up.draws]
    if any(len(scale.ticks) for scale in scales):
        kept = evenly(len(across.draws), _MOST_DOTS)
        x, y = (scales[at].jittered(draws[at][kept], at) for at in (0, 1))
        ax.scatter(x, y, s=3, color=MAIN, alpha=0.3, linewidths=0)
    else:
        density = smoothed_density(scales, draws, _BINS[2])
        x, y = (_centres(scale, _BINS[2]) for scale in scales)
        # Levels come from the draws, since smoothing spreads the mass beyond them.
        at_draws = interpn((x, y), density, np.column_stack(draws), bounds_error=False, fill_value=None)
        levels = np.quantile(at_draws, 1 - np.array(_MASSES))
        for level, alpha in zip(levels, (0.3, 0.6), strict=True):
            ax.contourf(x, y, density.T, [level * (1 - 1e-9), np.inf], colors=[to_rgba(MAIN, alpha)])
    if across.truth is not None and up.truth is not None:
        ax.plot(across.truth, up.truth, "+", color=ACCENT, markersize=9, markeredgewidth=1.8)
