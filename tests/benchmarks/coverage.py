"""How often the default 90% intervals hold the truth, over noisy data made from held-out cosmology runs."""

import argparse
import time
from collections import Counter

import numpy as np

import pymc_calib as pmc
from tests.benchmarks.short_chains import sample_briefly


def trial(problem, seed):
    """Return whether each parameter's interval holds the truth, and the kinds of warning in the report."""
    holdout, shipped, rng = problem.holdout, problem.observations, np.random.default_rng(seed)
    run, wavenumbers = seed % holdout.n_runs, shipped.index.coordinates[:, 0]
    exact = np.interp(wavenumbers, holdout.index.coordinates[:, 0], holdout.outputs[run])
    observations = pmc.Observations(rng.normal(exact, shipped.sd), index=wavenumbers, sd=shipped.sd)
    idata = sample_briefly(pmc.calibration_model(problem.ensemble, observations), seed, draws=120)
    covered = {}
    for name, truth in holdout.design.iloc[run].items():
        # This rule gives 90% on average from few draws too; the usual one gives less.
        lower, upper = np.quantile(idata["posterior"][name], [0.05, 0.95], method="weibull")
        covered[name] = lower <= truth <= upper
    return covered, {finding.kind for finding in pmc.check(idata).findings if finding.is_warning}


def report(trials):
    names, covered = list(trials[0][0]), np.array([list(own.values()) for own, _ in trials])
    print(f"| Of {len(trials)} data sets | Covered | Target |\n|---|---|---|")
    print(f"| Pooled | {covered.mean():.1%} | 85 to 95% |")
    for name, share in zip(names, covered.mean(axis=0), strict=True):
        print(f"| {name} | {share:.0%} | at least 80% |")
    # Such short chains always get a warning about convergence.
    alarms = Counter(kind for _, kinds in trials for kind in kinds - {"convergence"})
    print(f"\nData sets with each warning of `check`: {dict(alarms)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=100)
    problem = pmc.datasets.cosmology()
    report([trial(problem, seed) for seed in range(parser.parse_args().data_sets)])
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
