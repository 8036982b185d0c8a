"""Conditions on a simulator's inputs, held as formulas, so that a result can store them and no code.

A formula is a number, an input's name, or a list of an operation and its arguments: ``["less", "a", 1.0]``.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.names import find_names

type Formula = float | str | list
# The values may be numbers, arrays or tensors.
type ConstraintFunction = Callable[[Mapping[str, Any]], object]

# By NumPy's names: PyTensor's, and the symbol.
_OPERATORS = {
    "logical_or": ("or_", "or"),
    "logical_and": ("and_", "and"),
    "logical_xor": ("xor", "xor"),
    "less": ("lt", "<"),
    "less_equal": ("le", "<="),
    "greater": ("gt", ">"),
    "greater_equal": ("ge", ">="),
    "equal": ("eq", "=="),
    "not_equal": ("neq", "!="),
    "add": ("add", "+"),
    "subtract": ("sub", "-"),
    "multiply": ("mul", "*"),
    "divide": ("true_div", "/"),
    "floor_divide": ("int_div", "//"),
    "remainder": ("mod", "%"),
    "power": ("pow", "**"),
}
_SAME_NAMES = (
    *("sqrt", "square", "exp", "expm1", "log", "log10", "log2", "log1p", "sign", "floor", "ceil", "minimum"),
    *("maximum", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"),
    *("deg2rad", "rad2deg"),
)
_IN_PYTENSOR = (
    {name: own for name, (own, _) in _OPERATORS.items()}
    | {name: name for name in _SAME_NAMES}
    | {"negative": "neg", "absolute": "abs", "logical_not": "invert", "where": "switch", "rint": "round"}
)
_SYNONYMS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
    "fabs": "absolute",
    "radians": "deg2rad",
    "degrees": "rad2deg",
}
_TRUE: Formula = ["logical_not", 0.0]
_TRUE_OR_FALSE = (*list(_OPERATORS)[:9], "logical_not")
# A chain of comparisons takes one path for each, so this is plenty; a loop on the inputs' values may never end.
_MOST_PATHS = 200


@dataclass(frozen=True, eq=False)
class Constraint:
    """Conditions that must all hold. Values are in the user's units, with codes for the categories."""

    conditions: Sequence[Formula] = ()

    @classmethod
    def of(cls, function: ConstraintFunction | None, inputs: InputSpace) -> Self:
        """Return the formula of a user's function, which is found by calling it with stand-ins."""
        if function is None:
            return cls()
        if not callable(function):
            raise TypeError(
                f"constraint must be a function, such as lambda p: p['a'] < p['b'], not {function!r:.80}."
            )
        try:
            formula = _traced(function, inputs)
        except (TypeError, NotImplementedError, AttributeError) as error:
            if (from_graph := _traced_by_pytensor(function, inputs)) is None:
                raise TypeError(
                    f"The constraint cannot be written down as a formula ({error}). It gets a mapping of the inputs' "
                    "names to values. Use arithmetic, comparisons, &, |, ~ and NumPy's elementwise functions, such "
                    "as np.sqrt rather than math.sqrt."
                ) from error
            formula = from_graph
        if not _is_true_or_false(formula):
            raise ValueError(
                f"The constraint must give true or false, but gives {_text(formula)}. Compare it with its limit."
            )
        return cls(_conjuncts(formula))

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def __and__(self, other: "Constraint") -> "Constraint":
        return Constraint([*self.conditions, *other.conditions])

    def including(self, other: "Constraint") -> "Constraint":
        """As ``&``, without the conditions that it has already."""
        return self & Constraint([own for own in other.conditions if own not in self.conditions])

    def __iter__(self) -> Iterator["Constraint"]:
        return (Constraint([own]) for own in self.conditions)

    def __str__(self) -> str:
        return " and ".join(_text(own, within="logical_and") for own in self.conditions)

    @property
    def names(self) -> list[str]:
        """The inputs that it depends on."""
        return list(dict.fromkeys(name for own in self.conditions for name in _names(own)))

    def on(self, names: Collection[str]) -> "Constraint":
        """Return the conditions that depend on any of these inputs."""
        return Constraint([own for own in self.conditions if set(_names(own)) & set(names)])

    def holds(self, values: Mapping[str, Any], library: ModuleType = np) -> Any:
        """Return where it is true. ``library`` is NumPy, or ``pytensor.tensor`` for a graph."""
        formula = reduce(lambda first, second: ["logical_and", first, second], self.conditions, _TRUE)
        with np.errstate(all="ignore"):
            return _value(formula, values, library)

    def allows(self, unit: np.ndarray, inputs: InputSpace) -> np.ndarray:
        """Return whether it is true at each point (..., inputs) of the unit cube."""
        return self.violation(unit, inputs) == 0

    def violation(self, unit: np.ndarray, inputs: InputSpace) -> np.ndarray:
        """Return 0 for each point where it is true, and elsewhere more, the farther its inequalities are off."""
        if not (names := self.names):
            return np.full(unit.shape[:-1], 1.0 - self.holds({}))
        values = inputs.unit_to_values(unit[..., [inputs.names.index(name) for name in names]], names)
        # A whole number or a decimal must survive its trip through the unit cube.
        nearest = values.round(9)
        values = np.where(np.abs(values - nearest) <= 1e-13 * np.abs(values), nearest, values)
        by_name = dict(zip(names, values.T, strict=True))
        with np.errstate(all="ignore"):
            return np.reshape(sum(_violation(own, by_name) for own in self.conditions), unit.shape[:-1])


def _violation(formula: Formula, values: Mapping[str, np.ndarray]) -> np.ndarray:
    if not isinstance(formula, list) or not formula[0].startswith(("less", "greater")):
        return 1.0 * (_value(formula, values, np) == 0)
    first, second = (_value(own, values, np) * 1.0 for own in formula[1:])
    return np.where(
        getattr(np, formula[0])(first, second), 0.0, np.fmin(np.abs(first - second), 1e300) + 1e-300
    )


def _value(formula: Formula, values: Mapping[str, Any], library: ModuleType) -> Any:
    if not isinstance(formula, list):
        return values[formula] if isinstance(formula, str) else np.float64(formula)

    def function(name: str) -> Callable:
        own = _IN_PYTENSOR[name]  # A stored formula can name nothing else.
        return getattr(library, name if library is np else own)

    name, arguments = formula[0], [_value(own, values, library) for own in formula[1:]]
    if name.startswith("logical"):
        return function(name)(*(function("not_equal")(own, 0) for own in arguments))
    return function(name)(*(own * np.float64(1) for own in arguments))


def _names(formula: Formula) -> list[str]:
    if isinstance(formula, list):
        return [name for own in formula[1:] for name in _names(own)]
    return [formula] if isinstance(formula, str) else []


def _conjuncts(formula: Formula) -> list[Formula]:
    if isinstance(formula, list) and formula[0] == "logical_and":
        return [part for own in formula[1:] for part in _conjuncts(own)]
    return [] if formula == 1.0 else [formula]


def _is_true_or_false(formula: Formula) -> bool:
    if not isinstance(formula, list):
        return formula in (0.0, 1.0)
    if formula[0] in ("where", "multiply"):
        return all(map(_is_true_or_false, formula[-2:]))
    return formula[0] in _TRUE_OR_FALSE


def _text(formula: Formula, within: str | None = None) -> str:
    if not isinstance(formula, list):
        return formula if isinstance(formula, str) else f"{formula:.6g}"
    name, *arguments = formula
    if name not in _OPERATORS:
        return f"{name.removeprefix('logical_')}({', '.join(map(_text, arguments))})"
    order = list(_OPERATORS)
    first, second = _text(arguments[0], "add" if name == "subtract" else name), _text(arguments[1], name)
    if name in ("subtract", "divide") and isinstance(arguments[1], list) and arguments[1][0] == name:
        second = f"({second})"
    text = f"{first} {_OPERATORS[name][1]} {second}"
    return f"({text})" if within and order.index(name) < order.index(within) else text


class _StandIn(NDArrayOperatorsMixin):
    """Writes down what is done to it. ``decide`` says which way Python's ``if``, ``and`` and ``or`` go."""

    def __init__(self, formula: Formula, decide: Callable[[Formula], bool], labels: Sequence = ()) -> None:
        self.formula, self._decide, self._labels = formula, decide, labels

    def __bool__(self) -> bool:
        return self._decide(self.formula)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        name = _SYNONYMS.get(ufunc.__name__, ufunc.__name__)
        if method == "reduce" or name == "positive":  # It is a single value.
            return self
        if any(np.ndim(own) for own in arguments):
            boxed = (np.array(own, dtype=object) for own in arguments)
            return np.frompyfunc(ufunc, ufunc.nin, 1)(*boxed)
        if name == "hypot":
            return np.sqrt(arguments[0] ** 2 + arguments[1] ** 2)
        if method != "__call__" or name not in _IN_PYTENSOR:
            raise TypeError(f"np.{ufunc.__name__} is not supported")
        return _StandIn([name, *map(self._argument, arguments)], self._decide)

    def __getattr__(self, name: str) -> Callable:
        """NumPy calls these methods on the entries of an array of objects."""
        if name not in _SAME_NAMES:
            raise AttributeError(f"an input has no attribute {name!r}")
        return lambda *others: getattr(np, name)(self, *others)

    def _argument(self, value: Any) -> Formula:
        if self._labels and not isinstance(value, _StandIn):
            return float(find_names([value], self._labels, f"category of {self.formula!r}")[0])
        return _formula_of(value)


def _formula_of(value: Any) -> Formula:
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    if isinstance(value, _StandIn):
        return value.formula
    if not isinstance(value, Real):
        raise TypeError(f"it gives or uses a {type(value).__name__}")
    return float(value)


class _ByName(dict):
    """Forgives spaces and letter case, and explains an unknown name."""

    def __missing__(self, name: str) -> Any:
        return list(self.values())[find_names([name], list(self), "input in the constraint")[0]]


def _traced(function: ConstraintFunction, inputs: InputSpace) -> Formula:
    """Call the function once for each path through its branches, and join what the paths give."""
    n_paths = 0

    def follow(choices: list[bool]) -> Formula:
        nonlocal n_paths
        asked: list[Formula] = []

        def decide(condition: Formula) -> bool:
            asked.append(condition)
            if max(len(asked), n_paths) > _MOST_PATHS:
                raise TypeError("it has too many branches")
            return len(asked) > len(choices) or choices[len(asked) - 1]

        labels = inputs.categories
        formula = _formula_of(
            function(_ByName({name: _StandIn(name, decide, labels.get(name, ())) for name in inputs.names}))
        )
        n_paths += 1
        taken = choices + [True] * (len(asked) - len(choices))
        for at in reversed(range(len(choices), len(asked))):
            other = follow([*taken[:at], False])
            other = 0.0 if other == asked[at] else other
            formula = 1.0 if formula == asked[at] else formula
            is_plain = other == 0.0 and _is_true_or_false(formula)
            formula = (
                ["logical_and", asked[at], formula] if is_plain else ["where", asked[at], formula, other]
            )
        return formula

    return follow([])


def _traced_by_pytensor(function: ConstraintFunction, inputs: InputSpace) -> Formula | None:
    """Read the graph of a function that is written with ``pm.math``. Return None if that cannot be done."""
    import pytensor.tensor as pt

    scalar_ops = {
        type(getattr(getattr(pt, own), "scalar_op", None)): name for name, own in _IN_PYTENSOR.items()
    }
    scalar_ops[type(pt.where(pt.scalar() > 0, 0, 1).owner.op.scalar_op)] = "where"

    def read(variable: Any) -> Formula:
        if variable.owner is None:
            return variable.name or float(variable.data)
        name, arguments = scalar_ops[type(variable.owner.op.scalar_op)], [*map(read, variable.owner.inputs)]
        if name in _OPERATORS:
            return reduce(lambda first, second: [name, first, second], arguments)
        return [name, *arguments]

    try:
        return read(function(_ByName({name: pt.dscalar(name) for name in inputs.names})))
    except (TypeError, NotImplementedError, AttributeError, KeyError):
        return None
