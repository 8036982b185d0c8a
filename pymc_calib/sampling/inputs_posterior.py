"""The posterior of a simulator's inputs under a learnt likelihood, while the model is still being built."""

import math
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_calib.learning.density import LearnedCurve
from pymc_calib.learning.scales import centre_and_spread
from pymc_calib.models.graphs import INTERPRETED
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.steps.mixture import Mixture
from pymc_calib.steps.population import mutate, search
from pymc_calib.steps.target import Target, Terms

_MOST_DRAWS_PER_POINT = 200  # A prior that Potentials cut down further than this should be written as itself.
_POPULATION, _SCOUTS = 400, 2000  # As a calibration's search has for a handful of parameters.
# The search leaves points in modes of no weight, which would be tested as the posterior.
_SETTLING_MOVES = 10
_SPREADING_MOVES = 3  # Enough to part the copies of a point.


class Population(NamedTuple):
    """Points on the sampler's scale, their log densities, and a mixture that covers them."""

    points: np.ndarray
    logp: np.ndarray
    mixture: Mixture


class InputsPrior(Target):
    """The free variables that ``theta`` depends on, under their priors and the Potentials of them alone."""

    def __init__(self, model: pm.Model, theta: Variable) -> None:
        self._model, self._theta, self._parents = model, theta, _parents(model, theta)
        if not self._parents:
            raise ValueError("theta depends on no free variable of the model, so there is nothing to learn.")
        super().__init__(model, [model.rvs_to_values[rv] for rv in self._parents])
        self._position = self.position_of(self.initial_point)
        self.n_inputs = len(self._function(self._position)[0]) - 1

    def _set_apart(self, model: pm.Model) -> dict[Variable, Variable]:
        constraints = [
            term
            for term in model.potentials
            if set(_parents(model, term)) <= set(self._parents)
            and term not in likelihood_terms(model)
            and not simulators_behind([term])
        ]
        others = (
            term for term in (*model.basic_RVs, *model.potentials) if term not in self._parents + constraints
        )
        return dict.fromkeys(others, pt.zeros(0))

    def _outputs(
        self, model: pm.Model, terms: Terms, logp: Variable, inputs: list[Variable]
    ) -> list[Variable]:
        return [pt.concatenate([logp[None], *model.replace_rvs_by_values([self._theta])])]

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log prior and ``theta`` at each point."""
        positions, values = (
            np.tile(self._position, (len(points), 1)),
            np.full((len(points), 1 + self.n_inputs), np.nan),
        )
        positions[:, : self.n_own] = points
        for row, (own,) in zip(values, map(self.outputs_at, positions), strict=True):
            if math.isfinite(own[0]):
                row[:] = own
        return np.where(np.isfinite(values).all(axis=1), values[:, 0], -math.inf), values[:, 1:]

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return points drawn from the priors, where the Potentials allow them."""
        transforms = self._model.rvs_to_transforms
        free = [
            transforms[rv].forward(rv, *rv.owner.inputs) if transforms[rv] else rv for rv in self._parents
        ]
        draw = pm.compile([], free, random_seed=int(rng.integers(2**63)), mode=INTERPRETED)
        kept = np.empty((0, self.n_own))
        for _ in range(_MOST_DRAWS_PER_POINT):
            try:
                points = np.array([np.concatenate(draw(), axis=None, dtype=float) for _ in range(count)])
            except NotImplementedError:
                raise ValueError(
                    "The first calls are made at draws of the prior, but the prior of theta is improper or has no "
                    "way to draw. Give it a wide, proper prior."
                ) from None
            points += self.integer[: self.n_own] * rng.uniform(-0.499, 0.499, points.shape)
            points = points[np.isfinite(points).all(axis=1)]
            if len(kept := np.vstack([kept, points[self.evaluate(points)[0] > -math.inf]])) >= count:
                return kept[:count]
        raise ValueError(
            f"Under one draw in {_MOST_DRAWS_PER_POINT} of the prior of theta is finite and allowed by the model's "
            "Potentials. Narrow the prior to the region that they allow."
        )

    def by_variable(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {value.name: points[:, span] for value, span in zip(self.own, self.spans, strict=False)}


class InputsPosterior:
    """The prior times a power of the likelihood. ``draws`` of the prior say where to search."""

    def __init__(self, prior: InputsPrior, draws: np.ndarray, curve: LearnedCurve, power: float) -> None:
        self._prior, self._draws, self._curve, self._power = prior, draws, curve, power

    def __call__(self, points: np.ndarray) -> np.ndarray:
        logp, thetas = self._prior.evaluate(points)
        if (alive := logp > -math.inf).any():
            logp[alive] += self._power * self._curve(thetas[alive], quick=True)
        return np.where(np.isfinite(logp), logp, -math.inf)

    def population(self, rng: np.random.Generator) -> Population:
        centre, spread = centre_and_spread(self._draws)
        reference, start = Mixture.single(centre, np.diag(spread**2)), self._draws[self(self._draws).argmax()]
        points, mixture, _ = search(self, reference, start, _POPULATION, _SCOUTS, rng)
        logp = self(points)
        for _ in range(_SETTLING_MOVES):
            points, logp, _ = mutate(self, mixture, points, logp, 1.0, 1, rng)
        return Population(points, logp, mixture)

    def thetas(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return about independent draws of the simulator's inputs."""
        points, logp, mixture = self.population(rng)
        copies = rng.choice(np.flatnonzero(logp > -math.inf), count)
        return self._prior.evaluate(
            mutate(self, mixture, points[copies], logp[copies], 0.7, _SPREADING_MOVES, rng)[0]
        )[1]


def _parents(model: pm.Model, variable: Variable) -> list[Variable]:
    found = set(ancestors([variable]))
    return [rv for rv in model.free_RVs if rv in found]
