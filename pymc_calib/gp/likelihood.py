"""The joint density of runs and observations, as p(runs) p(observations | runs)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.block import RESIDUAL, Block, Component
from pymc_calib.gp.kernel import Kernel
from pymc_calib.gp.neighbours import AnyBlock, make_block
from pymc_calib.gp.observed import Conditioned
from pymc_calib.gp.projection import Projection


class Inputs(NamedTuple):
    """What the density depends on. Each may have leading axes, for several sets."""

    hyper: np.ndarray  # (components, inputs + 3); no rows if the hyperparameters are fixed
    points: np.ndarray  # (experiments, features)
    discrepancy: np.ndarray  # beta for each control, then the variance
    multipliers: np.ndarray  # (noise groups,)


@dataclass(frozen=True, eq=False)
class Runs:
    """The runs on a basis, and what it leaves out of them."""

    components: Sequence[Component]
    residual_count: int
    residual_sum_of_squares: float
    n_neighbours: int | None = None

    def block(self, component: int, hyper: np.ndarray) -> AnyBlock:
        return make_block(self.components[component], hyper, self.n_neighbours)

    def blocks(self, hyper: np.ndarray) -> list[AnyBlock]:
        return [self.block(component, row) for component, row in enumerate(hyper)]

    def blocks_by_set(self, hyper: np.ndarray) -> list["BlockBySet"]:
        """Return what predicts each set of points under its own ``hyper`` (sets, components, inputs + 3)."""
        return [BlockBySet(self, component, hyper[:, component]) for component in range(hyper.shape[1])]

    def residual_term(self, variance: float) -> tuple[float, float]:
        """Return the log density of what the basis leaves out, and its slope in 1/λ_η."""
        if not self.residual_count:
            return 0.0, 0.0
        misfit = self.residual_sum_of_squares / variance
        value = -(self.residual_count * math.log(2 * math.pi * variance) + misfit) / 2
        return value, (misfit - self.residual_count) / (2 * variance)


class BlockBySet(NamedTuple):
    """One component, with a row of hyperparameters for each set. It holds one factor at a time."""

    runs: Runs
    component: int
    hyper: np.ndarray

    def conditional(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`Block.conditional`. Sets with the same hyperparameters share their factor."""
        mean, covariance = np.empty(points.shape[:2]), np.empty((*points.shape[:2], points.shape[1]))
        members = defaultdict(list)
        for item, row in enumerate(self.hyper):
            members[row.tobytes()].append(item)
        for own in map(np.array, members.values()):
            block = self.runs.block(self.component, self.hyper[own[0]])
            mean[own], covariance[own] = block.conditional(points[own])
        return mean, covariance


@dataclass(frozen=True, eq=False)
class Field:
    """The observations, and the discrepancy's Gaussian processes over the experiments' ``controls``."""

    projection: Projection
    kernel: Kernel
    controls: np.ndarray


class Likelihood:
    """With ``fixed_hyper``, p(runs) is a constant and is left out. Without a ``field``, it is all there is.

    ``modular`` leaves it out too: the hyperparameters then vary over draws that already account for it.
    """

    def __init__(
        self, runs: Runs, field: Field | None, *, fixed_hyper: np.ndarray | None = None, modular: bool = False
    ) -> None:
        self.runs, self.field, self.fixed_hyper = runs, field, fixed_hyper
        self.counts_runs = fixed_hyper is None and not modular
        kernel = runs.components[0].kernel
        self._shapes = Inputs(
            *map(
                np.array,
                [
                    (len(runs.components) if fixed_hyper is None else 0, kernel.n_inputs + 3),
                    (field.projection.n_experiments if field else 0, len(kernel.input_of_feature)),
                    (field.kernel.n_inputs + 1 if field else 0,),
                    (field.projection.n_groups if field else 0,),
                ],
            )
        )
        ends = np.cumsum([shape.prod() for shape in self._shapes]).tolist()
        self._layout = [
            (slice(start, end), tuple(shape.tolist()))
            for start, end, shape in zip([0, *ends], ends, self._shapes, strict=False)
        ]
        self.size: int = ends[-1]
        self._least = np.repeat([0.0, -math.inf, 0.0, math.ulp(0.0)], np.diff([0, *ends]))

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "fixed_blocks"}

    @cached_property
    def fixed_blocks(self) -> list[AnyBlock]:
        return [] if self.fixed_hyper is None else self.runs.blocks(self.fixed_hyper)

    def unpack(self, packed: np.ndarray) -> Inputs:
        """Split the last axis, which holds each of the inputs raveled."""
        if packed.ndim == 1:
            return Inputs(*[packed[at].reshape(shape) for at, shape in self._layout])
        lead = packed.shape[:-1]
        return Inputs(
            *(np.ascontiguousarray(packed[..., at]).reshape(lead + shape) for at, shape in self._layout)
        )

    def is_valid(self, packed: np.ndarray) -> bool:
        """Whether the variances and precisions have the right sign."""
        return not np.count_nonzero(packed < self._least)

    def runs_logp(self, blocks: Sequence[AnyBlock]) -> float:
        """Return the runs' term, or -inf if a block could not be factored."""
        total = sum(block.logp for block in blocks if isinstance(block, Block))
        if self.counts_runs:
            return total + self.runs.residual_term(blocks[0].hyper[RESIDUAL])[0]
        return 0.0 if total > -math.inf else total

    def latent_moments(
        self,
        blocks: Sequence[AnyBlock | BlockBySet],
        points: np.ndarray,
        discrepancy: np.ndarray,
        controls: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the latents' mean (latents, sets, experiments) and covariance, given the runs alone.

        ``controls`` are needed for experiments other than the observed ones.
        """
        assert self.field
        shape = (self.field.projection.n_latents, *points.shape[:2])
        mean, covariance = np.zeros(shape), np.empty((*shape, shape[-1]))
        for latent, block in enumerate(blocks):
            mean[latent], covariance[latent] = block.conditional(points)
        if len(mean) > len(blocks):
            # Stretching the controls by each set's length scales lets one call serve all the sets.
            kernel, controls = self.field.kernel, self.field.controls if controls is None else controls
            stretched = controls * np.sqrt(discrepancy[:, None, kernel.input_of_feature], order="C")
            correlation = kernel.within(np.ones(kernel.n_inputs), 1.0, 0.0, stretched)
            covariance[len(blocks) :] = discrepancy[:, -1, None, None] * correlation
        return mean, covariance

    def value_and_gradient(
        self, packed: np.ndarray, blocks: Sequence[AnyBlock] | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient. Given ``blocks``, the hyperparameters' part is left at 0."""
        packed, gradient = np.ascontiguousarray(packed), np.zeros(self.size)
        if not np.isfinite(packed).all():
            return -math.inf, gradient
        inputs, slopes = self.unpack(packed), self.unpack(gradient)
        if not self.is_valid(packed):
            return -math.inf, gradient
        with_hyper = blocks is None and self.fixed_hyper is None
        blocks = blocks or self.fixed_blocks or self.runs.blocks(inputs.hyper)
        value = self.runs_logp(blocks)
        if value > -math.inf and self.field:
            value += self._add_field(inputs, slopes, blocks, with_hyper=with_hyper and self.counts_runs)
        elif value > -math.inf and with_hyper:
            slopes.hyper[:] = [block.gradient() for block in blocks if isinstance(block, Block)]
        if value > -math.inf and with_hyper and self.counts_runs:
            slopes.hyper[0, RESIDUAL] += self.runs.residual_term(inputs.hyper[0, RESIDUAL])[1]
        return value, gradient

    def _add_field(
        self, inputs: Inputs, slopes: Inputs, blocks: Sequence[AnyBlock], *, with_hyper: bool
    ) -> float:
        assert self.field
        moments = self.latent_moments(blocks, inputs.points[None], inputs.discrepancy[None])
        conditioned = Conditioned(self.field.projection, *moments, inputs.multipliers)
        if conditioned.logp == -math.inf:
            return conditioned.logp
        by_mean, by_covariance, slopes.multipliers[:] = conditioned.adjoints()
        for latent, block in enumerate(blocks):
            by_points, by_hyper = block.around(inputs.points).pull_back(
                inputs.points, by_mean[latent], np.ascontiguousarray(by_covariance[latent]), hyper=with_hyper
            )
            slopes.points[:] += by_points
            if with_hyper:
                slopes.hyper[latent] = by_hyper
        if len(by_mean) > len(blocks):
            beta, variance = inputs.discrepancy[:-1], inputs.discrepancy[-1]
            weights = np.ascontiguousarray(by_covariance[len(blocks) :].sum(axis=0))
            slopes.discrepancy[:] = self.field.kernel.pull_back_within(
                beta, variance, self.field.controls[None], weights[None]
            )[0]
        return conditioned.logp
