"""Reads a GGUF file's tensors, under transformers' names."""

import functools
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize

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


def open_tensors(files: list[Path], config: object = None) -> Tensors:
    metadata = read_header(files[0]).metadata
    architecture = metadata["general.architecture"]
    rules = dict(_TENSOR_NAMES)
    rules["ffn_norm"] = "pre_feedforward_layernorm" if architecture == "gemma3" else "post_attention_layernorm"
    if architecture == "phi3":
        rules["up_proj"] = "gate_up_proj"
    tensors = names.renamed(raw_tensors(files), rules)
    for name, tensor in tensors.items():
        if architecture == "llama" and re.search(r"\.[qk]_proj", name):
            head_dim = metadata.get("llama.attention.key_length") or (
                metadata["llama.embedding_length"] // metadata["llama.attention.head_count"]
            )
            tensors[name] = names.deinterleave_rope(tensor, head_dim)
        elif architecture == "gemma3" and "norm" in name:  # GGUF stores a norm's weights with the offset added
            tensors[name] = tensor.then(lambda weight: weight.float() - 1)
    return tensors


def raw_tensors(files: list[Path]) -> Tensors:
    """The tensors under GGUF's names."""
    tensors = {}
    for file in files:
        for stored in read_header(file).tensors:
            for info in _split_experts(stored):
                read = functools.partial(_read, file, info)
                tensors[info.name] = LazyTensor(file, read, read_rows=read)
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


def _read(file: Path, info: TensorInfo, rows: torch.Tensor | None = None) -> Weight:
    data = torch.from_numpy(np.memmap(file, np.uint8, "c", info.start, info.size)).view(*info.shape[:-1], -1)
    if rows is not None:
        data = data[rows]
    if info.ggml_type in _FLOAT_TYPES:
        return data.view(_FLOAT_TYPES[info.ggml_type])
    if info.ggml_type in ggml.TYPES and len(info.shape) == 2:
        return ggml.unpack(data, info.ggml_type)
    return torch.from_numpy(dequantize(data.numpy(), info.ggml_type))
