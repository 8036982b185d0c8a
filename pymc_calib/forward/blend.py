"""Emulators whose form was chosen: a process of its own kind for each component, or an average of several.

The members of an average share a basis, so they merge by their moments into one Gaussian for each component:

    mean = Σ_k w_k mean_k,    covariance = f Σ_k w_k (covariance_k + (mean_k - mean)(mean_k - mean)')

Their disagreement thus widens the result, and the factor f is what held-out runs asked for.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed
from pymc_calib.forward.gp_emulator import GPEmulator
from pymc_calib.forward.model import ForwardModel, Gaussian, Marginal, Reducible
from pymc_calib.forward.sketch import probes_among
from pymc_calib.gp.basis import FilledOutputs
from pymc_calib.gp.forms import kernel_of
from pymc_calib.gp.kernel import Kernel
from pymc_calib.storage.records import Record

# A warp of this rate stretches one end of an input 4.5 times as much as the other.
_NOTABLE_RATE = 1.5
_FAMILY_NAMES = {
    "squared_exponential": "squared exponential",
    "matern52": "Matérn 5/2",
    "matern32": "Matérn 3/2",
}


class WarpedEmulator(GPEmulator):
    """Each of the ``vectors`` has its own family of kernel, and its own ``rates`` (components, inputs) of warp.

    ``asked`` holds the options that the user gave, for a refit.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        vectors: np.ndarray,
        families: Sequence[str],
        rates: np.ndarray,
        asked: Record,
        n_neighbours: int | None,
        filled: FilledOutputs | None = None,
    ) -> None:
        super().__init__(ensemble, vectors, "auto", asked["mean"], n_neighbours, filled)
        self.families, self.rates, self._asked, self.format_version = list(families), rates, asked, 2

    def _kernels(self) -> list[Kernel]:
        pairs = zip(self.families, self.rates, strict=True)
        return [kernel_of(self.features, family, self._mean, rates) for family, rates in pairs]

    @property
    def options(self) -> Record:
        return super().options | {"asked": self._asked}

    def describe(self, weights: np.ndarray | float = 1.0) -> list[str]:
        """``weights`` says how much each process counts for its component."""
        shares = weights * (self.basis**2).sum(axis=0)
        totals: Counter[str] = Counter()
        for family, share in zip(self.families, shares, strict=True):
            totals[_FAMILY_NAMES[family]] += share
        *others, last = (name for name, _ in totals.most_common())
        phrases = [f"{', '.join(others)} and {last} kernels" if others else f"{last} kernel"]
        rates = shares @ self.rates / shares.sum()
        for end, is_stretched in (("low", rates > _NOTABLE_RATE), ("high", rates < -_NOTABLE_RATE)):
            if is_stretched.any():
                phrases.append(
                    f"{listed(np.array(self.inputs.names)[is_stretched])} stretched at the {end} end"
                )
        phrases += ["inputs mildly warped"] * bool(self.rates.any() and len(phrases) == 1)
        return phrases + self._describe_surfaces()

    def to_record(self) -> Record:
        return {
            "kind": "auto",
            "form": "single",
            "hyper": self.hyper,
            "ensemble": self.ensemble.to_record(),
            "vectors": self.basis,
            "families": self.families,
            "rates": self.rates,
            "asked": self._asked,
            "n_neighbours": self._n_neighbours,
        } | self._record_of_surfaces()

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parts = (record[key] for key in ("vectors", "families", "rates", "asked", "n_neighbours"))
        return cls(Ensemble.from_record(record["ensemble"]), *parts)._as_in(record)


class Blend(ForwardModel):
    """``members`` has every process, with a basis vector repeated for each of its own.

    ``weights`` (components, processes) sum to 1 in each row, and ``factors`` multiply the components' variances.
    """

    has_adjoint = True

    def __init__(
        self, members: WarpedEmulator, weights: np.ndarray, factors: np.ndarray, discarded: np.ndarray
    ) -> None:
        self._members, self._weights, self._factors = members, weights, factors
        self._leaders, self._owners = weights.argmax(axis=1), weights.argmax(axis=0)
        self._widened = factors[:, None] * weights
        super().__init__(members.inputs, members.outputs, members.basis[:, self._leaders])
        self.ensemble, self.discarded = members.ensemble, discarded
        self.is_local, self.numbers_per_point = members.is_local, members.numbers_per_point

    @property
    def options(self) -> Record:
        return self._members.options | {"n_components": self.n_latents}

    def describe(self) -> list[str]:
        kernels, *warps = self._members.describe(self._weights.sum(axis=0))
        averaged = "an average of processes with " if len(self._owners) > self.n_latents else ""
        return [
            averaged + ("a " * kernels.endswith("kernel") if averaged else "") + kernels,
            *warps,
            "variance set by cross-validation",
        ]

    def to_record(self) -> Record:
        record = self._members.to_record()
        record["rows"] = record.pop("hyper")
        own = {"weights": self._weights, "factors": self._factors, "discarded": self.discarded}
        return record | {"form": "blend"} | own

    @classmethod
    def from_record(cls, record: Record) -> Self:
        members = WarpedEmulator.from_record(record | {"hyper": record["rows"]})
        return cls(members, record["weights"], record["factors"], record["discarded"])

    def _of(self, members: WarpedEmulator) -> Self:
        new = copy.copy(self)
        new._members = members
        return new

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        ((means, covariances, *_),) = self._members.moments(points)
        mean = _times(self._weights, means)
        gaps = means - mean[self._owners]
        return [Gaussian(mean, _times(self._widened, covariances + gaps[..., None] * gaps[..., None, :]))]

    def _merged(self, members: Marginal) -> list[Marginal]:
        mean = members.mean @ self._weights.T
        return [
            Marginal(mean, (members.variance + (members.mean - mean[:, self._owners]) ** 2) @ self._widened.T)
        ]

    def marginals(self, points: np.ndarray) -> list[Marginal]:
        return self._merged(*self._members.marginals(points))

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._members.mean(points) @ self._weights.T

    def seconds(self, n_experiments: int) -> float:
        return self._members.seconds(n_experiments)

    def sketch(self) -> ForwardModel:
        return self._members.sketch_for(self, self._leaders)

    def adjoint(
        self, points: np.ndarray, gradients: Sequence[Gaussian], *, hyper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        (grad,), means = gradients, self._members.mean(points).T
        grad_covariance = _times(self._widened.T, grad.covariance)
        # The gaps' weighted sum is 0, so that their dependence on the merged mean adds nothing.
        gaps = means - (self._weights @ means)[self._owners]
        grad_mean = self._weights.T @ grad.mean + 2 * np.matvec(grad_covariance, gaps)
        return self._members.adjoint(points, [Gaussian(grad_mean, grad_covariance)], hyper=False)[
            0
        ], self.hyper

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray:
        members = self._members.at_point(point, variance=variance, gradients=gradients)
        return self._merged_at_point(members[:, 0], members[:, 1], variance)

    def roughly_at(self, point: np.ndarray) -> np.ndarray:
        """Each member has a multiple of the variance of its component's leader."""
        is_leader, multiples = self._variance_multiples
        members = self._members.each_at_point(point, is_leader, True)
        return self._merged_at_point(members[:, 0], multiples @ members[:, 1], True)

    @cached_property
    def _variance_multiples(self) -> tuple[list[bool], np.ndarray]:
        (own,) = self._members.marginals(probes_among(self.features(self.ensemble.unit_design)))
        leaders, members = self._leaders[self._owners], np.arange(len(self._owners))
        ratios = np.median(own.variance / own.variance[:, leaders], axis=0)
        return (leaders == members).tolist(), ratios[:, None] * (leaders[:, None] == members)

    def _merged_at_point(self, means: np.ndarray, variances: np.ndarray, with_gaps: bool) -> np.ndarray:
        out = np.empty((self.n_latents, 2, means.shape[1]))
        mean = out[:, 0] = self._weights @ means
        gaps = with_gaps * (means - mean[self._owners])
        gaps[:, 1:] *= 2
        out[:, 1] = self._widened @ (variances + gaps[:, :1] * gaps)
        return out

    def with_runs(self, points: np.ndarray) -> Self:
        if not len(points):
            return self
        # Planned at the merged mean, the runs also end the members' disagreement there.
        return self._of(self._members.with_runs(points, self.mean(points)[:, self._owners]))

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        members = zip(self._members.covariances(points), self._widened.sum(axis=0), self._owners, strict=True)
        for _, group in groupby(members, key=itemgetter(2)):
            parts = [
                (own.vector, weight * own.covariance, weight * own.run_variance) for own, weight, _ in group
            ]
            vectors, covariances, variances = zip(*parts, strict=True)
            yield Reducible(vectors[0], np.sum(covariances, axis=0), sum(variances))

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> Self:
        if self.is_local:
            return self._of(self._members.realisation(points, rng))
        return self._of(
            self._members.with_runs(points, self.sample(points, 1, rng)[0][:, self._owners], is_planned=False)
        )

    def correlations(self) -> np.ndarray:
        return self._members.correlations()[self._leaders]

    def variance_shares(self) -> np.ndarray:
        return self._members.variance_shares()[self._leaders]


def _times(matrix: np.ndarray, stack: np.ndarray) -> np.ndarray:
    """As ``tensordot`` over one axis, at a fifth of its cost for small arrays."""
    return (matrix @ stack.reshape(len(stack), -1)).reshape(len(matrix), *stack.shape[1:])
