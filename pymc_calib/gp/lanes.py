"""Neighbouring entries of a matrix's row as one value in compiled code, with ``+``, ``-`` and ``*``.

Numba vectorises only the innermost loop, so it cannot keep a tile of a matrix in registers across one. These can.
Nothing checks their bounds.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Two of the widest registers. Four such sums keep the processor busy, and leave it registers to spare.
LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8

NUMBERS_PER_CACHE_LINE = 8

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_PLACE = types.float64[:, ::1], types.intp, types.intp


class _LanesType(types.Type):
    pass


_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    array = context.make_array(_PLACE[0])(context, builder, matrix)
    offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
    return builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())


def _takes(matrix: Any) -> bool:
    return (matrix.dtype, matrix.ndim, matrix.layout) == (types.float64, 2, "C")


@intrinsic
def load(context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return ``matrix[row, column : column + LANES]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, *arguments), align=8)

    return (_lanes(matrix, *_PLACE[1:]), generate) if _takes(matrix) else None


@intrinsic
def store(context: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    """Set ``matrix[row, column : column + LANES]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, *arguments[:3]), align=8)

    return types.void(*_PLACE, _lanes), generate


@njit(inline="always")
def empty_strip(n_rows: int) -> np.ndarray:
    """Return a matrix ``LANES`` wide that starts on a cache line, so that no register's load spans two."""
    space = np.empty(n_rows * LANES + NUMBERS_PER_CACHE_LINE)
    start = -(np.intp(space.ctypes.data) // space.itemsize) % NUMBERS_PER_CACHE_LINE
    return space[start : start + n_rows * LANES].reshape(n_rows, LANES)


def _define(operation: Any, instruction: str) -> None:
    """Let lanes take ``operation`` with other lanes, or with a number on the right."""

    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda left, right: _lanes if left == _lanes and right in (_lanes, types.float64) else None

    @lower_builtin(operation, _LanesType, _LanesType)
    @lower_builtin(operation, _LanesType, types.float64)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        if signature.args[1] != _lanes:
            first = builder.insert_element(_VECTOR(None), right, ir.IntType(32)(0))
            right = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        return getattr(builder, instruction)(left, right, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
