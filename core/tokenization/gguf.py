"""Builds the tokenizer that a GGUF file describes, so that it gives the ids that llama.cpp gives."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from heddle.core.errors import StartError
from heddle.core.tokenization.chat_templates import read_chat_templates
from heddle.core.tokenization.pipeline import set_sentencepiece_spaces, split_by, wrapped

# GGUF's token types.
_CONTROL = 3
_USER_DEFINED = 4
_PHI_3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"  # Phi-3's other special tokens swallow the whitespace after them
# With these pre-tokenizers a word that is a token is not merged from its bytes, and a BOS is the default.
_LIKE_LLAMA_3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "tekken"


def read_gguf_tokenizer(file: Path) -> Any:
    from transformers.integrations.gguf import gguf_tokenizer_mapping as gguf

    architecture, fields, settings = gguf.get_gguf_tokenizer(str(file))
    tokens = fields["tokens"]
    while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):  # these only stand for the LM head's spare rows
        tokens.pop()
    if fields["tokenizer_type"] == "gpt2":
        pre_tokenizer = fields.get("pre_tokenizer_type", "default")
        like_llama_3 = pre_tokenizer in _LIKE_LLAMA_3
        vocabulary = {text: token for token, text in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(vocabulary, gguf.get_merges(fields), ignore_merges=like_llama_3))
        _set_pre_tokenizer(tokenizer, pre_tokenizer, gguf.GGUF_PRE_TOKENIZER_SPLITS.get(pre_tokenizer), file)
        settings = {"add_bos_token": like_llama_3} | settings
    else:
        tokenizer = gguf.select_tokenizer_builder(architecture, fields["tokenizer_type"])(fields).backend_tokenizer
    if fields["tokenizer_type"] == "llama":
        set_sentencepiece_spaces(tokenizer, fields.get("add_prefix_space", True))
        for name, default in ("bos_token", tokens[1]), ("eos_token", tokens[2]):
            settings[name] = settings[name] or default
    _add_tokens(tokenizer, architecture, tokens, fields.get("token_type") or [])
    settings["chat_template"] = read_chat_templates(file)
    return wrapped(tokenizer, {name: value for name, value in settings.items() if name != "pad_token"})


def _set_pre_tokenizer(tokenizer: Any, name: str, pattern: str | None, file: Path) -> None:
    """A GGUF file only names its way of splitting text, so an unknown name is refused."""
    gpt_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if pattern:
        tokenizer.pre_tokenizer = split_by(pattern)
    elif name in ("smollm", "starcoder", "refact"):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt_2])
    elif name == "gpt-2":
        tokenizer.pre_tokenizer = gpt_2
    else:
        raise StartError(f"{file} splits text as {name!r}, which is unknown: name its source model with --tokenizer.")
    tokenizer.decoder = decoders.ByteLevel()
    if "qwen" in name:
        tokenizer.normalizer = normalizers.NFC()


def _add_tokens(tokenizer: Any, architecture: str, tokens: list[str], token_types: list[int]) -> None:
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
