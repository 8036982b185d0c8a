"""Measurements of the real system."""

import math
from copy import copy
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_calib.data.aliases import Table, Values
from pymc_calib.data.frozen import Frozen
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import counted, listed, warn
from pymc_calib.data.readers.entries import Entries, one_column
from pymc_calib.data.readers.numbers import to_floats
from pymc_calib.data.readers.tables import first_appearance, is_positional, is_unlabelled
from pymc_calib.data.units import Units
from pymc_calib.storage.records import Record

_ARRAYS = ("values", "sd", "cov", "kept", "experiment", "noise_group", "slot", "experiment_size")
_LABELS = ("experiment_labels", "noise_group_labels")
_INDEXES = ("index", "value_labels")


class Observations(Frozen):
    """Measurements in long form: one entry for each measured number.

    The data are checked and copied, and cannot be changed afterwards. Missing values are dropped, with a
    warning. Every option takes one value for each entry, or one for all.

    Parameters
    ----------
    values : Series, array, list or float
        The measurements, in the units of the simulator's outputs. Their name, if they have one, labels plots.
    index : list or table, optional
        Where each entry lies, in the terms of the ensemble's index. Without it, each experiment has one
        value for every output, in the ensemble's order unless ``values`` is labelled by output. A scalar
        output may have any number of values.
    sd : float or array, optional
        The standard deviation of each entry's error. By default it is a floor: the errors may prove larger.
    cov : array of shape (N, N), optional
        The errors' covariance, in place of ``sd``.
    controls : DataFrame or dict, optional
        The inputs that the experimenter set, under the design's names. The other inputs are calibrated.
    experiment : list, optional
        Each entry's experiment. By default, entries with equal controls form one.
    noise_group : list, optional
        Each entry's group. Each group has its own multiplier on the errors' precision.
    nu : float, optional
        Makes the errors Student's t with so many degrees of freedom, and ``sd`` their scale. With 4, a few wild
        values barely move the fit.

    Attributes
    ----------
    values, sd, cov : ndarray or None
        Of the entries that were kept, in your units.
    kept : ndarray of int
        The positions of those entries among the ones given.
    experiment, noise_group : ndarray of int
        Positions in ``experiment_labels`` and ``noise_group_labels``, which go by first appearance.

    Raises
    ------
    ValueError
        If a value is not a finite number, an ``sd`` is not positive, ``cov`` is not positive definite, the
        arguments' rows cannot be paired, two labels differ only in letter case or spacing, or ``nu`` is not
        a positive number or comes with ``cov``.
    TypeError
        If an argument is neither a table, an array, a list nor a number.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> pmc.Observations([1.6, 0.6, 2.7], index=[0.5, 3, 1], sd=0.05, controls={"dose": [2, 2, 4]})
    Observations(3 values in 2 experiments; sd; controls 'dose')
    """

    values: np.ndarray
    index: OutputIndex | None
    sd: np.ndarray | None
    cov: np.ndarray | None
    nu: float | None = None
    kept: np.ndarray
    experiment: np.ndarray
    experiment_labels: tuple[Any, ...]
    noise_group: np.ndarray
    noise_group_labels: tuple[Any, ...]
    # What places entries without an index: their own labels, or their position in an experiment of some
    # size, counting the missing entries too.
    value_labels: OutputIndex | None
    slot: np.ndarray
    experiment_size: np.ndarray
    _controls: dict[str, list[Any]]
    # The kept entries' row labels, if they came from a table. A record does not hold them.
    row_labels: pd.Index | None = None
    # Those of a stored result were accepted once, and must open whatever is refused now.
    is_stored: bool = False
    _units: Units = Units()

    def __init__(
        self,
        values: Values,
        *,
        index: Table | OutputIndex | None = None,
        sd: Values | None = None,
        cov: Values | None = None,
        controls: Table | None = None,
        experiment: Values | None = None,
        noise_group: Values | None = None,
        nu: float | None = None,
    ) -> None:
        if sd is not None and cov is not None:
            raise ValueError("Give sd or cov, not both. To combine them, add sd**2 to the diagonal of cov.")
        if nu is not None and (isinstance(nu, bool) or not isinstance(nu, Real) or not nu > 0):
            raise ValueError(
                f"nu is {nu!r}, but must be one positive number of degrees of freedom, such as 4."
            )
        if nu is not None and cov is not None:
            raise ValueError(
                "nu makes each error wild on its own, so it takes sd and not cov. Leave one of them out."
            )
        table = one_column(values, "the values")
        numbers = to_floats(table, "the values")[:, 0]
        rows, kept = table.index, np.flatnonzero(~np.isnan(numbers))
        if len(kept) == 0:
            raise ValueError("There are no observations: the values are empty or all missing.")
        entries = Entries(rows, kept, index)
        settings = entries.controls(controls)
        experiments = settings if experiment is None else entries.groups(experiment, "experiment")
        groups = entries.groups("all" if noise_group is None else noise_group, "noise_group")
        codes = first_appearance(experiments)
        self._set(
            values=numbers[kept],
            nu=None if nu is None or nu == math.inf else float(nu),
            kept=kept,
            _units=Units.found_in(index, controls).joined(Units.of_values(values)),
            row_labels=None if is_positional(entries.reference) else entries.reference[kept],
            index=entries.index,
            value_labels=OutputIndex.read(rows[kept]) if index is None and not is_unlabelled(rows) else None,
            sd=None if sd is None else entries.sd(sd),
            cov=None if cov is None else entries.cov(cov),
            _controls=settings.iloc[kept].to_dict("list"),
            slot=pd.Series(codes).groupby(codes).cumcount().to_numpy()[kept],
            experiment_size=np.bincount(codes)[codes[kept]],
        )
        # A missing value must not change the order, which pairs experiments with their parameters.
        used, numbers = _numbered(experiments, kept)
        used = tuple(range(len(used))) if experiment is None else used
        self._set(experiment=numbers, experiment_labels=used)
        used, numbers = _numbered(groups, kept)
        self._set(noise_group=numbers, noise_group_labels=used)
        if len(lost := rows.delete(kept)):
            warn(f"Dropped {counted(len(lost), 'missing observation')} (row {listed(lost)}).")

    @property
    def controls(self) -> pd.DataFrame:
        """A copy of each entry's controls, with no columns if there are none."""
        return pd.DataFrame(self._controls, index=self.kept)

    def __len__(self) -> int:
        return len(self.values)

    def to_record(self) -> Record:
        """Return the content as a dictionary of plain values and arrays, for storing."""
        return {
            **{name: getattr(self, name) for name in _ARRAYS},
            **{name: list(getattr(self, name)) for name in _LABELS},
            **{name: (index := getattr(self, name)) and index.to_record() for name in _INDEXES},
            "controls": [[name, list(column)] for name, column in self._controls.items()],
            **({"nu": self.nu} if self.nu else {}),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild observations exactly from :meth:`to_record`."""
        return cls._of(
            is_stored=True,
            nu=record.get("nu"),
            **{name: copy(record[name]) for name in _ARRAYS},
            **{name: tuple(record[name]) for name in _LABELS},
            **{name: record[name] and OutputIndex.from_record(record[name]) for name in _INDEXES},
            _controls={name: list(column) for name, column in record["controls"]},
        )

    def __repr__(self) -> str:
        parts = [f"{counted(len(self), 'value')} in {counted(len(self.experiment_labels), 'experiment')}"]
        parts.append("sd" if self.sd is not None else "cov" if self.cov is not None else "no stated errors")
        if self.nu:
            parts.append(f"nu {self.nu:g}")
        if self._controls:
            parts.append(f"controls {listed(self._controls)}")
        if len(self.noise_group_labels) > 1:
            parts.append(f"noise groups {listed(self.noise_group_labels)}")
        return f"Observations({'; '.join(parts)})"


def _numbered(table: pd.DataFrame, kept: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the kept rows' distinct labels, by first appearance among all rows, and each one's position."""
    _, first, numbers = np.unique(first_appearance(table)[kept], return_index=True, return_inverse=True)
    return tuple(table.iloc[kept[first], 0] if table.shape[1] else first), numbers
