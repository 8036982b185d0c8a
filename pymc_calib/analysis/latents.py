"""The experiments' weights for each posterior draw, at the observed controls and at new ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.draws import covariance_root
from pymc_calib.gp.observed import Conditioned
from pymc_calib.models.fit import Fit

type Draw = tuple[int, ...]

_NUMBERS_PER_CHUNK = 2_000_000


class Latents(NamedTuple):
    """Each is (experiments, vectors): the observed experiments, then the new ones."""

    emulator: np.ndarray
    discrepancy: np.ndarray
    discarded: np.ndarray


class Moments(NamedTuple):
    """For some draws: the latents' mean and covariance given the runs alone, and the noise multipliers."""

    mean: np.ndarray  # (latents, draws, experiments)
    covariance: np.ndarray
    multipliers: np.ndarray  # (draws, groups)


def moments_by_chunk(fit: Fit, new_controls: np.ndarray, numbers_per_draw: int = 0) -> Iterator[Moments]:
    """Yield all the draws in their order, in chunks that leave the caller room for ``numbers_per_draw``."""
    comparison, likelihood = fit.calibration, fit.likelihood
    field, n_observed, total = comparison.field, comparison.n_experiments, fit.shape[0] * fit.shape[1]
    columns = [fit.ensemble.inputs.find(name) for name in comparison.aligned.control_names]
    controls = np.vstack([field.controls, field.kernel.features(new_controls)])
    size = len(controls) * (field.projection.n_latents * len(controls) + fit.ensemble.n_runs)
    count = max(1, _NUMBERS_PER_CHUNK // (size + numbers_per_draw))
    for start in range(0, total, count):
        draws = np.unravel_index(np.arange(start, min(start + count, total)), fit.shape)
        unit = fit.unit_points[draws][:, [*range(n_observed), *[0] * len(new_controls)]]
        unit[:, n_observed:, columns] = new_controls
        blocks = likelihood.fixed_blocks or likelihood.runs.blocks_by_set(fit.hyper[draws])
        points = fit.emulation.kernel.features(unit)
        moments = likelihood.latent_moments(blocks, points, fit.discrepancy[draws], controls)
        yield Moments(*moments, fit.multipliers[draws])


def draw_latents(
    fit: Fit, new_controls: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Draw, Latents]]:
    """Yield one draw of the weights for each of the posterior's. ``new_controls`` are in the unit cube."""
    projection, draws = fit.calibration.field.projection, np.ndindex(fit.shape)
    n_observed, n_components = projection.n_experiments, len(fit.emulation.runs.components)
    n_discarded = fit.emulation.basis.discarded.shape[1]
    for chunk in moments_by_chunk(fit, new_controls):
        deviations = np.matvec(covariance_root(chunk.covariance), rng.standard_normal(chunk.mean.shape))
        for at, multipliers in enumerate(chunk.multipliers):
            mean, covariance = chunk.mean[:, at], chunk.covariance[:, at, :, :n_observed]
            observed = np.array(mean[:, None, :n_observed]), np.array(covariance[:, None, :n_observed])
            conditioned = Conditioned(projection, *observed, multipliers)
            pull = conditioned.correction(deviations[:, at, :n_observed], rng)
            weights = (mean + deviations[:, at] + np.matvec(covariance, pull)).T
            discarded = rng.standard_normal((len(weights), n_discarded))
            if projection.n_discarded:
                discarded[:n_observed] = projection.draw_discarded(weights[:n_observed], multipliers, rng)
            yield next(draws), Latents(weights[:, :n_components], weights[:, n_components:], discarded)
