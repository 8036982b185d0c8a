"""Joint draws of the simulator, of reality and of a measurement, at chosen experiments and outputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pymc_calib.analysis.condensed import groups_of, process_places
from pymc_calib.analysis.latents import NUMBERS_PER_CHUNK, draw_latents, limited
from pymc_calib.data.messages import listed
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.correlated import Bend, ErrorSettings
from pymc_calib.gp.process import Places
from pymc_calib.models.fit import Fit

_SAME_CONTROLS = 1e-9  # Above the rounding of a change of units.


class Targets(NamedTuple):
    """``rows`` count the observed experiments and then the ``new``. They pair with the outputs, or cross them."""

    outputs: Readout
    rows: np.ndarray
    new: np.ndarray
    is_paired: bool

    @classmethod
    def observed(cls, fit: Fit) -> "Targets":
        aligned = fit.calibration.aligned
        return cls(fit.calibration.readout, aligned.experiment, aligned.unit_controls[:0], is_paired=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows),) if self.is_paired else (len(self.rows), len(self.outputs.space))

    @property
    def row_of_entry(self) -> np.ndarray:
        return np.broadcast_to(self.rows if self.is_paired else self.rows[:, None], self.shape)


def among_experiments(fit: Fit, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of some unit controls among the observed and the new experiments, and the new ones."""
    observed = fit.calibration.aligned.unit_controls
    same = (np.abs(unit[:, None] - observed[: fit.n_own_experiments]) <= _SAME_CONTROLS).all(axis=-1)
    is_new = same.sum(axis=1) != 1
    varying = [name for name, values in fit.parameters.items() if values.shape[-1] > 1]
    if varying and is_new.any():
        raise ValueError(
            f"{listed(varying)} differs by experiment, so it is unknown for a new one. Leave controls out to predict "
            "the observed experiments, or draw its values yourself and use Emulator."
        )
    new, position = np.unique(unit[is_new], axis=0, return_inverse=True)
    rows = same.argmax(axis=1)
    rows[is_new] = len(observed) + position
    return rows, new


def draw_outcomes(fit: Fit, targets: Targets, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the simulator, less its centre, and the bias (chain, draw, ...), both as the outputs are modelled."""
    (outputs, rows, new, is_paired), observed = targets, fit.calibration
    discrepancy, space = observed.discrepancy, outputs.space
    shapes = (
        outputs.basis[:, :0] if discrepancy is None else space.scale[:, None] * discrepancy.at(space.index)
    )
    combine: Callable = np.vecdot if is_paired else np.inner
    simulator, bias = np.empty((2, *fit.shape, *targets.shape))
    left = np.empty((*fit.shape, 2, len(observed.aligned.values) * observed.form.process))
    exact = fit.simulated.deviations(outputs, targets.row_of_entry, new) if fit.simulated else None
    for draw, latents in draw_latents(fit, new, rng):
        left_out = combine(latents.discarded[rows, : outputs.discarded.shape[1]], outputs.discarded)
        simulator[draw] = combine(latents.emulator[rows], outputs.basis) + left_out
        if exact is not None:
            simulator[draw] += exact[draw]
        elif (offset := latents.offset) is not None:
            simulator[draw] += outputs.paired(offset, rows) if is_paired else outputs.read(offset[rows].T).T
        simulator[draw] = limited(outputs, simulator[draw])
        bias[draw] = combine(latents.discrepancy[rows], shapes)
        if observed.form.process:
            left[draw] = latents.unexplained
    if observed.form.process:
        residual, noise = left.reshape(-1, *left.shape[2:]).swapaxes(0, 1)
        process = _draw_process(fit, targets, residual, noise, rng)
        bias = shifted(fit, space, simulator, process.reshape(simulator.shape)) - simulator
    return simulator, bias


def _draw_process(
    fit: Fit, targets: Targets, residual: np.ndarray, noise: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw it at the targets (draws, targets), given what the simulator leaves of the observations."""
    observed, space, terms = fit.calibration, targets.outputs.space, fit.calibration.terms
    controls = np.vstack([observed.aligned.unit_controls, targets.new])[targets.rows]
    if targets.is_paired:
        wanted = terms.places(space, controls)
    else:
        wanted = np.vstack([terms.places(space, np.tile(own, (len(space), 1))) for own in controls])
    sites, site_of = np.unique(wanted, axis=0, return_inverse=True)
    draws = np.empty((len(residual), len(wanted)))
    for shared, settings, chunks in _sharing(fit, places := process_places(fit, sites)):
        assert settings.process
        own_noise, conditional = noise[shared], None
        for at in chunks:
            given, variances = observed.errors.uncorrelated(settings, residual[at], own_noise, rng)
            conditional = conditional or places.conditional(settings.process, variances)
            draws[at] = conditional(given, rng)[:, site_of]
    return draws


def _sharing(fit: Fit, places: Places) -> Iterator[tuple[np.ndarray, ErrorSettings, list[np.ndarray]]]:
    """Yield the draws whose errors are factored together, their settings, and chunks of the draws that those serve."""
    observed = fit.calibration
    if observed.condensed_rank:
        for group in groups_of(fit):
            yield group.draws[:1], group.errors.settings(observed), group.chunks(2 * len(places.locations))
        return
    precision, shape = (
        own.reshape(fit.shape[0] * fit.shape[1], -1) for own in (fit.noise_precision, fit.error_shape)
    )
    step = max(1, NUMBERS_PER_CHUNK // (places.numbers_per_set + observed.errors.numbers_per_set))
    for at in np.split(np.arange(len(shape)), range(step, len(shape), step)):
        yield at, observed.terms.settings(precision[at], shape[at]), [at]


def bend_at(fit: Fit, space: OutputSpace, n_axes: int) -> Bend | None:
    """Return each draw's h at some entries, for arrays (chain, draw, ..., entries) of ``n_axes``."""
    return fit.calibration.terms.bend(fit.error_shape.reshape(*fit.shape, *[1] * (n_axes - 3), -1), space)


def shifted(fit: Fit, space: OutputSpace, deviations: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Add standardised ``errors`` to ``deviations``, letting them grow with the output if the model does."""
    if bend := bend_at(fit, space, deviations.ndim):
        return space.scale * bend.inverse(bend(deviations / space.scale) + errors)
    return deviations + space.scale * errors


def unit_errors(nu: float | None, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shape) if nu is None else rng.standard_t(nu, shape)


def groups_at(fit: Fit, space: OutputSpace) -> np.ndarray:
    """Return the noise group of each new entry: the only one, or the only one of its series; otherwise -1."""
    aligned = fit.calibration.aligned
    groups = np.full(len(space), 0 if len(aligned.noise_group_labels) == 1 else -1)
    for series in np.unique(space.index.series):
        if len(own := np.unique(aligned.noise_group[aligned.index.series == series])) == 1:
            groups[space.index.series == series] = own[0]
    return groups


def known_noise(fit: Fit, space: OutputSpace) -> np.ndarray | None:
    """Return the standardised sd of a new measurement (chain, draw, entries), if the model knows it at each entry.

    It does where it learnt the level, or where all the stated errors of a series are the same.
    """
    aligned, groups, sd = fit.calibration.aligned, groups_at(fit, space), np.ones(len(space))
    if aligned.cov is not None or (groups < 0).any():
        return None
    for series in np.unique(space.index.series) if aligned.sd is not None else ():
        own = (aligned.sd * aligned.space.scale)[aligned.index.series == series]
        if not len(own) or np.ptp(own) > 1e-6 * own[0]:
            return None
        sd = np.where(space.index.series == series, own[0] / space.scale, sd)
    return sd / np.sqrt(fit.noise_precision[..., groups])
