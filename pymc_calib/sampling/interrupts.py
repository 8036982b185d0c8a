"""Noticing Ctrl-C, even where its KeyboardInterrupt is swallowed or comes out as another error."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_ctrl_c(notice: Callable[[], None]) -> Iterator[None]:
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


def is_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C caused ``error``. Inside compiled code it surfaces as a SystemError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__cause__))
