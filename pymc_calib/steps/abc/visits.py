"""Some of the states that warm-up visits, kept for their runs. Each is one vector, which is cheap to checkpoint."""

import math

import numpy as np

from pymc_calib.models.abc.estimators import Synthetic
from pymc_calib.steps.abc.chain import WARM_UP, Chain
from pymc_calib.steps.abc.distortion import Distortion, distortion
from pymc_calib.steps.abc.target import ABCTarget

# More states add nothing to the judgement, and more numbers would swell a checkpoint.
_MOST_STATES, _MOST_NUMBERS = 600, 300_000


def keep_visit(chain: Chain, visits: list[np.ndarray], n_tune: int) -> None:
    """Add the chain's state if it is due, and has moved. The first window may still be finding the posterior."""
    state, judged = chain.state, _judged(chain.target)
    numbers = sum(state.statistics[index].size for index in judged)
    stride = math.ceil(n_tune * max(1 / _MOST_STATES, numbers / _MOST_NUMBERS))
    is_due = WARM_UP.refit_shares[0] <= chain.phase.progress < 1 and not chain.phase.iteration % stride
    if is_due and not (visits and np.array_equal(visits[-1][: chain.target.size], state.position)):
        tables = (np.column_stack([state.seeds[index], state.statistics[index]]).ravel() for index in judged)
        visits.append(np.concatenate([state.position, *tables]))


def distortions(target: ABCTarget, visits: list[np.ndarray], rng: np.random.Generator) -> list[Distortion]:
    """Judge each term by the visits. A kernel assumes no shape, and is not judged."""
    found, start, rows = [Distortion() for _ in target.terms], target.size, np.array(visits)
    for index in _judged(target) if visits else ():
        term = target.terms[index]
        shape = (term.n_simulations, 1 + term.n_statistics)
        tables = rows[:, start : (start := start + math.prod(shape))].reshape(-1, *shape)
        assert isinstance(term.estimator, Synthetic)
        n_seeds = len(np.unique(tables[..., 0]))
        found[index] = distortion(term.estimator, rows[:, : target.size], tables[..., 1:], n_seeds, rng)
    return found


def _judged(target: ABCTarget) -> list[int]:
    return [index for index, term in enumerate(target.terms) if isinstance(term.estimator, Synthetic)]
