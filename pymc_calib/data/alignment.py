"""Observations placed on a simulator's grid, in its scaling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_calib.data.frozen import read_only
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.interpolation import Weights
from pymc_calib.data.messages import counted, listed, shown, warn
from pymc_calib.data.names import find_distinct_names, match_names
from pymc_calib.data.observations import Observations
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.readers.misreads import names_a_counter

# How far past its bounds a control may lie, as a share of their width. Farther out, the emulator's
# variance no longer covers its error. Stored results were allowed half the width, and must still open.
EXTRAPOLATION, _STORED_EXTRAPOLATION = 0.1, 0.5


@dataclass(frozen=True, eq=False)
class AlignedObservations:
    """N observations, ready for a model of an ensemble with n outputs.

    Attributes
    ----------
    values : ndarray, shape (N,)
        In the user's units.
    standardised : ndarray, shape (N,)
        The values or their logarithms, less the interpolated centre, over the interpolated scale.
    sd, cov : ndarray or None
        The stated errors of ``standardised``, shape (N,) or (N, N).
    interpolation : sparse array, shape (N, n)
        From the ensemble's grid to the entries.
    space : OutputSpace
        Of the entries: where they lie, in the simulator's columns and series codes, and their scaling.
    experiment, noise_group : ndarray of int, shape (N,)
        Positions in ``experiment_labels`` and ``noise_group_labels``.
    control_names : tuple of str
        In the design's spelling and order.
    unit_controls : ndarray, shape (n_experiments, n_controls)
        Each experiment's controls in the unit cube.
    kept : ndarray of int, shape (N,)
        The entries' positions among those that the user gave.
    """

    values: np.ndarray
    standardised: np.ndarray
    sd: np.ndarray | None
    cov: np.ndarray | None
    interpolation: Weights
    space: OutputSpace
    experiment: np.ndarray
    experiment_labels: tuple[Any, ...]
    control_names: tuple[str, ...]
    unit_controls: np.ndarray
    noise_group: np.ndarray
    noise_group_labels: tuple[Any, ...]
    kept: np.ndarray

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                read_only(value)

    def centred_on(self, space: OutputSpace) -> "AlignedObservations":
        """Return the same observations in a space that differs from theirs only in its centre."""
        return replace(self, space=space, standardised=space.standardise(self.values))

    @property
    def index(self) -> OutputIndex:
        """Where the entries lie."""
        return self.space.index

    @property
    def error_scale(self) -> np.ndarray:
        """How far each entry moves, in the user's units, for a standardised unit."""
        return self.space.error_scale(self.values)


def align(observations: Observations, inputs: InputSpace, outputs: OutputSpace) -> AlignedObservations:
    """Check observations against a simulator's spaces, and express them in its grid, scaling and inputs."""
    if not isinstance(observations, Observations):
        raise TypeError(f"Expected Observations, but got {type(observations).__name__}. They come second.")
    placed = _place(observations, outputs)
    rows = _on_kept_outputs(placed, outputs)
    space = outputs.at((outputs.index if observations.is_stored else outputs).locate(placed.take(rows)))
    values = observations.values[rows]
    if (negative := space.log & (values <= 0)).any():
        raise ValueError(
            f"The ensemble has log_outputs, but the observations at position "
            f"{listed(observations.kept[rows][negative])} are not positive. Leave them out, or do without "
            "log_outputs."
        )
    error_scale = space.error_scale(values)
    sd, cov = observations.sd, observations.cov
    experiments, experiment = np.unique(observations.experiment[rows], return_inverse=True)
    groups, noise_group = np.unique(observations.noise_group[rows], return_inverse=True)
    experiment_labels = tuple(observations.experiment_labels[code] for code in experiments)
    controls = observations.controls.iloc[rows]
    columns = find_distinct_names(controls.columns, inputs.names, "input in controls")
    controls = controls.set_axis([inputs.names[at] for at in columns], axis=1).iloc[:, np.argsort(columns)]
    reach = _STORED_EXTRAPOLATION if observations.is_stored else EXTRAPOLATION
    return AlignedObservations(
        values=values,
        standardised=space.standardise(values),
        sd=None if sd is None else sd[rows] / error_scale,
        cov=None if cov is None else cov[np.ix_(rows, rows)] / np.outer(error_scale, error_scale),
        interpolation=outputs.index.interpolation(space.index),
        space=space,
        experiment=experiment,
        experiment_labels=experiment_labels,
        control_names=tuple(controls.columns),
        unit_controls=_unit_controls(controls, inputs, experiment, experiment_labels, reach),
        noise_group=noise_group,
        noise_group_labels=tuple(observations.noise_group_labels[code] for code in groups),
        kept=observations.kept[rows],
    )


def _place(observations: Observations, outputs: OutputSpace) -> OutputIndex:
    """Locate the entries on the grid as it was given, before any output was dropped."""
    grid = outputs.given_index
    if observations.index is not None:
        return grid.locate(observations.index)
    if len(grid) == 1:
        return grid.take(np.zeros(len(observations), dtype=int))
    if observations.value_labels is not None and (placed := _by_label(observations.value_labels, outputs)):
        return placed
    sizes = observations.experiment_size
    if (sizes == len(grid)).all():
        return grid.take(observations.slot)
    if (sizes == len(outputs)).all():
        return grid.take(outputs.kept[observations.slot])
    raise ValueError(
        f"The observations have no index, so each experiment needs a value for each of the ensemble's "
        f"{len(grid)} outputs, but one has {sizes[sizes != len(grid)][0]}. Say where each value lies with "
        "index=, or label repeated curves with experiment=."
    )


def _by_label(labels: OutputIndex, outputs: OutputSpace) -> OutputIndex | None:
    """Place values by their own labels, or return None if those are only the row numbers of a table."""
    grid = outputs.given_index
    (name, numbers), *others = labels.coords().items()
    if not others and numbers.dtype.kind == "i":
        rows = grid.rows_named(labels)
        if rows is not None and len(rows) == len(grid):
            return grid.take(rows)
        if names_a_counter(name):
            if (np.diff(numbers) > 0).all() or len(np.unique(numbers)) < len(numbers):
                return None
        elif name in grid.coords() or len(labels) < len(grid):
            return grid.locate(labels)
        raise ValueError(
            f"The observations have no index, and their row labels ({listed(numbers, most=3)}) may or may "
            "not say where they lie. Give index=, or pass .to_numpy() if they are in the ensemble's order."
        )
    names = outputs.given_names
    if names is not None and (rows := match_names(labels.labels(), names.tolist())).min() >= 0:
        return grid.take(rows)
    try:
        return grid.locate(labels)
    except ValueError as error:
        raise ValueError(
            f"The observations have no index, so their own labels were used. {error} To ignore the labels, "
            "pass the values with .to_numpy()."
        ) from error


def _on_kept_outputs(placed: OutputIndex, outputs: OutputSpace) -> np.ndarray:
    """Return the entries that do not fall on an output that no run has."""
    dropped = np.ones(len(outputs.given_index))
    dropped[outputs.kept] = 0
    if not dropped.any():
        return np.arange(len(placed))
    lost = outputs.given_index.interpolation(placed) @ dropped > 0.999  # All the weight, but for rounding.
    if lost.any():
        where = f"outputs that are missing in every run: {listed(placed.take(lost).labels())}"
        if lost.all():
            raise ValueError(f"Every observation is of {where}. Supply those, or other observations.")
        warn(f"Dropped {counted(lost.sum(), 'observation')} of {where}.")
    return np.flatnonzero(~lost)


def _unit_controls(
    controls: pd.DataFrame, inputs: InputSpace, experiment: np.ndarray, labels: tuple[Any, ...], reach: float
) -> np.ndarray:
    if controls.shape[1] == 0:
        return np.empty((len(labels), 0))
    names = list(controls.columns)
    unit = inputs.to_unit(controls, names)
    if (beyond := inputs.beyond(unit, names)).any():
        remedy = "Check the units, or add runs that cover it."
        if (far := beyond & (np.abs(unit - 0.5) > 0.5 + reach)).any():
            raise ValueError(f"{inputs.describe_outside(controls, far, 'controls')} {remedy}")
        warn(f"{inputs.describe_outside(controls, beyond, 'controls')} The emulator extrapolates. {remedy}")
    first_rows = np.unique(experiment, return_index=True)[1]
    # Single precision moves a setting by less than a millionth of its range.
    if (varying := np.abs(unit - unit[first_rows[experiment]]) > 1e-6).any():
        row, column = np.argwhere(varying)[0]
        raise ValueError(
            f"The control {names[column]!r} varies within experiment {shown(labels[experiment[row]])}: "
            f"{listed(controls.iloc[experiment == experiment[row], column].unique())}. An experiment has one "
            "setting of the controls, so give these entries different labels, or leave experiment out."
        )
    return unit[first_rows]
