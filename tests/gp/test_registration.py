"""Warps, against curves whose features lie at known places."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from pymc_calib.gp.registration import _Misfit, fit_warp, read_curve

POINTS, PLACES = np.random.default_rng(0).random((40, 2)), np.linspace(0, 1, 121)
CENTRES = 0.25 + 0.3 * POINTS[:, :1] + 0.2 * POINTS[:, :1] ** 2
PEAKS = (1 + POINTS[:, 1:]) * np.exp(-(((PLACES - CENTRES) / 0.03) ** 2))


def test_the_gradient_of_the_misfit():
    misfit = _Misfit(POINTS - POINTS.mean(axis=0), PEAKS, 0.05)
    bends = np.random.default_rng(1).normal(0, 0.5, 26)
    np.testing.assert_allclose(misfit(bends)[1], approx_fprime(bends, lambda own: misfit(own)[0]), atol=1e-5)


def test_a_moving_peak_is_held_at_one_position():
    warp = fit_warp(POINTS, PLACES, PEAKS)
    assert warp.positions(POINTS, CENTRES).std() < 0.03 / 5  # A fifth of its width.
    np.testing.assert_allclose(warp.positions(POINTS, warp.places(POINTS, PLACES)) - PLACES, 0, atol=1e-12)


@pytest.mark.parametrize("shape", [lambda gap: np.exp(-(gap**2)), np.tanh], ids=["peak", "front"])
def test_a_feature_that_leaves_the_grid_is_held_too(shape):
    centres = -0.2 + 1.4 * POINTS[:, :1]
    warp = fit_warp(POINTS, PLACES, (1 + POINTS[:, 1:]) * shape((PLACES - centres) / 0.03))
    assert warp.extent * warp.positions(POINTS, centres).std() < 0.03 / 5
    assert (np.abs(warp.positions(POINTS, PLACES) - 0.5) < 0.5 + 1e-12).all()


def test_a_warp_cannot_gain_by_hiding_a_feature():
    """The peak's place is unrelated to the inputs, so any gain would be false."""
    centres = np.random.default_rng(3).uniform(-0.2, 1.2, (40, 1))
    assert fit_warp(POINTS, PLACES, np.exp(-(((PLACES - centres) / 0.03) ** 2))) is None


def test_ends_are_learnt_although_some_runs_outlast_the_grid():
    ends = 0.6 + 0.6 * POINTS[:, :1]
    warp = fit_warp(POINTS, PLACES, np.where(ends >= PLACES, (PLACES / ends) ** 2, np.nan))
    np.testing.assert_allclose(warp.places(POINTS, np.array([1.0])), ends, atol=0.005)


@pytest.mark.parametrize("last", [1.0, np.random.default_rng(2).uniform(0.5, 1, (40, 1))])
def test_nothing_is_warped_that_stays_in_place_or_ends_at_random(last):
    assert fit_warp(POINTS, PLACES, np.where(last >= PLACES, np.exp(-POINTS[:, :1] * PLACES), np.nan)) is None


def test_reading_follows_a_peak_and_does_not_ring_at_a_jump():
    at = np.linspace(0, 1, 1000)
    assert np.ptp(read_curve(PLACES, 1.0 * (PLACES > 0.503), at)) == pytest.approx(1)
    peak = [np.exp(-(((own - 0.504) / 0.025) ** 2)) for own in (PLACES, at)]
    np.testing.assert_allclose(read_curve(PLACES, peak[0], at), peak[1], atol=1e-3)
