"""Sequential design against one Latin hypercube of three times as many runs, by distance to the exact posterior."""

import time
import warnings

import numpy as np
from scipy.stats import qmc, wasserstein_distance

import pymc_calib as pmc

BOUNDS = {"amplitude": (0.5, 2.0), "frequency": (1.0, 5.0), "damping": (0.05, 1.0)}
TRUTH = np.array([1.3, 3.4, 0.3])
TIMES = np.linspace(0.25, 5, 20)
NOISE = 0.02
BUDGET = 40
SEEDS = range(10)
SAMPLING = {"draws": 500, "tune": 100, "chains": 2, "cores": 1}
MODEL = {"priors": pmc.Priors(noise_precision=1.0), "hyperparameters": "mode"}


def oscillator(theta):
    amplitude, frequency, damping = np.moveaxis(np.asarray(theta)[..., None], -2, 0)
    return amplitude * np.exp(-damping * TIMES) * np.cos(frequency * TIMES)


def exact_posterior(values):
    """Return quadrature points, their weights, and the share of the box that holds 99% of the posterior."""
    # Some fifteen posterior standard deviations, and the whole box has no other mode.
    reach = np.array([0.25, 0.1, 0.1])
    points = qmc.scale(qmc.Sobol(3, rng=0).random_base2(18), TRUTH - reach, TRUTH + reach)
    misfit = (((oscillator(points) - values) / NOISE) ** 2).sum(axis=1)
    weights = np.exp((misfit.min() - misfit) / 2)
    weights /= weights.sum()
    inside = np.mean(np.cumsum(np.sort(weights)) > 0.01)
    return points, weights, inside * np.prod(2 * reach / np.ptp(list(BOUNDS.values()), axis=1))


def distance(idata, points, weights):
    """Return the largest of the marginals' Wasserstein distances, in exact posterior standard deviations."""
    sd = np.sqrt(np.cov(points.T, aweights=weights).diagonal())
    draws = [idata["posterior"][name].values.ravel() for name in BOUNDS]
    return max(wasserstein_distance(own, points[:, k], None, weights) / sd[k] for k, own in enumerate(draws))


def compare(seed):
    values = oscillator(TRUTH) + np.random.default_rng(seed).normal(0, NOISE, len(TIMES))
    observations = pmc.Observations(values, index=TIMES, sd=NOISE)
    points, weights, share = exact_posterior(values)
    common = {"bounds": BOUNDS, "index": TIMES, "progressbar": False}
    options = {"model_options": MODEL, "sample_options": SAMPLING, "batch_size": 9, "random_seed": seed}
    results = [pmc.calibrate_sequentially(oscillator, observations, n_runs=BUDGET, **options, **common)]
    ensemble = pmc.run_ensemble(
        oscillator, pmc.latin_hypercube(BOUNDS, 3 * BUDGET, random_seed=seed), **common
    )
    for n_components in (None, pmc.Emulator(results[0]).n_components):
        model = pmc.calibration_model(ensemble, observations, n_components=n_components, **MODEL)
        results.append(pmc.sample(model, random_seed=seed, progressbar=False, **SAMPLING))
    return [share, *(distance(idata, points, weights) for idata in results)]


def main():
    warnings.simplefilter("ignore", UserWarning)
    print(
        f"| Seed | Share of the box | Sequential, {BUDGET} runs | Hypercube, {3 * BUDGET} | With equal components |"
    )
    print("|---|---|---|---|---|")
    rows = []
    for seed in SEEDS:
        rows.append(compare(seed))
        print(f"| {seed} |", " | ".join(f"{value:.2g}" for value in rows[-1]), "|", flush=True)
    print("| Median |", " | ".join(f"{value:.2g}" for value in np.median(rows, axis=0)), "|")
    print("| Target | under 0.01 | at most the next column | | |")
    print(f"\nDistances are in posterior standard deviations. {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
