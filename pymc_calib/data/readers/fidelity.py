"""Reading each run's level of fidelity."""

from numbers import Real

import numpy as np
import pandas as pd

from pymc_calib.data.aliases import Values
from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names
from pymc_calib.data.readers.numbers import refuse_cells, to_floats
from pymc_calib.data.readers.tables import as_table, pair_rows


def with_fidelity(
    design: pd.DataFrame, fidelity: Values | str | None
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Return the design's inputs, and each row's level: one number for all, one for each, or a column's name."""
    if fidelity is None:
        return design, None
    if isinstance(fidelity, str):
        (column,) = match_names([fidelity], list(design.columns))
        if column < 0:
            raise ValueError(
                f"fidelity is {fidelity!r}, but the design's columns are {listed(design.columns)}. Name one of "
                "them, or give a number for each run."
            )
        table, design = design.iloc[:, [column]], design.drop(columns=design.columns[column])
    else:
        table = as_table(
            np.full(len(design), fidelity) if isinstance(fidelity, Real) else fidelity, "fidelity"
        )
        if table.shape != (len(design), 1):
            raise ValueError(
                f"fidelity has shape {table.shape}. Give one number, or one for each of the {len(design)} runs."
            )
        table = table.iloc[pair_rows(table.index, design.index, "fidelity", "the design")]
    levels = to_floats(table, "fidelity")
    is_missing = np.isnan(levels) & design.notna().all(axis=1).to_numpy()[:, None]
    refuse_cells(table, is_missing, "fidelity", "is missing. Give every run a level, highest for the finest.")
    return design, levels[:, 0]
