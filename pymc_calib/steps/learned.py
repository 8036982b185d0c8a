"""All that the samplers know of a learnt likelihood: it is evaluated in batches, and may know the posterior's modes."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_calib.learning.density import LearnedCurve
from pymc_calib.models.abc.learned import LearnedTerm
from pymc_calib.models.graphs import INTERPRETED
from pymc_calib.steps.likelihood import Part, Role

SECONDS_PER_POINT = 2e-5  # In a batch, for ten statistics.


class Learned(NamedTuple):
    """A term with the data that the model holds."""

    term: LearnedTerm
    curve: LearnedCurve
    size: int

    @classmethod
    def of(cls, model: pm.Model, variable: Variable) -> "Learned":
        term = variable.owner.op.term
        return cls(term, term.curve(model.rvs_to_values[variable].eval(mode=INTERPRETED)), term.size)


class LearnedPart(Part):
    """A learnt likelihood at one position. It has no runs' term and no blocks."""

    def __init__(self, learned: Learned, packed: np.ndarray) -> None:
        self.curve, self.packed, self.runs_logp = learned.curve, packed, 0.0

    @cached_property
    def observed_logp(self) -> float:  # type: ignore[override]
        return self.curve.at(self.packed, with_grad=False)[0]

    def logp_many(self, packed: np.ndarray) -> np.ndarray:
        logp = self.curve(packed, quick=True)
        return np.where(np.isfinite(logp), logp, -math.inf)

    def logp_and_grad(self, packed: np.ndarray) -> tuple[float, np.ndarray]:
        return self.curve.at(packed)

    def touched_by(self, is_changed: np.ndarray) -> tuple[list[int], Role]:
        return [], Role.INPUT_OF_ALL if is_changed.any() else Role.UNSEEN
