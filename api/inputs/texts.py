"""Turns the texts for an embedder or a reranker into checked tokens, off the event loop."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from heddle.api.engine.types import PoolingJob, Text
from heddle.api.errors import ApiError
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.tokenize import check_reads_text, check_token_ids, oversized_prefix
from heddle.core.models.config import PoolerConfig

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

TEXTS_A_TURN = 64  # at the tokenizer's thread, so that other callers get theirs


class TokenizedText(Struct, frozen=True, gc=False):
    tokens: list[int]
    first_segment: int  # how many of them belong to the first text of a pair


class TextTokenizer:
    def __init__(
        self, tokenizer: "Tokenizer", thread: FairThread, vocab_size: int, context: int, pooler: PoolerConfig
    ) -> None:
        """`thread` is the one that may use the tokenizer."""
        self._tokenizer = tokenizer
        self._thread = thread
        self._vocab_size = vocab_size
        self._context = context
        self._pooler = pooler

    async def tokenize(self, job: PoolingJob, caller: str) -> list[TokenizedText]:
        query = job.query
        if query:
            query = await self._thread.run(caller, functools.partial(self._shortened, query))
        tokenized: list[TokenizedText] = []
        for start in range(0, len(job.texts), TEXTS_A_TURN):
            texts = job.texts[start : start + TEXTS_A_TURN]
            turn = functools.partial(self._tokenize_all, job, query, texts, job.first_index + start)
            tokenized += await self._thread.run(caller, turn)
        return tokenized

    def _tokenize_all(
        self, job: PoolingJob, query: str | None, texts: Sequence[Text], first_index: int
    ) -> list[TokenizedText]:
        tokenized = []
        for index, text in enumerate(texts, first_index):
            try:
                tokenized.append(self._tokenize(job, query, text, index))
            except ApiError as error:
                error.index = index
                raise
        return tokenized

    def _tokenize(self, job: PoolingJob, query: str | None, text: Text, index: int) -> TokenizedText:
        if not text and query is None:
            raise ApiError(f"Invalid {job.field}: text {index} is empty.", param=job.field)
        if isinstance(text, list):
            check_token_ids(text, self._vocab_size, job.field)
            tokens = text[: self._context] if job.truncate else text
            first_segment = len(tokens)
        else:
            check_reads_text(self._tokenizer, job.field)
            limit = self._context if job.truncate else None
            tokens, first_segment = self._tokenizer.encode_for_encoder(self._segments(query, text), limit)
            check_token_ids(tokens, self._vocab_size, job.field)
        if not 0 < len(tokens) <= self._context:
            raise self._does_not_fit(job, index, len(tokens))
        return TokenizedText(tokens, first_segment)

    def _segments(self, query: str | None, text: str) -> list[str]:
        segments = [self._shortened(text)] if query is None else [query, self._shortened(text)]
        segments[0] = self._pooler.prefix + segments[0]
        return [segment.lower() for segment in segments] if self._pooler.lower_case else segments

    def _shortened(self, text: str) -> str:
        """Of a huge text, a start that is still well beyond the context."""
        found = oversized_prefix(self._tokenizer, text, 2 * self._context - 1, 16 * self._context)
        return found[0] if found else text

    def _does_not_fit(self, job: PoolingJob, index: int, count: int) -> ApiError:
        size = f"at least {count}" if count else "no"
        message = (
            f"This model's maximum context length is {self._context} tokens, but text {index} has {size} tokens"
            f"{'' if job.query is None else ' with the query'}: split it, or set truncate."
        )
        return ApiError(message, param=job.field, code="context_length_exceeded")
