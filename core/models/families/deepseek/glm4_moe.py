"""GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention that rotates half of each head."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily
from heddle.core.models.families.deepseek import deepseek_v3


def layer(read: ConfigReader, index: int) -> LayerConfig:
    hf = read.hf
    attention = read.attention(index, qkv_bias=bool(hf.attention_bias), qk_norm=bool(hf.use_qk_norm), window=None)
    return deepseek_v3.with_mlp(read, attention, is_dense=index < hf.first_k_dense_replace)


FAMILY = DecoderFamily(
    layer=layer,
    config_fields=deepseek_v3.config_fields,
    fixed_options=deepseek_v3.FAMILY.fixed_options,
    partial_rope=True,
    tensor_names=deepseek_v3.FAMILY.tensor_names,
    split_tensors=deepseek_v3.drop_empty_tensors,
)
