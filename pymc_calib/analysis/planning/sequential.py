"""Calibration that chooses its own runs: run, fit and propose, up to a budget."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.analysis.check.calibration import check
from pymc_calib.analysis.planning.first_runs import first_design
from pymc_calib.analysis.planning.run_choice import best_fitting_point, next_runs
from pymc_calib.data.aliases import Bounds, Table
from pymc_calib.data.alignment import align
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import find_distinct_names
from pymc_calib.data.observations import Observations
from pymc_calib.data.options import checked_count, checked_flag
from pymc_calib.data.readers.design import input_space, read_design
from pymc_calib.forward.gp_recipe import MOST_COMPONENTS
from pymc_calib.gp.basis import FilledOutputs, principal_components
from pymc_calib.models.builders import calibration_model
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.sampling.arguments import check_arguments, seed_from
from pymc_calib.sampling.sample import sample
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.runner import run_ensemble
from pymc_calib.storage.folders import claim_folder, write_atomically
from pymc_calib.storage.records import pack, unpack

_ROUNDS = 5  # Each costs a fit.
_FEWEST_FIRST_RUNS = 4
_RUNS_PER_BEST_FIT, _SAME_POINT = 4, 1e-3  # The other runs must keep exploring.
_MOST_EMULATOR_SHARE = 0.25  # It then widens the posterior by about 15%.
# Choosing runs needs only a rough posterior.
_INTERIM: dict[str, Any] = {"draws": 150, "tune": 100, "checkpoint": None}
# The χ² that the components left out may add; and the error, over the runs' spread, to assume if none is stated.
_NEGLIGIBLE_MISFIT, _UNSTATED_ERROR = 0.05, 0.01
_FILE = "design.npz"
_QUANTILES = (0.05, 0.5, 0.95)


def calibrate_sequentially(
    simulator: AnySimulator,
    observations: Observations,
    *,
    bounds: Bounds,
    n_runs: int,
    design: Table | None = None,
    batch_size: int | None = None,
    index: Table | None = None,
    run_options: Mapping[str, object] | None = None,
    model_options: Mapping[str, object] | None = None,
    sample_options: Mapping[str, object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    same_simulator: bool = False,
    executor: Executor | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Run a first design, and then add batches of runs where the posterior lies, until the budget is spent.

    One run of a batch goes where the emulator's mean fits best, and :func:`next_runs` places the others.

    Parameters
    ----------
    simulator, bounds, index, same_simulator, executor
        As in :func:`run_ensemble`. The bounds cover the controls too.
    observations
        The measurements.
    n_runs
        The budget: the rows of the whole design, with the first ones and any that fail.
    design
        The first runs. By default a Latin hypercube of a third of the budget, which keeps to the ``constraint`` in
        ``model_options``, and to whole numbers where a prior there has only those.
    batch_size
        The runs of each later round. By default a fifth of the rest.
    run_options, model_options, sample_options
        Further arguments of :func:`run_ensemble`, :func:`calibration_model` and :func:`sample`. By default
        ``n_components`` is as many as leave out nothing that the observations could see. The fits before the last
        are short ones, at the hyperparameters' mode unless ``hyperparameters`` is "sampled".
    checkpoint
        A folder for the design and the runs. The same call goes on from them, and a larger ``n_runs`` adds rounds.
    random_seed
        Fixes the design, the runs and the draws. The default is the checkpoint's.
    progressbar
        Whether to show progress on stderr.

    Returns
    -------
    xarray.DataTree
        The result of sampling the model of all the runs, which are ``Emulator(idata).ensemble``. Its group
        ``rounds`` has ``n_runs`` (round,) and each numeric parameter's ``quantiles`` (round, quantile, input), to
        show whether the posterior has settled.

    Raises
    ------
    TypeError
        If ``observations`` are no :class:`Observations`.
    ValueError
        If the checkpoint is damaged, or began with another design or seed.

    Notes
    -----
    An error or Ctrl-C is raised with the latest ensemble as its attribute ``ensemble``.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> idata = pmc.calibrate_sequentially(
    ...     lambda theta: theta**2,
    ...     pmc.Observations([0.25], sd=0.05),
    ...     bounds={"a": (0, 1)},
    ...     n_runs=8,
    ...     batch_size=4,
    ...     model_options={"hyperparameters": "mode"},
    ...     sample_options={"draws": 100, "tune": 100, "chains": 2, "cores": 1},
    ...     random_seed=0,
    ...     progressbar=False,
    ... )
    >>> idata["rounds"]["n_runs"].values
    array([4, 8])
    """
    n_runs = checked_count("n_runs", n_runs, least=2)
    batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
    if not isinstance(observations, Observations):
        raise TypeError(f"Expected Observations after the simulator, not a {type(observations).__name__}.")
    set_here: dict[str, Any] = {
        "bounds": bounds,
        "index": index,
        "executor": executor,
        "progressbar": progressbar,
    }
    running = _checked_options(run_options, "run_options", run_ensemble, [*set_here, "checkpoint"])
    running["same_simulator"] |= checked_flag("same_simulator", same_simulator)
    modelling = _checked_options(model_options, "model_options", calibration_model, [])
    sampling = _checked_options(sample_options, "sample_options", sample, ["progressbar"])
    check_arguments(
        **{key: sampling[key] for key in ("draws", "tune", "chains", "cores", "max_calls", "executor")}
    )
    with _folder(checkpoint) as folder:
        plan = Plan.load(folder, random_seed) or _first_plan(
            design, bounds, n_runs, running, modelling, random_seed
        )
        find_distinct_names(observations.controls.columns, plan.space.names, "input in controls")
        plan.check(None if design is None else read_design(design, bounds, running["categorical"]), n_runs)
        batch_size = batch_size or -(-(n_runs - plan.sizes[0]) // _ROUNDS)
        if design is None:  # A hypercube fills its box, however the later runs crowd.
            modelling["constraint"] = modelling["constraint"] or (lambda _: True)
        run = partial(run_ensemble, simulator, **running | set_here, checkpoint=folder / "runs")
        fit = partial(_fit, observations, modelling, sampling | {"progressbar": progressbar})
        return _loop(plan, folder, n_runs, batch_size, run, fit)


@dataclass
class Plan:
    """``sizes`` counts the rows by the end of each round, and ``summaries`` has each finished round's quantiles.

    ``start`` is the parameters' variables at the best draw of the latest of those.
    """

    seed: int
    space: InputSpace
    values: np.ndarray
    sizes: list[int]
    summaries: list[dict[str, np.ndarray]]
    start: dict[str, np.ndarray]

    @classmethod
    def load(cls, folder: Path, random_seed: Any) -> Self | None:
        if not (path := folder / _FILE).exists():
            return None
        try:
            record = unpack(path.read_bytes())
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged. Copy the folder again, or use a new one.") from error
        if random_seed is not None and seed_from(random_seed) != record["seed"]:
            raise ValueError(
                f"{folder} was made with another random_seed. Leave that out, or use a new folder."
            )
        space = InputSpace.from_record(record["space"])
        return cls(record["seed"], space, *(record[key] for key in ("values", "sizes", "summaries", "start")))

    def save(self, folder: Path) -> None:
        design = {
            "seed": self.seed,
            "space": self.space.to_record(),
            "values": self.values,
            "sizes": self.sizes,
        }
        write_atomically(folder / _FILE, pack(design | {"summaries": self.summaries, "start": self.start}))

    @property
    def design(self) -> pd.DataFrame:
        return self.space.from_values(self.values)

    def check(self, first: pd.DataFrame | None, n_runs: int) -> None:
        if first is not None and not np.array_equal(
            self.space.to_values(first), self.values[: self.sizes[0]]
        ):
            raise ValueError(
                "The checkpoint began with another design. Leave design out, or use a new folder."
            )
        if n_runs < len(self.values):
            raise ValueError(
                f"n_runs is {n_runs}, but the design has {len(self.values)} rows already. Raise n_runs."
            )

    def extend(self, batch: pd.DataFrame, idata: xr.DataTree) -> None:
        """Add the runs that ``idata`` led to."""
        fit = read_fit(idata)
        best = np.unravel_index(idata["sample_stats"]["lp"].to_numpy().argmax(), fit.shape)
        names = [fit.emulated_sources[name] for name in fit.sampled_names]
        self.start = {name: np.array(fit.values(name)[best]) for name in names}
        self.values = np.vstack([self.values, self.space.to_values(batch)])
        self.sizes.append(len(self.values))
        self.summaries.append(_summary(fit))

    def rounds(self, last: Fit) -> xr.Dataset:
        summaries = [*self.summaries, _summary(last)]
        names = list(summaries[-1])
        quantiles = np.reshape(
            [[own[name] for name in names] for own in summaries], (len(summaries), -1, len(_QUANTILES))
        )
        return xr.Dataset(
            {"n_runs": ("round", self.sizes), "quantiles": (("round", "quantile", "input"), quantiles.mT)},
            {"round": np.arange(len(summaries)), "quantile": list(_QUANTILES), "input": names},
        )


def _loop(plan: Plan, folder: Path, n_runs: int, batch_size: int, run: partial, fit: Callable) -> xr.DataTree:
    ensemble: Any = None
    failed = pd.Index([])
    try:
        while True:
            plan.save(folder)
            design = plan.design
            earlier, ensemble = ensemble, run(design.drop(failed), random_seed=plan.seed)
            if len(failed):
                ensemble = ensemble._with(
                    _failures=earlier._failures.of_rows(failed).joined(ensemble._failures)
                )
            if ensemble.interrupted:
                raise KeyboardInterrupt
            # A row with no stored run is left out from now on, or each round would wait for it to fail again.
            counts = ensemble.failures.index.value_counts()
            failed = failed.union(counts.index[counts == run.keywords["replicates"]])
            rng = np.random.default_rng([plan.seed, len(design)])
            idata = fit(ensemble, plan.start, rng, is_last=len(design) == n_runs)
            if len(design) == n_runs:
                idata["rounds"] = plan.rounds(read_fit(idata))
                _warn_if_unfinished(idata)
                return idata
            plan.extend(_next_batch(idata, design, failed, min(batch_size, n_runs - len(design)), rng), idata)
    except BaseException as error:
        if ensemble is not None and getattr(error, "ensemble", None) is None:
            vars(error)["ensemble"] = ensemble
            error.add_note("The latest ensemble is this exception's attribute `ensemble`.")
        raise


def _next_batch(
    idata: xr.DataTree, design: pd.DataFrame, failed: pd.Index, count: int, rng: np.random.Generator
) -> pd.DataFrame:
    fit = read_fit(idata)
    space, best = fit.forward.inputs, best_fitting_point(fit, rng)
    is_due = (len(design) + count) // _RUNS_PER_BEST_FIT > len(design) // _RUNS_PER_BEST_FIT
    if not is_due or np.abs(space.to_unit(design.dropna()) - best).max(axis=1).min() < _SAME_POINT:
        return next_runs(idata, count, pending=design.loc[failed], random_seed=rng)
    first = space.from_values(fit.input_prior.values(best[None]))
    if count == 1:
        return first
    pending = pd.concat([first, design.loc[failed]]) if len(failed) else first
    return pd.concat(
        [first, next_runs(idata, count - 1, pending=pending, random_seed=rng)], ignore_index=True
    )


def _warn_if_unfinished(idata: xr.DataTree) -> None:
    if (share := float(check(idata).variance_share.sel(source="emulator"))) > _MOST_EMULATOR_SHARE:
        warn(
            f"The budget is spent, but the emulator still adds {share:.0%} of the observations' variance. The "
            "posterior is wider than the simulator's own, and may move with more runs. Raise n_runs; with a "
            "`checkpoint`, that adds rounds to these."
        )


def _fit(
    observations: Observations,
    modelling: dict,
    sampling: dict,
    ensemble: Ensemble,
    start: dict,
    rng: np.random.Generator,
    *,
    is_last: bool,
) -> xr.DataTree:
    if modelling["n_components"] is None and modelling["basis"] is None and ensemble.sd is None:
        modelling = modelling | {"n_components": _n_visible_components(ensemble, observations)}

    def draw(modelling: dict, sampling: dict) -> xr.DataTree:
        model = calibration_model(ensemble, observations, **modelling)
        # The runs make the peak ever narrower, and so harder to find afresh.
        known = {variable.name: start[variable.name] for variable in model.free_RVs if variable.name in start}
        sampling = sampling | {"initvals": sampling["initvals"] or known}
        return sample(model, **sampling, random_seed=rng)

    if is_last:
        return draw(modelling, sampling)
    if modelling["hyperparameters"] == "auto":
        modelling = modelling | {"hyperparameters": "mode"}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        idata = draw(modelling, sampling | _INTERIM)
    if idata["posterior"].sizes["draw"] < _INTERIM["draws"]:
        raise KeyboardInterrupt
    return idata


def _n_visible_components(ensemble: Ensemble, observations: Observations) -> int | None:
    """Count the components that stand out from the observations' errors.

    The usual default drops those that cannot be predicted over the whole design. Here they can be, where it matters,
    while the variance of a dropped one stays however many runs are added.
    """
    vectors = principal_components(FilledOutputs(ensemble.standardised, None).values)
    if not vectors.size:
        return None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The model gives them.
        aligned = align(observations, ensemble.inputs, ensemble.output_space)
    seen = aligned.interpolation @ (ensemble.scale[:, None] * vectors)
    seen /= aligned.space.scale[:, None]
    sd = aligned.sd if aligned.cov is None else np.sqrt(aligned.cov.diagonal())
    misfits = ((seen.T / (_UNSTATED_ERROR if sd is None else sd)) ** 2).sum(axis=1)
    count = int((np.cumsum(misfits[::-1]) > _NEGLIGIBLE_MISFIT).sum())
    # The components left out also stand for the shapes that no run has shown yet, so few runs must spare some.
    return max(1, min(count, MOST_COMPONENTS, 2 * ensemble.n_runs // 3))


def _checked_options(
    given: Mapping[str, Any] | None, what: str, function: Callable, set_here: list[str]
) -> dict:
    """Return the function's options, so that a mistake in them is found before any run is made."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in [*set_here, "random_seed"]
    }
    if unknown := [name for name in given or {} if name not in defaults]:
        raise ValueError(f"{what} cannot hold {listed(unknown)}. Use any of {listed(defaults, most=20)}.")
    return defaults | dict(given or {})


@contextmanager
def _folder(checkpoint: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Each round runs the whole design, so its runs are stored even without a checkpoint."""
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) if checkpoint is None else checkpoint
        yield stack.enter_context(claim_folder(path, "sequential design"))


def _first_plan(
    design: Any, bounds: Any, n_runs: int, running: dict, modelling: dict, random_seed: Any
) -> Plan:
    seed = seed_from(random_seed)
    if design is None:
        if running["categorical"]:
            raise ValueError(
                "With categorical inputs, give the first runs as design=, with every category in them."
            )
        count = min(max(n_runs // 3, _FEWEST_FIRST_RUNS), n_runs)
        design = first_design(bounds, count, running["log_inputs"], modelling, seed)
    table = read_design(design, bounds, running["categorical"])
    space = input_space(table.dropna(), bounds, running["log_inputs"])
    return Plan(seed, space, space.to_values(table), [len(table)], [], {})


def _summary(fit: Fit) -> dict[str, np.ndarray]:
    bounds = fit.forward.inputs.bounds
    return {
        name: np.quantile(values, _QUANTILES) for name, values in fit.parameters.items() if name in bounds
    }
