"""Whether a density that was fitted to an earlier result's draws can stand in for its observations."""

from pymc_calib.analysis.check.report import Finding
from pymc_calib.models.earlier_draws import doubt_of_prior
from pymc_calib.models.fit import Fit

_LARGE_SHARE = 0.15  # Counting so much of the variance as independent shows in the posterior.


def check_earlier(fit: Fit, emulator_share: float) -> list[Finding]:
    if (joint := fit.input_prior.joint) is None:
        return []
    names = tuple(joint.names)
    findings = [Finding("earlier_result", doubt, names)] if (doubt := doubt_of_prior(fit)) else []
    if emulator_share > _LARGE_SHARE and not fit.simulated:
        message = (
            f"The emulator adds {emulator_share:.0%} of the variance. If the earlier model was one of your own that "
            "called the same Emulator, its one error counts as two. Then put both sets of observations in one model."
        )
        findings.append(Finding("earlier_result", message, names, is_warning=False))
    return findings
