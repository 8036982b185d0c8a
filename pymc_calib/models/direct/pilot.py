"""The first calls of a simulator, which show where its outputs lie, how large they are, and whether they repeat."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_calib.data.aliases import LogOutputs
from pymc_calib.data.alignment import AlignedObservations, align
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import counted
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.scaling import read_log_outputs
from pymc_calib.data.units import Units
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.models.direct.settings import Settings
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.simulators.calls import SimulatorError
from pymc_calib.simulators.linked import Linked, Unplaced, refuse_stochastic
from pymc_calib.simulators.outputs import Layout, Output
from pymc_calib.simulators.placing import placed_outputs

ROUND = 64  # Settings of the parameters: a power of two, at which Sobol points are most even.
_FEWEST_WORKING = 8  # Enough for a rough spread, and a few starts of a search.
_TRIALS = 3  # Of three outputs, one that was cut short is outvoted.
# Threads may add in another order each time. Noise as small as this, beside the outputs' size, is harmless too.
_ROUNDING = 1e-8
# The spread is this quantile of the runs' distances from their median: one sd of a normal, and blind to wild runs.
_ONE_SD = 0.68
_WIDEST = 10  # A spread over so many times the observations' size says only that the bounds are wild.
_MOST_NUMBERS_KEPT = 200_000
# A record's numbers are rounded to this share of the spread, so that another machine can resume a checkpoint.
_GRAIN = 2.0**-24
_EXPERIMENTS_PER_CHUNK = 100  # With all the scouts, their inputs take a few MB.


@dataclass(frozen=True, eq=False)
class Pilot:
    """``outputs`` (sets, experiments, grid) are the first scouts', as they are modelled. ``space`` is scaled."""

    linked: Linked
    space: OutputSpace
    outputs: np.ndarray
    units: Units

    @classmethod
    def run(
        cls,
        unplaced: Unplaced,
        experiments: ObservationModel,
        settings: Settings,
        index: OutputIndex | None,
        log_outputs: LogOutputs,
    ) -> Self:
        observations, inputs = experiments.observations, experiments.forward.inputs
        scouts = settings.scouts
        # Each trial is another experiment's, so that labels which depend on the controls show as such.
        count, positions = experiments.n_experiments, np.arange(len(scouts))
        chunks = np.array_split(positions, min(1 + count // _EXPERIMENTS_PER_CHUNK, len(positions)))
        rows = np.vstack([settings(scouts[own])[np.arange(len(own)), own % count] for own in chunks])
        if not (trials := unplaced.first_outputs(rows, _TRIALS)):
            raise _never_works(len(rows))
        shape = unplaced.simulator.shape if unplaced.is_declared else None
        space, reading = placed_outputs(list(trials.values()), shape, index, observations)
        log = read_log_outputs(log_outputs, space.index)
        space = OutputSpace(space.index, log=log, is_numbered=space.is_numbered)
        linked, aligned = Linked(unplaced, space.index, reading), align(observations, inputs, space)
        for row, output in trials.items():
            _refuse_if_it_differs(output, linked(rows[[row]])[0], linked, space.index)
        forward, outputs, n_working = ExactSimulator(linked, inputs, space), list[np.ndarray](), 0
        while n_working < min(_FEWEST_WORKING, len(scouts)) and len(outputs) * ROUND < len(scouts):
            outputs.append(forward.offsets(settings(scouts[len(outputs) * ROUND :][:ROUND])))
            n_working += int(np.isfinite(_at_entries(outputs[-1], aligned)).all(axis=1).sum())
        if not n_working:
            raise _never_works(len(scouts))
        joined = np.concatenate(outputs)
        return cls(
            linked,
            space.rescaled(space.center, _spreads(joined, aligned, space.index)),
            joined,
            next(iter(trials.values())).units,
        )

    @property
    def curves(self) -> np.ndarray:
        """Some runs to interpolate by, from one experiment after another; none if there is no coordinate."""
        count, n_experiments, size = self.outputs.shape
        runs = self.outputs[np.arange(count), np.arange(count) % n_experiments]
        runs = runs[np.isfinite(runs).any(axis=1)][: max(_FEWEST_WORKING, _MOST_NUMBERS_KEPT // size)]
        has_coordinates = self.space.index.coordinates.size and not self.space.is_numbered
        return self.space.scale * coarse(runs[: ROUND * bool(has_coordinates)] / self.space.scale)


def coarse(standardised: np.ndarray) -> np.ndarray:
    """Round away the digits in which machines differ, also of a wild output."""
    with np.errstate(over="ignore", invalid="ignore"):
        grain = _GRAIN * 2.0 ** np.frexp(standardised * _GRAIN**0.5)[1].clip(min=0)
        return np.rint(standardised / grain) * grain


def _at_entries(outputs: np.ndarray, aligned: AlignedObservations) -> np.ndarray:
    weights = aligned.interpolation.tocsr()
    terms = outputs[:, np.repeat(aligned.experiment, np.diff(weights.indptr)), weights.indices]
    return np.add.reduceat(terms * weights.data, weights.indptr[:-1], axis=1)


def _never_works(count: int) -> SimulatorError:
    return SimulatorError(
        f"The simulator failed, or gave no finite value for some observation, at all of {counted(count, 'setting')} "
        "spread over the prior. Check the order and the units of bounds, and call it once yourself. With log_outputs, "
        "its outputs must be positive."
    )


def _refuse_if_it_differs(output: Output, again: np.ndarray, linked: Linked, grid: OutputIndex) -> None:
    reading = linked.reading
    if reading.shape is None:
        try:
            first = Layout(grid, None, partly=True).place(output)
        except ValueError:  # It is a failed call.
            return
    elif output.values.size == np.prod(reading.shape):
        first = output.values.ravel()[reading.columns]
    else:
        return
    is_known = np.isfinite(first) & np.isfinite(again)
    sizes = np.zeros(grid.series.max() + 1)
    np.maximum.at(sizes, grid.series[is_known], np.abs(first[is_known]))
    if (np.abs(first[is_known] - again[is_known]) > _ROUNDING * sizes[grid.series[is_known]]).any():
        refuse_stochastic(
            "Two calls at the same inputs gave different outputs, so this simulator is stochastic"
        )


def _spreads(outputs: np.ndarray, aligned: AlignedObservations, grid: OutputIndex) -> np.ndarray:
    """Return each output's scale: how far its series varies over the prior, to two digits."""
    runs, scale = outputs.reshape(-1, len(grid)), np.ones(len(grid))
    for series in np.unique(grid.series):
        own = runs[:, grid.series == series]
        own = np.ma.masked_invalid(own[np.isfinite(own).any(axis=1)])
        if not len(own):
            continue
        with np.errstate(over="ignore"):
            squares = (own - np.ma.median(own, axis=0)).filled(0.0) ** 2
            spread = np.quantile(np.sqrt(squares.sum(axis=1) / own.count(axis=1)), _ONE_SD, method="higher")
        is_seen = aligned.index.series == series
        size = np.sqrt(np.mean(aligned.values[is_seen] ** 2)) if is_seen.any() else 0.0
        size = 1.0 if aligned.space.log[is_seen].any() else size
        spread = min(spread, _WIDEST * size) if size else spread
        scale[grid.series == series] = float(f"{spread if 0 < spread < np.inf else size or 1.0:.2g}")
    return scale
