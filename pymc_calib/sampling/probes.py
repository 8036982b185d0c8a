"""Telling that a simulator has changed since a checkpoint was saved, by repeating one of its calls.

Comparing its code instead would miss the data that it reads, and would refuse a run whose bug was mended.
"""

from concurrent.futures import Executor
from itertools import count, islice

import numpy as np
import pymc as pm
import pytensor
from pymc.blocking import PointType
from pytensor.graph.traversal import applys_between

from pymc_calib.simulators.calls import Task, results_of
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.records import Record

_MOST_OUTPUTS_KEPT = 200
_REPEATS = 5
_TOLERANCE = 1e-6  # Another machine may round differently.


class Prober:
    """Notes an input and an output of each simulator in a model's density, and checks them later."""

    def __init__(self, model: pm.Model) -> None:
        nodes = [
            node
            for node in applys_between([], model.basic_RVs + model.potentials)
            if isinstance(getattr(node.op, "simulator", None), Simulator)
        ]
        self._simulators = [node.op.simulator for node in nodes]
        self._names = [value.name for value in model.value_vars]
        thetas = model.replace_rvs_by_values([node.inputs[-1] for node in nodes])
        self._thetas_at = nodes and pytensor.function(
            model.value_vars, thetas, mode="FAST_COMPILE", on_unused_input="ignore"
        )

    def probe(self, point: PointType) -> list[Record]:
        """Call each simulator at a point that a chain has reached, where it is known to work."""
        if not self._thetas_at:
            return []
        with np.errstate(all="ignore"):
            batches = self._thetas_at(*(point[name] for name in self._names))
        thetas = [np.array(batch.reshape(-1, batch.shape[-1])[0], float) for batch in batches]
        return [
            {"theta": theta, "output": _some_outputs(simulator, theta)}
            for simulator, theta in zip(self._simulators, thetas, strict=True)
        ]

    def differences(self, probes: list[Record], executor: Executor | None) -> list[str]:
        """Name the simulators that now answer otherwise. They may be able to run only on the executor."""
        differences = []
        for simulator, probe in zip(self._simulators, probes, strict=True):
            call = Task(_some_outputs, simulator, probe["theta"])
            outputs = (call() if executor is None else results_of([call], executor)[0] for _ in count())
            output = next(outputs)
            if _agree(output, probe["output"]):
                continue
            # A simulator that ignores its seed never repeats itself, so nothing shows that it has changed.
            if all(_agree(again, output) for again in islice(outputs, _REPEATS * simulator.stochastic)):
                differences.append(f"the output of {simulator!r} at {probe['theta']}")
        return differences


def _agree(output: np.ndarray, saved: np.ndarray) -> bool:
    floor = _TOLERANCE**2 * np.abs(saved).max(where=np.isfinite(saved), initial=0)
    return np.allclose(output, saved, rtol=_TOLERANCE, atol=floor, equal_nan=True)


def _some_outputs(simulator: Simulator, theta: np.ndarray) -> np.ndarray:
    output = simulator.run([theta], [0] if simulator.stochastic else None).ravel()
    return output[:: 1 + len(output) // _MOST_OUTPUTS_KEPT].copy()
