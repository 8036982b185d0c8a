"""What a chain has done so far."""

from itertools import takewhile

import numpy as np

from pymc_calib.sampling.chain import ChainState, Segment


class ChainHistory:
    """A chain's last state, all its draws up to that state, and any that a failure left after it."""

    def __init__(self, state: ChainState, rows: np.ndarray | None = None) -> None:
        self.state = state
        self._pieces: list[tuple[int, np.ndarray]] = [] if rows is None else [(0, rows)]

    def add(self, segment: Segment) -> None:
        # The draws come first, so that Ctrl-C cannot leave a state that is ahead of them.
        if segment.rows is not None:
            offset = self._pieces[-1][0] + len(self._pieces[-1][1]) if self._pieces else 0
            self._pieces.append((offset, segment.rows))
        if segment.state is not None:
            self.state = segment.state

    def rows(self, start: int, stop: int) -> np.ndarray | None:
        """Return the draws from ``start`` up to ``stop``, or None if there are none."""
        recent = takewhile(lambda piece: piece[0] + len(piece[1]) > start, reversed(self._pieces))
        pieces = [rows[max(0, start - offset) : stop - offset] for offset, rows in recent if offset < stop]
        return np.concatenate(pieces[::-1]) if pieces else None

    def all_rows(self) -> np.ndarray | None:
        """Return every draw, and from now on hold no second copy."""
        if len(self._pieces) > 1:
            self._pieces = [(0, np.concatenate([rows for _, rows in self._pieces]))]
        return self._pieces[0][1] if self._pieces else None


def rows_by_chain(histories: list[ChainHistory], draws: int | None = None) -> dict[int, np.ndarray]:
    """Return up to ``draws`` draws of each chain that has any."""
    return {each.state.chain: rows[:draws] for each in histories if (rows := each.all_rows()) is not None}
