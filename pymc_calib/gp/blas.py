"""One BLAS thread for each chain: faster for small matrices, and rounded the same on any number of cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (SciPy has a BLAS of its own, which must be loaded to be limited.)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_n_holders = 0
_controller = cache(ThreadpoolController)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS, which is a setting of the whole process, until the last thread that asked is done."""
    global _n_holders
    with _lock:
        if _n_holders == 0:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if _n_holders == 0:
                _limit.close()
