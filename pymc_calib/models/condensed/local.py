"""Smooth corrections that make a quick density agree with a costly one around the best fit."""

from collections.abc import Callable

import numpy as np

from pymc_calib.gp.evidence import curvature

# The costly density less the quick one, at one point.
type Gap = Callable[[np.ndarray], float]

_STEP, _CURVATURE_STEP = 1e-4, 0.02
# A logarithm is vague if the gap's curvature in it is under the first. It is then tried so far to each side.
_VAGUE, _FAR = 4.0, 2.0
_POWERS = np.array([0.0, -0.5, 0.5, -1.0, 1.0, -2.0, 2.0])
_FADING = 4.0  # In sds of the parameters.


def _box_cox(logs: np.ndarray, powers: np.ndarray) -> np.ndarray:
    return np.where(
        powers == 0, logs, np.expm1((powers * logs).clip(max=50)) / np.where(powers == 0, 1.0, powers)
    )


class InHyperparameters:
    """A quadratic in the logarithms, about their ``centre``. Its slope is that of ``gap``, and its shape ``rough``'s.

    A vague hyperparameter often has a plateau on one side and a cliff on the other. It takes the power that fits both.
    """

    def __init__(self, gap: Gap, rough: Gap, centre: np.ndarray) -> None:
        self._centre, self._value, eye = centre, gap(centre), np.eye(len(centre))
        bends, self._powers = curvature(rough, centre, _CURVATURE_STEP), np.zeros(len(centre))
        ahead = np.array([gap(centre + own) for own in _STEP * eye])
        self._slope = (ahead - self._value) / _STEP + _STEP / 2 * bends.diagonal()
        here, sides = rough(centre), np.array([[-_FAR], [_FAR]])
        for at in np.flatnonzero(bends.diagonal() < _VAGUE):
            found, slope = (
                np.array([[rough(centre + own * eye[at]) - here] for own in sides]),
                self._slope[at],
            )
            moves = _box_cox(sides, _POWERS)
            expected = moves * slope - moves**2 * (bends[at, at] + _POWERS * slope).clip(min=0) / 2
            self._powers[at] = _POWERS[np.abs(np.arcsinh(expected) - np.arcsinh(found)).sum(axis=0).argmin()]
        levels, self._axes = np.linalg.eigh(bends + np.diag(self._powers * self._slope))
        self._levels, self._slope = levels.clip(min=0), self._slope @ self._axes

    def __call__(self, logs: np.ndarray) -> np.ndarray:
        # The slope is followed only so far, since nothing else may bound it. That goes by the quadratic's own axes:
        # along the ridge where a variance trades off against a length, their two steep slopes must go on cancelling.
        moves = _box_cox(logs - self._centre, self._powers) @ self._axes
        return self._value + moves.clip(-_FAR, _FAR) @ self._slope - moves**2 @ self._levels / 2


class InParameters:
    """A slope that fades with the distance from the ``centre``. Each of the ``pairs`` lies one sd to either side."""

    def __init__(self, gap: Gap, centre: np.ndarray, pairs: np.ndarray) -> None:
        self._centre, self._to_sds = centre, np.linalg.pinv((pairs[:, 0] - pairs[:, 1]) / 2)
        self._slope = np.array([(gap(ahead) - gap(back)) / 2 for ahead, back in pairs])

    def __call__(self, unit: np.ndarray) -> np.ndarray:
        sds = (unit - self._centre) @ self._to_sds
        return sds @ self._slope * np.exp(-(((sds / _FADING) ** 4).sum(axis=1)))
