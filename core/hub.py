"""Where a model's files are: a folder, or a hub repository that is downloaded once and then needs no network."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

from heddle.core.errors import StartError, one_line

DESCRIPTION = ["*config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def fetch_description(model: str, revision: str | None) -> Path:
    """The folder with the config and the tokenizer: enough to tell whether the weights are worth downloading."""
    folder = Path(model).expanduser()
    if folder.name == "config.json" and folder.is_file():
        folder = folder.parent
    if folder.is_dir():
        if revision:
            raise StartError(f"--revision applies to hub models, but {model} is a folder.")
        return folder
    if folder.exists():
        raise StartError(f"{model} is a file: name the folder that holds config.json and the safetensors files.")
    return _snapshot(model, revision, DESCRIPTION)


def fetch_weights(model: str, folder: Path) -> None:
    """Put the weights beside the description, from the same commit."""
    if not Path(model).expanduser().exists():
        _snapshot(model, folder.name, WEIGHTS)


def _snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    def snapshot(local: bool) -> Path:
        found = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=local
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
