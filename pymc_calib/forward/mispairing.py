"""Whether the rows of the outputs belong to the rows of the design."""

import math

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import warn
from pymc_calib.forward.corruption import complete_outputs
from pymc_calib.gp.screening import LeftOut, left_out

# Where the rough process leaves less of the variance unexplained, the pairing is right; or at least is not random.
_WELL_EXPLAINED, _PARTLY_EXPLAINED = 0.1, 0.5
# A named order must leave this share of what the given one does unexplained, and gain so much in log likelihood.
_FAR_BETTER, _LEAST_GAIN = 0.3, 9.0
# With fewer runs, or fewer for each input, a sound ensemble may show no dependence either.
_FEWEST_RUNS, _RUNS_PER_INPUT = 35, 4
# Noise, or a wiggly function, can hide in the runs unless there are so many in all, and along each input.
_DENSE_RUNS, _DENSE_ALONG_AN_INPUT = 100, 5
# Outputs are orderly if a quarter of their components hold this share of the variance; noise leaves far more to the
# rest. If the first holds nearly all, they are one number in effect, whose values alone show no order.
_ORDERLY_SHARE, _SINGLE_SHARE = 0.9, 0.999
_MOST_RUNS, _SHUFFLES, _RISK = 200, 299, 0.01


def refuse_wrong_pairing(runs: Ensemble, points: np.ndarray, first: LeftOut) -> None:
    """Raise an error if another order of the outputs fits far better, or if they depend on no input but should.

    A hard or noisy simulator can look as a shuffled table does. Its posterior is honestly wide, so it gets a warning.
    """
    from scipy.stats import rankdata

    if first.unexplained < _WELL_EXPLAINED:
        return
    # By ranks, so that a few huge outputs cannot decide.
    ranks = rankdata(complete_outputs(runs), axis=0) / runs.n_runs
    rows = np.random.default_rng(0).permutation(runs.n_runs)[:_MOST_RUNS]
    unexplained = left_out(points[rows], ranks[rows]).unexplained
    if unexplained < _WELL_EXPLAINED:
        return
    _refuse_named_orders(runs, points, ranks, unexplained)
    if min(unexplained, first.unexplained) < _PARTLY_EXPLAINED:
        return
    is_enough = runs.n_runs >= max(_FEWEST_RUNS, _RUNS_PER_INPUT * points.shape[1])
    if not is_enough or runs.sd is not None or _are_related(points, ranks) or _has_trend(points, ranks):
        return
    # A noisy factor on a whole run hides the inputs, except in its shape.
    values = runs.outputs[:, ~np.isnan(runs.outputs).any(axis=0)]
    shapes = rankdata((values / (np.abs(values).max(axis=1, keepdims=True) + 1e-300)).round(9), axis=0)
    if values.shape[1] > 1 and left_out(points[rows], shapes[rows]).unexplained < _PARTLY_EXPLAINED:
        return
    finding = f"The outputs show no dependence on any input, over {runs.n_runs:,} runs"
    remedy = "Sort both tables by the runs' numbers, or label the rows of both with them."
    is_dense = runs.n_runs >= max(_DENSE_RUNS, _DENSE_ALONG_AN_INPUT ** points.shape[1])
    if is_dense or _are_orderly(complete_outputs(runs)[rows]):
        raise ValueError(
            f"{finding}, so the rows of the design and the outputs probably don't belong together. {remedy} If they "
            "are paired rightly, and the runs are mostly noise, give Ensemble(sd=)."
        )
    warn(
        f"{finding}, so the emulator can say little. A noisy or wiggly simulator needs more runs. Or the rows of the "
        f"design and the outputs don't belong together. {remedy}"
    )


def _are_orderly(outputs: np.ndarray) -> bool:
    """Whether the outputs, in whatever order, look like smooth functions of a few numbers."""
    variances = np.linalg.svd(outputs - outputs.mean(axis=0), compute_uv=False) ** 2
    shares = np.append(0.0, variances.cumsum() / variances.sum())
    return bool(shares[1] < _SINGLE_SHARE and shares[len(variances) // 4] > _ORDERLY_SHARE)


def _named_orders(count: int) -> dict[str, np.ndarray]:
    """Return, for each usual mistake, the design's row that each row of the outputs then belongs to."""
    rows = np.arange(count)
    orders = {
        "the outputs are in reverse order": rows[::-1],
        "the outputs are one row early": np.roll(rows, -1),
        "the outputs are one row late": np.roll(rows, 1),
    }
    for first, names in enumerate(("0, 1, 10, ...", "1, 10, 11, ...")):
        by_name = np.argsort((rows + first).astype(str))
        # A suffix such as "_out" sorts after the digits, so that 10 comes before 1.
        with_suffix = np.argsort(np.strings.add((rows + first).astype(str), "_"))
        orders |= {
            f"the outputs are in the order of their file names ({names})": by_name,
            f"the design is in the order of its file names ({names})": np.argsort(by_name),
            f"the outputs are in the order of their file names (10_, 11_, 1_, ..., from {first})": with_suffix,
        }
    return orders


def _refuse_named_orders(runs: Ensemble, points: np.ndarray, outputs: np.ndarray, as_given: float) -> None:
    # The mistake was made on all the rows, with those that have since been left out.
    rows, count = np.arange(runs.n_runs), runs.n_runs
    if runs._rows.dtype.kind == "i" and runs._rows.is_unique and runs._failures.table.index.dtype.kind == "i":
        labels = np.union1d(runs._rows, runs._failures.table.index)
        rows, count = np.searchsorted(labels, runs._rows), len(labels)
    position = np.full(count, -1)
    position[rows] = np.arange(runs.n_runs)
    for text, order in _named_orders(count).items():
        owners = position[order[rows]]
        kept = np.flatnonzero(owners >= 0)
        kept = np.random.default_rng(0).permutation(kept)[:_MOST_RUNS]
        if len(kept) < 2 * runs.n_runs // 3 and len(kept) < _MOST_RUNS:
            continue
        if _roughness(points[owners[kept]], outputs[kept]) >= _roughness(points[kept], outputs[kept]):
            continue
        unexplained = left_out(points[owners[kept]], outputs[kept]).unexplained
        share = unexplained / min(as_given, 1.0) + 1e-300
        if share < _FAR_BETTER and -math.log(share) * (len(kept) - points.shape[1]) / 2 > _LEAST_GAIN:
            raise ValueError(
                f"The rows of the outputs don't belong to those of the design. It seems that {text}: paired so, the "
                f"inputs explain {1 - unexplained:.0%} of the outputs' variance, against "
                f"{max(1 - as_given, 0):.0%} as they are. Sort both tables by the runs' numbers, as numbers."
            )


def _roughness(points: np.ndarray, outputs: np.ndarray) -> float:
    """Return the outputs' squared differences between nearest runs, added to their residuals from a plane."""
    from scipy.spatial import KDTree

    nearest, plane = KDTree(points).query(points, 2)[1][:, 1], np.column_stack([points, np.ones(len(points))])
    residuals = outputs - plane @ np.linalg.lstsq(plane, outputs)[0]
    return float(((outputs - outputs[nearest]) ** 2).sum() / 2 + (residuals**2).sum())


def _are_related(points: np.ndarray, ranks: np.ndarray) -> bool:
    """Test by permutation whether runs that are close have close outputs.

    Closeness is by distance, which gives the distance covariance of Székely, Rizzo and Bakirov (2007); by being
    neighbours, which sees fast oscillations; and by a plane. The first two are over all the inputs, and over each.
    """
    from scipy.spatial.distance import cdist

    rng = np.random.default_rng(0)
    rows = rng.permutation(len(points))[:_MOST_RUNS]
    points, count = points[rows], len(rows)
    centred = points - points.mean(axis=0)
    nearness = [centred @ np.linalg.pinv(centred)]
    for own in (points, *points.T[..., None]):
        distances = cdist(own, own)
        nearness += [-distances, 1.0 * (distances <= np.partition(distances, 2, axis=1)[:, [2]])]
    tests = np.array([own.ravel() for own in nearness], dtype=np.float32)
    apart = cdist(ranks[rows], ranks[rows])
    alike = (apart.mean(axis=0) + apart.mean(axis=1, keepdims=True) - apart - apart.mean()).astype(np.float32)
    np.fill_diagonal(alike, 0)
    orders = [np.arange(count), *(rng.permutation(count) for _ in range(_SHUFFLES))]
    statistics = np.array([tests @ alike[order][:, order].ravel() for order in orders])
    best = ((statistics - statistics[1:].mean(axis=0)) / (statistics[1:].std(axis=0) + 1e-30)).max(axis=1)
    return bool((best >= best[0]).mean() <= _RISK)


def _has_trend(points: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether all the runs together show a slope that is too weak for the few that are permuted."""
    from scipy.special import ndtri

    if len(points) <= _MOST_RUNS:
        return False
    first, second = (own - own.mean(axis=0) for own in (points, ranks))
    scores = (
        first.T @ second / (np.outer(first.std(axis=0), second.std(axis=0)) * math.sqrt(len(points)) + 1e-300)
    )
    return bool(np.abs(scores).max() > -ndtri(_RISK / 10 / scores.size))
