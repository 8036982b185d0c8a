"""How the inputs are distributed before the observations are seen, as designs and analyses must respect it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.joint_density import JointDensity

# How far each point of a cube is from meeting the constraint: 0 where it does.
type Violation = Callable[[np.ndarray], np.ndarray]

# A prior of which fewer draws fell within the bounds is so vague as to be flat there.
_FEWEST_DRAWS = 200
# Points that are tried before a region counts as thin, and is approached in steps.
_MOST_TRIED, _BATCH = 2**19, 2**12
_SHARE_KEPT, _MOST_STEPS, _SWEEPS = 0.2, 60, 12
# A move's size is log-uniform from here to the cube's side, since the region's width is unknown.
_SMALLEST_MOVE = 0.003
# Two- and three-level designs are factorial: their whole numbers are mere settings.
_MOST_FACTORIAL_LEVELS = 3
_MOST_LABELS = 8  # A whole number with more values is smooth enough to share a density's components.


@dataclass(frozen=True, eq=False)
class InputPrior:
    """A map from uniform points of a *cube* to the inputs' unit cube, and a ``constraint`` on the result.

    An input follows its ``draws``, in the user's units, if it has any; one draw fixes it. Otherwise it is uniform: over
    its range, its categories or, if it is among the ``whole``, its whole numbers. ``correlation`` is that of the
    inputs' normal scores. The inputs of the density ``joint`` follow that together, and their draws are its marginals.
    """

    inputs: InputSpace
    constraint: Constraint = field(default_factory=Constraint)
    draws: Mapping[str, np.ndarray] = field(default_factory=dict)
    whole: Sequence[str] = ()
    correlation: np.ndarray | None = None
    joint: JointDensity | None = None

    def following(
        self,
        draws: Mapping[str, np.ndarray],
        bounds: Mapping[str, tuple[float, float]] | None = None,
        *,
        with_halves: bool = False,
    ) -> "InputPrior":
        """Return it with some inputs distributed as a posterior's joint ``draws``, within any narrower ``bounds``."""
        inputs, names = self.inputs, [name for name, own in draws.items() if np.ptp(own)]
        whole = [
            name for name in names if name in inputs.bounds and (draws[name] == draws[name].round()).all()
        ]
        joint, correlation = None, self.correlation
        if names:
            limits = {name: (inputs.lower[at], inputs.upper[at]) for at, name in enumerate(inputs.names)}
            limits |= bounds or {}
            # A whole number stands for all that rounds to it, so it must not sit on an end.
            limits |= {name: (draws[name].min() - 0.5, draws[name].max() + 0.5) for name in whole}
            points, ends = (np.column_stack([own[name] for name in names]) for own in (draws, limits))
            is_label = [
                name in inputs.categories or (name in whole and len(np.unique(draws[name])) <= _MOST_LABELS)
                for name in names
            ]
            unit, ends = (inputs.values_to_unit(own, names) for own in (points, ends))
            joint = JointDensity.fit(names, unit, ends, np.array(is_label))
            parts = np.array_split(unit, 2) if with_halves else []
            joint = replace(
                joint, halves=[JointDensity.fit(names, own, ends, joint.is_label) for own in parts]
            )
        if correlation is not None:
            is_kept = ~np.isin(inputs.names, list(draws))
            correlation = np.where(np.outer(is_kept, is_kept), correlation, np.eye(len(is_kept)))
        marginals = {
            name: np.repeat(own, -(-_FEWEST_DRAWS // len(own))) if name in names else own[:1]
            for name, own in draws.items()
        }
        whole += [name for name in self.whole if name not in draws]
        return replace(
            self, draws={**self.draws, **marginals}, whole=whole, correlation=correlation, joint=joint
        )

    @property
    def varying(self) -> list[str]:
        """The inputs that are not fixed."""
        return [name for name in self.inputs.names if len(self.draws.get(name, ())) != 1]

    @property
    def ties(self) -> np.ndarray:
        """Whether each input's distribution depends on each other's value, (inputs, inputs)."""
        names = self.inputs.names
        ties = np.zeros((len(names),) * 2, dtype=bool) if self.correlation is None else self.correlation != 0
        for together in [*(own.names for own in self.constraint), self.joint.names if self.joint else ()]:
            is_in = np.isin(names, list(set(together) & set(self.varying)))
            ties |= np.outer(is_in, is_in)
        return ties & ~np.eye(len(names), dtype=bool)

    def marginal(self, shares: np.ndarray, name: str) -> np.ndarray:
        """Return one input's quantiles in the unit interval, or as codes, before the constraint."""
        inputs, draws = self.inputs, np.sort(self.draws.get(name, ()))
        if len(draws) == 1 or len(draws) >= _FEWEST_DRAWS:
            is_discrete = (draws == draws.round()).all()
            values = draws[_part(shares, len(draws))] if is_discrete else _between(draws, shares)
        elif name in inputs.categories:
            return 1.0 * _part(shares, len(inputs.categories[name]))
        elif name in self.whole:
            first, last = np.ceil(inputs.bounds[name][0]), np.floor(inputs.bounds[name][1])
            ends = np.array([first - 0.5, last + 0.5])
            is_log = inputs.log[inputs.names.index(name)]
            values = (np.exp(_between(np.log(ends), shares)) if is_log else _between(ends, shares)).round()
            values = values.clip(first, last)
        else:
            return shares
        return inputs.values_to_unit(values.reshape(-1, 1), [name]).reshape(shares.shape)

    def from_cube(self, cube: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
        """Map points (n, names) that are uniform and independent to the prior's, before the constraint."""
        names = self.inputs.names if names is None else names
        if self.correlation is not None:
            at = [self.inputs.names.index(name) for name in names]
            # An input that is named twice has a value of its own each time.
            is_first = np.array([name not in names[:position] for position, name in enumerate(names)])
            among = np.where(np.outer(is_first, is_first), self.correlation[np.ix_(at, at)], np.eye(len(at)))
            cube = ndtr(ndtri(cube.clip(1e-12, 1 - 1e-12)) @ np.linalg.cholesky(among).T)
        unit = self.from_shares(cube, names)
        if self.joint and (shared := [name for name in self.joint.names if name in names]):
            at = [names.index(name) for name in shared]
            unit[:, at] = self.rounded(self.joint.of(shared).from_cube(cube[:, at]), shared)
        return unit

    def from_shares(self, shares: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
        """Map each column by its own :meth:`marginal`."""
        pairs = zip(shares.T, self.inputs.names if names is None else names, strict=True)
        return np.column_stack([self.marginal(column, name) for column, name in pairs])

    def allows(self, unit: np.ndarray) -> np.ndarray:
        return self.constraint.allows(unit, self.inputs)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return evenly spread points of the prior, in the unit cube."""
        return self.from_cube(self.cube(count, rng))

    def cube(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """As :meth:`draw`, before :meth:`from_cube`."""
        return points_within(
            lambda cube: self.constraint.violation(self.from_cube(cube), self.inputs),
            count,
            len(self.inputs.names),
            rng,
        )

    def snapped(self, unit: np.ndarray) -> np.ndarray:
        """Move each point to the nearest that is within the prior's ranges and has whole numbers where it must."""
        unit = unit.copy()
        for column, name in zip(unit.T, self.inputs.names, strict=True):
            column[:] = column.clip(*self.marginal(np.array([0.0, 1.0]), name))
        return self.rounded(unit, self.inputs.names)

    def rounded(self, unit: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """Return points (n, names) with whole numbers where they must have them."""
        unit = unit.copy()
        for column, name in zip(unit.T, names, strict=True):
            if name in self.whole:
                lower, upper = self.inputs.bounds[name]
                values = (
                    self.inputs.unit_to_values(column, [name]).round().clip(np.ceil(lower), np.floor(upper))
                )
                column[:] = self.inputs.values_to_unit(values, [name])[:, 0]
        return unit

    def values(self, unit: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
        """Return points in the user's units, with whole numbers exactly so."""
        values = self.inputs.unit_to_values(unit, names)
        is_whole = np.isin(self.inputs.names if names is None else names, list(self.whole))
        return np.where(is_whole & np.isclose(values, values.round(), 1e-12, 1e-9), values.round(), values)


def _part(shares: np.ndarray, count: int) -> np.ndarray:
    return (shares * count).astype(int).clip(max=count - 1)


def _between(knots: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.interp(shares, np.linspace(0, 1, len(knots)), knots)


def whole_inputs(values: np.ndarray, inputs: InputSpace) -> list[str]:
    """Name the inputs that are whole numbers in every run, unless the design is a grid, whose levels often are."""
    names = list(inputs.bounds)
    columns = values[:, [inputs.names.index(name) for name in names]]
    levels = [np.unique(column) for column in columns.T]
    n_points = len(np.unique(columns, axis=0))
    if all(len(own) <= _MOST_FACTORIAL_LEVELS for own in levels) or n_points >= np.prod(
        [*map(len, levels)], dtype=float
    ):
        return []
    return [
        name
        for name, own in zip(names, levels, strict=True)
        if (own == own.round()).all()
        and np.abs(own).max() < 2**31
        and np.gcd.reduce(np.diff(own).astype(int)) == 1
    ]


def points_within(violation: Violation, count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return uniform points (count, size) of the part of a cube where the ``violation`` is 0.

    They are the first such points of a Sobol sequence. A part too thin for that is approached by subset simulation.
    """
    from scipy.stats import qmc

    engine, found = qmc.Sobol(size, rng=rng), list[np.ndarray]()
    while sum(map(len, found)) < count and engine.num_generated < max(_MOST_TRIED, count):
        points = engine.random(engine.num_generated or 1 << (count - 1).bit_length())
        found.append(points[violation(points) == 0])
    if len(within := np.vstack(found)) >= count:
        return within[:count]
    points = within if len(within) >= _BATCH * _SHARE_KEPT else points[: max(count, _BATCH)]
    for _ in range(_MOST_STEPS):
        scores = violation(points)
        level = np.quantile(scores, _SHARE_KEPT, method="lower")
        points = np.resize(rng.permutation(points[scores <= level]), (max(count, _BATCH), size))
        wander(points, partial(_is_under, violation, level), np.ones(points.shape, dtype=bool), rng)
        if level == 0:
            return points[:count]
        if np.ptp(scores) <= 1e-6 * level:
            break
    raise ValueError(
        "No inputs were found that meet the constraint, within their bounds and priors. Check its units and its "
        "direction. For an equality, leave one input out, and compute it from the others in the simulator."
    )


def _is_under(violation: Violation, level: float, points: np.ndarray) -> np.ndarray:
    return violation(points) <= level


def wander(
    points: np.ndarray,
    allows: Callable[[np.ndarray], np.ndarray],
    is_free: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Move the free coordinates of a cube's points in place, by steps that keep them uniform where allowed."""
    for column in np.tile(np.flatnonzero(is_free.any(axis=0)), _SWEEPS):
        trial, sizes = points.copy(), _SMALLEST_MOVE ** rng.random(len(points))
        trial[:, column] = (
            points[:, column] + is_free[:, column] * sizes * rng.uniform(-1, 1, len(points))
        ) % 1.0
        points[:, column] = np.where(allows(trial), trial[:, column], points[:, column])
