"""Stored results. The file holds two calibrations of x exp(-rate time), against exact values at a rate of 0.7."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_calib as pmc
from pymc_calib.storage.formats import VERSIONS
from tests.problems import as_variables, make_case, result_at

VERSION_1 = Path(__file__).with_name("result_version_1.nc")


@pytest.mark.parametrize("name", ["full", "held"])
def test_a_result_of_version_1_opens_whole(name):
    idata = xr.load_datatree(VERSION_1)
    emulator = pmc.Emulator(idata, name=name)
    assert emulator.ensemble.bounds == {"x": (1, 2), "rate": (0.2, 1.5)}
    predicted = emulator.predict({"x": 1.5, "rate": 0.7})
    truth = 1.5 * np.exp(-0.7 * predicted["time"].values)
    np.testing.assert_allclose(predicted["mean"][0], truth, atol=0.01)
    reality = pmc.predict(idata, controls={"x": [1.5]}, name=name, random_seed=0)["reality"]
    np.testing.assert_allclose(reality.median(("chain", "draw"))[0], truth, atol=0.05)
    assert pmc.plots.prediction(idata, name=name, figure=Figure())[0, 0].get_xlabel() == "time"
    assert pmc.plots.corner([idata, idata], name=name, figure=Figure())[0, 0].get_xlabel() == "rate"


@pytest.mark.slow
def test_a_new_process_needs_only_the_file():
    script = "import sys, xarray as xr, pymc_calib as p; print(p.Emulator(xr.open_datatree(sys.argv[1]), name='full'))"
    assert "from 16 runs" in subprocess.check_output([sys.executable, "-c", script, VERSION_1], text=True)


def test_a_newer_result_is_refused(monkeypatch):
    case = make_case()
    idata = result_at(case.model(), as_variables(case.random_hyper(np.random.default_rng(0))))
    monkeypatch.setitem(VERSIONS, "result", 0)
    with pytest.raises(ValueError, match="Upgrade pymc_calib"):
        pmc.Emulator(idata)
