"""The observations, given a forward model: Kennedy and O'Hagan's (2001) y = η(x, θ) + δ(x) + e.

On the bases of Higdon, Gattiker, Williams and Rightley (2008), an experiment at the controls x has

    y = offset + B(x, θ) u(x, θ) + E ξ + D v(x) + e,    e ~ N(0, Σ_y / λ_y)

Each weight v is an independent Gaussian process over the controls. The latents u, ξ and v are integrated out.

Those are *plain* errors, which are projected once. A process, errors that grow with the output and Student's errors
change with their hyperparameters, and are left to ``gp/correlated.py``.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Self, overload

import numpy as np

from pymc_calib.data.alignment import AlignedObservations, align
from pymc_calib.data.observations import Observations
from pymc_calib.forward.model import ForwardModel, Gaussian, features_of
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.correlated import Comparison, CorrelatedErrors, Prediction
from pymc_calib.gp.kernel import Features, Kernel, make_kernel
from pymc_calib.gp.observed import observed_logp
from pymc_calib.gp.process import Places
from pymc_calib.gp.projection import Measurements, Projection
from pymc_calib.models.discrepancy import DiscrepancyBasis
from pymc_calib.models.error_form import ErrorForm, ErrorTerms, grouped_by_series
from pymc_calib.storage.records import Record


@dataclass(frozen=True, eq=False)
class ObservationModel:
    """``aligned`` holds the observations on the simulator's grid and in its scaling.

    Many experiments are *condensed* with ``condensed_rank`` inducing entries. Otherwise that is 0.
    """

    forward: ForwardModel
    observations: Observations
    aligned: AlignedObservations
    discrepancy: DiscrepancyBasis | None
    with_discarded: bool
    form: ErrorForm = field(default_factory=ErrorForm)
    condensed_rank: int = 0

    def __post_init__(self) -> None:
        aligned = self.aligned.centred_on(self.readout.space)
        object.__setattr__(self, "aligned", grouped_by_series(aligned) if self.form.by_series else aligned)

    def with_form(self, form: ErrorForm) -> Self:
        """Return the same model with or without a process and growth."""
        new = copy(self)
        vars(new).update(form=form)
        for stale in ("terms", "errors"):
            vars(new).pop(stale, None)
        return new

    @property
    def is_plain(self) -> bool:
        return not (self.form.process or self.form.growth or self.observations.nu)

    @property
    def is_normal(self) -> bool:
        """Whether the observations are normal, with a covariance that does not depend on their mean."""
        return not (self.form.growth or self.observations.nu)

    @property
    def n_latents(self) -> int:
        """The forward model's and the discrepancy's shapes'."""
        return self.measurements.basis.shape[1]

    @property
    def n_rows(self) -> int:
        """What is left of the observations once each experiment is projected on its latents."""
        n_shapes = 0 if self.discrepancy is None else self.discrepancy.n_shapes
        return int(np.minimum(np.bincount(self.aligned.experiment), self.forward.n_latents + n_shapes).sum())

    @property
    def n_groups(self) -> int:
        return len(self.aligned.noise_group_labels)

    @property
    def numbers_per_set(self) -> int:
        """About how many numbers are held at once for one set."""
        return (self.projection if self.is_plain else self.errors).numbers_per_set

    @property
    def seconds(self) -> float:
        """Estimate the time of :meth:`logp` for one set, from sizes alone."""
        if not self.is_plain:
            return self.errors.seconds
        rows = len(self.projection.first_experiment)
        return 1e-11 * rows**3 + 1e-9 * rows**2 * (5 + self.n_latents) + 1e-8 * self.projection.table_size

    @property
    def noise_units(self) -> np.ndarray:
        """The size of a typical error of each noise group at λ_y = 1, in the user's units."""
        sizes = np.sqrt(self.measurements.variances) * self.aligned.error_scale
        return np.array([np.median(sizes[self.aligned.noise_group == own]) for own in range(self.n_groups)])

    @property
    def has_stated_errors(self) -> bool:
        return self.aligned.sd is not None or self.aligned.cov is not None

    @property
    def n_experiments(self) -> int:
        return len(self.aligned.experiment_labels)

    @property
    def parameter_names(self) -> list[str]:
        """The inputs that are not controls, in the design's order."""
        return [name for name in self.forward.inputs.names if name not in self.aligned.control_names]

    @cached_property
    def readout(self) -> Readout:
        return Readout(self.forward, self.aligned.index, near=self.aligned.values)

    @cached_property
    def measurements(self) -> Measurements:
        """The observations, with B and D side by side as their basis."""
        aligned, forward, read = self.aligned, self.forward, self.readout.standardised
        bias = [] if self.discrepancy is None else [self.discrepancy.at(aligned.index)]
        errors = aligned.cov if aligned.sd is None else aligned.sd
        discarded = np.hstack([read(forward.discarded), self.readout.standardised_errors])
        return Measurements(
            values=aligned.standardised,
            basis=np.hstack([read(forward.basis), *bias]),
            discarded=discarded if self.with_discarded else discarded[:, :0],
            errors=np.ones(len(aligned.values)) if errors is None else errors,
            experiment=aligned.experiment,
            group=aligned.noise_group,
        )

    @cached_property
    def projection(self) -> Projection:
        return Projection(self.measurements)

    @cached_property
    def terms(self) -> ErrorTerms:
        return ErrorTerms(self.form, self.aligned, self.forward.outputs, self.control_features)

    @cached_property
    def errors(self) -> CorrelatedErrors:
        aligned, places = self.aligned, None
        if self.form.process:
            places = Places(self.terms.places(aligned.space, aligned.unit_controls[aligned.experiment]))
        return CorrelatedErrors(self.measurements, places, self.observations.nu)

    @cached_property
    def control_features(self) -> Features:
        return features_of(self.forward.inputs, self.aligned.control_names)

    @cached_property
    def controls(self) -> np.ndarray:
        """Each experiment's controls, as features."""
        return self.control_features(self.aligned.unit_controls)

    @cached_property
    def control_values(self) -> np.ndarray:
        """Each experiment's controls (experiments, controls) to the bit as given, with codes for categories."""
        if not (names := self.aligned.control_names):
            return self.aligned.unit_controls
        first = self.aligned.kept[np.unique(self.aligned.experiment, return_index=True)[1]]
        return self.forward.inputs.to_values(self.observations.controls.loc[first], names)

    @cached_property
    def bias_kernel(self) -> Kernel:
        return make_kernel(self.control_features)

    def bias_covariance(
        self, discrepancy: np.ndarray, controls: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return the covariance of each v among the experiments, or among other ``controls``; None if there is no v.

        ``discrepancy`` has, for each set, β for each control and then the variance.
        """
        if self.discrepancy is None:
            return None
        # Stretching the controls by each set's length scales lets one call serve all the sets.
        kernel, controls = self.bias_kernel, self.controls if controls is None else controls
        stretched = controls * np.sqrt(discrepancy[:, None, kernel.input_of_feature], order="C")
        return discrepancy[:, -1, None, None] * kernel.within(np.ones(kernel.n_inputs), 1.0, 0.0, stretched)

    def with_bias(self, gaussians: Sequence[Gaussian], bias: np.ndarray | None) -> Sequence[Gaussian]:
        """Put the v, whose :meth:`bias_covariance` is ``bias``, after the forward model's latents."""
        if bias is None:
            return gaussians
        joined, count, shape = [], self.forward.n_latents, (self.n_latents, *bias.shape)
        for own in gaussians:
            mean, covariance = np.zeros(shape[:-1]), np.empty(shape)
            mean[:count], covariance[:count], covariance[count:] = own.mean, own.covariance, bias
            joined.append(Gaussian(mean, covariance, *own[2:]))
        return joined

    @overload
    def offset(self, offset: np.ndarray) -> np.ndarray: ...
    @overload
    def offset(self, offset: None) -> None: ...
    def offset(self, offset: np.ndarray | None) -> np.ndarray | None:
        """Return a Gaussian's offset at the observations (sets, N), where a simulator's stored outputs lie already."""
        if offset is None or offset.ndim == 2:
            return offset
        return self.readout.paired(offset, self.aligned.experiment) / self.aligned.space.scale

    def basis(self, basis: np.ndarray) -> np.ndarray:
        """Return a Gaussian's own basis at the observations, with D beside it (sets, N, latents)."""
        whole, count = np.empty((len(basis), *self.measurements.basis.shape)), basis.shape[-1]
        read = self.readout.paired_columns(basis, self.aligned.experiment)
        np.divide(read, self.aligned.space.scale[:, None], out=whole[..., :count])
        whole[..., count:] = self.measurements.basis[:, count:]
        return whole

    def projection_on(self, basis: np.ndarray) -> Projection:
        """Return the projection for one set's :meth:`basis`."""
        return Projection(replace(self.measurements, basis=basis))

    def prediction(self, own: Gaussian) -> Prediction:
        """Return a Gaussian of all the latents at the observations. Any further experiments are left out."""
        count, experiment = self.n_experiments, self.aligned.experiment
        if own.basis is None and count == 1:
            basis = self.measurements.basis[None]
            mean = own.mean[..., 0].T @ basis[0].T
        else:
            basis = self.measurements.basis[None] if own.basis is None else self.basis(own.basis)
            mean = np.vecdot(np.moveaxis(own.mean, 0, -1)[:, experiment], basis)
        offset = self.offset(own.offset)
        return Prediction(
            mean if offset is None else mean + offset, basis, own.covariance[..., :count, :count]
        )

    def comparison(self, own: Gaussian, noise_precision: np.ndarray, error_shape: np.ndarray) -> Comparison:
        """Set the observations beside a Gaussian of all the latents, under errors that need not be plain."""
        return Comparison(
            self.errors, self.prediction(own), self.terms.settings(noise_precision, error_shape)
        )

    def log_terms(
        self, gaussians: Sequence[Gaussian], noise_precision: np.ndarray, error_shape: np.ndarray
    ) -> list[np.ndarray]:
        """Return, for each set, log(weight_k p(y | k)) under each of the Gaussians of all the latents."""
        if not self.is_plain:
            return [
                own.log_weight + self.comparison(own, noise_precision, error_shape).logp for own in gaussians
            ]
        projection, terms = self.projection, []
        for mean, covariance, log_weight, offset, basis in gaussians:
            if basis is None:
                reduced = projection.reduce(noise_precision, self.offset(offset))
            else:
                seen = self.offset(np.zeros(basis.shape[:-1]) if offset is None else offset)
                reduced = projection.reduce_on(noise_precision, seen, self.basis(basis))
            terms.append(log_weight + observed_logp(projection, reduced, mean, covariance))
        return terms

    def logp(
        self,
        gaussians: Sequence[Gaussian],
        bias: np.ndarray | None,
        noise_precision: np.ndarray,
        error_shape: np.ndarray,
    ) -> np.ndarray:
        """Return the observations' log density for each set, given the forward model's ``gaussians``."""
        return reduce(
            np.logaddexp, self.log_terms(self.with_bias(gaussians, bias), noise_precision, error_shape)
        )

    def check(self) -> None:
        """Refuse what the likelihood cannot express."""
        aligned = self.aligned
        if aligned.cov is not None and aligned.cov[aligned.noise_group[:, None] != aligned.noise_group].any():
            raise ValueError(
                "cov correlates entries of different noise groups, so their errors cannot be rescaled separately. "
                "Put correlated entries in one noise_group."
            )

    @property
    def format_version(self) -> int:
        """The oldest version of a result's format that can hold its record."""
        is_placed = self.discrepancy is not None and len(self.discrepancy.to_record()) > 2
        return (
            2 if is_placed or self.observations.nu or self.form != ErrorForm() or self.condensed_rank else 1
        )

    def to_record(self) -> Record:
        return {
            "observations": self.observations.to_record(),
            "discrepancy": self.discrepancy and self.discrepancy.to_record(),
            "with_discarded": self.with_discarded,
            **({} if self.form == ErrorForm() else {"errors": self.form.to_record()}),
            **({"condensed_rank": self.condensed_rank} if self.condensed_rank else {}),
        }

    @classmethod
    def from_record(cls, record: Record, forward: ForwardModel) -> Self:
        observations, bias = Observations.from_record(record["observations"]), record["discrepancy"]
        discrepancy = bias and DiscrepancyBasis.from_record(bias, forward.outputs.index)
        aligned = align(observations, forward.inputs, forward.outputs)
        form = ErrorForm.from_record(record["errors"]) if "errors" in record else ErrorForm()
        rank = record.get("condensed_rank", 0)
        return cls(forward, observations, aligned, discrepancy, record["with_discarded"], form, rank)
