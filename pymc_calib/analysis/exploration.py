"""What the analyses that explore the inputs have in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.names import safe_names
from pymc_calib.gp.block import Component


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


def with_more_runs(component: Component, points: np.ndarray, weights: np.ndarray, noise: float) -> Component:
    return replace(
        component,
        points=np.vstack([component.points, points]),
        weights=np.append(component.weights, weights),
        noise=np.append(component.noise, np.full(len(points), noise)),
    )


def apart_from(coords: Mapping[str, Any], taken: Iterable[str]) -> dict[str, Any]:
    """Rename those of the user's coordinates that clash with a result's own names."""
    names = safe_names(coords, taken)
    return {names[name]: values for name, values in coords.items()}
