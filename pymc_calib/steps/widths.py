"""Tuning one width for each scalar."""

import numpy as np

from pymc_calib.storage.records import Record

_FIRST_GAIN = 3.0
_GAIN_DECAY = 0.7
_NARROWEST, _WIDEST = 1e-100, 1e100  # On an improper target a width grows without end.


def start_tuning(widths: np.ndarray) -> Record:
    """Return the tuning state, whose ``widths`` are the ones to use."""
    return {"widths": widths.copy(), "reversals": np.zeros(widths.size), "widen": np.zeros(widths.size)}


def tune_widths(tuning: Record, widen: np.ndarray) -> None:
    """Move each log width along its signal.

    The gain falls only when the signal changes sign (Kesten's rule), so a width that starts many powers of
    ten out gets there in a few dozen sweeps, and then settles.
    """
    tuning["reversals"] = tuning["reversals"] + (widen * tuning["widen"] < 0)
    tuning["widen"] = np.where(widen == 0, tuning["widen"], widen)  # Zero is a move with nothing to say.
    gain = _FIRST_GAIN / (1 + tuning["reversals"]) ** _GAIN_DECAY
    tuning["widths"] = np.clip(tuning["widths"] * np.exp(gain * widen), _NARROWEST, _WIDEST)
