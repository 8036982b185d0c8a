import numpy as np
import pytest
import xarray as xr

import pymc_calib as pmc

GRID, BOUNDS = np.linspace(0, 1, 6), dict.fromkeys("abc", (0, 1))

pytestmark = pytest.mark.slow


def simulate(points):
    a, b, c = points.T[..., None]
    return np.sin(3 * a + 2 * b * c) + (b - np.cos(2 * a) * c) * (GRID - 0.5)


def runs_of(count, seed=0):
    rng = np.random.default_rng(seed)
    design = rng.random((count, 3))
    outputs = rng.normal(simulate(design), 0.02)
    return pmc.Ensemble(design, outputs, sd=0.02, bounds=BOUNDS, index=GRID)


@pytest.fixture(scope="module")
def emulator():
    return pmc.Emulator.fit(runs_of(2100), n_components=2)


def test_it_beats_the_nearest_runs_and_its_intervals_cover(emulator):
    points = np.random.default_rng(1).random((500, 3))
    nearest = pmc.Emulator.fit(emulator.ensemble, n_components=2, neighbours=150)
    assert "centres" in repr(emulator)
    assert "neighbours" not in repr(emulator)
    assert "150 neighbours" in repr(nearest)
    found, other = emulator.predict(points), nearest.predict(points)
    errors = found["mean"] - simulate(points)
    assert errors.std() < (other["mean"] - simulate(points)).std()
    assert (abs(errors) < 1.96 * found["sd"]).mean() > 0.9


@pytest.mark.parametrize("kernel", ["auto", "squared_exponential"])
def test_it_serves_every_analysis_from_a_file(emulator, kernel, tmp_path):
    fresh = (
        emulator if kernel == "auto" else pmc.Emulator.fit(emulator.ensemble, n_components=2, kernel=kernel)
    )
    fresh.to_netcdf(tmp_path / "emulator.nc")
    saved, points = pmc.Emulator(xr.load_datatree(tmp_path / "emulator.nc")), np.full((2, 3), [[0.3], [0.31]])
    assert "centres" in repr(saved)
    xr.testing.assert_identical(saved.predict(points), fresh.predict(points))
    draws = saved.sample(points, draws=2000, random_seed=0)
    np.testing.assert_allclose(draws.std("draw"), saved.predict(points)["sd"], rtol=0.1)
    assert pmc.validate(saved, holdout=runs_of(100, seed=2))["relative_error"] < 0.05
    assert pmc.next_runs(saved, 25, random_seed=0).shape == (25, 3)
    assert pmc.sensitivity(saved, draws=2, n_points=256, random_seed=0)["total"].notnull().all()


def test_a_thin_ridge_has_the_posterior_of_the_simulator_itself(emulator):
    values, rng = simulate(np.array([[0.6, 0.5, 0.4]]))[0], np.random.default_rng(0)
    model = pmc.calibration_model(
        emulator,
        pmc.Observations(values, index=GRID, sd=0.03),
        discrepancy=None,
        priors=pmc.Priors(noise_precision=1.0),
    )
    posterior = pmc.sample(model, draws=2000, chains=4, cores=1, random_seed=0, progressbar=False).posterior
    points = rng.random((1_000_000, 3))
    weights = np.exp(-(((simulate(points) - values) / 0.03) ** 2).sum(axis=1) / 2)
    means, sds = np.average(points, 0, weights), np.sqrt(np.cov(points.T, aweights=weights).diagonal())
    for name, mean, sd in zip(BOUNDS, means, sds, strict=True):
        assert float(posterior[name].mean()) == pytest.approx(mean, abs=0.2 * sd)
        assert float(posterior[name].std()) == pytest.approx(sd, rel=0.1)
