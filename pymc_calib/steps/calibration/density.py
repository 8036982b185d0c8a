"""The density of a calibration model, which redoes only the work that a move has made stale."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from pymc_calib.gp.likelihood import Inputs, Likelihood
from pymc_calib.gp.neighbours import AnyBlock
from pymc_calib.gp.observed import observed_logp
from pymc_calib.steps.calibration.terms import Terms

# Few enough to stay in the processor's cache.
_NUMBERS_PER_BATCH = 200_000


class _Observed(NamedTuple):
    """The observations' term, and what it was computed from."""

    inputs: Inputs
    blocks: list[AnyBlock]
    mean: np.ndarray
    covariance: np.ndarray
    logp: float


class Part:
    """One likelihood at one position. It takes from ``base`` whatever has the same inputs, to the bit."""

    def __init__(self, likelihood: Likelihood, packed: np.ndarray, base: "Part | None") -> None:
        self.likelihood, self.packed, self.inputs = likelihood, packed, likelihood.unpack(packed)
        self.blocks: list[AnyBlock] = likelihood.fixed_blocks
        self._observed: _Observed | None = None if base is None else base._observed
        self.runs_logp = -math.inf
        if not likelihood.is_valid(packed):
            return
        if base is None:
            self.blocks = self.blocks or likelihood.runs.blocks(self.inputs.hyper)
        elif not self.blocks:
            self.blocks = base.blocks.copy()
            for component, row in enumerate(self.inputs.hyper):
                if row.tobytes() != base.blocks[component].hyper.tobytes():
                    self.blocks[component] = likelihood.runs.block(component, row)
        self.runs_logp = likelihood.runs_logp(self.blocks)

    @property
    def observed_logp(self) -> float:
        field, inputs, old = self.likelihood.field, self.inputs, self._observed
        if field is None:
            return 0.0
        if old is None or old.inputs is not inputs:
            moments = self._moments()
            logp = float(observed_logp(field.projection, *moments, inputs.multipliers[None])[0])
            old = self._observed = _Observed(inputs, self.blocks, *moments, logp)
        return old.logp

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        inputs, old = self.inputs, self._observed
        if old is None or any(
            new.tobytes() != own.tobytes() for new, own in zip(inputs[1:3], old.inputs[1:3], strict=True)
        ):
            return self.likelihood.latent_moments(self.blocks, inputs.points[None], inputs.discrepancy[None])
        mean, covariance = old.mean.copy(), old.covariance.copy()
        for latent, block in enumerate(self.blocks):
            if block is not old.blocks[latent]:
                mean[latent], covariance[latent] = block.conditional(inputs.points[None])
        return mean, covariance

    def logp_many(self, packed: np.ndarray) -> np.ndarray:
        """Return the log density for each row of inputs, in batches where they leave the blocks as they are."""
        likelihood, inputs = self.likelihood, self.likelihood.unpack(packed)
        if (packed == self.packed).all():
            return np.full(len(packed), self.runs_logp + self.observed_logp)
        if (
            likelihood.field is None
            or not likelihood.is_valid(packed)
            or (inputs.hyper != self.inputs.hyper).any()
        ):
            parts = (Part(likelihood, row, self) for row in packed)
            return np.array(
                [
                    part.runs_logp + part.observed_logp if part.runs_logp > -math.inf else -math.inf
                    for part in parts
                ]
            )
        projection, n_runs = likelihood.field.projection, len(likelihood.runs.components[0].weights)
        step = max(1, _NUMBERS_PER_BATCH // (projection.numbers_per_set + projection.n_experiments * n_runs))
        values = np.empty(len(packed))
        for start in range(0, len(packed), step):
            at = slice(start, start + step)
            moments = likelihood.latent_moments(self.blocks, inputs.points[at], inputs.discrepancy[at])
            values[at] = observed_logp(projection, *moments, inputs.multipliers[at])
        return self.runs_logp + values


class State:
    """A position with its density. ``partial_logp`` leaves out the observations, which are evaluated on demand.

    Its values depend on the position alone, to the bit. ``base``, if given, has a finite density.
    """

    def __init__(self, terms: Terms, position: np.ndarray, base: "State | None" = None) -> None:
        self.terms, self.position, self.values = terms, position, terms(position)
        self.parts: list[Part] = []
        self.partial_logp = float(self.values[0]) if np.isfinite(self.values).all() else -math.inf
        for at, (likelihood, own) in enumerate(zip(terms.likelihoods, terms.slices, strict=True)):
            if self.partial_logp > -math.inf:
                packed, old = self.values[own], None if base is None else base.parts[at]
                is_same = old is not None and old.packed.tobytes() == packed.tobytes()
                self.parts.append(old if old and is_same else Part(likelihood, packed, old))
                self.partial_logp += self.parts[-1].runs_logp

    @cached_property
    def logp(self) -> float:
        if self.partial_logp == -math.inf:
            return self.partial_logp
        return self.partial_logp + sum(part.observed_logp for part in self.parts)

    def moved(self, coordinates: np.ndarray, values: np.ndarray) -> "State":
        position = self.position.copy()
        position[coordinates] = values
        return State(self.terms, position, self)

    def terms_at(self, coordinates: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Evaluate the terms with each row of ``values`` in place of some coordinates."""
        positions = np.tile(self.position, (len(values), 1))
        positions[:, coordinates] = values
        return self.terms.many(positions)

    def logp_many(self, coordinates: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the log density with each row of ``values`` in place of some coordinates."""
        rows = self.terms_at(coordinates, values)
        alive = np.isfinite(rows).all(axis=1)
        rows, logp = rows[alive], np.full(len(values), -math.inf)
        if len(rows):
            own = zip(self.parts, self.terms.slices, strict=True)
            logp[alive] = rows[:, 0] + sum(part.logp_many(rows[:, at]) for part, at in own)
        return logp

    def slope(
        self, coordinates: np.ndarray, values: np.ndarray, steps: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient at ``values``, for coordinates that touch no block.

        The likelihoods' gradients are exact. The cheap terms are differenced with ``steps``, which spares
        compiling their gradient, and serves terms that have none.
        """
        rows = self.terms_at(coordinates, np.vstack([values, values + np.diag(steps)]))
        if not np.isfinite(rows).all():
            return -math.inf, np.zeros(len(values))
        logp, by_terms = rows[0, 0], np.ones(rows.shape[1])
        for part, at in zip(self.parts, self.terms.slices, strict=True):
            value, by_terms[at] = part.likelihood.value_and_gradient(rows[0, at], part.blocks)
            logp += value
        return logp, (rows[1:] - rows[0]) @ by_terms / steps


class CachedDensity:
    """Serves the one-at-a-time steps, as :class:`pymc_calib.steps.density.Density` describes."""

    def __init__(self, model: pm.Model, value_vars: Sequence[Any]) -> None:
        self.terms = Terms(model, value_vars)
        self._own = np.arange(self.terms.n_own)
        self.forget()

    def __getstate__(self) -> dict:
        return vars(self) | {"state": None, "_proposed": None}

    def forget(self) -> None:
        self.state: State | None = None
        self._proposed: State | None = None
        self.position = np.empty(0)

    def state_at(self, position: np.ndarray) -> State:
        """Make a position the current one."""
        state = self.state
        if state is None or state.position.tobytes() != position.tobytes():
            state = State(self.terms, position, state if state and state.logp > -math.inf else None)
        self.state, self.position = state, position[self._own]
        return state

    def move_to(self, point: Mapping[str, np.ndarray]) -> float:
        return self.state_at(self.terms.position(point)).logp

    def propose(self, position: np.ndarray) -> float:
        assert self.state
        self._proposed = self.state.moved(self._own, position)
        return self._proposed.logp

    def accept(self) -> None:
        assert self._proposed
        self.state, self.position = self._proposed, self._proposed.position[self._own]
