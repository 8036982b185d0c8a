"""Normal draws from covariances that rounding may have made singular."""

import numpy as np
from scipy.linalg.lapack import dpstrf


def joint_draws(covariance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return centred draws, shaped (count, n), through a pivoted Cholesky factor that stops at the rank."""
    factor, pivots, rank, _ = dpstrf(covariance, lower=1)
    draws = np.empty((count, len(covariance)))
    draws[:, pivots - 1] = (
        rng.standard_normal((count, len(covariance)))[:, :rank] @ np.tril(factor[:, :rank]).T
    )
    return draws
