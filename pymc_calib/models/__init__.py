"""PyMC graphs, their priors and their likelihood Ops."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["gaussian"])
