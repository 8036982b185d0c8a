"""The emulator's hyperparameters at their posterior mode, given the runs alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.basic import Variable

from pymc_calib.gp.likelihood import Runs
from pymc_calib.gp.mode import block_mode, maximise
from pymc_calib.models.graphs import INTERPRETED, check_fits, is_distribution, resized, support
from pymc_calib.models.priors import CorrelationPrior, GammaPrior, Priors

EMULATOR_PRIORS = ("correlation", "weight_precision", "nugget_precision", "residual_precision")

# The search stays within these logarithms of β, and of a precision.
_BETA_RANGE, _PRECISION_RANGE = (-20.0, 7.0), (-20.0, 40.0)
_LOG_OF_ZERO = -200.0


@dataclass(frozen=True)
class _LogPrior:
    """A prior on the logarithms of an array of β or λ. The density is entry by entry."""

    density: Any
    lower: np.ndarray
    upper: np.ndarray


def emulator_shapes(runs: Runs) -> dict[str, tuple[int, ...]]:
    n_components, n_inputs = len(runs.components), runs.components[0].kernel.n_inputs
    return dict(
        zip(EMULATOR_PRIORS, [(n_components, n_inputs), (n_components,), (n_components,), ()], strict=True)
    )


def depends_on_model(prior: Any) -> bool:
    """Whether a prior is, or takes as a parameter, a variable that is sampled."""
    return isinstance(prior, Variable) and (
        not is_distribution(prior) or bool(rvs_in_graph(prior.owner.inputs))
    )


class ModeFinder:
    """Priors that depend on other variables have no mode of their own, so the defaults stand in for them."""

    def __init__(self, runs: Runs, priors: Priors) -> None:
        self._runs = runs
        self._beta, self._weight, self._nugget, residual = (
            _log_prior(
                name, getattr(Priors() if depends_on_model(getattr(priors, name)) else priors, name), shape
            )
            for name, shape in emulator_shapes(runs).items()
        )
        self._residual_variance = self._residual_mode(residual)

    def _residual_mode(self, prior: _LogPrior) -> float:
        """The blocks say next to nothing of λ_η, beside the many values that the basis leaves out."""
        runs = self._runs

        def log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
            variance = math.exp(-logs[0])
            (value, slope), (own, own_slope) = runs.residual_term(variance), prior.density(logs[0])
            return value + own, np.array([own_slope - slope * variance])

        bounds = np.array([[prior.lower], [prior.upper]])
        start = max(np.linspace(bounds[0], bounds[1], 200), key=lambda logs: log_posterior(logs)[0])
        return math.exp(
            -maximise(log_posterior, start, bounds, tolerance=1e-6, scale=runs.residual_count + 1)[1][0]
        )

    def row(self, component: int, start: np.ndarray | None = None) -> np.ndarray:
        """Return one component's hyperparameters, searching only near ``start`` if it is given."""
        parts = self._beta, self._weight, self._nugget
        lower, upper = (
            np.hstack([getattr(part, end)[component] for part in parts]) for end in ("lower", "upper")
        )
        # The row holds variances, whose logarithms are minus those of the precisions.
        sign = np.append(np.ones(len(lower) - 2), [-1.0, -1.0])

        def log_prior(logs: np.ndarray) -> tuple[float, np.ndarray]:
            pieces = logs[:-2], -logs[-2], -logs[-1]
            terms = [
                part.density(np.broadcast_to(own, part.lower.shape))
                for part, own in zip(parts, pieces, strict=True)
            ]
            values, slopes = (
                np.hstack([term[component] for term in each]) for each in zip(*terms, strict=True)
            )
            return values.sum(), sign * slopes

        bounds = np.sort([sign * lower, sign * upper], axis=0)
        runs = self._runs
        return block_mode(
            runs.components[component], log_prior, bounds, self._residual_variance, runs.n_neighbours, start
        )


def _log_prior(name: str, prior: Any, shape: tuple[int, ...]) -> _LogPrior:
    is_correlation = name == "correlation"

    def to_logs(values: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            logs = np.log(np.abs(4 * np.log(values))) if is_correlation else np.log(values)
        return np.broadcast_to(logs, shape).clip(_LOG_OF_ZERO, -_LOG_OF_ZERO)

    if isinstance(prior, np.ndarray):
        check_fits(prior.shape, shape, f"Priors({name}=...)")
        return _LogPrior(lambda logs: (0 * logs, 0 * logs), to_logs(prior), to_logs(prior))
    ends: Any = (0.0, 1.0) if is_correlation else (0.0, math.inf)
    if isinstance(prior, CorrelationPrior | GammaPrior):
        density = prior._log_density
        ends = (prior.lower, prior.upper) if isinstance(prior, GammaPrior) else ends
    else:
        density, own = _compiled_density(resized(prior, shape, f"Priors({name}=...)"), is_correlation)
        ends = np.clip(np.broadcast_arrays(*own), *ends)
    lower, upper = np.sort([to_logs(end) for end in ends], axis=0)
    lowest, highest = _BETA_RANGE if is_correlation else _PRECISION_RANGE
    margin = 1e-9  # Rounding must not carry an end out of the prior's support.
    return _LogPrior(
        density,
        np.clip(lowest, lower + margin, upper - margin),
        np.clip(highest, lower + margin, upper - margin),
    )


def _compiled_density(distribution: Any, is_correlation: bool) -> tuple[Any, tuple[Any, Any]]:
    with pm.Model(model=None) as model:
        variable = model.register_rv(distribution, "prior")
    logs = pt.tensor(dtype="float64", shape=distribution.type.shape)
    rate = pt.exp(logs) / 4
    value, jacobian = (pt.exp(-rate), logs - rate) if is_correlation else (pt.exp(logs), logs)
    density = pm.logp(variable, value) + jacobian
    function = pytensor.function([logs], [density, pt.grad(density.sum(), logs)], mode=INTERPRETED)
    return function, support(variable, model.rvs_to_transforms[variable]) or (0.0, math.inf)
