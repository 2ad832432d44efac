"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from heddle.core.models.families.base import DecoderFamily, Fields, HFConfig


def config_fields(hf_config: HFConfig) -> Fields:
    return dict(qkv_bias=True)


FAMILY = DecoderFamily(config_fields=config_fields, gguf_architecture="qwen2")
