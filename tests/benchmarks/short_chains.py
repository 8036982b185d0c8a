"""One short chain for each of many data sets."""

import warnings

import pymc_calib as pmc


def sample_briefly(model, seed, *, tune=50, draws=150):
    # The warnings say that so short a chain gives rough intervals. The benchmarks pool many of them.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return pmc.sample(model, tune=tune, draws=draws, chains=1, random_seed=seed, progressbar=False)


def flags(report, kind):
    return any(finding.kind == kind for finding in report.findings)
