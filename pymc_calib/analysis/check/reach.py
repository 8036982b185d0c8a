"""Whether the simulator can come near the observations: by its parameters, and on its grid."""

from collections.abc import Sequence

import numpy as np

from pymc_calib.analysis.check.errors import assumed_precision, observation_labels, surprising_score
from pymc_calib.analysis.check.report import Finding, first_few
from pymc_calib.analysis.labelling import with_codes
from pymc_calib.data.messages import counted
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import Marginal
from pymc_calib.models.fit import Fit

_POSTERIOR_POINTS = 16  # A quick first look; what it does not reach gets a search.
# Shared among the experiments that need a search.
_SEARCH_POINTS, _FEWEST_SEARCH_POINTS = 1024, 64
_ROWS_PER_CHUNK = 1000
# A process explains any gap too, so it counts only up to half the runs' spread.
_RUNS_VARIANCE = 0.25
# A cubic needs so many.
_FEWEST_GRID_POINTS = 4


def check_reach(fit: Fit) -> tuple[np.ndarray, list[Finding]]:
    """Return whether each observation is reachable on its own, and a finding if some are not."""
    aligned, reach = fit.calibration.aligned, _Reach(fit)
    if fit.simulated:  # What was seen while building and sampling serves, so that no call is needed.
        seen = np.vstack([fit.calling["reach"], *fit.simulated.standardised])
        reach.take_in(np.arange(seen.shape[1]), seen, 0.0)
    else:
        _explore(fit, reach)
    gaps = reach.gaps()
    worst = np.argsort(-gaps)[: (gaps > 0).sum()]
    if not len(worst):
        return gaps <= 0, []
    labels, (lowest, highest) = observation_labels(fit), aligned.space.unstandardise(reach.means)
    texts = [
        f"{labels[row]} ({aligned.values[row]:.4g}, against {lowest[row]:.4g} to {highest[row]:.4g})"
        for row in worst
    ]
    remedy = (
        "add a discrepancy"
        if fit.calibration.discrepancy is None and not fit.calibration.form.process
        else "accept that the discrepancy carries them"
    )
    tried, widen = (
        (" that was tried", "widen the bounds") if fit.simulated else ("", "add runs with wider bounds")
    )
    message = (
        f"No value of the parameters{tried} brings the simulator near {counted(len(worst), 'observation')}: "
        f"{first_few(texts)}. Check the units and the index, {widen}, or {remedy}."
    )
    return gaps <= 0, [Finding("out_of_reach", message, tuple(aligned.kept[worst].tolist()))]


def _explore(fit: Fit, reach: "_Reach") -> None:
    points = fit.unit_points[
        np.unravel_index(spaced(fit.shape[0] * fit.shape[1], _POSTERIOR_POINTS), fit.shape)
    ]
    for experiment in range(fit.calibration.n_experiments):
        reach.visit(experiment, points[:, experiment])
    doubtful = np.unique(fit.calibration.aligned.experiment[reach.gaps() > 0])
    for experiment in doubtful:
        reach.search(
            experiment, points[0, experiment], max(_SEARCH_POINTS // len(doubtful), _FEWEST_SEARCH_POINTS)
        )


class _Reach:
    """The lowest and highest standardised ``means`` so far, and the same with room for emulator and noise."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._data = fit, fit.calibration.measurements
        self._forward, self._outputs = fit.draws.median(1), fit.calibration.readout
        variances = 1 / fit.noise_precision.mean(axis=(0, 1))
        # A learnt noise level grows to explain any gap, so it counts only up to what was stated or the runs' spread.
        variances = np.minimum(variances, 1 / assumed_precision(fit))
        stated, self._scale = self._data.variances, self._outputs.space.scale
        noise, process = fit.error_variances()
        if not fit.calibration.form.growth:  # Errors that grow may well exceed the runs' spread.
            noise, process = (
                stated * variances[self._data.group],
                np.minimum(process, np.maximum(stated, _RUNS_VARIANCE)),
            )
        self._variance = noise + process + self._outputs.discarded_variance / self._scale**2
        self.means, self._ends = np.full((2, len(stated), 2), [np.inf, -np.inf]).transpose(0, 2, 1)

    def gaps(self) -> np.ndarray:
        """Return how far each observation lies beyond the ends; not above 0 if it is between them."""
        return np.maximum(self._ends[0] - self._data.values, self._data.values - self._ends[1])

    def visit(self, experiment: int, unit: np.ndarray) -> Sequence[Marginal]:
        """Take in some of an experiment's points, and return the prediction there."""
        marginals = self._forward.marginals(self._forward.features(unit))
        own = np.flatnonzero(self._data.experiment == experiment)
        for rows in np.array_split(own, 1 + len(own) // _ROWS_PER_CHUNK):
            (mean, variance), scale = self._outputs.deviations(marginals, rows), self._scale[rows]
            self.take_in(rows, mean / scale, variance / scale**2)
        return marginals

    def take_in(self, rows: np.ndarray, mean: np.ndarray, variance: np.ndarray | float) -> None:
        """Widen the ends of some observations to standardised predictions (points, rows)."""
        sd = np.sqrt(variance + self._variance[rows])
        for ends, room in ((self.means, 0), (self._ends, surprising_score(len(self._variance)) * sd)):
            ends[0, rows] = np.fmin(ends[0, rows], np.fmin.reduce(mean - room))
            ends[1, rows] = np.fmax(ends[1, rows], np.fmax.reduce(mean + room))

    def search(self, experiment: int, start: np.ndarray, count: int) -> None:
        """Visit points all over the parameters' box, then the corners that their trends point to."""
        columns = np.array([self._forward.inputs.find(name) for name in self._fit.sampled_names], dtype=int)
        if not len(columns):
            return
        n_categories = self._forward.features.n_categories[columns]
        shares, unit = np.random.default_rng(0).random((count, len(columns))), np.tile(start, (count, 1))
        unit[:, columns] = with_codes(shares, n_categories)
        marginals = self.visit(experiment, unit)
        rows = np.flatnonzero((self._data.experiment == experiment) & (self.gaps() > 0))[:count]
        if len(rows):
            towards = self._outputs.deviations(marginals, rows)[0] * np.sign(
                self._data.values[rows] - self.means[0, rows]
            )
            slopes = np.linalg.lstsq(shares - shares.mean(axis=0), towards)[0]
            corners, is_number = unit[towards.argmax(axis=0)], n_categories == 0
            corners[:, columns[is_number]] = slopes[is_number].T > 0
            self.visit(experiment, np.unique(corners, axis=0))


def check_grid(fit: Fit, variance: np.ndarray) -> list[Finding]:
    """Compare the errors of interpolation with each observation's standardised ``variance``."""
    if fit.forward.interpolates_smoothly:  # Its error is in the likelihood.
        return []
    relative = _interpolation_errors(fit) / np.sqrt(variance)
    # Independent errors can shift an estimate by at most this many of its standard deviations.
    if (shift := np.linalg.norm(relative)) <= 1:
        return []
    message = (
        f"Interpolating the runs to the observations errs by up to about {relative.max():.2g} of an observation's "
        f"sd, which could shift a parameter by {shift:.2g} of its own. Have the simulator report on a finer grid, "
        "or where the observations lie, or use Priors(smooth_interpolation=True)."
    )
    return [Finding("coarse_grid", message, is_warning=False)]


def _interpolation_errors(fit: Fit) -> np.ndarray:
    """Return the standardised RMS gap between lines and cubic splines, over the runs as the basis keeps them."""
    from scipy.interpolate import CubicSpline

    space, aligned = fit.forward.outputs, fit.calibration.aligned
    curves = np.column_stack([space.center, fit.forward.basis * space.scale[:, None]])
    linear, errors = aligned.interpolation @ curves, np.zeros(len(aligned.values))
    for series in np.unique(aligned.index.series):
        on_grid, observed = space.index.series == series, aligned.index.series == series
        varying = np.ptp(space.index.coordinates[on_grid], axis=0) > 0
        if varying.sum() == 1 and on_grid.sum() >= _FEWEST_GRID_POINTS:
            grid = space.index.coordinates[on_grid, varying.argmax()]
            spline = CubicSpline(np.sort(grid), curves[on_grid][grid.argsort()])
            cubic = spline(aligned.index.coordinates[observed, varying.argmax()])
            errors[observed] = np.linalg.norm(cubic - linear[observed], axis=1)
    return errors / aligned.space.scale
