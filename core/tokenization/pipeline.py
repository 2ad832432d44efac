"""Sets up the steps around a vocabulary, in a tokenizer of the tokenizers library."""

from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def set_sentencepiece_spaces(tokenizer: Any, adds_space: bool) -> None:
    """SentencePiece and llama.cpp add their space even to a text that begins with one, which Metaspace does not.

    As in training, the text after each special token gets that space too.
    """
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "\u2581")]
    decoding = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.insert(0, normalizers.Prepend("\u2581"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = decoders.Sequence(decoding)


def split_by(*patterns: str) -> Any:
    """The pre-tokenizer of a byte-level vocabulary whose words regular expressions find, one after another."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, to_bytes])


def wrapped(tokenizer: Any, settings: dict[str, Any]) -> Any:
    """In the one class of transformers that keeps all the steps as they are."""
    result = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
    result.add_bos_token = bool(settings.get("add_bos_token"))
    return result
