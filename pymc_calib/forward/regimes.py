"""Simulators that jump: an emulator for each regime, and a classifier that says which one holds.

Near a boundary the likelihood is a mixture, Σ P(regime | θ) p(y | θ, regime). Each experiment has its own regime.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel, Gaussian, Reducible, features_of
from pymc_calib.forward.recipes import Recipe, restore
from pymc_calib.forward.varying import Columns, Varying, member_outputs
from pymc_calib.gp.basis import FilledOutputs
from pymc_calib.gp.classifier import Classifier
from pymc_calib.gp.splitting import find_split
from pymc_calib.storage.records import Record

_MOST_REGIMES = 4
# A split is searched for among so many runs at once, as its time grows with their cube.
_MOST_RUNS = 400
# A regime less likely than this is ruled out. The classifier's tails are too heavy, and would blur every prediction.
_LEAST_CHANCE = 2e-3
# The Gaussians double with each experiment in doubt. Any others get the mixture's mean and variance.
_MOST_IN_DOUBT = 3
# Inputs must tell the regimes apart: the chance that they give a run's own regime is on average at least this.
_LEAST_AGREEMENT = 0.8


class Split(NamedTuple):
    """The runs of ``regime`` that the classifier calls True form the next regime."""

    regime: int
    classifier: Classifier


def find_regimes(runs: Ensemble, known: Sequence[Split] | None = None) -> tuple[np.ndarray, list[Split]]:
    """Return each run's regime, and the splits. ``known`` ones, from like runs, are only refined."""
    if known is None and runs.n_runs > _MOST_RUNS:
        known = find_regimes(runs.take(np.lexsort(runs.unit_design.T)[spaced(runs.n_runs, _MOST_RUNS)]))[1]
    points = features_of(runs.inputs, runs.inputs.names)(runs.unit_design)
    values, labels = FilledOutputs(runs.standardised, None).values, np.zeros(runs.n_runs, dtype=int)
    splits: list[Split] = []

    def divide(regime: int, guide: Classifier | None) -> bool:
        rows = np.flatnonzero(labels == regime)
        start = None if guide is None else guide.probability(points[rows]) > 0.5
        order, is_new = np.lexsort(points[rows].T), np.zeros(len(rows), dtype=bool)
        count = 1 if start is None else -(-len(rows) // _MOST_RUNS)
        for part in (order[first::count] for first in range(count)):
            found = find_split(points[rows[part]], values[rows[part]], None if start is None else start[part])
            if found is None:
                return False
            is_new[part] = found if start is None or (found == start[part]).mean() > 0.5 else ~found
        classifier = Classifier.fit(points[rows], is_new)
        if np.abs(classifier.probability(points[rows]) - is_new).mean() > 1 - _LEAST_AGREEMENT:
            return False
        splits.append(Split(regime, classifier))
        labels[rows[is_new]] = len(splits)
        return True

    if known is not None:
        all(divide(*own) for own in known)
        return labels, splits
    regime = 0
    while regime <= len(splits) < _MOST_REGIMES - 1:
        regime += not divide(regime, None)
    return labels, splits


@dataclass(frozen=True, eq=False)
class RegimesRecipe:
    """Fits ``inner`` to each regime. ``splits`` spare the search for them."""

    inner: Recipe
    splits: Sequence[Split] | None = None

    def fit(self, runs: Ensemble) -> "Regimes":
        labels, splits = find_regimes(runs, self.splits)
        parts = [runs.take(labels == regime) for regime in range(len(splits) + 1)]
        if splits and all(map(_is_constant, parts)):
            raise ValueError("The outputs are constant within each regime, so there is nothing to emulate.")
        members = [Constant(own) if splits and _is_constant(own) else self.inner.fit(own) for own in parts]
        return Regimes(runs, members, labels, splits)

    @staticmethod
    def restore(record: Record) -> "Regimes":
        runs, labels = Ensemble.from_record(record["ensemble"]), record["labels"]
        members = [
            restore(own) if own else Constant(runs.take(labels == regime))
            for regime, own in enumerate(record["members"])
        ]
        splits = [Split(own["regime"], Classifier.from_record(own["classifier"])) for own in record["splits"]]
        return Regimes(runs, members, labels, splits)


def screen(runs: Ensemble, inner: Recipe) -> RegimesRecipe | None:
    """Offer ``kernel="auto"`` the form with regimes, if the runs fall into some."""
    return RegimesRecipe(inner, splits) if (splits := find_regimes(runs)[1]) else None


def _is_constant(runs: Ensemble) -> bool:
    return not (np.abs(runs.standardised) > 1e-10).any()


class Constant(ForwardModel):
    """A regime in which every run has the same outputs, as when nothing ignites or a population dies out."""

    def __init__(self, runs: Ensemble) -> None:
        super().__init__(runs.inputs, runs.output_space, np.empty((runs.n_outputs, 0)))

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        sets, experiments, _ = points.shape
        return [Gaussian(np.empty((0, sets, experiments)), np.empty((0, sets, experiments, experiments)))]

    def to_record(self) -> Record:
        return {}

    def with_runs(self, points: np.ndarray) -> Self:
        return self

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> Self:
        return self

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        return iter(())


class Regimes(Varying):
    """``labels`` give each run's member. Each member has one Gaussian."""

    def __init__(
        self, runs: Ensemble, members: Sequence[ForwardModel], labels: np.ndarray, splits: Sequence[Split]
    ) -> None:
        super().__init__(runs, members, [np.flatnonzero(labels == regime) for regime in range(len(members))])
        self._labels, self._splits = labels, splits
        # An output that no run of a regime has may be anything there.
        doubts = (runs.scale * np.isnan(runs.outputs[own]).all(axis=0) for own in self.rows)
        self._columns = [Columns(*own) for own in zip(members, doubts, strict=True)]
        # The last latent is the step between two regimes.
        count, vectors = max(own.n_latents for own in self._columns) + 1, self.basis
        self.basis, self.discarded = np.pad(vectors, ((0, 0), (0, count - vectors.shape[1]))), vectors[:, :0]
        self.numbers_per_point += 2 * self.basis.size

    def describe(self) -> list[str]:
        if not self._splits:
            return super().describe()
        inputs = np.unique(
            self.features.input[np.concatenate([own.classifier.columns for own in self._splits])]
        )
        sizes, names = listed([len(own) for own in self.rows]), listed(np.array(self.inputs.names)[inputs])
        return [f"{len(self.members)} regimes (of {sizes} runs) told apart by {names}", *super().describe()]

    def to_record(self) -> Record:
        return {
            "kind": "regimes",
            "ensemble": self.ensemble.to_record(),
            "labels": self._labels,
            "splits": [
                {"regime": own.regime, "classifier": own.classifier.to_record()} for own in self._splits
            ],
            "members": [own.to_record() for own in self.members],
        }

    def chances(self, points: np.ndarray) -> np.ndarray:
        """Return the probability of each regime, on a last axis in place of the features."""
        flat = points.reshape(-1, points.shape[-1])
        chances = np.zeros((len(flat), len(self.members)))
        chances[:, 0] = 1.0
        for new, (regime, classifier) in enumerate(self._splits, 1):
            chances[:, new] = chances[:, regime] * classifier.probability(flat)
            chances[:, regime] -= chances[:, new]
        chances = (chances - _LEAST_CHANCE).clip(min=0)
        return (chances / chances.sum(axis=1, keepdims=True)).reshape(*points.shape[:-1], -1)

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        chances, shape = self.chances(points), points.shape[:2]
        possible = np.flatnonzero(~(chances <= 0).all(axis=(0, 1)))
        parts = [self._part(regime, points) for regime in possible.tolist()]
        if len(parts) == 1:
            return [self.gaussian(*parts[0][:2], np.zeros(len(points)), parts[0][2])]
        chances, (means, covariances, tables) = (
            chances[..., possible],
            map(np.array, zip(*parts, strict=True)),
        )
        sets, experiments = np.indices(shape)
        # Each experiment is in its likeliest regime, or with the chance ``doubt`` in the next.
        first, second = np.moveaxis(np.argsort(-chances, axis=-1, kind="stable")[..., :2], -1, 0)
        doubt = chances[sets, experiments, second] / chances[sets, experiments, first]
        doubt, ranks = doubt / (1 + doubt), np.argsort(-doubt, axis=1, kind="stable").argsort(axis=1)
        count = min(_MOST_IN_DOUBT, (doubt > 0).sum(axis=1).max())
        is_counted, step = ranks < count, np.zeros(tables.shape[1:-1])
        rest = np.where(is_counted, 0.0, doubt)
        if rest.any():
            outputs = tables[..., 0] + np.matvec(tables[..., 1:], np.moveaxis(means, 1, -1))
            step = outputs[second, sets, experiments] - outputs[first, sets, experiments]
        gaussians = []
        for choice in product((False, True), repeat=count):
            is_second = np.array([*choice, False])[np.minimum(ranks, count)]
            with np.errstate(divide="ignore"):
                log_weight = np.log(np.where(is_second, doubt, 1 - doubt * is_counted)).sum(axis=1)
            regime = np.where(is_second, second, first)
            mean, table = (
                np.moveaxis(means[regime, :, sets, experiments], -1, 0),
                tables[regime, sets, experiments],
            )
            covariance = np.moveaxis(covariances[regime, :, sets, experiments], 2, 0)
            table[..., 0] += rest[..., None] * step
            table[..., -1] = np.sqrt(rest * (1 - rest))[..., None] * step
            covariance = np.ascontiguousarray(covariance * (regime[..., None] == regime[:, None]))
            gaussians.append(self.gaussian(np.ascontiguousarray(mean), covariance, log_weight, table))
        return gaussians

    def _part(self, regime: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return one regime's mean, covariance and table, with as many latents as any has."""
        (own,), columns = self.members[regime].moments(points), self._columns[regime]
        table = np.zeros((*points.shape[:2], len(self.outputs), 1 + self.n_latents))
        table[..., : 1 + columns.n_latents] = columns.of(own)
        return *columns.moments(own, self.n_latents), table

    def mean_outputs(self, points: np.ndarray) -> np.ndarray:
        outputs = np.zeros((len(points), len(self.outputs)))
        for member, chance in zip(self.members, self.chances(points).T, strict=True):
            if (rows := chance > 0).any():
                outputs[rows] += chance[rows, None] * member_outputs(member, member.mean(points[rows]))
        return outputs

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        # One level for all the points of a draw makes one boundary among them.
        regimes = (rng.random((count, 1, 1)) > self.chances(points).cumsum(axis=1)[:, :-1]).sum(axis=-1)
        outputs = np.empty((count, len(points), len(self.outputs)))
        for regime in np.unique(regimes):
            member = self.members[regime]
            left_out = rng.standard_normal((count, len(points), member.discarded.shape[1]))
            own = member_outputs(member, member.sample(points, count, rng))
            own += left_out @ (member.outputs.scale[:, None] * member.discarded).T
            outputs[regimes == regime] = own[regimes == regime]
        return self.on_span(outputs)

    def _among(self, points: np.ndarray) -> Iterator[tuple[ForwardModel, np.ndarray]]:
        regimes = self.chances(points).argmax(axis=1) if len(points) else np.empty(0)
        return ((member, points[regimes == regime]) for regime, member in enumerate(self.members))

    def with_runs(self, points: np.ndarray) -> Self:
        return self._of(
            [member.with_runs(own) if len(own) else member for member, own in self._among(points)]
        )

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> Self:
        new = self._of(
            [member.realisation(own, rng) if len(own) else member for member, own in self._among(points)]
        )
        new._splits = [
            Split(regime, replace(classifier, draw=rng.random())) for regime, classifier in self._splits
        ]
        return new

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        chances = self.chances(points).T
        for member, root in zip(self.members, np.sqrt(chances), strict=True):
            for vector, covariance, own, _ in member.covariances(points):
                yield Reducible(self._rescaled(member, vector), root[:, None] * covariance * root, own)
