"""Reads a GGUF file's config and tensors, under transformers' names."""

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
from heddle.core.models.families import DECODERS
from heddle.core.weights import names
from heddle.core.weights.files import LazyTensor, Tensors
from heddle.core.weights.formats import ggml
from heddle.core.weights.formats.gguf_header import TensorInfo, read_header
from heddle.core.weights.grouped import Weight

_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_MODEL_TYPES = {family.gguf_architecture: name for name, family in DECODERS.items() if family.gguf_architecture}
_CONFIG_FIELDS = {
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
_TENSOR_NAMES: names.RenameRules = {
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
    """The fields of a `config.json` for the model. A KeyError names what the file lacks."""
    tensors = _raw_tensors(files)
    metadata = read_header(files[0]).metadata
    architecture = metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise StartError(
            f"{files[0]} has the architecture {architecture!r}, "
            f"and from GGUF only {', '.join(_MODEL_TYPES)} are served."
        )
    metadata = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    _check_features(files[0], architecture, metadata)

    fields = {field: metadata[key] for key, field in _CONFIG_FIELDS.items() if metadata.get(key)}
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields |= _rope_fields(metadata, fields, tensors)
    if architecture == "gemma3":
        fields |= _gemma3_fields(metadata, fields)
    end_tokens = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return fields | dict(
        model_type=_MODEL_TYPES[architecture],
        vocab_size=tensors["token_embd.weight"].read().shape[0],
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_output.bias" in tensors,
        norm_topk_prob=True,
        eos_token_id=[token for token in end_tokens if token is not None],
        bos_token_id=None,
        pad_token_id=None,
    )


def _check_features(file: Path, architecture: str, metadata: dict[str, Any]) -> None:
    if metadata.get("expert_count") and architecture != "qwen3moe":
        raise StartError(f"{file} is a {architecture} with experts, and from GGUF only qwen3moe is served with them.")
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "pooling_type"):
        if metadata.get(key):
            raise StartError(f"{file} sets {key}, which is not served from GGUF: serve its source model.")


def _rope_fields(metadata: dict[str, Any], fields: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    head_dim = fields["head_dim"]
    context = fields["max_position_embeddings"]
    original_context = metadata.get("rope.scaling.original_context_length", context)
    rope = dict(
        rope_type=metadata.get("rope.scaling.type", "none").replace("none", "default"),
        rope_theta=metadata.get("rope.freq_base", 1e4),
        partial_rotary_factor=metadata.get("rope.dimension_count", head_dim) / head_dim,
    )
    if rope["rope_type"] != "default":
        rope |= dict(factor=metadata.get("rope.scaling.factor", 1.0))
    elif "rope.scale_linear" in metadata:
        rope |= dict(rope_type="linear", factor=metadata["rope.scale_linear"])
    if rope["rope_type"] == "yarn":
        rope |= dict(original_max_position_embeddings=original_context)

    # Llama 3's and Phi-3's scalings are stored as a factor for each frequency, which is what LongRoPE takes.
    factors = {name: tensor.read().tolist() for name, tensor in tensors.items() if name.startswith("rope_")}
    if not factors:
        return dict(rope_parameters=rope)
    llama3_factors = factors.get("rope_freqs.weight")  # they hold at any length
    rope |= dict(
        rope_type="longrope",
        short_factor=llama3_factors or factors["rope_factors_short.weight"],
        long_factor=llama3_factors or factors["rope_factors_long.weight"],
        attention_factor=metadata.get("rope.scaling.attn_factor", 1.0),
        original_max_position_embeddings=original_context,
        factor=context / original_context,
    )
    return dict(rope_parameters=rope, original_max_position_embeddings=original_context)


def _gemma3_fields(metadata: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    # The file lacks the attention scale. Like llama.cpp, this tells the one size that differs by its layers.
    is_largest = fields["num_hidden_layers"] == 62
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_largest else fields["head_dim"]
    sliding_rope = dict(rope_type="default", rope_theta=metadata.get("rope.freq_base_swa", 1e4))
    return dict(
        query_pre_attn_scalar=scalar,
        rope_parameters=dict(full_attention=fields["rope_parameters"], sliding_attention=sliding_rope),
    )


def survey(files: list[Path]) -> tuple[float, list[str]]:
    """The mean bits of a weight once loaded, and the types that are dequantized at load since no kernel takes them."""
    counts = Counter[GGMLQuantizationType]()
    for file in files:
        for info in read_header(file).tensors:
            counts[info.ggml_type] += math.prod(info.shape)
    total_bits = sum(count * _loaded_bits(ggml_type) for ggml_type, count in counts.items())
    dequantized = counts.keys() - _FLOAT_TYPES.keys() - ggml.TYPES.keys()
    return total_bits / counts.total(), sorted(ggml_type.name for ggml_type in dequantized)


def _loaded_bits(ggml_type: GGMLQuantizationType) -> int:
    """Codes are held in 4 or 8 bits, and the groups' scales and offsets add to that."""
    if ggml_type not in ggml.TYPES:
        return 16
    return 5 if ggml.TYPES[ggml_type].bits <= 4 else 10


def open_tensors(files: list[Path], config: ModelConfig) -> Tensors:
    rules = dict(_TENSOR_NAMES)
    rules["ffn_norm"] = "pre_feedforward_layernorm" if config.post_norms else "post_attention_layernorm"
    if config.family == "phi3":
        rules["up_proj"] = "gate_up_proj"
    tensors = names.renamed(_raw_tensors(files), rules)
    for name, tensor in tensors.items():
        if config.family == "llama" and re.search(r"\.[qk]_proj", name):
            tensors[name] = names.deinterleave_rope(tensor, config.head_dim)
        elif config.norm_weight_offset and "norm" in name:  # GGUF stores a norm's weights with the offset added
            tensors[name] = tensor.then(lambda weight: weight.float() - config.norm_weight_offset)
    return tensors


def _raw_tensors(files: list[Path]) -> Tensors:
    """The tensors under GGUF's names."""
    tensors = {}
    for file in files:
        for stored in read_header(file).tensors:
            for info in _split_experts(stored):
                tensors[info.name] = LazyTensor(file, functools.partial(_read, file, info))
    return tensors


def _split_experts(info: TensorInfo) -> list[TensorInfo]:
    """GGUF stacks a layer's experts in one tensor, and the model loads a matrix for each."""
    if len(info.shape) <= 2:
        return [info]
    count = math.prod(info.shape[:-2])
    return [
        info._replace(
            name=info.name.replace(".weight", f".{index}.weight"),
            shape=info.shape[-2:],
            start=info.start + index * info.size // count,
            size=info.size // count,
        )
        for index in range(count)
    ]


def _read(file: Path, info: TensorInfo) -> Weight:
    data = torch.from_numpy(np.memmap(file, np.uint8, "c", info.start, info.size)).view(*info.shape[:-1], -1)
    if info.ggml_type in _FLOAT_TYPES:
        return data.view(_FLOAT_TYPES[info.ggml_type])
    if info.ggml_type in ggml.TYPES and len(info.shape) == 2:
        return ggml.unpack(data, info.ggml_type)
    return torch.from_numpy(dequantize(data.numpy(), info.ggml_type))
