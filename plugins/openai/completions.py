"""`/v1/completions`."""

from typing import Any

from msgspec import Struct

from heddle.api.plugin import ApiError, Call, Delta, Finish, Job, Options, Prompt, ScoredToken, Stream
from heddle.plugins.openai.common import Envelope, Reply, Request, TopLogprobs, token_text


class CompletionRequest(Request, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | bool | None = None
    tools: Any = None
    tool_choice: Any = None


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Choice(Struct):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: Finish | None


async def complete(call: Call[CompletionRequest]) -> Reply[Choice] | Stream:
    """Continue a prompt."""
    request, model = call.body, call.model(call.body.model)
    request.check("tools", "tool_choice")
    logprobs = None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
    prompts, defaults = _prompts(request.prompt), Options(max_tokens=16)
    job = Job(prompts, request, defaults, bool(request.echo), logprobs, bool(request.stream), request.shape())
    envelope = Envelope(f"cmpl-{call.id}", "text_completion", model, await model.generate(job))

    def choice(delta: Delta) -> Choice:
        return Choice(delta.index, delta.text, None if logprobs is None else _logprobs(delta.scored), delta.finish)

    return envelope.stream(request, choice, []) if request.stream else await envelope.whole(choice)


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    kinds = set() if isinstance(prompt, str) else set(map(type, prompt))
    if kinds <= {int}:
        return [prompt]
    if int in kinds:
        raise ApiError("Invalid prompt: it mixes token ids with whole prompts.", param="prompt")
    return list(prompt)


def _logprobs(scored: list[ScoredToken]) -> Logprobs:
    def top(token: ScoredToken) -> dict[str, float] | None:
        """The token itself is always among them. Of two tokens with one spelling, the likelier is shown."""
        if token.logprob is None:
            return None
        shown: dict[str, float] = {}
        for other in token.top:
            shown.setdefault(token_text(other.data), other.logprob)
        shown.setdefault(token_text(token.data), token.logprob)
        return shown

    return Logprobs(
        tokens=[token_text(token.data) for token in scored],
        token_logprobs=[token.logprob for token in scored],
        top_logprobs=[top(token) for token in scored],
        text_offset=[token.offset for token in scored],
    )
