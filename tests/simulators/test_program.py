"""External programs."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_calib as pmc
from tests.platforms import CONTEXT, PYTHON, needs_fork

ECHO = [*PYTHON, "-c", "import sys; print(*sys.argv[1:])"]
CAT = [*PYTHON, "-c", "import fileinput; print(*fileinput.input())"]
X = np.array([1.0, 2.0, 3.0])

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def spring(tmp_path):
    def build(*arguments, **options):
        defaults = {
            "inputs": ["slope", "offset"],
            "templates": {"input.txt": "{slope} {offset}\n"},
            "output": "output.txt",
            "environment": {"PID_FILE": str(tmp_path / "pids")},
        }
        return pmc.Program([*PYTHON, Path(__file__).with_name("spring.py"), *arguments], **defaults | options)

    return build


def test_inputs_may_be_named_in_any_order(spring):
    named = {"offset": 1.0, "slope": 2.0}
    for theta in (named, pd.Series(named), pd.Series([2.0, 1.0])):
        np.testing.assert_array_equal(spring()(theta), 2 * X + 1)
    with pytest.raises(Exception, match=r"theta names \('slope',\).*'offset'"):
        spring()({"slope": 2.0})


def test_output_with_a_header_asks_for_a_reader():
    with pytest.raises(ChildProcessError, match="`read` function"):
        pmc.Program([*ECHO, "level,{level}"], inputs=["level"])([1.0])


def test_inputs_arrive_to_the_last_bit_and_the_folder_is_removed(spring, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    np.testing.assert_array_equal(spring()(np.array([0.0, 0.1 + 0.2])), [0.1 + 0.2] * 3)
    assert not list(tmp_path.iterdir())


def test_values_stay_text(tmp_path):
    text = f"a b; touch {tmp_path}/made $(echo c) *"
    echo = pmc.Program(
        [*ECHO, "{label}"], inputs=["label"], read=lambda path: path.read_text() == text + "\n"
    )
    assert echo([text]) == 1
    assert not (tmp_path / "made").exists()


def test_template_files_copied_files_and_standard_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("deck").write_text("{a}\n")
    Path("table").write_text("7\n")
    program = pmc.Program(
        [*CAT, "in/deck", "table"], inputs=["a"], templates={"in/deck": Path("deck")}, files=["table"]
    )
    monkeypatch.chdir("/")
    assert program([2.5]).tolist() == [2.5, 7]


def test_an_old_output_among_the_files_is_not_read(tmp_path):
    (tmp_path / "out").write_text("1")
    program = pmc.Program([*ECHO, "{a}"], inputs=["a"], files=[tmp_path / "out"], output="out")
    with pytest.raises(ChildProcessError, match="cannot be read"):
        program([1])


def test_a_failure_shows_the_inputs_and_the_end_of_stderr(spring):
    with pytest.raises(pmc.SimulatorError, match=r"(?s)\[-2.0, 0.5\].*code 3.*mesh is tangled") as caught:
        pmc.Simulator(spring(), shape=3).run([[-2, 0.5]])
    assert "iteration 0\n" not in str(caught.value)
    assert np.isnan(pmc.Simulator(spring(), shape=3, failures=ChildProcessError).run([[-2, 0.5]])).all()


def test_a_missing_program_is_an_error_at_the_first_call_whatever_means_failure():
    missing = pmc.Simulator(pmc.Program(["./absent", "{a}"], inputs=["a"]), shape=1, failures=Exception)
    with pytest.raises(FileNotFoundError, match=r"absent.* cannot be started"):
        missing.run([[1.0]])
    with pytest.raises(FileNotFoundError, match="cannot be started"):
        pmc.run_ensemble(missing, {"a": [0.1, 0.5]}, progressbar=False)


def test_the_time_limit_ends_the_whole_group(spring, tmp_path, wait_until, has_ended):
    with pytest.raises(TimeoutError, match=r"(?s)time limit of 3 s.*still iterating"):
        spring(timeout=3)([200, 0])
    wait_until(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize("inside_a_function", [False, True])
@needs_fork
def test_no_process_outlives_a_killed_run(spring, tmp_path, wait_until, has_ended, inside_a_function):
    pids, program = tmp_path / "pids", spring()
    simulator = (lambda theta: program(theta)) if inside_a_function else program

    def job():
        tempfile.tempdir = str(tmp_path)
        with ThreadPoolExecutor(2) as pool:
            pmc.run_ensemble(simulator, {"slope": [200, 1], "offset": [0.5, 0.7]}, executor=pool, timeout=500)

    process = CONTEXT.Process(target=job)
    process.start()
    try:
        wait_until(lambda: pids.exists() and pids.read_text())
    finally:
        process.kill()
        process.join()
    wait_until(lambda: all(map(has_ended, pids.read_text().split())))


def test_an_ensemble_matches_columns_by_name_and_reports_stderr(spring):
    design = pd.DataFrame({"offset": [0.1, 0.5, 0.3, 0.9, 0.7], "slope": [1.0, -2.0, 200.0, 3.0, 0.5]})
    with (
        ThreadPoolExecutor(3) as pool,
        pytest.warns(UserWarning, match="(?s)mesh is tangled.*still iterating"),
    ):
        ensemble = pmc.run_ensemble(spring(), design, executor=pool, timeout=3, progressbar=False)
    kept = ensemble.design
    assert ensemble.failures["slope"].tolist() == [-2, 200]
    np.testing.assert_allclose(ensemble.outputs, np.outer(kept["slope"], X) + kept[["offset"]].to_numpy())
    with pytest.raises(ValueError, match="program's inputs are 'slope', 'offset'"):
        pmc.run_ensemble(spring(), design.rename(columns={"slope": "tilt"}))


def test_a_stochastic_program_is_handed_a_seed(spring):
    simulator = pmc.Simulator(spring("{seed}"), shape=3)
    first, again, other = simulator.run(np.zeros((3, 2)), seeds=[1, 1, 2])
    assert (first == again).all() and (first != other).all()
    with pytest.raises(ValueError, match="must be handed a seed"):
        pmc.Simulator(spring(), shape=3, stochastic=True)


@pytest.mark.slow
def test_two_chains_share_a_program_with_fixed_file_names(spring):
    with pm.Model() as model:
        theta = pm.Uniform("theta", 0, 2, shape=2)
        pm.Normal("y", pm.Deterministic("output", pmc.Simulator(spring(), shape=3)(theta)), observed=X)
    before = set(os.listdir())
    with pytest.warns(UserWarning):  # Too short to converge.
        step = pmc.OneAtATimeMetropolis(model=model)  # The default's search would take a thousand runs.
        draws = pmc.sample(
            model, step=step, draws=12, tune=8, chains=2, cores=2, random_seed=1, progressbar=False
        )
    theta = draws.posterior["theta"].to_numpy()
    np.testing.assert_allclose(draws.posterior["output"], theta[..., :1] * X + theta[..., 1:])
    assert set(os.listdir()) == before


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("model {a}", {}, "must be a list"),
        ([], {}, "command is empty"),
        (["model", "{A}"], {}, "never see"),
        (["model", "{a}"], {"output": "../out"}, "outside a call's own folder"),
        (["model", "{a}"], {"inputs": ["a", "a"]}, "distinct names"),
        (["model", "{a}"], {"timeout": 0}, "positive number"),
        (["model", "{a}", 3], {}, "text or a path"),
    ],
)
def test_bad_descriptions(command, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmc.Program(command, **{"inputs": ["a"]} | options)
