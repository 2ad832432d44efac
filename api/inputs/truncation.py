"""Cuts prompts and texts whose requests ask for that."""

import bisect
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from heddle.api.engine.types import Chat


def last_tokens(tokens: list[int], count: int, bos: int | None, images: Iterable[range] = ()) -> list[int]:
    """A BOS stays in front, since a model that expects one goes astray without it. No image is cut in two."""
    if len(tokens) <= count:
        return tokens
    head = tokens[:1] if tokens[0] == bos and count > 1 else []
    cut = len(tokens) + len(head) - count
    return head + tokens[next((image.stop for image in images if image.start < cut < image.stop), cut) :]


def newest_turns(chat: Chat, fits: Callable[[Chat], bool]) -> Chat:
    """The chat without as few of its oldest turns as it takes to fit, or else with only its last turn.

    System messages stay. A tool's result stays with its call, and that with the question that it serves.
    """
    starts = [index for index, message in enumerate(chat.messages) if message.role in ("user", "assistant")]
    if not starts:
        return chat
    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(_from(chat, start)))
    return _from(chat, starts[first])


def _from(chat: Chat, start: int) -> Chat:
    questions = [index for index in range(start + 1) if chat.messages[index].role == "user"]
    kept = [
        message
        for index, message in enumerate(chat.messages[:start])
        if message.role == "system" or index in questions[-1:]
    ]
    return replace(chat, messages=kept + chat.messages[start:])


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which transformers cuts a pair of texts: the longer loses tokens, until both have to."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
