"""Calibration with the simulator itself inside the sampler, and no emulator."""
