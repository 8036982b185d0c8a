"""``kernel="auto"``: the form of emulator that best predicts runs that it has not seen.

Cheap forms come first, and the search ends where a costlier one cannot matter.

1. A quick emulator, with one process for each component. If it is all but exact, go to 4.
2. The same on the outputs' logarithms, and with each output on a scale of its own.
3. Each of the ``SCREENS`` may offer a recipe that wraps the best so far, such as one that aligns curves.
4. The winner is fitted with an average of kernels and warps, and with a cross-validated variance.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.forward.blend import Blend, WarpedEmulator
from pymc_calib.forward.cross_validation import HeldOut, cross_validate, mean_of_known, on_grid
from pymc_calib.forward.gp_recipe import GPRecipe
from pymc_calib.forward.model import ForwardModel
from pymc_calib.forward.processes import Effort, ProcessRecipe
from pymc_calib.forward.readout import Readout
from pymc_calib.forward.recipes import SCREENS, Recipe
from pymc_calib.forward.transformed import Transformed, TransformedRecipe, transformed
from pymc_calib.storage.records import Record

# Forms are compared on up to so many runs. Fewer than the least cannot tell them apart.
_FEWEST_RUNS, _MOST_RUNS = 6, 150
# An emulator is all but exact if it predicts every output to this share of its spread and of its smallest size.
_EXACT_ENOUGH = 1e-3
# A logarithm is nearly a straight line unless the values differ by this factor. It slows the sampler, so it must
# gain as much as errors a fifth smaller do.
_WIDE_RATIO, _GAIN_OF_A_LOG = 2.0, 0.2
# Scales of their own matter only if the outputs' spreads differ by this factor; none is magnified over 1,000 times.
_UNEVEN_RATIO, _SMALLEST_SCALE = 3.0, 1e-3
# A wrapper that leaves under this share of the typical error need only score better than the plain emulator.
_FAR_CLOSER = 0.5


@dataclass(frozen=True, eq=False)
class AutoRecipe:
    """``leaf`` carries the user's options. With ``is_single``, the result has hyperparameters that can be sampled."""

    leaf: GPRecipe
    is_single: bool = False
    screens: list[str] = field(default_factory=SCREENS.copy)

    def fit(self, runs: Ensemble) -> ForwardModel:
        final = ProcessRecipe(self.leaf, Effort.SINGLE if self.is_single else Effort.BLEND)
        # A basis that the user gives is in the outputs' own units, and on their own grid.
        if self.leaf.basis is not None or runs.n_runs < _FEWEST_RUNS:
            return final.fit(runs)
        few = _some_of(runs)
        quick: Any = ProcessRecipe(replace(self.leaf, is_refit=True), Effort.QUICK)
        chosen, record = quick, _left_out(quick, few)
        for log, scale in _transforms(runs):
            if _is_exact(record):
                break
            trial = _left_out(recipe := TransformedRecipe(quick, log, scale), few)
            is_new_log = (log != (runs.output_space.log if chosen is quick else chosen.log)).any()
            if trial.beats(record, _GAIN_OF_A_LOG) if is_new_log else trial.beats(record):
                chosen, record = recipe, trial
        if not self.is_single and not _is_exact(record) and (wrapper := self._wrapper(few, quick, chosen)):
            with suppress(ValueError):
                return wrapper.fit(runs)
        if chosen is not quick:
            # The transformed runs may not support as many components as the user named.
            with suppress(ValueError):
                return replace(chosen, inner=final).fit(runs)
        return final.fit(runs)

    def _wrapper(self, runs: Ensemble, quick: Recipe, chosen: Recipe) -> Recipe | None:
        """Return the screened recipe that beats the ``chosen`` one, around an inner one that chooses afresh."""
        winner, record = None, None
        for name in self.screens:
            if (candidate := resolve_name(name)(runs, quick)) is None:
                continue
            with suppress(ValueError):
                record, trial = record or cross_validate(chosen, runs), cross_validate(candidate, runs)
                # A logarithm scores well on the smallest outputs alone, and the winner may still take one.
                is_far_closer = trial.typical_error < _FAR_CLOSER * record.typical_error
                if trial.beats(record) or (is_far_closer and trial.beats(cross_validate(quick, runs))):
                    others = [other for other in self.screens if other != name]
                    winner, record = replace(candidate, inner=replace(self, screens=others)), trial
        return winner

    @staticmethod
    def restore(record: Record) -> ForwardModel:
        forms = {"single": WarpedEmulator.from_record, "blend": Blend.from_record}
        return forms.get(record["form"], TransformedRecipe.restore)(record)


def _some_of(runs: Ensemble) -> Ensemble:
    if runs.n_runs <= _MOST_RUNS:
        return runs
    return runs.take(np.random.default_rng(0).permutation(np.lexsort(runs.unit_design.T))[:_MOST_RUNS])


def _left_out(recipe: Recipe, runs: Ensemble) -> HeldOut:
    """Leave out one run at a time. Without a refit that flatters, but it flatters each transform alike."""
    forward: Any = recipe.fit(runs)
    marginals = getattr(forward, "member", forward).left_out()
    marginals = forward.from_member(marginals) if isinstance(forward, Transformed) else marginals
    readout = Readout(forward)
    return HeldOut(runs, *on_grid(readout, *readout.deviations(marginals)))


def _is_exact(held: HeldOut) -> bool:
    runs = held.runs
    sizes = np.sqrt(mean_of_known(runs.standardised**2, axis=0))
    # Where an output is positive, its smallest values may be measured to a share of their own size.
    least = np.fmin.reduce(runs.outputs, axis=0) / runs.scale
    sizes = np.where((least > 0) & ~runs.output_space.log, np.minimum(sizes, 10 * least), sizes)
    errors = np.sqrt(mean_of_known(held.errors**2, axis=0))
    return not (errors > _EXACT_ENOUGH * sizes + 1e-12).any()


def _transforms(runs: Ensemble) -> Iterator[tuple[np.ndarray, str | np.ndarray]]:
    """Yield each mask of logged outputs, with each choice of scale, that differs enough from the runs' own."""
    space, given = runs.output_space, runs.to_record()["scale_choice"]
    series, least, most = (
        space.index.series,
        *(own.reduce(runs.outputs, axis=0) for own in (np.fmin, np.fmax)),
    )
    is_wide = np.isin(series, series[most > _WIDE_RATIO * least]) & ~np.isin(series, series[least <= 0])
    # A scale that the user has set is kept, and its numbers would not suit logarithms.
    is_free = isinstance(given, str) and given == "series"
    masks = [space.log] + [space.log | is_wide] * bool(
        (is_wide & ~space.log).any() and isinstance(given, str)
    )
    for log in masks:
        if log is not space.log:
            yield log, given
        own = transformed(runs, log, given)
        spreads = np.nan_to_num(np.sqrt(mean_of_known(own.standardised**2, axis=0)))
        if is_free and np.quantile(spreads[spreads > 0], 0.1) * _UNEVEN_RATIO < spreads.max():
            yield log, own.scale * spreads.clip(min=_SMALLEST_SCALE)
