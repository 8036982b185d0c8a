"""Tapes against PyTensor's own evaluation of the same model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_calib as pmc
from pymc_calib.models.distributions import LogitNormal
from pymc_calib.steps.tape import Tape, UnsupportedError
from pymc_calib.steps.tape_loop import OPERATIONS
from pymc_calib.steps.target import State, Target
from tests.problems import CASES, make_case

POINT = pt.vector(shape=(3,))
A, B, C = POINT[0], POINT[1], POINT[2]
GRAPHS = {
    "arithmetic": [
        A + B + C,
        A - B,
        A * B * C,
        A / B,
        -A,
        A**B,
        pt.sqr(A),
        pt.reciprocal(A),
        abs(A),
        pt.floor(A),
    ],
    "functions": [
        own(A)
        for own in (
            pt.exp,
            pt.log,
            pt.sigmoid,
            pt.softplus,
            pt.expm1,
            pt.log1p,
            pt.sqrt,
            pt.erf,
            pt.erfc,
            pt.erfinv,
        )
    ]
    + [pt.gammaln(abs(A)), pt.maximum(A, pt.log(B)), pt.minimum(pt.log(A), B), pt.clip(A, -1, 0.5)],
    "logic": [
        pt.switch(own, C, -np.inf)
        for own in (
            A < B,
            A <= 0,
            A > B,
            A >= 0,
            pt.eq(A, 0),
            pt.neq(A, 0),
            pt.isnan(pt.log(A)),
            pt.isinf(1 / A),
        )
    ]
    + [(A > 0) & (B > 0), (A > 0) | ~(B > 0), pt.all(POINT), pt.any(POINT > 1)],
    "arrays": [
        (POINT[:, None] * np.arange(2.0)).T.reshape((3, 2))[[2, 0]].sum(axis=0),
        pt.concatenate([POINT[::-1], [1.0]]),
        pt.full((2,), A),
        POINT.max() * POINT.prod() / POINT.shape[0],
    ],
}


def tape_of(graph):
    return Tape(graph, 3, {POINT: np.arange(3)}, {})


@pytest.mark.parametrize("name", GRAPHS)
def test_a_tape_equals_its_graph_in_any_batch(name):
    graph = pt.concatenate([own.astype("float64").ravel() for own in GRAPHS[name]])
    rows = np.vstack([np.random.default_rng(0).normal(0, 2, (20, 3)), np.zeros(3), [800, -800, 1]])
    tape, function = tape_of(graph), pm.compile([POINT], graph, mode="FAST_COMPILE")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tape.over(rows), [function(row) for row in rows], rtol=1e-12)
    np.testing.assert_array_equal(tape.over(rows), [tape(row)[0] for row in rows])


@pytest.mark.parametrize("name", GRAPHS)
def test_a_tapes_gradient_is_its_slope(name):
    rng = np.random.default_rng(0)
    for graph in GRAPHS[name]:
        tape, row = tape_of(graph.astype("float64").ravel()), rng.uniform(0.1, 0.9, 3) * [1, 2, -1]
        ahead, back = (tape.over(row + step * np.eye(3)) for step in (1e-6, -1e-6))
        if np.isfinite(ahead).all():
            weights = rng.normal(size=ahead.shape[1])
            (gradient,) = tape.gradient(np.append(row, weights))
            np.testing.assert_allclose(gradient, (ahead - back) @ weights / 2e-6, rtol=1e-5, atol=1e-8)


def test_a_branch_that_is_not_taken_leaves_the_gradient_alone():
    tape = tape_of(pt.switch(A > 0, pt.sqrt(A) * pt.log(A), 2 * A)[None])
    np.testing.assert_array_equal(tape.gradient(np.array([-1.0, 0, 0, 1]))[0], [2, 0, 0])


def test_those_graphs_use_every_operation():
    used = [
        tape_of(own.astype("float64").ravel())._instructions[:, 0] for each in GRAPHS.values() for own in each
    ]
    assert set(np.concatenate(used)) == set(range(len(OPERATIONS)))


@pytest.mark.parametrize(
    "graph", [pt.sin(POINT), POINT[A.astype(int)][None], POINT.astype(int), pt.exp(A + np.arange(1e5))]
)
def test_what_a_tape_lacks_is_refused(graph):
    with pytest.raises(UnsupportedError):
        tape_of(graph)


def with_users_terms():
    with pm.Model() as model:
        centre = pm.Gamma("centre", 2, 4)
        chosen = {"t0": pm.Normal("t0", centre, 0.3), "t1": pm.Beta.dist(2, 3)}
        make_case().model(parameters=chosen, hyperparameters="mode")
        pm.Poisson("count", centre)
        pm.StudentT("extra", nu=4, mu=centre, observed=[0.2, 0.9])
        pm.Potential("far", pt.log(pt.sigmoid(centre - 2000)))
    return model


@pytest.mark.parametrize(
    "make",
    [
        with_users_terms,
        lambda: make_case(**CASES["discrepancy"]).model(priors=pmc.Priors.gpmsa()),
        lambda: make_case(n_controls=1, sizes=(4, 5)).model(discrepancy=pmc.Discrepancy.process()),
    ],
)
@pytest.mark.slow
def test_our_models_need_no_compiler(make):
    model, rng = make(), np.random.default_rng(0)
    target = Target(model)
    assert isinstance(target._function, Tape)
    position = target.position_of(target.initial_point) + rng.uniform(-0.3, 0.3, target.size)
    expected = model.compile_logp()(target.point_at(position))
    assert State(target, position).logp == pytest.approx(expected, rel=1e-9)


def test_a_share_has_the_logit_normal_density_and_a_transform():
    with pm.Model() as model:
        share = LogitNormal("share", 2.0, 3.0)
    logp = model.compile_logp(mode="FAST_COMPILE")({"share_logodds__": 5.0})
    assert logp == pytest.approx(stats.norm.logpdf(5, 2, 3))
    draws = pm.draw(share, 300, random_seed=0, mode="FAST_COMPILE")
    assert stats.kstest(stats.logistic.ppf(draws), stats.norm(2, 3).cdf).pvalue > 0.001


def test_the_inverse_error_function_is_scipys():
    tails = 1 - np.logspace(-15, -1, 30)
    values, x = np.r_[np.linspace(-1, 1, 41), tails, -tails, 1e-20, 1.5], pt.vector(shape=(1,))
    found = Tape(pt.erfinv(x), 1, {x: np.arange(1)}, {}).over(values[:, None])
    np.testing.assert_allclose(found[:, 0], special.erfinv(values), rtol=1e-13)
