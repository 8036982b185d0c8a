"""The default number of components."""

from collections.abc import Callable

import numpy as np

from pymc_calib.gp.basis import Basis, FilledOutputs
from pymc_calib.gp.likelihood import Runs
from pymc_calib.gp.neighbours import shuffled_runs
from pymc_calib.models.modes import ModeFinder
from pymc_calib.models.priors import Priors

MOST_COMPONENTS = 20
_SMALLEST_SKILL = 0.3
_SMALLEST_GAIN = 0.05
_NEGLIGIBLE_ERROR = 1e-4
_LOOK_AHEAD = 2
_MOST_RUNS_LEFT_OUT = 2000


def default_n_components(
    outputs: FilledOutputs, vectors: np.ndarray, runs_on: Callable[[Basis], Runs]
) -> np.ndarray:
    """Return the hyperparameters' mode, under the default priors, for each component that is worth keeping.

    A component is worth keeping if leave-one-out predictions explain 30% of its variance, and that gains 5% of
    the squared error already made on those before it. The search ends after two in a row that are not, or when
    the rest is under a ten-thousandth of the runs' spread.
    """
    variances = (vectors**2).sum(axis=0)
    is_needed = np.cumsum(variances[::-1])[::-1] > _NEGLIGIBLE_ERROR**2 * variances.sum()
    runs = runs_on(Basis(outputs, vectors[:, : min(is_needed.sum(), MOST_COMPONENTS)]))
    finder, modes, n_kept, error = ModeFinder(runs, Priors()), [], 1, 0.0
    for position, component in enumerate(runs.components):
        modes.append(finder.row(position))
        rows = shuffled_runs(component)[:_MOST_RUNS_LEFT_OUT]
        predicted, _ = runs.block(position, modes[-1]).leave_one_out(rows)
        missed = np.mean((predicted - component.weights[rows]) ** 2) / np.mean(component.weights[rows] ** 2)
        if 1 - missed > _SMALLEST_SKILL and (1 - missed) * variances[position] > _SMALLEST_GAIN * error:
            n_kept = position + 1
        elif position + 1 >= n_kept + _LOOK_AHEAD:
            break
        error += missed * variances[position]
    return np.array(modes[:n_kept])
