"""Checked, immutable containers, their scaling, and the shipped data sets."""

import lazy_loader

# pymc_calib.datasets is looked up as an attribute of this package.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["datasets"])
