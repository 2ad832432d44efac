"""A repository on the Hugging Face hub, and the copy of it in the hub's cache."""

import functools
import logging
import os
from http import HTTPStatus
from pathlib import Path
from urllib.request import getproxies

from huggingface_hub import (
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, hf_raise_for_status, httpx

from heddle.core.errors import StartError, one_line

PATIENCE = 10  # seconds for the hub to answer, if there is a copy to start from without it

# A model would start without these, and answer differently.
_ESSENTIAL = [
    *("generation_config.json", "tokenizer_config.json", "*.jinja"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
]

log = logging.getLogger("heddle")


class Repository:
    """Uses the network only if the cache may lack some files, and does without it if the cache has a copy."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision

    def fetch(self, patterns: list[str], ignored: str | None = None) -> Path:
        """The folder of the copy, with the files that match. Later calls keep to the same commit."""
        folder = self._cached_folder()
        missing = self._missing(folder, patterns, ignored) if folder else None
        # Other programs download only what they read, and often leave no list of the repository's files.
        if not folder or (missing != [] and not self.outage):
            folder = self.download(patterns, ignored)
        elif essential := list(filter_repo_objects(missing or [], allow_patterns=_ESSENTIAL)):
            raise self.lacks(essential[0])
        self._revision = folder.name
        return folder

    def download(self, patterns: list[str], ignored: str | None = None) -> Path:
        """Like `fetch`, but the copy will not do without the files."""
        name = self.name
        try:
            _check_proxies()
            found = snapshot_download(name, revision=self._revision, allow_patterns=patterns, ignore_patterns=ignored)
            return Path(str(found))
        except errors.GatedRepoError:
            raise StartError(
                f"{name} is gated: ask for access at https://huggingface.co/{name}, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise StartError(f"{name} has no revision {self._revision!r}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise StartError(
                f"{name} is neither a folder nor a model on the hub: check the name, or run `hf auth login` if it is "
                "private."
            ) from None
        except (OSError, ValueError, httpx.HTTPError) as error:
            cause = one_line(error.__cause__ or error)
            if proxies := _proxy_variables():
                cause += f"; a proxy is set in {' and '.join(proxies)}"
            raise StartError(f"{name} is not a folder, and could not be downloaded from the hub ({cause}).") from None

    def read(self, file: str, start: int, stop: int) -> bytes:
        """Some of a file's bytes, by a range request. They are not cached."""
        url = hf_hub_url(self.name, file, revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        _check_proxies()
        try:
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=PATIENCE) as response:
                hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise ValueError("the server sends only whole files")
                if len(data := response.read()) != stop - start:
                    raise ValueError(f"{len(data)} bytes came, and not {stop - start}")
                return data
        except (OSError, ValueError, httpx.HTTPError) as error:
            raise StartError(f"A part of {self.name}/{file} could not be read ({one_line(error)[:300]}).") from None

    def listed_sizes(self) -> dict[str, int] | None:
        """Of all the repository's files, if the cache has their list."""
        try:
            return {file.path: file.size for file in get_cached_repo_tree(self.name, revision=self._revision)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def may_hide(self, file: str) -> bool:
        """Whether the cache neither has the file, nor knows that the repository has none."""
        return self.listed_sizes() is None and not try_to_load_from_cache(self.name, file, revision=self._revision)

    def lacks(self, file: str) -> StartError:
        return StartError(f"The cache lacks {file} of {self.name}, which could not be downloaded ({self.outage}).")

    @functools.cached_property
    def outage(self) -> str | None:
        """Why the hub cannot complete the cache's copy, or None if it can."""
        try:
            _check_proxies()
            model_info(self.name, revision=self._revision, timeout=PATIENCE)
        except (StartError, OSError, ValueError, httpx.HTTPError) as error:
            cause = one_line(error)[:300]
            log.warning("Using the cached files of %s, without asking the hub for more (%s)", self.name, cause)
            return cause
        return None

    def _cached_folder(self) -> Path | None:
        try:
            return Path(str(snapshot_download(self.name, revision=self._revision, local_files_only=True)))
        except errors.IncompleteSnapshotError as error:
            return Path(error.snapshot_path)
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None

    def _missing(self, folder: Path, patterns: list[str], ignored: str | None) -> list[str] | None:
        """None if that is unknown."""
        if (listed := self.listed_sizes()) is None:
            return None
        wanted = filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns=ignored)
        return [name for name in wanted if not (folder / name).exists()]


def _check_proxies() -> None:
    """The client's own message names no variable, and may quote a password. So neither it nor a value is shown."""
    try:
        get_session()
    except (ValueError, ImportError, httpx.InvalidURL):
        rejected = [variable for variable, value in _proxy_variables().items() if not _is_accepted(value)]
        raise StartError(
            f"The hub's client rejects the proxy in {' and '.join(rejected) or 'NO_PROXY'}: give http://HOST:PORT "
            "with any password percent-encoded, or socks5://HOST:PORT after `pip install socksio`."
        ) from None


def _proxy_variables() -> dict[str, str]:
    """Those that are in effect, by their names as the user spelt them."""
    proxies = {f"{scheme}_proxy": value for scheme, value in getproxies().items() if scheme in ("http", "https", "all")}
    return {variable: value for variable, value in os.environ.items() if proxies.get(variable.lower()) == value}


def _is_accepted(proxy: str) -> bool:
    try:
        httpx.HTTPTransport(proxy=proxy if "://" in proxy else f"http://{proxy}").close()
    except (ValueError, ImportError, httpx.InvalidURL):
        return False
    return True
