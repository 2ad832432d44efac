"""The registry of the model families that run on Heddle's own kernels, by the `model_type` of their `config.json`.

Each family's file states only how it differs from Llama, or from BERT. To add a family, write its file and list it
here. A model of any other family runs on the transformers back end.
"""

from heddle.core.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_vl,
)
from heddle.core.models.families.base import DecoderFamily, EncoderFamily
from heddle.core.models.families.deepseek import deepseek_v3, glm4_moe, glm4_moe_lite
from heddle.core.models.families.encoders import bert, distilbert, roberta
from heddle.core.models.families.hybrid import HYBRIDS

DECODERS: dict[str, DecoderFamily] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen2_5_vl_text": qwen2.VL_FAMILY,
    "qwen3_vl_text": qwen3_vl.FAMILY,
    "qwen3_vl_moe_text": qwen3_vl.MOE_FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.FAMILY,
    "phi3": phi3.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    **HYBRIDS,
}
ENCODERS: dict[str, EncoderFamily] = {
    "bert": bert.FAMILY,
    "distilbert": distilbert.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": roberta.FAMILY,
}
