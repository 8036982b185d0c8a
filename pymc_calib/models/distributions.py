"""The distributions of our own variables.

The hyperparameters' take a ``start``, their support point: a model with ``initvals`` cannot be cloned by PyMC.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor.random.basic import uniform
from pytensor.tensor.random.utils import normalize_size_param

from pymc_calib.simulators.pymc_private import printed_as

type Tensor = Any


class FromQuantile(SymbolicRandomVariable):
    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def rv_op(cls, *parameters: Tensor, size: Any = None, rng: Any = None) -> Tensor:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        next_rng, probability = uniform(size=size, rng=rng, return_next_rng=True)
        inputs = [rng, size, *parameters]
        return cls(inputs=inputs, outputs=[next_rng, cls.quantile(probability, *parameters)])(*inputs)


def _signature(n_parameters: int) -> str:
    return f"[rng],[size],{','.join(['()'] * n_parameters)}->[rng],()"


class _OfFloats(Continuous):
    @classmethod
    def dist(cls, *parameters: Any, **options: Any) -> Tensor:
        return super().dist([pt.as_tensor(np.asarray(value, dtype=float)) for value in parameters], **options)


@printed_as("LogBeta")
class _LogBetaRV(FromQuantile):
    stored_name = "_LogBetaRV"
    name = "log_beta"
    extended_signature = _signature(7)

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        # In 1 - rho, which keeps its digits where rho rounds to 1.
        _, alpha, beta, cap, _, flat_mass, capped_mass = parameters
        beyond = pt.maximum(probability - flat_mass, 0) / (1 - flat_mass)
        curved = pt.betaincinv(beta, alpha, capped_mass + beyond * (1 - capped_mass))
        distance = pt.switch(probability < flat_mass, -pt.expm1(-cap / 4) * probability / flat_mass, curved)
        return pt.log(-4 * pt.log1p(-distance))


class LogBeta(_OfFloats):
    """log β, where ρ = exp(-β/4) has a Beta(alpha, beta) density that is held flat for β below ``cap``.

    ``flat_mass`` is the probability of that part, and ``capped_mass`` what the plain Beta gives it.
    """

    rv_type = _LogBetaRV
    rv_op = _LogBetaRV.rv_op

    def support_point(rv: Tensor, size: Tensor, start: Tensor, *others: Tensor) -> Tensor:
        return start

    def logp(value: Tensor, *parameters: Tensor) -> Tensor:
        _, alpha, beta, cap, log_constant, _, _ = parameters
        rate = pt.exp(value) / 4
        held = pt.maximum(rate, cap / 4)
        return log_constant + value - rate - (alpha - 1) * held + (beta - 1) * pt.log(-pt.expm1(-held))


@printed_as("Gamma")
class _BoundedGammaRV(FromQuantile):
    stored_name = "_BoundedGammaRV"
    name = "bounded_gamma"
    extended_signature = _signature(6)

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        _, shape, rate, _, mass_below, mass = parameters
        return pt.gammaincinv(shape, mass_below + probability * mass) / rate


class BoundedGamma(_OfFloats):
    """The part of a Gamma(shape, rate) with probability ``mass``. Its transform keeps it in bounds."""

    rv_type = _BoundedGammaRV
    rv_op = _BoundedGammaRV.rv_op

    def support_point(rv: Tensor, size: Tensor, start: Tensor, *others: Tensor) -> Tensor:
        return start

    def logp(value: Tensor, *parameters: Tensor) -> Tensor:
        _, shape, rate, log_constant, _, _ = parameters
        return log_constant + (shape - 1) * pt.log(value) - rate * value


@printed_as("LogUniform")
class _LogUniformRV(FromQuantile):
    stored_name = "_LogUniformRV"
    name = "log_uniform"
    extended_signature = _signature(2)

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        lower, upper = parameters
        return lower * (upper / lower) ** probability


class LogUniform(_OfFloats):
    """Uniform in the logarithm. Its transform keeps it in bounds."""

    rv_type = _LogUniformRV
    rv_op = _LogUniformRV.rv_op

    def support_point(rv: Tensor, size: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return pt.sqrt(lower * upper)

    def logp(value: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return -pt.log(value * pt.log(upper / lower))


@printed_as("LogNormal")
class _LogNormalRV(FromQuantile):
    stored_name = "_LogNormalRV"
    name = "log_normal"
    extended_signature = _signature(2)

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        return pt.exp(_normal_quantile(probability, *parameters))


class LogNormal(_OfFloats, PositiveContinuous):
    """It starts at its median. PyMC's starts at its mean, which is far out in the tail of a vague one."""

    rv_type = _LogNormalRV
    rv_op = _LogNormalRV.rv_op

    def support_point(rv: Tensor, size: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
        return pt.exp(centre)

    def logp(value: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
        return _normal_logp(pt.log(value), centre, spread) - pt.log(value)


@printed_as("LogitNormal")
class _LogitNormalRV(FromQuantile):
    stored_name = "_LogitNormalRV"
    name = "logit_normal"
    extended_signature = _signature(2)

    @staticmethod
    def quantile(probability: Tensor, *parameters: Tensor) -> Tensor:
        return pt.sigmoid(_normal_quantile(probability, *parameters))


class LogitNormal(_OfFloats, UnitContinuous):
    """It is sampled as its log odds. PyMC's has no transform, which leaves a sampler a spike against a wall."""

    rv_type = _LogitNormalRV
    rv_op = _LogitNormalRV.rv_op

    def support_point(rv: Tensor, size: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
        return pt.sigmoid(centre)

    def logp(value: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
        low, high = pt.log(value), pt.log1p(-value)
        return pt.switch(
            (value > 0) & (value < 1), _normal_logp(low - high, centre, spread) - low - high, -np.inf
        )


def _normal_quantile(probability: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return centre + spread * np.sqrt(2) * pt.erfinv(2 * probability - 1)


def _normal_logp(value: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return -(((value - centre) / spread) ** 2) / 2 - pt.log(spread * np.sqrt(2 * np.pi))
