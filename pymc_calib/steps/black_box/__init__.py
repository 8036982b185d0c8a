"""The default step for a deterministic simulator that is called inside the sampler."""
