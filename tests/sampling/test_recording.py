import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from pymc_calib.sampling.recording import Recorder


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        x = pm.Normal("x", shape=(3, 4))
        bounded = pm.Uniform("bounded", -1, 2, shape=4)
        pm.Dirichlet("shares", np.ones(3))
        which = pm.Categorical("which", np.ones(3) / 3)
        for name, graph in {
            "exp": pt.exp(-pt.exp(x) / 4),
            "sliced": pt.log1p(bounded[1:] ** 2),
            "picked": pt.exp(x)[[2, 0, 2]],
            "crossed": x[[0, 1], [3, 2]],
            "by_a_variable": x[which],
            "summed": pt.sin(x).T.sum(axis=1),
            "reshaped": x.reshape((6, 2)),
            "joined": pt.concatenate([bounded, pt.stack([x[0, 0], 1.0])]),
            "running": pt.cumsum(bounded),
            "constant": pm.Data("data", np.arange(2.0)) + 1,
        }.items():
            pm.Deterministic(name, graph)
    return model


@pytest.fixture(scope="module")
def recorder(model):
    return Recorder(model)


@pytest.fixture(scope="module")
def points(model):
    rng, start = np.random.default_rng(0), model.initial_point()
    return [
        {name: rng.normal(size=value.shape) for name, value in start.items()} | {"which": rng.integers(3)}
        for _ in range(37)
    ]


def record(recorder, points):
    return recorder.complete([recorder.observe(point, [0]) for point in points])


def test_values_are_those_of_pymc_at_each_point(model, recorder, points):
    variables = model.free_RVs + model.deterministics
    evaluate = model.compile_fn(
        model.replace_rvs_by_values(variables), inputs=model.value_vars, mode=Mode("py", None)
    )
    recorded = record(recorder, points)
    for variable, expected in zip(variables, zip(*map(evaluate, points), strict=True), strict=True):
        assert recorded[variable.name].shape == np.shape(expected)
        np.testing.assert_allclose(recorded[variable.name], expected, rtol=1e-12, err_msg=variable.name)


def test_elementwise_functions_and_indexing_need_no_compiler(recorder, points):
    assert len(recorder.observe(points[0], [0])) == len(points[0]) + len(["by_a_variable", "running"])


@pytest.mark.parametrize("size", [1, 2, 3, 8, 17])
def test_no_bit_depends_on_the_batch(recorder, points, size):
    parts = [record(recorder, points[start : start + size]) for start in range(0, len(points), size)]
    for name, whole in record(recorder, points).items():
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), whole, err_msg=name)


def test_a_random_deterministic_follows_the_seed_of_its_draw():
    with pm.Model() as model:
        pm.Deterministic("noisy", pm.Normal.dist(pm.Normal("x")))
    recorder = Recorder(model)
    observed = [recorder.observe({"x": np.array(0.0)}, [seed]) for seed in (1, 2, 1)]
    first, second, again = recorder.complete(observed)["noisy"]
    assert first == again != second
