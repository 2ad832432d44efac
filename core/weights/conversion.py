"""Builds a folder as transformers writes it, for a model that lacks one: a config, a tokenizer, links to the weights.

Such folders are small, and are kept in the user's cache under a hash of what they were made from.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs

from heddle.core.errors import StartError, one_line
from heddle.core.machine import sources_digest
from heddle.core.tokenization.chat_templates import read_chat_templates, template_files
from heddle.core.tokenization.convert import VOCABULARY_FILES, end_tokens, read_tokenizer, tokenizer_files
from heddle.core.tokenization.tiktoken import TEKKEN_FILE
from heddle.core.weights.files import read_optional_json, weight_files
from heddle.core.weights.formats import gguf, meta
from heddle.core.weights.hub import ModelSource

_CHECKSUM = ".checksum"
_CONFIG_PATTERNS = (
    "config*.json",
    "[gqs]*_config.json",  # generation_config.json, quantize_config.json and sentence_bert_config.json
    "hf_quant_config.json",
    "modules.json",
    "?_*",  # the folders of sentence-transformers' modules, such as 1_Pooling
)


def has_config(model: ModelSource) -> bool:
    """GGUF files and Meta's and Mistral's own folders have no `config.json`, so one is derived for them."""
    return _weights_suffix(model) != ".gguf" and not _is_native(model)


def folder_for(model: ModelSource, tokenizer: Path | None, scratch: Path | None = None) -> Path:
    """The folder that workers load from: the model's own if that will do.

    Before the weights are downloaded, one is made in the empty folder `scratch`, and is good only for its other files.
    """
    if has_config(model) and not model.chosen_by_user and not tokenizer:
        return model.folder
    tokenizer = tokenizer or _default_tokenizer(model)
    linked = _files_to_link(model)
    is_gguf = _weights_suffix(model) == ".gguf"
    templates = linked[0] if is_gguf else model.folder
    if scratch:
        _fill(scratch, linked, tokenizer, templates)
        return scratch
    key = _cache_key(linked if is_gguf else linked + template_files(model.folder), tokenizer)
    return _cached(key, lambda folder: _fill(folder, linked, tokenizer, templates))


def adapter_tokenizer_folder(adapter: Path, model_folder: Path) -> Path:
    """A folder with the tokenizer that an adapter was saved with. What the adapter lacks of one is the model's."""
    has_vocabulary = any((adapter / name).exists() for name in VOCABULARY_FILES)
    templates = read_chat_templates(adapter)
    if has_vocabulary and (templates or not read_chat_templates(model_folder)):
        return adapter
    settings = read_optional_json(adapter / "tokenizer_config.json")
    if not (has_vocabulary or templates or settings):
        return model_folder

    def fill(folder: Path) -> None:
        tokenizer = read_tokenizer(adapter if has_vocabulary else model_folder)
        tokenizer.chat_template = templates or read_chat_templates(model_folder)
        for name in "bos_token", "eos_token":
            if token := settings.get(name):
                setattr(tokenizer, name, token["content"] if isinstance(token, dict) else token)
        tokenizer.save_pretrained(folder)

    return _cached(_cache_key(tokenizer_files(model_folder), adapter), fill)


def _weights_suffix(model: ModelSource) -> str:
    return Path(next(iter(model.weights), "")).suffix


def _is_native(model: ModelSource) -> bool:
    return any(meta.is_native(model.folder / name) for name in model.weights)


def _default_tokenizer(model: ModelSource) -> Path:
    if _weights_suffix(model) == ".gguf":
        return (model.folder / next(iter(model.weights))).absolute()
    if not _is_native(model) or (model.folder / TEKKEN_FILE).exists():
        return model.folder
    for folder in model.folder, model.folder.resolve().parent:
        for file in folder / "tokenizer.model", *sorted(folder.glob("tokenizer.model.v*")):  # Mistral numbers them
            if file.exists():
                return file
    raise StartError(f"There is no tokenizer.model in {model.folder} or above it: name one with --tokenizer.")


def _files_to_link(model: ModelSource) -> list[Path]:
    """The weights, and then the files that describe them."""
    files = [model.folder / name for name in model.weights]
    if _is_native(model):
        files.append(model.folder / "params.json")
    elif has_config(model):
        for pattern in _CONFIG_PATTERNS:
            files += [file for file in model.folder.glob(pattern) if file.name not in model.weights]
    return [file.absolute() for file in files]


def _cache_key(linked: list[Path], tokenizer: Path) -> str:
    """Changes with any file that the folder is made from, and with the code that makes it."""
    files = [file for file in linked + tokenizer_files(tokenizer) if file.exists()]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = repr([sources_digest(), version("transformers"), str(tokenizer.resolve()), stamps])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _fill(folder: Path, linked: list[Path], tokenizer_path: Path, templates_path: Path) -> None:
    """The chat template is the tokenizer's, or else the model's own in `templates_path`."""
    for file in linked:
        (folder / file.name).symlink_to(file)
    if (folder / "config.json").exists():
        tokenizer = read_tokenizer(tokenizer_path, folder)
    else:
        # The originals are read, not the links, so that errors name the user's files.
        originals = [linked[0].with_name(file.name) for file in weight_files(folder)]
        tokenizer = _write_configs(folder, originals, tokenizer_path)
    tokenizer.chat_template = tokenizer.chat_template or read_chat_templates(templates_path)
    tokenizer.save_pretrained(folder)


def _write_configs(folder: Path, files: list[Path], tokenizer_path: Path) -> Any:
    """Derives them from GGUF's, Meta's or Mistral's files. Returns the tokenizer, which they depend on."""
    if files[0].suffix == ".gguf":
        contents = gguf.json_files(files)
        tokenizer = read_tokenizer(tokenizer_path)
    else:
        tokenizer = read_tokenizer(tokenizer_path)
        contents = {"config.json": meta.config_of(files, len(tokenizer)), "generation_config.json": {}}
    generation = contents["generation_config.json"]
    generation["eos_token_id"] = sorted({*generation.get("eos_token_id", ()), *end_tokens(tokenizer)})
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return tokenizer


def _cached(key: str, fill: Callable[[Path], None]) -> Path:
    """A folder that is damaged is made again. If the cache is full or read-only, a temporary folder serves instead."""
    folder = platformdirs.user_cache_path("heddle") / "models" / key
    if _is_whole(folder):
        return folder
    try:
        made = _filled(fill)
    except OSError as error:
        raise StartError(f"This model needs a temporary folder ({one_line(error)}): set TMPDIR.") from None
    with suppress(OSError):
        _store(made, folder)
    if not _is_whole(folder):
        return made
    shutil.rmtree(made)
    return folder


def _store(made: Path, folder: Path) -> None:
    """The copy is made under another name and then renamed, so no start sees half of one."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        copy = shutil.copytree(made, Path(staging, "copy"), symlinks=True)
        if not _is_whole(folder):  # else another start has made it meanwhile
            shutil.rmtree(folder, ignore_errors=True)
            copy.rename(folder)


def _filled(fill: Callable[[Path], None]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="heddle-"))
    try:
        fill(folder)
        (folder / _CHECKSUM).write_bytes(_checksum(folder))
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    return False


def _checksum(folder: Path) -> bytes:
    """Of the files that were written, and of where the links lead."""
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_symlink():
            digest.update(bytes(file.readlink()))
        elif file.is_file() and file.name != _CHECKSUM:
            digest.update(file.read_bytes())
    return digest.digest()
