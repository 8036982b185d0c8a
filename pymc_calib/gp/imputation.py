"""Filling the gaps in incomplete runs, by probabilistic principal components."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MOST_FACTORS = 20
_ROUNDS_PER_FACTOR = 15
_ONE_HELD_OUT_IN = 10
_PATIENCE = 3
_SMALLEST_FLOOR = 1e-14


class Imputation(NamedTuple):
    """A gap errs by ``factors`` times scores of covariance ``doubts``, plus noise of variance ``floor``."""

    values: np.ndarray
    missing: np.ndarray
    factors: np.ndarray
    doubts: np.ndarray
    floor: float

    def variance_along(self, duals: np.ndarray) -> np.ndarray:
        """Return the variance of ``values @ duals``, shaped (runs, columns of duals)."""
        loadings = [self.missing @ (self.factors * dual[:, None]) for dual in duals.T]
        shared = [np.vecdot(own, np.matvec(self.doubts, own)) for own in loadings]
        return np.reshape(shared, (-1, len(self.values))).T + self.floor * (self.missing @ duals**2)


def impute(outputs: np.ndarray) -> Imputation:
    """Fill the NaNs. Entries that are held out choose the number of factors, and widen the stated errors."""
    missing = np.isnan(outputs)
    present, held_out = np.flatnonzero(~missing), np.zeros(outputs.shape, dtype=bool)
    held_out.flat[np.random.default_rng(0).permutation(present)[::_ONE_HELD_OUT_IN]] = True
    runs, columns = np.nonzero(held_out)
    best, rank, widening = np.inf, 1, 1.0
    for count, trial in enumerate(_growing_fits(outputs, missing | held_out), 1):
        squared = (trial.values[held_out] - outputs[held_out]) ** 2
        if squared.mean() < 0.98 * best:
            own = trial.factors[columns]
            stated = np.vecdot(own, np.matvec(trial.doubts[runs], own)) + trial.floor
            best, rank, widening = squared.mean(), count, max(1.0, np.mean(squared / stated))
        elif count >= rank + _PATIENCE:
            break
    final = next(fit for count, fit in enumerate(_growing_fits(outputs, missing), 1) if count == rank)
    return final._replace(doubts=widening * final.doubts, floor=widening * final.floor)


def _growing_fits(outputs: np.ndarray, missing: np.ndarray) -> Iterator[Imputation]:
    """Yield fits of one factor, two, and so on. A factor added too early would learn the gaps' own errors."""
    (n_runs, n_outputs), known = outputs.shape, np.where(missing, 0.0, outputs)
    rng, present = np.random.default_rng(0), (~missing).astype(float)
    values, factors = known, np.empty((n_outputs, 0))
    for rank in range(1, max(1, min(_MOST_FACTORS, (n_runs - 1) // 2, n_outputs - 1)) + 1):
        factors = np.column_stack([factors, rng.standard_normal(n_outputs)])
        freedom = max(present.sum() - rank * (n_runs + n_outputs - rank), 0.1 * present.sum())
        for _ in range(_ROUNDS_PER_FACTOR):
            scores = np.linalg.qr(values @ np.linalg.qr(factors)[0])[0]
            factors = values.T @ scores / np.sqrt(n_runs)
            misfit = ((values - np.sqrt(n_runs) * scores @ factors.T) ** 2).sum()
            floor = max(misfit / freedom, _SMALLEST_FLOOR)
            grams = np.stack([present @ (factors * column[:, None]) for column in factors.T], axis=1)
            inverses = np.linalg.inv(grams + floor * np.eye(rank))
            values = np.where(missing, np.matvec(inverses, known @ factors) @ factors.T, known)
        yield Imputation(values, missing, factors, floor * inverses, floor)
