"""What dynamics ask of a gradient estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from pymc_calib.steps.abc.chain import Chain

# Maps a position to an approximate log posterior, and its gradient in the frame's coordinates. The value
# is not finite where there is no gradient.
type Field = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Gradient(ABC):
    """``is_free`` says that evaluating the field needs no simulation."""

    is_free = False

    def learn(self, chain: Chain, draws: np.ndarray, *, sticky: bool) -> None:  # noqa: B027
        """Fit whatever the field needs, in warm-up, and keep it in ``chain.learned``."""

    @abstractmethod
    def field(self, chain: Chain, seeds: list[np.ndarray]) -> Field:
        """Return the field for these seeds. If it depended on the chain's position, HMC would be biased."""
