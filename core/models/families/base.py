"""What a family states about itself.

Workers import the families to read checkpoints, so no file here imports transformers, which takes seconds.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from heddle.core.models.config import Activation

HFConfig = Any  # transformers' config object
Fields = dict[str, Any]  # keyword arguments of ModelConfig

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class Unsupported(ValueError):
    """The config asks for something that Heddle's kernels lack. The transformers back end may run it."""


class DecoderFamily(Struct, frozen=True, kw_only=True):
    # The fields that the family adds to, or changes in, those that `hf_config.py` reads for every decoder.
    config_fields: Callable[[HFConfig], Fields] = lambda hf_config: {}
    partial_rope: bool = False  # RoPE may rotate only the first part of each head
    gguf_architecture: str | None = None  # the family's name in GGUF files


class EncoderFamily(Struct, frozen=True, kw_only=True):
    config_fields: Callable[[HFConfig], Fields]  # the MLP's width and activation, and the norms' epsilon
    first_position: Callable[[HFConfig], int] = lambda hf_config: 0  # the first token's row of position embeddings
    tensor_names: dict[str, str | None] = {}  # patterns and replacements that give its tensors BERT's names


def activation_named(name: str) -> Activation:
    """The activation that transformers calls `name`."""
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name!r}")
    return _ACTIVATIONS[name]
