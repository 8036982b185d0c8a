"""Likelihoods for a stochastic simulator that has none of its own."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import along_dims, in_rows, labels_of
from pymc_calib.models.abc.estimators import COVARIANCES, DENSITIES, KERNELS, Synthetic
from pymc_calib.models.abc.record import attach_term
from pymc_calib.models.abc.term import ABCTerm, SimulatedData, Summary, summarise
from pymc_calib.models.graphs import refuse_foreign
from pymc_calib.simulators.simulator import Simulator

type Theta = pt.TensorVariable | ArrayLike | Sequence[pt.TensorVariable | ArrayLike]


def SyntheticLikelihood(
    name: str,
    simulator: Simulator,
    theta: Theta,
    *,
    observed: ArrayLike,
    epsilon: ArrayLike = 0.0,
    n_simulations: int | None = None,
    covariance: Literal["full", "diagonal", "shrunk"] = "full",
    density: Literal["normal", "kde"] = "normal",
    summary: Summary | None = None,
    dims: str | Sequence[str] | None = None,
) -> pt.TensorVariable:
    """Add a likelihood that fits a density to the statistics of a few simulations.

    The default is ``N(y | mean, covariance + diag(epsilon**2))``, with the moments of ``n_simulations``
    runs (Wood, 2010). Sample the model with :class:`HamiltonianABC` or :class:`ABCMetropolis`, which refuse
    statistics far from normal, and separate modes. :func:`LearnedLikelihood` takes both, from far fewer calls.

    Parameters
    ----------
    name : str
        Name of the observed variable.
    simulator : Simulator
        A stochastic simulator.
    theta : tensor or list of tensors
        Its inputs, which reach it as one flat array.
    observed : array_like
        The data, shaped like the simulator's output.
    epsilon : float or array_like, default 0
        Standard deviation of the tolerance: one number, or one for each statistic.
    n_simulations : int, optional
        Runs for each estimate. The default is 10 with a diagonal covariance and otherwise three for each
        statistic, at least 10; with ``density="kde"``, five times that. :func:`pilot_check` recommends one.
    covariance : {"full", "diagonal", "shrunk"}
        "diagonal" needs few runs, but is overconfident if the statistics are correlated. "shrunk" keeps as
        much of the correlations as the runs support.
    density : {"normal", "kde"}
        "kde" is a kernel density estimate, for a few statistics that are skewed.
    summary : callable, optional
        Maps one output to its statistics. It is applied to the data and to every run, and a run has failed
        if any of its statistics is not finite.
    dims : str or sequence of str, optional
        Dimensions of ``observed``.

    Returns
    -------
    TensorVariable
        The observed variable. Its predictive draws are raw runs of the simulator, without the tolerance.

    Raises
    ------
    TypeError
        If ``simulator`` is not a stochastic :class:`Simulator`, or if ``observed`` is a tensor.
    ValueError
        If ``observed`` or its summary is not finite; if it or ``epsilon`` has the wrong shape or labels; if
        ``theta`` belongs to another model; if ``n_simulations`` is too few for the covariance; or if an option is
        unknown or out of range.

    References
    ----------
    Wood (2010). Statistical inference for noisy nonlinear ecological dynamic systems. *Nature* 466, 1102-1104.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta, rng: rng.normal(theta, 1, 5), shape=5, stochastic=True)
    >>> data = [1.2, 3.1, 2.4, 0.9, 2.2]
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 5)
    ...     y = pmc.SyntheticLikelihood("y", simulator, mean, observed=data, summary=lambda run: run.mean())
    >>> model.observed_RVs
    [y]
    """
    check_choice("covariance", covariance, COVARIANCES)
    check_choice("density", density, DENSITIES)
    observed, epsilon = by_labels(observed, epsilon, summary, dims)
    data, statistics = checked_inputs(simulator, observed, summary)
    if n_simulations is None:
        n_simulations = 10 if covariance == "diagonal" else max(10, 3 * len(statistics))
        n_simulations *= 5 if density == "kde" else 1
    checked_count("n_simulations", n_simulations, least=2)
    if covariance == "full" and n_simulations <= len(statistics):
        raise ValueError(
            f"n_simulations={n_simulations} is too few for the full covariance of {len(statistics)} "
            f"statistics, which would be singular. Use about {3 * len(statistics)}, or "
            "covariance='shrunk' or 'diagonal'."
        )
    estimator = DENSITIES[density](statistics, checked_epsilon(epsilon, len(statistics)), covariance)
    return _observe(ABCTerm(name, simulator, summary, estimator, n_simulations), theta, data, dims)


def KernelLikelihood(
    name: str,
    simulator: Simulator,
    theta: Theta,
    *,
    observed: ArrayLike,
    epsilon: ArrayLike,
    n_simulations: int = 10,
    kernel: Literal["gaussian", "ball"] = "gaussian",
    summary: Summary | None = None,
    dims: str | Sequence[str] | None = None,
) -> pt.TensorVariable:
    """Add a likelihood that averages a kernel of the distance from each simulation to the data.

    It assumes nothing about the statistics' distribution, and its posterior does not depend on
    ``n_simulations``. It is noisy unless the statistics are few or ``epsilon`` is wide. Sample the model
    with :class:`HamiltonianABC` or :class:`ABCMetropolis`.

    Parameters
    ----------
    name, simulator, theta, observed, summary, dims
        As in :func:`SyntheticLikelihood`.
    epsilon : float or array_like
        The Gaussian kernel's standard deviation, or the ball's radius: one positive number, or one for
        each statistic.
    n_simulations : int, default 10
        Runs for each estimate.
    kernel : {"gaussian", "ball"}
        With "ball" a run counts if the Euclidean norm of ``(statistics - observed) / epsilon`` is at most 1.

    Returns
    -------
    TensorVariable
        The observed variable. Its predictive draws are raw runs of the simulator, without the tolerance.

    Raises
    ------
    TypeError, ValueError
        As in :func:`SyntheticLikelihood`, and if an entry of ``epsilon`` is zero.

    References
    ----------
    Wilkinson (2013). Approximate Bayesian computation (ABC) gives exact results under the assumption of model error.
    *Statistical Applications in Genetics and Molecular Biology* 12, 129-141.

    Examples
    --------
    >>> import pymc as pm, pymc_calib as pmc
    >>> simulator = pmc.Simulator(lambda theta, rng: rng.poisson(theta), shape=1, stochastic=True)
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 2, 0.5)
    ...     count = pmc.KernelLikelihood("count", simulator, rate, observed=[4], epsilon=0.5, kernel="ball")
    >>> model.observed_RVs
    [count]
    """
    check_choice("kernel", kernel, KERNELS)
    checked_count("n_simulations", n_simulations, least=1)
    observed, epsilon = by_labels(observed, epsilon, summary, dims)
    data, statistics = checked_inputs(simulator, observed, summary)
    tolerance = checked_epsilon(epsilon, len(statistics))
    if not tolerance.all():
        raise ValueError("A kernel needs a positive epsilon. Raise it, or use SyntheticLikelihood.")
    estimator = KERNELS[kernel](statistics, tolerance)
    return _observe(ABCTerm(name, simulator, summary, estimator, n_simulations), theta, data, dims)


def abc_terms(model: pm.Model) -> list[pt.TensorVariable]:
    """Return the model's variables that have a synthetic or a kernel likelihood."""
    return [rv for rv in model.observed_RVs if isinstance(rv.owner.op, SimulatedData)]


def check_choice(option: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def by_labels(
    observed: ArrayLike, epsilon: ArrayLike, summary: Summary | None, dims: str | Sequence[str] | None
) -> tuple[ArrayLike, ArrayLike]:
    """Put labelled data in the order of the model's coordinates, and ``epsilon`` in that of the statistics."""
    coords = pm.modelcontext(None).coords if dims else {}
    data = along_dims(observed, dims, coords, "observed")
    if (own := labels_of(epsilon)) is None:
        return data, epsilon
    if summary is not None:
        return data, in_rows(epsilon, labels_of(summary(np.array(data, float))), "epsilon", "the summary")
    if np.ndim(data) == 1 and (labels := labels_of(observed)) is not None and len(labels) == len(own):
        epsilon = pd.Series(in_rows(epsilon, labels, "epsilon", "observed"), labels)
    return data, along_dims(epsilon, dims, coords, "epsilon")


def checked_inputs(
    simulator: Simulator, observed: ArrayLike, summary: Summary | None
) -> tuple[np.ndarray, np.ndarray]:
    if not (isinstance(simulator, Simulator) and simulator.stochastic):
        raise TypeError(
            "This likelihood needs pmc.Simulator(fn, shape=..., stochastic=True), where fn takes (theta, "
            "rng). Give a deterministic simulator an ordinary likelihood, such as pm.Normal."
        )
    return checked_data(observed, simulator.shape, summary)


def checked_data(
    observed: ArrayLike, shape: tuple[int, ...], summary: Summary | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw data and their statistics."""
    if isinstance(observed, pt.TensorVariable):
        raise TypeError("observed must be an array of numbers, not pm.Data or another tensor.")
    data = np.ma.filled(np.ma.array(observed, dtype=float, copy=True), np.nan)
    if np.squeeze(data).shape != tuple(length for length in shape if length != 1):
        raise ValueError(
            f"observed has shape {data.shape}, but the simulator's output has shape {shape}. "
            "Make them equal; with a summary function, both describe the raw data."
        )
    data = data.reshape(shape)
    if not np.isfinite(data).all():
        raise ValueError(
            f"observed has NaN or infinite values at {np.flatnonzero(~np.isfinite(data))[:10].tolist()}. "
            "Leave those entries out of both the data and the simulator's output."
        )
    statistics = summarise(data.copy(), summary)
    if not (statistics.size and np.isfinite(statistics).all()):
        raise ValueError(f"The summary of observed is {statistics}. Make it return finite numbers.")
    return data, statistics


def checked_epsilon(epsilon: ArrayLike, n_statistics: int) -> np.ndarray:
    values = np.array(epsilon, dtype=float).ravel()
    if len(values) not in (1, n_statistics):
        raise ValueError(
            f"epsilon has {len(values)} entries for {n_statistics} statistics. Give one, or one for each."
        )
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(f"epsilon is a standard deviation: make it finite and not negative, not {values}.")
    return np.broadcast_to(values, n_statistics).copy()


def parts_of(theta: Theta) -> list:
    return list(theta) if isinstance(theta, list | tuple) else [theta]


def flattened(theta: Theta) -> pt.TensorVariable:
    tensors = (pt.as_tensor(part, allow_xtensor_conversion=True) for part in parts_of(theta))
    flat = pt.concatenate([tensor.astype("float64").ravel() for tensor in tensors])
    refuse_foreign(pm.modelcontext(None), flat, "theta")
    return flat


def _observe(
    term: ABCTerm, theta: Theta, data: np.ndarray, dims: str | Sequence[str] | None
) -> pt.TensorVariable:
    _, rv = SimulatedData(term)(flattened(theta), rng=pt.random.shared_rng(seed=None), return_next_rng=True)
    rv = pm.modelcontext(None).register_rv(rv, term.name, observed=data, dims=dims)
    kind, tolerance = (
        "synthetic" if isinstance(term.estimator, Synthetic) else "kernel",
        term.estimator.tolerance_variance,
    )
    attach_term(term.name, kind, data, term.summary, dims, {"tolerance_sd": np.sqrt(tolerance)})
    return rv
