import numpy as np
import pytest

from pymc_calib.gp import surface_fit
from pymc_calib.gp.components import NeighbourGP
from pymc_calib.gp.conditioned import Component
from pymc_calib.gp.forms import kernel_of
from pymc_calib.gp.inducing import InducedGP, choose_centres
from pymc_calib.gp.kernel import Features, make_kernel
from pymc_calib.gp.surface import SurfaceGP
from tests.oracle import correlation

FEATURES = Features([0, 0, 0])
HYPER = np.array([6.0, 2.0, 3.0, 1.3, 1e-6, 0.0])


def wave(points):
    return np.sin(4 * points[:, 0] + 2 * points[:, 1]) * np.cos(3 * points[:, 2])


def component_of(points, kernel=None, function=wave):
    return Component(kernel or make_kernel(FEATURES), points, function(points), np.zeros(len(points)), 0.0)


def smoothed(component, hyper=HYPER):
    tested = surface_fit.fit_surfaces([NeighbourGP(component, hyper, 30)], FEATURES, np.ones(1))
    return tested and SurfaceGP(component.kernel, hyper, FEATURES, tested[0].surfaces)


def dense_moments(component, points, hyper=HYPER):
    def covariance(first, second):
        return hyper[3] * correlation(first, second, hyper[:3])

    runs = component.points
    solved = np.linalg.solve(covariance(runs, runs) + hyper[4] * np.eye(len(runs)), covariance(runs, points))
    return component.weights @ solved, covariance(points, points) - covariance(points, runs) @ solved


def test_with_every_run_a_centre_the_process_is_exact():
    points, new = np.split(np.random.default_rng(0).random((45, 3)), [40])
    component, hyper = component_of(points), np.array([6.0, 2.0, 3.0, 1.3, 1e-2, 0.0])
    induced, (mean, covariance) = InducedGP(component, hyper, points), dense_moments(component, new, hyper)
    np.testing.assert_allclose(
        1.3 * correlation(new, points, hyper[:3]) @ induced.coefficients, mean, atol=1e-7
    )
    np.testing.assert_allclose(induced.covariance(new[None])[0], covariance, atol=1e-7)
    np.testing.assert_allclose(induced.variance(new), covariance.diagonal(), atol=1e-7)


def test_a_left_out_error_is_that_of_a_fit_that_ignores_the_run():
    component = component_of(np.random.default_rng(0).random((80, 3)))
    centres = choose_centres(component.take(np.arange(1, 80)), HYPER, 30, np.random.default_rng(0))
    (error,) = InducedGP(component, HYPER, centres).left_out_errors(np.array([0]))
    component.noise[0] = 1e12
    coefficients = InducedGP(component, HYPER, centres).coefficients
    (mean,) = 1.3 * correlation(component.points[:1], centres, HYPER[:3]) @ coefficients
    assert error == pytest.approx(component.weights[0] - mean, rel=1e-6)


def test_repeated_runs_are_a_centre_only_once():
    points = np.random.default_rng(0).random((20, 3)).repeat(30, axis=0)
    centres = choose_centres(component_of(points), HYPER, 100, np.random.default_rng(0))
    assert len(centres) == len(np.unique(centres, axis=0)) == 20


@pytest.mark.slow
def test_the_variance_follows_the_exact_one_into_a_hole_and_beyond_the_cube():
    points, new = np.split(np.random.default_rng(0).random((1500, 3)), [1200])
    component = component_of(points[points[:, 0] + points[:, 1] < 1.3])
    process = smoothed(component)
    (mean, variance), (exact_mean, covariance) = process.marginal(new), dense_moments(component, new)
    exact = covariance.diagonal() + HYPER[4]
    assert exact.max() > 1000 * exact.min()
    assert (np.abs(mean - exact_mean) < np.sqrt(exact)).all()
    assert np.abs(np.log(variance / exact)).max() < np.log(4)
    new[:, 2] = 1.2
    assert np.median(process.marginal(new)[1] / dense_moments(component, new)[1].diagonal()) > 1
    assert process.marginal(np.array([[0.5, 0.5, 9.0]]))[1] == pytest.approx(HYPER[3], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_gradients_match_differences_with_warps_and_beyond_the_cube(mean):
    rng, kernel = np.random.default_rng(0), kernel_of(FEATURES, "matern52", mean, np.array([1.0, 0.0, -0.5]))
    process = smoothed(component_of(rng.random((400, 3)), kernel), HYPER * [0.05, 0.05, 0.05, 1, 1, 1])
    points = np.array([[0.3, 0.6, 0.5], [0.35, 0.58, 0.45], [1.05, 0.2, -0.1]])
    grad_mean, grad_covariance = rng.normal(size=3), 1e4 * np.cov(rng.normal(size=(3, 5)))

    def differences(function, at):
        steps = 1e-5 * np.eye(at.size).reshape(-1, *at.shape)
        return np.array([(function(at + step) - function(at - step)) / 2e-5 for step in steps])

    def total(at):
        (own,), (covariance,) = process.conditional(at[None])
        return own @ grad_mean + np.vdot(covariance, grad_covariance)

    found = process.pull_back(points, grad_mean, grad_covariance)[0]
    np.testing.assert_allclose(found.ravel(), differences(total, points), rtol=1e-4, atol=1e-5)
    for point, variance in zip(points, process.conditional(points[None])[1][0].diagonal(), strict=True):
        found = process.at_point(point, variance=True, gradients=True)
        np.testing.assert_allclose(found[:, 0], [process.mean(point[None])[0], variance], rtol=1e-7)
        slopes = differences(lambda at: np.ravel(process.marginal(at[None])), point)
        np.testing.assert_allclose(found[:, 1:], slopes.T, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("n_centres", "expected"), [(10, None), (150, 300), (260, 260)])
def test_centres_are_doubled_or_given_up_where_the_nearest_runs_predict_better(
    n_centres, expected, monkeypatch
):
    monkeypatch.setattr(surface_fit, "_CENTRES", n_centres)
    local = NeighbourGP(component_of(np.random.default_rng(0).random((1200, 3))), HYPER, 30)
    tested = surface_fit.fit_surfaces([local], FEATURES, np.ones(1))
    assert (tested and len(tested[0].surfaces.coefficients)) == expected
