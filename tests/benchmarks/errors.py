"""Coverage under bias and correlated errors: ``python -m tests.benchmarks.errors FOLDER PART [SEEDS]``.

FOLDER holds the problems' generators, ``errors.py`` and ``hard.py``. PART is biased, forecast, runoff, runoff_400 or
long. Each model is the default. The posteriors of biased come from importance sampling, which is far quicker than
chains, and the others from one short chain.
"""

import importlib
import resource
import sys
import time
from pathlib import Path

import arviz as az
import numpy as np
from scipy import special, stats

import pymc_calib as pmc
from pymc_calib.models.likelihood import likelihood_terms
from tests.problems import sample_quietly

ROUND, DRAWS = 400, 400


def likelihood_of(model):
    (node,) = likelihood_terms(model).values()
    return node.op.likelihood


def posterior(model):
    """Return resampled draws of a model of one experiment with default priors, and their effective number."""
    likelihood, rng = likelihood_of(model), np.random.default_rng(0)
    inputs, terms = likelihood.forward.inputs, likelihood.observed.terms
    priors = {name: prior for name, prior in terms.priors.items() if len(prior.centre)}
    ends = np.cumsum([len(inputs.names), *(len(prior.centre) for prior in priors.values())])

    def named(scores):
        first, *others = np.hsplit(scores, ends[:-1])
        return special.ndtr(first), {
            name: priors[name].at(own) for name, own in zip(priors, others, strict=True)
        }

    def log_weights(scores, proposal):
        unit, values = named(scores)
        shape = terms.shape(values) if terms.size else unit[:, :0]
        packed = np.hstack([unit, np.zeros((len(unit), 1)), values["noise_precision"], shape])
        with np.errstate(all="ignore"):
            logp = likelihood.observed_logp(likelihood.forward, packed)
        return logp - (scores**2).sum(axis=1) / 2 - proposal.logpdf(scores)

    def effective(weights):
        return 1 / (special.softmax(weights) ** 2).sum()

    centre, spread, settled = np.zeros(ends[-1]), np.eye(ends[-1]), 0
    for _ in range(40):
        proposal = stats.multivariate_t(centre, spread, df=4)
        scores = proposal.rvs(ROUND, rng)
        weights = log_weights(scores, proposal)
        power = next(own for own in 0.7 ** np.arange(99) if effective(own * weights) > ROUND / 8)
        shares = special.softmax(power * weights)
        centre, spread = shares @ scores, np.cov(scores.T, aweights=shares)
        if (settled := settled + (power > 0.6)) == 3:
            break
    for _ in range(3):
        proposal = stats.multivariate_t(centre, 1.2 * spread, df=4)
        scores = proposal.rvs(4 * ROUND, rng)
        if effective(weights := log_weights(scores, proposal)) > 80:
            break
        shares = special.softmax(0.7 * weights)
        centre, spread = shares @ scores, np.cov(scores.T, aweights=shares)
    unit, values = named(scores[rng.choice(len(scores), DRAWS, p=special.softmax(weights))])
    draws = {f"calib_{name}": own for name, own in values.items()}
    return draws | dict(inputs.from_unit(unit).items()), effective(weights)


def emulated(case):
    return pmc.Emulator.fit(pmc.Ensemble(case.design, case.outputs, index=case.index, bounds=case.bounds))


def model_of(emulator, case):
    observations = pmc.Observations(case.observations, index=case.observed_index, sd=case.sd)
    return pmc.calibration_model(emulator, observations)


def least_effective(result, names):
    return az.ess(result, var_names=list(names)).to_dataset().to_dataarray().min().item()


def covered(draws, values):
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return (lower <= values) & (values <= upper)


def biased(problems, seeds):
    rows = {("bump", 0): []} | {(shape, size): [] for shape in ("wave", "bump", "walk") for size in (2, 6)}
    for seed in range(seeds):
        sound = problems.biased(seed, size=0)
        emulator = emulated(sound)
        for (shape, size), own in rows.items():
            case = problems.biased(seed, shape, size) if size else sound
            draws, effective = posterior(model := model_of(emulator, case))
            theta = np.column_stack([draws[name] for name in case.bounds])
            width = (theta.std(axis=0) / case.std).mean()
            own.append(
                [
                    covered(theta, case.truth).mean(),
                    likelihood_of(model).observed.form.process,
                    width,
                    effective,
                ]
            )
    for (shape, size), own in rows.items():
        (coverage, added), (width, effective) = np.mean(own, axis=0)[:2], np.median(own, axis=0)[2:]
        print(
            f"{shape if size else 'none'} {size}: {coverage:.0%} covered, added in {added:.0%}, "
            f"width {width:.2f}, {effective:.0f} effective"
        )


def forecasts(cases):
    rows = []
    for case in cases:
        start = time.process_time()
        model = model_of(emulated(case), case)
        result = sample_quietly(model, draws=150, tune=50, chains=1)
        theta = np.column_stack([result["posterior"][name][0] for name in case.bounds])
        effective = least_effective(result, case.bounds)
        (days, later), form = case.extra["later"], likelihood_of(model).observed.form
        drawn = pmc.predict(result, index=days, random_seed=0)["observation"].values[0, :, 0]
        exact, whole = case.simulator(case.truth[None], days)[0], len(days) // 30 * 30
        inside, is_low = covered(drawn, later), exact < np.median(exact)
        months = covered(
            *(own[..., :whole].reshape(*own.shape[:-1], -1, 30).mean(-1) for own in (drawn, later))
        )
        distance = np.abs((theta.mean(axis=0) - case.truth) / theta.std(axis=0)).max()
        rows.append([inside[is_low].mean(), inside[~is_low].mean(), months.mean(), distance <= 3])
        print(
            np.round(rows[-1][:3], 2),
            f"{distance:.1f} sds off, {effective:.0f} effective of 150, {time.process_time() - start:.0f} s",
            dict(form.evidence),
            flush=True,
        )
    print("low {:.0%}, high {:.0%}, 30-day means {:.0%}, within 3 sds {:.0%}".format(*np.mean(rows, axis=0)))


def long(problems):
    """Time a short chain with the process, after one that compiles."""
    for count in (100, 1000, 10_000):
        days, design = (
            np.arange(float(count)),
            pmc.latin_hypercube({"a": (0, 2), "b": (0, 2)}, 20, random_seed=0),
        )
        shapes = 3 * np.array([np.sin(days / 9), np.cos(days / 4)])
        measured = shapes.sum(axis=0) + problems.autoregressive(np.random.default_rng(0), count, 0.95)
        start = time.process_time()
        ensemble = pmc.Ensemble(design, design.to_numpy() @ shapes, index=days)
        model = pmc.calibration_model(ensemble, pmc.Observations(measured, index=days))
        built = time.process_time()
        result = sample_quietly(model, draws=200 if count > 100 else 5, tune=50, chains=1)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        times = f"built in {built - start:.1f} s, sampled in {time.process_time() - built:.1f} s"
        effective, form = least_effective(result, "ab"), likelihood_of(model).observed.form
        print(f"{count:,}: {times}, {effective:.0f} effective, {memory:.2f} GB", form, flush=True)


if __name__ == "__main__":
    folder, part, *rest = sys.argv[1:]
    if not (Path(folder) / "errors.py").exists():
        sys.exit(f"Skipped: {folder} does not hold the problems.")
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    problems, seeds = importlib.import_module("errors"), int(rest[0]) if rest else 10
    parts = {
        "biased": lambda: biased(problems, seeds),
        "forecast": lambda: forecasts(map(problems.forecast, range(seeds))),
        "runoff": lambda: forecasts(map(problems.runoff, range(seeds))),
        "runoff_400": lambda: forecasts(problems.runoff(seed, 400) for seed in range(seeds)),
        "long": lambda: long(problems),
    }
    parts[part]()
