"""A bounded memory of a deterministic simulator's latest outputs."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

import numpy as np

_MOST_OUTPUTS = 1024  # NUTS picks its draw from a trajectory of up to this many points.
_FEWEST_OUTPUTS = 32
_BUDGET_BYTES = 4_000_000


class RecentOutputs:
    """The outputs most recently asked for, by input.

    A chain asks for its current point again whenever another variable moves or a draw is recorded, which
    keeps that point among them. A copy in another process starts empty.
    """

    def __init__(self, output_size: int) -> None:
        self._output_size = output_size
        self._capacity = int(np.clip(_BUDGET_BYTES // (8 * output_size), _FEWEST_OUTPUTS, _MOST_OUTPUTS))
        self._outputs: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._latest: Iterable[np.ndarray] = ()

    def __reduce__(self) -> tuple:
        return RecentOutputs, (self._output_size,)

    def recall(self, theta: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the output at one point, which ``compute`` supplies if it is new."""
        key = theta.tobytes()
        output = self._outputs.pop(key, None)
        if output is None:
            output = compute(theta)
        self._outputs[key] = output
        self._latest = (output,)
        if len(self._outputs) > self._capacity:
            self._outputs.popitem(last=False)
        return output.copy()

    def recall_rows(self, thetas: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the output at each row. The new rows go to ``compute`` as one batch."""
        keys = [theta.tobytes() for theta in thetas]
        known = {key: output for key in keys if (output := self._outputs.get(key)) is not None}
        new = {key: row for row, key in enumerate(keys) if key not in known}
        computed = compute(thetas[list(new.values())])
        # Copied, since a view would keep its whole batch in memory.
        known.update(zip(new, map(np.array, computed), strict=True))
        self._keep(known)
        return np.array([known[key] for key in keys])

    def remember(self, thetas: np.ndarray, outputs: np.ndarray) -> None:
        """Take the outputs at some rows from a caller that has kept them."""
        self._keep({thetas[row].tobytes(): outputs[row, ...] for row in range(len(thetas))})

    def latest_has_nan(self) -> bool:
        """Whether the latest recall met a failure."""
        return any(np.isnan(output).any() for output in self._latest)

    def clear(self) -> None:
        self._outputs.clear()

    def _keep(self, outputs: dict[bytes, np.ndarray]) -> None:
        # Each operation is atomic and none needs a key to be present, so threads need no lock.
        self._latest = list(outputs.values())
        for key, output in outputs.items():
            self._outputs.pop(key, None)
            self._outputs[key] = output
        while len(self._outputs) > self._capacity + len(outputs):
            self._outputs.popitem(last=False)
