"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one of: Mamba2, attention without RoPE, an MLP, or experts."""

import re

from heddle.core.models.config import (
    AttentionConfig,
    LayerConfig,
    LinearAttentionConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
)
from heddle.core.models.families.base import ConfigReader, DecoderFamily, Fields, HFConfig, activation_named
from heddle.core.models.families.hybrid.base import check_positive, consecutive, full_attention, linear_attention_of
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import RenameRules, split_module

_FLOAT32_MAX = 3e38  # stands for infinity, which JSON lacks

TENSOR_NAMES: RenameRules = {
    r"^backbone\.": "model.",
    r"^model\.embeddings?\.": "model.embed_tokens.",
    r"^model\.norm_f\.": "model.norm.",
    r"\.shared_experts\.": ".shared_expert.",
}


def layer(read: ConfigReader, index: int) -> LayerConfig:
    hf = read.hf
    match read.layer_type(index):
        case "linear_attention":
            return LayerConfig(_mamba(hf))
        case "mlp":
            return LayerConfig(mlp=_mlp(hf, hf.intermediate_size, hf.mlp_bias))
        case "moe":
            return LayerConfig(mlp=_mlp(hf, hf.moe_shared_expert_intermediate_size, hf.mlp_bias), moe=_moe(hf))
    return LayerConfig(full_attention(read, index, rope=RopeConfig()))


def _mamba(hf: HFConfig) -> LinearAttentionConfig:
    check_positive(hf, "n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "conv_kernel")
    if hf.mamba_num_heads % hf.n_groups:
        raise ValueError("mamba_num_heads is not a multiple of n_groups")
    if len(hf.time_step_limit) != 2 or not hf.time_step_limit[0] <= hf.time_step_limit[1]:
        raise ValueError("time_step_limit is not a lower and an upper limit")
    lowest, highest = hf.time_step_limit
    return LinearAttentionConfig(
        rule="mamba2",
        key_heads=hf.n_groups,
        key_dim=hf.ssm_state_size,
        value_heads=hf.mamba_num_heads,
        value_dim=hf.mamba_head_dim,
        conv_width=hf.conv_kernel,
        conv_bias=hf.use_conv_bias,
        bias=hf.use_bias,
        step_limits=(float(max(lowest, 0)), float(min(highest, _FLOAT32_MAX))),
    )


def _mlp(hf: HFConfig, width: int, bias: bool) -> MLPConfig:
    return MLPConfig(width=width, activation=activation_named(hf.mlp_hidden_act), gated=False, bias=bias)


def _moe(hf: HFConfig) -> MoEConfig:
    if hf.moe_latent_size and hf.mlp_bias:
        raise ValueError("it sets both moe_latent_size and mlp_bias")
    return MoEConfig(
        count=hf.n_routed_experts,
        top_k=hf.num_experts_per_tok,
        expert=_mlp(hf, hf.moe_intermediate_size, bias=False),
        scoring="sigmoid",
        normalized=hf.norm_topk_prob,
        sum_eps=1e-20,
        scale=float(hf.routed_scaling_factor),
        selection_bias=True,
        groups=hf.n_group,
        top_groups=hf.topk_group,
        latent_width=hf.moe_latent_size,
    )


def config_fields(hf_config: HFConfig) -> Fields:
    if not {"linear_attention", "full_attention"} & set(hf_config.layer_types):
        raise ValueError("it has neither Mamba2 nor attention in any layer")
    if hf_config.mamba_proj_bias and not hf_config.use_bias:
        raise ValueError("it sets mamba_proj_bias, but transformers goes by use_bias, which is not set")
    return dict(norm_eps=hf_config.layer_norm_epsilon)


def split_tensors(tensors: Tensors, config: ModelConfig) -> None:
    _name_by_layer(tensors, config)
    if mamba := linear_attention_of(config):
        keys = mamba.key_heads * mamba.key_dim
        values = mamba.value_heads * mamba.value_dim
        inputs = consecutive(z_proj=values, v_proj=values, k_proj=keys, q_proj=keys, a_proj=mamba.value_heads)
        split_module(tensors, "in_proj", inputs)
        split_module(tensors, "conv1d", consecutive(v_conv=values, k_conv=keys, q_conv=keys))


def _name_by_layer(tensors: Tensors, config: ModelConfig) -> None:
    """The checkpoint calls each layer's two modules `norm` and `mixer`, whatever they are."""
    for name in list(tensors):
        found = re.fullmatch(r"model\.layers\.(\d+)\.(norm|mixer)\.(.+)", name)
        if not found or int(found[1]) >= len(config.layers):
            continue
        index, module, rest = found.groups()
        mixer = config.layers[int(index)].mixer
        if module == "norm":
            module = "input_layernorm" if mixer else "post_attention_layernorm"
        elif mixer:
            module = "self_attn" if isinstance(mixer, AttentionConfig) else "linear_attn"
        else:
            module = "mlp"
        tensors[f"model.layers.{index}.{module}.{rest}"] = tensors.pop(name)


FAMILY = DecoderFamily(
    layer=layer,
    config_fields=config_fields,
    fixed_options={
        "mamba_hidden_act": ("silu", "swish"),
        "sliding_window": (),
        "attention_bias": (False,),
        "n_shared_experts": (1,),
    },
    tensor_names=TENSOR_NAMES,
    split_tensors=split_tensors,
)
