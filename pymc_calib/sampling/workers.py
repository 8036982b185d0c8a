"""Running chains on this machine: in the calling process, or in forked workers."""

import multiprocessing
import signal
import sys
import time
import warnings
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import cloudpickle

from pymc_calib.sampling.chain import ChainRunner, ChainState, Segment
from pymc_calib.storage.processes import die_with_parent

# Segments as they arrive. None marks a wait without news, so that the consumer can keep its own time.
type SegmentStream = Generator[Segment | None]

SECONDS_TO_WAIT = 0.5
_SECONDS_TO_CLEAN_UP = 1.0


def run_in_process(runner: ChainRunner, states: list[ChainState]) -> SegmentStream:
    """Run the chains one after another."""
    for state in states:
        yield from runner.run(state)


def run_in_workers(runner: ChainRunner, states: list[ChainState], cores: int) -> SegmentStream:
    """Run the chains in ``cores`` processes, which inherit the compiled steps and end with the stream."""
    waiting = list(states)
    workers: list[_Worker] = []
    try:
        while waiting and len(workers) < cores:
            workers.append(_Worker(runner))
            workers[-1].assign(waiting.pop(0))
        while busy := {worker.connection: worker for worker in workers if worker.chain is not None}:
            ready = wait(list(busy), SECONDS_TO_WAIT)
            for connection, worker in busy.items():
                # A child of a dead worker can hold its pipe open, so silence does not prove life.
                if connection in ready or not worker.process.is_alive():
                    segment = worker.receive()
                    if segment.state is not None and worker.chain is None and waiting:
                        worker.assign(waiting.pop(0))
                    yield segment
            yield None
    finally:
        _stop(workers)


class _Worker:
    """A forked process that runs one chain at a time."""

    def __init__(self, runner: ChainRunner) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(runner, far_end, self.connection))
        self.chain: int | None = None
        self._runner = runner
        with warnings.catch_warnings():
            # Python counts the idle threads of BLAS and of Jupyter, which a worker never waits for.
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks", DeprecationWarning)
            self.process.start()
        far_end.close()

    def assign(self, state: ChainState) -> None:
        self.chain = state.chain
        with suppress(ConnectionError):  # `receive` reports a dead worker.
            self.connection.send(state)

    def receive(self) -> Segment:
        assert self.chain is not None
        segment = self._read() or Segment(self.chain, error=self._death())
        if segment.state is None or self._runner.is_finished(segment.state):
            self.chain = None
        return segment

    def _read(self) -> Segment | None:
        try:
            return cloudpickle.loads(self.connection.recv_bytes()) if self.connection.poll() else None
        except (EOFError, OSError):
            return None

    def _death(self) -> RuntimeError:
        self.process.join(_SECONDS_TO_CLEAN_UP)
        return RuntimeError(
            f"The worker process of chain {self.chain} died, with exit code {self.process.exitcode}. "
            "-9 often means that memory ran out: use fewer `cores`. -11 is a crash in compiled code."
        )


def _serve(runner: ChainRunner, connection: Connection, parents_end: Connection) -> None:
    die_with_parent()
    parents_end.close()
    # The parent answers Ctrl-C. Its SIGTERM unwinds the stack, so that external programs are ended too.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        for segment in runner.run(connection.recv()):
            connection.send_bytes(segment.to_bytes())
            if segment.error is not None:
                return


def _stop(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    try:
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            worker.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
            worker.connection.close()
