"""The CPU back end: Numba kernels, replayed from a table by a team of threads."""
