"""The density of whitened outputs w given inputs u, one output after another:

    r = w - mean(u),    e_j = (r_j + Σ_{i<j} A_ji(u) r_i) / scale_j(u),    e_j ~ Σ_m weight_jm f(centre_jm, width_jm)

The first network gives the mean, A and the scales: a normal whose whole Cholesky factor varies with u. It also gives
the chance of success. The second gives each mixture from u and the earlier e, and so whatever is not normal. It is
masked as in MADE (Germain, Gregor, Murray and Larochelle, 2015). f is a normal density for a continuous output, and
a logistic's mass in the output's cell for one with ties (Salimans, Karpathy, Chen and Kingma, 2017).

Arrays are (member, feature, run).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from pymc_calib.learning import layers, one_point
from pymc_calib.learning.layers import Weights

N_PARTS = 4  # Of each mixture: enough for two heaps that are both skewed.
_N_UNITS = 48  # Wider layers were no more accurate in the same time.
_N_LAYERS = 3  # As one_point.py takes for granted.
_LARGEST_INPUT = 6.0  # An outlier in one output must not throw off the predictions of the later ones.
_LARGEST_LOG = 9.0  # Of a scale or a width, so that single precision holds their squares.
_LOGISTIC_SCALE = 0.55  # Gives a logistic the variance of a standard normal.
_LIMITS = _LARGEST_INPUT, _LARGEST_LOG, _LOGISTIC_SCALE


class Rows(NamedTuple):
    """Runs as the networks see them. An output with ties lies between ``below`` and ``above`` its value."""

    inputs: np.ndarray
    values: np.ndarray
    below: np.ndarray
    above: np.ndarray
    succeeded: np.ndarray


class Network:
    """The layout of the two networks. The outputs flagged in ``tied`` have cells."""

    def __init__(self, n_inputs: int, tied: np.ndarray, can_fail: bool) -> None:
        self.n_inputs, self.n_outputs, self.can_fail = n_inputs, len(tied), can_fail
        self.tied, self.smooth = (_as_index(flags) for flags in (tied, ~tied))
        self.has_cells, self.has_smooth = bool(tied.any()), not tied.all()
        self.later, self.earlier = np.tril_indices(self.n_outputs, -1)
        # Many slopes act on one output, so each is damped. These matrices sum over pairs.
        self.to_later, self.to_earlier = (
            (np.eye(self.n_outputs)[:, own] / math.sqrt(self.n_outputs)).astype(np.float32)
            for own in (self.later, self.earlier)
        )

    def initial_weights(self, n_members: int, rng: np.random.Generator) -> Weights:
        """Return weights that give nearly a standard normal."""
        count, hidden = self.n_outputs, [_N_UNITS] * (_N_LAYERS - 1)
        first = layers.initial_weights(
            n_members, [self.n_inputs, *hidden, 2 * count + len(self.later) + 1], rng
        )
        second = layers.initial_weights(n_members, [self.n_inputs + count, *hidden, 3 * N_PARTS * count], rng)
        # Parts that started alike would stay alike.
        centres = np.tile(np.linspace(-0.5, 0.5, N_PARTS)[:, None], count)
        centres[:, self.tied] *= 2
        log_widths = np.broadcast_to(np.log(1 - centres.var(axis=0)) / 2, centres.shape)
        second[-1][:, :, -1] = np.concatenate([0 * centres, centres, log_widths], axis=None)
        return [layer * mask for layer, mask in zip(first + second, self.masks(), strict=True)]

    def masks(self) -> list[np.ndarray]:
        """Return 1 where a weight may be used. A feature of degree d depends on the first d outputs alone."""
        count = self.n_outputs
        inputs = np.concatenate([np.zeros(self.n_inputs), np.arange(1, count + 1)])
        units = np.sort((count - 1 - np.arange(_N_UNITS)) % count)
        made = [*[units] * (_N_LAYERS - 1), np.tile(np.arange(count), 3 * N_PARTS)]
        given = [inputs, *[units] * (_N_LAYERS - 2), np.append(units, inputs)]
        masks = [after[:, None] >= np.append(before, 0) for before, after in zip(given, made, strict=True)]
        return [np.ones((), np.float32)] * _N_LAYERS + [mask.astype(np.float32) for mask in masks]

    def at_one_point(
        self, weights: Weights, inputs: np.ndarray, rows: np.ndarray, *, with_grad: bool
    ) -> np.ndarray:
        first, second = tuple(weights[:_N_LAYERS]), tuple(weights[_N_LAYERS:])
        return one_point.by_member(first, second, inputs, rows, self.can_fail, _LIMITS, with_grad)

    def success(self, weights: Weights, inputs: np.ndarray) -> np.ndarray:
        logits = layers.forward(weights[:_N_LAYERS], inputs)[0][:, -1]
        return expit(logits) if self.can_fail else np.ones_like(logits)


class Pass:
    """One evaluation: the ``log_density`` by (member, run), and all that its gradient needs."""

    def __init__(self, network: Network, weights: Weights, rows: Rows) -> None:
        self.network, self.weights, self.rows = network, weights, rows
        self._standardise()
        self._mix()
        self.log_given_success = self.log_density = self.log_outputs.sum(axis=1)
        if network.can_fail:
            signed = np.where(rows.succeeded[:, 0], -self.logit, self.logit)
            self.log_density = self.log_given_success * rows.succeeded[:, 0] - _softplus(signed)[0]

    def _standardise(self) -> None:
        network, count = self.network, self.network.n_outputs
        made, self.first = layers.forward(self.weights[:_N_LAYERS], self.rows.inputs)
        self.slopes, self.logit = made[:, 2 * count : -1], made[:, -1]
        self.residuals = self.rows.values - made[:, :count]
        self.of_earlier = _clipped(self.residuals, _LARGEST_INPUT).take(network.earlier, axis=1)
        self.log_scales = _clipped(made[:, count : 2 * count], _LARGEST_LOG)
        self.precisions = np.exp(-self.log_scales)
        self.errors = (self.residuals + network.to_later @ (self.slopes * self.of_earlier)) * self.precisions

    def _mix(self) -> None:
        network, (n_members, count, n_runs) = self.network, self.errors.shape
        inputs = np.empty((n_members, network.n_inputs + count, n_runs), self.errors.dtype)
        inputs[:, :-count], inputs[:, -count:] = self.rows.inputs, _clipped(self.errors, _LARGEST_INPUT)
        made, self.second = layers.forward(self.weights[_N_LAYERS:], inputs)
        logits, centres, log_widths = made.reshape(n_members, 3, N_PARTS, count, n_runs).swapaxes(0, 1)
        logits, log_widths = _clipped(logits, 2 * _LARGEST_LOG), _clipped(log_widths, _LARGEST_LOG)
        self.shares = np.exp(logits)
        total = self.shares.sum(axis=1)
        self.shares /= total[:, None]
        self.sharpness = np.exp(-log_widths)
        self.z = z = (self.errors[:, None] - centres) * self.sharpness
        # Each part's log density, and minus its derivatives by z and by the logarithm of z's unit.
        log_parts, self.pull, self.stretch = np.empty((3, *z.shape), z.dtype)
        if network.has_smooth:
            own = np.s_[:, :, network.smooth]
            squares = np.square(z[own])
            constant = self.log_scales[:, None, network.smooth] + math.log(2 * math.pi) / 2
            log_parts[own] = -0.5 * squares - log_widths[own] - constant
            self.pull[own], self.stretch[own] = z[own], -1
        if network.has_cells:
            own = np.s_[:, :, network.tied]
            log_parts[own], self.pull[own], self.stretch[own] = _in_cells(*self._cells())
        log_parts += logits
        top = log_parts.max(axis=1)
        log_parts -= top[:, None]
        self.blame = np.exp(log_parts.clip(-30, 0, out=log_parts), out=log_parts)  # Subnormals are slow.
        summed = self.blame.sum(axis=1)
        self.blame /= summed[:, None]
        self.log_outputs = top + np.log(summed / total)

    def _cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tied outputs, and their cells' reach below and above, in units of each part's scale."""
        tied = self.network.tied
        unit = self.sharpness[:, :, tied] * (self.precisions[:, None, tied] / _LOGISTIC_SCALE)
        return (
            self.z[:, :, tied] / _LOGISTIC_SCALE,
            self.rows.below[:, None] * unit,
            self.rows.above[:, None] * unit,
        )

    def ranks(self, uniforms: np.ndarray) -> np.ndarray:
        """Return each output's distribution function, given the earlier ones; within a cell, at random."""
        parts, tied = ndtr(self.z), self.network.tied
        if self.network.has_cells:
            z, below, above = self._cells()
            lower, upper = expit(z - below), expit(z + above)
            parts[:, :, tied] = lower + uniforms[:, None, tied] * (upper - lower)
        return (self.shares * parts).sum(axis=1)

    def drawn(self, output: int, rng: np.random.Generator) -> np.ndarray:
        """Return a draw of one output given the earlier ones, by (member, run)."""
        shares, z, sharpness = (own[:, :, output] for own in (self.shares, self.z, self.sharpness))
        size = len(z), 1, z.shape[-1]
        part = (shares.cumsum(axis=1)[:, :-1] < rng.random(size)).sum(axis=1, keepdims=True)
        is_tied = output in np.arange(self.network.n_outputs)[self.network.tied]
        noise = rng.logistic(0, _LOGISTIC_SCALE, size) if is_tied else rng.standard_normal(size)
        change = np.take_along_axis((noise - z) / sharpness, part, axis=1)[:, 0]
        return self.rows.values[:, output] + change / self.precisions[:, output]

    def gradients(self, importance: np.ndarray) -> list[np.ndarray]:
        """Differentiate the sum of ``importance * log_density`` by each layer's sums."""
        network, count = self.network, self.network.n_outputs
        weight = (importance[:, None] * self.rows.succeeded)[:, None]
        blame = self.blame * weight
        grad = np.empty((len(blame), 3, *blame.shape[1:]), blame.dtype)
        np.subtract(blame, self.shares * weight, out=grad[:, 0])
        pull, stretch = blame * self.pull, blame * self.stretch
        np.multiply(pull, self.sharpness, out=grad[:, 1])
        np.add(pull * self.z, stretch, out=grad[:, 2])
        grad_given, of_second = layers.backward(
            self.weights[_N_LAYERS:], self.second, grad.reshape(len(grad), -1, grad.shape[-1])
        )
        grad_errors = grad_given[:, -count:] * (np.abs(self.errors) < _LARGEST_INPUT) - grad[:, 1].sum(axis=1)
        grad_sums = grad_errors * self.precisions
        grad_pairs = network.to_later.T @ grad_sums
        through_pairs = (network.to_earlier * math.sqrt(count)) @ (grad_pairs * self.slopes)
        grad_values = grad_sums + through_pairs * (np.abs(self.residuals) < _LARGEST_INPUT)
        grad_scales = (stretch.sum(axis=1) - grad_errors * self.errors) * (
            np.abs(self.log_scales) < _LARGEST_LOG
        )
        grad_logit = (self.rows.succeeded[:, 0] - expit(self.logit)) * importance * network.can_fail
        made = [-grad_values, grad_scales, grad_pairs * self.of_earlier, grad_logit[:, None]]
        _, of_first = layers.backward(self.weights[:_N_LAYERS], self.first, np.concatenate(made, axis=1))
        return of_first + of_second

    @property
    def given(self) -> list[np.ndarray]:
        """What each layer was given."""
        return self.first.given + self.second.given


def _in_cells(
    z: np.ndarray, below: np.ndarray, above: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log mass of a standard logistic in (z - below, z + above), with its ``pull`` and ``stretch``.

    The mass in (a, b) is σ(-a) σ(b) (1 - exp(a - b)), which loses no digits in a narrow cell or a tail.
    """
    (past_lower, by_lower), (short_of_upper, by_upper) = _softplus(z - below), _softplus(-z - above)
    width = (below + above).clip(0, 30)
    inside = -np.expm1(-width)
    stretch = -below * by_lower - above * by_upper - width * (1 - inside) / inside
    return np.log(inside) - past_lower - short_of_upper, (by_lower - by_upper) / _LOGISTIC_SCALE, stretch


def _softplus(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return log(1 + exp(values)) and its slope, which is exactly 0 at the end of an endless cell."""
    inside = values.clip(-30, 30)
    odds = np.exp(inside) * (values > -30)
    total = odds + 1
    return np.log(total) + (values - inside) * (values > 0), odds / total


def _clipped(values: np.ndarray, limit: float) -> np.ndarray:
    return values.clip(-limit, limit)


def _as_index(flags: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, since it copies nothing."""
    found = np.flatnonzero(flags)
    return slice(found[0], found[-1] + 1) if len(found) and np.ptp(found) < len(found) else found
