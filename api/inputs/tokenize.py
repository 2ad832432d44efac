"""Turns prompts into checked tokens, off the event loop."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from heddle.api.engine.types import Chat, Prompt
from heddle.api.errors import ApiError
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.request_templates import RequestTemplates
from heddle.api.inputs.template_probe import Manners, study
from heddle.api.inputs.templates import Template, render
from heddle.api.inputs.tools import ToolFormat
from heddle.core.errors import TemplateError
from heddle.core.tokenization.detokenizer import Detokenizer

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

T = TypeVar("T")

LONG_TEXT = 2**18  # characters. Of a longer text the start is tried first, so that a huge one is refused quickly.
MAX_COUNTED = 2**18  # tokens that may be counted, even if the context is shorter


class Encoded(Struct, frozen=True):
    tokens: list[int]
    text: str = ""  # these two are only for echoing
    offsets: list[int] = []


def check_tokens(tokens: Iterable[int], vocab_size: int, field: str) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise ApiError(f"Invalid {field}: token ids run from 0 to {vocab_size - 1}, got {token}.", param=field)


class PromptEncoder:
    def __init__(
        self,
        tokenizer: "Tokenizer",
        vocab_size: int,
        context: int,
        template: Template | None,
        sandbox: RequestTemplates | None,
    ) -> None:
        self._tokenizer, self._vocab_size, self._context = tokenizer, vocab_size, context
        self._template, self._sandbox = template, sandbox
        self.thread, self._sandbox_thread = FairThread("tokenizer"), FairThread("sandbox")
        self.manners = Manners()

    async def study(self, formats: dict[str, ToolFormat]) -> None:
        self.manners = await asyncio.wrap_future(self.thread.submit(study, self._template, self._tokenizer, formats))

    async def encode(
        self, prompt: Prompt, caller: str, *, room: int, echo: bool = False, skip_special: bool = True
    ) -> Encoded:
        """`room` is how much of the context has to be left."""
        return await self._run(prompt, caller, self._encode, prompt, room, echo, skip_special)

    async def tokenize(self, prompt: Prompt, caller: str, bare: bool) -> list[int]:
        """Also beyond the context, since clients count tokens to learn how much to cut."""
        return await self._run(prompt, caller, self._tokens, prompt, max(self._context, MAX_COUNTED), bare)

    async def detokenize(self, tokens: list[int], caller: str) -> str:
        def decode() -> str:
            check_tokens(tokens, self._vocab_size, "tokens")
            detokenizer = Detokenizer(self._tokenizer, skip_special=False)
            return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()

        if len(tokens) > max(self._context, MAX_COUNTED):
            raise self._too_long(str(len(tokens)), "tokens")
        return await self._run(tokens, caller, decode)

    async def _run(self, prompt: Prompt, caller: str, work: Callable[..., T], *arguments: Any) -> T:
        thread = self._sandbox_thread if isinstance(prompt, Chat) and prompt.template else self.thread
        try:
            return await asyncio.wrap_future(thread.submit_for(caller, lambda: work(*arguments)))
        except RecursionError:
            raise ApiError("Invalid tools: a schema or a call is nested too deeply.", param="tools") from None

    def _tokens(self, prompt: Prompt, most: int, bare: bool = False) -> list[int]:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if not (prompt.messages if isinstance(prompt, Chat) else prompt):
            raise ApiError(f"Invalid {field}: it is empty.", param=field)
        if not isinstance(prompt, list) and not self._tokenizer.reads_text:
            raise ApiError(f"Invalid {field}: this model has no tokenizer, so it takes only token ids.", param=field)
        if isinstance(prompt, str):
            self._refuse_if_huge(prompt, field, most)
            tokens = self._tokenizer.encode(prompt, bare)
        else:
            tokens = self._render(prompt, most) if isinstance(prompt, Chat) else prompt
        if len(tokens) > most:
            raise self._too_long(str(len(tokens)), field)
        if not tokens:
            raise ApiError(f"Invalid {field}: it has no tokens.", param=field)
        check_tokens(tokens, self._vocab_size, field)
        return tokens

    def _encode(self, prompt: Prompt, room: int, echo: bool, skip_special: bool) -> Encoded:
        tokens = self._tokens(prompt, self._context - room)
        if not echo:
            return Encoded(tokens)
        if isinstance(prompt, str):
            return Encoded(tokens, prompt, self._tokenizer.offsets(prompt))
        pieces = list(map(Detokenizer(self._tokenizer, skip_special).add, tokens))
        return Encoded(tokens, "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0)))

    def _render(self, chat: Chat, most: int) -> list[int]:
        if len(chat.messages) > most:
            raise self._too_long(f"at least {len(chat.messages)}", "messages")
        chat = self.manners.fit(chat)
        try:
            if chat.template and self._sandbox:
                return self._sandbox.render(chat)
            if chat.template:
                message = "A request's chat_template runs only if the server has --allow-request-templates."
                raise ApiError(message, param="chat_template")
            if not self._template and not self._tokenizer.has_template:
                raise ApiError("This model has no chat template: start the server with --chat-template.")
            texts = [message.text for message in chat.messages]
            texts += [call.arguments for message in chat.messages for call in message.tool_calls]
            texts += [f"{tool.description} {tool.parameters}" for tool in chat.tools]
            self._refuse_if_huge("\n".join(texts), "messages", most)
            return render(self._template, chat, self._tokenizer)
        except TemplateError as error:
            field = "chat_template" if chat.template else "messages"
            raise ApiError(f"The chat template refused this request: {error}.", param=field) from None

    def _refuse_if_huge(self, text: str, field: str, most: int) -> None:
        size = LONG_TEXT
        while size < len(text):
            # Cutting the text can change its last few tokens.
            if (count := len(self._tokenizer.encode(text[:size])) - 64) > most:
                raise self._too_long(f"at least {count}", field)
            size *= 2

    def _too_long(self, size: str, field: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._context} tokens, for the prompt and the answer together, "
            f"but the prompt has {size} tokens.",
            param=field,
            code="context_length_exceeded",
        )
