"""Speculative decoding: n-gram lookup, draft models, and the controller that chooses between them."""
