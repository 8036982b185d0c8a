"""Many experiments, merged into a few whose latents they share, so that a point costs no more than it does for those.

Each experiment is attached to an *anchor*, an experiment with like controls. Near the best fit θ₀,

    η(x, θ) ≈ η(anchor, θ) + mean η(x, θ₀) - mean η(anchor, θ₀)

The last two terms are a *shift* that is taken off the observations once. What is lost is what the differences within a
group say about θ, so there are as many anchors as keep that small.

With a discrepancy, experiments must stay apart. A parameter's effect would be a staircase in the controls, which no
smooth bias could mimic, so the posterior would be too narrow.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel, features_of
from pymc_calib.forward.readout import Readout
from pymc_calib.storage.records import Record

# A point costs the factor of a matrix with a row for each experiment and latent. The first size takes under a
# millisecond, and is never merged. The second takes several.
_QUICK_ROWS, _SLOW_ROWS = 250, 600
_FEWEST_ANCHORS = 24
# The shares of a parameter's effect, in squares, that the anchors may miss: in any case, and rather than be slow.
# The mean moves by about the root of that many sds.
_MISSED, _MISSED_IF_SLOW = 0.01, 0.1
_N_RUNS = 4  # The effects are tried between the inputs of so many runs.


@dataclass(frozen=True, eq=False)
class Merging:
    """``anchors`` are experiments, and ``group`` gives each experiment's among them. ``best`` is θ₀, as a point."""

    anchors: np.ndarray
    group: np.ndarray
    best: np.ndarray | None = None

    def to_record(self) -> Record:
        return {"anchors": self.anchors, "group": self.group, "best": self.best}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(record["anchors"], record["group"], record["best"])

    def shifts(self, forward: ForwardModel, aligned: AlignedObservations) -> np.ndarray:
        """Return each experiment's shift, as weights on the forward model's ``span``."""
        if self.best is None:
            return np.zeros((len(self.group), forward.span.shape[1]))
        means = _means(forward, aligned, self.best)
        return means - means[self.anchors[self.group]]

    def applied(
        self, forward: ForwardModel, aligned: AlignedObservations, readout: Readout
    ) -> AlignedObservations:
        """Return the observations, less their shifts, as those of the anchors."""
        shifts = np.vecdot(self.shifts(forward, aligned)[aligned.experiment], readout.read(forward.span))
        standardised = aligned.standardised - shifts / aligned.space.scale
        return replace(
            aligned,
            values=aligned.space.unstandardise(standardised),
            standardised=standardised,
            experiment=self.group[aligned.experiment],
            experiment_labels=tuple(aligned.experiment_labels[own] for own in self.anchors),
            unit_controls=aligned.unit_controls[self.anchors],
        )


def merging_for(forward: ForwardModel, aligned: AlignedObservations, readout: Readout) -> Merging | None:
    """Return the fewest anchors that will do, with no shifts yet; None if the experiments are best left apart."""

    def rows(experiment: np.ndarray) -> int:
        return int(np.minimum(np.bincount(experiment), forward.n_latents).sum())

    if rows(aligned.experiment) <= _QUICK_ROWS:
        return None
    places = features_of(forward.inputs, aligned.control_names)(aligned.unit_controls)
    columns = readout.read(forward.span) / aligned.space.scale[:, None]
    sd = aligned.sd if aligned.cov is None else np.sqrt(aligned.cov.diagonal())
    columns, effects, count = (
        columns if sd is None else columns / sd[:, None],
        _effects(forward, aligned),
        _FEWEST_ANCHORS,
    )

    def squares(weights: np.ndarray) -> float:
        return sum(float((np.vecdot(own[aligned.experiment], columns) ** 2).sum()) for own in weights)

    # An effect that is smaller than the errors cannot matter.
    sizes = [squares(own) + (sd is not None) + np.finfo(float).tiny for own in effects]
    while 2 * rows((merging := _clustered(places, count)).group[aligned.experiment]) <= rows(
        aligned.experiment
    ):
        anchor, own_rows = merging.anchors[merging.group], rows(merging.group[aligned.experiment])
        missed = max(squares(own - own[:, anchor]) / size for own, size in zip(effects, sizes, strict=True))
        if missed <= (_MISSED if 2 * own_rows <= _SLOW_ROWS else _MISSED_IF_SLOW):
            return merging
        count *= 2
    return None


def _means(forward: ForwardModel, aligned: AlignedObservations, unit: np.ndarray) -> np.ndarray:
    points = np.tile(unit, (len(aligned.unit_controls), 1))
    points[:, [forward.inputs.find(name) for name in aligned.control_names]] = aligned.unit_controls
    return forward.mean(forward.features(points))


def _effects(forward: ForwardModel, aligned: AlignedObservations) -> list[np.ndarray]:
    """Return, for each parameter, what some changes of it alone do to the mean (changes, experiments, span)."""
    design = forward.ensemble.unit_design
    runs = design[np.lexsort(design.T)[spaced(len(design), _N_RUNS)]]
    starts = [_means(forward, aligned, own) for own in runs]
    is_moved = np.eye(design.shape[1], dtype=bool)[~np.isin(forward.inputs.names, aligned.control_names)]
    return [
        np.array([_means(forward, aligned, own) for own in np.where(moved, np.roll(runs, 1, axis=0), runs)])
        - starts
        for moved in is_moved
    ] or [np.zeros((1, *starts[0].shape))]


def _clustered(places: np.ndarray, count: int) -> Merging:
    """Anchor the experiments at those nearest to the centres of ``count`` clusters, whatever their order."""
    distinct, first, setting = np.unique(places, axis=0, return_index=True, return_inverse=True)
    if len(distinct) <= count:
        return Merging(first, setting)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # An empty cluster does no harm.
        centres = kmeans2(distinct, count, minit="++", rng=0)[0]
    chosen = np.unique(vq(centres, distinct)[0])
    return Merging(first[chosen], vq(distinct, distinct[chosen])[0].astype(int)[setting])
