"""Figures, drawn from what the analyses return."""
