"""Whether the data ask for a discrepancy, and for errors that grow with the output.

The forward model is linearised where its *mean* fits best, and its covariance is held at what it is there. So no form
can explain a misfit by moving to where the emulator is vaguest. The parameters then integrate out exactly, and the few
hyperparameters by importance sampling with a fixed seed. What is left is each form's marginal likelihood.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
from scipy import optimize
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array, eye_array

from pymc_calib.data.input_prior import InputPrior, Violation, points_within
from pymc_calib.data.messages import listed
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.pairing import in_order
from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.correlated import Comparison, ErrorSettings, Prediction
from pymc_calib.gp.evidence import LogDensities, log_evidence
from pymc_calib.models.error_form import ErrorForm
from pymc_calib.models.graphs import check_fits, static_shape
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.parameters import batches_of
from pymc_calib.models.priors import Priors
from pymc_calib.models.region import Region
from pymc_calib.storage.records import Record

# A term is added if it makes the data this much likelier: "positive" evidence, for Kass and Raftery (1995).
BAYES_FACTOR = 3.0
_SCOUTS, _FEWEST_SCOUTS, _STARTS = 1024, 64, 4
# In estimated seconds: for the scouts, and for one density, above which the data are summarised.
_SCOUT_BUDGET, _DENSITY_BUDGET = 0.3, 7e-4
_FEWEST_ROWS = 128  # A dense factor of so many is within that budget.
_NUMBERS_PER_BATCH = 400_000
# In shares of a parameter's prior: a difference, and how near its end the best fit counts as held there.
_STEP, _AT_END = 1e-5, 1e-4
_POINTS_ON_A_STEP = 200  # A wall is then placed to half a percent of the step that crosses it.
# The size that the user's own shapes are given here, as a share of the runs' spread: ample, so that they count in full.
_AMPLE_BIAS = 0.5


def choose_errors(
    observed: ObservationModel,
    forward: ForwardModel,
    priors: Priors,
    parameters: Record,
    region: Region,
    *,
    may_add_process: bool,
) -> ObservationModel:
    """Return the model with the terms that the data ask for.

    ``forward`` is at its starting hyperparameters, and ``parameters`` is the record of ``add_parameters``
    in the enclosing model.
    """
    if not (terms := tested_terms(observed, priors, may_add_process=may_add_process)):
        return observed
    fixed = _fixed(observed, priors)
    with np.errstate(all="ignore"):
        prediction = _BestFit(observed, forward, Unknowns(observed, parameters, region)).linearised()
        if prediction is None:
            return observed
        forms = {
            flags: ErrorForm.from_record(observed.form.to_record() | dict(zip(terms, flags, strict=True)))
            for flags in product((False, True), repeat=len(terms))
        }
        models = {flags: observed.with_form(form) for flags, form in forms.items()}
        weights = _affordable(models[(True,) * len(terms)])
        found = {
            flags: log_evidence(*_density(own, prediction, weights, fixed)) for flags, own in models.items()
        }
    if not np.isfinite(list(found.values())).all():
        return observed
    best = max(found, key=lambda flags: found[flags] - sum(flags) * math.log(BAYES_FACTOR))
    evidence = {
        term: round(found[*best[:at], True, *best[at + 1 :]] - found[*best[:at], False, *best[at + 1 :]], 1)
        for at, term in enumerate(terms)
    }
    return observed.with_form(replace(forms[best], evidence=evidence))


def with_shifts(observed: ObservationModel, parameters: Record, region: Region) -> ObservationModel:
    """Return the model with its merged experiments shifted at the best fit, which the shifts move a little in turn."""
    if (merging := observed.merging) is None:
        return observed
    for _ in range(2):
        unknowns = Unknowns(observed.merged, parameters, region)
        with np.errstate(all="ignore"):
            if (best := _BestFit(observed.merged, observed.forward, unknowns).search()) is not None:
                # Rounded, since a checkpoint hashes it.
                observed = replace(
                    observed, merging=replace(merging, best=unknowns(best[None])[0, 0].round(4))
                )
    return observed


def tested_terms(observed: ObservationModel, priors: Priors, *, may_add_process: bool) -> list[str]:
    """Name the terms that the user's options leave to the data."""
    is_learnt = not (observed.has_stated_errors or priors.is_published) and priors.noise_precision is None
    return ["process"] * may_add_process + ["growth"] * (is_learnt and not observed.aligned.space.log.all())


def refuse_unspread(
    observed: ObservationModel, forward: ForwardModel, parameters: Record, region: Region
) -> None:
    """Refuse a best fit among the failed runs, if they fail along a variable of the user's, which cannot be spread."""
    if (zone := region.zone) is None:
        return
    spread, inputs = parameters.get("region", {}).get("emulated", ()), forward.inputs
    sampled = [name for name, source in parameters["parameters"].items() if isinstance(source, str)]
    if not (own := [name for name in sampled if inputs.find(name) in zone.columns and name not in spread]):
        return
    unknowns = Unknowns(observed, parameters, region)
    allowed = points_within(unknowns.violation, _SCOUTS, unknowns.size, np.random.default_rng(0))
    if not zone.holds(unknowns(allowed)).any():
        return
    with np.errstate(all="ignore"):
        best = _BestFit(observed, forward, unknowns).search()
    if best is not None and zone.chance(*zone.gaps(unknowns(best[None])), np).any():
        raise ValueError(
            f"Runs fail where {zone.describe(inputs)}, and the observations point there, where no run shows what the "
            f"simulator does. The posterior must be spread over that region, which cannot be done to a variable of "
            f"your own model. Give {listed(own)} a distribution instead, such as pm.Normal.dist(0, 1). Or mend the "
            "simulator and add runs there; or, if those inputs are impossible, rule them out with constraint=."
        )


def _fixed(observed: ObservationModel, priors: Priors) -> dict[str, np.ndarray]:
    """Return the precisions that the user fixed. For any other prior of theirs, the default stands in."""
    labels, fixed = observed.aligned.noise_group_labels, {}
    for name, shape in (("noise_precision", (len(labels),)), ("discrepancy_precision", ())):
        if isinstance(given := getattr(priors, name), np.ndarray | pd.Series):
            values = np.asarray(in_order(given, labels, what := f"Priors({name}=...)"))
            check_fits(values.shape, shape, what)
            fixed[name] = np.broadcast_to(values, shape).ravel()
    return fixed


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

    def violation(self, quantiles: np.ndarray) -> np.ndarray:
        """Return 0 for each set that lies within the region, where alone the emulator is to be believed."""
        return self._prior.constraint.violation(self(quantiles), self._prior.inputs).sum(axis=1)

    def __call__(self, quantiles: np.ndarray) -> np.ndarray:
        unit = np.repeat(self._known[None], len(quantiles), axis=0)
        for rows, name, at in self._sampled:
            unit[:, rows, self._prior.inputs.find(name)] = self._prior.marginal(quantiles[:, at], name)
        return unit


class _BestFit:
    """Weighted least squares for the forward model's mean."""

    def __init__(self, observed: ObservationModel, forward: ForwardModel, unknowns: Unknowns) -> None:
        self._forward = forward
        self._observed, self._unknowns, self._data = observed, unknowns, observed.measurements
        shapes, count = observed.discrepancy, len(observed.aligned.control_names)
        self._bias = np.append(np.ones(count), _AMPLE_BIAS**2 / (shapes.mean_square if shapes else 1.0))
        size = self._data.basis.size + observed.n_experiments * observed.forward.numbers_per_point
        self._batch = max(1, _NUMBERS_PER_BATCH // (size + len(self._data.values)))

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
        parts = []
        for start in range(0, len(quantiles), self._batch):
            predictions, picks = self._predictions(quantiles[start : start + self._batch])
            moments = [[own.mean, own.variance(self._data.experiment)] for own in predictions]
            parts.append(np.array(moments)[picks, :, np.arange(len(picks))].swapaxes(0, 1))
        return np.concatenate(parts, axis=1)

    def _jacobian(self, at: np.ndarray) -> np.ndarray:
        ahead, back = (np.clip(at + side * _STEP * np.eye(len(at)), 0, 1) for side in (1, -1))
        change = np.subtract(*np.split(self._moments(np.vstack([ahead, back]))[0], 2))
        return np.nan_to_num(change.T / (ahead - back).diagonal())

    def _whitener(self, variance: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return what divides columns (N, any) by the errors, to which the emulator adds ``variance``."""
        data = self._data
        variance = variance + np.vecdot(data.discarded, data.discarded)
        if data.errors.ndim == 1:
            sd = np.sqrt(data.variances + variance)[:, None]
            return lambda columns: columns / sd
        root = np.linalg.cholesky(data.errors + np.diag(variance))
        return lambda columns: solve_triangular(root, columns, lower=True, check_finite=False)

    def _refined(
        self, start: np.ndarray, whiten: Callable[[np.ndarray], np.ndarray]
    ) -> optimize.OptimizeResult:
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

    def search(self) -> np.ndarray | None:
        """Return the quantiles that fit best; None if nothing predicts."""
        observed, size = self._observed, self._unknowns.size
        seconds = self._forward.seconds(observed.n_experiments) + 1e-8 * self._data.basis.size + 1e-6
        count = int(np.clip(_SCOUT_BUDGET / seconds, _FEWEST_SCOUTS, _SCOUTS))
        rng = np.random.default_rng(0)
        scouts = points_within(self._unknowns.violation, count, size, rng) if size else np.empty((1, 0))
        means, variances = self._moments(scouts)
        if not (works := np.isfinite(means + variances).all(axis=1)).any():
            return None
        if not size:
            return scouts[0]
        whiten = self._whitener(np.median(variances[works], axis=0))
        misfits = np.abs(whiten((means[works] - self._data.values).T)).sum(axis=0)
        fits = [self._refined(start, whiten) for start in scouts[works][np.argsort(misfits)[:_STARTS]]]
        best = min(fits, key=lambda own: own.cost).x
        return self._refined(best, self._whitener(self._moments(best[None])[1, 0])).x

    def linearised(self) -> Prediction | None:
        """Return the prediction at the best fit, with the parameters as further latents. None if nothing predicts."""
        if (best := self.search()) is None:
            return None
        predictions, (pick,) = self._predictions(best[None])
        mean, basis, covariance, _ = own = predictions[pick]
        spread = own.variance(self._data.experiment, slice(self._observed.forward.n_latents))
        if not (is_free := np.minimum(best, 1 - best) > _AT_END).any():
            return own._replace(spread=spread)
        count = self._observed.n_experiments
        # A uniform quantile has the variance 1/12. The small diagonal lets a Cholesky factor exist.
        shared = np.broadcast_to((1 + 1e-13 * np.eye(count)) / 12, (is_free.sum(), 1, count, count))
        slopes, whiten = self._jacobian(best), self._whitener(own.variance(self._data.experiment)[0])
        misfit = whiten((self._data.values - mean).T)[:, 0]
        shift, along = _held_by_walls(self._unknowns.violation, best, is_free, whiten(slopes), misfit)
        basis = np.dstack([basis, (slopes @ along)[None]])
        return Prediction(mean + slopes @ shift, basis, np.concatenate([covariance, shared]), spread)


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


def _affordable(observed: ObservationModel) -> csr_array:
    """Return the weights (rows, N) of what is compared: each entry, or in a large problem a summary."""
    count, stride = len(observed.aligned.values), 1
    weights = eye_array(count, format="csr")
    while observed.errors.averaged(weights).seconds > _DENSITY_BUDGET:
        if count > _FEWEST_ROWS:
            count = max(count // 2, _FEWEST_ROWS)
        elif stride < observed.n_experiments:
            stride *= 2
        else:
            break
        weights = _summary(observed, np.flatnonzero(observed.aligned.experiment % stride == 0), count // 2)
    return weights


def _summary(observed: ObservationModel, rows: np.ndarray, count: int) -> csr_array:
    """Keep a patch of ``count`` entries, which shows the noise, and as many means of the others, which show a bias."""
    aligned = observed.aligned
    cells = np.column_stack([aligned.experiment, aligned.index.series, aligned.noise_group])[rows]
    along = aligned.index.coordinates[rows]
    spans = np.ptp(along, axis=0)
    along = (along - along.min(axis=0))[:, spans > 0] / spans[spans > 0]
    n_bins = max(1.0, count / len(np.unique(cells, axis=0))) ** (1 / max(along.shape[1], 1))
    distances = np.linalg.norm(along - 0.5, axis=1) + (cells != cells[len(rows) // 2]).any(axis=1) * len(
        spans
    )
    alone = np.zeros(len(rows))
    alone[np.argsort(distances, kind="stable")[:count]] = 1 + np.arange(min(count, len(rows)))
    keys = np.column_stack([cells, np.floor(along * int(n_bins) * (1 - 1e-9)), alone])
    _, mean_of, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return csr_array((1 / sizes[mean_of], (mean_of, rows)), shape=(len(sizes), len(aligned.values)))


def _density(
    observed: ObservationModel, prediction: Prediction, weights: csr_array, fixed: Mapping[str, np.ndarray]
) -> tuple[LogDensities, int]:
    """Return the log likelihood of some means, as a function of the hyperparameters' normal scores; and their count."""
    errors, terms, first = (
        observed.errors.averaged(weights),
        observed.terms,
        weights.indices[weights.indptr[:-1]],
    )
    kept, space = np.unique(observed.aligned.experiment[first]), observed.aligned.space
    space = OutputSpace(space.index.take(first), center=weights @ space.center, scale=weights @ space.scale)
    mean, basis = prediction.mean @ weights.T, (weights @ prediction.basis[0])[None]
    covariance, spread = (
        prediction.covariance[..., kept[:, None], kept],
        np.asarray(prediction.spread) @ weights.T,
    )
    free = {name: prior for name, prior in terms.priors.items() if name not in fixed}
    ends = np.cumsum([0, *(len(prior.centre) for prior in free.values())])

    def of_batch(scores: np.ndarray) -> np.ndarray:
        values = {name: np.outer(np.ones(len(scores)), own) for name, own in fixed.items()}
        values |= {
            name: free[name].at(own) for name, own in zip(free, np.hsplit(scores, ends[1:]), strict=False)
        }
        shape = terms.shape(values) if terms.size else scores[:, :0]
        settings = ErrorSettings(values["noise_precision"], terms.process(shape), terms.bend(shape, space))
        many = Prediction(
            mean.repeat(len(scores), axis=0), basis, covariance.repeat(len(scores), axis=1), spread
        )
        return Comparison(errors, many, settings).logp

    def log_likelihoods(scores: np.ndarray) -> np.ndarray:
        step = max(1, _NUMBERS_PER_BATCH // errors.numbers_per_set)
        return np.concatenate(
            [of_batch(scores[start : start + step]) for start in range(0, len(scores), step)]
        )

    return log_likelihoods, int(ends[-1])
