"""Dask's executor can report an error of its own in place of a result, when a worker dies."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import pymc_calib as pmc
from tests.sampling.runs import assert_same_draws

DESIGN = pmc.sobol_design({"a": (0, 1), "b": (2, 3)}, 8, random_seed=1)
NOISY = pmc.Simulator(lambda theta, rng: rng.normal(theta), shape=2, stochastic=True)


class GarblingPool(ThreadPoolExecutor):
    """Runs every task, and loses the results of those whose positions are ``lost``."""

    def __init__(self, lost):
        super().__init__(1)
        self._lost, self._positions = lost, count()

    def submit(self, fn, *arguments):
        def garbled():
            fn(*arguments)
            raise ValueError("too many values to unpack")

        return (
            super().submit(garbled) if next(self._positions) in self._lost else super().submit(fn, *arguments)
        )


def test_an_ensemble_keeps_every_run():
    options = {"random_seed": 1, "progressbar": False}
    with GarblingPool({2, 5}) as pool:
        ensemble = pmc.run_ensemble(NOISY, DESIGN, executor=pool, **options)
    np.testing.assert_array_equal(ensemble.outputs, pmc.run_ensemble(NOISY, DESIGN, **options).outputs)


def test_a_run_is_tried_only_twice():
    with GarblingPool({2, len(DESIGN)}) as pool, pytest.warns(UserWarning, match="1 of 8 runs failed"):
        pmc.run_ensemble(NOISY, DESIGN, executor=pool, progressbar=False)


def test_a_batch_is_whole():
    with GarblingPool({1}) as pool:
        outputs = pmc.Simulator(lambda theta: 2 * theta, shape=2, executor=pool).run(DESIGN)
    np.testing.assert_array_equal(outputs, 2 * DESIGN)


def test_chains_give_the_same_draws(line, every_iteration):
    with GarblingPool({0, 10, 45}) as pool:
        assert_same_draws(line.sample(executor=pool, cores=None), line.unbroken)


def test_an_error_that_comes_again_stops_the_chains(line):
    with GarblingPool(range(100)) as pool, pytest.raises(ValueError, match="to unpack"):
        line.sample(executor=pool, cores=None)
