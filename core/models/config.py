"""A model's shape, as plain data that crosses from the front to the engine."""

from typing import Literal

from msgspec import Struct

from heddle.core.plan import PAGE_SIZE

Activation = Literal["silu", "gelu_tanh", "gelu"]

# Each is x * sigmoid(x * P(x**2)), and these are P's coefficients from the constant up. The last is a fit, within 4e-6.
ACTIVATIONS: dict[Activation, tuple[float, ...]] = {
    "silu": (1.0, 0.0, 0.0, 0.0, 0.0),
    "gelu_tanh": (1.5957691216, 0.0713548163, 0.0, 0.0, 0.0),
    "gelu": (1.5956562726, 0.0729375790, -2.4972130e-4, -6.1162416e-5, 2.2381882e-6),
}


class Rotary(Struct, frozen=True):
    frequencies: list[float] = []  # radians per position, for each pair of a head's first values
    gain: float = 1.0


class Experts(Struct, frozen=True):
    count: int
    chosen: int  # for each token
    normalized: bool  # the chosen ones' shares add up to 1
    layers: list[int]


class PoolerConfig(Struct, frozen=True, kw_only=True):
    """How a model that generates nothing makes one vector of a text, or one score of a pair."""

    pooling: Literal["mean", "cls", "max", "lasttoken", "score"]
    steps: list[str] = []  # after the pooling: the folder of a dense layer, or "" to normalize
    width: int = 1
    sigmoid: bool = False  # of a score
    lower_case: bool = False
    prefix: str = ""  # for each text
    types: int = 1  # of tokens, which tell a pair's two texts apart
    positions: tuple[int, int] = (0, 0)  # the first that is used, and how many the table has


class ModelConfig(Struct, frozen=True, kw_only=True):
    family: str = "llama"
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int  # rows of the output layer; the tokenizer may have fewer tokens
    context: int
    norm_eps: float = 1e-5
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    rotary: Rotary = Rotary()
    window_rotary: Rotary | None = None  # if the layers with a window have their own
    windows: dict[int, int] = {}  # how many positions a token sees, in the layers that limit that
    attention_scale: float | None = None  # by default 1 / sqrt(head_dim)
    head_norms: bool = False  # of each query and key
    post_norms: bool = False  # of each block's output
    gain_offset: float = 0.0  # added to each norm's weights
    embedding_scale: float = 1.0
    experts: Experts | None = None
    expert_inner: int = 0
    pooler: PoolerConfig | None = None
    transformers_parameters: int = 0  # of a model that only transformers can run

    @property
    def cached_layers(self) -> int:
        """An encoder is done with a layer's keys when the next layer begins."""
        return 1 if self.pooler else self.layers

    @property
    def page_values(self) -> int:
        return self.cached_layers * 2 * PAGE_SIZE * self.kv_heads * self.head_dim

    @property
    def scale(self) -> float:
        return self.attention_scale or self.head_dim**-0.5

    @property
    def parameters(self) -> int:
        return self.transformers_parameters or self.count_parameters(self.experts.count if self.experts else 0)

    def count_parameters(self, experts: int) -> int:
        sparse = sum(layer < self.layers for layer in self.experts.layers) if self.experts else 0
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        inner = (self.layers - sparse) * self.inner + sparse * experts * self.expert_inner
        rows = self.layers * attention + (2 if self.pooler else 3) * inner + self.vocab_size * (2 - self.tied)
        return rows * self.hidden
