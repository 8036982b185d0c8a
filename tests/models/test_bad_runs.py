"""Runs that are corrupt, paired wrongly or failed; and sound runs that only look so."""

import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.stats import qmc

import pymc_calib as pmc
from pymc_calib.models.region import Region
from pymc_calib.models.screens import screened

T = np.linspace(0, 3, 15)
BOX = {"a": (0, 1), "b": (0, 1)}


def decay(points):
    return (1 + points[:, :1]) * np.exp(-(0.2 + points[:, 1:2]) * T)


def hypercube(count=50, seed=0):
    return qmc.LatinHypercube(2, rng=seed).random(count)


def ensemble_of(points, outputs, **options):
    index = T if np.ndim(outputs) == 2 else None
    return pmc.Ensemble(pd.DataFrame(points, columns=list(BOX)), outputs, bounds=BOX, index=index, **options)


def nearest(points, target):
    return int(((points - target) ** 2).sum(axis=1).argmin())


@pytest.mark.parametrize(
    ("place", "spoil"),
    [
        ((1, 1), lambda outputs, row: -999),
        ((0, 1), lambda outputs, row: outputs[row] + 1e6 * (T / 3) ** 20),
        ((0, 0), lambda outputs, row: outputs[row - 1]),
        ((0.5, 0.5), lambda outputs, row: 1.3 * outputs[row]),
    ],
)
def test_a_corrupt_run_is_set_aside_and_named(place, spoil):
    outputs, row = decay(points := hypercube()), nearest(points, place)
    outputs[row] = spoil(outputs, row)
    with pytest.warns(UserWarning, match=rf"Set aside 1 corrupt run.*\nRow {row} \(a = "):
        sound = screened(ensemble_of(points, outputs), is_published=False)
    assert sound.failures.index.tolist() == [row]
    np.testing.assert_array_equal(sound.outputs, np.delete(outputs, row, axis=0))


@pytest.mark.filterwarnings("ignore:The other runs don't explain")
def test_observations_from_the_regime_of_a_lone_run_are_refused():
    outputs, row = decay(points := hypercube()), points.sum(axis=1).argmax()
    outputs[row] *= 1.3 + 0.5 * T
    emulator = pmc.Emulator.fit(ensemble_of(points, outputs), kernel="squared_exponential")
    assert emulator.ensemble.n_runs == 50
    with pytest.raises(ValueError, match=f"contradict row {row} .* best fits"):
        pmc.calibration_model(emulator, pmc.Observations(outputs[row], index=T, sd=0.02))


@pytest.mark.filterwarnings("ignore:The other runs don't explain")
@pytest.mark.parametrize(
    ("truth", "share", "sd", "is_kept"),
    [
        ((0.3, 0.3), 0.0, 0.02, False),
        ((0.3, 0.3), 0.0, None, False),
        ((0.3, 0.3), 0.0, 1.0, True),
        ((0.85, 0.85), 0.0, 0.02, True),
        ((0.9, 0.9), 0.5, 0.02, True),
    ],
)
def test_an_odd_run_in_a_corner_is_kept_only_if_the_posterior_may_reach_it(truth, share, sd, is_kept):
    outputs, row = decay(points := hypercube()), points.sum(axis=1).argmax()
    points[row] = np.sort(points, axis=0)[-3]
    outputs[row] = decay(points[[row]]) + np.sin(3 * T)
    measured = pmc.Observations(decay(np.array([truth]))[0] + share * np.sin(3 * T), index=T, sd=sd)
    with nullcontext() if is_kept else pytest.warns(UserWarning, match=rf"Row {row} .* lie far from it"):
        sound = screened(ensemble_of(points, outputs), measured, is_published=False)
    assert sound.failures.index.tolist() == ([] if is_kept else [row])


@pytest.mark.filterwarnings("ignore:The other runs don't explain")
@pytest.mark.parametrize("seed", range(4))
def test_a_run_beside_a_pole_is_kept_wherever_the_observations_lie(seed):
    points = hypercube(seed=seed)
    runs = ensemble_of(points, T / (1 - points[:, :1]) ** 2 + points[:, 1:])
    assert screened(runs, pmc.Observations(4 * T + 0.5, index=T, sd=0.1), is_published=False).n_runs == 50


def test_several_scattered_runs_that_diverge_are_set_aside():
    outputs = decay(points := hypercube())
    outputs[::9] += 1e6 * T**4
    with pytest.warns(UserWarning, match="Set aside 6 corrupt runs"):
        sound = screened(ensemble_of(points, outputs), is_published=False)
    assert sorted(sound.failures.index) == list(range(0, 50, 9))


def test_the_published_model_names_a_corrupt_run_but_keeps_it_and_the_designs_range():
    outputs = decay(points := hypercube())
    outputs[3] = -999
    with pytest.warns(UserWarning, match="keeps every run.*\nRow 3"):
        kept = screened(pmc.Ensemble(points, outputs), is_published=True)
    assert kept.n_runs == 50
    np.testing.assert_array_equal(list(kept.bounds.values()), np.quantile(points, [0, 1], axis=0).T)


@pytest.mark.parametrize(
    "simulator",
    [
        lambda x: decay(x) * np.where(x.sum(axis=1) == x.sum(axis=1).max(), 3, 1)[:, None],
        lambda x: np.where(x[:, :1] < 0.04, np.sin(T), decay(x)),
        lambda x: decay(x) * np.where(x[:, 1:] > 0.5, 1.3, 1),
        lambda x: np.where(x[:, :1] > 0.85, 50.0, decay(x)),
        lambda x: decay(x) * np.where(x[:, :1] > 0.9, 1e4, 1),
        lambda x: np.exp(25 * x[:, :1] * x[:, 1:]) * T,
        lambda x: T / (1 - x[:, :1]) ** 2 + x[:, 1:],
        lambda x: np.sin(14 * np.pi * x[:, 0]),
        lambda x: (x - 0.5).prod(axis=1),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_the_runs_of_a_hard_simulator_are_all_kept(simulator, seed):
    points = hypercube(seed=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The other runs don't explain")
        assert screened(ensemble_of(points, simulator(points)), is_published=False).n_runs == 50


def test_an_odd_run_that_fits_the_observations_best_is_not_dropped():
    outputs, row = decay(points := hypercube()), nearest(points, 0.5)
    outputs[row] += np.sin(T)
    with pytest.warns(UserWarning, match="Set aside"), pytest.raises(ValueError, match="best fits"):
        pmc.calibration_model(ensemble_of(points, outputs), pmc.Observations(outputs[row], index=T, sd=0.02))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (np.argsort(np.arange(15).astype(str)), r"order of their file names \(0, 1, 10"),
        (np.argsort(np.arange(1, 41).astype(str)), r"order of their file names \(1, 10, 11"),
        (np.arange(20)[::-1], "reverse order"),
        (np.roll(np.arange(20), 1), "one row late"),
        (np.random.default_rng(0).permutation(60), "no dependence on any input"),
    ],
)
def test_tables_that_are_paired_wrongly_are_refused(order, message):
    points = hypercube(len(order))
    with pytest.raises(ValueError, match=message):
        pmc.Emulator.fit(ensemble_of(points, decay(points)[order]))


@pytest.mark.parametrize(
    "simulator",
    [
        lambda x, rng: 1.0 * rng.poisson(0.2 * decay(x)),
        lambda x, rng: decay(x) * rng.lognormal(0, 2, (len(x), 1)),
        lambda x, rng: np.cos(40 * x.sum(axis=1)),
        lambda x, rng: x[:, 0] + 2 * rng.normal(size=len(x)),
    ],
)
@pytest.mark.filterwarnings("ignore:The outputs show no dependence.*can say little")
def test_a_noisy_or_wiggly_simulator_is_not_taken_for_a_shuffled_table(simulator):
    outputs = simulator(points := hypercube(), np.random.default_rng(0))
    assert screened(ensemble_of(points, outputs), is_published=False).n_runs == 50


def test_a_shuffled_scalar_is_refused_only_where_a_wiggly_one_would_show():
    def shuffled(count):
        points = hypercube(count)
        return ensemble_of(points, np.random.default_rng(0).permutation(points.sum(axis=1)))

    with pytest.warns(UserWarning, match="no dependence on any input.*don't belong together"):
        screened(shuffled(40), is_published=False)
    with pytest.raises(ValueError, match="no dependence on any input"):
        screened(shuffled(120), is_published=False)


@pytest.mark.filterwarnings("ignore:Dropped")
def test_failures_that_a_constraint_rules_out_spread_nothing():
    points = hypercube()
    ensemble = ensemble_of(points, np.where(points[:, :1] > 0.8, np.nan, decay(points)))
    assert Region.of(ensemble, None, is_published=False).zone.columns.tolist() == [0]
    assert Region.of(ensemble, lambda p: p["a"] < 0.8, is_published=False).zone is None


@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_variable_that_cannot_be_spread_is_refused_only_among_the_failed_runs():
    points = hypercube()
    ensemble = ensemble_of(points, np.where(points[:, :1] > 0.8, np.nan, decay(points)))
    emulator = pmc.Emulator.fit(ensemble, kernel="squared_exponential")

    def build(truth, upper=1, **options):
        with pm.Model():
            observations = pmc.Observations(decay(np.array([[truth, 0.5]]))[0], index=T, sd=0.02)
            parameters = {"a": pm.Uniform("a", 0, upper)}
            return pmc.calibration_model(
                emulator, observations, parameters=parameters, discrepancy=None, **options
            )

    with pytest.raises(ValueError, match=r"Runs fail where a is from.*Give 'a' a distribution"):
        build(0.9)
    for model in (build(0.3), build(0.76, upper=0.78), build(0.76, constraint=lambda p: p["a"] < 0.8)):
        assert model["a"] in model.free_RVs


def with_replicates(fails):
    def simulate(theta, rng):
        value = theta[0] + 0.3 * rng.normal()
        return np.nan if fails(value, rng) else value

    design, simulator = {"a": np.linspace(0, 1, 15)}, pmc.Simulator(simulate, shape=1, stochastic=True)
    with pytest.warns(UserWarning, match="failed"):
        return pmc.run_ensemble(simulator, design, replicates=30, random_seed=0, progressbar=False)


def test_replicates_that_fail_when_large_are_refused_only_near_the_posterior():
    ensemble, options = with_replicates(lambda value, rng: value > 0.9), {"discrepancy": None}
    with pytest.raises(ValueError, match="of the replicates failed in the runs that resemble"):
        pmc.calibration_model(ensemble, pmc.Observations([0.6], sd=0.02), **options)
    assert "a" in pmc.calibration_model(ensemble, pmc.Observations([0.05], sd=0.02), **options)


def test_replicates_that_fail_at_random_are_accepted():
    ensemble = with_replicates(lambda value, rng: rng.random() < 0.1)
    assert "a" in pmc.calibration_model(ensemble, pmc.Observations([0.6], sd=0.02), discrepancy=None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dropped", "ignore:.*(R-hat|effective sample)")
@pytest.mark.parametrize(("truth", "is_hidden"), [((0.8, 0.78), True), ((0.4, 0.3), False)])
def test_clustered_failures_widen_only_a_posterior_that_reaches_them(truth, is_hidden):
    def simulate(points):
        return decay(points) + 5 * (points.sum(axis=1, keepdims=True) - 1.45).clip(min=0) * T * np.exp(-T)

    points = hypercube(70)
    ensemble = ensemble_of(
        points, np.where(points.sum(axis=1, keepdims=True) > 1.4, np.nan, simulate(points))
    )
    observations = pmc.Observations(simulate(np.array([truth]))[0], index=T, sd=0.02)
    model = pmc.calibration_model(ensemble, observations, hyperparameters="mode")
    idata = pmc.sample(model, draws=300, tune=100, chains=1, random_seed=0, progressbar=False)
    draws = np.array([idata.posterior[name].values.ravel() for name in BOX])
    assert (np.abs(draws.mean(axis=1) - truth) < 2 * draws.std(axis=1)).all()
    assert (draws.std(axis=1).max() > 0.05) == is_hidden
    (finding,) = [own for own in pmc.check(idata).findings if own.kind == "failed_runs"]
    assert finding.is_warning == is_hidden and finding.subjects == ("a", "b")
    assert (pmc.next_runs(idata, 8, where="everywhere", random_seed=0).sum(axis=1) < 1.55).all()
