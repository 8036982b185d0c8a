"""The density of the observations as a graph, given the simulator's standardised outputs at their entries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import solve_triangular

from pymc_calib.forward.exact import all_offset
from pymc_calib.gp.conditioned import LOG_ROOT_TWO_PI
from pymc_calib.gp.correlated import Bend
from pymc_calib.gp.factors import Factor, as_column
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.hyperparameters import Hyperparameters
from pymc_calib.models.likelihood import DIFFERENCE, ValueAndJacobianOp
from pymc_calib.models.observation_model import ObservationModel

_FACTORS_KEPT = 4  # The chain's own outlasts a few rejected proposals.


def observed_logp(observed: ObservationModel, hyper: Hyperparameters, outputs: Tensor) -> Tensor:
    """Add the error model's variables, and return the log density. It is NaN where an output is."""
    pieces = [outputs, hyper.discrepancy(observed), hyper.noise(observed)]
    data, nu = observed.measurements, observed.observations.nu
    if observed.terms.size or observed.n_latents or data.discarded.size:
        pieces += [hyper.error_shape(observed)] if observed.terms.size else []
        return ErrorsOp(observed)(pt.concatenate(pieces))[0][0]
    # With nothing to integrate out, compiled code takes a microsecond where a call of Python takes dozens.
    gaps, precision = data.values - outputs, pieces[-1][data.group]
    if data.errors.ndim == 1:
        scores, sizes = gaps / data.errors, data.errors
    else:
        root = np.linalg.cholesky(data.errors)
        scores, sizes = solve_triangular(root, np.eye(len(root)), lower=True) @ gaps, root.diagonal()
    if nu:
        terms = pm.logp(pm.StudentT.dist(np.float64(nu), sigma=1.0), scores * pt.sqrt(precision))
    else:
        terms = -precision * scores**2 / 2 - LOG_ROOT_TWO_PI
    logp = (terms + pt.log(precision) / 2).sum() - np.log(sizes).sum()
    return pt.switch((pieces[-1] > 0).all(), logp, -np.inf)


class _Factored(NamedTuple):
    """What the errors' hyperparameters alone decide. ``values`` are the observations after the ``bend``."""

    factor: Factor
    bend: Bend | None
    values: np.ndarray
    constant: np.ndarray


class ErrorsOp(ValueAndJacobianOp):
    """Takes the outputs, then the discrepancy's, the noise's and the errors' hyperparameters, as one vector.

    Most steps want no gradient, so that is left to a second Op ``with_gradient``.
    """

    stored_name = "ErrorsOp"

    def __init__(self, observed: ObservationModel, *, with_gradient: bool = False) -> None:
        sizes = [len(observed.aligned.values), len(observed.aligned.control_names) + 1, observed.n_groups]
        super().__init__(1, sum(sizes) + observed.terms.size)
        self._observed, self._with_gradient, self._ends = observed, with_gradient, np.cumsum(sizes).tolist()
        errors = observed.errors
        self._is_factored = not (observed.n_latents or errors.kept.size or errors.nu or errors.is_repeated)
        self._factors: dict[bytes, _Factored] = {}

    def compute(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, (first, second, third) = np.zeros((1, len(vector))), self._ends
        if not np.isfinite(vector).all() or vector[first:].min() < 0 or not vector[second:third].all():
            return np.array([np.nan if np.isnan(vector[:first]).any() else -np.inf]), gradient
        logp = self._from_factor(vector) if self._is_factored else self._logp(vector[None])
        if self._with_gradient and np.isfinite(logp[0]):
            gradient[0] = self._gradient(vector)
        return logp, gradient

    def _from_factor(self, vector: np.ndarray) -> np.ndarray:
        """With no latents, the covariance does not depend on the outputs, so a move of theta reuses its factor."""
        (first, second, third), factors = self._ends, self._factors
        if (known := factors.get(key := vector[second:].tobytes())) is None:
            observed, data = self._observed, self._observed.measurements
            settings = observed.terms.settings(vector[None, second:third], vector[None, third:])
            factor = observed.errors.factor(
                settings, data.variances / settings.noise_precision[:, data.group]
            )
            bend, values, constant = settings.bend, data.values[None], factor.constant
            if bend:
                values, constant = bend(values), constant + np.log(bend.slope(values)).sum()
            known = _Factored(factor, bend, values, constant)
        self._factors = dict(
            [*(own for own in factors.items() if own[0] != key), (key, known)][-_FACTORS_KEPT:]
        )
        gaps = known.values - (known.bend(vector[:first]) if known.bend else vector[:first])
        scores = known.factor.whiten(as_column(gaps))
        return np.fmax(known.constant - np.vdot(scores, scores) / 2, -np.inf)

    def _parts(self, rows: np.ndarray) -> tuple[Any, Any, np.ndarray, np.ndarray]:
        observed, (first, second, third) = self._observed, self._ends
        gaussian = all_offset(rows[:, :first], observed.n_experiments)
        return (
            [gaussian],
            observed.bias_covariance(rows[:, first:second]),
            rows[:, second:third],
            rows[:, third:],
        )

    def _logp(self, rows: np.ndarray) -> np.ndarray:
        return np.fmax(self._observed.logp(*self._parts(rows)), -np.inf)

    def _gradient(self, vector: np.ndarray) -> np.ndarray:
        """In the outputs it is exact for normal errors. For Student's it is near enough to steer by."""
        gaussians, bias, *errors = self._parts(vector[None])
        own = self._observed.comparison(self._observed.with_bias(gaussians, bias)[0], *errors)
        first = self._ends[0]
        shifts = DIFFERENCE * vector * np.eye(len(vector) - first, len(vector), first)
        ahead, back = np.split(self._logp(np.vstack([vector + shifts, vector - shifts])), 2)
        return np.append(
            own.slope * own.covariance.solve(as_column(own.residual))[..., 0],
            np.nan_to_num((ahead - back) / (2 * shifts.sum(axis=1)), posinf=0.0, neginf=0.0),
        )

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list:
        return super().pullback(inputs, ErrorsOp(self._observed, with_gradient=True)(*inputs), cotangents)
