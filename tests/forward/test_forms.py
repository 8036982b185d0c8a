"""Aligned curves and regimes: against dense normals, on new runs, and through every analysis."""

from functools import cache
from itertools import product

import matplotlib.figure
import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_calib as pmc
from pymc_calib.forward import aligned, regimes
from pymc_calib.models.fit import read_fit
from tests.problems import ensemble_of, sample_quietly

GRID, BOUNDS, SD = np.linspace(0, 1, 61), {"a": (0, 1), "b": (0, 1)}, 0.02


def peak(a, b, at=GRID):
    return (1 + a[:, None]) * np.exp(-(((at - 0.2 - 0.5 * b[:, None] - 0.1 * a[:, None]) / 0.05) ** 2)) - 0.1


def discharge(a, b, at=GRID):
    used = at / (0.6 + 0.3 * b[:, None] + 0.1 * a[:, None])
    return np.where(used < 1, 4 - a[:, None] * (1 + used) - np.exp(8 * (used - 1)), np.nan)


def step(a, b, at=GRID):
    return np.sin(np.add.outer(b, 3 * at)) + np.outer(a, at) + np.outer(a + b > 1, 1 + at**2)


def quenched(a, b, at=GRID):
    return np.outer(b > 0.3, 1 + at) * (1 + np.outer(a, at) + b[:, None])


def three(a, b, at=GRID):
    return step(a, b, at) + np.outer(a + b < 0.7, np.cos(4 * at))


FORMS = {peak: "aligned", discharge: "aligned", step: "regimes", quenched: "regimes", three: "regimes"}


def runs_of(simulator, **options):
    with pytest.warns(UserWarning, match="missing in every") if simulator is discharge else np.errstate():
        return ensemble_of(simulator, BOUNDS, 60, index=GRID, **options)


@cache
def emulator_of(simulator):
    return pmc.Emulator.fit(runs_of(simulator), kernel=FORMS[simulator])


def likelihood(simulator, controls, at, b):
    """Return the model's log density at b, with the standardising undone, and the observations (experiments, at)."""
    emulator, count = emulator_of(simulator), len(controls)
    values = np.random.default_rng(0).normal(simulator(controls, np.full(count, b), at), SD)
    where = {"index": np.tile(at, count), "controls": {"a": controls.repeat(len(at))}}
    priors, observations = pmc.Priors(noise_precision=1.0), pmc.Observations(values.ravel(), sd=SD, **where)
    model = pmc.calibration_model(emulator, observations, discrepancy=None, priors=priors)
    logp = model["calib_likelihood"].eval({model["b"]: b}, mode="FAST_COMPILE")
    return logp - values.size * np.log(emulator.ensemble.scale[0]), values


def dense(member, points, readers):
    """Return the mean and covariance of a member's outputs, each experiment's read by its own matrix."""
    ((mean, covariance, *_),), space = member.moments(points[None]), member.outputs
    basis, left_out = (
        np.array([own @ (space.scale[:, None] * part) for own in readers])
        for part in (member.basis, member.discarded)
    )
    whole = np.einsum("eil,lef,fjl->eifj", basis, covariance[:, 0], basis)
    whole += np.einsum("eil,ef,fjl->eifj", left_out, np.eye(len(points)), left_out)
    centre = readers @ space.center + np.einsum("eil,le->ei", basis, mean[:, 0])
    return centre.ravel(), whole.reshape(centre.size, -1)


def test_the_likelihood_of_aligned_curves_equals_the_dense_normal():
    controls, at, forward = np.array([0.2, 0.7]), GRID[::3], read_fit(emulator_of(peak)).forward
    logp, values = likelihood(peak, controls, at, 0.4)
    (member,), (curve,), points = forward.members, forward._curves, np.column_stack([controls, [0.4, 0.4]])
    nodes, readers = np.linspace(0, 1, curve.size), np.zeros((2, len(at), curve.size))
    fine = np.linspace(0, 1, 192 * 50 + 1)
    for reader, places in zip(readers, curve.warp.places(points, fine), strict=True):
        for row, position in zip(reader, np.interp(at, places, fine), strict=True):
            near = np.argsort(np.abs(nodes - position))[:4]
            row[near] = np.polyfit(nodes[near] - position, np.eye(4), 3)[-1]
    mean, covariance = dense(member, points, readers)
    expected = stats.multivariate_normal(mean, covariance + SD**2 * np.eye(len(mean))).logpdf(values.ravel())
    # Beyond its leading columns, E is only approximated.
    assert logp == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("controls", [[0.1], [0.5], [0.1, 0.5, 0.9], [0.49, 0.5, 0.51]])
def test_the_likelihood_of_regimes_equals_the_dense_mixture(controls):
    controls, forward = np.array(controls), read_fit(emulator_of(step)).forward
    logp, values = likelihood(step, controls, GRID[::10], 0.5)
    points = np.column_stack([controls, np.full(len(controls), 0.5)])
    readers, chances = np.tile(np.eye(len(GRID))[::10], (len(points), 1, 1)), forward.chances(points)
    (low, high), terms = (dense(own, points, readers) for own in forward.members), []
    for choice in product((0, 1), repeat=len(points)):
        side = np.repeat(choice, values.shape[1])
        covariance = np.outer(1 - side, 1 - side) * low[1] + np.outer(side, side) * high[1]
        normal = stats.multivariate_normal(
            np.where(side, high[0], low[0]), covariance + SD**2 * np.eye(len(side))
        )
        terms.append((normal.logpdf(values.ravel()), chances[range(len(points)), choice].prod()))
    assert logp == pytest.approx(special.logsumexp(np.array(terms)[:, 0], b=np.array(terms)[:, 1]), abs=1e-3)
    assert len(controls) == 1 or 0.01 < chances[1, 0] < 0.99


def test_many_experiments_in_doubt_keep_their_own_means_and_variances():
    forward = read_fit(emulator_of(step)).forward
    points, moments = np.column_stack([np.linspace(0.49, 0.51, 6), np.full(6, 0.5)]), 0.0
    for mean, covariance, log_weight, offset, basis in forward.moments(points[None]):
        own = offset[0, :, 0] + np.vecdot(basis[0, :, 0], mean[:, 0].T)
        variance = np.vecdot(basis[0, :, 0] ** 2, covariance[:, 0].diagonal(axis1=1, axis2=2).T)
        moments += np.exp(log_weight) * np.array([own, variance + own**2])
    alone, space = emulator_of(step).predict(points).isel(output=0), forward.outputs
    np.testing.assert_allclose(space.center[0] + space.scale[0] * moments[0], alone["mean"], rtol=1e-6)
    np.testing.assert_allclose(space.scale[0] * np.sqrt(moments[1] - moments[0] ** 2), alone["sd"], rtol=1e-4)


@pytest.mark.parametrize("simulator", FORMS)
def test_new_runs_are_predicted_with_gradients_and_draws_that_agree(simulator):
    emulator, points = emulator_of(simulator), np.random.default_rng(0).random((200, 2))
    predicted = emulator.predict(points)
    error = abs(predicted["mean"].values - simulator(*points.T)[:, : predicted.sizes["output"]])
    # Near a boundary, the mean is a mixture's.
    is_far = (
        read_fit(emulator).forward.chances(points).max(axis=1) == 1 if FORMS[simulator] == "regimes" else ...
    )
    assert len(error[is_far]) > 60 and np.quantile(np.nanmax(error[is_far], axis=1), 0.9) < 0.005
    assert (error > 3 * predicted["sd"].values + 1e-3).mean() < 0.01

    point, vector = np.array([0.8, 0.7]), pt.vector(shape=(2,))
    gradient = pt.grad(emulator(vector)[36], vector).eval({vector: point}, mode="FAST_COMPILE")
    slopes = np.subtract(*(simulator(*(point + sign * 1e-4 * np.eye(2)).T)[:, 36] for sign in (1, -1))) / 2e-4
    np.testing.assert_allclose(gradient, slopes, rtol=0.03, atol=0.02)
    draws, few = emulator.sample(points[:3], draws=1000, random_seed=0), predicted.isel(point=slice(3))
    assert (abs(draws.mean("draw") - few["mean"]) <= 5 * few["sd"] / np.sqrt(1000) + 1e-9).all()


def test_beyond_its_end_a_curve_goes_on_with_a_growing_doubt():
    predicted = emulator_of(discharge).predict({"a": [0.5], "b": [0.1]}).isel(point=0)
    at, sd = GRID[: predicted.sizes["output"]], predicted["sd"].values
    assert sd[at < 0.66].max() < 0.01 and (np.diff(sd[at > 0.69]) > 0).all() and sd[-1] > 1


def test_each_series_has_its_own_warp_on_any_grid():
    logs, uneven = np.geomspace(1, 100, 80), np.linspace(0, 1, 70) ** 1.3

    def simulator(a, b):
        return np.hstack([1 + peak(a, b, np.log10(logs) / 2), (a * b)[:, None], peak(b, a, uneven[::-1])])

    index = pd.DataFrame(
        {"probe": ["up"] * 80 + ["total"] + ["down"] * 70, "x": [*logs, np.nan, *uneven[::-1]]}
    )
    emulator = pmc.Emulator.fit(
        ensemble_of(simulator, BOUNDS, 50, index=index, log_outputs=["up"]), kernel="aligned"
    )
    points = np.random.default_rng(0).uniform(0.1, 0.9, (20, 2))
    assert abs(emulator.predict(points)["mean"] - simulator(*points.T)).max() < 0.02
    assert "curves of 'up', 'down' aligned to follow their moving features" in repr(emulator)


def test_the_screens_leave_a_smooth_simulator_alone():
    runs = runs_of(lambda a, b: np.exp(-np.outer(a, GRID)) * np.cos(np.outer(1 + 3 * b, GRID)))
    assert aligned.screen(runs, None) is None and regimes.screen(runs, None) is None


def test_scattered_gaps_cost_nothing():
    def simulator(a, b):
        return np.exp(-np.outer(a, GRID)) * np.cos(np.outer(1 + 5 * b, GRID))

    def with_gaps(a, b):
        outputs = simulator(a, b)
        outputs[np.arange(0, len(a), 2), np.random.default_rng(0).integers(len(GRID), size=len(a) // 2)] = (
            np.nan
        )
        return outputs

    points = np.random.default_rng(1).random((100, 2))
    emulators = [pmc.Emulator.fit(runs_of(own), kernel="matern52") for own in (simulator, with_gaps)]
    whole, partial = (float((own.predict(points)["mean"] - simulator(*points.T)).std()) for own in emulators)
    assert emulators[1].ensemble.n_runs == 60 and partial < 1.2 * whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulator", "words"), [(peak, "moving features"), (discharge, "common length"), (step, "2 regimes")]
)
def test_the_default_finds_the_form_and_every_analysis_serves_it(simulator, words, tmp_path):
    controls, at = np.array([0.2, 0.8]), np.linspace(0.01, 0.6, 12)
    values = np.random.default_rng(0).normal(simulator(controls, np.full(2, 0.45), at), SD).ravel()
    observations = pmc.Observations(values, index=np.tile(at, 2), controls={"a": controls.repeat(12)}, sd=SD)
    model = pmc.calibration_model(runs_of(simulator), observations, priors=pmc.Priors(noise_precision=1.0))
    sample_quietly(model, draws=150, tune=100).to_netcdf(tmp_path / "fit.nc")
    idata, grid = xr.load_datatree(tmp_path / "fit.nc"), np.linspace(0, 1, 4001)

    curves = np.hstack([simulator(np.full(len(grid), own), grid, at) for own in controls])
    weights = np.exp(-np.nan_to_num((((curves - values) / SD) ** 2).sum(axis=1), nan=np.inf) / 2)
    mean, draws = np.average(grid, weights=weights), idata["posterior"]["b"]
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert abs(draws.mean() - mean) < 0.4 * sd and draws.std() == pytest.approx(sd, rel=0.25)

    idata = idata.isel(draw=slice(0, None, 4))
    report, validation = pmc.check(idata), pmc.validate(idata, folds=2, random_seed=0)
    assert words in repr(pmc.Emulator(idata))
    assert {finding.kind for finding in report.findings} <= {"convergence"}
    assert abs(validation["error"]).median() < 0.005
    assert np.isfinite(pmc.log_likelihood(idata)["log_likelihood"]["calib_observations"]).all()
    predicted = pmc.predict(idata, controls={"a": [0.4]}, index=at)["simulator"].mean(["chain", "draw"])
    assert abs(predicted - simulator(np.array([0.4]), np.array([mean]), at)).max() < 0.02
    match = pmc.history_match(idata, n_points=512, draws=50, random_seed=0)
    assert mean - 0.2 < match["not_ruled_out"].min() < mean < match["not_ruled_out"].max() < mean + 0.2
    assert len(pmc.next_runs(idata, 3, random_seed=0).drop_duplicates()) == 3
    indices = pmc.sensitivity(idata, draws=2, n_points=1024, random_seed=0)
    if simulator is not discharge:
        table = simulator(*np.reshape(np.meshgrid(*[np.linspace(0, 1, 100)] * 2), (2, -1))).reshape(
            100, 100, -1
        )
        shares = (
            np.array([table.mean(axis).var(axis=0).sum() for axis in (0, 1)]) / table.var(axis=(0, 1)).sum()
        )
        np.testing.assert_allclose(indices["first_order"].mean("draw"), shares, atol=0.04)

    shown = dict.fromkeys(["basis", "rho", "runs", "design", "corner", "prediction"], idata)
    shown |= {
        "variance_split": report,
        "validation": validation,
        "implausibility": match,
        "main_effects": indices,
    }
    for plot, result in shown.items():
        assert any(
            ax.has_data() for ax in getattr(pmc.plots, plot)(result, figure=matplotlib.figure.Figure()).flat
        )


def late_pulse(a, b):
    return (0.3 + a[:, None]) / np.cosh((15 + 15 * a[:, None]) * (GRID - 0.2 - 1.1 * b[:, None])) ** 2


@pytest.mark.slow
def test_the_default_follows_a_pulse_that_comes_too_late_and_whose_logarithm_scores_well(tmp_path):
    pmc.Emulator.fit(runs_of(late_pulse)).to_netcdf(tmp_path / "emulator.nc")
    new = np.random.default_rng(0).random((200, 2))
    with xr.open_datatree(tmp_path / "emulator.nc") as saved:
        found = pmc.Emulator(saved).predict(new)
    errors = np.abs(found["mean"].values - late_pulse(*new.T))
    assert np.median(errors.max(axis=1)) < 0.03
    assert np.mean(errors < 3 * found["sd"].values + 1e-4) > 0.95
