"""Finds a model's files: in a folder, or in a hub repository that is downloaded once and then needs no network."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct

from heddle.core.errors import StartError, one_line
from heddle.core.weights import files

# The small files that describe a model: its configs and its tokenizer.
DESCRIPTION = [
    *("*config*.json", "params.json", "modules.json", "chat_template.jinja"),
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"),
]
_SENTENCE_MODULES = "?_*/*"  # the folders of sentence-transformers' modules, such as 1_Pooling
_HUB_ID = re.compile(
    r"(?:hf\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<quantization>[\w.-]+)|/(?P<file>.+\.(?:gguf|safetensors|pt)))?"
)
_NOT_CACHED = errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError


class ModelSource(Struct, frozen=True):
    folder: Path  # has the config and the tokenizer: enough to tell whether the weights are worth downloading
    weights: dict[str, int]  # the size of each file of weights
    repository: str | None = None
    chosen_by_user: bool = False  # the model's name selects some of the folder's weights

    def fetch_weights(self) -> None:
        """Downloads the weights into the folder, from the same commit."""
        if self.repository and self.weights:
            _snapshot(self.repository, self.folder.name, [glob.escape(name) for name in self.weights])


def locate(model: str, revision: str | None = None) -> ModelSource:
    """`model` is a folder, a file, or a hub id, which may end in `/FILE` or in a quantization such as `:Q4_K_M`."""
    path = Path(model).expanduser()
    if not path.exists():
        return _locate_on_hub(model, revision)
    if revision:
        raise StartError(f"--revision applies to hub models, but {model} is on this machine.")
    if path.is_dir():
        return _locate_in_folder(path)
    if path.suffix in (".gguf", ".safetensors", ".pt"):
        return _locate_in_folder(path.parent, path.name)
    if path.is_file() and path.suffix not in (".json", ".pth", ".bin"):
        raise StartError(f"{model} is no model: name a folder, or a file that ends in .gguf or .safetensors.")
    found = _locate_in_folder(path.parent)
    if path.suffix in (".pth", ".bin") and path.name not in found.weights:
        raise StartError(f"{model} is in no format that Heddle reads. GGML files before GGUF have to be converted.")
    return found


def _locate_in_folder(folder: Path, selector: str | None = None) -> ModelSource:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    return _choose_weights(folder, sizes, None, selector)


def _locate_on_hub(model: str, revision: str | None) -> ModelSource:
    repository = model
    selector = None
    if match := _HUB_ID.fullmatch(model):
        repository = match["repository"]
        selector = match["quantization"] or match["file"]
    folder = fetch(repository, revision, DESCRIPTION)
    tree = get_cached_repo_tree(repository, revision=folder.name)
    sizes = {file.path: file.size for file in tree if "/" not in file.path or file.path.endswith(".gguf")}
    return _choose_weights(folder, sizes, repository, selector)


def _choose_weights(folder: Path, sizes: dict[str, int], repository: str | None, selector: str | None) -> ModelSource:
    if selector and re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", selector):
        selector = None  # a file of the standard checkpoint stands for all of it
    chosen = files.choose(sizes, repository or folder, selector)
    return ModelSource(folder, {name: sizes[name] for name in chosen}, repository, chosen_by_user=bool(selector))


def fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """`name` if it is a path on this machine, or else a folder with the repository's files that match `patterns`."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    folder = _snapshot(name, revision, patterns, ignored="*/*")
    if (folder / "modules.json").exists():
        return _snapshot(name, folder.name, [_SENTENCE_MODULES])
    return folder


def _snapshot(model: str, revision: str | None, patterns: list[str], ignored: str | None = None) -> Path:
    """Uses the network only if the hub's cache lacks some of the files."""

    def snapshot(local: bool) -> Path:
        found = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=local
        )
        return Path(str(found))

    try:
        with suppress(*_NOT_CACHED):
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
