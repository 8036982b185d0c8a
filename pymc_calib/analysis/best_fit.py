"""Where the emulator's mean comes nearest to the observations.

With few runs the posterior is drawn to wherever the emulator is vague, since anything may be there. Runs placed by the
posterior alone can then spend a whole budget on the corners of the box.
"""

import numpy as np

from pymc_calib.analysis.exploration import even_points, with_codes
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit

_POINTS, _FEWEST_POINTS = 4096, 128
_NARROWING_STEPS = (0.2, 0.05, 0.0125)


def best_fitting_point(fit: Fit, rng: np.random.Generator) -> np.ndarray:
    """Return the least-squares parameters in the unit cube, with the controls of a random experiment."""
    kernel, data = fit.emulation.kernel, fit.calibration.measurements
    blocks = fit.emulation.runs.blocks(np.median(fit.hyper_draws(64), axis=0))
    sd = data.errors if data.errors.ndim == 1 else np.sqrt(data.errors.diagonal())
    table = np.column_stack([data.basis[:, : len(blocks)], -data.values]) / sd[:, None]
    experiments = fit.unit_points[0, -1]
    triangles = [np.linalg.qr(table[data.experiment == each], mode="r") for each in range(len(experiments))]
    is_learned = np.ptp(fit.unit_points, axis=(0, 1)).any(axis=0)

    def best_of(points: np.ndarray) -> np.ndarray:
        misfits = np.zeros(len(points))
        for own, triangle in zip(experiments, triangles, strict=True):
            features = kernel.features(np.where(is_learned, points, own))
            weights = np.array([*(block.mean(features) for block in blocks), np.ones(len(points))])
            misfits += ((triangle @ weights) ** 2).sum(axis=0)
        return points[misfits.argmin()]

    count, is_number = max(_POINTS // len(experiments), _FEWEST_POINTS), kernel.n_categories == 0
    with one_blas_thread():
        best = best_of(with_codes(even_points(count, len(is_number), rng), kernel.n_categories))
        for step in _NARROWING_STEPS:
            moved = rng.normal(best, step, (count, len(best))).clip(0, 1)
            best = best_of(np.vstack([best, np.where(is_number, moved, best)]))
    return np.where(is_learned, best, rng.choice(experiments))
