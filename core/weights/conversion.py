"""Gives a model that lacks one a folder as transformers writes it: a config, a tokenizer, and links to the weights.

Such folders are small, and are kept in the user's cache under a hash of what they were made from.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs

from heddle.core.errors import StartError, one_line
from heddle.core.machine import sources_digest
from heddle.core.tokenization.convert import end_tokens, read_tokenizer
from heddle.core.weights.files import weight_files
from heddle.core.weights.formats import gguf, meta
from heddle.core.weights.hub import Source


def has_config(source: Source) -> bool:
    """If not, the config comes from the weights."""
    return not any(name.endswith((".gguf", ".pth")) for name in source.weights)


def folder_for(source: Source, tokenizer: Path | None) -> Path:
    """The weights have to be there."""
    if has_config(source) and not source.named and not tokenizer:
        return source.folder
    linked = [(source.folder / name).absolute() for name in source.weights]
    if linked and linked[0].suffix == ".gguf":
        tokenizer = tokenizer or linked[0]
    elif linked and linked[0].suffix == ".pth":
        beside = source.folder / "tokenizer.model", source.folder.resolve().parent / "tokenizer.model"
        if not (tokenizer := tokenizer or next(filter(Path.exists, beside), None)):
            raise StartError(f"There is no tokenizer.model in {source.folder} or above it: name one with --tokenizer.")
        linked.append((source.folder / "params.json").absolute())
    else:
        tokenizer, patterns = tokenizer or source.folder, ("config*.json", "[gqs]*_config.json", "modules.json", "?_*")
        linked += [
            file.absolute()
            for pattern in patterns
            for file in source.folder.glob(pattern)
            if file.name not in source.weights
        ]
    texts = (
        sorted(tokenizer.iterdir()) if tokenizer.is_dir() else sorted(tokenizer.parent.glob(tokenizer.stem[:9] + "*"))
    )
    facts = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in linked + texts if file.exists()
    ]
    identity = repr([sources_digest(), version("transformers"), str(tokenizer.resolve()), facts])
    return _cached(hashlib.sha256(identity.encode()).hexdigest()[:16], lambda folder: _fill(folder, linked, tokenizer))


def _fill(folder: Path, linked: list[Path], path: Path) -> None:
    for file in linked:
        (folder / file.name).symlink_to(file)
    if not (folder / "config.json").exists():
        files = [linked[0].with_name(file.name) for file in weight_files(folder)]
        config, tokenizer = _described(files, path)
        config["eos_token_id"] = sorted({*config.get("eos_token_id", ()), *end_tokens(tokenizer)})
        (folder / "config.json").write_text(json.dumps(config))
    else:
        tokenizer = read_tokenizer(path)
    tokenizer.save_pretrained(folder)


def _described(files: list[Path], path: Path) -> tuple[dict[str, Any], Any]:
    if files[0].suffix == ".pth":
        return meta.config_of(files, len(tokenizer := read_tokenizer(path))), tokenizer
    try:
        return gguf.config_of(files), read_tokenizer(path)
    except KeyError as error:
        raise StartError(f"{files[0]} is not a whole language model: it lacks {error}.") from None


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    folder = platformdirs.user_cache_path("heddle") / "models" / name
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
    except OSError as error:
        raise StartError(f"This model needs a cache folder ({one_line(error)}): set XDG_CACHE_HOME.") from None
    try:
        fill(draft)
        draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # else another start has made it meanwhile
            raise StartError(f"{folder} cannot be written: {one_line(error)}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
