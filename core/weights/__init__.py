"""Reads checkpoints of every format, under the names that transformers gives to tensors."""
