"""The warped mixture's draws, density and local moves agree, as an exact chain needs."""

import numpy as np
import pytest
from scipy import special

from pymc_calib.steps.black_box.warps import WarpedMixture, best_warps

pytestmark = pytest.mark.slow

MIXTURE = WarpedMixture(
    np.array([0.5, 0.3, 0.2]),
    np.array([[0.8, -0.4], [0.0, 1.0], [-0.3, 0.3]]),
    np.array([[[0.3, 0], [0.2, 0.4]], [[0.7, 0], [-0.3, 0.8]], [[0.4, 0], [0.1, 0.2]]]),
    np.array([[1, 2], [0, 3], [2, 1]]),
)


def test_draws_and_local_moves_keep_to_the_density():
    rng, edges = np.random.default_rng(0), [-15, -1, 0, 1, 2, 15]
    grid = np.stack(np.meshgrid(*[np.arange(-14.975, 15, 0.05)] * 2), axis=-1).reshape(-1, 2)
    masses = special.softmax(MIXTURE.log_density(grid))
    expected = np.histogram2d(*grid.T, edges, weights=masses)[0]
    rows = MIXTURE.draw(40_000, rng)
    for n_moves in (0, 10):
        for _ in range(n_moves):
            moved = MIXTURE.perturb(rows, 0.6, rng)
            rows = np.where(np.isfinite(moved).all(axis=1, keepdims=True), moved, rows)
        found = np.histogram2d(*rows.T, edges)[0] / len(rows)
        assert (np.abs(found - expected) < 4 * np.sqrt(expected / len(rows))).all()


@pytest.mark.parametrize(
    "ridge",
    [
        lambda a: special.logit([a, 1 - a / 2]),
        lambda a: special.logit([a, 0.1 / a]),
        lambda a: np.log([a, 3 - a]),
    ],
)
def test_a_sum_or_a_product_is_made_straight(ridge):
    rng = np.random.default_rng(0)
    rows = rng.normal(ridge(rng.uniform(0.11, 0.99, 300)).T, 1e-3)
    warped = best_warps(rows, np.zeros(300, int), np.ones(2, bool))[1]
    assert abs(np.corrcoef(warped.T)[0, 1]) > 0.9999 > abs(np.corrcoef(rows.T)[0, 1])
