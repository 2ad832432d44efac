"""Turns prompts into checked tokens, off the event loop."""

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from heddle.api.engine.types import Chat, Prompt, flattened
from heddle.api.errors import ApiError, ContextLengthError
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.request_templates import RequestTemplates
from heddle.api.inputs.template_probe import TemplateTraits
from heddle.api.inputs.templates import Template, render
from heddle.api.inputs.truncation import last_tokens, newest_turns
from heddle.core.errors import TemplateError
from heddle.core.tokenization.detokenizer import Detokenizer

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

T = TypeVar("T")

LONG_TEXT = 2**18  # characters. Of a longer text the start is tried first, so that a huge one is refused quickly.
CUT_MARGIN = 64  # tokens, since cutting a text can change its last few
MAX_COUNTED = 2**18  # tokens that may be counted, even if the context is shorter


class TokenizedPrompt(Struct, frozen=True):
    tokens: list[int]
    text: str = ""  # only for `echo`, as are the offsets
    offsets: list[int] = []  # where each token starts in the text


def check_token_ids(tokens: Iterable[int], vocab_size: int, field: str) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise ApiError(f"Invalid {field}: token ids run from 0 to {vocab_size - 1}, got {token}.", param=field)


def check_reads_text(tokenizer: "Tokenizer", field: str) -> None:
    if not tokenizer.reads_text:
        raise ApiError(f"Invalid {field}: this model has no tokenizer, so it takes only token ids.", param=field)


def tokens_of_start(tokenizer: "Tokenizer", text: str, max_tokens: int, length: int) -> list[int]:
    """The text's tokens, or only those of a start that already has more than `max_tokens`.

    It tries `length` characters and then doubles that, so the work follows the limit and not the text.
    """
    while True:
        tokens = tokenizer.encode(text[:length], bare=True)
        if length >= len(text) or len(tokens) > max_tokens:
            return tokens
        length *= 2


class PromptTokenizer:
    def __init__(
        self,
        tokenizer: "Tokenizer",
        thread: FairThread,
        vocab_size: int,
        context: int,
        template: Template | None,
        traits: TemplateTraits,
        request_templates: RequestTemplates | None,
    ) -> None:
        """`thread` is the one that may use the tokenizer. A `template` of None stands for the model's own."""
        self._tokenizer = tokenizer
        self._thread = thread
        self._vocab_size = vocab_size
        self._context = context
        self._template = template
        self._traits = traits
        self._request_templates = request_templates

    async def tokenize(
        self,
        prompt: Prompt,
        caller: str,
        *,
        reserved: int,
        echo: bool = False,
        skip_special: bool = True,
        keep_last: int | None = None,
    ) -> TokenizedPrompt:
        """For the model to run. `reserved` tokens of the context have to be left for the answer."""
        limit = self._context - reserved

        def tokenize() -> TokenizedPrompt:
            cut = self._truncated(prompt, limit, keep_last)
            return self._with_text(cut, limit, skip_special) if echo else TokenizedPrompt(self._tokens(cut, limit))

        return await self._run(prompt, caller, tokenize)

    async def count(self, prompt: Prompt, caller: str, bare: bool) -> list[int]:
        """The tokens also beyond the context, since clients count them to learn how much to cut."""
        return await self._run(prompt, caller, lambda: self._tokens(prompt, max(self._context, MAX_COUNTED), bare))

    async def detokenize(self, tokens: list[int], caller: str) -> str:
        def decode() -> str:
            check_token_ids(tokens, self._vocab_size, "tokens")
            detokenizer = Detokenizer(self._tokenizer, skip_special=False)
            return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()

        if len(tokens) > max(self._context, MAX_COUNTED):
            raise self._too_long(len(tokens), "tokens")
        return await self._thread.run(caller, decode)

    async def _run(self, prompt: Prompt, caller: str, function: Callable[[], T]) -> T:
        sandbox = self._request_templates if isinstance(prompt, Chat) and prompt.template else None
        try:
            return await (sandbox.thread if sandbox else self._thread).run(caller, function)
        except RecursionError:
            raise ApiError("Invalid tools: a schema or a call is nested too deeply.", param="tools") from None

    def _truncated(self, prompt: Prompt, limit: int, keep_last: int | None) -> Prompt:
        length = limit - self._context // 8
        if isinstance(prompt, Chat) and prompt.truncate and not self._fits(prompt, length):
            prompt = newest_turns(prompt, lambda chat: self._fits(chat, length))
        if keep_last is None:
            return prompt
        tokens = self._tokens(prompt, max(self._context, MAX_COUNTED))
        kept = last_tokens(tokens, length if keep_last < 0 else min(keep_last, limit), self._tokenizer.start_token)
        return kept if len(kept) < len(tokens) else prompt

    def _fits(self, chat: Chat, limit: int) -> bool:
        try:
            self._tokens(chat, limit)
        except ContextLengthError:
            return False
        return True

    def _tokens(self, prompt: Prompt, limit: int, bare: bool = False) -> list[int]:
        if isinstance(prompt, Chat):
            self._check_chat(prompt, limit)
            return self._checked(self._render(flattened(prompt), limit), limit, "messages")
        if isinstance(prompt, str):
            self._check_text(prompt, limit)
            return self._checked(self._tokenizer.encode(prompt, bare), limit, "prompt")
        if not prompt:
            raise _empty("prompt")
        return self._checked(prompt, limit, "prompt")

    def _with_text(self, prompt: Prompt, limit: int, skip_special: bool) -> TokenizedPrompt:
        if isinstance(prompt, str):
            self._check_text(prompt, limit)
            tokens, offsets = self._tokenizer.encode_with_offsets(prompt)
            return TokenizedPrompt(self._checked(tokens, limit, "prompt"), prompt, offsets)
        tokens = self._tokens(prompt, limit)
        pieces = list(map(Detokenizer(self._tokenizer, skip_special).add, tokens))
        return TokenizedPrompt(tokens, "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0)))

    def _render(self, chat: Chat, limit: int) -> list[int]:
        chat = self._traits.adapt(chat)
        try:
            return self._apply_request_template(chat) if chat.template else self._apply_template(chat, limit)
        except TemplateError as error:
            field = "chat_template" if chat.template else "messages"
            raise ApiError(f"The chat template refused this request: {error}.", param=field) from None

    def _apply_request_template(self, chat: Chat) -> list[int]:
        if not self._request_templates:
            message = "A request's chat_template runs only if the server has --allow-request-templates."
            raise ApiError(message, param="chat_template")
        return self._request_templates.render(chat)

    def _apply_template(self, chat: Chat, limit: int) -> list[int]:
        if not self._template and not self._tokenizer.has_template:
            raise ApiError("This model has no chat template: start the server with --chat-template.")
        texts = [message.text for message in chat.messages]
        texts += [call.arguments for message in chat.messages for call in message.tool_calls]
        texts += [f"{tool.description} {tool.parameters}" for tool in chat.tools]
        self._refuse_if_oversized("\n".join(texts), limit, "messages")
        return render(self._template, chat, self._tokenizer)

    def _check_chat(self, chat: Chat, limit: int) -> None:
        if not chat.messages:
            raise _empty("messages")
        check_reads_text(self._tokenizer, "messages")
        if len(chat.messages) > limit:
            raise self._too_long(len(chat.messages), "messages", exact=False)

    def _check_text(self, text: str, limit: int) -> None:
        if not text:
            raise _empty("prompt")
        check_reads_text(self._tokenizer, "prompt")
        self._refuse_if_oversized(text, limit, "prompt")

    def _checked(self, tokens: list[int], limit: int, field: str) -> list[int]:
        if len(tokens) > limit:
            raise self._too_long(len(tokens), field)
        if not tokens:
            raise ApiError(f"Invalid {field}: it has no tokens.", param=field)
        check_token_ids(tokens, self._vocab_size, field)
        return tokens

    def _refuse_if_oversized(self, text: str, limit: int, field: str) -> None:
        if len(text) <= LONG_TEXT:
            return
        count = len(tokens_of_start(self._tokenizer, text, limit + CUT_MARGIN, LONG_TEXT))
        if count > limit + CUT_MARGIN:
            raise self._too_long(count - CUT_MARGIN, field, exact=False)

    def _too_long(self, tokens: int, field: str, exact: bool = True) -> ContextLengthError:
        message = (
            f"This model's maximum context length is {self._context} tokens, for the prompt and the answer together, "
            f"but the prompt has {'' if exact else 'at least '}{tokens} tokens."
        )
        return ContextLengthError(message, field, tokens, self._context)


def _empty(field: str) -> ApiError:
    return ApiError(f"Invalid {field}: it is empty.", param=field)
