"""What wrappers share whose offset and basis vary with the inputs, and whose members' E therefore varies too."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.stats import qmc

from pymc_calib.forward.model import ForwardModel, Gaussian, Marginal
from pymc_calib.forward.readout import Readout
from pymc_calib.forward.wrapper import Wrapper
from pymc_calib.gp.basis import principal_components

# Each latent slows the likelihood. The kept columns of E are enlarged to stand in for the rest.
_MOST_DISCARDED_LATENTS = 8
# Beyond so many outputs, the span is that of so many predictions, so that memory does not grow as the outputs' square.
_MOST_COLUMNS = 1024
_NUMBERS_PER_CHUNK = 2_000_000


class Columns:
    """A member's centre, B and leading E side by side, in the outputs' units or their logarithms.

    ``doubt`` is a further column of E, in those units.
    """

    def __init__(self, member: ForwardModel, doubt: np.ndarray | None = None) -> None:
        kept = member.discarded[:, :_MOST_DISCARDED_LATENTS]
        whole, part = (np.linalg.norm(own, axis=1, keepdims=True) for own in (member.discarded, kept))
        vectors = np.hstack([member.basis, kept * whole / np.where(part > 0, part, 1.0)])
        if doubt is not None and doubt.any():
            vectors = np.column_stack([vectors, doubt / member.outputs.scale])
        self._space, self.n_latents = member.outputs, vectors.shape[1]
        self.table = np.column_stack([member.outputs.center, member.outputs.scale[:, None] * vectors])

    def of(self, own: Gaussian) -> np.ndarray:
        """Return the table of one of its Gaussians: (sets, experiments, outputs, 1 + latents), if that varies."""
        if own.offset is None and own.basis is None:
            return self.table
        table = np.tile(self.table, (*own.mean.shape[1:], 1, 1))
        if own.offset is not None:
            table[..., 0] += self._space.scale * own.offset
        if own.basis is not None:
            table[..., 1 : 1 + len(own.mean)] = self._space.scale[:, None] * own.basis
        return table

    def moments(self, own: Gaussian, n_latents: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a Gaussian's mean and covariance, followed by those of standard normal latents."""
        mean = np.zeros((n_latents, *own.mean.shape[1:]))
        covariance = np.empty((*mean.shape, mean.shape[-1]))
        mean[: len(own.mean)], covariance[: len(own.mean)] = own.mean, own.covariance
        covariance[len(own.mean) :] = np.eye(mean.shape[-1])
        return mean, covariance


def member_outputs(member: ForwardModel, weights: np.ndarray) -> np.ndarray:
    """Turn weights on a member's span into its outputs, or their logarithms."""
    return member.outputs.center + member.outputs.scale * (weights @ member.span.T)


class Varying(Wrapper):
    """A subclass gives ``moments`` itself, from its members' :class:`Columns`."""

    def combine(self, points: np.ndarray, gaussians: Sequence[Gaussian]) -> Sequence[Gaussian]:
        return gaussians

    @abstractmethod
    def mean_outputs(self, points: np.ndarray) -> np.ndarray:
        """Return the mean (points, outputs) of the outputs, or of their logarithms."""

    def gaussian(
        self, mean: np.ndarray, covariance: np.ndarray, log_weight: np.ndarray | float, table: np.ndarray
    ) -> Gaussian:
        """Return the Gaussian with a ``table`` like that of :class:`Columns`, which is overwritten."""
        table[..., 0] -= self.outputs.center
        table /= self.outputs.scale[:, None]
        return Gaussian(mean, covariance, log_weight, table[..., 0], table[..., 1:])

    def _standardised(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs - self.outputs.center) / self.outputs.scale

    @cached_property
    def span(self) -> np.ndarray:
        if len(self.outputs) <= _MOST_COLUMNS:
            return np.eye(len(self.outputs))
        counts = self.features.n_categories
        unit = qmc.Halton(len(counts), rng=0).random(_MOST_COLUMNS)
        means = self.mean_outputs(self.features(np.where(counts > 0, np.floor(unit * counts), unit)))
        return principal_components(self._standardised(means))

    def on_span(self, outputs: np.ndarray) -> np.ndarray:
        """Return outputs, or their logarithms, as weights on the span."""
        standardised = self._standardised(outputs)
        if len(self.outputs) <= _MOST_COLUMNS:
            return standardised
        return standardised @ (self.span / (self.span**2).sum(axis=0))

    def _chunks(self, points: np.ndarray) -> list[np.ndarray]:
        count = max(1, _NUMBERS_PER_CHUNK // (self.basis.size + 16 * len(self.outputs)))
        return np.split(points, range(count, len(points), count))

    def mean(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate([self.on_span(self.mean_outputs(own)) for own in self._chunks(points)])

    def marginals(self, points: np.ndarray) -> Sequence[Marginal]:
        if len(chunks := self._chunks(points)) == 1:
            return super().marginals(points)
        # A basis for each of many points would fill the memory. One column, the sd, keeps each output's moments.
        readout, marginals = Readout(self), super().marginals
        mean, variance = np.concatenate([readout.deviations(marginals(own)) for own in chunks], axis=1)
        ones, scale = np.ones((len(points), 1)), self.outputs.scale
        return [Marginal(0 * ones, ones, 1.0, mean / scale, (np.sqrt(variance) / scale)[..., None])]
