"""Several fidelities: on new runs, against a dense normal, and through every analysis."""

from functools import cache

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_calib as pmc
from pymc_calib.models.fit import read_fit
from pymc_calib.models.likelihood import likelihood_terms
from tests.problems import sample_quietly

BOUNDS, TIMES = {"size": (0.5, 1.5), "damping": (0.1, 1.0), "frequency": (1.0, 3.0)}, np.linspace(0, 3, 21)
NEW = pmc.latin_hypercube(BOUNDS, 200, random_seed=99)
TRUTH = {"size": [1.1], "damping": [0.4], "frequency": [2.2]}


def wave(design, coarseness=0.0):
    """A solver's numerical damping and bias vanish with its coarseness."""
    size, damping, frequency = np.asarray(pd.DataFrame(design)).T[..., None]
    exact = size * np.exp(-damping * TIMES) * np.cos(frequency * TIMES)
    return (1 - 0.2 * coarseness) * exact + coarseness * (0.1 * size * TIMES - 0.2 * damping**2)


def unrelated(design, _):
    return np.sin(7 * design[["damping"]].to_numpy() * design[["size"]].to_numpy() + 2 * TIMES)


def level(count, fidelity, simulator=wave, seed=0):
    design = pmc.latin_hypercube(BOUNDS, count, random_seed=seed + count)
    return pmc.Ensemble(
        design, simulator(design, 2 - fidelity), bounds=BOUNDS, index=TIMES, fidelity=fidelity
    )


@cache
def emulator():
    return pmc.Emulator.fit(level(60, 1).join(level(12, 2)))


def judged(fitted):
    found = fitted.predict(NEW)
    errors = found["mean"].values - wave(NEW)
    return np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 1.96 * found["sd"].values)


def test_levels_follow_their_runs():
    design = pd.DataFrame({"a": [0.0, 1, 2, 3], "mesh": [1, 1, 2, 2]}, index=list("pqrs"))
    outputs = pd.Series([3.0, np.nan, 1, 0], index=list("srqp"))
    for table, fidelity in (
        (design, "mesh"),
        (design[["a"]], design["mesh"][::-1]),
        (design[["a"]], [1, 1, 2, 2]),
    ):
        with pytest.warns(UserWarning, match="ropped"):
            runs = pmc.Ensemble(table, outputs, fidelity=fidelity)
        assert list(runs.design) == ["a"]
        assert (runs.design["a"].tolist(), runs.fidelity.tolist()) == ([0, 1, 3], [1, 1, 2])
    again = pmc.Ensemble.from_record(runs.take([2, 0]).join(runs).to_record())
    assert again.fidelity.tolist() == [2, 1, 1, 1, 2]
    assert "3 at fidelity 1, 2 at fidelity 2" in repr(again)


@pytest.mark.parametrize(
    ("fidelity", "message"),
    [([1, 2], "one for each of the 3 runs"), ([1, None, 2], "is missing"), ("mesh", "columns are 'a'")],
)
def test_bad_levels_are_refused(fidelity, message):
    with pytest.raises(ValueError, match=message):
        pmc.Ensemble({"a": [0, 1, 2]}, [0, 1, 4], fidelity=fidelity)


def test_what_levels_cannot_do_is_refused():
    with pytest.raises(ValueError, match="Fidelity 2 has only 2 runs"):
        pmc.Emulator.fit(level(8, 1).join(level(2, 2)))
    with pytest.raises(ValueError, match="several fidelities is fixed"):
        pmc.emulator_model(level(8, 1).join(level(4, 2)), hyperparameters="sampled")
    with pytest.raises(ValueError, match="Only one of the ensembles has fidelity"):
        level(4, 1).join(pmc.Ensemble(NEW, wave(NEW), index=TIMES))


def test_run_ensemble_labels_its_level():
    runs = pmc.run_ensemble(lambda theta: theta[0], {"a": [0.0, 1, 2]}, fidelity=3, progressbar=False)
    assert runs.fidelity.tolist() == [3, 3, 3]


@pytest.mark.slow
def test_coarse_runs_help_and_the_intervals_cover():
    (error, coverage), (alone, _) = judged(emulator()), judged(pmc.Emulator.fit(level(12, 2)))
    assert error < alone / 10
    assert coverage > 0.9
    assert "fidelity 2 is 1.25 times fidelity 1" in repr(emulator())
    assert emulator().ensemble.n_runs == 72
    mixed = pmc.validate(emulator(), holdout=level(5, 1).join(level(4, 2)))
    xr.testing.assert_allclose(mixed["error"], pmc.validate(emulator(), holdout=level(4, 2))["error"])


@pytest.mark.slow
def test_useless_coarse_runs_change_nothing():
    both = pmc.Emulator.fit(level(30, 1, unrelated).join(level(12, 2)))
    xr.testing.assert_allclose(both.predict(NEW), pmc.Emulator.fit(level(12, 2)).predict(NEW))


@pytest.mark.slow
def test_three_levels_with_a_named_kernel():
    runs = level(60, 0).join(level(20, 1)).join(level(8, 2))
    error, alone = (judged(pmc.Emulator.fit(own, kernel="matern52"))[0] for own in (runs, level(8, 2)))
    assert error < alone / 5


@pytest.mark.slow
def test_the_likelihood_equals_the_dense_normal_and_has_its_gradient():
    forward, values = read_fit(emulator()).forward, wave(TRUTH)[0]
    observations = pmc.Observations(values, index=TIMES, sd=0.01)
    model = pmc.calibration_model(emulator(), observations, discrepancy=None)
    (node,) = likelihood_terms(model).values()
    packed = np.array([0.59, 0.34, 0.6, 1.0, 1.0])
    mean, covariance = 0.0, 0.01**2 * np.eye(len(TIMES))
    for weight, member in zip((forward._slope, 1), forward.members, strict=True):
        (own,), scale = member.marginals(packed[None, :3]), weight * member.outputs.scale[:, None]
        mean += weight * member.outputs.center + scale * member.basis @ own.mean[0]
        root = scale * np.hstack([member.basis * np.sqrt(own.variance), member.discarded])
        covariance += root @ root.T
    value, gradient = node.op.likelihood.value_and_gradient(packed)
    expected = stats.multivariate_normal(mean, covariance).logpdf(values)
    assert value - np.log(forward.outputs.scale).sum() == pytest.approx(expected, abs=1e-4)
    steps = 1e-4 * np.eye(5)[:3]
    ahead, back = (node.op.likelihood.observed_logp(forward, packed + own) for own in (steps, -steps))
    np.testing.assert_allclose(gradient[:3], (ahead - back) / 2e-4, rtol=1e-2)


@pytest.mark.slow
def test_a_lower_level_may_have_a_moving_basis():
    def growth(design, coarseness):
        size, damping, _ = design.to_numpy().T[..., None]
        return (1 - 0.1 * coarseness) * size * np.exp(3 * damping * TIMES) + coarseness * damping

    fitted = pmc.Emulator.fit(level(30, 1, growth).join(level(8, 2, growth)))
    found, forward = fitted.predict(NEW), read_fit(fitted).forward
    assert not forward.has_fixed_basis
    assert np.median(np.abs(found["mean"].values / growth(NEW, 0) - 1)) < 0.05
    weights = forward.mean(forward.inputs.to_unit(NEW))
    outputs = forward.outputs.center + forward.outputs.scale * (weights @ forward.span.T)
    np.testing.assert_allclose(outputs.clip(min=0), found["mean"].values.clip(min=0), atol=1e-6)


@pytest.mark.slow
def test_the_cheaper_gain_decides_the_level():
    def levels(costs, **options):
        return set(pmc.next_runs(emulator(), 3, costs=costs, random_seed=0, **options)["fidelity"])

    assert levels({1: 1, 2: 1e9}) == {1}
    assert levels({1: 1e9, 2: 1}, pending=pd.DataFrame(TRUTH | {"fidelity": [1]})) == {2}
    assert list(pmc.next_runs(emulator(), 1)) == list(BOUNDS)
    with pytest.raises(ValueError, match="positive cost for each fidelity"):
        levels({1: 1, 3: 5})


@pytest.mark.slow
def test_validation_leaves_out_a_fine_run_with_its_coarse_twin():
    """The levels differ by a constant, so a twin would give the run away."""
    coarse = level(14, 1, lambda design, _: wave(design) + 1)
    fine = pmc.Ensemble(coarse.design[:8], wave(coarse.design[:8]), bounds=BOUNDS, index=TIMES, fidelity=2)
    fitted = pmc.Emulator.fit(coarse.join(fine), kernel="matern52")
    assert float(np.sqrt((pmc.validate(fitted, folds=4)["error"] ** 2).mean())) > judged(fitted)[0] / 2


@pytest.mark.slow
def test_levels_serve_every_analysis_from_a_saved_result(tmp_path):
    observations = pmc.Observations(wave(TRUTH)[0], index=TIMES, sd=0.02)
    model = pmc.calibration_model(emulator().ensemble, observations)
    sample_quietly(model, draws=100, tune=100).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    for name, (truth,) in TRUTH.items():
        assert abs(idata["posterior"][name].mean() - truth) < idata["posterior"][name].std() < 0.03
    assert abs(pmc.predict(idata)["simulator"].mean(["chain", "draw"]) - wave(TRUTH)[0]).max() < 0.02
    assert np.isfinite(pmc.log_likelihood(idata)["log_likelihood"]["calib_observations"]).all()
    indices = pmc.sensitivity(idata, draws=2, n_points=512, random_seed=0)
    assert indices["total"].sum("input").min() > 0.8
    assert len(pmc.next_runs(idata, 2, costs={1: 1, 2: 10}, random_seed=0)) == 2
    shown = dict.fromkeys(["basis", "rho", "prediction"], idata) | {
        "variance_split": pmc.check(idata),
        "validation": pmc.validate(idata, folds=3),
        "implausibility": pmc.history_match(idata, n_points=256, draws=20, random_seed=0),
        "closure": pmc.closure_test(idata, 2, random_seed=0, progressbar=False),
        "main_effects": indices,
    }
    for plot, result in shown.items():
        axes = getattr(pmc.plots, plot)(result, figure=matplotlib.figure.Figure())
        assert any(ax.has_data() for ax in axes.flat)


def test_failed_runs_keep_their_fidelity():
    design = pmc.latin_hypercube(BOUNDS, 12, random_seed=0)
    outputs, fidelity = wave(design), np.tile([1, 2, 3], 4)
    outputs[[0, 2, 3]] = np.nan
    with pytest.warns(UserWarning, match="Dropped"):
        runs = pmc.Ensemble(design, outputs, bounds=BOUNDS, index=TIMES, fidelity=fidelity)

    def sometimes(theta):
        return wave(theta[None])[0] * (np.nan if theta[0] == design["size"].max() else 1)

    with pytest.warns(UserWarning, match="1 of 12 runs failed"):
        more = pmc.run_ensemble(sometimes, design, bounds=BOUNDS, index=TIMES, fidelity=2, progressbar=False)
    runs = runs.join(more)._set_aside({0: "Set aside."})
    for own in (runs, pmc.Ensemble.from_record(runs.to_record())):
        assert own.failures.columns.tolist() == [*BOUNDS, "fidelity", "replicate", "error"]
        assert own.failures["fidelity"].tolist() == [1, 3, 1, 2, 2]
        assert [each.failures["fidelity"].tolist() for each in own._levels()] == [[1, 1], [2, 2], [3]]
