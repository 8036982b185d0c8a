"""Least-squares fits of several outputs at once, on the monomials of ``u`` up to degree one or two."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

# Beyond this, a quadratic's fit takes more than 15,000 simulations.
MOST_QUADRATIC_INPUTS = 60
_ROWS_PER_BLOCK = 1000
_RIDGE = 1e-3


@dataclass(frozen=True)
class Polynomial:
    """``constant + slopes @ u + u @ curvature @ u / 2``, with the outputs along each array's first axis.

    A linear one has an empty ``curvature``.
    """

    constant: np.ndarray
    slopes: np.ndarray
    curvature: np.ndarray

    @classmethod
    def from_coefficients(cls, coefficients: np.ndarray, n_inputs: int) -> "Polynomial":
        constant, slopes, products = np.split(coefficients.T, [1, 1 + n_inputs], axis=1)
        curvature = np.empty(0)
        if products.size:
            upper = np.zeros((len(products), n_inputs, n_inputs))
            upper[:, *np.triu_indices(n_inputs)] = products
            curvature = upper + upper.transpose(0, 2, 1)
        return cls(constant[:, 0].copy(), slopes.copy(), curvature)

    def __call__(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and their Jacobian."""
        if not self.curvature.size:
            return self.constant + self.slopes @ u, self.slopes
        bend = self.curvature @ u
        return self.constant + (self.slopes + bend / 2) @ u, self.slopes + bend


def n_monomials(n_inputs: int) -> int:
    return (n_inputs + 1) * (n_inputs + 2) // 2


def regress(u: np.ndarray, outputs: np.ndarray, *, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, shaped (monomial, output), and the residuals.

    The monomials are built a block of rows at a time, which bounds the memory. A slight ridge covers inputs
    that take few values.
    """
    mean = outputs.mean(axis=0)
    blocks = [slice(start, start + _ROWS_PER_BLOCK) for start in range(0, len(u), _ROWS_PER_BLOCK)]
    gram = _RIDGE * np.eye(_monomials(u[:1], degree).size)
    moments = np.zeros((len(gram), outputs.shape[1]))
    for rows in blocks:
        monomials = _monomials(u[rows], degree)
        gram += monomials.T @ monomials
        moments += monomials.T @ (outputs[rows] - mean)
    gram[np.diag_indices_from(gram)] *= 1 + 1e-10
    coefficients = cho_solve(cho_factor(gram, overwrite_a=True), moments)
    coefficients[0] += mean
    return coefficients, outputs - np.vstack([_monomials(u[rows], degree) @ coefficients for rows in blocks])


def fit_log_density(u: np.ndarray, values: np.ndarray) -> Polynomial:
    """Fit a quadratic to the higher values, since the lowest may be astronomically low."""
    high = values >= np.quantile(values, 0.3)
    degree = 2 if u.shape[1] <= MOST_QUADRATIC_INPUTS else 1
    return Polynomial.from_coefficients(regress(u[high], values[high, None], degree=degree)[0], u.shape[1])


def _monomials(u: np.ndarray, degree: int) -> np.ndarray:
    columns = [np.ones((len(u), 1)), u]
    if degree == 2:
        first, second = np.triu_indices(u.shape[1])
        columns.append(u[:, first] * u[:, second])
    return np.hstack(columns)
