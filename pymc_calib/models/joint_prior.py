"""Variables that follow a joint density: each is a normal mixture in its score, given those before it.

So each parameter is a free variable under its own name, and PyMC's forward draws have the right dependence.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pymc.distributions.transforms import Interval
from scipy.special import logit

from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.joint_density import EDGE
from pymc_calib.gp.conditioned import LOG_ROOT_TWO_PI
from pymc_calib.models.distributions import FromQuantile, Tensor
from pymc_calib.simulators.pymc_private import printed_as

_EXTENT = (0.002, 0.998)  # The quantiles between which a sampler is told to search.


class _Scoring(NamedTuple):
    """The map from a value to its score. Its place is the value, or its logarithm, less ``origin`` over ``width``."""

    origin: Tensor
    width: Tensor
    is_log: Tensor
    is_warped: Tensor

    def score(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score, and the logarithm of its slope."""
        logarithm = pt.log(pt.switch(self.is_log, value, 1.0))
        place = (pt.switch(self.is_log, logarithm, value) - self.origin) / self.width
        warped = _normal_quantile(place)
        stretch = pt.switch(self.is_warped, warped**2 / 2 + LOG_ROOT_TWO_PI, 0.0)
        return pt.switch(self.is_warped, warped, place), stretch - logarithm - pt.log(self.width)

    def value(self, score: Tensor) -> Tensor:
        straight = self.origin + self.width * pt.switch(
            self.is_warped, pt.erfc(-score / np.sqrt(2)) / 2, score
        )
        return pt.switch(self.is_log, pt.exp(straight * self.is_log), straight)


def _normal_quantile(share: Tensor) -> Tensor:
    return np.sqrt(2) * pt.erfinv(2 * pt.clip(share, np.float64(EDGE), np.float64(1 - EDGE)) - 1)


@printed_as("EarlierPosterior")
class _ScoreMixtureRV(FromQuantile):
    stored_name = "_ScoreMixtureRV"
    name = "score_mixture"
    extended_signature = "[rng],[size],(k),(k),(k),(),(),(),()->[rng],()"

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        # The probability picks a component, and what is left of it is uniform again.
        log_weights, means, sds, *scoring = parameters
        weights, probability = pt.exp(log_weights), probability[..., None]
        left = probability - (pt.cumsum(weights, axis=-1) - weights)
        is_picked = (left >= 0) & (left < weights)
        scores = means + sds * _normal_quantile(left / pt.maximum(weights, 1e-300))
        return _Scoring(*scoring).value((is_picked * scores).sum(axis=-1))


class _ScoreMixture(Continuous):
    """Its transform keeps it in bounds."""

    rv_type = _ScoreMixtureRV
    rv_op = _ScoreMixtureRV.rv_op

    @classmethod
    def dist(cls, *parameters: Tensor, **options: Tensor) -> Tensor:
        return super().dist([pt.as_tensor(own) for own in parameters], **options)

    def support_point(
        rv: Tensor, size: Tensor, log_weights: Tensor, means: Tensor, sds: Tensor, *scoring: Tensor
    ) -> Tensor:
        own = _Scoring(*scoring)
        start = means[pt.argmax(log_weights)]
        return own.value(pt.switch(own.is_warped, pt.clip(start, -5, 5), pt.clip(start, 1e-9, 1 - 1e-9)))

    def logp(value: Tensor, log_weights: Tensor, means: Tensor, sds: Tensor, *scoring: Tensor) -> Tensor:
        score, log_slope = _Scoring(*scoring).score(value)
        parts = log_weights - pt.log(sds) - pt.sqr((score[..., None] - means) / sds) / 2
        return _log_sum(parts) - LOG_ROOT_TWO_PI + log_slope


def _log_sum(parts: Tensor) -> Tensor:
    """PyTensor's own is stable only once it has been rewritten, which a graph that is interpreted has not."""
    top = parts.max(axis=-1, keepdims=True)
    return top[..., 0] + pt.log(pt.exp(parts - top).sum(axis=-1))


def add_jointly(prior: InputPrior, labels: Mapping[str, str]) -> dict[str, Tensor]:
    """Add a variable for each input of the prior's joint density, under its label."""
    if (joint := prior.joint) is None:
        return {}
    inputs, mixture, variables = prior.inputs, joint.mixture, {}
    sds = mixture.roots.diagonal(axis1=1, axis2=2)
    # Each component's weight given the inputs so far, and those inputs in its own units.
    log_weights, whitened = pt.as_tensor(np.log(mixture.weights)), list[Tensor]()
    for at, name in enumerate(joint.names):
        is_log, (lower, upper) = (
            inputs.log[inputs.find(name)],
            inputs.unit_to_values(joint.ends[:, at], [name])[:, 0],
        )
        first, last = np.log([lower, upper]) if is_log else (lower, upper)
        scoring = _Scoring(first, last - first, is_log, joint.is_warped[at])
        # An input that is not warped has its point in the unit cube as its score, and here its place between its ends.
        shift, factor = (0.0, 1.0) if joint.is_warped[at] else (joint.ends[0, at], np.ptp(joint.ends[:, at]))
        means = sum(
            (mixture.roots[:, at, before] * own for before, own in enumerate(whitened)), mixture.means[:, at]
        )
        parameters = (
            log_weights - _log_sum(log_weights),
            (means - shift) / factor,
            sds[:, at] / factor,
            *scoring,
        )
        if name in inputs.categories or name in prior.whole:
            variables[name] = _whole(labels[name], prior.draws[name], name in inputs.categories, parameters)
        else:
            variables[name] = _ScoreMixture(
                labels[name], *parameters, default_transform=Interval(lower, upper)
            )
            extent = logit((np.quantile(prior.draws[name], _EXTENT) - lower) / (upper - lower))
            pm.modelcontext(None).rvs_to_values[variables[name]].tag.extent = extent.clip(-30, 30)
        whitened.append((shift + factor * scoring.score(variables[name])[0] - means) / sds[:, at])
        log_weights = log_weights - np.log(sds[:, at]) - pt.sqr(whitened[-1]) / 2
    return variables


def _whole(label: str, draws: np.ndarray, is_category: bool, parameters: tuple[Tensor, ...]) -> Tensor:
    """Add a whole number, whose chances are as the density at each of its values."""
    first = 0 if is_category else int(draws.min())
    log_odds = _ScoreMixture.logp(
        pt.constant(np.arange(first, draws.max() + 1)), *map(pt.as_tensor, parameters)
    )
    chances = pt.exp(log_odds - _log_sum(log_odds))
    if not first:
        return pm.Categorical(label, chances)
    return pm.Deterministic(label, first + pm.Categorical(f"calib_{label}_above_least", chances))
