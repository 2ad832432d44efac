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
from heddle.core.weights.files import read_json, unreadable

# Llama 3's file lacks its 256 control tokens. These are Llama 3.1's, whose ids Llama 3 shares where it has them.
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA_3 = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]
_ENDS = (
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<eos>",
)
_CONTROL, _USER_DEFINED = 3, 4  # types of token in GGUF
_PHI_3_PLAIN = "<unk>", "<s>", "<|endoftext|>"  # its other control tokens swallow the whitespace after them


class _Ranks(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(file: str) -> dict[bytes, int]:
        return {
            base64.b64decode(token): int(rank)
            for token, rank in map(bytes.split, Path(file).read_bytes().strip().splitlines())
        }


def read_folder(folder: Path) -> Any:
    """The Llama repositories of 2023 leave BOS to a default that has since changed, and some name it ""."""
    file, options = folder / "tokenizer_config.json", dict(trust_remote_code=False, local_files_only=True)
    if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
        config = read_json(file, dict[str, Any]) if file.exists() else {}
        if config.get("tokenizer_class", "LlamaTokenizer").lower().startswith("llamatokenizer"):
            usual = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_bos_token=True)
            return LlamaTokenizer.from_pretrained(
                folder, **{key: usual[key] for key in usual if config.get(key) in (None, "")}
            )
    return AutoTokenizer.from_pretrained(folder, **options)


def read_tokenizer(path: Path) -> Any:
    if path.is_dir() and not any((path / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
        path /= "tokenizer.model"
    try:
        if path.suffix == ".gguf":
            return _from_gguf(path)
        if path.is_dir() or path.suffix == ".json":
            return read_folder(path if path.is_dir() else path.parent)
        if path.read_bytes().startswith(b"\n"):  # a protocol buffer's first field
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy(path, Path(folder, "tokenizer.model"))
                return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
        inner = _Ranks(str(path), extra_special_tokens=[f"<|{name}|>" for name in _LLAMA_3]).converted()
        return _finished(inner, dict(bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>", add_bos_token=True))
    except StartError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise unreadable(path, error) from None


def end_tokens(tokenizer: Any) -> list[int]:
    """For formats that list few or none."""
    known = tokenizer.added_tokens_encoder
    return [known[name] for name in (tokenizer.eos_token, *_ENDS) if name in known]


def _finished(inner: Any, config: dict[str, Any]) -> Any:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, **config)
    tokenizer.add_bos_token = bool(config.get("add_bos_token"))
    return tokenizer


def _from_gguf(file: Path) -> Any:
    from transformers.integrations.gguf import gguf_tokenizer_mapping as gguf

    architecture, fields, config = gguf.get_gguf_tokenizer(str(file))
    tokens, types = fields["tokens"], fields.get("token_type") or ()
    while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):  # for the output layer's spare rows
        tokens.pop()
    if fields["tokenizer_type"] == "gpt2":
        name, vocabulary = fields.get("pre_tokenizer_type", "default"), {text: at for at, text in enumerate(tokens)}
        whole_words = name in ("llama3", "llama-v3", "llama-bpe", "tekken")
        inner = Tokenizer(models.BPE(vocabulary, gguf.get_merges(fields), ignore_merges=whole_words))
        _split_as(inner, name, gguf.GGUF_PRE_TOKENIZER_SPLITS.get(name), file)
        config = {"add_bos_token": whole_words} | config
    else:
        inner = gguf.select_tokenizer_builder(architecture, fields["tokenizer_type"])(fields).backend_tokenizer
        if isinstance(
            inner.pre_tokenizer, pre_tokenizers.Metaspace
        ):  # as in training, each stretch of text has a space
            inner.pre_tokenizer.prepend_scheme = "always" if fields.get("add_prefix_space", True) else "never"
    for text, kind in zip(tokens, types, strict=False):
        if kind in (_CONTROL, _USER_DEFINED) and inner.token_to_id(text) is not None:
            strips = (
                architecture == "phi3"
                and not isinstance(inner.decoder, decoders.ByteLevel)
                and text not in _PHI_3_PLAIN
            )
            token = AddedToken(text, normalized=False, special=kind == _CONTROL, rstrip=strips)
            (inner.add_special_tokens if kind == _CONTROL else inner.add_tokens)([token])
    return _finished(inner, {name: value for name, value in config.items() if name != "pad_token"})


def _split_as(inner: Any, name: str, pattern: str | None, file: Path) -> None:
    """The file only names its way of splitting text, so an unknown name is refused."""
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif name in ("smollm", "starcoder", "refact"):
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif name != "gpt-2":
        raise StartError(f"{file} splits text as {name!r}, which is unknown: name its source model with --tokenizer.")
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if "qwen" in name:
        inner.normalizer = normalizers.NFC()
