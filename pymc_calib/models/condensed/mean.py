"""The forward model's mean at every observation, for parameters that all the experiments share."""

import numpy as np
from scipy.linalg import qr
from scipy.sparse import csr_array

from pymc_calib.forward.draws import spaced
from pymc_calib.models.observation_model import ObservationModel

# The share of the parameters' effect that may be missed. A discrepancy hides the smooth part of an effect, and not what
# is missed, so this is far below what the posterior could show otherwise.
_MISSED = 3e-4
# The effects are tried at the inputs of so many runs. An emulator that is local is slow, and so is asked less.
_N_RUNS, _N_RUNS_IF_LOCAL = 64, 12
_COUNTS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def points_at(observed: ObservationModel, unit: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Return the points (sets, experiments, features) that join each row of ``unit`` to each of the ``controls``."""
    forward, whole = observed.forward, np.repeat(unit[:, None], len(controls), axis=1)
    whole[..., [forward.inputs.find(name) for name in observed.aligned.control_names]] = controls
    return forward.features(whole)


def means_at(observed: ObservationModel, unit: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Return the means at those points, as weights (sets, experiments, columns) on the forward model's span."""
    points = points_at(observed, unit, controls)
    return observed.forward.mean(points.reshape(-1, points.shape[-1])).reshape(*points.shape[:2], -1)


def reading(loadings: np.ndarray, experiment: np.ndarray, n_experiments: int) -> csr_array:
    """Return the matrix from every experiment's latents, raveled, to the observations."""
    size, width = loadings.shape
    places = experiment[:, None] * width + np.arange(width)
    return csr_array(
        (loadings.ravel(), places.ravel(), width * np.arange(size + 1)), (size, n_experiments * width)
    )


class SharedMean:
    """A mean is smooth in the controls, so where a few *anchors* tell the other experiments', only those are emulated.

    The weights are a regression over the inputs of some runs, and are tested on others. It is exact at ``centre``.
    """

    def __init__(self, observed: ObservationModel) -> None:
        forward, aligned = observed.forward, observed.aligned
        self._observed, self._read = observed, observed.readout.standardised(forward.span)
        design = forward.ensemble.unit_design
        runs = design[
            np.lexsort(design.T)[spaced(len(design), _N_RUNS_IF_LOCAL if forward.is_local else _N_RUNS)]
        ]
        self._to_shapes = self._shapes(runs)
        shapes = np.array([self._exact(own) @ self._to_shapes for own in runs])
        self.anchors, self._weights = _anchors(shapes - shapes.mean(axis=0), must=forward.is_local)
        self._to_entries = reading(self._read @ self._to_shapes, aligned.experiment, observed.n_experiments)
        self.centre_on(runs[len(runs) // 2])
        self.seconds = forward.seconds(1) * len(self.anchors) / 3 + 1e-9 * self._to_entries.nnz

    def _exact(self, unit: np.ndarray) -> np.ndarray:
        return means_at(self._observed, unit[None], self._observed.aligned.unit_controls)[0]

    def _shapes(self, runs: np.ndarray) -> np.ndarray:
        """Return orthonormal directions of the span that hold the means. Where the basis moves, they are far fewer."""
        observed = self._observed
        if observed.forward.has_fixed_basis:
            return np.eye(self._read.shape[1])
        controls = observed.aligned.unit_controls
        seen = means_at(observed, runs, controls[np.lexsort(controls.T)[spaced(len(controls), 16)]])
        _, sizes, directions = np.linalg.svd(np.vstack([*(seen - seen.mean(axis=0))]), full_matrices=False)
        return directions[sizes >= _MISSED / 10 * sizes[0]].T

    def centre_on(self, unit: np.ndarray) -> None:
        """Make it exact at one point."""
        self._shift = np.zeros(1)
        self._shift = (
            np.vecdot(self._exact(unit)[self._observed.aligned.experiment], self._read) - self(unit[None])[0]
        )

    def __call__(self, unit: np.ndarray) -> np.ndarray:
        """Return the standardised means (sets, observations). The controls in ``unit`` (sets, inputs) are not read."""
        controls = self._observed.aligned.unit_controls[self.anchors]
        shapes = (means_at(self._observed, unit, controls) @ self._to_shapes).transpose(1, 2, 0)
        if self._weights is not None:
            shapes = self._weights @ shapes.reshape(len(shapes), -1)
        return (self._to_entries @ shapes.reshape(-1, len(unit))).T + self._shift


def _anchors(effects: np.ndarray, *, must: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the fewest experiments whose ``effects`` (runs, experiments, any) give the others', and the weights.

    If none do, all are anchors; or, if some ``must`` be found, the best are.
    """
    size, is_tested = effects.shape[1], np.arange(len(effects)) % 4 == 1
    fitted, tested = (np.hstack([*own]).T for own in (effects[~is_tested], effects[is_tested]))
    order, tried = qr(fitted, mode="r", pivoting=True, check_finite=False)[1], []
    for count in (own for own in _COUNTS if own <= max(min(size // 2, len(fitted)), _COUNTS[0])):
        weights = np.linalg.lstsq(fitted[:, order[:count]], fitted, rcond=1e-9)[0]
        missed = np.linalg.norm(tested - tested[:, order[:count]] @ weights)
        if missed <= _MISSED * np.linalg.norm(tested):
            return order[:count], weights.T
        tried.append((missed, order[:count], weights.T))
    return min(tried, key=lambda own: own[0])[1:] if must else (np.arange(size), None)
