"""The report of a check, as text and in a notebook."""

import html
import re
import textwrap
from dataclasses import dataclass, field

import pandas as pd
import xarray as xr

from pymc_calib.data.messages import counted

_WIDTH = 100
_MOST_ROWS = 30
_MOST_NAMED = 3
_WARNING_STYLE = ' style="color: #d9480f"'
_number = "{:.4g}".format


@dataclass(frozen=True)
class Finding:
    """One thing that a check found.

    Attributes
    ----------
    kind : str
        "convergence", "out_of_reach", "misfit", "outlier", "at_bound", "held_out", "discrepancy",
        "overstated_errors", "uninformed", "trade_off", "emulator_variance", "coarse_grid", "failed_runs",
        "set_aside", "runs_region", "earlier_result" or "cut_off"; for a stochastic simulator also "untrusted",
        "distortion", "modes", "singular", "tolerance", "noisy_likelihood" or "fallback".
    message : str
        What was found, and what to try.
    subjects : tuple
        The parameters, noise groups or positions of observations that it is about.
    is_warning : bool
        Whether the posterior is in doubt. If not, the finding says what limits it.
    """

    kind: str
    message: str
    subjects: tuple = ()
    is_warning: bool = True


@dataclass(frozen=True, eq=False)
class CalibrationCheck:
    """What :func:`check` found. Print it for a report.

    For a model that was written by hand, ``parameters`` has the ``mean``, ``sd``, ``r_hat`` and effective sample size
    ``ess``, and the other tables are empty.

    Attributes
    ----------
    findings : list of Finding
        Warnings, then notes.
    parameters : xarray.Dataset
        For each ``parameter``: its ``mean`` and ``sd``, its ``width`` as a share of its prior's, and the share
        of its variance that goes with the discrepancy, ``trade_off``.
    noise : xarray.Dataset
        For each ``noise_group``: the residuals' ``scatter`` in stated errors, their degrees of ``freedom``, the
        ``p_value`` of so much scatter or more, the mean of the precision ``multiplier``, and the errors' ``sd`` in
        your units. Where they grow, ``sd`` is that of a typical output, and ``relative_sd`` their share of a large one.
    observations : xarray.Dataset
        For each ``output``: the ``observed`` value, its standardised ``residual`` given all the others, whether
        it is ``reachable``, and its ``variance`` from each ``source``, in your units.
    variance_share : xarray.DataArray
        The mean share of an observation's variance that is due to each ``source``.
    evidence : xarray.Dataset
        For each ``term`` that the data were asked about, "discrepancy" and "growth": its ``log_bayes_factor``, and
        whether it ``is_included``.
    held_out : xarray.Dataset or None
        For new observations: the ``coverage`` of 90% intervals, the ``rms_error`` and the mean ``log_score``. For each
        ``output``: the ``observed`` and ``predicted`` values, ``lower``, ``upper``, ``covered``, the ``error``, the
        standardised ``residual`` and the ``log_density``.
    """

    findings: list[Finding]
    parameters: xr.Dataset
    noise: xr.Dataset = field(default_factory=xr.Dataset)
    observations: xr.Dataset = field(default_factory=xr.Dataset)
    variance_share: xr.DataArray = field(default_factory=lambda: xr.DataArray([], dims="source"))
    evidence: xr.Dataset = field(default_factory=xr.Dataset)
    held_out: xr.Dataset | None = None

    @property
    def ok(self) -> bool:
        """Whether no finding is a warning."""
        return not any(finding.is_warning for finding in self.findings)

    def __repr__(self) -> str:
        items = [
            textwrap.fill(f"- {_heading(finding)} {finding.message}", _WIDTH, subsequent_indent="  ")
            for finding in self.findings
        ]
        tables = [
            table.to_string(float_format=_number, max_rows=_MOST_ROWS, na_rep="") for table in self._tables()
        ]
        return "\n\n".join(["\n".join([self._title(), *items]), *tables, "\n".join(self._summaries())])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b{_WARNING_STYLE * own.is_warning}>{_html(_heading(own))}</b> {_html(own.message)}</li>"
            for own in self.findings
        )
        tables = "".join(
            table.to_html(float_format=_number, max_rows=_MOST_ROWS, na_rep="") for table in self._tables()
        )
        # The classes keep a notebook from reading a $ in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_html(self._title())}</b></p><ul>{items}</ul>{tables}'
            f"<p>{'<br>'.join(map(_html, self._summaries()))}</p></div>"
        )

    def _title(self) -> str:
        count = sum(finding.is_warning for finding in self.findings)
        return f"Check of {self._subject()}: {counted(count, 'warning') if count else 'no warnings'}"

    def _subject(self) -> str:
        if not self.observations:
            return "a model's convergence"
        return f"a calibration to {counted(self.observations.sizes['output'], 'observation')}"

    def _tables(self) -> list[pd.DataFrame]:
        tables = [
            own.to_dataframe().dropna(axis=1, how="all")
            for own in (self.parameters, self.noise, self.evidence)
            if own
        ]
        return [table.rename_axis(index=None, columns=table.index.name) for table in tables if len(table)]

    def _summaries(self) -> list[str]:
        if not self.variance_share.size:
            return ["The fit to the observations is checked only for a calibration_model."]
        shares = (f"{source} {share:.0%}" for source, share in self.variance_share.to_series().items())
        lines = [f"Variance of the observations: {', '.join(shares)}"]
        if (new := self.held_out) is not None:
            lines.append(
                f"{counted(new.sizes['output'], 'new observation')}: 90% intervals cover {float(new['coverage']):.0%}, "
                f"RMS error {float(new['rms_error']):.3g}, mean log score {float(new['log_score']):.3g}"
            )
        return lines


def _html(text: str) -> str:
    """Escape a message, which may hold the user's names, and set what it quotes in backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _heading(finding: Finding) -> str:
    return f"{'Warning' if finding.is_warning else 'Note'} ({finding.kind}):"


def first_few(texts: list[str], most: int = _MOST_NAMED) -> str:
    """Join the first few texts, and say how many are left out."""
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
