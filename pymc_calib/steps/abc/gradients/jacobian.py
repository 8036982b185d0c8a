"""The learned force with the mean taken from one seed's runs, for more inputs than a quadratic can fit."""

import numpy as np

from pymc_calib.steps.abc.chain import Chain
from pymc_calib.steps.abc.gradients.learned import LearnedForce, Mean
from pymc_calib.steps.abc.gradients.moments import Moments


class OneSeedJacobian(LearnedForce):
    """Forward differences of the first seed's statistics: D + 1 simulations for each gradient."""

    is_free = False
    degree = 1

    def __init__(self, step: float) -> None:
        self.step = step

    def n_points(self, size: int) -> int:
        return max(1000, 20 * size)

    def mean(self, chain: Chain, index: int, moments: Moments) -> Mean:
        target = chain.target
        offsets = self.step * chain.frame.stretch(np.eye(target.size) * ~target.integer)
        offsets = np.vstack([np.zeros(target.size), offsets])
        seed = chain.state.seeds[index][:1]
        own_noise = chain.learned["anchors"][index]["statistics"][0] - moments.anchor_mean

        def mean_at(position: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _, evaluations = target.evaluate_rows(position + offsets)
            if len(evaluations) < len(offsets):
                return np.full(len(own_noise), np.nan), moments.log_sd_slopes
            runs = target.simulate_grid(index, evaluations, seed)[:, 0]
            noise = moments.persistence * own_noise * np.exp(moments.log_sd_slopes @ u)
            jacobian = (runs[1:] - runs[0]).T / self.step
            return runs[0] - noise, jacobian - noise[:, None] * moments.log_sd_slopes

        return mean_at
