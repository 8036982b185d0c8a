"""The groups that ArviZ reads: leave-one-observation-out log likelihoods, and predictive draws."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_calib.analysis.latents import residuals_by_chunk
from pymc_calib.analysis.prediction import predict
from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.data.coordinates import (
    OBSERVATIONS,
    added_to_group,
    entry_coords,
    observed_table,
    prefixed,
)
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.storage.limits import check_fits_in_memory


def log_likelihood(
    idata: xr.DataTree, *, simulator: AnySimulator | None = None, name: str | None = None
) -> xr.DataTree:
    """Return a copy of a calibration's result that ``arviz.loo`` and ``arviz.compare`` can read.

    The emulator and the discrepancy correlate the observations, so each value is log p(y_i | the other
    observations, the runs, the draw). It is a density in your units, so models of the same observations can be
    compared whatever their scaling, basis or discrepancy.

    Parameters
    ----------
    idata
        The result of a calibration model. It is left as it is.
    simulator
        As in :func:`predict`. It is needed only if ``calib_outputs`` was left out of the result.
    name
        Which ensemble, if the model had several. It prefixes the new variable and its coordinates, so call
        this once for each, and give ArviZ a ``var_name``.

    Returns
    -------
    xarray.DataTree
        With ``calib_observations`` added to the groups ``log_likelihood``, shaped (chain, draw, output), and
        ``observed_data``. ``output`` is each observation's position among those that you gave.

    Raises
    ------
    TypeError
        If ``idata`` is not the DataTree that sampling returns.
    ValueError
        If it is not that of a calibration.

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
    >>> pmc.log_likelihood(idata)["log_likelihood"]["calib_observations"].shape
    (2, 100, 5)
    """
    fit = read_calibration(idata, name, simulator)
    values, log_scale = fit.calibration.aligned.values, np.log(fit.calibration.aligned.error_scale)
    shape = (*fit.shape, len(values))
    check_fits_in_memory(
        2.0 * np.prod(shape, dtype=float),
        f"A log likelihood of shape {shape}",
        "Pass fewer draws, with idata.isel(draw=slice(0, None, 10)).",
    )
    with one_blas_thread():
        chunks = [own.log_density - log_scale for own, _ in residuals_by_chunk(fit)]
    return _with_group(idata, "log_likelihood", fit, np.concatenate(chunks).reshape(shape), name)


def posterior_predictive(
    idata: xr.DataTree,
    *,
    simulator: AnySimulator | None = None,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> xr.DataTree:
    """Return a copy of a calibration's result that ArviZ's predictive plots can read.

    It stands in for ``pm.sample_posterior_predictive``. The draws are the ``observation`` of :func:`predict`: the
    same experiments, measured again.

    Parameters
    ----------
    idata, simulator, name
        As in :func:`log_likelihood`.
    random_seed
        Fixes the draws.

    Returns
    -------
    xarray.DataTree
        With ``calib_observations`` added to the groups ``posterior_predictive`` and ``observed_data``.

    Raises
    ------
    TypeError, ValueError
        As :func:`log_likelihood`.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> observations = pmc.Observations([0.9, 1.0, 1.1], sd=0.1)
    >>> model = pmc.calibration_model(lambda theta: theta[0], observations, bounds={"level": (0, 2)})
    >>> idata = pmc.sample(model, draws=100, chains=2, cores=1, random_seed=0, progressbar=False)
    >>> pmc.posterior_predictive(idata)["posterior_predictive"]["calib_observations"].shape
    (2, 100, 3)
    """
    fit: Any = read_calibration(idata, name, simulator)
    draws = predict(fit, random_seed=random_seed)["observation"].to_numpy()
    return _with_group(idata, "posterior_predictive", fit, draws, name)


def _with_group(
    idata: xr.DataTree, group: str, fit: Fit, values: np.ndarray, name: str | None
) -> xr.DataTree:
    """Return a copy with the observations, and with some ``values`` (chain, draw, output) of theirs as a group."""
    observed = observed_table(fit.forward.inputs, fit.calibration.aligned, fit.units)
    drawn = observed.expand_dims({dim: fit.posterior[dim].to_numpy() for dim in ("chain", "draw")})
    drawn, result = drawn.copy(data={OBSERVATIONS: values}), idata.copy()
    if group == "log_likelihood":
        drawn[OBSERVATIONS].attrs = {}
    for key, table in ((group, drawn), ("observed_data", observed)):
        result[key] = xr.DataTree(added_to_group(result, key, prefixed(table, name)))
    return result


def read_calibration(idata: xr.DataTree, name: str | None, simulator: AnySimulator | None = None) -> Fit:
    """As ``read_fit``, but refuse an Emulator, which has lost the rest of its result."""
    fit = read_fit(idata, name, simulator)
    if fit.calibration and not isinstance(idata, xr.DataTree):
        raise TypeError(
            f"Expected the DataTree that sampling a calibration_model returns, not a {type(idata).__name__}."
        )
    return fit


def observation_coords(fit: Fit, others: AlignedObservations | None = None) -> dict[str, Any]:
    """Return the observations' positions, index, controls and experiments, as coordinates along ``output``."""
    return entry_coords(fit.forward.inputs, others or fit.calibration.aligned)
