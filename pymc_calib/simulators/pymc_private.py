"""Every use of PyMC's, PyTensor's and xarray's private interfaces, so that an upgrade has one place to check."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import pymc as pm
import xarray as xr
from pymc.logprob.abstract import _logprob
from pymc.util import treedict
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba import NumbaLinker
from pytensor.tensor.sharedvar import TensorSharedVariable
from rich.progress import TextColumn
from rich.table import Column

if TYPE_CHECKING:
    from pymc.step_methods.hmc.base_hmc import BaseHMC

# Decorates the function that applies a class of Op to inputs with leading batch axes.
register_vectorize = _vectorize_node.register
# Decorates the log density of a class of random variable. Unlike a Distribution's, it is given the Op.
register_logp = _logprob.register


def printed_as[T: type](name: str) -> Callable[[T], T]:
    """Decorate a random variable's Op with the name under which a model prints it."""
    return _with_attribute("_print_name", (name, f"\\operatorname{{{name}}}"))


def with_sampling_state[T: type](state_class: type) -> Callable[[T], T]:
    """Decorate a step with the class whose fields make up its ``sampling_state``."""
    return _with_attribute("_state_class", state_class)


def _with_attribute[T: type](name: str, value: object) -> Callable[[T], T]:
    def decorate(cls: T) -> T:
        setattr(cls, name, value)
        return cls

    return decorate


class ShowsCount:
    """Gives a step a column in ``pm.sample``'s progress bar. It must precede the step among the bases."""

    _shown_statistic: ClassVar[str]
    _shown_heading: ClassVar[str]

    @classmethod
    def _progressbar_config(cls, n_chains: int = 1) -> tuple[list, dict[str, list]]:
        field = f"{{task.fields[{cls._shown_statistic}]}}"
        column = TextColumn(field, table_column=Column(cls._shown_heading, ratio=1))
        return [column], {cls._shown_statistic: [0] * n_chains}

    @classmethod
    def _make_progressbar_update_functions(cls) -> tuple[Callable]:
        return (lambda statistics: {cls._shown_statistic: statistics[cls._shown_statistic]},)


def forget_acceptance_history(step: "BaseHMC") -> None:
    """Empty the one part of a Hamiltonian step's state that grows with every draw. No draw depends on it."""
    step.step_adapt._tuned_stats.clear()


class DirectFunction:
    """A compiled function of one input and a list of outputs, without the wrapper that doubles a short call."""

    def __init__(self, function: Any) -> None:
        is_plain = len(function.input_storage) == 1 and isinstance(function.maker.linker, NumbaLinker)
        self._function, self._call = function, function.vm.jit_fn if is_plain else function

    def __reduce__(self) -> tuple:
        return DirectFunction, (self._function,)

    def __call__(self, argument: np.ndarray) -> Sequence[np.ndarray]:
        return self._call(argument)

    def over(self, rows: np.ndarray) -> np.ndarray:
        """Return the first output for each row."""
        return np.array([outputs[0] for outputs in map(self._call, rows)])


type Watcher = Callable[[str, Mapping[str, object], pm.Model], None]
_WATCHED = {
    inspect.unwrap(own).__code__
    for own in (pm.sample_posterior_predictive, pm.compute_log_likelihood, pm.do, pm.observe)
}


def watch_calls(model: pm.Model, data: str, watcher: Watcher) -> None:
    """Have ``watcher`` called, with the function's name and arguments, when a user gives the model to one of a few.

    PyMC has no hook for that. But each of them soon looks for a name that the model lacks, or reads its starting
    values, or the name of its ``data``, which survives a copy. Should that change, the watcher is merely not called.
    """
    variable = model[data]
    variable.tag.watchers, variable.__class__ = [watcher], _WatchedData
    for table, kind in (
        (model.root.rvs_to_initial_values, _WatchedStarts),
        (model.root.named_vars, _WatchedNames),
    ):
        table.watchers, table.__class__ = [*getattr(table, "watchers", ()), watcher], kind


def _tell(watchers: Sequence[Watcher]) -> None:
    """Find the function of PyMC's that was called from outside it."""
    frame: FrameType | None = sys._getframe(2)
    entry = None
    while frame and frame.f_globals.get("__name__", "").startswith("pymc."):
        entry, frame = frame, frame.f_back
    if entry and entry.f_code in _WATCHED:
        for watcher in watchers:
            watcher(entry.f_code.co_name, entry.f_locals, pm.modelcontext(entry.f_locals["model"]))


class _WatchedData(TensorSharedVariable):
    def __getattribute__(self, name: str) -> Any:
        if name == "name":
            _tell(getattr(self.tag, "watchers", ()))
        return super().__getattribute__(name)


class _WatchedStarts(treedict):
    watchers: Sequence[Watcher] = ()

    def values(self) -> Any:
        _tell(self.watchers)
        return super().values()


class _WatchedNames(treedict):
    watchers: Sequence[Watcher] = ()

    def __missing__(self, name: str) -> NoReturn:
        _tell(self.watchers)
        raise KeyError(name)


def explain_missing_group(tree: xr.DataTree, group: str, message: str) -> None:
    """Give this one tree's KeyError for a ``group`` a message. A subclass would not equal its own saved copy."""
    vars(tree)["_get_item"] = _Lookup(tree, group, message)


class _Lookup(NamedTuple):
    tree: xr.DataTree
    group: str
    message: str

    def __call__(self, path: Any) -> Any:
        if str(path) == self.group and self.group not in self.tree:
            raise KeyError(self.message)
        return xr.DataTree._get_item(self.tree, path)

    def __reduce__(self) -> tuple:
        """A pickle of the tree needs nothing of ours."""
        return partial, (xr.DataTree._get_item, self.tree)
