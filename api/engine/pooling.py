"""An encoder's path: texts are checked and tokenized, and come back from the engine as vectors or scores."""

import asyncio
import functools
import itertools
import secrets
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from heddle.api.engine.generation import failure
from heddle.api.errors import ApiError
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.tokenize import check_tokens
from heddle.core.models.config import PoolerConfig
from heddle.core.plan import PoolingParams, SamplingParams
from heddle.scheduler.messages import Task, Update
from heddle.scheduler.supervision.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

MAX_TEXTS = 2048  # in one request, as at OpenAI

Text = str | list[int]
Tokenized = tuple[list[int], int]  # and how many of them belong to a pair's first text


class Embedded(Struct, frozen=True):
    """For each text its vector, or its score as a vector of one."""

    vectors: list["array[float]"]
    tokens: int


class Embedding:
    def __init__(
        self,
        how: PoolerConfig,
        context: int,
        vocab_size: int,
        tokenizer: "Tokenizer",
        thread: FairThread,
        engine: Supervisor,
    ) -> None:
        """`thread` is the one that may use the tokenizer."""
        self._how, self._context, self._vocab_size, self._tokenizer, self._engine = (
            how,
            context,
            vocab_size,
            tokenizer,
            engine,
        )
        self._thread, self._ids = thread, itertools.count()

    async def tokenize(self, texts: Sequence[Text], query: str | None, truncate: bool, caller: str) -> list[Tokenized]:
        """In slices, so that other callers' texts get their turn."""
        field = "input" if query is None else "documents"
        if not 0 < len(texts) <= MAX_TEXTS:
            raise ApiError(f"Invalid {field}: it takes 1 to {MAX_TEXTS:,} texts, got {len(texts):,}.", param=field)

        def work(first: int) -> list[Tokenized]:
            numbered = enumerate(texts[first : first + 64], first)
            start = query and self._enough(query)
            return [self._tokenize(text, start, truncate, field, index) for index, text in numbered]

        return [
            each
            for first in range(0, len(texts), 64)
            for each in await asyncio.wrap_future(self._thread.submit_for(caller, functools.partial(work, first)))
        ]

    async def run(self, texts: list[Tokenized], done: asyncio.Future[None], caller: str) -> Embedded:
        """The caller may end it early, through `done`."""
        scope, vectors = secrets.token_bytes(8), dict[int, bytes]()

        def hear(update: Update) -> None:
            vectors[update.id] = update.vector
            if not done.done() and (error := failure(update)):
                done.set_exception(error)
            elif not done.done() and len(vectors) == len(texts):
                done.set_result(None)

        ids = [next(self._ids) for _ in texts]
        tasks = [
            Task(
                id=own,
                tokens=array("i", tokens).tobytes(),
                prompt_length=len(tokens),
                pooling=PoolingParams(first),
                max_tokens=0,
                logprobs_from=0,
                sampling=SamplingParams(),
                scope=scope,
                caller=caller,
            )
            for own, (tokens, first) in zip(ids, texts, strict=True)
        ]
        self._engine.submit([(task, hear) for task in tasks])
        try:
            await done
        finally:
            self._engine.cancel(ids)
        return Embedded([array("f", vectors[own]) for own in ids], sum(len(tokens) for tokens, _ in texts))

    def _tokenize(self, text: Text, query: str | None, truncate: bool, field: str, index: int) -> Tokenized:
        if not text and query is None:
            raise ApiError(f"Invalid {field}: text {index} is empty.", param=field)
        if isinstance(text, list):
            check_tokens(text, self._vocab_size, field)
            tokens, first = text[: self._context] if truncate else text, self._context
        elif not self._tokenizer.reads_text:
            raise ApiError(f"Invalid {field}: this model has no tokenizer, so it takes only token ids.", param=field)
        else:
            parts = [self._enough(text)] if query is None else [query, self._enough(text)]
            parts = [
                part.lower() if self._how.lower_case else part for part in (self._how.prefix + parts[0], *parts[1:])
            ]
            tokens, first = self._tokenizer.encode_for_encoder(parts, self._context if truncate else None)
            check_tokens(tokens, self._vocab_size, field)
        if not 0 < len(tokens) <= self._context:
            size = f"at least {len(tokens)}" if tokens else "no"
            message = (
                f"This model's maximum context length is {self._context} tokens, but text {index} has {size} tokens"
                f"{'' if query is None else ' with the query'}: split it, or set truncate."
            )
            raise ApiError(message, param=field, code="context_length_exceeded")
        return tokens, min(first, len(tokens))

    def _enough(self, text: str) -> str:
        """Of a huge text, a start that is well beyond the context."""
        size = 16 * self._context
        while size < len(text) and len(self._tokenizer.encode(text[:size])) < 2 * self._context:
            size *= 2
        return text[:size]
