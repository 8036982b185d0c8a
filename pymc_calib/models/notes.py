"""What a result says of itself: its units, its observations as a table, and what the defaults chose.

The notes are a record of their own, which is no part of a checkpoint's identity.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pymc as pm
import xarray as xr

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.coordinates import added_to_group, observed_table, prefixed
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.units import Units
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.forward.model import ForwardModel
from pymc_calib.models.fit import NOTES, attach_record, detach_record
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.pymc_calls import Refusals, with_advice
from pymc_calib.simulators.pymc_private import watch_calls
from pymc_calib.storage.records import Record

_TREATMENTS = {
    "sampled": "sampled with the parameters",
    "modular": "drawn from an earlier fit to the runs",
    "fixed": "fixed before sampling",
}


def attach_notes(
    forward: ForwardModel,
    observed: ObservationModel | None,
    record: Record,
    units: Units,
    treatment: str,
    origins: Record,
) -> None:
    """Store the notes in the enclosing model, beside its ``record``. The ``origins`` are those of its priors."""
    choices, variables = _emulator(forward, treatment), dict[str, Record]()
    for name, source in record["parameters"].items():
        if isinstance(source, str) and source.startswith(pm.modelcontext(None).prefix):
            variables[source] = {"long_name": name} | ({"units": text} if (text := units.of(name)) else {})
    table = None
    if observed:
        choices |= _errors(observed) | _priors(record.get("region", {}), origins["note"])
        if rank := observed.condensed_rank:
            choices["experiments"] = f"{observed.n_experiments} condensed, through {rank} inducing entries"
        theirs = observed.observations._units.within(forward.inputs.names, forward.outputs.index)
        units = units.joined(theirs, "the observations")
        table = observed_table(forward.inputs, observed.aligned, units).to_dict(data="array")
        if "simulator" in record:
            variables[record["simulator"]["outputs"]] = next(iter(table["data_vars"].values()))["attrs"]
    notes = {
        "units": asdict(units),
        "choices": choices,
        "variables": variables,
        "observed": table,
        "origins": origins,
    }
    attach_record(notes, version=1, name=NOTES)
    sources = {name: own for name, own in record["parameters"].items() if isinstance(own, str)}
    spread = tuple(record.get("region", {}).get("emulated", ()))
    watch_calls(pm.modelcontext(None), NOTES, Refusals(forward.inputs, sources, spread))


def _emulator(forward: ForwardModel, treatment: str) -> dict[str, str]:
    if isinstance(forward, ExactSimulator):
        return {"emulator": "none: the simulator is called itself"}
    choices = {
        "emulator": "; ".join([counted(forward.n_components, "component"), *forward.describe()]),
        "hyperparameters": _TREATMENTS[treatment],
    }
    with suppress(NotImplementedError):  # A forward model need not have runs.
        count = len(forward.all_runs.failures)
        choices["runs"] = f"{forward.all_runs.n_runs} used" + f"; {count} failed or set aside" * bool(count)
    return choices


def _errors(observed: ObservationModel) -> dict[str, str]:
    form, shapes, nu = observed.form, observed.discrepancy, observed.observations.nu

    def because(term: str) -> str:
        return (
            f" (chosen by the data: log Bayes factor {form.evidence[term]:g})"
            if term in form.evidence
            else ""
        )

    bias = [f"{counted(shapes.n_shapes, 'shape')} ({shapes.kind})"] if shapes else []
    noise = [
        "stated" if observed.has_stated_errors else "not stated",
        *([f"Student's t with {nu:g} degrees of freedom"] if nu else []),
        *([f"groups {listed(observed.aligned.noise_group_labels)}"] if observed.n_groups > 1 else []),
    ]
    if form.growth or "growth" in form.evidence:
        noise.append(f"{'grows' if form.growth else 'does not grow'} with the output{because('growth')}")
    return {
        "discrepancy": (" and ".join(bias + ["a process"] * form.process) or "none") + because("process"),
        "noise": "; ".join(noise),
    }


def _priors(region: Record, earlier: str) -> dict[str, str]:
    texts = {
        "constraint": str(Constraint(region.get("stated", ()))),
        "runs_region": str(Constraint(region.get("found", ()))),
        "prior_from_earlier_result": earlier,
    }
    return {key: text for key, text in texts.items() if text}


def with_notes(result: xr.DataTree, constant_data: Mapping[str, np.ndarray]) -> xr.DataTree:
    """Write the notes that a model's data hold into its result's attributes and ``observed_data``."""
    for key, words in constant_data.items():
        name, _, own = key.rpartition("::")
        if own != NOTES:
            continue
        notes, posterior = detach_record(words), result["posterior"]
        choices = {key.removesuffix(NOTES) + choice: text for choice, text in notes["choices"].items()}
        for node in (result, posterior):
            node.attrs |= choices
        for variable in notes["variables"].keys() & set(posterior.data_vars):
            posterior[variable].attrs |= notes["variables"][variable]
        if notes["observed"]:
            table = prefixed(xr.Dataset.from_dict(notes["observed"]), name)
            result["observed_data"] = xr.DataTree(added_to_group(result, "observed_data", table))
    return with_advice(result)
