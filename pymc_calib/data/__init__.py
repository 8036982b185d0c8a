"""Checked, immutable containers, their scaling, and the shipped data sets."""
