"""Where a simulator's outputs lie, from the user's index, its first outputs and the observations."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import listed
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.readers.misreads import names_a_counter
from pymc_calib.simulators.linked import Reading
from pymc_calib.simulators.outputs import Layout, Output


def placed_outputs(
    outputs: Sequence[Output],
    shape: tuple[int, ...] | None,
    index: OutputIndex | None,
    observations: Observations,
) -> tuple[OutputSpace, Reading]:
    """Return the grid, unscaled, and how to read a call. ``shape`` is the one that the user declared.

    Without an ``index``, labels that the ``outputs`` share are the grid. Otherwise the observed entries are.
    """
    entries = _entries(observations)
    first = np.empty(0, int) if entries is None else entries.rows_of(entries)
    seen = None if entries is None else OutputIndex.as_grid(entries.take(np.unique(first)))
    layout = Layout(seen if index is None else index, shape)
    outputs = [layout.read(output) for output in outputs]
    if (labels := outputs[0].labels) is not None:
        are_shared = len({output.outline for output in outputs}) == 1
        if (grid := OutputIndex.as_grid(labels) if index is None and are_shared else layout.grid) is None:
            raise ValueError(
                "The simulator's outputs lie at other points in each call, so pass index= with the points to "
                "interpolate to. To pair the values by position, return them as one NumPy array."
            )
        return OutputSpace(grid), Reading(None, np.arange(len(grid)))
    shape = Layout(None, shape).settled(outputs).shape or ()
    size = math.prod(shape)
    if index is not None:
        if size != len(index):
            raise ValueError(
                f"The index has {len(index)} entries, but the simulator returns {size} values. Give one entry for each."
            )
        return OutputSpace(index), Reading(shape, np.arange(size))
    if entries is None or seen is None or (size == 1 and observations.index is None):
        grid = OutputIndex.as_grid(["value"] if size == 1 else np.arange(size))
        return OutputSpace(grid, is_numbered=True), Reading(shape, np.arange(size))
    columns = _columns(size, entries, first, observations)
    _refuse_unlike_repeats(outputs, columns, columns[first], entries)
    return OutputSpace(seen), Reading(shape, columns[np.unique(first)])


def _refuse_unlike_repeats(
    outputs: Sequence[Output], columns: np.ndarray, standing: np.ndarray, entries: OutputIndex
) -> None:
    """One output, at ``standing``, serves all the observations at a point. So theirs, at ``columns``, must be equal."""
    values = np.array([own.values.ravel() for own in outputs if own.values.size > columns.max()])
    differs = np.abs(values[:, columns] - values[:, standing]) > 1e-8 * np.abs(values[:, standing])
    if (unlike := differs.any(axis=0)).any():
        raise ValueError(
            "The simulator returns different values for observations at the same point of the index: "
            f"{listed(entries.take(unlike).labels())}. Tell them apart, as series of the index such as "
            "index={'site': site_names, 'time': times}, or by a control."
        )


def _entries(observations: Observations) -> OutputIndex | None:
    """Return where the observations say that they lie. The row numbers of a table say nothing."""
    if (labels := observations.value_labels) is None:
        return observations.index
    (name, column), *others = labels.coords().items()
    return None if not others and column.dtype.kind == "i" and names_a_counter(name) else labels


def _columns(size: int, entries: OutputIndex, first: np.ndarray, observations: Observations) -> np.ndarray:
    """Return the output that stands for each observed entry, or refuse to guess it."""
    slot, experiment, kept = observations.slot, observations.experiment, observations.kept
    sizes = observations.experiment_size[np.unique(experiment, return_index=True)[1]]
    if (sizes == size).all() and len(np.unique([slot, first], axis=1).T) == len(np.unique(slot)):
        return slot
    if size == sizes.sum() > kept.max():
        return kept
    if size == len(kept):
        return np.arange(size)
    # Repeats, or experiments that each see a part. Only ascending entries leave no doubt of the outputs' order.
    ranks = np.unique(np.column_stack([entries.series, entries.coordinates]), axis=0, return_inverse=True)[1]
    firsts = [list(dict.fromkeys(ranks[experiment == own].tolist())) for own in range(len(sizes))]
    if size == ranks.max() + 1 and all(own == sorted(own) for own in firsts):
        return ranks
    raise ValueError(
        f"The simulator returns {size} values, and nothing says which belongs to which of the {len(kept)} "
        f"observations, at {ranks.max() + 1} distinct points. Say where its outputs lie with index=, or return "
        "(points, values)."
    )
