"""What can be checked in the result of any PyMC model: whether its chains have converged."""

import numpy as np
import xarray as xr

from pymc_calib.analysis.check.report import CalibrationCheck, Finding
from pymc_calib.analysis.kinds import entries_of, parameter_names, posterior_of
from pymc_calib.sampling.convergence import convergence_findings, diagnose
from pymc_calib.steps.black_box.edges import objection
from pymc_calib.steps.black_box.search import SEARCH_CUT_SHORT

_MOST_ENTRIES = 100  # A variable beyond so many is more likely a recorded output than a parameter.
_FEWEST_DRAWS = 4  # R-hat needs two in each half of a chain.


def check_model(idata: xr.DataTree) -> CalibrationCheck:
    """Return the convergence findings, and a row for each parameter. The tables about observations are empty."""
    posterior = posterior_of(idata)
    entries = entries_of(posterior, parameter_names(posterior, _MOST_ENTRIES))
    shape = (len(entries), posterior.sizes["chain"], posterior.sizes["draw"])
    draws = np.array([*entries.values()], dtype=float).reshape(shape)
    can_judge = entries and shape[-1] >= _FEWEST_DRAWS
    r_hat, size = diagnose(draws) if can_judge else np.full((2, len(entries)), np.nan)
    columns = {"mean": draws.mean(axis=(1, 2)), "sd": draws.std(axis=(1, 2)), "r_hat": r_hat, "ess": size}
    parameters = xr.Dataset(
        {key: ("parameter", own) for key, own in columns.items()},
        {"parameter": np.array(list(entries), dtype=object)},
    )
    return CalibrationCheck(check_convergence(idata), parameters)


def check_convergence(idata: xr.DataTree) -> list[Finding]:
    whole = idata.copy()
    whole["posterior"] = xr.DataTree(posterior_of(idata))
    findings = [Finding("convergence", message) for message in convergence_findings(whole)]
    stats = idata["sample_stats"].to_dataset() if "sample_stats" in idata.children else xr.Dataset()
    if "cut_off" in stats and stats["cut_off"].ndim == 2 and (message := objection(stats)):
        findings.append(Finding("cut_off", message))
    if "search_cut_short" in stats and stats["search_cut_short"].any():
        findings.append(Finding("convergence", SEARCH_CUT_SHORT))
    return findings
