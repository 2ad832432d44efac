"""Builds transformers' tokenizer from a bare `tokenizer.model`, or from a GGUF file."""

import base64
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.gguf import gguf_tokenizer_mapping as gguf

from heddle.core.errors import StartError
from heddle.core.weights.files import unreadable

# Llama 3's file lacks its 256 control tokens. These are Llama 3.1's, whose ids Llama 3 shares where it has them.
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA_3 = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]
_ENDS = "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"


class _Ranks(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(file: str) -> dict[bytes, int]:
        return {
            base64.b64decode(token): int(rank)
            for token, rank in map(bytes.split, Path(file).read_bytes().strip().splitlines())
        }


def read_tokenizer(path: Path) -> Any:
    if path.is_dir() and not any((path / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
        path /= "tokenizer.model"
    try:
        if path.suffix == ".gguf":
            return _from_gguf(path)
        if path.is_dir() or path.suffix == ".json":
            return AutoTokenizer.from_pretrained(path if path.is_dir() else path.parent, trust_remote_code=False)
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
    """The file only names its way of splitting text, and not its normalizer, so an unknown name is refused."""
    architecture, fields, config = gguf.get_gguf_tokenizer(str(file))
    inner, name = gguf.convert_gguf_tokenizer(architecture, fields)[0], fields.get("pre_tokenizer_type", "default")
    if fields["tokenizer_type"] != "gpt2":
        if fields.get("add_prefix_space") is False and isinstance(inner.pre_tokenizer, pre_tokenizers.Metaspace):
            inner.pre_tokenizer.prepend_scheme = "never"
    elif name in ("smollm", "starcoder", "refact"):
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    elif "qwen" in name and name in gguf.GGUF_PRE_TOKENIZER_SPLITS:
        inner.normalizer = normalizers.NFC()
    elif name in ("llama3", "llama-v3", "llama-bpe", "tekken"):
        inner.model.ignore_merges, config = True, {"add_bos_token": True} | config
    elif name != "gpt-2" and name not in gguf.GGUF_PRE_TOKENIZER_SPLITS:
        raise StartError(f"{file} splits text as {name!r}, which is unknown: name its source model with --tokenizer.")
    return _finished(inner, config)
