"""What the scheduler asks of a runner in one step, and what comes back. Plain data: no tensors."""

from typing import Any, Protocol

from msgspec import Struct

PAGE_SIZE = 32  # positions in a page of the cache
MAX_DRAFT_TOKENS = 15  # for one sequence in one step
MAX_SPECULATING_SEQUENCES = 32  # sequences, beyond which a step is not bound by memory on any processor
MAX_TOP_LOGPROBS = 20


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


class Grammar(Struct, frozen=True):
    lark: str  # in llguidance's syntax
    spelled: frozenset[int] = frozenset()  # control tokens that count as their text, such as [TOOL_CALLS]


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence draws its tokens. The defaults change nothing."""

    seed: int = 0
    choice: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # no stop token is drawn before this many tokens
    logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing
    grammar: Grammar | None = None
    compiled: Any = None  # the grammar, once the engine has compiled it. It is never sent


class PoolingParams(Struct, frozen=True):
    """Marks a sequence whose hidden states are pooled into a vector or a score. It samples no token."""

    first_segment: int  # how many tokens belong to the first text of a pair


class NewSequence(Struct, frozen=True):
    """A sequence that takes over a slot."""

    tokens: list[int]
    prompt_length: int
    computed: int  # positions that its first pages already hold
    logprobs_from: int  # the first position to report a score for: below len(tokens), known tokens are scored too
    sampling: SamplingParams
    adapter: int = -1


class Chunk(Struct, frozen=True):
    """Compute up to `count` more positions of a slot, within its pages. On reaching its last token, draw the next.

    The runner remembers each slot's tokens, so a chunk may cover a token that the scheduler has not yet seen.
    """

    slot: int
    count: int
    pages: list[int]  # added to those that the slot has
    new_sequence: NewSequence | None = None
    draft_tokens: int = 0  # further positions that it may try, within its pages, if this chunk is the slot's last token


Plan = list[Chunk]


class Score(Struct, frozen=True, array_like=True):
    """A token's log-probability under the raw model, and the likeliest tokens at its position."""

    logprob: float
    top: list[tuple[int, float]]


class ChunkOutput(Struct):
    """What became of one chunk."""

    computed: int  # positions of the slot that the cache now holds
    tokens: list[int] = []  # none, one or several
    scores: list[Score] = []  # for the next positions that lacked one
    broken: bool = False  # the logits were not numbers, or every token was ruled out


class Runner(Protocol):
    def launch(self, plan: Plan) -> None:
        """Begin a step. Steps run in the order of their launch."""

    def collect(self) -> list[ChunkOutput]:
        """Wait for the oldest step, and return an outcome for each of its chunks."""
