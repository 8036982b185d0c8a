"""A few hundred simulations at one point, which show whether a long ABC run is worth starting."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from pymc.initial_point import make_initial_point_fns_per_chain

from pymc_calib.data.aliases import Values
from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import along_dims
from pymc_calib.models.abc.estimators import Estimator, SyntheticNormal, shrunk_covariance
from pymc_calib.models.abc.likelihoods import check_choice
from pymc_calib.models.abc.term import ABCTerm, draw_seeds
from pymc_calib.steps.abc.probes import (
    LEAST_SMOOTHNESS,
    MOST_NOISE,
    SIGNIFICANCE,
    likelihood_noise,
    mean_smoothness,
    reach_among,
    smoothness,
)
from pymc_calib.steps.abc.search import prior_metric
from pymc_calib.steps.abc.seeds import agree
from pymc_calib.steps.abc.target import ABCTarget

_GOOD_NOISE = 1.2  # Near the sd at which a pseudo-marginal chain costs least (Doucet et al., 2015).
_FEWEST_VALID_RUNS = 20  # SciPy's test of normality needs these.
_STRONG_CORRELATION = 0.5  # Ignoring it puts the variance of a sum or a difference out by half.
_N_PROBES = 5  # As in warm-up, so that both judge the smoothness alike.
_RUNS_PER_TRIAL = 10  # Their median is good to 0.4 sd, enough to see a shift of 2.
_MOST_TRIALS = 8  # Each shortens a step up to tenfold.


@dataclass(frozen=True, eq=False)
class PilotCheck:
    """What :func:`pilot_check` found. Print it for a report.

    Attributes
    ----------
    name : str
        The likelihood that was checked.
    calls : int
        The simulations that the check took.
    failure_share : float
        The share of runs at the point that failed.
    log_likelihood_sd : float
        The noise of the log likelihood at the model's ``n_simulations``. Above 2, chains stick.
    recommended_simulations : int or None
        About the fewest that bring the noise to 1.2; None if the kernel caught too few runs to tell.
    repeatable : bool
        Whether one seed gives one answer, as sticky seeds require.
    smoothness : float
        The correlation of a seed's noise between nearby points: 1 is smooth, and 0 as rough as a new seed.
    reach : float
        The p-value of the observed statistics among the simulated ones, with the tolerance added.
    statistics : pandas.DataFrame
        A row for each statistic, with ``observed``, ``mean``, ``sd``, ``z`` (the observed value's normal
        score), ``skewness``, ``excess_kurtosis``, ``normality`` (a p-value) and ``smoothness``.
    findings : list of str
        The problems, each with its remedy.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta, rng: rng.normal(theta), shape=1, stochastic=True)
    >>> with pm.Model():
    ...     y = pmc.SyntheticLikelihood("y", simulator, pm.Normal("mean", 0, 5), observed=[0.5])
    ...     report = pmc.pilot_check(random_seed=1)
    >>> report.repeatable, round(report.smoothness, 1)
    (True, 1.0)
    """

    name: str
    calls: int
    failure_share: float
    log_likelihood_sd: float
    recommended_simulations: int | None
    repeatable: bool
    smoothness: float
    reach: float
    statistics: pd.DataFrame
    findings: list[str]

    def __repr__(self) -> str:
        lines = [
            f"Pilot check of {self.name!r}: {self.calls} simulations, {self.failure_share:.0%} failed",
            f"  sd of the log likelihood  {self.log_likelihood_sd:.2g}",
            f"  recommended simulations   {self.recommended_simulations}",
            f"  repeatable, smoothness    {self.repeatable}, {self.smoothness:.2f}",
            f"  reach (p-value)           {self.reach:.2g}",
            self.statistics.to_string(float_format="{:.3g}".format, max_rows=30),
        ]
        findings = [textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in self.findings]
        return "\n".join(lines + (findings or ["No problem found at this point."]))


def pilot_check(
    model: pm.Model | None = None,
    *,
    point: Mapping[str, Values] | None = None,
    name: str | None = None,
    n_runs: int | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> PilotCheck:
    """Check a :func:`SyntheticLikelihood` or :func:`KernelLikelihood` at one point, before a long run.

    Parameters
    ----------
    model
        The default is the enclosing model.
    point
        Values of free variables by name, in their own units: your best guess. The others take the model's
        initial values. Far from the posterior, the noise and the reach look worse than they are.
    name
        Which likelihood, if the model has several.
    n_runs
        Simulations at the point; by default 500, or ten times ``n_simulations``. Smoothness takes about 200
        more, and 30 for each parameter.
    random_seed
        Fixes the result.

    Returns
    -------
    PilotCheck

    Raises
    ------
    ValueError
        If the model has no such likelihood, or several and no ``name``; if ``point`` names anything but free
        variables, or has no density; if ``n_runs`` is too small; or if fewer than 20 simulations succeed.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta, rng: rng.normal(theta), shape=1, stochastic=True)
    >>> with pm.Model():
    ...     y = pmc.SyntheticLikelihood("y", simulator, pm.Normal("mean", 0, 5), observed=[8.0])
    ...     near, far = (pmc.pilot_check(point={"mean": mean}, random_seed=1) for mean in (8.0, 0.0))
    >>> near.reach > 0.5, far.reach < 0.001
    (True, True)
    """
    model, rng = pm.modelcontext(model), np.random.default_rng(random_seed)
    target = ABCTarget(model)
    names = [term.name for term in target.terms]
    name = names[0] if name is None and len(names) == 1 else name
    check_choice("name", name, names)
    index = names.index(str(name))
    term = target.terms[index]
    n_runs = max(500, 10 * term.n_simulations) if n_runs is None else n_runs
    checked_count("n_runs", n_runs, least=max(50, 2 * term.n_simulations))
    position = _position(model, target, point or {})
    if (evaluation := target.evaluate(position)) is None:
        raise ValueError("The model's density is zero at `point`. Give values strictly inside the priors.")
    seeds, theta = draw_seeds(rng, n_runs), evaluation.thetas[index]
    pool = target.simulate(index, theta, seeds)
    valid = pool[np.isfinite(pool[:, 0])]
    if len(valid) < _FEWEST_VALID_RUNS:
        raise ValueError(f"Only {len(valid)} of {n_runs} simulations succeeded at `point`. Choose another.")
    again = target.simulate(index, theta, seeds[:_RUNS_PER_TRIAL][::-1])[::-1]
    correlations = smoothness(target, index, _neighbours(target, index, position, valid, rng), rng)
    blurred = valid + rng.normal(0, np.sqrt(term.estimator.tolerance_variance), valid.shape)
    scores, reach = reach_among(term.estimator.observed, blurred)
    result = PilotCheck(
        name=term.name,
        calls=target.calls,
        failure_share=1 - len(valid) / n_runs,
        log_likelihood_sd=likelihood_noise(term.estimator, pool, term.n_simulations, rng),
        recommended_simulations=_recommended_simulations(term, pool, rng),
        repeatable=agree(pool[:_RUNS_PER_TRIAL], again, term.estimator.epsilon),
        smoothness=mean_smoothness(correlations),
        reach=reach,
        statistics=_table(term.estimator, valid, scores, correlations),
        findings=[],
    )
    result.findings.extend(_sampler_findings(result) + _likelihood_findings(result, term.estimator, valid))
    return result


def _position(model: pm.Model, target: ABCTarget, point: Mapping[str, Values]) -> np.ndarray:
    names = [rv.name for rv in model.free_RVs]
    if not isinstance(point, Mapping) or set(point) - set(names):
        raise ValueError(f"point must map some of the free variables {names} to values, but is {point!r}.")
    dims = model.named_vars_to_dims
    overrides = {
        name: np.asarray(along_dims(value, dims.get(name), model.coords, f"point[{name!r}]"))
        for name, value in point.items()
    }
    (make_point,) = make_initial_point_fns_per_chain(model=model, overrides=overrides, chains=1)
    with np.errstate(all="ignore"):
        return target.position_of(make_point(0))


def _neighbours(
    target: ABCTarget, index: int, position: np.ndarray, valid: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the position, then others about a posterior sd away: a tiny step makes anything look smooth."""
    low, middle, high = np.quantile(valid, [0.16, 0.5, 0.84], axis=0)
    noise = np.hypot(
        np.where(high > low, (high - low) / 2, valid.std(axis=0)), target.terms[index].estimator.epsilon
    )
    steps = prior_metric(target, position).sd
    for column, unit in enumerate(np.eye(target.size)):
        for _ in range(_MOST_TRIALS):
            shift = math.inf
            if moved := target.evaluate(target.rounded(position + steps[column] * unit)):
                runs = target.simulate(index, moved.thetas[index], draw_seeds(rng, _RUNS_PER_TRIAL))
                if len(runs := runs[np.isfinite(runs[:, 0])]):
                    shifts = np.abs(np.median(runs, axis=0) - middle)[noise > 0] / noise[noise > 0]
                    shift = shifts.max(initial=0)
            if shift <= 2:
                break
            steps[column] *= max(1 / shift, 0.1)
    return np.vstack([position, target.rounded(position + steps * rng.normal(size=(_N_PROBES, target.size)))])


def _recommended_simulations(term: ABCTerm, pool: np.ndarray, rng: np.random.Generator) -> int | None:
    """Try larger and larger subsets. Past a quarter of the pool, the variance falls as one over their size."""
    estimator = term.estimator
    count = 1
    # A density fitted to fewer runs distorts the posterior, even if it is quiet.
    if estimator.fewest_valid > 1:
        count = max(10, 2 * term.n_statistics if estimator.covariance == "full" else 0)
    count = min(count, len(pool) // 2)
    while (noise := likelihood_noise(estimator, pool, count, rng)) > _GOOD_NOISE:
        if count >= len(pool) // 4:
            return math.ceil(count * (noise / _GOOD_NOISE) ** 2) if noise < 1e6 else None
        count = math.ceil(1.25 * count)
    return count


def _table(
    estimator: Estimator, valid: np.ndarray, scores: np.ndarray, correlations: np.ndarray
) -> pd.DataFrame:
    from scipy import stats

    shifted = valid - valid[0]
    table = pd.DataFrame(
        {"observed": estimator.observed, "mean": valid.mean(axis=0), "sd": shifted.std(axis=0)}
    )
    table["z"] = scores
    varies = np.ptp(valid, axis=0) > 0
    for column, measure in [
        ("skewness", stats.skew),
        ("excess_kurtosis", stats.kurtosis),
        ("normality", lambda runs: stats.normaltest(runs).pvalue),
    ]:
        table[column] = [measure(runs) if ok else np.nan for runs, ok in zip(shifted.T, varies, strict=True)]
    return table.assign(smoothness=correlations).rename_axis("statistic")


def _sampler_findings(check: PilotCheck) -> list[str]:
    findings = []
    if not check.repeatable:
        findings.append(
            "One seed gave two answers. Draw only from the given `rng`, or use "
            "ABCMetropolis(method='pseudo-marginal')."
        )
    elif check.smoothness < LEAST_SMOOTHNESS:
        findings.append(
            "The simulator is not smooth for a fixed seed, so HamiltonianABC will fall back to a random walk. "
            "Transforming uniform or normal draws, as by an inverse CDF, can make it smooth."
        )
    if not check.statistics["sd"].any():
        findings.append("Every seed gave the same statistics. Does the simulator draw from the given `rng`?")
    if check.log_likelihood_sd > MOST_NOISE:
        findings.append(
            "The log likelihood is too noisy here. Raise n_simulations or epsilon, or use fewer statistics."
        )
    return findings


def _likelihood_findings(check: PilotCheck, estimator: Estimator, valid: np.ndarray) -> list[str]:
    findings, table = [], check.statistics
    if check.reach < SIGNIFICANCE:
        findings.append(
            f"The simulator does not reach the observed statistics from this point; statistic "
            f"{table['z'].abs().idxmax()} is the furthest. If no point does better, the model cannot explain "
            "the data."
        )
    # With enough runs any departure is significant, so it must be sizeable too.
    is_sizeable = (table["skewness"].abs() > 0.5) | (table["excess_kurtosis"].abs() > 1)
    matters = table["sd"] > estimator.epsilon
    skewed = table.index[(table["normality"] < SIGNIFICANCE) & is_sizeable & matters].tolist()
    if skewed and isinstance(estimator, SyntheticNormal):
        findings.append(
            f"Statistics {skewed} are far from normal, which biases the synthetic likelihood. Transform them "
            "in `summary`, or use LearnedLikelihood, density='kde' or KernelLikelihood."
        )
    standardised = (valid - valid.mean(axis=0)) / np.hypot(table["sd"], estimator.epsilon).replace(
        0, 1
    ).to_numpy()
    strongest = np.abs(np.triu(shrunk_covariance(standardised), 1)).max()
    if estimator.covariance == "diagonal" and strongest > _STRONG_CORRELATION:
        findings.append(
            f"Two statistics have a correlation of {strongest:.2f}, so a diagonal covariance misstates the "
            "posterior's width. Use covariance='full' or 'shrunk'."
        )
    return findings
