"""Turns a text, or a query and a document, into tokens that fit the model."""

import functools
from array import array
from typing import TYPE_CHECKING

from msgspec import Struct

from heddle.api.engine.types import PoolingJob, Text
from heddle.api.errors import TOO_LONG, ApiError, ContextLengthError
from heddle.api.inputs.prompt_encoder import check_reads_text, check_token_ids
from heddle.api.inputs.truncation import longest_first
from heddle.core.models.config import PoolerConfig
from heddle.core.tokenization.bounded import TooManyCharacters, encode_start, max_characters

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer


class TokenizedText(Struct, frozen=True, gc=False):
    tokens: "array[int]"
    first_segment: int  # how many of them belong to the first text of a pair
    shared: int = 0  # at most this many are the same for a query's other documents


class _Frame(Struct, frozen=True):
    """The special tokens that a tokenizer puts around a text, or around and between a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_segment: int | None  # how many of them have the first text's token type. None if there is only one type

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> TokenizedText:
        tokens = array("i", self.before + first + self.between + second + self.after)
        return TokenizedText(tokens, len(tokens) if self.first_segment is None else self.first_segment + len(first))


class TextEncoder:
    """Texts are joined as tokens, so that a query is tokenized once for all its documents."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, context: int, pooler: PoolerConfig) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context = context
        self._pooler = pooler

    @functools.cached_property
    def _frame(self) -> _Frame:
        return _frame_of(self._tokenizer, pair=self._pooler.pooling == "score")

    def instructed(self, instruction: str) -> "TextEncoder":
        """An encoder whose prompts state this task."""
        raise ApiError("Invalid instruction: this model's prompt has no place for one.", param="instruction")

    def encode(self, job: PoolingJob, text: str, first: bool = False) -> list[int]:
        """Without special tokens. Of a huge text, only a start that is still well beyond the context."""
        check_reads_text(self._tokenizer, job.field)
        if first and not self._pooler.templated:
            text = self._pooler.prefix + text
        if self._pooler.lower_case:
            text = text.lower()
        step = -1 if self._tokenizer.truncates_left else 1  # then its end is kept, so it is read backwards
        enough = 2 * self._context
        text = text[::step][: max_characters(enough) if self._limit(job) else None]
        try:
            return encode_start(lambda part: self._tokenizer.encode(part[::step], True), text, enough, 8 * enough)[0]
        except TooManyCharacters as error:
            message = f"Invalid {job.field}: a text has {error}: split it, or set truncate."
            raise ApiError(message, param=job.field, code=TOO_LONG) from None

    def tokenize_all(self, job: PoolingJob, query: list[int] | None, indices: range) -> list[TokenizedText]:
        tokenized = []
        for position in indices:
            index = job.first_index + position
            try:
                tokenized.append(self._tokenize(job, query, job.texts[position], index))
            except ApiError as error:
                error.index = index
                raise
        return tokenized

    def _tokenize(self, job: PoolingJob, query: list[int] | None, text: Text, index: int) -> TokenizedText:
        if not text and query is None:
            raise ApiError(f"Invalid {job.field}: text {index} is empty.", param=job.field)
        limit = self._limit(job)
        if isinstance(text, list):
            check_token_ids(text, self._vocab_size, job.field)
            tokens = array("i", text[:limit])
            tokenized = TokenizedText(tokens, len(tokens))
        else:
            tokenized = self._framed(job, query, text, limit)
        if not 0 < len(tokenized.tokens) <= self._context:
            raise self._does_not_fit(job, index, len(tokenized.tokens))
        check_token_ids(tokenized.tokens, self._vocab_size, job.field)
        return tokenized

    def _limit(self, job: PoolingJob) -> int | None:
        """The length to which the job wants its texts cut."""
        if job.max_tokens is not None:
            return self._context if job.max_tokens < 0 else min(job.max_tokens, self._context)
        return self._context if job.truncate or job.max_document_tokens is not None else None

    def _framed(self, job: PoolingJob, query: list[int] | None, text: str, limit: int | None) -> TokenizedText:
        return self._frame.around(*self._cut(*self._pair(job, query, text), limit, self._frame.length))

    def _pair(self, job: PoolingJob, query: list[int] | None, text: str) -> tuple[list[int], list[int]]:
        if query is None:
            return self.encode(job, text, first=True), []
        return query, self.encode(job, text)[: job.max_document_tokens]

    def _cut(self, first: list[int], second: list[int], limit: int | None, added: int) -> tuple[list[int], list[int]]:
        if limit is None:
            return first, second
        if limit <= added:
            problem = f"{limit} tokens leave no room for text, since this model adds {added} of its own"
            raise ApiError(f"Invalid truncate_prompt_tokens: {problem}.", param="truncate_prompt_tokens")
        first_length, second_length = longest_first(len(first), len(second), limit - added)
        if self._tokenizer.truncates_left:
            return first[len(first) - first_length :], second[len(second) - second_length :]
        return first[:first_length], second[:second_length]

    def _does_not_fit(self, job: PoolingJob, index: int, count: int) -> ApiError:
        size = f"at least {count}" if count else "no"
        message = (
            f"This model's maximum context length is {self._context} tokens, but text {index} has {size} tokens"
            f"{'' if job.query is None else ' with the query'}: split it, or set truncate."
        )
        return ContextLengthError(message, job.field, count, self._context)


def _frame_of(tokenizer: "Tokenizer", pair: bool) -> _Frame:
    word = tokenizer.encode("a", bare=True)
    tokens, first_segment = tokenizer.encode_for_encoder(["a", "a"] if pair else ["a"])
    first = tokens.index(word[0])
    second = tokens.index(word[0], first + len(word)) if pair else first
    return _Frame(
        before=tokens[:first],
        between=tokens[first + len(word) : second],
        after=tokens[second + len(word) :],
        first_segment=first_segment - len(word) if first_segment < len(tokens) else None,
    )
