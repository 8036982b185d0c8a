"""How the inner loops are compiled. A first calibration waits for that, so nothing is compiled that is not called."""

import gc

from numba import njit
from numba.core import event

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

compiled = njit(cache=True, fastmath={"contract"}, **_OPTIONS)
# Its sums may be added in any order, so that they vectorise.
compiled_sums = njit(cache=True, fastmath={"contract", "reassoc", "nsz"}, **_OPTIONS)
# For a function that only compiled ones call. Python must never call it.
compiled_part = njit(no_cpython_wrapper=True, fastmath={"contract"}, **_OPTIONS)
# For a function of numbers that several loops use. Numba's own inlining would translate it anew in each.
inlined = njit(no_cpython_wrapper=True, forceinline=True, fastmath={"contract"}, **_OPTIONS)


class _CollectorPause(event.Listener):
    """Spares a tenth of our loops' compile time: Numba's many objects set the collector visiting all of PyMC's."""

    def __init__(self) -> None:
        self._paused: list[bool] = []

    def on_start(self, compiling: event.Event) -> None:
        is_ours = (compiling.data["dispatcher"].py_func.__module__ or "").startswith("pymc_calib.")
        self._paused.append(is_ours and gc.isenabled())
        if self._paused[-1]:
            gc.disable()

    def on_end(self, compiling: event.Event) -> None:
        if self._paused and self._paused.pop():
            gc.enable()


event.register("numba:compile", _CollectorPause())
