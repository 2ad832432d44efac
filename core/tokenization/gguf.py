"""Builds the tokenizer that a GGUF file describes, so that it gives the ids that llama.cpp gives."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from heddle.core.errors import StartError
from heddle.core.tokenization import patterns
from heddle.core.tokenization.chat_templates import read_chat_templates
from heddle.core.tokenization.pipeline import set_sentencepiece_spaces, split_by, wrapped
from heddle.core.weights.formats.gguf import ollama
from heddle.core.weights.formats.gguf.model import GGUFModel

# GGUF's token types.
_CONTROL = 3
_USER_DEFINED = 4
_PHI_3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"  # Phi-3's other special tokens swallow the whitespace after them
# With these pre-tokenizers a BOS is the default.
_LIKE_LLAMA_3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "tekken"
_WHOLE_WORDS = *_LIKE_LLAMA_3, "glm4", "kimi-k2"  # a word that is a token is not merged from its bytes
_GEMMA_3_IMAGE = "<image_soft_token>"
# The converter takes the special flag off these, so that llama.cpp prints them.
_GEMMA_4_SPECIAL = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
)


def read_gguf_tokenizer(file: Path) -> Any:
    from transformers.integrations.gguf import gguf_tokenizer_mapping as gguf

    architecture, fields, settings = gguf.get_gguf_tokenizer(str(file))
    tokens = fields["tokens"]
    while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):  # these only stand for the LM head's spare rows
        tokens.pop()
    if architecture == "gemma3":
        _restore_gemma_3_image_token(tokens, fields.get("token_type") or [])
    pre_tokenizer = ollama.pre_tokenizer(architecture, fields.get("pre_tokenizer_type", "default"))
    kind = "gemma4" if pre_tokenizer == "gemma4" else fields["tokenizer_type"]
    if kind == "gpt2":
        vocabulary = {text: token for token, text in enumerate(tokens)}
        whole_words = pre_tokenizer in _WHOLE_WORDS
        tokenizer = Tokenizer(models.BPE(vocabulary, gguf.get_merges(fields), ignore_merges=whole_words))
        _set_pre_tokenizer(tokenizer, pre_tokenizer, file)
        settings.setdefault("add_bos_token", pre_tokenizer in _LIKE_LLAMA_3)
    else:
        tokenizer = gguf.select_tokenizer_builder(architecture, kind)(fields).backend_tokenizer
    if kind == "llama":
        set_sentencepiece_spaces(tokenizer, fields.get("add_prefix_space", True))
        for name, default in ("bos_token", tokens[1]), ("eos_token", tokens[2]):
            settings[name] = settings[name] or default
    if kind == "gemma4":
        settings["add_bos_token"] = True  # as in llama.cpp, whatever the file says
    if not GGUFModel([file]).get("pooling_type"):
        settings.pop("add_eos_token", None)  # it would end each prompt before its answer
    _add_tokens(tokenizer, architecture, tokens, fields.get("token_type") or [])
    settings["chat_template"] = read_chat_templates(file)
    return wrapped(tokenizer, {name: value for name, value in settings.items() if name != "pad_token"})


def _restore_gemma_3_image_token(tokens: list[str], token_types: list[int]) -> None:
    """Most files end just before it, and have no embedding for it. It needs none, so an unused token gives its id."""
    unused = [token for token, text in enumerate(tokens[: len(token_types)]) if text.startswith("<unused")]
    if unused and _GEMMA_3_IMAGE not in tokens:
        tokens[unused[-1]] = _GEMMA_3_IMAGE
        token_types[unused[-1]] = _CONTROL


def _set_pre_tokenizer(tokenizer: Any, name: str, file: Path) -> None:
    """A GGUF file only names its way of splitting text, so an unknown name is refused."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as KNOWN

    splits = KNOWN | {"glm4": KNOWN["llama3"], "kimi-k2": patterns.KIMI}
    gpt_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name in splits:
        tokenizer.pre_tokenizer = split_by(splits[name])
    elif name == "deepseek-v3":
        tokenizer.pre_tokenizer = split_by(*patterns.DEEPSEEK_V3)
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
    added = []
    for text, token_type in zip(tokens, token_types, strict=False):
        if token_type in (_CONTROL, _USER_DEFINED) and tokenizer.token_to_id(text) is not None:
            special = token_type == _CONTROL or text in _GEMMA_4_SPECIAL
            rstrip = strips_whitespace and text not in _PHI_3_UNSTRIPPED
            added.append(AddedToken(text, normalized=False, special=special, rstrip=rstrip))
    tokenizer.add_tokens(added)
