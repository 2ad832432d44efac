"""Renames a checkpoint's tensors to the names that the decoder and the encoder load."""

import operator
import re

import torch

from heddle.core.models.config import ModelConfig
from heddle.core.models.families import ENCODERS
from heddle.core.weights.files import LazyTensor, Tensors

RenameRules = dict[str, str | None]  # patterns and their replacements, applied in order; None drops the tensor

_DECODER_RULES: RenameRules = {
    r"rotary_emb\.inv_freq$": None,  # RoPE's frequencies follow from the config
    r"^(model\.)?(vision_tower|multi_modal_projector)\.": None,  # only the text model is served
    r"^language_model\.": "",
    r"^model\.language_model\.": "model.",
}
_ENCODER_RULES: RenameRules = {
    r"\.position_ids$": None,
    r"^(cls|lm_head|vocab_\w+)\.": None,  # heads for pretraining
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


def renamed(tensors: Tensors, rules: RenameRules) -> Tensors:
    for pattern, replacement in rules.items():
        regex = re.compile(pattern)
        if replacement is None:
            tensors = {name: tensor for name, tensor in tensors.items() if not regex.search(name)}
        else:
            tensors = {regex.sub(replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def standardized(tensors: Tensors, config: ModelConfig) -> Tensors:
    """The tensors of a checkpoint or a LoRA adapter, under Llama's or BERT's names."""
    tensors = renamed(tensors, _ENCODER_RULES if config.pooler else _DECODER_RULES)
    if family := ENCODERS.get(config.family):
        tensors = renamed(tensors, family.tensor_names)
    _split_fused_modules(tensors, config)
    return tensors


def _split_fused_modules(tensors: Tensors, config: ModelConfig) -> None:
    """Phi-3 fuses matrices that others keep apart, and each of them is sharded on its own."""
    q_end = config.heads * config.head_dim
    k_end = q_end + config.kv_heads * config.head_dim
    fused_modules = {
        "qkv_proj": {"q_proj": slice(0, q_end), "k_proj": slice(q_end, k_end), "v_proj": slice(k_end, None)},
        "gate_up_proj": {
            "gate_proj": slice(0, config.intermediate_size),
            "up_proj": slice(config.intermediate_size, None),
        },
    }
    for name in list(tensors):
        for fused, parts in fused_modules.items():
            if f".{fused}." not in name:
                continue
            tensor = tensors.pop(name)
            is_shared = ".lora_A." in name  # the parts have the same inputs
            for part, rows in parts.items():
                take_rows = operator.itemgetter((rows, slice(None)))
                tensors[name.replace(fused, part)] = tensor if is_shared else tensor.then(take_rows)


def deinterleave_rope(tensor: LazyTensor, head_dim: int) -> LazyTensor:
    """Reorders the rows of a query or key projection.

    In Meta's and GGUF's Llama, RoPE pairs a head's neighbouring values. Heddle pairs its two halves, like transformers.
    """

    def reorder(weight: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(weight.shape[0]).view(-1, head_dim // 2, 2).mT.flatten()
        return weight[rows, :] if len(weight.shape) == 2 else weight[rows]

    return tensor.then(reorder)
