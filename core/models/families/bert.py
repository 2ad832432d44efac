"""BERT, from which the other encoders differ."""

from heddle.core.models.families.base import EncoderFamily, Fields, HFConfig, activation_named


def config_fields(hf_config: HFConfig) -> Fields:
    return dict(
        intermediate_size=hf_config.intermediate_size,
        activation=activation_named(hf_config.hidden_act),
        norm_eps=hf_config.layer_norm_eps,
    )


FAMILY = EncoderFamily(config_fields=config_fields)
