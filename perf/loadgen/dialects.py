"""How each dialect asks for text, and where its replies keep the text and the counts."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from heddle.perf.loadgen.pictures import MEDIA_TYPE
from heddle.perf.loadgen.workloads import Message, Prompt, Request

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}

Json = dict[str, Any]


class Reply:
    """What has been read so far, from a stream's events or from one whole answer."""

    def __init__(self) -> None:
        self.texts: defaultdict[int, str] = defaultdict(str)  # by the choice's index
        self.chunks = 0  # of the first choice, counting those with reasoning or tool calls
        self.is_all_text = True  # it has no reasoning and no tool call
        self.finished = False  # the server has said that the answer is over
        self.aborted = False  # and that it gave up on it
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.new_tokens: int | None = None

    def add(self, text: str | None, choice: int = 0, other: object = None) -> None:
        """`other` is any output besides the text: reasoning, or a tool call."""
        self.texts[choice] += text or ""
        if choice == 0 and (text or other):
            self.chunks += 1
        if other:
            self.is_all_text = False

    def count(self, prompt_tokens: Any, new_tokens: Any, cached_tokens: Any = None) -> None:
        """Takes the usage that the server reports. Some servers fill it with 0 or -1, which is no count."""
        self.prompt_tokens = _at_least(1, prompt_tokens)
        self.new_tokens = _at_least(1 if self.chunks else 0, new_tokens)
        self.cached_tokens = _at_least(0, cached_tokens)


def _at_least(least: int, count: Any) -> int | None:
    return int(count) if count is not None and int(count) >= least else None


class Dialect(Struct, frozen=True):
    route: str
    body: Callable[[Request, bool], Json]  # makes a request's body, given whether it streams
    read: Callable[[Json, Reply], None]  # adds one event, or a whole answer, to the reply
    is_chat: bool
    takes_images: bool = False
    streams: bool = True
    echoes: bool = False  # each answer starts with the prompt
    headers: dict[str, str] = {}
    key_header: str | None = None  # a header that takes the API key, besides Authorization

    def continued(self, prompt: Prompt, answer: str, words: Prompt) -> Prompt:
        """The next turn's prompt."""
        if self.is_chat:
            return [*as_messages(prompt), Message("assistant", answer), *as_messages(words)]
        return f"{prompt}{answer}\n{words}"


def as_messages(prompt: Any) -> list[Message]:
    return [Message("user", prompt)] if isinstance(prompt, str) else prompt


def openai_messages(prompt: Prompt) -> list[Json]:
    return _with_parts(as_messages(prompt), lambda data: {"type": "image_url", "image_url": {"url": _data_url(data)}})


def _with_parts(messages: list[Message], image_part: Callable[[str], Json], text_type: str = "text") -> list[Json]:
    """A message with images has a list of parts as its content. Any other keeps its string."""

    def content(message: Message) -> str | list[Json]:
        if not message.images:
            return message.content
        return [*map(image_part, message.images), {"type": text_type, "text": message.content}]

    return [{"role": message.role, "content": content(message)} for message in messages]


def _data_url(data: str) -> str:
    return f"data:{MEDIA_TYPE};base64,{data}"


def _split_system(prompt: Prompt) -> tuple[str | None, list[Message]]:
    messages = as_messages(prompt)
    system = "\n\n".join(message.content for message in messages if message.role == "system")
    return system or None, [message for message in messages if message.role != "system"]


def _common(request: Request, stream: bool, limit: str = "max_tokens") -> Json:
    return {**SAMPLING, "seed": request.seed, limit: request.max_tokens, "stream": stream}


def _openai(request: Request, stream: bool) -> Json:
    return _common(request, stream) | {"stream_options": {"include_usage": True} if stream else None}


def _completions(request: Request, stream: bool) -> Json:
    return _openai(request, stream) | {"prompt": request.prompt}


def _chat(request: Request, stream: bool) -> Json:
    return _openai(request, stream) | {"messages": openai_messages(request.prompt)}


def _read_openai(event: Json, reply: Reply) -> None:
    for choice in event.get("choices") or ():
        message = choice.get("delta") or choice.get("message") or {}
        other = message.get("reasoning_content") or message.get("reasoning") or message.get("tool_calls")
        reply.add(choice.get("text") or message.get("content"), choice.get("index") or 0, other)
        reply.finished |= bool(choice.get("finish_reason"))
        reply.aborted |= choice.get("finish_reason") in ("abort", "error")
    if usage := event.get("usage"):
        reply.finished |= not event.get("choices")  # some servers also report the usage so far with each chunk
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reply.count(usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)


def _responses_image(data: str) -> Json:
    return {"type": "input_image", "image_url": _data_url(data), "detail": "auto"}


def _responses(request: Request, stream: bool) -> Json:
    messages = _with_parts(as_messages(request.prompt), _responses_image, "input_text")
    return _common(request, stream, "max_output_tokens") | {"input": messages}


def _read_responses(event: Json, reply: Reply) -> None:
    if delta := event.get("delta"):
        is_text = event["type"] == "response.output_text.delta"
        reply.add(delta if is_text else "", other=not is_text)
    for item in event.get("output") or ():
        is_text = item["type"] == "message"
        reply.add("".join(part.get("text", "") for part in item["content"]) if is_text else "", other=not is_text)
    response = event.get("response", event)
    reply.finished |= event.get("type") in ("response.completed", "response.incomplete")
    reply.aborted |= response.get("status") in ("cancelled", "failed")
    if usage := response.get("usage"):
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        reply.count(usage.get("input_tokens"), usage.get("output_tokens"), cached)


def _anthropic_image(data: str) -> Json:
    return {"type": "image", "source": {"type": "base64", "media_type": MEDIA_TYPE, "data": data}}


def _anthropic(request: Request, stream: bool) -> Json:
    system, messages = _split_system(request.prompt)
    return _common(request, stream) | {"system": system, "messages": _with_parts(messages, _anthropic_image)}


def _read_anthropic(event: Json, reply: Reply) -> None:
    if event["type"] == "content_block_delta":
        reply.add(event["delta"].get("text"), other="text" not in event["delta"])
    for block in event.get("content") or ():
        reply.add(block.get("text"), other="text" not in block)
    reply.finished |= event["type"] in ("message_delta", "message_stop")
    if usage := event.get("message", event).get("usage"):
        # A stream's first event has the prompt's counts, which its last need not repeat.
        kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        reply.count(
            max(reply.prompt_tokens or 0, sum(usage.get(kind) or 0 for kind in kinds)),
            None if event["type"] == "message_start" else usage.get("output_tokens"),
            usage.get("cache_read_input_tokens") or reply.cached_tokens,
        )


def _ollama(request: Request, stream: bool) -> Json:
    return {"stream": stream, "options": {**SAMPLING, "seed": request.seed, "num_predict": request.max_tokens}}


def _ollama_generate(request: Request, stream: bool) -> Json:
    return _ollama(request, stream) | {"prompt": request.prompt, "raw": True}


def _ollama_chat(request: Request, stream: bool) -> Json:
    return _ollama(request, stream) | {"messages": as_messages(request.prompt)}


def _read_ollama(event: Json, reply: Reply) -> None:
    message = event.get("message", event)
    other = message.get("thinking") or message.get("tool_calls")
    reply.add(message.get("content") or message.get("response"), other=other)
    if event["done"]:
        reply.finished = True
        reply.count(event.get("prompt_eval_count"), event.get("eval_count", 0))  # Ollama leaves out a count of zero


def _vllm_demo(request: Request, stream: bool) -> Json:
    return _common(request, stream) | {"prompt": request.prompt}


def _read_vllm_demo(event: Json, reply: Reply) -> None:
    """Each event repeats the whole text so far, and any of them may be the last."""
    reply.finished = True
    for choice, whole in enumerate(event["text"]):
        reply.add(whole[len(reply.texts[choice]) :], choice)


def _wizardlm(request: Request, stream: bool) -> Json:
    system, messages = _split_system(request.prompt)
    *earlier, last = (message.content for message in messages)
    history = [earlier[start : start + 2] for start in range(0, len(earlier), 2)]
    return _common(request, stream) | {"system_prompt": system, "history": history, "prompt": last}


def _learn_langchain(request: Request, stream: bool) -> Json:
    return _common(request, stream, "max_new_tokens") | {"prompt": request.prompt}


def _read_field(name: str) -> Callable[[Json, Reply], None]:
    return lambda event, reply: reply.add(event[name])


DIALECTS = {
    "completions": Dialect("/v1/completions", _completions, _read_openai, is_chat=False),
    "chat": Dialect("/v1/chat/completions", _chat, _read_openai, is_chat=True, takes_images=True),
    "responses": Dialect("/v1/responses", _responses, _read_responses, is_chat=True, takes_images=True),
    "anthropic": Dialect(
        "/v1/messages",
        _anthropic,
        _read_anthropic,
        is_chat=True,
        takes_images=True,
        headers={"anthropic-version": "2023-06-01"},
        key_header="x-api-key",
    ),
    "ollama-generate": Dialect("/api/generate", _ollama_generate, _read_ollama, is_chat=False),
    "ollama-chat": Dialect("/api/chat", _ollama_chat, _read_ollama, is_chat=True, takes_images=True),
    "llama2-flask": Dialect("/chat/completions", _chat, _read_openai, is_chat=True, takes_images=True),
    "vllm-demo": Dialect("/generate", _vllm_demo, _read_vllm_demo, is_chat=False, echoes=True),
    "wizardlm": Dialect("/api", _wizardlm, _read_field("ASSISTANT"), is_chat=True, streams=False),
    "learn-langchain": Dialect("/prompt", _learn_langchain, _read_field("response"), is_chat=False, streams=False),
}
