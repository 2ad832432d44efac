"""Reads the vocabularies that are ranked byte strings, as tiktoken has them: Llama 3's, Kimi's and Mistral's Tekken."""

import base64
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import TikTokenConverter

from heddle.core.errors import StartError
from heddle.core.tokenization import patterns
from heddle.core.tokenization.files import KIMI_FILE
from heddle.core.tokenization.pipeline import wrapped
from heddle.core.weights.files import read_json, unreadable

# Llama 3's file lacks its 256 special tokens. These are Llama 3.1's, whose ids Llama 3 shares where it has them.
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA_3_SPECIAL_TOKENS = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]
_KIMI_ADDED_TOKENS = 256
# Up to version 7, a Tekken file may leave its special tokens out, as Mistral NeMo's does.
_EARLY_TEKKEN_VERSIONS = "v3", "v7"
_EARLY_TEKKEN_SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]


class _TekkenConfig(Struct):
    pattern: str
    version: str
    default_vocab_size: int
    default_num_special_tokens: int


class _TekkenToken(Struct):
    token_bytes: str


class _SpecialToken(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_SpecialToken] | None = None


class _LocalConverter(TikTokenConverter):
    """Reads the file itself, so that tiktoken need not be installed."""

    @staticmethod
    def load_tiktoken_bpe(file: str) -> dict[bytes, int]:
        pairs = (line.split() for line in Path(file).read_bytes().strip().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in pairs}


def read_llama_3(file: Path) -> Any:
    special_tokens = [f"<|{name}|>" for name in _LLAMA_3_SPECIAL_TOKENS]
    tokenizer = _LocalConverter(str(file), extra_special_tokens=special_tokens).converted()
    return wrapped(tokenizer, dict(bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>", add_bos_token=True))


def is_kimis(folder: Path, settings: dict[str, Any]) -> bool:
    """Its pattern for words is only in its own code, which is never run, so that code's name has to vouch for it."""
    return "tokenization_kimi.TikTokenTokenizer" in str(settings.get("auto_map")) and (folder / KIMI_FILE).exists()


def read_kimi(folder: Path, settings: dict[str, Any]) -> Any:
    """`settings` are those of `tokenizer_config.json`, which names some of the ids that follow the ranks."""
    tokenizer = _LocalConverter(str(folder / KIMI_FILE), patterns.KIMI).converted()
    named = settings.get("added_tokens_decoder") or {}
    first = tokenizer.get_vocab_size()
    entries = (
        named.get(str(token), {"content": f"<|reserved_token_{token}|>"})
        for token in range(first, first + _KIMI_ADDED_TOKENS)
    )
    tokenizer.add_tokens(
        [AddedToken(entry["content"], special=entry.get("special", True), normalized=False) for entry in entries]
    )
    for token, entry in named.items():
        if tokenizer.token_to_id(entry["content"]) != int(token):
            raise StartError(
                f"{folder / 'tokenizer_config.json'} gives {entry['content']!r} the id {token}, "
                f"which does not fit the {first} tokens of {KIMI_FILE}."
            )
    ends = {name: settings.get(name) for name in ("bos_token", "eos_token")}
    return wrapped(
        tokenizer, {name: each["content"] if isinstance(each, dict) else each for name, each in ends.items()}
    )


def read_tekken(file: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    tekken: _Tekken = read_json(file, _Tekken)
    config = tekken.config
    if tekken.special_tokens is None:
        if config.version not in _EARLY_TEKKEN_VERSIONS:
            raise StartError(f"{file} lacks its special_tokens, which Tekken's version {config.version} has to list.")
        tekken.special_tokens = [_SpecialToken(*each) for each in enumerate(_EARLY_TEKKEN_SPECIAL_TOKENS)]
    special, ordinary = config.default_num_special_tokens, len(tekken.vocab)
    if len(tekken.special_tokens) > special or not special + 256 <= config.default_vocab_size <= special + ordinary:
        raise StartError(
            f"{file} has {ordinary} ordinary and {len(tekken.special_tokens)} special tokens, which do not fit its "
            f"default_vocab_size of {config.default_vocab_size} and default_num_special_tokens of {special}."
        )
    with tempfile.NamedTemporaryFile() as completed:  # the converter takes only a file
        Path(completed.name).write_bytes(msgspec.json.encode(tekken))
        try:
            tokenizer = MistralConverter(completed.name).converted()
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise unreadable(file, error) from None
    return wrapped(tokenizer, dict(bos_token="<s>", eos_token="</s>", add_bos_token=True))
