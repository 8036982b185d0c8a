"""Adding the calibrated inputs to a model, each kept within the runs' bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_calib.data.messages import listed
from pymc_calib.data.names import find_distinct_names, variable_names
from pymc_calib.gp.kernel import CATEGORY_HEIGHT
from pymc_calib.models.comparison import Comparison
from pymc_calib.models.distributions import LogUniform, Tensor
from pymc_calib.models.graphs import INTERPRETED, is_distribution, refuse_foreign, static_shape, support
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.storage.records import Record

_PRIOR_DRAWS = 1000
_OUR_NAMES = (
    *("rho", "log_beta", "weight_precision", "nugget_precision", "residual_precision", "noise_precision"),
    *("discrepancy_rho", "discrepancy_log_beta", "discrepancy_precision", "emulator_draw", "modular"),
    *("component", "input", "control", "noise_group", "experiment", "record", "likelihood", "bounds"),
)


class Parameters:
    """Adds a variable to ``model`` for each input that is neither a control nor fixed.

    ``sources`` gives each parameter's name in the posterior, or its fixed values. ``prior_draws`` has draws
    within the bounds for those whose prior is the user's; none if it cannot be drawn from.
    """

    def __init__(self, model: pm.Model, comparison: Comparison, given: Mapping[str, Any] | None) -> None:
        self._model, self._comparison = model, comparison
        self._inputs = comparison.emulation.ensemble.inputs
        self.sources: Record = {}
        self.prior_draws: Record = {}
        self._conditions: dict[str, Tensor] = {}
        chosen = self._by_name(given)
        names = self._variable_names(chosen)
        self._values = {
            name: self._add(name, names[name], chosen.get(name)) for name in comparison.parameter_names
        }
        if self._conditions:
            inside = pt.all(pt.stack(list(self._conditions.values())))
            pm.Potential("calib_bounds", pt.switch(inside, np.float64(0), -np.inf))
        self._draw_priors([name for name, value in chosen.items() if isinstance(value, Variable)])

    def _by_name(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        if given is not None and not hasattr(given, "items"):
            raise TypeError(
                f"parameters must be a dict from input names to variables or numbers, not {given!r}."
            )
        given = {} if given is None else dict(given.items())
        positions = find_distinct_names(given, self._inputs.names, "input in parameters")
        chosen = {self._inputs.names[at]: value for at, value in zip(positions, given.values(), strict=True)}
        if both := [name for name in chosen if name in self._comparison.aligned.control_names]:
            raise ValueError(
                f"{listed(both)} is in both controls and parameters. An input is set, or else calibrated."
            )
        return chosen

    def _variable_names(self, chosen: dict[str, Any]) -> dict[str, str]:
        model = self._model
        own = {value.name for name, value in chosen.items() if self._is_own(name, value)}
        existing = {
            model.name_of(name)
            for name in [*model.root.named_vars, *model.root.coords]
            if name == model.name_for(name)
        }
        needed = [
            name for name in self._comparison.parameter_names if isinstance(chosen.get(name), Variable | None)
        ]
        if forgotten := [
            name
            for name in needed
            if name not in chosen and model.name_for("x")[:-1] + name in model.root.named_vars
        ]:
            raise ValueError(
                f"The model already has a variable named {forgotten[0]!r}. To calibrate with it, pass "
                f"parameters={{{forgotten[0]!r}: variable}}. To keep two apart, give this calibration a name=."
            )
        taken = (existing - {model.name_of(name) for name in own}) | {f"calib_{name}" for name in _OUR_NAMES}
        return dict.fromkeys(self._comparison.parameter_names, "") | variable_names(needed, taken=taken)

    def _is_own(self, name: str, value: Any) -> bool:
        """Whether ``value`` is a variable that the posterior will hold under this input's name."""
        model = self._model
        recorded = isinstance(value, Variable) and value in [*model.root.free_RVs, *model.root.deterministics]
        return recorded and value.name == model.name_for("x")[:-1] + name

    def _add(self, name: str, label: str, value: Any) -> Tensor:
        column = self._inputs.find(name)
        lower, upper = self._inputs.lower[column], self._inputs.upper[column]
        if value is None:
            variable = self._default(name, label, lower, upper)
        elif isinstance(value, Variable):
            variable = self._users(name, label, value, lower, upper)
        else:
            self.sources[name] = self._fixed(name, value)
            return pt.constant(self.sources[name])
        self.sources[name] = variable.name
        return variable

    def _default(self, name: str, label: str, lower: float, upper: float) -> Tensor:
        if name in self._inputs.categories:
            count = len(self._inputs.categories[name])
            return pm.Categorical(label, np.full(count, 1 / count))
        if self._inputs.log[self._inputs.find(name)]:
            return LogUniform(label, lower, upper, default_transform=Interval(lower, upper))
        return pm.Uniform(label, lower, upper)

    def _fixed(self, name: str, value: Any) -> np.ndarray:
        self._check_shape(name, np.shape(value))
        values = self._inputs.to_values({name: np.atleast_1d(value)}, [name])
        if self._inputs.outside(self._inputs.values_to_unit(values, [name]), [name]):
            raise ValueError(
                f"parameters fixes {name!r} at {value}, outside its bounds {self._inputs.bounds[name]}, where the "
                "emulator knows nothing. Check the units, or add runs that cover it."
            )
        return values.reshape(np.shape(value))

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape not in ((), (1,), (self._comparison.n_experiments,)):
            raise ValueError(
                f"parameters[{name!r}] has shape {shape}, but must be one value, or one for each of the "
                f"{self._comparison.n_experiments} experiments."
            )

    def _users(self, name: str, label: str, value: Tensor, lower: float, upper: float) -> Tensor:
        model = self._model
        refuse_foreign(model, value, f"parameters[{name!r}]")
        is_own, is_new = self._is_own(name, value), is_distribution(value)
        tensor = pt.as_tensor(value, allow_xtensor_conversion=True)
        self._check_shape(name, static_shape(tensor))
        if name in self._inputs.categories and np.dtype(value.dtype).kind == "f":
            raise ValueError(
                f"{name!r} is categorical, so its variable must be a whole number, such as a pm.Categorical."
            )
        if is_new:
            # A copy, so that one distribution can serve several parameters independently.
            value = tensor = model.register_rv(
                pm.distributions.shape_utils.change_dist_size(value, (), expand=True), label
            )
        if not (value in model.root.free_RVs and _cut(model.root, value, name, lower, upper)):
            self._conditions[name] = pt.all((tensor >= lower) & (tensor <= upper))
        if is_own or is_new:
            return tensor if tensor.name else tensor.copy(value.name)
        return pm.Deterministic(label, tensor, dims=model.root.named_vars_to_dims.get(value.name))

    def _draw_priors(self, names: list[str]) -> None:
        """Keep draws of the user's priors for the analyses, and use one to move the start within the bounds."""
        root = self._model.root
        for name in names:
            value, (lower, upper) = self._values[name], self._bounds(name)
            parents = [rv for rv in root.free_RVs if rv in set(ancestors([value]))]
            draws = _prior_draws([value, *parents])
            inside = [draw for draw in draws if ((draw[0] >= lower) & (draw[0] <= upper)).all()]
            self.prior_draws[name] = np.array([draw[0] for draw in inside], dtype=float).ravel()
        if self._conditions:
            self._start_inside()

    def _bounds(self, name: str) -> tuple[float, float]:
        column = self._inputs.find(name)
        return self._inputs.lower[column], self._inputs.upper[column]

    def _start_inside(self) -> None:
        root, conditions = self._model.root, pt.stack(list(self._conditions.values()))
        at_start = root.compile_fn(
            root.replace_rvs_by_values([conditions])[0],
            inputs=root.value_vars,
            mode=INTERPRETED,
            on_unused_input="ignore",
        )(root.initial_point(0))
        if at_start.all():
            return
        parents = [rv for rv in root.free_RVs if rv in set(ancestors([conditions]))]
        for met, *values in _prior_draws([conditions, *parents], 20 * _PRIOR_DRAWS):
            if met.all() and all(map(self._is_allowed, parents, values)):
                for parent, value in zip(parents, values, strict=True):
                    root.set_initval(parent, value)
                return
        name = list(self._conditions)[at_start.argmin()]
        raise ValueError(
            f"The prior of {name!r} starts outside its bounds {tuple(map(float, self._bounds(name)))}, and no draw of it fell "
            "inside. Check the units, or give its variables an initval= that lies inside."
        )

    def _is_allowed(self, variable: Tensor, value: np.ndarray) -> bool:
        ends = support(variable, self._model.root.rvs_to_transforms[variable])
        return ends is None or bool(((value > ends[0]) & (value < ends[1])).all())

    def points(self) -> Tensor:
        """Return each experiment's inputs as the kernel's features, raveled."""
        inputs, aligned = self._inputs, self._comparison.aligned
        kernel, ones = self._comparison.emulation.kernel, np.ones(self._comparison.n_experiments)
        columns = []
        for column, code in zip(kernel.input_of_feature, kernel.category_of_feature, strict=True):
            name = inputs.names[column]
            if name in aligned.control_names:
                unit = pt.constant(aligned.unit_controls[:, aligned.control_names.index(name)])
            else:
                unit = ones * to_unit(self._values[name], inputs, column)
            columns.append(unit if code < 0 else np.float64(CATEGORY_HEIGHT) * pt.eq(unit, code))
        return pt.stack(columns, axis=1).ravel()


def to_unit(value: Tensor, inputs: Any, column: int) -> Tensor:
    """Map one input to the unit interval, in a graph. A category keeps its code."""
    ends = np.array([inputs.lower[column], inputs.upper[column]])
    if inputs.names[column] in inputs.categories:
        return value
    value, ends = (pt.log(value), np.log(ends)) if inputs.log[column] else (value, ends)
    return (value - ends[0]) / (ends[1] - ends[0])


def _cut(model: pm.Model, variable: Tensor, name: str, lower: float, upper: float) -> bool:
    """Keep a free variable within bounds through its transform, if that can be done."""
    ends = (
        support(variable, model.rvs_to_transforms[variable])
        if isinstance(variable, pt.TensorVariable)
        else None
    )
    if ends is None:
        return False
    if np.all((ends[0] >= lower) & (ends[1] <= upper)):
        return True
    new_lower, new_upper = np.maximum(ends[0], lower, dtype=float), np.minimum(ends[1], upper, dtype=float)
    if np.any(new_lower >= new_upper):
        raise ValueError(
            f"The prior of {name!r} lies wholly outside its bounds ({lower}, {upper}). Check the units."
        )
    (current,) = model.replace_rvs_by_values([variable])
    start = model.compile_fn(current, inputs=model.value_vars, mode=INTERPRETED, on_unused_input="ignore")(
        model.initial_point(0)
    )
    del model.values_to_rvs[model.rvs_to_values[variable]]
    transform = Interval(bounds_fn=_FixedBounds(new_lower, new_upper))
    model.create_value_var(variable, default_transform=None, transform=transform)
    margin = (new_upper - new_lower) / 20
    if not np.all((start > new_lower + margin / 100) & (start < new_upper - margin / 100)):
        model.set_initval(variable, np.clip(start, new_lower + margin, new_upper - margin))
    return True


class _FixedBounds:
    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self._ends = lower, upper

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return pt.constant(self._ends[0]), pt.constant(self._ends[1])


def _prior_draws(variables: list[Tensor], count: int = _PRIOR_DRAWS) -> Any:
    """Yield joint draws; none for an improper prior, or one that would call a simulator."""
    if simulators_behind(variables):
        return
    draw = compile_graph([], variables, random_seed=0, mode=INTERPRETED)
    try:
        for _ in range(count):
            yield [np.array(value) for value in draw()]
    except NotImplementedError:
        return
