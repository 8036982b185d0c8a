"""A user's simulator, called as ``run_ensemble`` calls it, with its outputs placed on one grid."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names
from pymc_calib.data.readers.own_grids import places_and_values
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.calls import SetupError, ShapeError, as_floats, stopped_by
from pymc_calib.simulators.outputs import Layout, Output
from pymc_calib.simulators.processes import NotPortableError
from pymc_calib.simulators.program import Program
from pymc_calib.simulators.recent import RecentOutputs
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.records import Record

_NAMES_OF_A_SEED = {"rng", "seed", "random_state", "generator"}


@dataclass(frozen=True, eq=False)
class Reading:
    """How a call's output comes onto the grid: by its labels if ``shape`` is None, and otherwise by position.

    ``columns`` are then the positions in the flattened output that the grid's entries take.
    """

    shape: tuple[int, ...] | None
    columns: np.ndarray

    def to_record(self) -> Record:
        return {"shape": None if self.shape is None else list(self.shape), "columns": self.columns}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(None if record["shape"] is None else tuple(record["shape"]), record["columns"])


class Unplaced:
    """A simulator whose inputs are known, and whose outputs are not yet. Its rows are in the order of ``inputs``."""

    def __init__(self, given: AnySimulator, inputs: InputSpace) -> None:
        self.is_declared = isinstance(given, Simulator)
        self.simulator = given if isinstance(given, Simulator) else Simulator(_checked(given), shape=())  # type: ignore[arg-type]
        if self.simulator.stochastic:
            refuse_stochastic("This simulator is stochastic")
        self.order = _calling_order(self.simulator.fn, inputs)
        labels = {
            position: inputs.categories[inputs.names[column]]
            for position, column in enumerate(self.order)
            if inputs.names[column] in inputs.categories
        }
        self.caller = self.simulator._caller
        if labels:
            self.caller = replace(self.caller, function=_Decoded(self.caller.function, labels))

    def first_outputs(self, rows: Iterable[np.ndarray], count: int) -> dict[int, Output]:
        """Call it at one row after another, until so many have worked. Return those, by their positions."""
        outputs = {}
        for position, row in enumerate(rows):
            theta, caller = row[self.order], self.caller
            try:
                returned = (
                    np.ma.asarray(caller.call(theta[None])) if caller.vectorized else caller.call(theta)
                )
            except (SetupError, NotPortableError):
                raise
            except caller.failures:
                returned = np.nan
            except Exception as error:
                raise stopped_by(error, theta) from error
            output = Output.read(returned)
            works = bool(np.isfinite(output.values).any())
            self.simulator._tally.add(1, not works)
            if works:
                outputs[position] = output
            if len(outputs) == count:
                break
        return outputs


class Linked:
    """Gives outputs (..., grid) for inputs (..., inputs), both in the user's units, with codes for the categories."""

    def __init__(self, unplaced: Unplaced, grid: OutputIndex, reading: Reading) -> None:
        self._order, self.reading = unplaced.order, reading
        given, caller = unplaced.simulator, unplaced.caller
        if reading.shape is None:
            placed = _Placed(caller.function, Layout(grid, None, partly=True))
            self.simulator = _derived(given, placed, (len(grid),))
        elif unplaced.is_declared and caller is given._caller:
            self.simulator = given
        else:
            self.simulator = _derived(given, caller.function, reading.shape)
        if reading.shape is not None and math.prod(self.simulator.shape) != math.prod(reading.shape):
            raise ValueError(f"The simulator has the shape {given.shape}, but {reading.shape} was expected.")

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Call it now, once for each distinct row."""
        distinct, position = np.unique(rows, axis=0, return_inverse=True)
        outputs = self.simulator.run(distinct[:, self._order]).reshape(len(distinct), -1)
        return outputs[position[:, None], self.reading.columns]

    def graph(self, rows: pt.TensorVariable) -> tuple[pt.TensorVariable, np.ndarray]:
        """Return all the outputs of ``rows`` as one vector, and where each row's grid lies in it (rows, grid)."""
        count, size = rows.type.shape[0], math.prod(self.simulator.shape)
        theta = pt.specify_shape(rows[:, self._order], rows.type.shape)
        outputs = self.simulator(theta[0] if count == 1 else theta)
        return outputs.ravel(), size * np.arange(count)[:, None] + self.reading.columns


def refuse_stochastic(cause: str) -> NoReturn:
    raise TypeError(
        f"{cause}, and calibration_model needs one output for given inputs. Write a PyMC model with "
        "pmc.LearnedLikelihood, or with pmc.SyntheticLikelihood if its statistics are normal. Either takes "
        "pmc.Simulator(fn, shape=..., stochastic=True), for fn(theta, rng). If the noise is only a nuisance, average "
        "it with run_ensemble(replicates=), and calibrate the ensemble."
    )


def _checked(function: AnySimulator) -> AnySimulator:
    """Refuse a function that needs more than ``theta``."""
    if not callable(function):
        raise TypeError(f"The simulator must be a function, a Program or a Simulator, not {function!r:.80}.")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Compiled code may have no signature.
        return function
    needed = [
        own.name
        for own in parameters
        if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
    ]
    if _NAMES_OF_A_SEED & set(needed[1:]):
        refuse_stochastic(f"This function takes {listed(needed)}, so it is stochastic")
    if len(needed) > 1:
        raise TypeError(
            f"The function takes {listed(needed)}, but is called with one array of all the inputs, in the order of "
            "bounds. Wrap it, as in lambda theta: fn(*theta)."
        )
    return function


def _calling_order(function: object, inputs: InputSpace) -> np.ndarray:
    """A program names its inputs, and a function takes them as they come."""
    if not isinstance(function, Program):
        return np.arange(len(inputs.names))
    order = match_names(function.inputs, inputs.names)
    if sorted(order) != list(range(len(inputs.names))):
        raise ValueError(
            f"bounds names {listed(inputs.names, most=50)}, but the program's inputs are "
            f"{listed(function.inputs, most=50)}. Give the bounds of each."
        )
    return order


def _derived(given: Simulator, function: Callable, shape: tuple[int, ...]) -> Simulator:
    """Return a simulator that keeps the options and the count of calls of another."""
    new = copy(given)
    new.shape, new.jacobian, new._executor = shape, None, given._executor
    new._caller = replace(given._caller, function=function, shape=shape, _first_labels={})
    new._recent = RecentOutputs(math.prod(shape))
    return new


@dataclass(frozen=True)
class _Decoded:
    """Hands a function the ``labels`` of its categories, by position, in place of their codes."""

    function: Callable
    labels: Mapping[int, tuple]

    def __call__(self, theta: np.ndarray) -> Any:
        decoded = theta.astype(object)
        for position, labels in self.labels.items():
            decoded[..., position] = np.array(labels, dtype=object)[theta[..., position].astype(int)]
        return self.function(decoded)


@dataclass(frozen=True)
class _Placed:
    """Puts labelled outputs on the grid. Reading labels takes milliseconds, so the latest ones' way is kept."""

    function: Callable
    layout: Layout
    _latest: list[tuple[Any, Any]] = field(default_factory=lambda: [(None, None)])

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        returned = self.function(theta)
        curve, (places, way) = places_and_values(returned), self._latest[0]
        if curve is not None and way is not None and _are_same(curve[0], places):
            values = as_floats(curve[1]).ravel()
            if len(values) == way[0].shape[1]:
                return np.where(way[1], way[0] @ values, np.nan)
        output = Output.read(returned)
        if not np.isfinite(output.values).any():
            return np.array(np.nan)
        try:
            output = self.layout.read(output)
            placed = self.layout.place(output)
        except ValueError as error:
            raise ShapeError(f"At theta = {theta.tolist()} the output does not fit. {error}") from None
        if curve is not None and output.labels is not None and self.layout.grid is not None:
            self._latest[0] = copy(curve[0]), self.layout._way_from(output, self.layout.grid)
        return placed


def _are_same(places: Any, others: Any) -> bool:
    if isinstance(places, pd.Index | pd.DataFrame):
        return places.equals(others)
    if isinstance(places, Mapping):
        return places.keys() == others.keys() and all(_are_same(places[key], others[key]) for key in places)
    return np.array_equal(places, others)
