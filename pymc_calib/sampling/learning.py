"""Learning a stochastic simulator's likelihood in rounds, each with its calls nearer to the posterior."""

import math
import os
from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pymc_calib.data.options import checked_count, checked_flag
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.learning.density import FEWEST_RUNS, LearnedDensity
from pymc_calib.learning.trust import self_test
from pymc_calib.models.abc.learned import learned_term
from pymc_calib.models.abc.likelihoods import Theta, by_labels, checked_inputs, flattened
from pymc_calib.models.abc.term import Summary, draw_seeds, statistics_of
from pymc_calib.sampling.arguments import RandomSeed, seed_from
from pymc_calib.sampling.inputs_posterior import InputsPosterior, InputsPrior
from pymc_calib.simulators.rounds import Rounds
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.storage.limits import check_fits_in_memory
from pymc_calib.storage.progress import ProgressDisplay

_FEWEST_CALLS = 4 * FEWEST_RUNS
# Shares of the calls: from the prior; in a round while the posterior still shrinks; and in one once it has settled.
_FIRST_SHARE, _SMALL_SHARE, _LARGE_SHARE = 0.15, 0.1, 0.3
_SETTLED = 0.35  # The posterior has settled if so many of the last round's calls are still in focus.
# Calls follow the prior times this power of the likelihood, so that they cover the posterior's tails, and the modes
# that an early fit underrates.
_POWER = 0.5
_BEYOND_FOCUS = (
    0.02  # The focus is where the likelihood is as high as at all but this share of the next calls.
)
_PRIOR_DRAWS = 500  # They only set the scale of a search.
_COPIES_IN_MEMORY = 6


def LearnedLikelihood(
    name: str,
    simulator: Simulator,
    theta: Theta,
    *,
    observed: ArrayLike,
    n_calls: int = 10_000,
    summary: Summary | None = None,
    dims: str | Sequence[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    same_simulator: bool = False,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> pt.TensorVariable:
    """Learn a stochastic simulator's likelihood from its calls, now, and add it to the enclosing model.

    The calls come in rounds: first from the prior, then ever nearer to the posterior. Small neural networks learn the
    density of the outputs given the inputs, and the chance that a call succeeds. The result is an ordinary
    differentiable term, so sampling makes no more calls. :func:`sample` also jumps between its modes.

    Parameters
    ----------
    name : str
        Name of the observed variable.
    simulator : Simulator
        A stochastic simulator. Its ``vectorized`` and ``executor`` are used. It need not be repeatable.
    theta : tensor or list of tensors
        Its inputs, which reach it as one flat array. They may be any function of variables with proper priors.
    observed : array_like
        The data, shaped like the simulator's output.
    n_calls : int, default 10,000
        Calls of the simulator in all, with those in the checkpoint. At least 200.
    summary : callable, optional
        Maps one output to its statistics. A call has failed if any of them is not finite. Of more than 24
        statistics, a few summaries are learnt.
    dims : str or sequence of str, optional
        Dimensions of ``observed``.
    checkpoint : path, optional
        A folder in which each call is stored as it finishes. The same call goes on from there. The stored calls
        also serve a larger ``n_calls``, or another ``summary``. Those of another simulator are refused.
    same_simulator : bool
        Go on with the stored calls although the simulator has changed, as after mending a crash.
    random_seed : int or Generator, optional
        Fixes the calls and what is learnt. The default is the checkpoint's.
    progressbar : bool
        Whether to show progress on stderr.

    Returns
    -------
    TensorVariable
        The observed variable. Its predictive draws are raw runs of the simulator.

    Raises
    ------
    TypeError
        If ``simulator`` is not a stochastic :class:`Simulator`, or if ``observed`` is a tensor.
    ValueError
        If an argument is not valid; if too few calls succeed; if the observation is unlike anything simulated; or if
        the likelihood fails its test on held-out calls. The message says what to try.
    SimulatorError
        If the simulator raises an exception that is not among its ``failures``.

    Notes
    -----
    Any error after the calls have begun has the attribute ``runs``, a table of each call's inputs and ``output``.

    References
    ----------
    Papamakarios, Sterratt and Murray (2019). Sequential neural likelihood: fast likelihood-free inference with
    autoregressive flows. *AISTATS*.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta, rng: rng.normal(theta, 1), shape=1, stochastic=True)
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 5)
    ...     y = pmc.LearnedLikelihood("y", simulator, mean, observed=[2], n_calls=300, random_seed=1, progressbar=False)
    >>> simulator.calls
    300
    """
    model, inputs = pm.modelcontext(None), flattened(theta)
    data, statistics = checked_inputs(simulator, by_labels(observed, 0.0, summary, dims)[0], summary)
    n_calls = checked_count("n_calls", n_calls, least=_FEWEST_CALLS)
    checked_flag("same_simulator", same_simulator)
    bar = ProgressDisplay(["Calls"], n_calls, enabled=checked_flag("progressbar", progressbar))
    _check_place(model, name, dims, data.shape)
    check_fits_in_memory(
        _COPIES_IN_MEMORY * n_calls * data.size,
        f"Learning from {n_calls:,} outputs of {data.size:,} numbers",
        "Make the simulator return statistics in place of its raw output.",
    )
    prior = InputsPrior(model.root, inputs)
    rounds = Rounds(simulator, prior.n_inputs, bar)
    with rounds.kept(checkpoint, same_simulator=same_simulator), bar:
        seed = rounds.plans[0]["seed"] if rounds.plans and random_seed is None else seed_from(random_seed)
        learner = _Learner(prior, rounds, statistics, summary, n_calls, seed)
        while not learner.is_ready():
            with one_blas_thread(), np.errstate(all="ignore"):
                learner.plan_round()
        with one_blas_thread(), np.errstate(all="ignore"):
            density, points, logp = learner.tested_fit()
        bar.update(0, len(rounds.thetas))
        return learned_term(
            name,
            density,
            theta,
            data,
            summary=summary,
            simulator=simulator,
            dims=dims,
            population=prior.by_variable(points),
            log_posterior=logp,
        )


def _check_place(
    model: pm.Model, name: str, dims: str | Sequence[str] | None, shape: tuple[int, ...]
) -> None:
    """Find now what PyMC would refuse only after all the calls."""
    if model.name_for(name) in model.named_vars:
        raise ValueError(f"The model already has a variable named {name!r}. Choose another name.")
    if dims is not None and len([dims] if isinstance(dims, str) else dims) != len(shape):
        raise ValueError(f"dims is {dims!r}, but the simulator's output has shape {shape}. Name each axis.")


class _Learner:
    """Each round's plan depends only on the seed and the calls before it, so a run resumes as if unbroken."""

    def __init__(
        self,
        prior: InputsPrior,
        rounds: Rounds,
        observed: np.ndarray,
        summary: Summary | None,
        n_calls: int,
        seed: int,
    ) -> None:
        self._prior, self._rounds, self._observed, self._summary = prior, rounds, observed, summary
        self._n_calls, self._seed = n_calls, seed
        self._statistics = np.empty((0, len(observed)))
        with np.errstate(all="ignore"):
            self._draws = prior.draw(_PRIOR_DRAWS, np.random.default_rng([seed, 0]))

    def is_ready(self) -> bool:
        """Make the calls that are planned, and return whether they are all."""
        rounds, start = self._rounds, len(self._statistics)
        rounds.finish()
        if start < len(rounds.thetas):
            new = statistics_of(
                rounds.outputs[start:], self._summary, len(self._observed), rounds.thetas[start:]
            )
            self._statistics = np.vstack([self._statistics, new])
        return len(rounds.thetas) >= self._n_calls and self._focus() is not None

    def _focus(self) -> np.ndarray | None:
        """Return which calls matter most, unless that was decided for other statistics."""
        plans = self._rounds.plans
        return plans[-1]["focus"] if plans and np.array_equal(plans[-1]["observed"], self._observed) else None

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, 1 + len(self._rounds.plans)])

    def _fit(self, rng: np.random.Generator, *, rough: bool) -> LearnedDensity:
        shape = self._rounds.outputs.shape[1:] if self._summary is None else None
        return LearnedDensity.fit(
            self._rounds.thetas, self._statistics, rng, focus=self._focus(), shape=shape, rough=rough
        )

    def _size(self, share: float) -> int:
        """Return a round's calls. The last round takes in what would be too few for another."""
        size = max(round(share * self._n_calls), 2 * FEWEST_RUNS)
        left = max(self._n_calls - len(self._statistics), 0)
        return left if left < 1.5 * size else size

    def plan_round(self) -> None:
        rng, old = self._rng(), self._rounds.thetas
        n_succeeded = np.isfinite(self._statistics[:, 0]).sum()
        if n_succeeded < FEWEST_RUNS:
            self._refuse_if_hopeless(n_succeeded)
            thetas = self._prior.evaluate(self._prior.draw(self._size(_FIRST_SHARE), rng))[1]
            is_near = np.ones(len(old), bool)
        else:
            curve = self._fit(rng, rough=True).given(self._observed)
            posterior = InputsPosterior(self._prior, self._draws, curve, _POWER)
            thetas = posterior.thetas(
                max(self._size(_LARGE_SHARE), self._size(_SMALL_SHARE), _PRIOR_DRAWS), rng
            )
            is_near = curve(old, quick=True) >= np.quantile(
                curve(thetas[:_PRIOR_DRAWS], quick=True), _BEYOND_FOCUS
            )
            has_settled = is_near[-len(self._rounds.plans[-1]["thetas"]) :].mean() > _SETTLED
            thetas = thetas[: self._size(_LARGE_SHARE if has_settled else _SMALL_SHARE)]
        focus = np.append(is_near, np.ones(len(thetas), bool))
        self._rounds.add(
            thetas, draw_seeds(rng, len(thetas)), seed=self._seed, observed=self._observed, focus=focus
        )

    def _refuse_if_hopeless(self, n_succeeded: int) -> None:
        n_made = len(self._statistics)
        if (
            n_made >= self._n_calls
            or (n_succeeded + 3 * math.sqrt(n_succeeded + 1)) * self._n_calls < FEWEST_RUNS * n_made
        ):
            raise ValueError(
                f"Only {n_succeeded} of {n_made} calls from the prior gave finite statistics, and learning takes "
                f"{FEWEST_RUNS}. Narrow the prior to where the simulator works, mend the summary, or raise n_calls."
            )

    def tested_fit(self) -> tuple[LearnedDensity, np.ndarray, np.ndarray]:
        """Return the density, and points of its posterior with their log densities; or refuse it."""
        rng = self._rng()
        density = self._fit(rng, rough=False)
        points, logp, _ = InputsPosterior(
            self._prior, self._draws, density.given(self._observed), 1.0
        ).population(rng)
        if faults := self_test(density, self._observed, self._prior.evaluate(points)[1], rng).faults():
            heading = (
                f"The likelihood that was learnt from {density.n_runs:,} calls (n_calls) cannot be trusted."
            )
            raise ValueError("\n".join([heading, *faults]))
        return density, points, logp
