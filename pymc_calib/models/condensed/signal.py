"""All that links the observations, as one kernel: the emulator's error, the discrepancy and any stated covariance."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.blocks import Layout, Pieces, block_members, inducing_entries
from pymc_calib.gp.correlated import Comparison, ErrorSettings, Prediction
from pymc_calib.gp.factors import LowRank
from pymc_calib.models.condensed.mean import points_at
from pymc_calib.models.observation_model import ObservationModel

# A latent's covariance among the experiments passes through so many of them. What is left is each one's own.
_N_ANCHORS, _EXPERIMENTS_PER_CALL = 128, 256
# A stated covariance is a part of the kernel. This share of its diagonal stands in for the noise.
_NOISE_BESIDE_COV = 1e-4


class Hyper(NamedTuple):
    """The errors' hyperparameters, as the likelihood takes them, each (sets, any)."""

    discrepancy: np.ndarray
    noise_precision: np.ndarray
    error_shape: np.ndarray

    def settings(self, observed: ObservationModel) -> ErrorSettings:
        return observed.terms.settings(self.noise_precision, self.error_shape)


class Field(NamedTuple):
    """Some latents, whose covariance among the experiments is ``root`` times its transpose, plus a diagonal."""

    loadings: np.ndarray  # (observations, latents)
    root: np.ndarray  # (experiments, any)
    rest: np.ndarray  # (experiments,)

    def between(self, experiment: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        first, second = experiment[rows], experiment[columns]
        if len(rows) == 1 and rows.size > len(self.root):
            among = self.root @ self.root[second[0]].T
            among[second[0], np.arange(second.size)] += self.rest[second[0]]
            among = among[first]
        else:
            among = self.root[first] @ self.root[second].mT
            among += (first[..., None] == second[:, None]) * self.rest[first, None]
        among *= self.loadings[rows] @ self.loadings[columns].mT
        return among

    def regression(self, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights (experiments, probes) that predict the latents from some, and those ones' covariance."""
        cross = self.root @ self.root[probes].T
        cross[probes, np.arange(len(probes))] += self.rest[probes]
        whitener = _whitener(cross[None, probes])[0]
        return cross @ whitener @ whitener, cross[probes]

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return draws (sets, experiments, latents) of the prior."""
        size, (n_experiments, rank) = self.loadings.shape[1], self.root.shape
        own = np.sqrt(self.rest)[:, None] * rng.standard_normal((n_experiments, count * size))
        return (
            (own + self.root @ rng.standard_normal((rank, count * size)))
            .reshape(n_experiments, count, size)
            .swapaxes(0, 1)
        )

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Multiply ``weights`` (sets, experiments, latents) by the covariance."""
        flat = weights.swapaxes(0, 1).reshape(len(self.root), -1)
        product = self.root @ (self.root.T @ flat) + self.rest[:, None] * flat
        return product.reshape(len(flat), len(weights), -1).swapaxes(0, 1)


class Signal:
    """The forward model's error at one point ``unit``, at the observed experiments and then at any ``new`` controls."""

    def __init__(self, observed: ObservationModel, unit: np.ndarray, new: np.ndarray | None = None) -> None:
        forward, data, count = observed.forward, observed.measurements, observed.forward.n_latents
        self.controls = observed.aligned.unit_controls
        self.controls = self.controls if new is None else np.vstack([self.controls, new])
        self._experiment, self._features = data.experiment, observed.control_features(self.controls)
        self.anchors, points = (
            _spread_out(self._features, _N_ANCHORS),
            points_at(observed, unit[None], self.controls)[0],
        )
        (self.marginal,) = forward.marginals(points)
        loadings = data.basis
        if self.marginal.basis is not None:
            loadings = observed.basis(self.marginal.basis[None, : observed.n_experiments])[0]
        roots = np.concatenate(
            [
                _roots(forward.moments(points[None, own])[0].covariance[:, 0], len(self.anchors))
                for own in self._calls()
            ],
            axis=1,
        )
        rests = (self.marginal.variance.T - np.vecdot(roots, roots)).clip(min=0)
        self.emulator = [Field(loadings[:, [at]], roots[at], rests[at]) for at in range(count)]
        self.discarded = Field(data.discarded, np.empty((len(points), 0)), np.ones(len(points)))
        self.variance = np.vecdot(self.marginal.variance[data.experiment], loadings[:, :count] ** 2)

    def _calls(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.controls), _EXPERIMENTS_PER_CALL):
            yield np.append(
                self.anchors, np.arange(start, min(start + _EXPERIMENTS_PER_CALL, len(self.controls)))
            )

    def of_forward(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        total = np.zeros((*rows.shape, columns.shape[1]))
        for own in self.emulator:
            total += own.between(self._experiment, rows, columns)
        if self.discarded.loadings.size:
            total += self.discarded.between(self._experiment, rows, columns)
        return total

    def shapes(self, observed: ObservationModel, discrepancy: np.ndarray) -> Field:
        """Return the weights of the discrepancy's shapes, for one row of β and the variance."""
        kernel, features, beta = observed.bias_kernel, self._features, discrepancy[:-1]
        anchors = _spread_out(features * np.sqrt(beta[kernel.input_of_feature]), 2 * _N_ANCHORS)
        cross = kernel.between(beta, discrepancy[-1], features, np.ascontiguousarray(features[anchors].T))
        root = cross @ _whitener(cross[None, anchors])[0]
        loadings = observed.measurements.basis[:, observed.forward.n_latents :]
        return Field(loadings, root, (discrepancy[-1] - np.vecdot(root, root)).clip(min=0))


def _spread_out(points: np.ndarray, most: int) -> np.ndarray:
    """Pick points one by one, each the farthest from those before it."""
    picks, distances = (
        [int(((points - points.mean(axis=0)) ** 2).sum(axis=1).argmin())],
        np.full(len(points), np.inf),
    )
    while len(picks) < most:
        distances = np.minimum(distances, ((points - points[picks[-1]]) ** 2).sum(axis=1))
        if not distances.any():
            break
        picks.append(int(distances.argmax()))
    return np.array(picks)


def _whitener(covariances: np.ndarray) -> np.ndarray:
    """Return the inverse root of each matrix, without the directions that rounding has spoilt."""
    levels, axes = np.linalg.eigh(covariances)
    is_kept = levels > np.maximum(1e-10 * levels[:, -1:], -100 * levels[:, :1]).clip(min=0)
    return axes * (is_kept / np.sqrt(np.where(is_kept, levels, 1.0)))[:, None] @ axes.mT


def _roots(covariances: np.ndarray, n_anchors: int) -> np.ndarray:
    """Return the loadings of the later points on the whitened anchors, which come first."""
    return covariances[:, n_anchors:, :n_anchors] @ _whitener(covariances[:, :n_anchors, :n_anchors])


def shapes_between(
    observed: ObservationModel, discrepancy: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return what the discrepancy's shapes add to the covariances, for one row of β and the variance."""
    shapes = observed.measurements.basis[:, observed.forward.n_latents :]
    stretched = observed.controls * np.sqrt(2 * discrepancy[observed.bias_kernel.input_of_feature])
    first, second = (stretched[observed.aligned.experiment[own]] for own in (rows, columns))
    among = (
        first @ second.mT - np.vecdot(first, first)[..., None] / 2 - np.vecdot(second, second)[:, None] / 2
    )
    return np.exp(among.clip(-60, 0, out=among), out=among) * (
        discrepancy[-1] * shapes[rows] @ shapes[columns].mT
    )


class Joint:
    """The observations' covariance in blocks, with up to ``rank`` inducing entries, laid out for a ``typical`` set."""

    def __init__(
        self, observed: ObservationModel, signal: Signal, mean: np.ndarray, typical: Hyper, rank: int
    ) -> None:
        self.observed, self.signal, self.mean, data = observed, signal, mean, observed.measurements
        settings, rng = typical.settings(observed), np.random.default_rng(0)
        slope = settings.bend.slope(mean)[0] if settings.bend else np.ones(len(mean))

        def between(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return self.between(typical, slope, rows, columns, signal.of_forward(rows, columns))

        if observed.errors.places and (process := settings.process):
            points = observed.errors.places.scaled(process)
        else:  # Each experiment stays together, and its entries come in no order.
            points = np.column_stack(
                [observed.controls[data.experiment], 1e-7 * data.experiment, 1e-8 * rng.random(len(mean))]
            )
        noise = data.variances / typical.noise_precision[0, data.group]
        self.layout = Layout(inducing_entries(between, noise, rank), block_members(points))

    def moved(self, signal: Signal, mean: np.ndarray) -> "Joint":
        """Return it for another point, with the same layout."""
        new = copy(self)
        new.signal, new.mean = signal, mean
        vars(new).pop("_of_forward", None)
        return new

    @cached_property
    def _of_forward(self) -> list[np.ndarray]:
        return [self.signal.of_forward(*pair) for pair in self.layout.pairs(len(self.mean))]

    def between(
        self, hyper: Hyper, slope: np.ndarray, rows: np.ndarray, columns: np.ndarray, of_forward: np.ndarray
    ) -> np.ndarray:
        """Add the discrepancy and a stated covariance to what the forward model gives, for one set."""
        observed, data, total = self.observed, self.observed.measurements, of_forward
        if observed.discrepancy:
            total = total + shapes_between(observed, hyper.discrepancy[0], rows, columns)
        if observed.form.growth:
            total = total * slope[rows, None] * slope[columns][:, None]
        if data.errors.ndim == 2:
            stated = data.errors[rows[..., None], columns[:, None]]
            total = total + stated / hyper.noise_precision[0, data.group[rows], None]
        if observed.errors.places and (process := observed.terms.process(hyper.error_shape)):
            own = observed.errors.places.between(process, rows, columns, is_lower=rows is columns)
            total = np.add(own, total, out=own)
        return total

    def pieces(self, hyper: Hyper, slope: np.ndarray) -> Pieces:
        pairs = zip(self.layout.pairs(len(slope)), self._of_forward, strict=True)
        cross, within = (self.between(hyper, slope, *pair, own) for pair, own in pairs)
        return Pieces(cross, within[None])

    def comparison(self, hyper: Hyper, columns: np.ndarray | None = None) -> "CondensedComparison":
        """Set the observations beside the mean, for one set. The ``columns`` have standard normal weights."""
        return CondensedComparison(self, hyper, columns)


class CondensedComparison(Comparison):
    """The latents are in the kernel, so the prediction has none."""

    def __init__(self, joint: Joint, hyper: Hyper, columns: np.ndarray | None) -> None:
        self._joint, self._hyper, self._further, observed = joint, hyper, columns, joint.observed
        spread = joint.signal.variance
        if observed.discrepancy:
            shapes = observed.measurements.basis[:, observed.forward.n_latents :]
            spread = spread + hyper.discrepancy[0, -1] * np.vecdot(shapes, shapes)
        none = np.empty((0, 1, 0, 0))
        super().__init__(
            observed.errors, Prediction(joint.mean[None], none, none, spread[None]), hyper.settings(observed)
        )

    @cached_property
    def _pieces(self) -> Pieces:
        return self._joint.pieces(self._hyper, self.slope[0])

    def _covariance(self) -> LowRank:
        share = _NOISE_BESIDE_COV if self._errors.data.errors.ndim == 2 else 1.0
        factor = self._joint.layout.factor(self._pieces, share * self.noise + self._unbent)
        return factor if self._further is None else LowRank(factor, self.slope[..., None] * self._further)
