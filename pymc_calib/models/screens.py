"""What is checked of the runs before anything is fitted: that they are paired, sound, and whole where it matters."""

import warnings
from functools import partial, reduce

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from pymc_calib.data.alignment import AlignedObservations, align
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import counted, shown, warn
from pymc_calib.data.observations import Observations
from pymc_calib.forward.corruption import absurd_runs, complete_outputs, is_odd, odd_runs
from pymc_calib.forward.cross_validation import cross_validate
from pymc_calib.forward.gp_recipe import check_memory
from pymc_calib.forward.mispairing import refuse_wrong_pairing
from pymc_calib.forward.model import ForwardModel, features_of
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.gp.screening import left_out
from pymc_calib.models.training import recipe_of

_MOST_INPUTS = 500  # Each has its own length and warp to learn, in every process.
_FEWEST_RUNS, _MOST_NAMED = 6, 5
# Setting aside a few runs shows up to three more.
_PASSES = 3
SET_ASIDE = "Set aside."
# A refitted emulator misses a run that is alone in its regime by this many of its sds, and of the stated errors.
_UNEXPLAINED, _VISIBLE = 10.0, 3.0
# The posterior lies among this share of the runs that fit best, and no fewer than three.
_NEAR_SHARE, _FEWEST_NEAR = 0.1, 3
# A run is far from the observations if it misses them by this many times what the best run does.
_FAR = 2.0
# A shift of the runs' means by this many of the observations' errors moves a parameter by as many of its sds.
_SHIFT_THAT_MATTERS = 0.5
# Failures that have nothing to do with the inputs are put down to chance, unless they take this share.
_MOST_BY_CHANCE, _RISK = 1 / 3, 0.01
_NUMBERS_PER_CHUNK = 4_000_000


def screened(
    runs: object, observations: Observations | None = None, *, is_published: bool, is_exact: bool = False
) -> Ensemble:
    """Return the runs to fit. Corrupt ones are named, and move to the ``failures``, except in the published model.

    An odd run that may be sound goes too, if there are ``observations`` and they lie far from it. Too many runs
    are refused first, as screening them takes a while. Far fewer are too many if the emulator ``is_exact``.
    """
    if not isinstance(runs, Ensemble):
        raise TypeError(f"Expected an Ensemble, not a {type(runs).__name__}. Wrap the runs in Ensemble(...).")
    if (n_inputs := len(runs.inputs.names)) > _MOST_INPUTS:
        raise ValueError(
            f"The design has {n_inputs:,} inputs, and an emulator takes up to {_MOST_INPUTS}. Check that it has a "
            "row for each run. Fix the inputs that matter little, or describe a field by a few of its modes."
        )
    if len(levels := runs._levels()) > 1:
        # Runs of different levels would seem to contradict each other.
        return reduce(
            Ensemble.join, (screened(own, is_published=is_published, is_exact=is_exact) for own in levels)
        )
    if is_published:
        observations = None
    check_memory(runs, 1, None if is_exact else 1)
    sound, doubtful, features = runs, list[int](), features_of(runs.inputs, runs.inputs.names)
    with one_blas_thread():
        if reasons := absurd_runs(sound):
            sound = _without(sound, reasons)
        for count in range(_PASSES):
            if sound.n_runs < _FEWEST_RUNS or not complete_outputs(sound).any():
                break
            points = features(sound.unit_design)
            first = left_out(points, complete_outputs(sound))
            reasons, doubtful = odd_runs(sound, points, first, partial(_is_needed, sound, observations))
            if not reasons:
                if not count and not doubtful:
                    refuse_wrong_pairing(sound, points, first)
                break
            sound, doubtful = _without(sound, reasons), []
    if doubtful:
        warn(
            f"The other runs don't explain {_named(sound.design.set_axis(sound._rows).iloc[doubtful])}. That may be "
            "another regime or a steep corner, so it is kept. If it is corrupt, leave it out: it widens the posterior."
        )
    if len(aside := sound.failures[len(runs.failures) :]):
        lines = [
            f"{_named(aside.iloc[[at], :-2]).replace('row', 'Row', 1)}: {error.removeprefix(SET_ASIDE).strip()}"
            for at, error in enumerate(aside.iloc[:_MOST_NAMED, -1])
        ]
        summary = (
            f"The published model keeps every run, but {len(aside)} seem corrupt. Leave them out."
            if is_published
            else f"Set aside {counted(len(aside), 'corrupt run')}, which the emulator's `ensemble.failures` lists."
        )
        warn("\n".join([summary, *lines]))
    return runs._as_published() if is_published else sound


def _is_needed(runs: Ensemble, observations: Observations | None, at: int) -> bool:
    """Whether the posterior may reach a run, or the way to it from its neighbours, along which the outputs blend."""
    if observations is None:
        return True
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        aligned = align(observations, runs.inputs, runs.output_space)
    if aligned.control_names:  # A prediction may go to the run's controls, wherever the observations lie.
        return True
    distances = np.linalg.norm(runs.unit_design - runs.unit_design[at], axis=1)
    residuals = _residuals(runs, aligned, np.argsort(distances)[: 1 + _FEWEST_NEAR])
    least = 0.0 if aligned.sd is None and aligned.cov is None else _VISIBLE**2
    for experiment, misfits in enumerate(np.sort(_misfits(runs, aligned), axis=0).T):
        own = np.nan_to_num(residuals[:, aligned.experiment == experiment])
        starts, ways = own[1:], own[0] - own[1:]
        shares = (-np.vecdot(starts, ways) / (np.vecdot(ways, ways) + 1e-300)).clip(0, 1)
        closest = np.mean((starts + shares[:, None] * ways) ** 2, axis=1).min()
        if closest <= max(misfits[_n_near(runs) - 1], _FAR**2 * misfits[0], least):
            return True
    return False


def _n_near(runs: Ensemble) -> int:
    return max(_FEWEST_NEAR, int(_NEAR_SHARE * runs.n_runs))


def _without(runs: Ensemble, reasons: dict[int, str]) -> Ensemble:
    return runs._set_aside({at: f"{SET_ASIDE} {reason}" for at, reason in reasons.items()})


def _named(rows: pd.DataFrame) -> str:
    return " and ".join(
        f"row {shown(label)} ({', '.join(f'{name} = {_short(value)}' for name, value in row.items())})"
        for label, row in rows.iterrows()
    )


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def refuse_if_needed(given: Ensemble, sound: Ensemble, aligned: AlignedObservations) -> None:
    """Refuse to calibrate without a run that was set aside, if it is the one that resembles the observations."""
    aside = sound.failures[len(given.failures) :]
    if not len(aside):
        return
    is_aside = (
        ~pd.DataFrame(np.vstack([sound._values, given._values])).duplicated().to_numpy()[sound.n_runs :]
    )
    for misfits in _misfits(given, aligned).T:
        best = int(misfits.argmin())
        if is_aside[best] and misfits[best] < misfits[~is_aside].min() / 2:
            raise _lone_run_error(given, best)


def refuse_lone_run(forward: ForwardModel, aligned: AlignedObservations) -> None:
    """Refuse observations that resemble only a run which the emulator, refitted without it, cannot begin to explain.

    One run cannot show how its regime depends on the inputs, and the emulator would claim to know.
    """
    runs = forward.ensemble
    misfits = _misfits(runs, aligned)
    # Of the runs that fit some experiment best, only the one that leads by the most is tried.
    first, second = np.partition(misfits, 1, axis=0)[:2]
    experiment = int((np.nan_to_num(second) / (np.nan_to_num(first) + 1e-300)).argmax())
    best = int(misfits[:, experiment].argmin())
    with one_blas_thread():
        if not is_odd(runs, forward.features(runs.unit_design), best):
            return
        held = cross_validate(recipe_of(forward), runs, np.where(np.arange(runs.n_runs) == best, 0, -1))
    errors = np.nan_to_num(held.errors[[best]])
    is_visible = (
        np.mean((_at_entries(errors * runs.scale, aligned) / _errors(aligned, 0.01)) ** 2) > _VISIBLE**2
    )
    if is_visible and (errors**2).sum() > _UNEXPLAINED**2 * np.nansum(held.expected[best]):
        raise _lone_run_error(runs, best)


def _lone_run_error(runs: Ensemble, at: int) -> ValueError:
    return ValueError(
        f"The other runs contradict {_named(runs.design.set_axis(runs._rows).iloc[[at]])}, yet it is the run that best "
        "fits the observations. If it is sound, they come from a regime that no other run shows: add runs around it. "
        "If it is corrupt, leave it out with ensemble.take."
    )


def _at_entries(values: np.ndarray, aligned: AlignedObservations) -> np.ndarray:
    return (aligned.interpolation @ values.T).T / aligned.space.scale


def _residuals(runs: Ensemble, aligned: AlignedObservations, rows: np.ndarray) -> np.ndarray:
    """Return some runs' outputs less the observations (runs, entries), in their errors."""
    seen = _at_entries(runs.output_space.modelled(runs.outputs[rows]), aligned)
    return (seen - aligned.space.center / aligned.space.scale - aligned.standardised) / _errors(aligned, 1.0)


def _misfits(runs: Ensemble, aligned: AlignedObservations) -> np.ndarray:
    """Return the mean squared distance (runs, experiments) of each run's outputs from each experiment's."""
    count, parts = len(aligned.values), []
    sums = csr_array((np.ones(count), (np.arange(count), aligned.experiment)))
    for rows in np.array_split(
        np.arange(runs.n_runs), min(1 + runs.n_runs * count // _NUMBERS_PER_CHUNK, runs.n_runs)
    ):
        with np.errstate(all="ignore"):
            is_known = ~np.isnan(squares := _residuals(runs, aligned, rows) ** 2)
            means = (np.where(is_known, squares, 0.0) @ sums) / (is_known @ sums)
        parts.append(np.where(np.isnan(means), np.inf, means))
    return np.vstack(parts)


def _errors(aligned: AlignedObservations, otherwise: float) -> np.ndarray | float:
    if aligned.cov is not None:
        return np.sqrt(aligned.cov.diagonal())
    return otherwise if aligned.sd is None else aligned.sd


def refuse_survivors(runs: Ensemble, aligned: AlignedObservations) -> None:
    """Refuse means of the replicates that succeeded, where those that failed could have moved the posterior.

    At worst the failures are the share f of one tail. The mean of the rest is then off by φ(Φ⁻¹(f)) / (1 - f) sds.
    """
    from scipy.stats import chi2, norm

    failures = runs._failures
    if runs.standardised_sd is None or not (failures.tries > 1).any():
        return
    ids = pd.DataFrame(np.vstack([runs._values, failures.values(runs.inputs)]))
    ids = ids.groupby(list(ids.columns), dropna=False).ngroup().to_numpy()
    own, failed = ids[: runs.n_runs], ids[runs.n_runs :]
    tries = np.full(ids.max() + 1, np.median(failures.tries))
    tries[failed] = failures.tries
    # Rows with the same inputs share their failures.
    pooled = tries * np.bincount(own, minlength=len(tries)).clip(min=1)
    shares = (np.bincount(failed, minlength=len(tries)) / pooled).clip(max=1)
    overall = min(len(failed) / pooled.sum(), 0.999)
    spread = (pooled * (shares - overall) ** 2).sum() / (overall * (1 - overall))
    # Few failures give the statistic a longer tail than χ² has.
    freedom = (len(tries) - 1) / (1 + 0.5 / (overall * tries.mean()))
    is_patterned = chi2.sf(spread * freedom / max(len(tries) - 1, 1), freedom) < _RISK
    error = _at_entries(runs.standardised_sd * runs.scale, aligned)
    for experiment, misfits in enumerate(_misfits(runs, aligned).T):
        near = np.argsort(misfits)[: _n_near(runs)]
        share, entries = min(shares[own[near]].mean(), 0.999), aligned.experiment == experiment
        scatter = error[near] * np.sqrt(tries[own[near], None] * (1 - share))
        relative = (scatter / (np.hypot(_errors(aligned, 0.0), error[near]) + 1e-300))[:, entries]
        shift = norm.pdf(norm.ppf(share)) / (1 - share) * np.linalg.norm(relative, axis=1).mean()
        if shift > _SHIFT_THAT_MATTERS and (
            share > _MOST_BY_CHANCE or (is_patterned and share > overall / 10)
        ):
            raise ValueError(
                f"{share:.0%} of the replicates failed in the runs that resemble the observations, such as "
                f"{_named(runs.design.set_axis(runs._rows).iloc[near[:1]])}. If they fail when they are large or "
                f"small, the means of the rest are off by up to {shift:.2g} of the observations' errors. Mend what "
                "`ensemble.failures` shows, and repeat run_ensemble with its checkpoint, which runs only those again. "
                "If failing has nothing to do with the outputs, pass "
                "Ensemble(runs.design, runs.outputs, sd=runs.sd, bounds=runs.bounds, index=runs.index)."
            )
