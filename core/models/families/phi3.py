"""Phi-3 and Phi-4: Mistral with fused matrices, and a RoPE that may rotate only part of each head."""

from heddle.core.models.config import ModelConfig
from heddle.core.models.families import mistral
from heddle.core.models.families.base import DecoderFamily
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import split_module


def split_tensors(tensors: Tensors, config: ModelConfig) -> None:
    attention = config.attention_layers[0]
    mlp = config.layers[0].mlp
    assert mlp
    q_end = attention.heads * attention.head_dim
    k_end = q_end + attention.kv_heads * attention.head_dim
    qkv = {"q_proj": slice(0, q_end), "k_proj": slice(q_end, k_end), "v_proj": slice(k_end, None)}
    split_module(tensors, "qkv_proj", qkv)
    split_module(tensors, "gate_up_proj", {"gate_proj": slice(0, mlp.width), "up_proj": slice(mlp.width, None)})


FAMILY = DecoderFamily(layer=mistral.layer, partial_rope=True, split_tensors=split_tensors)
