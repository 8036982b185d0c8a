"""What a result carries besides its draws, and reading it back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pymc as pm
import xarray as xr

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.input_prior import InputPrior, whole_inputs
from pymc_calib.data.messages import listed
from pymc_calib.data.regions import runs_region
from pymc_calib.data.units import Units
from pymc_calib.forward.draws import Draws
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.forward.model import ForwardModel
from pymc_calib.forward.recipes import restore
from pymc_calib.models.direct.fresh import remembered_simulator
from pymc_calib.models.direct.outputs import SimulatedDraws
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.parameters import batches_of, prior_of
from pymc_calib.models.region import announced
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.linked import Reading
from pymc_calib.storage.formats import check_stamp, stamp
from pymc_calib.storage.records import Record, pack, unpack

_RECORD = "calib_record"
# Beside the record, not in it: where no observation lies between grid points, it leaves a checkpoint's model as it is.
SMOOTH_FLAG = "calib_smooth"
# Before the name of a stochastic simulator's likelihood. Such a record is no part of a checkpoint's model either.
TERM_RECORD = "calib_record_of_"
NOTES = "calib_notes"  # Nor is this one, which has the units.
EARLIER = "calib_earlier"  # Names the models within a model that hold what is an earlier result's alone.
_WORDS_PER_ROW = 256


def attach_record(
    record: Record, *, version: int, name: str = _RECORD, simulator: AnySimulator | None = None
) -> None:
    """Store a record in the enclosing model's data, which every sampler copies into its result.

    PyMC keeps only numbers there, and turns integers into 32-bit ones. So the bytes, after their count, are
    held as such words: in rows, since each dimension gets a coordinate as long as itself.

    ``version`` is the oldest format that can hold the record. A checkpoint holds a hash of these words, so a
    newer stamp on the same content would keep it from resuming. The ``simulator`` is not stored, but only noted for
    ``remember_simulators``.
    """
    packed = pack(stamp("result", version) | record)
    data = len(packed).to_bytes(8, "little") + packed
    padding = bytes(-len(data) % (4 * _WORDS_PER_ROW))
    words = np.frombuffer(data + padding, "<i4").reshape(-1, _WORDS_PER_ROW)
    pm.Data(name, words).tag.simulator = simulator


def detach_record(words: np.ndarray) -> Record:
    data = words.astype("<i4").tobytes()
    record = unpack(data[8 : 8 + int.from_bytes(data[:8], "little")])
    check_stamp(record, "result", "This result")
    return record


@dataclass(frozen=True, eq=False)
class Fit:
    """An emulator or a calibration with its draws, which lead every array as (chain, draw).

    Each source is a variable's name in ``posterior``, or fixed values. ``observed`` is None for an emulator.
    ``forward`` gives the spaces and the basis, and :attr:`draws` the predictions. ``calling`` is empty unless the
    simulator itself was called. ``batches`` are earlier experiments with parameters of their own, and ``origins`` say
    how to rebuild the priors.
    """

    forward: ForwardModel
    observed: ObservationModel | None
    posterior: xr.Dataset
    hyper_sources: Record
    parameter_sources: Record
    prior_draws: Record
    region: Record = field(default_factory=dict)
    calling: Record = field(default_factory=dict)
    units: Units = field(default_factory=Units)
    batches: Sequence[Record] = ()
    origins: Record = field(default_factory=dict)

    @classmethod
    def of(cls, forward: ForwardModel, units: Units) -> "Fit":
        """Return an emulator at its own hyperparameters."""
        posterior = xr.Dataset(coords={"chain": [0], "draw": [0]})
        return cls(forward, None, posterior, {"table": forward.hyper[None]}, {}, {}, units=units)

    @property
    def shape(self) -> tuple[int, int]:
        return self.posterior.sizes["chain"], self.posterior.sizes["draw"]

    @property
    def has_one_hyper(self) -> bool:
        return len(self.hyper_sources.get("table", ())) == 1

    def values(self, source: Any) -> np.ndarray:
        if not isinstance(source, str):
            return np.broadcast_to(source, (*self.shape, *np.shape(source)))
        if source not in self.posterior:
            raise ValueError(
                f"The posterior lacks {source!r}. Sample again without leaving it out of var_names."
            )
        return self.posterior[source].transpose("chain", "draw", ...).to_numpy()

    def _beta(self, owner: str) -> np.ndarray:
        if f"{owner}log_beta" in self.hyper_sources:
            return np.exp(self.values(self.hyper_sources[f"{owner}log_beta"]))
        return np.abs(4 * np.log(self.values(self.hyper_sources[f"{owner}rho"])))

    @cached_property
    def draws(self) -> Draws:
        """The forward model at each draw's hyperparameters, chain after chain; only once if they are fixed."""
        sources = self.hyper_sources
        if self.has_one_hyper:
            return Draws(self.forward, sources["table"])
        if "table" in sources:
            return Draws(self.forward, sources["table"][self.values(sources["emulator_draw"]).ravel()])
        weight, nugget, residual = (
            self.values(sources[f"{name}_precision"]) for name in ("weight", "nugget", "residual")
        )
        precisions = np.stack(np.broadcast_arrays(weight, nugget, residual[..., None]), axis=-1)
        table = np.concatenate([self._beta(""), 1 / precisions], axis=-1)
        return Draws(self.forward, table.reshape(-1, *table.shape[2:]))

    @cached_property
    def simulated(self) -> SimulatedDraws | None:
        """The simulator's own outputs for each draw; None for an emulator."""
        if not self.calling or not isinstance(self.forward, ExactSimulator):
            return None
        stored = self.values(name) if (name := self.calling["outputs"]) in self.posterior else None
        return SimulatedDraws(self.forward, self.calibration, self.shape, self.parameters, stored)

    @property
    def calibration(self) -> ObservationModel:
        """The observation model, or an error if there is none."""
        if self.observed is None:
            raise ValueError(
                "This is the result of an emulator_model, which has no observations, but that of a "
                "calibration_model is needed. Emulator, validate and sensitivity take either."
            )
        return self.observed

    @property
    def sampled_names(self) -> list[str]:
        """The parameters that were not fixed."""
        return [name for name, source in self.parameter_sources.items() if isinstance(source, str)]

    @property
    def runs(self) -> Ensemble | None:
        """The runs that the forward model was fitted to, if it has any."""
        try:
            return self.forward.all_runs
        except NotImplementedError:
            return None

    @cached_property
    def _quiet_prior(self) -> InputPrior:
        prior = prior_of(self.forward.inputs, self.parameter_sources, self.prior_draws, self.region)
        if (runs := self.runs) is None:
            return prior
        constraint = prior.constraint if self.observed else runs_region(runs._tried_values, runs.inputs)
        whole = [*prior.whole, *whole_inputs(runs._tried_values, runs.inputs)]
        return replace(prior, constraint=constraint, whole=whole)

    @cached_property
    def input_prior(self) -> InputPrior:
        """The calibration's prior, with uniform controls. An emulator's is uniform where its runs lie."""
        prior = self._quiet_prior
        return prior if self.observed else replace(prior, constraint=announced(prior.constraint))

    @cached_property
    def design_prior(self) -> InputPrior:
        """Where to run next. For an emulator, that includes a stretch of an input's bounds that has no runs yet."""
        prior = self._quiet_prior
        joint = Constraint([own.conditions[0] for own in prior.constraint if len(own.names) > 1])
        return prior if self.observed else replace(prior, constraint=announced(joint))

    @property
    def emulated_sources(self) -> Record:
        """The parameters as the likelihood saw them, before any was spread over a region in which runs fail."""
        return self.parameter_sources | self.region.get("emulated", {})

    @property
    def n_own_experiments(self) -> int:
        """How many of the experiments, the leading ones, :attr:`parameters` are those of."""
        return self.calibration.n_experiments - sum(own["count"] for own in self.batches)

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """Each input that is not a control, (chain, draw, 1 or experiments), in its units or as a category's code."""
        return {
            name: self.values(self.parameter_sources[name]).reshape(*self.shape, -1)
            for name in self.calibration.parameter_names
        }

    @cached_property
    def unit_points(self) -> np.ndarray:
        """Each experiment's inputs as the likelihood saw them, in the unit cube, (chain, draw, experiments, inputs)."""
        inputs, aligned = self.forward.inputs, self.calibration.aligned
        points = np.empty((*self.shape, self.calibration.n_experiments, len(inputs.names)))
        points[..., [inputs.find(name) for name in aligned.control_names]] = aligned.unit_controls
        record = {"parameters": self.emulated_sources, "batches": self.batches}
        for rows, sources in batches_of(record, self.calibration.n_experiments):
            for name, source in sources.items():
                values = self.values(source).reshape(*self.shape, -1)
                unit = inputs.values_to_unit(values.reshape(-1, 1), [name])
                points[..., rows, inputs.find(name)] = unit.reshape(values.shape)
        return points

    @cached_property
    def discrepancy(self) -> np.ndarray:
        """β for each control, then the variance, (chain, draw, controls + 1); zeros without a discrepancy."""
        values = np.zeros((*self.shape, len(self.calibration.aligned.control_names) + 1))
        if self.calibration.discrepancy is not None:
            values[..., -1] = 1 / self.values(self.hyper_sources["discrepancy_precision"])
            if values.shape[-1] > 1:
                values[..., :-1] = self._beta("discrepancy_")
        return values

    @property
    def noise_precision(self) -> np.ndarray:
        """λ_y, the multiplier on each noise group's precision, (chain, draw, groups)."""
        return self.values(self.hyper_sources["noise_precision"])

    @cached_property
    def error_shape(self) -> np.ndarray:
        """The hyperparameters of the growth and the process, (chain, draw, any)."""
        observed, sources = self.calibration, self.hyper_sources
        if not observed.terms.size:
            return np.empty((*self.shape, 0))
        values = {
            name: self.values(sources[name]).reshape(*self.shape, -1)
            for name in observed.terms.priors
            if name in sources
        }
        if observed.form.process and observed.aligned.control_names:
            values["discrepancy_beta"] = self._beta("discrepancy_")
        return observed.terms.shape(values)

    def error_variances(self, at: ObservationModel | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the typical standardised variance of each observation's noise, and of the process there.

        The process's can be had ``at`` other observations. Errors that grow are sized at the observed values.
        """
        observed, shape = self.calibration, np.median(self.error_shape, axis=(0, 1))[None]
        data, where = observed.measurements, (at or observed).aligned
        noise = data.variances / np.median(self.noise_precision, axis=(0, 1))[data.group]
        process = observed.terms.process(shape)
        bias = np.full(len(where.values), process.variance.item() if process else 0.0)
        for variance, aligned in ((noise, observed.aligned), (bias, where)):
            if bend := observed.terms.bend(shape, aligned.space):
                variance /= bend.slope(aligned.standardised)[0] ** 2
        return noise, bias


class FittedEmulator(Protocol):
    """An ``Emulator``, which lies in a layer above this one."""

    _fit: Fit


def read_fit(result: Any, name: str | None = None, simulator: AnySimulator | None = None) -> Fit:
    """Return the fit in a DataTree, or the one that an ``Emulator`` holds. A ``simulator`` is tested, then used."""
    fit = _stored_fit(result, name)
    if simulator is not None:
        if (draws := fit.simulated) is None:
            raise ValueError(
                "This result has an emulator, which stands in for the simulator. Leave simulator= out."
            )
        draws.forward.function = draws.link(simulator, Reading.from_record(fit.calling["reading"]))
    return fit


def _stored_fit(result: Any, name: str | None) -> Fit:
    if isinstance(held := getattr(result, "__dict__", {}).get("_fit", result), Fit):
        return held
    if not isinstance(result, xr.DataTree):
        raise TypeError(
            f"Expected the DataTree that sampling returns, not a {type(result).__name__}. Sample the model first, "
            "or open a saved result with xarray.open_datatree(path)."
        )
    key = _stored_key(result, name)
    record = detach_record(words := result["constant_data"][key].to_numpy())
    if "posterior" not in result.children or not result["posterior"].sizes.get("draw"):
        raise ValueError("This result has no posterior draws. Sample the model first.")
    posterior = result["posterior"].to_dataset()
    posterior = posterior.expand_dims("chain") if "chain" not in posterior.dims else posterior
    forward = restore(record["emulation"])
    forward.interpolates_smoothly = key.removesuffix(_RECORD) + SMOOTH_FLAG in result["constant_data"]
    with warnings.catch_warnings(action="ignore"):  # They were given when the model was built.
        observed = record["comparison"] and ObservationModel.from_record(record["comparison"], forward)
    hyper, parameters = (_with_held(record[own], result) for own in ("hyperparameters", "parameters"))
    sources = hyper, parameters, record["prior_draws"]
    stored = result["constant_data"].get(key.removesuffix(_RECORD) + NOTES)
    notes = {} if stored is None else detach_record(stored.to_numpy())
    batches = [
        own | {"parameters": _with_held(own["parameters"], result)} for own in record.get("batches", ())
    ]
    described = Units(**notes.get("units", {})), batches, notes.get("origins", {})
    fit = Fit(
        forward,
        observed,
        posterior,
        *sources,
        record.get("region", {}),
        record.get("simulator", {}),
        *described,
    )
    if (simulator := remembered_simulator(words)) is not None and (draws := fit.simulated):
        draws.forward.function = draws.link_when_needed(
            simulator, Reading.from_record(fit.calling["reading"])
        )
    return fit


def _with_held(sources: Record, result: xr.DataTree) -> Record:
    """Put in the values of variables that ``pm.do`` or ``pm.observe`` has held."""
    groups = [result[own] for own in ("constant_data", "observed_data") if own in result.children]
    held = {
        name: own
        for group in groups
        for name, own in group.data_vars.items()
        if name not in result["posterior"]
    }
    return {
        key: held[own].to_numpy() if isinstance(own, str) and own in held else own
        for key, own in sources.items()
    }


def stored_names(result: xr.DataTree, *, inherited: bool = False) -> dict[str, str]:
    """Return the variable that holds each ensemble's record, by the ensemble's name; empty text if it has none.

    Those that were ``inherited`` from an earlier result are left out, unless they are asked for.
    """
    keys = map(str, result["constant_data"].data_vars) if "constant_data" in result.children else ()
    found = {key.rpartition("::")[0]: key for key in keys if key.rpartition("::")[2] == _RECORD}
    return {name: key for name, key in found.items() if inherited or EARLIER not in name}


def _stored_key(result: xr.DataTree, name: str | None) -> str:
    found = stored_names(result, inherited=EARLIER in (name or ""))
    if not found:
        raise ValueError(
            "This is not the result of a calibration_model or an emulator_model, or it has lost its "
            "constant_data group. Pass the whole DataTree that sampling returned. For a model that you wrote "
            "yourself, use ArviZ and pm.sample_posterior_predictive."
        )
    if name is None:
        matches = [""] if "" in found else list(found)
    else:
        matches = [name] if name in found else [own for own in found if own.endswith(f"::{name}")]
    if len(matches) != 1:
        problem = "This result holds several ensembles" if name is None else f"Unknown name: {name!r}"
        raise ValueError(f"{problem}. Set name= to one of {listed(own or None for own in found)}.")
    return found[matches[0]]
