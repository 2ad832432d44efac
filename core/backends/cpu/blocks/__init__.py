"""Matmul of a GGUF file's codes as they are, by activations in 8 bits."""
