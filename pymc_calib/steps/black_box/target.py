"""A model cut at its simulators, so that its density can be had for any outputs, true or guessed, without a call.

Throughout, a log density is NaN where a simulator has failed, and minus infinity where the model rules a point out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import apply_ancestors, explicit_graph_inputs
from pytensor.scalar import Switch

from pymc_calib.simulators.op import SimulatorOp
from pymc_calib.simulators.simulator import Simulator, simulators_behind
from pymc_calib.steps.memory import stored
from pymc_calib.steps.target import Target, in_stages, spans_of, terms_of, total

type Which = np.ndarray | slice
# Gives outputs for some of the rows of a batch, from which they are and from their inputs.
type Guess = Callable[[Which, np.ndarray], np.ndarray]


@dataclass(eq=False)
class Site:
    """A position, with all the simulators' inputs and outputs there, flattened."""

    position: np.ndarray = stored("position")
    inputs: np.ndarray = stored("inputs")
    outputs: np.ndarray = stored("outputs")
    logp: float = stored("logp")


class _Call(NamedTuple):
    """One use of a simulator in the graph: its part of the inputs and the outputs, and one point's length."""

    simulator: Simulator
    inputs: slice
    outputs: slice
    width: int

    def run(self, inputs: np.ndarray) -> np.ndarray:
        thetas = inputs[..., self.inputs]
        if thetas.shape != (self.width,):
            thetas = thetas.reshape(-1, self.width)
        return self.simulator._outputs(thetas).reshape(*inputs.shape[:-1], -1)


class BlackBoxTarget(Target):
    """Two compiled halves: the *priors*, which are all terms that need no simulator, and the *likelihood*.

    A simulator inside a scan, or one that feeds another, cannot be cut out. The whole likelihood then stands in for
    it, with the position as its inputs and the log likelihood as its one output.
    """

    def _compile_density(self, model: pm.Model) -> None:
        integers, priors, indices, likelihoods = in_stages(model, terms_of(model))
        terms = [*likelihoods.values()]
        self.simulators = simulators_behind([*indices.values(), *terms])
        nodes = [node for node in apply_ancestors(terms) if isinstance(node.op, SimulatorOp)]
        thetas = [node.inputs[0] for node in nodes]
        is_hidden = simulators_behind(terms, besides=nodes) or simulators_behind(thetas)
        self._gate = self.compile([total(integers.values())]) if integers else None
        prior = total([*integers.values(), *priors.values()])[None]
        self._calls: list[_Call] = []
        self._indices = self.compile([total(indices.values())]) if indices else None
        if indices or is_hidden or not nodes:
            inputs = [pt.as_tensor(var, allow_xtensor_conversion=True) for var in self.variables]
            self.n_inputs, self.n_outputs = self.size, 1
            self._whole = self.compile(
                [total([*indices.values(), *terms]), _is_ruled_out(model, likelihoods)]
            )
        else:
            inputs, shapes = thetas, self._shapes_of(thetas)
            self._cut(model, likelihoods, nodes, shapes)
        self._priors = self.compile([pt.concatenate([prior, *(each.ravel() for each in inputs)])])

    def _shapes_of(self, thetas: list[Variable]) -> list[tuple[int, ...]]:
        def shape(theta: Variable) -> tuple[int, ...]:
            point = {var: self.initial_point[var.name] for var in self.variables}
            return tuple(theta.shape.eval(point, mode="FAST_COMPILE", on_unused_input="ignore").tolist())

        return [shape(theta) if None in theta.type.shape else theta.type.shape for theta in thetas]

    def _cut(self, model: pm.Model, likelihoods: dict, nodes: list, shapes: list[tuple[int, ...]]) -> None:
        output_shapes = [node.op.output_shape(shape) for node, shape in zip(nodes, shapes, strict=True)]
        ins, outs = (spans_of([*map(math.prod, own)]) for own in (shapes, output_shapes))
        self.n_inputs, self.n_outputs = ins[-1].stop, outs[-1].stop
        self._calls = [
            _Call(node.op.simulator, taken, given, shape[-1])
            for node, shape, taken, given in zip(nodes, shapes, ins, outs, strict=True)
        ]
        logp, results = total(likelihoods.values()), [node.outputs[0] for node in nodes]
        # Many distributions turn a NaN parameter into a density of zero, which would hide the failure.
        has_failed = pt.isinf(logp) & pt.any([pt.isnan(result).any() for result in results])
        logp = pt.switch(_is_ruled_out(model, likelihoods), -np.inf, pt.switch(has_failed, np.nan, logp))
        self._likelihood = self.compile([logp[None]], dict(zip(results, output_shapes, strict=True)))

    @property
    def first_inputs(self) -> int:
        """How many inputs the first call of a simulator takes; 0 if they are hidden."""
        return self._calls[0].width if self._calls else 0

    @property
    def gains_from_batches(self) -> bool:
        return any(
            call.simulator._caller.vectorized or call.simulator.executor is not None for call in self._calls
        )

    def priors_at(self, position: np.ndarray) -> np.ndarray:
        """Return the priors' log density, and then the simulators' inputs."""
        if self._gate is not None and not self._gate(position)[0] > -math.inf:
            return np.full(1 + self.n_inputs, -math.inf)
        return self._priors(position)[0]

    def priors_of(self, positions: np.ndarray) -> np.ndarray:
        """Return the same for each row."""
        return np.array([*map(self.priors_at, positions)]) if self._gate else self._priors.over(positions)

    def site_at(self, position: np.ndarray, base: Site | None = None) -> Site:
        """Evaluate one position. A simulator whose inputs are those of ``base`` is not called."""
        values = self.priors_at(position)
        prior, inputs = float(values[0]), values[1:]
        if not math.isfinite(prior):
            return Site(position, np.full(self.n_inputs, np.nan), np.full(self.n_outputs, np.nan), -math.inf)
        if base is not None and inputs.tobytes() == base.inputs.tobytes():
            outputs = base.outputs
        elif len(self._calls) == 1:
            outputs = self._calls[0].run(inputs)
        else:
            if base is not None:
                self.remind(base)
            outputs = self._simulate(position[None], inputs[None])[0]
        likelihood = self._likelihood(np.concatenate((position, outputs)))[0] if self._calls else outputs
        logp = prior + float(likelihood[0])
        return Site(position, inputs, outputs, math.nan if logp == math.inf else logp)

    def evaluate(
        self, positions: np.ndarray, guess: Guess | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's inputs, outputs and log density. The calls make one batch.

        No call is made if there is a ``guess``.
        """
        values = self.priors_of(positions)
        if math.isfinite(values[:, 0].sum()):
            return values[:, 1:], *self._complete(positions, values, slice(None), guess)
        outputs, logp = np.full((len(values), self.n_outputs), np.nan), np.full(len(values), -math.inf)
        if len(alive := np.isfinite(values[:, 0]).nonzero()[0]):
            outputs[alive], logp[alive] = self._complete(positions[alive], values[alive], alive, guess)
        return values[:, 1:], outputs, logp

    def _complete(
        self, positions: np.ndarray, values: np.ndarray, which: Which, guess: Guess | None
    ) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._simulate(positions, values[:, 1:]) if guess is None else guess(which, values[:, 1:])
        likelihood = (
            self._likelihood.over(np.concatenate((positions, outputs), axis=1)) if self._calls else outputs
        )
        logp = values[:, 0] + likelihood[:, 0]
        logp[logp == math.inf] = math.nan
        return outputs, logp

    def _simulate(self, positions: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        if self._calls:
            return np.concatenate([call.run(inputs) for call in self._calls], axis=1)
        return np.array([[self._whole_likelihood(position)] for position in positions])

    def _whole_likelihood(self, position: np.ndarray) -> float:
        if self._indices is not None and not (logp := float(self._indices(position)[0])) > -math.inf:
            return logp
        logp, is_ruled_out = map(float, self._whole(position))
        if is_ruled_out:
            return -math.inf
        has_failed = logp == -math.inf and any(each._recent.latest_has_nan() for each in self.simulators)
        return math.nan if has_failed else logp

    def remind(self, site: Site) -> None:
        """Let the simulators remember their outputs at a site, so that recording it costs no call."""
        for simulator, inputs, outputs, width in self._calls:
            thetas = site.inputs[inputs].reshape(-1, width)
            simulator._recent.remember(thetas, site.outputs[outputs].reshape(-1, *simulator.shape))


def _is_ruled_out(model: pm.Model, terms: dict[Variable, Variable]) -> Variable:
    rules = [term for owner, term in terms.items() if owner in model.potentials and _is_rule(owner)]
    return pt.any([pt.eq(term, -np.inf) for term in rules] or [False])


def _is_rule(potential: Variable) -> bool:
    """Whether it only switches between constants. Any other may be a likelihood, which a failure also makes zero."""
    if not isinstance(getattr(potential.owner.op, "scalar_op", None), Switch):
        return False
    return not list(explicit_graph_inputs(potential.owner.inputs[1:]))
