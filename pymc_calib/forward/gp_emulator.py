"""The emulator of Higdon, Gattiker, Williams and Rightley (2008): a Gaussian process for each principal component.

    η(t) = Σ_j φ_j w_j(t) + ε,    ε ~ N(0, I / λ_η)

The latents are the weights w. The components that the basis leaves out are E, with weights of unit variance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.forward.model import ForwardModel, Gaussian, Marginal, Reducible
from pymc_calib.forward.sketch import Sketch
from pymc_calib.gp.basis import Basis, FilledOutputs, principal_components
from pymc_calib.gp.components import (
    MOST_RUNS_IN_A_PREDICTION,
    AnyGP,
    ComponentGPs,
    NeighbourGP,
    shuffled_runs,
)
from pymc_calib.gp.conditioned import NUGGET, RESIDUAL, VARIANCE, Component, ConditionedGP, covariance_root
from pymc_calib.gp.kernel import Kernel, make_kernel
from pymc_calib.gp.surface import SurfaceGP, Surfaces
from pymc_calib.gp.surface_fit import Tested, fit_surfaces
from pymc_calib.storage.records import Record

# A factor of so many runs takes 32 MB for each component, and its time grows as their cube.
MOST_EXACT_RUNS = 2000


class GPEmulator(ForwardModel):
    """``vectors`` (outputs, components) are orthogonal and standardised. It predicts once :meth:`at` has set ``hyper``.

    ``filled`` spares filling the gaps in the runs again. With ``surfaces`` it predicts from those, and uses the
    nearest runs only to plan further ones.
    """

    has_adjoint = True
    surfaces: Sequence[Surfaces] = ()

    def __init__(
        self,
        ensemble: Ensemble,
        vectors: np.ndarray,
        family: str = "squared_exponential",
        mean: str = "constant",
        n_neighbours: int | None = None,
        filled: FilledOutputs | None = None,
    ) -> None:
        super().__init__(ensemble.inputs, ensemble.output_space, vectors)
        self.ensemble, self._family, self._mean = ensemble, family, mean
        self._n_neighbours, self._filled = n_neighbours, filled
        self.is_local, self.numbers_per_point = n_neighbours is not None, ensemble.n_runs
        self.format_version = 1 if isinstance(ensemble.log_outputs, bool) else 2

    @cached_property
    def _projected(self) -> Basis:
        runs = self.ensemble
        return Basis(self._filled or FilledOutputs(runs.standardised, runs.standardised_sd), self.basis)

    @cached_property
    def discarded(self) -> np.ndarray:
        return self._projected.discarded

    @cached_property
    def gps(self) -> ComponentGPs:
        basis, points = self._projected, self.features(self.ensemble.unit_design)
        columns = basis.weights.T.copy(), basis.weight_noise.T.copy(), 1 / basis.squared_norms
        components = [
            Component(kernel, points, *own) for kernel, *own in zip(self._kernels(), *columns, strict=True)
        ]
        return ComponentGPs(
            components, basis.residual_count, basis.residual_sum_of_squares, self._n_neighbours
        )

    def _kernels(self) -> list[Kernel]:
        return [make_kernel(self.features, self._family, self._mean)] * self.n_latents

    @property
    def given_basis(self) -> np.ndarray | None:
        """The basis in the outputs' units, unless it is the runs' principal components."""
        own = principal_components(self._projected.outputs.values)[:, : self.n_latents]
        is_own = own.shape == self.basis.shape and np.allclose(own, self.basis, atol=1e-6)
        return None if is_own else self.basis * self.outputs.scale[:, None]

    def describe(self) -> list[str]:
        return [f"{self._family} kernel", *self._describe_surfaces()]

    def _describe_surfaces(self) -> list[str]:
        counts = [len(own.coefficients) for own in self.surfaces]
        return [f"a regression on up to {max(counts):,} centres"] if counts else []

    @property
    def options(self) -> Record:
        return super().options | {
            "kernel": self._family,
            "mean": self._mean,
            "neighbours": "auto" if self.surfaces else self._n_neighbours,
        }

    def to_record(self) -> Record:
        return {
            "hyper": self.hyper,
            "ensemble": self.ensemble.to_record(),
            "vectors": self.basis,
            "family": self._family,
            "mean": self._mean,
            "n_neighbours": self._n_neighbours,
        } | self._record_of_surfaces()

    def _record_of_surfaces(self) -> Record:
        return {"surfaces": [own.to_record() for own in self.surfaces]} if self.surfaces else {}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        options = record["vectors"], record["family"], record["mean"], record["n_neighbours"]
        return cls(Ensemble.from_record(record["ensemble"]), *options)._as_in(record)

    def _as_in(self, record: Record) -> Self:
        new = self._on([Surfaces(**own) for own in record.get("surfaces", [])])
        return new.at(record["hyper"]) if "hyper" in record else new

    def _on(self, surfaces: Sequence[Surfaces]) -> Self:
        if not surfaces:
            return self
        return self._changed(
            surfaces=surfaces, numbers_per_point=MOST_EXACT_RUNS, format_version=2, _spare=None
        )

    def smoothed(self) -> tuple[Self, list[Tested]]:
        """Return it with surfaces in place of the nearest runs, and their tests, unless they would predict worse."""
        if not (count := self._n_neighbours):
            return self, []
        local = [NeighbourGP(component, row, count) for component, row in self._rows()]
        tested = fit_surfaces(local, self.features, (self.basis**2).sum(axis=0)) or []
        return self._on([own.surfaces for own in tested]), tested

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_processes", "_spare")}

    def _changed(self, **changes: Any) -> Self:
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__ | changes
        new.__dict__.pop("_processes", None)
        return new

    def at(self, hyper: np.ndarray) -> Self:
        return self._changed(hyper=hyper, gps=self.gps, _spare=vars(self).get("_processes"))

    @cached_property
    def _processes(self) -> Sequence[AnyGP | SurfaceGP]:
        """Each component's, factored; or taken from the emulator that this came from, if its row is the same."""
        spare = vars(self).pop("_spare", None) or [None] * len(self.hyper)
        if self.surfaces:
            pairs = zip(self._rows(), self.surfaces, strict=True)
            return [SurfaceGP(component.kernel, row, self.features, own) for (component, row), own in pairs]
        return [
            old if old and old.hyper.tobytes() == row.tobytes() else self.gps.conditioned(component, row)
            for old, component, row in zip(spare, self.gps.components, self.hyper, strict=True)
        ]

    def sketch(self) -> ForwardModel:
        return self.sketch_for(self, range(self.n_latents))

    def sketch_for(self, whole: ForwardModel, rows: Iterable[int]) -> ForwardModel:
        """Return a sketch of ``whole``, whose latents are near those of the processes at ``rows``."""
        processes = [own for row in rows if isinstance(own := self._processes[row], ConditionedGP)]
        return Sketch(whole, processes) if len(processes) == whole.n_latents else whole

    def _rows(self) -> Iterator[tuple[Component, np.ndarray]]:
        return zip(self.gps.components, self.hyper, strict=True)

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        shape = (len(self.hyper), *points.shape[:2])
        if shape[2] == 1 < shape[1]:
            pairs = np.array([process.marginal(points[:, 0]) for process in self._processes])
            return [Gaussian(pairs[:, 0, :, None].copy(), pairs[:, 1, :, None, None].copy())]
        mean, covariance = np.empty(shape), np.empty((*shape, shape[-1]))
        for latent, process in enumerate(self._processes):
            mean[latent], covariance[latent] = process.conditional(points)
        return [Gaussian(mean, covariance)]

    def moments_after(
        self, earlier: ForwardModel, known: Sequence[Gaussian], points: np.ndarray
    ) -> list[Gaussian]:
        assert isinstance(earlier, GPEmulator)
        mean, covariance = known[0].mean.copy(), known[0].covariance.copy()
        for latent, process in enumerate(self._processes):
            if process is not earlier._processes[latent]:
                mean[latent], covariance[latent] = process.conditional(points)
        return [Gaussian(mean, covariance)]

    def marginals(self, points: np.ndarray) -> list[Marginal]:
        return [Marginal(*np.transpose([process.marginal(points) for process in self._processes], (1, 2, 0)))]

    def mean(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([process.mean(points) for process in self._processes])

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.dstack([_draws(process, points, count, rng) for process in self._processes])

    def seconds(self, n_experiments: int) -> float:
        n, size, count, searching = n_experiments, self.numbers_per_point, self.gps.n_neighbours, 0.0
        if self.surfaces:
            return sum(own.seconds(n) for own in self.surfaces)
        if count is not None:
            size = min(size, n * count, max(MOST_RUNS_IN_A_PREDICTION, count))
            searching = 3e-4 * n + 4e-9 * size**2 + 1e-11 * size**3
        return self.n_latents * (searching + n * (size + n) * (5e-9 + 3e-11 * size))

    def runs_logp(self) -> float:
        total = sum([process.logp for process in self._processes])
        return total + self.gps.residual_term(self.hyper[0, RESIDUAL])[0]

    def runs_gradient(self, row: int) -> np.ndarray:
        process = self._processes[row]
        assert isinstance(process, ConditionedGP)
        gradient = process.gradient()
        if row == 0:  # Every row holds λ_η, and the first stands for it.
            gradient[RESIDUAL] += self.gps.residual_term(self.hyper[0, RESIDUAL])[1]
        return gradient

    def adjoint(
        self, points: np.ndarray, gradients: Sequence[Gaussian], *, hyper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        (grad,), grad_points, grad_hyper = gradients, np.zeros(points.shape), np.empty(self.hyper.shape)
        for latent, process in enumerate(self._processes):
            own, grad_hyper[latent] = process.around(points).pull_back(
                points, grad.mean[latent], np.ascontiguousarray(grad.covariance[latent]), hyper=hyper
            )
            grad_points += own
        if hyper:
            grad_hyper[0, RESIDUAL] += self.gps.residual_term(self.hyper[0, RESIDUAL])[1]
        return grad_points, grad_hyper

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray:
        return self.each_at_point(point, [variance] * self.n_latents, gradients)

    def each_at_point(self, point: np.ndarray, variances: Sequence[bool], gradients: bool) -> np.ndarray:
        """As :meth:`at_point`, with the variances of only some processes."""
        pairs = zip(self._processes, variances, strict=True)
        return np.array(
            [
                own.around(point[None]).at_point(point, variance=flag, gradients=gradients)
                for own, flag in pairs
            ]
        )

    def with_runs(
        self, points: np.ndarray, latents: np.ndarray | None = None, *, is_planned: bool = True
    ) -> Self:
        # A planned run is as noisy as a typical one.
        latents = np.zeros((len(points), self.n_latents)) if latents is None else latents
        components = [
            own.with_runs(points, latents[:, at], is_planned * float(np.median(own.noise)))
            for at, own in enumerate(self.gps.components)
        ]
        return self._changed(gps=replace(self.gps, components=components), surfaces=(), _spare=None)

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        for latent, (component, row) in enumerate(self._rows()):
            covariance = self.gps.conditioned(component, row).conditional(points[None])[1][0]
            covariance.reshape(-1)[:: len(covariance) + 1] -= row[NUGGET]
            yield Reducible(self.basis[:, [latent]], covariance, float(np.median(component.diagonal(row))))

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> Self:
        exact, drawn = self, []
        if self.is_local:
            few = [own.take(shuffled_runs(own)[:MOST_EXACT_RUNS]) for own in self.gps.components]
            exact = self._changed(gps=replace(self.gps, components=few, n_neighbours=None))
        for component, row in exact._rows():
            (weights,) = _draws(ConditionedGP(component, row), points, 1, rng)
            drawn.append(rng.normal(weights, np.sqrt(row[RESIDUAL] * component.residual_share)))
        return exact.with_runs(points, np.transpose(drawn), is_planned=False)

    def left_out(self) -> list[Marginal]:
        """Predict each run from the others, with this basis and these hyperparameters."""
        mean, variance = np.empty((2, self.ensemble.n_runs, self.n_latents))
        for at, process in enumerate(self._processes):
            assert not isinstance(process, SurfaceGP)
            mean[:, at], whole = process.leave_one_out(np.arange(len(mean)))
            # A prediction carries the nugget, but not the rest of a run's own variance.
            variance[:, at] = (whole - process.component.diagonal(process.hyper)).clip(min=0) + process.hyper[
                NUGGET
            ]
        return [Marginal(mean, variance)]

    def correlations(self) -> np.ndarray:
        return np.exp(-self.hyper[:, :VARIANCE] / 4)

    def variance_shares(self) -> np.ndarray:
        basis = self._projected
        return basis.squared_norms * (basis.weights**2).sum(axis=0) / (basis.outputs.values**2).sum()


def _draws(
    process: AnyGP | SurfaceGP, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    (mean,), (covariance,) = process.conditional(points[None])
    return mean + rng.standard_normal((count, len(points))) @ covariance_root(covariance).T
