"""Opens the tokenizer and the chat template that a LoRA adapter was saved with."""

from pathlib import Path

from heddle.core.errors import StartError
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.weights.conversion import adapter_tokenizer_folder
from heddle.core.weights.files import read_optional_json

SAMPLE_TEXT = "Two tokenizers' ids for 12 words, naïve or 漢字, have to be the same.\n"


def open_adapter_tokenizer(adapter: Path, model_folder: Path, base: Tokenizer) -> Tokenizer:
    """The base model's own, unless the adapter's differs. Most adapters are saved with a mere copy of it."""
    folder = adapter_tokenizer_folder(adapter, model_folder) if base.reads_text else model_folder
    if folder == model_folder:
        return base
    tokenizer = Tokenizer(folder)
    _check_vocabulary(adapter, tokenizer, base)
    return base if _behavior(tokenizer) == _behavior(base) else tokenizer


def _behavior(tokenizer: Tokenizer) -> tuple[object, ...]:
    sample = tokenizer.encode(f" {SAMPLE_TEXT}")
    return tokenizer.template_text, tokenizer.start_token, tokenizer.end_token, sample


def _check_vocabulary(adapter: Path, tokenizer: Tokenizer, base: Tokenizer) -> None:
    """An adapter has no embeddings for new tokens, and its answers are decoded with the base model's tokenizer."""
    if tokenizer.encode_plain(SAMPLE_TEXT) != base.encode_plain(SAMPLE_TEXT):
        raise StartError(f"The adapter in {adapter} has another tokenizer than the model: serve its own base model.")
    settings = read_optional_json(adapter / "tokenizer_config.json")
    unused = [settings.get("pad_token"), settings.get("image_token")]  # no chat that is served has these
    for token in sorted({*tokenizer.special, *range(base.size, tokenizer.size)}):
        text = tokenizer.spell([token])
        is_new = token >= base.size or text != base.spell([token])
        if is_new and (text not in unused or token == tokenizer.end_token):
            raise StartError(
                f"The adapter in {adapter} adds the token {text!r}, which the model lacks: merge the adapter with PEFT."
            )
