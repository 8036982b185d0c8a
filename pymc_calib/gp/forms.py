"""Fitting one component's process in a given form: a kernel's family, with or without learnt warps of the inputs.

The priors here only steady a search. They are firmer against short length scales than those that are sampled, and
do not push the nugget towards zero, which with few runs would let a process thread through their roughness.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from pymc_calib.gp.components import AnyGP, Conditioning, NeighbourGP
from pymc_calib.gp.conditioned import NUGGET, RESIDUAL, VARIANCE, Component, ConditionedGP
from pymc_calib.gp.kernel import Features, Kernel, make_kernel
from pymc_calib.gp.mode import maximise
from pymc_calib.gp.warps import WarpedKernel, warped

# √β ~ Gamma(shape, rate): most inputs matter little, and short lengths need evidence. The smooth kernel can wave only
# by a short length, while a rough one has no need of it, so its rate is higher.
_SHAPE, _RATE_IF_SMOOTH, _RATE_IF_ROUGH = 0.2, 1.0, 2.0
# The means and sds of the logarithms of the variance and the nugget, for weights whose mean square is 1.
_LOG_MEANS, _LOG_SDS = np.array([0.0, -6.0]), np.array([3.0, 4.0])
# A warp's rate has Student's t about no warp or about the logarithm, whichever is nearer: mostly mild, at times strong.
_WARP_SCALE, _WARP_FREEDOM, _MOST_WARP = 1.5, 3.0, 12.0
_LOG_BETA_RANGE, _LOG_VARIANCE_RANGE, _LOG_NUGGET_RANGE = (-16.0, 9.0), (-12.0, 16.0), (-28.0, 2.0)
# No run shows how the simulator bends between a bound and the nearest of them. A warp whose slope changes there by
# more than so many times itself costs so much log density for each further unit of its rate.
_BEND, _COST_OF_BENDING = 3.0, 2.0
# Where a search may start: β summed over the inputs, and the nugget's share of the variance.
_TOTALS, _SHARES = (0.3, 3.0, 30.0, 300.0), (1e-6, 1e-3, 0.1)
# Factors on β from one family to another: a smooth kernel fits the same runs with shorter lengths than a rough one.
_STRETCHES = (0.2, 1.0, 5.0, 25.0)
# A search ends when no slope of the log density exceeds this, or a step gains under a twentieth of it.
_TOLERANCE = 0.3
# So many terms of Vecchia's approximation fix the lengths to a few per cent.
_MOST_TERMS = 5000


class Form(NamedTuple):
    family: str
    is_warped: bool = False


class Process(NamedTuple):
    """A fitted process: each input's rate of warp, a row of hyperparameters, and their log posterior density."""

    form: Form
    rates: np.ndarray
    hyper: np.ndarray
    value: float


def kernel_of(features: Features, family: str, mean: str, rates: np.ndarray) -> Kernel:
    kernel = make_kernel(features, family, mean)
    return WarpedKernel(kernel, rates) if rates.any() else kernel


@dataclass(frozen=True, eq=False)
class Search:
    """One component's runs. ``log_rates`` are the warps that take the inputs' logarithms, or 0 where there is none."""

    component: Component
    features: Features
    mean: str
    log_rates: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, component=self.component.take(rows))

    def conditioned(self, process: Process, n_neighbours: int | None = None) -> AnyGP:
        kernel = kernel_of(self.features, process.form.family, self.mean, process.rates)
        own = replace(self.component, kernel=kernel)
        return (
            NeighbourGP(own, process.hyper, n_neighbours)
            if n_neighbours
            else ConditionedGP(own, process.hyper)
        )

    def fit(self, form: Form, n_starts: int = 1) -> Process:
        """Climb from the best of a coarse grid; with more starts, also from the best with other nuggets or warps."""
        warps = [0 * self.log_rates, self.log_rates][: 1 + (form.is_warped and self.log_rates.any())]
        betas = np.outer(_TOTALS, np.ones(len(self.log_rates)) / len(self.log_rates))
        starts = [self._start(form, rates, betas, share) for rates in warps for share in _SHARES]
        return best(self.climb(form, own) for own in sorted(starts, key=attrgetter("value"))[-n_starts:])

    def fit_like(self, form: Form, other: Process) -> Process:
        """Climb from the mode of another form. Its warps and relative lengths carry over, but not their size."""
        rates, betas = other.rates * form.is_warped, np.outer(_STRETCHES, other.hyper[:VARIANCE])
        shares = other.hyper[NUGGET] / other.hyper[VARIANCE], *_SHARES[:2]
        return self.climb(form, best(self._start(form, rates, betas, share) for share in shares))

    def _plain(self, form: Form, rates: np.ndarray) -> Component:
        points = warped(self.component.points, rates[self.features.input], 0)[0]
        return replace(
            self.component, kernel=make_kernel(self.features, form.family, self.mean), points=points
        )

    def _start(self, form: Form, rates: np.ndarray, betas: np.ndarray, share: float) -> Process:
        """Return the best of some rows of β, with the variance that suits it."""
        component, size, starts = self._plain(form, rates), len(self.component.weights), []
        for beta in betas:
            hyper = np.array([*beta, 1.0, share, 0.0])
            if (value := (process := ConditionedGP(component, hyper)).logp) > -math.inf:
                misfit = float(component.weights @ process.coefficients)
                variance = (misfit + 1) / (size + 1)
                hyper[VARIANCE:RESIDUAL] *= variance
                value += (misfit - misfit / variance - size * math.log(variance)) / 2
            starts.append(Process(form, rates, hyper, value + _log_prior(form, np.log(hyper[:RESIDUAL]))[0]))
        return best(starts)

    def climb(
        self, form: Form, start: Process, *, keep_warps: bool = False, n_neighbours: int | None = None
    ) -> Process:
        """Return the mode near ``start``. ``n_neighbours`` needs ``keep_warps``."""
        rates, n_logs = start.rates, len(start.rates) + 2
        free = np.flatnonzero((self.features.n_categories == 0) & form.is_warped & (not keep_warps))
        plain, size = self._plain(form, rates), len(self.component.weights)
        nearest = Conditioning(plain, start.hyper, n_neighbours, _MOST_TERMS) if n_neighbours else None

        def unpack(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            hyper, own = np.zeros(n_logs + 1), rates.copy()
            hyper[:RESIDUAL], own[free] = np.exp(position[:n_logs]), position[n_logs:]
            return own, hyper

        def log_posterior(position: np.ndarray) -> tuple[float, np.ndarray]:
            (own, hyper), gradient = unpack(position), np.zeros(len(position))
            if nearest:
                value, grad_hyper = nearest.value_and_gradient(hyper)
            elif free.size:
                value, grad_hyper, grad_rates = self._with_warps(plain, own, hyper)
                prior, grad_prior = _log_prior_of_warps(
                    own[free], self.log_rates[free], self._safe_rates[:, free]
                )
                value, gradient[n_logs:] = value + prior, grad_rates[free] + grad_prior
            else:
                value = (process := ConditionedGP(plain, hyper)).logp
                grad_hyper = process.gradient() if value > -math.inf else 0 * hyper
            prior, grad_prior = _log_prior(form, position[:n_logs])
            gradient[:n_logs] = (grad_hyper * hyper)[:RESIDUAL] + grad_prior
            return value + prior, gradient

        ranges = [*[_LOG_BETA_RANGE] * len(rates), _LOG_VARIANCE_RANGE, _LOG_NUGGET_RANGE]
        bounds = np.vstack([ranges, *[(-_MOST_WARP, _MOST_WARP + own) for own in self.log_rates[free]]]).T
        first = np.append(np.log(start.hyper[:RESIDUAL]), rates[free]).clip(*bounds)
        value, position = maximise(log_posterior, first, bounds, tolerance=_TOLERANCE / size, scale=size)
        return Process(form, *unpack(position), value)

    @cached_property
    def _safe_rates(self) -> np.ndarray:
        """The least and the most rate of each input at which its warp bends mildly beyond the outermost runs."""
        points = self.features.to_unit(self.component.points)
        low, high = np.log1p(_BEND / np.maximum([points.min(axis=0), 1 - points.max(axis=0)], 1e-9))
        return np.array([-high, np.maximum(low, self.log_rates)])

    def _with_warps(
        self, plain: Component, rates: np.ndarray, hyper: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        points, _, grad_rates = warped(self.component.points, rates[self.features.input], 2)
        if (process := ConditionedGP(replace(plain, points=points), hyper)).logp == -math.inf:
            return process.logp, 0 * hyper, 0 * rates
        gradient, grad_points = process.gradient_with_points()
        return (
            process.logp,
            gradient,
            np.bincount(self.features.input, (grad_points * grad_rates).sum(axis=0)),
        )


def best(processes: Iterable[Process]) -> Process:
    return max(processes, key=attrgetter("value"))


def _log_prior(form: Form, logs: np.ndarray) -> tuple[float, np.ndarray]:
    rate = _RATE_IF_SMOOTH if form.family == "squared_exponential" else _RATE_IF_ROUGH
    log_roots, scores = logs[:-2] / 2 + math.log(rate), (logs[-2:] - _LOG_MEANS) / _LOG_SDS
    decays = np.exp(log_roots)
    value = (_SHAPE * log_roots - decays).sum() - scores @ scores / 2
    return value, np.concatenate([(_SHAPE - decays) / 2, -scores / _LOG_SDS])


def _log_prior_of_warps(
    rates: np.ndarray, log_rates: np.ndarray, safe: np.ndarray
) -> tuple[float, np.ndarray]:
    shifts = np.where(rates > log_rates / 2, rates - log_rates, rates)
    width = _WARP_FREEDOM * _WARP_SCALE**2
    value = -(_WARP_FREEDOM + 1) / 2 * np.log1p(shifts**2 / width).sum()
    lengths = np.hypot(excess := rates - rates.clip(*safe), 0.5)
    value -= _COST_OF_BENDING * (lengths - 0.5).sum()
    return value, -(_WARP_FREEDOM + 1) * shifts / (width + shifts**2) - _COST_OF_BENDING * excess / lengths
