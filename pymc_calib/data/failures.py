"""The runs that an ensemble lacks, and the part of the inputs' space in which they cluster."""

import re
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.names import match_names
from pymc_calib.storage.records import Record

# Each failed run is compared with this many nearest runs, and up to so many failures take part in the test.
_NEIGHBOURS, _MOST_TESTED, _SHUFFLES = 3, 200, 1999
_RISK = 0.01
_FEWEST_IN_A_CLUSTER = 3
# Hidden behaviour can mimic inputs about this far from the failed runs, as a share of the ranges.
_RIM = 0.15
# Among the failed runs, the emulator's extrapolation keeps a quarter of the weight.
_DOUBT = 0.75


@dataclass(frozen=True, eq=False)
class Failures:
    """``table`` has each failed run's inputs, ``replicate`` and ``error``. ``tries`` counts its row's replicates.

    ``fidelity`` has each one's level, if the runs have levels.
    """

    table: pd.DataFrame
    tries: np.ndarray
    fidelity: np.ndarray | None = None

    @classmethod
    def of(cls, design: pd.DataFrame, errors: str | list[str], fidelity: np.ndarray | None = None) -> Self:
        """Return the failures of rows that were each tried once."""
        notes = pd.DataFrame({"replicate": 0, "error": errors}, design.index)
        return cls(pd.concat([design, notes], axis=1), np.ones(len(design), dtype=int), fidelity)

    def __len__(self) -> int:
        return len(self.table)

    def shown(self) -> pd.DataFrame:
        """Return a copy of the table, with any levels after the inputs."""
        table = self.table.copy()
        if self.fidelity is not None:
            table.insert(table.shape[1] - 2, "fidelity", self.fidelity, allow_duplicates=True)
        return table

    def where(self, is_kept: np.ndarray) -> "Failures":
        fidelity = None if self.fidelity is None else self.fidelity[is_kept]
        return Failures(self.table[is_kept], self.tries[is_kept], fidelity)

    def of_rows(self, labels: pd.Index) -> "Failures":
        return self.where(self.table.index.isin(labels))

    def with_level(self, fidelity: np.ndarray | None) -> "Failures":
        """Give failures of no known level the highest ``fidelity`` of the good runs."""
        if fidelity is None or self.fidelity is not None:
            return self
        return replace(self, fidelity=np.full(len(self), fidelity.max()))

    def by_level(self, levels: np.ndarray) -> list["Failures"]:
        """Split them among ascending ``levels``. Those of a level with no good run go to the next, or the highest."""
        assert self.fidelity is not None
        places = np.searchsorted(levels[:-1], self.fidelity)
        return [self.where(places == at) for at in range(len(levels))]

    def joined(self, other: "Failures") -> "Failures":
        if not len(self) or not len(other):
            return self if len(self) else other
        names = list(self.table.columns[:-2])
        order = [*match_names(names, list(other.table.columns[:-2])), -2, -1]
        added = other.table.iloc[:, order].set_axis(self.table.columns, axis=1)
        fidelity = (
            None
            if self.fidelity is None or other.fidelity is None
            else np.append(self.fidelity, other.fidelity)
        )
        return Failures(pd.concat([self.table, added]), np.append(self.tries, other.tries), fidelity)

    def values(self, inputs: InputSpace) -> np.ndarray:
        """Return the inputs (failures, inputs), with NaN for a category that no good run has."""
        design = self.table.iloc[:, :-2]
        columns = [
            match_names(design.iloc[:, at], inputs.categories[name])
            if name in inputs.categories
            else design.iloc[:, at]
            for name, at in zip(inputs.names, match_names(inputs.names, list(design.columns)), strict=True)
        ]
        values = np.array(columns, dtype=float).T
        is_unknown = np.isin(inputs.names, list(inputs.categories)) & (values < 0)
        return np.where(is_unknown | (inputs.log & (values <= 0)), np.nan, values)

    def to_record(self) -> Record:
        # An error keeps only its first words. The rest may name a temporary folder, and a checkpoint hashes this.
        return {
            "rows": [label if isinstance(label, int) else str(label) for label in self.table.index.tolist()],
            "inputs": {name: column.tolist() for name, column in self.table.iloc[:, :-2].items()},
            "replicate": self.table.iloc[:, -2].tolist(),
            "error": [re.split(r"[^A-Za-z ,.]", error)[0].strip() for error in self.table.iloc[:, -1]],
            "tries": self.tries,
        } | ({} if self.fidelity is None else {"fidelity": self.fidelity})

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parts = record["inputs"], {key: record[key] for key in ("replicate", "error")}
        table = pd.concat([pd.DataFrame(own, record["rows"]) for own in parts], axis=1)
        return cls(table, record["tries"], record.get("fidelity"))


@dataclass(frozen=True, eq=False)
class FailureZone:
    """The ``failed`` runs that cluster, and the ``good`` ones, in the ``columns`` of the unit cube that matter."""

    columns: np.ndarray
    failed: np.ndarray
    good: np.ndarray

    @classmethod
    def find(cls, failed: np.ndarray, good: np.ndarray) -> Self | None:
        """Return None unless failed runs neighbour each other more often than chance would have it.

        Inputs are added one at a time while that makes the clusters plainer, since in many dimensions every run is
        about as far as every other.
        """
        if len(failed) < _FEWEST_IN_A_CLUSTER:
            return None
        points, rng = np.vstack([failed, good]), np.random.default_rng(0)
        # Among equal distances, as on a grid, the order of the rows must not choose the neighbours.
        points = points + 1e-9 * rng.random(points.shape)
        is_failed, n_inputs = np.arange(len(points)) < len(failed), points.shape[1]
        tested = rng.permutation(len(failed))[:_MOST_TESTED]

        def share(columns: list[int]) -> float:
            return is_failed[_nearest(points[:, columns], tested)].mean()

        chosen: list[int] = []
        best, least_gain = 0.0, 1 / (_NEIGHBOURS * len(tested)) + 0.02
        while len(chosen) < n_inputs:
            new, column = max((share([*chosen, own]), own) for own in range(n_inputs) if own not in chosen)
            if len(chosen) and new < best + least_gain:
                break
            best, chosen = new, [*chosen, column]
        chosen = list(range(n_inputs)) if share(list(range(n_inputs))) > best + least_gain else sorted(chosen)
        neighbours = _nearest(points[:, chosen], np.arange(len(points)))
        rows = (rng.choice(len(points), len(failed), replace=False) for _ in range(_SHUFFLES))
        by_chance = np.array([np.isin(neighbours[own], own, kind="table").sum() for own in rows])
        links = is_failed[neighbours[: len(failed)]].sum(axis=1)
        # The risk is shared among the choices of inputs.
        if (by_chance >= links.sum()).mean() > _RISK / n_inputs:
            return None
        is_clustered = links >= min(2, links.max())
        return cls(np.array(chosen), failed[is_clustered][:, chosen], good[:, chosen])

    def gaps(self, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances of points (..., inputs) to the nearest failed run, and to the nearest good one."""
        from scipy.spatial import KDTree

        return tuple(KDTree(runs).query(unit[..., self.columns])[0] for runs in (self.failed, self.good))

    def holds(self, unit: np.ndarray) -> np.ndarray:
        """Return whether each point is nearer a failed run than a good one."""
        return np.less(*self.gaps(unit))

    @staticmethod
    def chance(to_failed: Any, to_good: Any, library: ModuleType) -> Any:
        """Return the chance that inputs with these :meth:`gaps` only mimic the truth. It fades across a rim."""
        return _DOUBT * library.clip(2 - 2 * (to_failed - to_good) / _RIM, 0, 1)

    def describe(self, inputs: InputSpace) -> str:
        """Return the ranges of the inputs in which the failed runs lie."""
        names = [inputs.names[column] for column in self.columns]
        return ", and ".join(
            f"{name} is {' or '.join(map(str, column.unique()))}"
            if name in inputs.categories
            else f"{name} is from {column.min():.3g} to {column.max():.3g}"
            for name, column in inputs.from_unit(self.failed, names).items()
        )


def _nearest(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return KDTree(points).query(points[rows], _NEIGHBOURS + 1)[1][:, 1:]
