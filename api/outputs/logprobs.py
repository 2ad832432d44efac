"""The logprobs of a prompt's or an answer's tokens, in a form that millions of them can be kept in."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from heddle.api.engine.types import Candidate, ScoredToken
from heddle.api.inputs.prompt_encoder import TokenizedPrompt
from heddle.core.plan import Score

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer


class _Candidates(Sequence[Candidate]):
    """Packed until they are read. As objects they take ten times the memory, and freeing them stalls the event loop."""

    __slots__ = ("_packed", "_tokenizer")

    def __init__(self, score: Score, tokenizer: "Tokenizer") -> None:
        self._packed = msgspec.msgpack.encode(score.top)
        self._tokenizer = tokenizer

    def __iter__(self) -> Iterator[Candidate]:
        for token, logprob in msgspec.msgpack.decode(self._packed):
            yield Candidate(self._tokenizer.bytes_of(token), logprob, token)

    def __len__(self) -> int:
        return len(msgspec.msgpack.decode(self._packed))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def scored_token(tokenizer: "Tokenizer", token: int, score: Score, offset: int) -> ScoredToken:
    top = _Candidates(score, tokenizer) if score.top else ()
    return ScoredToken(tokenizer.bytes_of(token), score.logprob, top, offset, token)


class PromptLogprobs:
    """Of an echoed prompt. Only its first choice computes them, and all its choices report them."""

    def __init__(self, prompt: TokenizedPrompt, tokenizer: "Tokenizer") -> None:
        first = prompt.tokens[0]
        self.scored = [ScoredToken(tokenizer.bytes_of(first), None, (), 0, first)]
        self._prompt = prompt
        self._tokenizer = tokenizer

    @property
    def is_complete(self) -> bool:
        return len(self.scored) == len(self._prompt.tokens)

    def take_from(self, scores: deque[Score]) -> None:
        while scores and not self.is_complete:
            position = len(self.scored)
            token = self._prompt.tokens[position]
            self.scored.append(scored_token(self._tokenizer, token, scores.popleft(), self._prompt.offsets[position]))
