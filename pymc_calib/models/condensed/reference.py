"""The best fit of the parameters and of the errors' hyperparameters, and which terms the data ask for there."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from pymc_calib.gp.correlated import Comparison
from pymc_calib.gp.evidence import curvature
from pymc_calib.models.best_fit import BestFit, Unknowns
from pymc_calib.models.condensed.mean import SharedMean
from pymc_calib.models.condensed.signal import Hyper, Joint, Signal
from pymc_calib.models.error_choice import best_form, fixed_values, forms_of
from pymc_calib.models.error_form import NormalPrior
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors

# The inducing entries: to compare the forms, and to settle the chosen one's hyperparameters.
_RANK_TO_CHOOSE, RANK_TO_SETTLE = 32, 96
# In normal scores: how far a hyperparameter may go, and the step of a difference.
_FARTHEST, _STEP = 8.0, 1e-4
_UNRELATED = 5.5  # A score of β at which the bias changes over a two-hundredth of a control's range.
_MOST_ITERATIONS = 40
# With less of any, the exact density takes a few ms, and the errors' hyperparameters are too vague to hold.
_FEWEST_EXPERIMENTS, _FEWEST_ROWS, _FEWEST_OBSERVATIONS = 30, 250, 400
MOST_GROUPS = 12  # The best fit's cost grows as their square.


def suits_condensing(observed: ObservationModel, unknowns: Unknowns) -> bool:
    """Whether the experiments are many, and differ only in their controls, through one emulator that is fixed."""
    forward, counts = observed.forward, np.bincount(observed.aligned.experiment)
    return (
        len(counts) >= _FEWEST_EXPERIMENTS
        and observed.n_rows > _FEWEST_ROWS
        and len(observed.aligned.values) >= _FEWEST_OBSERVATIONS
        and observed.n_groups <= MOST_GROUPS
        and unknowns.are_shared
        and forward.is_chosen
        and len(forward.marginals(forward.features(forward.ensemble.unit_design[:1]))) == 1
    )


def is_quicker_apart(observed: ObservationModel) -> bool:
    """Whether the curves are so long that projecting each, which takes plain errors, does better than condensing."""
    rows, apart = observed.n_rows, observed.forward.seconds(observed.n_experiments)
    return observed.is_plain and apart + 1e-11 * rows**3 + 1e-8 * rows**2 < 2e-7 * len(
        observed.aligned.values
    )


class SharedFit(BestFit):
    """Weighted least squares, where the emulator adds no variance of its own."""

    def __init__(self, observed: ObservationModel, unknowns: Unknowns) -> None:
        super().__init__(observed, observed.forward, unknowns)
        self.mean = SharedMean(observed)
        self.seconds, self._batch = self.mean.seconds, 1 + 400_000 // len(self._data.values)

    def _batch_moments(self, quantiles: np.ndarray) -> np.ndarray:
        means = self.mean(self.unit(quantiles))
        return np.array([means, np.zeros(means.shape)])

    def unit(self, quantiles: np.ndarray) -> np.ndarray:
        return self._unknowns(quantiles)[:, 0]

    def under(self, comparison: Comparison, mean: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Search again, with the errors of a ``comparison`` with that ``mean``."""
        slope, data = comparison.slope[0], self._data
        self._data = replace(data, values=mean + comparison.residual[0] / slope)
        best = self.search(
            lambda columns: comparison.covariance.whiten((slope * columns.T).T[None].copy())[0], start
        )
        self._data = data
        return start if best is None else best

    def tangent(self, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return columns (observations, any) whose standard normal weights stand for the parameters, and the steps."""
        _, *parts = self._tangent(best, self.mean(self.unit(best[None]))[0], self._whitener(np.zeros(1)))
        columns, steps = (own / math.sqrt(12) if own.size else np.zeros((len(own), 1)) for own in parts)
        return columns, steps


@dataclass(frozen=True, eq=False)
class Reference:
    """The model with its chosen form, and where it fits best. ``best`` is in quantiles, which the ``steps`` move."""

    observed: ObservationModel
    fit: SharedFit
    best: np.ndarray
    unit: np.ndarray
    tangent: np.ndarray
    steps: np.ndarray
    signal: Signal
    hyper: Hyper

    @property
    def mean(self) -> SharedMean:
        return self.fit.mean

    def around(self, covariance: np.ndarray) -> np.ndarray:
        """Return the inputs (axes, 2, inputs) one sd to either side, given the tangent's ``covariance``."""
        levels, axes = np.linalg.eigh(covariance)
        moves = (self.steps @ (axes * np.sqrt(levels.clip(min=0)))).T
        ahead, back = (self.fit.unit((self.best + side * moves).clip(0, 1)) for side in (1, -1))
        return np.stack([ahead, back], axis=1)[(ahead != back).any(axis=1)]

    def joint(self, rank: int) -> Joint:
        return Joint(self.observed, self.signal, self.mean(self.unit[None])[0], self.hyper, rank)


class _Scores:
    """The hyperparameters that the user has not fixed, as normal scores under their default priors."""

    def __init__(self, observed: ObservationModel, fixed: Mapping[str, np.ndarray]) -> None:
        priors, count = dict(observed.terms.priors), len(observed.aligned.control_names)
        if shapes := observed.discrepancy:
            priors["discrepancy_precision"] = NormalPrior.between(
                shapes.mean_square / 4, shapes.mean_square / 0.005**2
            )
            priors["discrepancy_beta"] = NormalPrior.between(np.full(count, 0.02), np.full(count, 25.0))
        self._observed, self._fixed = observed, fixed
        self._free = {name: prior for name, prior in priors.items() if name not in fixed}
        self._ends = np.cumsum([len(prior.centre) for prior in self._free.values()], dtype=int)

    def __call__(self, scores: np.ndarray) -> Hyper:
        observed, parts = self._observed, np.split(scores, self._ends)
        values = {
            name: prior.at(own)[None] for (name, prior), own in zip(self._free.items(), parts, strict=False)
        }
        values |= {name: own[None] for name, own in self._fixed.items()}
        discrepancy = np.zeros((1, len(observed.aligned.control_names) + 1))
        if observed.discrepancy:
            discrepancy = np.hstack([values["discrepancy_beta"], 1 / values["discrepancy_precision"]])
        shape = observed.terms.shape(values) if observed.terms.size else np.empty((1, 0))
        return Hyper(discrepancy, values["noise_precision"], shape)

    def starts(self, residual: np.ndarray) -> list[np.ndarray]:
        """Let the noise and the discrepancy each explain half of a ``residual``.

        A bias of each experiment's own is another mode than a smooth one, and gets a start of its own.
        """
        data, shapes = self._observed.measurements, self._observed.discrepancy
        squares = np.bincount(data.group, residual**2 / data.variances) / np.bincount(data.group)
        guesses = {
            "noise_precision": 2 / (squares + 1e-300),
            "discrepancy_precision": 2
            * (shapes.mean_square if shapes else 1.0)
            / (np.mean(residual**2) + 1e-300),
        }
        scores = [np.empty(0)]
        for name, (centre, spread, is_share) in self._free.items():
            guess = guesses.get(name)
            value = (
                centre
                if guess is None
                else special.logit(np.minimum(guess, 0.9))
                if is_share
                else np.log(guess)
            )
            scores.append(np.clip((value - centre) / spread, -4, 4))
        start = np.concatenate(scores)
        is_beta = np.repeat(
            [name == "discrepancy_beta" for name in self._free], np.diff(self._ends, prepend=0)
        )
        return [start, np.where(is_beta, _UNRELATED, start)] if is_beta.any() else [start]


def _log_posterior(joint: Joint, scores: _Scores, tangent: np.ndarray) -> Callable[[np.ndarray], float]:
    return lambda at: max(joint.comparison(scores(at), tangent[None]).logp.item(), -1e100) - at @ at / 2


def _climbed(log_posterior: Callable[[np.ndarray], float], start: np.ndarray) -> np.ndarray:
    """Return the mode. Each score is first scaled by its own curvature, as the noise's is far the greatest."""
    if not len(start):
        return start
    here, steps = log_posterior(start), 0.05 * np.eye(len(start))
    bends = (
        np.array([2 * here - log_posterior(start + own) - log_posterior(start - own) for own in steps])
        / 0.05**2
    )
    scales = np.clip(np.abs(bends), 1.0, 1e6) ** -0.5

    def cost(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        value, at = log_posterior(scaled * scales), scaled * scales
        ahead = np.array([log_posterior(at + own) for own in _STEP * np.eye(len(at))])
        return here - value, (value - ahead) / _STEP * scales

    costs = [math.inf] * 3

    def stop_once_level(intermediate_result: optimize.OptimizeResult) -> None:
        costs.append(intermediate_result.fun)
        if costs[-4] - costs[-1] < 0.05:
            raise StopIteration

    found = optimize.minimize(
        cost,
        start / scales,
        jac=True,
        method="L-BFGS-B",
        bounds=np.outer(_FARTHEST / scales, [-1, 1]),
        callback=stop_once_level,
        options={"gtol": 0.02, "ftol": 0.0, "maxfun": _MOST_ITERATIONS, "maxls": 6},
    )
    return found.x * scales


def find_reference(observed: ObservationModel, fit: SharedFit, priors: Priors, terms: list[str]) -> Reference:
    """Choose among the ``terms`` by Laplace's approximation of the evidence, with the parameters linearised."""
    if (best := fit.search()) is None:
        raise ValueError(
            "The emulator predicts nothing for these experiments. Check their controls and the priors."
        )
    fixed = fixed_values(observed, priors)

    def centred(best: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Signal]:
        fit.mean.centre_on(unit := fit.unit(best[None])[0])
        return unit, fit.mean(unit[None])[0], *fit.tangent(best), Signal(observed, unit)

    unit, mean, tangent, steps, signal = centred(best)
    forms, found, modes = forms_of(observed, terms), {}, {}
    for flags, form in forms.items():
        scores = _Scores(own := observed.with_form(form), fixed)
        climbs = []
        for start in scores.starts(observed.measurements.values - mean):
            log_posterior = _log_posterior(
                Joint(own, signal, mean, scores(start), _RANK_TO_CHOOSE), scores, tangent
            )
            climbs.append((log_posterior, _climbed(log_posterior, start)))
        log_posterior, mode = max(climbs, key=lambda climb: climb[0](climb[1]))
        modes[flags] = mode
        levels = np.linalg.eigvalsh(curvature(log_posterior, mode, 0.02)) if terms else np.ones(1)
        found[flags] = log_posterior(mode) - np.log(levels.clip(min=1.0)).sum() / 2
    flags, form = best_form(forms, found, terms)
    scores, mode = _Scores(observed := observed.with_form(form), fixed), modes[flags]
    for is_last in (False, True):
        joint = Joint(observed, signal, mean, scores(mode), RANK_TO_SETTLE)
        mode = _climbed(_log_posterior(joint, scores, tangent), mode) if is_last else mode
        best = fit.under(joint.comparison(scores(mode)), mean, best)
        unit, mean, tangent, steps, signal = centred(best)
    return Reference(observed, fit, best, unit, tangent, steps, signal, scores(mode))
