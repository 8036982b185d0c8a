"""What users are told about a run, worked out from its sampler statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_calib.steps.abc.probes import LEAST_SMOOTHNESS, MOST_NOISE


def tuning_findings(statistics: Mapping[str, Any]) -> list[str]:
    """Return the warnings that are known before the end of warm-up."""
    messages = []
    if np.any(statistics["fallback"]):
        messages.append(
            "HamiltonianABC falls back to a pseudo-marginal random walk, because the simulator is not smooth "
            "in theta for a fixed seed: its noise at nearby points has a correlation below "
            f"{LEAST_SMOOTHNESS} (the sampler statistic `smoothness`). Poisson and gamma draws, and chaotic "
            "dynamics, do that. The walk is exact, but needs many more draws."
        )
    if np.any(np.asarray(statistics["log_likelihood_sd"]) > MOST_NOISE):
        messages.append(
            f"The log likelihood is noisy: its sd exceeds {MOST_NOISE:g} (the sampler statistic "
            "`log_likelihood_sd`), so chains may stick. Raise n_simulations or epsilon, or use fewer "
            "statistics; pmc.pilot_check recommends a number of simulations."
        )
    if np.any(statistics["other_mode"]):
        messages.append(
            "Warm-up found a second region that fits about as well as the chain's, and that the chain did not "
            "reach (the sampler statistic `other_mode`). The posterior has several modes or a long ridge, and "
            "the draws may miss or misweight a part, whatever R-hat says. Compare chains with different "
            "`initvals`, then add a statistic that tells the regions apart, or a prior that rules one out."
        )
    return messages


def closing_findings(statistics: Mapping[str, Any]) -> list[str]:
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
        messages.append(
            f"{singular} estimates after warm-up had a singular covariance, as when every run gives just the "
            "observed count. They counted as zero, which pushes the draws away from where the simulator may "
            "fit best. Give such statistics a positive epsilon, such as 0.5 for a count."
        )
    return messages
