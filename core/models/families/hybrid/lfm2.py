"""LFM2, LFM2.5 and the text model of LFM2-VL: gated short convolutions, and a few layers of attention."""

from heddle.core.models.config import LayerConfig, MixerConfig, MLPConfig, ModelConfig, ShortConvConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily, Fields, HFConfig
from heddle.core.models.families.hybrid.base import check_positive, consecutive, full_attention
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import RenameRules, split_module

TENSOR_NAMES: RenameRules = {
    r"^model\.embedding_norm\.": "model.norm.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.feed_forward\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return LayerConfig(mixer(read, index), MLPConfig(width=_mlp_width(read.hf)))


def mixer(read: ConfigReader, index: int) -> MixerConfig:
    hf = read.hf
    if read.layer_type(index) == "conv":
        check_positive(hf, "conv_L_cache")
        return ShortConvConfig(channels=hf.hidden_size, conv_width=hf.conv_L_cache, bias=hf.conv_bias)
    return full_attention(read, index, qk_norm=True)


def _mlp_width(hf_config: HFConfig) -> int:
    if not hf_config.block_auto_adjust_ff_dim:
        return hf_config.intermediate_size
    check_positive(hf_config, "block_multiple_of")
    width = int(hf_config.block_ffn_dim_multiplier * int(2 * hf_config.intermediate_size / 3))
    return width + -width % hf_config.block_multiple_of


def config_fields(hf_config: HFConfig) -> Fields:
    # Published configs repeat these two under the names in Liquid's own code, which transformers passes over.
    repeated = dict(block_norm_eps=hf_config.norm_eps, theta=hf_config.rope_parameters["rope_theta"])
    for option, value in repeated.items():
        if (stated := getattr(hf_config, option, None)) not in (None, value):
            raise ValueError(f"it sets {option} to {stated!r}, but transformers would use {value!r}")
    return dict(norm_eps=hf_config.norm_eps)


def split_tensors(tensors: Tensors, config: ModelConfig) -> None:
    split_module(tensors, "in_proj", consecutive(b_proj=config.hidden, c_proj=config.hidden, x_proj=config.hidden))


FAMILY = DecoderFamily(
    layer=layer,
    config_fields=config_fields,
    fixed_options={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
    tensor_names=TENSOR_NAMES,
    split_tensors=split_tensors,
)
