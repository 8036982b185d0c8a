"""Observations as a plot shows them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.units import Units
from pymc_calib.plots.canvas import evenly

# What stands for a lone experiment with no controls.
UNNAMED = "observed"
HOLLOW: dict[str, Any] = {
    "marker": "D",
    "markerfacecolor": "white",
    "markeredgecolor": "black",
    "markeredgewidth": 0.4,
}
_MOST_LEGEND_ENTRIES = 8
_FEWEST_DIGITS, _MOST_DIGITS = 3, 6
_MANY_REPLICATES = 5  # So many bars at one place would merge into a line, and hide the band.


@dataclass(frozen=True, eq=False)
class Measured:
    """Aligned observations, back in the user's units. The last ``n_held_out`` are drawn hollow."""

    inputs: InputSpace
    aligned: AlignedObservations
    units: Units
    n_held_out: int = 0

    def is_held_out(self, entries: np.ndarray) -> np.ndarray:
        return entries >= len(self.aligned.values) - self.n_held_out

    @cached_property
    def sd(self) -> np.ndarray:
        """The stated errors, or NaN."""
        aligned = self.aligned
        sd = aligned.sd if aligned.cov is None else np.sqrt(aligned.cov.diagonal())
        return (np.nan if sd is None else sd) * aligned.error_scale

    @cached_property
    def controls(self) -> np.ndarray:
        """Each experiment's controls, with a category as its code."""
        names, space = self.aligned.control_names, self.inputs
        if not names:
            return self.aligned.unit_controls
        return space.to_values(space.from_unit(self.aligned.unit_controls, names), names)

    @cached_property
    def labels(self) -> list[str]:
        """Each experiment's own label if the user gave one, and otherwise its controls."""
        own = self.aligned.experiment_labels
        settings = control_labels(self.inputs, self.aligned.control_names, self.controls, self.units)
        if own == tuple(range(len(own))) and all(settings) and len(set(settings)) == len(own):
            return settings
        return [UNNAMED] if own == (0,) else [f"experiment {label}" for label in own]

    def draw(
        self, ax: Axes, entries: np.ndarray, x: np.ndarray, colour: Any, less: Any = 0.0, room: float = 0.0
    ) -> None:
        """Draw entries with bars of one stated sd, after subtracting ``less``.

        Many replicates get no bars, and are set side by side across the ``room`` that their place has.
        """
        is_crowded, is_new = len(entries) > 200, self.is_held_out(entries)
        _, place_of, counts = np.unique(x, return_inverse=True, return_counts=True)
        if counts.max(initial=0) >= _MANY_REPLICATES:
            ranks = pd.Series(place_of).groupby(place_of).cumcount().to_numpy()
            x, values = (
                x + room * ((ranks + 0.5) / counts[place_of] - 0.5),
                self.aligned.values[entries] - less,
            )
            dots = {
                "marker": "o",
                "markeredgewidth": 0,
                "alpha": 0.7 if room else max(0.35, 2 / counts.max() ** 0.5),
            }
            for own, marks in ((~is_new, dots), (is_new, HOLLOW)):
                if own.any():
                    ax.plot(
                        x[own], values[own], ls="", color=colour, ms=2 if is_crowded else 3, zorder=3, **marks
                    )
            return
        style: dict[str, Any] = {
            "markersize": 1.5 if is_crowded else 4,
            "elinewidth": 0.3 if is_crowded else 1,
            "zorder": 3,
        }
        filled = {"marker": "o", "markeredgecolor": "black", "markeredgewidth": 0 if is_crowded else 0.5}
        values = self.aligned.values[entries] - less
        for own, marks in ((~is_new, filled), (is_new, HOLLOW)):
            if own.any():
                ax.errorbar(
                    x[own], values[own], self.sd[entries[own]], linestyle="", color=colour, **style | marks
                )


def control_texts(space: InputSpace, name: str, values: np.ndarray) -> list[str]:
    """Return one control's settings as they were typed or, if they are long, with the digits that tell them apart."""
    if name in space.categories:
        return [str(space.categories[name][int(own)]) for own in values]
    typed = _rounded(values, _MOST_DIGITS)
    if not np.allclose(typed, values, rtol=1e-9, atol=1e-12 * np.abs(values).max()):
        shorter = (_rounded(values, digits) for digits in range(_FEWEST_DIGITS, _MOST_DIGITS))
        typed = next((own for own in shorter if len(set(own)) == len(set(typed))), typed)
    return [f"{own:g}" for own in typed]


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{own:.{digits}g}") for own in values]


def control_labels(space: InputSpace, names: tuple[str, ...], values: np.ndarray, units: Units) -> list[str]:
    columns = [
        [f"{name} = {text} {units.of(name)}".rstrip() for text in control_texts(space, name, own)]
        for name, own in zip(names, values.T, strict=True)
    ]
    return [", ".join(own[at] for own in columns) for at in range(len(values))]


def dot(colour: Any) -> Line2D:
    """Return an observation's mark, for a legend."""
    return Line2D(
        [], [], color=colour, marker="o", markersize=4, markeredgecolor="black", mew=0.5, linestyle=""
    )


def legend_sample(labels: list[str]) -> np.ndarray:
    """Return the experiments to name in a legend: of many, enough to read the gradient of colours."""
    return evenly(len(labels), _MOST_LEGEND_ENTRIES)


def dodges(count: int) -> np.ndarray:
    """Return the offsets that set experiments side by side at a category."""
    return 0.7 * ((np.arange(count) + 0.5) / count - 0.5)
