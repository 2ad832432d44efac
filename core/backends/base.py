"""The two interfaces of a back end: `Ops`, which a model is written in, and `Backend`, which a runner calls."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from msgspec import Struct

from heddle.core.models.config import Activation, ModelConfig, RopeConfig
from heddle.core.plan import PAGE_SIZE, Score, pages_for
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.weights.grouped import Weight

Sampled = list[tuple[int, Score | None]]  # a token for each row of logits, or -1 where none can be sampled
Draft = Literal["self", "model"]  # self-speculation shares the KV cache, and a draft model has its own
NewPages = list[tuple[int, int, list[int]]]  # a slot, an index into its block table, and the pages from there on

# Each back end has its own types for these, and a model only passes them on.
Rows = Any  # activations, [rows, width]
Matrix = Any
NormWeight = Any


class MatrixStacks(NamedTuple):
    """Two stacks of matrices: the experts of an MoE layer, or the A and B matrices of the LoRA adapters.

    A row picks an index, and goes through that matrix of `first` and then that of `second`.
    """

    first: Matrix
    second: Matrix


class Ops(Protocol):
    """The operations that a model is written in.

    A back end has its rank's `ModelConfig`, so epsilon, sliding windows, RoPE and the number of experts are not passed.
    """

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Matrix:
        """Load weights [outputs, inputs], concatenated along their outputs, or a stack of `count` such matrices.

        With an activation and two parts the matrix is gated: the first part's activated product multiplies the
        second's.
        """

    def norm_weight(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> NormWeight:
        """Load an RMS norm's weight or another vector, or with a bias a layer norm's."""

    def embed(self, table: Matrix, first: int, scale: float = 1.0, by_position: bool = False) -> Rows:
        """Look up the step's tokens, or `by_position` its `Batch.position_ids`, in an embedding table.

        The rank's shard of the table starts at the id `first`. An id outside the shard gets a row of zeros.
        """

    def norm(self, x: Rows, weight: NormWeight, add: Rows | None = None) -> Rows:
        """The norm of `x`, after `add` has been added to that residual stream in place."""

    def linear(self, x: Rows, matrix: Matrix, adapters: MatrixStacks | None = None) -> Rows:
        """Multiply by a matrix. Each row's LoRA adapter adds its delta before the activation."""

    def experts(self, x: Rows, scores: Rows, experts: MatrixStacks) -> Rows:
        """An MoE layer: the outputs of each row's top-k experts, weighted by the softmax of the router's scores."""

    def rotate_and_store(
        self, qkv: Rows, layer: int, qk_norm: NormWeight | None, key_offsets: NormWeight | None
    ) -> Rows:
        """Apply RoPE to the queries and keys, write the keys and values to the KV cache, and return the queries.

        With `qk_norm`, which is the query's weight and then the key's, each head goes through an RMS norm first.
        `key_offsets` are subtracted from the rotated keys, which the softmax does not notice.
        """

    def attend(self, queries: Rows, layer: int, only_logit_rows: bool = False) -> Rows:
        """Paged attention for every row, or only for the logit rows. It is causal, except in an encoder."""

    def all_reduce(self, x: Rows) -> Rows:
        """The sum of `x` over the tensor-parallel ranks."""

    def gather_shards(self, x: Rows, widths: list[int]) -> Rows:
        """Gather every rank's `x` on rank 0, side by side."""

    def logit_rows_of(self, x: Rows) -> Rows:
        """Only the logit rows: those that `Batch.logit_indices` names."""


class Capacity(Struct, frozen=True):
    """The limits that a back end is built for."""

    context: int  # positions in a sequence
    slots: int  # sequences in a step
    rows: int  # tokens in a step
    pages: int  # of the KV cache


class Span(NamedTuple):
    """Consecutive positions of one sequence."""

    slot: int
    start: int
    length: int


class Batch(Struct, array_like=True):
    """A ragged batch: the spans' tokens, end to end."""

    tokens: list[int] = []  # if the back end runs ahead, -n is the token sampled from the last batch's nth logit row
    spans: list[Span] = []
    logit_indices: list[int] = []  # the rows that need logits, as rising indices into `tokens`
    pages: NewPages = []
    adapters: list[int] = []  # each token's LoRA adapter, or -1 for none. The list may be empty.
    position_ids: list[int] = []  # for each token of an encoder: its position times the number of types, plus its type
    draft: bool = False  # whether the draft runs this batch, and the `logits` and `sample` that follow

    def add(self, slot: int, start: int, tokens: list[int], adapter: int) -> None:
        self.tokens += tokens
        self.adapters += [adapter] * len(tokens)
        self.spans.append(Span(slot, start, len(tokens)))


class Backend(Protocol):
    """What a runner calls, once the back end has its weights and its KV cache."""

    arithmetic: str  # describes the kernels and their precision, for the log
    step_tokens: int  # how many prefill tokens make an efficient step
    logit_rows: int  # logits are made this many rows at a time, so that scoring a long prompt needs little memory
    runs_ahead: bool  # its calls return while the device works, so the next step should be launched meanwhile

    @property
    def draft(self) -> Draft | None:
        """The kind of draft for speculative decoding that a batch can ask for, if any."""

    def forward(self, batch: Batch) -> None: ...

    def logits(self, first: int, count: int) -> torch.Tensor:
        """[count, vocabulary], for up to `logit_rows` of the last batch's logit rows. Complete only on rank 0.

        An encoder gives the hidden states themselves.
        """

    def sample(self, requests: list[SampleRequest]) -> Callable[[], Sampled]:
        """Start sampling from the last logits. Calling the result waits for the tokens."""

    def progress(self) -> int:
        """A count that grows while a step advances. Any thread may ask."""


class BuiltBackend(Backend, Protocol):
    """What the loader gets: a back end with its weights, which runs steps once it has been given its KV cache."""

    profiles_memory: bool  # it ran its largest step while it was built, so the KV cache is sized from what is left

    def allocate_cache(self, pages: int) -> None:
        """Allocate the KV cache, and record whatever holds its address. Each rank calls it once."""


def logit_slices(backend: Backend, rows: int) -> list[tuple[int, int]]:
    """The (first, count) of each of a step's calls of `logits`, which every rank has to make."""
    return [(first, min(backend.logit_rows, rows - first)) for first in range(0, rows, backend.logit_rows)]


class BlockTables:
    """Each slot's block table, which maps its positions to pages of the KV cache."""

    def __init__(self, capacity: Capacity) -> None:
        self.pages = np.zeros((capacity.slots, pages_for(capacity.context)), np.int64)

    def extend(self, batch: Batch) -> None:
        for slot, first, pages in batch.pages:
            self.pages[slot, first : first + len(pages)] = pages


class FloatNormWeight(NamedTuple):
    """The `NormWeight` of the back ends that keep it as float32 tensors."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def load(cls, weight: torch.Tensor, bias: torch.Tensor | None, device: torch.device) -> "FloatNormWeight":
        return cls(float_copy(weight, device), None if bias is None else float_copy(bias, device))


def float_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, torch.float32, copy=True)


def rope_tables(config: ModelConfig, context: int, device: torch.device) -> list[torch.Tensor]:
    """Each layer's RoPE table: float32 [position, cos and sin, pair]."""

    def table(rope: RopeConfig) -> torch.Tensor:
        angles = torch.outer(torch.arange(pages_for(context) * PAGE_SIZE).float(), torch.tensor(rope.frequencies))
        return (torch.stack([angles.cos(), angles.sin()], 1) * rope.attention_factor).to(device)

    full = table(config.rope)
    windowed = table(config.sliding_rope) if config.sliding_rope else full
    return [windowed if layer in config.sliding_windows else full for layer in range(config.layers)]
