"""A simulator's runs."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from inspect import get_annotations
from typing import Self

import numpy as np
import pandas as pd

from pymc_calib.data.aliases import Bounds, LogOutputs, Names, Scale, Table, Values
from pymc_calib.data.failures import Failures, FailureZone
from pymc_calib.data.frozen import Frozen, read_only
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import counted, listed
from pymc_calib.data.names import tidy
from pymc_calib.data.options import checked_flag
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.data.pairing import by_run
from pymc_calib.data.readers import runs
from pymc_calib.data.readers.design import input_space, read_design, unstated, with_gaps
from pymc_calib.data.readers.fidelity import with_fidelity
from pymc_calib.data.readers.numbers import refuse_cells, to_floats
from pymc_calib.data.readers.own_grids import has_own_grids, on_common_grid
from pymc_calib.data.readers.tables import is_unlabelled
from pymc_calib.data.scaling import ScaleChoice, center_of, read_log_outputs, read_scale, scale_of
from pymc_calib.data.units import Units
from pymc_calib.storage.records import Record


class Ensemble(Frozen):
    """A simulator's runs: the inputs it was given, and the outputs it returned.

    The data are checked and copied, and cannot be changed afterwards. Outputs that are missing in every
    run are dropped, as are runs that lack an input or every output, with one warning.

    Parameters
    ----------
    design : DataFrame, array, dict or xarray object
        One row for each run, and one column for each input.
    outputs : DataFrame, array, dict, xarray object or list
        One row for each run; one-dimensional for a scalar output. Runs on grids of their own are a list
        of Series, DataArrays or ``(grid, values)`` pairs, and are interpolated to ``index``.
    bounds : dict or array of shape (p, 2), optional
        ``(lower, upper)`` for each input; by default the design's range, and the mean gap between its values at
        each end. The keys of a dict also name the columns of a NumPy design.
    index : list or table, optional
        Where each output lies: numbers, dates, labels, or a table whose text columns name a series and
        whose other columns are coordinates. By default, the outputs' column names. Columns that are named
        by these same points, in another order, are matched by name. An array with no index has only the
        positions 0, 1, 2, ..., which observations give as integers.
    sd : float or array, optional
        The runs' own Monte Carlo noise: a number, one for each run, one for each output, or a full table.
    scale : {"series", "overall", "output"}, float, array or dict, optional
        What the centred outputs are divided by: one standard deviation for each series (the default), for
        all together, or for each output; or your own number, numbers for each output, or dict by series.
        With ``log_outputs``, this applies to the logarithms.
    categorical : list of str, optional
        Inputs whose values are labels. Columns of pandas' ``category`` type count without being named.
    log_inputs : list of str, optional
        Inputs to model on a log scale. Their values and bounds stay in your units.
    log_outputs : bool, list of str or dict, default False
        Model the natural logarithm of all the outputs, or of the series that are listed, or that a dict maps
        to True. Observations and predictions stay in your units.
    keep_incomplete : bool, default True
        Keep runs that lack only some outputs, such as curves that end early. With False they are dropped.
    fidelity : float, array or str, optional
        Each run's level, where cheap, coarse runs go with a few fine ones; or the name of the design's column that
        holds it. The highest level is the one that is predicted and calibrated.
    units : dict, optional
        Text for any input, coordinate or series, and under "output" for all other outputs, such as
        ``{"time": "s", "output": "K"}``. It labels results and plots. xarray's ``units`` attributes count too.

    Attributes
    ----------
    inputs : InputSpace
        The inputs' names, bounds and categories.
    output_space : OutputSpace
        Where the outputs lie, and how they are standardised.
    outputs : ndarray, shape (n_runs, n_outputs)
        In your units.
    sd : ndarray of the same shape, or None
        In your units.
    fidelity : ndarray, shape (n_runs,), or None
        Each run's level.
    interrupted : bool
        Whether Ctrl-C stopped the :func:`run_ensemble` that made it.

    Raises
    ------
    ValueError
        If a cell is not a finite number, a run lies outside ``bounds``, an input is constant, the rows of the
        tables cannot be paired, or fewer than two runs have data. Also if a table shows signs of having
        been misread, or holds something ambiguous; the message names the cell or column, and the remedy.
    TypeError
        If an argument is of the wrong kind, such as a file's name for a table, or text for a flag.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> design = {"rate": [0.1, 0.5, 0.9], "start": [2.0, 1.0, 3.0]}
    >>> outputs = [[2.0, 2.1, 2.2], [1.0, 1.5, 2.0], [3.0, 3.9, 4.8]]
    >>> pmc.Ensemble(design, outputs, bounds={"rate": (0, 1), "start": (0, 4)}, index={"hour": [0, 1, 2]})
    Ensemble of 3 runs, 2 inputs and 3 outputs
      InputSpace(rate in [0, 1], start in [0, 4])
      OutputIndex(hour in [0, 2])
    """

    inputs: InputSpace
    output_space: OutputSpace
    outputs: np.ndarray
    sd: np.ndarray | None
    fidelity: np.ndarray | None = None
    interrupted: bool = False
    _values: np.ndarray
    _rows: pd.Index  # The design's labels, for messages.
    _failures: Failures
    _inferred: list[str]  # The inputs whose bounds were not stated.
    _tight_inputs: InputSpace  # With no gaps beyond the runs, as the published model has them.
    _scale_choice: ScaleChoice
    _units: Units = Units()  # A record does not hold them, since a checkpoint hashes it.

    def __init__(
        self,
        design: Table,
        outputs: Table,
        *,
        bounds: Bounds | None = None,
        index: Table | OutputIndex | None = None,
        sd: Table | None = None,
        scale: Scale | None = None,
        categorical: Names = (),
        log_inputs: Names = (),
        log_outputs: LogOutputs = False,
        keep_incomplete: bool = True,
        fidelity: Values | str | None = None,
        units: Mapping[str, str] | None = None,
    ) -> None:
        keep_incomplete = checked_flag("keep_incomplete", keep_incomplete)
        settings, levels = with_fidelity(read_design(design, bounds, categorical), fidelity)
        if has_own_grids(outputs):
            table, grid = on_common_grid(outputs, index, keep_incomplete=keep_incomplete)
            order, numbered = np.arange(len(grid)), False
        else:
            table = runs.outputs_table(outputs, settings.index.name, "the outputs")
            runs.refuse_transposed(settings, table)
            grid, order = runs.output_grid(table, index)
            numbered = index is None and table.columns.name is None and is_unlabelled(table.columns)
        table = pd.DataFrame(to_floats(table, "the outputs"), table.index, table.columns, copy=False)
        design_rows, rows = runs.paired_rows(settings, table)
        settings = settings.iloc[design_rows]
        complete, columns = runs.present(settings, table.notna().to_numpy()[rows], keep_incomplete)
        is_run = settings.notna().all(axis=1).to_numpy() & ~runs.totals_rows(settings, table.to_numpy()[rows])
        tried, is_failed = settings[is_run], is_run & ~complete
        levels = None if levels is None else levels[design_rows]
        failures = Failures.of(settings[is_failed], "Its outputs are missing.", _of_runs(levels, is_failed))
        settings, rows, kept = settings[complete & is_run], rows[complete & is_run], order[columns[order]]
        self._set(fidelity=_of_runs(levels, complete & is_run))
        tight = input_space(settings, bounds, log_inputs)
        inputs = with_gaps(tight, tried, inferred := unstated(tight, bounds))
        if (beyond := inputs.beyond(inputs.to_unit(settings))).any():
            found = inputs.describe_outside(settings, beyond, "the design")
            raise ValueError(f"{found} Widen the bounds, or leave the run out.")
        noise = (
            None if sd is None else runs.run_noise(sd, table, grid, settings.index.name)[np.ix_(rows, kept)]
        )
        choice = read_scale(scale, table.columns, grid)
        names = None if is_unlabelled(table.columns) else np.array([*map(tidy, table.columns)])[order]
        space = OutputSpace(
            grid.take(order).renumbered(),
            log=read_log_outputs(log_outputs, grid)[kept],
            kept=np.flatnonzero(columns[order]),
            given_names=names,
            is_numbered=numbered,
        )
        table = table.iloc[rows, kept]
        _refuse_unloggable(table, space)
        if noise is not None:
            refuse_cells(
                table, np.isnan(noise) & table.notna(), "the outputs", "is known, but its sd is missing."
            )
        self._set(output_space=space, _scale_choice=choice if isinstance(choice, str) else choice[kept])
        self._set(_rows=settings.index, _failures=failures, _tight_inputs=tight, _inferred=inferred)
        attributes = Units.found_in(design, index).joined(Units.of_values(outputs))
        self._set(_units=attributes.within(inputs.names, space.given_index, units))
        self._set_runs(inputs, inputs.to_values(settings), table.to_numpy(), noise)

    def _set_runs(
        self, inputs: InputSpace, values: np.ndarray, outputs: np.ndarray, sd: np.ndarray | None
    ) -> Self:
        """Store the runs, and standardise by them. An output that they all lack keeps its centre."""
        space, outputs = self.output_space, np.ascontiguousarray(outputs)
        sd = None if sd is None else np.where(np.isnan(outputs), 0.0, sd)
        modelled = space.modelled(outputs)
        center = center_of(modelled)
        center = np.where(np.isnan(center), space.center, center)
        space = space.rescaled(center, scale_of(modelled, center, space.index.series, self._scale_choice))
        self._set(inputs=inputs, output_space=space, _values=values, outputs=outputs, sd=sd)
        return self

    def _with(self, **changes: object) -> Self:
        """Return a copy with some attributes changed, and nothing that was computed from the old ones."""
        return self._of(**{name: getattr(self, name) for name in get_annotations(Ensemble)} | changes)

    @property
    def failures(self) -> pd.DataFrame:
        """The inputs, any ``fidelity``, ``replicate`` and ``error`` of each failed or set-aside run, by its label."""
        return self._failures.shown()

    @cached_property
    def _failed_values(self) -> np.ndarray:
        """The distinct inputs at which no run succeeded."""
        failed = self._failures.values(self.inputs)
        both = pd.DataFrame(np.vstack([self._values, failed[~np.isnan(failed).any(axis=1)]]))
        return both[self.n_runs :][~both.duplicated()[self.n_runs :]].to_numpy()

    @property
    def _tried_values(self) -> np.ndarray:
        return np.vstack([self._values, self._failed_values])

    @cached_property
    def _failure_zone(self) -> FailureZone | None:
        return FailureZone.find(self.inputs.values_to_unit(self._failed_values), self.unit_design)

    def _set_aside(self, reasons: dict[int, str]) -> Self:
        """Return the ensemble with the runs at these positions among its failures."""
        at = list(reasons)
        design = self.design.set_axis(self._rows).iloc[at]
        added = Failures.of(design, list(reasons.values()), _of_runs(self.fidelity, np.array(at)))
        return self.take(np.delete(np.arange(self.n_runs), at))._with(_failures=self._failures.joined(added))

    def _levels(self) -> list[Self]:
        """Return the runs of each fidelity, from the lowest, each with its own failures."""
        if self.fidelity is None or not np.ptp(self.fidelity):
            return [self]
        levels = np.unique(self.fidelity)
        pairs = zip(levels, self._failures.by_level(levels), strict=True)
        return [self.take(self.fidelity == level)._with(_failures=failures) for level, failures in pairs]

    @property
    def _level(self) -> float:
        return 0.0 if self.fidelity is None else float(self.fidelity.max())

    def _as_published(self) -> Self:
        """Return the ensemble as GPMSA sees it: within the runs' own range, and with no word of failures."""
        return self._with(inputs=self._tight_inputs, _failures=self._failures.of_rows(pd.Index([])))

    @property
    def index(self) -> OutputIndex:
        """Where each output lies."""
        return self.output_space.index

    @property
    def center(self) -> np.ndarray:
        """The mean of each output, or of its logarithm, shape (n_outputs,)."""
        return self.output_space.center

    @property
    def scale(self) -> np.ndarray:
        """What each centred output, or its logarithm, is divided by, shape (n_outputs,)."""
        return self.output_space.scale

    @property
    def log_outputs(self) -> bool | list[str]:
        """True if every output is logged, False if none is, and otherwise the names of the logged series."""
        log = self.output_space.log
        if log.all() or not log.any():
            return bool(log.all())
        return list(dict.fromkeys(self.index.take(log).series_labels()))

    @property
    def design(self) -> pd.DataFrame:
        """A copy of the kept runs' inputs, in your units."""
        return self.inputs.from_values(self._values)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The lower and upper bound of each input that is not categorical."""
        return self.inputs.bounds

    @property
    def units(self) -> dict[str, str]:
        """The units that were given or found, by name."""
        return dict(self._units.by_name)

    @property
    def n_runs(self) -> int:
        """The number of runs kept."""
        return self.outputs.shape[0]

    @property
    def n_outputs(self) -> int:
        """The number of outputs kept for each run."""
        return self.outputs.shape[1]

    @property
    def is_scalar(self) -> bool:
        """Whether each run has a single output."""
        return self.n_outputs == 1

    @cached_property
    def unit_design(self) -> np.ndarray:
        """The design in the unit cube, shape (n_runs, p). A categorical input holds its code."""
        return read_only(self.inputs.values_to_unit(self._values))

    @cached_property
    def standardised(self) -> np.ndarray:
        """The outputs, or their logarithms, less ``center`` and over ``scale``."""
        return read_only(self.output_space.standardise(self.outputs))

    @cached_property
    def standardised_sd(self) -> np.ndarray | None:
        """The noise in ``standardised``, or None. It is 0 where an output is missing."""
        if self.sd is None:
            return None
        return read_only(np.nan_to_num(self.sd / self.output_space.stretch(self.outputs)) / self.scale)

    def take(self, rows: Values | slice) -> Self:
        """Return some of the runs, with the same bounds, categories, options and failures.

        Parameters
        ----------
        rows : array of int or bool, or slice
            Positions among the kept runs. The centre and scale are computed afresh from these runs.

        Raises
        ------
        ValueError
            If no run is chosen, or a mask is a Series whose rows were reordered.

        Examples
        --------
        >>> import pymc_calib as pmc
        >>> ensemble = pmc.datasets.ball_drop().ensemble
        >>> ensemble.take(ensemble.design.drag < 0.5).n_runs
        30
        """
        choice = by_run(rows, "the mask") if np.asarray(rows).dtype == bool else rows
        taken = np.atleast_1d(np.arange(self.n_runs)[choice])  # type: ignore[index]
        if len(taken) == 0:
            raise ValueError("No runs were chosen. Choose at least one.")
        new = self._with(_rows=self._rows[taken], fidelity=_of_runs(self.fidelity, taken))
        return new._set_runs(self.inputs, self._values[taken], self.outputs[taken], _of_runs(self.sd, taken))

    def join(self, other: "Ensemble") -> Self:
        """Return these runs followed by another ensemble's, with bounds, categories and failures that cover both.

        Parameters
        ----------
        other : Ensemble
            Runs with the same inputs and outputs, in any order. The result takes its ``scale``,
            ``log_inputs`` and ``log_outputs`` from this ensemble.

        Raises
        ------
        ValueError
            If the inputs or the outputs differ, or only one of the two has ``sd`` or ``fidelity``.
        TypeError
            If ``other`` is not an ensemble.

        Examples
        --------
        >>> import pymc_calib as pmc
        >>> problem = pmc.datasets.cosmology()
        >>> problem.ensemble.join(problem.holdout).n_runs
        160
        """
        if not isinstance(other, Ensemble):
            raise TypeError(f"Only an Ensemble can be joined, not a {type(other).__name__}. Make one first.")
        for name in ("sd", "fidelity"):
            if (getattr(self, name) is None) != (getattr(other, name) is None):
                raise ValueError(f"Only one of the ensembles has {name}. Give it for both, or for neither.")
        tight = self._tight_inputs.union(other._tight_inputs)
        inferred = [
            name for name in self._inferred if other.inputs.names[other.inputs.find(name)] in other._inferred
        ]
        tried = [
            tight.from_values(tight.to_values(own.inputs.from_values(own._tried_values)))
            for own in (self, other)
        ]
        inputs = with_gaps(tight, pd.concat(tried), inferred)
        columns = other.index.rows_named(self.index)
        if columns is None or other.n_outputs != self.n_outputs:
            raise ValueError(
                f"The ensembles have different outputs: {self.n_outputs} at {self.index}, and "
                f"{other.n_outputs} at {other.index}. Give both the same index."
            )
        added = other.outputs[:, columns]
        _refuse_unloggable(pd.DataFrame(added, columns=self.index.labels()), self.output_space)
        values = np.vstack([inputs.to_values(self.design), inputs.to_values(other.design)])
        sd = None if self.sd is None or other.sd is None else np.vstack([self.sd, other.sd[:, columns]])
        new = self._with(
            _rows=pd.RangeIndex(len(values)),
            fidelity=None
            if self.fidelity is None or other.fidelity is None
            else np.append(self.fidelity, other.fidelity),
            _failures=self._failures.joined(other._failures),
            _tight_inputs=tight,
            _inferred=inferred,
            _units=self._units.joined(other._units, "the other ensemble"),
        )
        return new._set_runs(inputs, values, np.vstack([self.outputs, added]), sd)

    def to_record(self) -> Record:
        """Return the content as a dictionary of plain values and arrays, for storing."""
        space, log_outputs = self.output_space, self.log_outputs
        # A checkpoint holds a hash of this record, so the keys keep their order.
        optional: Record = {"failures": self._failures.to_record()} if len(self._failures) else {}
        optional |= {} if self.fidelity is None else {"fidelity": self.fidelity}
        return {
            "inputs": self.inputs.to_record(),
            "given_index": space.given_index.to_record(),
            "values": self._values,
            "outputs": self.outputs,
            "sd": self.sd,
            "center": space.center,
            "scale": space.scale,
            "log_outputs": log_outputs if isinstance(log_outputs, bool) else space.log,
            "given_names": space.given_names,
            "kept_outputs": space.kept,
            "is_numbered": space.is_numbered,
            "scale_choice": self._scale_choice,
        } | optional

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild an ensemble exactly from :meth:`to_record`."""
        inputs, stored = InputSpace.from_record(record["inputs"]), record.get("failures")
        none = Failures.of(inputs.from_values(record["values"][:0]), [])
        return cls._of(
            inputs=inputs,
            _tight_inputs=inputs,
            _inferred=[],
            _rows=pd.RangeIndex(len(record["values"])),
            _failures=(none if stored is None else Failures.from_record(stored)).with_level(
                record.get("fidelity")
            ),
            output_space=OutputSpace(
                OutputIndex.from_record(record["given_index"]),
                center=record["center"],
                scale=record["scale"],
                log=record["log_outputs"],
                kept=record["kept_outputs"],
                given_names=record["given_names"],
                is_numbered=record["is_numbered"],
            ),
            _values=copy(record["values"]),
            outputs=copy(record["outputs"]),
            sd=copy(record["sd"]),
            fidelity=copy(record.get("fidelity")),
            _scale_choice=copy(record["scale_choice"]),
        )

    def __repr__(self) -> str:
        logged = self.log_outputs
        which = "" if isinstance(logged, bool) else f"{listed(logged)} "
        notes = [f", {which}on a log scale"] * bool(logged) + [", with noise"] * (self.sd is not None)
        if self.fidelity is not None:
            counts = zip(*np.unique(self.fidelity, return_counts=True), strict=True)
            notes += ["; " + ", ".join(f"{count} at fidelity {level:g}" for level, count in counts)]
        notes += [f"; {len(self._failures)} failed or set aside"] * bool(len(self._failures))
        return (
            f"Ensemble of {counted(self.n_runs, 'run')}, {counted(len(self.inputs.names), 'input')} and "
            f"{counted(self.n_outputs, 'output')}{''.join(notes)}\n  {self.inputs}\n  {self.index}"
        )


def _of_runs(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]


def _refuse_unloggable(outputs: pd.DataFrame, space: OutputSpace) -> None:
    fault = (
        "has no logarithm: log_outputs needs positive values. Leave it out, or list only the other series."
    )
    refuse_cells(outputs, space.log & (outputs.to_numpy() <= 0), "the outputs", fault)
