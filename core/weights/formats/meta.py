"""Reads Meta's own Llama folders: `params.json`, and a shard for each tensor-parallel rank of the original run.

Mistral's own folders have the same tensors, which are never sharded by rank, and other fields in `params.json`.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.weights import transforms
from heddle.core.weights.files import LazyTensor, Tensors, read_json
from heddle.core.weights.formats import containers, mistral, packed

_TENSOR_NAMES: transforms.RenameRules = {
    r"^rope\.freqs$|\.inner_attention\.": None,
    r"^(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\.": None,
    r"^tok_embeddings": "embed_tokens",
    r"\.attention\.w(?=[qkvo]\.)(.)": r".self_attn.\1_proj",
    r"\.feed_forward\.w1": ".mlp.gate_proj",
    r"\.feed_forward\.w2": ".mlp.down_proj",
    r"\.feed_forward\.w3": ".mlp.up_proj",
    r"\.feed_forward\.(experts|gate)\.": r".block_sparse_moe.\1.",
    r"\.attention_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
    r"^": "model.",
    r"^model\.output": "lm_head",
}


class Params(Struct, frozen=True):
    """The fields of `params.json`."""

    dim: int
    n_layers: int
    n_heads: int
    norm_eps: float = 1e-5
    n_kv_heads: int | None = None
    vocab_size: int = -1
    multiple_of: int = 256
    ffn_dim_multiplier: float | None = None
    rope_theta: float = 10000.0
    use_scaled_rope: bool = False


def is_native(file: Path) -> bool:
    """Whether a file of weights, which need not have been downloaded, is in Meta's or Mistral's own format."""
    is_consolidated = re.fullmatch(r"consolidated(-\d+-of-\d+)?\.safetensors(\.index\.json)?", file.name)
    return file.suffix == ".pth" or bool(is_consolidated and file.with_name("params.json").exists())


def config_of(files: list[Path], tokenizer_size: int) -> dict[str, Any]:
    """The fields of a `config.json` for the model. What Meta does not store follows from the release of Llama."""
    params_file = files[0].parent / "params.json"
    if mistral.is_mistrals(params_file):
        return mistral.config_of(params_file)
    shards = [containers.open_tensors(file) for file in files]
    _check_shards(files[0], shards, tokenizer_size)
    params = _read_params(params_file)
    is_llama_1 = shards[0]["output.weight"].read().dtype == torch.float16  # the later ones came in bfloat16
    is_llama_3_2 = params.use_scaled_rope and params.dim in (2048, 3072)
    return dict(
        model_type="llama",
        hidden_size=params.dim,
        intermediate_size=_intermediate_size(params),
        num_hidden_layers=params.n_layers,
        num_attention_heads=params.n_heads,
        num_key_value_heads=params.n_kv_heads or params.n_heads,
        vocab_size=tokenizer_size if params.vocab_size < 0 else params.vocab_size,
        max_position_embeddings=_context_length(params, is_llama_1),
        rms_norm_eps=params.norm_eps,
        rope_parameters=_rope_parameters(params, is_llama_3_2),
        tie_word_embeddings=is_llama_3_2,
    )


def _read_params(file: Path) -> Params:
    for field, value in read_json(file, dict[str, Any]).items():
        if value and field not in (*Params.__struct_fields__, "max_seq_len", "max_batch_size"):
            raise StartError(f"{file} sets {field}, which is not served in Meta's format: serve safetensors instead.")
    return read_json(file, Params)


def _intermediate_size(params: Params) -> int:
    size = int((params.ffn_dim_multiplier or 1) * (8 * params.dim // 3))
    padding = -size % max(params.multiple_of, 1)
    return size + padding


def _context_length(params: Params, is_llama_1: bool) -> int:
    if params.use_scaled_rope:  # Llama 3.1 and later
        return 131072
    by_rope_theta = {500_000: 8192, 1_000_000: 16384}  # Llama 3, and Code Llama
    return by_rope_theta.get(int(params.rope_theta), 2048 if is_llama_1 else 4096)


def _rope_parameters(params: Params, is_llama_3_2: bool) -> dict[str, Any]:
    if not params.use_scaled_rope:
        return dict(rope_type="default", rope_theta=params.rope_theta)
    return dict(
        rope_type="llama3",
        rope_theta=params.rope_theta,
        factor=32.0 if is_llama_3_2 else 8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    )


def _check_shards(first_file: Path, shards: list[Tensors], tokenizer_size: int) -> None:
    """A missing shard or a wrong tokenizer would otherwise show only as a misshapen tensor."""
    if not all("output.weight" in shard and "layers.0.attention.wq.weight" in shard for shard in shards):
        raise StartError(f"{first_file} is not a Llama checkpoint of Meta's.")
    rows, columns = shards[0]["layers.0.attention.wq.weight"].read().shape
    shard_count = columns // rows  # the whole matrix is square
    for number in range(shard_count):
        file = first_file.with_name(f"consolidated.{number:02}.pth")
        if not file.exists():
            raise StartError(f"{file} is missing: the model has {shard_count} shards.")
    vocab_size = sum(len(shard["output.weight"].read()) for shard in shards)
    if vocab_size != tokenizer_size:
        raise StartError(
            f"{first_file} has {vocab_size} tokens, but the tokenizer has {tokenizer_size}: "
            "name its own with --tokenizer."
        )


def open_tensors(files: list[Path], config: object = None) -> Tensors:
    params_file = files[0].parent / "params.json"
    parts = [transforms.renamed(containers.open_tensors(file), _TENSOR_NAMES) for file in files]
    if mistral.is_mistrals(params_file):
        head_dim = mistral.read_params(params_file).head_dim
        tensors = {name: tensor for part in parts for name, tensor in part.items()}
        packed.merge_quantized_modules(tensors, {})
    else:
        params = _read_params(params_file)
        head_dim = params.dim // params.n_heads
        readers = {name: functools.partial(_merge_shards, parts, name, params.dim) for name in parts[0]}
        tensors = {name: LazyTensor(files[0], read, read_rows=read) for name, read in readers.items()}
    for name, tensor in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            tensors[name] = transforms.deinterleave_rope(tensor, head_dim)
    return tensors


def _merge_shards(shards: list[Tensors], name: str, hidden_size: int, rows: torch.Tensor | None = None) -> torch.Tensor:
    parts = [shard[name].read() for shard in shards]
    if len(parts) == 1 or parts[0].dim() == 1:
        return parts[0] if rows is None else parts[0][rows]
    # Llama 1 and 2 split the embedding table by columns, and Llama 3 by rows.
    if "o_proj" in name or "down_proj" in name or parts[0].shape[1] != hidden_size:
        return torch.cat(parts if rows is None else [part[rows] for part in parts], 1)
    if rows is None:
        return torch.cat(parts)
    places = (divmod(row, len(parts[0])) for row in rows.tolist())
    return torch.stack([parts[shard][row] for shard, row in places])
