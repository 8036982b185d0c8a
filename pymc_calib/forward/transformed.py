"""Emulators of the outputs in a scaling or on a log scale of their own. The user's error model never sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.stats import qmc

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed
from pymc_calib.forward.model import ForwardModel, Gaussian, Marginal, as_marginals
from pymc_calib.forward.recipes import Recipe, restore
from pymc_calib.forward.wrapper import Wrapper
from pymc_calib.gp.basis import principal_components
from pymc_calib.storage.records import Record

# Each latent slows the likelihood. The rest of E is a small part of a small part, and the kept columns stand in for it.
_MOST_DISCARDED_LATENTS = 6
# Beyond so many outputs, the span is that of so many predictions, so that memory does not grow as the outputs' square.
_MOST_COLUMNS = 512


def transformed(runs: Ensemble, log: np.ndarray, scale: str | np.ndarray) -> Ensemble:
    """Return the same runs with another mask of logged outputs, and another choice of scale."""
    return Ensemble.from_record(runs.to_record() | {"log_outputs": log, "scale_choice": scale}).take(
        slice(None)
    )


@dataclass(frozen=True, eq=False)
class TransformedRecipe:
    """Fits ``inner`` with the outputs in ``log`` logged, the user's among them, and with ``scale`` as their scale."""

    inner: Recipe
    log: np.ndarray
    scale: str | np.ndarray

    def fit(self, runs: Ensemble) -> "Transformed":
        return _wrapped(runs, self.inner.fit(transformed(runs, self.log, self.scale)))

    @staticmethod
    def restore(record: Record) -> "Transformed":
        runs, own = record["ensemble"], {"hyper": record["hyper"]} if "hyper" in record else {}
        member = restore(record["member"] | {"ensemble": runs | record["space"]} | own)
        return _wrapped(Ensemble.from_record(runs), member)


def _wrapped(runs: Ensemble, member: ForwardModel) -> "Transformed":
    return (Logged if (member.outputs.log != runs.output_space.log).any() else Rescaled)(runs, member)


class Transformed(Wrapper):
    """One member, of fixed basis, that was fitted to the same runs in another space. It may have ``hyper``."""

    def __init__(self, runs: Ensemble, member: ForwardModel) -> None:
        super().__init__(runs, [member])
        self.hyper = member.hyper

    @property
    def member(self) -> ForwardModel:
        return self.members[0]

    def combine(self, points: np.ndarray, gaussians: Sequence[Gaussian]) -> Sequence[Gaussian]:
        return gaussians

    def to_record(self) -> Record:
        member = self.member.to_record()
        space = member.pop("ensemble")
        return {
            "kind": "auto",
            "form": "transformed",
            "ensemble": self.ensemble.to_record(),
            "space": {key: space[key] for key in ("center", "scale", "log_outputs", "scale_choice")},
            **({"hyper": member.pop("hyper")} if "hyper" in member else {}),
            "member": member,
        }

    def _describe_scale(self) -> list[str]:
        space = self.member.outputs
        varies = len(np.unique(space.scale)) > len(np.unique(space.index.series))
        return ["each output on a scale of its own"] * varies + self.member.describe()

    def at(self, hyper: np.ndarray) -> Self:
        if not hyper.size:
            return self
        new = self._of([self.member.at(hyper)])
        new.hyper = hyper
        return new

    def runs_logp(self) -> float:
        return self.member.runs_logp()

    def runs_gradient(self, row: int) -> np.ndarray:
        return self.member.runs_gradient(row)

    def from_member(self, marginals: Sequence[Marginal]) -> Sequence[Marginal]:
        """Turn the member's predictions into this model's."""
        lifted = (Gaussian(own.mean.T[..., None], own.variance.T[..., None, None]) for own in marginals)
        return as_marginals([self._lifted(self.member, own) for own in lifted])

    def marginals(self, points: np.ndarray) -> Sequence[Marginal]:
        return self.from_member(self.member.marginals(points))


class Rescaled(Transformed):
    """The basis stays fixed, but its columns are no longer orthogonal."""

    has_fixed_basis = has_adjoint = True

    def __init__(self, runs: Ensemble, member: ForwardModel) -> None:
        super().__init__(runs, member)
        self.span, self._to_span = np.linalg.qr(self.basis)

    def describe(self) -> list[str]:
        return self._describe_scale()

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self.member.mean(points) @ self._to_span.T

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.member.sample(points, count, rng) @ self._to_span.T

    def moments_after(
        self, earlier: ForwardModel, known: Sequence[Gaussian], points: np.ndarray
    ) -> Sequence[Gaussian]:
        assert isinstance(earlier, Rescaled)
        return self.member.moments_after(earlier.member, known, points)

    def adjoint(
        self, points: np.ndarray, gradients: Sequence[Gaussian], *, hyper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.member.adjoint(points, gradients, hyper=hyper)

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray | None:
        return self.member.at_point(point, variance=variance, gradients=gradients)

    def roughly_at(self, point: np.ndarray) -> np.ndarray | None:
        return self.member.roughly_at(point)


class Logged(Transformed):
    """With m the member's mean, exp(m + δ) ≈ exp(m) (1 + δ). So the basis moves, and E becomes latents."""

    def __init__(self, runs: Ensemble, member: ForwardModel) -> None:
        self._is_private = member.outputs.log & ~runs.output_space.log
        super().__init__(runs, member)
        whole, kept = member.discarded, member.discarded[:, :_MOST_DISCARDED_LATENTS]
        sizes = [np.linalg.norm(own, axis=1, keepdims=True) for own in (whole, kept)]
        self._columns = np.hstack([member.basis, kept * sizes[0] / np.where(sizes[1] > 0, sizes[1], 1.0)])
        self.basis, self.discarded = self._rescaled(member, self._columns), self.basis[:, :0]
        self.numbers_per_point = member.numbers_per_point + self.basis.size

    def describe(self) -> list[str]:
        series = dict.fromkeys(self.outputs.index.take(self._is_private).series_labels())
        which = "the outputs" if self._is_private.all() else listed(series)
        return [f"the logarithm of {which}", *self._describe_scale()]

    def _modelled(self, standardised: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the member's standardised outputs as this model's, and the slope of that map."""
        inner = self.members[0].outputs
        values = inner.center + inner.scale * standardised
        # Far outside the runs a mean may be anything, and must not overflow when it is squared.
        grown = np.exp(np.where(self._is_private, np.minimum(values, inner.center + 100), 0.0))
        outer = self.ensemble.output_space
        return (np.where(self._is_private, grown, values) - outer.center) / outer.scale, grown * (
            inner.scale / outer.scale
        )

    def _rescaled(self, member: ForwardModel, columns: np.ndarray) -> np.ndarray:
        return columns * self._modelled(np.zeros(len(columns)))[1][:, None]

    def _lifted(self, member: ForwardModel, own: Gaussian) -> Gaussian:
        offset, slopes = self._modelled(own.mean.transpose(1, 2, 0) @ member.basis.T)
        covariance = np.empty((self.n_latents, *own.covariance.shape[1:]))
        covariance[: member.n_latents], covariance[member.n_latents :] = (
            own.covariance,
            np.eye(offset.shape[1]),
        )
        return Gaussian(
            np.zeros(covariance.shape[:-1]), covariance, 0.0, offset, slopes[..., None] * self._columns
        )

    @cached_property
    def span(self) -> np.ndarray:
        if len(self.outputs) <= _MOST_COLUMNS:
            return np.eye(len(self.outputs))
        latents = qmc.MultivariateNormalQMC(np.zeros(self.n_latents), rng=0).random(_MOST_COLUMNS)
        shapes = np.vstack(
            [
                self._modelled(latents @ self._columns.T)[0],
                np.nan_to_num(self.ensemble.standardised[:_MOST_COLUMNS]),
            ]
        )
        return principal_components(shapes / np.linalg.norm(shapes, axis=1, keepdims=True).clip(min=1.0))

    def _weights(self, standardised: np.ndarray) -> np.ndarray:
        outputs = self._modelled(standardised)[0]
        return (
            outputs
            if len(self.outputs) <= _MOST_COLUMNS
            else outputs @ (self.span / (self.span**2).sum(axis=0))
        )

    def mean(self, points: np.ndarray) -> np.ndarray:
        chunks = np.array_split(self.member.mean(points), 1 + len(points) * len(self.outputs) // 4_000_000)
        return np.concatenate([self._weights(own @ self.member.basis.T) for own in chunks])

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        latents = self.member.sample(points, count, rng)
        rest = rng.standard_normal((count, len(points), self.n_latents - self.member.n_latents))
        return self._weights(np.concatenate([latents, rest], axis=-1) @ self._columns.T)
