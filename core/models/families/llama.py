"""Llama, from which the other decoders differ. Its biases are optional, and it never has a sliding window."""

from heddle.core.models.families.base import DecoderFamily, Fields, HFConfig


def config_fields(hf_config: HFConfig) -> Fields:
    return dict(
        qkv_bias=bool(hf_config.attention_bias),
        out_bias=bool(hf_config.attention_bias),
        mlp_bias=bool(hf_config.mlp_bias),
        sliding_windows={},
    )


FAMILY = DecoderFamily(config_fields=config_fields, gguf_architecture="llama")
