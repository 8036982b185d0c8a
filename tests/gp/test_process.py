import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from pymc_calib.gp import student
from pymc_calib.gp.factors import LowRank
from pymc_calib.gp.process import Places, Process
from tests.oracle import process_covariance

PROCESS = Process(np.array([0.3, 1e-4]), np.array([0.5, 2.0]), np.array([[8.0, 2.0], [30.0, 1.0]]))


def table_of(layout, count, rng):
    table = np.column_stack([rng.integers(2, size=count), rng.random((count, 2)).round(2)])
    if layout == "line":  # Each series runs along a coordinate of its own, and some entries coincide.
        table[:, 1:] *= table[:, :1] == [0, 1]
    return table


def covariances(table, noise):
    own = [process_covariance(table[:, 0], table[:, 1:], *each) for each in zip(*PROCESS, strict=True)]
    return np.array(own) + noise[..., None] * np.eye(len(table))


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("layout", "count"), [("line", 1), ("line", 300), ("field", 60), ("blocks", 35)])
def test_a_factor_equals_the_dense_covariance(layout, count, rank):
    rng = np.random.default_rng(0)
    table, noise = table_of(layout, count, rng), rng.uniform(0.01, 0.1, (2, count))
    places, columns = Places(table, rank=5), rng.normal(size=(2, count, rank))
    places.is_dense &= layout != "blocks"  # With so few entries, all are neighbours.
    assert places.is_line == (layout == "line")
    factor, expected = places.factor(PROCESS, noise), covariances(table, noise)
    root = factor.colour(np.tile(np.eye(count), (2, 1, 1)))
    assert_allclose(root @ root.mT, expected, atol=1e-8)
    found, expected = LowRank(factor, columns) if rank else factor, expected + columns @ columns.mT
    residual, precision = rng.normal(size=(2, count)), np.linalg.inv(expected)
    logp = [
        stats.multivariate_normal(cov=own).logpdf(row) for own, row in zip(expected, residual, strict=True)
    ]
    assert_allclose(found.log_density(residual), logp, rtol=1e-7)
    assert_allclose(found.solve(residual[..., None]), precision @ residual[..., None], atol=1e-5)
    whitener = found.whiten(eye := np.tile(np.eye(count), (2, 1, 1)))
    assert_allclose(whitener.mT @ whitener, precision, atol=1e-5)
    assert_allclose(found.back(eye), whitener.mT, atol=1e-8)
    assert_allclose(found.colour(whitener), eye, atol=1e-8)
    assert_allclose(found.diagonal(), precision.diagonal(axis1=1, axis2=2), rtol=1e-6)


def test_blocks_come_close_to_the_dense_density():
    rng = np.random.default_rng(1)
    table, noise = table_of("field", 600, rng), np.full((2, 600), 0.01)
    expected, places = covariances(table, noise), Places(table)
    assert not places.is_dense
    root = places.factor(PROCESS, noise).whiten(np.linalg.cholesky(expected))
    divergence = ((root**2).sum(axis=(1, 2)) - 600) / 2 - np.linalg.slogdet(root)[1]
    # In nats for each entry. The second process is the hard kind: smooth, and far longer along one axis.
    assert (divergence / 600 < [0.002, 0.01]).all()


@pytest.mark.parametrize(("layout", "count"), [("line", 40), ("field", 40), ("blocks", 35)])
def test_draws_follow_the_conditional_normal(layout, count):
    rng, first, n_draws = np.random.default_rng(2), 15, 4000
    table, noise = (
        table_of(layout, count, rng),
        np.pad(np.full((2, first), 0.05), ((0, 0), (0, count - first))),
    )
    places, joint, residual = (
        Places(table, first, rank=5),
        covariances(table, noise)[0],
        rng.normal(size=first),
    )
    places.is_dense &= layout != "blocks"
    conditional = places.conditional(PROCESS.of_set(0), noise[:1, :first])
    draws = conditional(np.tile(residual, (n_draws, 1)), rng)
    gain = np.linalg.solve(joint[:first, :first], joint[:first, first:]).T
    covariance = joint[first:, first:] - gain @ joint[:first, first:]
    sd = np.sqrt(covariance.diagonal())
    assert (np.abs(draws.mean(axis=0) - gain @ residual) < 4.5 * sd / np.sqrt(n_draws)).all()
    assert (np.abs(np.cov(draws.T) - covariance) < 4.5 * np.outer(sd, sd) * np.sqrt(2 / n_draws)).all()


@pytest.mark.parametrize("nu", [1.0, 4.0, 300.0])
def test_a_normal_plus_a_student_error(nu):
    residual = np.array([0.0, 0.7, 3.0, 30.0, 100.0])
    found = student.log_density(2 * residual, np.zeros(5), np.full(5, 4.0), nu)
    assert_allclose(found, stats.t(nu, scale=2).logpdf(2 * residual), atol=2e-3)
    for gap, sd in ((0.5, 1.0), (6.0, 1.0), (8.0, 10.0), (25.0, 10.0)):
        errors = np.linspace(-90, 90, 4001)
        density = integrate.trapezoid(
            stats.t.pdf(errors, nu) * stats.norm.pdf(gap - errors, scale=sd), errors
        )
        assert student.log_density(np.array([gap]), sd**2, 1.0, nu) == pytest.approx(
            np.log(density), abs=2e-3
        )
