"""Whether an emulator's own uncertainty is too small for the observations to see. Its mean alone costs a third."""

import numpy as np

from pymc_calib.forward.model import ForwardModel, Gaussian
from pymc_calib.models.observation_model import ObservationModel

# The emulator's variance at its worst, over the errors', summed over all the observations. Leaving it out then narrows
# the posterior by at most half as much.
_NEGLIGIBLE, _N_PROBES = 0.01, 256


def has_negligible_variance(forward: ForwardModel, observed: ObservationModel) -> bool:
    """The stated errors must be a floor. Half the probes are corners of the box, where an emulator knows least."""
    aligned, inputs, rng = observed.aligned, forward.inputs, np.random.default_rng(0)
    if (
        aligned.sd is None
        or inputs.categories
        or not (forward.has_fixed_basis and forward.span is forward.basis)
    ):
        return False
    unit = rng.random((_N_PROBES, len(inputs.names)))
    unit[::2] = unit[::2].round()
    unit[:, [inputs.find(name) for name in aligned.control_names]] = rng.choice(
        aligned.unit_controls, _N_PROBES
    )
    marginal, *others = forward.marginals(forward.features(unit))
    seen = ((observed.measurements.basis[:, : forward.n_latents] / aligned.sd[:, None]) ** 2).sum(axis=0)
    return not others and bool((marginal.variance @ seen).max() < _NEGLIGIBLE)


def mean_alone(forward: ForwardModel, points: np.ndarray) -> list[Gaussian]:
    """As ``forward.moments``, with no variance."""
    mean = forward.mean(points.reshape(-1, points.shape[-1])).T.reshape(-1, *points.shape[:2]).copy()
    return [Gaussian(mean, np.zeros((*mean.shape, points.shape[1])))]
