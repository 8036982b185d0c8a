import numpy as np
import pandas as pd
import pytest

import pymc_calib as pmc
from tests.plots import problems
from tests.plots.problems import SPEED
from tests.plots.reading import observed, ribbon, ribbons


def test_bands_are_the_quantiles_of_predict(curves):
    ensemble, observations, _ = problems.curves()
    axes = pmc.plots.prediction(curves, series="far", probability=0.8, random_seed=3)
    index = pd.DataFrame({"detector": "far", "E/$keV$": np.geomspace(1, 1000, 8)})
    draws = pmc.predict(curves, index=index, random_seed=3)
    for ax, name in zip(axes[0], ["simulator", "discrepancy", "reality"], strict=True):
        for experiment, band in enumerate(ribbons(ax)[:: 1 if name == "simulator" else 2]):
            expected = draws[name].isel(experiment=experiment).quantile([0.1, 0.9], ["chain", "draw"])
            np.testing.assert_allclose(ribbon(band), [index["E/$keV$"], *expected.values])
        assert experiment == 1
    entries = np.flatnonzero(np.tile(ensemble.index.series, 2))
    np.testing.assert_allclose(observed(axes[0, 2])[1], observations.values[entries])
    fitted = pmc.predict(curves, random_seed=0)["simulator"].median(["chain", "draw"])
    np.testing.assert_allclose(observed(axes[0, 1])[1], (observations.values - fitted)[entries], atol=0.3)


def test_chosen_controls_get_only_their_own_data(curves):
    ax = pmc.plots.prediction(curves, controls={SPEED: [1.8]}, series="far")[0, 0]
    np.testing.assert_allclose(observed(ax)[1], problems.curves()[1].values[24:])


def test_a_scalar_output_is_swept_along_its_control(several):
    observations = problems.scalar()[1]
    reality = pmc.plots.prediction(several, name="scalar")[0, 2]
    x, lower, upper = ribbon(reality.collections[0])
    np.testing.assert_allclose(x[[0, -1]], [0, 2])
    np.testing.assert_allclose(
        observed(reality), [observations.controls.x, observations.values, observations.sd]
    )
    inside = (x >= 0.2) & (x <= 1.9)
    np.testing.assert_allclose((lower + upper)[inside] / 2, (x + 0.2 * np.sin(3 * x))[inside], atol=0.1)


def test_without_a_discrepancy_the_residuals_are_drawn(several):
    assert [ax.get_title() for ax in pmc.plots.prediction(several, name="dates")[0]] == [
        "simulator",
        "data less simulator",
    ]
    assert pmc.plots.prediction(several, name="map").shape == (2, 2)
    with pytest.raises(ValueError, match="no controls"):
        pmc.plots.prediction(several, name="map", controls={"a": [0.5]})
