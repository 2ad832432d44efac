"""Tensor parallelism: the process group and its all-reduce, sharding, and the broadcast of each batch."""
