"""The settings of the parameters that may be tried while a model is built, as points of a unit cube."""

from abc import ABC, abstractmethod
from itertools import islice

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_calib.data.input_prior import points_within
from pymc_calib.forward.exact import typed_values
from pymc_calib.models.best_fit import Unknowns
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.graphs import INTERPRETED, joint_draws, static_shape
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.region import Region
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.storage.records import Record

_MOST_SCOUTS = 1024  # A simulator that works at none of so many is given up.
_MOST_DRAWS, _FEWEST_SCOUTS = (
    4000,
    32,
)  # A joint prior of which under 1% is allowed is hardly known by its draws.


class Settings(ABC):
    """``scouts`` (n, size) are spread over all that the prior allows, and so is any first few of them.

    ``allows_start`` is whether the prior has a density where the chains would start.
    """

    scouts: np.ndarray
    allows_start = True

    @abstractmethod
    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the simulator's inputs (points, experiments, inputs)."""

    @abstractmethod
    def allows(self, points: np.ndarray) -> np.ndarray:
        """Return whether the prior has a density at each point."""

    @abstractmethod
    def start_at(self, model: pm.Model, point: np.ndarray) -> None:
        """Make a point the chains' start."""


def settings_of(
    model: pm.Model, observed: ObservationModel, stored: Record, region: Region, inputs: Tensor
) -> Settings:
    """``stored`` is the record of ``add_parameters``, and ``inputs`` (experiments, inputs) are their graph."""
    root, sources = model.root, stored["parameters"].values()
    parents = [_parents(root, root.named_vars[own]) for own in sources if isinstance(own, str)]
    variables = [own for own in root.free_RVs if any(own in each for each in parents)]
    rules = [
        own
        for own in root.potentials
        if _parents(root, own) <= set(variables) and not simulators_behind([own])
    ]
    has_own_rules = any(own.name != model.name_for("calib_bounds") for own in rules)
    if variables and (has_own_rules or sum(map(len, parents)) > len(variables)):
        joint = _Joint(root, variables, rules, inputs)
        if len(joint.scouts) >= _FEWEST_SCOUTS:
            return joint
    return _Independent(observed, stored, region)


def _parents(model: pm.Model, variable: Tensor) -> set[Tensor]:
    return set(ancestors([variable])) & set(model.free_RVs)


class _Independent(Settings):
    """A point holds the quantile of each parameter's own prior."""

    def __init__(self, observed: ObservationModel, stored: Record, region: Region) -> None:
        self._observed, self._sources = observed, stored["parameters"]
        self._unknowns = unknowns = Unknowns(observed, stored, region)
        rng = np.random.default_rng(0)
        self.scouts = (
            points_within(unknowns.violation, _MOST_SCOUTS, unknowns.size, rng)
            if unknowns.size
            else np.empty((1, 0))
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        inputs, aligned = self._observed.forward.inputs, self._observed.aligned
        values = typed_values(inputs, self._unknowns(points))
        values[..., [inputs.find(name) for name in aligned.control_names]] = self._observed.control_values
        for name, source in self._sources.items():
            if not isinstance(source, str):
                values[..., inputs.find(name)] = source
        return values

    def allows(self, points: np.ndarray) -> np.ndarray:
        return self._unknowns.violation(points) == 0

    def start_at(self, model: pm.Model, point: np.ndarray) -> None:
        values, inputs = self(point[None])[0], self._observed.forward.inputs
        for name, source in self._sources.items():
            if isinstance(source, str) and (variable := model.named_vars[source]) in model.free_RVs:
                shape = static_shape(variable)
                own = values[: np.prod(shape, dtype=int), inputs.find(name)]
                model.set_initval(variable, own.reshape(shape).astype(variable.dtype))


class _Joint(Settings):
    """For parameters that depend on each other, such as shares that add up to 1, or that the user's ``rules`` bind.

    A point holds the free ``variables`` behind them, on PyMC's unconstrained scale, within the range of their draws.
    """

    def __init__(self, model: pm.Model, variables: list[Tensor], rules: list[Tensor], inputs: Tensor) -> None:
        self._values = [model.rvs_to_values[own] for own in variables]
        graphs = [model.logp([*variables, *rules]), *model.replace_rvs_by_values([inputs, *variables])]
        self._function = pm.compile(self._values, graphs, mode=INTERPRETED, on_unused_input="ignore")
        self._known: dict[bytes, list[np.ndarray]] = {}
        self._shape, self._variables, start = inputs.type.shape, variables, model.initial_point(random_seed=0)
        self.allows_start = self._is_allowed([start[own.name] for own in self._values])
        transforms = [model.rvs_to_transforms[own] for own in variables]
        unconstrained = [
            pt.as_tensor(each.forward(own, *own.owner.inputs) if each else own, allow_xtensor_conversion=True)
            for own, each in zip(variables, transforms, strict=True)
        ]
        with np.errstate(all="ignore"):  # A draw beyond the bounds has no value on that scale.
            draws = (own for own in joint_draws(unconstrained, _MOST_DRAWS) if self._is_allowed(own))
            kept = list(islice(draws, _MOST_SCOUTS // 4))
        self._shapes = [own.shape for own in kept[0]] if kept else []
        table = np.array([np.concatenate(own, axis=None, dtype=float) for own in kept], ndmin=2)
        self._lower, self._width = (
            table.min(axis=0),
            np.where(np.ptp(table, axis=0), np.ptp(table, axis=0), 1.0),
        )
        self.scouts = (table - self._lower) / self._width

    def _is_allowed(self, values: list[np.ndarray]) -> bool:
        return all(np.isfinite(own).all() for own in values) and bool(np.isfinite(self._function(*values)[0]))

    def _at(self, point: np.ndarray) -> list[np.ndarray]:
        if (key := point.tobytes()) not in self._known:
            ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes])
            pieces = zip(
                np.split(self._lower + self._width * point, ends[:-1]),
                self._shapes,
                self._values,
                strict=True,
            )
            self._known[key] = self._function(
                *(
                    (own if "float" in value.dtype else own.round()).astype(value.dtype).reshape(shape)
                    for own, shape, value in pieces
                )
            )
        return self._known[key]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.reshape([self._at(point)[1] for point in points], (len(points), *self._shape))

    def allows(self, points: np.ndarray) -> np.ndarray:
        return np.isfinite([self._at(point)[0] for point in points])

    def start_at(self, model: pm.Model, point: np.ndarray) -> None:
        for variable, value in zip(self._variables, self._at(point)[2:], strict=True):
            model.set_initval(variable, value)
