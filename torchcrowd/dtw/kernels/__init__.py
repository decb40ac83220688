"""The kernels of the DTW recurrence, and how numba compiles this package's loops."""

from numba import njit

# These flags let minima vectorise. Sums keep their order, so results do not depend on the vector
# width.
FLAGS = {"error_model": "numpy", "fastmath": {"nnan", "nsz"}}
kernel = njit(cache=True, nogil=True, **FLAGS)
# Inner loops allocate nothing. Counting references to their row views would take as long as the
# recurrence itself.
inner = njit(_nrt=False, no_cpython_wrapper=True, **FLAGS)
inlined = njit(inline="always")
