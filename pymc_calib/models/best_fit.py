"""Where the forward model's mean fits the observations best, within the parameters' priors."""

import math
from collections.abc import Callable

import numpy as np
import pymc as pm
from scipy import optimize
from scipy.linalg import solve_triangular

from pymc_calib.data.input_prior import InputPrior, Violation, points_within
from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.correlated import Prediction
from pymc_calib.models.graphs import static_shape
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.parameters import batches_of
from pymc_calib.models.region import Region
from pymc_calib.storage.records import Record

_SCOUTS, _FEWEST_SCOUTS, _STARTS = 1024, 64, 4
_SCOUT_BUDGET = 0.3  # In estimated seconds.
_NUMBERS_PER_BATCH = 400_000
# In shares of a parameter's prior: a difference, and how near its end the best fit counts as held there.
_STEP, _AT_END = 1e-5, 1e-4
_POINTS_ON_A_STEP = 200  # A wall is then placed to half a percent of the step that crosses it.
# The size that the user's own shapes are given here, as a share of the runs' spread: ample, so that they count in full.
_AMPLE_BIAS = 0.5

# Divides columns (N, any) by the errors.
type Whitener = Callable[[np.ndarray], np.ndarray]


def _evened(draws: np.ndarray) -> np.ndarray:
    """Space a continuous prior's draws evenly between its deciles, so that its quantiles have a steady slope."""
    if (draws == draws.round()).all():
        return draws
    deciles = np.linspace(0, 1, 11)
    return np.interp(np.linspace(0, 1, len(draws)), deciles, np.quantile(draws, deciles))


class Unknowns:
    """Maps quantiles of the parameters' priors (sets, ``size``) to each experiment's inputs in the unit cube."""

    def __init__(self, observed: ObservationModel, parameters: Record, region: Region) -> None:
        inputs, aligned, variables = (
            observed.forward.inputs,
            observed.aligned,
            pm.modelcontext(None).root.named_vars,
        )
        self._known = np.zeros((observed.n_experiments, len(inputs.names)))
        self._known[:, [inputs.find(name) for name in aligned.control_names]] = aligned.unit_controls
        self._parameters = [inputs.find(name) for name in observed.parameter_names]
        self._sampled: list[tuple[slice, str, slice]] = []
        self.size, spans = 0, dict[str, slice]()
        for rows, sources in batches_of(parameters, observed.n_experiments):
            for name, source in sources.items():
                if not isinstance(source, str):
                    self._known[rows, inputs.find(name)] = inputs.values_to_unit(
                        source.reshape(-1, 1), [name]
                    )[:, 0]
                    continue
                if source not in spans:
                    spans[source] = slice(self.size, self.size + math.prod(static_shape(variables[source])))
                    self.size = spans[source].stop
                self._sampled.append((rows, name, spans[source]))
        draws = {name: _evened(own) for name, own in parameters["prior_draws"].items() if len(own) > 1}
        self._prior = InputPrior(
            inputs, (region.stated & region.found).on([own[1] for own in self._sampled]), draws
        )

    @property
    def are_shared(self) -> bool:
        """Whether each parameter has one value in all the experiments."""
        sources = np.full(self._known.shape, -1)
        for rows, name, at in self._sampled:
            sources[rows, self._prior.inputs.find(name)] = np.arange(at.start, at.stop)
        return not np.ptp([sources, self._known], axis=1)[:, self._parameters].any()

    def violation(self, quantiles: np.ndarray) -> np.ndarray:
        """Return 0 for each set that lies within the region, where alone the emulator is to be believed."""
        return self._prior.constraint.violation(self(quantiles), self._prior.inputs).sum(axis=1)

    def __call__(self, quantiles: np.ndarray) -> np.ndarray:
        unit = np.repeat(self._known[None], len(quantiles), axis=0)
        for rows, name, at in self._sampled:
            unit[:, rows, self._prior.inputs.find(name)] = self._prior.marginal(quantiles[:, at], name)
        return unit


class BestFit:
    """Weighted least squares for the forward model's mean."""

    def __init__(self, observed: ObservationModel, forward: ForwardModel, unknowns: Unknowns) -> None:
        self._forward = forward
        self._observed, self._unknowns, self._data = observed, unknowns, observed.measurements
        shapes, count = observed.discrepancy, len(observed.aligned.control_names)
        self._bias = np.append(np.ones(count), _AMPLE_BIAS**2 / (shapes.mean_square if shapes else 1.0))
        size = self._data.basis.size + observed.n_experiments * observed.forward.numbers_per_point
        self._batch = max(1, _NUMBERS_PER_BATCH // (size + len(self._data.values)))
        self.seconds = forward.seconds(observed.n_experiments) + 1e-8 * self._data.basis.size + 1e-6

    def _predictions(self, quantiles: np.ndarray) -> tuple[list[Prediction], np.ndarray]:
        """Return each Gaussian at the observations, and the weightiest one for each set."""
        observed, ones = self._observed, np.ones(len(quantiles))
        bias = observed.bias_covariance(np.outer(ones, self._bias))
        gaussians = observed.with_bias(
            self._forward.moments(self._forward.features(self._unknowns(quantiles))), bias
        )
        picks = np.argmax([own.log_weight * ones for own in gaussians], axis=0)
        return [observed.prediction(own) for own in gaussians], picks

    def _moments(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the observations' mean and the variance of their latents (2, sets, N)."""
        starts = range(0, len(quantiles), self._batch)
        return np.concatenate(
            [self._batch_moments(quantiles[at : at + self._batch]) for at in starts], axis=1
        )

    def _batch_moments(self, quantiles: np.ndarray) -> np.ndarray:
        predictions, picks = self._predictions(quantiles)
        moments = [[own.mean, own.variance(self._data.experiment)] for own in predictions]
        return np.array(moments)[picks, :, np.arange(len(picks))].swapaxes(0, 1)

    def _jacobian(self, at: np.ndarray) -> np.ndarray:
        ahead, back = (np.clip(at + side * _STEP * np.eye(len(at)), 0, 1) for side in (1, -1))
        change = np.subtract(*np.split(self._moments(np.vstack([ahead, back]))[0], 2))
        return np.nan_to_num(change.T / (ahead - back).diagonal())

    def _whitener(self, variance: np.ndarray) -> Whitener:
        """Return what divides columns (N, any) by the errors, to which the emulator adds ``variance``."""
        data = self._data
        variance = variance + np.vecdot(data.discarded, data.discarded)
        if data.errors.ndim == 1:
            sd = np.sqrt(data.variances + variance)[:, None]
            return lambda columns: columns / sd
        root = np.linalg.cholesky(data.errors + np.diag(variance))
        return lambda columns: solve_triangular(root, columns, lower=True, check_finite=False)

    def _refined(self, start: np.ndarray, whiten: Whitener) -> optimize.OptimizeResult:
        def misfits(at: np.ndarray) -> np.ndarray:
            wall = math.inf if self._unknowns.violation(at[None]).any() else 0.0
            return whiten((self._moments(at[None])[0] - self._data.values).T)[:, 0] + wall

        return optimize.least_squares(
            misfits,
            start,
            lambda at: whiten(self._jacobian(at)),
            bounds=(0, 1),
            loss="soft_l1" if self._observed.observations.nu else "linear",
            ftol=1e-6,
            gtol=1e-14,
            max_nfev=30,
        )

    def search(self, given: Whitener | None = None, known: np.ndarray | None = None) -> np.ndarray | None:
        """Return the quantiles that fit best; None if nothing predicts. The errors may be ``given``, with a start."""
        size, count = self._unknowns.size, int(np.clip(_SCOUT_BUDGET / self.seconds, _FEWEST_SCOUTS, _SCOUTS))
        rng = np.random.default_rng(0)
        scouts = points_within(self._unknowns.violation, count, size, rng) if size else np.empty((1, 0))
        scouts = scouts if known is None else np.vstack([known, scouts])
        means, variances = self._moments(scouts)
        if not (works := np.isfinite(means + variances).all(axis=1)).any():
            return None
        if not size:
            return scouts[0]
        whiten = given or self._whitener(np.median(variances[works], axis=0))
        misfits = np.abs(whiten((means[works] - self._data.values).T)).sum(axis=0)
        fits = [self._refined(start, whiten) for start in scouts[works][np.argsort(misfits)[:_STARTS]]]
        best = min(fits, key=lambda own: own.cost).x
        return self._refined(best, given or self._whitener(self._moments(best[None])[1, 0])).x

    def linearised(self) -> Prediction | None:
        """Return the prediction at the best fit, with the parameters as further latents. None if nothing predicts."""
        if (best := self.search()) is None:
            return None
        predictions, (pick,) = self._predictions(best[None])
        mean, basis, covariance, _ = own = predictions[pick]
        spread = own.variance(self._data.experiment, slice(self._observed.forward.n_latents))
        shift, columns, _ = self._tangent(
            best, mean[0], self._whitener(own.variance(self._data.experiment)[0])
        )
        count = self._observed.n_experiments
        # A uniform quantile has the variance 1/12. The small diagonal lets a Cholesky factor exist.
        shared = np.broadcast_to((1 + 1e-13 * np.eye(count)) / 12, (columns.shape[1], 1, count, count))
        return Prediction(
            mean + shift, np.dstack([basis, columns[None]]), np.concatenate([covariance, shared]), spread
        )

    def _tangent(self, best: np.ndarray, mean: np.ndarray, whiten: Whitener) -> tuple[np.ndarray, ...]:
        """Return how far a linear fit moves the ``mean``, its slopes (N, free), and their directions (size, free)."""
        if not (is_free := np.minimum(best, 1 - best) > _AT_END).any():
            return np.zeros(len(mean)), np.empty((len(mean), 0)), np.empty((len(best), 0))
        slopes, misfit = self._jacobian(best), whiten((self._data.values - mean)[:, None])[:, 0]
        shift, along = _held_by_walls(self._unknowns.violation, best, is_free, whiten(slopes), misfit)
        return slopes @ shift, slopes @ along, along


def _held_by_walls(
    violation: Violation, start: np.ndarray, is_free: np.ndarray, slopes: np.ndarray, misfit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how far a linear fit moves before the region's walls stop it, and the directions (size, free) left.

    Else the linearised parameters would explain a misfit by going where the real ones cannot.
    """
    eye, at = np.eye(len(start)), start
    along, shares = eye[:, is_free], np.linspace(0, 1, _POINTS_ON_A_STEP)[:, None]
    for _ in range(is_free.sum()):
        own = slopes @ along
        pull = own.T @ (misfit - slopes @ (at - start))
        step = along @ np.linalg.solve(own.T @ own + 12 * np.eye(len(pull)), pull)
        path = (at + shares * step).clip(0, 1)
        if not (is_out := violation(path) > 0).any():
            break
        at, beyond = path[max(is_out.argmax() - 1, 0)], path[is_out.argmax()]
        ahead, back = (violation((beyond + side * _STEP * eye).clip(0, 1)) for side in (1, -1))
        # A rule that is no inequality has no slope, and then the wall is taken to face the data's pull.
        normal = next((own for own in (along.T @ (ahead - back), pull) if own.any()), None)
        if normal is None:
            break
        along = along - np.outer(along @ normal, normal) / (normal @ normal)
    return at - start, along
