"""The experiments' weights for each posterior draw, at the observed controls and at new ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_calib.analysis.condensed import CondensedDraws
from pymc_calib.data.smooth_interpolation import MOST_ERROR_COLUMNS
from pymc_calib.forward.exact import all_offset
from pymc_calib.forward.model import Gaussian
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.conditioned import covariance_root
from pymc_calib.gp.correlated import Comparison
from pymc_calib.gp.leave_one_out import LeaveOneOut, Residuals
from pymc_calib.gp.observed import LatentPosterior
from pymc_calib.models.fit import Fit
from pymc_calib.models.observation_model import ObservationModel

type Draw = tuple[int, ...]
# One draw's weights (latents, experiments), its ξ, and what they leave unexplained.
type _Conditioned = tuple[np.ndarray, np.ndarray, np.ndarray | None]

# 16 MB: enough draws at once that NumPy's cost for each call no longer counts.
NUMBERS_PER_CHUNK = 2_000_000


class Latents(NamedTuple):
    """Each is (experiments, vectors): the observed experiments, then the new ones."""

    emulator: np.ndarray
    discrepancy: np.ndarray
    discarded: np.ndarray
    # (experiments, outputs): what the forward model's own B does not give. The weights on that are then 0.
    offset: np.ndarray | None
    # (2, observations), for a process: what the simulator leaves of each, and the variance of its own noise.
    unexplained: np.ndarray | None = None


def limited(readout: Readout, deviations: np.ndarray) -> np.ndarray:
    """Cut draws of the simulator at the limits that its runs keep to."""
    values = readout.in_units(deviations)
    cut = readout.limited(values)
    return np.where(cut == values, deviations, readout.space.modelled(cut) - readout.space.center)


def _by_chunk(
    fit: Fit, new_controls: np.ndarray, rng: np.random.Generator, numbers_per_draw: int = 0
) -> Iterator[tuple[Gaussian, np.ndarray, np.ndarray]]:
    """Yield the Gaussian of all the latents, given the runs alone, the noise's precision, and the errors' shape.

    The draws come in their order, in chunks that leave the caller room for ``numbers_per_draw``.
    """
    observed, forward, total = fit.calibration, fit.forward, fit.shape[0] * fit.shape[1]
    columns, n_observed = (
        [forward.inputs.find(name) for name in observed.aligned.control_names],
        observed.n_experiments,
    )
    controls = np.vstack([observed.controls, observed.control_features(new_controls)])
    size = len(controls) * (observed.n_latents * len(controls) + forward.numbers_per_point)
    size += len(controls) * len(forward.outputs) * (not forward.has_fixed_basis)
    size += 0 if observed.is_plain else 2 * observed.numbers_per_set
    count = max(1, NUMBERS_PER_CHUNK // (size + numbers_per_draw))
    for flat in np.split(np.arange(total), range(count, total, count)):
        draws = np.unravel_index(flat, fit.shape)
        if fit.simulated:
            moments: Sequence[Gaussian] = [all_offset(fit.simulated.standardised[draws], len(controls))]
        else:
            unit = fit.unit_points[draws][:, [*range(n_observed), *[0] * len(new_controls)]]
            unit[:, n_observed:, columns] = new_controls
            moments = fit.draws.moments(forward.features(unit), flat)
        bias, noise = observed.bias_covariance(fit.discrepancy[draws], controls), fit.noise_precision[draws]
        gaussians = observed.with_bias(moments, bias)
        shape = fit.error_shape[draws]
        yield (
            gaussians[0] if len(gaussians) == 1 else _picked(observed, gaussians, noise, shape, rng),
            noise,
            shape,
        )


def _picked(
    observed: ObservationModel,
    gaussians: Sequence[Gaussian],
    noise: np.ndarray,
    shape: np.ndarray,
    rng: np.random.Generator,
) -> Gaussian:
    """Give each draw one of the Gaussians, by its posterior probability."""
    n = observed.n_experiments
    seen = [
        own._replace(mean=own.mean[..., :n].copy(), covariance=own.covariance[..., :n, :n].copy())
        for own in gaussians
    ]
    picks = rng.gumbel(observed.log_terms(seen, noise, shape)).argmax(axis=0)[:, None]
    means, covariances, _, offsets, bases = zip(*gaussians, strict=True)
    offset = None if offsets[0] is None else np.choose(picks[..., None], offsets)
    basis = None if bases[0] is None else np.choose(picks[..., None, None], bases)
    return Gaussian(np.choose(picks, means), np.choose(picks[..., None], covariances), 0.0, offset, basis)


def residuals_by_chunk(fit: Fit) -> Iterator[tuple[Residuals, np.ndarray]]:
    """Yield the observations' residuals for all the draws, in their order.

    With them comes the variance that the noise, the emulator and the discrepancy give each observation, given the runs
    alone (3, draws, observations).
    """
    if fit.calibration.condensed_rank:
        yield from CondensedDraws(fit).residuals()
        return
    observed, data = fit.calibration, fit.calibration.measurements
    leave_one_out = LeaveOneOut(observed.projection) if observed.is_plain else None
    count = fit.forward.n_latents
    size = data.basis.size + (leave_one_out.numbers_per_draw if leave_one_out else 0)
    for own, noise, shape in _by_chunk(
        fit, observed.aligned.unit_controls[:0], np.random.default_rng(0), size
    ):
        prediction, settings = observed.prediction(own), observed.terms.settings(noise, shape)
        if leave_one_out is None:
            residuals = Comparison(observed.errors, prediction, settings).residuals()
        elif own.basis is None:
            residuals = leave_one_out(own.mean, own.covariance, noise, observed.offset(own.offset))
        else:
            offset = observed.offset(own.offset)
            parts = [
                LeaveOneOut(observed.projection_on(prediction.basis[at]))(
                    own.mean[:, at, None].copy(),
                    own.covariance[:, at, None].copy(),
                    noise[[at]],
                    None if offset is None else offset[[at]],
                )
                for at in range(len(noise))
            ]
            residuals = Residuals._make(np.concatenate(parts, axis=1))
        grown = settings.bend.slope(prediction.mean) ** -2 if settings.bend else 1.0
        sources = [
            grown * data.variances / noise[:, data.group],
            prediction.variance(data.experiment, slice(count)) + np.vecdot(data.discarded, data.discarded),
            prediction.variance(data.experiment, slice(count, None))
            + (grown * settings.process.variance if settings.process else 0.0),
        ]
        yield residuals, np.array(sources)


def draw_latents(
    fit: Fit, new_controls: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Draw, Latents]]:
    """Yield one draw of the weights for each of the posterior's. ``new_controls`` are in the unit cube."""
    observed, draws, count = fit.calibration, np.ndindex(fit.shape), fit.forward.n_latents
    # Any readout's columns are the first of these.
    n_discarded = fit.forward.discarded.shape[1] + MOST_ERROR_COLUMNS * fit.forward.interpolates_smoothly
    if observed.condensed_rank:
        yield from zip(draws, _condensed(fit, new_controls, n_discarded, rng), strict=True)
        return
    condition = _under_plain_errors if observed.is_plain else _under_correlated_errors
    for own, noise, shape in _by_chunk(fit, new_controls, rng):
        deviations = np.matvec(covariance_root(own.covariance), rng.standard_normal(own.mean.shape))
        drawn = condition(observed, own, noise, shape, deviations, n_discarded, rng)
        for at, (weights, discarded, unexplained) in enumerate(drawn):
            offset = None if own.offset is None else own.offset[at]
            if own.basis is not None:
                offset = np.matvec(own.basis[at], weights[:count].T) + (0.0 if offset is None else offset)
                weights[:count] = 0.0
            yield next(draws), Latents(weights[:count].T, weights[count:].T, discarded, offset, unexplained)


def _condensed(
    fit: Fit, new_controls: np.ndarray, n_discarded: int, rng: np.random.Generator
) -> Iterator[Latents]:
    observed, forward, condensed = fit.calibration, fit.forward, CondensedDraws(fit, new_controls)
    basis = condensed.signal.marginal.basis
    to_latents = np.linalg.lstsq(forward.basis, forward.span)[0].T
    for group, drawn in condensed.latents(rng):
        residuals = _unexplained(observed, drawn.simulator, group.errors.error_shape)
        for mean, error, seen, bias, residual in zip(*drawn[:4], residuals, strict=True):
            discarded = np.hstack([seen, rng.standard_normal((len(seen), n_discarded - seen.shape[1]))])
            if forward.has_fixed_basis:
                weights, offset = mean @ to_latents + error, None
            else:
                weights = error if basis is None else np.zeros(error.shape)
                offset = mean @ forward.span.T + (0.0 if basis is None else np.matvec(basis, error))
            yield Latents(weights, bias, discarded, offset, np.array([residual, drawn.noise[0]]))


def _unexplained(observed: ObservationModel, simulator: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return what standardised draws of the simulator leave of the observations."""
    space, values = observed.aligned.space, observed.measurements.values
    simulator, bend = (
        limited(observed.readout, space.scale * simulator) / space.scale,
        observed.terms.bend(shape, space),
    )
    return bend(values) - bend(simulator) if bend else values - simulator


def _under_plain_errors(
    observed: ObservationModel,
    own: Gaussian,
    precisions: np.ndarray,
    shape: np.ndarray,
    deviations: np.ndarray,
    n_discarded: int,
    rng: np.random.Generator,
) -> Iterator[_Conditioned]:
    """Turn ``deviations`` from the latents' mean, drawn from their prior, into draws given the observations."""
    projection, n = observed.projection, observed.n_experiments
    for at, noise in enumerate(precisions):
        mean, covariance = own.mean[:, at], own.covariance[:, at, :, :n]
        weights = mean + deviations[:, at]
        seen = None if own.offset is None else observed.offset(own.offset[at, None])
        if own.basis is not None:
            projection = observed.projection_on(observed.basis(own.basis[at, None])[0])
        if projection.n_latents:
            prior = np.array(mean[:, None, :n]), np.array(covariance[:, None, :n])
            posterior = LatentPosterior(projection, projection.reduce(noise[None], seen), *prior)
            weights += np.matvec(covariance, posterior.correction(deviations[:, at, :n], rng))
        discarded = rng.standard_normal((weights.shape[1], n_discarded))
        if projection.n_discarded:
            discarded[:n, : projection.n_discarded] = projection.draw_discarded(
                weights.T[:n], noise, seen, rng
            )
        yield weights, discarded, None


def _under_correlated_errors(
    observed: ObservationModel,
    own: Gaussian,
    precisions: np.ndarray,
    shape: np.ndarray,
    deviations: np.ndarray,
    n_discarded: int,
    rng: np.random.Generator,
) -> Iterator[_Conditioned]:
    """As :func:`_under_plain_errors`, for all the draws at once."""
    data, n, comparison = (
        observed.measurements,
        observed.n_experiments,
        observed.comparison(own, precisions, shape),
    )
    discarded = rng.standard_normal((*deviations.shape[1:], n_discarded))
    seen = discarded[:, :n, : data.discarded.shape[1]]
    pull, shift = comparison.corrections(np.moveaxis(deviations, 0, -1)[:, :n], seen, rng)
    seen += shift
    weights = own.mean + deviations + np.matvec(own.covariance[..., :n], np.moveaxis(pull, -1, 0))
    simulator = observed.prediction(own._replace(mean=weights)).mean + observed.errors.spread(
        seen, data.discarded
    )
    residual = _unexplained(observed, simulator, shape)
    return zip(weights.swapaxes(0, 1), discarded, np.stack([residual, comparison.noise], axis=1), strict=True)
