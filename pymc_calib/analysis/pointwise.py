"""Leave-one-observation-out log likelihoods, for comparing models with ArviZ."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_calib.analysis.labelling import input_coords
from pymc_calib.analysis.latents import residuals_by_chunk
from pymc_calib.data.alignment import AlignedObservations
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
    observed = xr.Dataset({"calib_observations": ("output", values.copy())}, observation_coords(fit))
    if name is not None:
        observed = observed.rename({own: f"{name}::{own}" for own in observed.variables})
    (variable,) = observed.data_vars
    densities = observed.expand_dims({dim: fit.posterior[dim].to_numpy() for dim in ("chain", "draw")})
    densities = densities.copy(data={variable: np.concatenate(chunks).reshape(shape)})
    result = idata.copy()
    for group, new in (("log_likelihood", densities), ("observed_data", observed)):
        result[group] = xr.DataTree(_added(result, group, new))
    return result


def _added(tree: xr.DataTree, group: str, new: xr.Dataset) -> xr.Dataset:
    if group not in tree.children:
        return new
    old = tree[group].to_dataset().drop_vars(list(new.data_vars), errors="ignore")
    used = {dim for values in old.data_vars.values() for dim in values.dims} - {"chain", "draw"}
    # The model's other observed variables may have a dimension of the same name.
    clashes = (set(new.coords) - {"chain", "draw"}) & (used | set(old.data_vars))
    return old.merge(new.rename({own: f"calib_{own}" for own in clashes}), join="exact", compat="override")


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
    aligned = others or fit.calibration.aligned
    coords: dict[str, Any] = {name: ("output", values) for name, values in aligned.index.coords().items()}
    if aligned.control_names:
        unit = aligned.unit_controls[aligned.experiment]
        coords |= input_coords(fit.forward.inputs, unit, "output", aligned.control_names, taken=coords)
    experiment = np.array(aligned.experiment_labels)[aligned.experiment]
    return coords | {"experiment": ("output", experiment), "output": aligned.kept.copy()}
