"""How well the emulator predicts runs that it has not seen."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.analysis.labelling import apart_from, unit_points
from pymc_calib.data.aliases import Values
from pymc_calib.data.coordinates import input_coords, output_coords
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import counted
from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import by_run
from pymc_calib.forward.cross_validation import (
    DEFAULT_FOLDS,
    counts_of,
    enough_of,
    folds_of,
    mean_of_known,
    on_grid,
    refits,
)
from pymc_calib.forward.draws import Draws, spaced
from pymc_calib.forward.gp_emulator import MOST_EXACT_RUNS
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.models.training import recipe_of
from pymc_calib.storage.limits import check_fits_in_memory

# As many as an Emulator averages over by default.
_HYPER_DRAWS = 32
# An output whose spread is under this share of the largest in its series is as good as constant.
_SMALLEST_SPREAD = 1e-3
_IN_UNITS = ("simulator", "mean", "sd", "error", "rmse", "gp_rmse", "basis_rmse")
_ADVICE = {
    "basis": "The basis limits the accuracy: raise n_components, or add runs so that more can be predicted.",
    "gp": "The Gaussian processes limit the accuracy: add runs (see next_runs).",
}


class _Trial(NamedTuple):
    """The runs to predict, on the emulator's grid; how much each counts; and who predicts which of them."""

    method: str
    rows: np.ndarray
    unit: np.ndarray
    outputs: np.ndarray
    sd: np.ndarray | None
    counts: np.ndarray
    predictors: Iterable[tuple[np.ndarray, Draws]]


def validate(
    idata: xr.DataTree | Emulator,
    *,
    folds: int | Values | None = None,
    holdout: Ensemble | None = None,
    probability: float = 0.9,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> xr.Dataset:
    """Predict runs that the emulator has not seen: by default its own, in five folds.

    For each fold, everything is chosen and fitted afresh on the other runs, so this takes about four times as long
    as the fit did. Hyperparameters that were sampled are refitted at their mode. Replicates, and runs that lie far
    closer together than new runs would, share a fold and count once in the single values. Of a large ensemble, up to
    2,000 runs are predicted.

    Parameters
    ----------
    idata : DataTree or Emulator
        The result of an emulator or calibration model.
    folds : int or array, optional
        Leave out each of this many random groups of runs in turn; or give a group's label for each run.
    holdout
        Other runs of the simulator, to predict in place of the emulator's own.
    probability
        That of the central intervals whose coverage is counted.
    random_seed
        Deals the runs into other folds than the default ones.
    name
        Which ensemble, if the model had several.

    Returns
    -------
    xarray.Dataset
        Shaped (run, output), in your units: ``simulator``; the emulator's ``mean`` and ``sd``; ``error``, which is
        ``simulator - mean``; and ``standardised``, the error over its predicted size, which includes the run's own
        noise. With ``log_outputs``, that is the error of the logarithm. Each input is a coordinate along ``run``.

        Shaped (output,): ``rmse``; its parts ``basis_rmse`` and ``gp_rmse``; ``coverage``; and ``varies``,
        which is false for an output that is nearly constant. Those are left out of ``overall_coverage``.

        Single values: ``relative_error``, the RMS error over the spread of the emulator's runs; its parts
        ``basis_error``, ``gp_error`` and ``noise_error``, which add in squares; ``overall_coverage``; and
        ``limited_by``, which is "basis" or "gp". The attributes are ``method``, ``probability``, ``emulator``,
        which says what form it has, and ``summary``.

    Raises
    ------
    TypeError
        If ``idata`` is neither a result nor an :class:`Emulator`, or ``holdout`` is no :class:`Ensemble`.
    ValueError
        If both ``folds`` and ``holdout`` are given, or either does not fit the runs.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> bool(pmc.validate(emulator)["relative_error"] < 0.01)
    True
    """
    fit = read_fit(idata, name)
    if not isinstance(probability, Real) or not 0 < probability < 1:
        raise ValueError(f"probability is {probability!r}, but must lie between 0 and 1, such as 0.9.")
    if folds is not None and holdout is not None:
        raise ValueError("Give folds or holdout, not both. With neither, there are five folds.")
    with one_blas_thread():
        trial = _own_runs(fit, folds, random_seed) if holdout is None else _held_out(fit, holdout)
    check_fits_in_memory(
        14.0 * trial.outputs.size,
        f"Validating {trial.outputs.shape[1]:,} outputs of {len(trial.rows):,} runs",
        "Pass a smaller holdout.",
    )
    with one_blas_thread():
        variables = _scores(fit, trial, probability)
    taken = [*variables, "run"]
    coords = apart_from(output_coords(fit.forward.outputs.index), taken)
    coords |= input_coords(fit.forward.inputs, trial.unit, "run", taken=[*taken, *coords])
    form = "; ".join([counted(fit.forward.n_components, "component"), *fit.forward.describe()])
    summary = (
        f"The {trial.method} error is {100 * variables['relative_error']:.2g}% of the runs' spread, and "
        f"{100 * probability:g}% intervals cover {variables['overall_coverage']:.0%}. "
        f"{_ADVICE[variables['limited_by']]} The emulator has {form}."
    )
    attrs = {"method": trial.method, "probability": probability, "emulator": form, "summary": summary}
    result = xr.Dataset(variables, coords | {"run": trial.rows}, attrs)
    return fit.units.on(result, fit.forward.outputs.index, _IN_UNITS)


def _own_runs(fit: Fit, folds: Any, random_seed: Any) -> _Trial:
    runs = fit.forward.ensemble
    groups = _groups(folds, runs, random_seed)
    if not groups.any() or runs.n_runs - np.bincount(groups).max() < 2:
        raise ValueError(
            "A fold leaves under two runs to refit the emulator to. Use more folds, or a holdout."
        )
    used = enough_of(groups, MOST_EXACT_RUNS)
    rows = np.flatnonzero(used >= 0)
    rows = rows[spaced(len(rows), MOST_EXACT_RUNS)]
    models = refits(recipe_of(fit.draws.median()), runs, used)
    return _Trial(
        "leave-one-out" if groups.max() + 1 == runs.n_runs else f"{groups.max() + 1}-fold",
        *(rows, runs.unit_design[rows], runs.outputs[rows]),
        None if runs.sd is None else runs.sd[rows],
        counts_of(runs)[rows],
        ((np.flatnonzero(np.isin(rows, own)), Draws.of(forward)) for own, forward in models),
    )


def _groups(folds: Any, runs: Ensemble, random_seed: Any) -> np.ndarray:
    n_runs = runs.n_runs
    if np.ndim(folds) == 0:
        if folds is not None and checked_count("folds", folds, least=2) > n_runs:
            raise ValueError(
                f"folds is {folds}, but there are only {n_runs} runs. Lower it, or leave it out."
            )
        return folds_of(runs, folds or DEFAULT_FOLDS, 0 if random_seed is None else random_seed)
    if np.shape(folds) != (n_runs,):
        raise ValueError(
            f"folds has shape {np.shape(folds)}. Give a number, or a label for each of {n_runs} runs."
        )
    groups, labels = pd.factorize(pd.Series(by_run(folds, "folds")), use_na_sentinel=False)
    if len(labels) < 2:
        raise ValueError(
            "folds puts every run in one group, which leaves none to predict from. Use two or more."
        )
    return groups


def _held_out(fit: Fit, holdout: Ensemble) -> _Trial:
    if not isinstance(holdout, Ensemble):
        raise TypeError(
            f"holdout must be an Ensemble, not a {type(holdout).__name__}. Wrap it in Ensemble(...)."
        )
    ensemble = fit.forward.ensemble
    if ensemble.fidelity is not None and holdout.fidelity is not None:
        if not (is_finest := holdout.fidelity == ensemble._level).any():
            raise ValueError(
                f"The emulator predicts fidelity {ensemble._level:g}, but holdout has no such run. Add some."
            )
        holdout = holdout.take(is_finest)
    unit = unit_points(ensemble.inputs, holdout.design)
    space, held = ensemble.output_space, holdout.output_space
    if len(held.given_index) == len(space.given_index) and (held.is_numbered or holdout.is_scalar):
        columns: np.ndarray | None = held.kept
    else:
        columns = space.given_index.rows_named(holdout.index)
    if columns is None or not np.isin(columns, space.kept).any():
        raise ValueError(
            f"The held-out outputs lie at {holdout.index}, but the emulator's at {ensemble.index}. Give both "
            "the same index."
        )

    def on_grid(values: np.ndarray, filler: float) -> np.ndarray:
        table = np.full((holdout.n_runs, len(space.given_index)), filler)
        table[:, columns] = values
        return table[:, space.kept]

    outputs = on_grid(holdout.outputs, np.nan)
    if (space.log & (outputs <= 0)).any():
        raise ValueError(
            "The emulator has log_outputs, but some held-out outputs are not positive. Leave them out."
        )
    rows = np.arange(holdout.n_runs)
    return _Trial(
        *("held-out", rows, unit, outputs),
        None if holdout.sd is None else on_grid(holdout.sd, 0.0),
        np.ones(len(rows)),
        [(rows, fit.draws.thinned(_HYPER_DRAWS))],
    )


def _predictions(fit: Fit, trial: _Trial) -> np.ndarray:
    """Return (4, runs, outputs): the modelled mean and variance, the best that the basis allows, and its leverage."""
    space, tables = fit.forward.outputs, np.empty((4, *trial.outputs.shape))
    for rows, draws in (own for own in trial.predictors if len(own[0])):
        forward, readout = draws.forward, Readout(draws.forward)
        mean, variance = on_grid(
            readout, *draws.deviations(forward.features(trial.unit[rows]), readout.deviations)
        )
        span = np.linalg.qr(forward.span * (forward.outputs.scale / space.scale)[:, None])[0]
        by_gp = _projected((space.modelled(trial.outputs[rows]) - mean) / space.scale, span)
        tables[:, rows] = np.broadcast_arrays(
            mean, variance, mean + by_gp * space.scale, (span**2).sum(axis=1)
        )
    return tables


def _scores(fit: Fit, trial: _Trial, probability: float) -> dict[str, Any]:
    space, known, readout = fit.forward.outputs, ~np.isnan(trial.outputs), Readout(fit.forward)
    predicted, expected, best, leverage = _predictions(fit, trial)
    mean, variance = space.moments_in_units(predicted, expected)
    mean, predicted = readout.limited(mean), np.where(space.log, predicted, readout.limited(predicted))
    # From here on, in the units of the standardised outputs.
    missed, by_gp = (
        (space.modelled(trial.outputs) - predicted) / space.scale,
        (best - predicted) / space.scale,
    )
    noise = (
        np.where(known, 0.0 if trial.sd is None else trial.sd / space.error_scale(trial.outputs), np.nan) ** 2
    )
    # An output that never varies is predicted to rounding, with a variance of 0.
    rounding = 4 * np.spacing(np.abs(space.center)) / space.scale + 1e-12
    standardised = missed / np.maximum(np.sqrt(expected / space.scale**2 + noise), rounding)
    covered = np.where(known, np.abs(standardised) <= ndtri(0.5 + probability / 2), np.nan)

    def overall(table: np.ndarray) -> float:
        return np.nansum(trial.counts[:, None] * table) / (trial.counts @ ~np.isnan(table)).sum()

    squares = {
        "relative_error": overall(missed**2),
        "basis_error": overall((missed - by_gp) ** 2 - noise * (1 - leverage)),
        "gp_error": overall(by_gp**2 - noise * leverage),
        "noise_error": overall(noise),
    }
    runs = fit.forward.ensemble.standardised**2
    spreads = pd.Series(np.sqrt(mean_of_known(runs, axis=0)) * space.scale)
    varies = (spreads > _SMALLEST_SPREAD * spreads.groupby(space.index.series).transform("max")).to_numpy()
    error, dims, best = trial.outputs - mean, ("run", "output"), space.in_units(best)
    tables = {"simulator": trial.outputs, "mean": mean, "sd": np.sqrt(variance), "error": error}
    parts = {"rmse": error, "basis_rmse": trial.outputs - best, "gp_rmse": best - space.in_units(predicted)}
    return {
        **{key: (dims, values) for key, values in tables.items()},
        "standardised": (dims, standardised),
        **{key: ("output", np.sqrt(mean_of_known(values**2, axis=0))) for key, values in parts.items()},
        "coverage": ("output", mean_of_known(covered, axis=0)),
        "varies": ("output", varies),
        **{key: np.sqrt(max(value, 0) / np.nanmean(runs)) for key, value in squares.items()},
        "overall_coverage": overall(covered[:, varies] if known[:, varies].any() else covered),
        "limited_by": "basis" if squares["basis_error"] > max(squares["gp_error"], 1e-24) else "gp",
    }


def _projected(values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the part of each row that the orthogonal ``vectors`` can express, with the same gaps."""
    weights, gaps = values @ vectors / (vectors**2).sum(axis=0), np.isnan(values)
    for run in np.flatnonzero(gaps.any(axis=1)):
        weights[run] = np.linalg.lstsq(vectors[~gaps[run]], values[run, ~gaps[run]])[0]
    return np.where(gaps, np.nan, weights @ vectors.T)
