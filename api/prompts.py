"""Turns prompts into checked tokens, off the event loop."""

import asyncio
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec import Struct

from heddle.api.errors import ApiError
from heddle.api.job import Chat, Prompt
from heddle.api.sandbox import Sandbox
from heddle.api.templates import Template, render
from heddle.core.detokenizer import Detokenizer
from heddle.core.errors import TemplateError

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer

LONG_TEXT = 2**18  # characters. Of a longer text the start is tried first, so that a huge one is refused quickly.


class Encoded(Struct, frozen=True):
    tokens: list[int]
    text: str = ""  # these two are only for echoing
    offsets: list[int] = []


def check_tokens(tokens: Iterable[int], vocabulary: int, field: str) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise ApiError(f"Invalid {field}: token ids run from 0 to {vocabulary - 1}, got {token}.", param=field)


class PromptEncoder:
    def __init__(
        self, tokenizer: "Tokenizer", vocabulary: int, context: int, template: Template | None, sandbox: Sandbox | None
    ) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._template, self._sandbox = template, sandbox
        self._thread, self._sandbox_thread = ThreadPoolExecutor(1, "tokenizer"), ThreadPoolExecutor(1, "sandbox")

    async def encode(self, prompt: Prompt, *, room: int, echo: bool = False, skip_special: bool = True) -> Encoded:
        """`room` is how much of the context has to be left."""
        thread = self._sandbox_thread if isinstance(prompt, Chat) and prompt.template else self._thread
        return await asyncio.get_running_loop().run_in_executor(thread, self._encode, prompt, room, echo, skip_special)

    def _encode(self, prompt: Prompt, room: int, echo: bool, skip_special: bool) -> Encoded:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if not (prompt.messages if isinstance(prompt, Chat) else prompt):
            raise ApiError(f"Invalid {field}: it is empty.", param=field)
        if not isinstance(prompt, list) and not self._tokenizer.reads_text:
            raise ApiError(f"Invalid {field}: this model has no tokenizer, so it takes only token ids.", param=field)
        if isinstance(prompt, str):
            self._refuse_if_huge(prompt, field)
            tokens = self._tokenizer.encode(prompt)
        else:
            tokens = self._render(prompt) if isinstance(prompt, Chat) else prompt
        if len(tokens) + room > self._context:
            raise self._too_long(str(len(tokens)), field)
        if not tokens:
            raise ApiError(f"Invalid {field}: it has no tokens.", param=field)
        check_tokens(tokens, self._vocabulary, field)
        if not echo:
            return Encoded(tokens)
        if isinstance(prompt, str):
            return Encoded(tokens, prompt, self._tokenizer.offsets(prompt))
        pieces = list(map(Detokenizer(self._tokenizer, skip_special).add, tokens))
        return Encoded(tokens, "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0)))

    def _render(self, chat: Chat) -> list[int]:
        if len(chat.messages) > self._context:
            raise self._too_long(f"at least {len(chat.messages)}", "messages")
        try:
            if chat.template and self._sandbox:
                return self._sandbox.render(chat)
            if chat.template:
                message = "A request's chat_template runs only if the server has --allow-request-templates."
                raise ApiError(message, param="chat_template")
            if not self._template and not self._tokenizer.has_template:
                raise ApiError("This model has no chat template: start the server with --chat-template.")
            self._refuse_if_huge("\n".join(message.content for message in chat.messages), "messages")
            return render(self._template, chat, self._tokenizer)
        except TemplateError as error:
            field = "chat_template" if chat.template else "messages"
            raise ApiError(f"The chat template refused this request: {error}.", param=field) from None

    def _refuse_if_huge(self, text: str, field: str) -> None:
        size = LONG_TEXT
        while size < len(text):
            # Cutting the text can change its last few tokens.
            if (count := len(self._tokenizer.encode(text[:size])) - 64) > self._context:
                raise self._too_long(f"at least {count}", field)
            size *= 2

    def _too_long(self, size: str, field: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._context} tokens, for the prompt and the answer together, "
            f"but the prompt has {size} tokens.",
            param=field,
            code="context_length_exceeded",
        )
