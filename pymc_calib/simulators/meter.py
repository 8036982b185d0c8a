"""Counting the simulator calls that one piece of work makes, and stopping it before it exceeds a limit."""

import math
from contextvars import ContextVar
from typing import Self

_current: ContextVar["Meter | None"] = ContextVar("meter", default=None)


class OutOfCallsError(Exception):
    """The next call, or batch of calls, would exceed the limit."""


class Meter:
    """Counts the ``calls`` of all simulators that this thread makes inside a ``with`` block.

    Ask ``has_refused`` whether the limit was met: compiled code changes an exception's type, and a simulator that
    calls another may swallow it.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self.calls, self.has_refused = limit, 0, False

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """End the block quietly if the limit is what stopped it."""
        _current.reset(self._token)
        return self.has_refused and isinstance(error, Exception)


def charge(calls: int) -> None:
    """Note calls that are about to be made, or raise :class:`OutOfCallsError`."""
    if (meter := _current.get()) is not None:
        if meter.calls + calls > meter.limit:
            meter.has_refused = True
            raise OutOfCallsError
        meter.calls += calls
