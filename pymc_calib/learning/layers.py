"""A small neural network with its gradient. Arrays are (member, feature, run), for several networks at once."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

type Weights = list[np.ndarray]


class Trace(NamedTuple):
    """What each layer was given, and the slopes of the hidden units."""

    given: list[np.ndarray]
    slopes: list[np.ndarray]


def initial_weights(n_members: int, sizes: list[int], rng: np.random.Generator) -> Weights:
    """Return layers between features of these ``sizes``. The last is zero, and also sees the inputs directly.

    A layer's last column is its bias.
    """
    hidden = [
        rng.normal(0, 0.7 / np.sqrt(before + 1), (n_members, after, before + 1))
        for before, after in pairwise(sizes[:-1])
    ]
    last = np.zeros((n_members, sizes[-1], sizes[-2] + sizes[0] + 1))
    return [layer.astype(np.float32) for layer in (*hidden, last)]


def forward(weights: Weights, inputs: np.ndarray) -> tuple[np.ndarray, Trace]:
    """The activation is z (1 + tanh z), a scaled SiLU: smooth, for the samplers, and linear far out."""
    n_members, n_inputs, n_runs = len(weights[0]), *inputs.shape[1:]
    trace = Trace([np.empty((n_members, layer.shape[2], n_runs), inputs.dtype) for layer in weights], [])
    trace.given[0][:, :-1] = trace.given[-1][:, -1 - n_inputs : -1] = inputs
    for given in trace.given:
        given[:, -1] = 1
    for layer, given, following in zip(weights[:-1], trace.given, trace.given[1:], strict=False):
        summed = layer @ given
        gate = np.tanh(summed)
        gate += 1
        units = np.multiply(summed, gate, out=following[:, : layer.shape[1]])
        slope = np.subtract(2, gate, out=summed)
        slope *= units
        slope += gate
        trace.slopes.append(slope)
    return weights[-1] @ trace.given[-1], trace


def backward(weights: Weights, trace: Trace, grad: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """From the gradient by the outputs, return that by the inputs, and those by each layer's sums."""
    n_units = weights[-2].shape[1]
    grad_sums, grad_given = [grad], weights[-1].mT @ grad
    direct = grad_given[:, n_units:-1]
    for layer, slope in zip(weights[-2::-1], trace.slopes[::-1], strict=True):
        grad_sums.insert(0, grad_given[:, : layer.shape[1]] * slope)
        grad_given = layer.mT @ grad_sums[0]
    return grad_given[:, :-1] + direct, grad_sums
