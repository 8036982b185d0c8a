"""The bands that a plot of predictions shows, from their draws."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy import stats

from pymc_calib.analysis.outcomes import known_noise, shifted
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.models.fit import Fit
from pymc_calib.plots.panels import Panel
from pymc_calib.plots.scales import Scale


@dataclass(frozen=True, eq=False)
class Quantity:
    """``band`` is (lower, median, upper) by experiment and output. ``less`` is subtracted from the data.

    ``noisy`` is (lower, upper) with the noise added. Where that is known only at the observed entries, it is
    ``noisy_at_data``.
    """

    name: str
    band: np.ndarray
    less: np.ndarray
    noisy: np.ndarray | None = None
    noisy_at_data: np.ndarray | None = None
    is_difference: bool = False
    is_log: bool = False

    def label(self, panel: Panel) -> str:
        return panel.measure("difference in {}" if self.is_difference else "{}")

    def of_outputs(self, is_kept: np.ndarray) -> Self:
        noisy = None if self.noisy is None else self.noisy[..., is_kept]
        return replace(self, band=self.band[..., is_kept], noisy=noisy)

    def prepare(self, ax: Axes) -> None:
        Scale("", is_log=self.is_log).apply(ax, "y")
        if self.is_difference:
            ax.axhline(0, color="black", lw=0.6)


def quantities_of(
    fit: Fit,
    draws: xr.Dataset,
    seen: xr.Dataset,
    index: OutputIndex,
    fitted: np.ndarray,
    probability: float,
    rng: np.random.Generator,
) -> list[Quantity]:
    """``draws`` lie at ``index``, and ``seen`` at the observed entries, where the simulator's median is ``fitted``."""
    observed, space = fit.calibration, fit.forward.outputs.at(index)
    if (sd := known_noise(fit, space)) is not None:
        field, at, sd = "noisy", draws, sd[:, :, None]
    else:
        field, at, space, data = "noisy_at_data", seen, observed.aligned.space, observed.measurements
        sd = np.sqrt(data.variances / fit.noise_precision[..., data.group])
    measured, simulated = (
        _with_noise(fit, space, at["reality"].to_numpy(), sd, rng),
        at["simulator"].to_numpy(),
    )

    def band(values: xr.DataArray | np.ndarray) -> np.ndarray:
        return np.quantile(values, [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=(0, 1))

    def with_noise(quantity: Quantity, less: np.ndarray | float = 0.0) -> Quantity:
        return replace(quantity, **{field: band(measured - less)[::2]})  # type: ignore[arg-type]

    simulator = Quantity("simulator", band(draws["simulator"]), np.zeros_like(fitted))
    if observed.discrepancy is None and not observed.form.process:
        centred = Quantity(
            "data less simulator", simulator.band - simulator.band[1], fitted, is_difference=True
        )
        return [with_noise(simulator), with_noise(centred, band(simulated)[1])]
    return [
        simulator,
        with_noise(
            Quantity("discrepancy", band(draws["discrepancy"]), fitted, is_difference=True), simulated
        ),
        with_noise(replace(simulator, name="reality", band=band(draws["reality"]))),
    ]


def _with_noise(
    fit: Fit, space: OutputSpace, reality: np.ndarray, sd: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return draws of a measurement. All the outputs of a draw share one error, so that a band's edge is smooth."""
    count, nu = math.prod(fit.shape), fit.calibration.observations.nu
    errors = (stats.t(nu) if nu else stats.norm).ppf((rng.permutation(count) + 0.5) / count)
    errors = errors.reshape(*fit.shape, *[1] * (reality.ndim - 2))
    with np.errstate(invalid="ignore"):  # Entries that a result does not hold are NaN.
        return space.in_units(
            space.center + shifted(fit, space, space.modelled(reality) - space.center, sd * errors)
        )
