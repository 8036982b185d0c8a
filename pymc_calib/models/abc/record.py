"""What a result carries of a synthetic, kernel or learned likelihood, and reading it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_calib.data.messages import listed
from pymc_calib.data.pairing import labels_of
from pymc_calib.learning.density import LearnedDensity
from pymc_calib.models.abc.term import Summary, summarise
from pymc_calib.models.fit import TERM_RECORD, attach_record, detach_record
from pymc_calib.storage.records import Record

_INPUTS = "calib_inputs_of_"


def attach_term(
    name: str,
    kind: str,
    data: np.ndarray,
    summary: Summary | None,
    dims: str | Sequence[str] | None,
    own: Record,
) -> None:
    """Store in the enclosing model what the analyses need of its observed variable ``name``."""
    record = {
        "kind": kind,
        "data": data,
        "is_summarised": summary is not None,
        "statistics": summarise(data.copy(), summary),
        "labels": statistic_labels(data, summary, dims),
    }
    attach_record(record | own, version=2, name=TERM_RECORD + name)


def input_sources(name: str, parts: list, flat: pt.TensorVariable) -> list[str]:
    """Name the variables whose draws are a term's inputs, adding one if the model records none."""
    model = pm.modelcontext(None)
    recorded = model.root.free_RVs + model.root.deterministics
    if all(any(part is own for own in recorded) for part in parts):
        return [part.name for part in parts]
    return [str(pm.Deterministic(_INPUTS + name, flat).name)]


def statistic_labels(
    data: np.ndarray, summary: Summary | None, dims: str | Sequence[str] | None
) -> list[str] | None:
    if summary is not None:
        statistics = summary(data.copy())
        labels = labels_of(statistics) if np.ndim(statistics) == 1 else None
    elif dims and data.ndim == 1:
        labels = pm.modelcontext(None).coords.get(dims if isinstance(dims, str) else dims[0])
    else:
        labels = None
    return None if labels is None else [str(label) for label in labels]


@dataclass(frozen=True, eq=False)
class StoredTerm:
    """One likelihood of a result. ``posterior`` and ``sample_stats`` lead with the dimensions chain and draw."""

    name: str
    record: Record
    observed: np.ndarray
    posterior: xr.Dataset
    sample_stats: xr.Dataset

    @property
    def kind(self) -> str:
        """Either "synthetic", "kernel" or "learned"."""
        return self.record["kind"]

    @property
    def labels(self) -> np.ndarray:
        labels = self.record["labels"]
        return np.arange(len(self.observed)) if labels is None else np.array(labels)

    @property
    def tolerance_sd(self) -> np.ndarray:
        return self.record.get("tolerance_sd", np.zeros(len(self.observed)))

    @cached_property
    def density(self) -> LearnedDensity:
        return LearnedDensity.from_record(self.record["density"])

    @property
    def inputs(self) -> np.ndarray:
        """The simulator's inputs, shaped (chain, draw, input)."""
        if self.kind != "learned":
            return self.sampled("inputs")
        if lost := [source for source in self.record["inputs"] if source not in self.posterior]:
            raise ValueError(
                f"The posterior has lost {listed(lost)}, which {self.name!r} takes as its inputs."
            )
        parts = (self.posterior[source].to_numpy() for source in self.record["inputs"])
        return np.dstack([part.reshape(*part.shape[:2], -1) for part in parts]).astype(float)

    def sampled(self, what: str) -> np.ndarray:
        """Return what an ABC step recorded of this term at each draw."""
        if (key := f"{self.name}_{what}") not in self.sample_stats:
            raise ValueError(
                f"This result lacks the sampler statistic {key!r}: it has lost its sample_stats, or its run was "
                "begun by the first release. Use pm.sample_posterior_predictive with the model."
            )
        return self.sample_stats[key].to_numpy()


def term_records(result: xr.DataTree) -> dict[str, str]:
    """Return the variable that holds each such likelihood's record, by the likelihood's name."""
    keys = map(str, result["constant_data"].data_vars) if "constant_data" in result.children else ()
    return {key.replace(TERM_RECORD, "", 1): key for key in keys if TERM_RECORD in key}


def read_term(result: xr.DataTree, posterior: xr.Dataset, name: str | None) -> StoredTerm:
    found = term_records(result)
    matches = [own for own in found if name is None or f"::{own}".endswith(f"::{name}")]
    if name not in found and len(matches) != 1:
        problem = "This result holds several likelihoods" if name is None else f"Unknown name: {name!r}"
        raise ValueError(f"{problem}. Set name= to one of {listed(found)}.")
    name = name if name in found else matches[0]
    record = detach_record(result["constant_data"][found[name]].to_numpy())
    stats = result["sample_stats"].to_dataset() if "sample_stats" in result.children else xr.Dataset()
    if stats and "chain" not in stats.dims:
        stats = stats.expand_dims("chain")
    stats = stats.transpose("chain", "draw", ..., missing_dims="ignore")
    return StoredTerm(name, record, _observed(result, name, record), posterior, stats)


def _observed(result: xr.DataTree, name: str, record: Record) -> np.ndarray:
    """Return the observed statistics, of the data that ``pm.observe`` may have put in place of the recorded ones."""
    groups = result.children
    data = groups["observed_data"].get(name) if "observed_data" in groups else None
    if data is None or np.array_equal(data.to_numpy().ravel(), record["data"].ravel()):
        return record["statistics"]
    if record["is_summarised"]:
        raise ValueError(
            f"The data of {name!r} were replaced after its likelihood was built, and a result does not hold the "
            "summary that would give their statistics. Build the likelihood with those data."
        )
    return data.to_numpy().astype(float).ravel()
