"""One call that says whether a calibration can be trusted, and what limits it."""

import math
from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_calib.analysis.check.earlier import check_earlier
from pymc_calib.analysis.check.errors import check_errors, check_evidence
from pymc_calib.analysis.check.held_out import check_held_out
from pymc_calib.analysis.check.model import check_convergence, check_model
from pymc_calib.analysis.check.parameters import check_parameters
from pymc_calib.analysis.check.reach import check_grid, check_reach
from pymc_calib.analysis.check.report import CalibrationCheck, Finding
from pymc_calib.analysis.check.runs import check_runs
from pymc_calib.analysis.check.stochastic import check_stochastic
from pymc_calib.analysis.kinds import kind_of
from pymc_calib.analysis.latents import residuals_by_chunk
from pymc_calib.analysis.pointwise import observation_coords, read_calibration
from pymc_calib.data.observations import Observations
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.gp.leave_one_out import Residuals
from pymc_calib.models.fit import Fit
from pymc_calib.simulators.batches import AnySimulator

_FEWEST_DRAWS, _MOST_DRAWS, _MOST_RESIDUALS = 50, 250, 5_000_000  # Only means over the draws are needed.
_LARGE_SHARE = 1 / 3  # Removing it would then narrow the posterior by about a fifth.


def check(
    idata: xr.DataTree,
    *,
    observations: Observations | None = None,
    simulator: AnySimulator | None = None,
    name: str | None = None,
) -> CalibrationCheck:
    """Check a calibration, and say what to try about each thing found.

    Warnings put the posterior in doubt: chains that have not converged, observations that no parameters can
    reach, residuals that contradict the stated errors, and parameters piled on a bound. Notes say what limits
    it: parameters no narrower than their prior, or that trade off against the discrepancy, and an emulator that
    adds much of the variance. A bias that the parameters can mimic leaves no trace, and cannot be found.

    Parameters
    ----------
    idata
        The result of a calibration model. For a stochastic simulator's likelihood, the observed statistics are compared
        with predicted ones, and ``likelihood`` holds its own diagnostics. Of any other model, only the convergence is
        checked.
    observations
        Measurements that the fit has not seen. Their coverage, errors and log score go in ``held_out``.
    simulator
        As in :func:`predict`. Only new ``observations`` take calls.
    name
        Which ensemble or likelihood, if the model had several. Convergence is judged for the whole model.

    Returns
    -------
    CalibrationCheck
        Print it. ``ok`` is true if there is no warning, ``findings`` lists them, and ``parameters``, ``noise``,
        ``observations``, ``variance_share``, ``evidence`` and ``held_out`` hold the numbers.

    Raises
    ------
    TypeError
        If ``idata`` is not the DataTree that sampling returns.
    ValueError
        If it is that of an emulator, or new observations have other controls or errors of an unknown size.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> observations = pmc.Observations([0.51, 0.68, 0.9, 1.12, 1.29], sd=0.02)
    >>> model = pmc.calibration_model(runs, observations, hyperparameters="mode")
    >>> idata = pmc.sample(model, draws=100, tune=100, chains=2, cores=1, random_seed=0, progressbar=False)
    >>> report = pmc.check(idata)
    >>> report.parameters["mean"].values.round(1)
    array([0.4, 0.5])
    >>> bool(report.observations["reachable"].all())
    True
    """
    if (kind := kind_of(idata, name)) == "stochastic":
        return check_stochastic(idata, observations, simulator, name)
    if kind == "model":
        if observations is not None or simulator is not None:
            raise ValueError(
                "Only a calibration_model takes observations= or simulator=. For a model of your own, use "
                "pm.sample_posterior_predictive."
            )
        return check_model(idata)
    return _check_calibration(idata, read_calibration(idata, name, simulator), observations)


def _check_calibration(idata: xr.DataTree, fit: Fit, observations: Observations | None) -> CalibrationCheck:
    count = np.clip(_MOST_RESIDUALS // len(fit.calibration.aligned.values), _FEWEST_DRAWS, _MOST_DRAWS)
    step = math.ceil(math.prod(fit.shape) / count)
    thinned = replace(fit, posterior=fit.posterior.isel(draw=slice(0, None, step)))
    with one_blas_thread():
        held_out, of_held_out = (None, []) if observations is None else check_held_out(fit, observations)
        by_chunk, by_source = zip(*residuals_by_chunk(thinned), strict=True)
        residuals = Residuals._make(np.concatenate(by_chunk, axis=1))
        reachable, of_reach = check_reach(thinned)
        noise, scores, of_errors = check_errors(thinned, residuals)
    variances = np.concatenate(by_source, axis=1).mean(axis=1)
    evidence, of_evidence = check_evidence(fit)
    sources = {"source": ["noise", "emulator", "discrepancy"]}
    share = xr.DataArray((variances / variances.sum(axis=0)).mean(axis=1), sources, name="variance_share")
    of_emulator = _emulator_findings(fit, share)
    with one_blas_thread():
        parameters, of_parameters = check_parameters(
            fit, thinned, is_emulator_rough=bool(of_emulator) and not fit.simulated
        )
    table = xr.Dataset(
        {
            "observed": ("output", fit.calibration.aligned.values.copy()),
            "residual": ("output", scores),
            "reachable": ("output", reachable),
            "variance": (("source", "output"), variances * fit.calibration.aligned.error_scale**2),
        }
    )
    # A column of the index may be called "source", say.
    taken = {*sources, *table.data_vars}
    coords = {f"{key}_" if key in taken else key: own for key, own in observation_coords(fit).items()}
    findings = check_convergence(idata)
    findings += of_held_out + of_reach + of_errors + of_evidence + of_parameters + of_emulator
    findings += check_grid(fit, variances.sum(axis=0))
    findings += check_runs(fit) + check_earlier(fit, float(share.sel(source="emulator")))
    findings.sort(key=lambda finding: not finding.is_warning)
    table = fit.units.on(table.assign_coords(coords | sources), fit.calibration.aligned.index, ["observed"])
    parameters, noise = _with_units(fit, parameters, noise)
    return CalibrationCheck(findings, parameters, noise, table, share, evidence, held_out)


def _with_units(fit: Fit, parameters: xr.Dataset, noise: xr.Dataset) -> list[xr.Dataset]:
    """Give each table a column of its rows' units, if any has some."""
    aligned = fit.calibration.aligned
    of_entry = fit.units.of_outputs(aligned.index)
    groups = [set(of_entry[aligned.noise_group == at].tolist()) for at in range(fit.calibration.n_groups)]
    columns = {
        "parameter": [fit.units.of(label) for label in parameters["parameter"].values.tolist()],
        "noise_group": [own.pop() if len(own) == 1 else "" for own in groups],
    }
    return [
        table.assign_coords(units=(dim, texts)) if any(texts) else table
        for table, (dim, texts) in zip((parameters, noise), columns.items(), strict=True)
    ]


def _emulator_findings(fit: Fit, share: xr.DataArray) -> list[Finding]:
    if (own := float(share.sel(source="emulator"))) <= _LARGE_SHARE:
        return []
    if fit.simulated:
        message = (
            f"Interpolating between the simulator's outputs adds {own:.0%} of the observations' variance. Have it "
            "report on a finer grid, or where the observations lie."
        )
        return [Finding("coarse_grid", message, is_warning=False)]
    message = (
        f"The emulator adds {own:.0%} of the observations' variance, so a better one would narrow the posterior. "
        "`validate` says whether it needs more components or more runs, and `next_runs` where to put them."
    )
    return [Finding("emulator_variance", message, is_warning=False)]
