"""Two calibrations in turn, against one of all the observations: ``python -m tests.benchmarks.in_turn [seeds]``."""

import sys

import numpy as np

import pymc_calib as pmc


def compare(emulator, halves, whole, seed):
    """Print the largest shift of a mean, in sds of the joint posterior, and the range of the sds' ratios."""

    def calibrated(observations, earlier=None):
        model = pmc.calibration_model(emulator, observations, parameters=earlier, discrepancy=None)
        return pmc.sample(model, chains=2, draws=1500, cores=1, random_seed=seed, progressbar=False)

    in_turn, joint = (
        pmc.check(own).parameters for own in (calibrated(halves[1], calibrated(halves[0])), calibrated(whole))
    )
    shift, ratio = abs(in_turn["mean"] - joint["mean"]) / joint["sd"], in_turn["sd"] / joint["sd"]
    print(
        f"seed {seed}: shift {shift.max():.3f} sd; ratio of sds {ratio.min():.2f} to {ratio.max():.2f}",
        flush=True,
    )


def main(seeds=3):
    problem = pmc.datasets.cosmology()
    data, emulator = problem.observations, pmc.Emulator.fit(problem.ensemble, kernel="squared_exponential")
    is_large_scale = np.arange(len(data)) < len(data) // 2
    *halves, whole = (
        pmc.Observations(
            data.values[own], index=data.index.take(own), sd=data.sd[own], noise_group=is_large_scale[own]
        )
        for own in (is_large_scale, ~is_large_scale, slice(None))
    )
    for seed in range(seeds):
        compare(emulator, halves, whole, seed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
