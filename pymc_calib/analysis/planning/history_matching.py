"""Ruling out the inputs that cannot have produced the observations (Vernon, Goldstein and Bower, 2010)."""

from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.analysis.labelling import (
    apart_from,
    category_labels,
    unit_points,
)
from pymc_calib.analysis.planning.rare_sets import below_cutoff
from pymc_calib.data.aliases import Table, Values
from pymc_calib.data.alignment import align
from pymc_calib.data.input_prior import points_within
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.observations import Observations
from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import at_entries
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.simulators.batches import AnySimulator

# Time grows with the draws, and the search takes many thousands of points.
_HYPER_DRAWS = 4
# Three sds hold at least 95% of any distribution with one mode (Pukelsheim, 1994).
_USUAL_CUTOFF, _RISK = 3.0, 0.05
_NUMBERS_PER_CHUNK = 1_000_000


def history_match(
    idata: xr.DataTree | Emulator,
    observations: Observations | None = None,
    *,
    cutoff: float | None = None,
    discrepancy_sd: Values | None = None,
    inputs: Table | None = None,
    n_points: int = 4096,
    draws: int = 500,
    simulator: AnySimulator | None = None,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> xr.Dataset:
    """Find the inputs that the observations do not rule out.

    The implausibility of a point is the largest, over the observations, of ``|observed - emulated| / sd``, where the
    variance is that of the emulator, the stated error and the discrepancy. The errors' correlations play no part.
    The search keeps to a calibration's priors, fixed parameters and constraint, the runs' region and whole numbers.

    Parameters
    ----------
    idata : DataTree or Emulator
        The result of an emulator or calibration model.
    observations
        By default the calibration's own. If those have no stated errors, the noise that it learnt is used.
    cutoff
        The implausibility above which a point is ruled out. By default 3; and from 19 observations on, as much
        more as keeps the risk of ruling out the true inputs under 5% (3.5 for 100, and 4.1 for 1,000).
    discrepancy_sd : float, array, Series or dict, optional
        How far the simulator may be from reality, in the outputs' units: a number, or one for each observation,
        or values labelled by output or by series.
        By default the size that a calibration learnt for its discrepancy, and otherwise 0.
    inputs : DataFrame, dict or array, optional
        The points whose implausibility to return, with a value for each input that is neither a control nor
        fixed. By default, those of the first search.
    n_points
        The number of evenly spread points in the first search. If few of them are left, the search closes in on
        the rest in steps, so the share may be far below ``1 / n_points``.
    draws
        The number of draws from what is left.
    simulator
        As in :func:`predict`. Each point then takes a call for each experiment, and a failed one is ruled out.
    random_seed
        Fixes the points and the draws.
    name
        Which ensemble, if the model had several.

    Returns
    -------
    xarray.Dataset
        ``share`` is the part of the prior that is not ruled out, and ``cutoff`` the one used. ``points`` (point,
        input) have ``implausibility`` (point,). ``not_ruled_out`` (draw, input) are prior draws from what is left,
        with no rows if nothing is. ``share_ruled_out`` (output,) is the part that each observation rules out alone.

        Inputs are in your units, with coordinates ``lower``, ``upper`` and ``log`` (input,). The arrays hold a
        category's code, and the coordinate ``category`` (input, code) its label. Each input is also a coordinate
        along ``draw``. A parameter that differs by experiment counts once for each, as ``name[experiment]``.

    Raises
    ------
    TypeError
        If ``idata`` is neither a result nor an :class:`Emulator`.
    ValueError
        If there are no observations, they have no errors and there is no ``discrepancy_sd``, or no input is free.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> match = pmc.history_match(emulator, observations, draws=50, random_seed=0)
    >>> match["not_ruled_out"].mean("draw").values.round(1)
    array([0.4, 0.5])
    """
    fit, rng = read_fit(idata, name, simulator), np.random.default_rng(random_seed)
    n_points, draws = checked_count("n_points", n_points, least=64), checked_count("draws", draws)
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 < cutoff < np.inf):
        raise ValueError(f"cutoff is {cutoff!r}, but must be a positive number, such as 3.")
    observed = _observation_model(fit, observations)
    unknowns = _Unknowns(fit, observed)
    chosen = None if inputs is None else unknowns.read(inputs)
    n_observed = len(observed.aligned.values)
    cutoff = float(cutoff or max(_USUAL_CUTOFF, -ndtri(_RISK / 2 / n_observed)))
    with one_blas_thread():
        measure = _Implausibility(fit, observed, unknowns, discrepancy_sd, cutoff)
        cube = points_within(unknowns.violation, n_points, len(unknowns.labels), rng)
        scores, ruled_out = measure(unknowns.coded(cube))

        def score(points: np.ndarray) -> np.ndarray:
            return np.where(unknowns.violation(points) == 0, measure(unknowns.coded(points))[0], np.inf)

        share, left, lowest = below_cutoff(score, cutoff, cube, scores, draws, rng)
        chosen, scores = (unknowns.coded(cube), scores) if chosen is None else (chosen, measure(chosen)[0])
    if share == 0:
        warn(
            f"Every input is ruled out: the lowest implausibility found is {lowest:.3g}, and the cutoff {cutoff:.3g}. "
            "See share_ruled_out for the observations at fault. Check their units and errors, widen the bounds, or "
            "allow for the simulator's own error with discrepancy_sd."
        )
    left = unknowns.coded(left)
    variables = {
        "share": share,
        "cutoff": cutoff,
        "points": (("point", "input"), unknowns.values(chosen)),
        "implausibility": ("point", scores),
        "not_ruled_out": (("draw", "input"), unknowns.values(left)),
        "share_ruled_out": ("output", ruled_out),
    }
    coords, aligned = unknowns.coords(), observed.aligned
    coords["experiment"] = ("output", np.array(aligned.experiment_labels)[aligned.experiment])
    along_outputs = {key: ("output", values) for key, values in aligned.index.coords().items()}
    for own in (along_outputs, unknowns.along_draws(left)):
        coords |= apart_from(own, [*variables, *coords, "point", "output", "code"])
    return fit.units.on(xr.Dataset(variables, coords))


def _observation_model(fit: Fit, observations: Observations | None) -> ObservationModel:
    if observations is not None:
        discrepancy = fit.observed.discrepancy if fit.observed else None
        aligned = align(observations, fit.forward.inputs, fit.forward.outputs)
        return ObservationModel(fit.forward, observations, aligned, discrepancy, True)
    if fit.observed is None:
        raise ValueError(
            "An emulator has no observations of its own. Pass them: history_match(idata, observations)."
        )
    return fit.observed


class _Unknowns:
    """The columns of the space that is searched, and where each goes among the experiments' inputs."""

    def __init__(self, fit: Fit, observed: ObservationModel) -> None:
        space, aligned = fit.forward.inputs, observed.aligned
        self._prior = fit.input_prior
        self._space, self._n_categories = space, fit.forward.features.n_categories
        self._known = np.zeros((observed.n_experiments, len(space.names)))
        self._known[:, [space.find(name) for name in aligned.control_names]] = aligned.unit_controls
        self._column = np.full(self._known.shape, -1)
        self.labels: list[str] = []
        self._names: list[str] = []
        for name in observed.parameter_names:
            source, position = fit.parameter_sources.get(name, ""), space.find(name)
            varies = name in fit.parameter_sources and fit.parameters[name].shape[-1] > 1
            if not isinstance(source, str) and (observed is fit.observed or not varies):
                self._known[:, position] = space.values_to_unit(np.reshape(source, (-1, 1)), [name])[:, 0]
                continue
            labels = [f"{name}[{label}]" for label in aligned.experiment_labels] if varies else [name]
            self._column[:, position] = len(self.labels) + np.arange(len(labels))
            self.labels += labels
            self._names += [name] * len(labels)
        if not self.labels:
            raise ValueError("Every input is a control or is fixed, so there is nothing to rule out.")
        self._positions = [space.find(name) for name in self._names]

    def coded(self, cube: np.ndarray) -> np.ndarray:
        return self._prior.from_cube(cube, self._names)

    def violation(self, cube: np.ndarray) -> np.ndarray:
        if not (constraint := self._prior.constraint.on(self._names)):
            return np.zeros(len(cube))
        return constraint.violation(self.by_experiment(self.coded(cube)), self._space).sum(axis=1)

    def read(self, inputs: Any) -> np.ndarray:
        names = list(dict.fromkeys(self._names))
        return unit_points(self._space, inputs, names)[:, [names.index(name) for name in self._names]]

    def by_experiment(self, unit: np.ndarray) -> np.ndarray:
        """Return all the inputs, (points, experiments, inputs)."""
        return np.where(self._column < 0, self._known, unit[:, self._column])

    def along_draws(self, unit: np.ndarray) -> dict[str, tuple[str, np.ndarray]]:
        return {
            label: ("draw", np.array(self._space.from_values(column[:, None], [name])[name].tolist()))
            for label, name, column in zip(self.labels, self._names, self.values(unit).T, strict=True)
        }

    def values(self, unit: np.ndarray) -> np.ndarray:
        """Return the points in the user's units, with codes for the categories."""
        return np.hstack(
            [self._prior.values(column, [name]) for name, column in zip(self._names, unit.T, strict=True)]
        )

    def coords(self) -> dict[str, Any]:
        limits = {
            key: ("input", getattr(self._space, key)[self._positions]) for key in ("lower", "upper", "log")
        }
        labels = category_labels(self._space, self._names, max(1, *self._n_categories[self._positions]))
        return {"input": self.labels, **limits, "category": (("input", "code"), labels)}


class _Implausibility:
    def __init__(
        self, fit: Fit, observed: ObservationModel, unknowns: _Unknowns, discrepancy_sd: Any, cutoff: float
    ) -> None:
        self._draws, self._observed = fit.draws.thinned(_HYPER_DRAWS), observed
        self._unknowns, self._cutoff = unknowns, cutoff
        shapes = observed.measurements.basis[:, fit.forward.n_latents :]
        if discrepancy_sd is not None:
            bias = _standardised(discrepancy_sd, observed) ** 2
        else:
            bias = np.vecdot(shapes, shapes) * (np.median(fit.discrepancy[..., -1]) if shapes.size else 0.0)
            bias += fit.error_variances(observed)[1] if fit.observed else 0.0
        noise = _noise_variance(fit, observed, may_lack=discrepancy_sd is not None)
        self._variance = noise + bias + observed.readout.discarded_variance / observed.aligned.space.scale**2

    def __call__(self, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's implausibility, and the share of the points that each observation rules out."""
        aligned, outputs = self._observed.aligned, self._observed.readout
        worst, counts = np.zeros(len(unit)), np.zeros(len(aligned.values))
        for experiment, own in enumerate(self._unknowns.by_experiment(unit).swapaxes(0, 1)):
            marginals = self._draws.marginals(self._draws.forward.features(own))
            entries = np.flatnonzero(aligned.experiment == experiment)
            n_chunks = min(len(entries) * len(unit) // _NUMBERS_PER_CHUNK + 1, len(entries))
            for chunk in np.array_split(entries, n_chunks):
                (mean, variance), scale = outputs.deviations(marginals, chunk), aligned.space.scale[chunk]
                sd = np.sqrt(variance / scale**2 + (self._variance[chunk] + 1e-24))
                distance = np.abs(mean / scale - aligned.standardised[chunk]) / sd
                distance[np.isnan(distance)] = np.inf
                worst, counts[chunk] = (
                    np.maximum(worst, distance.max(axis=1)),
                    (distance > self._cutoff).sum(axis=0),
                )
        return worst, counts / len(unit)


def _noise_variance(fit: Fit, observed: ObservationModel, *, may_lack: bool) -> np.ndarray | float:
    if observed.has_stated_errors:
        return observed.measurements.variances
    if observed is fit.observed:
        return fit.error_variances()[0]
    if not may_lack:
        raise ValueError(
            "These observations have no errors. Give Observations(..., sd=), or a discrepancy_sd."
        )
    return 0.0


def _standardised(sd: Any, observed: ObservationModel) -> np.ndarray:
    aligned = observed.aligned
    space, observations = observed.forward.outputs, observed.observations
    rows = observations.row_labels
    rows = None if rows is None else rows[np.isin(observations.kept, aligned.kept)]
    values, count = at_entries(sd, aligned.index, space, "discrepancy_sd", rows=rows), len(aligned.values)
    if values.shape not in ((), (1,), (count,)):
        raise ValueError(
            f"discrepancy_sd has shape {values.shape}. Give one number, or one for each of the {count} observations "
            "that are not missing."
        )
    if (wrong := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(
            f"discrepancy_sd must be finite and not negative, but holds {listed(values[wrong])}."
        )
    return values / aligned.space.scale / aligned.space.stretch(aligned.values)
