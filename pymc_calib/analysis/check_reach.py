"""Observations that the simulator cannot come near, whatever its parameters."""

import numpy as np

from pymc_calib.analysis.check_errors import assumed_multipliers, observation_labels, surprising_score
from pymc_calib.analysis.check_report import Finding, first_few
from pymc_calib.analysis.labelling import Outputs
from pymc_calib.analysis.pointwise_residuals import stated_variances
from pymc_calib.data.messages import counted
from pymc_calib.models.fit import Fit

_POSTERIOR_POINTS = 16
# Shared among the experiments that need a search.
_SEARCH_POINTS, _FEWEST_SEARCH_POINTS = 1024, 64
_ROWS_PER_CHUNK = 1000


def check_reach(fit: Fit) -> tuple[np.ndarray, list[Finding]]:
    """Return whether each observation is reachable on its own, and a finding if some are not."""
    aligned, reach = fit.calibration.aligned, _Reach(fit)
    points = fit.unit_points[np.unravel_index(fit.thinned(_POSTERIOR_POINTS), fit.shape)]
    for experiment in range(fit.calibration.n_experiments):
        reach.visit(experiment, points[:, experiment])
    doubtful = np.unique(aligned.experiment[reach.gaps() > 0])
    for experiment in doubtful:
        reach.search(
            experiment, points[0, experiment], max(_SEARCH_POINTS // len(doubtful), _FEWEST_SEARCH_POINTS)
        )
    gaps = reach.gaps()
    worst = np.argsort(-gaps)[: (gaps > 0).sum()]
    if not len(worst):
        return gaps <= 0, []
    outputs, labels = Outputs(fit.emulation, aligned.index), observation_labels(fit)
    lowest, highest = outputs.in_units(outputs.scale * reach.means)
    texts = [
        f"{labels[row]} ({aligned.values[row]:.4g}, against {lowest[row]:.4g} to {highest[row]:.4g})"
        for row in worst
    ]
    remedy = (
        "add a discrepancy"
        if fit.calibration.discrepancy is None
        else "accept that the discrepancy carries them"
    )
    message = (
        f"No value of the parameters brings the simulator near {counted(len(worst), 'observation')}: "
        f"{first_few(texts)}. Check the units and the index, add runs with wider bounds, or {remedy}."
    )
    return gaps <= 0, [Finding("out_of_reach", message, tuple(aligned.kept[worst].tolist()))]


class _Reach:
    """The lowest and highest standardised ``means`` so far, and the same with room for emulator and noise."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._data = fit, fit.calibration.measurements
        self._blocks = fit.emulation.runs.blocks(fit.hyper_draws(1)[0])
        self._vectors, _, discarded = fit.calibration.vectors_at(fit.calibration.aligned.index)
        variances = 1 / fit.multipliers.mean(axis=(0, 1))
        # A learnt noise level grows to explain any gap, so it counts only up to what was stated or the runs' spread.
        variances = np.minimum(variances, 1 / assumed_multipliers(fit))
        stated = stated_variances(fit)
        self._variance = stated * variances[self._data.group] + np.vecdot(discarded, discarded)
        self.means, self._ends = np.full((2, len(stated), 2), [np.inf, -np.inf]).transpose(0, 2, 1)

    def gaps(self) -> np.ndarray:
        """Return how far each observation lies beyond the ends; not above 0 if it is between them."""
        return np.maximum(self._ends[0] - self._data.values, self._data.values - self._ends[1])

    def visit(self, experiment: int, unit: np.ndarray) -> np.ndarray:
        """Take in some of an experiment's points, and return the weights' means (points, components) there."""
        points = self._fit.emulation.kernel.features(unit)
        weights, variances = np.transpose([block.marginal(points) for block in self._blocks], (1, 2, 0))
        own = np.flatnonzero(self._data.experiment == experiment)
        for rows in np.array_split(own, 1 + len(own) // _ROWS_PER_CHUNK):
            mean = weights @ self._vectors[rows].T
            sd = np.sqrt(variances @ self._vectors[rows].T ** 2 + self._variance[rows])
            for ends, room in ((self.means, 0), (self._ends, surprising_score(len(self._variance)) * sd)):
                ends[0, rows] = np.fmin(ends[0, rows], np.fmin.reduce(mean - room))
                ends[1, rows] = np.fmax(ends[1, rows], np.fmax.reduce(mean + room))
        return weights

    def search(self, experiment: int, start: np.ndarray, count: int) -> None:
        """Visit points all over the parameters' box, then the corners that their trends point to."""
        fit, inputs = self._fit, self._fit.ensemble.inputs
        names = [name for name, source in fit.parameter_sources.items() if isinstance(source, str)]
        if not names:
            return
        columns = np.array([inputs.find(name) for name in names])
        n_categories = fit.emulation.kernel.n_categories[columns]
        shares, unit = np.random.default_rng(0).random((count, len(columns))), np.tile(start, (count, 1))
        unit[:, columns] = np.where(n_categories > 0, np.floor(shares * n_categories), shares)
        weights = self.visit(experiment, unit)
        rows = np.flatnonzero((self._data.experiment == experiment) & (self.gaps() > 0))[:count]
        if len(rows):
            towards = self._vectors[rows].T * np.sign(self._data.values[rows] - self.means[0, rows])
            slopes = np.linalg.lstsq(shares - shares.mean(axis=0), weights)[0] @ towards
            corners, is_number = unit[(weights @ towards).argmax(axis=0)], n_categories == 0
            corners[:, columns[is_number]] = slopes[is_number].T > 0
            self.visit(experiment, np.unique(corners, axis=0))
