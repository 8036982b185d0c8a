"""Reading what a plot is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import listed
from pymc_calib.data.names import find_distinct_names
from pymc_calib.data.units import Units
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.plots.panels import Panel, Series, panels_of
from pymc_calib.simulators.batches import AnySimulator

type Names = str | Sequence[str] | None


def fit_of(
    result: Any,
    name: str | None,
    plot: str,
    valid: str = "a sampled result or an Emulator",
    simulator: AnySimulator | None = None,
) -> Fit:
    if not isinstance(result, xr.DataTree | Emulator):
        raise TypeError(
            f"plots.{plot} takes {valid}, not {type(result).__name__}. A sampled result is the whole DataTree "
            "that sample returns, or that xarray.open_datatree reads back."
        )
    return read_fit(result, name, simulator)


def calibration_of(result: Any, name: str | None, plot: str, simulator: AnySimulator | None = None) -> Fit:
    valid = "the sampled result of a calibration_model"
    if isinstance(result, Emulator):
        raise TypeError(f"plots.{plot} takes {valid}, not an Emulator.")
    fit = fit_of(result, name, plot, valid, simulator)
    if fit.observed is None:
        raise ValueError(
            f"plots.{plot} takes the result of a calibration_model, but this is an emulator with no observations. "
            "plots.design, runs, basis and rho take either."
        )
    return fit


def ensemble_of(source: Any, name: str | None, plot: str) -> tuple[Ensemble, Fit | None]:
    if isinstance(source, Ensemble):
        return source, None
    fit = fit_of(source, name, plot, "an Ensemble, a sampled result or an Emulator")
    return fit.forward.ensemble._with(_units=fit.units), fit


def checked_analysis(result: Any, plot: str, analysis: str, needed: Sequence[str]) -> xr.Dataset:
    """Return ``result`` if it is what ``analysis`` returns, with the ``needed`` variables."""
    remedy = (
        f"plots.{plot} takes the Dataset that {analysis} returns, as in plots.{plot}(pmc.{analysis}(idata))"
    )
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"{remedy}, not {type(result).__name__}.")
    if lacking := [name for name in needed if name not in result.variables]:
        raise ValueError(f"{remedy}, but this one lacks {listed(lacking)}.")
    if dropped := [str(name) for name, coord in result.coords.items() if not coord.ndim]:
        raise ValueError(
            f"{remedy}, but {listed(dropped)} has lost its dimension. Select with a list, such as [0]."
        )
    return result


def index_of(result: xr.Dataset) -> OutputIndex:
    """Return where an analysis's outputs lie, under the columns' original names."""
    # netCDF turns a coordinate with a space in its name into a variable, and text into objects.
    columns = [
        own for own in result.variables.values() if own.dims == ("output",) and "long_name" in own.attrs
    ]
    return OutputIndex(
        {
            own.attrs["long_name"]: own.values.astype(str if own.dtype == object else own.dtype)
            for own in columns
        }
    )


def panels_in(result: xr.Dataset, series: Series, sizes: np.ndarray | None = None) -> list[Panel]:
    """Return the panels of an analysis's outputs."""
    index = index_of(result)
    return panels_of(index, Units.read_from(result, index), series, sizes)


def chosen(names: Names, valid: Sequence[str], what: str) -> list[str]:
    """Return ``names`` in their valid spelling; by default all."""
    if names is None:
        return list(valid)
    positions = find_distinct_names([names] if isinstance(names, str) else names, valid, what)
    if not len(positions):
        raise ValueError(f"No {what} is chosen. Use some of {listed(valid, most=50)}.")
    return [valid[position] for position in positions]


def output_sizes(ensemble: Ensemble) -> np.ndarray:
    return np.nanmax(np.abs(ensemble.outputs), axis=0)
