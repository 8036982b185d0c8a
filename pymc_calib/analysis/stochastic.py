"""Posterior predictions of a stochastic simulator's statistics, for a synthetic, kernel or learned likelihood."""

import numpy as np
import xarray as xr

from pymc_calib.analysis.kinds import posterior_of
from pymc_calib.models.abc.record import StoredTerm, read_term
from pymc_calib.models.abc.term import draw_seeds, statistics_of
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.limits import check_fits_in_memory

_MOST_DRAWS = 1000  # Enough for a 90% interval, and for a tail of a few in a thousand.


def term_of(idata: xr.DataTree, name: str | None, *, thin: bool = False, **unused: object) -> StoredTerm:
    """Read one likelihood, and refuse those of the ``unused`` options that were given."""
    if given := [f"{option}=" for option, value in unused.items() if value is not None]:
        raise ValueError(
            f"{', '.join(given)} applies to a calibration_model. A stochastic simulator's likelihood predicts only "
            "the statistics that were observed, so leave that out."
        )
    posterior = posterior_of(idata)
    if thin:
        stride = -(-posterior.sizes["chain"] * posterior.sizes["draw"] // _MOST_DRAWS)
        idata = idata.isel(draw=slice(0, None, stride))
    return read_term(idata, posterior_of(idata), name)


def predict_statistics(term: StoredTerm, simulator: object, rng: np.random.Generator) -> xr.Dataset:
    """Return a run's statistics at each draw, without the tolerance and with it; and the runs of a ``simulator``."""
    raw = None if simulator is None else _runs(term, simulator, rng)
    labels, observed, tolerance = term.labels, term.observed, term.tolerance_sd
    if raw is not None and not term.record["is_summarised"]:
        statistics = statistics_of(raw.reshape(-1, len(observed)), None, len(observed))
    elif term.kind != "learned":
        statistics = term.sampled("statistics")
    else:
        density, inputs = term.density, term.inputs
        statistics = density.draw(inputs := inputs.reshape(-1, inputs.shape[-1]), rng)
        statistics[rng.random(len(inputs)) > density.success(inputs)] = np.nan
        observed = density.summarise(observed[None])[0]
        tolerance, is_learnt = np.zeros(len(observed)), density.columns is None
        labels = (
            np.array([f"summary {at}" for at in range(len(observed))])
            if is_learnt
            else labels[density.columns]
        )
    dims, samples = (
        ("chain", "draw", "output"),
        {dim: term.posterior[dim].to_numpy() for dim in ("chain", "draw")},
    )
    statistics = statistics.reshape(*map(len, samples.values()), -1)
    variables = {
        "simulator": (dims, statistics),
        "observation": (dims, statistics + tolerance * rng.standard_normal(statistics.shape)),
    }
    coords = {"output": labels, "observed": ("output", observed), "tolerance": ("output", tolerance)}
    predicted = xr.Dataset(variables, samples | coords)
    if raw is not None:
        predicted["raw"] = ([*samples, *(f"raw_dim_{at}" for at in range(raw.ndim - 2))], raw)
    return predicted


def needed(term: StoredTerm, simulator: object) -> object:
    """Return the simulator only if its runs would give better statistics than the result holds."""
    return simulator if term.kind == "learned" and not term.record["is_summarised"] else None


def successful(predicted: xr.DataArray) -> np.ndarray:
    """Return a row for each draw whose run succeeded."""
    rows = predicted.to_numpy().reshape(-1, predicted.sizes["output"])
    return rows[np.isfinite(rows).all(axis=1)]


def _runs(term: StoredTerm, simulator: object, rng: np.random.Generator) -> np.ndarray:
    if not (isinstance(simulator, Simulator) and simulator.stochastic):
        raise TypeError(
            f"simulator= must be the pmc.Simulator(fn, shape=..., stochastic=True) that {term.name!r} was built with."
        )
    inputs, shape = term.inputs, term.record["data"].shape
    if not term.record["is_summarised"] and simulator.shape != shape:
        raise ValueError(
            f"The simulator's output has shape {simulator.shape}, but the data of {term.name!r} {shape}."
        )
    rows = inputs.reshape(-1, inputs.shape[-1])
    check_fits_in_memory(
        3.0 * len(rows) * np.prod(simulator.shape, dtype=float),
        f"Keeping {len(rows)} runs of the simulator",
        "Ask for fewer draws with idata.isel(draw=slice(0, None, 10)).",
    )
    return simulator.run(rows, draw_seeds(rng, len(rows))).reshape(*inputs.shape[:2], *simulator.shape)
