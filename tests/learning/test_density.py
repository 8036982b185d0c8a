"""The learnt density, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.learning.density import LearnedDensity
from pymc_calib.learning.network import Network, Pass, Rows
from pymc_calib.learning.scales import OutputScale
from pymc_calib.learning.summaries import Summaries, few_among_noise, informative_columns
from pymc_calib.learning.trust import SelfTest, self_test
from pymc_calib.storage.records import pack, unpack

OBSERVED = np.array([1.0, 1.5, 7.0])
GRID = np.linspace(-2, 2, 201)[:, None]


def simulate(thetas, rng):
    """A small count, a skewed output and a constant. Calls fail more often as theta grows."""
    (theta,) = thetas.T
    outputs = np.column_stack(
        [rng.poisson(np.exp(theta)), rng.lognormal(0, np.exp(theta / 2)), 7 + 0 * theta]
    )
    return np.where(rng.random((len(theta), 1)) < expit(1 - 2 * thetas), outputs, np.nan)


def true_log_likelihood(theta):
    count, size = stats.poisson(np.exp(theta)), stats.lognorm(np.exp(theta / 2))
    return count.logpmf(OBSERVED[0]) + size.logpdf(OBSERVED[1]) + np.log(expit(1 - 2 * theta))


def posterior_draws(density, observed, rng):
    weights = np.exp(density.log_density(GRID, observed))
    return rng.choice(GRID, 500, p=weights / weights.sum())


@pytest.fixture(scope="module")
def density():
    rng = np.random.default_rng(0)
    thetas = rng.uniform(-2, 2, (4000, 1))
    with one_blas_thread():
        return LearnedDensity.fit(thetas, simulate(thetas, rng), rng, rough=True)


def test_counts_skew_and_failures_are_learnt_with_their_normalisation(density):
    true, learnt = np.exp(true_log_likelihood(GRID[:, 0])), np.exp(density.log_density(GRID, OBSERVED))
    assert np.abs(learnt - true).sum() / true.sum() < 0.15
    assert density.success(GRID) == pytest.approx(expit(1 - 2 * GRID[:, 0]), abs=0.06)
    assert density.columns.tolist() == [0, 1]


def test_draws_follow_the_simulator(density):
    counts, sizes = density.draw(np.full((4000, 1), -0.5), np.random.default_rng(1)).T
    shares = [(counts == count).mean() for count in range(3)]
    assert shares == pytest.approx(stats.poisson(np.exp(-0.5)).pmf(range(3)), abs=0.05)
    assert stats.kstest(sizes, stats.lognorm(np.exp(-0.25)).cdf).statistic < 0.05


def test_one_point_equals_a_batch_and_has_its_gradient(density):
    thetas = np.array([[-30.0], [-1.0], [0.3], [9.0]])
    for observed in (OBSERVED, np.array([0.0, 1e4, 7.0])):
        values, grads = density.log_density_and_grad(thetas, observed)
        ahead, back = (density.log_density(thetas + step, observed) for step in (1e-6, -1e-6))
        assert values == pytest.approx(density.log_density(thetas, observed), rel=1e-6)
        assert grads[:, 0] == pytest.approx((ahead - back) / 2e-6, rel=1e-4, abs=1e-5)


def test_a_process_trend_keeps_the_normalisation_the_gradient_and_the_record():
    rng, thetas = np.random.default_rng(0), np.linspace(-2, 2, 30).repeat(60)[:, None]
    with one_blas_thread():
        density = LearnedDensity.fit(thetas, simulate(thetas, rng), rng, rough=True, by_point=True)
    assert density.process is not None
    true, learnt = np.exp(true_log_likelihood(GRID[:, 0])), np.exp(density.log_density(GRID, OBSERVED))
    assert np.abs(learnt - true).sum() / true.sum() < 0.15
    test_one_point_equals_a_batch_and_has_its_gradient(density)
    test_a_record_restores_it_exactly(density)


def test_one_member_alone_adds_no_tail(density):
    weights = [layer[[0, 0, 0, 0]] for layer in density.weights]
    sound, far, observed = (
        replace(density, weights=[*weights]),
        np.array([[-1.8]]),
        np.array([1.0, 40.0, 7.0]),
    )
    weights[2] = weights[2].copy()
    weights[2][3, 3, -1] += 1.5  # This member thinks the second output far noisier.
    wild = replace(density, weights=weights)
    assert np.ptp(wild.by_member(far, wild.given(observed).observed)) > 4
    value, grad = wild.given(observed).at(far[0])
    assert value == pytest.approx(wild.log_density(far, observed)[0], rel=1e-6)
    assert 0 < value - sound.log_density(far, observed)[0] < 1
    assert grad == pytest.approx(sound.given(observed).at(far[0])[1])


def test_a_record_restores_it_exactly(density):
    restored = LearnedDensity.from_record(unpack(pack(density.to_record())))
    assert np.array_equal(restored.log_density(GRID, OBSERVED), density.log_density(GRID, OBSERVED))


def test_the_self_test_passes_a_sound_fit_and_names_each_fault(density):
    rng = np.random.default_rng(2)
    draws = posterior_draws(density, OBSERVED, rng)

    def faults(density=density, observed=OBSERVED, draws=draws):
        return " ".join(self_test(density, np.array(observed), draws, rng).faults())

    assert faults() == ""
    assert "unlike anything simulated" in faults(observed=[1, -3, 7])
    assert "unlike anything simulated" in faults(observed=[1, 1.5, 8])
    assert "do not follow" in faults(replace(density, ranks=density.ranks**2))
    assert "beyond the inputs" in faults(draws=draws - 2)
    assert not SelfTest(0, 1e-3, 0, 0).faults()
    assert "may be the observation" in SelfTest(0, 1e-3, 1, 0).faults()[-1]
    apart = [layer.copy() for layer in density.weights]
    apart[2][:, 1, -1] += 6, -6
    apart[2][:, 1, -2] += 6, 6
    assert "different posteriors" in faults(
        replace(density, weights=apart, scores=density.scores - 1e3), draws=GRID
    )


def test_the_training_gradient_equals_differences():
    rng, network = np.random.default_rng(3), Network(2, np.array([True, False, True]), can_fail=True)
    masks = network.masks()
    weights = [
        own + mask * rng.normal(0, 0.05, own.shape)
        for own, mask in zip(network.initial_weights(2, rng), masks, strict=True)
    ]
    rows = Rows(
        *(rng.normal(size=(2, n, 9)) for n in (2, 3)), *rng.random((2, 2, 2, 9)), rng.random((2, 1, 9)) < 0.7
    )
    done = Pass(network, weights, rows)
    for at, (grad, given) in enumerate(zip(done.gradients(np.ones((2, 9))), done.given, strict=True)):
        step = 1e-6 * masks[at] * rng.normal(size=weights[at].shape)
        ahead, back = (
            Pass(network, [*weights[:at], weights[at] + own, *weights[at + 1 :]], rows)
            for own in (step, -step)
        )
        assert (grad @ given.mT * step).sum() == pytest.approx(
            (ahead.log_density - back.log_density).sum() / 2, rel=1e-4
        )
    # No output may depend on a later one, or the density would not integrate to 1.
    later = Pass(network, weights, rows._replace(values=rows.values + np.array([0, 0, 1])[:, None]))
    assert later.log_outputs[:, :2] == pytest.approx(done.log_outputs[:, :2], abs=1e-12)


@pytest.mark.parametrize(
    ("draw", "power", "is_tied"),
    [
        (lambda rng: rng.normal(3e-9, 1e-9, 900), 1, False),
        (lambda rng: rng.lognormal(0, 2, 900), 0, False),
        (lambda rng: -rng.lognormal(0, 2, 900), 0, False),
        (lambda rng: rng.binomial(10, 0.5, 900) / 10, 1, True),
        (lambda rng: rng.normal(size=900) * (rng.random(900) < 0.6), 1, True),
    ],
)
def test_an_output_finds_its_scale_and_comes_back(draw, power, is_tied):
    values = draw(np.random.default_rng(4))
    scale = OutputScale.fit(values, np.ones(900, bool), np.full((900, 1), 1 / 30))
    assert (scale.power, scale.is_tied) == (power, is_tied)
    assert scale.inverse(scale(values)[0]) == pytest.approx(values, rel=1e-9, abs=0)


def test_statistics_that_others_determine_are_dropped():
    a, b = np.random.default_rng(5).normal(size=(2, 200))
    assert informative_columns(np.column_stack([a, 0 * a, b, 1 - a - b, np.exp(-b), a * b])).tolist() == [
        0,
        2,
        5,
    ]


def test_summaries_of_a_long_sample_find_its_mean_and_its_spread():
    rng = np.random.default_rng(6)
    inputs = rng.normal(size=(2500, 2))
    samples = rng.normal(0.2 * inputs[:, :1], np.exp(0.2 * inputs[:, 1:]), (2500, 60))
    summaries, left_out = Summaries.fit(inputs[:2000], samples[:2000], np.ones(2000, bool), (60,))

    def errors(features, rows):
        return np.sqrt(
            np.linalg.lstsq(np.c_[np.ones(len(features)), features], inputs[rows])[1] / len(features)
        )

    fresh = samples[2000:]
    sufficient = errors(np.c_[fresh.mean(axis=1), np.log(fresh.std(axis=1))], slice(2000, None))
    assert errors(summaries(fresh), slice(2000, None)) == pytest.approx(sufficient, rel=0.08)
    assert errors(left_out, slice(2000)) == pytest.approx(sufficient, rel=0.08)


def test_a_few_statistics_are_picked_from_noise_unless_the_rest_says_something():
    rng, focus = np.random.default_rng(8), np.ones(2000, bool)
    inputs, outputs = rng.normal(size=(2000, 2)), rng.normal(size=(2000, 40))
    outputs[:, 3] += inputs[:, 0]
    outputs[:, 9] *= np.exp(inputs[:, 1] / 2)
    assert few_among_noise(inputs, outputs, focus).tolist() == [3, 9]
    # The second input now also sets a correlation, which no single entry shows.
    memory = 0.8 * np.tanh(inputs[:, 1])
    for at in range(11, 40):
        outputs[:, at] = memory * outputs[:, at - 1] + np.sqrt(1 - memory**2) * outputs[:, at]
    assert few_among_noise(inputs, outputs, focus) is None


def test_a_misfit_that_the_summaries_hide_is_refused():
    rng = np.random.default_rng(9)
    thetas = rng.uniform(-2, 2, (1000, 1))
    with one_blas_thread():
        density = LearnedDensity.fit(thetas, rng.normal(thetas, 3, (1000, 100)), rng, rough=True)
    draws, observed = rng.normal(0, 0.3, (200, 1)), rng.normal(0, 3, 100)
    assert not self_test(density, observed, draws, rng).faults()
    ringing = observed + 12 * (-1) ** np.arange(100)
    assert "unlike anything simulated" in self_test(density, ringing, draws, rng).faults()[0]


def test_too_few_runs_and_constant_ones_are_refused():
    rng = np.random.default_rng(7)
    with pytest.raises(ValueError, match="Only 20 of 20 runs"):
        LearnedDensity.fit(rng.random((20, 1)), rng.random((20, 1)), rng)
    with pytest.raises(ValueError, match="same statistics"):
        LearnedDensity.fit(rng.random((90, 1)), np.ones((90, 2)), rng)
