import numpy as np
import pandas as pd
import pytest

import pymc_calib as pmc
from pymc_calib.analysis.planning.run_choice import _Variance
from pymc_calib.models.fit import read_fit

BOUNDS = {"a": (0, 1), "b": (10, 20)}


def simulate(theta):
    return np.sin(7 * theta[0] + np.arange(3)) * np.cos(theta[1] / 2)


def run(design):
    return pmc.run_ensemble(simulate, design, bounds=BOUNDS, progressbar=False)


@pytest.fixture(scope="module")
def lopsided():
    return run(pmc.latin_hypercube(BOUNDS | {"a": (0, 0.5)}, 25, random_seed=0))


def dense_variance(hyper, runs, targets, diagonal):
    def kernel(left, right):
        return hyper[-3] * np.exp(-((left[:, None] - right) ** 2) @ hyper[:-3])

    cross = kernel(runs, targets)
    return hyper[-3] - (
        cross * np.linalg.solve(kernel(runs, runs) + diagonal * np.eye(len(runs)), cross)
    ).sum(axis=0)


def test_gains_equal_brute_force(lopsided):
    forward = read_fit(pmc.Emulator.fit(lopsided, kernel="squared_exponential")).forward
    component, hyper = forward.gps.components[0], forward.hyper[0]
    planned, targets, candidates = np.split(np.random.default_rng(0).random((30, 2)), [2, 22])
    variance = _Variance(
        next(forward.with_runs(planned).covariances(np.vstack([targets, candidates]))), 20, 0
    )
    variance.add(3)
    made, diagonal = np.vstack([component.points, planned, candidates[3]]), component.diagonal(hyper)[0]
    before = dense_variance(hyper, made, targets, diagonal).sum()
    after = [dense_variance(hyper, np.vstack([made, own]), targets, diagonal).sum() for own in candidates]
    np.testing.assert_allclose(variance.gains(), before - after, rtol=1e-4, atol=1e-6 * before)


@pytest.mark.parametrize("neighbours", [None, 15])
@pytest.mark.slow
def test_runs_fill_the_gap_and_beat_a_hypercube(lopsided, neighbours):
    proposed = pmc.next_runs(pmc.Emulator.fit(lopsided, neighbours=neighbours), 12, random_seed=0)
    assert list(proposed) == ["a", "b"]
    assert (proposed.a > 0.5).sum() >= 10
    holdout = run(pmc.sobol_design(BOUNDS, 256, random_seed=0))
    errors = [
        pmc.validate(pmc.Emulator.fit(lopsided.join(run(design))), holdout=holdout).relative_error
        for design in (proposed, pmc.latin_hypercube(BOUNDS, 12, random_seed=0))
    ]
    assert errors[0] < errors[1]


def test_pending_runs_count_as_made(lopsided):
    emulator = pmc.Emulator.fit(lopsided)
    both = pmc.next_runs(emulator, 6, random_seed=0)
    rest = pmc.next_runs(emulator, 3, pending=both[:3], random_seed=0)
    np.testing.assert_allclose(rest, both[3:])


def test_a_large_batch_has_no_repeats(lopsided):
    proposed = pmc.next_runs(pmc.Emulator.fit(lopsided), 140, random_seed=0)
    assert len(proposed.drop_duplicates()) == 140


def test_categories_run_out():
    design = pd.DataFrame({"u": list("aabbc"), "v": list("xyxyx")})
    emulator = pmc.Emulator.fit(pmc.Ensemble(design, [1.0, 2, 3, 5, 4], categorical=["u", "v"]))
    assert pmc.next_runs(emulator, 1).to_numpy().tolist() == [["c", "y"]]
    with pytest.raises(ValueError, match="Only 1 new run"):
        pmc.next_runs(emulator, 2)


@pytest.mark.parametrize(
    ("n_runs", "where", "message"),
    [(0, None, "from 1 up"), (1, "here", "'posterior', 'everywhere'"), (1, "posterior", "no observations")],
)
def test_bad_options(lopsided, n_runs, where, message):
    with pytest.raises(ValueError, match=message):
        pmc.next_runs(pmc.Emulator.fit(lopsided), n_runs, where=where)
