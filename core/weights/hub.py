"""Where a model's files are: a folder, or a hub repository that is downloaded once and then needs no network."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct

from heddle.core.errors import StartError, one_line
from heddle.core.weights import files

DESCRIPTION = [
    *("*config*.json", "params.json", "modules.json", "chat_template.jinja"),
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"),
]
_MODULES = "?_*/*"  # the folders of sentence-transformers


class Source(Struct, frozen=True):
    folder: Path  # has the config and the tokenizer: enough to tell whether the weights are worth downloading
    weights: dict[str, int]  # each file's size
    repository: str | None = None
    named: bool = False  # the user chose among the files

    def fetch_weights(self) -> None:
        """Put them beside the description, from the same commit."""
        if self.repository and self.weights:
            _snapshot(self.repository, self.folder.name, [glob.escape(name) for name in self.weights])


def locate(model: str, revision: str | None = None) -> Source:
    """`model` is a folder, a file, or a hub id, which may end in `/FILE` or in a quantization such as `:Q4_K_M`."""
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise StartError(f"--revision applies to hub models, but {model} is on this machine.")
        folder, wanted = (path, None) if path.is_dir() else (path.parent, path.name)
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        repository, wanted = None, wanted if path.suffix in (".gguf", ".safetensors", ".pt") else None
        if path.is_file() and not wanted and path.suffix not in (".json", ".pth", ".bin"):
            raise StartError(f"{model} is no model: name a folder, or a file that ends in .gguf or .safetensors.")
    else:
        match = re.fullmatch(r"(?:hf\.co/)?(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.(?:gguf|safetensors|pt)))?", model)
        repository, wanted = (match[1], match[2] or match[3]) if match else (model, None)
        folder = fetch(repository, revision, DESCRIPTION)
        sizes = {file.path: file.size for file in get_cached_repo_tree(repository, revision=folder.name)}
        sizes = {name: size for name, size in sizes.items() if "/" not in name or name.endswith(".gguf")}
    if wanted and re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", wanted):
        wanted = None
    chosen = files.choose(sizes, repository or folder, wanted)
    if path.suffix in (".pth", ".bin") and path.is_file() and path.name not in chosen:
        raise StartError(f"{model} is in no format that Heddle reads. GGML files before GGUF have to be converted.")
    return Source(folder, {name: sizes[name] for name in chosen}, repository, bool(wanted))


def fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """A path on this machine, or else those of a repository's files."""
    if (path := Path(name).expanduser()).exists():
        return path
    folder = _snapshot(name, revision, patterns, "*/*")
    return _snapshot(name, folder.name, [_MODULES]) if (folder / "modules.json").exists() else folder


def _snapshot(model: str, revision: str | None, patterns: list[str], ignored: str | None = None) -> Path:
    def snapshot(local: bool) -> Path:
        found = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=local
        )
        return Path(str(found))

    try:
        with suppress(
            errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError
        ):
            # Without the list of its files, a copy that another program began would pass for a whole one.
            get_cached_repo_tree(model, revision=revision)
            return snapshot(local=True)
        return snapshot(local=False)
    except errors.GatedRepoError:
        raise StartError(
            f"{model} is gated: ask for access at https://huggingface.co/{model}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartError(f"{model} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(
            f"{model} is neither a folder nor a model on the hub: check the name, or run `hf auth login` if it is "
            "private."
        ) from None
    except (OSError, errors.HTTPError) as error:
        cause = one_line(error.__cause__ or error)
        raise StartError(f"{model} is not a folder, and could not be downloaded from the hub ({cause}).") from None
