"""A quick stand-in for an emulator. A variance costs far more than a mean, and the components' variances rise and
fall together, so one serves them all.
"""

from collections.abc import Sequence

import numpy as np

from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.gp.conditioned import ConditionedGP
from pymc_calib.storage.records import Record

_N_PROBES = 64


def probes_among(runs: np.ndarray) -> np.ndarray:
    """Return points at which to compare variances. They lie between runs, and so in the region that those fill."""
    ends, shares = np.random.default_rng(0).choice(runs, (2, _N_PROBES)), np.linspace(0.1, 0.5, _N_PROBES)
    return ends[0] + shares[:, None] * (ends[1] - ends[0])


class Sketch(ForwardModel):
    """Each latent of ``whole`` has the mean of one of the ``processes``, and a multiple of the first's covariance."""

    def __init__(self, whole: ForwardModel, processes: Sequence[ConditionedGP]) -> None:
        super().__init__(whole.inputs, whole.outputs, whole.basis)
        self.discarded, self.numbers_per_point = whole.discarded, whole.numbers_per_point
        self._processes, probes = processes, probes_among(processes[0].component.points)
        ratios = whole.marginals(probes)[0].variance / processes[0].marginal(probes)[1][:, None]
        self._factors = np.median(ratios, axis=0)[:, None, None, None]

    def to_record(self) -> Record:
        self._lacks("be stored")

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        (first, *others), flat = self._processes, points.reshape(-1, points.shape[-1])
        mean, covariance = first.marginal(flat) if points.shape[1] == 1 else first.conditional(points)
        means = np.array([mean.ravel(), *(own.mean(flat) for own in others)])
        shape = points.shape[:2]
        return [Gaussian(means.reshape(-1, *shape), self._factors * covariance.reshape(*shape, shape[1]))]

    def mean(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([own.mean(points) for own in self._processes])

    def seconds(self, n_experiments: int) -> float:
        size = self.numbers_per_point
        return n_experiments * (size + n_experiments) * (5e-9 * self.n_latents + 3e-11 * size)
