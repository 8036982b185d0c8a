"""Figures in Matplotlib. Each function returns a two-dimensional array of axes, and shows and saves nothing."""

from pymc_calib.plots.emulators import basis, rho
from pymc_calib.plots.ensembles import design, runs
from pymc_calib.plots.posteriors import corner
from pymc_calib.plots.predictions import prediction

__all__ = ["basis", "corner", "design", "prediction", "rho", "runs"]
