"""Fitting the Gaussian process emulator: its basis, and its hyperparameters' mode given the runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.pairing import read_vectors
from pymc_calib.forward.gp_emulator import MOST_EXACT_RUNS, GPEmulator
from pymc_calib.gp.basis import FilledOutputs, orthogonalised, principal_components
from pymc_calib.gp.components import AnyGP, ComponentGPs, shuffled_runs
from pymc_calib.gp.kernel import MEANS
from pymc_calib.gp.mode import LogPrior, ModeFinder
from pymc_calib.gp.surface_fit import Tested
from pymc_calib.storage.limits import check_fits_in_memory
from pymc_calib.storage.records import Record

type Neighbours = int | Literal["auto"] | None
# The priors that a ModeFinder takes, for a number of components and of inputs.
type HyperPriors = Callable[[int, int], Sequence[LogPrior]]

DEFAULT_NEIGHBOURS = 150  # Time grows as their cube.
# Each component adds a factorisation to every iteration, so their number is capped.
MOST_COMPONENTS = 20
# The rule that these make is stated where they are used.
_SMALLEST_SKILL, _SMALLEST_GAIN, _NEGLIGIBLE_ERROR, _LOOK_AHEAD = 0.3, 0.05, 1e-4, 2


@dataclass(frozen=True, eq=False)
class GPRecipe:
    """The options are those of ``emulator_model``.

    The number of components is chosen under ``default_priors``, so that it depends on the ensemble alone. A refit
    has fewer runs, and keeps fewer than ``n_components`` if they support no more.
    """

    priors: HyperPriors
    default_priors: HyperPriors
    n_components: int | None = None
    kernel: str = "squared_exponential"
    mean: str = "constant"
    basis: Any = None
    neighbours: Neighbours = "auto"
    is_refit: bool = False

    @staticmethod
    def restore(record: Record) -> GPEmulator:
        return GPEmulator.from_record(record)

    def fit(self, runs: Ensemble) -> GPEmulator:
        """Return the emulator at its hyperparameters' mode."""
        n_neighbours, count, filled, vectors = self.prepare(runs)
        modes: list[np.ndarray] = []

        def on(vectors: np.ndarray) -> GPEmulator:
            return GPEmulator(runs, vectors, self.kernel, self.mean, n_neighbours, filled)

        if count is None:
            gps = on(vectors[:, : most_needed(vectors)]).gps
            finder = mode_finder(gps, self.default_priors)
            tried = ((gps.conditioned(own, finder.row(at))) for at, own in enumerate(gps.components))
            modes = worth_keeping(tried, vectors)
            check_memory(runs, count := len(modes), n_neighbours)
        emulator = on(np.ascontiguousarray(vectors[:, :count]))
        finder = mode_finder(emulator.gps, self.priors)
        starts = modes if modes and self.priors is self.default_priors else [None] * emulator.n_latents
        rows = np.array([finder.row(position, start) for position, start in enumerate(starts)])
        return self.smoothed(emulator.at(rows))[0]

    def smoothed[Emulator: GPEmulator](self, emulator: Emulator) -> tuple[Emulator, list[Tested]]:
        """A user who names a number of neighbours gets just that."""
        return emulator.smoothed() if self.neighbours == "auto" else (emulator, [])

    def prepare(self, runs: Ensemble) -> tuple[int | None, int | None, FilledOutputs, np.ndarray]:
        """Check the options. Return the numbers of neighbours and of components, if settled, and all the vectors."""
        if not isinstance(self.mean, str) or self.mean not in MEANS:
            raise ValueError(f"Unknown mean: {self.mean!r}. Use one of {listed(MEANS)}.")
        automatic = DEFAULT_NEIGHBOURS if runs.n_runs > MOST_EXACT_RUNS else None
        n_neighbours = (
            automatic if self.neighbours == "auto" else _count("neighbours", self.neighbours, "'auto', None")
        )
        count = _count("n_components", self.n_components, "None")
        check_memory(runs, count or 1, n_neighbours)
        filled = FilledOutputs(runs.standardised, runs.standardised_sd)
        vectors = self._vectors(runs, filled)
        if count is not None or self.basis is not None or vectors.shape[1] == 1:
            count = vectors[:, :count].shape[1]
        return n_neighbours, count, filled, vectors

    def _vectors(self, runs: Ensemble, filled: FilledOutputs) -> np.ndarray:
        if self.basis is None:
            vectors = principal_components(filled.values)
            source = f"these {counted(runs.n_runs, 'run')} of {counted(runs.n_outputs, 'output')} support"
        else:
            given = read_vectors(self.basis, runs.output_space, "basis")
            if np.linalg.matrix_rank(given / np.linalg.norm(given, axis=0), tol=1e-10) < given.shape[1]:
                raise ValueError("Some columns of basis are combinations of the others. Leave them out.")
            vectors, source = orthogonalised(given, filled.values), "the basis has"
            if not self.is_refit and len(
                unused := np.flatnonzero(np.linalg.norm(vectors, axis=0) <= 1e-10 * np.sqrt(len(vectors)))
            ):
                raise ValueError(f"The runs don't vary along column {listed(unused)} of basis. Leave it out.")
        if not vectors.size:
            raise ValueError(
                "Every run has the same outputs, so they say nothing about the inputs. Check the outputs."
            )
        if (self.n_components or 0) > vectors.shape[1] and not self.is_refit:
            raise ValueError(
                f"n_components is {self.n_components}, but {source} only {counted(vectors.shape[1], 'component')}. "
                "Lower n_components, or leave it out."
            )
        return vectors


def mode_finder(gps: ComponentGPs, priors: HyperPriors) -> ModeFinder:
    return ModeFinder(gps, priors(len(gps.components), gps.components[0].kernel.n_inputs))


def most_needed(vectors: np.ndarray) -> int:
    """Count the leading components, until the rest is under a ten-thousandth of the runs' spread."""
    variances = (vectors**2).sum(axis=0)
    is_needed = np.cumsum(variances[::-1])[::-1] > _NEGLIGIBLE_ERROR**2 * variances.sum()
    return min(is_needed.sum(), MOST_COMPONENTS)


def worth_keeping(processes: Iterable[AnyGP], vectors: np.ndarray) -> list[np.ndarray]:
    """Return the hyperparameters of the leading components' processes that are worth keeping.

    A component is worth keeping if leave-one-out predictions explain 30% of its variance, and that gains 5% of
    the squared error already made on those before it. The search ends after two in a row that are not.
    """
    tried, n_kept, error = [], 1, 0.0
    for position, (process, variance) in enumerate(zip(processes, (vectors**2).sum(axis=0), strict=False)):
        rows = shuffled_runs(process.component)[:MOST_EXACT_RUNS]
        predicted, weights = process.leave_one_out(rows)[0], process.component.weights[rows]
        missed = np.mean((predicted - weights) ** 2) / np.mean(weights**2)
        tried.append(process.hyper)
        if 1 - missed > _SMALLEST_SKILL and (1 - missed) * variance > _SMALLEST_GAIN * error:
            n_kept = position + 1
        elif position + 1 >= n_kept + _LOOK_AHEAD:
            break
        error += missed * variance
    return tried[:n_kept]


def _count(name: str, value: object, alternatives: str) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise ValueError(f"{name} is {value!r}, but must be {alternatives} or a whole number from 1 up.")
    return None if value is None else int(value)


def check_memory(ensemble: Ensemble, n_components: int, n_neighbours: int | None) -> None:
    # A chain holds each factor and a proposal for it; a gradient takes four more.
    size = min(ensemble.n_runs, n_neighbours or ensemble.n_runs)
    check_fits_in_memory(
        (2 * n_components + 4) * float(size) ** 2,
        f"A Gaussian process on {size:,} runs at once, for {n_components} or more components,",
        "Use the nearest-neighbour approximation, with neighbours=150 and hyperparameters='mode'.",
    )
    check_fits_in_memory(
        8.0 * ensemble.outputs.size,
        f"Finding the basis of {ensemble.n_runs:,} runs of {ensemble.n_outputs:,} outputs",
        "Keep only the outputs near the observations, or a coarser grid of them.",
    )
