"""Brings the tensors of each family to the names that our two models use."""

import operator
import re

import torch

from heddle.core.models.config import ModelConfig
from heddle.core.weights.files import Stored, Tensors

# None drops a tensor: rotary frequencies, which follow from the config; what sees images; heads for pretraining.
_DECODER = {
    r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.": None,
    r"^language_model\.": "",
    r"^model\.language_model\.": "model.",
}
_ENCODER = {
    r"\.position_ids$|^(cls|lm_head|vocab_\w+)\.": None,
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}


def renamed(tensors: Tensors, rules: dict[str, str | None]) -> Tensors:
    for pattern, new in rules.items():
        found = re.compile(pattern)
        tensors = {
            found.sub(new or "", name): each
            for name, each in tensors.items()
            if new is not None or not found.search(name)
        }
    return tensors


def standardized(tensors: Tensors, shape: ModelConfig) -> Tensors:
    """For a checkpoint or an adapter. Phi-3 joins matrices that others keep apart."""
    tensors, keys = renamed(tensors, _ENCODER if shape.pooler else _DECODER), shape.kv_heads * shape.head_dim
    joined = {
        "qkv_proj": {"q_proj": shape.heads * shape.head_dim, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": shape.inner, "up_proj": shape.inner},
    }
    for name in list(tensors):
        for whole, parts in joined.items():
            if f".{whole}." in name:
                stored, first = tensors.pop(name), 0
                for number, (part, rows) in enumerate(parts.items(), 1):
                    cut = operator.itemgetter(
                        (slice(first, None if number == len(parts) else first + rows), slice(None))
                    )
                    tensors[name.replace(whole, part)], first = (
                        stored if ".lora_A." in name else stored.then(cut),
                        first + rows,
                    )
    return tensors


def with_halves(stored: Stored, head_dim: int) -> Stored:
    """Meta and GGUF rotate a head's neighbouring rows, and we rotate its halves."""

    def reorder(weight: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(weight.shape[0]).view(-1, head_dim // 2, 2).mT.flatten()
        return weight[rows, :] if len(weight.shape) == 2 else weight[rows]

    return stored.then(reorder)
