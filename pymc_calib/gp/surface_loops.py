"""The compiled loop of ``surface.py``. Numba's cache of it does not notice a change to ``loops.py``."""

import numpy as np

from pymc_calib.gp.compiling import compiled_sums
from pymc_calib.gp.loops import _correlate, _differentiate, _distances, _use_widest_vectors


@compiled_sums
def kernel_sums(
    family: int,
    beta: np.ndarray,
    centres: np.ndarray,
    weights: np.ndarray,
    points: np.ndarray,
    gradients: bool,
) -> np.ndarray:
    """Return each point's weighted sum of correlations with the ``centres`` and then, if asked, its gradient."""
    _use_widest_vectors()
    out = np.empty((len(points), 1 + len(beta) * gradients))
    values, slopes = np.empty(len(weights)), np.empty(len(weights))
    for row in range(len(points)):
        _distances(points[row], centres, np.intp(0), beta, values)
        if gradients:
            _differentiate(family, values, slopes)
        else:
            _correlate(family, values, 1.0)
        total = 0.0
        for at in range(len(weights)):
            total += values[at] * weights[at]
        out[row, 0] = total
        for feature in range(out.shape[1] - 1):
            column, here, total = centres[feature], points[row, feature], 0.0
            for at in range(len(weights)):
                total += slopes[at] * weights[at] * (here - column[at])
            out[row, 1 + feature] = 2 * beta[feature] * total
    return out
