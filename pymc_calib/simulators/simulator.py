"""A black-box function that can stand in a PyMC model."""

import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import apply_ancestors

from pymc_calib.data.options import checked_flag
from pymc_calib.simulators.calls import Caller, ShapeError, as_output, check_timeout, stopped_by
from pymc_calib.simulators.dispatch import Task, results_of
from pymc_calib.simulators.meter import charge
from pymc_calib.simulators.op import BlackBoxOp, SimulatorOp
from pymc_calib.simulators.program import Program
from pymc_calib.simulators.recent import RecentOutputs
from pymc_calib.simulators.tally import Tally
from pymc_calib.simulators.templates import RoundingWatch

_MOST_TASKS_PER_BATCH = 128  # More than a node has cores, and few enough that sending them costs little.
_RELATIVE_STEP = np.finfo(float).eps ** (1 / 3)  # Balances rounding against curvature.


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
        The shape of one output; ``()`` for a single number. Once a call has returned this shape, an output of
        another, such as a file that was cut short, is a failed call.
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
        made in another process, which costs about 20 ms.
    executor
        Runs the calls of a batch in parallel. It serves this process only: a chain in a worker process
        makes its calls one after another.

    Raises
    ------
    TypeError, ValueError
        If an option is of the wrong kind, or does not suit a :class:`Program`.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_calib as pmc
    >>> line = pmc.Simulator(lambda theta: theta[0] * np.array([1.0, 2.0]), shape=2)
    >>> line.run([[3.0]])
    array([[3., 6.]])
    >>> with pm.Model():
    ...     y = pm.Normal("y", line(pm.Normal("slope")), 0.1, observed=[1.1, 1.9])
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
        stochastic, vectorized = (
            checked_flag("stochastic", stochastic),
            checked_flag("vectorized", vectorized),
        )
        self._rounding = None
        if isinstance(fn, Program):
            _check_program(fn, stochastic, vectorized)
            stochastic, self._rounding = fn.stochastic, RoundingWatch(fn.inputs, fn._formats)
        self.fn = fn
        self.shape = _as_shape(shape)
        self.stochastic = stochastic
        self.jacobian = jacobian
        self._difference_step = _as_step(difference_step)
        self._caller = make_caller(
            fn,
            timeout,
            shape=self.shape,
            stochastic=stochastic,
            vectorized=vectorized,
            failures=_as_exceptions(failures),
        )
        self._executor, self._timeout, self._has_timeout = executor, timeout, timeout is not None
        self._has_answered = False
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

    def __call__(self, theta: Variable | ArrayLike | Sequence[Variable | float]) -> pt.TensorVariable:
        """Return the output as a PyTensor variable.

        ``theta`` is a vector, a scalar, or a list of scalars. Further leading axes make a batch.

        Raises
        ------
        TypeError
            If the simulator is stochastic.
        """
        if self.stochastic:
            raise TypeError(
                "A stochastic simulator has no single output to put in a model. "
                "Pass it to LearnedLikelihood, SyntheticLikelihood or KernelLikelihood."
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

        Raises
        ------
        SimulatorError
            If the function raises an exception that is not among ``failures``.
        ValueError
            If no output so far has had the right shape, or ``thetas`` or ``seeds`` has not.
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
            charge(int(finite.sum()))
            computed = self._run_batch(thetas[finite], np.asarray(seeds)[finite] if self.stochastic else None)
            failed = np.isnan(computed).reshape(len(computed), -1).any(axis=1)
            self._tally.add(len(computed), int(failed.sum()))
            outputs[finite] = computed
        return outputs

    def _run_batch(self, thetas: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        if self._rounding is not None:
            self._rounding.note(thetas)
        executor = self.executor
        if executor is None or len(thetas) == 1:
            outputs, misfit = self._caller.run(thetas, seeds)
        else:
            parts = np.array_split(np.arange(len(thetas)), min(len(thetas), _MOST_TASKS_PER_BATCH))
            tasks = [Task(self._caller.run, thetas[at], None if seeds is None else seeds[at]) for at in parts]
            pieces, misfits = zip(*results_of(tasks, executor), strict=True)
            outputs, misfit = np.concatenate(pieces), next(filter(None, misfits), None)
        self._has_answered = self._has_answered or not np.isnan(outputs).all()
        if misfit and not self._has_answered:
            raise misfit
        return outputs

    def _run_one(self, theta: np.ndarray) -> np.ndarray:
        if not math.isfinite(sum(theta.tolist())):  # A diverging trajectory is no concern of the user's code.
            return np.full(self.shape, np.nan)
        if self._rounding is not None or not self._has_answered:
            return self.run(theta[np.newaxis])[0, ...]
        charge(1)
        try:
            output = self._caller.run_one(theta)
        except ShapeError:
            output = np.full(self.shape, np.nan)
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
            return _finite_differences(self.run, theta, output, self._difference_step)
        try:
            returned = self.jacobian(theta.copy())
        except self._caller.failures:
            returned = np.nan
        except Exception as error:
            raise stopped_by(error, theta) from error
        return as_output(returned, (*self.shape, theta.size), theta, "Jacobian")


def make_caller(function: Callable[..., object], timeout: float | None, **options: Any) -> Caller:
    """A program keeps its own time limit, and so can still show its stderr and keep its folder."""
    check_timeout(timeout)
    if isinstance(function, Program):
        return Caller(partial(function._run, timeout=timeout), **options)
    return Caller(function, timeout=timeout, **options)


def _finite_differences(
    run: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, output: np.ndarray, step: np.ndarray | None
) -> np.ndarray:
    """Return central differences, shaped (*output.shape, input), or one-sided ones beside a failure."""
    if step is None:
        step = _RELATIVE_STEP * np.where(theta == 0, 1.0, np.abs(theta))
    elif step.size not in (1, theta.size):
        raise ValueError(f"difference_step has {step.size} entries, but theta has {theta.size}.")
    shifts = np.eye(theta.size) * step
    outputs = np.moveaxis(run(np.concatenate([theta + shifts, theta - shifts])), 0, -1)
    with np.errstate(all="ignore"):
        forward = (outputs[..., : theta.size] - output[..., np.newaxis]) / step
        backward = (output[..., np.newaxis] - outputs[..., theta.size :]) / step
        forward = np.where(np.isfinite(forward), forward, backward)
        backward = np.where(np.isfinite(backward), backward, forward)
        return (forward + backward) / 2


def simulators_behind(variables: Iterable[Variable], *, besides: Collection[Apply] = ()) -> list[Simulator]:
    """Return the simulators held, as ``simulator``, by the Ops that compute these variables, ``besides`` some."""
    found = []
    for node in (node for node in apply_ancestors(variables) if node not in besides):
        if isinstance(simulator := getattr(node.op, "simulator", None), Simulator):
            found.append(simulator)
        if isinstance(node.op, HasInnerGraph):
            found += simulators_behind(node.op.inner_outputs)
    return list(dict.fromkeys(found))


def calls_per_point(variables: Sequence[Variable]) -> int:
    """Return about how many calls it takes to compute these variables once, from the shapes that are known."""
    batches = [
        node.inputs[0].type.shape[:-1]
        for node in apply_ancestors(variables)
        if isinstance(node.op, SimulatorOp)
    ]
    return sum(math.prod(filter(None, shape)) for shape in batches) or len(simulators_behind(variables))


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
