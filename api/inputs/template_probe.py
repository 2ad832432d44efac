"""What a chat template can do, found by trying it, and chats fitted to that."""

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

Thought = Literal["none", "possible", "begun"]  # at the start of an answer


class Manners(Struct, frozen=True, kw_only=True):
    format_name: str | None = None
    own_format: ToolFormat | None = None  # one that the template writes itself
    generic_format: ToolFormat | None = None
    thinks: bool = False
    takes_system: bool = True
    takes_late_system: bool = True
    spelled: frozenset[int] = frozenset()  # control tokens that mark calls and reasoning, and so have to be read

    def format_for(self, chat: Chat) -> ToolFormat:
        """Nothing is known of a template that a request brings."""
        if not (form := (None if chat.template else self.own_format) or self.generic_format):
            raise ApiError("Tools need a format that fits this model, and no plugin gives one.", param="tools")
        return form

    def fit(self, chat: Chat) -> Chat:
        check_tools(chat)
        adapt = chat.adapt_system
        used = chat.tools or any(message.tool_calls or message.role == "tool" for message in chat.messages)
        if used and (form := self.format_for(chat)).instructions:
            chat, adapt = as_plain_text(chat, form), True
        if adapt and not (self.takes_system and self.takes_late_system):
            chat = replace(chat, messages=_system_as_user(chat.messages, int(self.takes_system)))
        return chat

    def thought_after(self, chat: Chat, prompt_end: str) -> Thought:
        """A template may open the reasoning itself, or close it to switch it off."""
        if self.thinks and prompt_end.rstrip().endswith(THINK):
            return "begun"
        return "possible" if self.thinks and chat.open_reply and not prompt_end.rstrip().endswith(END_THINK) else "none"


def study(template: Template | None, tokenizer: "Tokenizer", formats: dict[str, ToolFormat]) -> Manners:
    def shown(*messages: Message, tools: tuple[Tool, ...] = ()) -> str:
        with suppress(Exception):  # a plugin's function may raise anything at a role that it has never met
            if template or tokenizer.has_template:
                return tokenizer.spell(render(template, Chat(list(messages), tools=list(tools)), tokenizer))
        return ""

    ask, answer, rule = Message("user", "Why?"), Message("assistant", "Because."), Message("system", "Be terse.")
    call = ToolCall("abc123xyz", "probe", '{"x": 1}')
    turns = Message("assistant", "", tool_calls=[call]), Message("tool", "2", tool_call_id=call.id)
    text = shown(ask, *turns, tools=(Tool(call.name, "Probes things."),))
    own = generic = None
    for name, form in formats.items():
        if form.instructions:
            generic = generic or name
        elif "Probes things." in text and form.start + form.opening + form.head_of(call.name) + call.arguments in text:
            own = own or name
    jinja = template.render if template else tokenizer.template_text
    thinks = (isinstance(jinja, str) and END_THINK in jinja) or tokenizer.control_token(END_THINK) is not None
    markers = (formats[own].write([call, call]) if own else "") + (THINK + END_THINK) * thinks
    return Manners(
        format_name=own or generic,
        own_format=formats[own] if own else None,
        generic_format=formats[generic] if generic else None,
        thinks=thinks,
        takes_system=rule.text in shown(rule, ask),
        takes_late_system=rule.text in shown(ask, answer, rule, ask).partition(answer.text)[2],
        spelled=frozenset(token for token in tokenizer.special if tokenizer.spell([token]) in markers),
    )


def _system_as_user(messages: list[Message], kept: int) -> list[Message]:
    """Each stays in its place, so that earlier turns stay cached, and joins the user's text beside it."""
    result, joining = messages[:kept], False
    for message in messages[kept:]:
        if is_system := message.role == "system":
            message = replace(message, role="user")
        if (is_system or joining) and message.role == "user" and result and result[-1].role == "user":
            message = replace(message, content=f"{result.pop().text}\n\n{message.text}")
        result.append(message)
        joining = is_system
    return result
