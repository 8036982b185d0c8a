"""How well a calibration predicts measurements that it has not seen."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from scipy import special

from pymc_calib.analysis.check.report import Finding
from pymc_calib.analysis.outcomes import (
    Targets,
    among_experiments,
    bend_at,
    draw_outcomes,
    groups_at,
    known_noise,
    shifted,
    unit_errors,
)
from pymc_calib.analysis.pointwise import observation_coords
from pymc_calib.data.alignment import AlignedObservations, align
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.observations import Observations
from pymc_calib.forward.readout import Readout
from pymc_calib.gp import student
from pymc_calib.gp.leave_one_out import normal_log_density
from pymc_calib.models.fit import Fit

_PROBABILITY = 0.9
# A warning needs coverage that is this low, and that so few of the model's own data sets would show.
_LOW_COVERAGE, _LEVEL = 0.8, 0.01
_DRAWS, _MOST_NUMBERS = (200, 1000), 10_000_000


def aligned_with(fit: Fit, observations: Observations) -> AlignedObservations:
    """Place other observations as the fit's own are."""
    aligned, own = align(observations, fit.forward.inputs, fit.forward.outputs), fit.calibration.aligned
    if aligned.control_names != own.control_names:
        raise ValueError(
            f"The new observations have the controls {listed(aligned.control_names) or 'none'}, but the calibration "
            f"had {listed(own.control_names) or 'none'}. Give the same ones."
        )
    return aligned


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A fit's predictions of some new observations, with one stream of random numbers."""

    fit: Fit
    observations: Observations
    rng: np.random.Generator

    @cached_property
    def aligned(self) -> AlignedObservations:
        return aligned_with(self.fit, self.observations).centred_on(self._readout.space)

    @cached_property
    def _readout(self) -> Readout:
        aligned = aligned_with(self.fit, self.observations)
        return Readout(self.fit.forward, aligned.index, near=aligned.values)

    @cached_property
    def targets(self) -> Targets:
        aligned, seen = self.aligned, self.fit.calibration.aligned
        labels, unit = seen.experiment_labels, aligned.unit_controls
        rows = np.array([labels.index(own) if own in labels else -1 for own in aligned.experiment_labels])
        # An experiment goes on if it has the label and the controls of an observed one.
        is_other = (rows < 0) | ~np.isclose(unit, seen.unit_controls[rows]).all(axis=1)
        rows[is_other], new = among_experiments(self.fit, unit[is_other])
        return Targets(self._readout, rows[aligned.experiment], new, is_paired=True)

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        return draw_outcomes(self.fit, self.targets, self.rng)

    def joined(self) -> AlignedObservations:
        """Return the fit's observations and then these, for a plot. The sd of these is the one that the fit expects."""
        seen, aligned, (_, rows, new, _) = self.fit.calibration.aligned, self.aligned, self.targets
        first, second = (own.index.to_record() for own in (seen, aligned))
        columns = map(np.concatenate, zip(first["columns"], second["columns"], strict=True))
        index = OutputIndex(
            dict(zip(first["names"], columns, strict=True)), np.append(first["series"], second["series"])
        )
        bend, data = bend_at(self.fit, aligned.space, 3), self.fit.calibration.measurements
        expected = np.median(self.noise / (bend.slope(aligned.standardised) if bend else 1.0), axis=(0, 1))
        stated = np.where(self.fit.calibration.has_stated_errors, np.sqrt(data.variances), np.nan)
        if not seen.control_names:  # A repeat is drawn with the first experiment.
            rows, new = np.where(rows < len(seen.experiment_labels), rows, 0), new[:0]
        controls = np.vstack([seen.unit_controls, new])
        return replace(
            seen,
            values=np.append(seen.values, aligned.values),
            sd=np.append(stated, expected),
            cov=None,
            space=self.fit.forward.outputs.at(index),
            experiment=np.append(seen.experiment, rows),
            experiment_labels=tuple(range(len(controls))) if len(new) else seen.experiment_labels,
            unit_controls=controls,
        )

    @cached_property
    def noise(self) -> np.ndarray:
        """The standardised scale of each error (chain, draw, entries). Stated errors are a floor here too."""
        fit, aligned, labels = self.fit, self.aligned, self.fit.calibration.aligned.noise_group_labels
        stated = aligned.sd if aligned.cov is None else np.sqrt(aligned.cov.diagonal())
        by_label = np.array(
            [labels.index(own) if own in labels else -1 for own in aligned.noise_group_labels]
        )
        groups = np.where((own := by_label[aligned.noise_group]) < 0, groups_at(fit, aligned.space), own)
        learnt = 1 / np.sqrt(fit.noise_precision[..., groups])
        if stated is not None and fit.calibration.has_stated_errors:
            return stated * np.where(groups < 0, 1.0, learnt)
        if stated is not None:
            bend = bend_at(fit, aligned.space, 3)
            return np.maximum(
                stated * (bend.slope(aligned.standardised) if bend else 1.0), learnt * (groups >= 0)
            )
        if not fit.calibration.has_stated_errors and (groups >= 0).all():
            return learnt
        if (known := known_noise(fit, aligned.space)) is None:
            raise ValueError(
                "The calibration does not say how large these observations' errors are. State them with sd=, or "
                f"name their noise_group as one of {listed(labels)}."
            )
        return known

    @property
    def nu(self) -> float | None:
        return self.observations.nu or self.fit.calibration.observations.nu

    def measured(self) -> np.ndarray:
        """Draw the measurements (chain, draw, entries), in the user's units."""
        errors, cov = unit_errors(self.nu, self.noise.shape, self.rng), self.aligned.cov
        if cov is not None:
            errors = errors @ np.linalg.cholesky(cov).T / np.sqrt(cov.diagonal())
        draws = shifted(self.fit, self.aligned.space, np.add(*self.outcomes), self.noise * errors)
        return self._readout.in_units(draws)

    def log_scores(self) -> np.ndarray:
        """Return each one's log density in the user's units, with a normal in place of reality's draws."""
        aligned, bend = self.aligned, bend_at(self.fit, self.aligned.space, 3)
        reality, values, log_slope = (
            np.add(*self.outcomes) / aligned.space.scale,
            aligned.standardised,
            np.zeros(1),
        )
        if bend:
            rate, stretch = (np.median(own, axis=(0, 1)) for own in bend[1:])
            bend = bend._replace(rate=rate, stretch=stretch)
            reality, values, log_slope = bend(reality), bend(values), np.log(bend.slope(values))
        gap, variance = values - reality.mean(axis=(0, 1)), reality.var(axis=(0, 1))
        noise = (self.noise**2).mean(axis=(0, 1))
        if self.nu:
            scores = student.log_density(gap, variance, noise, self.nu)
        else:
            scores = normal_log_density(gap / (variance + noise), 1 / (variance + noise))
        return scores + log_slope - np.log(aligned.error_scale)


def check_held_out(fit: Fit, observations: Observations) -> tuple[xr.Dataset, list[Finding]]:
    """Return a row for each new observation with the totals, and a finding if too few are covered."""
    count = len(aligned_with(fit, observations).values) + len(fit.calibration.aligned.values)
    step = math.ceil(math.prod(fit.shape) / np.clip(_MOST_NUMBERS // count, *_DRAWS))
    thinned = replace(fit, posterior=fit.posterior.isel(draw=slice(0, None, step)))
    held_out = HeldOut(thinned, observations, np.random.default_rng(0))
    values = held_out.aligned.values
    draws = held_out.measured().reshape(-1, len(values))
    lower, median, upper = np.quantile(draws, [(1 - _PROBABILITY) / 2, 0.5, (1 + _PROBABILITY) / 2], axis=0)
    covered, scores = (lower <= values) & (values <= upper), held_out.log_scores()
    columns = {
        "observed": values.copy(),
        "predicted": median,
        "lower": lower,
        "upper": upper,
        "covered": covered,
        "error": values - median,
        "residual": special.ndtri(((draws < values).sum(axis=0) + 0.5) / (len(draws) + 1)),
        "log_density": scores,
    }
    totals = {
        "coverage": covered.mean(),
        "rms_error": np.sqrt(np.mean((values - median) ** 2)),
        "log_score": scores.mean(),
    }
    variables = {key: ("output", own) for key, own in columns.items()} | totals
    coords = observation_coords(fit, held_out.aligned)
    table = xr.Dataset(
        variables, {f"{key}_" if key in variables else key: own for key, own in coords.items()}
    )
    in_units = ["observed", "predicted", "lower", "upper", "error", "rms_error"]
    table = fit.units.on(table, held_out.aligned.index, in_units)
    # Correlated errors miss together, so the model's own joint draws say how low the coverage may fall by chance.
    by_chance = (((lower <= draws) & (draws <= upper)).mean(axis=1) <= covered.mean()).mean()
    if covered.mean() >= _LOW_COVERAGE or by_chance >= _LEVEL:
        return table, []
    message = (
        f"{_PROBABILITY:.0%} intervals cover only {covered.mean():.0%} of {counted(len(values), 'new observation')}. "
        "The simulator's bias or the errors differ there from what the calibration saw. Calibrate on these "
        "observations too, and do not trust predictions so far from the data."
    )
    return table, [Finding("held_out", message, tuple(held_out.aligned.kept[~covered].tolist()))]
