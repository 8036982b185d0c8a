"""Which scouts stand on the slope of a hill that the others do not show.

A climb costs dozens of calls and a scout one. So many scouts are sent, and each one's height is predicted from the
others', by a cubic spline with a quadratic trend. Rippa (1999) gives all those predictions from one inverse.
"""

import numpy as np
from scipy.spatial.distance import cdist

from pymc_calib.steps.black_box.block import Runs
from pymc_calib.steps.black_box.surrogate import whitening_of

_KEPT = 0.8  # The lowest scouts may be so far down that they would bend the whole spline.


def most_surprising(scouts: Runs, size: int, count: int) -> Runs:
    """Return the scouts that are farthest above their prediction, for their depth. ``size`` coordinates vary."""
    scouts = scouts[np.isfinite(scouts.logp) & np.isfinite(scouts.inputs).all(axis=1)]
    scouts = scouts[np.argsort(-scouts.logp)[: round(_KEPT * len(scouts))]]
    if len(scouts) < 5 * (1 + size):
        return scouts[:count]
    centre, whitening = whitening_of(
        scouts.inputs, np.zeros(scouts.inputs.shape[1], bool), np.ones(len(scouts))
    )
    points = (scouts.inputs - centre) @ whitening[:, :size]
    trend = np.column_stack([np.ones(len(points)), points])
    first, second = np.triu_indices(trend.shape[1])
    if 2 * len(first) < len(points):
        trend = trend[:, first] * trend[:, second]
    # The small terms keep it regular where scouts or columns repeat.
    spline = cdist(points, points) ** 3 + 1e-6 * np.eye(len(points))
    inverse = np.linalg.inv(np.block([[spline, trend], [trend.T, -1e-9 * np.eye(trend.shape[1])]]))
    inverse, depths = inverse[: len(points), : len(points)], scouts.logp[0] - scouts.logp
    surprises = (
        -(inverse @ depths) / np.sqrt(np.abs(inverse.diagonal())) / (depths + np.median(depths) / 4 + 1)
    )
    return scouts[np.argsort(-surprises)[:count]]
