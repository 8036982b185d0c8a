"""Choosing each component's processes, their weights, and the variance that they have earned."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.forward.blend import Blend, WarpedEmulator
from pymc_calib.forward.cross_validation import DEFAULT_FOLDS, counts_of, enough_of, folds_of
from pymc_calib.forward.gp_emulator import GPEmulator
from pymc_calib.forward.gp_recipe import GPRecipe, check_memory, mode_finder, most_needed, worth_keeping
from pymc_calib.gp.basis import Basis
from pymc_calib.gp.components import shuffled_runs
from pymc_calib.gp.forms import Form, Process, Search, best
from pymc_calib.storage.records import Record

_PLAIN, _FLEXIBLE = Form("squared_exponential"), Form("matern52", True)
_OTHERS = (Form("squared_exponential", True), Form("matern32", True), Form("matern52"))

# An error under this share of the runs' spread is below that of any measurement, so no costlier form is tried.
_NEGLIGIBLE_ERROR = 1e-4
# Up to so many runs every form is fitted to them all, and again in each fold. Beyond, hyperparameters can hardly
# overfit: one form is chosen on a part of the runs, and leaving out one run at a time is honest enough.
_MOST_RUNS_BLENDED, _RUNS_TO_CALIBRATE = 300, 600
# Forms are compared on no more components than carry nearly all the error of any emulator.
_MOST_QUICK_COMPONENTS = 10
# A component that makes under this share of the squared error gets one process. A form is a member only if its log
# posterior density is within so much, and so much for each run, of the best one's. Each member slows the sampler.
_SMALLEST_SHARE, _MARGIN, _MARGIN_PER_RUN, _MOST_MEMBERS = 0.01, 5.0, 0.1, 3
# A member's weight falls as this power of its held-out squared error, and it is dropped below this share of the best.
_WEIGHT_POWER, _SMALLEST_WEIGHT = 2.0, 0.2
# A factor on a variance is log-normal about 1 a priori, with this sd.
_LOG_FACTORS, _LOG_SD_OF_FACTOR = np.linspace(-1, 12, 261), 1.0
# Overfitted hyperparameters hardly ever do more than halve an sd.
_MOST_OVERFIT = 4.0
# An error beyond 2.5 sds counts as one of 2.5, or a few would widen every interval far past its stated coverage.
_WILD = 2.5**2
# So many errors show their tails, and the factor then grows until 95% intervals cover 95% of them.
_RUNS_TO_SEE_TAILS = 100
# The logarithm of an input is tried as a start if its bounds are this many times apart.
_WIDE_RATIO = 10.0


class Effort(Enum):
    QUICK = auto()  # two forms for each of a few components: enough to compare transforms and wrappers
    SINGLE = auto()  # the best process for each component, at the mode of the priors that are sampled
    BLEND = auto()  # an average, with a cross-validated variance


class _Tried(NamedTuple):
    """The components that are kept, and for each the processes that were fitted to all the runs."""

    runs: Ensemble
    basis: Basis
    searches: list[Search]
    forms: list[list[Process]]
    n_neighbours: int | None
    is_large: bool


@dataclass(frozen=True, eq=False)
class ProcessRecipe:
    """``leaf`` carries the user's options."""

    leaf: GPRecipe
    effort: Effort

    def fit(self, runs: Ensemble) -> WarpedEmulator | Blend:
        tried = self._try_forms(runs)
        if self.effort is Effort.BLEND:
            return self._blend(tried)
        single = self._emulator(tried, [[best(own)] for own in tried.forms])
        if self.effort is Effort.QUICK:
            return single
        finder = mode_finder(single.gps, self.leaf.priors)
        rows = np.array([finder.row(at, row) for at, row in enumerate(single.hyper)])
        return self.leaf.smoothed(single.at(rows))[0]

    def _try_forms(self, runs: Ensemble) -> _Tried:
        n_neighbours, count, filled, vectors = self.leaf.prepare(runs)
        most = most_needed(vectors[:, :_MOST_QUICK_COMPONENTS] if self.effort is Effort.QUICK else vectors)
        plain = GPEmulator(runs, vectors[:, : count or most], mean=self.leaf.mean, filled=filled)
        rates, variances = _log_rates(runs.inputs), (vectors**2).sum(axis=0)
        searches = [Search(own, plain.features, self.leaf.mean, rates) for own in plain.gps.components]
        is_large = bool(n_neighbours) or runs.n_runs > _MOST_RUNS_BLENDED

        @cache  # Components are fitted only as far as the rule for keeping them looks.
        def forms_of(at: int) -> list[Process]:
            search, tolerance = searches[at], _NEGLIGIBLE_ERROR**2 * variances.sum() / variances[at]
            return (
                [_on_many_runs(search, tolerance, n_neighbours)]
                if is_large
                else self._first_forms(search, tolerance)
            )

        if count is None:
            leaders = (own.conditioned(best(forms_of(at)), n_neighbours) for at, own in enumerate(searches))
            check_memory(runs, count := len(worth_keeping(leaders, vectors)), n_neighbours)
        searches, forms = searches[:count], [forms_of(at) for at in range(count)]
        if self.effort is not Effort.QUICK and not is_large:
            _add_other_forms(searches, forms, variances[:count])
        basis = Basis(filled, np.ascontiguousarray(vectors[:, :count]))
        return _Tried(runs, basis, searches, forms, n_neighbours, is_large)

    def _blend(self, tried: _Tried) -> Blend:
        if tried.is_large:
            return self._one_for_each(tried)
        folds, counts = folds_of(tried.runs), counts_of(tried.runs)
        parts = [
            _blended(search, own, enough_of(folds), counts)
            for search, own in zip(tried.searches, tried.forms, strict=True)
        ]
        members, weights, factors = zip(*parts, strict=True)
        return Blend(
            self._emulator(tried, members), block_diag(*weights), np.array(factors), self._discarded(tried)
        )

    def _one_for_each(self, tried: _Tried) -> Blend:
        (emulator, tested), factors = self.leaf.smoothed(self._emulator(tried, tried.forms)), []
        for at, (search, (process,)) in enumerate(zip(tried.searches, tried.forms, strict=True)):
            runs = search.component
            if tested:
                _, rows, errors, variance = tested[at]
            else:
                rows = shuffled_runs(runs)[:_RUNS_TO_CALIBRATE]
                mean, whole = search.conditioned(process, tried.n_neighbours).leave_one_out(rows)
                errors, variance = runs.weights[rows] - mean, (whole - runs.noise[rows]).clip(min=0)
            # Akaike's (1969) final prediction error allows for what the hyperparameters have fitted.
            overfit = 1 + 2 * (len(process.hyper) + np.count_nonzero(process.rates)) / len(runs.weights)
            factors.append(overfit * _factor(errors, variance, runs.noise[rows], np.ones(len(rows))))
        return Blend(emulator, np.eye(len(factors)), np.array(factors), self._discarded(tried))

    def _discarded(self, tried: _Tried) -> np.ndarray:
        runs, basis = tried.runs, tried.basis
        can_overfit = self.leaf.basis is None and runs.n_runs <= _MOST_RUNS_BLENDED
        return (
            basis.discarded_of_new_runs(folds)
            if can_overfit and (folds := folds_of(runs)).any()
            else basis.discarded
        )

    def _emulator(self, tried: _Tried, members: Sequence[list[Process]]) -> WarpedEmulator:
        forms, rates, rows, _ = zip(*chain.from_iterable(members), strict=True)
        columns = np.repeat(tried.basis.vectors, [len(own) for own in members], axis=1)
        options = np.array(rates), self._asked(), tried.n_neighbours, tried.basis.outputs
        return WarpedEmulator(tried.runs, columns, [own.family for own in forms], *options).at(np.array(rows))

    def _first_forms(self, search: Search, tolerance: float) -> list[Process]:
        n_starts = 1 if self.effort is Effort.QUICK else 2
        plain = search.fit(_PLAIN, n_starts)
        if _missed(search, plain) < tolerance:
            return [plain]
        return [plain, search.fit(_FLEXIBLE)]

    def _asked(self) -> Record:
        leaf = self.leaf
        return {
            "n_components": leaf.n_components and int(leaf.n_components),
            "mean": leaf.mean,
            "neighbours": leaf.neighbours,
            "has_basis": leaf.basis is not None,
            "is_single": self.effort is Effort.SINGLE,
        }


def _log_rates(inputs: InputSpace) -> np.ndarray:
    is_wide = (inputs.lower > 0) & (inputs.upper > _WIDE_RATIO * inputs.lower) & ~inputs.log
    return np.log(np.where(is_wide, inputs.upper, 1.0) / np.where(is_wide, inputs.lower, 1.0))


def _missed(search: Search, process: Process) -> float:
    """Return the mean squared error of leaving out each run."""
    weights = search.component.weights
    predicted, _ = search.conditioned(process).leave_one_out(np.arange(len(weights)))
    return float(np.mean((predicted - weights) ** 2))


def _add_other_forms(searches: list[Search], forms: list[list[Process]], variances: np.ndarray) -> None:
    """Try more forms for the components that err most, and leave those that hardly matter only their best."""
    errors = variances * [_missed(search, best(own)) for search, own in zip(searches, forms, strict=True)]
    for at in np.argsort(-errors):
        search, own = searches[at], forms[at]
        if len(own) > 1 and errors[at] > _SMALLEST_SHARE * errors.sum():
            own += [search.fit_like(form, best(own) if form.is_warped else own[0]) for form in _OTHERS]
            errors[at] = variances[at] * _missed(search, best(own))
        else:
            own[:] = [best(own)]


def _on_many_runs(search: Search, tolerance: float, n_neighbours: int | None) -> Process:
    """Choose the form that best predicts some runs from others, and refine its hyperparameters on them all."""
    rows = shuffled_runs(search.component)
    count = min(_MOST_RUNS_BLENDED, 3 * len(rows) // 4)
    few, others = search.take(rows[:count]), search.component.take(rows[count : count + _RUNS_TO_CALIBRATE])

    def error(process: Process) -> float:
        return float(np.mean((few.conditioned(process).mean(others.points) - others.weights) ** 2))

    forms = [few.fit(_PLAIN, 2)]
    if error(forms[0]) > tolerance:
        forms.append(few.fit(_FLEXIBLE))
        forms += [few.fit_like(form, best(forms)) for form in _OTHERS[:2]]
    chosen = min(forms, key=error)
    return search.climb(chosen.form, chosen, keep_warps=True, n_neighbours=n_neighbours)


def _blended(
    search: Search, forms: list[Process], folds: np.ndarray, counts: np.ndarray
) -> tuple[list[Process], np.ndarray, float]:
    """Return one component's members, their weights and its factor. ``counts`` lets a group of twins count once."""
    component = search.component
    least = best(forms).value - _MARGIN - _MARGIN_PER_RUN * len(folds)
    members = sorted((own for own in forms if own.value >= least), key=lambda own: -own.value)[:_MOST_MEMBERS]
    if not folds.any():
        return members[:1], np.ones(1), 1.0
    refitted, means, variances = np.empty((3, len(members), len(folds)))
    for fold in np.unique(folds[folds >= 0]):
        # Starting from the fit to all the runs would keep its choice among modes, which the held-out ones helped make.
        rest, held = search.take(folds != fold), folds == fold
        first = rest.fit(members[0].form)
        for at, member in enumerate(members):
            process = rest.fit_like(member.form, first) if at else first
            refitted[at, held] = rest.conditioned(process).mean(component.points[held])
            means[at, held], variances[at, held] = rest.conditioned(member).marginal(component.points[held])
    used = folds >= 0
    errors, counts = component.weights[used] - refitted[:, used], counts[used]
    squares = errors**2 @ counts + np.finfo(float).tiny
    weights = (squares.min() / squares) ** _WEIGHT_POWER
    weights[weights < _SMALLEST_WEIGHT] = 0.0
    weights /= weights.sum()
    # The errors of the refits are honest. The variance to hold against them is what the members themselves claim.
    variance = weights @ (variances[:, used] + (means[:, used] - weights @ means[:, used]) ** 2)
    factor = _factor(weights @ errors, variance, component.noise[used], counts)
    # A refit has fewer runs for each hyperparameter, so it overfits more. A large factor has other causes than that.
    factor /= np.clip(factor, 1.0, _MOST_OVERFIT) ** (1 / DEFAULT_FOLDS)
    return list(compress(members, weights)), weights[weights > 0], factor


def _factor(errors: np.ndarray, variances: np.ndarray, noise: np.ndarray, counts: np.ndarray) -> float:
    """Return the posterior mean of f, where the errors are normal with variance f ``variances`` + ``noise``."""
    factors = np.exp(_LOG_FACTORS)
    total = factors[:, None] * variances + noise + np.finfo(float).tiny
    squares = errors**2 / total
    misfits = np.minimum(squares, _WILD) + _WILD * np.log(np.maximum(squares / _WILD, 1))
    logs = -((np.log(total) + misfits) @ counts + (_LOG_FACTORS / _LOG_SD_OF_FACTOR) ** 2) / 2
    factor = float(np.average(factors, weights=np.exp(logs - logs.max())))
    if counts.sum() < _RUNS_TO_SEE_TAILS:
        return factor
    tail = np.quantile(errors**2 / (factor * variances + noise), 0.95, weights=counts, method="inverted_cdf")
    return factor * max(1.0, tail / 1.96**2)
