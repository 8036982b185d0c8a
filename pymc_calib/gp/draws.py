"""Normal draws from covariances that rounding may have made singular."""

import numpy as np
from scipy.linalg.lapack import dpstrf


def covariance_root(covariance: np.ndarray) -> np.ndarray:
    """Return A with A A' equal to each covariance in a stack."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        roots = np.zeros(covariance.shape)
    for item in np.ndindex(covariance.shape[:-2]):
        factor, pivots, rank, _ = dpstrf(covariance[item], lower=1)
        roots[item][pivots - 1, :rank] = np.tril(factor[:, :rank])
    return roots
