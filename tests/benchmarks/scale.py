"""Large problems, and how time and memory grow."""

import numpy as np
from scipy.stats import qmc

import pymc_calib as pmc
from tests.benchmarks.measuring import calibrate, header, in_new_process, row, smallest_ess, timed

TRUTH = 0.4
USUAL = {"runs": 100, "outputs": 100, "observations": 20, "inputs": 4, "draws": 1000, "experiments": 1}
MANY_EXPERIMENTS = {"observations": 10_000, "experiments": 200, "warm-up iterations": 0, "draws": 100}


def simulate(points, grid, roughness=1.0):
    """Five cosines over the grid, whose amplitudes are waves through the inputs that fade with their order."""
    rng, n_inputs = np.random.default_rng(0), points.shape[1]
    directions = rng.normal(size=(n_inputs, 5, 6)) * (0.85 ** np.arange(n_inputs))[:, None, None]
    waves = np.sin(roughness * np.tensordot(points, directions, 1) + rng.uniform(0, 6, (5, 6))).sum(axis=-1)
    return waves * 0.7 ** np.arange(5) @ np.cos(np.pi * np.arange(5)[:, None] * grid)


def problem(runs, outputs, observations, inputs, experiments, roughness=1.0):
    rng, names, grid = np.random.default_rng(1), [f"t{k}" for k in range(inputs)], np.linspace(0, 1, outputs)
    design = qmc.LatinHypercube(inputs, rng=rng).random(runs)
    ensemble = pmc.Ensemble(
        design, simulate(design, grid, roughness), bounds=dict.fromkeys(names, (0, 1)), index=grid
    )
    points, at = np.full((experiments, inputs), TRUTH), rng.random(observations // experiments)
    controls = None
    if experiments > 1:
        points[:, 0] = rng.random(experiments)
        controls = {"t0": points[:, 0].repeat(len(at))}
    values = rng.normal(simulate(points, at, roughness).ravel(), 0.1)
    return ensemble, pmc.Observations(values, index=np.tile(at, experiments), sd=0.1, controls=controls)


def _calibrate_size(sizes):
    sampling = {"chains": 1, "draws": sizes.pop("draws"), "tune": sizes.pop("warm-up iterations", None)}
    ensemble, observations = problem(**sizes)
    calibrate(
        *problem(**sizes | {"runs": 30, "outputs": 20}),
        n_components=5,
        sampling={"chains": 1, "draws": 1, "tune": 0},
    )
    idata, seconds = calibrate(ensemble, observations, n_components=5, sampling=sampling)
    return seconds, smallest_ess(idata.posterior[name] for name in ensemble.bounds if name in idata.posterior)


def growth():
    """One chain, with five components and the default warm-up."""
    header("Problem", "CPU s", "Peak GB", "Least effective size")
    changes = [{}, *({name: 10 * size} for name, size in USUAL.items() if name != "experiments")]
    changes += [{"runs": 20_000}, {"outputs": 100_000}, {"observations": 10_000}, MANY_EXPERIMENTS]
    for change in changes:
        (seconds, size), peak = in_new_process(_calibrate_size, USUAL | change)
        label = ", ".join(f"{count:,} {name}" for name, count in (change or USUAL).items())
        row(label, f"{seconds:.0f}", f"{peak:.2f}", f"{size:.0f}")


def _large_ensemble():
    roughness = 2.0
    ensemble, observations = problem(20_000, 30, 20, 8, 1, roughness)
    idata, seconds = calibrate(ensemble, observations, n_components=5)
    points = np.random.default_rng(2).random((1000, 8))
    truth = simulate(points, np.linspace(0, 1, 30), roughness)
    exact, _ = timed(pmc.Emulator.fit, ensemble.take(slice(2000)), n_components=5)
    errors = [
        np.std(each.predict(points)["mean"].values - truth) / ensemble.scale[0]
        for each in (pmc.Emulator(idata), exact)
    ]
    # Five components cannot pin eight inputs. With three of them known, the posterior is still a long, thin ridge.
    known = {"parameters": dict.fromkeys(list(ensemble.bounds)[5:], TRUTH), "sampling": {"chains": 1}}
    pinned, pinned_seconds = calibrate(pmc.Emulator(idata), observations, **known)
    sizes = [
        smallest_ess(own.posterior[name] for name in ensemble.bounds if name in own.posterior)
        for own in (idata, pinned)
    ]
    return (seconds, pinned_seconds), sizes, errors


def large_ensemble():
    (seconds, sizes, errors), peak = in_new_process(_large_ensemble)
    header("20,000 runs, 8 inputs, 5 components, four chains", "Measured", "Target")
    row("CPU time", f"{seconds[0]:.0f} s, for an effective size of {sizes[0]:.0f}", "600 s")
    row("One more chain, with three inputs known", f"{seconds[1]:.0f} s, for {sizes[1]:.0f}", "")
    row("Peak memory", f"{peak:.2f} GB", "4 GB")
    row(
        "Held-out error, of the runs' spread",
        f"{errors[0]:.1%}",
        f"under the exact GP's on 2,000 runs: {errors[1]:.1%}",
    )
