"""The simulators behind the results that were sampled in this process.

A result stores no code. While it lives, though, the very array that holds its record stands for its simulator. A
selection of its draws shares that array, and a result that was saved and reopened does not.
"""

import weakref
from collections.abc import Mapping

import numpy as np
import pymc as pm

from pymc_calib.simulators.batches import AnySimulator

_by_array: dict[int, AnySimulator] = {}


def remember_simulators(model: pm.Model, constant_data: Mapping[str, np.ndarray]) -> None:
    """Note the simulator of each record in ``constant_data``, which is about to go into a result."""
    for variable in model.data_vars:
        if (simulator := getattr(variable.tag, "simulator", None)) is not None:
            words = constant_data[variable.name]
            _by_array[id(words)] = simulator
            weakref.finalize(words, _by_array.pop, id(words), None)


def remembered_simulator(words: np.ndarray) -> AnySimulator | None:
    return _by_array.get(id(words))
