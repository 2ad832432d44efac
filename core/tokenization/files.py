"""The names of the files that make up a tokenizer."""

from pathlib import Path

KIMI_FILE = "tiktoken.model"
TEKKEN_FILE = "tekken.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
    *(KIMI_FILE, TEKKEN_FILE),
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TEMPLATE_SETTINGS = "tokenizer_config.json", "chat_template.json", "processor_config.json"  # in order of preference

# What else is read of a tokenizer's folder, but for the chat templates.
_SETTINGS_FILES = "special_tokens_map.json", "added_tokens.json", "config.json", "merges.txt", "modules.json"


def is_tekken(file: Path) -> bool:
    """Mistral also names them with a date, as in tekken_240911.json."""
    return "tekken" in file.name and file.suffix == ".json"


def tokenizer_files(path: Path) -> list[Path]:
    """The files that the tokenizer at `path`, a file or a folder, may depend on. Some may not exist."""
    if not path.is_dir() and path.suffix != ".json":
        return [path]
    folder = path if path.is_dir() else path.parent
    files = [*(folder / name for name in VOCABULARY_FILES + _SETTINGS_FILES), *template_files(folder)]
    return [path, *files] if is_tekken(path) else files


def template_files(folder: Path) -> list[Path]:
    """The files that a folder's templates depend on. Some may not exist."""
    names = "chat_template.jinja", *TEMPLATE_SETTINGS
    return [*(folder / name for name in names), *sorted(folder.glob(NAMED_TEMPLATES))]
