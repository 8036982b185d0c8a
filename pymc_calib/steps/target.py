"""A model flattened for the samplers: its log density as a function of one vector, the *position*."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.exceptions import SamplingError
from pymc.logprob.transforms import IntervalTransform
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_calib.models.abc.learned import learned_terms
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.simulators.pymc_private import DirectFunction
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.steps.learned import SECONDS_PER_POINT, Learned, LearnedPart
from pymc_calib.steps.likelihood import Part, seconds_per_point, sketch_of
from pymc_calib.steps.tape import Tape, UnsupportedError

type Point = Mapping[str, np.ndarray]
# Terms of the log density, each under the random variable or the Potential that it belongs to.
type Terms = dict[Variable, Variable]


class Target:
    """The layout of a position, and the model's graph compiled as a function of it.

    A position holds ``value_vars``, raveled and on PyMC's unconstrained scale, and then the model's other
    variables. An integer variable takes the whole number nearest to its coordinate, so that one set of moves
    serves every variable.

    The emulators' ``likelihoods`` are set apart: the graph gives only their inputs, and a :class:`State`
    evaluates them with cached factors. So are the ``learned`` ones, which it evaluates in batches. A point costs
    about ``seconds_per_point``, and one call of each of the ``simulators``, unless the priors rule it out.
    """

    def __init__(self, model: pm.Model, value_vars: Sequence[Variable] | None = None) -> None:
        self.own = list(model.value_vars if value_vars is None else value_vars)
        self.variables = [*self.own, *(var for var in model.value_vars if var not in self.own)]
        self.initial_point = model.initial_point(random_seed=0)
        self.shapes = [self.initial_point[var.name].shape for var in self.variables]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.spans = spans_of(self.sizes)
        # As ArviZ names a variable's entries, where they have no coordinates.
        self.labels = [
            model.values_to_rvs[var].name + (str(list(entry)) if shape else "")
            for var, shape in zip(self.variables, self.shapes, strict=True)
            for entry in np.ndindex(shape)
        ]
        self.size, self.n_own = sum(self.sizes), sum(self.sizes[: len(self.own)])
        self.integer = np.repeat([is_integer(var) for var in self.variables], self.sizes)
        transforms = (model.rvs_to_transforms[model.values_to_rvs[var]] for var in self.variables)
        self.is_bounded = np.repeat([isinstance(own, IntervalTransform) for own in transforms], self.sizes)
        self.has_integers = bool(self.integer.any())
        self._compile_density(model)

    def _compile_density(self, model: pm.Model) -> None:
        self._gates: list[DirectFunction]
        self._function: DirectFunction | Tape
        apart = self._set_apart(model)
        self.likelihoods = [
            node.op.likelihood for term, node in likelihood_terms(model).items() if term in apart
        ]
        self.learned = [Learned.of(model, term) for term in learned_terms(model) if term in apart]
        self.slices = spans_of(
            [own.size for own in self.likelihoods] + [own.size for own in self.learned], first=1
        )
        self.seconds_per_point = seconds_per_point(self.likelihoods) + SECONDS_PER_POINT * len(self.learned)
        terms, inputs = terms_of(model, without=apart), model.replace_rvs_by_values(list(apart.values()))
        self.simulators = simulators_behind([*terms.values(), *inputs])
        *gates, last = in_stages(model, terms)
        if not self.simulators:  # Then one graph is quickest, and only an integer needs checking before it.
            gates, last = gates[:1], terms
        if (
            (self.likelihoods or self.learned)
            and not self.simulators
            and (tape := self._taped(model, terms, inputs))
        ):
            self._gates, self._function = [], tape
            return
        self._gates = [self.compile([total(gate.values())]) for gate in gates if gate]
        self._function = self.compile(self._outputs(model, terms, total(last.values()), inputs))

    @property
    def tape(self) -> Tape | None:
        return self._function if isinstance(self._function, Tape) else None

    @cached_property
    def sketch(self) -> "Target":
        """The same target with the forward models' sketches."""
        new = copy.copy(self)
        new.likelihoods = [*map(sketch_of, self.likelihoods)]
        new.seconds_per_point += seconds_per_point(new.likelihoods) - seconds_per_point(self.likelihoods)
        return new

    def _taped(self, model: pm.Model, terms: Terms, inputs: list[Variable]) -> Tape | None:
        """Return the graph as a tape, if it can be one. That indexes by no variable, so it needs no gate."""
        places = {
            var: np.arange(span.start, span.stop).reshape(shape)
            for var, span, shape in zip(self.variables, self.spans, self.shapes, strict=True)
        }
        # Data may be changed between runs, but a length may not.
        lengths = {
            own: own.get_value() for own in model.dim_lengths.values() if isinstance(own, SharedVariable)
        }
        # Unrewritten, a prior underflows only where it is negligible, but other terms may be of any size.
        priors = [term for owner, term in terms.items() if owner in model.free_RVs]
        if others := [term for term in terms.values() if term not in priors]:
            others = rewrite_graph(clone_replace(others), include=("canonicalize", "stabilize"))
        graph, *more = self._outputs(model, terms, total([*priors, *others]), inputs)
        with suppress(UnsupportedError):
            return None if more else Tape(graph, self.size, places, lengths)
        return None

    def _set_apart(self, model: pm.Model) -> dict[Variable, Variable]:
        """Return the terms that the graph leaves out, each with the vector that it depends on."""
        emulated = {term: node.inputs[0] for term, node in likelihood_terms(model).items()}
        return emulated | {term: term.owner.inputs[-1] for term in learned_terms(model)}

    def _outputs(
        self, model: pm.Model, terms: Terms, logp: Variable, inputs: list[Variable]
    ) -> list[Variable]:
        """Return what :meth:`outputs_at` computes. The first entry of the first must be ``logp``."""
        return [pt.concatenate([logp[None], *inputs])]

    def compile(
        self, graphs: list[Variable], given: Mapping[Variable, tuple[int, ...]] | None = None
    ) -> DirectFunction:
        """Compile graphs of the value variables as a function of a position, which must be contiguous.

        ``given`` has parts of the graphs, with their shapes, whose values follow the position in that vector.
        """
        shapes = dict(zip(self.variables, self.shapes, strict=True)) | dict(given or {})
        spans = spans_of([*map(math.prod, shapes.values())])
        position, pieces = pt.vector(shape=(spans[-1].stop,), dtype="float64"), {}
        for (var, shape), span in zip(shapes.items(), spans, strict=True):
            piece = position[span].reshape(shape) if shape else position[span.start]
            piece = pt.floor(piece + 0.5) if is_integer(var) else piece
            pieces[var] = var.type.filter_variable(piece.astype(var.dtype))
        graphs = graph_replace(graphs, pieces, strict=False)
        return DirectFunction(pm.compile([position], graphs, on_unused_input="ignore", trust_input=True))

    def outputs_at(self, position: np.ndarray) -> Sequence[np.ndarray]:
        """Evaluate the graph. The first output starts with its log density, which is NaN for a failure.

        Where an early stage finds no density, the rest is not evaluated, and the one output is filled with it.
        """
        logp = 0.0
        for gate in self._gates:
            if not math.isfinite(logp := logp + float(gate(position)[0])):
                return [np.full(self.slices[-1].stop if self.slices else 1, logp)]
        outputs = self._function(position)
        if self.simulators:
            outputs[0][0] += logp
            # Many distributions turn a NaN parameter into a density of zero, which would go uncounted.
            if outputs[0][0] == -math.inf and any(each._recent.latest_has_nan() for each in self.simulators):
                outputs[0][0] = math.nan
        return outputs

    def values_over(self, positions: np.ndarray) -> np.ndarray:
        """Return the first of :meth:`outputs_at` for each row."""
        if self._gates or self.simulators:
            return np.array([outputs[0] for outputs in map(self.outputs_at, positions)])
        return self._function.over(positions)

    def position_of(self, point: Point) -> np.ndarray:
        return np.concatenate([point[var.name] for var in self.variables], axis=None, dtype=float)

    def point_at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of the sampler's own variables."""
        rounded = (
            np.where(self.integer, np.floor(position + 0.5), position) if self.has_integers else position
        )
        return {
            var.name: rounded[span].astype(var.dtype).reshape(shape)
            for var, span, shape in zip(self.own, self.spans, self.shapes, strict=False)
        }


class State:
    """A position with its density. ``partial_logp`` leaves out the observations, which are evaluated on demand.

    ``values`` holds the graph's log density, and then each likelihood's inputs at the target's ``slices``. They
    depend on the position alone, to the bit. ``base``, if given, has a finite density, and lends its factors.
    """

    def __init__(self, target: Target, position: np.ndarray, base: "State | None" = None) -> None:
        self.target, self.position, self.values = target, position, target.outputs_at(position)[0]
        self.parts: list[Part] = []
        self.partial_logp = float(self.values[0]) if np.isfinite(self.values).all() else -math.inf
        for at, likelihood in enumerate(target.likelihoods):
            if self.partial_logp > -math.inf:
                packed, old = self.values[target.slices[at]], None if base is None else base.parts[at]
                is_same = old is not None and old.packed.tobytes() == packed.tobytes()
                self.parts.append(old if old and is_same else Part(likelihood, packed, old))
                self.partial_logp += self.parts[-1].runs_logp
        for at, learned in enumerate(target.learned, len(target.likelihoods)):
            if self.partial_logp > -math.inf:
                packed, old = self.values[target.slices[at]], None if base is None else base.parts[at]
                self.parts.append(
                    old if old and np.array_equal(old.packed, packed) else LearnedPart(learned, packed)
                )

    @cached_property
    def logp(self) -> float:
        """The log density: minus infinity where it is zero or undefined."""
        if self.partial_logp == -math.inf:
            return self.partial_logp
        return self.partial_logp + sum(part.observed_logp for part in self.parts)

    def moved(
        self, coordinates: np.ndarray | int, values: np.ndarray | float, logp: float | None = None
    ) -> "State":
        """Return the state with other values. A ``logp`` from a batch spares its evaluation, but rounds otherwise."""
        position = self.position.copy()
        position[coordinates] = values
        state = State(self.target, position, self)
        if logp is not None:
            state.logp = logp
        return state

    def values_many(self, coordinates: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return ``values`` with each of the ``rows`` in place of some coordinates."""
        positions = np.tile(self.position, (len(rows), 1))
        positions[:, coordinates] = rows
        return self.target.values_over(positions)

    def logp_many(self, coordinates: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the log density with each of the ``rows`` in place of some coordinates."""
        values = self.values_many(coordinates, rows)
        alive = np.isfinite(values).all(axis=1)
        values, logp = values[alive], np.full(len(rows), -math.inf)
        if len(values):
            own = zip(self.parts, self.target.slices, strict=True)
            logp[alive] = values[:, 0] + sum(part.logp_many(values[:, at]) for part, at in own)
        return logp

    def logp_and_grad(
        self, coordinates: np.ndarray, row: np.ndarray, steps: np.ndarray, *, by_tape: bool = True
    ) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient at ``row``, for coordinates that touch no block.

        Both may be a little off, and serve only to steer. Unless it goes ``by_tape`` and the graph is one, that is
        differenced with ``steps``, which spares compiling its gradient, and serves terms that have none.
        """
        tape, position = self.target.tape if by_tape else None, self.position.copy()
        position[coordinates] = row
        if tape:
            values = tape.over(position[None])
        else:
            values = self.values_many(coordinates, np.vstack([row, row + np.diag(steps)]))
        if not np.isfinite(values).all():
            return -math.inf, np.zeros(len(row))
        logp, grad_values = values[0, 0], np.ones(values.shape[1])
        for part, at in zip(self.parts, self.target.slices, strict=True):
            value, grad_values[at] = part.logp_and_grad(values[0, at])
            logp += value
        if tape:
            return logp, tape.gradient(np.concatenate([position, grad_values]))[0][coordinates]
        return logp, (values[1:] - values[0]) @ grad_values / steps


def is_integer(variable: Variable) -> bool:
    return np.dtype(variable.dtype).kind != "f"


def total(terms: Iterable[Variable]) -> Variable:
    return pt.sum([*terms] or 0.0, dtype="float64")


def spans_of(sizes: list[int], first: int = 0) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=first))]


def terms_of(model: pm.Model, without: Collection[Variable] = ()) -> Terms:
    owners = [owner for owner in (*model.basic_RVs, *model.potentials) if owner not in without]
    terms = (
        pt.as_tensor(term, allow_xtensor_conversion=True).sum() for term in model.logp(owners, sum=False)
    )
    return dict(zip(owners, terms, strict=True))


def in_stages(model: pm.Model, terms: Terms) -> list[Terms]:
    """Return the terms that need no simulator and then those that do, each with the priors of integers first.

    An integer outside its prior's support must not reach a term that uses it as an index.
    """
    stages: list[Terms] = [{}, {}, {}, {}]
    for owner, term in terms.items():
        is_index = owner in model.free_RVs and is_integer(owner)
        stages[2 * bool(simulators_behind([term])) + (not is_index)][owner] = term
    return stages


class StartError(SamplingError, ValueError):
    """A chain stands where the model has no finite density."""


def start_error(model: pm.Model, point: Point) -> StartError:
    """Return the error that names the variables whose density is not finite at the point."""
    values = {var.name: point[var.name] for var in model.value_vars}
    culprits = []
    for stage in filter(None, in_stages(model, terms_of(model))):
        terms = model.compile_fn(
            list(stage.values()), inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
        )
        with np.errstate(all="ignore"):
            named = zip(stage, terms(values), strict=True)
        if culprits := [f"{owner.name!r} is {term}" for owner, term in named if not np.isfinite(term)]:
            break
    where = ", ".join(
        f"{name} = {np.array2string(np.asarray(value), threshold=20)}" for name, value in values.items()
    )
    return StartError(
        f"The chain cannot start at {where}: the log density of {', '.join(culprits)}. "
        "Give `initvals` at which the prior, the simulator and the likelihood are all finite."
    )
