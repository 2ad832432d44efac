"""Gemma 3's text model: Llama with QK norm, scaled embeddings, and norms after the attention and the MLP too."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily, Fields, HFConfig, Unsupported


def layer(read: ConfigReader, index: int) -> LayerConfig:
    bias = bool(read.hf.attention_bias)
    scale = read.hf.query_pre_attn_scalar**-0.5
    return LayerConfig(read.attention(index, qkv_bias=bias, out_bias=bias, qk_norm=True, scale=scale), read.mlp())


def config_fields(hf_config: HFConfig) -> Fields:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(hf_config, option):
            raise Unsupported(f"it sets {option}")
    return dict(
        post_norms=True,
        norm_weight_offset=1.0,  # its norms multiply by 1 + weight
        embedding_scale=hf_config.hidden_size**0.5,
    )


FAMILY = DecoderFamily(layer=layer, config_fields=config_fields)
