"""Whether a density that was fitted to an earlier result's draws can stand in for its observations."""

from pymc_calib.analysis.check.report import Finding
from pymc_calib.models.earlier_draws import doubt_of_prior
from pymc_calib.models.fit import Fit


def check_earlier(fit: Fit) -> list[Finding]:
    joint, doubt = fit.input_prior.joint, doubt_of_prior(fit)
    return [Finding("earlier_result", doubt, tuple(joint.names))] if joint and doubt else []
