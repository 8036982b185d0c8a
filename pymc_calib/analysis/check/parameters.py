"""What the draws say of each parameter: its bounds, its prior and the discrepancy."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.analysis.check.report import Finding, first_few
from pymc_calib.analysis.outcomes import Targets, draw_outcomes
from pymc_calib.models.fit import Fit
from pymc_calib.models.region import parameter_draws

_NO_NARROWER = 0.9  # A few hundred draws cannot tell this from 1.
# The median distance to a bound, as a share of the range. A sound fit often has some parameter near one.
_NEAR_BOUND, _PRESSED_ON_BOUND = 0.1, 0.02
# The first decile of the distance to a bound, over its median. It is 0.15 if the density falls off exponentially,
# 0.19 for a normal centred on the bound, and 0.25 for one centred one sd inside.
_PILED = 0.25
_STRONG_TRADE_OFF = 0.5  # The discrepancy then explains most of the parameter's variance.
_DRAWS_PER_PATTERN = 12  # With fewer, a regression fits the draws' noise.
_MOST_NAMED = 8


class _Entry(NamedTuple):
    """A parameter, or one experiment's value of it. ``unit`` and ``prior`` are in the unit interval, or codes."""

    name: str
    label: str
    values: np.ndarray
    unit: np.ndarray
    prior: np.ndarray
    is_category: bool


def check_parameters(fit: Fit, thinned: Fit, *, is_emulator_rough: bool) -> tuple[xr.Dataset, list[Finding]]:
    """Return a row for each calibrated parameter, and the findings about them."""
    entries = _entries(fit)
    numbers = [np.full(1, np.nan) if entry.is_category else entry.values for entry in entries]
    table = pd.DataFrame(
        {
            "mean": [values.mean() for values in numbers],
            "sd": [values.std() for values in numbers],
            "width": [_width(entry) for entry in entries],
            "trade_off": _trade_offs(thinned),
        },
        index=pd.Index([entry.label for entry in entries], name="parameter", dtype=object),
        dtype=float,
    )
    findings = _bound_findings(fit, entries)
    if len(wide := table["width"][table["width"] > _NO_NARROWER]):
        advice = (
            "The emulator's uncertainty may hide what the data say, so improve the emulator first."
            if is_emulator_rough
            else "Defend it, or measure outputs that depend on the parameter; `sensitivity` shows which."
        )
        message = (
            f"The posterior is about as wide as the prior, or wider, for {_with_shares(wide)}: the prior decides "
            f"the answer. {advice}"
        )
        findings.append(Finding("uninformed", message, tuple(wide.index), is_warning=False))
    if len(tied := table["trade_off"][table["trade_off"] > _STRONG_TRADE_OFF]):
        message = (
            f"The discrepancy can stand in for {_with_shares(tied, ' of its variance')}, so the answer rests on its "
            "shapes and prior. Try other shapes and `Priors(discrepancy_precision=)`, and report how far it moves."
        )
        findings.append(Finding("trade_off", message, tuple(tied.index), is_warning=False))
    return table.to_xarray(), findings


def _with_shares(shares: pd.Series, of: str = "") -> str:
    return first_few([f"{label} ({share:.0%}{of})" for label, share in shares.items()], _MOST_NAMED)


def _entries(fit: Fit) -> list[_Entry]:
    inputs, entries, constraint = fit.forward.inputs, [], fit.input_prior.constraint
    within = parameter_draws(fit.input_prior, fit.calibration.aligned) if constraint else np.empty((0, 0))
    for name in fit.sampled_names:
        values = fit.parameters[name]
        is_category, columns = name in inputs.categories, values.reshape(-1, values.shape[-1]).T
        if name in constraint.names:
            prior = within[:, inputs.find(name)]
        elif name in fit.prior_draws:
            prior = inputs.values_to_unit(fit.prior_draws[name][:, None], [name])[:, 0]
        else:
            prior = np.arange(len(inputs.categories[name])) if is_category else np.linspace(0, 1, 1001)
        for experiment, own in zip(fit.calibration.aligned.experiment_labels, columns, strict=False):
            label = name if len(columns) == 1 else f"{name}[{experiment}]"
            unit = inputs.values_to_unit(own[:, None], [name])[:, 0]
            entries.append(_Entry(name, label, own, unit, prior, is_category))
    return entries


def _columns(draws: np.ndarray, is_category: bool) -> np.ndarray:
    """Return the draws as one column, or for a category as an indicator of each."""
    return 1.0 * (draws[:, None] == np.unique(draws)) if is_category else draws[:, None]


def _width(entry: _Entry) -> float:
    if not len(entry.prior) or not np.ptp(entry.prior):
        return np.nan
    own, prior = (_columns(draws, entry.is_category).var(axis=0).sum() for draws in (entry.unit, entry.prior))
    return np.sqrt(own / prior)


def _bound_findings(fit: Fit, entries: list[_Entry]) -> list[Finding]:
    pressed: dict[str, str] = {}
    near: dict[str, str] = {}
    for entry in (entry for entry in entries if not entry.is_category):
        for end, side in enumerate(("lower", "upper")):
            if _is_piled(distance := np.abs(entry.unit - end), np.abs(entry.prior - end)):
                own = pressed if np.median(distance) < _PRESSED_ON_BOUND else near
                own[entry.label] = f"{entry.label} ({side}, {fit.forward.inputs.bounds[entry.name][end]:.4g})"
    remedy = (
        f"Unless that is a physical limit, {'widen the bounds' if fit.simulated else 'add runs beyond it'}. If such "
        "values make no sense, the parameter is making up for something else: check the units, and whether the "
        "simulator is biased."
    )
    return [
        Finding(
            "at_bound",
            f"The posterior {verb} a bound of {first_few(list(own.values()), _MOST_NAMED)}. {remedy}",
            tuple(own),
            is_warning=own is pressed,
        )
        for own, verb in ((pressed, "piles up on"), (near, "is cut short by"))
        if own
    ]


def _is_piled(distance: np.ndarray, prior_distance: np.ndarray) -> bool:
    decile, median = np.quantile(distance, [0.1, 0.5])
    near = min(_NEAR_BOUND, np.median(prior_distance) / 2) if len(prior_distance) else _NEAR_BOUND
    return median < near and decile <= _PILED * median


def _trade_offs(fit: Fit) -> list[float]:
    """Return each parameter's adjusted R², in a regression on the discrepancy's main patterns over the draws."""
    observed, entries, n_draws = fit.calibration, _entries(fit), fit.shape[0] * fit.shape[1]
    if not (observed.discrepancy or observed.form.process) or n_draws < _DRAWS_PER_PATTERN:
        return [np.nan] * len(entries)
    bias = draw_outcomes(fit, Targets.observed(fit), np.random.default_rng(0))[1].reshape(n_draws, -1)
    bias /= observed.aligned.space.scale * np.sqrt(observed.measurements.variances)
    patterns, sizes, _ = np.linalg.svd(bias - bias.mean(axis=0), full_matrices=False)
    patterns = patterns[:, sizes > 1e-8 * sizes[0]][:, : n_draws // _DRAWS_PER_PATTERN]
    shares = []
    for entry in entries:
        columns = _columns(entry.unit, entry.is_category)
        centred = columns - columns.mean(axis=0)
        left = 1 - ((patterns.T @ centred) ** 2).sum() / (centred**2).sum() if np.ptp(entry.unit) else 1.0
        shares.append(max(0.0, 1 - left * (n_draws - 1) / (n_draws - 1 - patterns.shape[1])))
    return shares
