"""Telling whether the posterior presses against inputs at which a simulator fails.

A quadratic is fitted to the log density where the simulator works. That is the normal distribution which the
posterior would be with no failures, and the share of its draws that fail is the share that is cut off.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_calib.steps.black_box.block import Block, Runs
from pymc_calib.steps.black_box.guide import Guide
from pymc_calib.steps.black_box.target import BlackBoxTarget, Site
from pymc_calib.steps.memory import stored
from pymc_calib.steps.mixture import Mixture

_MOST_CUT_OFF = (
    0.75  # An edge through the posterior's top cuts off half. With more, the data favour values beyond.
)
_TRIALS = 50  # They tell those two shares apart by over three sds.
_LEAST_SHARE = 0.1  # Of the proposals, for a mode to be looked at.
_LEAST_PRECISION = 0.03  # In the mode's own sds. A steep slope against an edge shows no curvature.
_MOST_CROSSED = 20  # In more dimensions, products of two coordinates would take thousands of calls to fit.


@dataclass(eq=False)
class Edge:
    """The ``share`` of a mode that failures cut off, and some ``inputs`` that fail there."""

    share: float = stored("share", default=0.0)
    inputs: np.ndarray | None = stored("inputs", default=None)


def worst_edge(
    target: BlackBoxTarget, block: Block, guide: Guide, site: Site, rng: np.random.Generator
) -> Edge:
    block = replace(block, anchor=site.position)
    is_large = guide.shares >= min(_LEAST_SHARE, guide.shares.max())
    edges = [_edge(target, block, guide.spans[mode], rng) for mode in np.flatnonzero(is_large)]
    return max(edges, key=lambda edge: edge.share)


def _edge(target: BlackBoxTarget, block: Block, mode: Mixture, rng: np.random.Generator) -> Edge:
    size, (centre, root) = block.size, mode.merged()

    def run(scores: np.ndarray) -> Runs:
        return block.run(target, centre + scores @ root.T)

    first, second = np.triu_indices(size) if size <= _MOST_CROSSED else np.diag_indices(size)
    scores = rng.standard_normal((30 + 3 * (size + len(first)), size))
    heights = run(scores).heights
    # Points far below the bulk, as beside a curved ridge, would decide the fit.
    is_used = heights > heights.max() - 2 * size - 10
    if is_used.sum() <= 1.2 * (1 + size + len(first)):
        return Edge()
    terms = np.column_stack([scores, scores[:, first] * scores[:, second], np.ones(len(scores))])
    coefficients, bends = np.linalg.lstsq(terms[is_used], heights[is_used])[0], np.zeros((size, size))
    bends[first, second] = -coefficients[size:-1]
    precisions, axes = np.linalg.eigh(bends + bends.T)
    precisions = np.maximum(precisions, _LEAST_PRECISION)
    trials = rng.normal(coefficients[:size] @ axes / precisions, precisions**-0.5, (_TRIALS, size)) @ axes.T
    runs = run(trials)
    if not (has_failed := np.isnan(runs.logp)).any():
        return Edge()
    nearest = np.where(has_failed, np.vecdot(trials, trials), math.inf).argmin()
    return Edge(float(has_failed.mean()), runs.inputs[nearest])


def objection(statistics: Mapping[Any, ArrayLike]) -> str | None:
    """Return why the draws cannot stand as the posterior, from the statistics of one draw or of all."""
    shares = np.atleast_2d(np.asarray(statistics["cut_off"]))
    last = shares[:, -1]
    if np.isnan(last).all() or np.nanmean(last) < _MOST_CUT_OFF:
        return None
    theta = np.reshape(np.asarray(statistics["failed_at"]), (*shares.shape, -1))[np.nanargmax(last), -1]
    example = f", such as theta = {np.array2string(theta, precision=4, separator=', ')}"
    return (
        "The posterior presses against inputs at which the simulator fails or gives NaN"
        f"{'' if np.isnan(theta).any() else example}. The data favour values among them, so the draws are cut off "
        "there, and far too sure. Make the simulator work at those inputs. Or, if they are impossible, rule them "
        "out with the prior's bounds, a `constraint` or a pm.Potential."
    )
