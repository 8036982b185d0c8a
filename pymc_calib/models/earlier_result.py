"""What an earlier result says of its parameters, and of the model that they came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pymc_calib.data.constraints import Constraint
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names, safe_names
from pymc_calib.models.batches import Batch
from pymc_calib.models.distributions import LogUniform
from pymc_calib.models.fit import Fit, read_fit, stored_names
from pymc_calib.models.parameters import batches_of
from pymc_calib.models.priors import Priors
from pymc_calib.models.stored_priors import restored_distribution, restored_error_priors
from pymc_calib.storage.formats import FREE_VARIABLE_ATTRIBUTE, TERMS_ATTRIBUTE
from pymc_calib.storage.records import Record

_OUR_TERMS = ("calib_likelihood", "calib_bounds")


class Found(NamedTuple):
    """A parameter's draws (draws, 1 or experiments), and the calibration that it is an input of, if any."""

    draws: np.ndarray
    fit: Fit | None = None
    name: str = ""

    @property
    def is_fixed(self) -> bool:
        return self.fit is not None and self.name not in self.fit.sampled_names

    @property
    def key(self) -> str:
        """The free variable behind it."""
        assert self.fit
        return self.fit.origins["batches"][0][self.name]["variable"]


@dataclass(frozen=True, eq=False)
class EarlierResult:
    """``name`` is that of the new calibration. An earlier one of the same name is searched first."""

    result: xr.DataTree
    name: str

    def __post_init__(self) -> None:
        if "posterior" not in self.result.children:
            raise ValueError(
                "The result in parameters has no group posterior. Pass the whole DataTree that sampling returned."
            )
        names = (str(own).rpartition("::")[2] for own in self.result["posterior"].data_vars)
        if "calib_noise_precision" in names and not stored_names(self.result):
            raise ValueError(
                "The result in parameters has lost its constant_data group, which holds its runs and observations. "
                "Pass the whole DataTree that sampling returned."
            )

    @cached_property
    def _by_name(self) -> dict[str, Fit]:
        fits = {own: read_fit(self.result, own or None) for own in stored_names(self.result, inherited=True)}
        return {own: fit for own, fit in fits.items() if fit.observed}

    @property
    def fits(self) -> list[Fit]:
        """All its calibrations, with those that it has inherited in turn."""
        return list(self._by_name.values())

    @property
    def parameter_names(self) -> list[str]:
        names = dict.fromkeys(name for fit in self.fits for name in fit.parameter_sources)
        return [*names] or [*map(str, self.result["posterior"].data_vars)]

    def find(self, name: str) -> Found | None:
        """Look among the calibrations' inputs, the user's own before inherited ones, and then in the posterior."""
        for names in ([self.name], stored_names(self.result), self._by_name):
            if found := _among(name, [self._by_name[own] for own in names if own in self._by_name]):
                return found
        posterior = self.result["posterior"].to_dataset()
        at = match_names([name, safe_names([name], ())[name]], variables := list(posterior.data_vars)).max()
        if at < 0:
            return None
        values = posterior[variables[at]].transpose("chain", "draw", ..., missing_dims="ignore").to_numpy()
        count = posterior.sizes.get("chain", 1) * posterior.sizes["draw"]
        return Found(values.reshape(count, -1).astype(float))

    @cached_property
    def _priors(self) -> Record:
        """Each variable's stored prior, where some calibration has it."""
        origins = (own for fit in self.fits for batch in fit.origins["batches"] for own in batch.values())
        return {own["variable"]: own["prior"] for own in origins if own["prior"]}

    @cached_property
    def obstacle(self) -> str:
        """Why its model cannot be rebuilt, or nothing."""
        if (terms := self.result["posterior"].attrs.get(TERMS_ATTRIBUTE)) is None or not all(
            own.origins for own in self.fits
        ):
            return "it was not made by this version of pmc.sample"
        if others := [own for own in terms.split("; ") if own.rpartition("::")[2] not in _OUR_TERMS]:
            return f"its model has the term {listed(others)}, which a result does not store"
        variables = self.result["posterior"].data_vars
        free = {name for name, own in variables.items() if FREE_VARIABLE_ATTRIBUTE in own.attrs}
        keys = {key for fit in self.fits for _, _, own in _batches(fit) for key in own.values()}
        if lost := keys - (free & self._priors.keys()):
            return f"a result does not store a prior such as that of {listed(sorted(lost))}"
        if tied := [own for fit in self.fits for _, _, keys in _batches(fit) for own in tied_inputs(keys)]:
            return f"its inputs {listed(tied)} were one variable"
        if any(fit.origins["errors"] is None for fit in self.fits):
            return "a result does not store such priors as those of its errors"
        return ""

    def is_joint(self, key: str) -> bool:
        """Whether a variable's prior was itself fitted to the draws of a result."""
        return self._priors[key] == "joint"

    def prior(self, found: Found, inputs: InputSpace, name: str) -> Any:
        """Return a variable's prior, for the input ``name`` of some ``inputs``; None if it is the default there."""
        assert found.fit
        before = found.fit.forward.inputs
        (low, high), (old_low, old_high) = (
            own.bounds.get(key, (0.0, 0.0)) for own, key in ((inputs, name), (before, found.name))
        )
        is_log, is_wider = inputs.log[inputs.find(name)], low < old_low or high > old_high
        return self._prior(found.key, before, found.name, is_log, is_wider=is_wider)

    def _prior(self, key: str, inputs: InputSpace, name: str, is_log: bool, *, is_wider: bool = False) -> Any:
        if isinstance(stored := self._priors[key], Mapping):
            return restored_distribution(dict(stored))
        if stored == "joint" or ((stored == "logarithmic") == is_log and not is_wider):
            return None
        lower, upper = inputs.bounds[name]
        return LogUniform.dist(lower, upper) if stored == "logarithmic" else pm.Uniform.dist(lower, upper)

    def batches(self, fit: Fit) -> list[Batch]:
        """Return what rebuilds the parameters of one of its calibrations."""
        inputs, batches = fit.forward.inputs, []
        stated = [fit.region.get("stated", ()), *(own["stated"] for own in fit.batches)]
        for (count, sources, keys), conditions in zip(_batches(fit), stated, strict=True):
            given = {
                name: self._prior(keys[name], inputs, name, inputs.log[inputs.find(name)])
                if name in keys
                else as_typed(inputs, name, own)
                for name, own in sources.items()
            }
            batches.append(Batch(given, keys, count, Constraint(conditions)))
        return batches


def _batches(fit: Fit) -> Iterator[tuple[int, Record, dict[str, str]]]:
    """Yield each batch's count of experiments, its parameters' sources, and the free variables of the sampled ones."""
    record = {"parameters": fit.parameter_sources, "batches": fit.batches}
    for (rows, sources), origins in zip(
        batches_of(record, fit.calibration.n_experiments), fit.origins["batches"], strict=True
    ):
        keys = {name: origins[name]["variable"] for name, own in sources.items() if isinstance(own, str)}
        yield rows.stop - rows.start, sources, keys


def tied_inputs(keys: Mapping[str, str]) -> list[str]:
    """Return the inputs whose variable is another's too."""
    return [name for name, key in keys.items() if [*keys.values()].count(key) > 1]


def error_priors(fit: Fit) -> Priors:
    return restored_error_priors(fit.origins["errors"], fit.hyper_sources)


def as_typed(inputs: InputSpace, name: str, fixed: np.ndarray) -> Any:
    """Return fixed values as ``parameters=`` takes them, with categories as their labels."""
    values = inputs.from_values(np.reshape(fixed, (-1, 1)), [name]).iloc[:, 0].tolist()
    return values if len(values) > 1 else values[0]


def _among(name: str, fits: Sequence[Fit]) -> Found | None:
    by_source: dict[str, Found] = {}
    for fit in fits:
        if (at := match_names([name], known := list(fit.parameter_sources))[0]) >= 0:
            found = Found(fit.parameters[known[at]].reshape(np.prod(fit.shape), -1), fit, known[at])
            source = found.key if fit.origins and not found.is_fixed else fit.parameter_sources[known[at]]
            by_source.setdefault(str(source), found)
    if len(by_source) > 1:
        raise ValueError(
            f"The earlier result has several parameters {name!r}: {listed(by_source)}. Give this calibration the name= "
            "of the one to follow."
        )
    return next(iter(by_source.values()), None)
