"""Observations that are given twice, told from those that agree by chance."""

import numpy as np
import pytest

from pymc_calib.data.pooling import repeats

PLACES = np.arange(30)
KINDS = {
    "precise": (lambda rng: rng.normal(PLACES, 0.1), 0.1),
    "rounded": (lambda rng: rng.normal(PLACES, 0.1).round(1), 0.1),
    "coarse": (lambda rng: rng.normal(PLACES + 0.4, 0.3).round(), 0.3),
    "limited": (lambda rng: rng.normal(PLACES, 0.1).clip(7.31415, None) * (PLACES > 0), 0.1),
    "counts": (lambda rng: 1.0 * rng.poisson(4, 30), 2.0),
    "rare counts": (lambda rng: 1.0 * rng.poisson(0.4, 30), 0.63),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("places", [(PLACES, PLACES), (0, 0)], ids=["placed", "anywhere"])
def test_new_measurements_are_not_taken_for_repeats(kind, places):
    (draw, noise), rng = KINDS[kind], np.random.default_rng(0)
    assert sum(len(repeats(draw(rng), draw(rng), noise, places)[0]) > 0 for _ in range(25)) <= 1


@pytest.mark.parametrize("kind", ["precise", "rounded", "counts"])
def test_a_table_that_has_grown_is_known(kind):
    (draw, noise), rng = KINDS[kind], np.random.default_rng(0)
    old, more = draw(rng), draw(rng)[:7]
    for new, first in ((np.append(old, more), 0), (np.append(more, old), 7)):
        again, rows = repeats(new, old, noise)
        np.testing.assert_array_equal(np.sort(rows), PLACES)
        np.testing.assert_array_equal(np.sort(again), first + PLACES)


def test_one_precise_value_is_known_and_one_round_value_is_not():
    assert len(repeats(np.array([2.513847]), np.array([1.0, 2.513847]), 0.1)[0]) == 1
    assert len(repeats(np.array([2.5]), np.array([2.5]), 0.1)[0]) == 0
