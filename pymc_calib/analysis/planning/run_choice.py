"""Choosing the simulator's next runs: where they most lower the emulator's variance, and where it fits best.

The first is Cohn's (1996) criterion: a run at c lowers the variance at t by C(t, c)² / (C(c, c) + its own variance).
"""

from collections.abc import Mapping, Sized
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg.blas import dger

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.data.aliases import Table
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.options import checked_count
from pymc_calib.data.readers.fidelity import with_fidelity
from pymc_calib.data.readers.tables import as_table
from pymc_calib.forward.model import ForwardModel, Reducible
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit

_PLACES, _LEVEL = ("posterior", "everywhere"), "fidelity"
# Each component holds the covariance of these points with the candidates: 13 MB.
_TARGETS, _CANDIDATES, _RUNS_PER_PASS = 512, 1024, 128
# A nearest-neighbour emulator factors the runs near all the points at once, so it takes fewer.
_NEIGHBOUR_CANDIDATES, _NEIGHBOUR_RUNS_PER_PASS = 160, 20
_JITTER = 0.7  # Times a difference of draws, this doubles the posterior's variance.
_POINTS, _FEWEST_POINTS = 4096, 128
_NARROWING_STEPS = (0.2, 0.05, 0.0125)  # Each search covers the gaps of the one before.


def next_runs(
    idata: xr.DataTree | Emulator,
    n_runs: int,
    *,
    where: Literal["posterior", "everywhere"] | None = None,
    pending: Table | None = None,
    costs: Mapping[float, float] | None = None,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> pd.DataFrame:
    """Propose the batch of runs that most lowers the emulator's mean variance.

    Each run is the best of about a thousand candidates, given those before it. So the batch spreads out, and its
    first rows are the best smaller batch that it knows. The hyperparameters are held at their median.

    Parameters
    ----------
    idata : DataTree or Emulator
        The result of an emulator or calibration model.
    n_runs
        The number of runs to propose.
    where : {"posterior", "everywhere"}, optional
        Where the variance counts. "posterior", the default for a calibration, takes the posterior's draws at the
        observed controls, and weighs the outputs by the observations' precision. "everywhere" takes the prior.
    pending : DataFrame, dict or array, optional
        Runs to count as made: those still in a queue, or those that failed and should not be tried again.
    costs : dict, optional
        For an ensemble of several fidelities, the cost of a run at each level that may be run. Each run is then the
        one that gains most for its cost, and the result has a column ``fidelity``, which ``pending`` may have too.
        By default all runs are of the highest level.
    random_seed
        Fixes the candidates.
    name
        Which ensemble, if the model had several.

    Returns
    -------
    pandas.DataFrame
        A row for each run, with the design's columns and units, as :func:`run_ensemble` takes it. The runs keep to the
        prior, the constraint and whole numbers, and stay out of a region in which runs have failed.

    Raises
    ------
    TypeError
        If ``idata`` is neither a result nor an :class:`Emulator`.
    ValueError
        If ``where`` is unknown, or is "posterior" for an emulator, or the categories allow too few new runs. Also if
        ``costs`` names a level that the ensemble lacks, or a cost that is not positive.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> pmc.next_runs(emulator, 3, random_seed=0).shape
    (3, 2)
    """
    fit, rng = read_fit(idata, name), np.random.default_rng(random_seed)
    n_runs, space, forward = checked_count("n_runs", n_runs), fit.forward.inputs, fit.draws.median()
    if where is None:
        where = "everywhere" if fit.observed is None else "posterior"
    if not isinstance(where, str) or where not in _PLACES:
        raise ValueError(f"Unknown where: {where!r}. Use one of {listed(_PLACES)}.")
    prices, (planned, levels) = _checked_costs(costs, forward), _planned(pending, forward)
    total = len(planned) + n_runs
    with one_blas_thread():
        while len(planned) < total:
            targets, candidates = _points(fit, where, rng)
            candidates = _unseen(
                _runnable(fit, candidates), np.vstack([forward.ensemble.unit_design, planned])
            )
            if len(candidates) == 0:
                raise ValueError(
                    f"Only {counted(n_runs - total + len(planned), 'new run')} can be found, since the other "
                    "combinations of the categories and whole numbers have been run. Lower n_runs."
                )
            per_pass = _NEIGHBOUR_RUNS_PER_PASS if forward.is_local else _RUNS_PER_PASS
            count = min(total - len(planned), len(candidates), per_pass)
            points = forward.features(np.vstack([targets, candidates]))
            later = forward
            for level in np.unique(levels):
                later = later.with_runs_at(forward.features(planned[levels == level]), level)
            variances = [
                _Variance(own, len(targets), forward.levels[-1]) for own in later.covariances(points)
            ]
            importance = _importance(fit, where, np.hstack([own.vector for own in variances]))
            chosen, at = zip(*_greedy(variances, importance, prices, count), strict=True)
            planned, levels = np.vstack([planned, candidates[list(chosen)]]), np.append(levels, at)
    design = space.from_values(fit.design_prior.values(planned[-n_runs:]))
    return design if costs is None else design.assign(**{_LEVEL: levels[-n_runs:]})


def _checked_costs(costs: Mapping[float, float] | None, forward: ForwardModel) -> dict[float, float]:
    if costs is None:
        return {forward.levels[-1]: 1.0}
    if len(forward.levels) < 2 or _LEVEL in forward.inputs.names:
        raise ValueError(
            "costs needs an Ensemble with several levels in fidelity=, and no input of that name."
        )
    prices = dict(costs) if isinstance(costs, Mapping | pd.Series) else {}
    are_positive = all(isinstance(own, Real) and 0 < float(own) < np.inf for own in prices.values())
    if not (prices and are_positive and set(prices) <= set(forward.levels)):
        raise ValueError(
            f"costs is {costs!r}. Give a dict of a positive cost for each fidelity that may be run, among "
            f"{listed(forward.levels)}."
        )
    return prices


def _planned(pending: Table | None, forward: ForwardModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the pending runs in the unit cube, and their levels."""
    if pending is None or (isinstance(pending, Sized) and not len(pending)):
        return np.empty((0, len(forward.inputs.names))), np.empty(0)
    levels = None
    if len(forward.levels) > 1 and isinstance(pending, pd.DataFrame | Mapping) and _LEVEL in pending:
        pending, levels = with_fidelity(as_table(pending, "pending"), _LEVEL)
        if unknown := set(np.asarray(levels).tolist()) - set(forward.levels):
            raise ValueError(
                f"pending has the fidelity {listed(unknown)}, but the levels are {listed(forward.levels)}."
            )
    unit = forward.inputs.to_unit(pending)
    return unit, np.full(len(unit), forward.levels[-1]) if levels is None else levels


def _importance(fit: Fit, where: str, vectors: np.ndarray) -> np.ndarray:
    """Return what a unit of variance along each vector adds to the observations' χ², or else to the outputs'."""
    if where == "everywhere":
        return (vectors**2).sum(axis=0)
    precision = 1 / np.add(*fit.error_variances())
    return precision @ fit.calibration.readout.standardised(vectors) ** 2


def _points(fit: Fit, where: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets at which the variance is averaged, and the candidates, in the unit cube."""
    n_categories = fit.forward.features.n_categories

    def everywhere(count: int) -> np.ndarray:
        return fit.design_prior.draw(count, rng)

    def posterior(count: int) -> np.ndarray:
        draws = fit.unit_points.reshape(-1, len(n_categories))
        return draws[rng.choice(len(draws), count, replace=count > len(draws))]

    def wider(count: int) -> np.ndarray:
        """Runs just beyond the posterior pin the emulator's slopes within it."""
        draws = fit.unit_points.reshape(-1, *fit.unit_points.shape[2:])
        base, first, second = draws[
            rng.integers(len(draws), size=(3, count)), rng.integers(draws.shape[1], size=count)
        ]
        return base + _JITTER * (first - second) * (n_categories == 0)

    draw = everywhere if where == "everywhere" else posterior
    if fit.forward.is_local:
        # So few targets cannot cover the space, and each candidate stands for its own surroundings instead.
        targets = draw(_NEIGHBOUR_CANDIDATES)
        return targets, np.vstack([targets, everywhere(_NEIGHBOUR_RUNS_PER_PASS)])
    if where == "everywhere":
        return everywhere(_TARGETS), everywhere(_CANDIDATES)
    parts = posterior(_CANDIDATES // 4), wider(_CANDIDATES // 2), everywhere(_CANDIDATES // 4)
    return posterior(_TARGETS), np.vstack(parts)


def _runnable(fit: Fit, unit: np.ndarray) -> np.ndarray:
    """Move points to the prior's ranges and whole numbers, and keep those at which a run is allowed and may work."""
    unit = fit.design_prior.snapped(unit)
    unit = unit[fit.design_prior.allows(unit)]
    zone = fit.runs and fit.runs._failure_zone
    return unit if not zone or (is_doomed := zone.holds(unit)).all() else unit[~is_doomed]


def _unseen(candidates: np.ndarray, made: np.ndarray) -> np.ndarray:
    return candidates[
        ~pd.DataFrame(np.vstack([made, candidates]).round(12)).duplicated().to_numpy()[len(made) :]
    ]


class _Variance:
    """One component's covariance at the targets and the candidates, as runs are added. It needs no outputs."""

    def __init__(self, latent: Reducible, n_targets: int, highest: float) -> None:
        self.level = highest if latent.level is None else latent.level
        self._covariance, self._n_targets = np.ascontiguousarray(latent.covariance[:, n_targets:]), n_targets
        self.vector, self._own_variance = latent.vector, latent.run_variance

    def _run_variances(self) -> np.ndarray:
        return self._covariance[self._n_targets :].diagonal().clip(min=0) + self._own_variance

    def gains(self) -> np.ndarray:
        """Return how much a run at each candidate would lower the targets' summed variance."""
        cross = self._covariance[: self._n_targets]
        return np.einsum("tc,tc->c", cross, cross) / self._run_variances()

    def add(self, candidate: int) -> None:
        column = self._covariance[:, candidate] / np.sqrt(self._run_variances()[candidate])
        dger(-1.0, column[self._n_targets :], column, a=self._covariance.T, overwrite_a=1)


def _greedy(
    variances: list[_Variance], importance: np.ndarray, costs: dict[float, float], count: int
) -> list[tuple[int, float]]:
    """Return the candidate and the level of each run in turn."""
    worth = np.array(
        [importance * [own.level == level for own in variances] / cost for level, cost in costs.items()]
    )
    chosen: list[tuple[int, float]] = []
    for _ in range(count):
        gains = worth @ np.array([variance.gains() for variance in variances])
        gains[:, [candidate for candidate, _ in chosen]] = -np.inf
        row, candidate = divmod(int(gains.argmax()), gains.shape[1])
        chosen.append((candidate, level := list(costs)[row]))
        for variance in variances:
            if variance.level == level:
                variance.add(candidate)
    return chosen


def best_fitting_point(fit: Fit, rng: np.random.Generator) -> np.ndarray:
    """Return the least-squares parameters in the unit cube, with the controls of a random experiment.

    With few runs the posterior is drawn to wherever the emulator is vague, since anything may be there. Runs placed
    by the posterior alone can then spend a whole budget on the corners of the box.
    """
    forward, data = fit.draws.median(), fit.calibration.measurements
    table = (
        np.column_stack([fit.calibration.readout.standardised(forward.span), -data.values])
        / np.sqrt(data.variances)[:, None]
    )
    experiments = fit.unit_points[0, -1]
    triangles = [np.linalg.qr(table[data.experiment == each], mode="r") for each in range(len(experiments))]
    is_learned = np.ptp(fit.unit_points, axis=(0, 1)).any(axis=0)
    chosen = rng.choice(experiments)

    def best_of(points: np.ndarray) -> np.ndarray:
        points = _runnable(fit, np.vstack([np.where(is_learned, points, chosen), chosen]))
        if not len(points):
            return chosen
        misfits = np.zeros(len(points))
        for own, triangle in zip(experiments, triangles, strict=True):
            weights = np.vstack(
                [forward.mean(forward.features(np.where(is_learned, points, own))).T, np.ones(len(points))]
            )
            misfits += ((triangle @ weights) ** 2).sum(axis=0)
        return points[misfits.argmin()]

    count, is_number = max(_POINTS // len(experiments), _FEWEST_POINTS), forward.features.n_categories == 0
    with one_blas_thread():
        best = best_of(fit.design_prior.draw(count, rng))
        for step in _NARROWING_STEPS:
            moved = rng.normal(best, step, (count, len(best))).clip(0, 1)
            best = best_of(np.vstack([best, np.where(is_number, moved, best)]))
    return best
