"""Checking the arguments of ``sample``."""

import math
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
import pymc as pm
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import BlockedStep

from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.storage.limits import check_fits_in_memory

_DRAWS_THAT_MUST_FIT = 10_000

type RandomSeed = int | Sequence[int] | np.random.Generator | None


def checked_model(model: pm.Model | None) -> pm.Model:
    if model is not None and not isinstance(model, pm.Model):
        raise TypeError(
            f"The first argument must be a pm.Model, not {type(model).__name__}. "
            "Give the others by name, as in sample(model, draws=1000)."
        )
    return pm.modelcontext(model)


def check_draws_fit(model: pm.Model, draws: int, chains: int) -> None:
    """Very many ``draws`` are a way to run until Ctrl-C, so only the first of them need fit."""
    shapes = (variable.type.shape for variable in model.free_RVs + model.deterministics)
    size, count = (
        sum(math.prod(own or 1 for own in shape) for shape in shapes),
        min(draws, _DRAWS_THAT_MUST_FIT),
    )
    check_fits_in_memory(
        3.0 * chains * count * size,
        f"Keeping {chains * count:,} draws of {size:,} numbers",
        "Ask for fewer draws or chains. With no emulator, the simulator's value at each observation is kept, so "
        "averaging neighbouring observations helps too.",
    )


def check_arguments(
    *,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    max_calls: int | None,
    executor: Executor | None,
) -> None:
    _check_count("draws", draws, least=1)
    _check_count("chains", chains, least=1)
    if tune is not None:
        _check_count("tune", tune, least=0)
    if cores is not None:
        _check_count("cores", cores, least=1)
    if max_calls is not None:
        _check_count("max_calls", max_calls, least=1)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"`executor` must be a concurrent.futures executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )


def check_steps(steps: list[BlockedStep]) -> None:
    for step in steps:
        if isinstance(step, PopulationArrayStepShared):
            raise ValueError(
                f"{type(step).__name__} couples its chains, and these run independently. "
                "Use pm.DEMetropolisZ, or pm.sample."
            )


def seed_from(random_seed: RandomSeed) -> int:
    """Return the one integer from which all of a run's randomness comes."""
    if isinstance(random_seed, int | np.integer):
        _check_count("random_seed", random_seed, least=0)
        return int(random_seed)
    return int(np.random.default_rng(random_seed).integers(2**63))


def default_cores(model: pm.Model) -> int:
    # A pool's worker has one core's share, and a simulator's executor serves only the calling one.
    simulators = simulators_behind(model.basic_RVs + model.potentials)
    if multiprocessing.current_process().daemon or any(each.executor is not None for each in simulators):
        return 1
    # Under a scheduler, a process may use fewer cores than the machine has.
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _check_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}.")
