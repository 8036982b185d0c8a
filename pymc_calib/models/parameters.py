"""Adding the calibrated inputs to a model, each kept within the runs' bounds and region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval
from pytensor.graph.basic import Variable

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.joint_density import JointDensity
from pymc_calib.data.messages import listed
from pymc_calib.data.names import find_distinct_names, variable_names
from pymc_calib.data.pairing import in_order, order_of
from pymc_calib.forward.draws import spaced
from pymc_calib.gp.kernel import CATEGORY_HEIGHT, Features
from pymc_calib.models.distributions import LogUniform, Tensor
from pymc_calib.models.graphs import (
    DRAWS_KEPT,
    cut,
    is_distribution,
    prior_draws_within,
    refuse_foreign,
    score_correlation,
    start_where,
    static_shape,
)
from pymc_calib.models.joint_prior import add_jointly
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.region import Region, central_values, condition, spread_over_zone
from pymc_calib.models.stored_priors import stored_variable
from pymc_calib.storage.records import Record

_OUR_NAMES = (
    *("rho", "log_beta", "weight_precision", "nugget_precision", "residual_precision", "noise_precision"),
    *("discrepancy_rho", "discrepancy_log_beta", "discrepancy_precision", "emulator_draw", "modular"),
    *(
        "component",
        "input",
        "control",
        "noise_group",
        "record",
        "notes",
        "observations",
        "likelihood",
        "bounds",
        "outputs",
        "observation",
    ),
    *(
        "noise_sd",
        "noise_growth",
        "discrepancy_roughness",
        "discrepancy_length",
        "coordinate",
        "failure_draw",
    ),
)


@dataclass(frozen=True, eq=False)
class Shared:
    """A variable that the model has already, for the same parameter in other experiments."""

    variable: Tensor
    prior_draws: np.ndarray | None


def add_parameters(
    model: pm.Model, observed: ObservationModel, given: Mapping[str, Any] | None, region: Region | None = None
) -> tuple[Tensor, Record, Record]:
    """Add a variable for each input that is neither a control nor fixed. Return the raveled points, and two records.

    In the first, ``parameters`` gives each one's name in the posterior, or its fixed values. ``prior_draws`` has draws
    within the bounds for those whose prior is the user's; none if it cannot be drawn from. ``region``, if it is there,
    has the conditions that were ``stated`` and ``found``, the priors' ``correlation``, the ``joint`` density of an
    earlier result, and the variables that are ``emulated`` in place of parameters that are spread over failed runs.

    The second has the *origins*: for each sampled input, the free ``variable`` behind it and any stored ``prior``.
    """
    region = region or Region()
    adder, inputs, aligned = _Adder(model, observed, region), observed.forward.inputs, observed.aligned
    values, ones = adder.add_all(given), np.ones(observed.n_experiments)
    units = [
        pt.constant(aligned.unit_controls[:, aligned.control_names.index(name)])
        if name in aligned.control_names
        else ones * to_unit(values[name], inputs, column)
        for column, name in enumerate(inputs.names)
    ]
    adder.spread(values, units)
    record = {"parameters": adder.sources, "prior_draws": adder.prior_draws}
    record |= {"region": adder.region} if adder.region else {}
    return to_points(units, observed.forward.features).ravel(), record, adder.origins


def rows_of_batches(later_counts: Sequence[int], n_experiments: int) -> list[slice]:
    """Return the experiments of each batch. The first has those that the later ones leave."""
    counts = [n_experiments - sum(later_counts), *later_counts]
    return [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def batches_of(record: Record, n_experiments: int) -> list[tuple[slice, Record]]:
    """Return the experiments and the ``parameters`` of a record, and of each of its later ``batches``."""
    later = record.get("batches", [])
    rows = rows_of_batches([own["count"] for own in later], n_experiments)
    return [(at, own["parameters"]) for at, own in zip(rows, [record, *later], strict=True)]


class _Adder:
    def __init__(self, model: pm.Model, observed: ObservationModel, region: Region) -> None:
        self._model, self._observed, self._inputs = model, observed, observed.forward.inputs
        self._prefix = model.prefix and f"{model.prefix}::"
        self.sources: Record = {}
        self.prior_draws: Record = {}
        self.origins: Record = {}
        self.region, self._region = region.to_record(), region
        self._conditions: dict[str, Tensor] = {}
        self._priors: dict[str, Tensor] = {}
        self._spread_labels: dict[str, str] = {}

    def add_all(self, given: Mapping[str, Any] | None) -> dict[str, Tensor]:
        chosen = self._by_name(given)
        earlier = next((own for own in chosen.values() if isinstance(own, InputPrior)), None)
        if earlier:
            # A category or a whole number may have one value in all the draws.
            sure = {name: own for name, own in earlier.draws.items() if len(own) == 1}
            chosen |= dict.fromkeys(earlier.draws)
            chosen |= {
                name: self._inputs.from_values(own[None], [name]).iloc[0, 0] for name, own in sure.items()
            }
        names = self._variable_names(chosen)
        zone = self._region.zone
        # A variable of the user's model may serve other terms, so only those that are made here can be replaced.
        ours = [
            name
            for name in names
            if name not in chosen or chosen[name] is None or is_distribution(chosen[name])
        ]
        if zone is not None and any(self._inputs.names[column] in ours for column in zone.columns):
            self._spread_labels = {name: names[name] for name in ours}
            names |= {name: f"calib_{names[name]}_emulated" for name in ours}
        inherited = self._inherit(earlier, names) if earlier else {}
        values = {
            name: self._add(name, names.get(name, name), chosen.get(name), inherited.get(name))
            for name in self._observed.parameter_names
        }
        if (among := score_correlation([*self._priors.values()])) is not None:
            at, self.region["correlation"] = (
                [*map(self._inputs.find, self._priors)],
                np.eye(len(self._inputs.names)),
            )
            self.region["correlation"][np.ix_(at, at)] = among
        self._keep_to_region(values)
        if self._conditions:
            inside = pt.all(pt.stack(list(self._conditions.values())))
            pm.Potential("calib_bounds", pt.switch(inside, np.float64(0), -np.inf))
            start_where(self._model.root, self._conditions)
        return values

    def _inherit(self, earlier: InputPrior, labels: dict[str, str]) -> dict[str, Tensor]:
        """Add the variables that follow an earlier result, and take over its constraint."""
        self._region = replace(self._region, stated=self._region.stated.including(earlier.constraint))
        self.region |= self._region.to_record() | (
            {"joint": earlier.joint.to_record()} if earlier.joint else {}
        )
        variables = add_jointly(earlier, labels)
        for name in variables:
            self.prior_draws[name] = earlier.draws[name][spaced(len(earlier.draws[name]), DRAWS_KEPT)]
        return variables

    @property
    def _prior(self) -> InputPrior:
        return prior_of(self._inputs, self.sources, self.prior_draws, self.region)

    def _keep_to_region(self, values: dict[str, Tensor]) -> None:
        root, aligned = self._model.root, self._observed.aligned
        free = [name for name, source in self.sources.items() if isinstance(source, str)]
        if (inside := condition(self._region, self._prior, aligned, values, free)) is None:
            return
        constraint, start = self._prior.constraint.on(free), central_values(self._prior, aligned)
        self._conditions[f"the parameters, which must have {constraint},"] = inside
        for name in set(constraint.names) & set(free):
            if (variable := root.named_vars[self.sources[name]]) in root.free_RVs:
                root.set_initval(variable, np.full(static_shape(variable), start[name], variable.dtype))

    def spread(self, values: dict[str, Tensor], units: list[Tensor]) -> None:
        """Add the parameters that are reported in place of the ``values`` that the emulator sees."""
        if not self._spread_labels or self._region.zone is None:
            return
        spread = spread_over_zone(self._region.zone, self._prior, self._observed.aligned, units)
        self.region["emulated"] = {name: self.sources[name] for name in self._spread_labels}
        for name, label in self._spread_labels.items():
            own = values[name]
            reported = own if spread is None else pt.switch(spread[0], spread[1][name].astype(own.dtype), own)
            self.sources[name] = pm.Deterministic(label, reported).name

    def _by_name(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        if given is not None and not hasattr(given, "items"):
            raise TypeError(
                f"parameters must be a dict from input names to variables or numbers, or a result, not {given!r}."
            )
        given = {} if given is None else dict(given.items())
        positions = find_distinct_names(given, self._inputs.names, "input in parameters")
        chosen = {self._inputs.names[at]: value for at, value in zip(positions, given.values(), strict=True)}
        chosen = {name: self._tidied(name, value) for name, value in chosen.items()}
        if both := [name for name in chosen if name in self._observed.aligned.control_names]:
            raise ValueError(
                f"{listed(both)} is in both controls and parameters. An input is set, or else calibrated."
            )
        return chosen

    def _tidied(self, name: str, value: Any) -> Any:
        if isinstance(value, InputPrior | Shared):
            return value
        if isinstance(value, list | tuple) and any(isinstance(each, Variable) for each in value):
            return pt.stack(value)
        if isinstance(value, tuple) and len(value) == 2:
            raise ValueError(
                f"parameters[{name!r}] is the pair {value}. For a range, use pm.Uniform.dist{value}; for a fixed "
                "value in each of two experiments, use a list."
            )
        return in_order(value, self._observed.aligned.experiment_labels, f"parameters[{name!r}]")

    def _variable_names(self, chosen: dict[str, Any]) -> dict[str, str]:
        root, prefix = self._model.root, self._prefix
        existing = {
            name.removeprefix(prefix) for name in [*root.named_vars, *root.coords] if name.startswith(prefix)
        }
        for name in self._observed.parameter_names:
            if chosen.get(name) is None and prefix + name in root.named_vars:
                raise ValueError(
                    f"The model already has a variable named {name!r}. To calibrate with it, pass "
                    f"parameters={{{name!r}: variable}}. To keep two apart, give this calibration a name=."
                )
        own = {name for name, value in chosen.items() if self._is_own(name, value)}
        needed = [
            name for name in self._observed.parameter_names if isinstance(chosen.get(name), Variable | None)
        ]
        return variable_names(needed, taken=(existing - own) | {f"calib_{name}" for name in _OUR_NAMES})

    def _is_own(self, name: str, value: Any) -> bool:
        """Whether ``value`` is a variable that the posterior will hold under this input's name."""
        root = self._model.root
        is_recorded = isinstance(value, Variable) and value in [*root.free_RVs, *root.deterministics]
        return is_recorded and value.name == self._prefix + name

    def _add(self, name: str, label: str, value: Any, inherited: Tensor | None) -> Tensor:
        column = self._inputs.find(name)
        lower, upper = self._inputs.lower[column], self._inputs.upper[column]
        if inherited is not None:
            variable, prior = inherited, "joint"
        elif value is None:
            variable = self._default(name, label, lower, upper)
            prior = "logarithmic" if self._inputs.log[column] else "even"
        elif isinstance(value, Shared):
            variable, prior = self._shared(name, value, lower, upper), None
        elif isinstance(value, Variable):
            variable, prior = self._users(name, label, value, lower, upper), None
        else:
            self.sources[name] = self._fixed(name, value)
            return pt.constant(self.sources[name])
        self.sources[name] = variable.name
        self.origins.setdefault(name, {"variable": variable.name, "prior": prior})
        return variable

    def _shared(self, name: str, shared: Shared, lower: float, upper: float) -> Tensor:
        self._cut(name, shared.variable, shared.variable, lower, upper)
        if (draws := shared.prior_draws) is not None:
            self.prior_draws[name] = draws[(draws >= lower) & (draws <= upper)]
        return shared.variable

    def _cut(self, name: str, value: Tensor, tensor: Tensor, lower: float, upper: float) -> None:
        if not cut(self._model.root, value, name, lower, upper):
            inside = pt.all((tensor >= lower) & (tensor <= upper))
            self._conditions[f"{name!r}, whose bounds are ({lower}, {upper}),"] = inside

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
                f"parameters fixes {name!r} at {value}, outside its bounds {self._inputs.bounds[name]}. Check the "
                "units, or widen the bounds. An emulator then needs runs that cover them."
            )
        return values.reshape(np.shape(value))

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape not in ((), (1,), (self._observed.n_experiments,)):
            raise ValueError(
                f"parameters[{name!r}] has shape {shape}, but must be one value, or one for each of the "
                f"{self._observed.n_experiments} experiments."
            )

    def _users(self, name: str, label: str, value: Tensor, lower: float, upper: float) -> Tensor:
        model = self._model
        refuse_foreign(model, value, f"parameters[{name!r}]")
        is_recorded = self._is_own(name, value) or is_distribution(value)
        if is_distribution(value):
            # A copy, so that one distribution can serve several parameters independently.
            value = model.register_rv(change_dist_size(value, (), expand=True), label)
        tensor = pt.as_tensor(value, allow_xtensor_conversion=True)
        self._check_shape(name, static_shape(tensor))
        if name in self._inputs.categories and np.dtype(value.dtype).kind == "f":
            raise ValueError(
                f"{name!r} is categorical, so its variable must be a whole number, such as a pm.Categorical."
            )
        if isinstance(value, pt.TensorVariable) and value in model.root.free_RVs:
            self.origins[name] = {
                "variable": value.name,
                "prior": stored_variable(model.root, value, lower, upper),
            }
        self._cut(name, value, tensor, lower, upper)
        self.prior_draws[name] = prior_draws_within(tensor, name, lower, upper)
        self._priors[name] = tensor
        dims = model.root.named_vars_to_dims.get(value.name)
        if not is_recorded:
            tensor = pm.Deterministic(label, tensor, dims=dims)
        own_labels = model.root.coords.get(dims[0]) if dims else None
        order = own_labels and order_of(own_labels, self._observed.aligned.experiment_labels)
        if order is not None and (np.diff(order) < 0).any():
            self.origins.pop(name, None)
            return pm.Deterministic(f"calib_{label}_by_experiment", tensor[order])
        return tensor if tensor.name else tensor.copy(value.name)


def prior_of(inputs: InputSpace, sources: Record, prior_draws: Record, region: Record) -> InputPrior:
    """Return the inputs' prior, from what :func:`add_parameters` records. One fixed by experiment keeps its range."""
    fixed = {name: np.unique(own) for name, own in sources.items() if not isinstance(own, str)}
    draws = {name: own for name, own in prior_draws.items() if len(own) > 1}
    whole = [name for name, own in draws.items() if name in inputs.bounds and (own == own.round()).all()]
    constraint = Constraint([*region.get("stated", ()), *region.get("found", ())])
    draws |= {name: own for name, own in fixed.items() if len(own) == 1}
    tied = [name for name in region.get("joint", {}).get("names", ()) if name not in fixed]
    joint = JointDensity.from_record(region["joint"]).of(tied) if tied else None
    return InputPrior(inputs, constraint, draws, whole, region.get("correlation"), joint)


def to_points(units: list[Tensor], features: Features) -> Tensor:
    """As calling ``features``, in a graph, with each input's values in the unit interval."""
    pairs = zip(features.input, features.category, strict=True)
    height = np.float64(CATEGORY_HEIGHT)
    return pt.stack(
        [units[own] if code < 0 else height * pt.eq(units[own], code) for own, code in pairs], axis=-1
    )


def to_unit(value: Tensor, inputs: InputSpace, column: int) -> Tensor:
    """Map one input to the unit interval, in a graph. A category keeps its code."""
    ends = np.array([inputs.lower[column], inputs.upper[column]])
    if inputs.names[column] in inputs.categories:
        return value
    value, ends = (pt.log(value), np.log(ends)) if inputs.log[column] else (value, ends)
    return (value - ends[0]) / (ends[1] - ends[0])
