"""Finds out what a chat template supports by rendering probes with it, and adapts chats to that."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.inputs.templates import Template, render
from heddle.api.inputs.tools import ToolFormat, as_plain_text, check_tools

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"

ReasoningState = Literal["none", "possible", "begun"]  # at the start of an answer

_QUESTION = Message("user", "Why?")
_ANSWER = Message("assistant", "Because.")
_RULE = Message("system", "Be terse.")
_TOOL = Tool("probe", "Probes things.")
_CALL = ToolCall("abc123xyz", _TOOL.name, '{"x": 1}')


class TemplateTraits(Struct, frozen=True, kw_only=True):
    tool_format_name: str | None = None
    native_tool_format: ToolFormat | None = None  # one that the template writes itself
    generic_tool_format: ToolFormat | None = None  # one that brings its own instructions, and so fits any template
    thinks: bool = False
    takes_system: bool = True
    takes_late_system: bool = True  # after the first turn
    marker_tokens: frozenset[int] = frozenset()  # special tokens that mark calls and reasoning, which the parser needs

    def tool_format_for(self, chat: Chat) -> ToolFormat:
        """Nothing is known of a template that a request brings, so it gets the generic format."""
        native = None if chat.template else self.native_tool_format
        tool_format = native or self.generic_tool_format
        if not tool_format:
            raise ApiError("Tools need a format that fits this model, and no plugin gives one.", param="tools")
        return tool_format

    def adapt(self, chat: Chat) -> Chat:
        """The chat, with tools and system messages as plain text where the template has no place for them."""
        check_tools(chat)
        adapt_system = chat.adapt_system
        uses_tools = chat.tools or any(message.tool_calls or message.role == "tool" for message in chat.messages)
        if uses_tools and self.tool_format_for(chat).instructions:
            chat = as_plain_text(chat, self.tool_format_for(chat))
            adapt_system = True
        if adapt_system and not (self.takes_system and self.takes_late_system):
            chat = replace(chat, messages=_system_as_user(chat.messages, start=1 if self.takes_system else 0))
        return chat

    def reasoning_after(self, chat: Chat, prompt_end: str) -> ReasoningState:
        """A template may open the reasoning itself, or close it to switch it off."""
        if not self.thinks:
            return "none"
        if prompt_end.rstrip().endswith(THINK):
            return "begun"
        return "possible" if chat.open_reply and not prompt_end.rstrip().endswith(END_THINK) else "none"


def probe_template(template: Template | None, tokenizer: "Tokenizer", formats: dict[str, ToolFormat]) -> TemplateTraits:
    rendered = functools.partial(_rendered, template, tokenizer)
    native = _native_format(rendered, formats)
    generic = next((name for name, tool_format in formats.items() if tool_format.instructions), None)
    jinja = template.render if template else tokenizer.template_text
    thinks = (isinstance(jinja, str) and END_THINK in jinja) or tokenizer.control_token(END_THINK) is not None
    markers = formats[native].write([_CALL, _CALL]) if native else ""
    if thinks:
        markers += THINK + END_THINK
    second_turn = rendered(Chat([_QUESTION, _ANSWER, _RULE, _QUESTION])).partition(_ANSWER.text)[2]
    return TemplateTraits(
        tool_format_name=native or generic,
        native_tool_format=formats[native] if native else None,
        generic_tool_format=formats[generic] if generic else None,
        thinks=thinks,
        takes_system=_RULE.text in rendered(Chat([_RULE, _QUESTION])),
        takes_late_system=_RULE.text in second_turn,
        marker_tokens=frozenset(token for token in tokenizer.special if tokenizer.spell([token]) in markers),
    )


def _rendered(template: Template | None, tokenizer: "Tokenizer", chat: Chat) -> str:
    """Empty if the template refuses the chat."""
    with suppress(Exception):  # a plugin's function may raise anything at a role that it has never met
        if template or tokenizer.has_template:
            return tokenizer.spell(render(template, chat, tokenizer))
    return ""


def _native_format(rendered: Callable[[Chat], str], formats: dict[str, ToolFormat]) -> str | None:
    """The name of the first format in which the template writes an earlier call, if it also shows the tools."""
    turns = [_QUESTION, Message("assistant", "", tool_calls=[_CALL]), Message("tool", "2", tool_call_id=_CALL.id)]
    text = rendered(Chat(turns, tools=[_TOOL]))
    if _TOOL.description not in text:
        return None
    for name, tool_format in formats.items():
        if not tool_format.instructions and tool_format.first_head_of(_CALL.name) + _CALL.arguments in text:
            return name
    return None


def _system_as_user(messages: list[Message], start: int) -> list[Message]:
    """Each stays in its place, so that earlier turns stay in the prefix cache, and joins the user's text beside it."""
    result = messages[:start]
    follows_system = False
    for message in messages[start:]:
        is_system = message.role == "system"
        if is_system:
            message = replace(message, role="user")
        if (is_system or follows_system) and message.role == "user" and result and result[-1].role == "user":
            message = replace(message, content=f"{result.pop().text}\n\n{message.text}")
        result.append(message)
        follows_system = is_system
    return result
