"""How the inner loops are compiled. A first calibration waits for that, so nothing is compiled that is not called."""

from numba import njit

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

compiled = njit(cache=True, fastmath={"contract"}, **_OPTIONS)
# Its sums may be added in any order, so that they vectorise.
compiled_sums = njit(cache=True, fastmath={"contract", "reassoc", "nsz"}, **_OPTIONS)
# For a function that only compiled ones call. Python must never call it.
compiled_part = njit(no_cpython_wrapper=True, fastmath={"contract"}, **_OPTIONS)
# For a function of numbers that several loops use. Numba's own inlining would translate it anew in each.
inlined = njit(no_cpython_wrapper=True, forceinline=True, fastmath={"contract"}, **_OPTIONS)
