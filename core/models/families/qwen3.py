"""Qwen3: Llama with QK norm, an RMS norm of each query head and key head before RoPE."""

from heddle.core.models.families.base import DecoderFamily, Fields, HFConfig


def config_fields(hf_config: HFConfig) -> Fields:
    return dict(qkv_bias=hf_config.attention_bias, out_bias=hf_config.attention_bias, qk_norm=True)


FAMILY = DecoderFamily(config_fields=config_fields, gguf_architecture="qwen3")
