"""The architectures that are served from GGUF, by their `general.architecture`."""

from heddle.core.errors import StartError
from heddle.core.weights.formats.gguf.architectures import deepseek, gemma, gpt_oss, lfm2, llama, nemotron_h, qwen3_5
from heddle.core.weights.formats.gguf.architectures.base import Architecture
from heddle.core.weights.formats.gguf.model import GGUFModel

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "mistral3": llama.MISTRAL3,
    "phi3": llama.PHI3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": llama.QWEN3_MOE,
    "qwen2vl": llama.QWEN2_VL,
    "qwen3vl": llama.QWEN3_VL,
    "qwen3vlmoe": llama.QWEN3_VL_MOE,
    "qwen35": qwen3_5.DENSE,
    "qwen35moe": qwen3_5.MOE,
    "qwen3next": qwen3_5.MOE,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "deepseek2": deepseek.DEEPSEEK,
    "glm4moe": deepseek.GLM4_MOE,
    "lfm2": lfm2.DENSE,
    "lfm2moe": lfm2.MOE,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "nemotron_h_moe": nemotron_h.NEMOTRON_H,
}


def architecture_of(model: GGUFModel) -> Architecture:
    if model.architecture == "clip":
        raise StartError(f"{model.file} has only a model's vision or audio tower: name the file of its text model.")
    if model.architecture not in ARCHITECTURES:
        raise StartError(
            f"{model.file} has the architecture {model.architecture!r}, "
            f"and from GGUF only {', '.join(ARCHITECTURES)} are served."
        )
    return ARCHITECTURES[model.architecture]
