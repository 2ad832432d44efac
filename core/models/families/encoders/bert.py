"""BERT, from which the other encoders differ."""

from heddle.core.models.config import MLPConfig
from heddle.core.models.families.base import EncoderFamily, HFConfig, activation_named


def mlp(hf_config: HFConfig) -> MLPConfig:
    activation = activation_named(hf_config.hidden_act)
    return MLPConfig(width=hf_config.intermediate_size, activation=activation, gated=False, bias=True)


FAMILY = EncoderFamily(mlp=mlp)
