import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_calib as pmc
from pymc_calib.sampling import checkpoint
from tests.platforms import needs_fork
from tests.sampling.runs import (
    abc_model,
    assert_first_draws_of,
    assert_same_draws,
    ball_drop_model,
    contents,
    job,
    line_model,
    noisy_line,
    run,
    run_singly,
    saved_iterations,
    wait_until,
)
from tests.sampling.runs import line as straight

STORED = Path(__file__).with_name("checkpoint_version_1")


@pytest.fixture
def saved(line, tmp_path):
    line.sample(draws=15, checkpoint=tmp_path / "run")
    return tmp_path / "run"


def assert_refused(folder, message, attempt):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        attempt()
    assert contents(folder) == before


def test_more_draws_extend_a_run_and_repeat_no_work(line, saved):
    calls = []
    line.fn.hook = calls.append
    assert_same_draws(line.sample(checkpoint=saved), line.unbroken)
    # One call checks the simulator, and each chain evaluates its point before its two moves a draw.
    assert len(calls) == 1 + 2 * (1 + 2 * 25)


def test_fewer_draws_give_the_first_and_lose_none(line, saved):
    before = contents(saved)
    assert_same_draws(line.sample(draws=5, checkpoint=saved), line.sample(draws=5))
    assert contents(saved) == before


@pytest.mark.slow
def test_a_new_process_extends_a_run(line, tmp_path):
    script = (
        "from tests.sampling.runs import *; import sys\n"
        "run_singly(line_model(), draws=100, checkpoint=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[2])
    assert saved_iterations(tmp_path) == [130, 130]
    assert_same_draws(line.sample(draws=200, checkpoint=str(tmp_path)), line.sample(draws=200))


def test_a_run_without_a_seed_keeps_the_one_that_it_drew(line, tmp_path):
    first = line.sample(draws=15, random_seed=None, checkpoint=tmp_path)
    assert_first_draws_of(first, line.sample(random_seed=None, checkpoint=tmp_path))


def test_opening_gives_what_sample_gave(line, saved):
    xr.testing.assert_equal(pmc.open_checkpoint(saved), line.sample(draws=15))


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"random_seed": 8}, r"random_seed \(saved with 7, now 8\)"),
        ({"tune": 31}, r"tune \(saved with 30, now 31\)"),
        ({"chains": 3}, r"chains \(saved with 2, now 3\)"),
        ({"initvals": {"noise": 0.5}}, "initvals"),
    ],
)
def test_other_arguments_are_refused_by_name(line, saved, options, difference):
    assert_refused(saved, f"differs: {difference}\\.", lambda: line.sample(checkpoint=saved, **options))


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"y": (0.9, 2.1, 2.9000001)}, "the observed data 'y'"),
        ({"prior_sd": 3.0}, "the prior of 'theta'"),
        ({"fn": lambda theta: 1.001 * straight(theta)}, r"the output of Simulator\(.*\]"),
    ],
)
def test_another_model_is_refused_by_name(saved, changes, difference):
    model = line_model(**changes)
    assert_refused(saved, f"differs: {difference}\\.", lambda: run(model, draws=15, checkpoint=saved))


@pytest.mark.slow
def test_another_likelihood_free_model_is_refused_by_name(tmp_path):
    short = partial(run, tune=0, draws=2, chains=1, checkpoint=tmp_path)
    short(abc_model())
    assert_refused(tmp_path, "differs: the epsilon of 'y'", lambda: short(abc_model(epsilon=0.2)))
    shifted = abc_model(lambda theta, rng: noisy_line(theta, rng) + 0.01)
    assert_refused(tmp_path, "differs: the output of Simulator", lambda: short(shifted))


@pytest.mark.slow
def test_a_calibration_built_again_goes_on_and_another_is_refused(tmp_path):
    short = partial(run, tune=5, chains=1, checkpoint=tmp_path)
    short(ball_drop_model(), draws=2)
    assert_same_draws(short(ball_drop_model(), draws=6), short(ball_drop_model(), draws=6, checkpoint=None))
    assert pmc.predict(pmc.open_checkpoint(tmp_path))["simulator"].sizes["draw"] == 6
    assert_refused(tmp_path, "differs: emulator .*kernel", lambda: short(ball_drop_model(kernel="matern52")))


def test_other_steps_are_refused_by_name(line, saved):
    wider = pmc.OneAtATimeMetropolis(model=line.model, width=2.0)
    assert_refused(saved, "the setting 'width'", lambda: line.sample(step=wider, checkpoint=saved))
    slicer = pmc.OneAtATimeSlice(model=line.model)
    assert_refused(saved, "steps .*now .*Slice", lambda: line.sample(step=slicer, checkpoint=saved))


def test_a_newer_format_is_refused(line, saved):
    (saved / "pymc_calib.json").write_text(json.dumps({"format": "checkpoint", "format_version": 99}))
    assert_refused(saved, "Upgrade", lambda: line.sample(checkpoint=saved))
    assert_refused(saved, "Upgrade", lambda: pmc.open_checkpoint(saved))


def test_a_folder_of_other_files_is_refused(line, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert_refused(tmp_path, "holds other files", lambda: line.sample(checkpoint=tmp_path))
    assert_refused(tmp_path, "not a checkpoint", lambda: pmc.open_checkpoint(tmp_path))


@pytest.mark.parametrize("name", ["chain_0.rows", "chain_1.npz", "run.npz", "probes.npz", "pymc_calib.json"])
@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: b"", lambda old: old[::-1]])
def test_a_damaged_file_is_named(line, saved, name, damage):
    (saved / name).write_bytes(damage((saved / name).read_bytes()))
    assert_refused(saved, f"{name} is .*damaged", lambda: line.sample(checkpoint=saved))


def test_what_an_unfinished_save_left_is_ignored(line, saved):
    with (saved / "chain_0.rows").open("ab") as rows:
        rows.write(os.urandom(1001))
    (saved / "chain_0.npz.partial").write_bytes(b"half a state")
    assert_same_draws(line.sample(checkpoint=saved), line.unbroken)
    assert_same_draws(pmc.open_checkpoint(saved), line.unbroken)


@needs_fork
def test_a_running_job_can_be_read_but_not_joined(line, tmp_path, every_iteration):
    with job(lambda: line.sample(draws=10**9, cores=2, checkpoint=tmp_path)):
        wait_until(lambda: min(saved_iterations(tmp_path), default=0) > 35)
        with pytest.raises(ValueError, match="in use by another process"):
            line.sample(checkpoint=tmp_path)
        snapshots = [pmc.open_checkpoint(tmp_path) for _ in range(10)]
    whole = line.sample(draws=max(saved_iterations(tmp_path)))
    for snapshot in snapshots:
        assert_first_draws_of(snapshot, whole)


@pytest.mark.slow
def test_saves_write_only_what_is_new_and_the_data_once(tmp_path, every_iteration, monkeypatch):
    written = []

    def noting(write):
        return lambda path, *rest: (written.append((path.name, len(rest[-1]))), write(path, *rest))

    for name in ("write_atomically", "_write_at"):
        monkeypatch.setattr(checkpoint, name, noting(getattr(checkpoint, name)))
    model = line_model()
    with model:
        pm.Data("blob", np.arange(1_000_000, dtype="int32"))
    for draws in (50, 100):
        run_singly(model, draws=draws, chains=1, checkpoint=tmp_path)
    assert [name for name, size in written if size > 10_000] == ["model.npz"]
    assert len({size for name, size in written if name.endswith(".rows")}) == 1
    assert np.ptp([size for name, size in written if name == "chain_0.npz"][-100:]) < 100
    np.testing.assert_array_equal(pmc.open_checkpoint(tmp_path).constant_data["blob"], np.arange(1_000_000))


def test_nothing_is_pickled(saved):
    for file in saved.glob("*.npz"):
        with np.load(file, allow_pickle=False) as archive:
            assert all(archive[member].dtype != object for member in archive)


def test_the_first_format_still_opens(tmp_path):
    idata = pmc.open_checkpoint(shutil.copytree(STORED, tmp_path / "copy"))
    theta = idata.posterior["theta"].to_numpy()
    assert theta.shape == (2, 5, 2)
    np.testing.assert_allclose(theta[1, -1], [0.8807957126247945, 0.9740200262030502])
    np.testing.assert_allclose(idata.posterior["output"].sel(time="late"), theta[..., 0] + 2 * theta[..., 1])
    np.testing.assert_array_equal(idata.observed_data["y"], [0.9, 2.1, 2.9])
    assert (idata.sample_stats["evaluations"] == 3).all()
