"""Rank-normalised R-hat and effective size (Vehtari and others, 2021), for many quantities at once.

ArviZ has both, but importing it would add a good part to the time of a small calibration.
Arrays of draws are shaped (quantity, chain, draw).
"""

import numpy as np
import pandas as pd
from scipy.special import ndtri


def diagnose(draws: np.ndarray) -> np.ndarray:
    """Return two rows: each quantity's R-hat, and its bulk effective size."""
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
