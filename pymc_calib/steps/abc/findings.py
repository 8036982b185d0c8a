"""What an ABC run's sampler statistics say of it: the warnings that it deserves, and reasons to refuse it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_calib.steps.abc.modes import MOST_MISSED
from pymc_calib.steps.abc.probes import LEAST_SMOOTHNESS, MOST_NOISE

type Statistics = Mapping[Any, ArrayLike]  # By name. A Dataset's keys are not typed as text.

# A gamma statistic with a skewness of 0.9 measures 0.09, and an exponential one 0.2.
MOST_DISTORTION = 0.15
_MOST_SINGULAR = 0.05  # Of the draws. So many refused moves shape the posterior.
_FEWEST_DRAWS = 100  # Shorter chains lie apart by chance, and their lack of convergence is plain.
_GAP_DRAWS = (
    250  # Chains this long must lie their own width apart. The blowfly's slow ones reach 200 by chance.
)
_WAY_OUT = "Use pmc.LearnedLikelihood, which takes the same arguments but epsilon"


def refusals(statistics: Statistics, terms: list[str]) -> dict[str, str]:
    """Return each reason why the draws are not the posterior, under its kind.

    The statistics are those of one iteration, or shaped (chain, draw). An older run may lack some.
    """
    found = {}
    for term in terms:
        shares = _last(statistics, f"{term}_distortion")
        if np.isfinite(shares).any() and (share := np.nanmean(shares)) > MOST_DISTORTION:
            worst = int(_last(statistics, f"{term}_least_normal")[np.nanargmax(shares)])
            found["distortion"] = (
                f"The statistics of {term!r} are too far from the shape that its synthetic likelihood assumes: in "
                f"warm-up's runs, that misplaced about {share:.0%} of the posterior. Statistic {worst} is the "
                f"furthest. {_WAY_OUT}, and assumes no shape; or make the statistics normal in `summary`, as by a "
                "logarithm or a mean; or, if they are few, use KernelLikelihood."
            )
    if (missed := _last(statistics, "missed_mass").max(initial=0)) > MOST_MISSED:
        found["modes"] = (
            "The posterior has separate modes, and an ABC chain keeps to one, so their weights would be luck: "
            f"warm-up found a second region, with about {missed:.0%} of the weight of both. {_WAY_OUT}, and weighs "
            "the modes; or add a statistic that tells them apart, or a prior that rules out all but one."
        )
    elif apart := next(filter(None, (_chains_apart(statistics, term) for term in terms)), None):
        found["modes"] = (
            f"{apart}. Either the posterior has separate modes, whose weights would be luck, or the chains are "
            f"stuck on a noisy estimate. {_WAY_OUT}, and has neither trouble; or rule out all modes but one with "
            "the prior, and raise n_simulations as pmc.pilot_check recommends."
        )
    singular = np.asarray(statistics.get("total_singular", 0))
    if singular.ndim == 2 and singular[:, -1].sum() > _MOST_SINGULAR * max(singular.size, _FEWEST_DRAWS):
        found["singular"] = (
            f"{_singular(singular[:, -1].sum())} Or use pmc.LearnedLikelihood, which knows counts."
        )
    return found


def _last(statistics: Statistics, name: str) -> np.ndarray:
    """Return each chain's latest value of a scalar statistic."""
    return np.atleast_2d(statistics[name])[:, -1] if name in statistics else np.empty(0)


def _chains_apart(statistics: Statistics, term: str) -> str | None:
    """Describe two chains whose draws of one of the simulator's inputs do not overlap."""
    inputs = np.asarray(statistics.get(f"{term}_inputs", ()))
    if inputs.ndim < 3 or inputs.shape[1] < _FEWEST_DRAWS:
        return None
    low, middle, high = np.quantile(inputs, [0.01, 0.5, 0.99], axis=1)
    # The shorter the chains, the less of their mode they have seen, and the wider the gap must be.
    is_apart = low.max(axis=0) - high.min(axis=0) > (high - low).max(axis=0) * _GAP_DRAWS / inputs.shape[1]
    if not is_apart.any():
        return None
    at = int(is_apart.argmax())
    first, second = sorted([low[:, at].argmax(), high[:, at].argmin()])
    return (
        f"Chains {first} and {second} never meet: one keeps input {at} of {term!r} near {middle[first, at]:.3g}, "
        f"and the other near {middle[second, at]:.3g}"
    )


def tuning_findings(statistics: Statistics) -> dict[str, str]:
    """Return the warnings that are known before the end of warm-up, under their kinds."""
    messages = {}
    if np.any(statistics["fallback"]):
        messages["fallback"] = (
            "HamiltonianABC falls back to a pseudo-marginal random walk, because the simulator is not smooth "
            "in theta for a fixed seed: its noise at nearby points has a correlation below "
            f"{LEAST_SMOOTHNESS} (the sampler statistic `smoothness`). Poisson and gamma draws, and chaotic "
            "dynamics, do that. The walk is exact, but needs many more draws."
        )
    if np.any(np.asarray(statistics["log_likelihood_sd"]) > MOST_NOISE):
        messages["noisy_likelihood"] = (
            f"The log likelihood is noisy: its sd exceeds {MOST_NOISE:g} (the sampler statistic "
            "`log_likelihood_sd`), so chains may stick. Raise n_simulations or epsilon, or use fewer "
            "statistics; pmc.pilot_check recommends a number of simulations."
        )
    if _last(statistics, "other_mode").any():
        messages["modes"] = (
            "Warm-up found a second region that fits about as well as the chain's, and that the chain did not "
            "reach (the sampler statistic `other_mode`). The posterior has several modes or a long ridge, and "
            "the draws may miss or misweight a part, whatever R-hat says. Use pmc.LearnedLikelihood, or add a "
            "statistic that tells the regions apart, or a prior that rules one out."
        )
    return messages


def closing_findings(statistics: Statistics) -> list[str]:
    """Return the warnings that need the whole run, from the totals of one chain or the draws of all."""
    calls, failures, bounces, singular = (
        int(np.atleast_1d(statistics[f"total_{name}"])[..., -1].sum())
        for name in ("calls", "failures", "bounces", "singular")
    )
    messages = []
    if failures:
        messages.append(
            f"{failures} of {calls} simulations failed, warm-up included. Each was dropped, and its estimate "
            "of the likelihood multiplied by the share that succeeded."
        )
    if bounces:
        messages.append(
            f"{bounces} moves diverged or left the posterior's support, and were undone. These dynamics have "
            "no Metropolis test, so the draws may be far off. Reduce step_size, or use dynamics='hmc'."
        )
    if singular:
        messages.append(_singular(singular))
    return messages


def _singular(count: int) -> str:
    return (
        f"{count} estimates after warm-up had a singular covariance, as when every run gives just the "
        "observed count. They counted as zero, which pushes the draws away from where the simulator may "
        "fit best. Give such statistics a positive epsilon, such as 0.5 for a count."
    )
