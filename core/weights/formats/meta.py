"""Meta's own Llama folders: `params.json`, and a file for each rank of the original run."""

import functools
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.models.config import ModelConfig
from heddle.core.weights import names
from heddle.core.weights.files import Stored, Tensors, read_json
from heddle.core.weights.formats import containers

_NAMES = {
    r"^rope\.freqs$|\.inner_attention\.": None,
    r"^tok_embeddings": "embed_tokens",
    r"\.attention\.w(?=[qkvo]\.)(.)": r".self_attn.\1_proj",
    r"\.feed_forward\.w1": ".mlp.gate_proj",
    r"\.feed_forward\.w2": ".mlp.down_proj",
    r"\.feed_forward\.w3": ".mlp.up_proj",
    r"\.attention_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
    r"^": "model.",
    r"^model\.output": "lm_head",
}


class Params(Struct, frozen=True):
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


def config_of(files: list[Path], tokens: int) -> dict[str, Any]:
    """The context is not stored, so it follows from what tells the releases apart. Only Llama 1 came in float16."""
    folder, first = files[0].parent, _checked_type(files, tokens) == torch.float16
    params = read_json(folder / "params.json", Params)
    inner = int((params.ffn_dim_multiplier or 1) * (8 * params.dim // 3))
    context = {500_000: 8192, 1_000_000: 16384}.get(int(params.rope_theta), 2048 if first else 4096)
    rotary: dict[str, Any] = dict(rope_type="default", rope_theta=params.rope_theta)
    if params.use_scaled_rope:
        context, factor = 131072, 32.0 if params.dim in (2048, 3072) else 8.0
        rotary |= dict(rope_type="llama3", factor=factor, low_freq_factor=1.0, high_freq_factor=4.0)
        rotary |= dict(original_max_position_embeddings=8192)
    return dict(
        model_type="llama",
        hidden_size=params.dim,
        intermediate_size=inner + -inner % max(params.multiple_of, 1),
        num_hidden_layers=params.n_layers,
        num_attention_heads=params.n_heads,
        num_key_value_heads=params.n_kv_heads or params.n_heads,
        vocab_size=tokens if params.vocab_size < 0 else params.vocab_size,
        max_position_embeddings=context,
        rms_norm_eps=params.norm_eps,
        rope_parameters=rotary,
        tie_word_embeddings=params.use_scaled_rope and params.dim in (2048, 3072),
    )


def _checked_type(files: list[Path], tokens: int) -> torch.dtype:
    """A missing shard or a wrong tokenizer would otherwise show only as a misshapen tensor."""
    shards = [containers.open_tensors(file) for file in files]
    if not all("output.weight" in shard and "layers.0.attention.wq.weight" in shard for shard in shards):
        raise StartError(f"{files[0]} is not a Llama checkpoint of Meta's.")
    rows, width = shards[0]["layers.0.attention.wq.weight"].read().shape
    for number in range(width // rows):
        if not (file := files[0].with_name(f"consolidated.{number:02}.pth")).exists():
            raise StartError(f"{file} is missing: the model has {width // rows} shards.")
    if (vocabulary := sum(len(shard["output.weight"].read()) for shard in shards)) != tokens:
        raise StartError(
            f"{files[0]} has {vocabulary} tokens, but the tokenizer has {tokens}: name its own with --tokenizer."
        )
    return shards[0]["output.weight"].read().dtype


def open_tensors(files: list[Path], shape: ModelConfig) -> Tensors:
    shards = [names.renamed(containers.open_tensors(file), _NAMES) for file in files]

    def joined(name: str) -> torch.Tensor:
        parts = [shard[name].read() for shard in shards]
        if len(parts) == 1 or parts[0].dim() == 1:
            return parts[0]
        # Llama 1 and 2 cut the input table by columns, and Llama 3 by rows.
        by_columns = "o_proj" in name or "down_proj" in name or parts[0].shape[1] != shape.hidden
        return torch.cat(parts, int(by_columns))

    tensors = {name: Stored(files[0], functools.partial(joined, name)) for name in shards[0]}
    return {
        name: names.with_halves(stored, shape.head_dim) if "q_proj" in name or "k_proj" in name else stored
        for name, stored in tensors.items()
    }
