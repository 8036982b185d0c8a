"""Closure tests: calibrating on runs whose inputs are known, as if they had been measured."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.special import ndtr, ndtri

from pymc_calib.data.alignment import align
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.observations import Observations
from pymc_calib.data.options import checked_count, checked_flag
from pymc_calib.forward.cross_validation import DEFAULT_FOLDS, refits, twins_of
from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.models.likelihood import Likelihood
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.training import recipe_of
from pymc_calib.steps.mixture import Mixture
from pymc_calib.steps.population import search
from pymc_calib.storage.progress import ProgressDisplay

# A refit loses about this share of the runs, unless that would take more than the usual number of folds.
_SHARE_LEFT_OUT = 0.1
# The population, and what each parameter adds to it. A rank is then known to about 0.03.
_POINTS, _POINTS_PER_PARAMETER, _PRIOR_POINTS = 200, 20, 2048
# An input counts as evenly spread unless Kolmogorov's test rejects that at 1%.
_UNEVEN = 1.63
_KNOTS, _BINS, _RAKED_POINTS, _RAKINGS = 257, 8, 8192, 40


def closure_test(
    idata: xr.DataTree,
    n_runs: int = 20,
    *,
    probability: float = 0.9,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    name: str | None = None,
) -> xr.Dataset:
    """Leave out runs, calibrate on each as if it had been measured, and count how often its inputs are covered.

    The emulator is refitted without the runs, in up to five folds. Each run is read at the observed entries, and gets
    noise of the stated size, or else of the size that was learnt. Its controls and fixed parameters are known; with
    controls, it stands for one experiment. The prior is the design's own distribution, from which its inputs came.

    This tests the emulator and its variance. It cannot show a bias of the simulator: see :func:`check` for that.

    Parameters
    ----------
    idata
        The result of a calibration model.
    n_runs
        How many runs to test, chosen at random. A coverage from 20 runs is good to about 0.07 for each input.
    probability
        That of the central intervals.
    random_seed
        Fixes the runs, the noise and the draws.
    progressbar
        Whether to show progress on stderr.
    name
        Which ensemble, if the model had several.

    Returns
    -------
    xarray.Dataset
        ``coverage`` (input,) and ``overall_coverage`` should be near ``probability``. ``width`` (input,) is the
        intervals' median width over that of the runs' own central range: near 1, the measurements say nothing of the
        input. ``truth``, ``mean``, ``sd``, ``lower``, ``upper``, ``covered`` and ``rank``, the posterior's share below
        the truth, are (run, input). ``run`` is a position in the emulator's ensemble. Categories are not reported.

    Raises
    ------
    ValueError
        If the result is not a calibration's, no numeric parameter is calibrated, or ``n_runs`` is too large.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design, x = pmc.latin_hypercube({"a": (0, 1)}, 12, random_seed=0), np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], x), index=x)
    >>> model = pmc.calibration_model(runs, pmc.Observations(0.4 * x, index=x, sd=0.05))
    >>> idata = pmc.sample(model, draws=200, tune=50, chains=1, random_seed=0, progressbar=False)
    >>> pmc.closure_test(idata, 4, random_seed=0, progressbar=False)["covered"].shape
    (4, 1)
    """
    fit, rng = read_fit(idata, name), np.random.default_rng(random_seed)
    unknown = [own for own in fit.calibration.parameter_names if own in fit.sampled_names]
    runs, n_runs = fit.forward.ensemble, checked_count("n_runs", n_runs)
    if not (names := [own for own in unknown if own in runs.bounds]):
        raise ValueError("No numeric parameter is calibrated, so there is nothing to cover.")
    if n_runs > runs.n_runs:
        raise ValueError(f"n_runs is {n_runs}, but the ensemble has only {runs.n_runs} runs. Lower it.")
    if not 0 < probability < 1:
        raise ValueError(f"probability is {probability!r}, but must be between 0 and 1, such as 0.9.")
    chosen = np.sort(rng.choice(runs.n_runs, n_runs, replace=False))
    prior, tilt = _design_prior(runs, fit.input_prior)
    columns, draws = [runs.inputs.find(own) for own in names], dict[int, np.ndarray]()
    with (
        one_blas_thread(),
        ProgressDisplay(["Runs"], n_runs, enabled=checked_flag("progressbar", progressbar)) as bar,
    ):
        for rows, forward in refits(recipe_of(fit.forward), runs, _folds(runs, chosen, rng)):
            for row in np.intersect1d(rows, chosen).tolist():
                known = {
                    own: runs._values[row, [at]]
                    for at, own in enumerate(runs.inputs.names)
                    if own not in unknown
                }
                own = replace(prior, draws={**prior.draws, **known})
                unit = _posterior(_as_measured(fit, forward, row, rng), own, tilt, rng)
                draws[row] = runs.inputs.unit_to_values(unit)[:, columns]
                bar.update(0, len(draws), "")
    return fit.units.on(_summary(runs, names, {row: draws[row] for row in chosen.tolist()}, probability, rng))


def _folds(runs: Ensemble, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Deal the chosen runs into folds, each with its twins, which would betray it. Other runs get -1."""
    twins, count = (
        twins_of(runs),
        min(math.ceil(len(chosen) / (_SHARE_LEFT_OUT * runs.n_runs)), DEFAULT_FOLDS),
    )
    groups, folds = rng.permutation(np.unique(twins[chosen])), np.full(twins.max() + 1, -1)
    folds[groups] = np.arange(len(groups)) % count
    return folds[twins]


def _design_prior(runs: Ensemble, given: InputPrior) -> tuple[InputPrior, np.ndarray]:
    """Return a prior with the runs' own marginals, and log weights (inputs, bins) on the shares of its cube.

    A constraint bends the marginals, and the weights rake them back (Deming and Stephan, 1940). That holds for an
    input that the design spreads evenly too, as when it is drawn first and the others are drawn to suit it.
    """
    inputs, draws = runs.inputs, {}
    bent = set(given.constraint.names) - set(given.whole)
    for name in inputs.bounds:
        unit = np.sort(runs.unit_design[:, inputs.find(name)])
        if name in bent or np.abs(unit - np.linspace(0, 1, len(unit))).max() * math.sqrt(len(unit)) > _UNEVEN:
            knots = np.quantile([0.0, *unit, 1.0], np.linspace(0, 1, _KNOTS))
            draws[name] = inputs.unit_to_values(knots, [name])[:, 0]
    prior = InputPrior(inputs, given.constraint, draws, [name for name in given.whole if name not in draws])
    tilt, tied = np.zeros((len(inputs.names), _BINS)), [inputs.find(name) for name in prior.constraint.names]
    bins = _bins(prior.cube(_RAKED_POINTS, np.random.default_rng(0))) if tied else np.empty((0, 0), dtype=int)
    for column in [at for at in tied if inputs.names[at] in draws] * _RAKINGS:
        weights = np.exp(tilt[np.arange(len(tilt)), bins].sum(axis=1))
        masses = np.bincount(bins[:, column], weights, _BINS)
        tilt[column] -= np.log(np.where(masses > 0, masses / masses.mean(), 1.0))
    return prior, tilt


def _bins(shares: np.ndarray) -> np.ndarray:
    return (shares * _BINS).astype(int).clip(max=_BINS - 1)


def _tilted(tilt: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return tilt[np.arange(len(tilt)), _bins(shares)].sum(axis=1)


def _as_measured(
    fit: Fit, forward: ForwardModel, row: int, rng: np.random.Generator
) -> ObservationModel | None:
    """Return the model of one run, with noise, at the entries of one experiment; or of all, without controls.

    Returns None if the run ends before any of them.
    """
    observed, runs = fit.calibration, fit.forward.ensemble
    aligned, is_missing = observed.aligned, np.isnan(runs.outputs[row])
    is_used = abs(aligned.interpolation) @ is_missing.astype(float) == 0
    if aligned.control_names and is_used.any():
        is_used &= aligned.experiment == rng.choice(np.unique(aligned.experiment[is_used]))
    if not is_used.any():
        return None
    places, known = np.arange(runs.n_outputs), np.flatnonzero(~is_missing)
    whole = np.interp(places, known, runs.standardised[row, known]) + runs.center / runs.scale
    clean = (observed.readout.read(whole[:, None])[:, 0] - aligned.space.center) / aligned.space.scale
    errors = observed.measurements.errors
    if not observed.has_stated_errors:
        errors = np.sqrt(fit.error_variances()[0])
    noise = rng.standard_normal(len(clean))
    values = aligned.space.unstandardise(
        clean + (errors * noise if errors.ndim == 1 else np.linalg.cholesky(errors) @ noise)
    )
    values, scale = values[is_used], aligned.space.error_scale(values)[is_used]
    sd, cov = (
        (errors[is_used] * scale, None)
        if errors.ndim == 1
        else (None, errors[np.ix_(is_used, is_used)] * np.outer(scale, scale))
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        given = Observations(values, index=aligned.index.take(np.flatnonzero(is_used)), sd=sd, cov=cov)
        measured = Observations.from_record(given.to_record())
        forward.interpolates_smoothly = fit.forward.interpolates_smoothly
        return ObservationModel(
            forward, measured, align(measured, forward.inputs, forward.outputs), None, observed.with_discarded
        )


def _posterior(
    observed: ObservationModel | None, prior: InputPrior, tilt: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return points of the posterior in the unit cube, by tempering in the prior's normal scores."""
    free, allowed = [prior.inputs.find(name) for name in prior.varying], prior.cube(_PRIOR_POINTS, rng)
    log_likelihoods = _log_likelihoods(observed)

    def cube(scores: np.ndarray) -> np.ndarray:
        shares = np.tile(allowed[0], (len(scores), 1))
        shares[:, free] = ndtr(scores)
        return shares

    def log_densities(scores: np.ndarray) -> np.ndarray:
        unit, logp = prior.from_cube(shares := cube(scores)), np.full(len(scores), -np.inf)
        if (is_allowed := prior.allows(unit)).any():
            logp[is_allowed] = np.nan_to_num(log_likelihoods(unit[is_allowed]), nan=-np.inf, neginf=-np.inf)
        return logp + _tilted(tilt, shares) - np.vecdot(scores, scores) / 2

    # Tempering starts from the constrained prior's own shape. Of the whole box, too few points would survive.
    scores, weights = ndtri(allowed[:, free]), np.exp(_tilted(tilt, allowed))
    spread = np.atleast_2d(np.cov(scores.T, aweights=weights))
    reference = Mixture.single(np.average(scores, axis=0, weights=weights), spread)
    count = _POINTS + _POINTS_PER_PARAMETER * len(free)
    with np.errstate(all="ignore"):
        return prior.from_cube(cube(search(log_densities, reference, scores[0], count, count, rng)[0]))


def _log_likelihoods(observed: ObservationModel | None) -> Callable[[np.ndarray], np.ndarray]:
    if observed is None:
        return lambda unit: np.zeros(len(unit))
    forward, likelihood = observed.forward, Likelihood(observed.forward, observed, "fixed")

    def at(unit: np.ndarray) -> np.ndarray:
        # After the points come a discrepancy of no variance, and a multiplier of 1 on the errors' precision.
        return likelihood.observed_logp(
            forward, np.hstack([forward.features(unit), np.tile([0.0, 1.0], (len(unit), 1))])
        )

    return at


def _summary(
    runs: Ensemble,
    names: list[str],
    draws: dict[int, np.ndarray],
    probability: float,
    rng: np.random.Generator,
) -> xr.Dataset:
    ends, columns = [(1 - probability) / 2, (1 + probability) / 2], [runs.inputs.find(name) for name in names]
    truth = runs._values[np.ix_(list(draws), columns)]
    lower, upper = np.stack([np.quantile(own, ends, axis=0) for own in draws.values()], axis=1)
    gaps = [
        (own - value) / np.ptp(runs._values[:, columns], axis=0)
        for own, value in zip(draws.values(), truth, strict=True)
    ]
    # A whole number ties with many draws, and takes a random place among them.
    below, up_to = (np.array([(own < edge).mean(axis=0) for own in gaps]) for edge in (-1e-12, 1e-12))
    rank = below + rng.random(truth.shape) * (up_to - below)
    covered = (ends[0] <= rank) & (rank <= ends[1])
    by_run = {
        "truth": truth,
        "mean": np.array([own.mean(axis=0) for own in draws.values()]),
        "sd": np.array([own.std(axis=0) for own in draws.values()]),
        "lower": lower,
        "upper": upper,
        "rank": rank,
        "covered": covered,
    }
    spread = np.ptp(np.quantile(runs._values[:, columns], ends, axis=0), axis=0)
    return xr.Dataset(
        {key: (("run", "input"), values) for key, values in by_run.items()}
        | {
            "coverage": ("input", covered.mean(axis=0)),
            "width": ("input", np.median(upper - lower, axis=0) / np.where(spread > 0, spread, np.nan)),
            "overall_coverage": covered.mean(),
        },
        {"run": list(draws), "input": names, "log": ("input", runs.inputs.log[columns])},
        {"probability": probability},
    )
