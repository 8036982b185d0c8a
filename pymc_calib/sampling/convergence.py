"""Reasons not to trust a result yet, each with what to try."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from pymc_calib.data.names import safe_names
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE

_FEWEST_DRAWS = 8  # Each half of a chain then has two pairs of autocorrelations.
_MOST_ENTRIES_OF_A_DETERMINISTIC = 50  # They follow from the free variables, which are all checked.
_MOST_NAMES_SHOWN = 5
_NUMBERS_PER_BLOCK = 1_000_000  # Keeps each working array near 8 MB.


@dataclass(frozen=True)
class _Limits:
    r_hat: float
    effective_size: int


_LIMITS = _Limits(1.01, 400)  # As Vehtari and others (2021) recommend.
# Users read the parameters. The hyperparameters are only averaged over, which takes fewer draws.
_HYPERPARAMETER_LIMITS = _Limits(1.05, 100)


def convergence_findings(idata: xr.DataTree) -> list[str]:
    """Return a message for each sign that the chains have not converged; none if all is well.

    Quantities that never change are ignored, unless ``sample`` marked them as free variables.
    """
    posterior = idata["posterior"].to_dataset().transpose("chain", "draw", ...)
    varying = {_as_typed(values): _varying_entries(values) for values in posterior.data_vars.values()}
    varying = {name: draws for name, draws in varying.items() if len(draws)}
    free = [values for values in posterior.data_vars.values() if FREE_VARIABLE_ATTRIBUTE in values.attrs]
    if posterior.sizes["draw"] < _FEWEST_DRAWS and (free or varying):
        return [f"{posterior.sizes['draw']} draws per chain are too few to judge convergence. Raise `draws`."]
    return _stuck_findings(free) + _mixing_findings(varying) + _divergence_findings(idata)


def _as_typed(values: xr.DataArray) -> str:
    """Return a variable's name, or the user's own if that had to be repaired."""
    prefix, colons, name = str(values.name).rpartition("::")
    typed = str(values.attrs.get("long_name", name))
    return prefix + colons + (typed if safe_names([typed], ())[typed] == name else name)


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
    stuck = [_as_typed(values) for values in free if _is_stuck(_entries(values))]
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
        results = np.hstack([diagnose(block.astype(float)) for block in blocks])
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


def diagnose(draws: np.ndarray) -> np.ndarray:
    """Return two rows: each quantity's R-hat, and its bulk effective size, from (quantity, chain, draw).

    These are the rank-normalised ones of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). ArviZ has
    both, but importing it would add a good part to the time of a small calibration.
    """
    halves = _split_chains(draws)
    scores = _normal_scores(halves)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.fmax(_r_hat(scores), _r_hat(_normal_scores(_folded(halves))))
        return np.array([r_hat, _effective_size(scores)])


def _split_chains(draws: np.ndarray) -> np.ndarray:
    """Treat the halves of each chain as chains, so that a drift shows as disagreement."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Replace each quantity's draws by the normal quantiles of their ranks."""
    ranks = pd.DataFrame(draws.reshape(len(draws), -1).T).rank().to_numpy().T
    return ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(draws.shape)


def _folded(draws: np.ndarray) -> np.ndarray:
    """Return distances from the median, in which chains of unequal spread disagree."""
    return np.abs(draws - np.median(draws, axis=(1, 2), keepdims=True))


def _r_hat(draws: np.ndarray) -> np.ndarray:
    within, total = _variances(draws)
    return np.sqrt(total / within)


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """Sum the autocorrelations by Geyer's initial monotone sequence."""
    _, n_chains, n_draws = draws.shape
    within, total = _variances(draws)
    spectrum = np.fft.rfft(draws - draws.mean(axis=-1, keepdims=True), 2 * n_draws)
    autocovariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=1))[:, : n_draws // 2 * 2] / n_draws
    correlation = 1 - (within[:, None] - autocovariance) / total[:, None]
    correlation[:, 0] = 1
    pairs = np.minimum.accumulate(correlation[:, 0::2] + correlation[:, 1::2], axis=1)
    autocorrelation_time = 2 * np.maximum(pairs, 0).sum(axis=1) - 1
    return n_chains * n_draws / np.maximum(autocorrelation_time, 1 / np.log10(n_chains * n_draws))


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n_draws = draws.shape[-1]
    within = draws.var(axis=-1, ddof=1).mean(axis=1)
    return within, within * (n_draws - 1) / n_draws + draws.mean(axis=-1).var(axis=1, ddof=1)
