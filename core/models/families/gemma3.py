"""Gemma 3's text model: Llama with QK norm, scaled embeddings, and norms after the attention and the MLP too."""

from heddle.core.models.families.base import DecoderFamily, Fields, HFConfig, Unsupported


def config_fields(hf_config: HFConfig) -> Fields:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(hf_config, option):
            raise Unsupported(f"it sets {option}")
    return dict(
        qkv_bias=hf_config.attention_bias,
        out_bias=hf_config.attention_bias,
        qk_norm=True,
        post_norms=True,
        norm_weight_offset=1.0,  # its norms multiply by 1 + weight
        embedding_scale=hf_config.hidden_size**0.5,
        attention_scale=hf_config.query_pre_attn_scalar**-0.5,
    )


FAMILY = DecoderFamily(config_fields=config_fields, gguf_architecture="gemma3")
