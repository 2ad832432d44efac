"""gpt-oss: attention with sinks, and in each layer experts with biases and a clamped activation."""

from heddle.core.models.config import ClampedSwiGLU, LayerConfig, MoEConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    hf = read.hf
    bias = bool(hf.attention_bias)
    expert = read.mlp(activation=ClampedSwiGLU(float(hf.swiglu_alpha), float(hf.swiglu_limit)), bias=True)
    moe = MoEConfig(count=hf.num_local_experts, top_k=hf.num_experts_per_tok, expert=expert, router_bias=True)
    return LayerConfig(read.attention(index, qkv_bias=bias, out_bias=bias, sinks=True), moe=moe)


FAMILY = DecoderFamily(
    layer=layer,
    fixed_options={"hidden_act": ("silu", "swiglu")},
    tensor_names={r"\.mlp\.router\.": ".mlp.gate."},
    transposed_experts=True,
    interleaved_gates=True,
)
