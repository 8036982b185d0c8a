"""Large problems, and how time and memory grow."""

from itertools import product

import numpy as np
from scipy.stats import qmc

import pymc_calib as pmc
from tests.benchmarks.measuring import calibrate, header, in_new_process, row, smallest_ess, timed

TRUTH = 0.4
USUAL = {"runs": 100, "outputs": 100, "observations": 100, "inputs": 4, "experiments": 1}


def simulate(points, grid, roughness=1.0):
    """Five cosines over the grid, whose amplitudes are waves through the inputs that fade with their order."""
    rng, n_inputs = np.random.default_rng(0), points.shape[1]
    directions = rng.normal(size=(n_inputs, 5, 6)) * (0.85 ** np.arange(n_inputs))[:, None, None]
    waves = np.sin(roughness * np.tensordot(points, directions, 1) + rng.uniform(0, 6, (5, 6))).sum(axis=-1)
    return waves * 0.7 ** np.arange(5) @ np.cos(np.pi * np.arange(5)[:, None] * grid)


def problem(runs, outputs, observations, inputs, experiments, roughness=1.0, bias=0.0):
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
    truth = simulate(points, at, roughness) + bias * np.sin(5 * points[:, :1] + 4 * at)
    values = rng.normal(truth.ravel(), 0.1)
    return ensemble, pmc.Observations(values, index=np.tile(at, experiments), sd=0.1, controls=controls)


def growth():
    """One chain with all the defaults."""
    header("Problem", "CPU s", "Peak GB", "Least effective size")
    for change in [{}, *({name: 10 * size} for name, size in USUAL.items())]:
        (seconds, size, _, _), peak = in_new_process(_with_defaults, [*(USUAL | change).values()], 1)
        label = ", ".join(f"{count:,} {name}" for name, count in (change or USUAL).items())
        row(label, f"{seconds:.0f}", f"{peak:.2f}", f"{size:.0f}")


def _with_defaults(sizes, chains, analyses=()):
    ensemble, observations = problem(*sizes)

    def run():
        model = pmc.calibration_model(ensemble, observations)
        return pmc.sample(model, chains=chains, cores=1, random_seed=1, progressbar=False)

    idata, seconds = timed(run)
    parameters = [idata.posterior[name] for name in ensemble.bounds if name in idata.posterior]
    gap = max(abs(float((draws.mean() - TRUTH) / draws.std())) for draws in parameters)
    return seconds, smallest_ess(parameters), gap, [timed(own, idata)[1] for own in analyses]


def many_inputs():
    """Two chains with all the defaults, on 200 runs of 40 inputs."""
    (seconds, size, _, _), peak = in_new_process(_with_defaults, (200, 100, 20, 40, 1), 2)
    header("CPU s", "Peak GB", "Least effective size of 2,000 draws (target 600)")
    row(f"{seconds:.0f}", f"{peak:.2f}", f"{size:.0f}")


def many_experiments():
    """One chain with all the defaults. Each experiment is a curve of ten points. A bias is thrice the noise."""
    header(
        "Experiments",
        "CPU s",
        "Peak GB",
        "Least effective size",
        "Farthest mean from the truth",
        "predict",
        "check",
    )
    for bias, count in product((0.3, 0.0), (100, 1000)):
        sizes = 100, 100, 10 * count, 4, count, 1.0, bias
        (seconds, size, gap, analysing), peak = in_new_process(
            _with_defaults, sizes, 1, (pmc.predict, pmc.check)
        )
        figures = f"{seconds:.0f}", f"{peak:.2f}", f"{size:.0f}", f"{gap:.1f} sd"
        row(f"{count:,}{', biased' * bool(bias)}", *figures, *(f"{own:.0f} s" for own in analysing))


def _large_ensemble(experiments):
    roughness = 2.0
    ensemble, observations = problem(20_000, 30, 20 * experiments, 8, experiments, roughness)
    idata, seconds = calibrate(ensemble, observations, kernel="auto")
    points = np.random.default_rng(2).random((1000, 8))
    truth = simulate(points, np.linspace(0, 1, 30), roughness)
    found = pmc.Emulator(idata).predict(points)
    errors = found["mean"].values - truth
    shares = errors.std() / ensemble.scale[0], np.mean(np.abs(errors) < 1.96 * found["sd"].values)
    parameters = [idata.posterior[name] for name in ensemble.bounds if name in idata.posterior]
    worst_gap = max(abs(float((draws.mean() - TRUTH) / draws.std())) for draws in parameters)
    return seconds, smallest_ess(parameters), worst_gap, shares


def large_ensemble():
    """Three experiments identify the inputs. The five components of one leave them on a thin, branching ridge."""
    header(
        "20,000 runs, 8 inputs, all the defaults",
        "CPU s (target 600)",
        "Peak GB (target 4)",
        "Least effective size",
        "Farthest mean from the truth",
        "Held-out error; coverage of 95% intervals",
    )
    for label, experiments in {"Three experiments": 3, "One experiment": 1}.items():
        (seconds, size, gap, shares), peak = in_new_process(_large_ensemble, experiments)
        held_out = "; ".join(f"{share:.1%}" for share in shares)
        row(label, f"{seconds:.0f}", f"{peak:.2f}", f"{size:.0f}", f"{gap:.1f} sd", held_out)
