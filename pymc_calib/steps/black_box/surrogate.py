"""A polynomial that stands in for the simulators near one mode. It only guides proposals, so it may be wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.linalg import solve_triangular

from pymc_calib.steps.black_box.block import Runs
from pymc_calib.steps.memory import stored

_HIGHEST_DEGREE = 5
_MOST_TERMS, _MOST_COEFFICIENTS = 500, 300_000  # A quadratic in 30 inputs; and about 20 µs for a prediction.
_RUNS_PER_TERM = 1.3
GOOD_ERROR = 0.12  # In log density. It then costs about a tenth of the proposals.
WORST_ERROR = 3.0  # A proposal that is this far off is lost anyway.
_FADING = 10.0  # A run counts less for each such fall in log density beyond the posterior's bulk.


@dataclass(eq=False)
class Polynomial:
    """Of the inputs, or their logarithms where ``is_logged``, after they are centred and whitened."""

    is_logged: np.ndarray = stored("is_logged")
    centre: np.ndarray = stored("centre")
    whitening: np.ndarray = stored("whitening")
    degree: int = stored("degree")
    coefficients: np.ndarray = stored("coefficients")

    def __post_init__(self) -> None:
        # One layout, so that a polynomial restored from a checkpoint rounds as the original did.
        self.whitening, self.coefficients = map(np.ascontiguousarray, (self.whitening, self.coefficients))

    def terms(self, inputs: np.ndarray) -> np.ndarray:
        recipe = _recipe(self.whitening.shape[1], self.degree)
        return _terms(np.ascontiguousarray(inputs), self.is_logged, self.centre, self.whitening, recipe)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.terms(inputs) @ self.coefficients


class Fit(NamedTuple):
    """``error`` is the typical error in the log density of a run that was left out."""

    polynomial: Polynomial | None = None
    error: float = WORST_ERROR


def fit_polynomial(runs: Runs, logp_given: Callable[[np.ndarray], np.ndarray]) -> Fit:
    """Choose the degree, and whether to take logarithms, by leaving out one run at a time.

    The runs have finite densities. ``logp_given`` returns those that they would have with other outputs.
    """
    weights = 1 / (1 + np.maximum(runs.logp.max() - runs.logp - runs.rows.shape[1], 0) / _FADING) ** 2
    outputs = np.where(np.isfinite(runs.outputs), runs.outputs, 0)  # The model does not use those.
    is_positive, best = (runs.inputs > 0).all(axis=0), Fit()
    scales = [np.zeros_like(is_positive), is_positive][: 1 + is_positive.any()]
    frames = [(is_logged, *whitening_of(runs.inputs, is_logged, weights)) for is_logged in scales]
    for degree in range(1, _HIGHEST_DEGREE + 1):
        fits = []
        for frame in frames:
            n_terms = math.comb(frame[2].shape[1] + degree, degree)
            if n_terms <= min(
                _MOST_TERMS, _MOST_COEFFICIENTS / outputs.shape[1], len(runs) / _RUNS_PER_TERM - 2
            ):
                polynomial = Polynomial(*frame, degree, np.empty((0, 0)))
                left_out = _regress(polynomial, runs.inputs, outputs, weights)
                fits.append(
                    (Fit(polynomial, typical_error(logp_given(left_out) - runs.logp, weights)), frame)
                )
        if not fits:
            break
        fit, frame = min(fits, key=lambda each: each[0].error)
        best, frames = min(best, fit, key=lambda each: each.error), [frame] if degree > 1 else frames
        if best.error < GOOD_ERROR / 2:
            break
    return best


def typical_error(errors: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.average(np.fmin(np.abs(errors), WORST_ERROR), weights=weights))


def whitening_of(
    inputs: np.ndarray, is_logged: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the matrix. Inputs that are fixed, or that repeat others, add no column."""
    values, shares = np.log(inputs, out=inputs.copy(), where=is_logged), weights**2 / (weights @ weights)
    centre = shares @ values
    gaps = np.sqrt(shares)[:, None] * (values - centre)
    sds = np.where(np.ptp(values, axis=0) > 0, np.linalg.norm(gaps, axis=0), np.inf)
    _, sizes, axes = np.linalg.svd(np.nan_to_num(gaps / sds), full_matrices=False)
    kept = sizes > 1e-7
    return centre, np.ascontiguousarray(axes[kept].T / sizes[kept] / sds[:, None])


def _regress(
    polynomial: Polynomial, inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Set the coefficients, and return each run's outputs as the other runs predict them."""
    terms, mean = polynomial.terms(inputs), weights @ outputs / weights.sum()
    weighted = weights[:, None] * terms
    gram = weighted.T @ weighted
    # An input with few values makes terms repeat each other.
    root = np.linalg.cholesky(gram + np.diag(1e-10 * gram.diagonal() + 1e-12))
    basis = solve_triangular(root, weighted.T, lower=True, check_finite=False)
    projected = basis @ (weights[:, None] * (outputs - mean))
    coefficients = solve_triangular(root, projected, lower=True, trans="T", check_finite=False)
    coefficients[0] += mean
    polynomial.coefficients = np.ascontiguousarray(coefficients)
    leverages = np.minimum((basis * basis).sum(axis=0), 1 - 1e-9)
    return outputs - (outputs - terms @ coefficients) / (1 - leverages[:, None])


@cache
def _recipe(size: int, degree: int) -> np.ndarray:
    """Return, for each term after the constant, an earlier term and the variable that multiplies it."""
    terms = [own for order in range(degree + 1) for own in combinations_with_replacement(range(size), order)]
    places = {term: place for place, term in enumerate(terms)}
    return np.array([(places[term[:-1]], term[-1]) for term in terms[1:]], dtype=np.int64).reshape(-1, 2)


@njit(cache=True, nogil=True, error_model="numpy")
def _terms(
    inputs: np.ndarray, is_logged: np.ndarray, centre: np.ndarray, whitening: np.ndarray, recipe: np.ndarray
) -> np.ndarray:
    terms, whitened = np.empty((len(inputs), 1 + len(recipe))), np.empty(whitening.shape[1])
    for row in range(len(inputs)):
        for column in range(len(whitened)):
            whitened[column] = 0.0
        for entry in range(len(centre)):
            gap = (np.log(inputs[row, entry]) if is_logged[entry] else inputs[row, entry]) - centre[entry]
            for column in range(len(whitened)):
                whitened[column] += gap * whitening[entry, column]
        terms[row, 0] = 1.0
        for term in range(len(recipe)):
            terms[row, 1 + term] = terms[row, recipe[term, 0]] * whitened[recipe[term, 1]]
    return terms
