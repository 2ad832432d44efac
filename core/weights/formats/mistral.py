"""Reads the `params.json` of Mistral's own folders, whose tensors are laid out as Meta's are."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.weights.files import read_json

_HARMLESS_FIELDS = "vision_encoder", "max_batch_size"
_DEFAULT_CONTEXT = 32768  # the folders of Mistral 7B and Mixtral 8x7B state none


class _Experts(Struct, frozen=True, forbid_unknown_fields=True):
    num_experts: int
    num_experts_per_tok: int


class _Yarn(Struct, frozen=True, forbid_unknown_fields=True):
    original_max_position_embeddings: int
    factor: float
    beta: float = 32.0
    alpha: float = 1.0
    apply_scale: bool = True


class _QueryScaling(Struct, frozen=True, forbid_unknown_fields=True):
    original_max_position_embeddings: int
    beta: float


class _Quantization(Struct, frozen=True):
    qformat_weight: Literal["fp8_e4m3"]


class Params(Struct, frozen=True):
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    hidden_dim: int
    vocab_size: int
    norm_eps: float
    rope_theta: float | None = None
    sliding_window: int | None = None
    max_position_embeddings: int | None = None
    max_seq_len: int | None = None
    tied_embeddings: bool = False
    moe: _Experts | None = None
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryScaling | None = None
    quantization: _Quantization | None = None


def is_mistrals(file: Path) -> bool:
    """Meta's `params.json` leaves the MLP's width to a formula."""
    return "hidden_dim" in read_json(file, dict[str, Any])


def read_params(file: Path) -> Params:
    for field, value in read_json(file, dict[str, Any]).items():
        if value and field not in (*Params.__struct_fields__, *_HARMLESS_FIELDS):
            raise StartError(f"{file} sets {field}, which is not served in Mistral's format.")
    params: Params = read_json(file, Params)
    return params


def config_of(file: Path) -> dict[str, Any]:
    """The fields of a `config.json` for the model."""
    params = read_params(file)
    fields = dict(
        model_type="mistral",
        hidden_size=params.dim,
        intermediate_size=params.hidden_dim,
        num_hidden_layers=params.n_layers,
        num_attention_heads=params.n_heads,
        num_key_value_heads=params.n_kv_heads,
        head_dim=params.head_dim,
        vocab_size=params.vocab_size,
        rms_norm_eps=params.norm_eps,
        sliding_window=params.sliding_window,
        max_position_embeddings=params.max_position_embeddings or params.max_seq_len or _DEFAULT_CONTEXT,
        tie_word_embeddings=params.tied_embeddings,
        rope_parameters=_rope_parameters(params),
        pad_token_id=None,
    )
    if experts := params.moe:
        fields |= dict(
            model_type="mixtral", num_local_experts=experts.num_experts, num_experts_per_tok=experts.num_experts_per_tok
        )
    scaling = params.llama_4_scaling
    if not scaling or not scaling.beta:
        return fields
    # transformers has one original context for both, and has this scaling only in a dense model.
    original = scaling.original_max_position_embeddings
    if params.moe or (params.yarn and params.yarn.original_max_position_embeddings != original):
        raise StartError(f"{file} sets llama_4_scaling with experts, or for another context than yarn: not served.")
    rope = _rope_parameters(params) | dict(llama_4_scaling_beta=scaling.beta, original_max_position_embeddings=original)
    return fields | dict(model_type="ministral3", rope_parameters=rope)


def _rope_parameters(params: Params) -> dict[str, Any]:
    theta = params.rope_theta or (1e4 if params.sliding_window else 1e6)  # the first Mistral 7B has the window
    yarn = params.yarn
    if not yarn:
        return dict(rope_type="default", rope_theta=theta)
    return dict(
        rope_type="yarn",
        rope_theta=theta,
        factor=yarn.factor,
        original_max_position_embeddings=yarn.original_max_position_embeddings,
        beta_fast=yarn.beta,
        beta_slow=yarn.alpha,
        attention_factor=None if yarn.apply_scale else 1.0,
    )
