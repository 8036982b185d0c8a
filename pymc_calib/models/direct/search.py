"""Choosing the error model with few calls: a best fit by least squares, and the simulator's tangent there."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from scipy import optimize
from scipy.linalg import solve_triangular

from pymc_calib.forward.exact import ExactSimulator, all_offset
from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.models.direct.pilot import ROUND
from pymc_calib.models.direct.settings import Settings
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.storage.records import Record

# In shares of a parameter's prior. It is wide enough for outputs that were rounded, or solved to a tolerance.
_STEP = 1e-3
_EDGE = 1e-7  # A simulator is often singular on a bound itself.
_MOST_STEPS = 25  # Of one descent. The tangent finishes one that is cut short.
_SETTLED = 1e-3  # A descent ends when a step gains less than this share of the misfit.
_FIRST_STARTS, _FURTHER_STARTS, _FURTHER_SCOUTS = 2, 5, 3 * ROUND
_LEVELS = 16  # Of a scan along one parameter.
_APART = 0.1  # Starts nearer than this along every side of the cube would most likely end alike.
_WORST = 1e100  # A larger residual could overflow when it is squared.


class Search:
    """Finds where the simulator fits best. ``offsets`` are its standardised outputs at the first scouts.

    ``reach`` (2, observations) holds the lowest and the highest standardised outputs that it has seen.
    """

    def __init__(
        self, observed: ObservationModel, forward: ExactSimulator, settings: Settings, offsets: np.ndarray
    ) -> None:
        self._observed, self._forward, self._settings = observed, forward, settings
        data = observed.measurements
        self.reach = np.repeat([[np.inf], [-np.inf]], len(data.values), axis=1)
        variance = np.vecdot(data.discarded, data.discarded)
        self._root = (
            np.sqrt(data.variances + variance)
            if data.errors.ndim == 1
            else np.linalg.cholesky(data.errors + np.diag(variance))
        )
        self._scouts = settings.scouts[: len(offsets)]
        self._costs = self._cost(self._residuals_of(offsets))
        self.best, self._least = self._scouts[self._costs.argmin()], float(self._costs.min())
        self._tried: list[np.ndarray] = []
        self._smooth = np.array([self._moves(at) for at in range(len(self.best))], dtype=bool)

    def _moves(self, column: int) -> bool:
        """Whether a tiny step changes the inputs. A whole number or a category stays as it is."""
        points = self._scouts[:3]
        shifted = points + _STEP**2 * (np.arange(points.shape[1]) == column)
        return bool((self._settings(shifted) != self._settings(points)).any(axis=(1, 2)).mean() > 0.5)

    @property
    def has_descended(self) -> bool:
        return bool(self._tried)

    def descend(self) -> None:
        """Descend from the best few scouts."""
        self._descend_from(self._scouts, self._costs, _FIRST_STARTS)

    def look_further(self) -> bool:
        """Seek another mode from more scouts, and along each parameter. Return whether a better one was found."""
        before, more = self._least, self._settings.scouts[len(self._scouts) :][:_FURTHER_SCOUTS]
        costs = np.append(self._costs, self._cost(self._residuals(more)))
        self._descend_from(np.vstack([self._scouts, more]), costs, _FURTHER_STARTS)
        # Of a parameter with a value for each experiment, scans would cost the square of their count.
        columns = np.arange(min(len(self.best), len(self._forward.inputs.names)))
        levels = (np.arange(_LEVELS) + 0.5) / _LEVELS
        scans = np.where(columns[:, None, None] == np.arange(len(self.best)), levels[:, None], self.best)
        scans = scans.reshape(len(columns) * _LEVELS, len(self.best))
        scans = scans[(self._settings(scans) != self._settings(self.best[None])).any(axis=(1, 2))]
        self._descend_from(scans, self._cost(self._residuals(scans)), _FIRST_STARTS)
        return self._least < (1 - 10 * _SETTLED) * before

    def noise(self) -> np.ndarray:
        """Return each observation's standardised sd: as stated, or else its group's scatter about the best fit."""
        data = self._observed.measurements
        if self._observed.has_stated_errors:
            return np.sqrt(data.variances)
        gaps = self._observed.offset(self._offsets(self.best[None]))[0] - data.values
        # Differences between neighbours are blind to a bias, and their median to errors that grow.
        steps = [np.abs(np.diff(gaps[data.group == own])) for own in range(self._observed.n_groups)]
        return np.array([np.median(own) if len(own) else 0.0 for own in steps])[data.group]

    def tangent(self) -> ForwardModel:
        """Return the simulator to first order about the best fit, by central differences where they work."""
        shifts, forward = _STEP * np.eye(len(self.best))[self._smooth], self._forward
        points = np.vstack([self.best, self._inside(self.best + shifts), self._inside(self.best - shifts)])
        values, offsets = self._settings(points), self._offsets(points)
        unit = forward.inputs.values_to_unit(values.reshape(-1, values.shape[-1])).reshape(values.shape)
        works = np.isfinite(self._observed.offset(offsets)).all(axis=1)[:, None, None]
        # A side that fails is replaced by the centre.
        features, offsets = (
            np.where(works, own, own[0]) for own in (forward.features(unit), np.nan_to_num(offsets))
        )
        runs, rises = (np.subtract(*np.split(own[1:], 2)).swapaxes(0, 1) for own in (features, offsets))
        sizes = np.where(runs.any(axis=1), np.linalg.norm(runs, axis=1), 1.0)[:, None]
        slopes = np.linalg.pinv(runs / sizes, rtol=_STEP**2) @ rises / sizes.mT
        return _Tangent(forward, features[0], offsets[0], slopes)

    @staticmethod
    def _inside(points: np.ndarray) -> np.ndarray:
        return points.clip(_EDGE, 1 - _EDGE)

    def _offsets(self, points: np.ndarray) -> np.ndarray:
        """Call the simulator, except where the prior rules a set out."""
        offsets = np.full((len(points), self._observed.n_experiments, len(self._forward.outputs)), np.nan)
        if len(points) and (allowed := self._settings.allows(points)).any():
            offsets[allowed] = self._forward.offsets(self._settings(points[allowed]))
        return offsets

    def _residuals(self, points: np.ndarray) -> np.ndarray:
        return self._residuals_of(self._offsets(points))

    def _residuals_of(self, offsets: np.ndarray) -> np.ndarray:
        seen = self._observed.offset(offsets)
        self.reach = np.array(
            [end.reduce([own, *seen]) for end, own in zip((np.fmin, np.fmax), self.reach, strict=True)]
        )
        gaps = seen - self._observed.measurements.values
        if self._root.ndim == 1:
            return (gaps / self._root).clip(-_WORST, _WORST)
        return solve_triangular(self._root, gaps.T, lower=True, check_finite=False).T.clip(-_WORST, _WORST)

    def _cost(self, residuals: np.ndarray) -> np.ndarray:
        """Return the cost as ``least_squares`` counts it; infinite for a failed call."""
        costs = np.sqrt(1 + residuals**2) - 1 if self._observed.observations.nu else residuals**2 / 2
        return np.nan_to_num(costs.sum(axis=1), nan=np.inf)

    def _descend_from(self, points: np.ndarray, costs: np.ndarray, count: int) -> None:
        for at in np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]:
            gaps = np.abs(np.reshape(self._tried, (len(self._tried), len(self.best))) - points[at])
            if not count or (gaps < np.where(self._smooth, _APART, _STEP)).all(axis=1).any():
                continue
            end, cost = self._descent(points[at]) if self._smooth.any() else (points[at], costs[at])
            self._tried += [points[at], end]
            count -= 1
            if cost < self._least:
                self.best, self._least = end, float(cost)

    def _descent(self, start: np.ndarray) -> tuple[np.ndarray, float]:
        def whole(smooth: np.ndarray) -> np.ndarray:
            points = np.tile(start, (len(smooth), 1))
            points[:, self._smooth] = smooth
            return points

        latest = _Latest(lambda smooth: self._residuals(whole(smooth)))
        with suppress(
            ValueError, np.linalg.LinAlgError
        ):  # Residuals so wild that SciPy gives up leave the start.
            found = optimize.least_squares(
                latest.residuals,
                self._inside(start[self._smooth]),
                latest.jacobian,
                bounds=(_EDGE, 1 - _EDGE),
                loss="soft_l1" if self._observed.observations.nu else "linear",
                ftol=_SETTLED,
                gtol=None,
                max_nfev=_MOST_STEPS,
            )
            return whole(found.x[None])[0], found.cost
        return start, np.inf


class _Latest:
    """Remembers the latest residuals, so that a Jacobian costs one evaluation for each unknown."""

    def __init__(self, evaluate: Callable[[np.ndarray], np.ndarray]) -> None:
        self._evaluate, self._point, self._residuals = evaluate, np.empty(0), np.empty(0)

    def residuals(self, point: np.ndarray) -> np.ndarray:
        if not np.array_equal(point, self._point):
            self._point, self._residuals = point.copy(), self._evaluate(point[None])[0]
        return self._residuals.copy()

    def jacobian(self, point: np.ndarray) -> np.ndarray:
        """Step inwards, and the other way where that fails."""
        here, steps = self.residuals(point), np.diag(np.where(point < 0.5, _STEP, -_STEP))
        slopes = (self._evaluate(point + steps) - here) / steps.diagonal()[:, None]
        can_turn = np.minimum(point, 1 - point) > _STEP
        if (failed := np.isnan(slopes).any(axis=1) & can_turn).any():
            slopes[failed] = (here - self._evaluate(point - steps[failed])) / steps.diagonal()[failed, None]
        return np.nan_to_num(slopes).T


class _Tangent(ForwardModel):
    """``offset`` (experiments, outputs) at ``points``, with ``slopes`` (experiments, features, outputs)."""

    has_fixed_basis = False

    def __init__(
        self, exact: ForwardModel, points: np.ndarray, offset: np.ndarray, slopes: np.ndarray
    ) -> None:
        super().__init__(exact.inputs, exact.outputs, exact.basis)
        self._points, self._offset, self._slopes = points, offset, slopes
        self.numbers_per_point = len(exact.outputs)

    def moments(self, points: np.ndarray) -> Sequence[Gaussian]:
        return [all_offset(self._offset + np.vecmat(points - self._points, self._slopes))]

    def to_record(self) -> Record:
        self._lacks("be stored")
