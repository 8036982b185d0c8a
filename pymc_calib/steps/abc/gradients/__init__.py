"""Estimates of the log posterior's gradient, one to a file."""
