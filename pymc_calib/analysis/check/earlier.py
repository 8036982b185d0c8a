"""Whether an earlier result, as the prior, can stand in for its observations."""

import numpy as np

from pymc_calib.analysis.check.report import Finding
from pymc_calib.data.joint_density import JointDensity
from pymc_calib.models.fit import Fit

_POINTS = 4000
# The earlier posterior's tail: the share of its draws there, and the least fall of its log density, which may be flat.
_TAIL, _TAIL_FALL = 0.002, 3.0
# Fewer draws cannot show a shape that is not normal. That matters unless the posterior is far narrower in every input.
_FEWEST_DRAWS, _NARROW = 10, 0.3
_LARGE_SHARE = 0.15  # Counting so much of the variance as independent shows in the posterior.


def check_earlier(fit: Fit, emulator_share: float) -> list[Finding]:
    if (joint := fit.input_prior.joint) is None:
        return []
    names, findings = tuple(joint.names), []
    points = fit.unit_points[:, :, 0, [*map(fit.forward.inputs.find, names)]].reshape(-1, len(names))
    if doubt := _doubt(joint, points):
        findings.append(
            Finding("earlier_result", f"{doubt} Calibrate on both sets of observations at once.", names)
        )
    if emulator_share > _LARGE_SHARE and not fit.simulated:
        message = (
            f"The emulator adds {emulator_share:.0%} of the variance. If the earlier result used the same runs, their "
            "errors are alike but count as independent. Then calibrate on both sets of observations at once."
        )
        findings.append(Finding("earlier_result", message, names, is_warning=False))
    return findings


def _doubt(joint: JointDensity, points: np.ndarray) -> str:
    earlier = joint.from_cube(np.random.default_rng(0).random((_POINTS, len(joint.names))))
    tail, typical = np.quantile(joint.log_density(earlier), [_TAIL, 0.5])
    if np.median(joint.log_density(points)) < min(tail, typical - _TAIL_FALL):
        return "The new observations disagree with the earlier result, and pull the parameters far into its tail."
    is_shaped = len(joint.mixture.weights) > 1 and (points.std(axis=0) > _NARROW * earlier.std(axis=0)).any()
    if is_shaped and joint.draws_among(points) < _FEWEST_DRAWS:
        return "Hardly any draw of the earlier result lies where the posterior does, so the prior is a guess there."
    return ""
