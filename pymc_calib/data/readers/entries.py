"""Reading each argument of the observations, paired with the measured values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.index import OutputIndex
from pymc_calib.data.messages import listed, shown
from pymc_calib.data.names import refuse_duplicates, tidy
from pymc_calib.data.readers.labels import group_labels, plain_labels
from pymc_calib.data.readers.misreads import checked_layout
from pymc_calib.data.readers.numbers import number_in_label, refuse_cells, to_floats
from pymc_calib.data.readers.tables import as_table, cells_of, is_positional, is_unlabelled, rows_like
from pymc_calib.storage.limits import check_fits_in_memory

# Correlations that were printed with six digits are symmetric only to about this.
_ASYMMETRY = 1e-5
_IS_MISSING = "is missing, but that entry has a value. Fill it in, or leave the entry out."


def one_column(data: Any, what: str) -> pd.DataFrame:
    """Return one value for each entry as a table, under any labels that the values have."""
    if isinstance(data, xr.DataArray) and data.ndim:
        has_labels = data.ndim > 1 or data.coords
        return as_table(pd.Series(data.values.ravel(), cells_of(data)) if has_labels else data.values, what)
    if isinstance(data, Mapping) and all(map(np.isscalar, data.values())):
        data = pd.Series(data)
    table = as_table(data, what)
    if len(table) == 1 and table.shape[1] > 1:
        row = checked_layout(table, what).iloc[0].rename(None)
        table = as_table(row.to_numpy() if is_unlabelled(row.index) else row, what)
    if table.shape[1] != 1:
        raise ValueError(
            f"The shape of {what} is {table.shape}, but observations are in long form, with one entry for "
            "each measured number. Pick one column, or stack a wide table with DataFrame.melt."
        )
    return table


class Entries:
    """The rows of the values, with which every other argument is paired.

    Attributes
    ----------
    labels : pandas.Index
        The values' own row labels.
    reference : pandas.Index
        The same, or if the values have none, those of the first argument that has.
    kept : ndarray of int
        The rows that have a value.
    index : OutputIndex or None
        Where the kept rows lie.
    """

    def __init__(self, labels: pd.Index, kept: np.ndarray, index: Any) -> None:
        self.labels, self.kept = labels, kept
        self.index: OutputIndex | None = None
        self.reference, self._source = labels, "the values"
        if isinstance(index, OutputIndex):
            self.index = index.take(self._rows_in(as_table(index.series, "").index, "the index")[kept])
        elif index is not None:
            table = as_table([index] if isinstance(index, str) else index, "the index")
            self.index = OutputIndex.read(self._paired(table, "the index").iloc[kept])
        if (named := self._rows_named(labels)) is not None and (named != kept).any():
            raise ValueError(
                f"The values' own labels ({listed(labels, most=3)}) are those of the index, in another "
                "order. Leave index out to use them, or pass the values with .to_numpy() to ignore them."
            )

    def groups(self, labels: Any, what: str) -> pd.DataFrame:
        """Return a table of one column, with every row's label."""
        table = self._paired(one_column([labels] if isinstance(labels, str) else labels, what), what)
        table = pd.DataFrame(group_labels(table.iloc[:, 0], what), index=self.labels, dtype=object)
        refuse_cells(table.iloc[self.kept], table.iloc[self.kept].isna(), what, _IS_MISSING)
        return table

    def controls(self, controls: Any) -> pd.DataFrame:
        """Return every row's controls. Whether labels are allowed is for the ensemble to say."""
        if isinstance(controls, pd.Series) and not isinstance(controls.name, str):
            controls = controls.to_dict() if controls.index.dtype.kind == "O" else controls
        table = as_table({} if controls is None else controls, "controls")
        if table.shape[1] == 0:
            return pd.DataFrame(index=self.labels)
        if is_unlabelled(table.columns):
            raise ValueError(
                "controls needs both names and values. Give a DataFrame with the design's column names, or a "
                'dict such as {"radius": [0.03, 0.05]}.'
            )
        refuse_duplicates(names := [tidy(name) for name in table.columns], "name in controls")
        table = self._paired(table, "controls").set_axis(names, axis=1)
        table = pd.DataFrame({name: _control(column) for name, column in table.items()}, index=self.labels)
        refuse_cells(table.iloc[self.kept], table.iloc[self.kept].isna(), "controls", _IS_MISSING)
        return table

    def sd(self, sd: Any) -> np.ndarray:
        """Return the kept entries' standard deviations."""
        table = self._paired(one_column(sd, "sd"), "sd").iloc[self.kept]
        values = to_floats(table, "sd")
        refuse_cells(
            table, ~(values > 0), "sd", "is not positive. Correct it, or leave sd out to estimate it."
        )
        return values[:, 0]

    def cov(self, cov: Any) -> np.ndarray:
        """Return the kept entries' covariance, which is symmetric and positive definite."""
        from scipy.linalg.lapack import dpotrf

        check_fits_in_memory(
            7.0 * (count := len(self.labels)) ** 2,
            f"A cov of {count:,} observations",
            "Give sd in its place, which leaves the correlation to the discrepancy; or average nearby observations.",
        )
        table = as_table(cov, "cov")
        if table.shape != (count, count):
            raise ValueError(
                f"cov has shape {np.shape(cov)}, but there are {count} values. Give a square matrix, or "
                "independent errors as sd. A file may need pd.read_csv(..., header=None) or index_col=0."
            )
        if table.index.is_unique and table.index.isin(table.columns).all():
            table = table[table.index]
        rows = self._rows_in(table.index, "cov")[self.kept]
        table = table.iloc[rows, rows]
        matrix = to_floats(table, "cov")
        refuse_cells(table, np.isnan(matrix), "cov", "is missing. Fill in the whole matrix.")
        refuse_cells(table, np.diag(matrix.diagonal() <= 0), "cov", "keeps it from being positive definite.")
        sd = np.sqrt(matrix.diagonal())
        correlation = matrix / sd / sd[:, None]
        asymmetric = np.abs(correlation - correlation.T) > _ASYMMETRY
        refuse_cells(table, asymmetric, "cov", "is not symmetric. Give it whole, not a triangle or a factor.")
        factor, failed_order = dpotrf((correlation + correlation.T) / 2, lower=True)
        # Rounding can leave a singular matrix with a tiny positive pivot.
        vanishing = factor.diagonal() ** 2 < 10 * len(factor) * np.finfo(float).eps
        if failed_order or vanishing.any():
            row = table.index[failed_order - 1 if failed_order else np.argmax(vanishing)]
            raise ValueError(
                f"cov is not positive definite: row {shown(row)} has no variance left, given those before "
                "it. Check the matrix, drop redundant entries, or add independent noise to its diagonal."
            )
        return (matrix + matrix.T) / 2

    def _paired(self, table: pd.DataFrame, what: str) -> pd.DataFrame:
        return table.iloc[self._rows_in(table.index, what)].set_axis(self.labels)

    def _rows_in(self, own: pd.Index, what: str) -> np.ndarray:
        """Return the position, among another argument's rows, of each of the values' rows."""
        rows = rows_like(own, self.reference, what, self._source)
        if len(own) == 1 or is_positional(own):
            return rows
        if not own.equals(self.reference) and (named := self._rows_named(own)) is not None:
            rows[self.kept] = named
        elif is_positional(self.reference):
            # Values in an array go with any table, but the tables must still agree with each other.
            self.reference, self._source = own, what
        return rows

    def _rows_named(self, labels: pd.Index) -> np.ndarray | None:
        """Find each kept entry among labels that say where they lie. Integers may be mere row numbers."""
        if self.index is None or len(self.index) == 1 or labels.dtype.kind in "iu" or not labels.is_unique:
            return None
        try:
            return OutputIndex.read(labels).rows_named(self.index)
        except ValueError:
            return None


def _control(column: pd.Series) -> np.ndarray:
    if any(isinstance(label, bool) or number_in_label(label) is None for label in plain_labels(column)):
        return group_labels(column, f"the control {column.name!r}")
    return to_floats(column.to_frame(), "controls")[:, 0]
