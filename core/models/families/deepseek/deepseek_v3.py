"""DeepSeek V3, R1, V3.1 and Kimi K2: latent attention (MLA), and experts with sigmoid routing beside a shared one."""

import math

import torch

from heddle.core.models.config import AttentionConfig, LatentConfig, LayerConfig, ModelConfig, MoEConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily, Fields, HFConfig
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import split_module


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return with_mlp(read, latent_attention(read), is_dense=index < read.hf.first_k_dense_replace)


def latent_attention(read: ConfigReader) -> AttentionConfig:
    hf = read.hf
    if hf.num_key_value_heads != hf.num_attention_heads:
        raise ValueError("num_key_value_heads differs from num_attention_heads, which latent attention does not allow")
    latent = LatentConfig(
        rank=hf.kv_lora_rank,
        query_rank=hf.q_lora_rank,
        nope_dim=hf.qk_nope_head_dim,
        value_dim=hf.v_head_dim,
        interleaved=bool(hf.rope_interleave),
    )
    return AttentionConfig(
        heads=hf.num_attention_heads,
        kv_heads=1,
        head_dim=hf.qk_rope_head_dim + latent.rank,
        scale=(hf.qk_rope_head_dim + latent.nope_dim) ** -0.5 * _yarn_mscale(hf) ** 2,
        rope=read.rope("full_attention", hf.qk_rope_head_dim),
        qkv_bias=bool(hf.attention_bias),
        out_bias=bool(hf.attention_bias),
        latent=latent,
    )


def _yarn_mscale(hf_config: HFConfig) -> float:
    """YaRN's factor for whole queries and keys. RoPE's own would reach only their rotary parts."""
    rope = hf_config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]))


def with_mlp(read: ConfigReader, attention: AttentionConfig, is_dense: bool) -> LayerConfig:
    hf = read.hf
    if is_dense:
        return LayerConfig(attention, read.mlp())
    moe = MoEConfig(
        count=hf.n_routed_experts,
        top_k=hf.num_experts_per_tok,
        expert=read.mlp(hf.moe_intermediate_size),
        scoring="sigmoid",
        normalized=bool(hf.norm_topk_prob),
        sum_eps=1e-20,
        scale=hf.routed_scaling_factor,
        selection_bias=True,
        groups=hf.n_group,
        top_groups=hf.topk_group,
    )
    shared = read.mlp(hf.moe_intermediate_size * hf.n_shared_experts) if hf.n_shared_experts else None
    return LayerConfig(attention, shared, moe)


def config_fields(hf_config: HFConfig) -> Fields:
    return dict(mtp_layers=getattr(hf_config, "num_nextn_predict_layers", 1) or 0)


def drop_empty_tensors(tensors: Tensors, config: ModelConfig) -> None:
    """With no shared expert, transformers saves one of the width 0."""
    if any(each.moe and not each.mlp for each in config.layers):
        for name in [name for name in tensors if ".shared_expert." in name and 0 in tensors[name].read().shape]:
            del tensors[name]


def split_tensors(tensors: Tensors, config: ModelConfig) -> None:
    drop_empty_tensors(tensors, config)
    attention = config.attention_layers[0]
    latent = attention.latent
    assert latent
    rotary = torch.arange(attention.head_dim - latent.rank)
    if latent.interleaved:
        rotary = rotary.view(-1, 2).T.flatten()

    queries = torch.arange(attention.heads * (latent.nope_dim + len(rotary))).view(attention.heads, -1)
    nope_rows = queries[:, : latent.nope_dim].flatten()
    rope_rows = queries[:, latent.nope_dim + rotary].flatten()
    query_module = "q_b_proj" if latent.query_rank else "q_proj"
    split_module(tensors, query_module, {"q_nope_proj": nope_rows, "q_rope_proj": rope_rows})

    kv_rows = torch.cat([torch.arange(latent.rank), latent.rank + rotary])
    split_module(tensors, "kv_a_proj_with_mqa", {"kv_a_proj_with_mqa": kv_rows})

    expanded = torch.arange(attention.heads * (latent.nope_dim + latent.value_dim)).view(attention.heads, -1)
    key_rows, value_rows = expanded.tensor_split([latent.nope_dim], 1)
    split_module(tensors, "kv_b_proj", {"k_b_proj": key_rows.flatten(), "v_b_proj": value_rows.flatten()})


FAMILY = DecoderFamily(
    layer=layer,
    config_fields=config_fields,
    fixed_options={
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        # Later models, which some configs give this model_type, have these.
        "index_topk": (),
        "swiglu_limit": (),
        "llama_4_scaling": (),
    },
    tensor_names={
        r"\.shared_experts\.": ".shared_expert.",
        r"^model\.blocks\.": "model.layers.",  # as transformers saves Kimi K2.5
    },
    split_tensors=split_tensors,
)
