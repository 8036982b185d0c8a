"""Sampling a model: the public entry to the chain loop."""

import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.compound import BlockedStep

from pymc_calib.data.options import checked_flag
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.earlier_draws import doubted_priors
from pymc_calib.sampling.arguments import (
    RandomSeed,
    check_arguments,
    check_draws_fit,
    check_steps,
    checked_model,
    default_cores,
    seed_from,
)
from pymc_calib.sampling.ceiling import plan_warm_up, share_of
from pymc_calib.sampling.chain import ChainHistory, ChainRunner, rows_by_chain
from pymc_calib.sampling.checkpoint import FORMAT, Checkpoint, saved_run
from pymc_calib.sampling.collection import Collector
from pymc_calib.sampling.convergence import convergence_findings
from pymc_calib.sampling.executors import run_on_executor
from pymc_calib.sampling.identity import refuse_another_run, run_identity, step_names
from pymc_calib.sampling.learned_draws import strayed_from_learning
from pymc_calib.sampling.probes import Prober
from pymc_calib.sampling.recording import Recorder
from pymc_calib.sampling.result import (
    build_result,
    common_draws,
    describe_model,
    run_attributes,
    statistics_by_step,
)
from pymc_calib.sampling.starts import StartValues, initvals_by_chain, starting_points
from pymc_calib.sampling.workers import SegmentStream, run_in_process, run_in_workers
from pymc_calib.simulators.meter import Meter
from pymc_calib.simulators.processes import forks
from pymc_calib.simulators.simulator import Simulator, simulators_behind
from pymc_calib.steps.base import ChainStep
from pymc_calib.steps.selection import Step, default_steps
from pymc_calib.storage.folders import claim_folder
from pymc_calib.storage.records import Record


def sample(
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    max_calls: int | None = None,
    step: Step | Sequence[Step] | None = None,
    initvals: StartValues | Sequence[StartValues | None] | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> xr.DataTree:
    """Draw from a model's posterior, with the fastest steps that are valid for it.

    Parameters
    ----------
    model
        Any PyMC model; by default that of the enclosing ``with`` block.
    draws
        Draws kept from each chain. A longer run starts with the draws of a shorter one.
    tune
        Warm-up iterations of each chain, which are discarded. By default, what the steps ask for.
    chains
        Number of independent chains.
    cores
        Most chains that run at once, each with one BLAS thread; by default one for each available core,
        or all of them on an ``executor``. With 1 and no ``executor``, no process is started; that is the
        default for a :class:`Simulator` that has an executor of its own.
    max_calls
        A ceiling on the calls of the model's simulators, warm-up included, shared evenly among the chains. A chain
        stops at its share or at ``draws``, whichever comes first, and the default ``tune`` is shortened to fit.
    step
        A step method or a list of them, ours or PyMC's. Variables that they leave out get default steps.
    initvals
        Starting values by variable name, in the variables' own units; or a list with one mapping per chain.
    random_seed
        Fixes the draws, whatever ``cores`` and ``executor`` are. With None, a ``checkpoint`` keeps its seed.
    progressbar
        Whether to show each chain's progress and simulator calls, on stderr.
    checkpoint
        A folder to save to every few seconds. The same call goes on from the last save, and gives the draws
        of an unbroken run; a larger ``draws`` or ``max_calls`` extends it. That of another run is refused.
    executor
        A ``concurrent.futures`` executor to run the chains on, such as Dask's ``client.get_executor()``.

    Returns
    -------
    xarray.DataTree
        The groups ``posterior``, ``sample_stats``, ``constant_data`` and ``observed_data``, as from
        ``pm.sample``. After Ctrl-C, the draws so far. Its ``attrs`` have the versions, the seed, the steps, and what
        a calibration's defaults chose.

    Raises
    ------
    TypeError, ValueError
        If an argument is not valid, a chain's start has no finite density, or ``max_calls`` allows no draw.
        ValueError also if the ``checkpoint`` belongs to another run, is in use, or is damaged; it is then left as
        it was; and if a step finds that its draws are not the posterior, which are then the error's ``idata``.
    SimulatorError
        If a simulator raises an exception that is not among its ``failures``.
    RuntimeError
        If a worker process dies.
    OSError
        If the ``checkpoint`` cannot be locked or saved.

    Warns
    -----
    UserWarning
        If the chains have not converged, or were interrupted.

    Notes
    -----
    An error in a chain stops the run and is raised here, with the draws so far as its attribute ``idata``.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta: theta[0] * np.array([1.0, 2.0]), shape=2)
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", simulator(pm.Normal("slope", 0, 5)), 0.1, observed=[1.0, 2.0])
    >>> idata = pmc.sample(model, cores=1, random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["slope"].mean()), 1)
    1.0
    """
    model = checked_model(model)
    check_arguments(
        draws=draws, tune=tune, chains=chains, cores=cores, max_calls=max_calls, executor=executor
    )
    progressbar = checked_flag("progressbar", progressbar)
    check_draws_fit(model, draws, chains)
    starts = initvals_by_chain(model, initvals, chains)
    description = describe_model(model)
    claim = nullcontext() if checkpoint is None else claim_folder(checkpoint, FORMAT)
    with claim as folder, one_blas_thread():
        saved_as = saved_run(folder) if folder else None
        seed, share = _seed(random_seed, saved_as), share_of(model, max_calls, chains)
        with Meter() as building:
            steps = default_steps(model, given=step, saved=saved_as["steps"] if saved_as else ())
        check_steps(steps)
        tune, warm_up_calls = plan_warm_up(
            model, steps, tune=tune, share=share, chains=chains, saved=saved_as
        )
        store, prober = None, None
        if folder is not None:
            identity = run_identity(model, steps, starts, seed=seed, tune=tune)
            planned = {"warm_up_calls": None if math.isinf(warm_up_calls) else warm_up_calls}
            store = Checkpoint(folder, identity | planned, description)
        if folder is not None or not forks():
            prober = Prober(model)
        # Our Metropolis and ABC steps report failed calls themselves.
        self_reporting = all(hasattr(each, "review") for each in steps)
        watched = [] if self_reporting else simulators_behind(model.basic_RVs + model.potentials)
        failed_before = _failed_calls(watched)
        runner = ChainRunner(steps, Recorder(model), prober, tune=tune, draws=draws, seed=seed, share=share)
        with _lent(steps, warm_up_calls):
            saved = [store.load(chain) if store else None for chain in range(chains)]
            with Meter() as checking:
                if store and prober:
                    refuse_another_run(prober.differences(store.load_probes(), executor), store.folder)
                histories = _histories(model, runner, starts, seed, saved)
            _share_out(building.calls + checking.calls, histories)
            collector = Collector(histories, store, tune=tune, draws=draws)
            started = time.monotonic()
            cores = cores or (default_cores(model) if executor is None else chains)
            collector.collect(_stream(runner, histories, cores, executor), progressbar=progressbar)
    # R-hat needs every chain of a run that `max_calls` ended, however short.
    has_ended = collector.error is None and not collector.interrupted
    rows = common_draws(rows_by_chain(histories, draws), keep_chains=has_ended)
    idata = build_result(
        description,
        rows,
        {"sampling_time": time.monotonic() - started} | run_attributes(seed, tune, step_names(steps)),
    )
    if collector.error is not None:
        raise _with_draws(collector.error, idata, folder)
    if not collector.interrupted and (reason := _refusal(steps, rows)):
        raise _with_draws(ValueError(reason), idata, None)
    for message in (
        [_interruption(idata, folder)] if collector.interrupted else _findings(model, idata, steps, rows)
    ):
        warnings.warn(message, stacklevel=2)
    if failed := _failed_calls(watched) - failed_before:
        warnings.warn(
            f"{failed} calls of a simulator failed or gave NaN, and those proposals were rejected. The posterior "
            "leaves out the inputs where that happens.",
            stacklevel=2,
        )
    return idata


def _failed_calls(simulators: list[Simulator]) -> int:
    return sum(simulator.failed_calls for simulator in simulators)


def _seed(random_seed: RandomSeed, saved: Record | None) -> int:
    return saved["random_seed"] if saved and random_seed is None else seed_from(random_seed)


def _share_out(calls: int, histories: list[ChainHistory]) -> None:
    """Charge the chains with the calls that were made before any of them ran."""
    for history, own in zip(histories, np.array_split(range(calls), len(histories)), strict=True):
        spent = history.state.calls
        history.state = replace(history.state, calls=replace(spent, others=spent.others + len(own)))


@contextmanager
def _lent(steps: list[BlockedStep], warm_up_calls: float) -> Iterator[None]:
    """Tell our steps what warm-up may spend. Undo that and all tuning afterwards, for the user's next call."""
    states, ours = (
        [step.sampling_state for step in steps],
        [step for step in steps if isinstance(step, ChainStep)],
    )
    for own in ours:
        own.warm_up_calls, own.is_reviewed = warm_up_calls, True
    try:
        yield
    finally:
        for step, state in zip(steps, states, strict=True):
            step.sampling_state = state
        for own in ours:
            del own.warm_up_calls, own.is_reviewed


def _histories(
    model: pm.Model,
    runner: ChainRunner,
    initvals: list[dict[str, Any]],
    seed: int,
    saved: list[ChainHistory | None],
) -> list[ChainHistory]:
    """Return each chain as it was saved, or else at its start."""
    if all(saved):
        return [history for history in saved if history]
    rngs = np.random.default_rng(seed).spawn(len(initvals))
    points = starting_points(model, runner.steps, initvals, rngs)
    return [
        history or ChainHistory(runner.first_state(chain, points[chain], rngs[chain]))
        for chain, history in enumerate(saved)
    ]


def _stream(
    runner: ChainRunner, histories: list[ChainHistory], cores: int, executor: Executor | None
) -> SegmentStream:
    states = [history.state for history in histories if not runner.is_finished(history.state)]
    if executor is not None:
        return run_on_executor(runner, states, executor, cores)
    cores = min(cores, len(states))
    if cores > 1 and runner.steps:
        return run_in_workers(runner, states, cores)
    return run_in_process(runner, states)


def _with_draws(error: Any, idata: xr.DataTree, folder: Path | None) -> BaseException:
    error.idata = idata
    error.add_note(f"The draws so far are in this exception's attribute `idata`.{_how_to_go_on(folder)}")
    return error


def _interruption(idata: xr.DataTree, folder: Path | None) -> str:
    sizes = idata["posterior"].sizes
    kept = f"{sizes['draw']} draws from each of {sizes['chain']} chains" if sizes["draw"] else "no draws"
    return (
        f"Sampling was interrupted: the result has {kept}, unchecked for convergence.{_how_to_go_on(folder)}"
    )


def _how_to_go_on(folder: Path | None) -> str:
    return f" The same call goes on from the last save in {folder}." if folder else ""


def _refusal(steps: list[BlockedStep], rows: dict[int, np.ndarray]) -> str:
    pairs = ((steps[position], stats) for position, stats in statistics_by_step(rows).items())
    return "\n".join(
        filter(None, (step.refusal(stats) for step, stats in pairs if isinstance(step, ChainStep)))
    )


def _findings(
    model: pm.Model, idata: xr.DataTree, steps: list[BlockedStep], rows: dict[int, np.ndarray]
) -> list[str]:
    reviews = [
        message
        for position, stats in statistics_by_step(rows).items()
        if hasattr(steps[position], "review")
        for message in steps[position].review(stats)
    ]
    findings = convergence_findings(idata)
    if strayed := strayed_from_learning(model, idata) or doubted_priors(idata):
        if not findings:  # Otherwise the chains may only not have arrived.
            raise _with_draws(ValueError(strayed), idata, None)
        findings.append(strayed)
    return list(dict.fromkeys(reviews)) + findings
