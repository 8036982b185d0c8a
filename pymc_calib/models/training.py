"""What is learnt from the runs before any sampling: the basis, and the hyperparameters' mode."""

from typing import Any, NamedTuple

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.emulation import Emulation, Neighbours, set_up_emulation
from pymc_calib.models.modes import EMULATOR_PRIORS, ModeFinder, depends_on_model
from pymc_calib.models.priors import Priors

MOST_RUNS_SAMPLED = 300
_TREATMENTS = ("auto", "sampled", "mode")


class Trained(NamedTuple):
    """``hyper`` (draws, components, inputs + 3) is either final, or only where sampling starts."""

    emulation: Emulation
    hyper: np.ndarray
    is_start: bool


def checked_priors(priors: Priors | None) -> Priors:
    if not isinstance(priors, Priors | None):
        raise TypeError(f"priors must be a Priors, not {priors!r}. The inputs' own priors go in parameters=.")
    return priors or Priors()


def train(
    ensemble: Ensemble, priors: Priors, treatment: str, *, neighbours: Neighbours, **options: Any
) -> Trained:
    if treatment not in _TREATMENTS:
        raise ValueError(f"Unknown hyperparameters: {treatment!r}. Use one of {listed(_TREATMENTS)}.")
    sampled_only = [name for name in EMULATOR_PRIORS if depends_on_model(getattr(priors, name))]
    is_approximate = neighbours not in ("auto", None)
    if sampled_only and (treatment == "mode" or is_approximate):
        raise ValueError(
            f"The prior of {listed(sampled_only)} depends on other variables, so it cannot be held at a mode. "
            "Give a number or a .dist(), or pass hyperparameters='sampled' without neighbours."
        )
    if treatment == "sampled" and is_approximate:
        raise ValueError(
            "neighbours holds the hyperparameters at their mode. Leave out hyperparameters='sampled'."
        )
    must_sample = treatment == "sampled" or bool(sampled_only)
    with one_blas_thread():
        emulation, known = set_up_emulation(
            ensemble, neighbours=None if must_sample else neighbours, **options
        )
        finder = ModeFinder(emulation.runs, priors)
        are_default = all(getattr(priors, name) is getattr(Priors, name) for name in EMULATOR_PRIORS)
        starts = known if known is not None and are_default else [None] * len(emulation.runs.components)
        mode = np.array([finder.row(component, start) for component, start in enumerate(starts)])
    is_small = ensemble.n_runs <= MOST_RUNS_SAMPLED and emulation.n_neighbours is None
    return Trained(emulation, mode[None], is_start=must_sample or (treatment == "auto" and is_small))
