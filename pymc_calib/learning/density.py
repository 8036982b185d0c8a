"""The learnt density of a simulator's statistics given its inputs, with the chance that a call succeeds."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array

from pymc_calib.learning.layers import Weights
from pymc_calib.learning.network import Network, Pass, Rows
from pymc_calib.learning.process_trend import MOST_POINTS, Moments, ProcessTrend
from pymc_calib.learning.scales import InputScale, OutputScale
from pymc_calib.learning.summaries import MOST_MODELLED, Summaries, few_among_noise, informative_columns
from pymc_calib.learning.training import held_out, rows_at, tests_of, train
from pymc_calib.storage.records import Record

FEWEST_RUNS = 50  # That succeeded. With fewer, a member's held-out runs cannot tell when to stop.
_RUNS_AT_ONCE = 256  # Keeps a pass in the processor's cache.
_MOST_KEPT = 2000  # Of the held-out runs: enough for the tests, and small in a result.
# Far from the focus a network's small densities are guesses, which a wide prior would multiply into false modes. So
# the networks serve a box around all but a share of the focus, and beyond it the likelihood falls as a normal of this
# width. Units are the focus's sds.
_FENCED_SHARE, _FENCE_MARGIN, _FENCE_WIDTH = 0.003, 1.0, 0.3
# In log density. A member that is so far above all the others is guessing, and would give the posterior a false tail.
_LARGEST_LEAD = 1.5
# The members, and their most steps on 10,000 runs.
_ROUGH, _FULL = (2, 300), (4, 1200)
_CLEAR_GAIN = 2.5  # In standard errors. Above 2, since the same held-out runs chose when to stop.
_HEAPED_SHARE = 0.2


class Encoded(NamedTuple):
    """Modelled statistics on their scales, each field (statistic, run); and the log Jacobian of each run."""

    whitened: np.ndarray
    below: np.ndarray
    above: np.ndarray
    log_jacobian: np.ndarray


@dataclass(frozen=True, eq=False)
class LearnedDensity:
    """The mean of a few members' densities. Each is of what is left of the scaled statistics by a linear fit.

    What is modelled is the statistics in ``columns``, or else their ``summaries``. ``ranges`` holds the least and the
    greatest of each statistic, and ``reach`` those of the scaled inputs in focus. ``ranks`` tells where held-out runs
    in focus fell in their predicted distributions, by (run, modelled statistic); it is uniform if the density is right.
    ``scores`` are theirs, as :meth:`LearnedCurve.scores` gives them. Beyond the ``fence`` the density is damped.
    On a design of few points, a ``process`` takes the linear fit's place.
    """

    columns: np.ndarray | None
    summaries: Summaries | None
    input_scale: InputScale
    output_scales: list[OutputScale]
    trend: np.ndarray
    whitener: np.ndarray
    weights: Weights
    n_runs: int
    n_failed: int
    ranges: np.ndarray
    reach: np.ndarray
    fence: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    process: ProcessTrend | None = None

    @classmethod
    def fit(
        cls,
        thetas: np.ndarray,
        statistics: np.ndarray,
        rng: np.random.Generator,
        *,
        focus: np.ndarray | None = None,
        shape: tuple[int, ...] | None = None,
        rough: bool = False,
        by_point: bool = False,
    ) -> Self:
        """Learn from runs, of which those with a NaN have failed.

        The density is made most accurate among the runs flagged in ``focus``. ``shape`` is that of one run's
        statistics before they were flattened. A ``rough`` fit takes a fraction of the time. With ``by_point``,
        replicates are held out together, so that the tests are of interpolation between a design's points; and if the
        points are few, Gaussian processes do the interpolating.
        """
        succeeded = np.isfinite(statistics).all(axis=1)
        if succeeded.sum() < FEWEST_RUNS:
            raise ValueError(
                f"Only {succeeded.sum()} of {len(thetas)} runs succeeded, and learning takes at least {FEWEST_RUNS}."
            )
        if focus is None or (focus & succeeded).sum() < FEWEST_RUNS:
            focus = np.ones(len(thetas), bool)
        input_scale = InputScale.fit(thetas, focus)
        inputs, counts = input_scale(thetas), (len(thetas), int((~succeeded).sum()))
        ranges, reach, none = _extent(statistics[succeeded]), _extent(inputs[focus]), np.empty(0)
        fence = np.quantile(inputs[focus], [_FENCED_SHARE, 1 - _FENCED_SHARE], axis=0)
        fence += [[-_FENCE_MARGIN], [_FENCE_MARGIN]]
        is_used = (np.abs(inputs - inputs.clip(*fence)) < _FENCE_MARGIN).all(axis=1)
        inputs, focus, statistics = inputs[is_used], focus[is_used], statistics[is_used & succeeded]
        near = focus[succeeded := succeeded[is_used]]
        columns, summaries, modelled = _modelled(inputs[succeeded], statistics, near, shape)
        groups = np.unique(inputs, axis=0, return_inverse=True)[1] if by_point else np.arange(len(inputs))
        is_sparse = by_point and groups.max() < MOST_POINTS
        scales, trend, whitener = (
            _no_fit(inputs[succeeded][near], modelled, near)
            if is_sparse
            else _linear_fit(inputs[succeeded][near], modelled, near)
        )
        blank = cls(
            columns,
            summaries,
            input_scale,
            scales,
            trend,
            whitener,
            [],
            *counts,
            ranges,
            reach,
            fence,
            none,
            none,
        )
        # A failed run borrows another's values, which count for nothing.
        borrowed, moments = np.maximum(succeeded.cumsum() - 1, 0), None
        encoded = blank.encoded(modelled[borrowed])
        if is_sparse:
            blank, moments = blank._with_process(inputs[succeeded], modelled)
            moments = Moments(*(own[:, borrowed] for own in moments))
        unfenced = replace(blank, fence=fence + np.array([[-np.inf], [np.inf]]))
        rows = Rows(*(own[0].astype(np.float32) for own in unfenced._rows(inputs, encoded, moments)))
        rows = rows._replace(succeeded=succeeded[None].astype(np.float32))
        n_members, effort = _ROUGH if rough else _FULL
        is_held = held_out(groups, focus & succeeded, n_members, rng)
        weights = train(blank._network, rows, focus, is_held, effort, rng)
        tests = rows_at(rows, tests_of(is_held, focus & succeeded))
        if is_sparse and not any(map(_is_heaped, scales, modelled.T)):
            weights = _if_clearly_better(blank._network, weights, tests, rng)
        tested = Pass(blank._network, weights, tests)
        ranks = tested.ranks(rng.random(tested.errors.shape)).transpose(2, 0, 1).reshape(-1, len(scales))
        scores = _scores(tested).mT.reshape(2, -1)
        return replace(
            blank, weights=weights, ranks=ranks[:_MOST_KEPT].astype(np.float32), scores=scores[:, :_MOST_KEPT]
        )

    def _with_process(self, inputs: np.ndarray, modelled: np.ndarray) -> tuple[Self, Moments]:
        encoded = self.encoded(modelled)
        rounding = np.zeros(encoded.whitened.shape)
        rounding[self._tied] = np.minimum(encoded.below, encoded.above) ** 2 / 3
        process, moments = ProcessTrend.fit(inputs, self.input_scale.unmixer, encoded.whitened, rounding)
        return replace(self, process=process), moments

    def moments(self, inputs: np.ndarray) -> Moments | None:
        """Return what the process, if there is one, predicts at scaled inputs."""
        return self.process(inputs.clip(self.fence[0], self.fence[1])) if self.process else None

    def _gains(self, moments: Moments | None) -> np.ndarray:
        """Return the slope by which the process stretches each statistic, by (statistic, row)."""
        if self.process is None or moments is None:
            return np.ones((len(self.trend), 1))
        return self.process.whitener.diagonal()[:, None] / moments.sd

    @cached_property
    def _tied(self) -> np.ndarray:
        return np.array([scale.is_tied for scale in self.output_scales])

    @cached_property
    def _network(self) -> Network:
        return Network(self.trend.shape[1] - 1, self._tied, self.n_failed > 0)

    @cached_property
    def _exact_weights(self) -> Weights:
        return [layer.astype(float) for layer in self.weights]

    def summarise(self, statistics: np.ndarray) -> np.ndarray:
        """Return what is modelled of each row of statistics."""
        return statistics[:, self.columns] if self.summaries is None else self.summaries(statistics)

    def encoded(self, modelled: np.ndarray) -> Encoded:
        scaled, below, above, log_slopes = np.stack(
            [scale(values) for scale, values in zip(self.output_scales, modelled.T, strict=True)], axis=1
        )
        gains, tied = self.whitener.diagonal()[:, None], self._tied
        log_jacobian = (log_slopes + np.log(gains))[~tied].sum(axis=0)
        return Encoded(self.whitener @ scaled, (gains * below)[tied], (gains * above)[tied], log_jacobian)

    def _rows(
        self, inputs: np.ndarray, encoded: Encoded, moments: Moments | None, dtype: type = float
    ) -> Rows:
        inputs = inputs.clip(self.fence[0], self.fence[1])
        values = encoded.whitened - self.trend[:, :1] - self.trend[:, 1:] @ inputs.T
        if self.process is not None and moments is not None:
            values = self.process.whitener @ ((values - moments.mean) / moments.sd)
        gains = self._gains(moments)[self._tied]
        fields = inputs.T, values, gains * encoded.below, gains * encoded.above, np.ones((1, 1))
        return Rows(*(own[None].astype(dtype, copy=False) for own in fields))

    def by_member(self, thetas: np.ndarray, encoded: Encoded, *, quick: bool = False) -> np.ndarray:
        """Return the log density by (member, row). ``encoded`` is of one run, or of one for each row.

        A ``quick`` evaluation is in single precision.
        """
        inputs, pieces = self.input_scale(thetas), []
        weights, dtype = (self.weights, np.float32) if quick else (self._exact_weights, float)
        for start in range(0, len(inputs), _RUNS_AT_ONCE):
            rows = slice(start, start + _RUNS_AT_ONCE)
            own = (
                Encoded(*(field[..., rows] for field in encoded))
                if len(encoded.log_jacobian) > 1
                else encoded
            )
            moments = self.moments(inputs[rows])
            done = Pass(self._network, weights, self._rows(inputs[rows], own, moments, dtype))
            pieces.append(
                done.log_density + np.log(self._gains(moments)[~self._tied]).sum(axis=0, dtype=dtype)
            )
        return np.hstack(pieces) + encoded.log_jacobian - np.square(self._overshoot(inputs)).sum(axis=1) / 2

    def _overshoot(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - inputs.clip(self.fence[0], self.fence[1])) / _FENCE_WIDTH

    def given(self, statistics: np.ndarray) -> "LearnedCurve":
        return LearnedCurve(self, self.encoded(self.summarise(statistics[None])))

    def log_density(self, thetas: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Return, at each row of ``thetas``, the log density of a call's succeeding with these statistics."""
        return self.given(statistics)(thetas)

    def log_density_and_grad(
        self, thetas: np.ndarray, statistics: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        values, grads = zip(*map(self.given(statistics).at, thetas), strict=True)
        return np.array(values), np.array(grads)

    def success(self, thetas: np.ndarray) -> np.ndarray:
        """Return the chance that a call succeeds, at each row."""
        inputs = self.input_scale(thetas).clip(*self.fence)
        return self._network.success(self._exact_weights, inputs.T[None]).mean(axis=0)

    def draw(self, thetas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the modelled statistics of one successful call at each row."""
        inputs, members = self.input_scale(thetas), rng.integers(len(self.weights[0]), size=len(thetas))
        drawn = np.empty((len(thetas), len(self.output_scales)))
        for member in np.unique(members):
            weights, own = (
                [layer[[member]] for layer in self._exact_weights],
                np.flatnonzero(members == member),
            )
            for rows in np.array_split(own, 1 + len(own) // (4 * _RUNS_AT_ONCE)):
                drawn[rows] = self._draw_from(weights, inputs[rows], rng)
        return drawn

    def _draw_from(self, weights: Weights, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        drawn = np.tile([scale.inverse(np.zeros(1))[0] for scale in self.output_scales], (len(inputs), 1))
        gains = self.whitener.diagonal()[:, None] * self._gains(moments := self.moments(inputs))
        for at, scale in enumerate(self.output_scales):
            rows = self._rows(inputs, self.encoded(drawn), moments)
            change = Pass(self._network, weights, rows).drawn(at, rng)[0] - rows.values[0, at]
            drawn[:, at] = scale.inverse(scale(drawn[:, at])[0] + change / gains[at])
        return drawn

    def to_record(self) -> Record:
        scales = {"input_scale": vars(self.input_scale), "output_scales": list(map(vars, self.output_scales))}
        plain = (
            "columns",
            "trend",
            "whitener",
            "weights",
            "n_runs",
            "n_failed",
            "ranges",
            "reach",
            "fence",
            "ranks",
            "scores",
        )
        return (
            {key: getattr(self, key) for key in plain}
            | scales
            | {"summaries": self.summaries and vars(self.summaries)}
            | {"process": self.process and self.process.to_record()}
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parts: Record = {
            "summaries": record["summaries"] and Summaries(**record["summaries"]),
            "process": record["process"] and ProcessTrend.from_record(record["process"]),
            "input_scale": InputScale(**record["input_scale"]),
            "output_scales": [OutputScale(**own) for own in record["output_scales"]],
        }
        return cls(**record | parts)


@dataclass(frozen=True, eq=False)
class LearnedCurve:
    """The log likelihood of one observation, as a function of rows of inputs."""

    density: LearnedDensity
    observed: Encoded

    def __call__(self, thetas: np.ndarray, *, quick: bool = False) -> np.ndarray:
        return log_mean(_restrained(self.density.by_member(thetas, self.observed, quick=quick)))

    def scores(self, thetas: np.ndarray) -> np.ndarray:
        """Return two rows that are low where the observation is unusual for the inputs."""
        density = self.density
        inputs = density.input_scale(thetas)
        rows = density._rows(inputs, self.observed, density.moments(inputs))
        log_densities, nearness = _scores(Pass(density._network, density._exact_weights, rows))
        return np.array([log_mean(log_densities), nearness[0]])

    @cached_property
    def _rows(self) -> np.ndarray:
        rows = np.zeros((3, len(self.density.trend)))
        rows[0] = self.observed.whitened[:, 0] - self.density.trend[:, 0]
        rows[1:, self.density._tied] = self.observed.below[:, 0], self.observed.above[:, 0]
        return rows

    def at(self, theta: np.ndarray, *, with_grad: bool = True) -> tuple[float, np.ndarray]:
        """Return the value at one point, which is minus infinity if it is not finite, and the gradient or zeros."""
        density, rows = self.density, self._rows.copy()
        inputs, slopes = density.input_scale(theta), density.trend[:, 1:]
        overshoot, inputs = density._overshoot(inputs), inputs.clip(density.fence[0], density.fence[1])
        rows[0] -= slopes @ inputs
        log_jacobian, by_log_sd = self.observed.log_jacobian[0], np.zeros(slopes.shape)
        if (process := density.process) is not None:
            mean, sd, by_mean, by_log_sd = process.at(inputs, with_grad=with_grad)
            scores, gains = (rows[0] - mean) / sd, process.whitener.diagonal() / sd
            rows[0], rows[1:] = process.whitener @ scores, gains * rows[1:]
            slopes = process.whitener @ (by_mean / sd[:, None] + scores[:, None] * by_log_sd)
            log_jacobian += np.log(gains[~density._tied]).sum()
        members = density._network.at_one_point(density.weights, inputs, rows, with_grad=with_grad)
        if len(members) > 2:
            second, first = members[:, 0].argsort()[-2:]
            if members[first, 0] > members[second, 0] + _LARGEST_LEAD:
                members[first] = members[second]
                members[first, 0] += _LARGEST_LEAD
        if not math.isfinite(total := np.logaddexp.reduce(members[:, 0])):
            return -math.inf, np.zeros(len(theta))
        value = total - math.log(len(members)) + log_jacobian - overshoot @ overshoot / 2
        if not with_grad:
            return value, np.zeros(len(theta))
        grad = np.exp(members[:, 0] - total) @ members[:, 1:]
        by_values, by_units = grad[len(theta) :].reshape(2, -1)
        grad = grad[: len(theta)] - by_values @ slopes + by_units @ by_log_sd
        grad = np.where(overshoot, -overshoot / _FENCE_WIDTH, grad)
        return value, density.input_scale.pull_back(theta, grad)


def _restrained(by_member: np.ndarray) -> np.ndarray:
    """Of two members neither is outvoted, so a rough fit sends calls wherever one of them sees a mode."""
    if len(by_member) <= 2:
        return by_member
    return np.minimum(by_member, np.sort(by_member, axis=0)[-2] + _LARGEST_LEAD)


def _is_heaped(scale: OutputScale, values: np.ndarray) -> bool:
    """A heap at one end, as of small counts, lies in an endless cell. Its chance does not follow from two moments."""
    return scale.is_tied and bool(np.isin(values, scale.levels[[0, -1]]).mean() > _HEAPED_SHARE)


def _if_clearly_better(network: Network, weights: Weights, tests: Rows, rng: np.random.Generator) -> Weights:
    """Return the weights of a normal, unless held-out runs clearly prefer these. The chance of success is kept."""
    normal = network.initial_weights(len(weights[0]), rng)
    half = len(normal) // 2
    normal[: half - 1], normal[half - 1][:, -1] = weights[: half - 1], weights[half - 1][:, -1]
    gains = Pass(network, weights, tests).log_given_success - Pass(network, normal, tests).log_given_success
    # One run far in the normal's tail would swell the standard error, and so speak for the normal.
    gains = np.arcsinh(gains)
    return weights if gains.mean() > _CLEAR_GAIN * gains.std() / math.sqrt(gains.size) else normal


def _extent(rows: np.ndarray) -> np.ndarray:
    return np.array([rows.min(axis=0), rows.max(axis=0)])


def _scores(done: Pass) -> np.ndarray:
    """Return, by (member, run), the log density given success; and minus the distance from the linear fit.

    The distance needs no trust in a mixture's far tails, which no run has pinned down.
    """
    return np.array(np.broadcast_arrays(done.log_given_success, -np.linalg.norm(done.rows.values, axis=1)))


def log_mean(log_densities: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(log_densities, axis=0) - math.log(len(log_densities))


def _modelled(
    inputs: np.ndarray, statistics: np.ndarray, focus: np.ndarray, shape: tuple[int, ...] | None
) -> tuple[np.ndarray | None, Summaries | None, np.ndarray]:
    columns = informative_columns(statistics)
    if not len(columns):
        raise ValueError("Every run gave the same statistics, so they say nothing of the inputs.")
    if len(columns) <= max(MOST_MODELLED, inputs.shape[1] + 2):
        return columns, None, statistics[:, columns]
    if (few := few_among_noise(inputs, statistics, focus)) is not None:
        return few, None, statistics[:, few]
    return None, *Summaries.fit(inputs, statistics, focus, shape or statistics.shape[1:])


def _no_fit(
    inputs: np.ndarray, modelled: np.ndarray, focus: np.ndarray
) -> tuple[list[OutputScale], np.ndarray, np.ndarray]:
    """As :func:`_linear_fit`, but leave the trend to a process. Replicates show which scale suits the noise."""
    _, points, counts = np.unique(inputs, axis=0, return_inverse=True, return_counts=True)
    if len(counts) > 0.75 * len(inputs):
        scales = _linear_fit(inputs, modelled, focus)[0]
    else:
        predictors = csr_array((counts[points] ** -0.5, (np.arange(len(inputs)), points)))
        scales = [OutputScale.fit(values, focus, predictors) for values in modelled.T]
    return scales, np.zeros((len(scales), 1 + inputs.shape[1])), np.eye(len(scales))


def _linear_fit(
    inputs: np.ndarray, modelled: np.ndarray, focus: np.ndarray
) -> tuple[list[OutputScale], np.ndarray, np.ndarray]:
    """Return the scales, the whitened trend, and the triangular matrix that whitens. ``inputs`` are the focus's."""
    design = np.column_stack([np.ones(len(inputs)), inputs])
    predictors, sizes, _ = np.linalg.svd(design, full_matrices=False)
    scales = [OutputScale.fit(values, focus, predictors[:, sizes > 1e-6 * sizes[0]]) for values in modelled.T]
    scaled = np.column_stack(
        [scale(values[focus])[0] for scale, values in zip(scales, modelled.T, strict=True)]
    )
    trend = np.linalg.lstsq(design, scaled, rcond=1e-6)[0]
    residuals = scaled - design @ trend
    # A statistic with ties may be constant in the focus, and a continuous one may have no noise.
    floors = [0.05 if scale.is_tied else 1e-8 for scale in scales]
    factor = np.linalg.cholesky(residuals.T @ residuals / len(residuals) + np.diag(floors))
    whitener = solve_triangular(factor, np.eye(len(scales)), lower=True)
    return scales, whitener @ trend.T, whitener
