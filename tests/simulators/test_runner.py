"""Running a design, here and on executors."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest

import pymc_calib as pmc
from tests.platforms import needs_fork, process_pool

BOUNDS = {"a": (0.0, 1.0), "b": (2.0, 3.0)}
DESIGN = pmc.sobol_design(BOUNDS, 20, random_seed=1)
NOISY = pmc.Simulator(lambda theta, rng: theta + rng.normal(0, [0.1, 2.0]), shape=2, stochastic=True)

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def curve(theta):
    return theta[0] * np.array([1.0, 2.0, 3.0]) + theta[1]


def expected(design):
    return np.array([curve(row) for row in design.to_numpy()])


def run(simulator, design=DESIGN, **options):
    return pmc.run_ensemble(simulator, design, progressbar=False, **options)


def test_a_function_gives_an_ensemble_with_progress(capsys):
    ensemble = pmc.run_ensemble(curve, DESIGN, bounds=BOUNDS, index=[1, 2, 3])
    np.testing.assert_array_equal(ensemble.outputs, expected(DESIGN))
    pd.testing.assert_frame_equal(ensemble.design, DESIGN)
    assert ensemble.bounds == BOUNDS and ensemble.sd is None and ensemble.failures.empty
    assert "20/20" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(ensemble)).take(slice(5)).n_runs == 5


def test_scalar_square_and_labelled_cases():
    assert run(lambda theta: theta.sum(), DESIGN.to_numpy(), bounds=BOUNDS).is_scalar
    square = DESIGN[:3].set_axis([2, 0, 1])
    np.testing.assert_array_equal(run(curve, square).outputs, expected(square))
    labelled = pd.DataFrame({"a": [0.1, 0.5, 0.2], "size": [8, 2, 8], "kind": ["xx", "y", "y"]})
    ensemble = run(lambda theta: [theta[1], len(theta[2])], labelled, categorical=["size", "kind"])
    assert ensemble.outputs.tolist() == [[8, 2], [2, 1], [8, 1]]


@pytest.mark.parametrize("threads", [0, 2])
def test_one_run_raises_and_one_hangs(threads):
    def function(theta):
        if theta[0] == DESIGN.a[3]:
            raise ArithmeticError("no convergence")
        if theta[0] == DESIGN.a[11]:
            time.sleep(600)
        return curve(theta)

    with ThreadPoolExecutor(2) as pool, pytest.warns(UserWarning, match="2 of 20 runs failed") as caught:
        ensemble = run(function, timeout=2, executor=pool if threads else None)
    np.testing.assert_array_equal(ensemble.outputs, expected(DESIGN.drop([3, 11])))
    report = str(caught.pop(UserWarning).message)
    for text in (repr(float(DESIGN.a[3])), "no convergence", repr(float(DESIGN.b[11])), "time limit of 2 s"):
        assert text in report
    pd.testing.assert_frame_equal(ensemble.failures[["a", "b"]], DESIGN.loc[[3, 11]])
    assert ensemble.bounds == pmc.Ensemble(DESIGN, expected(DESIGN)).bounds


@needs_fork
def test_many_threads_may_fork_at_once():
    design = pmc.sobol_design(BOUNDS, 64, random_seed=1)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(run(curve, design, timeout=60, executor=pool).outputs, expected(design))


@pytest.mark.parametrize(
    ("misbehave", "reason"),
    [
        (lambda: np.nan, "returned NaN"),
        (lambda: [1, np.inf, 2], "infinity"),
        (lambda: [1, 2], r"shape \(2,\)"),
        (lambda: None, "real numbers"),
        (lambda: psutil.Process().kill(), "crashed: it (was ended by signal 9|exited)"),
    ],
)
def test_other_failures_cost_one_run(misbehave, reason):
    with pytest.warns(UserWarning, match=f"(?s)Row 2 .*{reason}"):
        ensemble = run(lambda t: misbehave() if t[0] == DESIGN.a[2] else curve(t), DESIGN[:4], timeout=60)
    assert ensemble.n_runs == 3


def test_no_success_is_an_error_that_shows_the_cause():
    with pytest.raises(pmc.SimulatorError, match=r"(?s)first 5 runs.*same way.*IndexError.*test_runner\.py"):
        run(lambda theta: theta[5])


@pytest.mark.parametrize("function", [lambda a, b: a + b, lambda theta: theta["a"]])
def test_a_function_that_expects_its_inputs_in_another_way_is_told_how_they_come(function):
    with pytest.raises(pmc.SimulatorError, match="all its inputs in one array"):
        run(function)


@pytest.mark.parametrize(
    ("options", "message", "most_calls"),
    [
        ({"bounds": {"a": (0.5, 1)}}, "outside its bounds", 0),
        ({"design": DESIGN.mask(DESIGN > 2.9)}, "missing values in row", 0),
        ({"replicates": 3}, "takes a seed", 0),
        ({"replicates": 0}, "from 1 up", 0),
        ({"timeout": -1}, "positive number", 0),
        ({"index": [1, 2]}, "index has 2 entries", 0),
    ],
)
def test_mistakes_are_found_before_the_work(options, message, most_calls):
    simulator = pmc.Simulator(curve, shape=3)
    with pytest.raises(ValueError, match=message):
        run(simulator, **options)
    assert simulator.calls <= most_calls


def test_a_wrong_shape_stops_after_the_first_few_calls():
    calls = []
    with pytest.raises(ValueError, match=r"shape \(3,\), but shape \(4,\)"):
        run(pmc.Simulator(lambda theta: calls.append(1) or curve(theta), shape=4))
    assert len(calls) == 5


def test_replicates_become_a_mean_and_its_standard_error():
    seen = []

    def function(theta, rng):
        seen.append([*theta, *rng.normal(size=2)])
        return seen[-1][2:]

    ensemble = run(pmc.Simulator(function, shape=2, stochastic=True), DESIGN[:5], replicates=8)
    rows = pd.DataFrame(seen).groupby([0, 1], sort=False)
    assert len({row[2] for row in seen}) == 40
    np.testing.assert_allclose(ensemble.outputs, rows.mean())
    np.testing.assert_allclose(ensemble.sd, rows.sem())


def test_replicates_that_agree():
    half = pmc.Simulator(lambda t, rng: t[1] + rng.normal() * (t[0] > 0.5), shape=(), stochastic=True)
    sd = run(half, replicates=3).sd[:, 0]
    assert set(sd[DESIGN.a <= 0.5]) == {sd[DESIGN.a > 0.5].min()}
    with pytest.warns(UserWarning, match="all alike"):
        assert run(half, DESIGN[DESIGN.a <= 0.5], replicates=3).sd is None


def test_seeds_belong_to_runs():
    alone = run(NOISY, replicates=8, random_seed=3)
    for workers in (1, 2):
        with process_pool(workers) as pool:
            pooled = run(NOISY, DESIGN[::-1], replicates=8, random_seed=3, executor=pool)
        np.testing.assert_array_equal(pooled.outputs[::-1], alone.outputs)
        np.testing.assert_array_equal(pooled.sd[::-1], alone.sd)
    assert not np.isin(run(NOISY, replicates=8, random_seed=4).outputs, alone.outputs).any()
    assert len(np.unique(run(NOISY, pd.concat([DESIGN, DESIGN], ignore_index=True)).outputs)) == 80


def test_ctrl_c_returns_the_runs_so_far():
    def function(theta):
        if theta[0] == DESIGN.a[5]:
            raise KeyboardInterrupt
        return curve(theta)

    with pytest.warns(UserWarning, match="interrupted: 5 of"):
        assert run(function).n_runs == 5
    with pytest.raises(KeyboardInterrupt):
        run(function, DESIGN[4:])


def dying_once(marker):
    """Return a simulator that kills its own worker, the first time that it meets row 7."""
    fatal = DESIGN.a[7]

    def function(theta):
        if theta[0] == fatal and not marker.exists():
            marker.touch()
            psutil.Process().kill()
        return theta[0] * np.array([1.0, 2.0, 3.0]) + theta[1]

    return function


def test_a_broken_pool_keeps_the_finished_runs(tmp_path):
    simulator = pmc.Simulator(dying_once(tmp_path / "died"), shape=3)
    with process_pool(1) as pool:
        pool.submit(int).result()
        with pytest.raises(pmc.SimulatorError, match="executor stopped") as caught:
            run(simulator, executor=pool, checkpoint=tmp_path / "runs")
    assert caught.value.ensemble.n_runs == simulator.calls >= 2
    np.testing.assert_array_equal(run(simulator, checkpoint=tmp_path / "runs").outputs, expected(DESIGN))
    assert simulator.calls == 20


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_every_run(tmp_path):
    distributed = pytest.importorskip("distributed")

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(processes=True, local_directory=tmp_path, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = client.get_executor()
        ensemble = run(dying_once(tmp_path / "died"), executor=executor, checkpoint=tmp_path / "runs")
        limited = run(NOISY, DESIGN[:4], replicates=2, random_seed=1, executor=executor, timeout=60)
        batch = pmc.Simulator(lambda theta: 2 * theta, shape=2, executor=executor).run(DESIGN)
    assert (tmp_path / "died").exists()
    np.testing.assert_array_equal(ensemble.outputs, expected(DESIGN))
    np.testing.assert_array_equal(
        limited.outputs, run(NOISY, DESIGN[:4], replicates=2, random_seed=1).outputs
    )
    np.testing.assert_array_equal(batch, 2 * DESIGN)
