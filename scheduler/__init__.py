"""Continuous batching: the scheduler, its KV cache manager, the worker processes and their supervisor."""
