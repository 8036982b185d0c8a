"""Whether an earlier calibration called the simulator that a new one is given."""

from dataclasses import replace

import numpy as np

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.models.earlier_overlap import aligned_on
from pymc_calib.models.fit import Fit
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.simulators.calls import SimulatorError
from pymc_calib.simulators.linked import Reading


def outputs_if_same(
    simulator: AnySimulator,
    inputs: InputSpace,
    index: OutputIndex | None,
    observations: Observations,
    earlier: Fit,
) -> OutputSpace | None:
    """Return where its outputs lie, if it gives those that the ``earlier`` result holds. That takes a few calls."""
    before, space = earlier.forward.inputs, earlier.forward.outputs
    if not earlier.calling or (before.names, before.categories) != (inputs.names, inputs.categories):
        return None
    reading, observed = Reading.from_record(earlier.calling["reading"]), earlier.calibration
    if reading.shape is not None and not _has_same_grid(space, reading, index, observations, inputs):
        return None
    # It is called only within the new bounds.
    unit = inputs.values_to_unit(before.unit_to_values(earlier.unit_points))
    is_inside = ~inputs.beyond(unit).reshape(*earlier.shape, observed.n_experiments * len(inputs.names)).any(
        axis=-1
    )
    chain = int(is_inside.sum(axis=1).argmax())
    if not is_inside.any():
        return None
    draws = replace(earlier, posterior=earlier.posterior.isel(chain=[chain], draw=is_inside[chain])).simulated
    if draws is None or draws.stored is None:
        return None
    try:
        draws.link(simulator, reading)
    except (ValueError, SimulatorError):
        return None
    return OutputSpace(space.index, is_numbered=space.is_numbered) if index is None else OutputSpace(index)


def _has_same_grid(
    space: OutputSpace,
    reading: Reading,
    index: OutputIndex | None,
    observations: Observations,
    inputs: InputSpace,
) -> bool:
    """Outputs that are read by their positions lie where the user says, or else at the observed entries."""
    if not np.array_equal(reading.columns, np.arange(np.prod(reading.shape or ()))):
        return False
    if index is not None:
        return index.labels() == space.index.labels()
    aligned = aligned_on(observations, inputs, space)
    return aligned is not None and bool((space.index.rows_of(aligned.index) >= 0).all())
