"""Attention over the paged KV cache: `ops.py` records it, `tasks.py` divides it, and the rest are its kernels."""
