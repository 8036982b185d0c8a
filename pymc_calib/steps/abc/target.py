"""The target of a model with ABC terms, whose likelihood is estimated from simulations with given seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable

from pymc_calib.models.abc.likelihoods import abc_terms
from pymc_calib.models.abc.term import ABCTerm, draw_seeds
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.steps.memory import stored
from pymc_calib.steps.prior_draws import prior_draws
from pymc_calib.steps.target import Point, Target, Terms, is_integer, total

_N_PRIOR_DRAWS = 1000  # 50 beyond each of the quantiles that set the search's first cloud.


class Evaluation(NamedTuple):
    """All that the model says about a position without a stochastic simulation."""

    log_density: float  # The priors, their Jacobians, and the ordinary likelihood terms.
    undrawn: float  # The part of it that draws from the prior do not reflect.
    opaque: float  # The part of it that has no cheap gradient.
    thetas: list[np.ndarray]  # The simulator's inputs, for each ABC term.


@dataclass(frozen=True)
class SimulatedState:
    """A position with its simulations. Each list has one entry for each ABC term."""

    position: np.ndarray = stored("position")
    log_density: float = stored("log_density")
    thetas: list[np.ndarray] = stored("thetas")
    seeds: list[np.ndarray] = stored("seeds")
    statistics: list[np.ndarray] = stored("statistics")
    log_likelihoods: list[float] = stored("log_likelihoods")

    @property
    def log_posterior(self) -> float:
        return self.log_density + sum(self.log_likelihoods)


class ABCTarget(Target):
    """Runs the simulators of the ABC ``terms``, counting ``calls``, ``failures`` and ``singular`` estimates."""

    def __init__(self, model: pm.Model) -> None:
        simulated = abc_terms(model)
        if not simulated:
            raise ValueError(
                "This model has no SyntheticLikelihood or KernelLikelihood, so it needs no ABC method. "
                "Add one, or sample it with pmc.sample()."
            )
        self.terms: list[ABCTerm] = [rv.owner.op.term_for(model.rvs_to_values[rv]) for rv in simulated]
        self.term_names = [str(rv.name) for rv in simulated]
        self.calls_per_estimate = sum(term.n_simulations for term in self.terms)
        self.calls = self.failures = self.singular = 0
        self._has_initvals = any(value is not None for value in model.rvs_to_initial_values.values())
        self.prior_draws = prior_draws(model, _N_PRIOR_DRAWS)
        super().__init__(model)
        self.input_sizes = [_size_of(rv.owner.inputs[-1], model, self.initial_point) for rv in simulated]
        self.is_drawn = np.repeat(
            [model.values_to_rvs[var] in self.prior_draws for var in self.own], self.sizes
        )

    def _set_apart(self, model: pm.Model) -> dict[Variable, Variable]:
        return {rv: rv.owner.inputs[-1] for rv in abc_terms(model)}

    def _outputs(
        self, model: pm.Model, terms: Terms, logp: Variable, inputs: list[Variable]
    ) -> list[Variable]:
        undrawn = [term for owner, term in terms.items() if owner not in self.prior_draws]
        opaque = [term for term in terms.values() if not _has_cheap_gradient(term, model)]
        self.has_undrawn = bool(undrawn)
        self._transparent = total(term for term in terms.values() if term not in opaque)
        return [pt.stack([logp, total(undrawn), total(opaque)]), *inputs]

    def compile_gradient(self) -> None:
        """Make :meth:`gradient` available."""
        parts = [
            pt.zeros_like(var, dtype="float64")
            if is_integer(var)
            else pt.grad(self._transparent, var, disconnected_inputs="ignore")
            for var in self.variables
        ]
        flat = pt.concatenate([pt.as_tensor(part, allow_xtensor_conversion=True).ravel() for part in parts])
        self._gradient = self.compile([self._transparent, flat])

    def gradient(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density without its opaque part, and its gradient, which is zero for integers."""
        value, gradient = self._gradient(np.ascontiguousarray(position))
        return float(value), gradient

    def evaluate(self, position: np.ndarray) -> Evaluation | None:
        """Return None where the density is zero or undefined, whatever the simulations would give."""
        if not np.isfinite(position).all():
            return None
        totals, *thetas = self.outputs_at(position.astype(float))
        return Evaluation._make([*totals.tolist(), thetas]) if math.isfinite(totals[0]) else None

    def evaluate_rows(self, positions: np.ndarray) -> tuple[np.ndarray, list[Evaluation]]:
        """Return the indices of the rows that have a density, and their evaluations."""
        found = {row: result for row, result in enumerate(map(self.evaluate, positions)) if result}
        return np.array(list(found), dtype=int), list(found.values())

    def simulate(self, index: int, thetas: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Run one term's simulator as one batch. ``thetas`` is one vector, or a row for each seed."""
        rows = thetas[None].repeat(len(seeds), axis=0) if thetas.ndim == 1 else thetas
        statistics = self.terms[index].simulate(rows, seeds)
        self.calls += len(seeds)
        self.failures += int(np.count_nonzero(np.isnan(statistics[:, 0])))
        return statistics

    def simulate_grid(self, index: int, evaluations: Sequence[Evaluation], seeds: np.ndarray) -> np.ndarray:
        """Run every seed at every position, as one batch. The result is shaped (position, seed, statistic)."""
        thetas = np.repeat(thetas_of(evaluations, index), len(seeds), axis=0)
        statistics = self.simulate(index, thetas, np.tile(seeds, len(evaluations)))
        return statistics.reshape(len(evaluations), len(seeds), -1)

    def fresh_seeds(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [draw_seeds(rng, term.n_simulations) for term in self.terms]

    def state_at(
        self, position: np.ndarray, seeds: list[np.ndarray], *, origin: SimulatedState | None = None
    ) -> SimulatedState | None:
        """Simulate at a position. A term whose inputs are those of ``origin`` keeps its simulations."""
        evaluation = self.evaluate(position)
        if evaluation is None:
            return None
        runs = []
        for index, (term, theta) in enumerate(zip(self.terms, evaluation.thetas, strict=True)):
            if origin and theta.tobytes() == origin.thetas[index].tobytes():
                runs.append((origin.seeds[index], origin.statistics[index], origin.log_likelihoods[index]))
            else:
                statistics = self.simulate(index, theta, seeds[index])
                estimate = term.estimator(statistics)
                self.singular += estimate == -math.inf and term.estimator.is_singular(statistics)
                runs.append((seeds[index], statistics, estimate))
        return SimulatedState(
            position, evaluation.log_density, evaluation.thetas, *map(list, zip(*runs, strict=True))
        )

    def is_chosen_start(self, position: np.ndarray) -> bool:
        """Whether a chain's first position comes from the user, and not from PyMC's default."""
        return self._has_initvals or not np.allclose(position, self.position_of(self.initial_point))

    def rounded(self, positions: np.ndarray) -> np.ndarray:
        return np.where(self.integer, np.rint(positions), positions)


def thetas_of(evaluations: Sequence[Evaluation], index: int) -> np.ndarray:
    """Return one term's inputs, with a row for each evaluation."""
    return np.array([evaluation.thetas[index] for evaluation in evaluations])


def _size_of(theta: Variable, model: pm.Model, point: Point) -> int:
    if (size := theta.type.shape[0]) is not None:
        return size
    (at_point,) = model.replace_rvs_by_values([theta])
    return len(
        at_point.eval(
            {var: point[var.name] for var in model.value_vars}, mode="FAST_COMPILE", on_unused_input="ignore"
        )
    )


def _has_cheap_gradient(term: Variable, model: pm.Model) -> bool:
    if simulators_behind([term]):
        return False
    try:
        pt.grad(term, model.continuous_value_vars, disconnected_inputs="ignore")
    except (NotImplementedError, NullTypeGradError):
        return False
    return True
