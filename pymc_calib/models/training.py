"""What is learnt from the runs before any sampling: the user's options and priors, turned into a recipe and fitted."""

import math
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.basic import Variable

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.messages import listed
from pymc_calib.forward.auto import AutoRecipe
from pymc_calib.forward.gp_emulator import GPEmulator
from pymc_calib.forward.gp_recipe import GPRecipe, HyperPriors, Neighbours, mode_finder
from pymc_calib.forward.levels import Levels, LevelsRecipe
from pymc_calib.forward.model import ForwardModel
from pymc_calib.forward.recipes import RECIPES, Recipe
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.gp.conditioned import NUGGET, RESIDUAL, VARIANCE
from pymc_calib.gp.kernel import FAMILIES
from pymc_calib.gp.mode import LogPrior
from pymc_calib.models.graphs import INTERPRETED, check_fits, is_distribution, resized, support
from pymc_calib.models.priors import CorrelationPrior, GammaPrior, Priors

# Each move of a sampled hyperparameter factors a matrix of the runs, whose time grows as their cube.
MOST_RUNS_SAMPLED = 300
_TREATMENTS = ("auto", "sampled", "mode")
_EMULATOR_PRIORS = ("correlation", "weight_precision", "nugget_precision", "residual_precision")

# The search stays within these logarithms of β, and of a precision.
_BETA_RANGE, _PRECISION_RANGE = (-20.0, 7.0), (-20.0, 40.0)
# A draw lies about a half below the mode of its log density for each dimension, and hardly ever this much.
_PLAUSIBLE_SHORTFALL = 1.5
_LOG_OF_ZERO = -200.0  # Far outside the search, and its exponential's square is still finite.


def checked_priors(priors: Priors | None) -> Priors:
    if not isinstance(priors, Priors | None):
        raise TypeError(f"priors must be a Priors, not {priors!r}. The inputs' own priors go in parameters=.")
    return priors or Priors()


def train(
    ensemble: Ensemble,
    priors: Priors,
    treatment: str,
    *,
    kernel: str,
    neighbours: Neighbours,
    is_alone: bool = False,
    **options: Any,
) -> tuple[ForwardModel, bool]:
    """Return the fitted forward model, and whether its hyperparameters are only where sampling starts.

    A model of the runs ``is_alone`` if it has no observations, so that its hyperparameters are all there is to sample.
    """
    kernels = [*FAMILIES, *list(RECIPES)[2:]]
    if not isinstance(kernel, str) or kernel not in kernels:
        raise ValueError(f"Unknown kernel: {kernel!r}. Use one of {listed(kernels)}.")
    if treatment not in _TREATMENTS:
        raise ValueError(f"Unknown hyperparameters: {treatment!r}. Use one of {listed(_TREATMENTS)}.")
    sampled_only = [name for name in _EMULATOR_PRIORS if depends_on_model(getattr(priors, name))]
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
    has_levels = len(ensemble._levels()) > 1
    if has_levels and must_sample:
        raise ValueError(
            "An emulator of several fidelities is fixed before sampling, so its hyperparameters cannot be sampled. "
            "Leave that out, or keep one level with ensemble.take."
        )
    defaults = partial(log_priors, Priors())
    are_default = all(_is_default(priors, name) for name in _EMULATOR_PRIORS)
    # A prior of the emulator's is about the published form.
    kernel = "squared_exponential" if kernel == "auto" and not are_default else kernel
    is_small = ensemble.n_runs <= MOST_RUNS_SAMPLED and not is_approximate and not has_levels
    may_sample = must_sample or (treatment == "auto" and is_small and (kernel != "auto" or is_alone))
    options |= {"neighbours": None if must_sample else neighbours}
    leaf = GPRecipe(defaults if are_default else partial(log_priors, priors), defaults, **options)
    with one_blas_thread():
        # A level of few runs may support fewer components than were named.
        recipe = _recipe(replace(leaf, is_refit=has_levels), kernel, is_single=may_sample)
        forward = (LevelsRecipe(recipe) if has_levels else recipe).fit(ensemble)
    forward.interpolates_smoothly = priors.smooth_interpolation
    if must_sample and not forward.hyper.size:
        raise ValueError(
            f"kernel={kernel!r} has no hyperparameters to sample. Name a kernel: {listed(FAMILIES)}."
        )
    return forward, may_sample and forward.hyper.size > 0


def _is_default(priors: Priors, name: str) -> bool:
    own = getattr(priors, name)
    return isinstance(own, CorrelationPrior | GammaPrior) and own == getattr(Priors, name)


def _recipe(leaf: GPRecipe, kernel: str, *, is_single: bool) -> Recipe:
    if kernel == "auto":
        return AutoRecipe(leaf, is_single)
    return replace(leaf, kernel=kernel) if kernel in FAMILIES else resolve_name(RECIPES[kernel])(leaf)


def recipe_of(forward: ForwardModel) -> Recipe:
    """Return the recipe that fits the like of a forward model, fresh or restored, to other runs.

    If its hyperparameters were sampled, ``forward`` should have typical ones. Those of a refit are at their mode.
    """
    if isinstance(forward, Levels):
        return LevelsRecipe(recipe_of(forward.members[-1]), forward)
    options, defaults = forward.options, partial(log_priors, Priors())
    if "kernel" not in options:
        raise NotImplementedError(f"This forward model, {type(forward).__name__}, cannot be refitted.")
    asked = options.get("asked", options)
    leaf = GPRecipe(
        defaults,
        defaults,
        asked["n_components"],
        mean=asked["mean"],
        neighbours=asked["neighbours"],
        is_refit=True,
    )
    if asked.get("has_basis"):
        leaf = replace(leaf, basis=forward.basis * forward.outputs.scale[:, None])
    elif options["kernel"] in FAMILIES:
        assert isinstance(forward, GPEmulator)
        leaf = replace(leaf, basis=forward.given_basis, priors=_priors_behind(forward, defaults))
    return _recipe(leaf, options["kernel"], is_single=asked.get("is_single", False))


def _priors_behind(forward: GPEmulator, defaults: HyperPriors) -> HyperPriors:
    """Return the default or the published priors, whichever led to these hyperparameters; or else hold them.

    A result does not store its priors.
    """
    rows = forward.hyper
    if not rows.size:
        return defaults

    def shortfall(priors: HyperPriors) -> float:
        finder = mode_finder(forward.gps, priors)
        return max(finder.shortfall(at, row) for at, row in enumerate(rows))

    known = {own: shortfall(own) for own in (defaults, partial(log_priors, Priors.gpmsa()))}
    if min(known.values()) < _PLAUSIBLE_SHORTFALL * rows.shape[1]:
        return min(known, key=known.__getitem__)
    logs = np.log(rows.clip(min=math.exp(_LOG_OF_ZERO)))
    parts = logs[:, :VARIANCE], -logs[:, VARIANCE], -logs[:, NUGGET]
    return lambda count, _: [*(_held(own[:count]) for own in parts), _held(np.array(-logs[0, RESIDUAL]))]


def _held(logs: np.ndarray) -> LogPrior:
    return LogPrior(lambda own: (0 * own, 0 * own), logs, logs)


def depends_on_model(prior: Any) -> bool:
    """Whether a prior is, or takes as a parameter, a variable that is sampled."""
    return isinstance(prior, Variable) and (
        not is_distribution(prior) or bool(rvs_in_graph(prior.owner.inputs))
    )


def log_priors(priors: Priors, n_components: int, n_inputs: int) -> list[LogPrior]:
    """Priors that depend on other variables have no mode of their own, so the defaults stand in for them."""
    shapes = (n_components, n_inputs), (n_components,), (n_components,), ()
    return [
        _log_prior(name, getattr(Priors if depends_on_model(getattr(priors, name)) else priors, name), shape)
        for name, shape in zip(_EMULATOR_PRIORS, shapes, strict=True)
    ]


def _log_prior(name: str, prior: Any, shape: tuple[int, ...]) -> LogPrior:
    is_correlation = name == "correlation"

    def to_logs(values: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            logs = np.log(np.abs(4 * np.log(values))) if is_correlation else np.log(values)
        return np.broadcast_to(logs, shape).clip(_LOG_OF_ZERO, -_LOG_OF_ZERO)

    if isinstance(prior, np.ndarray):
        check_fits(prior.shape, shape, f"Priors({name}=...)")
        return _held(to_logs(prior))
    ends: Any = (0.0, 1.0) if is_correlation else (0.0, math.inf)
    if isinstance(prior, CorrelationPrior | GammaPrior):
        density = prior._log_density
        ends = (prior.lower, prior.upper) if isinstance(prior, GammaPrior) else ends
    else:
        density, own = _compiled_density(resized(prior, shape, f"Priors({name}=...)"), is_correlation)
        ends = np.clip(np.broadcast_arrays(*own), *ends)
    lower, upper = np.sort([to_logs(end) for end in ends], axis=0)
    lowest, highest = _BETA_RANGE if is_correlation else _PRECISION_RANGE
    margin = 1e-9  # Rounding must not carry an end out of the prior's support.
    return LogPrior(
        density,
        np.clip(lowest, lower + margin, upper - margin),
        np.clip(highest, lower + margin, upper - margin),
    )


def _compiled_density(distribution: Any, is_correlation: bool) -> tuple[Any, tuple[Any, Any]]:
    with pm.Model(model=None) as model:
        variable = model.register_rv(distribution, "prior")
    logs = pt.tensor(dtype="float64", shape=distribution.type.shape)
    rate = pt.exp(logs) / 4
    value, jacobian = (pt.exp(-rate), logs - rate) if is_correlation else (pt.exp(logs), logs)
    density = pm.logp(variable, value) + jacobian
    function = pytensor.function([logs], [density, pt.grad(density.sum(), logs)], mode=INTERPRETED)
    return function, support(variable, model.rvs_to_transforms[variable]) or (0.0, math.inf)
