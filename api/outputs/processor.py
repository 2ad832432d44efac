"""Turns one task's tokens into text: echo, reasoning, tool calls, stop strings and scores."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from heddle.api.engine.types import Candidate, Delta, Finish, Job, Options, ScoredToken, whole_calls
from heddle.api.inputs.tokenize import Encoded
from heddle.api.outputs.parser import Layout, Reader, Reading
from heddle.api.outputs.stops import StopFilter
from heddle.core.plan import Score
from heddle.core.tokenization.detokenizer import Detokenizer
from heddle.scheduler.messages import Update

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Encoded,
        job: Job,
        options: Options,
        tokenizer: "Tokenizer",
        first: "Choice | None",
        layout: Layout | None = None,
    ) -> None:
        """`first` is the first choice of the same prompt, unless this is it. Only that one scores the prompt."""
        self.index, self.prompt = index, prompt
        self.generated = self.cached = self.reasoned = 0
        self.logprob = 0.0  # of all generated tokens, where they are scored
        self.pieces: list[str] = []  # of the text that has been sent
        self._reports_scores = job.logprobs is not None
        self._tokenizer, self._min_tokens = tokenizer, options.min_tokens or 0
        self._reader, self._reading = Reader(layout := layout or Layout()), Reading()  # not yet sent, but for its text
        self._detokenizer = Detokenizer(tokenizer, options.skip_special_tokens is not False, layout.spelled)
        self._detokenizer.skip(prompt.tokens)
        self._stops = StopFilter(options.stop_strings)
        self._unsent = prompt.text if job.echo else ""
        self._sent, self._decoded = 0, len(self._unsent)  # characters. What is not text counts as sent
        self._scored: deque[ScoredToken] = deque()  # waiting for their text to be sent
        self._echo: list[ScoredToken] = first._echo if first else []
        self._echo_length = len(prompt.tokens) if job.echo and self._reports_scores else 0
        self.scores_prompt = bool(self._echo_length and not first)
        if self.scores_prompt:
            self._echo.append(ScoredToken(tokenizer.bytes_of(prompt.tokens[0]), None, [], 0))

    @property
    def must_wait(self) -> bool:
        """For the first choice to finish scoring the prompt."""
        return not self.scores_prompt and len(self._echo) < self._echo_length

    def add(self, update: Update) -> Iterator[Delta]:
        """The pieces are the same however many tokens a step yields."""
        if not self.generated:  # a restarted engine knows nothing of what the first one had cached
            self.cached = update.cached
        scores = deque(update.scores)
        while scores and (position := len(self._echo)) < self._echo_length:
            self._echo.append(
                self._score(self.prompt.tokens[position], scores.popleft(), self.prompt.offsets[position])
            )
        # A stop token counts as generated, but is no part of the answer.
        for count, token in enumerate(update.tokens[: -1 if update.finish == "stop" else None], 1):
            self.generated += 1
            self.reasoned += self._reader.thinking
            if scores:
                self.logprob += (score := scores.popleft()).logprob
                if self._reports_scores:
                    self._scored.append(self._score(token, score, self._decoded))
            if self._append(self._detokenizer.add(token)):
                yield self._delta("stop", cut=True)
                return
            is_last = update.finish and count == len(update.tokens)
            if not is_last and (self._unsent or self._reading.reasoning or self._reading.calls):
                yield self._delta(None, cut=True)
        if update.finish:
            self.generated += update.finish == "stop"
            self.logprob += sum(score.logprob for score in scores)
            yield self._last_delta(update.finish == "stop")

    def _last_delta(self, stopped: bool) -> Delta:
        if self._append(self._detokenizer.flush(), last=True):
            return self._delta("stop", cut=True)
        self._unsent += self._stops.held
        if not stopped or self._reader.in_call:
            return self._delta("length", cut=False)
        return self._delta("tool_calls" if self._reader.calls else "stop", cut=False)

    def _append(self, raw: str, last: bool = False) -> bool:
        """Whether a stop string has ended the choice. None does in reasoning, in a call, or within `min_tokens`."""
        reading = self._reader.add(raw, last)
        self._reading.reasoning += reading.reasoning
        self._reading.calls += reading.calls
        self._decoded += len(raw)
        self._sent += len(raw) - len(text := reading.text)
        text, stopped = self._stops.add(text) if self.generated > self._min_tokens else (text, False)
        self._unsent += text
        if reading.calls and not stopped:  # the text is over
            self._unsent, self._stops.held = self._unsent + self._stops.held, ""
        return stopped

    def _score(self, token: int, score: Score, offset: int) -> ScoredToken:
        top = [Candidate(self._tokenizer.bytes_of(other), logprob) for other, logprob in score.top]
        return ScoredToken(self._tokenizer.bytes_of(token), score.logprob, top, offset)

    def _delta(self, finish: Finish | None, cut: bool) -> Delta:
        """With `cut`, a token's score goes only with the start of its text, so no score gives away a stop string."""
        text, self._unsent = self._unsent, ""
        self._sent += len(text)
        scored = [] if self.pieces else list(self._echo)
        self.pieces.append(text)
        while self._scored and (not cut or self._scored[0].offset < self._sent):
            scored.append(self._scored.popleft())
        reading, self._reading = self._reading, Reading()
        return Delta(self.index, text, scored, finish, reading.reasoning, whole_calls(reading.calls), self._stops.found)
