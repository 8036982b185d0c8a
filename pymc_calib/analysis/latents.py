"""Posterior draws of the experiments' weights, at the observed controls and at new ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.draws import covariance_root
from pymc_calib.gp.neighbours import AnyBlock
from pymc_calib.gp.observed import Conditioned
from pymc_calib.models.fit import Fit

type Draw = tuple[int, ...]


class Latents(NamedTuple):
    """Each is (experiments, vectors): the observed experiments, then the new ones."""

    emulator: np.ndarray
    discrepancy: np.ndarray
    discarded: np.ndarray


def blocks_by_draw(fit: Fit) -> Iterator[tuple[Draw, list[AnyBlock]]]:
    """Yield each (chain, draw) with its blocks, which are factored again only when they change."""
    blocks: dict[int, AnyBlock] = {}
    for draw in np.ndindex(fit.shape):
        for component, hyper in enumerate(fit.hyper[draw]):
            if component not in blocks or blocks[component].hyper.tobytes() != hyper.tobytes():
                blocks[component] = fit.emulation.runs.block(component, hyper)
        yield draw, list(blocks.values())


def draw_latents(
    fit: Fit, new_controls: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Draw, Latents]]:
    """Yield one draw of the weights for each of the posterior's. ``new_controls`` are in the unit cube."""
    comparison, likelihood = fit.calibration, fit.likelihood
    field, n_observed = comparison.field, comparison.n_experiments
    columns = [fit.ensemble.inputs.find(name) for name in comparison.aligned.control_names]
    controls = np.vstack([field.controls, field.kernel.features(new_controls)])
    n_discarded = fit.emulation.basis.discarded.shape[1]
    for draw, blocks in blocks_by_draw(fit):
        unit = fit.unit_points[draw][[*range(n_observed), *[0] * len(new_controls)]]
        unit[n_observed:, columns] = new_controls
        points = fit.emulation.kernel.features(unit)[None]
        mean, covariance = likelihood.latent_moments(blocks, points, fit.discrepancy[draw][None], controls)
        observed = (np.array(mean[..., :n_observed]), np.array(covariance[..., :n_observed, :n_observed]))
        multipliers = np.array(fit.multipliers[draw])
        conditioned = Conditioned(field.projection, *observed, multipliers)
        deviation = np.matvec(covariance_root(covariance[:, 0]), rng.standard_normal(mean[:, 0].shape))
        pull = conditioned.correction(deviation[:, :n_observed], rng)
        weights = (mean[:, 0] + deviation + np.matvec(covariance[:, 0, :, :n_observed], pull)).T
        discarded = rng.standard_normal((len(weights), n_discarded))
        if field.projection.n_discarded:
            discarded[:n_observed] = field.projection.draw_discarded(weights[:n_observed], multipliers, rng)
        yield draw, Latents(weights[:, : len(blocks)], weights[:, len(blocks) :], discarded)
