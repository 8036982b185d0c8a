"""Problems outside the Smooth family, with no hand tuning: python -m tests.benchmarks.abc_other"""

import arviz as az
import numba
import numpy as np
import pymc as pm
from scipy import stats

import pymc_calib as pmc
from tests.benchmarks.abc_runs import header, measure, row
from tests.steps.abc.problems import normals, vectorized


@numba.njit
def _log_populations(rates):
    """Lotka-Volterra prey and predators at eight times, by the midpoint rule."""
    path = np.empty((len(rates), 8, 2))
    for run, (birth, predation, death, feeding) in enumerate(rates):
        prey, predators, dt = np.log(30.0), np.log(4.0), 0.05
        for step in range(240):
            half_prey = prey + dt / 2 * (birth - predation * np.exp(predators))
            half_predators = predators + dt / 2 * (feeding * np.exp(prey) - death)
            prey += dt * (birth - predation * np.exp(half_predators))
            predators += dt * (feeding * np.exp(half_prey) - death)
            path[run, step // 30] = prey, predators
    return path.reshape(len(rates), 16)


def predator_prey():
    """An ODE with noise. Its true likelihood is known, so importance sampling gives a reference."""
    rng, truth, medians = np.random.default_rng(0), np.array([0.55, 0.028, 0.8, 0.024]), [1, 0.05, 1, 0.05]
    observed = _log_populations(truth[None])[0] + 0.2 * rng.normal(size=16)
    with pm.Model() as model:
        rates = pm.LogNormal("rates", np.log(medians), 0.7)
        simulator = vectorized(lambda theta, z: _log_populations(theta) + 0.2 * z, 16)
        pmc.SyntheticLikelihood(
            "y", simulator, rates, observed=observed, covariance="diagonal", n_simulations=20
        )
    mean, covariance = np.log(truth), 0.04 * np.eye(4)
    for _ in range(3):
        proposal = stats.multivariate_t(mean, 2 * covariance, df=5, seed=rng)
        logs = proposal.rvs(50_000)
        log_weights = stats.norm.logpdf(observed, _log_populations(np.exp(logs)), 0.2).sum(axis=1)
        log_weights += stats.norm.logpdf(logs, np.log(medians), 0.7).sum(axis=1) - proposal.logpdf(logs)
        weights = np.exp(np.nan_to_num(log_weights - np.nanmax(log_weights), nan=-np.inf))
        mean, covariance = np.average(logs, axis=0, weights=weights), np.cov(logs.T, aweights=weights)
    rates = np.exp(logs[weights > 0])
    mean = np.average(rates, axis=0, weights=weights[weights > 0])
    return model, (mean, np.sqrt(np.cov(rates.T, aweights=weights[weights > 0]).diagonal()))


def g_and_k():
    """A distribution with no density in closed form, summarised by octiles, under wide uniform priors."""

    def simulate(theta, rngs):
        (a, b, g, k), z = theta.T[..., None], np.sort(normals(rngs, 400))[:, 49:351:50]
        octiles = (a + b * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z**2) ** k * z).T
        spread, tails = octiles[5] - octiles[1], octiles[6] - octiles[4] + octiles[2] - octiles[0]
        skew = (octiles[5] + octiles[1] - 2 * octiles[3]) / spread
        return np.column_stack([octiles[3], np.log(spread), skew, np.log(tails / spread)])

    observed = simulate(np.array([[3, 1, 2, 0.5]]), [np.random.default_rng(0)])[0]
    with pm.Model() as model:
        simulator = pmc.Simulator(simulate, shape=4, stochastic=True, vectorized=True)
        pmc.SyntheticLikelihood("y", simulator, pm.Uniform("theta", 0, 10, shape=4), observed=observed)
    return model, None


def narrow_kernel():
    """A kernel five times narrower than the noise, whose spikes no smooth force can follow."""
    with pm.Model() as model:
        simulator = vectorized(lambda theta, z: theta + z, 2)
        pmc.KernelLikelihood(
            "y", simulator, pm.Normal("theta", 0, 100, shape=2), observed=[3, 40], epsilon=0.2
        )
    return model, (np.array([3, 40]), 1.02)


if __name__ == "__main__":
    print("Errors are against the true likelihood's posterior; for g_and_k, against the first row's draws.")
    header(
        "Problem",
        "Sampler",
        "Effective draws per 1e5 calls",
        "Warm-up calls",
        "R-hat",
        "Mean error",
        "Sd error",
    )
    for problem in (predator_prey, g_and_k, narrow_kernel):
        model, truth = problem()
        for label, step, draws in [
            ("HamiltonianABC", pmc.HamiltonianABC(model=model), 700),
            ("ABCMetropolis", pmc.ABCMetropolis(model=model), 2000),
            ("ABCMetropolis, sticky", pmc.ABCMetropolis(method="sticky", model=model), 2000),
        ]:
            run = measure(model, step, draws=draws, chains=2)
            truth = truth or (run.draws.mean((0, 1)), run.draws.std((0, 1)))
            r_hat = max(az.rhat(column) for column in np.moveaxis(run.draws, -1, 0))
            row(problem.__name__, label, run.efficiency, run.warm_up_calls, float(r_hat), *run.errors(*truth))
