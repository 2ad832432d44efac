"""Builds transformers' tokenizer from a folder, a bare `tokenizer.model` or a GGUF file."""

import base64
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from heddle.core.errors import StartError
from heddle.core.weights.files import read_optional_json, unreadable

# Llama 3's file lacks its 256 special tokens. These are Llama 3.1's, whose ids Llama 3 shares where it has them.
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA_3_SPECIAL_TOKENS = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]
_END_TOKENS = (
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<eos>",
)
# What transformers may read of a tokenizer's folder.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
_LLAMA_DEFAULTS = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_bos_token=True)

# GGUF's token types.
_CONTROL = 3
_USER_DEFINED = 4
_PHI_3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"  # Phi-3's other special tokens swallow the whitespace after them


class _LocalTikTokenConverter(TikTokenConverter):
    """Reads the file itself, so that tiktoken need not be installed."""

    @staticmethod
    def load_tiktoken_bpe(file: str) -> dict[bytes, int]:
        pairs = (line.split() for line in Path(file).read_bytes().strip().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in pairs}


def read_folder(folder: Path) -> Any:
    if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
        settings = read_optional_json(folder / "tokenizer_config.json")
        if settings.get("tokenizer_class", "LlamaTokenizer").lower().startswith("llamatokenizer"):
            # The Llama repositories of 2023 leave BOS to a default that has since changed, and some name it "".
            unset = {key: value for key, value in _LLAMA_DEFAULTS.items() if settings.get(key) in (None, "")}
            return LlamaTokenizer.from_pretrained(folder, **unset)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def read_tokenizer(path: Path) -> Any:
    """`path` is a folder, a JSON file that stands for its folder, a GGUF file or a `tokenizer.model`."""
    if path.is_dir() and not any((path / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
        path /= "tokenizer.model"
    try:
        if path.suffix == ".gguf":
            return _from_gguf(path)
        if path.is_dir() or path.suffix == ".json":
            return read_folder(path if path.is_dir() else path.parent)
        if path.read_bytes().startswith(b"\n"):  # a protocol buffer's first field
            return _from_sentencepiece(path)
        return _from_tiktoken(path)
    except StartError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise unreadable(path, error) from None


def tokenizer_files(path: Path) -> list[Path]:
    """The files that the result of `read_tokenizer(path)` may depend on. Some may not exist."""
    if path.is_dir():
        return sorted(path.iterdir())
    if path.suffix == ".json":
        return [path, *(path.with_name(name) for name in _TOKENIZER_FILES)]
    return [path]


def end_tokens(tokenizer: Any) -> list[int]:
    """The vocabulary's well-known end tokens, for formats that list few or none."""
    added = tokenizer.added_tokens_encoder
    return [added[name] for name in (tokenizer.eos_token, *_END_TOKENS) if name in added]


def _from_sentencepiece(file: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def _from_tiktoken(file: Path) -> Any:
    """Llama 3's `tokenizer.model`."""
    special_tokens = [f"<|{name}|>" for name in _LLAMA_3_SPECIAL_TOKENS]
    tokenizer = _LocalTikTokenConverter(str(file), extra_special_tokens=special_tokens).converted()
    return _wrapped(tokenizer, dict(bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>", add_bos_token=True))


def _from_gguf(file: Path) -> Any:
    from transformers.integrations.gguf import gguf_tokenizer_mapping as gguf

    architecture, fields, settings = gguf.get_gguf_tokenizer(str(file))
    tokens = fields["tokens"]
    while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):  # these only stand for the LM head's spare rows
        tokens.pop()
    if fields["tokenizer_type"] == "gpt2":
        pre_tokenizer = fields.get("pre_tokenizer_type", "default")
        like_llama_3 = pre_tokenizer in ("llama3", "llama-v3", "llama-bpe", "tekken")
        vocabulary = {text: token for token, text in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(vocabulary, gguf.get_merges(fields), ignore_merges=like_llama_3))
        _set_pre_tokenizer(tokenizer, pre_tokenizer, gguf.GGUF_PRE_TOKENIZER_SPLITS.get(pre_tokenizer), file)
        settings = {"add_bos_token": like_llama_3} | settings
    else:
        tokenizer = gguf.select_tokenizer_builder(architecture, fields["tokenizer_type"])(fields).backend_tokenizer
        if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
            # As in training, the text after each special token begins with a space too.
            tokenizer.pre_tokenizer.prepend_scheme = "always" if fields.get("add_prefix_space", True) else "never"
    _add_gguf_tokens(tokenizer, architecture, tokens, fields.get("token_type") or [])
    return _wrapped(tokenizer, {name: value for name, value in settings.items() if name != "pad_token"})


def _set_pre_tokenizer(tokenizer: Any, name: str, pattern: str | None, file: Path) -> None:
    """A GGUF file only names its way of splitting text, so an unknown name is refused."""
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif name in ("smollm", "starcoder", "refact"):
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif name != "gpt-2":
        raise StartError(f"{file} splits text as {name!r}, which is unknown: name its source model with --tokenizer.")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if "qwen" in name:
        tokenizer.normalizer = normalizers.NFC()


def _add_gguf_tokens(tokenizer: Any, architecture: str, tokens: list[str], token_types: list[int]) -> None:
    """Registers the control and user-defined tokens, so that they are matched whole."""
    strips_whitespace = architecture == "phi3" and not isinstance(tokenizer.decoder, decoders.ByteLevel)
    for text, token_type in zip(tokens, token_types, strict=False):
        if token_type not in (_CONTROL, _USER_DEFINED) or tokenizer.token_to_id(text) is None:
            continue
        rstrip = strips_whitespace and text not in _PHI_3_UNSTRIPPED
        if token_type == _CONTROL:
            tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True, rstrip=rstrip)])
        else:
            tokenizer.add_tokens([AddedToken(text, normalized=False, special=False, rstrip=rstrip)])


def _wrapped(tokenizer: Any, settings: dict[str, Any]) -> Any:
    """Wraps a tokenizer of the tokenizers library in transformers' class."""
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
    wrapped.add_bos_token = bool(settings.get("add_bos_token"))
    return wrapped
