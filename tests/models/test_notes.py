"""What a result says of itself, and PyMC's and ArviZ's functions on our models."""

import pickle
import warnings
from importlib.metadata import distributions

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_calib as pmc
from pymc_calib.sampling.starts import initvals_by_chain
from tests.plots.reading import texts

pytestmark = pytest.mark.slow

RATE, DOSE = "Dn [m2/s]", "first dose"
BOUNDS, TIME = {RATE: (0, 1), "level": (0, 2), DOSE: (1, 2)}, {"time": np.linspace(0, 1, 5)}
UNITS = {RATE: "m2/s", "level": "mg", DOSE: "ml", "time": "h", "output": "K"}
OPTIONS = {"tune": 60, "chains": 1, "cores": 1, "random_seed": 7, "progressbar": False}


def simulate(theta):
    return theta[0] * TIME["time"] + theta[1] * theta[2]


def model_of(route, units=UNITS, **options):
    values = pd.Series(simulate([0.4, 1, 1.5]), name="heat")
    observations = pmc.Observations(values, index=TIME, sd=0.05, controls={DOSE: 1.5})
    source, described = simulate, {"bounds": BOUNDS, "index": TIME, "units": units}
    with warnings.catch_warnings(action="ignore"):
        if route == "ensemble":
            design = pmc.latin_hypercube(BOUNDS, 25, random_seed=0)
            runs = pmc.run_ensemble(simulate, design, **described, progressbar=False)
            source, described = pmc.Emulator.fit(runs, kernel="squared_exponential", n_components=2), {}
        return pmc.calibration_model(source, observations, **described, **options)


def sampled(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return pmc.sample(model, **{"draws": 60} | OPTIONS | options)


@pytest.fixture(scope="module", params=["ensemble", "simulator"])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def model(route):
    return model_of(route)


@pytest.fixture(scope="module")
def folder(route, tmp_path_factory):
    return tmp_path_factory.mktemp(route)


@pytest.fixture(scope="module")
def result(model, folder):
    idata = sampled(model, checkpoint=folder / "run")
    with warnings.catch_warnings(action="error"):
        idata.to_netcdf(folder / "result.nc")
    return xr.load_datatree(folder / "result.nc")


def test_a_file_says_how_it_was_made_and_what_was_measured(route, result, folder):
    for own in (result, pmc.open_checkpoint(folder / "run")):
        assert (
            own.attrs.items() >= {"random_seed": 7, "pymc_version": pm.__version__, "noise": "stated"}.items()
        )
        assert own.attrs["inference_library_version"] == next(iter(distributions(name="pymc_calib"))).version
        assert own.attrs["emulator"].startswith("2 components" if route == "ensemble" else "none")
        assert own["posterior"].attrs["discrepancy"].startswith("none (chosen by the data")
        assert own["posterior"]["Dn [m2_s]"].attrs.items() >= {"long_name": RATE, "units": "m2/s"}.items()
        table = own["observed_data"]["calib_observations"]
        assert (table.attrs["units"], table["time"].attrs["units"], table["first_dose"].attrs["units"]) == (
            "K",
            "h",
            "ml",
        )
        expected = np.c_[simulate([0.4, 1, 1.5]), TIME["time"], np.full((5, 2), [0.05, 1.5])]
        np.testing.assert_allclose(table.to_dataframe()[[table.name, "time", "sd", "first_dose"]], expected)


def test_units_reach_predictions_tables_and_axes(route, result):
    draws, report = pmc.predict(result), pmc.check(result)
    assert [draws[name].attrs["units"] for name in ("reality", "observation", "time", DOSE)] == [
        "K",
        "K",
        "h",
        "ml",
    ]
    assert report.parameters["units"].to_series().to_dict() == {RATE: "m2/s", "level": "mg"}
    assert "<td>mg</td>" in report._repr_html_()
    calls = {"simulator": simulate} if route == "simulator" else {}
    indices = pmc.sensitivity(result, draws=1, n_points=32, **calls)
    plots = [
        (pmc.plots.corner, result, {RATE, "level [mg]"}),
        (pmc.plots.prediction, result, {"heat [K]", "time [h]", "first dose = 1.5 ml"}),
        (pmc.plots.main_effects, indices, {"change in output [K]", "time [h]", "level [mg]"}),
    ]
    if route == "ensemble":
        assert pmc.Emulator(result).predict([[0.4, 1, 1.5]])["sd"].attrs["units"] == "K"
        plots += [
            (pmc.plots.design, result, {RATE, "first dose [ml]"}),
            (pmc.plots.runs, result, {"heat [K]", "time [h]"}),
            (pmc.plots.validation, pmc.validate(result, folds=2), {"RMS [K]", "time [h]"}),
            (pmc.plots.implausibility, pmc.history_match(result, n_points=256, draws=20), {"level [mg]"}),
        ]
    for plot, source, labels in plots:
        assert labels <= texts(plot(source, figure=Figure())).keys()


def test_a_repaired_name_is_taken_and_shown_as_typed(model, result):
    assert RATE in " ".join(own.message for own in pmc.check(result).findings if own.kind == "convergence")
    assert initvals_by_chain(model, {RATE: 0.3}, 1) == [{"Dn [m2_s]": 0.3}]
    typed = {
        name: draws.attrs.get("long_name", name) for name, draws in result["posterior"].data_vars.items()
    }
    assert RATE in az.summary(result, kind="stats").rename(typed).index
    plt.switch_backend("agg")
    drawn = az.plot_trace(result, var_names=["Dn [m2_s]"], labeller=az.labels.MapLabeller(var_name_map=typed))
    assert drawn.viz["figure"].item().axes[0].get_title() == RATE
    plt.close("all")


def test_a_checkpoint_goes_on_whatever_the_units(route, result, folder):
    longer = sampled(model_of(route, {"level": "g"}), draws=70, checkpoint=folder / "run")["posterior"][
        "level"
    ]
    np.testing.assert_array_equal(longer[:, :60], result["posterior"]["level"])
    assert longer.attrs["units"] == "g"


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
def test_pymcs_functions_name_ours_or_work(model, result):
    for own in (model, pm.do(model, {"level": 1.0})):
        with pytest.raises(ValueError, match=r"pmc\.predict"):
            pm.sample_posterior_predictive(result, own)
        with own, pytest.raises(ValueError, match=r"pmc\.log_likelihood"):
            pm.compute_log_likelihood(result)
    with pytest.raises(ValueError, match=r"pmc\.predict"):
        pm.sample_posterior_predictive(result, model, var_names=["calib_observations"])
    copied = pm.sample_posterior_predictive(result, model, var_names=["level"], progressbar=False)
    np.testing.assert_array_equal(copied["posterior_predictive"]["level"], result["posterior"]["level"])


def test_arviz_plots_our_predictive_draws(result):
    both = pmc.log_likelihood(pmc.posterior_predictive(result, random_seed=0))
    draws = both["posterior_predictive"]["calib_observations"]
    np.testing.assert_array_equal(draws, pmc.predict(result, random_seed=0)["observation"])
    assert list(both["observed_data"].data_vars) == ["calib_observations"]
    assert both["log_likelihood"]["calib_observations"].dims == draws.dims == ("chain", "draw", "output")
    plt.switch_backend("agg")
    assert az.plot_ppc_interval(both).viz["figure"].item().axes[0].has_data()
    plt.close("all")


@pytest.mark.parametrize(("route", "hold"), [("ensemble", pm.observe), ("simulator", pm.do)])
def test_a_parameter_that_pymc_holds_counts_as_fixed(route, hold):
    """With the level at 1, the rate is 0.4 ± 0.05 / √Σt²."""
    model = model_of(route, discrepancy=None, priors=pmc.Priors(noise_precision=1.0))
    result = sampled(hold(model, {"level": np.array(1.0)}), draws=300)
    found = pmc.check(result).parameters.to_dataframe()
    assert list(found.index) == [RATE]
    assert found["mean"].item() == pytest.approx(0.4, abs=0.015)
    assert found["sd"].item() == pytest.approx(0.0365, rel=0.25)


def test_a_bare_result_tells_arviz_our_function_and_is_still_a_plain_tree(model):
    bare = sampled(model, draws=5)
    for plot in (az.plot_ppc_dist, az.plot_ppc_interval, az.plot_ppc_pit, az.plot_ppc_tstat):
        with pytest.raises(KeyError, match=r"pmc\.posterior_predictive"):
            plot(bare)
    pickled = pickle.dumps(bare)
    assert b"pymc_calib.simulators" not in pickled
    xr.testing.assert_identical(pickle.loads(pickled), bare)
    bare["posterior_predictive"] = pmc.posterior_predictive(bare)["posterior_predictive"]
    assert bare["posterior_predictive"].sizes["draw"] == 5


@pytest.mark.parametrize("hold", [pm.do, pm.observe])
@pytest.mark.parametrize(
    ("held", "message"),
    [
        ({"calib_observations": np.ones(5)}, "Give other data to pmc.calibration_model"),
        ({DOSE: 1.2}, r"pmc.predict\(idata, controls="),
        ({RATE: 0.2}, "is named 'Dn"),
        ({"level": 2.5}, r"outside its bounds \(0, 2\)"),
    ],
)
def test_what_pymc_cannot_hold_names_the_way_out(model, hold, held, message):
    with pytest.raises(ValueError, match=message):
        hold(model, held)


def test_a_parameter_that_is_spread_over_failed_runs_is_not_held_in_vain():
    design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 60, random_seed=0)
    outputs = np.where(design[["a"]] > 0.75, np.nan, design.to_numpy())
    with warnings.catch_warnings(action="ignore"):
        runs, options = pmc.Ensemble(design, outputs), {"kernel": "matern52", "hyperparameters": "mode"}
        model = pmc.calibration_model(runs, pmc.Observations([0.3, 0.5], sd=0.1), discrepancy=None, **options)
    with pytest.raises(ValueError, match="would not reach the likelihood"):
        pm.do(model, {"a": 0.5})


@pytest.mark.parametrize("hold", [pm.do, pm.observe])
def test_a_value_for_each_experiment_reaches_the_simulator(hold):
    """The variable lists the experiments in another order than the observations do."""
    observations = pmc.Observations([1.0, 2.0], sd=0.1, experiment=["north", "south"])
    with pm.Model(coords={"site": ["south", "north"]}) as model:
        given = {"level": pm.Uniform("level", 0, 3, dims="site")}
        pmc.calibration_model(
            np.square, observations, bounds={"level": (0, 3)}, parameters=given, discrepancy=None
        )
    held = hold(model, {"level": np.array([1.5, 0.5])})
    (outputs,) = held.replace_rvs_by_values([held["calib_outputs"]])
    np.testing.assert_allclose(outputs.eval(mode="FAST_COMPILE"), [0.25, 2.25])


def test_a_model_that_pymc_cannot_copy_names_the_way_out():
    model = model_of("simulator", discrepancy=None, constraint=lambda p: p["level"] > 3 * p[RATE])
    for hold in (pm.do, pm.observe):
        with pytest.raises(NotImplementedError, match="parameters="):
            hold(model, {"level": 1.0})
    with pytest.raises(ValueError, match=r"pmc\.log_likelihood"):
        pm.compute_log_likelihood(az.from_dict({"posterior": {"level": np.ones((1, 2))}}), model=model)
