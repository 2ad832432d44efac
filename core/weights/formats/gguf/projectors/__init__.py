"""The vision towers that are served from an mmproj file, by their `projector_type`."""

from heddle.core.weights.formats.gguf.projectors import gemma, idefics3, pixtral, qwen

PROJECTORS = {
    "idefics3": idefics3.IDEFICS3,
    "gemma3": gemma.GEMMA3,
    "gemma4v": gemma.GEMMA4,
    "qwen2.5vl_merger": qwen.QWEN2_5_VL,
    "qwen3vl_merger": qwen.QWEN3_VL,
    "pixtral": pixtral.PIXTRAL,
}
