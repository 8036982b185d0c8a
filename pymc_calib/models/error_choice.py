"""Whether the data ask for a discrepancy, and for errors that grow with the output.

The forward model is linearised where its *mean* fits best, and its covariance is held at what it is there. So no form
can explain a misfit by moving to where the emulator is vaguest. The parameters then integrate out exactly, and the few
hyperparameters by importance sampling with a fixed seed. What is left is each form's marginal likelihood.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, eye_array

from pymc_calib.data.input_prior import points_within
from pymc_calib.data.messages import listed
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.pairing import in_order
from pymc_calib.forward.model import ForwardModel
from pymc_calib.gp.correlated import Comparison, ErrorSettings, Prediction
from pymc_calib.gp.evidence import LogDensities, log_evidence
from pymc_calib.models.best_fit import BestFit, Unknowns
from pymc_calib.models.error_form import ErrorForm
from pymc_calib.models.graphs import check_fits
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.priors import Priors
from pymc_calib.models.region import Region
from pymc_calib.storage.records import Record

# A term is added if it makes the data this much likelier: "positive" evidence, for Kass and Raftery (1995).
BAYES_FACTOR = 3.0
_N_POINTS = 1024  # Of the prior, to see whether it reaches the failed runs.
_DENSITY_BUDGET = 7e-4  # The estimated seconds of one density, above which the data are summarised.
_FEWEST_ROWS = 128  # A dense factor of so many is within that budget.
_NUMBERS_PER_BATCH = 400_000

type Flags = tuple[bool, ...]


def choose_errors(
    observed: ObservationModel,
    forward: ForwardModel,
    priors: Priors,
    parameters: Record,
    region: Region,
    *,
    may_add_process: bool,
) -> ObservationModel:
    """Return the model with the terms that the data ask for.

    ``forward`` is at its starting hyperparameters, and ``parameters`` is the record of ``add_parameters``
    in the enclosing model.
    """
    if not (terms := tested_terms(observed, priors, may_add_process=may_add_process)):
        return observed
    fixed = fixed_values(observed, priors)
    with np.errstate(all="ignore"):
        prediction = BestFit(observed, forward, Unknowns(observed, parameters, region)).linearised()
        if prediction is None:
            return observed
        forms = forms_of(observed, terms)
        models = {flags: observed.with_form(form) for flags, form in forms.items()}
        weights = _affordable(models[(True,) * len(terms)])
        found = {
            flags: log_evidence(*_density(own, prediction, weights, fixed)) for flags, own in models.items()
        }
    if not np.isfinite(list(found.values())).all():
        return observed
    return observed.with_form(best_form(forms, found, terms)[1])


def forms_of(observed: ObservationModel, terms: list[str]) -> dict[Flags, ErrorForm]:
    """Return the forms with and without each of the ``terms``."""
    return {
        flags: ErrorForm.from_record(observed.form.to_record() | dict(zip(terms, flags, strict=True)))
        for flags in product((False, True), repeat=len(terms))
    }


def best_form(
    forms: Mapping[Flags, ErrorForm], found: Mapping[Flags, float], terms: list[str]
) -> tuple[Flags, ErrorForm]:
    """Choose by the log marginal likelihoods that were ``found``, and note each term's evidence."""
    best = max(found, key=lambda flags: found[flags] - sum(flags) * math.log(BAYES_FACTOR))
    evidence = {
        term: round(
            float(found[*best[:at], True, *best[at + 1 :]] - found[*best[:at], False, *best[at + 1 :]]), 1
        )
        for at, term in enumerate(terms)
    }
    return best, replace(forms[best], evidence={**forms[best].evidence, **evidence})


def tested_terms(observed: ObservationModel, priors: Priors, *, may_add_process: bool) -> list[str]:
    """Name the terms that the user's options leave to the data."""
    is_learnt = not (observed.has_stated_errors or priors.is_published) and priors.noise_precision is None
    return ["process"] * may_add_process + ["growth"] * (is_learnt and not observed.aligned.space.log.all())


def refuse_unspread(observed: ObservationModel, fit: BestFit, parameters: Record, region: Region) -> None:
    """Refuse a best fit among the failed runs, if they fail along a variable of the user's, which cannot be spread."""
    if (zone := region.zone) is None:
        return
    spread, inputs = parameters.get("region", {}).get("emulated", ()), observed.forward.inputs
    sampled = [name for name, source in parameters["parameters"].items() if isinstance(source, str)]
    if not (own := [name for name in sampled if inputs.find(name) in zone.columns and name not in spread]):
        return
    unknowns = Unknowns(observed, parameters, region)
    allowed = points_within(unknowns.violation, _N_POINTS, unknowns.size, np.random.default_rng(0))
    if not zone.holds(unknowns(allowed)).any():
        return
    with np.errstate(all="ignore"):
        best = fit.search()
    if best is not None and zone.chance(*zone.gaps(unknowns(best[None])), np).any():
        raise ValueError(
            f"Runs fail where {zone.describe(inputs)}, and the observations point there, where no run shows what the "
            f"simulator does. The posterior must be spread over that region, which cannot be done to a variable of "
            f"your own model. Give {listed(own)} a distribution instead, such as pm.Normal.dist(0, 1). Or mend the "
            "simulator and add runs there; or, if those inputs are impossible, rule them out with constraint=."
        )


def fixed_values(observed: ObservationModel, priors: Priors) -> dict[str, np.ndarray]:
    """Return the hyperparameters that the user fixed. For any other prior of theirs, the default stands in."""
    labels, fixed = observed.aligned.noise_group_labels, {}
    for name, shape in (("noise_precision", (len(labels),)), ("discrepancy_precision", ())):
        if isinstance(given := getattr(priors, name), np.ndarray | pd.Series):
            values = np.asarray(in_order(given, labels, what := f"Priors({name}=...)"))
            check_fits(values.shape, shape, what)
            fixed[name] = np.broadcast_to(values, shape).ravel()
    if isinstance(given := priors.discrepancy_correlation, np.ndarray):
        check_fits(
            given.shape,
            shape := (len(observed.aligned.control_names),),
            "Priors(discrepancy_correlation=...)",
        )
        fixed["discrepancy_beta"] = np.abs(4 * np.log(np.broadcast_to(given, shape)))
    return fixed


def _affordable(observed: ObservationModel) -> csr_array:
    """Return the weights (rows, N) of what is compared: each entry, or in a large problem a summary."""
    count, stride = len(observed.aligned.values), 1
    weights = eye_array(count, format="csr")
    while observed.errors.averaged(weights).seconds > _DENSITY_BUDGET:
        if count > _FEWEST_ROWS:
            count = max(count // 2, _FEWEST_ROWS)
        elif stride < observed.n_experiments:
            stride *= 2
        else:
            break
        weights = _summary(observed, np.flatnonzero(observed.aligned.experiment % stride == 0), count // 2)
    return weights


def _summary(observed: ObservationModel, rows: np.ndarray, count: int) -> csr_array:
    """Keep a patch of ``count`` entries, which shows the noise, and as many means of the others, which show a bias."""
    aligned = observed.aligned
    cells = np.column_stack([aligned.experiment, aligned.index.series, aligned.noise_group])[rows]
    along = aligned.index.coordinates[rows]
    spans = np.ptp(along, axis=0)
    along = (along - along.min(axis=0))[:, spans > 0] / spans[spans > 0]
    n_bins = max(1.0, count / len(np.unique(cells, axis=0))) ** (1 / max(along.shape[1], 1))
    distances = np.linalg.norm(along - 0.5, axis=1) + (cells != cells[len(rows) // 2]).any(axis=1) * len(
        spans
    )
    alone = np.zeros(len(rows))
    alone[np.argsort(distances, kind="stable")[:count]] = 1 + np.arange(min(count, len(rows)))
    keys = np.column_stack([cells, np.floor(along * int(n_bins) * (1 - 1e-9)), alone])
    _, mean_of, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return csr_array((1 / sizes[mean_of], (mean_of, rows)), shape=(len(sizes), len(aligned.values)))


def _density(
    observed: ObservationModel, prediction: Prediction, weights: csr_array, fixed: Mapping[str, np.ndarray]
) -> tuple[LogDensities, int]:
    """Return the log likelihood of some means, as a function of the hyperparameters' normal scores; and their count."""
    errors, terms, first = (
        observed.errors.averaged(weights),
        observed.terms,
        weights.indices[weights.indptr[:-1]],
    )
    kept, space = np.unique(observed.aligned.experiment[first]), observed.aligned.space
    space = OutputSpace(space.index.take(first), center=weights @ space.center, scale=weights @ space.scale)
    mean, basis = prediction.mean @ weights.T, (weights @ prediction.basis[0])[None]
    covariance, spread = (
        prediction.covariance[..., kept[:, None], kept],
        np.asarray(prediction.spread) @ weights.T,
    )
    free = {name: prior for name, prior in terms.priors.items() if name not in fixed}
    ends = np.cumsum([0, *(len(prior.centre) for prior in free.values())])

    def of_batch(scores: np.ndarray) -> np.ndarray:
        values = {name: np.outer(np.ones(len(scores)), own) for name, own in fixed.items()}
        values |= {
            name: free[name].at(own) for name, own in zip(free, np.hsplit(scores, ends[1:]), strict=False)
        }
        shape = terms.shape(values) if terms.size else scores[:, :0]
        settings = ErrorSettings(values["noise_precision"], terms.process(shape), terms.bend(shape, space))
        many = Prediction(
            mean.repeat(len(scores), axis=0), basis, covariance.repeat(len(scores), axis=1), spread
        )
        return Comparison(errors, many, settings).logp

    def log_likelihoods(scores: np.ndarray) -> np.ndarray:
        step = max(1, _NUMBERS_PER_BATCH // errors.numbers_per_set)
        return np.concatenate(
            [of_batch(scores[start : start + step]) for start in range(0, len(scores), step)]
        )

    return log_likelihoods, int(ends[-1])
