"""gpt-oss. Its file lacks SwiGLU's limit and slope, for which llama.cpp's constants are transformers' defaults."""

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    LAYER_NAMES,
    Architecture,
    Fields,
    expert_fields,
    llama_fields,
    window_layer_types,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.rope import rope_parameters
from heddle.core.weights.formats.gguf.tensors import with_rows

_LAYER_NAMES = LAYER_NAMES | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}


def _config_fields(model: GGUFModel) -> Fields:
    fields = llama_fields(model, "gpt_oss") | expert_fields(model, "num_local_experts")
    fields["intermediate_size"] = fields.pop("moe_intermediate_size")
    rope = rope_parameters(model, fields["head_dim"], default_scaling="yarn")
    if model.get("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
        raise model.refusal("rope.freq_base_swa")
    if rope["rope_type"] == "yarn":
        rope["truncate"] = False  # as it was trained. GGUF has no key for it
    return fields | dict(
        rope_parameters=rope, sliding_window=model["attention.sliding_window"], layer_types=window_layer_types(model, 2)
    )


def _restore(model: GGUFModel, tensors: Tensors) -> None:
    """In Ollama's early files an expert's gate and up rows alternate, as they do in the published checkpoint."""
    if model.stated_architecture != "gptoss":
        return
    for name in [name for name in tensors if "ffn_gate_up_exps" in name]:
        fused = tensors.pop(name)
        for first_row, part in enumerate(("gate", "up")):
            tensors[name.replace("gate_up", part)] = with_rows(fused, slice(first_row, None, 2))


GPT_OSS = Architecture(config_fields=_config_fields, restore=_restore, layer_names=_LAYER_NAMES)
