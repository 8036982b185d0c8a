"""What makes two runs the same run, so that a checkpoint is never continued with another model."""

from pathlib import Path
from typing import Any

import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.step_methods.compound import BlockedStep
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import applys_between

from pymc_calib.models.fit import NOTES, SMOOTH_FLAG, TERM_RECORD
from pymc_calib.sampling.fingerprints import GraphHasher, fingerprint, stored_name
from pymc_calib.storage.records import Record

_SHOWN_ARGUMENTS = ("random_seed", "chains", "tune", "steps")
_NOT_SETTINGS = {"model", "rng", "initial_point"}
_MOST_DIFFERENCES_SHOWN = 8


def run_identity(
    model: pm.Model, steps: list[BlockedStep], initvals: list[dict[str, Any]], *, seed: int, tune: int
) -> Record:
    """Return a run's arguments, and a hash of each part of its model under a label that users recognise."""
    parts = _data_outside_the_graph(model) | _model_parts(model) | _step_settings(steps)
    if any(initvals):
        parts["initvals"] = fingerprint(initvals)
    return {
        "random_seed": seed,
        "chains": len(initvals),
        "tune": tune,
        "steps": step_names(steps),
        "parts": parts,
    }


def step_names(steps: list[BlockedStep]) -> list[str]:
    return [f"{_name_of(step)}({', '.join(value.name for value in step.vars)})" for step in steps]


def differences_between(saved: Record, current: Record) -> list[str]:
    """Name what differs between two identities."""
    differences = [
        f"{name} (saved with {saved[name]}, now {current[name]})"
        for name in _SHOWN_ARGUMENTS
        if saved[name] != current[name]
    ]
    labels = saved["parts"] | current["parts"]
    return differences + [
        label for label in labels if saved["parts"].get(label) != current["parts"].get(label)
    ]


def refuse_another_run(differences: list[str], folder: Path, advice: str = "") -> None:
    if differences:
        more = len(differences) - _MOST_DIFFERENCES_SHOWN
        listed = "; ".join(differences[:_MOST_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise ValueError(
            f"The checkpoint in {folder} belongs to another run. What differs: {listed}. It was left as it "
            f"was. Repeat the original call to continue it, or choose another folder.{advice}"
        )


def _model_parts(model: pm.Model) -> dict[str, str]:
    hasher = GraphHasher(named=model.named_vars.values())
    parts = {}
    for rv in model.free_RVs:
        parts[f"the prior of {rv.name!r}"] = hasher.definition(
            rv, *_untransformed(model, rv), *_own_density(model, rv)
        )
    for rv in model.observed_RVs:
        parts[f"the observed data {rv.name!r}"] = hasher.definition(model.rvs_to_values[rv])
        parts[f"the likelihood of {rv.name!r}"] = hasher.definition(rv, *_own_density(model, rv))
    for kind, variables in [
        ("data", [own for own in model.data_vars if _is_part_of_the_model(str(own.name))]),
        ("Potential", model.potentials),
        ("Deterministic", model.deterministics),
    ]:
        parts |= {f"the {kind} {variable.name!r}": hasher.definition(variable) for variable in variables}
    for dim, labels in model.coords.items():
        parts[f"the coordinates of {dim!r}"] = fingerprint([str(label) for label in labels or ()])
    return parts


def _is_part_of_the_model(data: str) -> bool:
    return not (data.endswith((SMOOTH_FLAG, NOTES)) or TERM_RECORD in data)


def _untransformed(model: pm.Model, rv: Variable) -> list[Variable]:
    """Return the graph of a variable's transform, whose bounds can be narrower than its distribution's."""
    transform = model.rvs_to_transforms[rv]
    return [] if transform is None else [transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)]


def _own_density(model: pm.Model, rv: Variable) -> list[Variable]:
    """Return the log density of a CustomDist, which its random variable does not show."""
    return model.logp([rv], sum=False) if isinstance(rv.owner.op, CustomDistRV | CustomSymbolicDistRV) else []


def _data_outside_the_graph(model: pm.Model) -> dict[str, str]:
    hashes: dict[str, list[str]] = {}
    for node in applys_between([], list(model.named_vars.values())):
        for label, digest in getattr(node.op, "fingerprint", dict)().items():
            hashes.setdefault(label, []).append(digest)
    return {label: fingerprint(sorted(digests)) for label, digests in hashes.items()}


def _name_of(step: BlockedStep) -> str:
    return stored_name(step).rpartition(".")[2]


def _step_settings(steps: list[BlockedStep]) -> dict[str, str]:
    parts = {}
    for step in steps:
        if hasattr(step, "settings"):
            settings = step.settings()
        else:
            (_, *positional), keywords = step.__getnewargs_ex__()
            settings = {f"argument {2 + count}": value for count, value in enumerate(positional)} | keywords
        owner = f"{_name_of(step)} for {step.vars[0].name!r}"
        for name in sorted(settings.keys() - _NOT_SETTINGS):
            parts[f"the setting {name!r} of {owner}"] = fingerprint(settings[name])
    return parts
