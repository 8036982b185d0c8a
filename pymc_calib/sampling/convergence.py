"""Reasons not to trust a result yet, each with what to try."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_calib.sampling import mixing

FREE_VARIABLE_ATTRIBUTE = "free_variable"

_FEWEST_DRAWS = 8
_MOST_ENTRIES_OF_A_DETERMINISTIC = 50
_MOST_NAMES_SHOWN = 5
_NUMBERS_PER_BLOCK = 1_000_000


@dataclass(frozen=True)
class _Limits:
    r_hat: float
    effective_size: int


_LIMITS = _Limits(1.01, 400)
# Users read the parameters. The hyperparameters are only averaged over, which takes fewer draws.
_HYPERPARAMETER_LIMITS = _Limits(1.05, 100)


def convergence_findings(idata: xr.DataTree) -> list[str]:
    """Return a message for each sign that the chains have not converged; none if all is well.

    Quantities that never change are ignored, unless ``sample`` marked them as free variables.
    """
    posterior = idata["posterior"].to_dataset().transpose("chain", "draw", ...)
    varying = {str(name): _varying_entries(values) for name, values in posterior.data_vars.items()}
    varying = {name: draws for name, draws in varying.items() if len(draws)}
    free = [values for values in posterior.data_vars.values() if FREE_VARIABLE_ATTRIBUTE in values.attrs]
    if posterior.sizes["draw"] < _FEWEST_DRAWS and (free or varying):
        return [f"{posterior.sizes['draw']} draws per chain are too few to judge convergence. Raise `draws`."]
    return _stuck_findings(free) + _mixing_findings(varying) + _divergence_findings(idata)


def _entries(values: xr.DataArray) -> np.ndarray:
    """Return the draws shaped (entry, chain, draw)."""
    return np.moveaxis(values.to_numpy().reshape(*values.shape[:2], int(np.prod(values.shape[2:]))), -1, 0)


def _varying_entries(values: xr.DataArray) -> np.ndarray:
    draws = _entries(values)
    varies = (draws != draws[:, :1, :1]).any(axis=(1, 2)) & np.isfinite(draws).all(axis=(1, 2))
    chosen = np.flatnonzero(varies)
    if FREE_VARIABLE_ATTRIBUTE not in values.attrs:
        chosen = chosen[:: 1 + len(chosen) // _MOST_ENTRIES_OF_A_DETERMINISTIC]
    return draws[chosen]


def _stuck_findings(free: list[xr.DataArray]) -> list[str]:
    stuck = [str(values.name) for values in free if _is_stuck(_entries(values))]
    if not stuck:
        return []
    return [
        f"{_listed(stuck)} never moved in at least one chain. Raise `tune`, try other `initvals`, and check "
        "that the density is finite around the start."
    ]


def _is_stuck(draws: np.ndarray) -> bool:
    is_still = (draws == draws[..., :1]).all(axis=-1)
    # The data can rightly pin some entries of a discrete variable.
    return bool(is_still.any() if draws.dtype.kind == "f" else is_still.size and is_still.all())


def _mixing_findings(varying: dict[str, np.ndarray]) -> list[str]:
    r_hats, sizes = [], []
    for name, draws in varying.items():
        limits = _HYPERPARAMETER_LIMITS if name.rpartition("::")[2].startswith("calib_") else _LIMITS
        blocks = np.array_split(draws, min(len(draws), 1 + draws.size // _NUMBERS_PER_BLOCK))
        results = np.hstack([mixing.diagnose(block.astype(float)) for block in blocks])
        if (r_hat := np.fmax.reduce(results[0])) > limits.r_hat:
            r_hats.append((-r_hat, f"{name} ({r_hat:.3f} > {limits.r_hat})"))
        if (size := np.fmin.reduce(results[1])) < limits.effective_size:
            sizes.append((size, f"{name} ({int(size)} < {limits.effective_size})"))
    findings = []
    if r_hats:
        findings.append(
            f"The chains disagree: R-hat is high for {_listed([text for _, text in sorted(r_hats)])}. "
            "Raise `tune` and `draws`. If it stays high, look at the traces for separate modes."
        )
    if sizes:
        findings.append(
            f"The effective sample size is low for {_listed([text for _, text in sorted(sizes)])}, so "
            "intervals are rough. Raise `draws`; with a `checkpoint`, that extends the run."
        )
    return findings


def _divergence_findings(idata: xr.DataTree) -> list[str]:
    if "sample_stats" not in idata.children or "diverging" not in idata["sample_stats"]:
        return []
    if not (count := int(np.count_nonzero(idata["sample_stats"]["diverging"]))):
        return []
    return [
        f"There were {count} divergences after tuning, so part of the posterior may be missed. Raise the "
        "step's `target_accept`, or reparameterise the model."
    ]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
