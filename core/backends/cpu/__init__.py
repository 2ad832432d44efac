"""The CPU back end: Numba kernels, recorded in a call table and replayed by a thread pool."""
