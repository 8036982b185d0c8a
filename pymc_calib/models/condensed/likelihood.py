"""The density of many experiments, with all that is local held as it is at the best fit.

The kernel at a few *inducing* entries gives the discrepancy and the emulator's error at large, which is what can mimic
the parameters. The observations amount to a measurement f of that, with a covariance V, and so

    log p(y) = log N(f; 0, K + V) - misfit / 2 + local

K follows the hyperparameters exactly. The misfit is what those entries cannot explain of the residual. It and V use
the covariance of the rest, which is held: so many observations leave it little room. The local terms give the density
its true slope at the best fit, and its true curvature in the hyperparameters.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf

from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.correlated import Comparison
from pymc_calib.gp.factors import LowRank, as_column
from pymc_calib.gp.process import Places
from pymc_calib.models.condensed.local import InHyperparameters, InParameters
from pymc_calib.models.condensed.mean import points_at
from pymc_calib.models.condensed.reference import RANK_TO_SETTLE, Reference
from pymc_calib.models.condensed.signal import Hyper, Joint, Signal, shapes_between
from pymc_calib.models.likelihood import Likelihood
from pymc_calib.models.observation_model import ObservationModel

# The inducing entries are doubled until that moves the parameters by less than so many sds, or they are too many.
_SETTLED, _MOST_RANKS, _MOST_NUMBERS = 0.1, (384, 1536), 16_000_000
_MOST_FOLLOWED = 128  # The first so many make up K.
_PROBES_PER_CONTROL, _MOST_PROBES = 12, 32
_LEAP = 10.0  # In log density, where a step of one sd should cost a half.
_SETS_PER_BATCH = 32


class CondensedLikelihood(Likelihood):
    """It takes one point, whose controls are not read."""

    observed: ObservationModel
    keeps_moments = False

    def __init__(self, reference: Reference) -> None:
        joint, comparison = _settled(reference)
        observed = replace(reference.observed, condensed_rank=len(joint.layout.inducing))
        super().__init__(observed.forward, observed, "fixed", n_points=1)
        self._mean, self._bend, self._spread = reference.mean, comparison.bend, comparison.spread
        self._values, factor = _as_normal(joint, comparison, reference.hyper)
        self._values += self._bent(joint.mean[None])[0]
        noise = self._summarise(factor, followed := joint.layout.inducing[:_MOST_FOLLOWED])
        self.kernel = _Kernel(reference, followed, comparison.slope[0], noise)
        self._is_used = np.hstack(reference.hyper)[0] > 0
        self._in_hyper, self._in_unit = self._corrections(reference, joint, comparison)
        self._seconds = (
            reference.mean.seconds
            + observed.forward.seconds(_n_probes(observed))
            + len(self._values) * (3e-8 + 6e-8 * observed.form.growth + 1e-10 * len(self._to_scores))
            + len(followed) ** 2 * (4e-8 + 2e-8 * bool(observed.discrepancy))
        )

    @property
    def seconds(self) -> float:
        return self._seconds

    def _summarise(self, factor: LowRank, followed: np.ndarray) -> np.ndarray:
        """Integrate out the other inducing entries under their prior, regress on those ``followed``, and return V."""
        count, whitened = len(followed), factor.whitened[0, :, ::-1]
        gram = whitened.T @ whitened
        gram[np.diag_indices(len(gram) - count)] += 1
        root = np.linalg.cholesky(gram)
        self._rest, self._to_scores = factor.rest, solve_triangular(root, whitened.T, lower=True)
        loadings = factor.columns[0, followed, count - 1 :: -1]
        self._to_measured = solve_triangular(root[-count:, -count:], loadings.T, lower=True).T
        return self._to_measured @ self._to_measured.T

    def _bent(self, means: np.ndarray) -> np.ndarray:
        return self._bend.regression(means, self._spread)[0] if self._bend else means

    def measured(self, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return f (sets, inducing), and the misfit, at some inputs in the unit cube."""
        whitened = self._rest.whiten(
            np.ascontiguousarray((self._values - self._bent(self._mean(unit))).T)[None]
        )[0]
        scores = self._to_scores @ whitened
        measured = self._to_measured @ scores[-len(self._to_measured) :]
        return measured.T, np.einsum("ns,ns->s", whitened, whitened) - np.einsum("ms,ms->s", scores, scores)

    def at_large(self, measured: np.ndarray, hyper: Hyper, among: np.ndarray) -> np.ndarray:
        """Return log N(f; 0, K + V) for each set, given the emulator's covariances ``among`` the probes."""
        values = np.full(len(measured), -math.inf)
        for at, own in enumerate(among):
            matrix = self.kernel(Hyper(*(part[at, None] for part in hyper)), own)
            upper, has_failed = dpotrf(matrix.T, clean=0, overwrite_a=1)
            if not has_failed:
                scores = dtrsv(upper, measured[at], trans=1)
                values[at] = -np.log(upper.diagonal()).sum() - scores @ scores / 2
        return values

    def _corrections(
        self, reference: Reference, joint: Joint, comparison: Comparison
    ) -> tuple[InHyperparameters, InParameters]:
        """Return the local terms, from what the whole density adds to the part at large."""
        typical, ends = np.hstack(reference.hyper)[0], np.cumsum([own.size for own in reference.hyper])[:-1]
        (measured, misfit), among = (
            self.measured(reference.unit[None]),
            self.kernel.among_probes(reference.unit[None]),
        )

        def in_hyper(own: Joint, logs: np.ndarray) -> float:
            values = typical.copy()
            values[self._is_used] = np.exp(logs)
            hyper = Hyper(*np.hsplit(values[None], ends))
            return (own.comparison(hyper).logp - self.at_large(measured, hyper, among) + misfit / 2).item()

        def in_unit(unit: np.ndarray) -> float:
            moved = joint.moved(Signal(joint.observed, unit), self._mean(unit[None])[0])
            return (moved.comparison(reference.hyper).logp - self._quick(unit[None], reference.hyper)).item()

        # The slope decides where the posterior lies, and so takes all the inducing entries.
        fewer = (
            joint if len(joint.layout.inducing) <= 2 * RANK_TO_SETTLE else reference.joint(2 * RANK_TO_SETTLE)
        )
        pairs = reference.around(_posterior(reference, comparison)[1])
        # A pair that leaps, as between categories, has no slope to show.
        near, *others = (
            self._quick(own[None], reference.hyper)
            for own in (reference.unit, *pairs.reshape(-1, pairs.shape[2]))
        )
        is_near = (np.abs(np.reshape(others, (-1, 2)) - near) < _LEAP).all(axis=1)
        return (
            InHyperparameters(
                partial(in_hyper, joint), partial(in_hyper, fewer), np.log(typical[self._is_used])
            ),
            InParameters(in_unit, reference.unit, pairs[is_near]),
        )

    def _quick(self, unit: np.ndarray, hyper: Hyper) -> np.ndarray:
        measured, misfit = self.measured(unit)
        return self.at_large(measured, hyper, self.kernel.among_probes(unit)) - misfit / 2

    def observed_logp(self, forward: ForwardModel, packed: np.ndarray, *, quick: bool = False) -> np.ndarray:
        values = np.empty(len(packed))
        for start in range(0, len(packed), _SETS_PER_BATCH):
            _, points, *parts = self.unpack(packed[start : start + _SETS_PER_BATCH])
            unit, logs = (
                self.forward.features.to_unit(points[:, 0]),
                np.log(np.hstack(parts).clip(min=1e-300)),
            )
            own = (
                self._quick(unit, Hyper(*parts))
                + self._in_hyper(logs[:, self._is_used])
                + self._in_unit(unit)
            )
            values[start : start + _SETS_PER_BATCH] = np.where(np.isnan(own), -math.inf, own)
        return values


def _posterior(reference: Reference, comparison: Comparison) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of the weights on the tangent."""
    solved = comparison.solve(tangent := comparison.slope * reference.tangent.T)
    covariance = np.linalg.inv(tangent @ solved.T + np.eye(len(tangent)))
    return covariance @ (solved @ comparison.residual[0]), covariance


def _settled(reference: Reference) -> tuple[Joint, Comparison]:
    """Return the covariance with as many inducing entries as the parameters need."""
    count, earlier = len(reference.tangent), None
    rank = (
        RANK_TO_SETTLE
        if reference.observed.form.process or reference.observed.discrepancy
        else RANK_TO_SETTLE // 4
    )
    while True:
        joint = reference.joint(rank)
        comparison = joint.comparison(reference.hyper)
        mean, covariance = _posterior(reference, comparison)
        sd = np.sqrt(covariance.diagonal())
        is_settled = (
            earlier is not None and (np.abs([mean, sd] - earlier) < np.outer([1, 0.3], _SETTLED * sd)).all()
        )
        if (
            is_settled
            or len(joint.layout.inducing) < rank
            or 2 * rank > np.clip(_MOST_NUMBERS / count, *_MOST_RANKS)
        ):
            return joint, comparison
        earlier, rank = np.array([mean, sd]), 2 * rank
        del joint, comparison


def _as_normal(joint: Joint, comparison: Comparison, hyper: Hyper) -> tuple[np.ndarray, LowRank]:
    """Return the residual and its covariance. Student's errors become normal ones of the same score and information."""
    residual, factor = comparison.residual[0], comparison.covariance
    if nu := joint.observed.observations.nu:
        data, solved = joint.observed.measurements, factor.solve(as_column(comparison.residual))[0, :, 0]
        noise = (nu + 3) / (nu + 1) * data.variances / hyper.noise_precision[:, data.group]
        residual = residual + (noise - comparison.noise)[0] * solved
        factor = joint.layout.factor(joint.pieces(hyper, comparison.slope[0]), noise)
    assert isinstance(factor, LowRank)
    return residual.copy(), factor


def _n_probes(observed: ObservationModel) -> int:
    return min(1 + _PROBES_PER_CONTROL * len(observed.aligned.control_names), _MOST_PROBES)


class _Kernel:
    """K + V among some ``entries``, where V is the ``noise``.

    The emulator's error follows the parameters at a few *probes* among the experiments. What those leave of it is
    held, as is what the discarded components and a stated covariance add.
    """

    def __init__(
        self, reference: Reference, entries: np.ndarray, slope: np.ndarray, noise: np.ndarray
    ) -> None:
        observed, signal, data = reference.observed, reference.signal, reference.observed.measurements
        self._observed, self._rows, rows = observed, entries[None], entries[None]
        self._slopes, probes = np.outer(slope[entries], slope[entries]), signal.anchors[: _n_probes(observed)]
        self._held = signal.of_forward(rows, rows) * self._slopes + noise
        if data.errors.ndim == 2:
            precision = reference.hyper.noise_precision[0, data.group[entries]]
            self._held += data.errors[np.ix_(entries, entries)] / precision
        self._places = observed.errors.places and Places(observed.errors.places.locations[entries])
        self._controls = signal.controls[probes]
        weights, usual = map(np.array, zip(*(own.regression(probes) for own in signal.emulator), strict=True))
        loadings = slope * np.array([own.loadings[:, 0] for own in signal.emulator])
        # (latents, probes, entries)
        self._loadings = np.ascontiguousarray(
            (loadings[:, entries, None] * weights[:, data.experiment[entries]]).mT
        )
        self._held -= self._of_probes(usual)

    def among_probes(self, unit: np.ndarray) -> np.ndarray:
        """Return the latents' covariances (sets, latents, probes, probes) at some inputs."""
        (own,) = self._observed.forward.moments(points_at(self._observed, unit, self._controls))
        return own.covariance.swapaxes(0, 1)

    def _of_probes(self, among: np.ndarray) -> np.ndarray:
        flat = (1, -1, self._rows.size)
        return self._loadings.reshape(flat).mT @ (among @ self._loadings).reshape(flat)

    def __call__(self, hyper: Hyper, among: np.ndarray) -> np.ndarray:
        observed, total = self._observed, self._of_probes(among)
        total += self._held
        if observed.discrepancy:
            total += self._slopes * shapes_between(observed, hyper.discrepancy[0], self._rows, self._rows)
        if self._places and (process := observed.terms.process(hyper.error_shape)):
            each = np.arange(self._rows.size)[None]
            total += self._places.between(process, each, each, is_lower=True)
        return total[0]
