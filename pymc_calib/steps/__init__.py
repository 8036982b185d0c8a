"""Markov transitions, and the PyMC step methods that wrap them."""
