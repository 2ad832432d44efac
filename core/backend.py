"""The two faces of a back end: the operations that a model is written in, and the calls that a runner makes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from msgspec import Struct

from heddle.core.architecture import Architecture
from heddle.core.plan import PAGE, Score, pages_for
from heddle.core.sampling import Draw

Drawn = list[tuple[int, Score | None]]  # a token for each row of logits, or -1 where none can be drawn

# Each back end has its own types for these, and a model only passes them on.
Rows = Any  # activations, [rows, width]
Matrix = Any
Gain = Any


class Ops(Protocol):
    def matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        """Take in weights [outputs, inputs], stacked along their outputs. A gated matrix has two equal parts."""

    def gain(self, weight: torch.Tensor) -> Gain:
        """Take in a norm's weights."""

    def embed(self, table: Matrix, first: int) -> Rows:
        """A row for each token of the step: from the table, which starts at the token `first`, or else zeros."""

    def norm(self, x: Rows, gain: Gain, eps: float, add: Rows | None = None) -> Rows:
        """The RMS norm of `x`, after `add` has been added to it in place."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """If the matrix is gated: SiLU of the first part's product, times the second's."""

    def rotate_and_store(self, qkv: Rows, layer: int) -> Rows:
        """Rotate the queries and keys, put the keys and values into the cache, and return the queries."""

    def attend(self, queries: Rows, layer: int, scale: float, only_wanted: bool = False) -> Rows:
        """Causal attention over each sequence's pages, for every row or only for the wanted ones."""

    def reduce(self, x: Rows) -> Rows:
        """The sum of every rank's `x`."""

    def join(self, x: Rows, widths: list[int]) -> Rows:
        """On rank 0, every rank's `x` side by side."""

    def wanted(self, x: Rows) -> Rows:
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
    wanted: list[int] = []  # rising indices into `tokens`
    pages: list[tuple[int, int, list[int]]] = []  # a slot, a place in its table of pages, and the pages from there on


class Backend(Protocol):
    arithmetic: str  # for the log
    step_tokens: int  # of prompts, that make an efficient step
    logit_rows: int  # logits are made this many rows at a time, so that scoring a long prompt needs little memory
    runs_ahead: bool  # its calls return while the device works, so the next step should be launched meanwhile

    def forward(self, batch: Batch) -> None: ...

    def logits(self, first: int, count: int) -> torch.Tensor:
        """[count, vocabulary], for up to `logit_rows` of the last batch's wanted rows. Whole only on rank 0."""

    def sample(self, draws: list[Draw]) -> Callable[[], Drawn]:
        """Begin to draw from the last logits. The result waits for the tokens."""

    def progress(self) -> int:
        """A count that grows while a step advances. Any thread may ask."""


def logit_slices(backend: Backend, wanted: int) -> list[tuple[int, int]]:
    """The arguments of a step's calls of `logits`, which every rank has to make."""
    return [(first, min(backend.logit_rows, wanted - first)) for first in range(0, wanted, backend.logit_rows)]


class PageTables:
    def __init__(self, capacity: Capacity) -> None:
        self.pages = np.zeros((capacity.slots, pages_for(capacity.context)), np.int64)

    def extend(self, batch: Batch) -> None:
        for slot, first, pages in batch.pages:
            self.pages[slot, first : first + len(pages)] = pages


def rotary_table(shape: Architecture, context: int) -> torch.Tensor:
    """float32 [position, cos and sin, head_dim / 2]."""
    angles = torch.outer(torch.arange(pages_for(context) * PAGE).float(), torch.tensor(shape.frequencies))
    return torch.stack([angles.cos(), angles.sin()], 1) * shape.rotary_gain
