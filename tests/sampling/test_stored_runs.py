"""Checkpoints that the first release wrote go on, for every step method."""

import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pymc_calib as pmc
from pymc_calib.sampling.identity import run_identity
from pymc_calib.sampling.step_state import capture_state, restore_state
from pymc_calib.storage.records import pack, unpack
from tests.sampling.stored_runs import OPTIONS, RUNS, SAVED_DRAWS, STOPPED_AT, runs_and_observations

ARCHIVE = Path(__file__).with_name("checkpoints_version_1.zip")

# Such short runs have not converged, and warn of that.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module", params=RUNS)
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(
            root, [name for name in archive.namelist() if name.startswith(f"{request.param}/")]
        )
    folder, (make_model, make_step) = root / request.param, RUNS[request.param]
    model, unbroken = make_model(), read(folder / "unbroken.npz")
    step = make_step(model=model)
    allow_for_rounding(folder, model, step, unbroken["initial_point"])

    def sample(checkpoint=None):
        posterior = pmc.sample(model, step=step, checkpoint=checkpoint, **OPTIONS).posterior
        return {name: posterior[name].to_numpy() for name in unbroken["posterior"]}

    states = {stage: read(folder / stage / "chain_0.npz") for stage in ("warm_up", "sampling")}
    return SimpleNamespace(
        folder=folder, step=step, sample=sample, draws=unbroken["posterior"], states=states
    )


def read(file):
    return unpack(file.read_bytes())


def are_equal(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


def allow_for_rounding(folder, model, step, stored_start):
    """The hyperparameters' priors hold their mode, which another processor finds with other last digits.

    Only then, and only for those priors, the copy of the checkpoint is given this processor's hashes.
    """
    start = model.initial_point(random_seed=0)
    if are_equal(stored_start, start):
        return
    for name, value in stored_start.items():
        np.testing.assert_allclose(start[name], value, atol=0.1)
    parts = run_identity(model, [step], [{}], seed=0, tune=0)["parts"]
    for file in folder.glob("*/run.npz"):
        run = read(file)
        run["parts"] |= {label: parts[label] for label in parts if label.startswith("the prior of 'calib_")}
        file.write_bytes(pack(run))


def leaves(value, path=()):
    """Yield each number, text or array with the last key above it, which no migration has renamed."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, path if key == "value" else (key,))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    elif value is not None and path != ("__type__",):
        for row in np.atleast_2d(value):
            yield path, repr(row.tolist())


@pytest.mark.parametrize("stage", ["warm_up", "sampling"])
def test_nothing_of_a_steps_state_is_lost(stored, stage):
    (state,) = stored.states[stage]["steps"]
    restore_state(stored.step, state, tune=OPTIONS["tune"], draws=OPTIONS["draws"])
    lost = set(leaves(state)) - set(leaves(unpack(pack(capture_state(stored.step)))))
    # The calibration step's list of smooth coordinates follows from its moves, and is no longer stored.
    assert {path for path, _ in lost} <= {("smooth",)}


def test_a_run_goes_on_after_warm_up(stored):
    """A few frozen moves from one state cannot turn rounding into more than that, on any processor."""
    for name, draws in stored.sample(stored.folder / "sampling").items():
        np.testing.assert_array_equal(draws[:, :SAVED_DRAWS], stored.draws[name][:, :SAVED_DRAWS])
        np.testing.assert_allclose(draws, stored.draws[name], rtol=1e-5, atol=1e-5)
    assert json.loads((stored.folder / "sampling/pymc_calib.json").read_bytes())["format_version"] == 2


def test_a_run_goes_on_in_warm_up(stored):
    """Refits magnify rounding, so the draws must be the stored ones only where an unbroken run gives those."""
    assert stored.states["warm_up"]["iteration"] == STOPPED_AT
    resumed = stored.sample(stored.folder / "warm_up")
    assert all(np.isfinite(draws).all() for draws in resumed.values())
    assert are_equal(resumed, stored.draws) or not are_equal(stored.sample(), stored.draws)


def test_a_run_of_the_old_defaults_is_refused_untouched_and_still_opens(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "calibration" / "sampling"
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    chosen = pmc.calibration_model(*runs_and_observations(), basis=np.eye(4, 2))
    with pytest.raises(ValueError, match=r"left as it was.* CHANGELOG\.md says how to finish"):
        pmc.sample(chosen, checkpoint=folder, **OPTIONS)
    assert {name: (folder / name).read_bytes() for name in before} == before
    unbroken = read(tmp_path / "calibration" / "unbroken.npz")["posterior"]
    np.testing.assert_array_equal(pmc.open_checkpoint(folder).posterior["a"], unbroken["a"][:, :SAVED_DRAWS])
