"""Forward models that are made of others: averages, regimes, aligned curves and levels of fidelity."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.forward.model import ForwardModel, Gaussian, Reducible
from pymc_calib.storage.records import Record


class Wrapper(ForwardModel):
    """A subclass needs :meth:`combine` and ``to_record``. It then serves the sampler, every analysis and every plot.

    The ``members`` have the inputs and the grid of ``runs``, and may have any scaling and basis. ``rows`` says which
    of the runs each was fitted to; by default all. The member with the most latents stands for the others in the
    plots and in E. A subclass whose members share their basis is faster if it sets ``has_fixed_basis``.
    """

    has_fixed_basis = False

    def __init__(
        self, runs: Ensemble, members: Sequence[ForwardModel], rows: Sequence[np.ndarray] | None = None
    ) -> None:
        self.ensemble, self.members = runs, members
        self.rows = [np.arange(runs.n_runs)] * len(members) if rows is None else rows
        lead = self._lead
        super().__init__(runs.inputs, runs.output_space, self._rescaled(lead, lead.basis))
        self.discarded = self._rescaled(lead, lead.discarded)
        self.is_local = any(member.is_local for member in members)
        self.numbers_per_point = sum(member.numbers_per_point for member in members)
        self.numbers_per_point += 0 if self.has_fixed_basis else self.basis.size

    @property
    def _lead(self) -> ForwardModel:
        return max(self.members, key=lambda member: member.n_latents)

    @abstractmethod
    def combine(self, points: np.ndarray, gaussians: Sequence[Gaussian]) -> Sequence[Gaussian]:
        """Return the moments at ``points``, from all the members' Gaussians there, in their order.

        Those are in this model's scaling, and each has an offset and a basis unless ``has_fixed_basis``.
        """

    @property
    def n_components(self) -> int:
        return self._lead.n_components

    @property
    def options(self) -> Record:
        held = self._lead.options
        return held if held.get("kernel") == "auto" else held | {"kernel": self.to_record()["kind"]}

    def describe(self) -> list[str]:
        return self._lead.describe()

    def moments(self, points: np.ndarray) -> Sequence[Gaussian]:
        return self.combine(
            points, [self._lifted(member, own) for member in self.members for own in member.moments(points)]
        )

    def _rescaled(self, member: ForwardModel, columns: np.ndarray) -> np.ndarray:
        return columns * (member.outputs.scale / self.ensemble.output_space.scale)[:, None]

    def _lifted(self, member: ForwardModel, own: Gaussian) -> Gaussian:
        if self.has_fixed_basis:
            return own
        shape, spare = own.mean.shape[1:] + self.basis.shape, self.n_latents - member.n_latents
        offset = member.outputs.center + member.outputs.scale * (0.0 if own.offset is None else own.offset)
        basis = self._rescaled(member, member.basis if own.basis is None else own.basis)
        mean, covariance = (np.concatenate([part, np.zeros((spare, *part.shape[1:]))]) for part in own[:2])
        return Gaussian(
            mean,
            covariance,
            own.log_weight,
            np.broadcast_to((offset - self.outputs.center) / self.outputs.scale, shape[:-1]),
            np.broadcast_to(np.concatenate([basis, np.zeros((*basis.shape[:-1], spare))], axis=-1), shape),
        )

    def _of(self, members: Sequence[ForwardModel]) -> Self:
        new = copy.copy(self)
        new.members = members
        return new

    def seconds(self, n_experiments: int) -> float:
        # Unless the basis is fixed, each point has one of its own, which the likelihood factors.
        factoring = 0.0 if self.has_fixed_basis else n_experiments * (1e-5 + 4e-8 * self.basis.size)
        return factoring + sum(member.seconds(n_experiments) for member in self.members)

    def sketch(self) -> Self:
        return self._of([member.sketch() for member in self.members])

    def with_runs(self, points: np.ndarray) -> Self:
        return self._of([member.with_runs(points) for member in self.members])

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> Self:
        return self._of([member.realisation(points, rng) for member in self.members])

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        # If there is a Gaussian for each member, that member counts only where it has weight.
        weights = [own.weight for own in self.marginals(points)]
        for position, member in enumerate(self.members):
            root = np.sqrt(weights[position] if len(weights) == len(self.members) else np.ones((1, 1)))
            for vector, covariance, own, _ in member.covariances(points):
                yield Reducible(self._rescaled(member, vector), root * covariance * root.T, own)

    def correlations(self) -> np.ndarray:
        return self._lead.correlations()

    def variance_shares(self) -> np.ndarray:
        return self._lead.variance_shares()
