"""How a chat becomes tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from heddle.api.job import Chat
from heddle.core.errors import StartError, one_line, suggestion

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer


class Vocabulary(Struct, frozen=True):
    """The model's tokenizer, for a template that is a function."""

    encode: Callable[[str], list[int]]  # one text by itself: adds no token, and finds no control token in it
    bos: int | None
    eos: int | None


class Template(Struct, frozen=True):
    """`render` is Jinja text as transformers takes it, or a function that may raise TemplateError."""

    render: str | Callable[[Chat, Vocabulary], list[int]]
    end_of_turn: str | None = None  # ends an answer, beside the model's own end tokens
    add_bos: bool = False  # start Jinja's text with what the tokenizer puts before a raw prompt


def choose_template(name: str, named: dict[str, Template]) -> Template:
    if name in named:
        return named[name]
    try:
        return Template(Path(name).expanduser().read_text("utf-8-sig"))
    except FileNotFoundError:
        known = f"is neither a file nor one of {', '.join(named) or 'the names that plugins give'}"
        raise StartError(f"--chat-template {name} {known}{suggestion(name, named)}.") from None
    except (OSError, ValueError) as error:
        raise StartError(f"--chat-template {name} cannot be read: {one_line(error)}.") from None


def render(template: Template | None, chat: Chat, tokenizer: "Tokenizer") -> list[int]:
    """None stands for the model's own template."""
    text = template.render if template else None
    if callable(text):
        return text(chat, Vocabulary(tokenizer.encode_plain, tokenizer.start_token, tokenizer.end_token))
    tokens = tokenizer.encode_chat(
        msgspec.to_builtins(chat.messages),
        chat.variables,
        open_reply=chat.open_reply,
        continue_last=chat.continue_last,
        template=text,
    )
    return tokenizer.encode("") + tokens if template and template.add_bos else tokens
