"""Turning a chain's points into the values that users see: free variables and Deterministics."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.blocking import PointType
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile.mode import Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

# These act on each draw of a batch alone, so a draw's bits do not depend on the batch that it fell in.
_BATCHED_OPS = (
    ViewOp,
    Elemwise,
    DimShuffle,
    Subtensor,
    AdvancedSubtensor,
    CAReduce,
    Reshape,
    Join,
    MakeVector,
)
# The Ops that the excluded rewrites bring in, such as Softmax, would call the C compiler.
_NUMPY_MODE = Mode(linker="py", optimizer="stabilize").excluding("symbolic_op_recognition")


class Recorder:
    """Evaluates a model's free variables, untransformed, and its Deterministics along a chain.

    Compiling these takes seconds for each new model, and interpreting them for each draw can cost as
    much as the draw. So whatever is simple enough is left to NumPy, for many draws at once. The rest is
    compiled, and evaluated right after the step, while a simulator still remembers its output.
    """

    def __init__(self, model: pm.Model) -> None:
        variables = model.free_RVs + model.deterministics
        self.names = [variable.name for variable in variables]
        graphs = dict(zip(self.names, model.replace_rvs_by_values(variables), strict=True))
        self._inputs = [variable.name for variable in model.value_vars]
        batched = {name: graph for name, graph in graphs.items() if _is_batchable(graph, model.value_vars)}
        single = {name: graph for name, graph in graphs.items() if name not in batched}
        self._batched_names, self._single_names = list(batched), list(single)
        self._evaluate_batch = _batch_function(model.value_vars, list(batched.values()))
        self._generators = find_rng_nodes(list(single.values()))
        self._evaluate_single = single and pytensor.function(
            model.value_vars, list(single.values()), on_unused_input="ignore"
        )

    def observe(self, point: PointType, seed: list[int]) -> list[np.ndarray]:
        """Return what :meth:`complete` needs of one draw. ``seed`` serves Deterministics that are random."""
        values = [np.array(point[name]) for name in self._inputs]
        if not self._evaluate_single:
            return values
        if self._generators:
            reseed_rngs(self._generators, seed)
        return values + [np.array(value) for value in self._evaluate_single(*values)]

    def complete(self, observed: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
        """Return each variable's values, with the draws along the first axis."""
        # NumPy takes shortcuts, with other rounding, along an axis of length one. So add a spare draw.
        columns = [np.array(column) for column in zip(*observed, observed[-1], strict=True)]
        inputs, singles = columns[: len(self._inputs)], columns[len(self._inputs) :]
        values = dict(zip(self._single_names, singles, strict=True))
        with np.errstate(all="ignore"):  # Both sides of a switch are computed.
            batches = self._evaluate_batch(len(observed) + 1, *inputs)
        values.update(zip(self._batched_names, batches, strict=True))
        return {name: values[name][:-1] for name in self.names}


def _is_batchable(graph: Variable, inputs: list[Variable]) -> bool:
    varying = set(inputs)
    for node in toposort([graph]):
        if not varying.isdisjoint(node.inputs):
            if not isinstance(node.op, _BATCHED_OPS):
                return False
            varying.update(node.outputs)
    return not find_rng_nodes([graph])


def _batch_function(inputs: list[Variable], graphs: list[Variable]) -> pytensor.compile.Function:
    n_draws = pt.lscalar()
    batches = {value: pt.tensor(dtype=value.dtype, shape=(None, *value.type.shape)) for value in inputs}
    outputs = [
        batch if batch.ndim > graph.ndim else pt.repeat(batch[None], n_draws, axis=0)
        for graph, batch in zip(graphs, vectorize_graph(graphs, batches), strict=True)
    ]
    return pytensor.function(
        [n_draws, *batches.values()], outputs, mode=_NUMPY_MODE, on_unused_input="ignore"
    )
