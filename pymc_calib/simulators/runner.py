"""Running a design, to get an ensemble."""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from numbers import Real

import numpy as np
import pandas as pd

from pymc_calib.data.aliases import Bounds, LogOutputs, Names, Scale, Table
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.failures import Failures
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import counted, listed, warn
from pymc_calib.data.options import checked_flag
from pymc_calib.data.readers.design import read_design
from pymc_calib.data.units import Units, checked_units
from pymc_calib.simulators.batches import AnySimulator, Batch
from pymc_calib.simulators.outputs import Layout
from pymc_calib.simulators.templates import NEGLIGIBLE_SHARE


def run_ensemble(
    simulator: AnySimulator,
    design: Table,
    *,
    bounds: Bounds | None = None,
    index: Table | None = None,
    replicates: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    same_simulator: bool = False,
    executor: Executor | None = None,
    timeout: float | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    scale: Scale | None = None,
    categorical: Names = (),
    log_inputs: Names = (),
    log_outputs: LogOutputs = False,
    keep_incomplete: bool = True,
    fidelity: float | None = None,
    units: Mapping[str, str] | None = None,
) -> Ensemble:
    """Run a simulator at each row of a design.

    A run that raises, crashes, hangs, returns NaN or is cut short is left out, and reported with its inputs in
    one warning. Ctrl-C returns the runs so far.

    Parameters
    ----------
    simulator
        A function ``fn(theta)``, a :class:`Program` or a :class:`Simulator`. A function gets the design's
        columns in their order, and a program by name. An array of several dimensions is flattened. A Series,
        DataArray, dict or ``(grid, values)`` pair is placed by its labels, as in :class:`Ensemble`.
    design
        One row for each run, as :class:`Ensemble` takes it.
    bounds, index, scale, categorical, log_inputs, log_outputs, keep_incomplete, fidelity, units
        As in :class:`Ensemble`. The simulator gets a categorical input's label.
    replicates
        Runs of a stochastic simulator at each row. They give a mean, and its standard error as ``sd``.
    checkpoint
        A folder in which each run is stored as it finishes. The same call then makes only the runs that are
        missing or failed. The design may gain rows or replicates; any other change to it is refused, and so
        is a change to the simulator's code, bound values, command, executable, templates or files.
    same_simulator
        Go on with the stored runs although the simulator has changed, as after mending a crash.
    executor
        Any :class:`concurrent.futures.Executor`, such as Dask's ``client.get_executor()``.
    timeout
        Seconds after which a run is killed, in place of the simulator's own limit. A function is then called
        in a process of its own, so that a crash in compiled code also fails just that run.
    random_seed
        With a run's inputs and replicate number, this fixes the run's seed. The default is the checkpoint's.
    progressbar
        Whether to show progress on stderr.

    Returns
    -------
    Ensemble
        Its ``failures`` is a table with the inputs, ``replicate`` and ``error`` of each failed run.

    Raises
    ------
    SimulatorError
        If the first five runs fail in the same way, fewer than two rows succeed, or the executor breaks.
    ValueError
        If an option is wrong, or the stored runs are of another design or simulator.

    Notes
    -----
    Any error after the runs have begun has the attributes ``runs``, a table with the inputs and ``output`` of each
    finished run; ``failures``; and ``ensemble``, which is None unless the finished runs make one.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> times = np.array([1.0, 2.0, 4.0])
    >>> design = pmc.latin_hypercube({"rate": (0.1, 1.0)}, 8, random_seed=1)
    >>> ensemble = pmc.run_ensemble(lambda theta: np.exp(-theta[0] * times), design, index=times, progressbar=False)
    >>> ensemble.outputs.shape
    (8, 3)
    """
    table = read_design(design, bounds, categorical)
    if (incomplete := table.isna().any(axis=1)).any():
        raise ValueError(
            f"The design has missing values in row {listed(table.index[incomplete])}. Fill or drop them."
        )
    if not isinstance(fidelity, Real | None):
        raise TypeError("fidelity must be one number: run each level on its own, and join the ensembles.")
    # Trials with stand-in outputs find mistakes in the options before hours go into the runs.
    trial = Ensemble(table, _stand_in(table, 1), bounds=bounds, log_inputs=log_inputs, fidelity=fidelity)
    inputs = trial.inputs
    build = partial(
        Ensemble,
        bounds=inputs.bounds,
        scale=scale,
        log_inputs=np.array(inputs.names)[inputs.log].tolist(),
        log_outputs=log_outputs,
        keep_incomplete=checked_flag("keep_incomplete", keep_incomplete),
        fidelity=fidelity,
        units=checked_units(units),
    )

    def check_layout(layout: Layout) -> None:
        size = len(layout.grid) if layout.grid is not None else int(np.prod(layout.shape or ()))
        build(table, _stand_in(table, size), index=layout.grid)

    grid = None if index is None else OutputIndex.as_grid(index)
    batch = Batch(
        simulator,
        table,
        index=grid,
        partly=keep_incomplete,
        replicates=replicates,
        timeout=timeout,
        check_layout=check_layout,
    )
    if grid is not None:
        build(table, _stand_in(table, int(np.prod(batch.layout.shape or len(grid)))), index=grid)
    if not batch.design.equals(table):
        build = partial(
            build, bounds=_bounds_after_rounding(batch.design, inputs, are_given=bounds is not None)
        )
    with batch.carried_by_errors(partial(_salvaged, batch, build)):
        batch.run(
            checkpoint=checkpoint,
            same_simulator=same_simulator,
            executor=executor,
            random_seed=random_seed,
            progressbar=progressbar,
        )
        outputs, sd = batch.reduced()
        _report(batch, int((~np.isnan(outputs).all(axis=1)).sum()), replicates)
        ensemble = _ensemble_of(batch, outputs, sd, build)
    found = Units.found_in(design, index).within(inputs.names, ensemble.index)
    ensemble = ensemble._with(_units=ensemble._units.joined(found))
    tight = trial._tight_inputs
    is_same = batch.design.equals(table) and tight.categories == ensemble.inputs.categories
    return ensemble._with(_tight_inputs=tight, _inferred=trial._inferred) if is_same else ensemble


def _stand_in(design: pd.DataFrame, n_outputs: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (len(design), n_outputs)), design.index)


def _bounds_after_rounding(seen: pd.DataFrame, inputs: InputSpace, *, are_given: bool) -> dict:
    """Return bounds that hold the inputs as a program reads them, unless rounding has spoilt the design."""
    bounds = {}
    for name, (lower, upper) in inputs.bounds.items():
        least, most = seen[name].min(), seen[name].max()
        is_outside = max(lower - least, most - upper) > NEGLIGIBLE_SHARE * (upper - lower)
        if (
            least == most
            or (are_given and is_outside)
            or (inputs.log[inputs.names.index(name)] and least <= 0)
        ):
            raise ValueError(
                f"The format of {name!r} in the program's template rounds its values, from {lower:g} to {upper:g}, "
                f"to {counted(seen[name].nunique(), 'number')} from {least:g} to {most:g}. Write {{{name}}}, or "
                f"more digits, as in {{{name}:.9e}}."
            )
        bounds[name] = min(lower, least), max(upper, most)
    return bounds


def _ensemble_of(batch: Batch, outputs: np.ndarray, sd: np.ndarray | None, build: Callable) -> Ensemble:
    done = ~np.isnan(outputs).all(axis=1)
    rows = batch.design.index[done]
    sd = None if sd is None else _usable_sd(sd[done])
    ensemble = build(
        batch.design[done],
        pd.DataFrame(outputs[done], rows),
        index=batch.layout.grid,
        sd=None if sd is None else pd.DataFrame(sd, rows),
    )
    failures = Failures(batch.failures, np.full(len(batch.failures), batch.replicates)).with_level(
        ensemble.fidelity
    )
    units = ensemble._units.joined(batch.units.within((), ensemble.index))
    return ensemble._with(
        _failures=failures.joined(ensemble._failures), interrupted=batch.interrupted, _units=units
    )


def _salvaged(batch: Batch, build: partial) -> Ensemble | None:
    """Return an ensemble of the finished runs, without the options that they cannot meet."""
    for dropped in ({}, {"log_outputs": False, "scale": None, "keep_incomplete": True, "units": None}):
        with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            return _ensemble_of(batch, *batch.reduced(), partial(build, **dropped))
    return None


def _usable_sd(sd: np.ndarray) -> np.ndarray | None:
    """Replicates that happen to agree do not prove a row exact: it gets the least noise of the others."""
    exact = ~(sd > 0).any(axis=1)
    if exact.all():
        warn(
            "The replicates are all alike, so the ensemble has no sd. Does the simulator use its rng or seed?"
        )
        return None
    least = np.where(sd > 0, sd, np.inf).min(axis=0)
    return np.where(exact[:, np.newaxis], np.where(np.isfinite(least), least, 0.0), sd)


def _report(batch: Batch, n_done: int, replicates: int) -> None:
    n_rows, n_failed = len(batch.design), len(batch.failures)
    kept = f"{n_done} of the design's {n_rows} rows have a result."
    if batch.interrupted and n_done < 2:
        raise KeyboardInterrupt
    if batch.interrupted:
        warn(f"The runs were interrupted: {kept}")
    if not n_failed:
        return
    if replicates > 1:
        kept += " A row's mean is over those of its replicates that succeeded, and needs two."
    summary = f"{n_failed} of {counted(n_rows * replicates, 'run')} failed. {kept}"
    if n_done < 2:
        raise batch.error(f"{summary} An ensemble needs two.")
    warn(batch.report(f"{summary} `ensemble.failures` lists the failed runs."))
