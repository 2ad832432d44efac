"""`/v1/completions`: continues prompts that are given as text or as token ids."""

from typing import Any

from msgspec import Struct

from heddle.api.plugin import ApiError, Call, Delta, Finish, Job, Options, Prompt, ScoredToken, Stream
from heddle.plugins.openai.common import Envelope, Reply, Request, TopLogprobs, token_text

DEFAULTS = Options(max_tokens=16)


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
    request = call.body
    model = call.model(request.model)
    job = completion_job(request)
    generation = await model.generate(job)
    envelope = Envelope(f"cmpl-{call.id}", "text_completion", model, generation)

    def choice(delta: Delta) -> Choice:
        return Choice(delta.index, delta.text, None if job.logprobs is None else _logprobs(delta.scored), delta.finish)

    return envelope.stream(request, choice, []) if request.stream else await envelope.whole(choice)


def completion_job(request: CompletionRequest) -> Job:
    request.check("tools", "tool_choice")
    return Job(
        _prompts(request.prompt),
        options=request,
        defaults=DEFAULTS,
        echo=bool(request.echo),
        logprobs=None if request.logprobs is None or request.logprobs is False else int(request.logprobs),
        streamed=bool(request.stream),
        shape=request.shape(),
    )


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:  # the token ids of one prompt
        return [prompt]
    if int in kinds:
        raise ApiError("Invalid prompt: it mixes token ids with whole prompts.", param="prompt")
    return list(prompt)


def _logprobs(scored: list[ScoredToken]) -> Logprobs:
    return Logprobs(
        tokens=[token_text(token.data) for token in scored],
        token_logprobs=[token.logprob for token in scored],
        top_logprobs=[_top_logprobs(token) for token in scored],
        text_offset=[token.offset for token in scored],
    )


def _top_logprobs(token: ScoredToken) -> dict[str, float] | None:
    """The token itself is always listed. Of two tokens with one spelling, the likelier is shown."""
    if token.logprob is None:
        return None
    logprobs: dict[str, float] = {}
    for candidate in token.top:
        logprobs.setdefault(token_text(candidate.data), candidate.logprob)
    logprobs.setdefault(token_text(token.data), token.logprob)
    return logprobs
