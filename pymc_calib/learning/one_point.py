"""The density of ``network.py`` and its gradient at one point, where NumPy's overhead is ten times the work."""

import math

import numpy as np

from pymc_calib.gp.compiling import compiled_sums


@compiled_sums
def _apply(layer: np.ndarray, given: np.ndarray) -> np.ndarray:
    summed = np.empty(len(layer))
    for row in range(len(layer)):
        total = 0.0
        for column in range(len(given)):
            total += layer[row, column] * given[column]
        summed[row] = total
    return summed


@compiled_sums
def _pull_back(layer: np.ndarray, grad: np.ndarray) -> np.ndarray:
    pulled = np.zeros(layer.shape[1])
    for row in range(len(layer)):
        factor = grad[row]
        for column in range(len(pulled)):
            pulled[column] += layer[row, column] * factor
    return pulled


@compiled_sums
def _activate(summed: np.ndarray, size: int) -> np.ndarray:
    """Return the next layer's ``size`` inputs, the units first and then ones. Turn ``summed`` into the slopes."""
    given = np.ones(size)
    for unit in range(len(summed)):
        gate = 2 / (1 + math.exp(min(-2 * summed[unit], 700.0)))
        given[unit] = summed[unit] * gate
        summed[unit] = gate + given[unit] * (2 - gate)
    return given


@compiled_sums
def _forward(weights: tuple, member: int, given: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a network's outputs, and the slopes of its two hidden layers. ``given`` ends in a 1."""
    first = _apply(weights[0][member], given)
    second = _apply(weights[1][member], _activate(first, len(first) + 1))
    last = _activate(second, len(second) + len(given))
    for at in range(len(given)):
        last[len(second) + at] = given[at]
    return _apply(weights[2][member], last), first, second


@compiled_sums
def _backward(
    weights: tuple, member: int, first: np.ndarray, second: np.ndarray, grad: np.ndarray
) -> np.ndarray:
    last = _pull_back(weights[2][member], grad)
    for unit in range(len(second)):
        last[unit] *= second[unit]
    middle = _pull_back(weights[1][member], last)
    for unit in range(len(first)):
        middle[unit] *= first[unit]
    pulled = _pull_back(weights[0][member], middle)
    for at in range(len(pulled)):
        pulled[at] += last[len(second) + at]
    return pulled


@compiled_sums
def _softplus(value: float) -> tuple[float, float]:
    odds = math.exp(-abs(value))
    return max(value, 0.0) + math.log1p(odds), (1.0 if value > 0 else odds) / (1 + odds)


@compiled_sums
def _clipped(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@compiled_sums
def _mixture(
    made: np.ndarray,
    error: float,
    log_scale: float,
    below: float,
    above: float,
    limits: tuple,
    grad: np.ndarray,
) -> tuple[float, float, float]:
    """Return one output's log density, with its derivatives by its error and, for a fixed error, its log scale.

    ``made`` holds the parts' logits, centres and log widths. The derivatives by those are written to ``grad``.
    """
    _, largest_log, logistic_scale = limits
    count, top = len(made) // 3, -math.inf
    parts = np.empty((3, count))
    for part in range(count):
        log_width = _clipped(made[2 * count + part], largest_log)
        sharpness = math.exp(-log_width)
        z = (error - made[count + part]) * sharpness
        if below == 0:
            log_part, pull, stretch = -(z * z + math.log(2 * math.pi)) / 2 - log_width - log_scale, z, -1.0
        else:
            unit = sharpness * math.exp(-log_scale) / logistic_scale
            past_lower, by_lower = _softplus(z / logistic_scale - below * unit)
            short_of_upper, by_upper = _softplus(-z / logistic_scale - above * unit)
            width = min((below + above) * unit, 30.0)
            inside = -math.expm1(-width)
            log_part, pull = (
                math.log(inside) - past_lower - short_of_upper,
                (by_lower - by_upper) / logistic_scale,
            )
            stretch = -(below * by_lower + above * by_upper) * unit - width * (1 - inside) / inside
        logit = _clipped(made[part], 2 * largest_log)
        parts[0, part], parts[1, part], parts[2, part] = log_part + logit, math.exp(logit), stretch
        grad[count + part] = pull * sharpness
        grad[2 * count + part] = pull * z + stretch if abs(log_width) < largest_log else 0.0
        top = max(top, log_part + logit)
    summed = total = by_error = by_scale = 0.0
    for part in range(count):
        parts[0, part] = math.exp(parts[0, part] - top)
        summed, total = summed + parts[0, part], total + parts[1, part]
    for part in range(count):
        blame = parts[0, part] / summed
        grad[part] = blame - parts[1, part] / total if abs(made[part]) < 2 * largest_log else 0.0
        grad[count + part] *= blame
        grad[2 * count + part] *= blame
        by_error, by_scale = by_error - grad[count + part], by_scale + blame * parts[2, part]
    return top + math.log(summed / total), by_error, by_scale


@compiled_sums
def by_member(
    first: tuple,
    second: tuple,
    inputs: np.ndarray,
    rows: np.ndarray,
    can_fail: bool,
    limits: tuple,
    with_grad: bool,
) -> np.ndarray:
    """Return a row for each member: the log density, and its gradient by the inputs and by the whitened values.

    Last comes the gradient by the logarithm of each value's unit, which acts on its Jacobian or its cell.
    ``rows`` are the values, and their cells' reach below and above: 0 for an output with no ties.
    """
    (largest_input, largest_log, _), n_inputs, count = limits, len(inputs), rows.shape[1]
    result, damping = np.zeros((len(first[0]), 1 + n_inputs + 2 * count)), 1 / math.sqrt(count)
    given, both = np.ones(n_inputs + 1), np.ones(n_inputs + count + 1)
    for at in range(n_inputs):
        given[at] = both[at] = inputs[at]
    residuals, errors, by_errors = np.empty(count), np.empty(count), np.empty(count)
    for member in range(len(result)):
        made, slopes_1, slopes_2 = _forward(first, member, given)
        for j in range(count):
            summed = residuals[j] = rows[0, j] - made[j]
            for i in range(j):
                summed += (
                    damping * made[2 * count + j * (j - 1) // 2 + i] * _clipped(residuals[i], largest_input)
                )
            errors[j] = summed * math.exp(-_clipped(made[count + j], largest_log))
            both[n_inputs + j] = _clipped(errors[j], largest_input)
        mixtures, slopes_3, slopes_4 = _forward(second, member, both)
        grad_made, grad_mixtures = np.zeros(len(made)), np.empty(len(mixtures))
        for j in range(count):
            log_scale = _clipped(made[count + j], largest_log)
            log_output, by_errors[j], grad_made[count + j] = _mixture(
                mixtures[j::count],
                errors[j],
                log_scale,
                rows[1, j],
                rows[2, j],
                limits,
                grad_mixtures[j::count],
            )
            result[member, 0] += log_output
            result[member, 1 + n_inputs + count + j] = grad_made[count + j]
        if can_fail:
            surprise, grad_made[-1] = _softplus(-made[-1])
            result[member, 0] -= surprise
        if not with_grad:
            continue
        grad_both = _backward(second, member, slopes_3, slopes_4, grad_mixtures)
        for j in range(count):
            by_error = by_errors[j] + (grad_both[n_inputs + j] if abs(errors[j]) < largest_input else 0.0)
            is_free = abs(made[count + j]) < largest_log
            grad_made[count + j] = grad_made[count + j] - by_error * errors[j] if is_free else 0.0
            by_sum = by_error * math.exp(-_clipped(made[count + j], largest_log))
            grad_made[j] -= by_sum
            for i in range(j):
                pair = 2 * count + j * (j - 1) // 2 + i
                grad_made[pair] = damping * by_sum * _clipped(residuals[i], largest_input)
                grad_made[i] -= damping * by_sum * made[pair] if abs(residuals[i]) < largest_input else 0.0
        grad_given = _backward(first, member, slopes_1, slopes_2, grad_made)
        for at in range(n_inputs):
            result[member, 1 + at] = grad_given[at] + grad_both[at]
        for j in range(count):
            result[member, 1 + n_inputs + j] = -grad_made[j]
    return result
