"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id."""

from heddle.core.models.families.base import EncoderFamily, HFConfig
from heddle.core.models.families.encoders import bert


def first_position(hf_config: HFConfig) -> int:
    return hf_config.pad_token_id + 1


FAMILY = EncoderFamily(mlp=bert.mlp, first_position=first_position)
