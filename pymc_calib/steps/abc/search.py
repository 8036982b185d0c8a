"""Finding the posterior from the prior, by linearising the simulator over a shrinking cloud of points.

One search finds one mode, so a second sets out from elsewhere.
"""

import math
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from pymc.exceptions import SamplingError
from scipy.special import expit

from pymc_calib.models.abc.estimators import Estimator, add_variances, shrunk_covariance
from pymc_calib.models.abc.term import draw_seeds
from pymc_calib.steps.abc.metric import Metric
from pymc_calib.steps.abc.probes import normal_scores, score_among
from pymc_calib.steps.abc.regression import MOST_QUADRATIC_INPUTS, fit_log_density, n_monomials, regress
from pymc_calib.steps.abc.target import ABCTarget, SimulatedState, thetas_of
from pymc_calib.steps.memory import stored

# Of warm-up's calls, one search may take this share, but no fewer rounds than a cloud needs to shrink.
_SHARE_OF_WARM_UP, _FEWEST_ROUNDS = 0.15, 4
_MOST_ROUNDS = 25  # A cloud that has not settled by then is wandering in its own noise.
# One round widens the cloud at most threefold, and narrows it at most fourfold.
_PRECISION_LIMITS = (1 / 9, 16)
_NEARBY_SHARE_OF_PRIOR = 0.1  # Small enough that the second cloud seldom straddles two modes.
_PROMISING_SHARE = 0.1  # Few enough to fit well, and enough for some to lie at another mode.
# Each start costs one estimate: compare a few, and give up after many that have no density.
_STARTS_COMPARED, _MOST_STARTS_TRIED = 10, 200
_NEGLIGIBLE = 5.0  # A mode this far below another, in log height and log mass, has under 1% of its weight.


@dataclass(eq=False)
class Leads:
    """Where the searches saw signs of other modes: their own results, and the best points of the first cloud."""

    modes: list[Metric] = stored("modes")
    promising: np.ndarray = stored("promising")


class Start(NamedTuple):
    """``rival`` is another position that fits about as well, if one was found. ``leads`` needs a search."""

    metric: Metric
    state: SimulatedState
    rival: np.ndarray | None = None
    leads: Leads | None = None

    @property
    def log_mass(self) -> float:
        return self.state.log_posterior + np.linalg.slogdet(self.metric.scale)[1]

    def dwarfs(self, other: "Start") -> bool:
        lead = min(self.state.log_posterior - other.state.log_posterior, self.log_mass - other.log_mass)
        return lead > _NEGLIGIBLE


def affordable_rounds(target: ABCTarget, warm_up_calls: float) -> int:
    """Return the most rounds that a search may make, if a chain's warm-up is to keep within so many calls."""
    rounds = _SHARE_OF_WARM_UP * warm_up_calls / (2 * _n_pairs(target) * len(target.terms))
    return int(np.clip(rounds, _FEWEST_ROUNDS, _MOST_ROUNDS))


def least_search_calls(target: ABCTarget) -> int:
    """Return what the two searches cost if they are kept as short as can be."""
    clouds = _FEWEST_ROUNDS * 2 * _n_pairs(target) * len(target.terms)
    return 2 * (clouds + _STARTS_COMPARED * target.calls_per_estimate)


def _n_pairs(target: ABCTarget) -> int:
    return max(100, 10 * target.size, *(3 * term.n_statistics for term in target.terms))


def find_start(
    target: ABCTarget,
    position: np.ndarray,
    root: np.ndarray | None,
    most_rounds: int,
    rng: np.random.Generator,
    *,
    tune: bool,
) -> Start:
    """Search for the posterior, unless the user gave the ``root`` of its covariance."""
    if root is not None:
        metric = Metric.from_root(position, root, target.integer)
        return Start(metric, _required(target, _best_state(target, [position], 1, rng)))
    found = search(target, position, rng, most_rounds)
    state = _best_state(target, [position, *found.candidates], _STARTS_COMPARED if tune else 1, rng)
    first = Start(found.metric, _required(target, state))
    if not tune:
        return first
    is_chosen = target.is_chosen_start(position)
    if not is_chosen:
        position = max(
            found.promising,
            key=lambda each: first.metric.squared_distance(each, first.state.position),
            default=position,
        )
    second = search_nearby(target, position, most_rounds, rng)
    if second is None:
        return first._replace(leads=Leads([], found.promising))
    if second.metric.excludes(first.state.position) and not first.metric.excludes(second.state.position):
        # The first cloud straddles two modes, and fits neither.
        first = search_nearby(target, first.state.position, most_rounds, rng) or first
    chosen = _choose(first, second, is_chosen, rng)
    modes = [each.metric for each in (first, second) if not chosen.dwarfs(each)]
    return chosen._replace(leads=Leads(modes, found.promising))


def search_nearby(
    target: ABCTarget, position: np.ndarray, most_rounds: int, rng: np.random.Generator
) -> Start | None:
    found = search(target, position, rng, most_rounds, nearby=True)
    state = _best_state(target, [position, *found.candidates], _STARTS_COMPARED, rng)
    return Start(found.metric, state) if state else None


def _choose(first: Start, second: Start, prefer_second: bool, rng: np.random.Generator) -> Start:
    if first.dwarfs(second):
        return first
    if second.dwarfs(first):
        return second
    if not prefer_second and first.metric.excludes(second.state.position):
        prefer_second = rng.random() < expit(second.log_mass - first.log_mass)
    chosen, other = (second, first) if prefer_second else (first, second)
    return chosen._replace(rival=other.state.position)


def _best_state(
    target: ABCTarget, positions: list[np.ndarray], n_compared: int, rng: np.random.Generator
) -> SimulatedState | None:
    """Return the best of the first few positions, going on until one has a density."""
    found = []
    for count, position in enumerate(islice(cycle(positions), _MOST_STARTS_TRIED), start=1):
        state = target.state_at(position, target.fresh_seeds(rng))
        if state and math.isfinite(state.log_posterior):
            found.append(state)
        if found and count >= min(n_compared, len(positions)):
            return max(found, key=lambda state: state.log_posterior)
    return None


def _required(target: ABCTarget, state: SimulatedState | None) -> SimulatedState:
    if state is None:
        raise SamplingError(
            f"No starting point with a positive estimate of the posterior was found, in {target.calls} "
            f"simulations, of which {target.failures} failed. Give `initvals` at which the prior is "
            "finite and the simulator succeeds. If it does, raise epsilon or n_simulations: a ball must catch "
            "some runs, and a statistic that is constant, or that others determine, needs a positive epsilon."
        )
    return state


@dataclass(frozen=True)
class _Quadratic:
    """The log density ``shift @ u - u @ precision @ u / 2``."""

    shift: np.ndarray
    precision: np.ndarray

    def __add__(self, other: "_Quadratic") -> "_Quadratic":
        return _Quadratic(self.shift + other.shift, self.precision + other.precision)


class Found(NamedTuple):
    """A normal approximation of the posterior, the last cloud's positions from best to worst, and the best few
    of the first cloud."""

    metric: Metric
    candidates: np.ndarray
    promising: np.ndarray


def search(
    target: ABCTarget,
    start: np.ndarray,
    rng: np.random.Generator,
    most_rounds: int = _MOST_ROUNDS,
    *,
    nearby: bool = False,
) -> Found:
    """Set out from the whole prior, or from a small cloud ``nearby`` the start.

    Each round moves the cloud to the posterior of a linear fit. What the fit misses counts as noise, so
    the cloud shrinks no faster than the fit deserves.
    """
    metric = prior = prior_metric(target, start)
    if nearby:
        metric = Metric.from_root(start, _NEARBY_SHARE_OF_PRIOR * prior.scale, target.integer)
    candidates = promising = np.empty((0, target.size))
    n_pairs = _n_pairs(target)
    for _ in range(most_rounds):
        positions, statistics = _simulate_cloud(target, metric, n_pairs, rng)
        if len(positions) < max(20, 3 * target.size, n_pairs // 5):
            candidates = np.vstack([positions, candidates])
            centre = candidates[0] if len(candidates) else start
            metric = Metric.from_root(centre, metric.scale / 2, target.integer)
            continue
        u = metric.whiten(positions)
        posterior = _prior_quadratic(target, prior, metric) + _undrawn_quadratic(target, metric, rng)
        distances = np.zeros(len(u))
        for term, rows in zip(target.terms, statistics, strict=True):
            scores, observed = normal_scores(rows), score_among(term.estimator.observed, rows)
            posterior += _linearised(term.estimator, u, scores, observed)
            distances += np.sum((scores - observed) ** 2, axis=1)
        candidates = positions[np.argsort(distances)]
        if not len(promising):
            promising = candidates[: math.ceil(_PROMISING_SHARE * len(candidates))]
        metric, is_stable = _moved(metric, posterior, target.integer)
        if is_stable:
            break
    return Found(metric, candidates, promising)


def prior_metric(target: ABCTarget, start: np.ndarray) -> Metric:
    """Match the prior's quantiles, as its moments may not exist. Where it gave no draws, use the start."""
    centre, root = start.copy(), np.diag(np.maximum(1.0, np.abs(start) / 2))
    if target.prior_draws:
        draws = np.hstack(list(target.prior_draws.values()))
        draws = draws[np.isfinite(draws).all(axis=1)]
        low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=0)
        is_integer = target.integer[target.is_drawn]
        # These quantiles of a normal are 3.29 sds apart.
        sd = np.where(high > low, (high - low) / 3.29, np.where(is_integer, 0.1, 1.0))
        scores = normal_scores(draws)
        correlation = shrunk_covariance(scores - scores.mean(axis=0))
        np.fill_diagonal(correlation, 1 + 1e-9 + np.maximum(correlation.diagonal() - 1, 0))
        centre[target.is_drawn] = np.where(is_integer, np.clip(draws.mean(axis=0), low, high), middle)
        root[np.ix_(target.is_drawn, target.is_drawn)] = sd[:, None] * np.linalg.cholesky(correlation)
    return Metric.from_root(centre, root, target.integer)


def _simulate_cloud(
    target: ABCTarget, metric: Metric, n_pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the positions at which every simulator succeeded, and each term's statistics with its tolerance.

    Opposite points share a seed, which takes a smooth simulator's noise out of the slopes.
    """
    half = metric.draw(n_pairs, rng)
    positions = target.rounded(np.vstack([half, 2 * metric.centre - half]))
    rows, evaluations = target.evaluate_rows(positions)
    if not evaluations:
        return positions[rows], []
    pairs, statistics = rows % n_pairs, []
    for index, term in enumerate(target.terms):
        simulated = target.simulate(index, thetas_of(evaluations, index), draw_seeds(rng, n_pairs)[pairs])
        tolerance = rng.normal(0, np.sqrt(term.estimator.tolerance_variance), (n_pairs, term.n_statistics))
        statistics.append(simulated + tolerance[pairs])
    valid = np.isfinite(np.hstack(statistics)).all(axis=1)
    return positions[rows[valid]], [simulated[valid] for simulated in statistics]


def _prior_quadratic(target: ABCTarget, prior: Metric, metric: Metric) -> _Quadratic:
    slopes = (prior.inverse @ metric.scale)[target.is_drawn]
    return _Quadratic(-slopes.T @ prior.whiten(metric.centre)[target.is_drawn], slopes.T @ slopes)


def _undrawn_quadratic(target: ABCTarget, metric: Metric, rng: np.random.Generator) -> _Quadratic:
    """Approximate the ordinary likelihood terms, and the priors that gave no draws."""
    if target.has_undrawn and target.size <= MOST_QUADRATIC_INPUTS:
        positions = target.rounded(metric.draw(100 + 4 * n_monomials(target.size), rng))
        rows, evaluations = target.evaluate_rows(positions)
        if len(rows) >= 2 * n_monomials(target.size):
            values = np.array([evaluation.undrawn for evaluation in evaluations])
            fit = fit_log_density(metric.whiten(positions[rows]), np.maximum(values, -1e100))
            precisions, axes = np.linalg.eigh(-fit.curvature[0])
            return _Quadratic(fit.slopes[0], axes * np.abs(precisions) @ axes.T)
    return _Quadratic(np.zeros(target.size), np.zeros((target.size, target.size)))


def _linearised(estimator: Estimator, u: np.ndarray, scores: np.ndarray, observed: np.ndarray) -> _Quadratic:
    coefficients, residuals = regress(u, scores, degree=1)
    noise = add_variances(estimator.spread(residuals), np.full(len(observed), 1e-3))
    slopes = coefficients[1:]
    weighted = slopes / noise if noise.ndim == 1 else np.linalg.solve(noise, slopes.T).T
    return _Quadratic(weighted @ (observed - coefficients[0]), weighted @ slopes.T)


def _moved(metric: Metric, posterior: _Quadratic, integer: np.ndarray) -> tuple[Metric, bool]:
    """Go towards the posterior within a trust region, and say whether the cloud was there already."""
    precisions, axes = np.linalg.eigh(posterior.precision)
    step = axes @ (axes.T @ posterior.shift / np.maximum(precisions, _PRECISION_LIMITS[0]))
    radius = 2 + math.sqrt(len(step))
    step *= radius / max(radius, float(np.linalg.norm(step)))
    # The step itself widens the cloud, so that it does not shrink before it has arrived.
    root = np.column_stack([axes / np.sqrt(np.clip(precisions, *_PRECISION_LIMITS)), step / math.sqrt(2)])
    moved = Metric.from_root(metric.centre + metric.stretch(step), metric.scale @ root, integer)
    growth = np.log(np.linalg.svd(metric.inverse @ moved.scale, compute_uv=False))
    return moved, bool(step @ step < 0.1 * (1 + len(step)) ** 0.5 and np.mean(growth**2) < 0.01)
