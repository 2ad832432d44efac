"""Requests to `/api/chat` and `/api/generate`, and their translation into jobs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Options, Prompt, Shape
from heddle.plugins.openai.common import TopLogprobs
from heddle.plugins.openai.shapes import ANY_OBJECT
from heddle.plugins.openai.tools import EarlierCall, FunctionTool

# Samplers that Heddle lacks, each with the value that turns it off.
_UNSUPPORTED_SAMPLERS = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}


class OllamaOptions(Options, frozen=True, kw_only=True):
    """Those that tune Ollama's loading, such as num_ctx and num_gpu, are ignored as any unknown field is."""

    num_predict: Annotated[int, Meta(ge=-2)] | None = None
    repeat_penalty: Annotated[float, Meta(ge=0, le=100)] | None = None
    repeat_last_n: int | None = None
    mirostat: float | None = None
    typical_p: float | None = None
    tfs_z: float | None = None

    def translated(self) -> Options:
        for name, off in _UNSUPPORTED_SAMPLERS.items():
            if getattr(self, name) not in (None, off):
                raise ApiError(f"This server does not support options.{name}.", param=f"options.{name}")
        return structs.replace(
            self,
            n=1,
            max_tokens=max(self.num_predict, -1) if self.num_predict else None,
            seed=None if self.seed == -1 else self.seed,
            repetition_penalty=1 if self.repeat_last_n == 0 else self.repeat_penalty or None,
        )


class OllamaRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    options: OllamaOptions | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def job(self, prompt: Prompt) -> Job:
        if isinstance(prompt, Chat):
            if isinstance(self.think, str):
                prompt = structs.replace(prompt, adapt_system=True, effort=self.think)
            else:
                prompt = structs.replace(prompt, adapt_system=True, thinking=self.think)
        schema = ANY_OBJECT if self.format == "json" else self.format
        return Job(
            [prompt],
            (self.options or OllamaOptions()).translated(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            streamed=self.stream is not False,
            shape=Shape("json", schema, "format") if schema else None,
        )


class OllamaMessage(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        if self.images:
            raise ApiError("This server does not support images.", param="images")
        calls = [earlier.call() for earlier in self.tool_calls or ()]
        return Message(self.role, self.content or "", self.tool_name, self.thinking or "", calls, self.tool_call_id)


class OllamaChat(OllamaRequest, frozen=True, kw_only=True):
    messages: list[OllamaMessage] | None = None
    tools: list[FunctionTool] | None = None

    def prompt_or_none(self) -> Prompt | None:
        if not self.messages:
            return None
        messages = [message.message() for message in self.messages]
        last = messages[-1]
        continued = last.role == "assistant" and bool(last.text) and not last.tool_calls
        tools = [tool.tool() for tool in self.tools or ()]
        return Chat(messages, open_reply=not continued, continue_last=continued, tools=tools)


class OllamaGenerate(OllamaRequest, frozen=True, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    suffix: Any = None
    template: Any = None
    context: Any = None
    images: Any = None

    def prompt_or_none(self) -> Prompt | None:
        for name in ("suffix", "template", "context", "images"):
            if getattr(self, name):
                raise ApiError(f"This server does not support {name}.", param=name)
        if not self.prompt:
            return None
        if self.raw:
            return self.prompt
        system = [Message("system", self.system)] if self.system else []
        return Chat([*system, Message("user", self.prompt)])
