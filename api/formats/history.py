"""Puts a chat's tools, calls and results in the form that its template needs."""

import itertools
import re
from collections import defaultdict, deque
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from heddle.api.engine.types import Chat, Message, Tool
from heddle.api.formats.arguments import to_json
from heddle.api.inputs.tools import ToolFormat, short_id, tool_for_template
from heddle.api.inputs.turns import grouped, merged, result_as_user, text_of, with_results, with_text
from heddle.core.tokenization.markup import MarkedText, Piece

_AFTER_RESULTS = "\nIf that is enough, answer now in plain words."  # without it a small model repeats its call

# Where a template looks for an assistant's reasoning: in a key of the message, or in a part of its content.
ReasoningPlace = Literal["reasoning_content", "thinking", "reasoning", "content"]


class MessageStyle(Struct, frozen=True, kw_only=True):
    """How a Jinja template wants its messages."""

    reasoning_place: ReasoningPlace = "reasoning_content"
    arguments_as_text: bool = False
    keeps_ids: bool = False  # they are already as the model writes them
    holds_results: bool = False  # those of its calls, as `tool_responses`, and the text that follows them
    needs_parts: bool = False  # it reads no content that is a string, as with some models that see


class StyledChat(Chat, frozen=True):
    style: MessageStyle = MessageStyle()


def styled(chat: Chat, style: MessageStyle) -> StyledChat:
    return replace(StyledChat(**asdict(chat)), style=style)


def with_model_ids(messages: list[Message], tool_format: ToolFormat) -> list[Message]:
    """Each call gets an id of its own as the model writes them, and each result the id and the name of its call.

    A client's ids may be of any form, repeated or missing.
    """
    numbers = itertools.count()
    latest: dict[str, str] = {}  # the new id of each old one
    renamed = []
    for turn, *results in with_results(messages):
        calls = []
        seen = {""}
        for call, number in zip(turn.tool_calls, numbers, strict=False):
            unique = replace(call, id=f"{call.id} {number}") if call.id in seen else call
            seen.add(call.id)
            calls.append(replace(call, id=tool_format.id_of(unique, number)))
            latest[call.id] = calls[-1].id
        answered = _answered_calls(turn, results)
        for message, place in zip([turn, *results], [None, *answered], strict=True):
            if message.role == "tool":
                old = message.tool_call_id or ""
                new = latest.get(old) or short_id(old) if place is None else calls[place].id
                name = message.name or (None if place is None else calls[place].name)
                renamed.append(replace(message, tool_call_id=new, name=name))
            else:
                renamed.append(replace(message, tool_calls=calls) if calls else message)
    return renamed


def results_in_order(messages: list[Message]) -> list[Message]:
    """In that of their calls. Clients send them as they finish, and most prompts pair them only by their place."""
    arranged = []
    for turn, *results in with_results(messages):
        places = [len(turn.tool_calls) if place is None else place for place in _answered_calls(turn, results)]
        arranged += [turn, *(results[index] for index in sorted(range(len(results)), key=places.__getitem__))]
    return arranged


def lone_results_as_user(chat: Chat) -> list[Message]:
    """Those that follow no call, as when a client has cut its history short."""
    names = chat.called_names
    return [
        result_as_user(message, names) if message.role == "tool" and not group[0].tool_calls else message
        for group in with_results(chat.messages)
        for message in group
    ]


def system_before_last_question(messages: list[Message]) -> list[Message]:
    """Where Mistral's older templates write it, though only if that question is the last message.

    A user's text right after a result is no question, since for these templates it has to join the result.
    """
    pairs = enumerate(itertools.pairwise(message.role for message in messages), 1)
    last = max((place for place, (before, role) in pairs if role == "user" and before != "tool"), default=0)
    if not last or messages[0].role != "system" or all(message.role != "tool" for message in messages[last:]):
        return messages
    return [*messages[1:last], replace(merged([messages[0], messages[last]]), role="user"), *messages[last + 1 :]]


def _answered_calls(turn: Message, results: list[Message]) -> list[int | None]:
    """The place of each result's call in the turn: by its id, or else by its tool's name, or else by its order."""
    answered: list[int | None] = [None] * len(results)
    calls = turn.tool_calls
    keys: list[tuple[list[str], list[str | None]]] = [
        ([call.id for call in calls], [result.tool_call_id or None for result in results]),
        ([call.name for call in calls], [result.name for result in results]),
        ([""] * len(calls), [""] * len(results)),
    ]
    for of_calls, of_results in keys:
        taken = set(answered)
        waiting: dict[str | None, deque[int]] = defaultdict(deque)
        for place, key in enumerate(of_calls):
            if place not in taken:
                waiting[key].append(place)
        for index, wanted in enumerate(of_results):
            if answered[index] is None and waiting[wanted]:
                answered[index] = waiting[wanted].popleft()
    return answered


def text_before_calls(messages: list[Message]) -> list[Message]:
    """For a template that would write it after their results: the text becomes a message of its own."""
    arranged = []
    for message in messages:
        if message.tool_calls and message.text.strip():
            arranged += [replace(message, tool_calls=[]), Message("assistant", "", tool_calls=message.tool_calls)]
        else:
            arranged.append(message)
    return arranged


def text_as_reasoning(messages: list[Message]) -> list[Message]:
    """For such a template if it cannot join two messages, since there a text closes the assistant's turn.

    In an earlier turn, whose reasoning the template drops, the texts move to the turn's last message instead.
    """
    turns = grouped(messages, lambda before, after: {before.role, after.role} <= {"assistant", "tool"})
    arranged = [message for turn in turns[:-1] for message in _with_text_last(turn)]
    for message in turns[-1]:
        reasoning = f"{message.reasoning}\n\n{message.text}".strip() if message.tool_calls else ""
        arranged.append(
            Message("assistant", "", reasoning=reasoning, tool_calls=message.tool_calls) if reasoning else message
        )
    return arranged


def _with_text_last(turn: list[Message]) -> list[Message]:
    arranged = list(turn)
    places = [place for place, message in enumerate(turn) if message.role == "assistant"]
    if moved := [place for place in places[:-1] if turn[place].tool_calls]:
        texts = (text_of(turn[place]) for place in [*moved, places[-1]])
        arranged[places[-1]] = with_text(turn[places[-1]], MarkedText.joined("\n\n", texts))
        for place in moved:
            arranged[place] = with_text(turn[place], MarkedText([]))
    return arranged


def calls_as_text(message: Message, tool_format: ToolFormat, separator: str = "") -> Message:
    if not message.tool_calls:
        return message
    text = MarkedText.joined(separator, [text_of(message), tool_format.write(message.tool_calls)])
    return with_text(replace(message, tool_calls=[]), text)


def tools_as_system_text(chat: Chat, text: str, entry: str | None = None) -> Chat:
    """They stand in the place of TOOLS in the `text`, each as an `entry` or as a line of JSON."""
    if not chat.tools:
        return chat
    tools = MarkedText.plain("\n".join(_listed(tool, entry) for tool in chat.tools))
    parts = re.split("(TOOLS)", text)
    pieces = [piece for part in parts for piece in (tools.pieces if part == "TOOLS" else [Piece(part, True)])]
    messages = list(chat.messages)
    system = [text_of(messages.pop(0))] if messages[0].role == "system" else []
    first = with_text(Message("system", ""), MarkedText.joined("\n\n", [*system, MarkedText(pieces)]))
    return replace(chat, messages=[first, *messages], tools=[])


def _listed(tool: Tool, entry: str | None) -> str:
    function = tool_for_template(tool)["function"]
    if entry is None:
        return to_json(function)
    fields = {"NAME": tool.name, "DESCRIPTION": tool.description, "PARAMETERS": to_json(function["parameters"])}
    return re.sub("|".join(fields), lambda field: fields[field[0]], entry)


def as_plain_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """The tools go into the system message, calls into the assistant's text, and results into the user's."""
    names = chat.called_names
    messages = []
    # Many templates insist that the roles alternate.
    for group in grouped(chat.messages, lambda before, after: before.role == "tool" and after.role in ("tool", "user")):
        if group[0].role == "tool":
            *earlier, last = (message for message in group if message.role == "tool")
            results = [*(result_as_user(each, names) for each in earlier), result_as_user(last, names, _AFTER_RESULTS)]
            messages.append(merged([*results, *group[len(results) :]], "\n"))
        else:
            messages.append(calls_as_text(group[0], tool_format, "\n"))
    return tools_as_system_text(replace(chat, messages=messages), tool_format.instructions or "")
