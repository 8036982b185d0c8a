import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_calib as pmc
from pymc_calib.storage.records import pack

DESIGN = pd.DataFrame({"Dn [m2/s]": [1.0, 2, 3, 4], "name": [0.3, 0.1, 0.4, 0.2]})
OUTPUTS = np.outer(DESIGN["name"], [1, 2, 3])
TIME = xr.Variable("time", [0.0, 1, 2], {"units": "s"})


def heat(theta):
    return xr.DataArray(theta[1] * np.arange(1, 4), {"time": TIME}, name="heat", attrs={"units": "J"})


def test_units_are_matched_by_name_and_stay_out_of_the_record():
    plain = pmc.Ensemble(DESIGN, OUTPUTS, index={"time": [0, 1, 2]})
    runs = pmc.Ensemble(DESIGN, OUTPUTS, index={"time": [0, 1, 2]}, units={"Name ": "kg", "output": " K"})
    assert plain.units == {}
    assert runs.units == runs.take([0, 1]).units == plain.join(runs).units == {"name": "kg", "output": "K"}
    assert pack(runs.to_record()) == pack(plain.to_record())


def test_xarrays_attributes_count_and_what_is_given_wins():
    design = xr.Dataset({name: ("run", own, {"units": "kg"}) for name, own in DESIGN.items()})
    curves = xr.DataArray(OUTPUTS, {"time": TIME}, ("run", "time"), attrs={"units": "J"})
    expected = {"Dn [m2/s]": "m2/s", "name": "kg", "time": "s", "output": "J"}
    for outputs in (curves, list(curves)):
        assert pmc.Ensemble(design, outputs, units={"Dn [m2/s]": "m2/s"}).units == expected
    both = xr.Dataset({"heat": curves, "mass": curves.assign_attrs(units="g")})
    assert pmc.Ensemble(DESIGN, both).units == {"heat": "J", "mass": "g", "time": "s"}


def test_a_simulators_own_units_are_kept_with_its_stored_runs(tmp_path):
    for _ in range(2):
        runs = pmc.run_ensemble(heat, DESIGN, units={"name": "kg"}, checkpoint=tmp_path, progressbar=False)
        assert runs.units == {"name": "kg", "time": "s", "output": "J"}


def test_a_simulators_series_names_the_outputs_axis():
    runs = pmc.run_ensemble(
        lambda theta: heat(theta).to_series().rename("heat"), DESIGN, units={"output": "J"}, progressbar=False
    )
    assert pmc.plots.runs(runs, figure=Figure())[0, 0].get_ylabel() == "heat [J]"


def test_units_that_disagree_are_named():
    first, second = (pmc.Ensemble(DESIGN, OUTPUTS, units={"output": own}) for own in ("m", "cm"))
    with pytest.warns(UserWarning, match="'m', but 'cm' in the other ensemble"):
        first.join(second)
    observations = pmc.Observations(heat([0, 0.2]).assign_attrs(units="kJ"), sd=0.1)
    with pytest.warns(UserWarning, match="'J', but 'kJ' in the observations"):
        pmc.calibration_model(heat, observations, bounds={"a": (0, 1), "b": (0, 1)}, discrepancy=None)


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ("m", "must be a dict"),
        ({"name": 1}, "must be text"),
        ({"mass": "kg"}, "Unknown name in units: 'mass'.*'output'"),
    ],
)
def test_bad_units(units, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmc.Ensemble(DESIGN, OUTPUTS, units=units)
