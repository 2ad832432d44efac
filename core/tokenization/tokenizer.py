"""Text to tokens, and tokens to their bytes."""

import copy
import functools
import inspect
import itertools
import re
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens, render_jinja_template

from heddle.core.errors import StartError, TemplateError, one_line
from heddle.core.tokenization.bounded import TooManyCharacters, TooManyTokens, encode_bounded
from heddle.core.tokenization.convert import VOCABULARY_FILES, read_folder
from heddle.core.tokenization.markup import MarkedText

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level vocabularies
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback


class Tokenizer:
    """One thread at a time may encode: transformers flips a switch in the tokenizer to keep control tokens text."""

    def __init__(self, folder: Path, stand_in: int | None = None) -> None:
        """If the folder has none, one of `stand_in` tokens takes its place, which only writes ids as numbers."""
        self.reads_text = any((folder / name).exists() for name in VOCABULARY_FILES)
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
        self.truncates_left = self._inner.truncation_side == "left"
        self.special = frozenset(token for token, added in self._inner.added_tokens_decoder.items() if added.special)
        self.has_template = bool(self._inner.chat_template)
        self.template_text = str(self._inner.chat_template or "")  # of all its templates, if it has several
        self._added: dict[str, int] = self._inner.added_tokens_encoder
        self._control_pattern = functools.lru_cache(32)(self._compile_control_pattern)
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._bytes: dict[int, bytes] = {}
        # A template's variables share their keywords with options, one of which is the template itself.
        renderers = self._inner.apply_chat_template, render_jinja_template
        self._reserved = {"self", "messages", *(name for f in renderers for name in inspect.signature(f).parameters)}

    def twin(self) -> "Tokenizer":
        """For another thread to encode with. It shares the vocabulary, so it costs little time or memory."""
        backend = tokenizers.Tokenizer(self._backend.model)
        for part in "normalizer", "pre_tokenizer", "post_processor", "decoder":
            setattr(backend, part, getattr(self._backend, part))
        backend.add_tokens([added for _, added in sorted(self._backend.get_added_tokens_decoder().items())])
        twin = copy.copy(self)
        twin._inner = copy.copy(self._inner)
        twin._inner._tokenizer = twin._backend = backend
        twin._control_pattern = functools.lru_cache(32)(twin._compile_control_pattern)
        return twin

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """A raw prompt, in which control tokens count. If it is `bare`, no BOS is added."""
        return self._encode(text, bare=bare)["input_ids"]

    def encode_plain(self, text: str) -> list[int]:
        """Adds no token, and finds no control token in the text."""
        return self._inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def encode_for_encoder(self, texts: list[str]) -> tuple[list[int], int]:
        """One text or a pair. Also returns how many tokens have the first type."""
        result = self._inner([texts[0]], texts[1:] or None, return_token_type_ids=True, verbose=False)
        return result["input_ids"][0], result["token_type_ids"][0].count(0)

    def encode_within(self, text: str) -> list[int]:
        """As in the middle of a longer text, where SentencePiece adds no space."""
        before, whole = (self._backend.encode(each, add_special_tokens=False).ids for each in ("\0", f"\0{text}"))
        return whole[len(before) :]

    def control_token(self, text: str) -> int | None:
        return self._added.get(text)

    def offsets_in(self, text: str, bare: bool = False) -> list[int]:
        """The character at which each of a raw prompt's tokens starts."""
        spans = self._encode(text, with_offsets=True, bare=bare)["offset_mapping"]
        # Some tokenizers leave a token's leading space out of its span, and the tokens that they add have none.
        starts = (min(start, before) for (start, _), (_, before) in zip(spans, [(0, 0), *spans], strict=False))
        return list(itertools.accumulate(starts, max))

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        open_reply: bool,
        continue_last: bool,
        template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        markers: tuple[str, ...] = (),
        prefill: MarkedText | None = None,
        max_tokens: int | None = None,
    ) -> list[int]:
        """A control token that any value or key spells stays text, except in the markup of a MarkedText.

        Control tokens are the special tokens, and the added ones that the template, the markup or `markers` hold.
        A `prefill` follows all that the template writes. A text far beyond `max_tokens` raises TooManyTokens.
        """
        if reserved := sorted(self._reserved & variables.keys()):
            raise TemplateError(f"chat_template_kwargs may not set {reserved[0]!r}")
        try:
            markup = frozenset(markers) | _markup_in(messages)
            controls = self._control_pattern(self._inner.get_chat_template(template, tools), markup)
            text = self._inner.apply_chat_template(
                _guarded(messages, controls),
                tools=_guarded(tools, controls),
                chat_template=template,
                add_generation_prompt=open_reply,
                continue_final_message=continue_last,
                tokenize=False,
                **_guarded(variables, controls),
            )
            if prefill:
                text = _without_opening(text, prefill) + _guarded(prefill, controls)
            return encode_bounded(functools.partial(encode_marked_chat, self._inner), text, max_tokens)
        except (TooManyTokens, TooManyCharacters):
            raise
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

    def _compile_control_pattern(self, template: str, markup: frozenset[str]) -> re.Pattern[str]:
        """Matches what has to be set apart in a text so that no control token comes of it."""
        written = "\0".join(markup)
        in_markup = [token for token in self._added if token in written and not token.isspace()]
        controls = sorted({*self._inner._get_control_tokens(template), *in_markup}, key=len, reverse=True)
        return re.compile("|".join(map(self._guard_of, controls)) or "(?!)")

    def _guard_of(self, control: str) -> str:
        """The whole token, or its first character if the vocabulary would make the token from its plain text too."""
        if len(control) > 1 and self._added[control] in self._inner._encode_without_added_tokens(f"\n{control}"):
            return f"{re.escape(control[0])}(?={re.escape(control[1:])})"
        return re.escape(control)

    def _encode(self, text: str, with_offsets: bool = False, bare: bool = False) -> Any:
        bare = bare or bool(self._inner.bos_token and text.startswith(self._inner.bos_token))
        options = dict(return_offsets_mapping=with_offsets, return_attention_mask=False, verbose=False)
        return self._inner(text, add_special_tokens=not bare, **options)

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


def _markup_in(messages: list[dict[str, Any]]) -> frozenset[str]:
    texts = (message["content"] for message in messages if isinstance(message.get("content"), MarkedText))
    return frozenset(piece.text for text in texts for piece in text.pieces if piece.is_markup)


def _guarded(value: Any, controls: re.Pattern[str]) -> Any:
    """With transformers' marks around the control tokens that are to stay text. It would itself pass over keys."""
    if isinstance(value, MarkedText):
        return "".join(piece.text if piece.is_markup else _guarded(piece.text, controls) for piece in value.pieces)
    if isinstance(value, dict):
        return {_guarded(key, controls): _guarded(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_guarded(item, controls) for item in value]
    return mark_control_tokens(value, controls)


def _without_opening(prompt: str, prefill: MarkedText) -> str:
    """The prompt, less a marker at its end with which the prefill begins anyway."""
    first = next(piece for piece in prefill.pieces if piece.text.strip())
    if first.is_markup and prompt.rstrip().endswith(first.text):
        return prompt.rstrip().removesuffix(first.text)
    return prompt


def _numbers(count: int) -> Any:
    """A stand-in tokenizer, which writes each id as its number."""
    words = tokenizers.models.WordLevel({str(token): token for token in range(count)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
