"""A learnt likelihood's blowflies and ranks: python -m tests.benchmarks.learned_checks blowfly|ranks [--count N]"""

import argparse

import numpy as np
import pymc as pm
from scipy import stats

import pymc_calib as pmc
from tests.benchmarks.measuring import header, row, timed
from tests.steps.abc.problems import BLOWFLY_MEANS, BLOWFLY_OBSERVED, BLOWFLY_SDS, simulate_blowfly

TOLERANCES = np.repeat([0.5, 0.25, 0.75], [4, 4, 2])
GRID = np.stack(np.meshgrid(*[np.linspace(-4, 4, 81)] * 2, indexing="ij"), axis=-1).reshape(-1, 2)


def blowfly(seed):
    """The reference has a tolerance on each statistic, which is noise that the simulator adds here."""
    simulator = pmc.Simulator(
        lambda theta, rng: rng.normal(simulate_blowfly(theta, rng), TOLERANCES), shape=10, stochastic=True
    )
    quiet = {"random_seed": seed, "progressbar": False}
    with pm.Model() as model:
        theta = [pm.Normal("logs", [2, -1, 5, 0, 0], 2), pm.Poisson("delay", 15)]
        _, seconds = timed(
            pmc.LearnedLikelihood, "y", simulator, theta, observed=BLOWFLY_OBSERVED, n_calls=50_000, **quiet
        )
    posterior = pmc.sample(model, chains=2, cores=1, **quiet).posterior
    draws = np.vstack(np.dstack([posterior["logs"], posterior["delay"]]))
    errors, ratios = (draws.mean(axis=0) - BLOWFLY_MEANS) / BLOWFLY_SDS, draws.std(axis=0) / BLOWFLY_SDS
    row(str(seed), str(errors.round(2)), str(ratios.round(2)), f"{seconds:.0f}")


def bursts(thetas, rng):
    """A count, and two skewed sizes whose spread tells of the second input."""
    level, spread = thetas.T
    return np.column_stack(
        [rng.poisson(np.exp(1 + level)), *rng.lognormal(level, np.exp(spread / 2), (2, len(level)))]
    )


def ranks(seed):
    """Return where the truth falls in each marginal, and in the density. A grid stands in for the sampler."""
    rng = np.random.default_rng([seed, 1])
    truth = rng.normal(size=(1, 2))
    observed = bursts(truth, rng)[0]
    simulator = pmc.Simulator(
        lambda thetas, rngs: bursts(thetas, rngs[0]), shape=3, stochastic=True, vectorized=True
    )
    with pm.Model():
        theta = pm.Normal("theta", shape=2)
        variable = pmc.LearnedLikelihood(
            "y", simulator, theta, observed=observed, n_calls=500, random_seed=seed, progressbar=False
        )
    points = np.vstack([truth, GRID + rng.uniform(-0.05, 0.05, GRID.shape)])
    logp = variable.owner.op.term.curve(observed)(points, quick=True) - (points**2).sum(axis=1) / 2
    weights = np.exp(logp[1:] - logp.max())
    return weights @ np.column_stack([points[1:] < truth, logp[1:] < logp[0]]) / weights.sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("section", choices=["blowfly", "ranks"])
    parser.add_argument("--count", type=int)
    options = parser.parse_args()
    if options.section == "blowfly":
        header("Seed", "Means' errors, in sds", "Sds over the reference's", "Learning, s")
        for seed in range(options.count or 1):
            blowfly(seed)
    else:
        found = []
        for seed in range(options.count or 100):
            try:
                found.append(ranks(seed))
            except ValueError as refusal:
                print(seed, refusal, flush=True)
        header("Rank of", "Problems", "Kolmogorov-Smirnov p", "Inside the central 90%")
        for name, own in zip(["level", "spread", "log density"], np.transpose(found), strict=True):
            inside = np.mean(abs(own - 0.5) < 0.45)
            row(name, str(len(own)), f"{stats.kstest(own, 'uniform').pvalue:.2f}", f"{inside:.0%}")
