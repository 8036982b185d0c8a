"""The posteriors that a corner plot shows, read from one result or several, each on an axis that suits it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_calib.analysis.kinds import entries_of, kind_of, parameter_names, posterior_of
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import match_names
from pymc_calib.data.pairing import in_order
from pymc_calib.data.units import Units
from pymc_calib.models.fit import Fit
from pymc_calib.plots.pairs import MOST_SIDES
from pymc_calib.plots.scales import Scale
from pymc_calib.plots.sources import Names, calibration_of, chosen

_MOST_BARS = 12  # Whole numbers over a wider range are drawn as a density.
_THIN_TAIL = (
    0.03  # The outer 2% of draws span this share of the range or more, unless they lie against a bound.
)
_PRIOR_DRAWS = 4096
_LONG_TAIL = 20  # Positive draws that reach so many times their median get a logarithmic axis.


@dataclass(frozen=True, eq=False)
class Marginal:
    """``prior`` is None for the default, which is uniform along ``whole``. ``shown`` is zoomed in."""

    draws: np.ndarray
    prior: np.ndarray | None
    truth: float | None
    whole: Scale
    shown: Scale


def marginals_of(
    results: Sequence[Any], names: Names, truth: Mapping[str, Any] | None, name: str | None
) -> list[list[Marginal | None]]:
    """Return, for each parameter that any result has, each one's marginal. All are in the terms of one axis."""
    sources = [
        calibration_of(own, name, "corner") if kind_of(own, name) == "calibration" else posterior_of(own)
        for own in results
    ]
    names = [names] if isinstance(names, str) else names
    by_label: dict[str, list[Marginal | None]] = {}
    for at, source in enumerate(sources):
        wanted = None if names is None else _own(names, source, sources)
        if names is not None and len(names) and not wanted:
            continue
        true = (
            None if truth is None else {key: truth[key] for key in _own(list(truth.keys()), source, sources)}
        )
        read: Any = _marginals if isinstance(source, Fit) else _marginals_of_any
        for own in read(source, wanted, true):
            by_label.setdefault(own.whole.label, [None] * len(sources))[at] = own
    return [_alike(row) for row in by_label.values()]


def _own(names: Sequence[str], source: Fit | xr.Dataset, sources: Sequence[Fit | xr.Dataset]) -> list[str]:
    """Leave out the names that only other results have. One that none has is kept, and so is refused."""

    def has(own: Fit | xr.Dataset, name: str) -> bool:
        known = own.sampled_names if isinstance(own, Fit) else list(own.data_vars)
        return match_names([name, str(name).partition("[")[0]], known).max() >= 0

    return [name for name in names if has(source, name) or not any(has(own, name) for own in sources)]


def _alike(row: list[Marginal | None]) -> list[Marginal | None]:
    """Give marginals of one parameter the same categories, or the same kind of axis."""
    scales = [own.whole for own in row if own]
    if len(units := {own.unit for own in scales} - {""}) > 1:
        warn(
            f"{scales[0].label!r} has the units {listed(sorted(units))} in different results. Nothing is converted."
        )
    if all(len(own.ticks) for own in scales):
        ticks = list(dict.fromkeys(tick for own in scales for tick in own.ticks))
        if all(isinstance(own.ticks, range) for own in scales):
            ticks = list(range(min(ticks), max(ticks) + 1))
        return [own and _recoded(own, np.array([*map(ticks.index, own.whole.ticks)]), ticks) for own in row]
    if any(len(own.ticks) and not isinstance(own.ticks, range) for own in scales):
        raise ValueError(
            f"{scales[0].label!r} is a category in one result and a number in another. Choose others with parameters=."
        )
    is_log = all(own.is_log for own in scales)
    return [own and _straightened(own, is_log) for own in row]


def _recoded(own: Marginal, codes: np.ndarray, ticks: list[Any]) -> Marginal:
    scale, prior = replace(own.whole, ticks=ticks), np.arange(len(codes)) if own.prior is None else own.prior
    truth = None if own.truth is None else codes[int(own.truth)]
    return Marginal(codes[own.draws.astype(int)], codes[prior.astype(int)], truth, scale, scale)


def _straightened(own: Marginal, is_log: bool) -> Marginal:
    if ticks := own.whole.ticks:
        return _covering(
            own.whole.label, own.draws + ticks[0], None if own.truth is None else own.truth + ticks[0]
        )
    if own.whole.is_log == is_log:
        return own
    whole, shown = (replace(scale, is_log=is_log) for scale in (own.whole, own.shown))
    return Marginal(own.draws, np.empty(0), own.truth, whole, shown)


def _marginals(fit: Fit, names: Names, truth: Mapping[str, Any] | None) -> list[Marginal]:
    space, marginals = fit.forward.inputs, []
    if not fit.sampled_names:
        raise ValueError(
            "Every input is a control or is fixed, so there is no posterior of parameters to draw."
        )
    true_values, priors = _true_values(fit, truth), {**fit.prior_draws, **_constrained_priors(fit)}
    for name in chosen(names, fit.sampled_names, "parameter"):
        draws = fit.parameters[name].reshape(np.prod(fit.shape), -1).T
        labels = [f"{name} [{label}]" for label in fit.calibration.aligned.experiment_labels]
        for at, own in enumerate(draws):
            whole = replace(
                Scale.of_input(space, name, fit.units), label=labels[at] if len(draws) > 1 else name
            )
            true = true_values[name][at] if name in true_values else None
            marginals.append(Marginal(own, priors.get(name), true, whole, zoomed(whole, own)))
    return marginals


def _constrained_priors(fit: Fit) -> dict[str, np.ndarray]:
    """Return draws of the priors that a constraint reshapes, or none where their new shape is unknown."""
    prior, space = fit.input_prior, fit.forward.inputs
    names = [name for name in prior.constraint.names if name in fit.sampled_names]
    is_unknown = any(
        name not in fit.parameters or not len(fit.prior_draws.get(name, [0]))
        for name in prior.constraint.names
    )
    if is_unknown or not names:
        return dict.fromkeys(names, np.empty(0))
    values = space.unit_to_values(replace(prior, whole=()).draw(_PRIOR_DRAWS, np.random.default_rng(0)))
    return {name: values[:, space.find(name)] for name in names}


def _marginals_of_any(
    posterior: xr.Dataset, names: Sequence[str] | None, truth: Mapping[str, Any] | None
) -> list[Marginal]:
    names = parameter_names(posterior, MOST_SIDES) if names is None else names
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
    units = Units.found_in(posterior)
    return [
        _covering(label, own.ravel(), true_values.get(label), units.of(label))
        for label, own in entries.items()
    ]


def _covering(label: str, draws: np.ndarray, truth: float | None, unit: str = "") -> Marginal:
    """Return a marginal with no prior, on an axis that suits its draws."""
    if not np.isfinite(draws).all():
        raise ValueError(f"Some draws of {label!r} are not finite. Choose others with parameters=.")
    is_whole, draws = draws.dtype.kind in "biu", draws.astype(float)
    first, last = (int(end(draws if truth is None else np.append(draws, truth))) for end in (np.min, np.max))
    if is_whole and last - first < _MOST_BARS:
        scale = Scale(label, ticks=range(first, last + 1))
        return Marginal(draws - first, np.empty(0), None if truth is None else truth - first, scale, scale)
    least, most = np.quantile(draws, [0.001, 0.999])
    is_log = least > 0 and most > _LONG_TAIL * np.median(draws) and (truth is None or truth > 0)
    if not is_log:
        least, most = _past_the_tails(draws, least, most)
    margin = 0.0 if most > least else abs(least) / 10 or 1.0
    scale = Scale(label, is_log=bool(is_log), limits=(least - margin, most + margin), unit=unit)
    return Marginal(draws, np.empty(0), truth, scale, scale)


def _past_the_tails(draws: np.ndarray, least: float, most: float) -> tuple[float, float]:
    """Widen the limits where the draws thin out. A density is reflected at a limit, which suits only a bound."""
    tails = np.abs(np.quantile(draws, [0.02, 0.98]) - [least, most])
    below, above = np.where(tails > _THIN_TAIL * (most - least), tails, 0).clip(max=0.1 * (most - least))
    return (max(least - below, 0) if least >= 0 else least - below), most + above


def _true_values(fit: Fit, truth: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    values = {}
    for given, value in () if truth is None else truth.items():
        (name,) = chosen([given], list(fit.parameters), "parameter in truth")
        count = fit.parameters[name].shape[-1]
        if count > 1:
            value = in_order(value, fit.calibration.aligned.experiment_labels[:count], f"truth[{name!r}]")
        own = fit.forward.inputs.to_values({name: np.ravel(value)}, [name]).ravel()
        if len(own) not in (1, count):
            raise ValueError(f"truth has {len(own)} values for {name!r}, but the posterior has {count}.")
        values[name] = np.broadcast_to(own, count)
    return values


def zoomed(whole: Scale, draws: np.ndarray, margin: float = 0.25) -> Scale:
    if whole.limits is None:
        return whole
    lower, upper = whole.straightened(whole.limits)
    least, most = whole.straightened(np.quantile(draws, [0.001, 0.999]))
    if not 0 < most - least < (upper - lower) / 2:
        return whole
    ends = whole.unstraightened([least - margin * (most - least), most + margin * (most - least)])
    return replace(whole, limits=tuple(ends.clip(*whole.limits)))
