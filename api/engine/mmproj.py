"""Pairs a GGUF model with the mmproj file that has its vision tower."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from heddle.core.vision.hf_config import with_vision
from heddle.core.weights import conversion
from heddle.core.weights.files import weight_files
from heddle.core.weights.formats.gguf import mmproj
from heddle.core.weights.formats.gguf.header import read_header
from heddle.core.weights.pairing import Neighbors, model_name


class MmprojSearch:
    """Looks among the files around a model. One that is found is the model's by its name, and can be served with it."""

    def __init__(
        self, text_folder: Path, header_of: Callable[[str], Path], folder_with: Callable[[Path], Path]
    ) -> None:
        """`header_of` gives a file that has that one's header. `folder_with` pairs the model with it, or raises."""
        self._text_folder = text_folder
        self._header_of = header_of
        self._folder_with = folder_with

    def find(self, neighbors: Neighbors, is_repository: bool) -> tuple[str, Path] | None:
        """The file's name, and the folder with it. Raises a StartError that says why a likely one is not taken."""
        candidates = neighbors.candidates
        if not neighbors.are_named_alike and (neighbors.is_shared or not is_repository):
            candidates = [name for name in candidates if self._is_own(name, neighbors.is_shared)]
        if len({model_name(name) for name in candidates}) > 1:
            raise StartError(
                f"Several files may be the model's mmproj ({', '.join(candidates)}): name one with --mmproj."
            )
        errors = []
        for name in candidates:
            try:
                return name, self._folder_with(self._header_of(name))
            except StartError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if unsure := next(filter(self._fits, neighbors.candidates), None):
            raise StartError(f"{unsure} would fit the model, but may be another's: name it with --mmproj if it is not.")
        return None

    def _is_own(self, name: str, is_shared: bool) -> bool:
        """By the names in the two headers. A file that names no model at all is its only neighbor's."""
        stated = ""
        with suppress(StartError):
            stated = _stated_name(self._header_of(name))
        if stated:
            return stated == _stated_name(weight_files(self._text_folder)[0])
        return not is_shared and not model_name(name)

    def _fits(self, name: str) -> bool:
        with suppress(StartError):
            return bool(mmproj.json_files(self._header_of(name), self._text_folder))
        return False


def checked_folder(text_folder: Path, file: Path, scratch: Path | None) -> Path:
    """The model's folder with the tower, in which nothing is left that would fail only once a worker loads it."""
    from heddle.core.vision.loading import check_checkpoint  # it takes a second to import

    folder = conversion.with_mmproj(text_folder, file, scratch)
    try:
        with_vision(read_model_config(folder), folder)
        check_checkpoint(folder, only_tower=True)
    except StartError as error:
        message = str(error).replace(str(folder / "config.json"), f"The model with {file}")
        raise StartError(message.replace(str(folder), str(file))) from None
    return folder


def _stated_name(file: Path) -> str:
    return model_name(str(read_header(file).metadata.get("general.name", "")))
