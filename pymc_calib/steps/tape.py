"""A small PyTensor graph as a list of operations on single numbers.

Compiling a graph takes seconds for each new model. One compiled loop runs any tape about as fast, and takes a batch of
points at once. A point's result has the same bits in any batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_calib.steps.tape_gradient import pulled_back
from pymc_calib.steps.tape_loop import OPERATIONS, run

_MOST_NUMBERS = 50_000  # Recording takes a few µs for each.
_MOST_INSTRUCTIONS = 10_000  # Some 40 µs for each point. A longer graph is worth compiling.
# These only move the entries of their first input about.
_REARRANGING = (
    *(DimShuffle, Reshape, SpecifyShape, Alloc),
    *(Subtensor, AdvancedSubtensor, ScalarFromTensor, TensorFromScalar),
)


class UnsupportedError(Exception):
    """A graph is too large for a tape, or has an Op that a tape lacks."""


class _Varying(NamedTuple):
    """An array that depends on the position, as the register of each entry."""

    registers: np.ndarray


type _Value = _Varying | np.ndarray


class Tape:
    """A vector ``graph`` as a function of a position of ``size`` numbers.

    ``places`` has, for each input, the entries of the position that make it up. ``fixed`` has the values of any
    others. An input of whole numbers takes the nearest. No rewrite is applied, so the graph must be stable as it is.

    Raises
    ------
    UnsupportedError
    """

    def __init__(
        self, graph: Variable, size: int, places: Mapping[Variable, np.ndarray], fixed: Mapping[Variable, Any]
    ) -> None:
        writer = _Writer(size)
        known: dict[Variable, _Value] = dict(fixed)
        for variable, own in places.items():
            is_whole = np.dtype(variable.dtype).kind != "f"
            known[variable] = writer.map("Nearest", _Varying(own)) if is_whole else _Varying(own)
        with np.errstate(all="ignore"):
            self._take(writer, writer.registers_of(writer.follow(graph, known)))
        if len(self._instructions) > _MOST_INSTRUCTIONS:
            raise UnsupportedError

    def _take(self, writer: "_Writer", results: np.ndarray) -> None:
        self._size, self._results = writer.size, results.astype(np.uint32)
        self._instructions = np.array(writer.needed_for(self._results), np.uint32).reshape(-1, 5)
        self._registers = np.array(writer.registers)

    @cached_property
    def gradient(self) -> "Tape":
        """The tape of the gradient of a weighted sum of the results. It takes a position, and then the weights."""
        writer, size = _Writer(self._size + len(self._results)), self._size
        moved = [*range(size), *map(writer.constant, self._registers[size:].tolist())]
        steps = [(OPERATIONS[own[0]], own[1:4], own[4]) for own in self._instructions.tolist()]
        for name, operands, result in steps:
            moved[result] = writer.write(name, *(moved[own] for own in operands))
        grads: dict[int, int] = {}

        def add(register: int, grad: int) -> None:
            grads[register] = writer.write("Add", grads[register], grad) if register in grads else grad

        for weight, register in enumerate(self._results.tolist(), size):
            add(register, weight)
        for name, operands, result in reversed(steps):
            if result in grads:
                given = tuple(moved[own] for own in operands), moved[result], grads[result]
                for at, grad in pulled_back(name, *given, writer.write, writer.constant).items():
                    add(operands[at], grad)
        new = object.__new__(Tape)
        new._take(writer, np.array([grads.get(at, writer.constant(0.0)) for at in range(size)]))
        return new

    def over(self, positions: np.ndarray) -> np.ndarray:
        """Return a row for each row of ``positions``, which must be contiguous."""
        out = np.empty((len(positions), len(self._results)))
        run(self._instructions, self._registers.copy(), self._results, positions, out)
        return out

    def __call__(self, position: np.ndarray) -> Sequence[np.ndarray]:
        """As a compiled function, with its one output."""
        return [self.over(position[None])[0]]


class _Writer:
    """Follows a graph with registers in place of numbers. Equal constants and equal operations share a register."""

    def __init__(self, size: int) -> None:
        self.size, self.registers = size, [math.nan] * size
        self._constants: dict[str, int] = {}
        self._written: dict[tuple[int, ...], int] = {}
        self._n_numbers = 0
        zero, half, one = map(self.constant, (0.0, 0.5, 1.0))
        write = self.write
        self._derived: dict[str, Callable[..., int]] = {
            "Identity": lambda a: a,
            "Second": lambda _, b: b,
            "Sqr": lambda a: write("Mul", a, a),
            "Reciprocal": lambda a: write("TrueDiv", one, a),
            "Nearest": lambda a: write("Floor", write("Add", a, half)),
            "Clip": lambda a, low, high: write("Minimum", write("Maximum", a, low), high),
            "GT": lambda a, b: write("LT", b, a),
            "GE": lambda a, b: write("LE", b, a),
            "IsNan": lambda a: write("NEQ", a, a),
            "IsInf": lambda a: write("EQ", write("Abs", a), self.constant(math.inf)),
            "AND": lambda a, b: write("Switch", a, write("NEQ", b, zero), zero),
            "OR": lambda a, b: write("Switch", a, one, write("NEQ", b, zero)),
            "Invert": lambda a: write("EQ", a, zero),
        }

    def constant(self, value: float) -> int:
        if (key := float(value).hex()) not in self._constants:
            self._constants[key] = len(self.registers)
            self.registers.append(float(value))
        return self._constants[key]

    def write(self, name: str, *operands: int) -> int:
        if name in self._derived:
            return self._derived[name](*operands)
        if name not in OPERATIONS:
            raise UnsupportedError
        key = (OPERATIONS.index(name), *operands, 0, 0)[:4]
        if key not in self._written:
            self._written[key] = len(self.registers)
            self.registers.append(math.nan)
        return self._written[key]

    def needed_for(self, results: np.ndarray) -> list[tuple[int, ...]]:
        needed, instructions = set(results.tolist()), []
        for key, register in reversed(self._written.items()):
            if register in needed:
                needed.update(key[1:])
                instructions.append((*key, register))
        return instructions[::-1]

    def registers_of(self, value: _Value) -> np.ndarray:
        if isinstance(value, _Varying):
            return value.registers
        self._count(np.size(value))
        return np.reshape([self.constant(own) for own in np.ravel(value).tolist()], np.shape(value)).astype(
            int
        )

    def _count(self, size: int) -> None:
        self._n_numbers += size
        if self._n_numbers > _MOST_NUMBERS:
            raise UnsupportedError

    def map(self, name: str, *values: _Value) -> _Varying:
        entries = np.broadcast(*map(self.registers_of, values))
        self._count(entries.size)
        return _Varying(
            np.array([self.write(name, *map(int, own)) for own in entries], int).reshape(entries.shape)
        )

    def follow(self, graph: Variable, known: dict[Variable, _Value]) -> _Value:
        def value_of(variable: Variable) -> _Value:
            if isinstance(variable, Constant):
                return variable.data
            if variable not in known:
                raise UnsupportedError
            return known[variable]

        for node in toposort([graph], blockers=known):
            if len(node.outputs) > 1 or isinstance(node.op, HasInnerGraph):
                raise UnsupportedError
            known[node.outputs[0]] = self._apply(node, [*map(value_of, node.inputs)])
        return value_of(graph)

    def _apply(self, node: Apply, values: list[_Value]) -> _Value:
        op, (first, *others) = node.op, values or [np.empty(0)]
        is_varying = [isinstance(own, _Varying) for own in values]
        if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
            return reduce(lambda value, holds: self._unless(holds, value), others, first)
        if not any(is_varying):
            return _performed(node, values)
        if isinstance(op, Elemwise):
            return self._elementwise(node, values)
        if isinstance(op, CAReduce) and isinstance(first, _Varying):
            return self._reduced(op, first.registers)
        if isinstance(op, MakeVector):
            return _Varying(np.array([*map(self.registers_of, values)]))
        if isinstance(op, Join):
            return _Varying(np.concatenate([*map(self.registers_of, values)], op.axis))
        if any(is_varying[1:]) or not isinstance(first, _Varying):
            raise UnsupportedError
        if isinstance(op, Shape | Shape_i):
            return _performed(node, [first.registers])
        if isinstance(op, TypeCastingOp) or (isinstance(op, CheckAndRaise) and all(others)):
            return first
        if isinstance(op, _REARRANGING):
            return _Varying(_performed(node, [first.registers, *others]).astype(int))
        raise UnsupportedError

    def _unless(self, holds: _Value, value: _Value) -> _Value:
        if not isinstance(holds, _Varying) and holds:
            return value
        return self.map("Switch", holds, value, np.array(-math.inf))

    def _elementwise(self, node: Apply, values: list[_Value]) -> _Varying:
        name, dtype = type(node.op.scalar_op).__name__, node.outputs[0].dtype
        if name == "Cast" and np.can_cast(node.inputs[0].dtype, dtype):
            name = "Identity"
        # PyTensor's logic works bit by bit, and NumPy's sum of two flags is a flag.
        is_logic = name in ("AND", "OR", "Invert")
        if (is_logic and dtype != "bool") or (name == "Add" and dtype == "bool"):
            raise UnsupportedError
        if name in ("Add", "Mul"):
            return reduce(lambda a, b: self.map(name, a, b), values[1:], self.map("Identity", values[0]))
        return self.map(name, *values)

    def _reduced(self, op: CAReduce, registers: np.ndarray) -> _Varying:
        name, axes = type(op.scalar_op).__name__, range(registers.ndim) if op.axis is None else op.axis
        moved = np.moveaxis(registers, axes, range(len(axes)))
        rows = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
        if not len(rows):
            raise UnsupportedError
        first = _Varying(rows[0])
        first = self.map(name, first, first) if name in ("AND", "OR") else first
        return reduce(lambda total, row: self.map(name, total, _Varying(row)), rows[1:], first)


def _performed(node: Apply, values: Sequence[Any]) -> np.ndarray:
    storage: list[list] = [[None]]
    try:
        node.op.perform(node, values, storage)
    except NotImplementedError as error:
        raise UnsupportedError from error
    return np.asarray(storage[0][0])
