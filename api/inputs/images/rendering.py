"""Gets a chat's images through a Jinja template, and puts each one's tokens in place of its placeholder."""

import itertools
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from heddle.core.errors import TemplateError
from heddle.core.tokenization.markup import AS_TEXT_START, ImageMark, MarkedText, Piece
from heddle.core.vision.families.base import ImageLayout

Messages = list[dict[str, Any]]  # as Jinja gets them
Render = Callable[[Messages], str]


def control_texts(layout: ImageLayout) -> tuple[str, ...]:
    """They hold the tokens that no client's text may become, whether or not the tokenizer calls those special."""
    return layout.markup, layout.expand(1, 1).text


def render_with_images(render: Render, messages: Messages, placeholder: str) -> tuple[str, list[int]]:
    """The text, and the images' indices in the order in which it has them.

    Images are parts of the content, as for transformers' processors. If the template loses those of tools' results, or
    those of users too, they are markup within the text.
    """
    marks = {mark.index: mark for message in messages for mark in _images_of(message)}
    if not marks:
        return render(messages), []
    roles = {message["role"] for message in messages if _images_of(message)}
    for with_parts in (roles, {"user"}) if len(roles) > 1 else (roles,):
        with suppress(TemplateError):
            parted = [_with_parts(message) if message["role"] in with_parts else message for message in messages]
            return _expanded(render, parted, marks, placeholder)
    return _expanded(render, messages, marks, placeholder)


def _expanded(
    render: Render, messages: Messages, marks: dict[int, ImageMark], placeholder: str
) -> tuple[str, list[int]]:
    unguarded = re.compile(f"(?<!{AS_TEXT_START}){re.escape(placeholder)}")
    first, *rest = unguarded.split(render(_written(messages, None)))
    if len(rest) != len(marks):
        raise TemplateError(f"it writes {placeholder} {len(rest)} times, and the chat's images are {len(marks)}")
    # All placeholders look alike, so the chat is rendered again with a number in place of each image.
    tag = f"{secrets.randbits(64):020}"
    numbered = render(_written(messages, tag))
    # A template that prints a list of parts escapes the guards, so a client's text could pass for a placeholder.
    if unguarded.search(numbered):
        raise TemplateError(f"it writes {placeholder} where the chat has no image")
    order = [int(number) for number in re.findall(rf"{tag}(\d+)-", numbered)]
    if sorted(order) != sorted(marks):
        raise TemplateError("it leaves out or repeats some of the chat's images")
    return first + "".join(marks[index].expansion + text for index, text in zip(order, rest, strict=True)), order


def _images_of(message: dict[str, Any]) -> list[ImageMark]:
    return message["content"].images if isinstance(message["content"], MarkedText) else []


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not _images_of(message):
        return message
    parts: list[dict[str, Any]] = []
    for mark, pieces in itertools.groupby(message["content"].pieces, lambda piece: piece.image):
        text = MarkedText(list(pieces))
        if mark or text.text:
            parts.append({"type": "image", "image": mark} if mark else {"type": "text", "text": text})
    return message | {"content": parts}


def _written(messages: Messages, tag: str | None) -> Messages:
    """With a `tag`, each image becomes a text of that and its index."""

    def number(mark: ImageMark) -> str:
        return f"{tag}{mark.index}-"

    def part_of(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        return {"type": "text", "text": number(part["image"])} if tag else {"type": "image"}

    def content_of(content: MarkedText | list[dict[str, Any]]) -> Any:
        if isinstance(content, list):
            return list(map(part_of, content))
        return MarkedText([Piece(number(each.image)) if tag and each.image else each for each in content.pieces])

    return [message | {"content": content_of(message["content"])} for message in messages]
