import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_calib as pmc
from pymc_calib.sampling.arguments import default_cores
from pymc_calib.simulators.processes import forks
from tests.sampling.runs import (
    assert_first_draws_of,
    assert_same_draws,
    has_no_children,
    line_model,
    run,
    run_singly,
)
from tests.steps.harness import TARGETS


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.slow
def test_default_steps_meet_a_known_posterior_without_a_warning(recwarn, capfd):
    target = TARGETS["unknown variance"]
    with target.model():
        idata = pmc.sample(random_seed=1, progressbar=False)
    target.check(idata.posterior)
    assert (idata.posterior.sizes["chain"], idata.posterior.sizes["draw"]) == (4, 1000)
    assert {"diverging", "lp", "tree_depth"} <= set(idata.sample_stats)
    assert not [each for each in recwarn if "R-hat" in str(each.message) or "effective" in str(each.message)]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("cores", [2, 3, None])
def test_draws_do_not_depend_on_cores(line, cores):
    assert_same_draws(line.sample(chains=3, cores=cores), line.sample(chains=3))


def test_draws_do_not_depend_on_where_segments_end(line, every_iteration):
    assert_same_draws(line.sample(), line.unbroken)


def test_a_longer_or_wider_run_starts_with_the_same_draws(line):
    assert_first_draws_of(line.unbroken, line.sample(draws=90, chains=3))


def test_chains_and_seeds_differ(line):
    theta = line.unbroken.posterior["theta"]
    assert not np.array_equal(theta[0], theta[1])
    assert not np.array_equal(theta, line.sample(random_seed=8).posterior["theta"])
    assert not line.sample(random_seed=None).posterior.equals(line.sample(random_seed=None).posterior)
    assert_same_draws(*(line.sample(random_seed=np.random.default_rng(3)) for _ in range(2)))


@pytest.mark.parametrize("tune", [0, 1, 2])
def test_any_warm_up_works_and_tuning_stops_with_it(line, tune):
    stats = line.sample(tune=tune).sample_stats
    assert stats.sizes["draw"] == 40
    assert (stats["width_noise"] == stats["width_noise"].isel(draw=0)).all()
    assert (stats["width_noise"] == 1).all() == (tune == 0)


@pytest.mark.parametrize("cores", [1, 2])
def test_where_chains_run_and_with_how_many_blas_threads(line, tmp_path, cores):
    def note(theta):
        if not (file := tmp_path / str(os.getpid())).exists():
            file.write_text(str(blas_threads()))

    line.fn.hook = note
    with threadpool_limits(2, user_api="blas"):
        before = blas_threads()
        line.sample(cores=cores)
        assert blas_threads() == before
    seen = {int(file.name): file.read_text() for file in tmp_path.iterdir()}
    is_checked_here = cores > 1 and not forks()  # Spawned workers' answers are compared with the caller's.
    assert list(seen.values()) == ["{1}"] * (cores + is_checked_here)
    assert (os.getpid() in seen) == (cores == 1 or is_checked_here)
    assert has_no_children()


def test_chains_stay_in_the_process_where_workers_cannot_serve(monkeypatch, line):
    with ThreadPoolExecutor(2) as pool:
        assert default_cores(line_model(executor=pool)) == 1
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert_same_draws(line.sample(cores=None), line.unbroken)


@pytest.mark.slow
def test_recording_the_output_costs_no_call():
    simulator = pmc.Simulator(np.sin, shape=2)
    with pm.Model() as model:
        a, b = pm.Uniform("a", 0.1, 3.3), pm.LogNormal("b", 0, 0.5)
        output = pm.Deterministic("output", simulator([a * 1.7 + b / 3, b]))
        pm.Normal("y", output, pm.HalfNormal("noise") + 0.1, observed=[0.4, 0.6])
    posterior = run_singly(model, draws=200).posterior
    assert simulator.calls == 2 * (1 + 2 * 230) + (
        not forks()
    )  # Where workers are spawned, one call is a probe.
    np.testing.assert_allclose(posterior["output"][..., 0], np.sin(posterior["a"] * 1.7 + posterior["b"] / 3))


def test_a_model_without_free_variables_gives_its_constants(tmp_path):
    with pm.Model() as model:
        pm.Deterministic("doubled", 2 * pm.Data("x", np.array([1.0, 2.5])))
    for idata in (pmc.sample(model, draws=5, checkpoint=tmp_path), pmc.open_checkpoint(tmp_path)):
        np.testing.assert_array_equal(idata.posterior["doubled"], np.broadcast_to([2, 5], (4, 5, 2)))
        np.testing.assert_array_equal(idata.constant_data["x"], [1, 2.5])


def test_pymc_and_arviz_read_the_result(line):
    idata = line.unbroken.copy()
    assert "output[late]" in az.summary(idata).index
    pm.compute_log_likelihood(
        idata, model=line.model, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    assert idata.log_likelihood["y"].shape == (2, 40, 3)
    np.testing.assert_array_equal(idata.observed_data["y"].sel(time="late"), 2.9)


def test_unusual_names_and_labels_survive_netcdf(tmp_path):
    dates = np.array(["2001-01-01", "2002-02-02"], "datetime64[s]")
    coords = {"when": dates, "mixed": [1, "b"], "pair": [(1, "a"), (2, "b")], "Δ t": [0.5, 1.5]}
    with pm.Model(coords=coords) as model:
        with pm.Model("inner"):
            pm.Deterministic("σ 8", pt.constant([1.0, 2.0]), dims="Δ t")
        for name, dim in {"2nd.one": "when", "_x (m)": "mixed", "a-b,c": "pair"}.items():
            pm.Deterministic(name, pt.constant([True, False]), dims=dim)
        pm.Data("blob", np.arange(20_000, dtype="int32"))
    idata = run(model)
    idata.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as opened:
        xr.testing.assert_equal(opened.load(), idata)
        assert "inner::σ 8" in opened.posterior
        assert opened.posterior.attrs["format_version"] == 2
        assert not opened.constant_data.coords


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 0}, ValueError, "`draws` must be at least 1"),
        ({"draws": 1e3}, TypeError, "`draws` must be a whole number"),
        ({"tune": -1}, ValueError, "`tune` must be at least 0"),
        ({"chains": 0}, ValueError, "`chains`"),
        ({"cores": 0}, ValueError, "`cores`"),
        ({"random_seed": -1}, ValueError, "`random_seed`"),
        ({"executor": "dask"}, TypeError, "get_executor"),
        ({"step": pmc.OneAtATimeSlice}, TypeError, "takes step objects"),
        ({"initvals": {"nois": 1}}, ValueError, "nois.*theta"),
        ({"initvals": [{}] * 3}, ValueError, "3 entries for 2 chains"),
        ({"initvals": [0.1, 0.2]}, TypeError, "must map"),
        ({"initvals": {"theta": [1, 2, 3]}}, ValueError, r"'theta'.*\(3,\).*\(2,\)"),
    ],
)
def test_bad_arguments(line, options, error, message):
    with pytest.raises(error, match=message):
        line.sample(**options)


def test_bad_models(line):
    with pytest.raises(TypeError, match=r"must be a pm\.Model"):
        pmc.sample(1000)
    with pytest.raises(ValueError, match="nothing to sample"):
        pmc.sample(pm.Model())
    with pytest.raises(ValueError, match="another model"):
        pmc.sample(line_model(), step=line.step)
    with pm.Model(), pytest.raises(ValueError, match="named 'draw'"):
        pm.Normal("draw")
        pmc.sample()


def test_progress_is_shown_by_default_and_goes_on_from_a_checkpoint(line, tmp_path, capfd):
    line.sample(draws=10, checkpoint=tmp_path)
    assert_same_draws(line.sample(progressbar=True, cores=2, checkpoint=tmp_path), line.unbroken)
    assert capfd.readouterr().err.count("70/70") == 2


@pytest.mark.slow
def test_failed_calls_are_reported_under_nuts_too():
    simulator = pmc.Simulator(
        lambda theta: np.where(theta > 1, np.nan, theta), shape=1, jacobian=lambda _: [[1.0]]
    )
    with pm.Model() as model:
        pm.Normal("y", simulator(pm.Normal("theta", shape=1)), 1.0, observed=[0.5])
    with pytest.warns(UserWarning) as caught:
        pmc.sample(
            model, step=pm.NUTS(model=model), draws=50, tune=50, chains=1, random_seed=1, progressbar=False
        )
    assert any(
        f"{simulator.failed_calls} calls of a simulator failed" in str(each.message) for each in caught
    )
