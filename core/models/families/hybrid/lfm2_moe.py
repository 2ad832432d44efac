"""LFM2-MoE: LFM2 with a mixture of experts, routed by sigmoid scores, in all but its first layers."""

from msgspec.structs import replace

from heddle.core.models.config import LayerConfig, MLPConfig, MoEConfig
from heddle.core.models.families.base import ConfigReader
from heddle.core.models.families.hybrid import lfm2


def layer(read: ConfigReader, index: int) -> LayerConfig:
    hf = read.hf
    if not hf.layer_types:
        raise ValueError("it has no layer_types")
    mixer = lfm2.mixer(read, index)
    if index < hf.num_dense_layers:
        return LayerConfig(mixer, MLPConfig(width=hf.intermediate_size))
    moe = MoEConfig(
        count=hf.num_experts,
        top_k=hf.num_experts_per_tok,
        expert=MLPConfig(width=hf.moe_intermediate_size),
        scoring="sigmoid",
        normalized=hf.norm_topk_prob,
        sum_eps=1e-6,
        scale=float(hf.routed_scaling_factor),
        selection_bias=hf.use_expert_bias,
    )
    return LayerConfig(mixer, moe=moe)


FAMILY = replace(
    lfm2.FAMILY, layer=layer, tensor_names=lfm2.TENSOR_NAMES | {r"\.expert_bias$": ".gate.e_score_correction_bias"}
)
