"""Child processes that end, with all that they started, when their call does."""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NoReturn

import cloudpickle
import numpy as np

from pymc_calib.storage.processes import die_with_parent

# The group's leader waits on a pipe from us, and kills the group when that closes. So the group ends even
# if we are killed by SIGKILL, which runs none of our code.
_GUARD = ["/bin/sh", "-c", "read line; kill -s KILL 0"]

# One thread at a time starts a child. Otherwise a fork inherits the pipes of another thread's half-made
# child, and holds that thread up; and filelock, which PyTensor uses, refuses overlapping forks.
_starting = threading.Lock()


def _renew_lock() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def process_group() -> Iterator[int]:
    """Yield the id of a new process group, whose members are killed when the block or this process ends."""
    with _starting:
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
    with guard:
        try:
            yield guard.pid
        finally:
            os.killpg(guard.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """Put a return code into words, which follow "it"."""
    return (
        f"exited with code {code}"
        if code >= 0
        else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    )


def call_with_time_limit(timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a forked child: nothing less can stop compiled code, or a call made in a thread."""
    with process_group() as group:
        child, answers = _fork(group, function, arguments)
        try:
            with answers:
                waiting = select.poll()
                waiting.register(answers, select.POLLIN)
                if not waiting.poll(1000 * timeout):
                    raise TimeoutError(f"The function was stopped at its time limit of {timeout:g} s.")
                answer = _read_answer(answers)
        finally:
            os.kill(child, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if answer is None:
        raise ChildProcessError(f"The function crashed: it {describe_exit(code)}.")
    result, error = answer
    if error is not None:
        raise error
    return result


def _fork(group: int, function: Callable[..., Any], arguments: tuple) -> tuple[int, BinaryIO]:
    _flush_streams()
    with _starting:
        reader, writer = os.pipe()
        with warnings.catch_warnings():
            # Python warns that a fork among threads may deadlock. Here the time limit would end that too.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            child = os.fork()
        if child == 0:
            _answer_and_exit(writer, group, function, arguments)
        os.close(writer)
    return child, open(reader, "rb")


def _answer_and_exit(writer: int, group: int, function: Callable[..., Any], arguments: tuple) -> NoReturn:
    try:
        die_with_parent()
        os.setpgid(0, group)
        np.random.seed()  # noqa: NPY002  Or every call would draw the same numbers from NumPy's global generator.
        answer: tuple[Any, Exception | None]
        try:
            answer = function(*arguments), None
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)[1:]).rstrip())
            answer = None, error
        _flush_streams()
        with open(writer, "wb") as answers:
            answers.write(cloudpickle.dumps(answer))
        os._exit(0)
    finally:
        os._exit(1)


def _read_answer(answers: BinaryIO) -> tuple[Any, Exception | None] | None:
    try:
        return pickle.load(answers)
    except (EOFError, pickle.UnpicklingError):
        return None


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
