"""The two faces of a back end: the operations that a model is written in, and the calls that a runner makes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from msgspec import Struct

from heddle.core.models.config import Activation, ModelConfig, Rotary
from heddle.core.plan import PAGE_SIZE, Score, pages_for
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.weights.grouped import Weight

Sampled = list[tuple[int, Score | None]]  # a token for each row of logits, or -1 where none can be drawn
Draft = Literal["itself", "model"]  # the first reads the model's cache, and the second has its own
NewPages = list[tuple[int, int, list[int]]]  # a slot, a place in its table of pages, and the pages from there on

# Each back end has its own types for these, and a model only passes them on.
Rows = Any  # activations, [rows, width]
Matrix = Any
NormWeight = Any


class MatrixStacks(NamedTuple):
    """Two stacks of matrices. A row that picks a place in them goes through the first's matrix, then the second's."""

    first: Matrix
    second: Matrix


class Ops(Protocol):
    """Each back end has the rank's shape, and so knows its epsilon, windows, rotations and number of experts."""

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Matrix:
        """Take in weights [outputs, inputs], joined along their outputs. Or a stack of `count` such matrices.

        With an activation and two parts it is gated: the first part's activated product multiplies the second's.
        """

    def gain(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> NormWeight:
        """Take in an RMS norm's weights, or with a bias a layer norm's."""

    def embed(self, table: Matrix, first: int, scale: float = 1.0, by_place: bool = False) -> Rows:
        """A row for each of the step's tokens or places: from the table, which starts at `first`, or else zeros."""

    def norm(self, x: Rows, gain: NormWeight, add: Rows | None = None) -> Rows:
        """The norm of `x`, after `add` has been added to it in place."""

    def linear(self, x: Rows, matrix: Matrix, adapters: MatrixStacks | None = None) -> Rows:
        """Each row's adapter adds its change before the activation."""

    def experts(self, x: Rows, scores: Rows, experts: MatrixStacks) -> Rows:
        """The results of each row's likeliest experts, weighted by the softmax of the scores."""

    def rotate_and_store(self, qkv: Rows, layer: int, gains: NormWeight | None = None) -> Rows:
        """Rotate the queries and keys, put the keys and values into the cache, and return the queries.

        With `gains`, a query's and then a key's, each head goes through an RMS norm first.
        """

    def attend(self, queries: Rows, layer: int, only_logit_rows: bool = False) -> Rows:
        """Attention over each sequence's pages, for every row or only the wanted ones. Causal, but for an encoder."""

    def all_reduce(self, x: Rows) -> Rows:
        """The sum of every rank's `x`."""

    def join(self, x: Rows, widths: list[int]) -> Rows:
        """On rank 0, every rank's `x` side by side."""

    def logit_rows_of(self, x: Rows) -> Rows:
        """Only the rows whose logits the step wants."""


class Capacity(Struct, frozen=True):
    context: int
    slots: int  # sequences in a step
    rows: int  # tokens in a step
    pages: int


class Span(NamedTuple):
    """Neighbouring positions of one sequence."""

    slot: int
    start: int
    length: int


class Batch(Struct, array_like=True):
    """A ragged batch: the spans' tokens, end to end."""

    tokens: list[int] = []  # -n is the token drawn from the last batch's nth wanted row, if the back end runs ahead
    spans: list[Span] = []
    logit_indices: list[int] = []  # rising indices into `tokens`
    pages: NewPages = []
    adapters: list[int] = []  # for each token, -1 for none. It may be empty.
    places: list[int] = []  # for each token of an encoder: its position times the number of types, plus its type
    draft: bool = False  # it is for the back end's draft, as are the logits and draws that follow

    def add(self, slot: int, start: int, tokens: list[int], adapter: int) -> None:
        self.tokens += tokens
        self.adapters += [adapter] * len(tokens)
        self.spans.append(Span(slot, start, len(tokens)))


class Backend(Protocol):
    """A back end is built with its weights, is given its KV cache by `allocate_cache`, and then runs steps."""

    arithmetic: str  # for the log
    step_tokens: int  # of prompts, that make an efficient step
    logit_rows: int  # logits are made this many rows at a time, so that scoring a long prompt needs little memory
    runs_ahead: bool  # its calls return while the device works, so the next step should be launched meanwhile
    profiles_memory: bool  # it runs its largest step while it is built, so the KV cache is sized from what is left

    @property
    def draft(self) -> Draft | None:
        """That a batch can ask for."""

    def allocate_cache(self, pages: int) -> None:
        """Allocate the KV cache, and record whatever holds its address. Each rank calls it once, before any step."""

    def forward(self, batch: Batch) -> None: ...

    def logits(self, first: int, count: int) -> torch.Tensor:
        """[count, vocabulary], for up to `logit_rows` of the last batch's wanted rows. Whole only on rank 0.

        An encoder gives the rows themselves.
        """

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        """Begin to draw from the last logits. The result waits for the tokens."""

    def progress(self) -> int:
        """A count that grows while a step advances. Any thread may ask."""


def logit_slices(backend: Backend, wanted: int) -> list[tuple[int, int]]:
    """The arguments of a step's calls of `logits`, which every rank has to make."""
    return [(first, min(backend.logit_rows, wanted - first)) for first in range(0, wanted, backend.logit_rows)]


class BlockTables:
    def __init__(self, capacity: Capacity) -> None:
        self.pages = np.zeros((capacity.slots, pages_for(capacity.context)), np.int64)

    def extend(self, batch: Batch) -> None:
        for slot, first, pages in batch.pages:
            self.pages[slot, first : first + len(pages)] = pages


def rotary_tables(shape: ModelConfig, context: int, device: torch.device) -> list[torch.Tensor]:
    """For each layer, float32 [position, cos and sin, pair]."""

    def table(rotary: Rotary) -> torch.Tensor:
        angles = torch.outer(torch.arange(pages_for(context) * PAGE_SIZE).float(), torch.tensor(rotary.frequencies))
        return (torch.stack([angles.cos(), angles.sin()], 1) * rotary.gain).to(device)

    usual = table(shape.rotary)
    windowed = table(shape.window_rotary) if shape.window_rotary else usual
    return [windowed if layer in shape.windows else usual for layer in range(shape.layers)]
