"""The joint density of runs and observations, p(runs) p(observations | runs), and the Op that puts it in a graph."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.subtensor import Subtensor

from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.gp.correlated import Comparison
from pymc_calib.gp.observed import LatentPosterior
from pymc_calib.models.negligible import mean_alone
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.storage.records import Record, pack

# Few enough to stay in the processor's cache.
_NUMBERS_PER_BATCH = 200_000
# Near the cube root of the rounding error, where a central difference is best.
DIFFERENCE = 1e-5


class Inputs(NamedTuple):
    """What the density depends on. Each may have leading axes, for several sets."""

    hyper: np.ndarray  # the forward model's; no rows if they are fixed
    points: np.ndarray  # (experiments, features)
    discrepancy: np.ndarray  # beta for each control, then the variance
    noise_precision: np.ndarray  # (noise groups,)
    error_shape: np.ndarray  # of the process and the growth, if there are any


class Likelihood:
    """Without ``observed``, p(runs) is all there is.

    It is left out unless the hyperparameters are "sampled": "fixed" ones make it a constant, and "modular" ones vary
    over draws that already account for it. If the forward model ``is_all_but_exact``, a sampler's batches leave out
    its variance.
    """

    is_all_but_exact = False
    keeps_moments = (
        True  # Whether the observations' term follows from the moments at its points, which may be reused.
    )

    def __init__(
        self,
        forward: ForwardModel,
        observed: ObservationModel | None,
        treatment: str,
        n_points: int | None = None,
    ) -> None:
        self.forward, self.observed = forward, observed
        self._is_fixed, self._counts_runs = treatment == "fixed", treatment == "sampled"
        shapes = [
            (0 if self._is_fixed else len(forward.hyper), forward.hyper.shape[1]),
            (n_points or observed.n_experiments if observed else 0, len(forward.features.input)),
            (len(observed.aligned.control_names) + 1 if observed else 0,),
            (observed.n_groups if observed else 0,),
            (observed.terms.size if observed else 0,),
        ]
        sizes = [math.prod(shape) for shape in shapes]
        ends = np.cumsum(sizes).tolist()
        self._layout = [
            (slice(end - size, end), shape) for end, size, shape in zip(ends, sizes, shapes, strict=True)
        ]
        self.size, self._least = sum(sizes), np.repeat([0.0, -math.inf, 0.0, math.ulp(0.0), 0.0], sizes)

    @property
    def seconds(self) -> float:
        """Estimate the time of the observations' term for one set, from sizes alone."""
        observed = self.observed
        return self.forward.seconds(observed.n_experiments) + observed.seconds if observed else 0.0

    def unpack(self, packed: np.ndarray) -> Inputs:
        """Split the last axis, which holds each of the inputs raveled."""
        if packed.ndim == 1:
            return Inputs(*[packed[at].reshape(shape) for at, shape in self._layout])
        lead = packed.shape[:-1]
        return Inputs(
            *(np.ascontiguousarray(packed[..., at]).reshape(lead + shape) for at, shape in self._layout)
        )

    def is_valid(self, packed: np.ndarray) -> bool:
        """Whether the variances and precisions have the right sign."""
        return not np.count_nonzero(packed < self._least)

    def forward_at(self, hyper: np.ndarray, near: ForwardModel | None = None) -> ForwardModel:
        """Return the forward model at some inputs' ``hyper``. It reuses what it can of one that is ``near``."""
        return self.forward if self._is_fixed else (near or self.forward).at(hyper)

    def runs_logp(self, forward: ForwardModel) -> float:
        """Return the runs' term, or -inf if the forward model cannot predict."""
        logp = forward.runs_logp()
        return logp if self._counts_runs or logp == -math.inf else 0.0

    def value_and_gradient(
        self, packed: np.ndarray, forward: ForwardModel | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient, which is 0 if the forward model has none.

        Given the ``forward`` model at these hyperparameters, their part is left at 0.
        """
        packed, gradient = np.ascontiguousarray(packed), np.zeros(self.size)
        if not np.isfinite(packed).all() or not self.is_valid(packed):
            return -math.inf, gradient
        inputs, grad, with_hyper = (
            self.unpack(packed),
            self.unpack(gradient),
            self._counts_runs and not forward,
        )
        forward = forward or self.forward_at(inputs.hyper)
        value = self.runs_logp(forward)
        has_adjoint = forward.has_adjoint and self.keeps_moments
        if value > -math.inf and self.observed and not (has_adjoint and self.observed.is_plain):
            is_pulled = has_adjoint and self.observed.is_normal and len(inputs.points) > 1
            value += self._differenced(forward, packed, gradient, in_points=not is_pulled)
            if is_pulled and value > -math.inf:
                grad.points[:] = _points_gradient(self.observed, forward, inputs)
            if with_hyper and value > -math.inf:
                grad.hyper[:] = (
                    _hyper_gradient(self.observed, forward, inputs)
                    if forward.has_adjoint
                    else self._differenced_in_hyper(forward, packed)
                )
        elif value > -math.inf and self.observed:
            value += _observed_term(self.observed, forward, inputs, grad, with_hyper=with_hyper)
        elif value > -math.inf and with_hyper:
            grad.hyper[:] = [forward.runs_gradient(row) for row in range(len(grad.hyper))]
        return value, gradient

    def observed_logp(self, forward: ForwardModel, packed: np.ndarray, *, quick: bool = False) -> np.ndarray:
        """Return log p(observations | runs) for each row of inputs, at the hyperparameters of ``forward``."""
        observed, inputs, values = self.observed, self.unpack(packed), np.empty(len(packed))
        assert observed
        size = observed.n_experiments * forward.numbers_per_point
        whole = size + observed.numbers_per_set
        alone = (
            min(size + forward.n_latents * observed.n_experiments**2, whole) if forward.n_latents else whole
        )
        # Each call of an emulator reads all its factors, so its batches stay large where the observations' are small.
        for outer in _batches(len(packed), alone):
            own = Inputs(*(part[outer] for part in inputs))
            gaussians = mean_alone(forward, own.points) if quick else forward.moments(own.points)
            for at in _batches(len(own.points), whole):
                values[outer][at] = observed.logp(
                    [_of_sets(each, at) for each in gaussians],
                    observed.bias_covariance(own.discrepancy[at]),
                    own.noise_precision[at],
                    own.error_shape[at],
                )
        return values

    def _differenced(
        self, forward: ForwardModel, packed: np.ndarray, gradient: np.ndarray, *, in_points: bool
    ) -> float:
        """Return :meth:`observed_logp`, and write its central differences, from one batch, into ``gradient``."""
        steps = DIFFERENCE * packed
        self.unpack(steps).hyper[:], self.unpack(steps).points[:] = 0.0, DIFFERENCE * in_points
        moved = np.flatnonzero(steps * forward.has_gradients)
        shifts = steps * (moved[:, None] == np.arange(self.size))
        values = self.observed_logp(forward, np.vstack([packed + shifts, packed - shifts, packed]))
        ahead, back = np.split(values[:-1], 2)
        with np.errstate(invalid="ignore"):
            gradient[moved] = np.nan_to_num((ahead - back) / (2 * steps[moved]), posinf=0.0, neginf=0.0)
        return float(values[-1])

    def _differenced_in_hyper(self, forward: ForwardModel, packed: np.ndarray) -> np.ndarray:
        """Return the whole density's gradient in the hyperparameters. Only the runs' term has an exact one."""
        hyper = forward.hyper
        gradient = np.array([forward.runs_gradient(row) for row in range(len(hyper))])
        for at in zip(*np.nonzero(hyper), strict=True):
            step = np.zeros(hyper.shape)
            step[at] = DIFFERENCE * hyper[at]
            ahead, back = (
                self.observed_logp(forward.at(hyper + own), packed[None])[0] for own in (step, -step)
            )
            gradient[at] += (ahead - back) / (2 * step[at])
        return gradient


def _batches(count: int, numbers_per_set: int) -> list[slice]:
    step = max(1, _NUMBERS_PER_BATCH // max(numbers_per_set, 1))
    return [slice(start, start + step) for start in range(0, count, step)]


def _of_sets(whole: Gaussian, at: slice) -> Gaussian:
    mean, covariance, *others = whole
    rest: list[Any] = [own[at] if isinstance(own, np.ndarray) and own.ndim else own for own in others]
    return Gaussian(np.ascontiguousarray(mean[:, at]), np.ascontiguousarray(covariance[:, at]), *rest)


def _points_gradient(observed: ObservationModel, forward: ForwardModel, inputs: Inputs) -> np.ndarray:
    """Return the gradient in the points under a process. Differences would take two densities for each number."""
    bias, count = observed.bias_covariance(inputs.discrepancy[None]), forward.n_latents
    (own,) = observed.with_bias(forward.moments(inputs.points[None]), bias)
    comparison = observed.comparison(own, inputs.noise_precision[None], inputs.error_shape[None])
    gradient = Gaussian(comparison.mean_gradient()[:count], comparison.covariance_gradient()[:count], 1.0)
    return forward.adjoint(inputs.points, [gradient], hyper=False)[0]


def _hyper_gradient(observed: ObservationModel, forward: ForwardModel, inputs: Inputs) -> np.ndarray:
    """Return the whole density's gradient in the hyperparameters, where the errors are not plain."""
    bias, count = observed.bias_covariance(inputs.discrepancy[None]), forward.n_latents
    (own,) = observed.with_bias(forward.moments(inputs.points[None]), bias)
    at, experiment = observed.prediction(own), observed.aligned.experiment
    settings = observed.terms.settings(inputs.noise_precision[None], inputs.error_shape[None])
    grad_covariance = Comparison(observed.errors, at, settings).covariance_gradient()[:count]

    def slope(mean: np.ndarray, variance: np.ndarray) -> float:
        """The mean and the variance also move the regression of h, so they are differenced."""
        ahead, back = (
            Comparison(
                observed.errors,
                at._replace(mean=at.mean + step * mean, spread=spread + step * variance),
                settings,
            )
            for step in (DIFFERENCE, -DIFFERENCE)
        )
        return (ahead.logp - back.logp).item() / (2 * DIFFERENCE)

    spread, grad_mean = at.variance(experiment), np.empty(grad_covariance.shape[:2])
    for latent, own_experiment in np.ndindex(grad_mean.shape):
        column = at.basis[..., latent] * (experiment == own_experiment)
        grad_mean[latent, own_experiment] = slope(column, 0 * column)
        if settings.bend and (size := own.covariance[latent, 0, own_experiment, own_experiment]) > 0:
            grad_covariance[latent, own_experiment, own_experiment] += (
                slope(0 * column, size * column**2) / size
            )
    return forward.adjoint(inputs.points, [Gaussian(grad_mean, grad_covariance, 1.0)], hyper=True)[1]


def _observed_term(
    observed: ObservationModel, forward: ForwardModel, inputs: Inputs, grad: Inputs, *, with_hyper: bool
) -> float:
    """Return log p(observations | runs), and write its gradient into ``grad``."""
    is_one_point = len(inputs.points) == 1 and not with_hyper
    quick = forward.at_point(inputs.points[0], variance=True, gradients=True) if is_one_point else None
    if quick is None:
        gaussians = forward.moments(inputs.points[None])
    else:
        gaussians = [Gaussian(quick[:, 0, :1, None].copy(), quick[:, 1, :1, None, None].copy())]
    bias = observed.bias_covariance(inputs.discrepancy[None])
    noise, projection, count = inputs.noise_precision, observed.projection, forward.n_latents
    reduced = projection.reduce(noise[None])
    posteriors = [
        LatentPosterior(projection, reduced, *own[:2]) for own in observed.with_bias(gaussians, bias)
    ]
    terms = np.ravel(
        [own.log_weight + posterior.logp for own, posterior in zip(gaussians, posteriors, strict=True)]
    )
    if (total := float(np.logaddexp.reduce(terms))) == -math.inf:
        return total
    gradients = []
    # Each Gaussian counts by its posterior probability, which is also the gradient in its log weight.
    for share, posterior in zip(np.exp(terms - total), posteriors, strict=True):
        mean, covariance, grad_noise = (
            share * own if share else np.zeros(own.shape) for own in posterior.adjoints(noise)
        )
        gradients.append(Gaussian(mean[:count], covariance[:count], share))
        grad.noise_precision[:] += grad_noise
        if bias is not None:
            weights, shape = np.ascontiguousarray(covariance[count:].sum(axis=0)), inputs.discrepancy
            grad.discrepancy[:] += observed.bias_kernel.pull_back_within(
                shape[:-1], shape[-1], observed.controls[None], weights[None]
            )[0]
    if quick is not None:
        grad.points[:] = (
            gradients[0].mean.T @ quick[:, 0, 1:] + gradients[0].covariance[:, 0].T @ quick[:, 1, 1:]
        )
        return total
    grad.points[:], grad_hyper = forward.adjoint(inputs.points, gradients, hyper=with_hyper)
    if with_hyper:
        grad.hyper[:] = grad_hyper
    return total


class ValueAndJacobianOp(Op):
    """A Python function of one vector, which returns a vector and what its first derivative needs."""

    def compute(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, and their Jacobian shaped (values, entries of the vector)."""
        raise NotImplementedError

    def __init__(self, n_values: int, n_entries: int) -> None:
        self._shape = n_values, n_entries

    def make_node(self, vector: Any) -> Apply:
        outputs = [pt.tensor(dtype="float64", shape=shape) for shape in self.infer_shape(None, ())]
        return Apply(self, [pt.as_tensor_variable(vector).astype("float64")], outputs)

    def infer_shape(self, node: Apply | None, shapes: Sequence[tuple]) -> list[tuple]:
        return [self._shape[:1], self._shape]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], output_storage: list[list]) -> None:
        output_storage[0][0], output_storage[1][0] = self._compute_arrays(inputs[0])

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list:
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError(
                "Second derivatives of the emulator and its likelihood are not available."
            )
        return [(cotangents[0][:, None] * outputs[1]).sum(axis=0)]

    def _compute_arrays(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with one_blas_thread(), np.errstate(all="ignore"):
            values, jacobian = self.compute(np.array(vector))
        return np.ascontiguousarray(values), np.ascontiguousarray(jacobian)


@register_funcify_and_cache_key(ValueAndJacobianOp)
def _funcify(op: ValueAndJacobianOp, node: Apply, **kwargs: Any) -> tuple[Callable, None]:
    compute = op._compute_arrays

    @numba_njit
    def call_from_numba(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with numba.objmode(values="float64[::1]", jacobian="float64[:, ::1]"):
            values, jacobian = compute(vector)
        return values, jacobian

    return call_from_numba, None


class LikelihoodOp(ValueAndJacobianOp):
    """Takes the likelihood's inputs, raveled and joined. ``digests`` name and hash the data behind it."""

    stored_name = "LikelihoodOp"

    def __init__(self, likelihood: Likelihood, digests: dict[str, str]) -> None:
        super().__init__(1, likelihood.size)
        self.likelihood, self._digests = likelihood, digests

    def compute(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = self.likelihood.value_and_gradient(vector)
        return np.array([value]), gradient[None]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list:
        if not self.likelihood.forward.has_gradients:
            raise NotImplementedError("This forward model gives no gradients.")
        return super().pullback(inputs, outputs, cotangents)

    def fingerprint(self) -> dict[str, str]:
        return self._digests


def digest(record: Record) -> str:
    return hashlib.sha256(pack(record)).hexdigest()


def likelihood_terms(model: pm.Model) -> dict[Variable, Apply]:
    """Return each emulator's or calibration's Potential in the model, with its application of the Op."""
    picks = [term for term in model.potentials if term.owner and isinstance(term.owner.op, Subtensor)]
    nodes = {term: term.owner.inputs[0].owner for term in picks}
    return {term: node for term, node in nodes.items() if node and isinstance(node.op, LikelihoodOp)}
