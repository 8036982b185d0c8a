"""The density of observations whose errors cannot be projected once and for all.

    h(y) = h(η) + δ + e,    η = mean + B u + E ξ

The process δ, errors e with Student's tails, and a map h that evens out errors which grow with the output are each
optional. h(η) is replaced by its regression on η, which is exact where the latents vanish. That must not depend on y,
or the latents could explain the noise away.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from pymc_calib.gp import student
from pymc_calib.gp.conditioned import covariance_root
from pymc_calib.gp.factors import Dense, Diagonal, Factor, LowRank, as_rows, by_set
from pymc_calib.gp.leave_one_out import Residuals, normal_log_density
from pymc_calib.gp.process import MOST_DENSE, Places, Process
from pymc_calib.gp.process_loops import add_latents, latent_columns
from pymc_calib.gp.projection import Measurements

# The directions of E that keep their correlation in a large problem: for one experiment, and for all together.
_MOST_DIRECTIONS, _MOST_IN_ALL = 12, 32
# The weights of Student's errors settle in fewer passes, and the last step corrects what is left.
_PASSES = 3
# How far a correction may exceed its variational bound. Settled weights stay below it. Far from the posterior they
# have not settled, and the corrections would count one misfit many times.
_LARGEST_GAP = 1.0


class Bend(NamedTuple):
    """h(y) = stretch asinh(rate (y + origin)), under which an error's variance is a + b (y + origin)².

    This is the two-component error of Rocke and Lorenzato (1995), by transforming both sides.
    """

    origin: np.ndarray
    rate: np.ndarray
    stretch: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.stretch * np.arcsinh(self.rate * (values + self.origin))

    def inverse(self, bent: np.ndarray) -> np.ndarray:
        return np.sinh(bent / self.stretch) / self.rate - self.origin

    def slope(self, values: np.ndarray) -> np.ndarray:
        return self.stretch * self.rate / np.sqrt(1 + (self.rate * (values + self.origin)) ** 2)

    def regression(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return h's mean over a normal, its slope, and the variance about that line, by three Gauss-Hermite points."""
        reach = np.sqrt(3 * variance + (1e-5 / self.rate) ** 2)
        below, middle, above = self(mean - reach), self(mean), self(mean + reach)
        bulge = (above + below) / 2 - middle
        return middle + bulge / 3, (above - below) / (2 * reach), 2 / 9 * bulge**2


class Prediction(NamedTuple):
    """A Gaussian at the observations. h is regressed over ``spread``, which by default is its variance."""

    mean: np.ndarray  # (sets, N)
    basis: np.ndarray  # (sets or 1, N, latents)
    covariance: np.ndarray  # (latents, sets, experiments, experiments)
    spread: np.ndarray | None = None  # (sets, N)

    def variance(self, experiment: np.ndarray, latents: slice = slice(None)) -> np.ndarray:
        """Return what some of the latents add to each observation's variance (sets, N)."""
        own = self.covariance[latents].diagonal(axis1=2, axis2=3).transpose(1, 2, 0).clip(min=0)
        return np.vecdot(own[:, experiment] if own.shape[1] > 1 else own, self.basis[..., latents] ** 2)


class ErrorSettings(NamedTuple):
    """For each set: λ_y (sets, groups), and the process and h if there are any."""

    noise_precision: np.ndarray
    process: Process | None
    bend: Bend | None


@dataclass(frozen=True, eq=False)
class CorrelatedErrors:
    """What is the same for every set. Without a process there are no ``places``."""

    data: Measurements
    places: Places | None
    nu: float | None

    @cached_property
    def n_experiments(self) -> int:
        return int(self.data.experiment.max()) + 1

    @cached_property
    def membership(self) -> csr_array:
        """1 for each experiment (row) and each of its entries."""
        experiment = self.data.experiment
        return csr_array((np.ones(len(experiment)), (experiment, np.arange(len(experiment)))))

    @cached_property
    def _n_directions(self) -> int:
        return min(*self.data.discarded.shape, _MOST_DIRECTIONS, _MOST_IN_ALL // self.n_experiments)

    @cached_property
    def _n_columns(self) -> int:
        return self.n_experiments * (self.data.basis.shape[1] + self._n_directions)

    @cached_property
    def is_repeated(self) -> bool:
        """Whether so many entries share their places that the process is best kept as a few columns too."""
        if self.places is None or self.places.is_line or self.data.errors.ndim == 2:
            return False
        return 3 * (self.places.n_sites + self._n_columns) <= min(len(self.data.values), MOST_DENSE)

    @cached_property
    def is_dense(self) -> bool:
        """Whether the whole covariance is formed, rather than the latents kept apart as a few columns."""
        is_needed = self.data.errors.ndim == 2 or (self.places is not None and self.places.is_dense)
        return (is_needed and not self.is_repeated) or len(self.data.values) <= 2 * self._n_columns

    @cached_property
    def directions(self) -> np.ndarray:
        """Orthonormal directions of ξ (discarded, any) whose correlation is kept. The others add only variance."""
        discarded = self.data.discarded
        if self.is_dense or not discarded.size:
            return np.eye(discarded.shape[1])
        whitened = discarded / np.sqrt(self.data.variances)[:, None]
        return np.linalg.svd(whitened, full_matrices=False)[2][: self._n_directions].T

    @cached_property
    def kept(self) -> np.ndarray:
        """E along the :attr:`directions`."""
        return self.data.discarded @ self.directions

    @cached_property
    def root(self) -> np.ndarray:
        """The Cholesky factor of a stated covariance."""
        return np.linalg.cholesky(self.data.errors)

    @cached_property
    def discarded_variance(self) -> np.ndarray:
        return np.vecdot(self.data.discarded, self.data.discarded)

    @cached_property
    def left_over(self) -> np.ndarray:
        return ((self.data.discarded - self.kept @ self.directions.T) ** 2).sum(axis=1)

    @cached_property
    def discarded_covariance(self) -> np.ndarray:
        experiment = self.data.experiment
        return np.tril((experiment[:, None] == experiment) * (self.kept @ self.kept.T))

    @property
    def numbers_per_set(self) -> int:
        count = len(self.data.values)
        if self.is_dense:
            return count * (count + self.data.basis.shape[1])
        return count * (2 * self._n_columns + 4) + (self.places.numbers_per_set if self.places else 0)

    @property
    def seconds(self) -> float:
        """About the time of one set, from its sizes alone."""
        count, places = len(self.data.values), self.places
        if self.is_dense:
            seconds = count**2 * (2e-8 + 5e-10 * self.data.basis.shape[1] + 5e-11 * count)
        elif places and self.is_repeated:
            seconds = count * (2e-7 + 2.5e-8 * (self._n_columns + places.n_sites))
        else:
            own = 2e-7 if places is None else places.seconds_per_entry
            seconds = count * (own + self._n_columns * (1.5e-8 + 1e-10 * self._n_columns))
        return seconds if self.nu is None else 2 * _PASSES * seconds + 2e-6 * count

    def with_places(self, places: Places | None) -> Self:
        return replace(self, places=places)

    def averaged(self, weights: csr_array) -> "CorrelatedErrors":
        """Return the errors of some means of entries, each within one experiment, series and noise group."""
        data, first = self.data, weights.indices[weights.indptr[:-1]]
        errors = (
            np.sqrt(weights**2 @ data.errors**2)
            if data.errors.ndim == 1
            else weights @ data.errors @ weights.T
        )
        experiment = np.unique(data.experiment[first], return_inverse=True)[1]
        means = weights @ data.values, weights @ data.basis, weights @ data.discarded
        # Rounding must not tell apart two means that share a series or a coordinate.
        places = self.places and Places((weights @ self.places.locations).round(10))
        return replace(self, data=Measurements(*means, errors, experiment, data.group[first]), places=places)

    def spread(self, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return ``columns`` (N, vectors) times their own experiments' ``weights`` (sets, experiments, vectors)."""
        out = np.empty((len(weights), len(columns)))
        for experiment, rows in enumerate(np.split(self.membership.indices, self.membership.indptr[1:-1])):
            out[:, rows] = weights[:, experiment] @ columns[rows].T
        return out

    def matrices(self, settings: ErrorSettings, noise: np.ndarray) -> np.ndarray:
        """Return the lower triangles of the covariance of δ + e."""
        if self.places and settings.process:
            matrices = self.places.matrices(settings.process)
        else:
            matrices = np.zeros((*noise.shape, noise.shape[1]))
        if self.data.errors.ndim == 2:
            matrices += self.data.errors / settings.noise_precision[:, self.data.group, None]
        else:
            np.einsum("sii->si", matrices)[:] += noise
        return matrices

    def uncorrelated(
        self, settings: ErrorSettings, residual: np.ndarray, noise: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given δ + e, return δ plus independent noise, and that noise's variances. A correlated e is drawn out."""
        if self.data.errors.ndim == 1 or not (self.places and settings.process):
            return residual, noise
        normal, precision = (
            rng.standard_normal((2, *residual.shape)),
            settings.noise_precision[:, self.data.group],
        )
        process = as_rows(Dense(self.places.matrices(settings.process)).colour(by_set(normal[0], len(noise))))
        error = normal[1] @ self.root.T / np.sqrt(precision)
        solved = as_rows(self.factor(settings, noise).solve(by_set(residual - process - error, len(noise))))
        return residual - error - solved @ self.data.errors / precision, np.zeros(noise.shape)

    def factor(self, settings: ErrorSettings, noise: np.ndarray) -> Factor:
        """Return the factor of δ + e, where e has the variances ``noise`` unless a covariance was stated."""
        if self.data.errors.ndim == 2:
            return Dense(self.matrices(settings, noise))
        return (
            self.places.factor(settings.process, noise)
            if self.places and settings.process
            else Diagonal(noise)
        )


class Comparison:
    """The observations beside a prediction, for some sets. ``logp`` is -inf for a set that has no density.

    Student's errors are replaced by normal ones with the variances ``noise``, at their expected weights. Then each
    observation's density given the others is put right by quadrature. That is exact if the latents and the process
    vanish, or do not link the observations.
    """

    def __init__(self, errors: CorrelatedErrors, prediction: Prediction, settings: ErrorSettings) -> None:
        self._errors, self._prediction, self._settings, data = errors, prediction, settings, errors.data
        self.residual, self.slope = data.values - prediction.mean, np.ones(prediction.mean.shape)
        self._log_slopes = self._unbent = np.zeros((len(self.slope), 1))
        self.bend, self.spread = settings.bend, np.zeros(1)
        if bend := self.bend:
            spread = prediction.variance(data.experiment) if prediction.spread is None else prediction.spread
            self.spread = spread + errors.discarded_variance
            mean, self.slope, self._unbent = bend.regression(prediction.mean, self.spread)
            self.residual, self._log_slopes = bend(data.values) - mean, np.log(bend.slope(data.values))
        self.noise = self._scales = data.variances / settings.noise_precision[:, data.group]
        self.covariance = self._covariance()
        nu = errors.nu or 0.0
        for _ in range(_PASSES if nu else 0):
            solved, precision = self._left_out()
            squares = self.noise * (self.noise * solved**2 + (1 - self.noise * precision).clip(min=0))
            self.noise = (nu * self._scales + squares) / (nu + 1)
            self.covariance = self._covariance()

    def beside(self, means: np.ndarray) -> Self:
        """Return it for other ``means`` (draws, N), which share the covariance of its one set."""
        new, values, bend = copy(self), self._errors.data.values, self.bend
        new.residual = bend(values) - bend.regression(means, self.spread)[0] if bend else values - means
        return new

    @property
    def logp(self) -> np.ndarray:
        logp = self.covariance.log_density(self.residual) + self._log_slopes.sum(axis=1)
        if self._errors.nu:
            left_out = self._left_out()
            least = student.least_correction(self._scales / self.noise, self._errors.nu)
            corrections = self._log_densities(*left_out) - normal_log_density(*left_out)
            logp += corrections.clip(least, least + _LARGEST_GAP).sum(axis=1)
        return np.where(np.isnan(logp), -np.inf, logp)

    @property
    def independent_variance(self) -> np.ndarray:
        """What the noise, the curvature of h and the lesser directions of E give each entry."""
        return self.noise + self._unbent + self.slope**2 * self._errors.left_over

    def _covariance(self) -> Factor:
        errors = self._errors
        if errors.is_repeated and errors.places and (process := self._settings.process):
            columns = np.dstack([self._columns, errors.places.columns(process)])
            return LowRank(Diagonal(self.independent_variance), columns)
        if not errors.is_dense:
            factor = errors.factor(self._settings, self.independent_variance)
            return LowRank(factor, self._columns) if self._columns.size else factor
        if not errors.nu:
            return Dense(self._matrices(self.noise + self._unbent))
        matrices = self._noiseless.copy()
        np.einsum("sii->si", matrices)[:] += self.noise + self._unbent
        return Dense(matrices)

    @cached_property
    def _noiseless(self) -> np.ndarray:
        return self._matrices(np.zeros(self.slope.shape))

    def _matrices(self, noise: np.ndarray) -> np.ndarray:
        errors, (_, basis, covariance, _), slope = self._errors, self._prediction, self.slope[..., None]
        matrices, by_latent = errors.matrices(self._settings, noise), np.moveaxis(covariance, 0, -1).copy()
        add_latents(matrices, np.ascontiguousarray(slope * basis), by_latent, errors.data.experiment)
        if errors.kept.size:
            matrices += errors.discarded_covariance * (slope * slope.mT if self._settings.bend else 1.0)
        return matrices

    @cached_property
    def _columns(self) -> np.ndarray:
        """U (sets, N, columns), whose weights are independent standard normals."""
        errors, (_, basis, covariance, _) = self._errors, self._prediction
        roots = np.sqrt(covariance.clip(min=0)) if errors.n_experiments == 1 else covariance_root(covariance)
        by_latent = np.moveaxis(roots, 0, -1).copy()
        return latent_columns(
            np.ascontiguousarray(basis), by_latent, errors.kept, self.slope, errors.data.experiment
        )

    def solve(self, rows: np.ndarray) -> np.ndarray:
        return as_rows(self.covariance.solve(by_set(rows, len(self.noise))))

    def _left_out(self) -> tuple[np.ndarray, np.ndarray]:
        return self.solve(self.residual), self.covariance.diagonal()

    def _log_densities(self, solved: np.ndarray, precision: np.ndarray) -> np.ndarray:
        if not self._errors.nu:
            return normal_log_density(solved, precision)
        others = (1 / precision - self.noise).clip(min=0)
        return student.log_density(solved / precision, others, self._scales, self._errors.nu)

    def residuals(self) -> Residuals:
        """Return what each observation adds to the others. Its expected error is in units of its own weight."""
        data, (solved, precision) = self._errors.data, self._left_out()
        multiplier = self._settings.noise_precision[:, data.group]
        if data.errors.ndim == 1:
            noise, freedom = solved * np.sqrt(self.noise / multiplier), precision * self.noise
        else:
            root = self._errors.root
            spread = self.covariance.solve(np.tile(root, (len(self.noise), 1, 1)))
            noise, freedom = solved @ root / multiplier, (root * spread).sum(axis=1) / multiplier
        log_densities = self._log_densities(solved, precision) + self._log_slopes
        if self._errors.nu:  # Beside its own inflated variance, an outlier would not stand out.
            plain = 1 / (self._scales + (1 / precision - self.noise).clip(min=0))
            solved, precision = solved / precision * plain, plain
        return Residuals._make(np.broadcast_arrays(solved, precision, noise, freedom, log_densities))

    def _pulled(self, solved: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Return B' ``solved`` for each experiment (sets, experiments, vectors)."""
        products = ((self.slope * solved)[..., None] * basis).swapaxes(0, 1)
        sums = self._errors.membership @ products.reshape(len(products), -1)
        return sums.reshape(len(sums), *products.shape[1:]).swapaxes(0, 1)

    def corrections(
        self, deviations: np.ndarray, discarded: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn draws of the priors of u, less its mean, and ξ into draws of their posterior (Matheron's rule).

        Both are (sets, experiments, vectors). Multiply the first result by u's covariance, and add both to the draws.
        """
        errors, experiment = self._errors, self._errors.data.experiment
        drawn = np.vecdot(deviations[:, experiment], self._prediction.basis)
        drawn += errors.spread(discarded @ errors.directions, errors.kept)
        normal = rng.standard_normal((*drawn.shape, 1))
        own = errors.factor(self._settings, self.independent_variance).colour(normal)[..., 0]
        solved = self.solve(self.residual - self.slope * drawn - own)
        return (
            self._pulled(solved, self._prediction.basis),
            self._pulled(solved, errors.kept) @ errors.directions.T,
        )

    def mean_gradient(self) -> np.ndarray:
        """Return the first set's gradient in the latents' mean (latents, experiments), if h is a straight line."""
        return self._pulled(self.solve(self.residual), self._prediction.basis)[0].T

    def covariance_gradient(self) -> np.ndarray:
        """Return the first set's gradient in the latents' covariance (latents, experiments, experiments)."""
        membership, pulled = self._errors.membership, self.mean_gradient()
        columns = (
            membership.T.toarray() * own[:, None] for own in self.slope[0] * self._prediction.basis[0].T
        )
        whitened = (self.covariance.whiten(np.ascontiguousarray(own)[None])[0] for own in columns)
        return (pulled[..., None] * pulled[:, None] - np.array([own.T @ own for own in whitened])) / 2
