"""A model's files in two stages: the small ones that describe it, and then the weights."""

import functools
import tempfile
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from heddle.api.config.settings import EngineSettings, split_name
from heddle.core.errors import StartError
from heddle.core.models.config import ModelConfig
from heddle.core.weights import adapter, conversion, hub
from heddle.core.weights.files import weight_files
from heddle.core.weights.formats import gguf
from heddle.core.weights.formats.gguf.remote import copy_header


class ModelFiles:
    """Use it in `with`: what describes a model whose weights are still on the hub is temporary."""

    def __init__(self, settings: EngineSettings, source: hub.ModelSource, may_download: bool) -> None:
        """With `may_download`, weights are downloaded early where nothing else describes the model."""
        self.source = source
        self.warnings: list[str] = []
        self._settings = settings
        self._may_download = may_download
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._tokenizer = hub.fetch(settings.tokenizer, None, hub.DESCRIPTION) if settings.tokenizer else None
        self.adapters = self._fetch_adapters(hub.DESCRIPTION)
        for folder in self.adapters:
            adapter.read_config(folder)
        if (source.folder / adapter.CONFIG).exists() and not (source.folder / "config.json").exists():
            name = settings.model
            raise StartError(f"{name} is an adapter: serve its base model, with --lora NAME={name}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._scratch:
            self._scratch.cleanup()
            if isinstance(error, StartError):  # so that it names the hub's file, and not its stand-in
                error.args = (str(error).replace(f"{self._scratch.name}/", ""),)

    @property
    def config_folder(self) -> Path:
        """One that has config.json. For GGUF and Meta's files, that is written from the weights."""
        return self.source.folder if conversion.has_config(self.source) else self.folder

    @functools.cached_property
    def folder(self) -> Path:
        """One that has the config and the tokenizer, and the weights unless they are still on the hub."""
        if not self.source.undownloaded:
            return conversion.folder_for(self.source, self._tokenizer)
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="heddle-")
        except OSError as error:
            raise StartError(f"This model needs a temporary folder ({error}): set TMPDIR.") from None
        scratch = Path(self._scratch.name)
        try:
            source = self._described_source(scratch)
        except StartError:
            if not self._may_download:
                raise
            return self.download()
        (scratch / "converted").mkdir()
        return conversion.folder_for(source, self._tokenizer, scratch / "converted")

    def download(self) -> Path:
        """The folder that has the config, the tokenizer and the weights."""
        self.adapters = self._fetch_adapters(["adapter_*", *hub.DESCRIPTION])
        if not self._settings.random_weights or not conversion.has_config(self.source):
            self.source.fetch_weights()
        if "folder" in vars(self) and not self._scratch:
            return self.folder
        return conversion.folder_for(self.source, self._tokenizer)

    def bits_per_weight(self, model: ModelConfig, keeps_blocks: bool) -> float:
        """Once loaded. A GGUF file's header tells it, and otherwise it is estimated from the files' sizes."""
        if self.source.is_gguf:
            bits, widened = gguf.survey(weight_files(self.folder), keeps_blocks)
            if widened:
                self.warnings.append(f"Weights of the type {' and '.join(widened)} are widened to 16 bits")
        elif self._settings.random_weights:
            bits = 16
        else:
            bits = min(16, 9 * sum(self.source.weights.values()) / model.parameters)  # an eighth to spare
        return bits if bits > 1 else 16  # no file is that small, unless it is a pointer or cut off

    def _fetch_adapters(self, patterns: list[str]) -> list[Path]:
        paths = [hub.fetch(split_name(entry)[1], None, patterns) for entry in self._settings.lora]
        return [(path.parent if path.is_file() else path).absolute() for path in paths]

    def _described_source(self, scratch: Path) -> hub.ModelSource:
        """One that is complete enough to derive a config from. A GGUF file's header stands in for it."""
        source = self.source
        assert source.repository
        if any(name.endswith(".pth") for name in source.weights):
            raise StartError(
                f"{source.repository.name} is in Meta's format, whose config follows from the weights, and those are "
                "not downloaded yet."
            )
        if not source.is_gguf:
            return source
        folder = scratch / source.repository.name
        for name, size in source.weights.items():
            try:
                copy_header(functools.partial(source.repository.read, name), size, folder / name)
            except OSError as error:
                raise StartError(f"The header of {name} needs a temporary file ({error}): set TMPDIR.") from None
        return replace(source, folder=folder)
