"""The back end for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs."""
