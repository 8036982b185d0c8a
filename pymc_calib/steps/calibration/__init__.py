"""The fast sampler for emulator and calibration models."""
