"""A GGUF file's config and tensors."""

import functools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize

from heddle.core.errors import StartError
from heddle.core.models.config import ModelConfig
from heddle.core.weights import names
from heddle.core.weights.files import Stored, Tensors
from heddle.core.weights.formats import ggml
from heddle.core.weights.formats.gguf_header import Entry, Header
from heddle.core.weights.grouped import Weight

_FLOATS = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
_FAMILIES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_NAMES = {
    r"^rope_(freqs|factors)": None,
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output": "lm_head",
    r"^blk": "model.layers",
    r"attn_norm": "input_layernorm",
    r"attn_([qk])_norm": r"self_attn.\1_norm",
    r"attn_(q|k|v|qkv)\.": r"self_attn.\1_proj.",
    r"attn_output": "self_attn.o_proj",
    r"ffn_gate_inp": "mlp.gate",
    r"ffn_(gate|up|down)\.": r"mlp.\1_proj.",
    r"ffn_(gate|up|down)_exps\.(\d+)": r"mlp.experts.\2.\1_proj",
    r"post_attention_norm": "post_attention_layernorm",
    r"post_ffw_norm": "post_feedforward_layernorm",
}


def config_of(files: list[Path]) -> dict[str, Any]:
    tensors, facts = _stored(files), Header(files[0]).facts
    if (kind := facts.get("general.architecture")) not in _FAMILIES:
        raise StartError(
            f"{files[0]} has the architecture {kind!r}, and from GGUF only {', '.join(_FAMILIES)} are served."
        )
    own = {key.removeprefix(f"{kind}."): value for key, value in facts.items()}
    config = {field: own[key] for key, field in _FIELDS.items() if own.get(key)}
    if config.get("num_experts") and kind != "qwen3moe":
        raise StartError(f"{files[0]} is a {kind} with experts, and from GGUF only qwen3moe is served with them.")
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "pooling_type"):
        if own.get(key):
            raise StartError(f"{files[0]} sets {key}, which is not served from GGUF: serve its source model.")
    dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    rotary = dict(rope_type=own.get("rope.scaling.type", "none").replace("none", "default"))
    rotary |= dict(
        rope_theta=own.get("rope.freq_base", 1e4), partial_rotary_factor=own.get("rope.dimension_count", dim) / dim
    )
    trained = own.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    if rotary["rope_type"] != "default":
        rotary |= dict(factor=own.get("rope.scaling.factor", 1.0))
    elif "rope.scale_linear" in own:
        rotary |= dict(rope_type="linear", factor=own["rope.scale_linear"])
    if rotary["rope_type"] == "yarn":
        rotary |= dict(original_max_position_embeddings=trained)
    if factors := {name: each.read().tolist() for name, each in tensors.items() if name.startswith("rope_")}:
        both = factors.get("rope_freqs.weight")  # Llama 3's, which hold at any length
        rotary |= {f"{reach}_factor": both or factors[f"rope_factors_{reach}.weight"] for reach in ("short", "long")}
        rotary |= dict(rope_type="longrope", attention_factor=own.get("rope.scaling.attn_factor", 1.0))
        rotary |= dict(original_max_position_embeddings=trained, factor=config["max_position_embeddings"] / trained)
        config["original_max_position_embeddings"] = trained
    if kind == "gemma3":
        largest = config["num_hidden_layers"] == 62  # as llama.cpp tells, since the file does not
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"] if largest else dim
        local = dict(rope_type="default", rope_theta=own.get("rope.freq_base_swa", 1e4))
        rotary = dict(full_attention=rotary, sliding_attention=local)
    ends = (facts.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return config | dict(
        model_type=_FAMILIES[kind],
        vocab_size=tensors["token_embd.weight"].read().shape[0],
        rope_parameters=rotary,
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_output.bias" in tensors,
        norm_topk_prob=True,
        eos_token_id=[token for token in ends if token is not None],
        bos_token_id=None,
        pad_token_id=None,
    )


def survey(files: list[Path]) -> tuple[float, list[str]]:
    """The bits that a weight takes once loaded, and the types that are widened since they fit neither layout."""
    counts = Counter[int]()
    for info in (info for file in files for info in Header(file).entries):
        counts[info.kind] += math.prod(info.shape)
    bits = sum(
        count * (16 if kind not in ggml.TYPES else 5 if ggml.TYPES[kind][1] <= 4 else 10)
        for kind, count in counts.items()
    )
    return bits / counts.total(), sorted(
        GGMLQuantizationType(kind).name for kind in counts.keys() - _FLOATS.keys() - ggml.TYPES.keys()
    )


def open_tensors(files: list[Path], shape: ModelConfig) -> Tensors:
    rules = _NAMES | {"ffn_norm": "pre_feedforward_layernorm" if shape.post_norms else "post_attention_layernorm"}
    tensors = names.renamed(_stored(files), rules | ({"up_proj": "gate_up_proj"} if shape.family == "phi3" else {}))
    for name, stored in tensors.items():
        if shape.family == "llama" and re.search(r"\.[qk]_proj", name):
            tensors[name] = names.with_halves(stored, shape.head_dim)
        elif shape.gain_offset and "norm" in name:  # the file has it added
            tensors[name] = stored.then(lambda gain: gain.float() - shape.gain_offset)
    return tensors


def _stored(files: list[Path]) -> Tensors:
    """Each matrix of a stack is a tensor of its own."""
    tensors = {}
    for file in files:
        for entry in Header(file).entries:
            count = math.prod(entry.shape[:-2])
            for index in range(count):
                name = entry.name.replace(".weight", f".{index}.weight") if len(entry.shape) > 2 else entry.name
                own = Entry(
                    name, entry.shape[-2:], entry.kind, entry.start + index * entry.size // count, entry.size // count
                )
                tensors[name] = Stored(file, functools.partial(_read, file, own))
    return tensors


def _read(file: Path, entry: Entry) -> Weight:
    octets = torch.from_numpy(np.memmap(file, np.uint8, "c", entry.start, entry.size)).view(*entry.shape[:-1], -1)
    if entry.kind in _FLOATS:
        return octets.view(_FLOATS[entry.kind])
    if entry.kind in ggml.TYPES and len(entry.shape) == 2:
        return ggml.unpack(octets, entry.kind)
    return torch.from_numpy(dequantize(octets.numpy(), entry.kind))
