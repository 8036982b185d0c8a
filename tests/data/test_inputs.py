import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.names import variable_names

SPACE = InputSpace(["σ", "rate", "gas"], [2, 0.01, 0], [4, 100, 1], [0, 1, 0], {"gas": ["air", "neon"]})


@pytest.mark.parametrize(
    "point",
    [
        [2.5, 1, "neon"],
        [[2.5, 1, "neon"]],
        {"gas": "Neon", " rate": 1, "Σ": 2.5},
        pd.Series({"gas": "neon", "rate": 1, "σ": 2.5}),
        pd.DataFrame({"gas": ["neon"], "rate": [1], "σ": [2.5]}),
    ],
)
def test_a_point_in_any_form_maps_to_the_cube_and_back(point):
    unit = SPACE.to_unit(point)
    assert_allclose(unit, [[0.25, 0.5, 1]])
    assert SPACE.from_unit(unit).iloc[0].tolist() == [2.5, pytest.approx(1), "neon"]


def test_a_list_for_one_input_is_many_points():
    assert_allclose(SPACE.to_unit([2, 3, 4], ["σ"]), [[0], [0.5], [1]])


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ([2.5, 1], "has 2 values"),
        ({"σ": 3, "rate": 1}, "missing for 'gas'"),
        ({"σ": 3, "rate": 1, "gas": "air", "mass": 1}, "Unknown input: 'mass'"),
        ([3, -1, "air"], "must be positive"),
        ([np.nan, 1, "air"], "Give every input a value"),
    ],
)
def test_bad_points_are_refused(point, message):
    with pytest.raises(ValueError, match=message):
        SPACE.to_unit(point)


def test_outside_forgives_rounding():
    assert SPACE.outside(SPACE.to_unit([4 + 1e-7, 101, "neon"])) == ["rate"]


def test_names_that_pymc_would_refuse_or_lose_are_repaired():
    with pytest.warns(UserWarning, match="'m/s' is 'm_s_'") as caught:
        names = variable_names(["m/s", "m_s", "draw", "ours", "x__", "σ 8"], taken=["ours"])
    assert list(names.values()) == ["m_s_", "m_s", "draw_", "ours_", "x_", "σ 8"]
    assert len(caught) == 1
