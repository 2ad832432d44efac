"""Qwen3.5-MoE: Qwen3.5 with a mixture of experts in every layer, beside a shared expert that has a gate."""

from msgspec.structs import replace

from heddle.core.models.config import LayerConfig, MoEConfig
from heddle.core.models.families.base import ConfigReader
from heddle.core.models.families.hybrid import qwen3_5


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return sparse_layer(read, index, normalized=True)


def sparse_layer(read: ConfigReader, index: int, normalized: bool) -> LayerConfig:
    hf = read.hf
    has_shared = hf.shared_expert_intermediate_size > 0
    moe = MoEConfig(
        count=hf.num_experts,
        top_k=hf.num_experts_per_tok,
        expert=read.mlp(hf.moe_intermediate_size),
        normalized=normalized,
        shared_gate=has_shared,
    )
    shared = read.mlp(hf.shared_expert_intermediate_size) if has_shared else None
    return LayerConfig(qwen3_5.mixer(read, index), shared, moe)


_QWEN3_NEXT_OPTIONS = {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}

FAMILY = replace(qwen3_5.FAMILY, layer=layer, fixed_options=qwen3_5.FAMILY.fixed_options | _QWEN3_NEXT_OPTIONS)
