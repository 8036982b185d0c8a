"""Points and outputs: reading them from the user, spreading them over the inputs, and labelling results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import listed, warn
from pymc_calib.data.names import safe_names
from pymc_calib.forward.model import ForwardModel
from pymc_calib.forward.readout import Readout


def unit_points(space: InputSpace, points: Any, names: Sequence[str] | None = None) -> np.ndarray:
    """Map points to the unit cube, with a warning if any lies outside it."""
    unit = space.to_unit(points, names)
    if beyond := space.outside(unit, names):
        bounds = ", ".join(f"{name} {space.bounds[name]}" for name in beyond)
        warn(
            f"Some points lie outside the design in {listed(beyond)}, where the emulator extrapolates and may be "
            f"far off. The bounds are {bounds}."
        )
    return unit


def readout_at(forward: ForwardModel, index: Any) -> Readout:
    """Return the outputs at the user's index, or on the grid if there is none."""
    return Readout(forward, None if index is None else forward.outputs.locate(index))


def even_points(n_points: int, n_columns: int, rng: np.random.Generator) -> np.ndarray:
    """Return the start of a scrambled Sobol sequence."""
    from scipy.stats import qmc

    return qmc.Sobol(n_columns, rng=rng).random_base2((n_points - 1).bit_length())[:n_points]


def with_codes(cube: np.ndarray, n_categories: np.ndarray) -> np.ndarray:
    """Turn the categorical columns of points in [0, 1) into codes, each as likely as the others."""
    return np.where(n_categories > 0, np.floor(cube * n_categories), cube)


def category_labels(space: InputSpace, names: Sequence[str], n_levels: int) -> np.ndarray:
    """Return the label of each input's codes, (inputs, levels), with empty text where there is none."""
    labels = np.full((len(names), n_levels), "", dtype=object)
    for row, name in zip(labels, names, strict=True):
        categories = space.categories.get(name, ())
        row[: len(categories)] = categories
    return labels.astype(str)


def apart_from(coords: Mapping[str, Any], taken: Iterable[str]) -> dict[str, Any]:
    """Rename those of the user's coordinates that clash with a result's own names."""
    names = safe_names(coords, taken)
    return {names[name]: values for name, values in coords.items()}
