import numpy as np
import pytest
from scipy import stats

from pymc_calib.data.joint_density import JointDensity
from pymc_calib.data.normal_mixture import NormalMixture
from pymc_calib.storage.records import pack, unpack


def fitted(points, is_label=False):
    size = points.shape[1]
    return JointDensity.fit(
        "abcde"[:size], points, np.repeat([[0.0], [1.0]], size, 1), np.full(size, is_label)
    )


def test_the_mixture_is_scipys_and_its_conditionals_are_the_closed_form():
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.8], [0.8, 2]])
    means, weights = np.array([[0.0, 0], [2, 30]]), np.array([0.3, 0.7])
    mixture = NormalMixture(weights, means, np.linalg.cholesky([covariance] * 2))
    points = rng.normal(size=(5, 2))
    expected = weights @ [stats.multivariate_normal(own, covariance).pdf(points) for own in means]
    np.testing.assert_allclose(np.exp(mixture.log_density(points)), expected)
    drawn = mixture.draw_given(
        np.full((20_000, 2), 0.5), np.array([False, True]), rng.normal(size=(20_000, 3))
    )[0]
    odds, near = weights * stats.norm(means[:, 0]).pdf(0.5), drawn[drawn[:, 1] < 15, 1]
    np.testing.assert_allclose(drawn[:, 0], 0.5)
    np.testing.assert_allclose(
        [len(near) / 20_000, near.mean(), near.var()], [odds[0] / odds.sum(), 0.4, 1.36], 0.06
    )


@pytest.mark.slow
def test_a_thin_ring_stays_thin():
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 3000), rng.normal(0.3, 0.01, 3000)
    density = fitted(0.5 + radius[:, None] * np.c_[np.cos(angle), np.sin(angle)])
    points = JointDensity.from_record(unpack(pack(density.to_record()))).from_cube(rng.random((5000, 2)))
    for own in (points, density.redrawn(points, rng.random((5000, 2)) < 0.5, rng.normal(size=(5000, 3)))):
        radii = np.hypot(*(own - 0.5).T)
        assert abs(radii.mean() - 0.3) < 0.001
        assert radii.std() == pytest.approx(0.01, rel=0.15)


def test_a_pile_on_a_bound_and_a_flat_input_keep_their_shapes():
    rng = np.random.default_rng(0)
    points = fitted(np.c_[rng.exponential(0.05, 2000), rng.random(2000)]).from_cube(rng.random((5000, 2)))
    assert stats.kstest(points[:, 0], stats.expon(0, 0.05).cdf).statistic < 0.04
    assert stats.kstest(points[:, 1], "uniform").statistic < 0.04
    assert points.min() > 0


def test_each_label_keeps_its_share_and_its_own_values():
    rng = np.random.default_rng(0)
    codes = rng.choice(3, 1000, p=[0.7, 0.295, 0.005])
    density = fitted(np.c_[rng.normal(0.3 + 0.2 * codes, 0.02), codes], [False, True])
    points = density.from_cube(rng.random((20_000, 2)))
    np.testing.assert_allclose(
        np.bincount(points[:, 1].astype(int)) / 20_000, np.bincount(codes) / 1000, atol=0.01
    )
    again = density.redrawn(points, np.tile([True, False], (20_000, 1)), rng.normal(size=(20_000, 3)))
    np.testing.assert_allclose(
        [again[points[:, 1] == code, 0].mean() for code in (0, 1)], [0.3, 0.5], atol=0.005
    )
