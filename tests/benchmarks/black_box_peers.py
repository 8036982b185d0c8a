"""Effective draws a call of emcee, nautilus-sampler and pocoMC, on two problems of fast.py.

It needs fast.py in ../shared/problems, Numba, and the peers that are named as arguments, but no PyMC. All sample
the logarithms of the parameters, as our step does. The last two state their own effective size, from their weights.
Their populations are smaller than by default, which saves calls, and most of the time that their networks take.
"""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock, patch

import numba  # noqa: F401  (It must outlive the stand-ins for PyMC.)
import numpy as np
from scipy import special, stats

PROBLEMS = Path(__file__).parents[3] / "shared" / "problems"


class Posterior:
    def __init__(self, function, truth, prior_mean, prior_sd, noise):
        clean = function(np.array(truth, float))
        self.observed = clean + noise * np.random.default_rng(0).standard_normal(len(clean))
        self.function, self.noise, self.calls = function, noise, 0
        self.mean, self.sd, self.size = np.array(prior_mean, float), prior_sd, len(truth)

    def log_likelihood(self, logs):
        self.calls += 1
        misfit = np.sum((self.function(np.exp(logs)) - self.observed) ** 2) / self.noise**2
        return -misfit / 2 if np.isfinite(misfit) else -1e100

    def log_density(self, logs):
        return self.log_likelihood(logs) - np.sum((logs - self.mean) ** 2) / self.sd**2 / 2


def run_emcee(posterior):
    """Its walkers start in a small ball at the best of 2,000 prior draws, and the first quarter is discarded."""
    import emcee

    rng, n_walkers = np.random.default_rng(1), 32
    best = max(rng.normal(posterior.mean, posterior.sd, (2000, posterior.size)), key=posterior.log_density)
    sampler = emcee.EnsembleSampler(n_walkers, posterior.size, posterior.log_density)
    sampler.run_mcmc(rng.normal(best, 0.01, (n_walkers, posterior.size)), 8000)
    return n_walkers * 6000 / sampler.get_autocorr_time(discard=2000, quiet=True).max()


def run_nautilus(posterior):
    import nautilus

    def prior(cube):
        return posterior.mean + posterior.sd * special.ndtri(cube)

    sampler = nautilus.Sampler(
        prior, posterior.log_likelihood, posterior.size, n_live=500, n_networks=1, seed=1
    )
    sampler.run()
    return sampler.n_eff


def run_pocomc(posterior):
    import pocomc

    prior = pocomc.Prior([stats.norm(mean, posterior.sd) for mean in posterior.mean])
    sampler = pocomc.Sampler(prior, posterior.log_likelihood, n_effective=256, n_active=128, random_state=1)
    sampler.run(progress=False)
    weights = sampler.posterior()[1]
    return weights.sum() ** 2 / np.sum(weights**2)


PEERS = {"emcee": run_emcee, "nautilus": run_nautilus, "pocomc": run_pocomc}

if __name__ == "__main__":
    sys.path.append(str(PROBLEMS))
    with patch.dict(sys.modules, pymc=MagicMock(), pymc_calib=MagicMock()):
        fast = import_module("fast")
    fast._model = Posterior
    for peer in sys.argv[1:] or PEERS:
        for problem in (fast.predator_prey, fast.curved_ridge):
            posterior = problem()
            effective = PEERS[peer](posterior)
            cells = [
                peer,
                problem.__name__,
                posterior.calls,
                round(effective),
                f"{effective / posterior.calls:.4f}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
