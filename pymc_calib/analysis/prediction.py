"""Predictions of a calibrated model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.analysis.kinds import kind_of
from pymc_calib.analysis.labelling import readout_at, unit_points
from pymc_calib.analysis.outcomes import (
    Targets,
    among_experiments,
    draw_outcomes,
    known_noise,
    shifted,
    unit_errors,
)
from pymc_calib.analysis.stochastic import predict_statistics, term_of
from pymc_calib.data.aliases import Table, Values
from pymc_calib.data.coordinates import input_coords, output_coords
from pymc_calib.data.messages import listed
from pymc_calib.data.pairing import at_entries, in_order, in_rows, labels_of
from pymc_calib.data.readers.tables import as_table
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.storage.limits import TimeLimitError, check_fits_in_memory

_MOST_SECONDS = 3600.0


def predict(
    idata: xr.DataTree,
    *,
    controls: Table | None = None,
    index: Table | None = None,
    sd: Values | None = None,
    simulator: AnySimulator | None = None,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> xr.Dataset:
    """Draw the simulator, the discrepancy and reality, once for each draw of a calibration's posterior.

    The draws are joint, and carry all the uncertainty: of the parameters, the hyperparameters, the emulator, the
    components that it leaves out, and the discrepancy. For fewer draws, pass ``idata.isel(draw=slice(0, None, 10))``.

    Parameters
    ----------
    idata
        The result of a calibration model, or of a model with a stochastic simulator's likelihood.
    controls : dict or DataFrame, optional
        A row for each experiment to predict; by default the observed experiments.
    index : list or table, optional
        Where to predict the outputs; by default the simulator's grid.
    sd : float or array, optional
        The noise of a new measurement, in the outputs' units: a number, or one for each output.
    simulator
        The one that was calibrated, if there was no emulator. The result holds its outputs at the observed entries.
        Elsewhere each draw takes a call for each experiment, and a reopened result needs it here.
    random_seed
        Fixes the draws.
    name
        Which ensemble or likelihood, if the model had several.

    Returns
    -------
    xarray.Dataset
        ``simulator``, ``discrepancy`` and their sum ``reality``, in your units, shaped (chain, draw, experiment,
        output). With neither ``controls`` nor ``index``, they are at the observed entries, and shaped (chain, draw,
        output). ``observation`` adds noise where that is known: if ``sd`` is given, at the observed entries, if the
        model learnt its level, or if each series has one stated sd. Errors that are correlated count as discrepancy,
        so sums and means of the draws have the right spread.

        For a stochastic simulator: the statistics of one run as ``simulator``, and with the tolerance as
        ``observation``; and if you pass the ``simulator``, its ``raw`` outputs.

    Raises
    ------
    TypeError
        If ``idata`` is not the DataTree that sampling returns.
    ValueError
        If it is not that of a calibration, ``controls`` or ``index`` does not fit the model, a parameter that
        differs by experiment is needed at a new one, or ``simulator`` is lacking or does not give the stored outputs.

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
    >>> reality = pmc.predict(idata, index=[0.125], random_seed=0)["reality"]
    >>> round(float(reality.mean()), 1)
    0.6
    """
    rng = np.random.default_rng(random_seed)
    if kind_of(idata, name) == "stochastic":
        return predict_statistics(term_of(idata, name, controls=controls, index=index, sd=sd), simulator, rng)
    fit = read_fit(idata, name, simulator)
    aligned, at_observed = fit.calibration.aligned, controls is None and index is None
    outputs = fit.calibration.readout if at_observed else readout_at(fit.forward, index)
    coords: dict[str, Any] = output_coords(outputs.space.index)
    new = aligned.unit_controls[:0]
    if at_observed:
        rows, dims = aligned.experiment, ["output"]
        unit, labels = aligned.unit_controls[rows], np.array(aligned.experiment_labels)[rows]
    else:
        unit, rows, new = _experiments(fit, controls)
        dims, labels = (
            ["experiment", "output"],
            np.array(aligned.experiment_labels if controls is None else range(len(rows))),
        )
    if aligned.control_names:
        coords |= input_coords(fit.forward.inputs, unit, dims[0], aligned.control_names, taken=coords)
    coords |= {"experiment": (dims[0], labels)} | {
        dim: fit.posterior[dim].to_numpy() for dim in ("chain", "draw")
    }
    shape = (*fit.shape, *([] if at_observed else [len(rows)]), len(outputs.space))
    check_fits_in_memory(
        6.0 * np.prod(shape, dtype=float) + 3.0 * fit.calibration.n_latents * _n_joint(fit, len(new)) ** 2,
        f"Predicting an array of shape {shape}",
        "Ask for fewer outputs with index=, fewer controls, or fewer draws with idata.isel(draw=slice(0, None, 10)).",
    )
    _refuse_slow(fit, len(new))
    noise_sd = None if sd is None else _checked_sd(_paired_sd(sd, fit, outputs, controls, index), shape[2:])
    with one_blas_thread():
        simulated, bias = draw_outcomes(fit, Targets(outputs, rows, new, at_observed), rng)
    variables = {
        "simulator": outputs.limited(unlimited := outputs.in_units(simulated))
    }  # Only rounding is left to cut.
    reality = outputs.in_units(simulated + bias) + (variables["simulator"] - unlimited)
    variables |= {
        "discrepancy": np.subtract(reality, variables["simulator"], out=bias.copy(), where=outputs.space.log),
        "reality": reality,
    }
    if noise_sd is not None:
        variables["observation"] = reality + noise_sd * unit_errors(
            fit.calibration.observations.nu, shape, rng
        )
    elif (noise := _standardised_noise(fit, outputs, shape, rng, at_observed=at_observed)) is not None:
        variables["observation"] = outputs.in_units(shifted(fit, outputs.space, simulated + bias, noise))
    draws = xr.Dataset({key: (["chain", "draw", *dims], values) for key, values in variables.items()}, coords)
    return fit.units.on(draws, outputs.space.index, variables)


def _n_joint(fit: Fit, n_new: int) -> int:
    """Return the size of the matrices that are factored for each draw and latent."""
    return 0 if fit.calibration.condensed_rank else fit.calibration.n_experiments + n_new


def _refuse_slow(fit: Fit, n_new: int) -> None:
    size, count = _n_joint(fit, n_new), fit.shape[0] * fit.shape[1]
    seconds = count * fit.calibration.n_latents * size**2 * (3e-8 + 1e-11 * size)
    if n_new > fit.calibration.n_experiments and seconds > _MOST_SECONDS:
        raise TimeLimitError(
            f"Drawing {n_new:,} new experiments jointly, {count:,} times, would take about {seconds / 3600:,.0f} h. "
            "Predict a hundred controls in each call, or pass fewer draws with idata.isel(draw=slice(0, None, 10))."
        )


def _experiments(fit: Fit, controls: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the experiments' unit controls, their rows among observed and new ones, and the new ones."""
    aligned = fit.calibration.aligned
    observed = aligned.unit_controls
    if controls is None:
        return observed, np.arange(len(observed)), observed[:0]
    if not aligned.control_names:
        raise ValueError(
            "These observations have no controls, so leave controls out. Emulator predicts at any inputs."
        )
    inputs, names = fit.forward.inputs, aligned.control_names
    # The simulator itself is as good beyond the bounds as within.
    unit = inputs.to_unit(controls, names) if fit.simulated else unit_points(inputs, controls, names)
    return unit, *among_experiments(fit, unit)


def _paired_sd(sd: Any, fit: Fit, outputs: Readout, controls: Any, index: Any) -> Any:
    """Put labelled errors in the order of the experiments and the outputs."""
    space, experiments = fit.forward.outputs, fit.calibration.aligned.experiment_labels
    rows = None if isinstance(index, Mapping) else labels_of(index)
    by_experiment = np.ndim(sd) == 2 or (len(outputs.space) == 1 and np.size(sd) > 1)
    if not by_experiment or (controls is None and index is None):
        return at_entries(sd, outputs.space.index, space, "sd", rows=rows)
    if isinstance(sd, xr.DataArray) and "experiment" in sd.dims:
        sd = sd.transpose("experiment", ...)
    order = np.arange(len(sd)) if labels_of(sd) is None else pd.Series(range(len(sd)), labels_of(sd))
    if controls is None:
        order = in_order(order, experiments, "sd")
    else:
        order = in_rows(order, labels_of(as_table(controls, "controls")), "sd", "controls")
    if np.ndim(sd) == 2 and len(outputs.space) > 1:
        sd = at_entries(sd, outputs.space.index, space, "sd", rows=rows)
    return np.asarray(sd)[order]


def _checked_sd(sd: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(sd, dtype=float)
    if values.shape not in ((), (1,), shape[-1:], shape) and not (
        shape[-1] == 1 and values.shape == shape[:1]
    ):
        raise ValueError(
            f"sd has shape {values.shape}, but must be one number, or have shape {shape[-1:]} or {shape}."
        )
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(
            f"sd must be positive and finite, but holds {listed(values[~(np.isfinite(values) & (values > 0))])}."
        )
    return values[:, None] if values.ndim and shape[-1] == 1 and values.ndim < len(shape) else values


def _standardised_noise(
    fit: Fit, outputs: Readout, shape: tuple[int, ...], rng: np.random.Generator, *, at_observed: bool
) -> np.ndarray | None:
    observed, nu = fit.calibration, fit.calibration.observations.nu
    if at_observed:
        errors, unit = observed.measurements.errors, unit_errors(nu, shape, rng)
        noise = unit * errors if errors.ndim == 1 else unit @ np.linalg.cholesky(errors).T
        return noise / np.sqrt(fit.noise_precision[..., observed.aligned.noise_group])
    sd = known_noise(fit, outputs.space)
    return None if sd is None else unit_errors(nu, shape, rng) * sd[:, :, None]
