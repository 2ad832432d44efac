"""A model's config, as plain data that the engine sends to its workers."""

from typing import Literal

from msgspec import Struct

from heddle.core.plan import PAGE_SIZE

Activation = Literal["silu", "gelu_tanh", "gelu"]

# Kernels compute each activation as x * sigmoid(x * P(x**2)). These are P's coefficients, from the constant up.
# Those of the exact GELU are a fit, within 4e-6.
ACTIVATIONS: dict[Activation, tuple[float, ...]] = {
    "silu": (1.0, 0.0, 0.0, 0.0, 0.0),
    "gelu_tanh": (1.5957691216, 0.0713548163, 0.0, 0.0, 0.0),
    "gelu": (1.5956562726, 0.0729375790, -2.4972130e-4, -6.1162416e-5, 2.2381882e-6),
}


class RopeConfig(Struct, frozen=True):
    """The parameters of RoPE."""

    frequencies: list[float] = []  # radians per position, for each pair of a head's rotated values
    attention_factor: float = 1.0  # multiplies the cosines and sines


class MoEConfig(Struct, frozen=True):
    """The parameters of a mixture of experts (MoE)."""

    count: int
    top_k: int  # how many experts each token is routed to
    normalized: bool  # the top-k routing weights are scaled to add up to 1
    layers: list[int]  # the MoE layers; the others have a dense MLP


class PoolerConfig(Struct, frozen=True, kw_only=True):
    """How an embedding model makes one vector of a text, or a reranker one score of a pair."""

    pooling: Literal["mean", "cls", "max", "lasttoken", "score"]
    steps: list[str] = []  # after the pooling: the folder of a dense layer, or "" to normalize
    width: int = 1  # of the result
    sigmoid: bool = False  # a score goes through a sigmoid
    lower_case: bool = False
    prefix: str = ""  # goes before each text
    token_types: int = 1  # which tell a pair's two texts apart
    positions: tuple[int, int] = (0, 0)  # the first token's row of the position embeddings, and their number of rows


class ModelConfig(Struct, frozen=True, kw_only=True):
    family: str = "llama"  # transformers' model_type
    layers: int
    hidden: int
    intermediate_size: int  # of the dense MLP
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int  # rows of the LM head; the tokenizer may have fewer tokens
    context: int
    norm_eps: float = 1e-5
    tied: bool = False  # the LM head is the embedding table
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    rope: RopeConfig = RopeConfig()
    sliding_rope: RopeConfig | None = None  # the RoPE of the sliding-window layers, if they have their own
    sliding_windows: dict[int, int] = {}  # of each layer that has one, in positions
    attention_scale: float | None = None  # by default 1 / sqrt(head_dim)
    qk_norm: bool = False  # each query head and key head goes through an RMS norm
    post_norms: bool = False  # the outputs of the attention and the MLP go through an RMS norm too
    norm_weight_offset: float = 0.0  # added to each RMS norm's weights
    embedding_scale: float = 1.0
    experts: MoEConfig | None = None
    moe_intermediate_size: int = 0  # of each expert
    pooler: PoolerConfig | None = None  # set for encoders only
    transformers_parameters: int = 0  # the parameter count, set only for models on the transformers back end

    @property
    def cached_layers(self) -> int:
        """Layers of the KV cache. An encoder is done with a layer's keys and values when the next layer begins."""
        return 1 if self.pooler else self.layers

    @property
    def page_values(self) -> int:
        """The numbers in one page of the KV cache, over all layers."""
        return self.cached_layers * 2 * PAGE_SIZE * self.kv_heads * self.head_dim

    @property
    def scale(self) -> float:
        """Multiplies the attention scores before the softmax."""
        return self.attention_scale or self.head_dim**-0.5

    @property
    def parameters(self) -> int:
        return self.transformers_parameters or self.count_parameters(self.experts.count if self.experts else 0)

    def count_parameters(self, experts: int) -> int:
        """The weights in the matrices, counting `experts` experts in each MoE layer."""
        moe_layers = sum(layer < self.layers for layer in self.experts.layers) if self.experts else 0
        dense_layers = self.layers - moe_layers
        intermediate_size = dense_layers * self.intermediate_size + moe_layers * experts * self.moe_intermediate_size
        attention_rows = self.layers * 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp_rows = (2 if self.pooler else 3) * intermediate_size  # an encoder's MLP has no gate
        table_rows = (1 if self.tied else 2) * self.vocab_size
        return (attention_rows + mlp_rows + table_rows) * self.hidden
