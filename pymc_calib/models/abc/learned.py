"""A learnt likelihood as a term of a model: an observed variable whose log density is one differentiable Op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.random.op import RandomVariable

from pymc_calib.learning.density import LearnedCurve, LearnedDensity
from pymc_calib.models.abc.likelihoods import Theta, flattened, parts_of
from pymc_calib.models.abc.record import attach_term, input_sources
from pymc_calib.models.abc.term import Summary, draw_seeds, summarise
from pymc_calib.models.likelihood import ValueAndJacobianOp, digest
from pymc_calib.simulators.pymc_private import printed_as, register_logp
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.records import Record


@dataclass(frozen=True, eq=False)
class LearnedTerm:
    """A density of the statistics of data shaped ``shape``.

    ``population`` may hold draws of the posterior that learning ended with, by value variable, and their
    ``log_posterior``. They spare a sampler its search for the modes.
    """

    stored_name = "LearnedTerm"
    name: str
    density: LearnedDensity
    shape: tuple[int, ...]
    summary: Summary | None
    simulator: Simulator | None
    population: dict[str, np.ndarray]
    log_posterior: np.ndarray | None
    _curves: dict[bytes, LearnedCurve] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of inputs."""
        return len(self.density.input_scale.centre)

    def curve(self, data: np.ndarray) -> LearnedCurve:
        """Return the log likelihood of these data, which ``pm.observe`` may have put in place of the first."""
        data = np.array(data, float).reshape(self.shape)
        if (curve := self._curves.get(key := data.tobytes())) is None:
            self._curves.clear()
            curve = self._curves[key] = self.density.given(summarise(data, self.summary))
        return curve

    def draw(self, thetas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Run the simulator at each row. Without one, draw from the density, with NaN for what it does not model."""
        if self.simulator is not None:
            return self.simulator.run(thetas, draw_seeds(rng, len(thetas)))
        drawn = np.full((len(thetas), math.prod(self.shape)), np.nan)
        if self.density.columns is not None:
            drawn[:, self.density.columns] = self.density.draw(thetas, rng)
        return drawn


@printed_as("Learned")
class LearnedData(RandomVariable):
    """The simulator's raw output."""

    stored_name = "LearnedData"
    __props__ = (*RandomVariable.__props__, "term")

    def __init__(self, term: LearnedTerm, **props: object) -> None:
        self.term = term
        signature = f"(d)->({','.join(map(str, term.shape))})"
        super().__init__(**{"name": "learned", "signature": signature, "dtype": "float64", **props})

    def __str__(self) -> str:
        return f"Learned{{{self.term.name}}}"

    def fingerprint(self) -> dict[str, str]:
        label = f"what {self.term.name!r} has learnt (give LearnedLikelihood a random_seed or a checkpoint of its own)"
        return {label: digest(self.term.density.to_record())}

    def rng_fn(self, rng: np.random.Generator, theta: np.ndarray, size: tuple[int, ...] | None) -> np.ndarray:
        batch = theta.shape[:-1] if size is None else size
        thetas = np.broadcast_to(theta, (*batch, theta.shape[-1])).reshape(-1, theta.shape[-1])
        return self.term.draw(thetas, rng).reshape((*batch, *self.term.shape))


class LearnedOp(ValueAndJacobianOp):
    """Takes the inputs and then the data, raveled and joined. It has no gradient in the data."""

    stored_name = "LearnedOp"

    def __init__(self, term: LearnedTerm) -> None:
        super().__init__(1, term.size + math.prod(term.shape))
        self.term = term

    def compute(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, jacobian = self.term.size, np.zeros((1, len(vector)))
        value, jacobian[0, :size] = self.term.curve(vector[size:]).at(vector[:size])
        return np.array([value]), jacobian


@register_logp(LearnedData)
def _logp(
    op: LearnedData, values: Sequence[pt.TensorVariable], *inputs: pt.TensorVariable, **_: object
) -> pt.TensorVariable:
    return LearnedOp(op.term)(pt.concatenate([inputs[-1], values[0].ravel()]))[0][0]


def learned_term(
    name: str,
    density: LearnedDensity,
    theta: Theta,
    data: np.ndarray,
    *,
    summary: Summary | None = None,
    simulator: Simulator | None = None,
    dims: str | Sequence[str] | None = None,
    population: dict[str, np.ndarray] | None = None,
    log_posterior: np.ndarray | None = None,
    known: Record | None = None,
) -> pt.TensorVariable:
    """Add ``data`` to the enclosing model, as an observed variable whose statistics have a learnt density.

    ``known`` goes into its record, in place of what would be read from the arguments.
    """
    term = LearnedTerm(name, density, data.shape, summary, simulator, population or {}, log_posterior)
    inputs = flattened(theta)
    _, rv = LearnedData(term)(inputs, rng=pt.random.shared_rng(seed=None), return_next_rng=True)
    rv = pm.modelcontext(None).register_rv(rv, name, observed=data, dims=dims)
    own = {"density": density.to_record(), "inputs": input_sources(name, parts_of(theta), inputs)}
    attach_term(name, "learned", data, summary, dims, own | (known or {}))
    return rv


def learned_terms(model: pm.Model) -> list[pt.TensorVariable]:
    """Return the model's variables that have a learnt likelihood."""
    return [rv for rv in model.observed_RVs if isinstance(rv.owner.op, LearnedData)]
