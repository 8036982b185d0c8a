"""The gradient of a tape, as further instructions for the same loop: reverse-mode differentiation."""

import math
from collections.abc import Callable

type Write = Callable[..., int]
type Constant = Callable[[float], int]

_DIFFERENCE = 1e-6  # For GammaLn, whose slope is not among the operations.


def pulled_back(
    name: str, operands: tuple[int, ...], result: int, grad: int, write: Write, constant: Constant
) -> dict[int, int]:
    """Write what one operation adds to the gradient in its operands. Return those registers, by operand's position.

    ``grad`` holds the gradient in its ``result``.
    """
    (a, b, _), zero, one = operands, constant(0.0), constant(1.0)

    def times(slope: int) -> int:
        # The branch that a switch does not take may be infinite.
        return write("Switch", grad, write("Mul", grad, slope), zero)

    def either(condition: int) -> tuple[int, int]:
        return write("Switch", condition, grad, zero), write("Switch", condition, zero, grad)

    match name:
        case "Add":
            return {0: grad, 1: grad}
        case "Sub":
            return {0: grad, 1: write("Neg", grad)}
        case "Neg":
            return {0: write("Neg", grad)}
        case "Mul":
            return {0: times(b), 1: times(a)}
        case "TrueDiv":
            return {0: times(write("TrueDiv", one, b)), 1: times(write("Neg", write("TrueDiv", result, b)))}
        case "Pow":
            lower = write("Mul", b, write("Pow", a, write("Sub", b, one)))
            return {0: times(lower), 1: times(write("Mul", result, write("Log", a)))}
        case "Switch":
            return dict(enumerate(either(a), 1))
        case "Maximum" | "Minimum":
            return dict(enumerate(either(write("EQ", result, a))))
        case "LT" | "LE" | "EQ" | "NEQ" | "Floor":
            return {}
    return {0: times(_slope(name, a, result, write, constant))}


def _slope(name: str, a: int, result: int, write: Write, constant: Constant) -> int:
    one = constant(1.0)
    match name:
        case "Exp":
            return result
        case "Expm1":
            return write("Exp", a)
        case "Log":
            return write("TrueDiv", one, a)
        case "Log1p":
            return write("TrueDiv", one, write("Add", one, a))
        case "Sigmoid":
            return write("Mul", result, write("Sub", one, result))
        case "Softplus":
            return write("Sigmoid", a)
        case "Sqrt":
            return write("TrueDiv", constant(0.5), result)
        case "Abs":
            return write("Switch", write("EQ", result, a), one, constant(-1.0))
        case "Erf" | "Erfc":
            height = constant((2 if name == "Erf" else -2) / math.sqrt(math.pi))
            return write("Mul", height, write("Exp", write("Neg", write("Mul", a, a))))
        case "Erfinv":
            return write("Mul", constant(math.sqrt(math.pi) / 2), write("Exp", write("Mul", result, result)))
    step = write("Mul", a, constant(_DIFFERENCE))
    return write("TrueDiv", write("Sub", write(name, write("Add", a, step)), result), step)
