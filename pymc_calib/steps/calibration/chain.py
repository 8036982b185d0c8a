"""One chain's moves: which coordinates get which, and the order in which they are made."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pymc_calib.steps.calibration import block_moves, gradient_moves
from pymc_calib.steps.calibration.adaptation import Phase
from pymc_calib.steps.calibration.block_moves import BlockMoves, laplace_fit
from pymc_calib.steps.calibration.density import State
from pymc_calib.steps.calibration.gradient_moves import GradientMoves
from pymc_calib.steps.calibration.joint_moves import JointMoves, start_joint_moves
from pymc_calib.steps.calibration.mixture import Mixture
from pymc_calib.steps.calibration.survey import BlockName, Role, Survey, seconds_per_point, survey
from pymc_calib.storage.records import Record

_MOST_JOINT_COORDINATES = 20
_LEAPING_RUNS_PER_COORDINATE = 5
STATISTICS = ("block_acceptance", "joint_acceptance", "gradient_acceptance")


def start_chain(state: State, rng: np.random.Generator) -> tuple[State, Record]:
    """Find the posterior, so that even a chain with no warm-up starts in it. Return the moves' records too."""
    found, is_integer = survey(state), state.terms.is_integer[: state.terms.n_own]
    groups: dict[tuple[BlockName, ...], list[int]] = defaultdict(list)
    for coordinate in np.flatnonzero(~is_integer).tolist():
        groups[found.blocks[coordinate]].append(coordinate)
    smooth, singles = np.array(groups.pop((), []), dtype=int), []
    for blocks, members in sorted(groups.items(), key=lambda group: -len(group[0])):
        coordinates = np.array(members)
        mode, covariance = laplace_fit(state, coordinates, blocks, found.scales[coordinates])
        if (moved := state.moved(coordinates, mode)).logp > -math.inf:
            state = moved
        counts = _move_counts(state, blocks, len(members))
        singles.append(block_moves.new_record(coordinates, mode, covariance, *counts))
    for coordinate in np.flatnonzero(is_integer)[:, None]:
        singles.append(
            block_moves.new_record(
                coordinate, found.centres[coordinate], np.diag(found.scales[coordinate] ** 2), 1
            )
        )
    records: Record = {"blocks": singles, "joint": None, "gradient": None, "smooth": smooth}
    joint = _joint_coordinates(found)
    # What the search leaves out starts apart in each chain, so that R-hat can tell if it lands apart.
    if len(others := np.setdiff1d(smooth, joint)):
        moved = state.moved(others, rng.normal(found.centres[others], found.scales[others] / 2))
        state = moved if moved.logp > -math.inf else state
    if len(joint):
        reference = Mixture.single(found.centres[joint], np.diag(found.scales[joint] ** 2))
        state, records["joint"] = start_joint_moves(
            state, joint, reference, seconds_per_point(state.terms.likelihoods), rng
        )
    if len(others):
        records["gradient"] = gradient_moves.new_record(smooth, found.scales[smooth])
    return state, records


def _move_counts(state: State, blocks: tuple[BlockName, ...], size: int) -> tuple[float, float]:
    """Return an iteration's steps and leaps for ``size`` coordinates."""
    if len(blocks) > 1:
        return size * (1 if len(blocks) <= 3 else 0.75), 0.0
    # The fewer runs there are for each hyperparameter, the less normal its posterior, and the cheaper a move.
    n_runs = len(state.terms.likelihoods[blocks[0][0]].runs.components[0].weights)
    return max(2, size // 2), min(_LEAPING_RUNS_PER_COORDINATE * size / n_runs, 1.3) ** 3


def _joint_coordinates(found: Survey) -> np.ndarray:
    """Return all that touch no block or, if they are too many, those among them most likely to have modes."""
    is_cheap = np.array([not blocks for blocks in found.blocks])
    choices = (np.flatnonzero(is_cheap & (found.roles >= role)) for role in Role)
    return next((own for own in choices if len(own) <= _MOST_JOINT_COORDINATES), np.empty(0, dtype=int))


class Chain:
    """The moves that ``records`` describe. They keep all that they learn there."""

    def __init__(self, records: Record) -> None:
        self.records = records
        self._blocks = [BlockMoves(record) for record in records["blocks"]]
        self._joint = [JointMoves(records["joint"])] if records["joint"] else []
        self._gradient = [GradientMoves(records["gradient"])] if records["gradient"] else []

    def advance(self, state: State, phase: Phase, rng: np.random.Generator) -> tuple[State, dict[str, float]]:
        statistics = {}
        families: list[Sequence[BlockMoves | JointMoves | GradientMoves]] = [
            self._blocks,
            self._joint,
            self._gradient,
        ]
        for name, family in zip(STATISTICS, families, strict=True):
            rates = []
            for moves in family:
                state, rate = moves.move(state, phase, rng)
                rates += [] if math.isnan(rate) else [rate]
                if phase.refits:
                    moves.refit(state, rng)
            statistics[name] = sum(rates) / len(rates) if rates else math.nan
        if phase.refits and self._joint and self._joint[0].is_struggling and not self._gradient:
            self._add_gradient_moves()
        return state, statistics

    def _add_gradient_moves(self) -> None:
        joint, smooth = self.records["joint"], self.records["smooth"]
        if len(smooth):
            scales = np.sqrt(Mixture(**joint["mixture"]).local_covariance().diagonal())
            self.records["gradient"] = gradient_moves.new_record(
                smooth, scales[np.isin(joint["coordinates"], smooth)]
            )
            self._gradient = [GradientMoves(self.records["gradient"])]
