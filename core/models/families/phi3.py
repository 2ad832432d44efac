"""Phi-3 and Phi-4: Llama with no biases, and a RoPE that may rotate only part of each head.

Its checkpoints fuse `qkv_proj` and `gate_up_proj`, which `weights/names.py` splits.
"""

from heddle.core.models.families.base import DecoderFamily

FAMILY = DecoderFamily(partial_rope=True, gguf_architecture="phi3")
