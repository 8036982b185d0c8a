"""The simulator itself as a forward model: the η of Kennedy and O'Hagan (2001), where it is cheap to call."""

from collections.abc import Callable
from copy import copy
from typing import NoReturn, Self

import numpy as np

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.storage.records import Record

# A trip through the unit cube spoils the last two of a double's 16 digits.
_DIGITS = 14
_NUMBERS_PER_CHUNK = 2_000_000


class ExactSimulator(ForwardModel):
    """All offset, and no latents.

    ``function`` maps inputs (n, inputs), with codes for the categories, to outputs (n, outputs), both in the user's
    units. A record holds no code, so one that was restored has none. ``curves`` are some modelled outputs.
    """

    has_fixed_basis = has_gradients = False

    def __init__(
        self,
        function: Callable[[np.ndarray], np.ndarray] | None,
        inputs: InputSpace,
        outputs: OutputSpace,
        curves: np.ndarray | None = None,
    ) -> None:
        super().__init__(inputs, outputs, np.empty((len(outputs), 0)))
        self.function = function
        self._curves = np.empty((0, len(outputs))) if curves is None else curves

    def offsets(self, values: np.ndarray) -> np.ndarray:
        """Return the standardised outputs (..., outputs) at inputs in the user's units; NaN for any not finite."""
        if self.function is None:
            raise ValueError(
                "This needs outputs of the simulator that the result does not hold: it stores those at the observed "
                "entries, and no code. Pass the simulator that was calibrated as simulator=."
            )
        outputs = self.function(values.reshape(-1, values.shape[-1]))
        with np.errstate(invalid="ignore", divide="ignore"):
            offsets = self.outputs.standardise(outputs).reshape(*values.shape[:-1], -1)
        return np.where(np.isfinite(offsets), offsets, np.nan)

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        unit = self.features.to_unit(points.reshape(-1, points.shape[-1]))
        return [all_offset(self.offsets(typed_values(self.inputs, unit).reshape(*points.shape[:2], -1)))]

    def mean(self, points: np.ndarray) -> np.ndarray:
        chunks = np.array_split(
            points, min(len(points), 1 + len(points) * len(self.outputs) // _NUMBERS_PER_CHUNK)
        )
        return np.vstack([*map(super().mean, chunks)])

    def spanned_at(self, unit: np.ndarray) -> Self:
        """Return it with the :attr:`span` of its outputs at some points, where they are fewer than the outputs."""
        if len(unit) >= len(self.outputs):
            return self
        new, offsets = copy(self), self.offsets(typed_values(self.inputs, unit))
        new.span = np.linalg.qr(offsets[np.isfinite(offsets).all(axis=1)].T)[0]
        return new

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> ForwardModel:
        return self

    def example_curves(self) -> np.ndarray:
        return self._curves

    def to_record(self) -> Record:
        space = self.outputs
        outputs = {
            "index": space.index.to_record(),
            "center": space.center,
            "scale": space.scale,
            "log": space.log,
            "is_numbered": space.is_numbered,
        }
        return {
            "kind": "exact",
            "inputs": self.inputs.to_record(),
            "outputs": outputs,
            "curves": self._curves,
        }

    @classmethod
    def restore(cls, record: Record) -> Self:
        outputs = dict(record["outputs"])
        space = OutputSpace(OutputIndex.from_record(outputs.pop("index")), **outputs)
        return cls(None, InputSpace.from_record(record["inputs"]), space, record["curves"])

    def _lacks(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"This calibration calls the simulator itself. It has no runs and no emulator, so it cannot {what}. "
            "For those, make an Ensemble with run_ensemble."
        )


def all_offset(offset: np.ndarray, n_experiments: int | None = None) -> Gaussian:
    """Return a Gaussian with no latents. An ``offset`` at the observed entries needs the count of experiments."""
    sets = len(offset), n_experiments or offset.shape[1]
    return Gaussian(np.empty((0, *sets)), np.empty((0, *sets, sets[1])), offset=offset)


def typed_values(inputs: InputSpace, unit: np.ndarray) -> np.ndarray:
    """Return points (..., inputs) in the user's units, so rounded that 3 or 0.1 is again what was typed."""
    values = inputs.unit_to_values(unit)
    sizes = np.where(inputs.log, 10 * values, np.maximum(np.abs(inputs.lower), np.abs(inputs.upper)))
    factors = 10.0 ** (_DIGITS - np.ceil(np.log10(sizes)))
    rounded = np.where(factors < 1, values, np.rint(values * factors) / factors)
    is_inside = (inputs.lower <= values) & (values <= inputs.upper)
    return np.where(is_inside, rounded.clip(inputs.lower, inputs.upper), rounded).reshape(unit.shape)
