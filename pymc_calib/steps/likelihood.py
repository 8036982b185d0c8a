"""All that the samplers know of an emulator's likelihood: its cached value, its blocks, and what it costs."""

import copy
import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.models.likelihood import DIFFERENCE, Inputs, Likelihood

_TINY = 1e-300  # So that no step is 0.


class Role(IntEnum):
    """How far a coordinate reaches into a likelihood: the simulator's inputs are the likeliest to have modes."""

    UNSEEN = 0
    SEEN = 1
    INPUT_OF_SOME = 2
    INPUT_OF_ALL = 3


class _Observed(NamedTuple):
    """The observations' term, and what it was computed from."""

    inputs: Inputs
    forward: ForwardModel
    gaussians: Sequence[Gaussian]
    bias: np.ndarray | None
    logp: float


class Part:
    """One likelihood at one position. It takes from ``base`` whatever has the same inputs, to the bit."""

    def __init__(self, likelihood: Likelihood, packed: np.ndarray, base: "Part | None") -> None:
        self.likelihood, self.packed, self.inputs = likelihood, packed, likelihood.unpack(packed)
        self.forward: ForwardModel = likelihood.forward if base is None else base.forward
        self._observed: _Observed | None = None if base is None else base._observed
        self.runs_logp = -math.inf
        if likelihood.is_valid(packed):
            self.forward = likelihood.forward_at(self.inputs.hyper, self.forward)
            self.runs_logp = likelihood.runs_logp(self.forward)

    @property
    def observed_logp(self) -> float:
        observed, inputs, old = self.likelihood.observed, self.inputs, self._observed
        if observed is None:
            return 0.0
        if not self.likelihood.keeps_moments:
            return self._whole_logp
        if old is None or old.inputs is not inputs:
            if old is None or inputs.points.tobytes() != old.inputs.points.tobytes():
                gaussians = self.forward.moments(inputs.points[None])
            else:
                gaussians = self.forward.moments_after(old.forward, old.gaussians, inputs.points[None])
            if old is None or inputs.discrepancy.tobytes() != old.inputs.discrepancy.tobytes():
                bias = observed.bias_covariance(inputs.discrepancy[None])
            else:
                bias = old.bias
            errors = inputs.noise_precision[None], inputs.error_shape[None]
            logp = float(observed.logp(gaussians, bias, *errors)[0])
            old = self._observed = _Observed(inputs, self.forward, gaussians, bias, logp)
        return old.logp

    @cached_property
    def _whole_logp(self) -> float:
        return self.likelihood.observed_logp(self.forward, self.packed[None]).item()

    def logp_many(self, packed: np.ndarray) -> np.ndarray:
        """Return the log density for each row of inputs, in batches where they leave the blocks as they are."""
        likelihood, inputs = self.likelihood, self.likelihood.unpack(packed)
        if (packed == self.packed).all():
            return np.full(len(packed), self.runs_logp + self.observed_logp)
        if (
            likelihood.observed is None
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
        return self.runs_logp + likelihood.observed_logp(
            self.forward, packed, quick=likelihood.is_all_but_exact
        )

    def logp_and_grad(self, packed: np.ndarray) -> tuple[float, np.ndarray]:
        """Return about the log density and its gradient, at inputs that leave the blocks as they are."""
        likelihood, points = self.likelihood, self.likelihood.unpack(packed).points
        is_one_point = len(points) == 1 and likelihood.keeps_moments and likelihood.is_valid(packed)
        if not is_one_point or (moments := self.forward.roughly_at(points[0])) is None:
            return likelihood.value_and_gradient(packed, self.forward)
        logp, gradient = _through_latents(likelihood, packed, moments)
        return self.runs_logp + logp, gradient

    def put_runs_grad(self, component: int, grad_packed: np.ndarray) -> None:
        """Write the gradient of one block's share of ``runs_logp`` into its place in ``grad_packed``."""
        self.likelihood.unpack(grad_packed).hyper[component] = self.forward.runs_gradient(component)

    @property
    def n_runs(self) -> int:
        return self.forward.numbers_per_point

    def touched_by(self, is_changed: np.ndarray) -> tuple[list[int], Role]:
        """Return the blocks that a change in some of the packed inputs makes stale, and the role of its cause."""
        changed = self.likelihood.unpack(is_changed)
        blocks = np.flatnonzero(changed.hyper.any(axis=1)).tolist()
        if (experiments := changed.points.any(axis=1)).any():
            return blocks, Role.INPUT_OF_ALL if experiments.all() else Role.INPUT_OF_SOME
        return blocks, Role.SEEN if is_changed.any() else Role.UNSEEN


def _through_latents(
    likelihood: Likelihood, packed: np.ndarray, moments: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return one experiment's term and its gradient, given the latents' ``moments`` with their own gradients.

    One batch differences the term in those and in the errors' hyperparameters, however many inputs there are. A row
    is the latents' means, their variances, and then those hyperparameters.
    """
    observed, inputs, count = likelihood.observed, likelihood.unpack(packed), len(moments)
    assert observed
    first = inputs.hyper.size + inputs.points.size
    centre = np.concatenate([moments[:, 0, 0], moments[:, 1, 0], packed[first:]])
    steps = DIFFERENCE * centre + _TINY
    steps[:count] = DIFFERENCE
    # The term is quadratic in the means, and may be very steep, so they alone are stepped both ways.
    rows = centre + steps * _stencil(len(centre), count)
    gaussian = Gaussian(rows.T[:count, :, None].copy(), rows.T[count : 2 * count, :, None, None].copy())
    own = likelihood.unpack(np.hstack([np.zeros((len(rows), first)), rows[:, 2 * count :]]))
    logp = observed.logp([gaussian], observed.bias_covariance(own.discrepancy), *own[3:])
    gradient = np.zeros(len(packed))
    if not np.isfinite(logp).all():
        return -math.inf, gradient
    slopes = (logp[: len(centre)] - logp[-1]) / steps
    slopes[:count] = (logp[:count] - logp[len(centre) : -1]) / (2 * DIFFERENCE)
    gradient[inputs.hyper.size : first] = (
        slopes[:count] @ moments[:, 0, 1:] + slopes[count : 2 * count] @ moments[:, 1, 1:]
    )
    gradient[first:] = slopes[2 * count :]
    return float(logp[-1]), gradient


@cache
def _stencil(size: int, n_central: int) -> np.ndarray:
    return np.vstack([np.eye(size), -np.eye(n_central, size), np.zeros(size)])


def sketch_of(likelihood: Likelihood) -> Likelihood:
    """Return one that is near it and may be quicker, if its forward model is fixed."""
    sketch = copy.copy(likelihood)
    if likelihood.observed and not likelihood.unpack(np.zeros(likelihood.size)).hyper.size:
        sketch.forward = likelihood.forward.sketch()
    return sketch


def seconds_per_point(likelihoods: Sequence[Likelihood]) -> float:
    """Estimate the cost of one point in a batch from the sizes alone: a clock would make the draws unrepeatable."""
    return 1e-5 + sum(likelihood.seconds for likelihood in likelihoods)
