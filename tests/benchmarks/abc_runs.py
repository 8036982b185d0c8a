"""What the ABC benchmarks share: one measured run, and Markdown tables."""

import time
import warnings
from dataclasses import dataclass

import arviz as az
import numpy as np
import xarray as xr

from tests.steps.abc.problems import posterior_of


@dataclass
class Run:
    """``draws`` is shaped (chain, draw, scalar)."""

    draws: np.ndarray
    stats: xr.Dataset
    seconds: float

    @property
    def efficiency(self):
        """The slowest parameter's effective draws for each 1e5 calls after warm-up."""
        slowest = min(az.ess(column) for column in np.moveaxis(self.draws, -1, 0))
        return 1e5 * slowest / int(self.stats["calls"].sum())

    @property
    def warm_up_calls(self):
        return float((self.stats["total_calls"] - self.stats["calls"])[:, 0].mean())

    def errors(self, mean, sd):
        """Return the worst error of a mean, in sds, and the worst relative error of an sd."""
        return errors(self.draws, mean, sd)


def errors(draws, mean, sd):
    return np.abs((draws.mean((0, 1)) - mean) / sd).max(), np.abs(draws.std((0, 1)) / sd - 1).max()


def measure(model, step, **options):
    started = time.process_time()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            idata = posterior_of(model, step, **options)
        except ValueError as refusal:  # A run that is refused can still be measured.
            if not hasattr(refusal, "idata") or not refusal.idata.posterior.sizes["draw"]:
                raise
            idata = refusal.idata
    columns = [np.atleast_3d(idata.posterior[rv.name]) for rv in model.free_RVs]
    return Run(np.concatenate(columns, axis=-1), idata.sample_stats, time.process_time() - started)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    shown = (
        f"{cell:,.{0 if abs(cell) >= 100 else 3}f}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    print(f"| {' | '.join(shown)} |", flush=True)
