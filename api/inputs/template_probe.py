"""Finds out what a chat template supports by rendering probes with it, and adapts chats to that."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.inputs.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningState, reasoning_format_in
from heddle.api.inputs.templates import Template, render_unchanged
from heddle.api.inputs.tools import CALL_ID, ToolFormat, as_plain_text, check_tools, distinct
from heddle.api.inputs.turns import system_as_user

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

_QUESTION = Message("user", "Why?")
_ANSWER = Message("assistant", "Because.")
_RULE = Message("system", "Be terse.")
_TOOL = Tool("probe", "Probes things.")
_CALL = ToolCall("abc123xyz", _TOOL.name, '{"x": 1}')


class TemplateTraits(Struct, frozen=True, kw_only=True):
    tool_format_name: str | None = None
    native_tool_format: ToolFormat | None = None  # one that the template writes itself
    generic_tool_format: ToolFormat | None = None  # one that brings its own instructions, and so fits any template
    reasoning_format: ReasoningFormat | None = None
    takes_system: bool = True
    takes_late_system: bool = True  # after the first turn
    marker_tokens: frozenset[int] = frozenset()  # special tokens that mark calls and reasoning, which the parser needs

    @property
    def thinks(self) -> bool:
        return self.reasoning_format is not None

    def reasoning_format_for(self, chat: Chat) -> ReasoningFormat | None:
        return self.reasoning_format or reasoning_format_in(chat.template or "")

    def tool_format_for(self, chat: Chat) -> ToolFormat:
        """Nothing is known of a template that a request brings, so it gets the generic format."""
        native = None if chat.template else self.native_tool_format
        tool_format = native or self.generic_tool_format
        if not tool_format:
            raise ApiError("Tools need a format that fits this model, and no plugin gives one.", param="tools")
        return tool_format

    def adapt(self, chat: Chat) -> Chat:
        """The chat, with tools and system messages as plain text where the template has no place for them."""
        chat = replace(chat, tools=distinct(chat.tools))
        check_tools(chat)
        adapt_system = chat.adapt_system
        uses_tools = chat.tools or any(message.tool_calls or message.role == "tool" for message in chat.messages)
        if uses_tools and self.tool_format_for(chat).instructions:
            chat = as_plain_text(chat, self.tool_format_for(chat))
            adapt_system = True
        if adapt_system and not (self.takes_system and self.takes_late_system):
            chat = replace(chat, messages=system_as_user(chat.messages, start=1 if self.takes_system else 0))
        return chat

    def reasoning_after(self, chat: Chat, prompt_end: str) -> ReasoningState:
        """A template or a prefill may open the reasoning itself, or close it to switch it off."""
        markers = self.reasoning_format_for(chat)
        if not markers:
            return "none"
        last = chat.messages[-1]
        is_prefilled = chat.continue_last and last.role == "assistant"
        if prompt_end.rstrip().endswith(markers.start) or (is_prefilled and markers.is_open_in(last.text)):
            return "begun"
        at_start = not last.text.strip() if is_prefilled else chat.open_reply
        return "possible" if at_start and not prompt_end.rstrip().endswith(markers.end) else "none"


def probe_template(template: Template | None, tokenizer: "Tokenizer", formats: dict[str, ToolFormat]) -> TemplateTraits:
    rendered = functools.partial(_rendered, template, tokenizer)
    native = _native_format(rendered, formats)
    generic = next((name for name, tool_format in formats.items() if tool_format.instructions), None)
    jinja = template.render if template else tokenizer.template_text
    reasoning = _reasoning_format(rendered(Chat([_QUESTION])) + (jinja if isinstance(jinja, str) else ""), tokenizer)
    markup = [text for name in (native, generic) if name for text in formats[name].texts]
    if reasoning:
        markup += [reasoning.start, reasoning.end]
    second_turn = rendered(Chat([_QUESTION, _ANSWER, _RULE, _QUESTION])).partition(_ANSWER.text)[2]
    return TemplateTraits(
        tool_format_name=native or generic,
        native_tool_format=formats[native] if native else None,
        generic_tool_format=formats[generic] if generic else None,
        reasoning_format=reasoning,
        takes_system=_RULE.text in rendered(Chat([_RULE, _QUESTION])),
        takes_late_system=_RULE.text in second_turn,
        marker_tokens=frozenset(token for token in tokenizer.special if tokenizer.spell([token]) in " ".join(markup)),
    )


def _reasoning_format(template_text: str, tokenizer: "Tokenizer") -> ReasoningFormat | None:
    in_vocabulary = (each for each in REASONING_FORMATS if tokenizer.control_token(each.end) is not None)
    return reasoning_format_in(template_text) or next(in_vocabulary, None)


def _rendered(template: Template | None, tokenizer: "Tokenizer", chat: Chat) -> str:
    """Empty if the template refuses the chat."""
    with suppress(Exception):  # a plugin's function may raise anything at a role that it has never met
        if template or tokenizer.has_template:
            return tokenizer.spell(render_unchanged(template, chat, tokenizer))
    return ""


def _native_format(rendered: Callable[[Chat], str], formats: dict[str, ToolFormat]) -> str | None:
    """The name of the first format in which the template writes an earlier call, if it also shows the tools."""
    turns = [_QUESTION, Message("assistant", "", tool_calls=[_CALL]), Message("tool", "2", tool_call_id=_CALL.id)]
    text = rendered(Chat(turns, tools=[_TOOL]))
    if _TOOL.description not in text:
        return None
    candidates = {name: tool_format for name, tool_format in formats.items() if not tool_format.instructions}
    for name, tool_format in candidates.items():
        if _probe_call(tool_format, tool_format.head) in text:
            return name
    # A format that no start sets apart would be found within the calls of many others.
    for name, tool_format in candidates.items():
        calls = [_unspaced(_probe_call(tool_format, head)) for head in tool_format.heads]
        if tool_format.needs_start and any(call in _unspaced(text) for call in calls):
            return name
    return None


def _probe_call(tool_format: ToolFormat, head: str) -> str:
    start = tool_format.start if tool_format.needs_start else ""
    return start + tool_format.opening + head.replace("NAME", _CALL.name).replace(CALL_ID, _CALL.id) + _CALL.arguments


def _unspaced(text: str) -> str:
    return "".join(text.split())
