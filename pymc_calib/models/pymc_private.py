"""Every use of PyMC's private interfaces, so that an upgrade has one place to check."""

from pymc.step_methods.hmc.base_hmc import BaseHMC


def forget_acceptance_history(step: BaseHMC) -> None:
    """Empty the one part of a Hamiltonian step's state that grows with every draw. No draw depends on it."""
    step.step_adapt._tuned_stats.clear()
