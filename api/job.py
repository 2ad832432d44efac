"""The one kind of request that every dialect translates into, and the one stream of events that it gets back."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

MAX_N = 128

Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
StopString = Annotated[str, Meta(max_length=1024)]
TokenLimit = Annotated[int, Meta(ge=-1)]


class Options(Struct, frozen=True, kw_only=True):
    """How to generate. None leaves the choice to the defaults. A dialect's request type may inherit these fields."""

    max_tokens: TokenLimit | None = None  # -1 runs to the end of the context
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    best_of: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None  # generate this many, and keep the n likeliest
    seed: int | None = None
    temperature: Temperature | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=1024)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def merged(*layers: object) -> Options:
    """For each option, the first layer that has it set. Raises msgspec's ValidationError for a value out of range."""
    fields: dict[str, Any] = {}
    for layer in reversed(layers):
        fields |= {
            name: value for name in Options.__struct_fields__ if (value := getattr(layer, name, None)) is not None
        }
    return msgspec.convert(fields, Options)


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


class Chat(Struct, frozen=True):
    messages: list[Message]
    open_reply: bool = True  # end with the header of the assistant's turn
    continue_last: bool = False  # leave the last message open instead
    variables: dict[str, Any] = {}  # for the template
    template: str | None = None  # Jinja text from the request, which runs only with --allow-request-templates


Prompt = str | list[int] | Chat


class Job(Struct, frozen=True):
    prompts: list[Prompt]
    options: Options = Options()
    defaults: Options = Options()  # the dialect's: below the server's flags, above the model's own
    echo: bool = False  # start each choice with its prompt
    logprobs: int | None = None  # score each token, with this many alternatives
    streamed: bool = False  # the client expects text as it comes


class Candidate(Struct, frozen=True, gc=False):
    data: bytes  # the token's own, which may be part of a character
    logprob: float


class ScoredToken(Struct, frozen=True):
    data: bytes
    logprob: float | None  # None for a prompt's first token
    top: list[Candidate]
    offset: int  # where it starts in the choice's text


class Delta(Struct, frozen=True):
    """The next piece of one choice, or all of it. Choice `c` of prompt `p` has the index `p * n + c`."""

    index: int
    text: str
    scored: list[ScoredToken]
    finish: Literal["stop", "length"] | None


class Usage(Struct, frozen=True):
    prompt_tokens: int  # each prompt counts once, whatever `n` is
    cached_tokens: int
    completion_tokens: int
