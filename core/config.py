"""Reads `config.json` and `generation_config.json`."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from heddle.core.architecture import Architecture
from heddle.core.errors import StartError, one_line

T = TypeVar("T")

# "dynamic" changes nothing within the model's own context. "longrope" is absent: it rotates by a sequence's length.
ROTARY_KINDS = ("default", "linear", "dynamic", "yarn", "llama3")


class GenerationConfig(msgspec.Struct, frozen=True):
    """How the model's authors suggest sampling from it."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def end_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_architecture(folder: Path) -> Architecture:
    file = folder / "config.json"
    fields = _read(file, dict[str, Any])
    if (family := fields.get("model_type")) != "llama":
        raise StartError(f"{file} describes a model of type {family!r}, and Heddle serves only 'llama'.")
    if fields.get("quantization_config"):
        raise StartError(f"{file} describes quantized weights: serve the model's 16- or 32-bit checkpoint instead.")
    try:
        return _llama(LlamaConfig.from_dict(fields))
    except Exception as error:  # transformers' validators raise errors of many kinds
        raise StartError(f"{file} cannot be served: {one_line(error)}.") from None


def read_generation_config(folder: Path) -> GenerationConfig:
    """As in transformers, `config.json` stands in where the model has no `generation_config.json`."""
    file = folder / "generation_config.json"
    return _read(file if file.exists() else folder / "config.json", GenerationConfig)


def _read(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind, strict=False)
    except FileNotFoundError:
        raise StartError(f"{file.parent} has no {file.name}, so it is not a model's folder.") from None
    except (OSError, ValueError) as error:
        raise StartError(f"{file} cannot be read: {one_line(error)}.") from None


def _llama(config: LlamaConfig) -> Architecture:
    rotary, dim = config.rope_parameters, config.head_dim
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act!r}, and only 'silu' is supported")
    if rotary["rope_type"] not in ROTARY_KINDS:
        raise ValueError(f"rope_type is {rotary['rope_type']!r}, and only {', '.join(ROTARY_KINDS)} are supported")
    if config.num_hidden_layers < 1:
        raise ValueError("it has no layers")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if rotary["rope_type"] == "default":
        frequencies, gain = 1 / rotary["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rotary["rope_type"]](config)
    if 2 * len(frequencies) != dim:
        raise ValueError(f"it rotates {2 * len(frequencies)} of a head's {dim} values, and Llama rotates all")
    return Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        attention_bias=bool(config.attention_bias),
        mlp_bias=bool(config.mlp_bias),
        frequencies=frequencies.tolist(),
        rotary_gain=float(gain),
    )
