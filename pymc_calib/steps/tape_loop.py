"""The one compiled loop that runs any :class:`~pymc_calib.steps.tape.Tape`."""

import math

import numpy as np
from numba import njit

# By the names of PyTensor's scalar Ops. An instruction holds its operation's position here.
OPERATIONS = (
    *(
        "Add",
        "Sub",
        "Mul",
        "TrueDiv",
        "Neg",
        "Switch",
        "LT",
        "LE",
        "EQ",
        "NEQ",
        "Exp",
        "Log",
        "Sigmoid",
        "Softplus",
    ),
    *("Maximum", "Minimum", "Expm1", "Log1p", "Pow", "Sqrt", "Abs", "Floor", "GammaLn", "Erf", "Erfc"),
    "Erfinv",
)


@njit(cache=True, nogil=True, error_model="numpy")
def _erfinv(value: float) -> float:
    """Numba has none. Halley's method, from an approximation that is right to three digits."""
    size = abs(value)
    if not size < 1:
        return value * math.inf if size == 1 else math.nan
    logarithm = math.log1p(-size) + math.log1p(size)
    centre = 4.33 + logarithm / 2
    root = math.sqrt(math.sqrt(centre * centre - 6.8 * logarithm) - centre)
    for _ in range(3):
        miss = math.erf(root) - size if size < 0.5 else 1 - size - math.erfc(root)
        root -= miss / (2 / math.sqrt(math.pi) * math.exp(-root * root) + root * miss)
    return math.copysign(root, value)


@njit(cache=True, nogil=True, error_model="numpy")
def run(
    instructions: np.ndarray, registers: np.ndarray, results: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """For each of the ``rows``, write the ``results`` among the registers into a row of ``out``.

    The registers start with the row, and hold the constants. An instruction is an operation, the registers of three
    operands, and that of its result.
    """
    for row in range(len(rows)):
        for at in range(rows.shape[1]):
            registers[at] = rows[row, at]
        for at in range(len(instructions)):
            code, a, b = instructions[at, 0], registers[instructions[at, 1]], registers[instructions[at, 2]]
            if code == 0:
                value = a + b
            elif code == 1:
                value = a - b
            elif code == 2:
                value = a * b
            elif code == 3:
                value = a / b
            elif code == 4:
                value = -a
            elif code == 5:
                value = b if a != 0 else registers[instructions[at, 3]]
            elif code == 6:
                value = 1.0 if a < b else 0.0
            elif code == 7:
                value = 1.0 if a <= b else 0.0
            elif code == 8:
                value = 1.0 if a == b else 0.0
            elif code == 9:
                value = 1.0 if a != b else 0.0
            elif code == 10:
                value = math.exp(a)
            elif code == 11:
                value = math.log(a)
            elif code == 12:
                value = 1 / (1 + math.exp(-a))
            elif code == 13:
                value = a + math.log1p(math.exp(-a)) if a > 0 else math.log1p(math.exp(a))
            elif code == 14:
                value = a if a > b or a != a else b
            elif code == 15:
                value = a if a < b or a != a else b
            elif code == 16:
                value = math.expm1(a)
            elif code == 17:
                value = math.log1p(a)
            elif code == 18:
                value = a**b
            elif code == 19:
                value = math.sqrt(a)
            elif code == 20:
                value = abs(a)
            elif code == 21:
                value = np.floor(a)
            elif code == 22:
                value = math.lgamma(a)
            elif code == 23:
                value = math.erf(a)
            elif code == 24:
                value = math.erfc(a)
            else:
                value = _erfinv(a)
            registers[instructions[at, 4]] = value
        for at in range(len(results)):
            out[row, at] = registers[results[at]]
