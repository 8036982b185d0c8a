"""Space-filling designs."""

import numpy as np
import pytest
from scipy.stats import qmc

import pymc_calib as pmc

BOUNDS = {"rate": (1e-4, 1.0), "offset": (-3, 5), "mass": (1e9, 1e9 + 1)}


def in_unit_cube(design):
    return np.column_stack(
        [np.log10(design["rate"]) / 4 + 1, (design["offset"] + 3) / 8, design["mass"] - 1e9]
    )


@pytest.mark.parametrize("make", [pmc.latin_hypercube, pmc.sobol_design])
def test_each_stratum_has_one_run_on_linear_and_log_ranges(make):
    design = make(BOUNDS, 32, log_inputs=["rate"], random_seed=1)
    assert list(design.columns) == list(BOUNDS)
    assert (np.arange(32) == np.sort(np.floor(32 * in_unit_cube(design)), axis=0).T).all()
    assert design.equals(make(BOUNDS, 32, log_inputs=["rate"], random_seed=1))
    assert not design.equals(make(BOUNDS, 32, log_inputs=["rate"], random_seed=2))
    assert make({"x": (0, 1)}, 1).shape == (1, 1)


def test_the_hypercube_is_more_even_than_fifty_plain_ones():
    design = in_unit_cube(pmc.latin_hypercube(BOUNDS, 30, log_inputs=["rate"], random_seed=1))
    plain = [qmc.discrepancy(qmc.LatinHypercube(3, rng=seed).random(30)) for seed in range(50)]
    assert qmc.discrepancy(design) < min(plain)


def test_a_longer_sobol_design_extends_a_shorter_one():
    assert pmc.sobol_design(BOUNDS, 50, random_seed=3)[:10].equals(
        pmc.sobol_design(BOUNDS, 10, random_seed=3)
    )


@pytest.mark.parametrize(
    ("bounds", "n_runs", "log_inputs", "message"),
    [
        ([(0, 1)], 5, (), "map each input's name"),
        ({"a": (1, 0)}, 5, (), "lower one first"),
        ({"a": (0, np.inf)}, 5, (), "finite"),
        ({"a": (0, 1)}, 5, ["a"], "must be positive"),
        ({"a": (0, 1)}, 5, ["b"], "Unknown input"),
        ({"a": (0, 1)}, 2.5, (), "from 1 up"),
    ],
)
def test_bad_input(bounds, n_runs, log_inputs, message):
    with pytest.raises(ValueError, match=message):
        pmc.latin_hypercube(bounds, n_runs, log_inputs=log_inputs)
