"""Stochastic simulators whose posteriors are known, for tests and benchmarks."""

import numba
import numpy as np
import pymc as pm
from scipy import fft, stats

import pymc_calib as pmc
from tests.steps.harness import Target

DEMO_OBSERVED, DEMO_EPSILON = 7.74237, 0.372678
DEMO_POSTERIOR = stats.gamma(20.1, scale=1 / 154.947)


def normals(rngs, size):
    return np.array([rng.standard_normal(size) for rng in rngs])


def exponential_demo(likelihood=pmc.SyntheticLikelihood, *, n_simulations=5, **prior_options):
    """The mean of 20 exponential draws, with a gamma prior on their rate."""

    def simulate(theta, rngs):
        return np.array([rng.standard_gamma(20) for rng in rngs]) / (20 * theta[:, 0])

    simulator = pmc.Simulator(simulate, shape=(), stochastic=True, vectorized=True)
    with pm.Model() as model:
        rate = pm.Gamma("rate", 0.1, 0.1, **prior_options)
        likelihood(
            "y", simulator, rate, observed=DEMO_OBSERVED, epsilon=DEMO_EPSILON, n_simulations=n_simulations
        )
    return model


def demo_distance(draws):
    """Total variation distance from the demo's posterior, with draws outside the bins counted as error."""
    edges = np.linspace(0.005, 0.305, 31)
    shares = np.histogram(draws, edges)[0] / np.size(draws)
    return (np.abs(shares - np.diff(DEMO_POSTERIOR.cdf(edges))).sum() + 1 - shares.sum()) / 2


class Smooth:
    """Rotated pairs of curved, heteroscedastic statistics. The pairs are independent, so quadrature works."""

    epsilon = 0.1

    def __init__(self, size):
        self.size = size
        self.rotation = fft.dct(np.eye(size), axis=0, norm="ortho")
        self.gains = np.geomspace(2, 10, size // 2)
        self.observed = self.mean(np.full(size, 0.3)) + np.resize([0.5, -0.5], size)
        self.simulator = pmc.Simulator(self.simulate, shape=size, stochastic=True, vectorized=True)

    def mean(self, v):
        pairs = self.gains * np.sinh(v[..., ::2]), 4 * (v[..., 1::2] + np.cos(1.5 * v[..., ::2]))
        return np.stack(pairs, axis=-1).reshape(v.shape)

    def simulate(self, theta, rngs):
        v = theta @ self.rotation.T
        return self.mean(v) + np.exp(0.2 * v) * normals(rngs, self.size)

    def model(self, **options):
        options = {"covariance": "diagonal", "n_simulations": 10} | options
        with pm.Model() as model:
            theta = pm.Normal("theta", shape=self.size)
            pmc.SyntheticLikelihood(
                "y", self.simulator, theta, observed=self.observed, epsilon=self.epsilon, **options
            )
        return model

    def moments(self):
        """Return the posterior's means and sds under the simulator's true likelihood."""
        axis = np.linspace(-4, 4, 401)
        pair = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
        v = np.tile(pair, self.size // 2)
        sd = np.hypot(np.exp(0.2 * v), self.epsilon)
        each = stats.norm.logpdf(self.observed, self.mean(v), sd) - v**2 / 2
        mean, covariance = np.zeros(self.size), np.zeros((self.size, self.size))
        for first in range(0, self.size, 2):
            both = slice(first, first + 2)
            weights = np.exp(each[:, both].sum(axis=1))
            mean[both] = np.average(pair, axis=0, weights=weights)
            covariance[both, both] = np.cov(pair.T, aweights=weights, ddof=0)
        return mean @ self.rotation, np.sqrt(np.diag(self.rotation.T @ covariance @ self.rotation))


BLOWFLY_OBSERVED = [-0.91064, 0.12438, 1.06736, 1.70135, -1.10402, -0.22967, 0.08973, 1.28127, 10, 9]
BLOWFLY_MEANS = np.array([2.508, -1.035, 6.107, -1.265, -1.441, 9.95])
BLOWFLY_SDS = np.array([0.774, 0.340, 0.541, 1.428, 1.320, 3.92])


@numba.njit
def _count_peaks(series, threshold):
    peaks, rising, extreme = 0, True, series[0]
    for value in series:
        if rising and value < extreme - threshold:
            peaks, rising, extreme = peaks + 1, False, value
        elif not rising and value > extreme + threshold:
            rising, extreme = True, value
        else:
            extreme = max(extreme, value) if rising else min(extreme, value)
    return peaks


@numba.njit
def _blowfly_statistics(fecundity, mortality, capacity, delay, births, deaths):
    flies = np.full(delay + 231, 180.0)
    for t in range(230):
        parents, survivors = flies[t + 1], flies[t + delay] * np.exp(-mortality * deaths[t])
        flies[t + delay + 1] = fecundity * parents * np.exp(-parents / capacity) * births[t] + survivors
    series = flies[-181:] / 1000
    levels, changes = np.sort(series), np.sort(np.diff(series))
    statistics = np.empty(10)
    for block in range(4):
        first, last = 45 * block, 45 * block + 45 + block // 3
        statistics[block] = np.log(levels[first:last].mean() + 1e-12)
        statistics[4 + block] = changes[first:last].mean()
    statistics[8], statistics[9] = (
        _count_peaks(series, 0.5 * series.std()),
        _count_peaks(series, 1.5 * series.std()),
    )
    return statistics


def simulate_blowfly(theta, rng):
    fecundity, mortality, capacity, death_sd, birth_sd = np.exp(theta[:5])
    births, deaths = rng.gamma(birth_sd**-2, birth_sd**2, 230), rng.gamma(death_sd**-2, death_sd**2, 230)
    return _blowfly_statistics(fecundity, mortality, capacity, max(int(theta[5]), 1), births, deaths)


def blowfly():
    with pm.Model() as model:
        logs, delay = pm.Normal("logs", [2, -1, 5, 0, 0], 2), pm.Poisson("delay", 15)
        pmc.SyntheticLikelihood(
            "y",
            pmc.Simulator(simulate_blowfly, shape=10, stochastic=True),
            [logs, delay],
            observed=BLOWFLY_OBSERVED,
            epsilon=np.repeat([0.5, 0.25, 0.75], [4, 4, 2]),
            n_simulations=10,
            covariance="diagonal",
        )
    return model


def vectorized(function, shape):
    """A simulator ``function(theta, noise)`` of rows of inputs and of standard normal noise."""
    return pmc.Simulator(
        lambda theta, rngs: function(theta, normals(rngs, shape)),
        shape=shape,
        stochastic=True,
        vectorized=True,
    )


def two_crescents():
    """Half a ring, moved by the inputs' difference and the size of their sum: two modes of equal weight."""

    def simulate(theta, z):
        ring = (0.1 + 0.01 * z[:, 0]) * np.exp(1j * np.pi * (stats.norm.cdf(z[:, 1]) - 0.5))
        return np.column_stack([ring.real - np.abs(theta.sum(axis=1)), ring.imag + theta[:, 1] - theta[:, 0]])

    with pm.Model() as model:
        theta = pm.Uniform("theta", -1, 1, shape=2)
        pmc.KernelLikelihood("y", vectorized(simulate, 2), theta, observed=[-0.9, 0.3], epsilon=0.03)
    return model


def _linear_gaussian():
    matrix, observed, noise, epsilon = np.array([[1.0, 0.8], [0.0, 0.5]]), np.array([1.5, -0.4]), 0.5, 0.5

    def model():
        with pm.Model() as model:
            theta = [pm.Normal("a"), pm.Normal("b")]
            simulator = vectorized(lambda theta, z: theta @ matrix.T + noise * z, 2)
            pmc.KernelLikelihood("y", simulator, theta, observed=observed, epsilon=epsilon, n_simulations=2)
        return model

    covariance = np.linalg.inv(np.eye(2) + matrix.T @ matrix / (noise**2 + epsilon**2))
    mean, sd = covariance @ matrix.T @ observed / (noise**2 + epsilon**2), np.sqrt(covariance.diagonal())
    marginals = {"a": stats.norm(mean[0], sd[0]), "b": stats.norm(mean[1], sd[1])}
    return Target(model, marginals, {("a", "b"): covariance[0, 1] / sd.prod()})


def _bounded():
    """One prior is transformed and one is not, in units far from one, with the data near an edge."""
    units = np.array([1e-6, 1e5])

    def model():
        with pm.Model() as model:
            theta = [pm.Uniform("small", 0, 3e-6), pm.Uniform("large", 0, 3e5, default_transform=None)]
            simulator = vectorized(lambda theta, z: theta + 0.3 * units * z, 2)
            pmc.KernelLikelihood(
                "y", simulator, theta, observed=0.25 * units, epsilon=0.4 * units, n_simulations=2
            )
        return model

    small, large = (stats.truncnorm(-0.5, 5.5, 0.25 * unit, 0.5 * unit) for unit in units)
    return Target(model, {"small": small, "large": large})


LINEAR_GAUSSIAN, BOUNDED = _linear_gaussian(), _bounded()


def posterior_of(model, step=None, *, draws, tune=None, chains=1, random_seed=0):
    """Sample in this process."""
    options = {"draws": draws, "tune": tune, "chains": chains, "random_seed": random_seed}
    return pmc.sample(model, step=step, cores=1, progressbar=False, **options)
