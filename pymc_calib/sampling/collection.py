"""Gathering the chains' segments as they arrive, through failures and Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from pymc_calib.sampling.chain import ChainHistory, Segment
from pymc_calib.sampling.checkpoint import Checkpoint
from pymc_calib.sampling.workers import SegmentStream
from pymc_calib.storage.progress import ProgressDisplay

# After one chain fails, the others have this long to hand in the work that they hold: more than
# the two seconds of an executor's task.
SECONDS_OF_GRACE = 3.0


class Collector:
    """Adds segments to the chains' histories, saves them, shows progress, and notes what stopped the run."""

    def __init__(
        self, histories: list[ChainHistory], checkpoint: Checkpoint | None, *, tune: int, draws: int
    ) -> None:
        self.error: BaseException | None = None
        self.interrupted = False
        self._histories, self._checkpoint = histories, checkpoint
        self._tune, self._total = tune, tune + draws
        self._stop_at = float("inf")

    def collect(self, stream: SegmentStream, *, progressbar: bool) -> None:
        """Use up the stream. Whatever ends it, its workers are stopped and their work is saved."""
        labels = [f"chain {history.state.chain}" for history in self._histories]
        completed = [min(history.state.iteration, self._total) for history in self._histories]
        try:
            with (
                ProgressDisplay(labels, self._total, completed=completed, enabled=progressbar) as display,
                closing(stream),
                _on_ctrl_c(self._interrupt),
            ):
                self._follow(stream, display)
        except (Exception, KeyboardInterrupt) as error:
            self._note(error)
        if self._checkpoint is not None:
            try:
                self._checkpoint.save(self._histories)
            except OSError as error:
                self.error = self.error or error

    def _follow(self, stream: SegmentStream, display: ProgressDisplay) -> None:
        for segment in stream:
            # A simulator that swallowed Ctrl-C may have answered wrongly, so that segment is dropped.
            if segment is not None and not (self.interrupted and segment.error is None):
                self._add(segment, display)
            if self.interrupted or time.monotonic() >= self._stop_at:
                return
            if self._checkpoint is not None:
                self._checkpoint.save_if_due(self._histories)
            display.tick()

    def _add(self, segment: Segment, display: ProgressDisplay) -> None:
        history = self._histories[segment.chain]
        history.add(segment)
        stage = "tuning" if history.state.iteration < self._tune else ""
        if segment.error is not None:
            segment.error.add_note(f"This stopped chain {segment.chain}.")
            self._note(segment.error)
            stage = "stopped"
        calls = f"{history.state.calls.total:,} calls" * bool(history.state.calls.total)
        display.update(segment.chain, history.state.iteration, f"{calls} {stage}".strip())

    def _interrupt(self) -> None:
        self.interrupted = True

    def _note(self, error: BaseException) -> None:
        if self.interrupted or _is_interrupt(error):
            self.interrupted = True
        elif self.error is None:
            self.error = error
            self._stop_at = time.monotonic() + SECONDS_OF_GRACE


@contextmanager
def _on_ctrl_c(notice: Callable[[], None]) -> Iterator[None]:
    """Call ``notice`` before raising KeyboardInterrupt, which a finaliser or a bare ``except`` can drop.

    A handler that the user has set is left alone.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handle(*_: object) -> None:
        notice()
        raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C caused ``error``. Inside compiled code it surfaces as a SystemError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__cause__))
