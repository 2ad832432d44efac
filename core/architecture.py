"""A model's shape, as plain data that crosses from the front to the engine."""

from msgspec import Struct


class Architecture(Struct, frozen=True, kw_only=True):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int  # rows of the output layer; the tokenizer may have fewer tokens
    context: int
    norm_eps: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    frequencies: list[float]  # radians per position, for each pair of a head's values
    rotary_gain: float

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.inner)
        return self.layers * layer + self.vocabulary * self.hidden * (1 if self.tied else 2)
