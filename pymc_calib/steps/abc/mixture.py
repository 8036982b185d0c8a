"""Choosing between the random walk and a bolder move, by how far each carries the chain in warm-up."""

from collections.abc import Callable

from pymc_calib.steps.abc.chain import Chain

# Makes a move, and returns its expected squared length in the frame.
type Move = Callable[[], float]

_MOST_WALK_SHARE = 0.9
_TRIALS = 5


def reset_mixture(chain: Chain) -> None:
    chain.learned.update(tries=[0, 0], mean_jumps=[0.0, 0.0])


def make_either(chain: Chain, walk: Move, bolder: Move, *, least_walk_share: float) -> None:
    """Make one of the moves. Their odds are frozen with the rest of warm-up."""
    tries, jumps = chain.learned["tries"], chain.learned["mean_jumps"]
    if sum(jumps) > 1e-100 and min(tries) >= _TRIALS:
        walk_share = min(
            max(jumps[0] ** 2 / (jumps[0] ** 2 + jumps[1] ** 2), least_walk_share), _MOST_WALK_SHARE
        )
    else:
        walk_share = 0.5 if chain.is_tuning else least_walk_share
    choice = int(chain.rng.random() >= walk_share)
    jump = (walk, bolder)[choice]()
    if chain.is_tuning:
        tries[choice] += 1
        jumps[choice] += (jump - jumps[choice]) / tries[choice]
