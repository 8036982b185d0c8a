"""The latents and residuals of many experiments. Draws come in a few groups, each of which shares one factor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_calib.gp.correlated import Comparison
from pymc_calib.gp.leave_one_out import Residuals
from pymc_calib.gp.process import RANK, Places
from pymc_calib.models.condensed.mean import SharedMean, means_at, reading
from pymc_calib.models.condensed.signal import Hyper, Joint, Signal
from pymc_calib.models.fit import Fit

# A group takes the errors' hyperparameters of its middle draw. So many groups show their spread.
_N_GROUPS, _FEWEST_IN_GROUP = 16, 16
_LEAST_RANK, _MOST_RANK, _NUMBERS_PER_CHUNK = 192, 384, 2_000_000


class Group(NamedTuple):
    """Positions among the draws, chain after chain, and what they share."""

    draws: np.ndarray
    errors: Hyper

    def chunks(self, numbers_per_draw: int) -> list[np.ndarray]:
        step = max(1, _NUMBERS_PER_CHUNK // numbers_per_draw)
        return np.split(self.draws, range(step, len(self.draws), step))


class Drawn(NamedTuple):
    """The first four are weights (draws, experiments, any): on the span, the basis, E and the shapes."""

    mean: np.ndarray
    emulator: np.ndarray
    discarded: np.ndarray
    discrepancy: np.ndarray
    simulator: np.ndarray  # (draws, observations), standardised
    noise: np.ndarray  # (1, observations)


def groups_of(fit: Fit) -> list[Group]:
    total = fit.shape[0] * fit.shape[1]
    parts = [own.reshape(total, -1) for own in (fit.discrepancy, fit.noise_precision, fit.error_shape)]
    groups = np.array_split(np.arange(total), np.clip(total // _FEWEST_IN_GROUP, 1, _N_GROUPS))
    return [Group(draws, Hyper(*(own[draws[len(draws) // 2], None] for own in parts))) for draws in groups]


def typical_hyper(fit: Fit) -> Hyper:
    parts = fit.discrepancy, fit.noise_precision, fit.error_shape
    return Hyper(*(np.median(own, axis=(0, 1))[None] for own in parts))


def process_places(fit: Fit, sites: np.ndarray) -> Places:
    """Return the places of the observations and then of some ``sites``, laid out for the posterior's process."""
    observed = fit.calibration
    assert observed.errors.places
    known, typical = observed.errors.places.locations, observed.terms.process(typical_hyper(fit).error_shape)
    return Places(
        np.vstack([known, sites]),
        len(known),
        typical,
        int(np.clip(observed.condensed_rank, RANK, _MOST_RANK)),
    )


class CondensedDraws:
    """The emulator's error is that of the draw nearest to the middle of the posterior."""

    def __init__(self, fit: Fit, new_controls: np.ndarray | None = None) -> None:
        self._fit, self._observed = fit, fit.calibration
        self._unit = unit = fit.unit_points[:, :, 0].reshape(-1, len(fit.forward.inputs.names))
        middle = unit[((unit - np.median(unit, axis=0)) ** 2).sum(axis=1).argmin()]
        self.signal, self._mean = Signal(self._observed, middle, new_controls), SharedMean(self._observed)
        self._mean.centre_on(middle)
        # Each experiment's own latents need more inducing entries than the shared parameters may have.
        rank = int(np.clip(self._observed.condensed_rank, _LEAST_RANK, _MOST_RANK))
        self._joint = Joint(
            self._observed, self.signal, self._mean(middle[None])[0], typical_hyper(fit), rank
        )

    def residuals(self) -> Iterator[tuple[Residuals, np.ndarray]]:
        """As ``residuals_by_chunk``."""
        observed, data = self._observed, self._observed.measurements
        shapes = data.basis[:, observed.forward.n_latents :]
        for group in groups_of(self._fit):
            shared, (_, process, bend) = self._joint.comparison(group.errors), group.errors.settings(observed)
            grown = bend.slope(self._joint.mean)[0] ** -2 if bend else 1.0
            sources = [
                grown * data.variances / group.errors.noise_precision[0, data.group],
                self.signal.variance + observed.errors.discarded_variance,
                group.errors.discrepancy[0, -1] * np.vecdot(shapes, shapes)
                + grown * (process.variance[0] if process else 0),
            ]
            for draws in group.chunks(len(data.values) * (64 if observed.observations.nu else 4)):
                residuals = shared.beside(self._mean(self._unit[draws])).residuals()
                yield residuals, np.repeat(np.array(sources)[:, None], len(draws), axis=1)

    def latents(self, rng: np.random.Generator) -> Iterator[tuple[Group, Drawn]]:
        """Yield draws of the latents given the observations, by Matheron's rule."""
        observed, signal, data = self._observed, self.signal, self._observed.measurements
        size, count = len(data.values), len(signal.controls)
        places = (
            process_places(self._fit, observed.errors.places.locations[:0])
            if observed.errors.places
            else None
        )
        errors = observed.errors.with_places(places)
        for group in groups_of(self._fit):
            shared, fields = self._joint.comparison(group.errors), [*signal.emulator, signal.discarded]
            fields += [signal.shapes(observed, group.errors.discrepancy[0])] if observed.discrepancy else []
            reads = [reading(own.loadings, data.experiment, count) for own in fields]
            own_errors = errors.factor(group.errors.settings(observed), shared.noise)
            width = observed.forward.span.shape[1] + sum(own.loadings.shape[1] for own in fields)
            for draws in group.chunks(2 * size + count * width):
                means, latents = self._mean(self._unit[draws]), [own.draw(len(draws), rng) for own in fields]
                comparison: Comparison = shared.beside(means)
                drawn = comparison.slope * _seen(reads, latents)
                drawn += own_errors.colour(rng.standard_normal((1, size, len(draws))))[0].T
                pulled = comparison.slope * comparison.solve(comparison.residual - drawn)
                for field, read, own in zip(fields, reads, latents, strict=True):
                    own += field.times((pulled @ read).reshape(own.shape))
                n = len(signal.emulator)
                yield (
                    group,
                    Drawn(
                        means_at(observed, self._unit[draws], signal.controls),
                        np.dstack(latents[:n]),
                        latents[n],
                        latents[-1] if observed.discrepancy else latents[0][..., :0],
                        means + _seen(reads[: n + 1], latents[: n + 1]),
                        shared.noise,
                    ),
                )


def _seen(reads: list[csr_array], latents: list[np.ndarray]) -> np.ndarray:
    return np.sum(
        [read @ own.reshape(len(own), -1).T for read, own in zip(reads, latents, strict=True)], axis=0
    ).T
