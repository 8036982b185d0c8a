"""The check of a synthetic, kernel or learned likelihood: the observed statistics, and the likelihood's own tests."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.analysis.check.model import check_model
from pymc_calib.analysis.check.report import CalibrationCheck, Finding, first_few
from pymc_calib.analysis.stochastic import needed, predict_statistics, successful, term_of
from pymc_calib.data.messages import counted
from pymc_calib.learning.trust import self_test
from pymc_calib.models.abc.record import StoredTerm
from pymc_calib.steps.abc.findings import refusals, tuning_findings
from pymc_calib.steps.abc.probes import SIGNIFICANCE, reach_among

_INTERVAL = (0.05, 0.95)
_LARGE_SHARE = 1 / 3  # Without it, the posterior would be about a fifth narrower.
_NOTABLE_DISTORTION = 0.1  # A statistic closer than this to normal is not weighed at all.
_FEWEST_RUNS = 20  # With fewer, none lies beyond the interval.


@dataclass(frozen=True, eq=False, repr=False)
class StochasticCheck(CalibrationCheck):
    """The check of a stochastic simulator. ``likelihood`` maps its diagnostics to their values."""

    likelihood: dict[str, float] = field(default_factory=dict)

    def _subject(self) -> str:
        about, count = self.observations.attrs, self.observations.sizes["output"]
        return f"the {about['kind']} likelihood {about['name']!r}, of {counted(count, 'statistic')}"

    def _tables(self) -> list[pd.DataFrame]:
        table = self.observations.drop_dims("source").to_dataframe()
        return [*super()._tables(), table.rename_axis(index=None, columns="statistic")]

    def _summaries(self) -> list[str]:
        return [f"{name:<18} {value:.3g}" for name, value in self.likelihood.items()]


def check_stochastic(
    idata: xr.DataTree, observations: object, simulator: object, name: str | None
) -> CalibrationCheck:
    term, rng = term_of(idata, name, observations=observations), np.random.default_rng(0)
    if term.kind != "learned" and f"{term.name}_statistics" not in term.sample_stats:
        return check_model(idata)  # The first release began this run, and recorded no statistics.
    thinned = term_of(idata, name, thin=True)
    predicted = predict_statistics(thinned, needed(term, simulator), rng)
    table, reach = _compared(predicted)
    diagnostics, of_likelihood = _of_learned(thinned, rng) if term.kind == "learned" else _of_estimated(term)
    failure_share = float(predicted["simulator"].isnull().any("output").mean())
    variances = table["variance"]
    share = (variances / variances.sum("source")).mean("output").rename("variance_share")
    general = check_model(idata)
    findings = general.findings + of_likelihood + _of_statistics(table, reach, failure_share, share)
    return StochasticCheck(
        sorted(findings, key=lambda finding: not finding.is_warning),
        general.parameters,
        observations=table.assign_attrs(name=term.name, kind=term.kind),
        variance_share=share,
        likelihood={"reach": reach, "failure_share": failure_share} | diagnostics,
    )


def _compared(predicted: xr.Dataset) -> tuple[xr.Dataset, float]:
    """Return a row for each statistic, and the p-value of the observed ones among the predicted."""
    observed, runs = predicted["observed"].to_numpy(), successful(predicted["observation"])
    lower, middle, upper, scores, noise = np.full((5, len(observed)), math.nan)
    reach = math.nan
    if len(runs) >= _FEWEST_RUNS:
        lower, middle, upper = np.quantile(runs, [_INTERVAL[0], 0.5, _INTERVAL[1]], axis=0)
        (scores, reach), noise = reach_among(observed, runs), successful(predicted["simulator"]).var(axis=0)
    columns = {"observed": observed, "predicted": middle, "lower": lower, "upper": upper, "residual": scores}
    table = xr.Dataset(
        {key: ("output", values) for key, values in columns.items()},
        {"output": predicted["output"].to_numpy(), "source": ["simulator", "tolerance"]},
    )
    return table.assign(
        variance=(("source", "output"), np.array([noise, predicted["tolerance"] ** 2]))
    ), reach


def _of_statistics(
    table: xr.Dataset, reach: float, failure_share: float, share: xr.DataArray
) -> list[Finding]:
    findings = []
    if reach < SIGNIFICANCE:
        scores = table["residual"].to_series()
        furthest = scores.abs().sort_values(ascending=False)
        furthest = furthest[furthest >= furthest.iloc[0] / 2].index
        message = (
            f"Runs from the posterior do not give the observed statistics (p = {reach:.1g}). The furthest, in sds: "
            f"{first_few([f'{label} ({scores[label]:+.1f})' for label in furthest])}. Check the units and order, "
            "widen the prior, or add what the simulator lacks, such as the measurement's noise."
        )
        findings.append(Finding("out_of_reach", message, tuple(furthest)))
    if failure_share:
        message = (
            f"{failure_share:.1%} of the runs from the posterior fail. That counts against their inputs, "
            "which is right only if a real experiment could have failed in the same way. If not, mend the simulator."
        )
        findings.append(Finding("failed_runs", message, is_warning=False))
    if (own := float(share.sel(source="tolerance"))) > _LARGE_SHARE:
        message = (
            f"epsilon adds {own:.0%} of the statistics' variance. Unless it stands for real errors of measurement, "
            "the posterior is wider than the data warrant: lower it, or use LearnedLikelihood, which needs none."
        )
        findings.append(Finding("tolerance", message, is_warning=False))
    return findings


def _of_learned(term: StoredTerm, rng: np.random.Generator) -> tuple[dict[str, float], list[Finding]]:
    inputs = term.inputs
    tested = self_test(term.density, term.observed, inputs.reshape(-1, inputs.shape[-1]), rng)
    return tested._asdict(), [Finding("untrusted", fault) for fault in tested.faults()]


def _of_estimated(term: StoredTerm) -> tuple[dict[str, float], list[Finding]]:
    stats = term.sample_stats
    last = stats.isel(draw=-1).mean("chain")
    diagnostics = {"distortion": float(last[f"{term.name}_distortion"])} if term.kind == "synthetic" else {}
    diagnostics |= {
        "missed_mass": float(stats["missed_mass"].isel(draw=-1).max()),
        "acceptance": float(stats["accepted"].mean()),
    }
    diagnostics |= {key: float(last[key]) for key in ("log_likelihood_sd", "smoothness")}
    refused = refusals(stats, [term.name])
    findings = [Finding(kind, message) for kind, message in refused.items()]
    findings += [
        Finding(kind, message, is_warning=kind == "modes")
        for kind, message in tuning_findings(stats).items()
        if kind not in refused
    ]
    distortion = diagnostics.get("distortion", 0.0)
    if "distortion" not in refused and not distortion < _NOTABLE_DISTORTION:
        message = (
            "Warm-up was too short to test whether the statistics are normal. Raise `tune`, or run pilot_check."
            if math.isnan(distortion)
            else f"The statistics are not quite normal, which misplaces about {distortion:.0%} of the posterior. "
            "LearnedLikelihood assumes no shape."
        )
        findings.append(Finding("distortion", message, is_warning=False))
    return diagnostics, findings
