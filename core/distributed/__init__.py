"""Tensor parallelism: how a model is sharded, the all-reduce, the process group, and the broadcast of each batch."""
