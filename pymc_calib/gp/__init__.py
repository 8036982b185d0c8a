"""Basis, covariance, likelihood, gradient and conditional: arrays in, arrays out, no PyMC."""
