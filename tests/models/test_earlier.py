"""Calibrations in turn. The later model's density is held to that of one model of all the observations."""

import warnings

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_calib as pmc
from pymc_calib.analysis.outcomes import among_experiments
from pymc_calib.models.fit import read_fit
from pymc_calib.sampling.result import build_result, describe_model
from tests.analysis.results import result_at

pytestmark = pytest.mark.slow

X = np.linspace(0, 1, 9)
BOUNDS, TRUTH = {"dose": (1, 2), "a": (0, 1), "b": (0.5, 2)}, {"a": 0.6, "b": 1.2, "c": 0.3}
PLAIN = {"discrepancy": None}
TRUSTING = PLAIN | {"priors": pmc.Priors(noise_precision=1.0)}
QUIET = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}


def simulate(theta):
    dose, a, b = theta
    return a * np.sin(4 * b * X) + dose * b


def other(theta):
    a, c = theta
    return a * X + c * np.cos(3 * X)


def emulator_of(function, bounds, count, **options):
    design = pmc.latin_hypercube(bounds, count, random_seed=0)
    runs = pmc.run_ensemble(function, design, bounds=bounds, index=X, progressbar=False, **options)
    return pmc.Emulator.fit(runs, kernel="squared_exponential", n_components=2)


@pytest.fixture(scope="module")
def rough():
    """Its error is as large as the observations'."""
    return emulator_of(simulate, BOUNDS, 20)


@pytest.fixture(scope="module")
def second():
    return emulator_of(other, {"a": (0.2, 1.5), "c": (0, 1)}, 15)


def table(seed, dose, at=slice(None)):
    values = np.random.default_rng(seed).normal(simulate([dose, TRUTH["a"], TRUTH["b"]]), 0.03)[at]
    return np.column_stack([values, X[at], np.full(len(values), dose)])


FIRST, NEXT, LAST = (
    table(1, 1.2, slice(6)),
    np.vstack([table(2, 1.8), table(3, 1.2, slice(5, 9))]),
    table(4, 1.5),
)
OF_OTHER = pmc.Observations(np.random.default_rng(5).normal(other([0.6, 0.3]), 0.05), index=X, sd=0.05)


def measured(*tables, sd=0.03, **options):
    values, index, dose = np.vstack(tables).T
    return pmc.Observations(values, index=index, controls={"dose": dose}, sd=sd, **options)


def stored(model, count=200):
    """Return what ``sample`` would, with draws near the truth in place of the posterior's."""
    rng, shapes, start = np.random.default_rng(0), model.eval_rv_shapes(), model.initial_point()
    outputs = model.replace_rvs_by_values(model.free_RVs)
    central = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")(start)
    draws = {
        rv.name: rng.normal(TRUTH[own], 0.02, (count, *shapes[rv.name]))
        if (own := rv.name.rpartition("::")[2]) in TRUTH
        else np.repeat([value], count, axis=0)
        for rv, value in zip(model.free_RVs, central, strict=True)
    }
    derived = pm.compile(model.free_RVs, model.deterministics, mode="FAST_COMPILE", on_unused_input="ignore")
    columns = zip(*(derived(*(own[at] for own in draws.values())) for at in range(count)), strict=True)
    result = result_at(
        model, **draws, **dict(zip([own.name for own in model.deterministics], columns, strict=True))
    )
    described = build_result(describe_model(model), {}, {})
    result["posterior"].attrs = described["posterior"].attrs
    for name in draws:
        result["posterior"][name].attrs["free_variable"] = 1
    return result


def densities(model, names=()):
    """Return the log density, less its first value, at some points. Variables take their values by their ``names``."""
    function = model.compile_fn(model.logp(jacobian=False), mode="FAST_COMPILE")
    found, shapes = [], model.eval_rv_shapes()
    for shift in (0.0, -0.05, 0.02, 0.1):
        point = model.initial_point()
        for rv in model.free_RVs:
            own = dict(names).get(rv.name, rv.name.rpartition("::")[2])
            usual = {**TRUTH, "calib_noise_precision": 0.7, "old b": 1.1}.get(own)
            if usual is not None:
                value, transform = (
                    np.full(shapes[rv.name], usual + shift * len(own) ** 0.3),
                    model.rvs_to_transforms[rv],
                )
                moved = (
                    transform.forward(value, *rv.owner.inputs).eval(mode="FAST_COMPILE")
                    if transform
                    else value
                )
                point[model.rvs_to_values[rv].name] = moved
        found.append(function(point))
    assert np.isfinite(found).all()
    return np.subtract(found[1:], found[0])


def assert_same(model, joint, names=()):
    assert len(model.free_RVs) == len(joint.free_RVs)
    np.testing.assert_allclose(densities(model, names), densities(joint, names), rtol=1e-6)


@pytest.mark.parametrize(
    ("errors", "options", "again"),
    [
        ({}, {}, {}),
        ({}, TRUSTING, TRUSTING),
        ({"sd": None}, PLAIN, PLAIN),
        ({"nu": 4}, PLAIN, PLAIN),
        ({}, {"discrepancy": pmc.Discrepancy.kernels(3)}, {}),
        ({}, {"discrepancy": pmc.Discrepancy.process()}, {}),
        ({}, PLAIN | {"parameters": {"a": pm.Beta.dist(3, 2), "b": pm.Normal.dist(1, 0.4)}}, PLAIN),
        ({}, PLAIN | {"parameters": {"b": 1.2}, "constraint": lambda p: p["a"] < p["dose"] - 0.3}, PLAIN),
    ],
)
def test_on_the_same_runs_three_in_turn_are_one_of_all(rough, errors, options, again):
    model = pmc.calibration_model(rough, measured(FIRST, **errors), **options)
    for own in (NEXT, LAST):
        model = pmc.calibration_model(rough, measured(own, **errors), parameters=stored(model), **again)
    joint = pmc.calibration_model(rough, measured(LAST, NEXT, FIRST, **errors), **options)
    assert_same(model, joint)
    assert [own.name for own in model.potentials] == [own.name for own in joint.potentials]


def test_a_covariance_and_groups_with_fixed_noise_are_joined(rough):
    cov = 0.03**2 * (np.eye(6) + 0.5)
    old, new = measured(FIRST, sd=None, cov=cov, noise_group="old"), measured(LAST, noise_group="new")
    first = pmc.calibration_model(rough, old, **PLAIN, priors=pmc.Priors(noise_precision=0.5))
    whole = np.diag(np.full(15, 0.03**2))
    whole[:6, :6] = 2 * cov
    joint = pmc.calibration_model(rough, measured(FIRST, LAST, sd=None, cov=whole), **TRUSTING)
    assert_same(pmc.calibration_model(rough, new, parameters=stored(first), **TRUSTING), joint)


def test_with_further_runs_the_new_emulator_serves_both(rough):
    design = pmc.latin_hypercube(BOUNDS, 10, random_seed=1)
    more = rough.ensemble.join(pmc.run_ensemble(simulate, design, bounds=BOUNDS, index=X, progressbar=False))
    better = pmc.Emulator.fit(more, kernel="squared_exponential", n_components=2)
    first = stored(pmc.calibration_model(rough, measured(FIRST), **PLAIN))
    model = pmc.calibration_model(better, measured(NEXT), parameters=first, **PLAIN)
    assert_same(model, pmc.calibration_model(better, measured(FIRST, NEXT), **PLAIN))


def test_separate_runs_of_one_simulator_are_kept_apart_unless_it_is_biased(rough):
    design = pmc.latin_hypercube(BOUNDS, 25, random_seed=1)
    runs = pmc.run_ensemble(simulate, design, bounds=BOUNDS, index=X, progressbar=False)
    fresh, bias = (
        pmc.Emulator.fit(runs, kernel="squared_exponential", n_components=2),
        pmc.Discrepancy.constant(),
    )
    sound, biased = (
        stored(pmc.calibration_model(rough, measured(FIRST), discrepancy=own)) for own in (None, bias)
    )
    assert len(pmc.calibration_model(fresh, measured(NEXT), parameters=sound, **PLAIN).potentials) == 2
    joint = pmc.calibration_model(fresh, measured(FIRST, NEXT), discrepancy=bias)
    assert_same(pmc.calibration_model(fresh, measured(NEXT), parameters=biased), joint)


def test_a_fast_simulator_is_known_by_its_outputs():
    def model(*tables, function=simulate, **options):
        return pmc.calibration_model(function, measured(*tables), bounds=BOUNDS, index=X, **PLAIN, **options)

    first = stored(model(FIRST))
    assert_same(model(NEXT, parameters=first), model(FIRST, NEXT))
    changed = stored(model(NEXT, function=lambda theta: simulate(theta) + 0.01, parameters=first))
    assert len(read_fit(changed).calibration.observations) == len(NEXT)
    assert read_fit(changed).input_prior.joint.names == ["a", "b"]


def test_other_runs_add_their_likelihood_and_a_chain_finds_its_way_back(rough, second):
    """The middle calibration lacks b, and adds c."""
    prior = {"a": pm.Normal.dist(0.5, 0.3)}
    first = stored(pmc.calibration_model(rough, measured(FIRST), parameters=prior, **PLAIN))
    middle = pmc.calibration_model(second, OF_OTHER, parameters=first, **PLAIN)
    last = pmc.calibration_model(rough, measured(NEXT), parameters=stored(middle), **PLAIN)
    for model, tables in ((middle, [FIRST]), (last, [FIRST, NEXT])):
        with pm.Model() as joint:
            shared = {"a": pm.Normal("a", 0.5, 0.3)}
            pmc.calibration_model(rough, measured(*tables), parameters=shared, name="one", **PLAIN)
            pmc.calibration_model(second, OF_OTHER, parameters=shared, name="two", **PLAIN)
        assert_same(model, joint)
    assert {"a", "b", "calib_earlier::c"} < {own.name for own in last.free_RVs}


@pytest.mark.parametrize("today", [0.9, "default"])
def test_a_parameter_that_is_not_shared_keeps_its_earlier_value_there(rough, today):
    first = stored(pmc.calibration_model(rough, measured(FIRST), **PLAIN))
    given = {"a": first} | ({} if today == "default" else {"b": today})
    model = pmc.calibration_model(rough, measured(NEXT), parameters=given, **PLAIN)
    chained = pmc.calibration_model(rough, measured(LAST), parameters=stored(model), **PLAIN)
    for own, tables in ((model, [NEXT]), (chained, [NEXT, LAST])):
        labels = [*np.vstack(tables)[:, 2], *[0.0] * len(FIRST)]
        with pm.Model() as joint:
            new, old = (
                pm.Uniform("new b", 0.5, 2) if today == "default" else today,
                pm.Uniform("old b", 0.5, 2),
            )
            by_experiment = {"b": [new] * (len(set(labels)) - 1) + [old]}
            observations = measured(*tables, FIRST, experiment=labels)
            pmc.calibration_model(rough, observations, parameters=by_experiment, **PLAIN)
        assert_same(own, joint, {"calib_earlier::b": "old b", "new b": "b"})


def test_observations_that_come_again_count_once_or_are_refused(rough, second):
    first = stored(pmc.calibration_model(rough, measured(FIRST), **PLAIN))
    for tables, whole in (([FIRST], [FIRST]), ([NEXT, FIRST[2:]], [FIRST, NEXT])):
        with pytest.warns(UserWarning, match="already seen .* Each counts once"):
            model = pmc.calibration_model(rough, measured(*tables), parameters=first, **PLAIN)
        assert_same(model, pmc.calibration_model(rough, measured(*whole), **PLAIN))
    with pytest.raises(ValueError, match="already seen 6 of these"):
        pmc.calibration_model(
            second, pmc.Observations(FIRST[:, 0], index=FIRST[:, 1], sd=0.03), parameters=first
        )
    named = pmc.calibration_model(rough, measured(FIRST, experiment="again"), parameters=first, **PLAIN)
    assert read_fit(stored(named)).calibration.aligned.experiment_labels == ("again", "0")


def test_observations_that_come_again_in_single_precision_count_once(rough):
    first = stored(pmc.calibration_model(rough, measured(FIRST), **PLAIN))
    with pytest.warns(UserWarning, match="already seen 6 .* Each counts once"):
        pmc.calibration_model(rough, measured(FIRST.astype(np.float32)), parameters=first, **PLAIN)


def test_the_earlier_bounds_stay_the_prior():
    narrow, options = BOUNDS | {"a": (0.5, 0.75)}, {"index": X, **PLAIN}
    first = stored(pmc.calibration_model(simulate, measured(FIRST), bounds=narrow, **options))
    model = pmc.calibration_model(simulate, measured(NEXT), bounds=BOUNDS, parameters=first, **options)
    draws = pm.draw(model["a"], 200, random_seed=0, mode="FAST_COMPILE")
    np.testing.assert_allclose([draws.min(), draws.max()], narrow["a"], atol=0.02)


def test_inputs_that_were_one_variable_do_not_come_apart(rough):
    with pm.Model() as model:
        both = pm.Uniform("both", 0.5, 1)
        pmc.calibration_model(rough, measured(FIRST), parameters={"a": both, "b": both}, **PLAIN)
    with pytest.raises(ValueError, match="'a', 'b' were one variable"):
        pmc.calibration_model(rough, measured(NEXT), parameters=stored(model), **PLAIN)


def test_only_the_same_shapes_of_a_discrepancy_are_pooled(rough):
    ramp, steeper, wave = (pmc.Discrepancy.from_basis(own[:, None]) for own in (X, 3 * X, np.cos(9 * X)))
    first = stored(pmc.calibration_model(rough, measured(FIRST), discrepancy=ramp))
    model = pmc.calibration_model(rough, measured(NEXT), parameters=first, discrepancy=steeper)
    assert_same(model, pmc.calibration_model(rough, measured(FIRST, NEXT), discrepancy=ramp))
    with pytest.raises(ValueError, match="differ in discrepancy="):
        pmc.calibration_model(rough, measured(NEXT), parameters=first, discrepancy=wave)


def test_errors_that_cannot_be_pooled_are_refused_only_if_the_emulator_matters(rough):
    first = stored(pmc.calibration_model(rough, measured(FIRST), **TRUSTING))
    with pytest.raises(ValueError, match=r"share the emulator's error.* differ in priors="):
        pmc.calibration_model(rough, measured(NEXT), parameters=first, **PLAIN)
    model = pmc.calibration_model(rough, measured(NEXT, sd=5.0), parameters=first, **PLAIN)
    assert "calib_earlier::calib_likelihood" in model.named_vars
    biased = stored(pmc.calibration_model(rough, measured(FIRST), discrepancy=pmc.Discrepancy.constant()))
    with pytest.raises(ValueError, match=r"share the simulator's bias.* differ in nu"):
        pmc.calibration_model(rough, measured(NEXT, sd=5.0, nu=4), parameters=biased)


@pytest.mark.parametrize("extra", ["term", "parent", "transform", "held"])
def test_a_model_that_a_result_does_not_describe_is_never_rebuilt(rough, second, extra):
    with pm.Model() as model:
        centre = pm.Normal("centre", 0.5, 0.1) if extra == "parent" else 0.5
        narrow = {"transform": pm.distributions.transforms.Interval(0.4, 0.8)} if extra == "transform" else {}
        share = pm.Normal("share" if extra == "held" else "a", centre, 0.3, **narrow)
        pmc.calibration_model(rough, measured(FIRST), parameters={"a": share}, **PLAIN)
        if extra == "term":
            pm.Potential("expert", -(share**2))
    first = stored(pm.do(model, {"share": model["b"] / 2}) if extra == "held" else model)
    later = stored(pmc.calibration_model(second, OF_OTHER, parameters=first, **PLAIN))
    assert read_fit(later).input_prior.joint.names == ["a"]
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        pmc.calibration_model(rough, measured(NEXT), parameters=first, **PLAIN)


@pytest.mark.parametrize("route", ["pooled", "apart", "term"])
def test_the_whole_workflow_from_a_saved_result(rough, second, route, tmp_path):
    def sampled(model, draws=150, **options):
        with warnings.catch_warnings(action="ignore"):
            pmc.sample(model, draws=draws, tune=60, **QUIET, **options).to_netcdf(tmp_path / "result.nc")
        return xr.load_datatree(tmp_path / "result.nc")

    first = sampled(pmc.calibration_model(rough, measured(FIRST), **PLAIN))
    arguments = (second, OF_OTHER) if route == "term" else (rough, measured(NEXT))
    parameters = {"a": first, "b": 1.0} if route == "apart" else first
    short, result = (
        sampled(pmc.calibration_model(*arguments, parameters=parameters), draws, checkpoint=tmp_path / "run")
        for draws in (20, 150)
    )
    np.testing.assert_array_equal(result["posterior"]["a"][:, :20], short["posterior"]["a"])
    assert "6 observations" in result.attrs["prior_from_earlier_result"]
    names = {"pooled": ["a", "b"], "apart": ["a"], "term": ["a", "c"]}[route]
    assert pmc.check(result).parameters["parameter"].values.tolist() == names
    assert pmc.predict(result).sizes["output"] == (9 if route == "term" else 19)
    assert pmc.plots.prediction(result, figure=Figure())[0, 0].has_data()
    assert pmc.plots.corner([result, first], parameters=["a"], figure=Figure()).shape == (1, 1)
    if route == "term":
        assert pmc.check(result, name="calib_earlier").parameters["parameter"].values.tolist() == ["a", "b"]
    if route == "apart":  # At the earlier experiment's controls too, a prediction has today's b.
        fit = read_fit(result)
        rows = among_experiments(fit, fit.calibration.aligned.unit_controls[-1:])[0]
        np.testing.assert_allclose(fit.unit_points[..., rows, 2], 1 / 3)
        assert np.ptp(fit.unit_points[..., -1, 2]) > 0
