"""A black-box function that can stand in a PyMC model."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import apply_ancestors

from pymc_calib.simulators.calls import (
    Caller,
    SimulatorError,
    Task,
    as_output,
    check_timeout,
    results_of,
    stopped_by,
)
from pymc_calib.simulators.derivatives import finite_differences
from pymc_calib.simulators.op import BlackBoxOp, SimulatorOp
from pymc_calib.simulators.program import Program, with_time_limit
from pymc_calib.simulators.recent import RecentOutputs
from pymc_calib.simulators.tally import Tally

__all__ = ["Simulator", "SimulatorError", "simulators_behind"]

_MOST_TASKS_PER_BATCH = 128


class Simulator:
    """A function that can only be evaluated, for use inside a sampler.

    ``simulator(theta)`` is a PyTensor variable. A deterministic simulator remembers its latest outputs, so
    that no call is spent on a move of some other variable, or on recording the current point.

    Parameters
    ----------
    fn
        ``fn(theta)``, where ``theta`` is a one-dimensional float array; or a :class:`Program`. It returns
        NaN where it has no answer, and a proposal there is rejected.
    shape
        The shape of one output; ``()`` for a single number.
    stochastic
        Whether it is ``fn(theta, rng)``, drawing only from that :class:`numpy.random.Generator`. Such a
        simulator enters a model through :func:`SyntheticLikelihood` or :func:`KernelLikelihood`. A program
        that takes a seed is always stochastic.
    jacobian
        ``jacobian(theta)``, shaped ``(*shape, len(theta))``, for NUTS. Without it a gradient is taken by
        central differences, and costs two more calls for each input.
    difference_step
        The absolute step of those differences, for all inputs or for each. The default is 6e-6 of each
        input's size, which is too small for outputs that are rounded or noisy.
    vectorized
        Whether ``fn`` takes a batch: ``theta`` shaped (point, input), and, if stochastic, a list of one
        generator for each point.
    failures
        The exceptions that mean the same as NaN. Any other stops the run with a :class:`SimulatorError`.
    timeout
        Seconds after which a call is killed and raises :class:`TimeoutError`. Each call of a function is then
        made in a forked process, which costs about 20 ms.
    executor
        Runs the calls of a batch in parallel. It serves this process only: a chain in a worker process
        makes its calls one after another.
    """

    def __init__(
        self,
        fn: Callable[..., ArrayLike],
        *,
        shape: int | Sequence[int],
        stochastic: bool = False,
        jacobian: Callable[[np.ndarray], ArrayLike] | None = None,
        difference_step: ArrayLike | None = None,
        vectorized: bool = False,
        failures: type[Exception] | Iterable[type[Exception]] = (),
        timeout: float | None = None,
        executor: Executor | None = None,
    ) -> None:
        _check_functions(fn, jacobian)
        check_timeout(timeout)
        if isinstance(fn, Program):
            _check_program(fn, stochastic, vectorized)
            stochastic = fn.stochastic
        self.fn = fn
        self.shape = _as_shape(shape)
        self.stochastic = stochastic
        self.jacobian = jacobian
        self._difference_step = _as_step(difference_step)
        self._caller = Caller(fn, self.shape, stochastic, vectorized, _as_exceptions(failures))
        if timeout is not None:
            self._caller = with_time_limit(self._caller, timeout)
        self._executor, self._has_timeout = executor, timeout is not None
        self._executor_process = os.getpid()
        self._tally = Tally()
        self._recent = RecentOutputs(math.prod(self.shape))
        self._warned_of_nutpie = False
        self._numbered_ops: dict[BlackBoxOp, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_executor": None, "_numbered_ops": {}}

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"Simulator({name}, shape={self.shape}, stochastic={self.stochastic})"

    @property
    def calls(self) -> int:
        """The points evaluated so far, by this process and by workers on this machine."""
        return self._tally.totals()[0]

    @property
    def failed_calls(self) -> int:
        """How many of :attr:`calls` gave a NaN or a declared failure."""
        return self._tally.totals()[1]

    @property
    def executor(self) -> Executor | None:
        """The executor for batches, or None in a worker: a forked copy of a pool would wait for ever."""
        return self._executor if os.getpid() == self._executor_process else None

    def __call__(self, theta: Any) -> pt.TensorVariable:
        """Return the output as a PyTensor variable.

        ``theta`` is a vector, a scalar, or a list of scalars. Further leading axes make a batch.
        """
        if self.stochastic:
            raise TypeError(
                "A stochastic simulator has no single output to put in a model. "
                "Pass it to SyntheticLikelihood or KernelLikelihood."
            )
        return SimulatorOp(self)(pt.atleast_1d(pt.as_tensor_variable(theta)))

    def run(self, thetas: ArrayLike, seeds: ArrayLike | None = None) -> np.ndarray:
        """Call the simulator now, at each row of ``thetas``.

        Parameters
        ----------
        thetas
            Shaped (point, input).
        seeds
            For a stochastic simulator, one non-negative integer for each point.

        Returns
        -------
        numpy.ndarray
            Shaped (point, \\*shape), with NaN for failures.
        """
        thetas = np.asarray(thetas, dtype=float)
        if thetas.ndim != 2:
            raise ValueError(f"thetas must be shaped (point, input), but has shape {thetas.shape}.")
        if self.stochastic and np.shape(seeds) != (len(thetas),):  # type: ignore[arg-type]
            raise ValueError(
                f"A stochastic simulator needs `seeds`: one for each of the {len(thetas)} points."
            )
        outputs = np.full((len(thetas), *self.shape), np.nan)
        finite = np.isfinite(thetas).all(axis=1)
        if finite.any():
            computed = self._run_batch(thetas[finite], np.asarray(seeds)[finite] if self.stochastic else None)
            failed = np.isnan(computed).reshape(len(computed), -1).any(axis=1)
            self._tally.add(len(computed), int(failed.sum()))
            outputs[finite] = computed
        return outputs

    def _run_batch(self, thetas: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        executor = self.executor
        if executor is None or len(thetas) == 1:
            return self._caller.run(thetas, seeds)
        parts = np.array_split(np.arange(len(thetas)), min(len(thetas), _MOST_TASKS_PER_BATCH))
        tasks = [
            Task(self._caller.run, thetas[rows], None if seeds is None else seeds[rows]) for rows in parts
        ]
        return np.concatenate(results_of(tasks, executor))

    def _run_one(self, theta: np.ndarray) -> np.ndarray:
        if not math.isfinite(sum(theta.tolist())):  # A diverging trajectory is no concern of the user's code.
            return np.full(self.shape, np.nan)
        output = self._caller.run_one(theta)
        self._tally.add(1, _has_nan(output))
        return output

    def _outputs(self, theta: np.ndarray) -> np.ndarray:
        if theta.ndim == 1:
            return self._recent.recall(theta, self._run_one)
        rows = self._recent.recall_rows(theta.reshape(-1, theta.shape[-1]), self.run)
        return rows.reshape(theta.shape[:-1] + self.shape)

    def _jacobians(self, theta: np.ndarray) -> np.ndarray:
        rows = theta.reshape(-1, theta.shape[-1])
        jacobians = np.full((len(rows), *self.shape, rows.shape[1]), np.nan)
        for row, output in enumerate(self._outputs(rows)):
            if not np.isnan(output).all():
                jacobians[row] = self._jacobian_at(rows[row], output)
        return jacobians.reshape(theta.shape[:-1] + jacobians.shape[1:])

    def _jacobian_at(self, theta: np.ndarray, output: np.ndarray) -> np.ndarray:
        if self.jacobian is None:
            return finite_differences(self.run, theta, output, self._difference_step)
        try:
            returned = self.jacobian(theta.copy())
        except self._caller.failures:
            returned = np.nan
        except Exception as error:
            raise stopped_by(error, theta) from error
        return as_output(returned, (*self.shape, theta.size), "Jacobian")


def simulators_behind(variables: Iterable[Any]) -> list[Simulator]:
    """Return the simulators held, as ``simulator``, by the Ops that compute these variables."""
    found = []
    for node in apply_ancestors(variables):
        if isinstance(simulator := getattr(node.op, "simulator", None), Simulator):
            found.append(simulator)
        if isinstance(node.op, HasInnerGraph):
            found += simulators_behind(node.op.inner_outputs)
    return list(dict.fromkeys(found))


def _has_nan(output: np.ndarray) -> bool:
    return math.isnan(np.vdot(output, output))  # A third of the time of isnan().any() on a short array.


def _check_functions(fn: object, jacobian: object) -> None:
    if not callable(fn) or isinstance(fn, Simulator):
        raise TypeError(f"fn must be a plain function of theta or a Program, not {fn!r}.")
    if jacobian is not None and not callable(jacobian):
        raise TypeError("jacobian must be a function of theta. Leave it out to use finite differences.")


def _check_program(program: Program, stochastic: bool, vectorized: bool) -> None:
    if vectorized:
        raise ValueError("A Program takes one point at a time. Give an executor instead of vectorized=True.")
    if stochastic and not program.stochastic:
        raise ValueError(
            "A stochastic program must be handed a seed. Put {seed} in its command or a template."
        )


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a tuple of integers, not {shape!r}.") from None
    if any(length < 1 for length in lengths):
        raise ValueError(f"shape must hold positive lengths, not {shape!r}. Use () for a single number.")
    return lengths


def _as_step(step: ArrayLike | None) -> np.ndarray | None:
    if step is None:
        return None
    steps = np.array(step, dtype=float).ravel()
    if not np.all(np.isfinite(steps) & (steps > 0)):
        raise ValueError(f"difference_step must be positive and finite, not {step!r}.")
    return steps


def _as_exceptions(failures: Any) -> tuple[type[Exception], ...]:
    kinds = tuple(failures) if isinstance(failures, Iterable) else (failures,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"failures must be exception classes, such as ArithmeticError, not {failures!r}.")
    return kinds
