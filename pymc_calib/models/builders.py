"""The emulator and calibration models, as PyMC graphs."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_calib.data.aliases import Bounds, LogOutputs, Names, Table, Values
from pymc_calib.data.alignment import align
from pymc_calib.data.constraints import ConstraintFunction
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.observations import Observations
from pymc_calib.forward.draws import Draws
from pymc_calib.forward.gp_recipe import Neighbours
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.assembly import MOST_SAVED_DRAWS, add_earlier_terms, add_variables
from pymc_calib.models.direct.builder import Description, add_simulator, emulator_priors
from pymc_calib.models.discrepancy import Discrepancy, read_discrepancy
from pymc_calib.models.earlier import Simulation, plan_for
from pymc_calib.models.earlier_overlap import outputs_if_same
from pymc_calib.models.error_form import starting_form
from pymc_calib.models.fit import Fit, FittedEmulator, read_fit, stored_names
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors
from pymc_calib.models.region import Region
from pymc_calib.models.screens import refuse_if_needed, refuse_lone_run, refuse_survivors, screened
from pymc_calib.models.sizes import check_observations
from pymc_calib.models.training import MOST_RUNS_SAMPLED, checked_priors, train
from pymc_calib.simulators.batches import AnySimulator

type Treatment = Literal["auto", "sampled", "mode"]


def emulator_model(
    ensemble: Ensemble,
    *,
    n_components: int | None = None,
    priors: Priors | None = None,
    name: str | None = None,
    kernel: str = "auto",
    mean: str = "constant",
    basis: Table | None = None,
    hyperparameters: Treatment = "auto",
    neighbours: Neighbours = "auto",
) -> pm.Model:
    """Return a model of the simulator's runs: a Gaussian process for each of their principal components.

    Inside ``with pm.Model():`` it is added to that model. Sample it, and pass the result to :class:`Emulator`.

    Parameters
    ----------
    ensemble
        The simulator's runs.
    n_components
        By default as many as the emulator can predict and as lower its error, up to 20.
    priors
        Those of the hyperparameters.
    name
        A prefix for the variables and dimensions, so that several ensembles fit in one model.
    kernel : {"auto", "squared_exponential", "matern52", "matern32"}
        "auto" chooses among kernels, warps of the inputs, and logarithms and scales of the outputs, by
        cross-validation. Naming a kernel, or a prior of the emulator's, gives one plain process for each component.
        The later kernels suit rougher simulators.
    mean : {"constant", "linear"}
        Whether each process has a linear trend in the inputs, whose coefficients are integrated out.
    basis
        Vectors to use in place of the principal components: a row for each output, in the outputs' units,
        and a column for each vector. They are made orthogonal, in their order.
    hyperparameters : {"auto", "sampled", "mode"}
        Whether they are sampled, or held at their mode given the runs. "auto" samples up to 300 runs. With
        ``kernel="auto"``, what is sampled is the best single process for each component, with its transforms fixed.
    neighbours : "auto", None or int
        Predict from this many nearest runs (the Vecchia approximation), with the hyperparameters at their
        mode. None is exact. Above 2,000 runs, unless the hyperparameters are "sampled", "auto" is a smooth
        regression on some of them, or 150 where that predicts better.

    Raises
    ------
    TypeError
        If ``ensemble`` is no :class:`Ensemble`, or ``priors`` no :class:`Priors`.
    ValueError
        If an option is unknown or contradicts another, the runs support fewer components, or the name is taken.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> model = pmc.emulator_model(runs, n_components=2)
    >>> model["calib_weight_precision"].type.shape
    (2,)
    """
    priors = checked_priors(priors)
    ensemble = _screened(ensemble, priors, hyperparameters, neighbours)
    options = {"kernel": kernel, "mean": mean, "basis": basis, "neighbours": neighbours}
    draws, is_sampled = _train(
        ensemble, priors, hyperparameters, n_components=n_components, is_alone=True, **options
    )
    with _enclosing(name) as model:
        add_variables(model, draws, priors, is_sampled=is_sampled, units=ensemble._units)
    return model if name is None else model.parent


def calibration_model(
    ensemble: Ensemble | xr.DataTree | FittedEmulator | AnySimulator,
    observations: Observations,
    *,
    bounds: Bounds | None = None,
    index: Table | None = None,
    log_inputs: Names = (),
    log_outputs: LogOutputs = False,
    units: Mapping[str, str] | None = None,
    n_components: int | None = None,
    discrepancy: Discrepancy | Literal["auto"] | None = "auto",
    priors: Priors | None = None,
    parameters: Mapping[str, Values | Variable | xr.DataTree] | xr.DataTree | None = None,
    constraint: ConstraintFunction | None = None,
    name: str | None = None,
    kernel: str = "auto",
    mean: str = "constant",
    basis: Table | None = None,
    hyperparameters: Treatment = "auto",
    neighbours: Neighbours = "auto",
) -> pm.Model:
    """Return Kennedy and O'Hagan's (2001) model of runs and observations, on the bases of Higdon et al. (2008).

    Inside ``with pm.Model():`` it is added to that model. Each input that is not a control becomes a variable
    under its own name, in its own units. The options that are not listed are those of :func:`emulator_model`.

    Parameters
    ----------
    ensemble : Ensemble, Emulator, DataTree, Simulator, Program or function
        The simulator's runs; or a fitted emulator or its saved result, which is used with no refit. The
        emulator's options and the priors of its hyperparameters then have no part. Or a fast simulator itself, which
        is called inside the sampler, as :func:`run_ensemble` would call it. Building then takes some hundreds of calls
        for each experiment, and the emulator's options are refused.
    observations
        The measurements.
    bounds
        For a simulator: maps each input, the controls too, to ``(lower, upper)`` or to a list of text labels, in the
        order in which a function takes them.
    index
        For a simulator: where its outputs lie. By default they lie at their own labels, or at the observed entries.
    log_inputs, log_outputs, units
        For a simulator: as in :class:`Ensemble`.
    hyperparameters : {"auto", "sampled", "mode"}
        By default the emulator is chosen and fixed before sampling, from the runs alone. With a named ``kernel``,
        or a prior of the emulator's, "auto" samples up to 300 runs.
    discrepancy
        A systematic difference between simulator and reality. "auto" adds :meth:`Discrepancy.process` if the data
        ask for it, and under :meth:`Priors.gpmsa` nothing. None adds none.
    parameters
        For any input: a fixed value, a distribution such as ``pm.Normal.dist(0, 1)``, or a variable or
        expression of the enclosing model, with one value or one for each experiment. Priors are cut to the
        bounds. The other inputs are uniform on their bounds, or in the logarithm if they are ``log_inputs``.
        An earlier result, in place of the dict or as some of its values, is the joint prior of the parameters that
        it shares by name. The posterior is that of both sets of observations. If the simulator is the same, the
        earlier observations join the new ones, and the result holds both.
    constraint
        A function from a mapping of the inputs' names to their values, to true or false, such as
        ``lambda p: p["a"] + p["b"] < 1``. The prior is zero where it is false in any experiment. Write it with
        operators and NumPy's elementwise functions. Where the runs plainly fill only part of their bounds, the prior
        also keeps to that part, unless the constraint is ``lambda p: True``.

    Raises
    ------
    TypeError
        If ``ensemble`` is none of these, or is a stochastic simulator.
    SimulatorError
        If a simulator raises an exception that is not among its ``failures``, or works nowhere.
    ValueError
        As :func:`emulator_model`; and if the observations lie off the grid, a control or parameter is unknown, or
        an option would change a fitted emulator or does not suit the first argument.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> model = pmc.calibration_model(runs, observations)
    >>> idata = pmc.sample(model, draws=100, tune=100, chains=2, cores=1, random_seed=0, progressbar=False)
    >>> [round(float(idata["posterior"][name].mean()), 1) for name in ("a", "b")]
    [0.4, 0.5]

    The same with no emulator:

    >>> bounds = {"a": (0, 1), "b": (0, 1)}
    >>> model = pmc.calibration_model(lambda theta: theta[0] * 2 * x + theta[1], observations, bounds=bounds)
    >>> [variable.name for variable in model.free_RVs]
    ['a', 'b', 'calib_noise_precision']
    """
    priors = checked_priors(priors)
    options = {"kernel": kernel, "mean": mean, "basis": basis, "neighbours": neighbours}
    description = Description(bounds, index, log_inputs, log_outputs, units)
    check_observations(observations, is_emulated=not callable(ensemble) or hasattr(ensemble, "_fit"))
    if callable(ensemble) and not hasattr(ensemble, "_fit"):
        if named := _named(
            n_components=n_components, hyperparameters=hyperparameters, **options
        ) + emulator_priors(priors):
            raise ValueError(
                f"{listed(named)} is for an emulator, but this simulator is called itself. Leave that out, or pass an "
                "Ensemble from run_ensemble."
            )
        with _enclosing(name) as model:
            plan = add_simulator(
                model, ensemble, description, observations, discrepancy, priors, parameters, constraint
            )
            add_earlier_terms(model, plan)
        return model if name is None else model.parent
    if named := _named(**vars(description)):
        raise ValueError(f"{listed(named)} is for a simulator. Runs have their own: give it to Ensemble.")
    saved = None if isinstance(ensemble, Ensemble) else _saved_fit(ensemble, name)
    runs = (
        _screened(ensemble, priors, hyperparameters, neighbours, observations)
        if saved is None
        else saved.forward.all_runs
    )
    finest = runs._levels()[-1]
    inputs, outputs = finest.inputs, finest.output_space
    # These come first, so that a mistake in them is reported before the emulator is trained.
    aligned, known = align(observations, inputs, outputs), runs._units if saved is None else saved.units
    new = Simulation(inputs, known, partial(outputs_if_same, finest), is_emulated=True)
    plan = plan_for(parameters, observations, discrepancy, priors, new, name)
    discrepancy, priors, parameters = plan.discrepancy, plan.priors, plan.batches.first.given
    if plan.observations is not observations:
        observations, aligned = plan.observations, align(plan.observations, inputs, outputs)
    refuse_if_needed(ensemble._levels()[-1] if isinstance(ensemble, Ensemble) else finest, finest, aligned)
    refuse_survivors(finest, aligned)
    region = Region.of(runs, constraint, plan.batches.first.stated, is_published=priors.is_published)
    bias, has_process = read_discrepancy(discrepancy, aligned, outputs, is_published=priors.is_published)
    n_free = (
        len(inputs.names)
        - len(aligned.control_names)
        - len(parameters if isinstance(parameters, Sized) else ())
    )
    form = starting_form(aligned, priors, n_free, has_process=bool(has_process))
    if saved is None:
        draws, is_sampled = _train(runs, priors, hyperparameters, n_components=n_components, **options)
    else:
        draws, is_sampled = (
            _reuse(saved, n_components=n_components, hyperparameters=hyperparameters, **options),
            False,
        )
        draws = Draws(copy(draws.forward), draws.table)
        draws.forward.interpolates_smoothly = priors.smooth_interpolation
    if not priors.is_published:
        refuse_lone_run(draws.forward, aligned)
    observed = ObservationModel(draws.forward, observations, aligned, bias, priors.discarded_components, form)
    observed.check()
    with _enclosing(name) as model:
        add_variables(
            model,
            draws,
            priors,
            observed,
            plan.batches,
            region,
            is_sampled=is_sampled,
            may_add_process=has_process is None,
            units=known,
        )
        add_earlier_terms(model, plan)
    return model if name is None else model.parent


def _named(**options: Any) -> list[str]:
    """Name the options of ``calibration_model`` that were set."""
    defaults = calibration_model.__kwdefaults__ or {}
    return [
        name
        for name, own in options.items()
        if type(own) is not type(defaults[name]) or own != defaults[name]
    ]


def _screened(
    ensemble: object,
    priors: Priors,
    hyperparameters: Treatment,
    neighbours: Neighbours,
    observations: Observations | None = None,
) -> Ensemble:
    is_exact = neighbours is None or hyperparameters == "sampled"
    return screened(ensemble, observations, is_published=priors.is_published, is_exact=is_exact)


def _train(
    ensemble: Ensemble, priors: Priors, hyperparameters: Treatment, **options: Any
) -> tuple[Draws, bool]:
    forward, is_sampled = train(ensemble, priors, hyperparameters, **options)
    if (
        hyperparameters == "auto"
        and not is_sampled
        and forward.hyper.size
        and ensemble.n_runs > MOST_RUNS_SAMPLED
    ):
        count = forward.options.get("neighbours")
        nearest = f", and it predicts from the {count} nearest runs" if isinstance(count, int) else ""
        warn(
            f"With {ensemble.n_runs:,} runs, the emulator's hyperparameters are held at their mode given the runs "
            f"alone (modular calibration){nearest}. "
            "For the full posterior, which is far slower, pass hyperparameters='sampled'. "
            "hyperparameters='mode' silences this."
        )
    return Draws.of(forward), is_sampled


def _saved_fit(source: Any, name: str | None) -> Fit:
    if not isinstance(source, xr.DataTree) and not hasattr(source, "_fit"):
        raise TypeError(
            f"Expected an Ensemble, an Emulator, a saved result or a simulator, not a {type(source).__name__}. Wrap "
            "runs in Ensemble(design, outputs)."
        )
    # The name is that of the new model, and picks among saved ensembles only if there is a choice.
    saved = read_fit(
        source, name if isinstance(source, xr.DataTree) and len(stored_names(source)) > 1 else None
    )
    if saved.simulated:
        raise ValueError(
            "This result's calibration calls the simulator itself, so it holds no emulator to use again. Pass the "
            "simulator in its place, with bounds=."
        )
    return saved


def _reuse(saved: Fit, **options: Any) -> Draws:
    defaults = calibration_model.__kwdefaults__ or {}
    held = saved.forward.options | {"hyperparameters": "mode" if saved.has_one_hyper else "sampled"}
    if given := [
        name
        for name, value in options.items()
        if np.ndim(value) or value not in (defaults[name], held.get(name, defaults[name]))
    ]:
        raise ValueError(
            f"{listed(given)} cannot be changed in a fitted emulator. Leave it out, or pass the Ensemble."
        )
    return saved.draws.thinned(MOST_SAVED_DRAWS)


@contextmanager
def _enclosing(name: str | None) -> Iterator[pm.Model]:
    parent = pm.Model.get_context(error_if_none=False) or pm.Model()
    with parent, parent if name is None else pm.Model(name=name) as model, one_blas_thread():
        if model.name_for("calib_record") in model.root.named_vars:
            raise ValueError(
                "The model already holds an ensemble under this name. Give each one its own name=."
            )
        yield model
