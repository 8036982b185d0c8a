"""Pairing the user's labelled values with experiments, noise groups and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_calib.data.messages import listed
from pymc_calib.data.names import match_names


def order_of(own: Sequence[Any], labels: Sequence[Any]) -> np.ndarray | None:
    """Return where each of ``labels`` is in ``own``, or None unless one is a reordering of the other."""
    positions = match_names(labels, list(own))
    return positions if sorted(positions) == list(range(len(own))) else None


def in_order(values: Any, labels: Sequence[Any], what: str) -> Any:
    """Put a dict, Series or DataArray in the order of ``labels``. Values with no labels of their own keep theirs."""
    values = values.to_pandas() if isinstance(values, xr.DataArray) and values.ndim == 1 else values
    values = pd.Series(values) if isinstance(values, Mapping) else values
    if not isinstance(values, pd.Series):
        return values
    if (order := order_of(values.index, labels)) is not None and not isinstance(values.index, pd.RangeIndex):
        return values.to_numpy()[order]
    if values.index.dtype.kind in "iu":
        return values.to_numpy()
    raise ValueError(
        f"{what} is labelled {listed(values.index)}, but its labels must be {listed(labels)}. Relabel it, or give a "
        "list in that order."
    )
