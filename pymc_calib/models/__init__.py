"""PyMC graphs, their priors and their likelihood Ops."""
