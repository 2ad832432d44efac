"""The reference back end, in plain PyTorch."""
