"""Runs that cannot be what the simulator gives at their inputs."""

from collections.abc import Callable
from itertools import combinations, product

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.failures import FailureZone
from pymc_calib.data.messages import shown
from pymc_calib.gp.screening import LeftOut, left_out

# Corrupt runs mask each other, so up to this many are left out in turn.
_DEPTH = 3
# A run's standardised error over the largest among the rest. Sound runs of a steep simulator reach about 20. Less
# is asked of a run that repeats another's outputs, which no chance explains.
_ODD, _ODD_FOR_A_COPY = 30.0, 4.0
# An odd run that may be sound is kept, and is mentioned only beyond what steep simulators give.
_WORTH_A_WORD = 1000.0
# A run's distance from the median curve over the largest among the rest: of any run, and of one that is constant.
_ABSURD, _ABSURD_IF_CONSTANT = 300.0, 20.0
# Where the largest of the rest is this many times their median, the simulator itself spans decades.
_HEAVY_TAIL = 30.0
# The median run must be a sound one, and by a wide margin where size alone is the evidence.
_FEWEST_RUNS, _MOST_CONSTANT_SHARE, _MOST_WILD_SHARE = 6, 0.45, 0.2
# What programs write for "no value".
_FILL_VALUES: tuple[float, ...] = (99.0, 999.0, 9999.0, 99999.0, 999.9, 999.99, 9999.9, 9.969209968386869e36)
_FILL_VALUES += tuple(float(f"1e{power}") for power in range(6, 309))
# An error this small, in the runs' spread, is the rough process's own and harms nothing.
_HARMLESS = 0.02
# Three inputs have 26 sides, edges and corners. With many more, nearly every run lies at one.
_MOST_INPUTS_IN_A_CORNER = 6


def absurd_runs(runs: Ensemble) -> dict[int, str]:
    """Return the reason, by position, for each run that is filled with a code or has blown up. It fits nothing."""
    outputs, reasons = runs.outputs, dict[int, str]()
    if runs.n_runs < _FEWEST_RUNS:
        return reasons
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = _distances(runs)
    order = np.argsort(-sizes)
    highest, lowest = np.fmax.reduce(outputs, axis=1), np.fmin.reduce(outputs, axis=1)
    is_constant = (highest == lowest) & ((~np.isnan(outputs)).sum(axis=1) > 1)
    is_code = np.isin(np.abs([highest, lowest]), _FILL_VALUES).any(axis=0)
    for count in range(1, int(_MOST_CONSTANT_SHARE * runs.n_runs) + 1):
        worst, least, rest = order[:count], sizes[order[count - 1]], sizes[order[count]]
        if not least > _ABSURD_IF_CONSTANT * rest > 0:
            continue
        is_tame = rest < _HEAVY_TAIL * np.median(sizes[order[count:]])
        is_wild = count <= max(_DEPTH, _MOST_WILD_SHARE * runs.n_runs) and least > _ABSURD * rest and is_tame
        if is_code[worst].all() or ((is_wild or is_constant[worst].all()) and not _are_a_regime(runs, worst)):
            extremes = np.where(np.abs(highest) > np.abs(lowest), highest, lowest)
            reasons = {
                int(at): f"Its outputs reach {extremes[at]:.4g}, far beyond the other runs'." for at in worst
            }
    # Among runs that span decades, a code may be no larger than they are.
    filled = np.flatnonzero(is_constant & is_code & (is_constant.mean() < _MOST_CONSTANT_SHARE))
    return {int(at): f"Its outputs are all {highest[at]:g}." for at in filled} | reasons


def _are_a_regime(runs: Ensemble, rows: np.ndarray) -> bool:
    unit = runs.unit_design
    return (
        bool(_are_neighbours(runs, rows).all())
        or FailureZone.find(unit[rows], np.delete(unit, rows, 0)) is not None
    )


def _distances(runs: Ensemble) -> np.ndarray:
    """Return each run's greatest distance from the median, in each series' typical such distance."""
    modelled, sizes = runs.output_space.modelled(runs.outputs), np.zeros(runs.n_runs)
    known = modelled[:, ~np.isnan(modelled).all(axis=0)]
    series = runs.index.series[~np.isnan(modelled).all(axis=0)]
    gaps = np.nan_to_num(
        np.abs(known - (np.nanmedian if np.isnan(known).any() else np.median)(known, axis=0))
    )
    for own in np.unique(series):
        reach = gaps[:, series == own].max(axis=1)
        if (typical := np.median(reach)) > 0:
            sizes = np.maximum(sizes, reach / typical)
    return sizes


def complete_outputs(runs: Ensemble) -> np.ndarray:
    """Return the standardised outputs that every run has."""
    return runs.standardised[:, ~np.isnan(runs.outputs).any(axis=0)]


def odd_runs(
    runs: Ensemble, points: np.ndarray, first: LeftOut, is_needed: Callable[[int], bool]
) -> tuple[dict[int, str], list[int]]:
    """Return the reason for each run that the others plainly contradict; and apart, those that may yet be sound.

    A sound run can be as odd, alone in a regime or in a steep corner. But then it lies beyond the others, or beside
    another like it, or is ordinary on a logarithmic scale. A lone one beyond the others is kept only if it
    ``is_needed``, since it blurs the emulator everywhere. ``first`` is the rough process of all the runs.
    """
    outputs, fit, ignored, odd = complete_outputs(runs), first, list[int](), dict[int, float]()
    noise = (
        np.zeros(runs.n_runs)
        if runs.standardised_sd is None
        else np.linalg.norm(runs.standardised_sd, axis=1)
    )
    for _ in range(min(_DEPTH, runs.n_runs // _FEWEST_RUNS)):
        ignored.append(int(np.where(np.isin(np.arange(runs.n_runs), ignored), -1, fit.score).argmax()))
        fit = left_out(points, outputs, ignored, fit.logs)
        ratios = _ratios(fit, ignored)
        least = np.maximum(_ODD * noise, _HARMLESS * np.sqrt(np.mean(np.vecdot(outputs, outputs))))
        odd |= {at: max(ratios[at], odd.get(at, 0)) for at in ignored if fit.error[at] > least[at]}
    copies = {
        at: twin
        for at, ratio in odd.items()
        if (twin := _twin(runs, at)) is not None and ratio > _ODD_FOR_A_COPY * max(1, odd.get(twin, 0))
    }
    reasons = {at: f"Its outputs are those of row {shown(runs._rows[twin])}." for at, twin in copies.items()}
    suspects = [at for at in odd if odd[at] > _ODD and at not in copies]
    if not suspects:
        return reasons, []
    dropped = [*copies, *suspects]
    if (logs := _logarithms(runs)) is not None:
        on_logs = _ratios(left_out(points, logs, dropped), dropped)
        suspects = [at for at in suspects if on_logs[at] > _ODD_FOR_A_COPY]
    is_paired, sound = (
        _are_neighbours(runs, np.array(suspects, dtype=int)),
        np.delete(runs.unit_design, dropped, axis=0),
    )
    doubtful = []
    for at, paired in zip(suspects, is_paired, strict=True):
        reason = (
            f"It differs from what the runs around it imply, by {odd[at]:.0f} times more than any other does."
        )
        if not (paired or _is_outermost(runs, at, sound)):
            reasons[at] = reason
        elif not (paired or _may_be_at_a_pole(runs, at, odd[at], ignored) or is_needed(at)):
            reasons[at] = f"{reason} It may be alone in a regime, but the observations lie far from it."
        elif odd[at] > _WORTH_A_WORD:
            doubtful.append(at)
    return reasons, doubtful


def is_odd(runs: Ensemble, points: np.ndarray, at: int) -> bool:
    """Whether the rough process finds one run far harder to predict than any other."""
    if runs.n_runs < 2 * _FEWEST_RUNS or not (outputs := complete_outputs(runs)).any():
        return False
    return bool(_ratios(left_out(points, outputs, [at]), [at])[at] > _ODD)


def _ratios(fit: LeftOut, ignored: list[int]) -> np.ndarray:
    return fit.score / max(np.delete(fit.score, ignored).max(), 1e-12)


def _logarithms(runs: Ensemble) -> np.ndarray | None:
    """Return the outputs on a scale that is logarithmic from their typical size up, unless they are logged already."""
    if runs.output_space.log.all():
        return None
    values = runs.outputs[:, ~np.isnan(runs.outputs).any(axis=0)]
    size = np.where((values > 0).all(axis=0), values.min(axis=0), np.median(np.abs(values), axis=0))
    return np.arcsinh(values / np.maximum(size, 1e-9 * np.abs(values).max(axis=0) + 1e-300))


def _twin(runs: Ensemble, at: int) -> int | None:
    """Return the one run, at other inputs, that has the same outputs. A plateau has several, or flat ones."""
    own = runs.outputs[at]
    is_same = ((runs.outputs == own) | (np.isnan(runs.outputs) & np.isnan(own))).all(axis=1)
    twins = np.flatnonzero(is_same & (runs.unit_design != runs.unit_design[at]).any(axis=1))
    is_varied = len(np.unique(runs.outputs, axis=0)) >= runs.n_runs - _DEPTH
    return int(twins[0]) if len(twins) == 1 and is_varied and np.nanstd(own) > 0 else None


def _are_neighbours(runs: Ensemble, rows: np.ndarray) -> np.ndarray:
    """Return whether each of some runs has another of them among its nearest: over all inputs, or at one's end."""
    unit, is_near = runs.unit_design, np.zeros(len(rows), dtype=bool)
    for position, at in enumerate(rows):
        nearest = np.argsort(((unit - unit[at]) ** 2).sum(axis=1))[
            1 : 1 + min(2 * unit.shape[1], runs.n_runs // 8)
        ]
        is_near[position] = np.isin(nearest, rows).any()
    others = np.delete(unit, rows, axis=0)
    is_beyond = np.hstack([unit[rows] > others.max(axis=0), unit[rows] < others.min(axis=0)])
    return is_near | (is_beyond & (is_beyond.sum(axis=0) > 1)).any(axis=1)


def _may_be_at_a_pole(runs: Ensemble, at: int, ratio: float, hardest: list[int]) -> bool:
    """Whether a run is the last along an input. If it is very odd, one just before it must be hard to predict too."""
    order = np.argsort(runs.unit_design, axis=0)
    ends = np.hstack([order[:_DEPTH], order[::-1][:_DEPTH]])
    before = ends[1:, ends[0] == at]
    return bool(before.size and (ratio <= _WORTH_A_WORD or np.isin(before, hardest).any()))


def _is_outermost(runs: Ensemble, at: int, others: np.ndarray) -> bool:
    """Whether a run lies beyond all the ``others``: along an input, towards a corner, or in a category of its own."""
    own, inputs = runs.unit_design[at], runs.inputs
    is_category = np.isin(inputs.names, list(inputs.categories))
    others = others[(others == own)[:, is_category].all(axis=1)][:, ~is_category]
    if len(others) < _FEWEST_RUNS or is_category.all():
        return True
    outward = own[~is_category] - others.mean(axis=0)
    lead = own[~is_category] - others
    columns = np.argsort(-np.abs(outward))[:_MOST_INPUTS_IN_A_CORNER]
    sets = (list(own) for size in range(1, len(columns) + 1) for own in combinations(columns, size))
    directions = product(sets, (np.sign(outward), outward))
    return any((lead[:, own] @ weights[own] > 0).all() for own, weights in directions)
