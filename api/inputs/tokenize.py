"""Has prompts encoded off the event loop, in their callers' turns."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from heddle.api.engine.types import Chat, Prompt
from heddle.api.errors import ApiError
from heddle.api.inputs.lanes import TokenizerLanes
from heddle.api.inputs.prompt_encoder import Encoding, PromptEncoder, TokenizedPrompt

T = TypeVar("T")


class PromptTokenizer:
    def __init__(self, encoder: PromptEncoder, lanes: TokenizerLanes) -> None:
        self._encoder = encoder
        self._lanes = lanes

    async def tokenize(self, prompt: Prompt, caller: str, encoding: Encoding) -> TokenizedPrompt:
        return await self._run(prompt, caller, lambda encoder: encoder.encode(prompt, encoding))

    async def count(self, prompt: Prompt, caller: str, bare: bool) -> list[int]:
        return await self._run(prompt, caller, lambda encoder: encoder.count(prompt, bare))

    async def detokenize(self, tokens: list[int], caller: str) -> str:
        return await self._run(tokens, caller, lambda encoder: encoder.decode(tokens))

    async def _run(self, prompt: Prompt, caller: str, work: Callable[[PromptEncoder], T]) -> T:
        encoder = self._encoder
        try:
            if isinstance(prompt, Chat) and prompt.template and encoder.request_templates:
                return await encoder.request_templates.thread.run(caller, lambda: work(encoder))
            return await self._lanes.run(
                caller, prompt, encoder.tokenizer, lambda tokenizer: work(replace(encoder, tokenizer=tokenizer))
            )
        except RecursionError:
            raise ApiError("Invalid tools: a schema or a call is nested too deeply.", param="tools") from None
