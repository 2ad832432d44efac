"""Text to tokens, and tokens to their bytes."""

import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

from heddle.core.errors import StartError, TemplateError, one_line
from heddle.core.tokenization.convert import read_folder

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level vocabularies
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback
_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model"


class Tokenizer:
    """One thread at a time may encode: transformers flips a switch in the tokenizer to keep control tokens text."""

    def __init__(self, folder: Path, stand_in: int | None = None) -> None:
        """If the folder has none, one of `stand_in` tokens takes its place, which only writes ids as numbers."""
        self.reads_text = any((folder / name).exists() for name in _FILES)
        if not self.reads_text and not stand_in:
            raise StartError(f"{folder} has no tokenizer.json: name one with --tokenizer.")
        try:
            self._inner = _numbers(stand_in) if stand_in and not self.reads_text else read_folder(folder)
            self._backend = self._inner.backend_tokenizer
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise StartError(f"The tokenizer in {folder} cannot be loaded: {one_line(error)}.") from None
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.start_token: int | None = self._inner.bos_token_id
        self.end_token: int | None = self._inner.eos_token_id
        self.special = frozenset(token for token, added in self._inner.added_tokens_decoder.items() if added.special)
        self.has_template = bool(self._inner.chat_template)
        self.template_text = str(self._inner.chat_template or "")  # of all its templates, if it has several
        self._controls = [self._backend.id_to_token(token) for token in self.special]
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._bytes: dict[int, bytes] = {}
        # A template's variables share their keywords with options, one of which is the template itself.
        renderers = self._inner.apply_chat_template, render_jinja_template
        self._reserved = {"self", "messages", *(name for f in renderers for name in inspect.signature(f).parameters)}

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """A raw prompt, in which control tokens count. If it is `bare`, no BOS is added."""
        return self._encode(text, bare=bare)["input_ids"]

    def encode_plain(self, text: str) -> list[int]:
        """Adds no token, and finds no control token in the text."""
        return self._inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def encode_for_encoder(self, texts: list[str], limit: int | None) -> tuple[list[int], int]:
        """One text or a pair, cut to any `limit`. Also returns how many tokens have the first type."""
        options = dict(truncation=bool(limit), max_length=limit, return_token_type_ids=True, verbose=False)
        result = self._inner([texts[0]], texts[1:] or None, return_attention_mask=False, **options)
        return result["input_ids"][0], result["token_type_ids"][0].count(0)

    def encode_within(self, text: str) -> list[int]:
        """As in the middle of a longer text, where SentencePiece adds no space."""
        before, whole = (self._backend.encode(each, add_special_tokens=False).ids for each in ("\0", f"\0{text}"))
        return whole[len(before) :]

    def control_token(self, text: str) -> int | None:
        return self._inner.added_tokens_encoder.get(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        """A raw prompt's tokens, and the character at which each starts."""
        encoded = self._encode(text, with_offsets=True)
        spans = encoded["offset_mapping"]
        # Some tokenizers leave a token's leading space out of its span, and the tokens that they add have none.
        starts = (min(start, before) for (start, _), (_, before) in zip(spans, [(0, 0), *spans], strict=False))
        return encoded["input_ids"], list(itertools.accumulate(starts, max))

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        open_reply: bool,
        continue_last: bool,
        template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> list[int]:
        """A control token that a message spells stays text."""
        keys = "\n".join(_keys([messages, tools]))  # transformers guards only values
        if control := next((text for text in self._controls if text in keys), None):
            raise TemplateError(f"a key in a tool's schema or arguments may not hold {control}")
        if reserved := sorted(self._reserved & variables.keys()):
            raise TemplateError(f"chat_template_kwargs may not set {reserved[0]!r}")
        try:
            return self._inner.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=open_reply,
                continue_final_message=continue_last,
                sanitize_control_tokens=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(one_line(error)[:500]) from None

    def check_template(self, template: str) -> None:
        """Whether it compiles. What it makes of a chat may depend on the chat."""
        try:
            if not template.strip():
                raise ValueError("it is empty")
            render_jinja_template([], chat_template=template)
        except Exception as error:
            line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
            raise TemplateError(one_line(error) + line) from None

    def bytes_of(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            # It is decoded after another token, since a decoder may treat the first one apart.
            text = self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor))
            piece = self._backend.id_to_token(token) or ""
            if "\ufffd" not in text or "\ufffd" in piece:
                self._bytes[token] = text.encode()
            elif match := _BYTE_PIECE.fullmatch(piece):
                self._bytes[token] = bytes.fromhex(match[1])
            else:
                self._bytes[token] = bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return self._bytes[token]

    def spell(self, tokens: list[int]) -> str:
        """With the control tokens, and as in the middle of a text."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def opening_bytes_of(self, token: int) -> bytes:
        """What the token adds at the start of a text, where SentencePiece drops a space."""
        data = self.bytes_of(token)
        drops_space = data[:1] == b" " and len(self._decode([token])) < len(data.decode(errors="replace"))
        return data[1:] if drops_space else data

    def _encode(self, text: str, with_offsets: bool = False, bare: bool = False) -> Any:
        bare = bare or bool(self._inner.bos_token and text.startswith(self._inner.bos_token))
        return self._inner(text, add_special_tokens=not bare, return_offsets_mapping=with_offsets, verbose=False)

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


def _keys(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _numbers(count: int) -> Any:
    """A stand-in tokenizer, which writes each id as its number."""
    words = tokenizers.models.WordLevel({str(token): token for token in range(count)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
