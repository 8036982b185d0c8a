"""The cosmology calibration as one would write it by hand in PyMC, for NUTS."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def plain_model(problem, n_components=5):
    """GPMSA's priors, with the runs in one block for each component, and the observations given them."""
    ensemble, observations = problem.ensemble, problem.observations
    design, outputs = np.array(ensemble.unit_design), ensemble.standardised
    left, singular, _ = np.linalg.svd(outputs.T, full_matrices=False)
    basis = (left * singular / np.sqrt(len(design)))[:, :n_components]
    weights = np.linalg.lstsq(basis, outputs.T)[0]
    residual = outputs.T - basis @ weights
    grid, at = ensemble.index.coordinates[:, 0], observations.index.coordinates[:, 0]
    observed_basis = np.column_stack([np.interp(at, grid, vector) for vector in basis.T])
    values = (observations.values - np.interp(at, grid, ensemble.center)) / ensemble.scale[0]
    squared_gaps = (design[:, None] - design) ** 2
    with pm.Model() as model:
        theta = pm.Uniform("theta", 0, 1, shape=design.shape[1])
        log_beta = pm.Flat("log_beta", shape=(n_components, design.shape[1]))
        beta = pt.exp(log_beta)
        pm.Potential(
            "rho", (log_beta - beta / 4 - 0.9 * pt.log(pt.maximum(-pt.expm1(-beta / 4), 1e-3))).sum()
        )
        weight, nugget, left_out = (
            pm.Gamma(
                name, shape, rate, shape=size, default_transform=pm.distributions.transforms.Interval(*bounds)
            )
            for name, shape, rate, size, bounds in (
                ("weight", 5, 5, n_components, (0.3, None)),
                ("nugget", 3, 0.003, n_components, (60, 1e5)),
                ("left_out", 5, 0.005, (), (60, 1e5)),
            )
        )
        pm.Potential(
            "residual",
            (residual.size - weights.size) / 2 * pt.log(left_out) - left_out * (residual**2).sum() / 2,
        )
        means, variances = [], []
        for j, vector in enumerate(basis.T):
            diagonal = (1 / nugget[j] + 1 / (left_out * (vector @ vector))) * np.eye(len(design))
            factor = pt.linalg.cholesky(pt.exp(-squared_gaps @ beta[j]) / weight[j] + diagonal)
            cross = pt.exp(-((design - theta) ** 2) @ beta[j]) / weight[j]
            own, solved = (
                pt.linalg.solve_triangular(factor, side, lower=True) for side in (weights[j], cross)
            )
            pm.Potential(f"runs_{j}", -own @ own / 2 - pt.log(pt.diag(factor)).sum())
            means.append(solved @ own)
            variances.append(1 / weight[j] + 1 / nugget[j] - solved @ solved)
        noise = np.diag((observations.sd / ensemble.scale[0]) ** 2) / pm.Gamma("noise", 5, 5)
        covariance = observed_basis * pt.stack(variances) @ observed_basis.T + noise
        pm.MvNormal("y", observed_basis @ pt.stack(means), covariance, observed=values)
    return model
