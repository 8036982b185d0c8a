"""Finding the modes, by climbs from all over the prior.

A climb is a trust-region Gauss-Newton method for any likelihood. Differences give the outputs' slopes, at one call
for each input. The model's density of those linear outputs is then differenced for its curvature, at no call. What
that misses, as for a simulator that returns a log likelihood, is learnt from secants, and used while it predicts
better, as in NL2SOL (Dennis, Gay and Welsch, 1981).
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate

import numpy as np
from numba import njit
from scipy.linalg.lapack import dsyev

from pymc_calib.steps.black_box.block import Block, Runs
from pymc_calib.steps.black_box.target import BlackBoxTarget
from pymc_calib.steps.memory import stored

# Lengths are in the priors' scales.
_WIDEST_DIFFERENCE = 0.03  # Wide enough to see through rounded outputs, far from a mode.
_DIFFERENCE_IN_SDS = 1 / 16  # Near one. Wider differences would bias the secants.
_FREE_DIFFERENCE = 1e-4  # For the density of given outputs, which is smooth and exact.
_MEASURED_IN_SDS = 0.3
_LEAST_PRECISION = 0.5  # No mode is much wider than the prior.
_INTEGER_SD = 0.3  # That of the unit interval which an integer stands for.
_DAMPINGS = 2.0 ** np.arange(-40, 1)[:, None]  # Shares of one that surely keeps to the radius.
_RELAXATIONS = np.outer([-1, 1], 2.0 ** np.arange(-3, 2)).ravel()
_MOST_RETREATS = 5  # The radius is then a thousandth of what it was.
_CLOSE_ENOUGH = 0.05  # In log density: a third of an sd from the top.
_GREAT_GAIN = 3.0  # After this much, the noise no longer suits the misfit.
# In log mass: a mode so far below the heaviest cannot matter, even if the normal approximation is poor.
NEGLIGIBLE = 10.0


@dataclass(eq=False)
class Peak:
    """A normal approximation about a point, and the number of climbs that ended there.

    If it ``is_blind``, its precision comes from secants alone, which leave out the directions that no step took.
    """

    centre: np.ndarray = stored("centre")
    precision: np.ndarray = stored("precision")
    logp: float = stored("logp")
    log_mass: float = stored("log_mass")
    is_blind: bool = stored("is_blind", default=False)
    hits: int = stored("hits", default=1)

    def holds(self, row: np.ndarray, logp: float) -> bool:
        """Whether a point lies in the bulk of this mode, and is no spike of its own."""
        gap = row - self.centre
        return logp < self.logp + 3 and gap @ self.precision @ gap < len(gap) + 3


def measured(peak: Peak, target: BlackBoxTarget, block: Block) -> Peak:
    """Return a blind peak with its curvature from differences of the true density, if they show a top."""
    if not (peak.is_blind and block.is_smooth.all()):
        return peak
    steps = _MEASURED_IN_SDS * peak.precision.diagonal() ** -0.5 / _FREE_DIFFERENCE
    heights = block.run(target, peak.centre + steps * _stencil(block.size)).logp
    precision = _derivatives(heights, block.size)[1] / np.outer(steps, steps)
    if not np.isfinite(precision).all():
        return peak
    precisions = np.linalg.eigvalsh(precision * np.outer(block.scales, block.scales))
    is_top = precisions[0] > _LEAST_PRECISION
    return replace(peak, precision=precision, log_mass=_log_mass(peak.logp, precisions)) if is_top else peak


def climb_from(
    starts: Runs,
    target: BlackBoxTarget,
    block: Block,
    peaks: list[Peak],
    *,
    coarseness: float,
    most_points: float,
) -> None:
    """Climb side by side, so that the calls come in batches, and add the ends to ``peaks``, heaviest first."""
    climbs = [_Climb(target, block, starts[[at]], peaks, coarseness) for at in range(len(starts))]
    waiting: dict = {climb: (climb.run(), None) for climb in climbs}
    while waiting:
        asked = {}
        for climb, (progress, answer) in waiting.items():
            if (rows := _next(progress, answer)) is not None and block.n_points < most_points:
                asked[climb] = rows
            elif peak := climb.peak():
                _add(peak, peaks)
        if not asked:
            return
        runs, ends = (
            block.run(target, np.concatenate([*asked.values()])),
            accumulate(map(len, asked.values())),
        )
        waiting = {
            climb: (waiting[climb][0], runs[end - len(rows) : end])
            for (climb, rows), end in zip(asked.items(), ends, strict=True)
        }


def _next(progress: Generator[np.ndarray, Runs | None], answer: Runs | None) -> np.ndarray | None:
    try:
        return progress.send(answer)
    except StopIteration:
        return None


def _add(new: Peak, peaks: list[Peak]) -> None:
    for at, old in enumerate(peaks):
        if old.holds(new.centre, new.logp):
            peaks[at] = new if new.log_mass > old.log_mass else old
            peaks[at].hits = old.hits + 1
            break
    else:
        peaks.append(new)
    peaks.sort(key=lambda peak: -peak.log_mass)


class _Climb:
    """One climb, with the integers held."""

    def __init__(
        self, target: BlackBoxTarget, block: Block, start: Runs, known: list[Peak], coarseness: float
    ) -> None:
        self._guessed, self._known, self._coarseness = partial(block.guessed, target), known, coarseness
        self._smooth = np.flatnonzero(block.is_smooth)
        self._is_costly = block.is_costly[block.coordinates][self._smooth]
        self._scales = block.scales[self._smooth]
        self._axes = np.diag(block.scales)[self._smooth]
        self._move_to(start)
        self._heaviest: tuple | None = None
        self._is_blind = False
        self._merit = self._best_merit = -math.inf

    def _move_to(self, run: Runs) -> None:
        self.row, self.outputs, self.logp = run.rows[0], run.outputs[0], float(run.logp[0])

    def run(self) -> Generator[np.ndarray, Runs]:
        """Yield the rows that it wants run."""
        size, is_costly = len(self._smooth), self._is_costly
        if not size:
            self._note_peak(np.empty(0), np.empty((0, 0)), np.empty(0))
            return
        differences, radius = np.full(is_costly.sum(), _WIDEST_DIFFERENCE), math.sqrt(size) / 2
        uses_missed = self._is_blind = self._is_linear_in_outputs()
        missed, last, gains = np.zeros((size, size)), None, [math.inf, math.inf]
        for _ in range(30 + 3 * size):
            if gains[-1] > _GREAT_GAIN:
                self._relax()
            slopes = yield from self._slopes(differences)
            gradient, plain = _derivatives(self._linearised(slopes, _stencil(size)), size)
            if not math.isfinite(plain.sum()):
                return
            if last is not None:
                moved = (self.row - last[0])[self._smooth] / self._scales
                missed = _with_secant(missed, plain, moved, last[1] - gradient)
            last, curvature = (self.row, gradient), plain + uses_missed * missed
            precisions, axes, _ = dsyev(curvature)
            precisions, pull = np.maximum(np.abs(precisions), _LEAST_PRECISION), gradient @ axes
            self._note_peak(precisions, axes, dsyev(plain, compute_v=False)[0] if uses_missed else precisions)
            if self._is_over(pull @ (pull / precisions) / 2, gains):
                return
            for _ in range(_MOST_RETREATS):
                step = axes @ _damped(pull, precisions, radius)
                trial = yield (self.row + step @ self._axes)[None]
                gain, length = float(trial.logp[0]) - self.logp, math.sqrt(step @ step)
                if gain > 0:
                    break
                radius = length / 4
            else:
                return
            expected, correction = step @ (gradient - plain @ step / 2), step @ missed @ step / 2
            agreement = gain / max(expected - uses_missed * correction, 1e-300)
            radius = min(
                length * (0.5 if agreement < 0.25 else 1.2 if agreement < 0.7 else 3), math.sqrt(size)
            )
            if not self._is_blind:
                uses_missed = abs(expected - correction - gain) < abs(expected - gain) * (
                    1 if uses_missed else 0.5
                )
            sds = np.maximum(np.abs(curvature.diagonal()[is_costly]), 1) ** -0.5
            differences = np.minimum(
                self._coarseness * np.maximum(_DIFFERENCE_IN_SDS * sds, length / 200),
                _WIDEST_DIFFERENCE * math.sqrt(self._coarseness),
            )
            gains.append(gain)
            self._move_to(trial)
            if known := next((peak for peak in self._known if peak.holds(self.row, self.logp)), None):
                known.hits, self._heaviest = known.hits + 1, None
                return

    def _is_linear_in_outputs(self) -> bool:
        """Whether the outputs are log likelihoods, whose slopes say nothing of the curvature."""
        shifted = self.outputs + np.outer([-0.01, 0.01], 1 + np.abs(self.outputs))
        below, above = self._guessed(np.array([self.row] * 2), lambda at, _: shifted[at]).tolist()
        return abs(above + below - 2 * self.logp) < 1e-8 * abs(above - below)

    def _is_over(self, promised: float, gains: list[float]) -> bool:
        """Whether the climb is at its top, has left its mass behind, or is settling far below a known mode."""
        deficit = self._known[0].log_mass - self._merit - NEGLIGIBLE if self._known else 0.0
        return (
            promised < _CLOSE_ENOUGH
            or sum(gains[-3:]) < _CLOSE_ENOUGH
            or sum(gains[-2:]) + min(promised, 5 * gains[-1]) < deficit / 10
            or self._merit < self._best_merit - NEGLIGIBLE
        )

    def _slopes(self, differences: np.ndarray) -> Generator[np.ndarray, Runs, np.ndarray]:
        """Return the outputs' slopes, with a row for each smooth coordinate. Beside a failure, use the other side."""
        slopes, axes = np.zeros((len(self._smooth), len(self.outputs))), self._is_costly.nonzero()[0]
        for side in (1, -1):
            if len(axes):
                steps = side * differences[:, None]
                runs = yield self.row + steps * self._axes[axes]
                slopes[axes] = (runs.outputs - self.outputs) / steps
                if math.isfinite(runs.logp.sum()):
                    break
                has_failed = ~np.isfinite(runs.logp)
                axes, differences = axes[has_failed], differences[has_failed]
        slopes[~np.isfinite(slopes)] = 0
        return slopes

    def _linearised(self, slopes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._guessed(self.row + steps @ self._axes, lambda at, _: self.outputs + steps[at] @ slopes)

    def _relax(self) -> None:
        """Put each coordinate that needs no call, such as the noise, near its best."""
        for axis in self._axes[~self._is_costly]:
            rows = self.row + _RELAXATIONS[:, None] * axis
            logp = self._guessed(rows, lambda _, inputs: self.outputs[None].repeat(len(inputs), axis=0))
            if logp[best := np.fmax(logp, -math.inf).argmax()] > self.logp:
                self.row, self.logp = rows[best], float(logp[best])

    def _note_peak(self, precisions: np.ndarray, axes: np.ndarray, plain_precisions: np.ndarray) -> None:
        """Points are compared by their log mass without the secants' curvature, which starts too small."""
        self._merit = _log_mass(self.logp, plain_precisions)
        if self._merit > self._best_merit:
            self._best_merit, self._heaviest = self._merit, (self.row, self.logp, precisions, axes)

    def peak(self) -> Peak | None:
        """Return the heaviest normal approximation on the way. The top of a hierarchical prior's funnel has no mass."""
        if self._heaviest is None:
            return None
        row, logp, precisions, axes = self._heaviest
        precision, scaled = np.eye(len(row)) / _INTEGER_SD**2, axes / self._scales[:, None]
        precision[self._smooth[:, None], self._smooth] = scaled * precisions @ scaled.T
        centre = np.floor(row + 0.5)
        centre[self._smooth] = row[self._smooth]
        return Peak(centre, precision, logp, _log_mass(logp, precisions), self._is_blind)


def _log_mass(logp: float, precisions: np.ndarray) -> float:
    return (
        logp - sum(math.log(max(abs(precision), _LEAST_PRECISION)) for precision in precisions.tolist()) / 2
    )


@cache
def _stencil(size: int) -> np.ndarray:
    unit, (first, second) = np.eye(size), np.triu_indices(size, 1)
    return _FREE_DIFFERENCE * np.vstack([np.zeros(size), unit, -unit, unit[first] + unit[second]])


@njit(cache=True, nogil=True, error_model="numpy")
def _derivatives(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and minus the Hessian, from the values on the stencil."""
    gradient, curvature, pair = np.empty(size), np.empty((size, size)), 1 + 2 * size
    for first in range(size):
        up, down = values[1 + first] - values[0], values[1 + size + first] - values[0]
        gradient[first], curvature[first, first] = (
            (up - down) / (2 * _FREE_DIFFERENCE),
            -(up + down) / _FREE_DIFFERENCE**2,
        )
        for second in range(first + 1, size):
            curvature[first, second] = (up + (values[1 + second] - values[pair])) / _FREE_DIFFERENCE**2
            curvature[second, first], pair = curvature[first, second], pair + 1
    return gradient, curvature


def _with_secant(missed: np.ndarray, plain: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Make the BFGS update after which ``(plain + missed) @ step`` is the gradient's ``change``, if it is safe."""
    seen, expected = float(step @ change), (plain + missed) @ step
    if not 0 < seen < math.inf:
        return missed
    if (
        seen < (bend := float(step @ expected)) / 2
    ):  # What was learnt far from a mode is often too large near it.
        missed = missed * math.sqrt(seen / bend)
        bend = float(step @ (expected := (plain + missed) @ step))
    return (
        missed + change[:, None] * (change / seen) - expected[:, None] * (expected / bend)
        if bend > 0
        else missed
    )


def _damped(pull: np.ndarray, precisions: np.ndarray, radius: float) -> np.ndarray:
    """Return the Levenberg-Marquardt step that keeps within the radius, on the curvature's own axes."""
    if (step := pull / precisions) @ step <= radius**2:
        return step
    steps = pull / (precisions + _DAMPINGS * (math.sqrt(pull @ pull) / radius))
    return steps[(np.vecdot(steps, steps) <= radius**2).argmax()]
