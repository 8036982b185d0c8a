"""The chain loop, checkpoints and convergence warnings."""
