"""The families that see images, by the `model_type` of their `config.json`."""

from heddle.core.vision.families import gemma3, gemma4, idefics3, mistral3, qwen_vl
from heddle.core.vision.families.base import VisionFamily

VISION_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": idefics3.FAMILY,
    "smolvlm": idefics3.FAMILY,
    "qwen2_5_vl": qwen_vl.QWEN2_5_VL,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen_vl.QWEN3_VL,
    "qwen3_5": qwen_vl.QWEN3_5,
    "qwen3_5_moe": qwen_vl.QWEN3_5,
    "gemma3": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_unified": gemma4.UNIFIED_FAMILY,
    "mistral3": mistral3.FAMILY,
}

AnyImageLayout = (
    idefics3.TiledLayout | qwen_vl.GridLayout | gemma3.SquareLayout | gemma4.BudgetLayout | mistral3.LinesLayout
)
