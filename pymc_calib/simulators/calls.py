"""Calling the user's function: its arguments, its time limit, and the checks on what it returns."""

import math
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from pymc_calib.simulators.processes import call_with_time_limit


class SimulatorError(RuntimeError):
    """A simulator raised an exception. The message shows the inputs of that call."""


class SetupError(Exception):
    """A mistake that no other inputs would cure. It stops the run, whatever is declared to mean failure."""


class MismatchError(SetupError, ValueError):
    """A simulator's inputs or output do not fit its description."""


@dataclass(frozen=True)
class Caller:
    """All that a worker needs to call a simulator. A ``shape`` of None accepts any."""

    function: Callable[..., Any]
    shape: tuple[int, ...] | None
    stochastic: bool = False
    vectorized: bool = False
    failures: tuple[type[Exception], ...] = ()
    timeout: float | None = None

    def call(self, theta: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Return the output at one point. The function's exceptions pass through."""
        if self.vectorized:
            return self._call_vectorized(theta[np.newaxis], None if seed is None else np.array([seed]))[0]
        if self.stochastic:
            return as_output(self._invoke(theta.copy(), np.random.default_rng(seed)), self.shape)
        return as_output(self._invoke(theta.copy()), self.shape)

    def run_one(self, theta: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Like :meth:`call`, but a declared failure gives NaN, and another exception shows the inputs."""
        try:
            return self.call(theta, seed)
        except SetupError:
            raise
        except self.failures:
            return np.full(self.shape or (), np.nan)
        except Exception as error:
            raise stopped_by(error, theta, seed) from error

    def run(self, thetas: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        """Return :meth:`run_one` of each row."""
        if self.vectorized:
            try:
                return self._call_vectorized(thetas, seeds)
            except SetupError:
                raise
            except self.failures:
                pass  # One bad row must not fail the others, so each is tried alone.
            except Exception as error:
                raise stopped_by(error, thetas, seeds) from error
        each_seed = [None] * len(thetas) if seeds is None else seeds.tolist()
        return np.array([self.run_one(theta, seed) for theta, seed in zip(thetas, each_seed, strict=True)])

    def _call_vectorized(self, thetas: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        generators = () if seeds is None else ([np.random.default_rng(seed) for seed in seeds.tolist()],)
        shape = None if self.shape is None else (len(thetas), *self.shape)
        return as_output(self._invoke(thetas.copy(), *generators), shape)

    def _invoke(self, *arguments: Any) -> Any:
        if self.timeout is None:
            return self.function(*arguments)
        return call_with_time_limit(self.timeout, self.function, *arguments)


def as_output(returned: Any, shape: tuple[int, ...] | None, source: str = "simulator") -> np.ndarray:
    """Return a float copy of what a user's function returned, which may be a buffer that it reuses."""
    output = _as_floats(returned, source)
    if shape is None or output.shape == shape:
        return output
    if output.ndim == 0 and math.isnan(output):
        return np.full(shape, np.nan)
    if output.size == math.prod(shape) and output.squeeze().shape == tuple(n for n in shape if n != 1):
        return output.reshape(shape)
    raise MismatchError(
        f"The {source} returned an output of shape {output.shape}, but shape {shape} was expected. "
        "Correct the function, or the `shape` given to Simulator."
    )


def _as_floats(returned: Any, source: str) -> np.ndarray:
    if type(returned) is np.ndarray and returned.dtype.kind == "f":
        return returned.astype(float, order="C")
    advice = f"The {source} must return real numbers (NaN for a failure), but it returned"
    try:
        if returned is None or np.iscomplexobj(returned):
            raise TypeError("NumPy would convert this without an error")
        if np.ma.isMaskedArray(returned):
            returned = np.ma.filled(returned.astype(float), np.nan)
        return np.array(returned, dtype=float, order="C")
    except (TypeError, ValueError):
        raise MismatchError(f"{advice} {returned!r:.200}.") from None


def stopped_by(error: Exception, theta: np.ndarray, seed: object = None) -> SimulatorError:
    """Return the error that reports an exception with the inputs that led to it, to full precision."""
    inputs = theta.tolist() if theta.ndim == 1 else np.array2string(theta, separator=", ", floatmode="unique")
    with_seed = "" if seed is None else f" with rng = numpy.random.default_rng({seed})"
    kind = type(error).__name__
    return SimulatorError(
        f"The simulator failed at theta = {inputs}{with_seed}.\n{kind}: {error}\n"
        f"If this only means that the model has no answer there, say so with Simulator(..., failures={kind})."
    )


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(
            f"timeout must be a positive number of seconds, or None for no limit; got {timeout}."
        )


class Task:
    """A call that any executor can take, though it holds a lambda or a closure. Threads get it uncopied."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = partial(function, *arguments)

    def __call__(self) -> Any:
        return self._call()

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self._call)

    def __setstate__(self, pickled: bytes) -> None:
        self._call = cloudpickle.loads(pickled)

    def __dask_tokenize__(self) -> str:
        # Dask merges tasks that look alike, so cancelling one would cancel its twin.
        return uuid.uuid4().hex


def may_be_garbled(future: Future) -> bool:
    """Wait for a task, and say if it deserves a second try.

    If a worker dies just after it hands over a result, Dask's executor tries to unpack that result as an
    exception, and reports the error that follows.
    """
    return not future.cancelled() and type(future.exception()) in (AttributeError, TypeError, ValueError)


def results_of(tasks: list[Task], executor: Executor) -> list[Any]:
    futures = [executor.submit(task) for task in tasks]
    try:
        return [
            (executor.submit(task) if may_be_garbled(future) else future).result()
            for task, future in zip(tasks, futures, strict=True)
        ]
    finally:
        for future in futures:
            future.cancel()
