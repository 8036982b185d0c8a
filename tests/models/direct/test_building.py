"""How ``calibration_model`` calls a simulator, places its outputs and chooses its errors."""

import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_calib as pmc
from tests.models.direct.helpers import BOUNDS, Noted, X, decay, evaluate, fit_of, measured

FINE = np.linspace(0, 2.5, 26)


def outputs_of(function, observations, bounds=BOUNDS, **options):
    model = pmc.calibration_model(function, observations, bounds=bounds, discrepancy=None, **options)
    return evaluate(model, "calib_outputs", a=1.1, b=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda theta: decay(theta, FINE), FINE),
        (lambda theta: pd.Series(decay(theta, FINE), FINE)[::-1], None),
        (lambda theta: xr.DataArray(decay(theta, FINE), {"time": FINE}), None),
        (lambda theta: (own := np.linspace(0, 2 + theta[0], 2000), decay(theta, own)), None),
        (pmc.Simulator(lambda theta: (FINE, decay(theta, FINE)), shape=26), None),
        (pmc.Simulator(lambda rows: rows[:, :1] * np.exp(-rows[:, 1:] * X), shape=12, vectorized=True), None),
    ],
    ids=["index", "series", "data array", "own grids", "declared pair", "vectorized"],
)
def test_outputs_are_read_where_the_observations_lie(function, index):
    # Linear interpolation from the coarser of these grids would be out by 6e-4.
    np.testing.assert_allclose(outputs_of(function, measured(), index=index), decay([1.1, 0.7]), rtol=2e-5)


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(
    ("returned", "at", "experiment", "missing"),
    [
        ([3, 1, 2], [3, 1, 2], None, 1),
        ([1, 1, 2, 2], [1, 1, 2, 2], None, None),
        ([1, 2], [1, 1, 2, 2], None, None),
        ([3, 1, 2], [3, 1, 2, 3, 1, 2], list("aaabbb"), 0),
        ([1, 2, 3], [1, 3, 1, 2, 3], list("aabbb"), None),
        ([2, 1, 3, 2], [2, 1, 3, 2], list("aabb"), None),
    ],
)
def test_without_an_index_the_outputs_lie_at_the_observed_entries(returned, at, experiment, missing):
    values = np.where(np.arange(len(at)) == missing, np.nan, 0.5)
    observations = pmc.Observations(values, index=np.array(at, float), sd=0.1, experiment=experiment)
    found = outputs_of(lambda theta: decay(theta, np.array(returned)), observations)
    np.testing.assert_allclose(found, decay([1.1, 0.7], np.array(at)[observations.kept]))


@pytest.mark.slow
def test_labels_series_and_fields_are_matched():
    by_name = pmc.Observations(pd.Series({"sum": 2.0, "ratio": 1.5}), sd=0.1)
    found = outputs_of(lambda t: {"ratio": t[0] / t[1], "spare": 0.0, "sum": t[0] + t[1]}, by_name)
    np.testing.assert_allclose(found, [1.8, 1.1 / 0.7])

    table = pd.DataFrame({"species": ["prey"] * 12 + ["predator"] * 12, "time": np.tile(X, 2)})
    two = pmc.Observations(np.ones(24), index=table, sd=0.1)
    expected = np.append(decay([1.1, 0.7]), 0.7 * X)
    np.testing.assert_allclose(outputs_of(lambda t: (decay(t), t[1] * X), two), expected)
    frame = outputs_of(
        lambda t: pd.DataFrame({"predator": t[1] * X, "prey": decay(t)}, X).rename_axis(
            index="time", columns="species"
        ),
        two,
    )
    np.testing.assert_allclose(frame, expected)

    x, y = np.meshgrid(np.arange(4.0), np.arange(3.0), indexing="ij")
    field = pmc.Observations([1.0, 2.0, 3.0], index={"x": [3.0, 0.0, 1.5], "y": [1.0, 2.0, 0.0]}, sd=0.1)
    found = outputs_of(lambda t: t[0] * x + t[1] * y, field, index={"x": x.ravel(), "y": y.ravel()})
    np.testing.assert_allclose(found, [4.0, 1.4, 1.65], rtol=1e-5)


def test_a_function_gets_what_run_ensemble_gives_it():
    function = Noted(
        lambda theta: theta[0] * {"tin": 1, "steel": 2}[theta[1]] * theta[2] + theta[3] * theta[4]
    )
    controls = pd.DataFrame({"Alloy": ["steel", "tin", "tin"], "load": [0.1 + 0.2, 7, 7]})
    observations = pmc.Observations([1.0, 8.0, 8.1], sd=0.1, controls=controls, experiment=[0, 1, 2])
    bounds = {"a": (0, 2), "alloy": ["tin", "steel"], "load": (0.1, 10), "b": (0, 3), "count": (1, 5)}
    model = pmc.calibration_model(
        function,
        observations,
        bounds=bounds,
        log_inputs=["load"],
        parameters={"count": pm.DiscreteUniform.dist(1, 5)},
    )
    assert {(theta[1], theta[2]) for theta in function.thetas} == {("steel", 0.1 + 0.2), ("tin", 7.0)}
    assert {theta[4] for theta in function.thetas} == {1, 2, 3, 4, 5}
    function.thetas.clear()
    np.testing.assert_allclose(evaluate(model, "calib_outputs", b=2, count=3), [6.6, 13, 13])
    assert len(function.thetas) == 2


def test_the_users_variables_and_values_for_each_experiment_reach_it():
    observations = pmc.Observations([1.0, 2.0], sd=0.1, experiment=["p", "q"])
    with pm.Model() as model:
        given = {"a": 2 * pm.Beta("half", 2, 2), "b": pd.Series({"q": 2.0, "p": 0.5})}
        pmc.calibration_model(np.prod, observations, bounds=BOUNDS, parameters=given, name="one")
    np.testing.assert_allclose(evaluate(model, "one::calib_outputs", half=0.3), [0.3, 1.2])


@pytest.mark.slow
def test_a_program_gets_its_inputs_by_name():
    script = "import sys; b, a = map(float, sys.argv[1:]); print(a + b, a - b)"
    program = pmc.Program([sys.executable, "-SE", "-c", script, "{b}", "{a}"], inputs=["b", "a"])
    np.testing.assert_allclose(outputs_of(program, pmc.Observations([2.0, 0.5], sd=0.1)), [1.8, 0.4])


@pytest.mark.slow
def test_it_is_never_called_where_the_prior_or_the_constraint_forbids():
    function, bump = Noted(decay), 0.2 * np.exp(-8 * (X - 1) ** 2)
    model = pmc.calibration_model(
        function,
        pmc.Observations(measured().values + bump, index=X, sd=0.02),
        bounds=BOUNDS,
        parameters={"b": pm.Uniform.dist(0.5, 5)},
        constraint=lambda p: p["a"] + p["b"] < 1.9,
    )
    assert evaluate(model, "calib_likelihood", a=1.5, b=1.0) == -np.inf
    with model:
        pm.draw(model["calib_outputs"], 50, random_seed=0, mode="FAST_COMPILE")
    a, b = np.transpose(function.thetas)
    assert (a + b).max() < 1.9
    assert b.min() >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("bias", [0.0, 0.2])
def test_it_keeps_to_variables_that_depend_on_each_other(bias):
    function = Noted(lambda theta: theta[0] * np.exp(-X) + theta[1] * np.exp(-4 * X) + theta[2] * X)
    values = np.random.default_rng(0).normal(function([0.5, 0.3, 0.2]) + bias * np.sin(7 * X), 0.02)
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", np.ones(3))
        pm.Potential("order", pm.math.switch(shares[0] > shares[1], 0.0, -np.inf))
        pmc.calibration_model(
            function,
            pmc.Observations(values, index=X, sd=0.02),
            bounds=dict.fromkeys("abc", (0, 1)),
            parameters={name: shares[at] for at, name in enumerate("abc")},
        )
    np.testing.assert_allclose(np.sum(function.thetas, axis=1), 1)
    assert all(theta[0] > theta[1] for theta in function.thetas)
    assert fit_of(model).calibration.form.process == bool(bias)
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))


def test_a_start_at_which_it_fails_is_moved():
    def fails_in_the_middle(theta):
        return np.nan if abs(theta[1] - 1.5) < 0.3 else decay(theta)

    model = pmc.calibration_model(fails_in_the_middle, measured(), bounds=BOUNDS)
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))
    assert not fit_of(model).calibration.form.process


@pytest.mark.slow
def test_a_bias_is_found_in_hundreds_of_calls_and_the_same_record_results():
    records = []
    for _ in range(2):
        simulator = pmc.Simulator(decay, shape=12)
        observations = pmc.Observations(measured().values + 0.1 * np.sin(7 * X), index=X, sd=0.02)
        model = pmc.calibration_model(simulator, observations, bounds=BOUNDS)
        records.append(model["calib_record"].get_value())
    assert fit_of(model).calibration.form.process
    assert simulator.calls < 600
    np.testing.assert_array_equal(*records)


@pytest.mark.slow
@pytest.mark.parametrize("frequency", [7.3, 16.1, 27.6])
def test_a_narrow_mode_is_not_taken_for_a_bias(frequency):
    time = np.linspace(0, 4, 60)

    def wave(theta):
        return theta[0] * np.sin(theta[1] * time + theta[2])

    observations = pmc.Observations(
        np.random.default_rng(0).normal(wave([1, frequency, 2]), 0.1), index=time, sd=0.1
    )
    model = pmc.calibration_model(
        wave, observations, bounds={"size": (0, 2), "rate": (1, 30), "phase": (0, 6.3)}
    )
    assert not fit_of(model).calibration.form.process


@pytest.mark.slow
def test_errors_that_grow_are_found():
    time = np.linspace(0, 5, 80)
    values = decay([1.2, 0.8], time) * np.random.default_rng(0).lognormal(0, 0.1, 80)
    model = pmc.calibration_model(
        lambda theta: decay(theta, time), pmc.Observations(values, index=time), bounds=BOUNDS
    )
    form = fit_of(model).calibration.form
    assert (form.growth, form.process) == (True, False)


UNSEEDED = np.random.default_rng(0)


@pytest.mark.parametrize(
    "simulator",
    [
        pmc.Simulator(lambda theta, rng: decay(theta), shape=12, stochastic=True),
        pmc.Program(["echo", "{a}", "{b}", "{seed}"], inputs=["a", "b"]),
        lambda theta, rng: decay(theta),
        lambda theta: UNSEEDED.normal(decay(theta), 1e-3),
        lambda theta: pd.Series(UNSEEDED.poisson(decay(theta) + 1), X),
    ],
)
def test_a_stochastic_simulator_is_sent_to_its_likelihoods(simulator):
    with pytest.raises(TypeError, match=r"stochastic.*LearnedLikelihood.*SyntheticLikelihood"):
        pmc.calibration_model(simulator, measured(), bounds=BOUNDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "matern32", "n_components": 2}, "'n_components', 'kernel' is for an emulator"),
        ({"basis": np.eye(12)}, "'basis' is for an emulator"),
        ({"priors": pmc.Priors(nugget_precision=1e4)}, "nugget_precision.* is for an emulator"),
        ({"bounds": None}, "needs bounds="),
        ({"bounds": {"a": (0, np.inf), "b": (0, 1)}}, "two finite numbers"),
        ({"index": X[:5]}, "5 entries, but the simulator returns 12"),
        ({"observations": measured(X[:7])}, "nothing says which belongs to which"),
        ({"observations": measured(controls={"dose": 1.0})}, "'dose' is not in bounds"),
        ({"observations": measured(controls={"a": 3.0})}, "outside its bounds"),
        ({"ensemble": lambda a, b: a * X}, "one array of all the inputs"),
        ({"ensemble": lambda theta: np.full(12, np.nan)}, "at all of 1,?024 settings"),
        ({"ensemble": lambda theta: {}[0]}, "failures=KeyError"),
        ({"ensemble": pmc.Ensemble([[0.2], [0.7]], [1.0, 2.0])}, "'bounds' is for a simulator"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError, pmc.SimulatorError), match=message):
        pmc.calibration_model(**{"ensemble": decay, "observations": measured(), "bounds": BOUNDS} | options)


def test_two_curves_on_one_index_must_be_told_apart():
    times = np.tile([1.0, 2.0, 3.0], 2)

    def build(index):
        observations = pmc.Observations(np.repeat([1.0, 1.5], 3) * times, index=index, sd=0.05)
        return pmc.calibration_model(
            lambda theta: np.repeat(theta, 3) * times, observations, bounds=BOUNDS, discrepancy=None
        )

    with pytest.raises(ValueError, match="different values for observations at the same point"):
        build(times)
    model = build({"site": [*"aaabbb"], "time": times})
    np.testing.assert_allclose(evaluate(model, "calib_outputs", a=1.0, b=2.0), np.repeat([1, 2], 3) * times)
