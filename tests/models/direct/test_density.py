"""A simulator's likelihood and predictions, against a dense normal."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_calib as pmc
from tests import oracle
from tests.models.direct.helpers import BOUNDS, X, decay, evaluate, fit_of, measured, stored_at
from tests.problems import CASES, as_variables, make_case

NAMES = [
    "scalar with controls and discrepancy",
    "ragged experiments",
    "discrepancy",
    "covariance within experiments",
    "covariance across experiments",
    "no stated errors",
    "linked noise groups",
    "one observation",
]


class Exact:
    """A case with its simulator in place of the emulator."""

    def __init__(self, name):
        self.case = case = make_case(**CASES[name])
        self.dense, self.hyper, self.theta = (
            case.dense,
            case.random_hyper(np.random.default_rng(0)),
            [0.3, 0.6],
        )
        self.model = pmc.calibration_model(
            self.function,
            case.observations,
            bounds=case.ensemble.bounds,
            index=case.dense.grid if len(case.dense.grid) > 1 else None,
            discrepancy=case.options["discrepancy"],
            priors=pmc.Priors.gpmsa(),
        )
        self.values = as_variables(self.hyper, self.theta)
        self.scale = fit_of(self.model).forward.outputs.scale[0]

    def function(self, theta):
        return self.case.simulate(theta[None])[0]

    def parts(self):
        """Return the observations' mean, and the covariances of their bias and their noise, in the user's units."""
        dense, points = self.dense, self.dense.points(self.theta)
        curves = dense.interpolate(self.case.simulate(points).T, dense.at)
        bias = dense.joint(self.hyper, points, dense.experiment, dense.at, dense.bias_shapes)[2]
        noise = (self.scale if dense.cov is None else dense.scale) ** 2 * dense.noise(self.hyper)
        return curves[np.arange(len(curves)), dense.experiment], self.scale**2 * bias, noise

    def result(self, count):
        names = [rv.name for rv in self.model.free_RVs]
        one = stored_at(self.model, **{name: [self.values[name]] for name in names})
        return one.isel(draw=[0] * count)


@pytest.mark.parametrize("name", NAMES)
def test_the_likelihood_and_its_conditionals_equal_the_dense_normal(name):
    exact = Exact(name)
    (mean, bias, noise), values = exact.parts(), exact.dense.values
    in_units = evaluate(exact.model, "calib_likelihood", **exact.values) - len(values) * np.log(exact.scale)
    assert in_units == pytest.approx(stats.multivariate_normal(mean, bias + noise).logpdf(values), abs=1e-8)
    precision = np.linalg.inv(bias + noise)
    gaps = precision @ (values - mean) / precision.diagonal()
    found = pmc.log_likelihood(exact.result(2))["log_likelihood"]["calib_observations"][0, 1]
    np.testing.assert_allclose(found, stats.norm(scale=precision.diagonal() ** -0.5).logpdf(gaps), rtol=1e-7)


@pytest.mark.slow
def test_predictions_are_the_simulator_and_the_dense_posterior_of_the_bias():
    exact, count = Exact("covariance across experiments"), 1000
    idata, (mean, bias, noise) = exact.result(count), exact.parts()
    draws = pmc.predict(idata, random_seed=0)
    np.testing.assert_allclose(draws["simulator"][0, -1], mean)
    gain = bias @ np.linalg.inv(bias + noise)
    gaps = draws["discrepancy"].mean(["chain", "draw"]) - gain @ (exact.dense.values - mean)
    assert (abs(gaps) <= 4 * np.sqrt((bias - gain @ bias).diagonal() / count)).all()
    elsewhere = pmc.predict(idata.isel(draw=[0]), controls={"x0": [0.25]}, simulator=exact.function)
    np.testing.assert_allclose(
        elsewhere["simulator"][0, 0, 0], exact.function(np.array([0.25, *exact.theta]))
    )


def test_students_errors_are_exact():
    observations = measured(nu=3)
    model = pmc.calibration_model(decay, observations, bounds=BOUNDS, discrepancy=None)
    logp = evaluate(model, "calib_likelihood", a=1.1, b=0.7, calib_noise_precision=0.25)
    expected = stats.t(3, decay([1.1, 0.7]), 0.04).logpdf(observations.values).sum()
    assert logp - np.log(fit_of(model).forward.outputs.scale).sum() == pytest.approx(expected)


def test_logged_outputs_have_errors_that_are_factors():
    observations = measured()
    model = pmc.calibration_model(decay, observations, bounds=BOUNDS, discrepancy=None, log_outputs=True)
    values = observations.values
    expected = stats.norm(np.log(decay([1.1, 0.7])), 0.02 / values).logpdf(np.log(values)).sum()
    logp = evaluate(model, "calib_likelihood", a=1.1, b=0.7)
    assert logp - np.log(fit_of(model).forward.outputs.scale).sum() == pytest.approx(expected)
    np.testing.assert_allclose(evaluate(model, "calib_outputs", a=1.1, b=0.7), decay([1.1, 0.7]))


@pytest.mark.slow
def test_the_process_equals_the_dense_normal_and_has_its_gradient():
    observations = measured()
    model = pmc.calibration_model(decay, observations, bounds=BOUNDS, discrepancy=pmc.Discrepancy.process())
    values = {"a": 1.1, "b": 0.7, "calib_noise_precision": 0.5, "calib_discrepancy_precision": 30.0}
    values |= {"calib_discrepancy_roughness": 0.3, "calib_discrepancy_length": 0.8}
    scale = fit_of(model).forward.outputs.scale[0]
    bias = oracle.process_covariance(np.zeros(12), X[:, None], 0.3 / 30, 0.7 / 30, 0.5 / 0.8**2)
    dense = stats.multivariate_normal(decay([1.1, 0.7]), scale**2 * bias + 0.02**2 / 0.5 * np.eye(12))
    logp = evaluate(model, "calib_likelihood", **values) - 12 * np.log(scale)
    assert logp == pytest.approx(dense.logpdf(observations.values))

    both = pm.compile(model.value_vars, [model.logp(), model.dlogp()], mode="FAST_COMPILE")
    point = [*model.initial_point().values()]
    steps = [[own + 1e-6 * (at == moved) for at, own in enumerate(point)] for moved in range(len(point))]
    logp, gradient = both(*point)
    np.testing.assert_allclose(
        [(both(*own)[0] - logp) / 1e-6 for own in steps], gradient, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("discrepancy", [None, pmc.Discrepancy.process()])
def test_a_failed_call_gives_nan_unless_only_an_unobserved_output_failed(discrepancy):
    def fails(theta):
        return np.append(decay(theta) if theta[0] < 1.5 else np.full(12, np.nan), np.nan)

    model = pmc.calibration_model(fails, measured(), bounds=BOUNDS, index=[*X, 3.0], discrepancy=discrepancy)
    assert np.isfinite(evaluate(model, "calib_likelihood", a=1.2))
    assert np.isnan(evaluate(model, "calib_likelihood", a=1.7))
