"""Rearranges a chat's messages for a template that has no place for them as they are."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from msgspec import field
from msgspec.structs import asdict, replace

from heddle.api.engine.types import Chat, Message
from heddle.api.inputs.reasoning import with_reasoning_markup
from heddle.core.tokenization.markup import ImageMark, MarkedText, Piece

GREETING = Message("user", "Hello.")  # goes before a chat that the assistant opens


class MarkedMessage(Message, frozen=True):
    """A message whose text Heddle has put together, and may hold markup of its own."""

    pieces: list[Piece] = field(default_factory=list)
    reasoning_pieces: list[Piece] = field(default_factory=list)


def text_of(message: Message) -> MarkedText:
    """Of a client's text, only an assistant's reasoning markers are markup."""
    if isinstance(message, MarkedMessage) and message.pieces:
        return MarkedText(message.pieces)
    return with_reasoning_markup(message.text) if message.role == "assistant" else MarkedText.plain(message.text)


def image_marks(chat: Chat) -> list[ImageMark]:
    marked = (message for message in chat.messages if isinstance(message, MarkedMessage))
    return [mark for message in marked for mark in text_of(message).images]


def with_text(message: Message, text: MarkedText) -> Message:
    return replace(MarkedMessage(**asdict(message)), content=text.text, pieces=text.pieces)


def reasoning_of(message: Message) -> MarkedText:
    if isinstance(message, MarkedMessage) and message.reasoning_pieces:
        return MarkedText(message.reasoning_pieces)
    return with_reasoning_markup(message.reasoning)


def with_reasoning(message: Message, reasoning: MarkedText) -> Message:
    return replace(MarkedMessage(**asdict(message)), reasoning=reasoning.text, reasoning_pieces=reasoning.pieces)


def grouped(messages: list[Message], joins: Callable[[Message, Message], bool]) -> list[list[Message]]:
    """In runs. `joins` says of two neighbours whether they belong to the same."""
    groups = [[message] for message in messages[:1]]
    for before, after in itertools.pairwise(messages):
        if joins(before, after):
            groups[-1].append(after)
        else:
            groups.append([after])
    return groups


def merged(messages: list[Message], separator: str = "\n\n") -> Message:
    """One message in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    reasoning = MarkedText.joined(separator, (reasoning_of(message) for message in messages if message.reasoning))
    calls = [call for message in messages for call in message.tool_calls]
    first = with_reasoning(replace(messages[0], tool_calls=calls), reasoning)
    return with_text(first, MarkedText.joined(separator, map(text_of, messages)))


def result_as_user(result: Message, tool_names: dict[str, str], ending: str = "") -> Message:
    name = result.name or tool_names.get(result.tool_call_id or "", "The tool")
    pieces = [Piece(f"{name} returned: "), *text_of(result).pieces, Piece(ending)]
    return with_text(Message("user", ""), MarkedText(pieces))


def system_as_user(messages: list[Message], start: int) -> list[Message]:
    """Each stays in its place, so that earlier turns stay in the prefix cache, and joins the user's text beside it."""

    def joins(before: Message, after: Message) -> bool:
        return {before.role, after.role} in ({"system"}, {"system", "user"})

    if start:  # a developer's message often follows the system's
        count = sum(1 for _ in itertools.takewhile(lambda message: message.role == "system", messages))
        messages = [merged(messages[:count]), *messages[count:]] if count else messages
    turns = map(merged, grouped(messages[start:], joins))
    return [*messages[:start], *(replace(turn, role="user") if turn.role == "system" else turn for turn in turns)]


def rearrangements(chat: Chat) -> Iterator[Chat]:
    """Other forms of a chat that its template has refused, the least changed first."""
    alternating = _alternating(chat)
    tried = [chat.messages]
    for messages in one_call_a_turn(chat.messages), alternating, one_call_a_turn(alternating):
        if messages not in tried:
            tried.append(messages)
            yield replace(chat, messages=messages)


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    arranged = []
    for turn, *results in with_results(messages):
        if len(turn.tool_calls) < 2:
            arranged += [turn, *results]
            continue
        results_by_id: dict[str | None, deque[Message]] = defaultdict(deque)
        call_ids = {call.id for call in turn.tool_calls}
        for result in results:  # one that names none of the calls goes by its place
            results_by_id[result.tool_call_id if result.tool_call_id in call_ids else None].append(result)
        for index, call in enumerate(turn.tool_calls):
            arranged.append(replace(Message("assistant", "") if index else turn, tool_calls=[call]))
            if waiting := results_by_id[call.id] or results_by_id[None]:
                arranged.append(waiting.popleft())
        arranged += itertools.chain.from_iterable(results_by_id.values())
    return arranged


def _alternating(chat: Chat) -> list[Message]:
    """The user begins, the roles alternate, and calls and results come only in pairs within the assistant's turn."""
    last = len(chat.messages) - 1
    kept = [message for index, message in enumerate(chat.messages) if index == last or not _is_silence(message)]
    messages = _merged_runs(_paired(_merged_runs(kept), chat.called_names))
    first = next((index for index, message in enumerate(messages) if message.role != "system"), None)
    if first is not None and messages[first].role == "assistant":
        messages.insert(first, GREETING)
    return list(map(merged, grouped(messages, lambda before, after: (before.role, after.role) == ("tool", "user"))))


def _is_silence(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls and not message.text.strip()


def _merged_runs(messages: list[Message]) -> list[Message]:
    return list(map(merged, grouped(messages, lambda before, after: before.role == after.role != "tool")))


def _paired(messages: list[Message], tool_names: dict[str, str]) -> list[Message]:
    """Results without a call become the user's text, and calls without a result the assistant's."""
    arranged = []
    for turn, *results in with_results(messages):
        if turn.tool_calls and results:
            arranged += [turn, *results]
        elif turn.tool_calls:
            notes = [Message("user", f"(No result from {call.name} for {call.arguments})") for call in turn.tool_calls]
            arranged.append(merged([replace(turn, tool_calls=[]), *notes]))
        else:
            arranged += [result_as_user(each, tool_names) if each.role == "tool" else each for each in (turn, *results)]
    return arranged


def with_results(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the tools' results that follow it."""
    return grouped(messages, lambda _, after: after.role == "tool")
