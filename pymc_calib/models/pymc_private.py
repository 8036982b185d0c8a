"""Every use of PyMC's private interfaces, so that an upgrade has one place to check."""

# A field of the Hamiltonian steps' state that grows with every draw, and has no effect on the draws.
ACCEPTANCE_HISTORY_FIELD = "_tuned_stats"
