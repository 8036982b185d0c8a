"""Which inputs matter: Sobol indices, Shapley effects and main effects of the simulator or its emulator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
import xarray as xr

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.analysis.labelling import apart_from, category_labels, even_points, unit_points
from pymc_calib.analysis.shapley import Redraws, conditional_means, dependent_indices
from pymc_calib.data.aliases import Table
from pymc_calib.data.coordinates import output_coords
from pymc_calib.data.input_prior import InputPrior
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import find_names, refuse_duplicates
from pymc_calib.data.options import checked_count
from pymc_calib.data.readers.tables import as_table
from pymc_calib.forward.draws import Draws
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.forward.gp_emulator import MOST_EXACT_RUNS
from pymc_calib.forward.model import ForwardModel
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.simulators.batches import AnySimulator
from pymc_calib.storage.limits import check_fits_in_memory

_FEWEST_LEVELS = 21  # Steps of 5% draw a smooth curve.
_TAIL = 0.01  # Beyond this share of a posterior, too few points give a mean.
_INVENTED_RUNS = 64  # They carry the processes' uncertainty at little cost beside the runs.
# Evaluations of the kernel that the defaults aim at: a few seconds' worth.
_WORK = 8e8
_DRAWS, _POINTS = (4, 20), (1024, 16_384)
_MOST_REDRAWN = (
    2**15
)  # Points times the inputs' square: redrawing under a constraint costs more than predicting.
_CALLED_POINTS = 512  # The calls are then about as many as sampling takes.
_SPANNING_CALLS = 256  # More outputs than this are reduced to the span of so many calls'.
_POINTS_PER_BACKGROUND = 16  # The main effects then cost about as much as the indices.


def sensitivity(
    idata: xr.DataTree | Emulator,
    *,
    over: Literal["prior", "posterior"] = "prior",
    groups: Mapping[str, Sequence[str]] | None = None,
    controls: Table | None = None,
    draws: int | None = None,
    n_points: int | None = None,
    simulator: AnySimulator | None = None,
    random_seed: int | np.random.Generator | None = None,
    name: str | None = None,
) -> xr.Dataset:
    """Return the share of the simulator's variance that each input causes, over the prior or the posterior.

    A calibration's priors, fixed parameters and constraint are followed, and so are the runs' region and whole numbers.
    Controls count as inputs. Any other input is uniform on its bounds, and ``log_inputs`` in their logarithm.
    With ``log_outputs``, the variance is that of the logarithm. What the basis leaves out is not counted.

    Each draw is a simulator that the runs allow: a draw of the hyperparameters, and of the Gaussian processes at 64
    further points. Its integrals use their own quasi-random points, so the draws' spread includes that error too.
    A nearest-neighbour emulator is stood in for by an exact one on 2,000 of its runs.

    Parameters
    ----------
    idata : DataTree or Emulator
        The result of an emulator or calibration model.
    over : {"prior", "posterior"}
        With "posterior", a calibration's parameters vary as its draws do, with their correlations and modes. That
        shows whose remaining uncertainty matters. Controls vary as they do under the prior.
    groups
        Maps a name to inputs that count as one, such as ``{"material": ["density", "stiffness"]}``. It takes their
        place along ``input``, and has no main effect. Other inputs stay on their own.
    controls : dict, optional
        Holds some controls at one value each, such as those of the experiment that you will predict.
    draws
        By default 20, and down to 4 for a large emulator.
    n_points
        The base sample of each draw's integrals, best a power of two. By default from 1,024 to 16,384, by the
        emulator's size. Raise it to resolve indices under about 0.01.
    simulator
        As in :func:`predict`. With no emulator, the defaults are 4 draws of 512 points, or about 7,000 calls for each
        input. Points at which it fails are left out, with a warning.
    random_seed
        Fixes the draws.
    name
        Which ensemble, if the model had several.

    Returns
    -------
    xarray.Dataset
        ``first_order`` and ``total`` are (draw, input), in the design's order, and pool the outputs by their
        standardised variance. ``first_order_by_output`` and ``total_by_output`` are (draw, input, output), and NaN
        for a constant output. ``pairwise`` (draw, input, other_input) is the share of each pair's interaction
        alone, and NaN on the diagonal.

        Where inputs or groups depend on each other, as under a posterior, those indices no longer split the variance,
        and ``pairwise`` is NaN. ``shapley`` (draw, input) and ``shapley_by_output`` are then added: shares that add up
        to 1, in which inputs split what they cause together.

        ``main_effect`` (input, level, output) is the mean output, in your units, with one input held at the
        coordinate ``value`` (input, level); with ``log_outputs``, the geometric mean. ``main_effect_sd`` is its
        spread over the draws. For a categorical input, ``value`` is a code, the coordinate ``category`` has the
        label, and spare levels are NaN. The coordinate ``log`` (input,) marks the ``log_inputs``.

    Raises
    ------
    TypeError
        If ``idata`` is neither a result nor an :class:`Emulator`.
    ValueError
        If ``draws`` or ``n_points`` is too small, an input is unknown or in two groups, or there is no posterior.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> indices = pmc.sensitivity(emulator, draws=2, n_points=1024, random_seed=0)
    >>> indices["first_order"].mean("draw").values.round(1)
    array([0.6, 0.4])
    """
    fit, rng = read_fit(idata, name, simulator), np.random.default_rng(random_seed)
    forward, space, prior = fit.forward, fit.forward.inputs, _varied(fit, over, controls)
    labels, members = _groups(groups, space)
    is_dependent = (members @ prior.ties @ members.T)[~np.eye(len(labels), dtype=bool)].any()
    if not (varying := prior.varying):
        raise ValueError("Every input is fixed, so none causes any variance.")
    possible = fit.draws
    if isinstance(forward, ExactSimulator):
        forward = forward.spanned_at(prior.draw(_SPANNING_CALLS, rng))
        possible = Draws.of(forward)
    is_chosen, (draws, n_points) = n_points is not None, _effort(forward, draws, n_points)
    n_dependent = (
        n_points if is_chosen else min(n_points, _MOST_REDRAWN // len(space.names) ** 2 + _POINTS[0])
    )
    outputs, levels = Readout(forward), _levels(prior)
    check_fits_in_memory(
        (4.0 * draws + 5 * levels.shape[1]) * len(levels) * len(outputs.space)
        + 4.0 * n_points * (len(levels) + 1) * (len(levels) + forward.span.shape[1]),
        f"The sensitivity of {len(outputs.space):,} outputs, with {draws:,} draws of {n_points:,} points,",
        "Lower draws or n_points.",
    )
    indices, effects, failed = [], [], list[float]()
    is_discrete = np.isnan(levels).any(axis=1) | ~np.isin(
        space.names, list(set(varying) & space.bounds.keys())
    )
    with one_blas_thread():
        for own in islice(cycle(possible.thinned(draws)), draws):
            drawn = own.realisation(forward.features(prior.draw(_INVENTED_RUNS, rng)), rng)
            if is_dependent:
                redraws, weights_at = Redraws(prior, n_dependent, rng), partial(_weights, drawn)
                indices.append(dependent_indices(weights_at, redraws, forward.span, members, rng))
                works = _working(weights := weights_at(redraws.unit)[None], failed)
                effects.append(conditional_means(redraws.unit[works], weights[0, works], levels, is_discrete))
                continue
            if prior.constraint:
                first, second = np.vsplit(rng.permutation(prior.draw(2 * n_points, rng)), 2)
            else:
                first, second = map(
                    prior.from_cube, np.hsplit(even_points(n_points, 2 * len(levels), rng), 2)
                )
            ahead, back = (
                _weights(drawn, _crossed(*pair, members)) for pair in ((first, second), (second, first))
            )
            works = _working(np.vstack([ahead, back]), failed)
            indices.append(_indices(ahead[:, works], back[:, works], forward.span))
            effects.append(_main_effects(drawn, levels, first[works], ahead[0, works]))
    if share := np.mean(failed):
        warn(
            f"The simulator failed at {share:.1%} of the {over}'s points, so the indices are those of the rest, and "
            "rough. Rule the failures out with constraint= or narrower bounds."
        )
    dims = {"pairwise": ("other_input",)} | {
        key: ("output",) for key in indices[0] if key.endswith("_by_output")
    }
    variables: dict[str, Any] = {
        key: (("draw", "input", *dims.get(key, ())), np.array([own[key] for own in indices]))
        for key in indices[0]
    }
    first, is_group = members.argmax(axis=1), members.sum(axis=1) > 1
    by_group = np.where(is_group[:, None, None, None], np.nan, np.swapaxes(effects, 0, 1)[first])
    curves = [_curve_moments(own, outputs, outputs.read(forward.span)) for own in by_group]
    for key, values in zip(("main_effect", "main_effect_sd"), np.swapaxes(curves, 0, 1), strict=True):
        variables[key] = (("input", "level", "output"), values)
    coords = {"draw": np.arange(draws), "input": labels, "other_input": labels}
    coords |= _level_coords(space, levels, first, is_group)
    result = xr.Dataset(
        variables, coords | apart_from(output_coords(forward.outputs.index), [*variables, *coords, "level"])
    )
    return fit.units.on(result, forward.outputs.index, ["main_effect", "main_effect_sd"])


def _varied(fit: Fit, over: str, controls: Table | None) -> InputPrior:
    """Return the distribution of the inputs."""
    if over not in ("prior", "posterior"):
        raise ValueError(f"over is {over!r}, but must be 'prior' or 'posterior'.")
    prior, space = fit.input_prior, fit.forward.inputs
    held = {} if controls is None else _held(controls, space)
    if both := [name for name in held if name in fit.parameter_sources]:
        raise ValueError(f"{listed(both)} is a parameter, so it follows the {over}. Hold only controls.")
    if over == "posterior":
        if fit.observed is None:
            raise ValueError("An emulator has no posterior of its inputs. Pass a calibration's result.")
        # Where a parameter differs by experiment, the draws take turns among them.
        tables = {name: fit.parameters[name].reshape(np.prod(fit.shape), -1) for name in fit.sampled_names}
        rows = np.arange(np.prod(fit.shape))
        prior = prior.following({name: own[rows, rows % own.shape[1]] for name, own in tables.items()})
    return replace(prior, draws={**prior.draws, **held})


def _held(controls: Table, space: InputSpace) -> dict[str, np.ndarray]:
    table = as_table(controls, "controls")
    names = [space.names[at] for at in find_names(table.columns, space.names, "input in controls")]
    if len(unit_points(space, table, names)) != 1:
        raise ValueError(
            f"controls has {len(table)} rows, but must have one value for each input that is held."
        )
    return dict(zip(names, space.to_values(table, names).T, strict=True))


def _groups(groups: Mapping[str, Sequence[str]] | None, space: InputSpace) -> tuple[list[str], np.ndarray]:
    """Return the names of the groups and of the other inputs, in the design's order; and members (groups, inputs)."""
    if groups is not None and not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict from each group's name to a list of inputs, not {groups!r}.")
    found = [
        (
            str(label),
            find_names([own] if isinstance(own, str) else own, space.names, "input in groups").tolist(),
        )
        for label, own in (groups or {}).items()
    ]
    if empty := [label for label, own in found if not own]:
        raise ValueError(
            f"The group {listed(empty)} is empty. Give it some of {listed(space.names, most=50)}."
        )
    refuse_duplicates(grouped := [space.names[at] for _, own in found for at in own], "input in groups")
    found += [(name, [at]) for at, name in enumerate(space.names) if name not in grouped]
    found.sort(key=lambda own: min(own[1]))
    refuse_duplicates(labels := [label for label, _ in found], "name of a group or an input")
    return labels, np.array([np.isin(np.arange(len(space.names)), own) for _, own in found])


def _working(weights: np.ndarray, failed: list[float]) -> np.ndarray:
    """Return the points at which all the ``weights`` (any, points, components) are known, and note what failed."""
    is_known = np.isfinite(weights).all(axis=-1)
    failed.append(1 - is_known.mean())
    if is_known.all(axis=0).sum() < _POINTS_PER_BACKGROUND:
        raise ValueError(
            "The simulator fails, or leaves some output NaN, on most of the prior. Rule those inputs out with "
            "constraint= or narrower bounds."
        )
    return is_known.all(axis=0)


def _effort(forward: ForwardModel, draws: int | None, n_points: int | None) -> tuple[int, int]:
    if isinstance(forward, ExactSimulator):
        draws, n_points = (
            _DRAWS[0] if draws is None else draws,
            _CALLED_POINTS if n_points is None else n_points,
        )
    n_runs = min(forward.numbers_per_point, MOST_EXACT_RUNS) + _INVENTED_RUNS
    affordable = _WORK / (n_runs * forward.span.shape[1] * (3.3 * len(forward.inputs.names) + 2))
    if draws is None:
        draws = int(np.clip(affordable / _POINTS[0], *_DRAWS))
    if n_points is None:
        n_points = int(np.clip(2 ** np.floor(np.log2(affordable / _DRAWS[1])), *_POINTS))
    return checked_count("draws", draws), checked_count("n_points", n_points, least=_POINTS_PER_BACKGROUND)


def _weights(simulator: ForwardModel, unit: np.ndarray) -> np.ndarray:
    """Return the weights (..., components) at points (..., inputs).

    They are evaluated rather than integrated in closed form: such integrals square a process's coefficients, which
    for a smooth simulator are so large that no digit would be left.
    """
    return simulator.mean(simulator.features(unit.reshape(-1, unit.shape[-1]))).reshape(*unit.shape[:-1], -1)


def _crossed(own: np.ndarray, other: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return the points, and then the same with each group of inputs in turn taken from the ``other`` ones."""
    return np.where(np.insert(members, 0, False, axis=0)[:, None], other, own)


def _indices(ahead: np.ndarray, back: np.ndarray, vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Estimate by picking and freezing, from the weights at both crossed samples, (inputs + 1, points, components).

    The total index is Jansen's (1999), E[(f(A) - f(A with input i from B))²] / 2 Var f.
    Every estimate is a product of differences, so the error of a small index is small too.
    """
    there, here = ahead[1:] - ahead[0], back[1:] - back[0]

    def by_output(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.vecdot(vectors @ (left.mT @ right), vectors) / left.shape[1]

    variance = by_output(ahead - back, ahead - back).mean(axis=0) / 2
    parts = {
        "first_order": -by_output(there, here) / 2,
        "total": (by_output(there, there) + by_output(here, here)) / 4,
    }
    pairs = np.tensordot(there * (vectors**2).sum(axis=0), here, ((1, 2), (1, 2))) / there.shape[1]
    np.fill_diagonal(pairs, np.nan)
    varying = np.where(variance > 1e-24 * variance.max(), variance, np.nan)
    return {
        **{key: part.sum(axis=1) / variance.sum() for key, part in parts.items()},
        **{f"{key}_by_output": part / varying for key, part in parts.items()},
        "pairwise": (pairs + pairs.T) / (2 * variance.sum()),
    }


def _levels(prior: InputPrior) -> np.ndarray:
    """Return where each input is held, (inputs, levels), in the unit cube: evenly over the range of its prior."""
    counts = [len(prior.inputs.categories.get(name, ())) for name in prior.inputs.names]
    steps = np.arange(max(_FEWEST_LEVELS, *counts))
    ends = prior.from_shares(np.tile([[0.0], [1.0]], len(counts)))
    if prior.constraint:
        ends = np.quantile(prior.draw(_POINTS[1], np.random.default_rng(0)), [0, 1], axis=0)
    if prior.joint:
        is_joint = np.isin(prior.inputs.names, prior.joint.names)
        ends = np.where(is_joint, prior.from_shares(np.tile([[_TAIL], [1 - _TAIL]], len(counts))), ends)
    levels = prior.snapped(np.linspace(ends[0], ends[1], len(steps))).T
    for row, name, count in zip(levels, prior.inputs.names, counts, strict=True):
        own = steps[:count] if count else np.unique(row) if name in prior.whole else row
        row[:] = np.append(own, np.full(len(row) - len(own), np.nan))
    return levels


def _main_effects(
    simulator: ForwardModel, levels: np.ndarray, unit: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the mean weights (inputs, levels, components), given the ``weights`` at the base sample."""
    count = len(unit) // _POINTS_PER_BACKGROUND
    is_held = np.eye(len(levels), dtype=bool)[:, None, None]
    held = _weights(simulator, np.where(is_held, np.nan_to_num(levels)[..., None, None], unit[:count]))
    held = np.ma.masked_invalid(held, copy=False).mean(axis=2).filled(np.nan)
    # The whole sample corrects the mean of the few points that stand for the other inputs.
    effects = held + weights.mean(axis=0) - weights[:count].mean(axis=0)
    return np.where(np.isnan(levels)[..., None], np.nan, effects)


def _curve_moments(effects: np.ndarray, outputs: Readout, vectors: np.ndarray) -> np.ndarray:
    """Return the mean and sd (2, levels, outputs) of one input's effects (draws, levels, components)."""
    curves = (outputs.in_units(level @ vectors.T) for level in effects.swapaxes(0, 1))
    return np.stack([(curve.mean(axis=0), curve.std(axis=0)) for curve in curves], axis=1)


def _level_coords(
    space: InputSpace, levels: np.ndarray, first: np.ndarray, is_group: np.ndarray
) -> dict[str, Any]:
    """``first`` is each group's first input, whose levels it has unless it ``is_group`` of several."""
    values = levels.copy()
    for row, name in enumerate(space.names):
        if name not in space.categories:
            values[row] = space.from_unit(levels[row], [name])[name]
    dims = ("input", "level")
    return {
        "value": (dims, np.where(is_group[:, None], np.nan, values[first])),
        "category": (
            dims,
            np.where(is_group[:, None], "", category_labels(space, space.names, levels.shape[1])[first]),
        ),
        "log": ("input", space.log[first] & ~is_group),
    }
