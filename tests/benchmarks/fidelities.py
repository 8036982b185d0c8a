"""100 coarse runs and 12 fine ones, against the fine ones alone: python -m tests.benchmarks.fidelities"""

import numpy as np

import pymc_calib as pmc
from tests.forward.test_levels import BOUNDS, NEW, TIMES, unrelated, wave

SEEDS = range(5)


def pendulum(design, coarseness):
    """A damped pendulum, stepped by the semi-implicit Euler method. Its coarse error is no plain sum or multiple."""
    angle, damping, frequency = design.to_numpy().T
    steps, speed, curve = 4 if coarseness else 200, 0 * angle, [angle]
    for span in np.diff(TIMES):
        for _ in range(steps):
            speed = speed - span / steps * (2 * damping * speed + frequency**2 * np.sin(angle))
            angle = angle + span / steps * speed
        curve.append(angle)
    return np.transpose(curve)


def runs(simulator, count, fidelity, seed):
    design = pmc.latin_hypercube(BOUNDS, count, random_seed=10 * seed + fidelity)
    return pmc.Ensemble(
        design, simulator(design, 2 - fidelity), bounds=BOUNDS, index=TIMES, fidelity=fidelity
    )


def judged(ensemble, truth):
    found = pmc.Emulator.fit(ensemble).predict(NEW)
    errors = found["mean"].values - truth
    return np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 1.96 * found["sd"].values)


def main():
    for coarse, fine in ((wave, wave), (pendulum, pendulum), (unrelated, wave)):
        ratios, coverages, truth = [], [], fine(NEW, 0)
        for seed in SEEDS:
            few = runs(fine, 12, 2, seed)
            error, coverage = judged(runs(coarse, 100, 1, seed).join(few), truth)
            ratios.append(error / judged(few, truth)[0])
            coverages.append(coverage)
        print(
            f"{coarse.__name__}: {min(ratios):.3f} to {max(ratios):.3f} of the error; "
            f"95% intervals cover {min(coverages):.0%} to {max(coverages):.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
