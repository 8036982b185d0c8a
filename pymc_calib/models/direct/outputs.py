"""A simulator's outputs for the draws of a result: stored at the observed entries, and called for elsewhere."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pymc_calib.data.index import OutputIndex
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.exact import ExactSimulator, typed_values
from pymc_calib.forward.readout import Readout
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.linked import Linked, Reading, Unplaced

_DRAWS_TESTED = 3
_TOLERANCE = 1e-6  # Another machine may round differently.
_NUMBERS_PER_CHUNK = 2_000_000


@dataclass(frozen=True, eq=False)
class SimulatedDraws:
    """``parameters`` (chain, draw, 1 or experiments) and ``stored`` (chain, draw, entries) are in the user's units."""

    forward: ExactSimulator
    observed: ObservationModel
    shape: tuple[int, int]
    parameters: dict[str, np.ndarray]
    stored: np.ndarray | None

    @cached_property
    def standardised(self) -> np.ndarray:
        """The outputs at the observed entries. They take calls only if they were left out of the result."""
        aligned = self.observed.aligned
        if self.stored is not None:
            return aligned.space.standardise(self.stored)
        return (
            self._called(self.observed.readout, aligned.experiment, aligned.unit_controls[:0])
            / aligned.space.scale
        )

    def deviations(self, outputs: Readout, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return the simulator less its centre, (chain, draw, *rows.shape).

        ``rows`` (..., entries of ``outputs``) count the observed experiments, and then the ``new`` unit controls.
        """
        positions = self.positions(outputs.space.index, rows)
        known = (self.standardised * self.observed.aligned.space.scale)[..., positions]
        if (positions >= 0).all():
            return known
        return np.where(positions >= 0, known, self._called(outputs, np.where(positions < 0, rows, -1), new))

    def positions(self, index: OutputIndex, rows: np.ndarray) -> np.ndarray:
        """Return the observation that lies at each entry of a located ``index``, in the experiments ``rows``; or -1."""
        aligned, count = self.observed.aligned, self.observed.n_experiments
        table = np.full((count + 1, len(aligned.values) + 1), -1)
        table[aligned.experiment, aligned.index.rows_of(aligned.index)] = np.arange(len(aligned.values))
        return table[rows.clip(max=count), aligned.index.rows_of(index)]

    def link(self, simulator: AnySimulator, reading: Reading) -> Callable[[np.ndarray], np.ndarray]:
        """Return the forward model's function, or refuse a simulator that does not give the stored outputs."""
        forward, aligned, total = self.forward, self.observed.aligned, math.prod(self.shape)
        linked = Linked(Unplaced(simulator, forward.inputs), forward.outputs.index, reading)
        if self.stored is None:
            return linked
        draws = spaced(total, _DRAWS_TESTED)
        values = self._inputs(draws, np.arange(self.observed.n_experiments), aligned.unit_controls[:0])
        now = self.observed.offset(ExactSimulator(linked, forward.inputs, forward.outputs).offsets(values))
        then = self.standardised.reshape(total, -1)[draws]
        if (differs := ~np.isclose(now, then, _TOLERANCE, _TOLERANCE, equal_nan=True)).any():
            draw, entry = np.argwhere(differs)[0]
            new, old = (aligned.space.unstandardise(own[draw])[entry] for own in (now, then))
            raise ValueError(
                f"This is not the simulator that was calibrated, or it has changed since. At theta = "
                f"{values[draw, aligned.experiment[entry]].tolist()} it gives {new:.8g} for observation "
                f"{aligned.kept[entry]}, where the result holds {old:.8g}. Pass the original as simulator=, or "
                "calibrate again."
            )
        return linked

    def link_when_needed(
        self, simulator: AnySimulator, reading: Reading
    ) -> Callable[[np.ndarray], np.ndarray]:
        link = cache(lambda: self.link(simulator, reading))
        return lambda values: link()(values)

    def _inputs(self, draws: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return the inputs (draws, rows, inputs), to the bit as the sampler gave them."""
        inputs, observed = self.forward.inputs, self.observed
        columns = [inputs.find(name) for name in observed.aligned.control_names]
        unit = np.zeros((len(new), len(inputs.names)))
        unit[:, columns] = new
        values = np.empty((len(draws), len(rows), len(inputs.names)))
        values[..., columns] = np.vstack([observed.control_values, typed_values(inputs, unit)[:, columns]])[
            rows
        ]
        for name, own in self.parameters.items():
            values[..., inputs.find(name)] = own.reshape(-1, own.shape[-1])[draws][:, rows % own.shape[-1]]
        return values

    def _called(self, outputs: Readout, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
        """As :meth:`deviations`, by calls. An entry whose row is -1 takes none, and is void."""
        needed, total = np.unique(rows[rows >= 0]), math.prod(self.shape)
        position, found = np.searchsorted(needed, rows), np.empty((total, *rows.shape))
        step = max(1, _NUMBERS_PER_CHUNK // (len(needed) * max(len(self.forward.outputs), rows.shape[-1])))
        for draws in np.split(np.arange(total), range(step, total, step)):
            offsets = self.forward.offsets(self._inputs(draws, needed, new))
            read = outputs.read(offsets.reshape(-1, offsets.shape[-1]).T).T.reshape(
                len(draws), len(needed), -1
            )
            found[draws] = read[:, position, np.arange(rows.shape[-1])]
        return found.reshape(*self.shape, *rows.shape)
